"""Which inputs may hold NaN, as the mark of a missing reading."""

import onnx_ir as ir

from deploykit.graph.edit import operator, reads, subgraphs
from deploykit.graph.operators import PRODUCTS


def inputs_that_take_nan(graph: ir.Graph) -> set[str]:
    """Those that the model tests for NaN before any layer has mixed their values."""
    return {str(value.name) for value in graph.inputs if _tests_for_nan(graph, {value})}


def _tests_for_nan(graph: ir.Graph, unmixed: set[ir.Value]) -> bool:
    for node in graph:
        kind = operator(node)
        if kind in PRODUCTS or kind in ("Shape", "Size") or unmixed.isdisjoint(reads(node)):
            continue
        if kind == "IsNaN" or (kind == "Equal" and node.inputs[0] is node.inputs[1]):
            return True
        for body in subgraphs(node):
            passed = {inner for inner, outer in zip(body.inputs, node.inputs, strict=False) if outer in unmixed}
            if _tests_for_nan(body, unmixed | passed):
                return True
        unmixed.update(node.outputs)
    return False
