"""Python's functions of numbers, for those that are only known at run time. Each fails where Python's own does."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import raise_unless
from deploykit.frontends.pytorch.capture.python.numbers import (
    check_divisor,
    divided,
    is_measured,
    is_numpys,
    rounded,
    whole,
)
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, recording, refusal
from deploykit.frontends.pytorch.capture.tracing.sizes import both, either
from deploykit.frontends.pytorch.capture.values.widening import is_promoted_number
from deploykit.frontends.pytorch.tables import is_record_class
from deploykit.frontends.pytorch.variables import SYMBOLIC

_LARGEST_EXPONENT = math.log(sys.float_info.max)
LOG_ERROR = 2 * sys.float_info.epsilon  # of a quotient of two logarithms, as a share of it
_MOST_DIGITS = 10  # a higher power of ten has more bits than a float32


def _of_number(original: Any, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        numbers = [_number(x, "__int__" if original is int else "__float__") for x in args]
        if not any(isinstance(x, SYMBOLIC) for x in numbers):
            return original(*numbers, **kwargs)
        result = symbolic(*(rounded(whole(x)) for x in numbers), **kwargs)
        if isinstance(result, torch.SymInt):
            recording().sizes.dim(result)
        return result

    return call


def _number(value: Any, conversion: str) -> Any:
    """Python would insist on a plain number from an object's own method."""
    if is_record_class(type(value)) and hasattr(value, conversion):
        return getattr(value, conversion)()
    return value.item() if isinstance(value, Tensor) else value


def _within(is_outside: Callable[[Any], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """NaN is inside each domain."""

    def checked(x: Any, *rest: Any) -> Any:
        raise_unless(torch.sym_not(is_outside(x)), ValueError("math domain error"))
        return function(x, *rest)

    return checked


def _to_whole(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def checked(x: Any) -> Any:
        if is_measured(x):
            raise_unless(abs(x) != math.inf, OverflowError("cannot convert float infinity to integer"))
            raise_unless(_is_finite(x), ValueError("cannot convert float NaN to integer"))
        return function(x)

    return checked


def _is_finite(x: Any) -> Any:
    return abs(x) < math.inf


def log2(x: Any) -> Any:
    return torch.sym_float(x).__sym_log2__() if isinstance(x, SYMBOLIC) else math.log2(x)


def log(x: Any, base: Any = None) -> Any:
    natural = boxed(x, torch.float64).log().item() if isinstance(x, SYMBOLIC) else math.log(x)
    return natural if base is None else natural / log(base)


def _log10(x: Any) -> Any:
    """That of a power of ten is whole."""
    rough = boxed(x, torch.float64).log() / boxed(math.log(10))
    return torch.where((rough - rough.round()).abs() <= rough.abs() * LOG_ERROR, rough.round(), rough).item()


def _widened(x: Tensor) -> Tensor:
    """A float64 tensor keeps its 64 bits in the graph only where it meets one of Python's floats."""
    return x.double() * boxed(1.0)


def _wide_exp(x: Tensor) -> Tensor:
    """Over the whole range of a float64, by the exp of a float32, which is the one that a microcontroller has."""
    near = x.clamp(-80, 80)
    far = _widened(((x - near) / 8).float().exp())
    return near.float().exp() * far.square().square().square()


def _narrow(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*(x.float() for x in operands)).double()


def _periodic(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A phase that has grown large needs all its bits until it is reduced."""
    return lambda x: _narrow(function)(x - (x / math.tau).long().double() * math.tau)


# By PyTorch's names, for float64 tensors. ONNX Runtime and small processors have most of these for float32 alone.
OF_DOUBLES: dict[str, Callable[..., Tensor]] = {
    "exp": _wide_exp,
    "expm1": lambda x: torch.where(x < 80, _narrow(torch.expm1)(x), _wide_exp(x)),
    "cosh": lambda x: (_wide_exp(x) + _wide_exp(-x)) / 2,
    "sinh": lambda x: torch.where(x.abs() < 80, _narrow(torch.sinh)(x), (_wide_exp(x) - _wide_exp(-x)) / 2),
    **{name: _narrow(getattr(torch, name)) for name in ("tanh", "erf", "asin", "acos", "atan", "atan2")},
    **{name: _periodic(getattr(torch, name)) for name in ("sin", "cos", "tan")},
    **{name: getattr(torch, name) for name in ("copysign", "fmod", "log1p")},
}


def _through_tensors(name: str, *numbers: Any) -> Any:
    return OF_DOUBLES[name](*(boxed(x, torch.float64) for x in numbers)).item()


def _exp(x: Any) -> Any:
    raise_unless(torch.sym_not(both(x > _LARGEST_EXPONENT, x < math.inf)), OverflowError("math range error"))
    return _through_tensors("exp", x)


def _fmod(x: Any, y: Any) -> Any:
    raise_unless(y != 0, ValueError("math domain error"))
    return _through_tensors("fmod", x, y)


def _divmod(a: Any, b: Any) -> Any:
    check_divisor(b)
    return divided(a, b)


def _round(number: Any, ndigits: Any = None) -> Any:
    """Python rounds by the number's exact value: 0.15 is a little less than that, though 0.15 * 10 is 1.5."""
    if ndigits is None:
        return _to_whole(round)(number)
    if not isinstance(ndigits, int) or not 0 <= ndigits <= _MOST_DIGITS:
        raise refusal(f"rounds to other than 0 to {_MOST_DIGITS} digits. Scale it, and round to a whole number.")
    if isinstance(number, torch.SymInt):
        return number
    x, scale = boxed(number), 10.0**ndigits
    tie, head = (x * scale).floor() + 0.5, x.float().double()
    gap = (head * scale - tie) + (x - head) * scale  # each product is exact
    return (torch.where(gap > 0, tie + 0.5, torch.where(gap < 0, tie - 0.5, tie.round())) / scale).item()


def _isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    gap = abs(torch.sym_float(a - b))
    is_near = either(gap <= abs_tol, either(gap <= rel_tol * abs(a), gap <= rel_tol * abs(b)))
    return either(a == b, both(is_near, _is_finite(gap)))


_positive = partial(_within, lambda x: x <= 0)
_NUMBERS: dict[Any, Callable[..., Any]] = {
    int: _to_whole(torch.sym_int),
    float: lambda x: boxed(x, torch.float64).item() if is_numpys(x) or is_promoted_number(x) else torch.sym_float(x),
    round: _round,
    divmod: _divmod,
    **{getattr(math, name): partial(_through_tensors, name) for name in OF_DOUBLES},
    math.acos: _within(lambda x: abs(x) > 1, partial(_through_tensors, "acos")),
    math.asin: _within(lambda x: abs(x) > 1, partial(_through_tensors, "asin")),
    math.ceil: _to_whole(math.ceil),
    math.degrees: lambda x: x * (180 / math.pi),
    math.exp: _exp,
    math.fabs: lambda x: abs(torch.sym_float(x)),
    math.floor: _to_whole(math.floor),
    math.fmod: _fmod,
    math.hypot: lambda *sides: torch.sym_sqrt(sum(x * x for x in sides)),
    math.isclose: _isclose,
    math.isfinite: _is_finite,
    math.isinf: lambda x: abs(x) == math.inf,
    math.isnan: lambda x: x != x,
    math.log: _positive(log),
    math.log10: _positive(_log10),
    math.log1p: _within(lambda x: x <= -1, partial(_through_tensors, "log1p")),
    math.log2: _positive(log2),
    math.pow: lambda a, b: torch.sym_float(a) ** b,
    math.radians: lambda x: x * (math.pi / 180),
    math.sqrt: _within(lambda x: x < 0, torch.sym_sqrt),
    math.trunc: _to_whole(torch.sym_int),
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {function: _of_number(function, x) for function, x in _NUMBERS.items()}
FUNCTIONS[bool] = lambda value=False: truth(value)
