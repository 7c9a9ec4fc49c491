"""Matrix products, and the recurrent layers and loops that repeat them."""

from collections.abc import Iterator

import onnx_ir as ir

from deploykit.graph.edit import attribute, operand, scan_parts
from deploykit.graph.known import Known, Unknown
from deploykit.graph.operators.classes import CONTROL, DENSE, PRODUCTS, RECURRENT
from deploykit.graph.operators.record import Axes, Labels, define, nothing_empty, right_aligned
from deploykit.symbolic.dims import Dim


def _matmul_axes(node: ir.Node, facts: Known) -> Axes:
    left, right = map(facts.rank, node.inputs)
    rows, columns = ["row"] * (left > 1), ["column"] * (right > 1)
    inputs: list[Labels] = [[*range(2 - left, 0), *rows, None], [*range(2 - right, 0), None, *columns]]
    return inputs, [[*range(2 - max(left, right), 0), *rows, *columns]]


def _gemm_axes(node: ir.Node, facts: Known) -> Axes:
    left = [None, -2] if attribute(node, "transA", 0) else [-2, None]
    right = [-1, None] if attribute(node, "transB", 0) else [None, -1]
    return [left, right, right_aligned(operand(node, 2), facts)], [[-2, -1]]


def _einsum_axes(node: ir.Node, facts: Known) -> Axes:
    inputs, arrow, output = attribute(node, "equation").replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or any(len(set(term)) < len(term) for term in terms):
        raise Unknown
    return [[letter if letter in output else None for letter in term] for term in terms], [list(output)]


def _recurrent_axes(node: ir.Node, facts: Known) -> Axes:
    """Only the batch passes through. Dual-path models put their frames there."""
    first = attribute(node, "layout", 0)
    state = [0, None, None] if first else [None, 0, None]
    return [state, [], [], [], [0], state, state], [[0, None, None, None] if first else [None, None, 0, None], state]


def _scanned_lengths(node: ir.Node, facts: Known) -> Iterator[Dim]:
    return (facts.shape(each.sequence)[each.axis] for each in scan_parts(node).inputs)


define("MatMul", DENSE, axes=_matmul_axes)
define("Gemm", DENSE, axes=_gemm_axes)
define("Einsum", PRODUCTS, axes=_einsum_axes)
define("LSTM GRU RNN", RECURRENT, axes=_recurrent_axes, positive=nothing_empty)
define("Scan", CONTROL, positive=_scanned_lengths)
define("Loop If", CONTROL)
