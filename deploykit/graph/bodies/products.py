"""Turn `concat(a, b) @ W` into `a @ Wa + b @ Wb` where only `b` depends on the loop, so that `a @ Wa` can leave it.

Cells are often written so, and additive attention too, with its query repeated for each position of the memory.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from deploykit.graph.bodies.dependence import dependents
from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.edit import attribute, operand, operands, operator
from deploykit.graph.facts import Facts, Unknown, fixed
from deploykit.graph.operators import DENSE


def split_joined_products(b: Builder, body: ir.Graph, sources: Iterable[ir.Value], facts: Facts) -> None:
    """`sources` are what changes between iterations. The old products are left for `prune`."""
    varying = dependents(body, sources)
    for node in [node for node in body if operator(node) in DENSE]:
        with suppress(Unknown):
            result = _split(b.before(node), node, varying, facts)
            facts[result] = facts[node.outputs[0]]
            varying.add(result)
            replace(node.outputs[0], result)


def _split(b: Builder, node: ir.Node, varying: set[ir.Value], facts: Facts) -> ir.Value:
    join, weights = operands(node)[0].producer(), constant_of(operand(node, 1))
    if join is None or operator(join) != "Concat" or weights is None or weights.ndim != 2 or attribute(node, "transA"):
        raise Unknown
    pieces, weights = operands(join), weights.T if attribute(node, "transB") else weights
    widths = _widths(pieces, len(weights), facts)
    rank = max(len(facts[piece].shape or ()) for piece in pieces)
    if attribute(join, "axis") not in (-1, rank - 1) or len({piece in varying for piece in pieces}) < 2:
        raise Unknown
    blocks = np.split(weights, np.cumsum(widths)[:-1])

    def term(varies: bool, bias: ir.Value | None) -> ir.Value:
        chosen = [index for index, piece in enumerate(pieces) if (piece in varying) == varies]
        x = b.Concat(*(pieces[index] for index in chosen), axis=-1) if len(chosen) > 1 else pieces[chosen[0]]
        own = np.concatenate([blocks[index] for index in chosen])
        if operator(node) == "MatMul":
            return _product(b, x, own, facts)
        return b.Gemm(x, own, bias, alpha=attribute(node, "alpha"), beta=attribute(node, "beta"))

    bias = operand(node, 2)
    return b.Add(term(False, None if bias in varying else bias), term(True, bias if bias in varying else None))


def _widths(pieces: list[ir.Value], total: int, facts: Facts) -> list[int]:
    """One may be unknown, since it is what the others leave."""
    widths: dict[int, int] = {}
    for index, piece in enumerate(pieces):
        with suppress(Unknown):
            widths[index] = fixed(facts.shape(piece)[-1])
    if len(widths) < len(pieces) - 1:
        raise Unknown
    return [widths.get(index, total - sum(widths.values())) for index in range(len(pieces))]


def _product(b: Builder, x: ir.Value, weights: np.ndarray, facts: Facts) -> ir.Value:
    """`x @ weights`, multiplying a repeated row only once."""
    repeat = x.producer()
    if repeat is None or operator(repeat) not in ("Tile", "Expand"):
        return b.MatMul(x, weights)
    row, counts = operands(repeat)
    if (facts[row].shape or ())[-1:] != (len(weights),):
        return b.MatMul(x, weights)
    return b.op(repeat.op_type, _product(b, row, weights, facts), b.Concat(b.Slice(counts, [0], [-1]), [1], axis=0))
