"""Python's functions of numbers, for those that are only known at run time. Each fails where Python's own does."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import raise_unless
from deploykit.frontends.pytorch.capture.python.arrays import as_pythons
from deploykit.frontends.pytorch.capture.python.lists import held
from deploykit.frontends.pytorch.capture.python.numbers import (
    check_divisor,
    divided,
    is_measured,
    rounded,
    whole,
)
from deploykit.frontends.pytorch.capture.python.powers import float_power
from deploykit.frontends.pytorch.capture.python.sequences import listed, sum_in_order
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, recording, refusal
from deploykit.frontends.pytorch.capture.tracing.sizes import both, either
from deploykit.frontends.pytorch.capture.values.symbolic_lists import is_symbolic
from deploykit.frontends.pytorch.capture.values.widening import is_promoted_number
from deploykit.frontends.pytorch.tables import is_record_class
from deploykit.frontends.pytorch.variables import SYMBOLIC

_MOST_DIGITS = 10  # a higher power of ten has more bits than a float32


def _of_number(original: Any, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        numbers = [_number(x, "__int__" if original is int else "__float__") for x in args]
        if not any(isinstance(x, SYMBOLIC) for x in numbers):
            return original(*numbers, **kwargs)
        numbers = (
            numbers if original in (round, divmod) else [x if is_promoted_number(x) else as_pythons(x) for x in numbers]
        )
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
    return _on_tensors(torch.log2, x) if isinstance(x, SYMBOLIC) else math.log2(x)


def log(x: Any, base: Any = None) -> Any:
    natural = _on_tensors(torch.log, x) if isinstance(x, SYMBOLIC) else math.log(x)
    return natural if base is None else natural / log(base)


def _on_tensors(function: Callable[..., Tensor], *numbers: Any) -> Any:
    return function(*(boxed(x, torch.float64) for x in numbers)).item()


def _growing(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    result = _on_tensors(function, x)
    raise_unless(either(abs(result) != math.inf, abs(x) == math.inf), OverflowError("math range error"))
    return result


def _fmod(x: Any, y: Any) -> Any:
    raise_unless(y != 0, ValueError("math domain error"))
    return _on_tensors(torch.fmod, x, y)


def _hypot(*sides: Tensor) -> Tensor:
    """Scaled by a power of two where the squares would overflow or vanish."""
    stacked = torch.stack(sides)
    longest = stacked.abs().amax()
    scale = torch.where(longest > 1e150, boxed(2.0**-600), torch.where(longest < 1e-150, boxed(2.0**600), boxed(1.0)))
    return (stacked * scale).square().sum().sqrt() / scale


def _modf(x: Any) -> tuple[Any, Any]:
    integral = _on_tensors(torch.trunc, x)
    return x - integral, integral


def _isqrt(n: Any) -> Any:
    """A float may round the root up to the next whole number."""
    root = boxed(n, torch.float64).sqrt().long()
    return (root - (root * root > boxed(n)).long()).item()


def _fsum(numbers: Any) -> Any:
    """With about twice the bits of a float, where Python's has all that it needs."""
    numbers = list(listed(numbers))
    if not is_symbolic(numbers):
        numbers = [_number(x, "__float__") for x in numbers]
        if not any(isinstance(x, SYMBOLIC) for x in numbers):
            return math.fsum(numbers)
    return sum_in_order(boxed(held([0.0, *numbers]), torch.float64), compensates=True).item()


def _divmod(a: Any, b: Any) -> Any:
    check_divisor(b)
    return divided(a, b)


def _round(number: Any, ndigits: Any = None) -> Any:
    """Python rounds by the number's exact value: 0.15 is a little less than that, though 0.15 * 10 is 1.5."""
    if ndigits is None:
        return as_pythons(_to_whole(round)(number))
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


_UNBOUNDED = ("asinh", "atan", "atan2", "copysign", "cos", "erf", "erfc", "sin", "tan", "tanh")
# What is outside each one's domain.
_BOUNDED: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["asin", "acos"], lambda x: abs(x) > 1),
    "acosh": lambda x: x < 1,
    "atanh": lambda x: abs(x) >= 1,
    "log10": lambda x: x <= 0,
    "log1p": lambda x: x <= -1,
}
_GROWING = ("exp", "exp2", "expm1", "sinh", "cosh")
_positive = partial(_within, lambda x: x <= 0)
_NUMBERS: dict[Any, Callable[..., Any]] = {
    int: _to_whole(torch.sym_int),
    float: lambda x: boxed(x, torch.float64).item() if is_promoted_number(x) else torch.sym_float(x),
    round: _round,
    divmod: _divmod,
    **{getattr(math, name): partial(_on_tensors, getattr(torch, name)) for name in _UNBOUNDED},
    **{getattr(math, name): _within(x, partial(_on_tensors, getattr(torch, name))) for name, x in _BOUNDED.items()},
    **{getattr(math, name): partial(_growing, getattr(torch, name)) for name in _GROWING},
    math.ceil: _to_whole(math.ceil),
    math.degrees: lambda x: x * (180 / math.pi),
    math.fabs: lambda x: abs(torch.sym_float(x)),
    math.floor: _to_whole(math.floor),
    math.fmod: _fmod,
    math.hypot: partial(_on_tensors, _hypot),
    math.isclose: _isclose,
    math.isfinite: _is_finite,
    math.isinf: lambda x: abs(x) == math.inf,
    math.isnan: lambda x: x != x,
    math.isqrt: _within(lambda n: n < 0, _isqrt),
    math.log: _positive(log),
    math.log2: _positive(log2),
    math.modf: _modf,
    math.pow: lambda a, b: float_power(torch.sym_float(a), b, *[ValueError("math domain error")] * 2),
    math.radians: lambda x: x * (math.pi / 180),
    math.sqrt: _within(lambda x: x < 0, torch.sym_sqrt),
    math.trunc: _to_whole(torch.sym_int),
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {function: _of_number(function, x) for function, x in _NUMBERS.items()}
FUNCTIONS[bool] = lambda value=False: as_pythons(truth(value))
FUNCTIONS[math.dist] = lambda p, q: FUNCTIONS[math.hypot](*(a - b for a, b in zip(p, q, strict=True)))
FUNCTIONS[math.fsum] = _fsum
