"""Find the part of a step that changes from one trip to the next, so that the rest can leave the loop."""

from collections.abc import Iterable

import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.edit import attribute, operands, operator, reads
from deploykit.graph.shapes import dims


def varying_values(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    varying = set(sources)
    for node in graph:
        if not varying.isdisjoint(reads(node)):
            varying.update(node.outputs)
    return varying


def split_joint_products(graph: ir.Graph, sources: Iterable[ir.Value]) -> None:
    """Turn `concat(query, memory) @ W` into `query @ Wq + memory @ Wm`, whose second term can leave the loop.

    Additive attention is often written so, with the query repeated for each position of the memory.
    """
    varying, builder = varying_values(graph, sources), Builder(graph)
    for node in list(graph):
        if operator(node) != "MatMul" or (parts := _halves(node, varying)) is None:
            continue
        b, weight = builder.before(node), constant_of(node.inputs[1])
        assert weight is not None
        terms, row = [], 0
        for part, width in parts:
            terms.append(_product(b, part, b.constant(weight[row : row + width], "weight"), width))
            row += width
        total = b.Add(*terms)
        varying.add(total)
        replace(node.outputs[0], total)


def _halves(product: ir.Node, varying: set[ir.Value]) -> list[tuple[ir.Value, int]] | None:
    """The two joined operands with their widths, if just one of them varies."""
    joined, weight = product.inputs[0], constant_of(product.inputs[1])
    concat = joined.producer() if joined is not None else None
    if weight is None or weight.ndim != 2 or concat is None or concat.op_type != "Concat":
        return None
    parts = operands(concat)
    steady = [dims(part) for part in parts if part not in varying]
    if len(parts) != 2 or len(steady) != 1 or not steady[0] or not isinstance(width := steady[0][-1], int):
        return None
    if attribute(concat, "axis") not in (-1, len(steady[0]) - 1):
        return None
    return [(part, len(weight) - width if part in varying else width) for part in parts]


def _product(b: Builder, part: ir.Value, weight: ir.Value, width: int) -> ir.Value:
    """`part @ weight`, multiplying a repeated row only once."""
    repeat = part.producer()
    source = repeat.inputs[0] if repeat is not None and repeat.op_type in ("Tile", "Expand") else None
    if repeat is None or source is None or dims(source)[-1:] != [width]:
        return b.MatMul(part, weight)
    return b.op(
        repeat.op_type, _product(b, source, weight, width), b.Concat(b.Slice(repeat.inputs[1], [0], [-1]), [1], axis=0)
    )
