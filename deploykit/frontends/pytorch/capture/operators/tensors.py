"""PyTorch's functions that make, cut, join or read tensors, where it would fix a dynamic dimension or need a value.

Each has the name and the parameters of PyTorch's own. NotImplemented means that the original will do.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import is_in_try, raise_unless
from deploykit.frontends.pytorch.capture.operators import indexing
from deploykit.frontends.pytorch.capture.operators.doubles import is_double
from deploykit.frontends.pytorch.capture.python.arrays import Array, as_array, from_numpy, unwrapped
from deploykit.frontends.pytorch.capture.tracing import windows
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.recording import as_tensor, boxed, recording, refusal
from deploykit.frontends.pytorch.capture.tracing.sizes import both
from deploykit.frontends.pytorch.capture.values import symbolic_lists
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList, is_symbolic, spread
from deploykit.frontends.pytorch.events import Operator, Window
from deploykit.frontends.pytorch.internals import is_traced
from deploykit.frontends.pytorch.variables import SYMBOLIC
from deploykit.symbolic import dims

TENSOR_TYPES = {
    torch.Tensor: torch.float32,
    torch.FloatTensor: torch.float32,
    torch.DoubleTensor: torch.float64,
    torch.LongTensor: torch.int64,
    torch.IntTensor: torch.int32,
    torch.ByteTensor: torch.uint8,
    torch.BoolTensor: torch.bool,
}
TENSOR_TYPES |= {
    getattr(torch.cuda, kind.__name__): dtype for kind, dtype in TENSOR_TYPES.items() if kind is not Tensor
}


class _NoTensors(RuntimeError, ValueError):
    """PyTorch raises either, by its release."""


def tensor(data: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(data, Tensor):
        result = data.clone()
    elif isinstance(data, SYMBOLIC):
        result = as_tensor(data) if dtype in (None, torch.float32) else boxed(data)
    elif any(isinstance(item, (Tensor, SymbolicList, *SYMBOLIC)) for item in leaves(data)):
        items = [
            x if isinstance(x, SymbolicList) else x.reshape(()) if isinstance(x, Tensor) else tensor(x, dtype)
            for x in data
        ]
        result = unwrapped(symbolic_lists.stacked(items)).clone()
        has_doubles = any(is_double(x) and id(x) not in recording().origins.promoted for x in leaves(data))
        if dtype is None and is_double(result) and not has_doubles:  # Python's floats give PyTorch's default
            result = result.float()
    else:
        return recording().constants.call(torch.tensor, data, dtype=dtype).clone()
    return result if dtype is None else result.to(dtype)


def constructed(dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.FloatTensor(n, m)`, or of data. What PyTorch leaves unset is zero."""
    if len(args) == 1 and isinstance(args[0], Tensor):
        return args[0].to(dtype)
    is_data = len(args) == 1 and isinstance(args[0], list | tuple | deque | np.ndarray | Array)
    if is_data and type(args[0]) is not torch.Size:
        return tensor(unwrapped(args[0]), dtype)
    return torch.zeros(*args or [0], dtype=dtype)


def _as_tensor(data: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    data = from_numpy(data) if isinstance(data, np.ndarray) else data
    return data.to(dtype or data.dtype) if isinstance(data, Tensor) else tensor(data, dtype)


def _type(x: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    by_name = {f"torch.{kind.__name__}": each for kind, each in TENSOR_TYPES.items() if kind is not Tensor}
    if dtype is None:
        return next(name for name, each in by_name.items() if each == x.dtype)
    return x.to((TENSOR_TYPES | by_name).get(dtype, dtype))


def _view(x: Tensor, *shape: Any, size: Any = None) -> Any:
    """A marker's result has other strides than the tensor that it stands for."""
    return NotImplemented if shape and isinstance(shape[0], torch.dtype) else x.reshape(*shape or [size])


def _reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Any:
    """PyTorch works on the example's sizes, which need not suit a side of a branch that the example does not take."""
    given, total = leaves(shape or sizes), input.numel()
    if not isinstance(total, torch.SymInt) or any(isinstance(size, Tensor) for size in given):
        return NotImplemented
    is_free = [isinstance(size, int) and size == -1 for size in given]
    rest = math.prod(size for size, free in zip(given, is_free, strict=True) if not free)
    spare = total % rest if any(is_free) and isinstance(rest, int) and rest else 0 if any(is_free) else total - rest
    if not isinstance(spare, torch.SymInt) or not spare.node.hint:
        return NotImplemented
    require(spare == 0)
    wanted = [total // rest if free else size for size, free in zip(given, is_free, strict=True)]
    (result,) = recording().mark(Operator("Reshape"), [input, torch.tensor(wanted)], [(wanted, input.dtype)])
    return recording().may_alias(result, input)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, *_: Any, **kwargs: Any) -> Any:
    """Outside training PyTorch gives the tensor itself, and torch.export a copy."""
    return NotImplemented if p and kwargs.get("train", training) else input


def _contiguous(x: Tensor, **kwargs: Any) -> Tensor:
    """PyTorch gives the tensor itself if it is contiguous. A marker's result seems so even where it is not."""
    return recording().may_alias(x.clone(), x) if windows.may_be_contiguous(x) else x.clone()


def _set_data(x: Tensor, data: Tensor) -> None:
    if recording().sizes.shape(x) != recording().sizes.shape(data):
        raise refusal("gives a tensor another shape through `.data`. Assign to the variable itself.")
    # PyTorch gives it new memory, and the views of the old keep their values.
    key = recording().constants.key
    _replace_variables(
        lambda y: y is not x and key(y) == key(x), Tensor.clone, "the `.data` of a tensor that has views"
    )
    recording().may_alias(x.copy_(data), data)


def _resize(x: Tensor, *shape: Any) -> Any:
    """Old code makes a tensor with `x.new().resize_(n, m)`."""
    if not is_traced(x) or recording().sizes.shape(x) != (0,):
        return NotImplemented
    made = torch.zeros(*shape, dtype=x.dtype)
    _replace_variables(lambda y: y is x, lambda _: made, "the size of a tensor that a tuple holds")
    return made


def _replace_variables(holds: Callable[[Tensor], bool], new: Callable[[Tensor], Tensor], what: str) -> None:
    variables = recording().snapshot(recording().scopes)
    for slot, old in [(slot, x) for slot, x in variables.tensors() if holds(x)]:
        if variables[slot] is not old:
            raise refusal(f"replaces {what}. Assign to the variable itself.")
        variables.put(slot, new(old))


def _item(x: Tensor) -> Any:
    current = recording()
    if isinstance(count := x.numel(), torch.SymInt):
        raise_unless(count == 1, RuntimeError("only a tensor of one value is a number"))
    _, region, most = current.origins.places.get(key := current.constants.key(x), (x, None, 0))
    return (
        current.item(x, 0, most)
        if region is current.region and key not in current.constants.written
        else current.item(x)
    )


def _of_some(name: str, input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A reduction that fails with no values to reduce, which a `try` may be waiting for."""
    current = recording()
    if isinstance(dim, Tensor) or "other" in kwargs:
        return NotImplemented
    count = input.shape[dim] if isinstance(dim, int) and input.dim() else input.numel()
    if is_in_try():
        raise_unless(count > 0, (RuntimeError if dim is None and "arg" not in name else IndexError)("no values"))
    if "arg" not in name or "axis" in kwargs:
        return NotImplemented
    place = getattr(torch, name)(input, dim, *args, **kwargs)
    current.origins.places[current.constants.key(place)] = place, current.region, current.sizes.dim(count) - 1
    return place


def _cat(tensors: Any, dim: int = 0, axis: int | None = None) -> Any:
    current, dim = recording(), dim if axis is None else axis
    _refuse_none_at_all(tensors)
    parts = [symbolic_lists.concatenated(x, dim) if isinstance(x, SymbolicList) else x for x in tensors]
    present = [x for x in parts if current.sizes.shape(x) != (0,)] or parts  # `torch.tensor([])` goes with any rank
    result = torch.cat(present, dim)
    current.origins.concatenations[id(result)] = result, parts, dim % result.dim()
    current.origins.reads[id(result)] = 0
    if (tail := windows.tail_of(present[0])) and tail.axis == dim % result.dim():
        windows.with_tail(result, tail._replace(last=torch.cat([tail.last, *present[1:]], dim)))
    return result


def _stack(tensors: Any, dim: int = 0, axis: int | None = None) -> Any:
    _refuse_none_at_all(tensors)
    if not is_symbolic(tensors):
        return NotImplemented
    return symbolic_lists.stacked(tensors).movedim(0, dim if axis is None else axis).clone()


def _with_out(join: Callable[..., Any], name: str, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    if out is None:
        return join(*args, **kwargs)
    if (result := join(*args, **kwargs)) is NotImplemented:
        result = getattr(torch, name)(*args, **kwargs)
    if recording().sizes.shape(out) != recording().sizes.shape(result):
        raise refusal("may give its `out` another shape. Assign the result to the variable.")
    return out.copy_(result)


def _refuse_none_at_all(tensors: Any) -> None:
    if is_symbolic(tensors) or not len(tensors):
        raise_unless(tensors, _NoTensors("expected a non-empty list of tensors"))


def _like(fill: Any, input: Tensor, *value: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
    """So that the graph shows that it takes only the shape."""
    return _new(fill, input, input.shape, *value, dtype=dtype, **kwargs)


def _new(fill: Any, x: Tensor, *args: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
    given = {name: kwargs[name] for name in ("size", "fill_value") if name in kwargs}
    return fill(*args, dtype=dtype or x.dtype, **given)


def _vstack(tensors: Any) -> Tensor:
    return torch.stack(tensors) if _first(tensors).dim() == 1 else torch.cat(tensors)


def _hstack(tensors: Any) -> Tensor:
    rank = _first(tensors).dim()
    return torch.cat(tensors, min(rank - 1, 1)) if rank else torch.stack(tensors)


def _first(tensors: Any) -> Tensor:
    return tensors[0].at(0) if isinstance(tensors[0], SymbolicList) else tensors[0]


def _unbind(input: Tensor, dim: int = 0) -> tuple[Any, ...]:
    axis, length = dim % input.dim(), recording().sizes.dim(input.shape[dim])
    return spread(
        SymbolicList(length, lambda index: windows.view(input, Window(axis, index)), lambda: input.movedim(axis, 0))
    )


def _split(x: Tensor, split_size_or_sections: Any = None, dim: int = 0, split_size: Any = None) -> Any:
    sizes, given = recording().sizes, split_size if split_size_or_sections is None else split_size_or_sections
    if not isinstance(given, list | tuple):
        if (
            isinstance(given, int)
            and isinstance(x.shape[dim], int)
            and not symbolic_lists.is_long(-(-x.shape[dim] // given))
        ):
            return NotImplemented
        return spread(symbolic_lists.blocks(x, sizes.dim(given), dim))
    if all(isinstance(size, int) for size in (*given, x.shape[dim])):
        return NotImplemented
    lengths = list(map(sizes.dim, given))
    return tuple(windows.view(x, Window(dim % x.dim(), sum(lengths[:n]), size)) for n, size in enumerate(lengths))


def _chunk(input: Tensor, chunks: Any, dim: int = 0) -> Any:
    sizes = recording().sizes
    total, count = sizes.dim(input.shape[dim]), sizes.dim(chunks)
    size = 1 if total == count else dims.ceil_div(total, count)
    has_all = isinstance(count, int) and sizes.is_nonnegative(total - 1 - size * (count - 1))  # a short input has fewer
    if has_all and isinstance(count, int) and not isinstance(total, int):
        starts = [sizes.number(size * n) for n in range(count + 1)]
        return tuple(windows.sliced(input, dim, start, end) for start, end in pairwise(starts))
    return _split(input, sizes.number(size), dim)


def _tensor_split(input: Tensor, given: Any = None, dim: int = 0, **keys: Any) -> Any:
    given, total = keys.get("sections", keys.get("indices", given)), input.shape[dim]
    if isinstance(given, int):
        given = [total // given * n + torch.sym_min(total % given, n) for n in range(1, given)]
    if not isinstance(given, list | tuple) or is_symbolic(given):
        return NotImplemented
    return tuple(windows.sliced(input, dim, start, end) for start, end in pairwise([None, *given, None]))


def _tolist(x: Tensor) -> Any:
    return list(spread(symbolic_lists.rows(x.clone(), as_numbers=True))) if x.dim() else x.item()


def _equal(input: Tensor, other: Tensor) -> Any:
    """Tensors of different shapes are unequal, even if they broadcast."""
    shapes = [recording().sizes.shape(x) for x in (input, other)]
    if input.dim() != other.dim() or any(isinstance(m - n, int) and m != n for m, n in zip(*shapes, strict=True)):
        return False
    alike: Any = True
    for axis, (m, n) in enumerate(zip(*shapes, strict=True)):
        if m != n:
            alike = both(alike, input.shape[axis] == other.shape[axis])
            input, other = (windows.view(x, Window(axis, 0, recording().sizes.least(m, n))) for x in (input, other))
    return both(alike, (input == other).all().item())


def _factory(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """A side of a branch that the example does not take may ask for a size that is negative there."""
    current = recording()

    def clamped(size: Any) -> Any:
        if isinstance(size, tuple | list):
            return [clamped(each) for each in size]
        is_doubtful = isinstance(size, torch.SymInt) and dims.low(current.sizes.dim(size)) < 0
        return torch.sym_max(size, 0) if is_doubtful else size

    is_in_branch = any(not hasattr(construct, "index") for construct in current.open)
    return original(*map(clamped, args), **kwargs) if is_in_branch else NotImplemented


_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout"
_JOINS: dict[str, Callable[..., Any]] = {"stack": _stack, "hstack": _hstack, "vstack": _vstack}
_JOINS |= dict.fromkeys(["cat", "concat", "concatenate"], _cat)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "__getitem__": indexing.get_item,
    "__setitem__": indexing.set_item,
    "__iter__": lambda x: iter(_unbind(x)),
    "as_tensor": _as_tensor,
    "chunk": _chunk,
    "contiguous": _contiguous,
    "data": Tensor.detach,
    "data=": _set_data,
    **dict.fromkeys(_DROPOUTS.split(), _dropout),
    "item": _item,
    "narrow": windows.narrow,
    "new": lambda x, *args, **kwargs: constructed(x.dtype, *args),
    "new_tensor": lambda x, data, dtype=None, **kwargs: tensor(data, dtype or x.dtype),
    "numpy": lambda x, **kwargs: as_array(x),
    "reshape": _reshape,
    "resize_": _resize,
    "resize_as_": lambda x, other: _resize(x, other.shape),
    "select": indexing.select,
    "slice": windows.sliced,
    "tensor": tensor,
    "tensor_split": _tensor_split,
    "tolist": _tolist,
    "type": _type,
    "unbind": _unbind,
    "view": _view,
    "view_as": lambda x, other: x.reshape(other.shape),
    "allclose": lambda x, *args, **kwargs: torch.isclose(x, *args, **kwargs).all().item(),
    "equal": _equal,
    **{name: partial(_of_some, name) for name in ("amax", "amin", "argmax", "argmin", "max", "min")},
    **{name: partial(_with_out, join, name) for name, join in _JOINS.items()},
    **dict.fromkeys(["split", "split_with_sizes"], _split),
    **{name: partial(_factory, getattr(torch, name)) for name in ("zeros", "ones", "empty")},
    **{f"new_{name}": partial(_new, getattr(torch, name)) for name in ("zeros", "ones", "empty", "full")},
    **{f"{name}_like": partial(_like, getattr(torch, name)) for name in ("zeros", "ones", "empty", "full")},
}
