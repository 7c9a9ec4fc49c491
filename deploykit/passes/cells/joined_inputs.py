"""Split a cell's `[x, h] @ W` into `x @ W1 + h @ W2`, so that the compiler can take `x @ W1` out of the loop."""

import onnx_ir as ir

from deploykit.graph.bodies import split_joined_products
from deploykit.graph.build import Builder
from deploykit.graph.edit import find, prune, scan_parts
from deploykit.graph.facts import Facts
from deploykit.passes.base import graph_pass
from deploykit.passes.invariants import carries_only_what_changes


@graph_pass(needs=[carries_only_what_changes])
def split_joined_inputs(model: ir.Model) -> None:
    if scans := find(model.graph, "Scan"):
        b, facts = Builder(model.graph), Facts(model)
        for parts in map(scan_parts, scans):
            split_joined_products(b, parts.body, [each.old for each in parts.carried], facts)
        prune(model.graph)
