"""Follow an input's elements to what a graph does with them."""

from collections.abc import Iterator

import onnx_ir as ir

from deploykit.graph.edit import operator, reads, subgraphs
from deploykit.graph.operators import MOVES, PRODUCTS


def uses_of_elements(value: ir.Value, alone: bool = False) -> Iterator[tuple[ir.Node, int]]:
    """Each node and input slot that they reach unchanged. If `alone`, not past a join, a pad or a choice."""
    pending, seen = [value], {value}
    while pending:
        for node, slot in pending.pop().uses():
            yield node, slot
            kind = operator(node)
            mingles = kind in ("Concat", "Where") or (kind == "Pad" and slot == 0)
            if (slot == 0 and (kind in MOVES or kind == "Cast")) or (mingles and not alone):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def inputs_that_take_nan(graph: ir.Graph) -> set[str]:
    """Those that it tests for NaN, the mark of a missing reading, before any layer has mixed their values."""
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
