"""Compute sizes from the model's inputs, rather than from the tensors that happen to have them."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, replace
from deploykit.graph.edit import operator
from deploykit.graph.facts.inference import Facts
from deploykit.graph.facts.operators import Unknown
from deploykit.graph.facts.sizes import Size, symbols


def can_build(facts: Facts, sizes: Sequence[Size]) -> bool:
    return all(
        not symbols(size) or (size.is_polynomial() and size.is_integer and symbols(size) <= facts.origins.keys())
        for size in sizes
    )


def build_sizes(b: Builder, facts: Facts, sizes: Sequence[Size]) -> ir.Value:
    """An int64 vector, of sizes that `can_build` accepts."""
    if not symbols(*sizes):
        return b.constant(np.array(sizes, np.int64))
    return b.Concat(*(_build_size(b, facts, size) for size in sizes), axis=0)


def _build_size(b: Builder, facts: Facts, size: Size) -> ir.Value:
    if not symbols(size):
        return b.constant([int(size)])
    if size.is_Symbol:
        value, axis = facts.origins[size]
        return b.Shape(value, start=axis, end=axis + 1)
    terms = [size.base] * int(size.exp) if size.is_Pow else size.args
    return reduce(b.Add if size.is_Add else b.Mul, (_build_size(b, facts, term) for term in terms))


def reshape(b: Builder, facts: Facts, value: ir.Value, shape: Sequence[Size]) -> ir.Value:
    """With a constant target where one size at most is not a number."""
    if sum(bool(symbols(size)) for size in shape) == 1:
        shape = [-1 if symbols(size) else size for size in shape]
    if not can_build(facts, shape):
        raise Unknown
    return b.Reshape(value, build_sizes(b, facts, shape))


def read_shapes_from_inputs(graph: ir.Graph, b: Builder, facts: Facts) -> None:
    """Afterwards no tensor is computed, or kept whole, only so that its shape can be taken."""
    for node in list(graph.all_nodes()):
        if operator(node) != "Shape" or node.inputs[0] in graph.inputs or facts[node.outputs[0]].data is None:
            continue
        if can_build(facts, sizes := facts.sizes(node.outputs[0])):
            rebuilt = build_sizes(b.before(node), facts, sizes)
            facts[rebuilt] = facts[node.outputs[0]]
            replace(node.outputs[0], rebuilt)
