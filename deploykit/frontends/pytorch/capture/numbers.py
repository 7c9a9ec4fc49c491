"""Python's and numpy's functions of numbers, for those that are only known at run time."""

import math
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branches import raise_unless
from deploykit.frontends.pytorch.capture.conditions import require, truth
from deploykit.frontends.pytorch.capture.constants import leaves
from deploykit.frontends.pytorch.capture.lists import held
from deploykit.frontends.pytorch.capture.recording import NUMBERS, boxed, recording
from deploykit.frontends.pytorch.capture.runs import Run
from deploykit.frontends.pytorch.internals import is_traced
from deploykit.frontends.pytorch.user_code import is_users
from deploykit.frontends.pytorch.variables import SYMBOLIC

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@contextmanager
def python_arithmetic() -> Iterator[None]:
    """PyTorch's symbolic numbers follow the rules of algebra. Python's floats round at every step, and may be NaN."""
    with ExitStack() as patches:
        for kind in SYMBOLIC:
            for name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_COMPARISONS, "neg"):
                method = partial(_operation, name, getattr(kind, f"__{name}__", None))
                patches.enter_context(patch.object(kind, f"__{name}__", _as_method(method), create=True))
        yield


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*operands)


def _operation(name: str, original: Any, *operands: Any) -> Any:
    current = recording()
    if current.in_operator or not all(isinstance(x, NUMBERS) for x in operands):
        return NotImplemented if original is None else original(*operands)
    if any(isinstance(x, torch.SymBool) for x in operands) and (
        name not in ("eq", "ne") or not all(isinstance(x, bool | torch.SymBool) for x in operands)
    ):
        return getattr(whole(operands[0]), f"__{name}__")(*map(whole, operands[1:]))
    has_float = any(isinstance(x, float | torch.SymFloat) for x in operands)
    plain, is_ours = name.removeprefix("r"), not is_users(sys._getframe(2).f_code.co_filename)
    if plain in ("truediv", "floordiv", "mod") and not is_ours:
        _check_divisor(operands[name == plain], plain != "truediv" and not has_float)
    if has_float and plain in ("floordiv", "mod"):
        a, b = (boxed(x, torch.float64) for x in operands[:: 1 if name == plain else -1])
        return (a % b if plain == "mod" else a // b).item()
    operands = tuple(map(_rounded, operands))
    with current.operator():  # PyTorch comes back here with the same operands
        result = original(*operands)
    if isinstance(result, torch.SymInt) and result.node.expr.free_symbols & current.sizes.data and not is_ours:
        return simplified(result)
    may_be_nan = isinstance(result, torch.SymBool) and any(not x.is_integer for x in result.node.expr.free_symbols)
    return boxed(result).item() if may_be_nan else result


def _check_divisor(divisor: Any, is_whole: bool) -> None:
    if isinstance(divisor, SYMBOLIC):
        raise_unless(divisor != 0, ZeroDivisionError("division by zero"))
        if is_whole and truth(divisor < 0) is not True:  # the algebra of sizes takes a divisor of one sign
            require(divisor > 0)


def simplified(number: Any) -> Any:
    sizes = recording().sizes
    return number if (size := recording().named(old := sizes.dim(number))) is old else sizes.number(size)


def _rounded(number: Any) -> Any:
    """A new symbol in place of a formula that Python would have rounded by now."""
    is_formula = isinstance(number, torch.SymFloat) and not recording().sizes.is_exact(number)
    return boxed(number).item() if is_formula else number


def whole(number: Any) -> Any:
    """A bool as 0 or 1."""
    if not isinstance(number, torch.SymBool):
        return number
    sizes, symbol = recording().sizes, recording().item(boxed(number, torch.int64), 0, 1)
    sizes.definitions[sizes.dim(symbol)] = sizes.dim(number)
    return symbol


def _of_number(original: Any, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        numbers = [x.item() if isinstance(x, Tensor) else x for x in args]
        if not any(isinstance(x, SYMBOLIC) for x in numbers):
            return original(*numbers, **kwargs)
        result = symbolic(*(_rounded(whole(x)) for x in numbers))
        if isinstance(result, torch.SymInt):
            recording().sizes.dim(result)
        return result

    return call


def _log2(x: Any) -> Any:
    return torch.sym_float(x).__sym_log2__() if isinstance(x, SYMBOLIC) else math.log2(x)


def _through_a_tensor(function: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    return lambda x: function(boxed(x).float()).item()


def _periodic(function: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    """A phase that has grown large needs all its bits until it is reduced."""
    return lambda x: _through_a_tensor(function)(x - torch.sym_int(x / math.tau) * math.tau)


def _of_list(original: Any, reduction: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    """A statistic of a list of numbers."""

    def call(data: Any, *args: Any, **kwargs: Any) -> Any:
        items = data if isinstance(data, Tensor) else list(data)
        if not any(isinstance(x, (Run, *SYMBOLIC)) or is_traced(x) for x in leaves(items)):
            return original(items, *args, **kwargs)
        if args or kwargs:
            raise TypeError(f"`{original.__name__}` takes only a list here")
        values = (items if isinstance(items, Tensor) else held(items)).flatten()
        return reduction(values if values.is_floating_point() else values * boxed(1.0).unsqueeze(0)).item()

    return call


def _mean(values: Tensor) -> Tensor:
    return values.sum() / boxed(values.shape[0], torch.int64)


def _variance(values: Tensor) -> Tensor:
    return _mean((gaps := values - _mean(values)) * gaps)


def _median(values: Tensor) -> Tensor:
    ordered, count = values.sort()[0], values.shape[0]
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2


def _of_array(original: Any, of_tensors: Callable[..., Any], of_numbers: Any = None) -> Callable[..., Any]:
    """While it is captured, what `.numpy()` gives is still a tensor."""

    def call(*args: Any, **kwargs: Any) -> Any:
        args = tuple(list(x) if isinstance(x, deque) else x for x in args)
        found = leaves(args)
        if not any(isinstance(x, (Run, *SYMBOLIC)) or is_traced(x) for x in found):
            return original(*args, **kwargs)
        if of_numbers and not any(isinstance(x, Run | Tensor) for x in found):
            return of_numbers(*args)
        return of_tensors(torch.as_tensor(args[0]), *args[1:], **kwargs)

    return call


def _array(x: Tensor, dtype: Any = None) -> Tensor:
    return x.clone() if dtype is None else x.to(getattr(torch, np.dtype(dtype).name))


_NUMBERS: dict[Any, Callable[..., Any]] = {
    int: torch.sym_int,
    float: torch.sym_float,
    round: round,
    divmod: lambda a, b: (a // b, a % b),
    math.ceil: math.ceil,
    math.floor: math.floor,
    math.trunc: torch.sym_int,
    math.sqrt: torch.sym_sqrt,
    math.pow: lambda a, b: torch.sym_float(a) ** b,
    math.log: lambda x, base=math.e: _log2(x) / _log2(base),
    math.log2: _log2,
    math.log10: lambda x: _log2(x) / _log2(10),
    **{getattr(math, name): _through_a_tensor(getattr(torch, name)) for name in ("exp", "tanh")},
    **{getattr(math, name): _periodic(getattr(torch, name)) for name in ("sin", "cos")},
    math.fabs: lambda x: abs(torch.sym_float(x)),
    math.isnan: lambda x: x != x,
    math.isinf: lambda x: abs(x) == math.inf,
    math.isfinite: lambda x: abs(x) < math.inf,
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {function: _of_number(function, x) for function, x in _NUMBERS.items()}
_ARRAYS: dict[Any, tuple[Any, ...]] = {
    np.array: (_array,),
    np.asarray: (_array,),
    np.argsort: (lambda x, axis=-1, kind=None: x.argsort(dim=axis, stable=True),),
    np.sort: (lambda x, axis=-1: x.sort(axis)[0],),
    np.argmax: (torch.argmax,),
    np.max: (lambda x, axis=(): x.amax(axis),),
    np.min: (lambda x, axis=(): x.amin(axis),),
    np.sum: (torch.sum, sum),
    np.prod: (torch.prod, math.prod),
    np.ceil: (torch.ceil, FUNCTIONS[math.ceil]),
    np.floor: (torch.floor, FUNCTIONS[math.floor]),
    np.sqrt: (torch.sqrt, torch.sym_sqrt),
    np.log: (torch.log, FUNCTIONS[math.log]),
    np.log2: (torch.log2, _log2),
    np.abs: (torch.abs, abs),
    np.clip: (torch.clamp, lambda x, least, most: torch.sym_min(torch.sym_max(x, least), most)),
    np.maximum: (torch.maximum, torch.sym_max),
    np.minimum: (torch.minimum, torch.sym_min),
    np.exp: (torch.exp, FUNCTIONS[math.exp]),
    np.arange: (None, torch.arange),
    np.zeros: (None, torch.zeros),
    np.ones: (None, torch.ones),
}
FUNCTIONS |= {function: _of_array(function, *forms) for function, forms in _ARRAYS.items()}
_STATISTICS: dict[Any, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys([np.mean, statistics.mean, statistics.fmean], _mean),
    **dict.fromkeys([np.median, statistics.median], _median),
    **dict.fromkeys([np.var, statistics.pvariance], _variance),
    **dict.fromkeys([np.std, statistics.pstdev], lambda values: _variance(values).sqrt()),
}
FUNCTIONS |= {function: _of_list(function, reduction) for function, reduction in _STATISTICS.items()}
FUNCTIONS[bool] = lambda value=False: truth(value)
