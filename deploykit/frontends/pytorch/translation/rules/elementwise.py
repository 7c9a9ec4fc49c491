"""Arithmetic and activations."""

import math
from functools import partial, reduce
from typing import Any

import torch

from deploykit.frontends.pytorch.translation.rules import logic
from deploykit.frontends.pytorch.translation.rules.adapters import Rule, widened
from deploykit.frontends.pytorch.translation.scope import Operand, Scope

# A fit of `log(erfc(x) / t) + x * x` in powers of `t = 2 / (x + 2)`, within 2e-7 from x = 0.5 to 30.
_ERFC_EXPONENT = (
    *(-1.265508033, 0.999846868, 0.377120302, 0.069538609, -0.04432297),
    *(-0.169501693, -0.266754036, 0.482440975, -0.18327316),
)


def _scaled(g: Scope, x: Any, factor: Any) -> Any:
    return g.cast(x) if isinstance(factor, int | float) and factor == 1 else g.Mul(g.cast(x), g.cast(factor))


def _unary(op_type: str) -> Rule:
    return lambda g, x, **_: g.op(op_type, g.cast(x))


def _rounding(op_type: str) -> Rule:
    def rule(g: Scope, x: Operand, decimals: int = 0, **_: Any) -> Any:
        if not x.dtype.is_floating_point:
            return NotImplemented if decimals else x
        if not decimals:
            return g.op(op_type, x)
        scale = g.cast(10.0 ** abs(decimals))
        return g.Div(g.Round(g.Mul(x, scale)), scale) if decimals > 0 else g.Mul(g.Round(g.Div(x, scale)), scale)

    return rule


def _binary(op_type: str) -> Rule:
    return lambda g, x, other, alpha=1, **_: g.op(op_type, g.cast(x), _scaled(g, other, alpha))


def _sum_of_bools(g: Scope, x: Any, other: Any, alpha: Any = 1, **_: Any) -> Any:
    return g.Or(g.cast(x), g.cast(other)) if alpha else g.expanded(x, g.shape)


def _skipping_nan(op_type: str, g: Scope, x: Any, other: Any, **_: Any) -> Any:
    a, b = g.cast(x), g.cast(other)
    if not g.dtype.is_floating_point:
        return g.op(op_type, a, b)
    return g.Where(g.IsNaN(a), b, g.Where(g.IsNaN(b), a, g.op(op_type, a, b)))


def _trunc(g: Scope, x: Any) -> Any:
    return g.Mul(g.Sign(x), g.Floor(g.Abs(x)))


def _sign(g: Scope, x: Operand, **_: Any) -> Any:
    """That of NaN is 0."""
    return g.Where(g.IsNaN(x), g.cast(0), g.Sign(x)) if x.dtype.is_floating_point else g.Sign(g.cast(x))


def _fmod(g: Scope, x: Any, other: Any, **_: Any) -> Any:
    a, b = g.cast(x), g.cast(other)
    # ONNX Runtime would take integers through float64.
    return g.Mod(a, b, fmod=1) if g.dtype.is_floating_point else g.Sub(a, g.Mul(g.Div(a, b), b))


def _has_other_sign(g: Scope, rest: Any, divisor: Any) -> Any:
    return g.Less(g.Mul(rest, g.Sign(divisor)), g.cast(0))


def _remainder(g: Scope, x: Any, other: Any, **_: Any) -> Any:
    a, b = g.cast(x), g.cast(other)
    if not g.dtype.is_floating_point:
        return g.Mod(a, b)
    rest = g.Mod(a, b, fmod=1)
    return g.Where(_has_other_sign(g, rest, b), g.Add(rest, b), rest)


def _div(g: Scope, x: Any, other: Any, rounding_mode: str | None = None, **_: Any) -> Any:
    a, b = g.cast(x), g.cast(other)
    if rounding_mode != "floor":
        return _trunc(g, g.Div(a, b)) if rounding_mode and g.dtype.is_floating_point else g.Div(a, b)
    if not g.dtype.is_floating_point:
        is_like_a_size = g.dtype == torch.int64 and isinstance(other, int) and other > 0  # whose formula this keeps
        return g.Div(g.Sub(a, g.Mod(a, b)), b) if is_like_a_size else logic.floor_quotient(g, a, b)
    # As in Python, 1 // 0.1 is 9, though 1 / 0.1 rounds to 10.
    rest = g.Mod(a, b, fmod=1)
    whole = g.Round(g.Div(g.Sub(a, rest), b))
    whole = g.Where(_has_other_sign(g, rest, b), g.Sub(whole, g.cast(1)), whole)
    return g.Where(g.Equal(b, g.cast(0)), g.Div(a, b), whole)


def _pow(g: Scope, x: Any, exponent: Any, **_: Any) -> Any:
    if g.dtype.is_floating_point:
        return g.Pow(g.cast(x), g.cast(exponent))
    # ONNX Runtime would take integers through float64, which neither wraps around nor holds 64 bits.
    if not isinstance(exponent, int):
        return _integer_power(g, x, exponent)
    result = g.cast(x) if exponent else g.filled(g.shape, 1)
    for bit in f"{exponent:b}"[1:]:
        result = g.Mul(result, result) if bit == "0" else g.Mul(g.Mul(result, result), g.cast(x))
    return result


def _integer_power(g: Scope, x: Any, exponent: Any) -> Any:
    """By squaring, with a step for each bit that the exponent may have."""
    base, rest, one, two = g.cast(x), g.cast(exponent), g.cast(1), g.cast(2)
    is_fraction = g.And(g.Less(rest, g.cast(0)), g.Not(g.Equal(g.Abs(base), one)))
    limits = torch.iinfo(g.dtype)
    largest = int(exponent.fold().max()) if isinstance(exponent, Operand) and exponent.fold else limits.max
    if isinstance(x, int) and x % 2 == 0 and largest > limits.bits:  # every higher power wraps around to 0
        rest, largest = g.Min(rest, g.cast(limits.bits)), limits.bits
    result, square = one, base
    for _ in range(max(largest, 1).bit_length()):
        result = g.Mul(result, g.Where(g.Equal(g.Mod(rest, two), one), square, one))
        square, rest = g.Mul(square, square), g.Div(rest, two)
    return g.Where(is_fraction, g.cast(0), result)


def _clamp(g: Scope, x: Operand, min: Any = None, max: Any = None, **_: Any) -> Any:
    """`Clip` takes single numbers, and would ignore a NaN among them."""
    varies = any(isinstance(bound, Operand) and (bound.rank or not bound.fold) for bound in (min, max))
    if g.dtype.is_floating_point and not varies:
        return g.Clip(g.cast(x), *(None if bound is None else g.cast(bound) for bound in (min, max)))
    value = g.cast(x) if min is None else g.Max(g.cast(x), g.cast(min))
    return value if max is None else g.Min(value, g.cast(max))


def _log1p(g: Scope, x: Any, **_: Any) -> Any:
    """Dividing by what was really added to 1 undoes its rounding."""
    x, one = g.cast(x), g.cast(1)
    added = g.Sub(g.Add(x, one), one)
    correction = g.Where(g.Equal(added, x), one, g.Div(x, added))
    return g.Where(g.Equal(added, g.cast(0)), x, g.Mul(g.Log(g.Add(x, one)), correction))


def _expm1(g: Scope, x: Any, **_: Any) -> Any:
    """Near 0, `exp(x) - 1` would lose every digit."""
    x, one = g.cast(x), g.cast(1)
    half = g.Tanh(g.Mul(x, g.cast(0.5)))
    return g.Where(g.Less(g.Abs(x), one), g.Div(g.Add(half, half), g.Sub(one, half)), g.Sub(g.Exp(x), one))


def _soft(g: Scope, x: Any) -> Any:
    """ONNX Runtime has `Softplus` for float32 alone."""
    if g.dtype != torch.float64:
        return g.Softplus(x)
    return g.Add(g.Max(x, 0.0), _log1p(g, Operand(g.Exp(g.Neg(g.Abs(x))), (), g.dtype)))


def logaddexp(g: Scope, a: Any, b: Any) -> Any:
    gap = g.Where(g.Equal(a, b), 0.0, g.Abs(g.Sub(a, b)))  # two infinities would give NaN
    return g.Add(g.Max(a, b), _soft(g, g.Neg(gap)))


def _hypot(g: Scope, x: Any, other: Any, **_: Any) -> Any:
    """The sides' own squares could overflow, or vanish."""
    a, b, one = g.Abs(g.cast(x)), g.Abs(g.cast(other)), g.cast(1)
    ratio = g.Where(g.Equal(a, b), one, g.Div(g.Min(a, b), g.Max(a, b)))
    size = g.Mul(g.Max(a, b), g.Sqrt(g.Add(g.Mul(ratio, ratio), one)))
    return g.Where(g.Or(g.IsInf(a), g.IsInf(b)), g.cast(math.inf), size)


def _atan2(g: Scope, x: Any, other: Any, **_: Any) -> Any:
    rise, run = g.Abs(g.cast(x)), g.Abs(g.cast(other))
    angle = g.Atan(g.Where(g.Equal(rise, run), g.Sign(rise), g.Div(rise, run)))
    return in_quadrant(g, angle, g.cast(x), g.cast(other))


def in_quadrant(g: Scope, angle: Any, rise: Any, run: Any) -> Any:
    """From the angle of their magnitudes. The sign of a zero counts."""
    return _signed_as(g, g.Where(_is_negative(g, run), g.Sub(math.pi, angle), angle), rise)


def _angle(g: Scope, x: Any, **_: Any) -> Any:
    """Of a real number. That of -0 is 0."""
    x = g.cast(x)
    return g.Where(g.Less(x, 0.0), math.pi, g.Where(g.Equal(x, x), 0.0, x))


def _is_negative(g: Scope, x: Any) -> Any:
    return logic.has_sign_bit(g, Operand(g.value(x), (), g.dtype))


def _signed_as(g: Scope, size: Any, signs: Any) -> Any:
    """By a product, since ONNX Runtime's `Where` makes 0 of -0."""
    return g.Mul(size, g.Where(_is_negative(g, signs), -1.0, 1.0))


def _erfc(g: Scope, x: Any, **_: Any) -> Any:
    """`1 - erf(x)` would lose every digit of the tail."""
    x = g.cast(x)
    t = g.Div(2.0, g.Add(x, 2.0))
    exponent = reduce(lambda total, c: g.Add(g.Mul(total, t), c), _ERFC_EXPONENT[::-1])
    return g.Where(g.Greater(x, 0.5), g.Mul(t, g.Exp(g.Sub(exponent, g.Mul(x, x)))), g.Sub(1.0, g.Erf(x)))


def _gelu(g: Scope, x: Operand, approximate: str = "none", **_: Any) -> Any:
    if approximate == "tanh":
        cubic = g.Add(x, g.Mul(g.Mul(g.Mul(x, x), x), 0.044715))
        return g.Mul(g.Mul(x, g.Add(g.Tanh(g.Mul(cubic, math.sqrt(2 / math.pi))), 1.0)), 0.5)
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5)


def _softplus(g: Scope, x: Operand, beta: float = 1, threshold: float = 20, **_: Any) -> Any:
    soft = _soft(g, x) if beta == 1 else g.Div(_soft(g, g.Mul(x, float(beta))), float(beta))
    # Past the usual threshold, the two agree to the last bit.
    is_same = threshold >= 17 and g.dtype != torch.float64
    return soft if is_same else g.Where(g.Greater(g.Mul(x, float(beta)), float(threshold)), x, soft)


def _elu(g: Scope, x: Operand, alpha: float = 1, scale: float = 1, input_scale: float = 1, **_: Any) -> Any:
    return g.Elu(x, alpha=float(alpha)) if scale == input_scale == 1 else NotImplemented


def _prelu(g: Scope, x: Operand, weight: Operand) -> Any:
    slopes = [-1, *[1] * (x.rank - 2)] if x.rank else []
    return g.PRelu(x, weight if x.rank in (1, 2) else g.reshaped(weight, slopes))


def _rrelu(g: Scope, x: Operand, lower: float, upper: float, training: bool, **_: Any) -> Any:
    return NotImplemented if training else g.LeakyRelu(x, alpha=(lower + upper) / 2)


def _glu(g: Scope, x: Operand, dim: int) -> Any:
    value, gate = g.Split(x, g.sizes([g.shape[dim]] * 2), axis=dim, outputs=2)
    return g.Mul(value, g.Sigmoid(gate))


def _nan_to_num(g: Scope, x: Operand, nan: Any, posinf: Any, neginf: Any, **_: Any) -> Any:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(g.dtype).max
    value = g.Where(g.IsInf(x, detect_negative=0), g.cast(largest if posinf is None else posinf), x)
    value = g.Where(g.IsInf(x, detect_positive=0), g.cast(-largest if neginf is None else neginf), value)
    return g.Where(g.IsNaN(x), g.cast(nan or 0), value)


def _dropout(g: Scope, x: Operand, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


_UNARY = "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Neg Reciprocal Selu Sigmoid Sin Sinh Sqrt Tan Tanh"
_ARITHMETIC: dict[str, Rule] = {
    **{op_type.lower(): _unary(op_type) for op_type in [*_UNARY.split(), "HardSwish"]},
    **{op_type.lower(): _rounding(op_type) for op_type in ("Ceil", "Floor", "Round")},
    **dict.fromkeys(["clamp", "clip", "clamp_min", "clamp_max"], _clamp),
    **dict.fromkeys(["div", "true_divide", "divide"], _div),
    **dict.fromkeys(["atan2", "arctan2"], _atan2),
    **dict.fromkeys(["sign", "sgn"], _sign),
    **dict.fromkeys(["sub", "subtract"], _binary("Sub")),
    "rsub": lambda g, x, other, alpha=1: g.Sub(g.cast(other), _scaled(g, x, alpha)),
    "floor_divide": lambda g, x, other, **_: _div(g, x, other, "floor"),
    "remainder": _remainder,
    "fmod": _fmod,
    "fmax": partial(_skipping_nan, "Max"),
    "fmin": partial(_skipping_nan, "Min"),
    "pow": _pow,
    "square": lambda g, x, **_: g.Mul(g.cast(x), g.cast(x)),
    "rsqrt": lambda g, x, **_: g.Reciprocal(g.Sqrt(g.cast(x))),
    "hypot": _hypot,
    "trunc": lambda g, x, **_: _trunc(g, x) if x.dtype.is_floating_point else x,
    "angle": _angle,
    "copysign": lambda g, x, other, **_: _signed_as(g, g.Abs(g.cast(x)), g.cast(other)),
    "log1p": _log1p,
    "log2": lambda g, x, **_: g.Div(g.Log(g.cast(x)), g.cast(math.log(2))),
    "log10": lambda g, x, **_: g.Div(g.Log(g.cast(x)), g.cast(math.log(10))),
    "logaddexp": lambda g, x, other, **_: logaddexp(g, g.cast(x), g.cast(other)),
    "exp2": lambda g, x, **_: g.Pow(g.cast(2), g.cast(x)),
    "expm1": _expm1,
    "erfc": _erfc,
    "nan_to_num": _nan_to_num,
    "lerp": lambda g, x, end, weight, **_: g.Add(g.cast(x), g.Mul(g.cast(weight), g.Sub(g.cast(end), g.cast(x)))),
    "addcmul": lambda g, x, tensor1, tensor2, value, **_: g.Add(
        g.cast(x), g.Mul(_scaled(g, tensor1, value), g.cast(tensor2))
    ),
    "addcdiv": lambda g, x, tensor1, tensor2, value, **_: g.Add(
        g.cast(x), g.Div(_scaled(g, tensor1, value), g.cast(tensor2))
    ),
    "relu": lambda g, x: g.Relu(x) if x.dtype.is_floating_point else _clamp(g, x, 0),
    "hardtanh": lambda g, x, min_val, max_val: _clamp(g, x, min_val, max_val),
    "relu6": lambda g, x: _clamp(g, x, 0, 6),
    "leaky_relu": lambda g, x, negative_slope: g.LeakyRelu(x, alpha=float(negative_slope)),
    "threshold": lambda g, x, threshold, value: g.Where(g.LessOrEqual(x, g.cast(threshold)), g.cast(value), x),
    "hardsigmoid": lambda g, x: g.HardSigmoid(x, alpha=1 / 6),
    "log_sigmoid": lambda g, x: g.Neg(_soft(g, g.Neg(x))),
    "celu": lambda g, x, alpha: g.Celu(x, alpha=float(alpha)) if alpha > 0 else NotImplemented,
    "silu": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "mish": lambda g, x: g.Mul(x, g.Tanh(_soft(g, x))),
    "elu": _elu,
    "gelu": _gelu,
    "glu": _glu,
    "prelu": _prelu,
    "rrelu": _rrelu,
    "softplus": _softplus,
}
RULES: dict[str, Rule] = {
    **{name: widened(rule, promotes=True) for name, rule in _ARITHMETIC.items()},
    **dict.fromkeys(["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"], _dropout),
    **dict.fromkeys(["mul", "multiply"], widened(_binary("Mul"), _binary("And"))),
    "add": widened(_binary("Add"), _sum_of_bools),
    "maximum": widened(_binary("Max"), _binary("Or"), promotes=True),
    "minimum": widened(_binary("Min"), _binary("And"), promotes=True),
}
