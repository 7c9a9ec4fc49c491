"""Make ONNX Runtime give what PyTorch and the compiled library give, where its own kernels fall short.

ONNX leaves open whether a maximum skips NaN. The compiler's never does, so a graph needs no nodes for that.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, replace
from deploykit.graph.edit import find, is_used, operand, operands, remove
from deploykit.graph.shapes import with_inferred_shapes


@dataclass
class _Site:
    """A node, its first input, and a builder that inserts ahead of it."""

    b: Builder
    node: ir.Node
    x: ir.Value
    dtype: np.dtype

    def number(self, value: float) -> np.ndarray:
        return np.array(value, self.dtype)

    def flags(self, condition: ir.Value) -> ir.Value:
        return self.b.Cast(condition, to=ir.DataType.from_numpy(self.dtype))

    def applied(self, x: ir.Value, op_type: str = "") -> Any:
        """The node, or another operator with its attributes, on another input."""
        return getattr(self.b, op_type or self.node.op_type)(x, *self.node.inputs[1:], **self.node.attributes)


Correction = Callable[[_Site], ir.Value]
Corrections = Mapping[tuple[str, ir.DataType], Correction]  # by the operator, and the type of its first input


def _extreme(site: _Site) -> ir.Value:
    b = site.b
    gaps = site.applied(site.flags(b.IsNaN(site.x)), site.node.op_type.replace("Min", "Max"))
    return b.Where(b.Greater(gaps, site.number(0)), site.number(math.nan), site.applied(site.x))


def _pooled(site: _Site) -> ir.Value:
    """ONNX Runtime's pools also start from the lowest finite number."""
    b, lowest = site.b, site.number(-math.inf)
    is_reached = site.applied(site.flags(b.Or(b.Greater(site.x, lowest), b.IsNaN(site.x))))
    return b.Where(b.Less(is_reached, site.number(1)), lowest, _extreme(site))


def _position(site: _Site) -> ir.Value:
    """That of the first NaN, if there are both NaN and numbers."""
    b, gaps = site.b, site.flags(site.b.IsNaN(site.x))
    gap, number = (site.applied(gaps, op_type) for op_type in ("ArgMax", "ArgMin"))
    return b.Where(b.Equal(gap, number), site.applied(site.x), gap)


def _clipped(site: _Site) -> ir.Value:
    """A bound that is left out would be the largest finite number."""
    bottom, top = operand(site.node, 1), operand(site.node, 2)
    if bottom is top is None:  # before opset 11 they are attributes
        return site.applied(site.x)
    return site.b.Clip(site.x, bottom or site.number(-math.inf), top or site.number(math.inf))


def _sigmoid(site: _Site) -> ir.Value:
    """ONNX Runtime's own is off by 1e-7, which is all of a small value that a logarithm or a division magnifies."""
    b = site.b
    return b.Reciprocal(b.Add(b.Exp(b.Neg(site.x)), site.number(1)))


def _in_float64(site: _Site) -> ir.Value:
    """ONNX Runtime's long sums drift. So does its DFT: at 400 points it blurs the quiet bins of a spectrum."""
    wide = site.applied(site.b.Cast(site.x, to=ir.DataType.DOUBLE))
    return site.b.Cast(wide, to=ir.DataType.from_numpy(site.dtype))


def _in_halves(site: _Site) -> ir.Value:
    """ONNX Runtime adds integers as float64, which neither holds 64 bits nor wraps around."""
    b, unit = site.b, site.number(1 << 32)
    high = b.Div(site.x, unit)
    return b.Add(b.Mul(site.applied(high), unit), site.applied(b.Sub(site.x, b.Mul(high, unit))))


def _of_floats(correction: Correction, *op_types: str) -> Corrections:
    return dict.fromkeys(product(op_types, (ir.DataType.FLOAT, ir.DataType.DOUBLE)), correction)


OF_NAN: Corrections = {
    **_of_floats(_extreme, "ReduceMax", "ReduceMin"),
    **_of_floats(_pooled, "MaxPool", "GlobalMaxPool"),
    **_of_floats(_position, "ArgMax", "ArgMin"),
}
_ALL: Corrections = {
    **OF_NAN,
    **_of_floats(_clipped, "Clip"),
    **_of_floats(_sigmoid, "Sigmoid"),
    **_of_floats(_in_float64, "CumSum", "ReduceSum", "ReduceMean", "DFT"),
    ("ReduceSum", ir.DataType.INT64): _in_halves,
}


def corrected(model: ir.Model, corrections: Corrections = _ALL) -> ir.Model:
    """A copy, if anything has to change."""
    op_types = {op_type for op_type, _ in corrections}
    if not (nodes := find(model.graph, *op_types)):
        return model
    model = model.clone()
    if any(operands(node)[0].dtype is None for node in nodes):
        model = with_inferred_shapes(model)
    builder = Builder(model.graph)
    for node in find(model.graph, *op_types):  # later ones first, while their inputs still have their types
        x = operands(node)[0]
        if x.dtype and (correction := corrections.get((node.op_type, x.dtype))):
            replace(node.outputs[0], correction(_Site(builder.before(node), node, x, x.dtype.numpy())))
            if not any(map(is_used, node.outputs)):
                remove(node)
    return model
