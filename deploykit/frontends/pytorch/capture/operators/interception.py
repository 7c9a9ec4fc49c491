"""See each call of PyTorch's on its way to torch.export."""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from deploykit.frontends.pytorch.capture.branching.branches import refuse_if_awaited
from deploykit.frontends.pytorch.capture.branching.lifting import lifted_through_lists
from deploykit.frontends.pytorch.capture.operators import (
    broadcasting,
    complex_functions,
    doubles,
    fourier,
    functions,
    grouping,
    recurrent,
    self_updating,
    sparse,
    tensors,
)
from deploykit.frontends.pytorch.capture.operators.complex_functions import is_complex
from deploykit.frontends.pytorch.capture.operators.higher_order import HIGHER_ORDER
from deploykit.frontends.pytorch.capture.operators.squeezing import Squeezes
from deploykit.frontends.pytorch.capture.python.arrays import unwrapped
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.constants import leaves, mapped
from deploykit.frontends.pytorch.capture.tracing.guards import Guards
from deploykit.frontends.pytorch.capture.tracing.recording import Recording, boxed, form, refusal, users_line
from deploykit.frontends.pytorch.capture.tracing.windows import as_reshaped, view
from deploykit.frontends.pytorch.capture.values import mixing, widening
from deploykit.frontends.pytorch.capture.values.choices import ARITHMETIC, Choice, refuse_undefined
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList
from deploykit.frontends.pytorch.devices import for_cpu
from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.internals import is_traced, reads_as_numbers, set_grad_enabled, tree_leaves
from deploykit.frontends.pytorch.user_code import is_users
from deploykit.frontends.pytorch.watching import watching
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

_SIZES = {"shape", "size", "numel", "nelement", "sym_size", "sym_numel"}
_SHAPES = {*_SIZES, "dim", "ndim", "ndimension"}
_METADATA = {*_SHAPES, "dtype", "device", "layout", "requires_grad", "grad_fn", "__hash__"}
_METADATA |= {"promote_types", "can_cast"}
_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "__format__"}
_IN_PLACE = re.compile(r"[a-z].*[^_]_|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)__|__setitem__|data=")
_REARRANGES = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "resize_", "as_strided_"}
_AUGMENTED = {"add_", "sub_", "mul_", "div_", "pow_", "remainder_", "floor_divide_"}
_AUGMENTED |= {f"__i{name}__" for name in ARITHMETIC}
_TAKES_FLAGS = re.compile("(__[ri]?)?(add|mul)_*")  # for a symbolic one, PyTorch 2.8 needs a tensor
# These fail rather than give an empty result, so a loop over their frames has at least one trip.
_NEVER_EMPTY = re.compile("conv|pool|stft|unfold|interpolate")
_LOOKS_UP = re.compile("embedding|gather|index_select|one_hot|take")
_IN_FLOAT32 = "computes in float64, where the graph has float32. Write it so that float32 is enough."
_DRAWS = re.compile("rand(n|int|perm)?(_like)?|bernoulli|multinomial|normal|poisson")
_JOINS = re.compile("(con)?cat(enate)?|[hv]stack")
_PICKS = re.compile("argwhere|nonzero|unique(_consecutive)?|where")
_MAY_COPY = {"reshape", "reshape_as", "flatten", "ravel"}
_IGNORED = {"requires_grad=", "retain_grad", "register_hook", "_assert_tensor_metadata"}
_ABOUT_GRADIENTS = {"requires_grad", "requires_grad=", "requires_grad_", "grad_fn"}
_USES_AUTOGRAD = "uses autograd, and the export has no backward pass. Write the gradient's formula out."


def name_of(function: Any) -> str:
    """That of ATen's operator, for a method, a function and the operator alike."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "") + "=" * (name == "__set__")
    if function is Tensor.where:  # its condition comes second
        return "where_self"
    return "im2col" if function is functional.unfold else name


def _is_called_by_user() -> bool:
    """Rewritten code reads `x.shape` through `runtime.attribute`."""
    caller = sys._getframe(2).f_code
    return is_users(caller.co_filename) or caller.co_name == "attribute"


_OF_ANY_TYPE = {**fourier.FUNCTIONS, **HIGHER_ORDER, **dict.fromkeys(_IGNORED, lambda *args, **kwargs: None)}
_STAND_INS: dict[str, Callable[..., Any]] = {
    "_set_grad_enabled": set_grad_enabled,
    "requires_grad_": lambda x, *args, **kwargs: x,
    **dict.fromkeys(["_assert", "_assert_async", "_assert_scalar"], lambda holds, *message: require(holds)),
    **_OF_ANY_TYPE,
    **complex_functions.OF_REAL_TENSORS,
    **functions.FUNCTIONS,
    **grouping.FUNCTIONS,
    **recurrent.FUNCTIONS,
    **self_updating.FUNCTIONS,
    **tensors.FUNCTIONS,
}


class Interception(TorchFunctionMode):
    def __init__(self, current: Recording, guards: Guards) -> None:
        super().__init__()
        self._recording, self._guards = current, guards
        self._replacing: list[str] = []  # a stand-in may call the function that it stands in for
        self._squeezes = Squeezes()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, args, kwargs = for_cpu(function, unwrapped(args), unwrapped(kwargs or {}))
        current, name = self._recording, name_of(function)
        if function is torch.ops.aten.item:
            with watching(None):
                return function(*args, **kwargs)
        asks = (
            name in _ABOUT_GRADIENTS and torch.is_grad_enabled() and (name == "requires_grad_" or _is_called_by_user())
        )
        if asks or name == "backward" or function is torch.autograd.grad:
            raise refusal(_USES_AUTOGRAD)
        if current.has_choices and any(isinstance(x, Choice) for x in leaves((args, kwargs))):
            with self:
                return lifted_through_lists(function, *args, **kwargs)
        if current.origins.untyped and not self._replacing and (name != "dtype" or _is_called_by_user()):
            widening.check_use(name, leaves((args, kwargs)))
        if name in _METADATA or (name.startswith("is_") and name != "is_nonzero"):
            if name in _SHAPES and _is_called_by_user():
                current.origins.note_read(args[0] if name in _SIZES else None)
                with self:
                    self._squeezes.note_query(name, args, kwargs)
            return function(*args, **kwargs)
        if any(map(sparse.is_sparse, leaves((args, kwargs)))):
            with self:
                return sparse.applied(function, name, args, kwargs)
        if name in _READS and name != "numpy" and current.constants.is_known(args[0]):
            return current.folded(function, *args, **kwargs)
        if name in _READS and name not in _STAND_INS:
            raise refusal(
                "hands a tensor's value to code that cannot be followed: numpy, a generator, or code with no source "
                "file. Write it with torch's functions, in a plain function in a .py file."
            )
        refuse_undefined((args, kwargs))
        if _TAKES_FLAGS.fullmatch(name) and isinstance(args[-1], torch.SymBool):
            with self:
                return function(*args[:-1], boxed(args[-1]), **kwargs)
        if _IN_PLACE.fullmatch(name) and current.constants.leaves_a_weight_as_it_is(function, args, kwargs):
            return args[0]
        if name in _REARRANGES and self._is_older(args[0]):
            raise refusal(
                f"rearranges a tensor in place in a branch, a loop or a state. Use what `{name[:-1]}` returns."
            )
        if name in _AUGMENTED and id(args[0]) in current.origins.promoted:  # where it is a number, `+=` makes a new one
            with self:
                args = (current.may_alias(args[0].clone(), args[0]), *args[1:])
            current.origins.promoted[id(args[0])] = args[0]
        with self:
            args = broadcasting.with_single_rows(name, args, kwargs)
        operands, is_direct = leaves((args, kwargs)), not self._replacing
        if is_direct:
            with self:
                self._squeezes.check(name, args, kwargs, operands)
        region = current.region  # a call that a `try` may catch leaves it, and so cannot be made again elsewhere
        result = self._replaced(function, name, args, kwargs)
        if result is NotImplemented:
            result = self._recorded(function, args, kwargs)
            with self:
                if self._guards.check():
                    refuse_if_awaited(RuntimeError)
        if doubles.is_double(result) and not current.keeps_float64 and _is_called_by_user():
            current.doubts.append((users_line(), _IN_FLOAT32))
        if _DRAWS.fullmatch(name):
            reason = f"the result of {users_line()}, which draws random numbers. Take them as an input."
            with self:
                return current.unavailable(reason, form(result))
        mixing.note_call(name, operands, result)
        broadcasting.note_offset(name, operands, result)
        if is_direct:
            self._squeezes.note_call(name, args, kwargs, operands, result)
            with self:
                widening.note_result(name, operands, result)
        if name in ("expand", "repeat"):
            current.origins.repeats[id(result)] = result, operands[0]
        if _IN_PLACE.fullmatch(name) or kwargs.get("inplace") or kwargs.get("out") is not None:
            for target in tree_leaves(leaves(kwargs["out"]) if kwargs.get("out") is not None else operands[0]):
                if not is_complex(target):  # whose parts are written one by one
                    current.constants.forget(target)
        elif name not in HIGHER_ORDER and current.region is region:
            current.constants.note(function, args, kwargs, result)
        if name in _MAY_COPY and is_direct and is_traced(result):
            with self:
                return as_reshaped(result, operands[0])
        if _NEVER_EMPTY.search(name):
            for x in leaves(result):
                if not all(map(current.sizes.is_nonnegative, margins := [n - 1 for n in current.sizes.shape(x)])):
                    refuse_if_awaited(RuntimeError)
                current.sizes.assume(*margins)
        if _LOOKS_UP.fullmatch(name) and any(map(self._is_unknown_index, operands)):
            refuse_if_awaited(IndexError, RuntimeError)
        return result

    def _is_unknown_index(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype == torch.int64 and not self._recording.constants.is_known(x)

    def _is_older(self, tensor: Tensor) -> bool:
        """Than the call, or than a branch or loop that is open. A list's item may be."""
        if id(tensor) in self._recording.origins.items:
            return True
        starts = [construct.start for construct in self._recording.open if construct.start]
        return not is_traced(tensor) or any(x is tensor for start in starts for _, x in start.tensors())

    def _replaced(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        given = leaves((args, kwargs))
        # A list of dynamic length is joined first, which comes back here with its complex items.
        if (
            any(map(is_complex, given))
            and name not in _OF_ANY_TYPE
            and not any(isinstance(x, SymbolicList) for x in given)
        ):
            stand_in, replacing = lambda *args, **kwargs: complex_functions.applied(name, args, kwargs), ""
        elif name in _STAND_INS and self._replacing[-1:] != [name]:
            stand_in, replacing = _STAND_INS[name], "" if name in (*HIGHER_ORDER, "tolist", "tensor") else name
        elif self._recording.keeps_float64 and doubles.needs_float32(name, given):
            stand_in, replacing = partial(doubles.in_float32, function), name
        else:
            return NotImplemented
        for x in () if _JOINS.fullmatch(name) else given:  # the stand-in may only look at its size
            self._recording.origins.note_read(x)
        self._replacing.append(replacing)
        try:
            with self:
                return stand_in(*args, **kwargs)
        finally:
            self._replacing.pop()

    def _recorded(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        current = self._recording

        def traced(x: Any) -> Any:
            if isinstance(x, SymbolicList):
                x.__torch_function__()
            current.origins.note_read(x)
            return self._with_known_sizes(current.stand_in(x)) if isinstance(x, Tensor) else x

        args, kwargs = mapped(traced, (args, kwargs))
        current.locate()
        self._guards.pending.clear()
        with current.operator(), watching(None), reads_as_numbers(leaves((args, kwargs))) as read:
            result = function(*args, **kwargs)
        if read:  # as in `torch.arange(lengths.max())`, where the capture has to make the number itself
            with self:
                numbers = {id(x): x.item() for x in read}
                args, kwargs = mapped(lambda x: numbers.get(id(x), x), (args, kwargs))
                return function(*args, **kwargs)
        for x in leaves(result):
            if isinstance(x, Tensor):
                current.sizes.declare_new(x.shape, self._most_chosen(name_of(function), leaves((args, kwargs))))
        return result

    def _most_chosen(self, name: str, operands: list[Any]) -> Dim:
        """Of an operator that picks some of a tensor's values."""
        tensors = [x for x in operands if isinstance(x, Tensor)]
        masks = [x for x in tensors[1:] if x.dtype == torch.bool] if name == "__getitem__" else []
        source = tensors if _PICKS.fullmatch(name) else masks
        return dims.product(self._recording.sizes.shape(source[0])) if len(source) == 1 else dims.UNBOUNDED

    def _with_known_sizes(self, x: Tensor) -> Tensor:
        """Such as that of a window, under `if len(window) == n`."""
        sizes = self._recording.sizes
        for axis, size in enumerate(x.shape if sizes.assumed.margins else ()):
            if not isinstance(size, int) and isinstance(length := sizes.pinned(sizes.dim(size)), int):
                x = view(x, Window(axis, 0, length))
        return x
