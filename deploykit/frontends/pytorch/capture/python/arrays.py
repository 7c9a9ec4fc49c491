"""What `.numpy()` gives while a model is captured: a tensor that behaves as numpy's array does, or is refused.

The two libraries share many names and differ in their meanings, so all that can be done with one is listed in
`array_functions`.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.lifting import as_one_tensor, lifted
from deploykit.frontends.pytorch.capture.tracing.constants import leaves, mapped
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, boxed, recording, refusal
from deploykit.frontends.pytorch.capture.values import symbolic_lists
from deploykit.frontends.pytorch.capture.values.choices import Choice
from deploykit.frontends.pytorch.capture.values.readings import Reading
from deploykit.frontends.pytorch.internals import register_pytree_node
from deploykit.frontends.pytorch.tables import OwnRecord
from deploykit.frontends.pytorch.variables import SYMBOLIC, Snapshot

_HELD = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
_AS_PYTHONS = ("bool", "int64", "float64")  # scalars that Python's numbers can hold
_OPERATORS: dict[Any, Callable[..., Any]] = {
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv},
    **{np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.power: operator.pow},
    **{np.less: operator.lt, np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge},
    **{np.equal: operator.eq, np.not_equal: operator.ne, np.matmul: operator.matmul},
}


class Array(OwnRecord, NDArrayOperatorsMixin):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(str(unwrapped(self).dtype).removeprefix("torch."))

    @property
    def shape(self) -> tuple[Any, ...]:
        recording().origins.note_read(self.tensor)
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return unwrapped(self).dim()

    @property
    def size(self) -> Any:
        recording().origins.note_read(self.tensor)
        return self.tensor.numel()

    @property
    def T(self) -> Any:
        return self.transpose()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute '{name}'")
        member = getattr(np.ndarray, name)
        return partial(_applied, member, self) if callable(member) else getattr(self.__array__(), name)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if self.ndim == 0 and id(self) not in recording().origins.numpy_arrays:  # `+=` of a scalar gives a new one
            kwargs.pop("out", None)
        return _applied(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _applied(function, *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """A copy that cannot be written to, since the tensor would not see that."""
        if not recording().constants.is_known(self.tensor):
            raise refusal("hands a tensor's values to code that cannot be followed. Write it with torch's functions.")
        array = np.array(recording().folded(Tensor.numpy, self.tensor, force=True), dtype)
        array.flags.writeable = bool(copy)
        return array

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*unwrapped(args), **unwrapped(kwargs or {}))

    def __getitem__(self, index: Any) -> Any:
        return wrapped(unwrapped(self)[self._checked(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        value = torch.tensor(value) if isinstance(value, list | tuple | np.ndarray | np.generic) else unwrapped(value)
        value = value._tensor(self.tensor.dtype) if isinstance(value, Reading) else value
        self.tensor[self._checked(index)] = boxed(value, self.tensor.dtype).clone()

    def _checked(self, index: Any) -> Any:
        parts = unwrapped(index if isinstance(index, tuple) else (index,))
        picks = [place for place, x in enumerate(parts) if not (x is None or x is ... or isinstance(x, slice))]
        is_several = any(isinstance(x, list | tuple) or getattr(x, "ndim", 0) for x in parts)
        if is_several and picks[-1] - picks[0] >= len(picks):  # numpy then puts their axes first
            raise refusal("indexes a numpy array on both sides of a slice. Index one axis at a time.")
        return parts

    def __len__(self) -> Any:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not isinstance((run := self.rows()).length, int):
            raise refusal("steps through a numpy array of dynamic length. Use its `.tolist()`.")
        return map(run.at, range(run.length))

    def rows(self) -> symbolic_lists.SymbolicList:
        if self.ndim == 1 and self.dtype.name in _AS_PYTHONS:
            numbers = symbolic_lists.rows(self.tensor.clone(), as_numbers=True)
            return replace(numbers, at=lambda index: as_numpys(numbers.at(index)))
        number = recording().sizes.number
        return symbolic_lists.SymbolicList(
            recording().sizes.dim(self.shape[0]), lambda index: self[number(index)], lambda: self
        )

    def __bool__(self) -> Any:
        return self.tensor.item() != 0

    def __float__(self) -> Any:
        return torch.sym_float(self.tensor.item() * 1)

    def __int__(self) -> Any:
        return torch.sym_int(self.tensor.item() * 1)

    __index__ = __int__


register_pytree_node(Array, lambda array: ([array.tensor], None), lambda parts, _: Array(*parts))


def ufunc_of_number(number: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Where a run-time number meets one of numpy's arrays or scalars. Beside a float32, it is rounded to one."""
    plain = [x.item() if _is_as_pythons(x) else as_numpys(x) if x is number else x for x in args]
    if ufunc in _OPERATORS and not kwargs and all(isinstance(x, NUMBERS) for x in plain):
        return _OPERATORS[ufunc](*plain)
    return _applied(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)


def _ufunc_of_choice(choice: Choice, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Without it, numpy would take the choice for one object."""
    if method == "__call__" and not kwargs and ufunc in _OPERATORS:
        return lifted(_OPERATORS[ufunc], *args)
    return _applied(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)


Choice.__array_ufunc__ = _ufunc_of_choice  # type: ignore[attr-defined]


def _is_as_pythons(value: Any) -> bool:
    return isinstance(value, np.generic | np.ndarray) and not value.ndim and value.dtype.name in _AS_PYTHONS


def wrapped(result: Tensor) -> Any:
    """A scalar is a copy. A wide integer becomes Python's, so that it can be an index or a size."""
    if result.dim():
        return Array(result)
    return as_numpys(result.item()) if result.dtype == torch.int64 else Array(result.clone())


def as_array(tensor: Tensor) -> Array:
    """Never a scalar."""
    array = Array(tensor)
    return recording().origins.numpy_arrays.setdefault(id(array), array)


def as_numpys(number: Any) -> Any:
    """The number as numpy's scalar, which divides by zero without an error and adds bools as `or` does."""
    if isinstance(number, SYMBOLIC):
        number = type(number)(number.node)
        recording().origins.numpy_numbers[id(number)] = number
        recording().findings.numpys_types |= {type(number), torch.SymBool}  # which comparing it gives
    return number


def as_pythons(number: Any) -> Any:
    return type(number)(number.node) if isinstance(number, SYMBOLIC) and is_numpys(number) else number


def as_number(value: Any) -> Any:
    """In place of one of numpy's scalars, for a look-up."""
    return unwrapped(value).item() if isinstance(value, Array) and not value.ndim else value


def is_numpys(number: Any) -> bool:
    return id(number) in recording().origins.numpy_numbers or isinstance(number, np.float64)


def may_be_numpys(number: Any) -> bool:
    """Of one that is taken for Python's. A branch, a loop or a call does not pass on which it was."""
    current = recording()
    return (
        type(number) in current.findings.numpys_types and not number.node.expr.free_symbols <= current.dimensions.keys()
    )


def unwrapped(tree: Any) -> Any:
    """A call's arguments, with the tensor in place of each array."""
    if not any(isinstance(x, Array) for x in leaves(tree)):
        return tree
    return mapped(lambda x: as_one_tensor(x.tensor) if isinstance(x, Array) else x, tree)


def from_numpy(array: Any) -> Tensor:
    """PyTorch shares the array's memory. So an array that the model keeps gives a constant, which refuses a write."""
    if isinstance(array, Array | Tensor):
        return unwrapped(array)
    current, memory = recording(), _memory_of(array)
    kept = [x for x in current.snapshot([]).objects.values() if isinstance(x, np.ndarray)]
    constant = current.stand_in(current.constants.call(torch.tensor, np.array(array)))
    return constant if any(_memory_of(x) is memory for x in kept) else constant.clone()


def refuse_write() -> NoReturn:
    recording().suggest(Precaution.ARRAYS_AS_TENSORS)
    raise refusal("writes run-time values into a numpy array. Keep them in a tensor, or in a list.")


def can_be_held(value: Any) -> bool:
    return (
        (type(value) is np.ndarray or isinstance(value, np.number)) and value.base is None and value.dtype.name in _HELD
    )


def as_held(value: Any, tensor_of: Callable[[Any], Tensor]) -> Any:
    return value.item() if isinstance(value, np.number) and _is_as_pythons(value) else Array(tensor_of(value))


@contextmanager
def held_as_tensors(roots: Sequence[tuple[str, Any]]) -> Iterator[None]:
    """Each array or scalar that the roots reach and that shares its memory with nothing, so that it can be a state."""
    before = Snapshot(roots)
    arrays = [x for x in before.objects.values() if isinstance(x, np.ndarray)]
    tensors = [x.data_ptr() for _, x in before.tensors() if x.layout == torch.strided]
    changed = set()
    for array in filter(can_be_held, arrays):
        (start, end), slots = np.lib.array_utils.byte_bounds(array), before.holders[id(array)]
        if all(slots) and not any(x.base is array for x in arrays) and not any(start <= at < end for at in tensors):
            held = Array(torch.tensor(array))
            for slot in filter(None, slots):
                before.put(slot, held)
                changed.add(slot[0])
    for slot in [(key, name) for key, contents in before.contents.items() for name in contents]:
        if isinstance(scalar := before[slot], np.number) and can_be_held(scalar):
            before.put(slot, as_held(scalar, torch.tensor))
            changed.add(slot[0])
    try:
        yield
    finally:
        before.restore(changed)


def _memory_of(array: np.ndarray) -> Any:
    return array.base if isinstance(array.base, np.ndarray) else array


def _applied(function: Any, *args: Any, **kwargs: Any) -> Any:
    from deploykit.frontends.pytorch.capture.python.array_functions import applied  # which makes these in its turn

    return applied(function, *args, **kwargs)
