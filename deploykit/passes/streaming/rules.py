"""A plan for each operator that reads a sequence, or makes one from a length. Those with windows are in `sliding`."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import onnx_ir as ir

from deploykit.graph.edit import attribute, operand, operator, reads, scan_parts
from deploykit.graph.facts import Unknown, fixed
from deploykit.graph.facts.rebuild import can_build
from deploykit.graph.operators import RECURRENT, record_of
from deploykit.graph.operators.reductions import reduced_axes
from deploykit.passes.streaming import sliding
from deploykit.passes.streaming.clock import Clock, is_regular
from deploykit.passes.streaming.framewise import framewise, summary
from deploykit.passes.streaming.timeline import CHUNK, MIXES, ChunkPlan, Kind, Obstacle, Timeline, Track
from deploykit.symbolic.dims import Dim, product
from deploykit.symbolic.geometry import SlidingWindow
from deploykit.symbolic.sizes import exact_quotient, symbols

# The reductions that can be kept up from chunk to chunk.
RUNNING: dict[str, Kind] = {
    "ReduceSum": "Sum",
    "ReduceMean": "Mean",
    "ReduceMax": "Max",
    "ReduceMin": "Min",
    "GlobalAveragePool": "Mean",
    "GlobalMaxPool": "Max",
}


def plan_for(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    """For a node that reads a sequence or its length. The caller adds the outputs' tracks if it takes the plan."""
    is_timed = any(value in timeline.tracks for value in reads(node))
    try:
        plan = _rule_for(node)(timeline, node) if is_timed else _from_length(timeline, node)
        sizes = [*chain(*_state_shapes(timeline, node, plan)), *chain(*plan.arguments.values())]
        if not can_build(timeline.facts, [*(symbols(*sizes) - {CHUNK})]):
            raise Unknown
    except Unknown:
        raise Obstacle(node, "has a shape or an argument that is only known at run time") from None
    rebuilt = {"recurrent": [4], "positions": [1], "unfold": [1]}.get(plan.kind, [])
    replaced = {operand(node, index) for index in (*plan.arguments, *rebuilt)}
    if timeline.grows(*sizes) or any(map(timeline.tells_length, set(reads(node)) - replaced)):
        raise Obstacle(node, "looks ahead: it depends on the sequence's length")
    return plan


def _rule_for(node: ir.Node) -> Callable[[Timeline, ir.Node], ChunkPlan]:
    """Most operators need only their records."""
    if operator(node) in RULES:
        return RULES[node.op_type]
    if operator(node) in RECURRENT:
        return _recurrent
    return sliding.window if record_of(node).windows else framewise


def _state_shapes(timeline: Timeline, node: ir.Node, plan: ChunkPlan) -> list[list[Dim]]:
    shapes = [timeline.frames_shape(node.inputs[index], 1) for index in plan.reads]
    if plan.kind == "scan":
        return shapes + [list(timeline.facts.shape(each.last)) for each in scan_parts(node).carried]
    if plan.kind in ("framewise", "window", "positions"):
        return shapes
    return [*shapes, timeline.frames_shape(node.inputs[0], 1)]


def _from_length(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    """Positions, or something repeated. Each of its frames is ready as soon as it is sure to exist."""
    kind, shape = operator(node), list(timeline.facts[node.outputs[0]].shape or ())
    slot = 0 if kind == "ConstantOfShape" else 1
    sizes = timeline.facts.sizes(node.inputs[1]) if kind == "Tile" else shape
    axes = [axis for axis, size in enumerate(sizes) if timeline.grows(size)]
    if kind not in ("ConstantOfShape", "Expand", "Tile", "Range") or len(axes) != 1:
        raise Obstacle(node, "depends on the sequence's length")
    (axis,) = axes
    if not is_regular(length := timeline.in_frames(sizes[axis])):
        raise Obstacle(node, "depends on the sequence's length")
    block = timeline.facts.shape(node.inputs[0])[axis] if kind == "Tile" else 1
    track = Track(axis, Clock(length, length), block=block)
    if kind == "Range":
        return ChunkPlan("positions", track, {node.outputs[0]: track})
    sizes[axis] = CHUNK
    return ChunkPlan("framewise", track, {node.outputs[0]: track}, arguments={slot: sizes})


def _reshape(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    source = timeline.source(node)
    old, new = timeline.facts.shape(node.inputs[0]), timeline.facts.shape(node.outputs[0])
    before, after = product([*old[: source.axis], source.rows]), product([*old[source.axis + 1 :], source.block])

    def arguments(axis: int) -> dict[int, list[Dim]]:
        return {1: [*new[:axis], -1, *new[axis + 1 :]]} if node.op_type == "Reshape" else {}

    for axis in range(len(new)):
        rows, block = exact_quotient(before, product(new[:axis])), exact_quotient(after, product(new[axis + 1 :]))
        if rows is not None and block is not None:
            track = Track(axis, source.clock, rows, block)
            return ChunkPlan("framewise", track, {node.outputs[0]: track}, arguments=arguments(axis))

    # Several frames are stacked into one.
    axes = [axis for axis, size in enumerate(new) if timeline.grows(size)]
    if len(axes) != 1 or (rows := exact_quotient(before, product(new[: axes[0]]))) is None:
        raise Obstacle(node, "regroups frames, and mixes time with the axes before it")
    old_frame, new_frame = fixed(product(old[source.axis + 1 :])), fixed(product(new[axes[0] + 1 :]))
    stacked = math.lcm(old_frame, new_frame) // old_frame
    if rows != 1 and old[source.axis] % stacked != 0:
        raise Obstacle(node, "regroups frames, and mixes time with the axes before it")
    read = timeline.read(node, source, SlidingWindow(span=stacked, step=stacked))
    track = Track(axes[0], read.clock, rows, stacked * old_frame // new_frame)
    return ChunkPlan("framewise", track, {node.outputs[0]: track}, {0: read}, arguments(axes[0]))


def _expand(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    plan, shape = framewise(timeline, node), list(timeline.facts.shape(node.outputs[0]))
    shape[plan.outputs[node.outputs[0]].axis] = 1
    return replace(plan, arguments={1: shape})


def _reduce(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    is_float = timeline.facts.dtype(node.inputs[0]).is_floating_point()
    if is_float and timeline.source(node).axis in reduced_axes(node, timeline.facts):
        return summary(timeline, node, RUNNING[node.op_type])
    return framewise(timeline, node)


def _cumulative(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    source, (axis,) = timeline.source(node), timeline.facts.numbers(node.inputs[1])
    if source.axis != axis % len(timeline.facts.shape(node.inputs[0])) or attribute(node, "reverse", 0):
        return framewise(timeline, node)
    timeline.frame_clock(node, source)
    track, late = timeline.aligned(node, {0: source}, once=True)
    return ChunkPlan("cumulative", track, {node.outputs[0]: track}, late)


def _recurrent(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    facts, layout = timeline.facts, attribute(node, "layout", 0)
    if node.inputs[0] not in timeline.tracks or timeline.tracks[node.inputs[0]].axis != layout:
        return framewise(timeline, node)
    if attribute(node, "direction", "forward") != "forward":
        raise Obstacle(node, f"looks ahead: its direction is {attribute(node, 'direction')}")
    if lengths := operand(node, 4):
        given = facts[lengths].data
        if given is None or set(given.flat) != {facts.shape(node.inputs[0])[layout]}:
            raise Obstacle(node, "is given each row's length, which a stream does not know")
    if not attribute(node, "hidden_size"):
        raise Unknown
    timeline.frame_clock(node, source := timeline.source(node))
    track, late = timeline.aligned(node, {0: source}, once=True)
    return ChunkPlan("recurrent", track, {node.outputs[0]: track}, late)


def _scan(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    facts, parts = timeline.facts, scan_parts(node)
    if sum(value in timeline.tracks for value in reads(node)) != len(parts.inputs):
        raise Obstacle(node, MIXES)
    sources = {}
    for index, each in enumerate(parts.inputs, len(parts.carried)):
        source = timeline.tracks.get(each.sequence)
        if source is None or source.axis != each.axis % len(facts.shape(each.sequence)):
            raise Obstacle(node, MIXES)
        timeline.frame_clock(node, source)
        sources[index] = source
    if any(each.backwards for each in (*parts.inputs, *parts.outputs)):
        raise Obstacle(node, "looks ahead: it runs backwards")
    track, late = timeline.aligned(node, sources, once=True)
    outputs = {
        each.sequence: replace(track, axis=each.axis % len(facts.shape(each.sequence))) for each in parts.outputs
    }
    return ChunkPlan("scan", track, outputs, late)


RULES: dict[str, Callable[[Timeline, ir.Node], ChunkPlan]] = {
    **dict.fromkeys(["Reshape", "Flatten"], _reshape),
    **dict.fromkeys(RUNNING, _reduce),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], sliding.shuffle),
    "Concat": sliding.concat,
    "ConvTranspose": sliding.transposed,
    "CumSum": _cumulative,
    "Expand": _expand,
    "Gather": sliding.gather,
    "Resize": sliding.resize,
    "Scan": _scan,
}
