"""Operators that mix all the positions along some axes: reductions, normalizations and running sums."""

import numpy as np
import onnx_ir as ir

from deploykit.graph.edit import attribute, operand
from deploykit.graph.known import Known
from deploykit.graph.operators.classes import NORMALIZATIONS, REDUCTIONS, TRANSFORMS
from deploykit.graph.operators.record import Axes, AxisArgument, across, all_but, all_but_the_batch, define, named_axes


def reduced_axes(node: ir.Node, facts: Known) -> list[int]:
    rank = facts.rank(node.inputs[0])
    if node.op_type.startswith("Global"):
        return list(range(2, rank))
    by_default = [] if attribute(node, "noop_with_empty_axes", 0) else range(rank)
    return [axis % rank for axis in named_axes(node, facts) or by_default]


def _reduce_axes(node: ir.Node, facts: Known) -> Axes:
    labels = all_but(facts.rank(node.inputs[0]), reduced_axes(node, facts))
    return [labels], [labels if attribute(node, "keepdims", 1) else [axis for axis in labels if axis is not None]]


def _from_axis_on(node: ir.Node, facts: Known) -> range:
    (axis,), rank = named_axes(node, facts), facts.rank(node.inputs[0])
    return range(axis % rank, rank)


def _transformed(node: ir.Node, facts: Known) -> list[int]:
    """DFT's axis became an input, with another default, in opset 20."""
    if operand(node, 2):
        return [*facts.numbers(node.inputs[2]), -1]
    return [attribute(node, "axis", 1 if facts.opset < 20 else -2), -1]


_AXES, _LAST = AxisArgument("axes", slot=1), AxisArgument(default=-1)
define(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp",
    REDUCTIONS,
    axes=_reduce_axes,
    axis=_AXES,
)
define(
    "ReduceProd", REDUCTIONS, axes=_reduce_axes, axis=_AXES, fold=lambda node, shape, x, *_: np.reshape(x.prod(), shape)
)
define("ArgMax ArgMin", REDUCTIONS, axes=_reduce_axes, axis=AxisArgument(default=0))
define("GlobalAveragePool GlobalMaxPool", REDUCTIONS, axes=_reduce_axes)
define("TopK Hardmax", axes=across(), axis=_LAST)
define("CumSum", axes=across(), axis=AxisArgument(slot=1))
define("DFT", TRANSFORMS, axes=across(_transformed))

define("Softmax LogSoftmax LpNormalization", NORMALIZATIONS, axes=across(), axis=_LAST)
define("LayerNormalization RMSNormalization", NORMALIZATIONS, axes=across(_from_axis_on), axis=_LAST)
define("InstanceNormalization GroupNormalization", NORMALIZATIONS, axes=across(all_but_the_batch))
define("BatchNormalization LRN", NORMALIZATIONS, axes=across(lambda node, facts: [1]))
