"""See through operators that change no number and move none."""

from collections.abc import Iterator

import onnx_ir as ir

from deploykit.graph.build import replace
from deploykit.graph.edit import attribute, operand, operands, operator
from deploykit.graph.facts import Facts
from deploykit.graph.operators import RESHAPES
from deploykit.symbolic.dims import Dim, product


def size_of(value: ir.Value, facts: Facts) -> Dim:
    return product(facts.shape(value))


def is_view(node: ir.Node, facts: Facts) -> bool:
    """Whether the node's output holds the numbers of its first input, in the same order."""
    kind = operator(node)
    if kind in RESHAPES:
        return True
    if kind not in ("Cast", "Transpose", "Concat", "Split", "Expand", "Slice", "Gather"):
        return False
    old, new = facts[node.inputs[0]], facts[node.outputs[0]]
    if old.shape is None or new.shape is None or old.dtype != new.dtype or product(old.shape) != product(new.shape):
        return False
    if kind == "Transpose":
        moved = [axis for axis in attribute(node, "perm", range(len(old.shape))[::-1]) if old.shape[axis] != 1]
        return moved == sorted(moved)
    if kind == "Slice":
        return operand(node, 4) is None or facts.fill(node.inputs[4]) == 1
    if kind == "Gather":
        return old.shape[attribute(node, "axis", 0)] == 1
    return len(node.outputs) == 1


def views(value: ir.Value, facts: Facts) -> Iterator[ir.Value]:
    """The value, what it is a view of, and so on."""
    yield value
    while (node := value.producer()) is not None and is_view(node, facts):
        value = operands(node)[0]
        yield value


def source(value: ir.Value, facts: Facts) -> ir.Value:
    return list(views(value, facts))[-1]


def rows_source(value: ir.Value, facts: Facts) -> ir.Value:
    """The earliest view that has the same last axis."""
    width = facts.shape(value)[-1:]
    return [view for view in views(value, facts) if view is value or (facts[view].shape or ())[-1:] == width][-1]


def drop_products_with_ones(graph: ir.Graph, facts: Facts) -> None:
    """Keras leaves its dropout masks behind as tensors of ones, even between an embedding and its layer."""
    for node in [node for node in graph.all_nodes() if operator(node) == "Mul"]:
        shape = facts[node.outputs[0]].shape
        for value, factor in (operands(node), operands(node)[::-1]):
            if shape is not None and facts[value].shape == shape and facts.fill(factor) == 1:
                replace(node.outputs[0], value)
                break
