"""Compute sizes from the model's inputs, rather than from the tensors that happen to have them."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, replace
from deploykit.graph.edit import operator
from deploykit.graph.facts.inference import Facts
from deploykit.graph.known import Unknown
from deploykit.symbolic.dims import Dim, Least, Quotient, Symbol, low, terms_of
from deploykit.symbolic.sizes import symbols


def can_build(facts: Facts, sizes: Sequence[Dim]) -> bool:
    return symbols(*sizes) <= facts.origins.keys()


def build_sizes(
    b: Builder, facts: Facts, sizes: Sequence[Dim], given: Mapping[Dim, ir.Value] | None = None
) -> ir.Value:
    """An int64 vector, of sizes that `can_build` accepts, or whose other symbols are `given`."""
    if not symbols(*sizes):
        return b.constant(np.array(sizes, np.int64))
    built = dict(given or {})
    for symbol in sorted(symbols(*sizes).difference(built), key=str):
        value, axis = facts.origins[symbol]
        built[symbol] = b.Shape(value, start=axis, end=axis + 1)
    return b.Concat(*(build_size(b, size, built) for size in sizes), axis=0)


def build_size(b: Builder, size: Dim, built: dict[Dim, ir.Value]) -> ir.Value:
    """A vector of one number. `built` starts with a value for each symbol, and gains every part that is built."""
    if size in built:
        return built[size]
    match size:
        case int():
            value = b.constant([size])
        case Symbol():
            raise KeyError(size)
        case Least():
            value = b.Min(*(build_size(b, part, built) for part in size.parts))
        case Quotient():
            dividend, divisor = build_size(b, size.dividend, built), build_size(b, size.divisor, built)
            # Div rounds towards zero, and a quotient rounds down.
            value = b.Div(dividend if low(size.dividend) >= 0 else b.Sub(dividend, b.Mod(dividend, divisor)), divisor)
        case _:
            products: list[Sequence[Dim]] = [
                [*atoms, c] if c != 1 or not atoms else atoms for atoms, c in terms_of(size).items()
            ]
            value = reduce(b.Add, [reduce(b.Mul, [build_size(b, x, built) for x in factors]) for factors in products])
    built[size] = value
    return value


def reshape(b: Builder, facts: Facts, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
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
