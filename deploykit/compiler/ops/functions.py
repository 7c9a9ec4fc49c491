"""Functions of one element, shared by the element-wise operators and the recurrent cells.

A parameter after the first is the ONNX attribute of that name.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial

from deploykit.compiler.ir.expr import Expr, Operand, apply, cast, is_float

exp, log, tanh, sqrt, absolute = (partial(apply, op) for op in ("exp", "log", "tanh", "sqrt", "abs"))
where, equal, minimum, maximum = (partial(apply, op) for op in ("where", "equal", "min", "max"))


def clip(x: Expr, bottom: Operand, top: Operand) -> Expr:
    return minimum(maximum(x, bottom), top)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def gate(x: Expr) -> Expr:
    """A sigmoid with a small absolute error, not a small relative one, for about half the work."""
    return apply("gate", x)


def log1p(x: Expr) -> Expr:
    """Dividing by what was really added to 1 undoes its rounding."""
    added = (1 + x) - 1
    return where(equal(added, 0), x, log(1 + x) * where(equal(added, x), 1, x / added))


def expm1(x: Expr) -> Expr:
    half = tanh(0.5 * x)
    return where(absolute(x) < 1, 2 * half / (1 - half), exp(x) - 1)


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + log1p(exp(-absolute(x)))


def tanh_of_softplus(x: Expr) -> Expr:
    """As in Mish. One exponential and a division do for the three functions."""
    power = exp(minimum(x, 20))  # from which on the result is 1
    excess = power * (power + 2)
    return excess / (excess + 2)


def asinh(x: Expr) -> Expr:
    size = absolute(x)
    return sign(x) * _area(size, size + size * size / (1 + sqrt(1 + size * size)))


def acosh(x: Expr) -> Expr:
    return _area(x, x - 1 + sqrt(x - 1) * sqrt(x + 1))


def _area(x: Expr, excess: Expr) -> Expr:
    """`log(1 + excess)`. For a large `x` that is `log(2x)`, though `excess` itself may have overflowed."""
    return where(x > 1e9, log(x) + math.log(2), log1p(excess))


def shrink(x: Expr, lambd: float = 0.5, bias: float = 0.0) -> Expr:
    if not is_float(x.dtype):  # a whole number passes a threshold when it passes the threshold's whole part
        lambd = math.floor(lambd)
    above = where(x > lambd, x - bias, 0)
    return above if x.dtype.startswith("uint") else where(x < -lambd, x + bias, above)


def sign(x: Expr) -> Expr:
    return where(equal(x, x), cast(x > 0, x.dtype) - cast(x < 0, x.dtype), x)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x < 0, alpha * expm1(x), x)


def celu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x < 0, alpha * expm1(x / alpha), x)


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def is_inf(x: Expr, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    return (equal(x, -math.inf) & bool(detect_negative)) | (equal(x, math.inf) & bool(detect_positive))


def leaky_relu(x: Expr, alpha: float = 0.01) -> Expr:
    return where(x < 0, alpha * x, x)


def thresholded_relu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x <= alpha, 0, x)


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clip(affine(x, alpha, beta), 0, 1)


def affine(x: Expr, alpha: float = 1.0, beta: float = 0.0) -> Expr:
    return alpha * x + beta


def scaled_tanh(x: Expr, alpha: float = 1.0, beta: float = 1.0) -> Expr:
    return alpha * tanh(beta * x)


def _primitive(op: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(op, x)


_PRIMITIVES = "Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Floor Log Neg Not Round Sin Sinh Sqrt Tan Tanh"
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: _primitive(name.lower()) for name in _PRIMITIVES.split()},
    "Acosh": acosh,
    "Affine": affine,
    "Asinh": asinh,
    "Atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "BitwiseNot": lambda x: ~x,
    "Celu": celu,
    "Elu": elu,
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "Identity": lambda x: x,
    "IsInf": is_inf,
    "IsNaN": lambda x: ~equal(x, x),
    "LeakyRelu": leaky_relu,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: maximum(x, 0),
    "ScaledTanh": scaled_tanh,
    "Shrink": shrink,
    "Sigmoid": sigmoid,
    "Sign": sign,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + absolute(x)),
    "ThresholdedRelu": thresholded_relu,
}


def parameters(function: Callable[..., Expr]) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]
