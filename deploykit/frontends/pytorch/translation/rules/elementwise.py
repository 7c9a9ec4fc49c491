"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from typing import Any

import torch

from deploykit.frontends.pytorch.translation.scope import Operand, Scope

BOOL, FLOAT, INT = torch.bool, torch.float32, torch.int64


def _is_one(x: Any) -> bool:
    return isinstance(x, int | float) and x == 1


def _scaled(g: Scope, x: Any, factor: Any) -> Any:
    return g.cast(x) if _is_one(factor) else g.Mul(g.cast(x), g.cast(factor))


def _common_type(*operands: Any) -> torch.dtype:
    types = {x.dtype for x in operands if isinstance(x, Operand)}
    if any(isinstance(x, float) for x in operands) or any(dtype.is_floating_point for dtype in types):
        return FLOAT
    return torch.int32 if types == {torch.int32} else INT


def _unary(op_type: str) -> Callable[..., Any]:
    return lambda g, x, **_: g.op(op_type, g.cast(x))


def _rounding(op_type: str) -> Callable[..., Any]:
    def rule(g: Scope, x: Operand, decimals: int = 0, **_: Any) -> Any:
        if decimals:
            return g.Div(g.Round(g.Mul(x, 10.0**decimals)), 10.0**decimals)
        return g.op(op_type, x) if x.dtype.is_floating_point else x

    return rule


def _binary(op_type: str, of_bools: str = "") -> Callable[..., Any]:
    def rule(g: Scope, x: Any, other: Any, alpha: Any = 1, **_: Any) -> Any:
        return g.op(of_bools if g.dtype == BOOL else op_type, g.cast(x), _scaled(g, other, alpha))

    return rule


def _comparison(op_type: str) -> Callable[..., Any]:
    def rule(g: Scope, x: Any, other: Any, **_: Any) -> Any:
        dtype = _common_type(x, other)
        return _from_bool(g, g.op(op_type, g.cast(x, dtype), g.cast(other, dtype)))

    return rule


def _logical(op_type: str, is_bitwise: bool) -> Callable[..., Any]:
    def rule(g: Scope, x: Any, other: Any = None, **_: Any) -> Any:
        if is_bitwise and g.dtype not in (BOOL, torch.uint8):  # older code keeps its masks in bytes
            return NotImplemented
        return _from_bool(g, g.op(op_type, *(g.cast(each, BOOL) for each in (x, other) if each is not None)))

    return rule


def _from_bool(g: Scope, value: Any) -> Any:
    return g.cast(Operand(value, g.shape, BOOL))


def _trunc(g: Scope, x: Any) -> Any:
    return g.Mul(g.Sign(x), g.Floor(g.Abs(x)))


def _div(g: Scope, x: Any, other: Any, rounding_mode: str | None = None, **_: Any) -> Any:
    a, b = g.cast(x), g.cast(other)
    if not g.dtype.is_floating_point:  # ONNX rounds towards zero
        return g.Div(g.Sub(a, g.Mod(a, b)) if rounding_mode == "floor" else a, b)
    quotient = g.Div(a, b)
    return quotient if rounding_mode is None else g.Floor(quotient) if rounding_mode == "floor" else _trunc(g, quotient)


def _remainder(g: Scope, x: Any, other: Any, **_: Any) -> Any:
    a, b = g.cast(x), g.cast(other)
    return g.Sub(a, g.Mul(g.Floor(g.Div(a, b)), b)) if g.dtype.is_floating_point else g.Mod(a, b)


def _clamp(g: Scope, x: Operand, min: Any = None, max: Any = None, **_: Any) -> Any:
    if g.dtype.is_floating_point and not any(isinstance(bound, Operand) and bound.rank for bound in (min, max)):
        return g.Clip(g.cast(x), *(None if bound is None else g.cast(bound) for bound in (min, max)))
    value = g.cast(x) if min is None else g.Max(g.cast(x), g.cast(min))
    return value if max is None else g.Min(value, g.cast(max))


def where(g: Scope, condition: Any, self: Any = None, other: Any = None, **_: Any) -> Any:
    if self is None:
        return NotImplemented
    chosen, a, b = g.cast(condition, BOOL), g.cast(self), g.cast(other)
    return g.Or(g.And(chosen, a), g.And(g.Not(chosen), b)) if g.dtype == BOOL else g.Where(chosen, a, b)


def _gelu(g: Scope, x: Operand, approximate: str = "none", **_: Any) -> Any:
    if approximate == "tanh":
        cubic = g.Add(x, g.Mul(g.Mul(g.Mul(x, x), x), 0.044715))
        return g.Mul(g.Mul(x, g.Add(g.Tanh(g.Mul(cubic, math.sqrt(2 / math.pi))), 1.0)), 0.5)
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5)


def _softplus(g: Scope, x: Operand, beta: float = 1, threshold: float = 20, **_: Any) -> Any:
    soft = g.Softplus(x) if beta == 1 else g.Div(g.Softplus(g.Mul(x, float(beta))), float(beta))
    # Past the usual threshold, the two agree to the last bit.
    return soft if threshold >= 17 else g.Where(g.Greater(g.Mul(x, float(beta)), float(threshold)), x, soft)


def _elu(g: Scope, x: Operand, alpha: float = 1, scale: float = 1, input_scale: float = 1, **_: Any) -> Any:
    return g.Elu(x, alpha=float(alpha)) if scale == input_scale == 1 else NotImplemented


def _prelu(g: Scope, x: Operand, weight: Operand) -> Any:
    return g.PRelu(x, g.reshaped(weight, [-1, *[1] * (x.rank - 2)]) if x.rank > 2 else weight)


def _glu(g: Scope, x: Operand, dim: int) -> Any:
    value, gate = g.Split(x, g.sizes([g.shape[dim]] * 2), axis=dim, outputs=2)
    return g.Mul(value, g.Sigmoid(gate))


def _nan_to_num(g: Scope, x: Operand, nan: Any, posinf: Any, neginf: Any, **_: Any) -> Any:
    largest = torch.finfo(FLOAT).max
    value = g.Where(g.IsInf(x, detect_negative=0), g.cast(largest if posinf is None else posinf), x)
    value = g.Where(g.IsInf(x, detect_positive=0), g.cast(-largest if neginf is None else neginf), value)
    return g.Where(g.IsNaN(x), g.cast(nan or 0), value)


def _dropout(g: Scope, x: Operand, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


_UNARY = "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Neg Reciprocal Relu Selu Sigmoid Sign Sin Sinh"
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
RULES: dict[str, Callable[..., Any]] = {
    **{op_type.lower(): _unary(op_type) for op_type in [*_UNARY.split(), "Sqrt", "Tan", "Tanh", "HardSwish"]},
    **{op_type.lower(): _rounding(op_type) for op_type in ("Ceil", "Floor", "Round")},
    **{name: _comparison(op_type) for name, op_type in _COMPARISONS.items()},
    **{
        prefix + op_type.lower(): _logical(op_type, prefix != "logical_")
        for op_type in ("And", "Or", "Xor", "Not")
        for prefix in ("", "bitwise_", "logical_")
    },
    **dict.fromkeys(["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"], _dropout),
    **dict.fromkeys(["clamp", "clip", "clamp_min", "clamp_max"], _clamp),
    **dict.fromkeys(["div", "true_divide", "divide"], _div),
    **dict.fromkeys(["mul", "multiply"], _binary("Mul", "And")),
    "add": _binary("Add", "Or"),
    "sub": _binary("Sub"),
    "maximum": _binary("Max", "Or"),
    "minimum": _binary("Min", "And"),
    "rsub": lambda g, x, other, alpha=1: g.Sub(g.cast(other), _scaled(g, x, alpha)),
    "floor_divide": lambda g, x, other, **_: _div(g, x, other, "floor"),
    "remainder": _remainder,
    "fmod": lambda g, x, other, **_: g.Mod(g.cast(x), g.cast(other), fmod=1),
    "pow": lambda g, x, exponent, **_: g.Pow(g.cast(x), g.cast(exponent)),
    "ne": lambda g, x, other, **_: _from_bool(
        g, g.Not(g.Equal(*(g.cast(y, _common_type(x, other)) for y in (x, other))))
    ),
    "square": lambda g, x, **_: g.Mul(g.cast(x), g.cast(x)),
    "rsqrt": lambda g, x, **_: g.Reciprocal(g.Sqrt(g.cast(x))),
    "trunc": lambda g, x, **_: _trunc(g, x),
    "sgn": _unary("Sign"),
    "log1p": lambda g, x, **_: g.Log(g.Add(g.cast(x), 1.0)),
    "log2": lambda g, x, **_: g.Div(g.Log(g.cast(x)), math.log(2)),
    "log10": lambda g, x, **_: g.Div(g.Log(g.cast(x)), math.log(10)),
    "exp2": lambda g, x, **_: g.Pow(2.0, g.cast(x)),
    "expm1": lambda g, x, **_: g.Sub(g.Exp(g.cast(x)), 1.0),
    "erfc": lambda g, x, **_: g.Sub(1.0, g.Erf(g.cast(x))),
    "isnan": lambda g, x: g.IsNaN(g.cast(x, FLOAT)),
    "isinf": lambda g, x: g.IsInf(g.cast(x, FLOAT)),
    "isfinite": lambda g, x: g.Less(g.Abs(g.cast(x, FLOAT)), math.inf),
    "nan_to_num": _nan_to_num,
    "where": where,
    "masked_fill": lambda g, x, mask, value: where(g, mask, value, x),
    "lerp": lambda g, x, end, weight, **_: g.Add(g.cast(x), g.Mul(g.cast(weight), g.Sub(g.cast(end), g.cast(x)))),
    "addcmul": lambda g, x, tensor1, tensor2, value, **_: g.Add(
        g.cast(x), g.Mul(_scaled(g, tensor1, value), g.cast(tensor2))
    ),
    "addcdiv": lambda g, x, tensor1, tensor2, value, **_: g.Add(
        g.cast(x), g.Div(_scaled(g, tensor1, value), g.cast(tensor2))
    ),
    "hardtanh": lambda g, x, min_val, max_val: _clamp(g, x, min_val, max_val),
    "relu6": lambda g, x: _clamp(g, x, 0, 6),
    "leaky_relu": lambda g, x, negative_slope: g.LeakyRelu(x, alpha=float(negative_slope)),
    "rrelu": lambda g, x, lower, upper, **_: g.LeakyRelu(x, alpha=(lower + upper) / 2),
    "threshold": lambda g, x, threshold, value: g.Where(g.Greater(x, g.cast(threshold)), x, g.cast(value)),
    "hardsigmoid": lambda g, x: g.HardSigmoid(x, alpha=1 / 6),
    "celu": lambda g, x, alpha: g.Celu(x, alpha=float(alpha)),
    "silu": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "mish": lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x))),
    "elu": _elu,
    "gelu": _gelu,
    "glu": _glu,
    "prelu": _prelu,
    "softplus": _softplus,
}
