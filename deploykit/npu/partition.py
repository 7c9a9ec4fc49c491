"""Cut fixed-shape regions out of a graph and its subgraphs, and leave an External node in the place of each."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of, new_model, replace
from deploykit.graph.edit import reads
from deploykit.graph.operators import RECURRENT, RESHAPES
from deploykit.npu import rules

NEWEST_OPSET = 19  # the toolkit's; no operator that a region may hold has changed its meaning since

Outputs = dict[ir.Value, list[ir.Value]]  # each of a region's results, and the views of it that the CPU reads


@dataclass(frozen=True)
class NpuRegion:
    """The model's inputs are in0, in1, … and its outputs out0, out1, …

    Its node `nodeN` stands for the one named `names[N]`, so that users' text stays out of the toolkit and its log.
    """

    model: ir.Model
    names: list[str]
    work: int


def cut_regions(model: ir.Model, chunked: Collection[ir.Node]) -> list[NpuRegion]:
    """Of the recurrent layers it takes only `chunked`, whose form is known to suit the toolkit."""
    root, regions = Builder(model.graph), list[NpuRegion]()
    movable = {
        node
        for node in rules.products(model.graph)
        if rules.is_fixed(node) and not rules.obstacle(node) and (node.op_type not in RECURRENT or node in chunked)
    }
    for graph in list(model.graphs()):
        for nodes in list(_groups(graph, movable)):
            work = sum(rules.work(node) for node in nodes if node in movable)
            if work >= rules.LEAST_WORK:
                inputs, outputs = _boundary(nodes)
                region = _region_model(nodes, inputs, list(outputs), min(model.opset_imports[""], NEWEST_OPSET))
                _call_region(root.before(nodes[0]), len(regions), nodes, inputs, outputs)
                regions.append(NpuRegion(region, [str(node.name) for node in nodes], work))
    model.opset_imports["deploykit"] = 1
    model.graph.sort()
    return regions


def _groups(graph: ir.Graph, movable: set[ir.Node]) -> Iterator[list[ir.Node]]:
    """The products that can share a call, with the operators between them, in the graph's order.

    A node's round counts the returns to the CPU that must come before it. No path leaves a round and enters it
    again, so each round can be one call. What comes before or after a round's products stays in fp32, on the CPU.
    """
    rounds: dict[ir.Node, int] = {}
    on_npu: set[ir.Node] = set()
    for node in graph:
        sources = [source for value in reads(node) if (source := value.producer()) and source in rounds]
        may_join = node in movable or rules.is_link(node)
        rounds[node] = max((rounds[source] + (source in on_npu and not may_join) for source in sources), default=0)
        if node in movable or (may_join and any(s in on_npu and rounds[s] == rounds[node] for s in sources)):
            on_npu.add(node)
    groups: dict[int, list[ir.Node]] = defaultdict(list)
    for node in reversed(graph):
        if node in on_npu:
            feeds_product = any(user in on_npu and rounds[user] == rounds[node] for user in node.successors())
            if node in movable or feeds_product:
                groups[rounds[node]].append(node)
            else:
                on_npu.remove(node)
    return (groups[number][::-1] for number in sorted(groups))


def _data(node: ir.Node) -> list[ir.Value]:
    """A reshape's target is known by now, however the graph computes it."""
    return [value for value in rules.computed(node) if node.op_type not in RESHAPES or value is node.inputs[0]]


def _boundary(nodes: list[ir.Node]) -> tuple[list[ir.Value], Outputs]:
    """A result leaves once, however many shapes it is read in: the toolkit drops an output that equals another."""
    inside = set(nodes)
    inputs = dict.fromkeys(value for node in nodes for value in _data(node) if value.producer() not in inside)
    origins: dict[ir.Value | None, ir.Value] = {}
    outputs: Outputs = defaultdict(list)
    for node in nodes:
        for value in node.outputs:
            origins[value] = origins.get(node.inputs[0], value) if rules.is_view(node) else value
            if value.is_graph_output() or any(user not in inside for user in value.consumers()):
                outputs[origins[value]].append(value)
    return list(inputs), outputs


def _region_model(nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value], opset: int) -> ir.Model:
    model = new_model("region", opset)
    b = Builder(model.graph)
    copies = {
        value: _reshaped(b, b.input(f"in{index}", ir.DataType.FLOAT, _flat(value)), _flat(value), rules.dims(value))
        for index, value in enumerate(inputs)
    }
    for index, node in enumerate(nodes):
        name = f"node{index}"
        if node.op_type in RESHAPES:
            results = b.Reshape(copies[_data(node)[0]], rules.dims(node.outputs[0]), outputs=1, name=name)
        else:
            operands = [copies[value] if value in copies else constant_of(value) for value in node.inputs]
            results = getattr(b, node.op_type)(*operands, outputs=len(node.outputs), name=name, **node.attributes)
        copies.update(zip(node.outputs, results, strict=True))
    b.finish(*(_reshaped(b, copies[value], rules.dims(value), _flat(value)) for value in outputs))
    for index, (copy, value) in enumerate(zip(model.graph.outputs, outputs, strict=True)):
        copy.name, copy.dtype, copy.shape = f"out{index}", ir.DataType.FLOAT, ir.Shape(_flat(value))
    return model


def _flat(value: ir.Value) -> list[int | None]:
    """Three dimensions, with those of size 1 first.

    The board's runtime takes a tensor of four for an image, and wants its channels last. The toolkit never finishes
    optimising a convolution of an input [1, C, 1].
    """
    shape = [size for size in rules.dims(value) if size and size > 1] or [1]
    return [1, math.prod(shape[:-1]), shape[-1]]


def _reshaped(b: Builder, value: ir.Value, shape: list[int | None], wanted: list[int | None]) -> ir.Value:
    return value if shape == wanted else b.Reshape(value, wanted)


def _call_region(b: Builder, index: int, nodes: list[ir.Node], inputs: list[ir.Value], outputs: Outputs) -> None:
    results = b.op("External", *inputs, outputs=len(outputs), domain="deploykit", name=f"npu{index}", region=index)
    for origin, result in zip(outputs, results, strict=True):
        result.dtype, result.shape = ir.DataType.FLOAT, ir.Shape(rules.dims(origin))
        for old in outputs[origin]:
            new = result if old is origin else b.Reshape(result, rules.dims(old))
            new.meta.update(old.meta)  # for the later regions that read it
            replace(old, new)
    b.graph.remove(nodes, safe=True)
