"""Run each stack of one-way layers in tiles of time, so that what passes between them does not grow with the length."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder
from deploykit.graph.edit import RECURRENT, attribute, operands, operator, prune, reads
from deploykit.graph.facts import Facts
from deploykit.graph.facts.operators import MOVES
from deploykit.graph.facts.rebuild import build_sizes
from deploykit.graph.facts.sizes import Size, symbols
from deploykit.passes.base import Pass
from deploykit.passes.streaming.chunks import Chunker
from deploykit.passes.streaming.prepare import prepare
from deploykit.passes.streaming.timeline import Layer, Obstacle, Timeline, Track

DOMAIN = "deploykit"
# A fixed length below this costs too little memory to be worth a loop.
LONG = 256

Stack = dict[ir.Node, Layer]


@Pass
def tile_time(model: ir.Model) -> None:
    """Wrap each such stack in a `TimeTiles` node. Whatever cannot be tiled stays as it is."""
    graph = model.graph
    if not any(map(_is_one_way, graph)):
        return
    if not _lengths(graph, facts := Facts(model)):
        return
    b = Builder(graph)
    prepare(b, facts)
    facts = Facts(model)
    for length in _lengths(graph, facts):
        for timeline, stack in _stacks(graph, facts, length):
            _wrap(b, timeline, stack)
            model.opset_imports[DOMAIN] = 1
        graph.sort()
    prune(graph)


def _is_one_way(node: ir.Node) -> bool:
    return operator(node) in RECURRENT and attribute(node, "direction", "forward") == "forward"


def _lengths(graph: ir.Graph, facts: Facts) -> list[Size]:
    shapes = [(facts[node.inputs[0]].shape, attribute(node, "layout", 0)) for node in graph if _is_one_way(node)]
    lengths = dict.fromkeys(shape[axis] for shape, axis in shapes if shape)
    return [length for length in lengths if symbols(length) or length >= LONG]


def _stacks(graph: ir.Graph, facts: Facts, length: Size) -> list[tuple[Timeline, Stack]]:
    """Leaving a node out can strand its neighbours, so search until nothing more is left out."""
    left_out: set[ir.Node] = set()
    while True:
        timeline = Timeline(facts, length)
        stacks = _group(graph, _follow(graph, timeline, left_out))
        stranded = {node for stack in stacks for node in _stranded(stack, timeline)}
        if not stranded:
            return [(timeline, stack) for stack in stacks if _saves_memory(stack)]
        left_out |= stranded


def _follow(graph: ir.Graph, timeline: Timeline, left_out: set[ir.Node]) -> Stack:
    """Every node that gives a frame for each frame. Any other value of the right length may be a source."""
    layers = {}
    varying = {*graph.inputs}
    sources = list(graph.inputs)
    for node in graph:
        for value in sources:
            if timeline.length in (shape := timeline.facts[value].shape or ()) and timeline.facts[value].data is None:
                timeline.tracks[value] = Track(shape.index(timeline.length))
        sources = []
        if varying.isdisjoint(reads(node)):
            continue
        varying.update(node.outputs)
        if node not in left_out and any(value in timeline.tracks for value in operands(node)):
            try:
                layer = timeline.follow(node)
            except Obstacle:
                layer = None
            if layer and all(track.clock.is_steady for track in layer.tracks.values()):
                layers[node] = layer
                timeline.tracks.update(layer.tracks.items())
                continue
        sources = list(node.outputs)
    return layers


def _group(graph: ir.Graph, layers: Stack) -> list[Stack]:
    """Split the layers into stacks that are connected, and that no path leaves and comes back to."""
    inner = {value: node for node, layer in layers.items() for value in layer.tracks}

    def passes_frames(value: ir.Value, reader: ir.Node) -> bool:
        return value in inner and reader in layers

    # A node's stage counts the stacks that must end before it can start.
    stage: dict[ir.Node | None, int] = defaultdict(int)
    for node in graph:
        waits = [stage[v.producer()] + (v.producer() in layers and not passes_frames(v, node)) for v in reads(node)]
        stage[node] = max(waits, default=0)
    # An embedding or a projection joins the layer that it feeds.
    for node, layer in reversed(layers.items()):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        if layer.kind in ("framewise", "window") and readers and all(reader in layers for reader in readers):
            stage[node] = min(stage[reader] for reader in readers)
    groups = {node: [node] for node in layers}
    for node in layers:
        for feeder in (inner[value] for value in operands(node) if value in inner):
            if stage[feeder] == stage[node] and groups[feeder] is not groups[node]:
                small, large = sorted((groups[feeder], groups[node]), key=len)
                large += small
                groups |= dict.fromkeys(small, large)
    stacks: dict[int, Stack] = defaultdict(dict)
    for node, layer in layers.items():
        stacks[id(groups[node])][node] = layer
    return list(stacks.values())


def _stranded(stack: Stack, timeline: Timeline) -> list[ir.Node]:
    """Nodes whose frames would leave the stack padded, or merged with another axis."""
    return [
        node
        for node, layer in stack.items()
        for value, track in layer.tracks.items()
        if track != Track(track.axis) and (value.is_graph_output() or not stack.keys() >= {*value.consumers()})
    ]


def _saves_memory(stack: Stack) -> bool:
    """A lone layer has nothing to pass on, and moving data takes the compiler no memory."""
    working = [node for node, layer in stack.items() if node.op_type not in MOVES or layer.is_summary]
    return len(working) > 1 and any(operator(node) in RECURRENT and stack[node].kind == "recurrent" for node in stack)


def _wrap(b: Builder, timeline: Timeline, stack: Stack) -> None:
    inner = b.subgraph("time_tiles")
    made = {value for node in stack for value in node.outputs}
    sequences = dict.fromkeys(v for node in stack for v in operands(node) if v in timeline.tracks and v not in made)
    chunks = {value: _chunk_input(inner, timeline, value) for value in sequences}
    b.graph.remove(list(stack))
    inner.graph.extend(stack)
    for node in stack:
        for index, value in enumerate(node.inputs):
            node.replace_input_with(index, chunks.get(value, value) if value else None)
    tiles = _Tiles(timeline, inner.before(inner.graph[0]), next(iter(chunks.values())), b)
    for node, layer in stack.items():
        tiles.add_state(inner.before(node), node, layer)
    for node, layer in stack.items():
        if layer.is_summary:
            # It reads the frame that stands for all, once, after the last tile.
            inner.graph.remove(node)
            b.graph.append(node)
        tiles.set_arguments(b.before(node), node, layer)
    inside = set(inner.graph.all_nodes())
    outputs = [
        v for node, layer in stack.items() for v in layer.tracks if v in b.graph.outputs or {*v.consumers()} - inside
    ]
    results = [*tiles.next.values(), *outputs]
    inner.graph.inputs[:] = [*tiles.next, *chunks.values()]
    node = ir.node(
        "TimeTiles",
        [*(tiles.first[old] for old in tiles.next), *sequences],
        {
            "body": inner.graph,
            "num_scan_inputs": len(sequences),
            "scan_input_axes": [timeline.tracks[value].axis for value in sequences],
            "scan_output_axes": ir.AttrInt64s("scan_output_axes", [timeline.tracks[value].axis for value in outputs]),
        },
        domain=DOMAIN,
        num_outputs=len(results),
        name=inner.graph.name,
    )
    b.graph.append(node)
    for value, whole in zip(results, node.outputs, strict=True):
        _stand_in(b, timeline, value, whole, inside)
    for value in (value for node in inner.graph for value in node.outputs):
        value.shape = None
    inner.finish(*results)


def _stand_in(b: Builder, timeline: Timeline, value: ir.Value, whole: ir.Value, body: set[ir.Node]) -> None:
    """Outside the body, `whole` takes over the name and the readers of a value that is now one tile."""
    whole.name, whole.type, whole.shape = value.name, value.type, value.shape
    value.name = b.names.fresh(f"{value.name}/tile")
    timeline.facts[whole] = timeline.facts[value]
    if value in timeline.tracks:
        timeline.tracks[whole] = timeline.tracks[value]
    for reader, index in list(value.uses()):
        if reader not in body:
            reader.replace_input_with(index, whole)
    b.graph.outputs[:] = [whole if output is value else output for output in b.graph.outputs]


def _chunk_input(inner: Builder, timeline: Timeline, sequence: ir.Value) -> ir.Value:
    chunk = inner.input("chunk", timeline.facts.dtype(sequence))
    timeline.tracks[chunk], timeline.facts[chunk] = timeline.tracks[sequence], timeline.facts[sequence]
    return chunk


class _Tiles(Chunker):
    """Keeps state in the carried values of a `TimeTiles` node."""

    def __init__(self, timeline: Timeline, head: Builder, chunk: ir.Value, outer: Builder) -> None:
        super().__init__(timeline, head, chunk)
        self.outer = outer
        self.first: dict[ir.Value, Any] = {}
        self.next: dict[ir.Value, ir.Value] = {}

    def carry(self, b: Builder, name: str, shape: Sequence[Size], first: ir.Value | np.ndarray) -> ir.Value:
        if isinstance(first, ir.Value):
            old = b.input(name, self.facts.dtype(first))
        else:
            old, first = (
                b.input(name, first.dtype),
                self.outer.Expand(first, build_sizes(self.outer, self.facts, shape)),
            )
        self.first[old] = first
        return old

    def hand_on(self, carried: ir.Value, new: ir.Value) -> None:
        self.next[carried] = new
