"""The functions of float64, to within a few units in the last place.

ONNX Runtime has Exp, Log, Pow, Sin, Cos and Tanh for that type, and so the rest are written with those.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from deploykit.frontends.pytorch.translation.rules import elementwise, reductions
from deploykit.frontends.pytorch.translation.rules.adapters import FLOAT, Rule, typed
from deploykit.frontends.pytorch.translation.scope import Operand, Scope

DOUBLE = torch.float64
_ZERO, _HALF, _ONE, _TWO, _PI = map(np.float64, (0, 0.5, 1, 2, math.pi))
# They add up to pi. All but the last have 24 bits, so their products with a count of half turns are exact.
_PI_PARTS = np.array([3.141592502593994, 1.5099578831723193e-07, 1.078060505991553e-14, 6.564007085747001e-22])
_MOST_HALF_TURNS = np.float64(2**28)
# erf(x) / x as a series in x * x, for x below 1.
_ERF_SERIES = np.array([2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)])
_ERFC_NODES = np.arange(0.25, 6.5, 0.5) ** 2


def _sine(op_type: str, g: Scope, x: Any) -> Any:
    """Of several numbers at once, ONNX Runtime's own has too few bits of pi to get the sign right near a zero."""
    if all(size == 1 for size in g.shape):
        return g.op(op_type, x)
    shift = _HALF if op_type == "Cos" else _ZERO
    count = g.Round(g.Add(g.Div(x, _PI), shift))
    rest = reduce(lambda left, part: g.Sub(left, g.Mul(g.Sub(count, shift), part)), _PI_PARTS, x)
    sign = g.Sub(_ONE, g.Mul(g.Sub(count, g.Mul(g.Floor(g.Mul(count, _HALF)), _TWO)), _TWO))
    return g.Where(g.Less(g.Abs(count), _MOST_HALF_TURNS), g.Mul(g.Sin(rest), sign), g.op(op_type, x))


def _atan2(g: Scope, rise: Any, run: Any) -> Any:
    """Turning back by float32's angle leaves one so small that it equals its tangent."""
    a, b = g.Abs(rise), g.Abs(run)
    is_steep = g.Greater(a, b)
    slope = g.Where(is_steep, g.Div(b, a), g.Div(a, b))
    rough = typed(g, g.Atan(typed(g, slope, DOUBLE, FLOAT)), FLOAT)
    sine, cosine = g.Sin(rough), g.Cos(rough)
    angle = g.Add(rough, g.Div(g.Sub(g.Mul(slope, cosine), sine), g.Add(cosine, g.Mul(slope, sine))))
    angle = g.Where(g.Equal(a, b), g.Mul(g.Sign(a), _PI / 4), g.Where(is_steep, g.Sub(_PI / 2, angle), angle))
    return elementwise.in_quadrant(g, angle, rise, run)


def _other_side(g: Scope, x: Any) -> Any:
    """Of a right triangle whose longest is 1."""
    return g.Sqrt(g.Mul(g.Sub(_ONE, x), g.Add(_ONE, x)))


def _cosh(g: Scope, x: Any) -> Any:
    root = g.Exp(g.Mul(g.Abs(x), _HALF))  # whose square may overflow
    half = g.Mul(g.Mul(root, _HALF), root)
    return g.Add(half, g.Div(_HALF / 2, half))


def _log1p(g: Scope, x: Any) -> Any:
    return elementwise.RULES["log1p"](g, Operand(x, g.shape, DOUBLE))


def _asinh(g: Scope, x: Any) -> Any:
    size, inverse = g.Abs(x), g.Reciprocal(g.Abs(x))
    excess = g.Div(size, g.Add(inverse, g.Sqrt(g.Add(g.Mul(inverse, inverse), _ONE))))
    return g.Mul(g.Sign(x), _log1p(g, g.Add(size, excess)))


def _acosh(g: Scope, x: Any) -> Any:
    return _log1p(g, g.Add(g.Sub(x, _ONE), g.Mul(g.Sqrt(g.Sub(x, _ONE)), g.Sqrt(g.Add(x, _ONE)))))


def _logarithm(base: float, g: Scope, x: Any) -> Any:
    """The nearest power of the base is taken out first, so that of a power is whole."""
    unit, most = np.float64(math.log(base)), np.float64(math.log(np.finfo(float).max, base) // 1 - 1)
    whole = g.Clip(g.Round(g.Div(g.Log(x), unit)), 1 - most, most)
    return g.Add(whole, g.Div(g.Log(g.Div(x, g.Pow(np.float64(base), whole))), unit))


def _near_erf(g: Scope, x: Any) -> Any:
    return g.Mul(x, reduce(lambda total, term: g.Add(g.Mul(total, g.Mul(x, x)), term), _ERF_SERIES[::-1]))


def _far_erfc(g: Scope, x: Any) -> Any:
    """Of the magnitude: the midpoint rule on Craig's integral, and what its pole adds (Chiarella and Reichel)."""
    size = g.Min(g.Abs(x), np.float64(30))
    terms = g.Div(np.exp(-_ERFC_NODES) / _PI, g.Add(g.Unsqueeze(g.Mul(size, size), [-1]), _ERFC_NODES))
    head = typed(g, typed(g, size, DOUBLE, FLOAT), FLOAT)  # whose square is exact
    bell = g.Mul(g.Exp(g.Neg(g.Mul(head, head))), g.Exp(g.Mul(g.Sub(head, size), g.Add(head, size))))
    pole = g.Where(g.Less(size, 2 * _PI), g.Div(_TWO, g.Add(g.Exp(g.Mul(size, 4 * _PI)), _ONE)), _ZERO)
    return g.Add(g.Mul(g.Mul(size, g.ReduceSum(terms, [-1], keepdims=0)), bell), pole)


def _erf(g: Scope, x: Any) -> Any:
    return g.Where(g.Less(g.Abs(x), _ONE), _near_erf(g, x), g.Mul(g.Sign(x), g.Sub(_ONE, _far_erfc(g, x))))


def _erfc(g: Scope, x: Any) -> Any:
    return g.Where(g.Less(x, _HALF), g.Sub(_ONE, _erf(g, x)), _far_erfc(g, x))


_INVERSES: dict[str, Callable[..., Any]] = {
    "sin": lambda g, x: _atan2(g, x, _other_side(g, x)),
    "cos": lambda g, x: _atan2(g, _other_side(g, x), x),
    "tan": lambda g, x: _atan2(g, x, _ONE),
    "tan2": _atan2,
    "sinh": _asinh,
    "cosh": _acosh,
    "tanh": lambda g, x: g.Mul(g.Sub(_log1p(g, x), _log1p(g, g.Neg(x))), _HALF),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{prefix + name: function for name, function in _INVERSES.items() for prefix in ("a", "arc")},
    "sin": partial(_sine, "Sin"),
    "cos": partial(_sine, "Cos"),
    "tan": lambda g, x: g.Div(_sine("Sin", g, x), _sine("Cos", g, x)),
    "sinh": lambda g, x: g.Mul(g.Tanh(x), _cosh(g, x)),
    "cosh": _cosh,
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    "erf": _erf,
    "erfc": _erfc,
    "sigmoid": lambda g, x: g.Reciprocal(g.Add(g.Exp(g.Neg(x)), _ONE)),  # ONNX Runtime's own loses small results
}
_DECOMPOSED = "celu elu gelu hardsigmoid hardswish leaky_relu prelu selu silu _log_softmax _softmax log_softmax softmax"


def _rule(name: str) -> Rule:
    def rule(g: Scope, x: Any, **rest: Any) -> Any:
        if g.dtype != DOUBLE:
            return elementwise.RULES[name](g, x, **rest)
        return _FUNCTIONS[name](g, g.cast(x), *([g.cast(rest["other"])] if "other" in rest else []))

    return rule


def _unless_double(rule: Rule) -> Rule:
    return lambda g, x, **rest: NotImplemented if g.dtype == DOUBLE else rule(g, x, **rest)


# They take the place of those in `elementwise` and `reductions`. PyTorch writes the other spellings with these.
RULES: dict[str, Rule] = {name: _rule(name) for name in _FUNCTIONS if name in elementwise.RULES}
RULES |= {name: _unless_double((elementwise.RULES | reductions.RULES)[name]) for name in _DECOMPOSED.split()}
