"""The data of a node's outputs, where its inputs' is known: constants, or arrays of run-time sizes."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.edit import RESHAPES, attribute
from deploykit.graph.facts.fact import Unknown
from deploykit.symbolic.dims import Dim, least, low, most
from deploykit.symbolic.sizes import is_equal, is_less

Shape = tuple[int, ...]


def _slice(node: ir.Node, shape: Shape, data: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * data.ndim
    for place, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[place], ends[place], None if steps is None else steps[place])
    return data[tuple(index)]


def _split(node: ir.Node, shape: Shape, data: Any, sizes: Any = None) -> Any:
    axis = attribute(node, "axis", 0)
    ends = np.cumsum([shape[axis]] * len(node.outputs) if sizes is None else sizes)
    return tuple(np.split(data, ends[:-1], axis))


def _each(on_numbers: Callable[..., Any], on_sizes: Callable[..., Dim]) -> Callable[..., Any]:
    """An element-wise operator. If one operand holds sizes, all do."""

    def rule(node: ir.Node, shape: Shape, *operands: np.ndarray) -> Any:
        return (np.vectorize(on_sizes, [object]) if operands[0].dtype == object else on_numbers)(*operands)

    return rule


def _cast(node: ir.Node, shape: Shape, data: Any) -> Any:
    if data.dtype == object and attribute(node, "to") == ir.DataType.BOOL:
        return np.vectorize(lambda size: 1 - is_equal(size, 0), [object])(data)
    return data


def _toward_zero(size: Dim, divisor: Dim) -> Dim:
    if low(divisor) < 1:
        raise Unknown
    return most(size, 0) // divisor - most(-size, 0) // divisor


def _divide(node: ir.Node, shape: Shape, left: Any, right: Any) -> Any:
    if left.dtype.kind == "f":
        return left / right
    return np.vectorize(_toward_zero, [object])(left.astype(object), right.astype(object))


def _remainder(node: ir.Node, shape: Shape, left: Any, right: Any) -> Any:
    if left.dtype.kind == "f" or any(low(size) < 1 for size in right.astype(object).flat):
        raise Unknown
    return left - right * _divide(node, shape, left, right) if attribute(node, "fmod", 0) else left % right


def _fill(node: ir.Node, shape: Shape, sizes: Any) -> Any:
    fill = attribute(node, "value")
    return np.full(shape, 0 if fill is None else fill.numpy().item())


# From the first output's shape and the inputs' data. Among sizes, a truth value is 1 or 0.
DATA: dict[str, Callable[..., Any]] = {
    "Cast": _cast,
    "Expand": lambda node, shape, data, sizes: np.broadcast_to(data, shape),
    "ConstantOfShape": _fill,
    "Transpose": lambda node, shape, data: data.transpose(attribute(node, "perm")),
    "Concat": lambda node, shape, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Gather": lambda node, shape, data, indices: np.take(data, indices, attribute(node, "axis", 0)),
    "Slice": _slice,
    "Split": _split,
    "Neg": lambda node, shape, data: -data,
    "Add": lambda node, shape, left, right: left + right,
    "Sub": lambda node, shape, left, right: left - right,
    "Mul": lambda node, shape, left, right: left * right,
    "Div": _divide,
    "ReduceProd": lambda node, shape, data, *axes: np.reshape(data.prod(), shape),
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
    **dict.fromkeys(RESHAPES, lambda node, shape, data, *rest: data.reshape(shape)),
}
