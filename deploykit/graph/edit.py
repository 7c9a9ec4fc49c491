"""Small questions about nodes, and the clean-up after a rewrite."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass


def operator(node: ir.Node | None) -> str:
    """The name of a standard operator, or else ""."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def by_name(values: Iterable[ir.Value]) -> dict[str, ir.Value]:
    return {str(value.name): value for value in values}


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    for given in ir.convenience.convert_attributes(attributes):
        node.attributes[given.name] = given


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def set_operand(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [given.value for given in node.attributes.values() if given.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, and what its subgraphs take from outside."""
    yield from operands(node)
    for graph in subgraphs(node):
        yield from (value for inner in graph for value in reads(inner) if value.graph is not graph)


def ancestors(values: Iterable[ir.Value], stop: Callable[[ir.Value], bool]) -> set[ir.Node]:
    """The nodes that make the values, back to those for which `stop` holds."""
    found, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if not stop(value) and (node := value.producer()) is not None and node not in found:
            found.add(node)
            pending += reads(node)
    return found


def unwrapped(value: ir.Value) -> ir.Value:
    """The value behind any Identity nodes."""
    while (node := value.producer()) is not None and operator(node) == "Identity":
        value = operands(node)[0]
    return value


def find(graph: ir.Graph, *operators: str) -> list[ir.Node]:
    """The nodes of those kinds, in subgraphs too. Inner and later ones come first."""
    return [node for node in graph.all_nodes() if operator(node) in operators][::-1]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove(node: ir.Node) -> None:
    """Remove a node that nothing reads. Unlike `Graph.remove`, this releases what its subgraphs read too."""
    assert node.graph is not None
    for inner in [inner for graph in subgraphs(node) for inner in graph.all_nodes()]:
        inner.resize_inputs(0)
    node.graph.remove(node, safe=True)


def prune(graph: ir.Graph) -> None:
    """Remove what no output needs. Unlike onnx-ir's pass, this keeps the names of a node's unused outputs."""
    for node in reversed(graph):
        if any(map(is_used, node.outputs)):
            for inner in subgraphs(node):
                prune(inner)
        else:
            remove(node)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]


def share_equal_weights(model: ir.Model) -> None:
    """onnx-ir's pass warns of each state's first value, so those are kept out of its sight."""
    graph = model.graph
    firsts = [graph.initializers.pop(str(value.name)) for value in graph.inputs if value.name in graph.initializers]
    DeduplicateHashedInitializersPass(size_limit=sys.maxsize)(model)
    for value in firsts:
        graph.register_initializer(value)


class CarriedValue(NamedTuple):
    """A value that passes from step to step. `old` and `new` are the body's input and output."""

    first: ir.Value
    old: ir.Value
    new: ir.Value
    last: ir.Value


class Scanned(NamedTuple):
    """A sequence outside a body, and its element inside."""

    sequence: ir.Value
    step: ir.Value
    axis: int = 0
    backwards: int = 0


class ScanParts(NamedTuple):
    body: ir.Graph
    carried: list[CarriedValue]
    inputs: list[Scanned]
    outputs: list[Scanned]


def scan_parts(node: ir.Node) -> ScanParts:
    """Match the inputs and outputs of a Scan or a Loop with its body's."""
    body = attribute(node, "body")
    # A Loop's lists start with its iteration count and condition.
    skipped = 2 if node.op_type == "Loop" else 0
    outer = [value for value in node.inputs[skipped:] if value is not None]
    inner, results = body.inputs[skipped:], body.outputs[skipped // 2 :]
    count = len(outer) - attribute(node, "num_scan_inputs", 0)

    def scanned(side: str, sequences: Any, steps: Any) -> list[Scanned]:
        layout = (attribute(node, f"scan_{side}_{key}", [0] * len(steps)) for key in ("axes", "directions"))
        return list(map(Scanned, sequences, steps, *layout))

    return ScanParts(
        body,
        list(map(CarriedValue, outer[:count], inner, results, node.outputs)),
        scanned("input", outer[count:], inner[count:]),
        scanned("output", node.outputs[count:], results[count:]),
    )
