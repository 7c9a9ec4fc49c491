"""Python's float arithmetic as linear forms, whose slack covers the rounding.

A clock that is added to for ever would stop at last, and no window of its readings would have a bound. The slack is
enough for one that stays below 2^32, or below 2^39 of its steps.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any, Protocol

from deploykit.frontends.pytorch.capture.bounding.polyhedra import Linear, Polyhedron, Rational
from deploykit.frontends.pytorch.capture.tracing.definitions import Computed, unchanged

_LARGEST = 1 << 32
# How far below and above the integer a float may lie that is rounded to it.
_ROUNDINGS: dict[Any, tuple[Rational, Rational]] = {
    math.floor: (0, 1),
    math.ceil: (1, 0),
    math.trunc: (1, 1),
    round: (Fraction(1, 2), Fraction(1, 2)),
}
_ORDERS: dict[Any, int] = {operator.ge: 1, operator.gt: 1, operator.le: -1, operator.lt: -1}


class Deciding(Protocol):
    polyhedron: Polyhedron

    def choose(self, question: Any, yes: Linear, no: Linear) -> bool: ...

    def assume(self, *margins: Linear) -> None: ...

    def variable(self) -> Linear: ...


def constant(number: float | None) -> Linear | None:
    return Linear((Fraction(number),)) if number is not None and abs(number) < _LARGEST else None


def rounding(step: Rational) -> Rational:
    """Of an operation with that constant."""
    return max(Fraction(1, 1 << 22), abs(Fraction(step)) / (1 << 14))


def computed(path: Deciding, made: Computed, operands: list[Linear | None], is_exact: bool) -> Linear | None:
    """None if it may be anything, NaN too."""
    forms = [form for form in operands if form is not None]
    if len(forms) < len(operands):
        return None
    ends = [path.polyhedron.bounds(form) for form in forms] if is_exact else ()
    if ends and all(least == most for least, most in ends):
        return _as_python(made.function, [least for least, _ in ends])
    return _of_two(path, made, *forms) if forms[1:] else _of_one(path, made, forms[0])


def _as_python(function: Callable[..., Any], numbers: list[Any]) -> Linear | None:
    try:
        result = function(*map(float, numbers))
    except (ArithmeticError, ValueError):
        return None
    return Linear((int(result),)) if isinstance(result, int) else constant(result) if type(result) is float else None


def _of_one(path: Deciding, made: Computed, x: Linear) -> Linear | None:
    if made.function in (unchanged, operator.neg):
        return made.function(x)
    if made.function is abs:
        return x if path.choose(made, x, -x) else -x
    if made.function not in _ROUNDINGS:
        return None
    is_floor = made.function is math.trunc and path.polyhedron.highest(-x) <= 0
    (below, above), whole = _ROUNDINGS[math.floor if is_floor else made.function], path.variable()
    path.assume(x - whole + below, whole + above - x)
    return whole


def _of_two(path: Deciding, made: Computed, a: Linear, b: Linear) -> Linear | None:
    function, step = made.function, a.constant if b.constant is None else b.constant
    if function in (operator.add, operator.sub):
        return _rounded(function(a, b), step or 0)
    if function is operator.mul and step is not None:
        product = (b if b.constant is None else a) * step
        return product if abs(step) == 1 else _rounded(product, step)
    if function is operator.truediv and b.constant:
        return _rounded(a * (factor := 1 / Fraction(b.constant)), factor)
    if function in (operator.floordiv, operator.mod) and (b.constant or 0) > 0:
        whole = _floor(path, made, a * (1 / Fraction(period := b.terms[0])))
        return whole if function is operator.floordiv else _rounded(a - whole * period, period)
    if function in (max, min):
        return a if path.choose(made, a - b, b - a) == (function is max) else b
    if function in _ORDERS:
        margin = (a - b) * _ORDERS[function]
        return Linear((int(path.choose(made, margin, -margin)),))
    if function in (operator.eq, operator.ne):
        is_equal = path.choose((made, 1), a - b, b - a) and path.choose((made, -1), b - a, a - b)
        return Linear((int(is_equal == (function is operator.eq)),))
    return None


def _floor(path: Deciding, made: Computed, x: Linear) -> Linear:
    """A phase that wraps around has one of two, and the path forks on which."""
    least, most = path.polyhedron.bounds(x)
    if most - least < 2:
        whole = math.floor(least)
        while path.choose((made, whole), x - whole - 1, -x + whole + 1):
            whole += 1
        return Linear((whole,))
    path.assume(x - (form := path.variable()), form + 1 - x)
    return form


def _rounded(exact: Linear, step: Rational) -> Linear:
    return replace(exact, slack=exact.slack + rounding(step))
