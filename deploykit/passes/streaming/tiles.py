"""Run each stack of one-way layers in tiles of time, so that what passes between them does not grow with the length."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.bodies import dependents
from deploykit.graph.build import Builder
from deploykit.graph.edit import attribute, is_used, operands, operator, prune, reads, scan_parts
from deploykit.graph.facts import Facts, Unknown
from deploykit.graph.facts.rebuild import build_sizes
from deploykit.graph.operators import MOVES, RECURRENT
from deploykit.graph.operators.sliding import slice_windows
from deploykit.passes.base import graph_pass
from deploykit.passes.streaming.chunks import Chunker
from deploykit.passes.streaming.clock import Clock
from deploykit.passes.streaming.prepare import prepare
from deploykit.passes.streaming.rewrite import rewrite, set_arguments
from deploykit.passes.streaming.rules import plan_for
from deploykit.passes.streaming.timeline import SUMMARIES, ChunkPlan, Obstacle, Timeline, Track
from deploykit.symbolic.dims import Dim, low, product

DOMAIN = "deploykit"
# A fixed length below this costs too little memory to be worth a loop.
LONG = 256

Stack = dict[ir.Node, ChunkPlan]


@graph_pass()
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
    if operator(node) == "Scan":
        return not any(each.backwards for each in scan_parts(node).inputs)
    return operator(node) in RECURRENT and attribute(node, "direction", "forward") == "forward"


def _time_axis(node: ir.Node) -> tuple[ir.Value | None, int]:
    if operator(node) == "Scan":
        return scan_parts(node).inputs[0].sequence, scan_parts(node).inputs[0].axis
    return node.inputs[0], attribute(node, "layout", 0)


def _lengths(graph: ir.Graph, facts: Facts) -> list[Dim]:
    shapes = [(facts[value].shape, axis) for value, axis in map(_time_axis, filter(_is_one_way, graph))]
    lengths = dict.fromkeys(shape[axis] for shape, axis in shapes if shape)
    return [length for length in lengths if not isinstance(length, int) or length >= LONG]


def _stacks(graph: ir.Graph, facts: Facts, length: Dim) -> list[tuple[Timeline, Stack]]:
    """Leaving a node out can strand its neighbours, so search until nothing more is left out."""
    left_out: set[ir.Node] = set()
    while True:
        timeline = Timeline(facts, length)
        stacks = _group(graph, _follow(graph, timeline, left_out))
        stranded = {node for stack in stacks for node in _stranded(stack)}
        if not stranded:
            return [(timeline, stack) for stack in stacks if _saves_memory(stack)]
        left_out |= stranded


def _follow(graph: ir.Graph, timeline: Timeline, left_out: set[ir.Node]) -> Stack:
    """Every node that gives a frame for each frame. Any other value of the right length may be a source."""
    plans = {}
    varying = dependents(graph, graph.inputs)
    sources = list(graph.inputs)
    for node in graph:
        for value in sources:
            if timeline.length in (shape := timeline.facts[value].shape or ()) and timeline.facts[value].data is None:
                timeline.tracks[value] = Track(shape.index(timeline.length))
        sources = []
        if varying.isdisjoint(reads(node)):
            continue
        if node not in left_out and any(value in timeline.tracks for value in operands(node)):
            try:
                plan = _next_history(timeline, node) or plan_for(timeline, node)
            except Obstacle:
                plan = None
            if plan and _is_steady(node, plan):
                plans[node] = plan
                timeline.tracks.update(plan.outputs.items())
                continue
        sources = list(node.outputs)
    return plans


def _next_history(timeline: Timeline, node: ir.Node) -> ChunkPlan | None:
    """A streamed model puts a history in front of its frames, and returns as many from the end. Tiles carry those."""
    joined, facts = node.inputs[0], timeline.facts
    concat = joined.producer() if operator(node) == "Slice" and joined and joined in timeline.tracks else None
    if concat is None or operator(concat) != "Concat" or len(concat.inputs) != 2:
        return None
    (front, frames), axis = operands(concat), timeline.tracks[joined].axis
    is_shared = any(reader is not concat and operator(reader) != "Shape" for reader in front.consumers())
    if is_shared or front in timeline.tracks or timeline.tracks.get(frames) != Track(axis):
        return None
    with suppress(Unknown):
        cuts, shape = slice_windows(node, facts), facts.shape(front)
        takes_the_end = list(cuts) == [axis] and cuts[axis].after == 0 and cuts[axis].step == 1
        if (
            takes_the_end
            and facts.shape(node.outputs[0]) == shape
            and timeline.tracks[joined].clock.lead == shape[axis]
        ):
            return ChunkPlan("history", Track(axis))
    return None


def _is_steady(node: ir.Node, plan: ChunkPlan) -> bool:
    """Whether each tile gives its own frames, and the last leaves nothing owed to a summary."""
    sums_up = any(is_used(value) and value not in plan.outputs for value in node.outputs)
    if plan.kind == "first" or (sums_up and plan.track.clock != Clock()):
        return False
    return all(track.clock.is_steady for track in (plan.track, *plan.outputs.values()))


def _group(graph: ir.Graph, plans: Stack) -> list[Stack]:
    """Split the nodes into stacks that are connected, and that no path leaves and comes back to."""
    inner = {value: node for node, plan in plans.items() for value in plan.outputs}

    def passes_frames(value: ir.Value, reader: ir.Node) -> bool:
        return value in inner and reader in plans

    # A node's stage counts the stacks that must end before it can start.
    stage: dict[ir.Node | None, int] = defaultdict(int)
    for node in graph:
        waits = [stage[v.producer()] + (v.producer() in plans and not passes_frames(v, node)) for v in reads(node)]
        stage[node] = max(waits, default=0)
    # An embedding or a projection joins the layer that it feeds.
    for node, plan in reversed(plans.items()):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        is_stateless = plan.kind in ("framewise", "window", "transposed")
        if is_stateless and readers and all(reader in plans for reader in readers):
            stage[node] = min(stage[reader] for reader in readers)
    groups = {node: [node] for node in plans}
    for node in plans:
        for feeder in (inner[value] for value in operands(node) if value in inner):
            if stage[feeder] == stage[node] and groups[feeder] is not groups[node]:
                small, large = sorted((groups[feeder], groups[node]), key=len)
                large += small
                groups |= dict.fromkeys(small, large)
    stacks: dict[int, Stack] = defaultdict(dict)
    for node, plan in plans.items():
        stacks[id(groups[node])][node] = plan
    return list(stacks.values())


def _stranded(stack: Stack) -> list[ir.Node]:
    """Nodes whose frames would leave the stack padded, or merged with another axis, and histories without theirs."""
    histories = [n for n, plan in stack.items() if plan.kind == "history" and operands(n)[0].producer() not in stack]
    return histories + [
        node
        for node, plan in stack.items()
        for value, track in plan.outputs.items()
        if track != Track(track.axis) and (value.is_graph_output() or not stack.keys() >= {*value.consumers()})
    ]


def _saves_memory(stack: Stack) -> bool:
    """A lone layer has nothing to pass on, and moving data takes the compiler no memory."""
    working = [node for node, plan in stack.items() if node.op_type not in MOVES or plan.kind in SUMMARIES]
    return len(working) > 1 and any(plan.kind in ("recurrent", "scan") for plan in stack.values())


def _wrap(b: Builder, timeline: Timeline, stack: Stack) -> None:
    inner = b.subgraph("time_tiles")
    widest = max(_frame_size(timeline, value) for plan in stack.values() for value in plan.outputs)
    histories = {node: _front_of(node) for node, plan in stack.items() if plan.kind == "history"}
    stack = {node: plan for node, plan in stack.items() if node not in histories}
    made = {value for node in stack for value in node.outputs}
    sequences = dict.fromkeys(v for node in stack for v in operands(node) if v in timeline.tracks and v not in made)
    chunks = {value: _chunk_input(inner, timeline, value) for value in sequences}
    b.graph.remove(list(stack))
    inner.graph.extend(stack)
    for node in stack:
        for index, value in enumerate(node.inputs):
            node.replace_input_with(index, chunks.get(value, value) if value else None)
    tiles = _Tiles(timeline, inner.before(inner.graph[0]), next(iter(chunks.values())), b)
    for node, plan in stack.items():
        if plan.kind not in SUMMARIES:
            set_arguments(tiles, inner.before(node), node, plan)
        rewrite(tiles, inner.before(node), node, plan)
    for node, plan in stack.items():
        if plan.kind in SUMMARIES:
            # It reads the frame that stands for all, once, after the last tile.
            inner.graph.remove(node)
            b.graph.append(node)
            set_arguments(tiles, b.before(node), node, plan)
    for node, front in histories.items():
        (carried,) = (old for old, first in tiles.first.items() if first is front)
        node.op_type = "Identity"
        node.resize_inputs(1)
        node.replace_input_with(0, tiles.next[carried])
    inside = set(inner.graph.all_nodes())
    outputs = [
        v for node, plan in stack.items() for v in plan.outputs if v in b.graph.outputs or {*v.consumers()} - inside
    ]
    results = [*tiles.next.values(), *outputs]
    inner.graph.inputs[:] = [*tiles.next, *chunks.values()]
    node = ir.node(
        "TimeTiles",
        [*(tiles.first[old] for old in tiles.next), *sequences],
        {
            "body": inner.graph,
            "num_scan_inputs": len(sequences),
            "frame_size": widest,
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


def _frame_size(timeline: Timeline, value: ir.Value) -> int:
    """Elements, with each dynamic dimension at its least."""
    track, shape = timeline.tracks[value], timeline.facts[value].shape or ()
    return max(low(product([*shape[: track.axis], track.rows, track.block, *shape[track.axis + 1 :]])), 1)


def _front_of(history: ir.Node) -> ir.Value | None:
    concat = operands(history)[0].producer()
    return concat.inputs[0] if concat else None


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

    def carry(
        self, b: Builder, name: str, shape: Sequence[Dim], first: ir.Value | np.ndarray, clock: Clock
    ) -> ir.Value:
        if isinstance(first, ir.Value):
            self.first[old := b.input(name, self.facts.dtype(first))] = first
        else:
            old = b.input(name, first.dtype)
            self.first[old] = self.outer.Expand(first, build_sizes(self.outer, self.facts, shape))
        return old

    def hand_on(self, carried: ir.Value, new: ir.Value) -> None:
        self.next[carried] = new
