"""Split a cell's `[x, h] @ W` into `x @ W1 + h @ W2`, so that the compiler can take `x @ W1` out of the loop."""

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.edit import attribute, find, operand, operands, operator, prune, reads, scan_parts
from deploykit.graph.facts import Facts
from deploykit.passes.base import Pass


@Pass
def split_joined_inputs(model: ir.Model) -> None:
    if not (scans := find(model.graph, "Scan")):
        return
    b, facts = Builder(model.graph), Facts(model)
    for scan in scans:
        parts = scan_parts(scan)
        stateful = {each.old for each in parts.carried}
        for node in parts.body:
            if not stateful.isdisjoint(reads(node)):
                stateful.update(node.outputs)
        for node in list(parts.body):
            if operator(node) in ("MatMul", "Gemm") and (result := _split(b.before(node), node, stateful, facts)):
                facts[result] = facts[node.outputs[0]]
                stateful.add(result)
                replace(node.outputs[0], result)
    prune(model.graph)


def _split(b: Builder, node: ir.Node, stateful: set[ir.Value], facts: Facts) -> ir.Value | None:
    join, weights = operands(node)[0].producer(), constant_of(operand(node, 1))
    if join is None or operator(join) != "Concat" or weights is None or weights.ndim != 2 or attribute(node, "transA"):
        return None
    pieces = operands(join)
    shapes = [facts[piece].shape or () for piece in pieces]
    widths = [shape[-1] for shape in shapes if shape and isinstance(shape[-1], int)]
    if len(widths) < len(pieces) or attribute(join, "axis") not in (-1, len(shapes[0]) - 1):
        return None
    if len({piece in stateful for piece in pieces}) < 2:
        return None
    by_depth = np.split(weights.T if attribute(node, "transB") else weights, np.cumsum(widths)[:-1])

    def product(of_state: bool, bias: ir.Value | None) -> ir.Value:
        chosen = [i for i, piece in enumerate(pieces) if (piece in stateful) == of_state]
        x = b.Concat(*(pieces[i] for i in chosen), axis=-1) if len(chosen) > 1 else pieces[chosen[0]]
        own = np.concatenate([by_depth[i] for i in chosen])
        if operator(node) == "MatMul":
            return b.MatMul(x, own)
        return b.Gemm(x, own, bias, alpha=attribute(node, "alpha"), beta=attribute(node, "beta"))

    return b.Add(product(False, operand(node, 2)), product(True, None))
