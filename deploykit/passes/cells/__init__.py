"""Turn cells written as plain operators, and the loops around them, into standard LSTM, GRU and RNN nodes."""

import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from deploykit.graph.build import Builder, make_names_unique
from deploykit.graph.edit import operator, prune
from deploykit.graph.facts import Facts
from deploykit.graph.facts.rebuild import read_shapes_from_inputs
from deploykit.passes.cells.loops import drop_idle_values, loop_to_scan, stack_list
from deploykit.passes.cells.sequences import fuse_scan
from deploykit.passes.cells.steps import fuse_steps
from deploykit.passes.cells.views import drop_products_with_ones

__all__ = ["fuse_cells"]


def fuse_cells(model: ir.Model) -> None:
    """Every rewrite is exact up to rounding. What is not recognised stays as it is."""
    graph, b = model.graph, Builder(model.graph)
    prune(graph)
    for node in _find(graph, "Loop", "Scan"):
        drop_idle_values(b, node)
    # Each round learns the lengths of more outputs, which the next layer's loops count through.
    converted = bool(_find(graph, "Loop", "Scan"))
    while converted:
        facts = Facts(model)
        read_shapes_from_inputs(graph, b, facts)
        drop_products_with_ones(graph, facts)
        converted = sum(stack_list(b, node, facts) or loop_to_scan(b, node, facts) for node in _find(graph, "Loop")) > 0
        prune(graph)
    fused = fuse_steps(model, b)
    prune(graph)
    if scans := _find(graph, "Scan"):
        facts = Facts(model)
        for node in scans:
            fuse_scan(b, node, facts)
        prune(graph)
    make_names_unique(graph)
    if fused:
        # The steps of an unrolled loop have each been given the same weights.
        DeduplicateHashedInitializersPass()(model)


def _find(graph: ir.Graph, *operators: str) -> list[ir.Node]:
    """Inner and later nodes first."""
    return [node for node in graph.all_nodes() if operator(node) in operators][::-1]
