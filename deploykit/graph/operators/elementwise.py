"""Operators that work on single numbers. Those that exporters use on sizes fold. Among sizes, truth is 1 or 0."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.edit import attribute
from deploykit.graph.known import Known, Unknown
from deploykit.graph.operators.classes import ELEMENTWISE, IDENTITY
from deploykit.graph.operators.record import Axes, across, define, right_aligned
from deploykit.symbolic.dims import Dim, least, low, most, product, truncated_div
from deploykit.symbolic.sizes import Shape, is_equal, is_less


def _broadcast(node: ir.Node, facts: Known) -> Axes:
    return [right_aligned(value, facts) for value in node.inputs], [right_aligned(node.outputs[0], facts)]


def _each(on_numbers: Callable[..., Any], on_sizes: Callable[..., Dim] | None = None) -> Callable[..., Any]:
    """If one operand holds sizes, all do."""

    def fold(node: ir.Node, shape: Shape, *operands: np.ndarray) -> Any:
        return (np.vectorize(on_sizes, [object]) if on_sizes and operands[0].dtype == object else on_numbers)(*operands)

    return fold


def _cast(node: ir.Node, shape: Shape, data: Any) -> Any:
    if data.dtype == object and attribute(node, "to") == ir.DataType.BOOL:
        return np.vectorize(lambda size: 1 - is_equal(size, 0), [object])(data)
    return data


def _divide(node: ir.Node, shape: Shape, left: Any, right: Any) -> Any:
    if left.dtype.kind == "f":
        return left / right
    if any(low(size) < 1 for size in right.astype(object).flat):
        raise Unknown
    return np.vectorize(truncated_div, [object])(left.astype(object), right.astype(object))


def _remainder(node: ir.Node, shape: Shape, left: Any, right: Any) -> Any:
    if left.dtype.kind == "f" or any(low(size) < 1 for size in right.astype(object).flat):
        raise Unknown
    return left - right * _divide(node, shape, left, right) if attribute(node, "fmod", 0) else left % right


def _scaled_axes(node: ir.Node, facts: Known) -> list[int]:
    """Those along which the scale changes."""
    scales = facts.shape(node.inputs[1])
    if product(scales) == 1:
        return []
    return [attribute(node, "axis", 1)] if len(scales) == 1 else list(range(facts.rank(node.inputs[0])))


define(
    "Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu Clip Cos Cosh Elu Erf "
    "Exp Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mean Mish Pow PRelu Reciprocal Relu Round Selu Shrink "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sum Swish Tan Tanh ThresholdedRelu",
    ELEMENTWISE,
    axes=_broadcast,
)
for _name, _fold in {
    "Cast": _cast,
    "Neg": _each(np.negative),
    "Add": _each(np.add),
    "Sub": _each(np.subtract),
    "Mul": _each(np.multiply),
    "Div": _divide,
    "Mod": _remainder,
    "Abs": _each(np.abs, lambda a: most(a, -a)),
    "Floor": _each(np.floor, lambda a: a),
    "Ceil": _each(np.ceil, lambda a: a),
    "Min": _each(lambda *xs: reduce(np.minimum, xs), lambda *xs: reduce(least, xs)),
    "Max": _each(lambda *xs: reduce(np.maximum, xs), lambda *xs: reduce(most, xs)),
    "Equal": _each(np.equal, is_equal),
    "Less": _each(np.less, is_less),
    "Greater": _each(np.greater, lambda a, b: is_less(b, a)),
    "LessOrEqual": _each(np.less_equal, lambda a, b: is_less(a, b + 1)),
    "GreaterOrEqual": _each(np.greater_equal, lambda a, b: is_less(b, a + 1)),
    "Not": _each(np.logical_not, lambda a: 1 - a),
    "And": _each(np.logical_and, least),
    "Or": _each(np.logical_or, most),
    "Xor": _each(np.logical_xor, lambda a, b: most(a, b) - least(a, b)),
    "Where": _each(np.where, lambda chosen, a, b: b + chosen * (a - b)),
}.items():
    define(_name, ELEMENTWISE, axes=_broadcast, fold=_fold)
define("Identity", IDENTITY, axes=_broadcast, fold=lambda node, shape, data: data)
define("QuantizeLinear DequantizeLinear", axes=across(_scaled_axes))
