"""The plans of nodes that take one frame at a time, and of those that take all frames to one."""

from dataclasses import replace

import onnx_ir as ir

from deploykit.graph.operators import record_of
from deploykit.passes.streaming.timeline import MIXES, ChunkPlan, Kind, Obstacle, Timeline
from deploykit.symbolic.dims import Dim


def framewise(timeline: Timeline, node: ir.Node) -> ChunkPlan:
    if not (axes := record_of(node).axes):
        raise Obstacle(node, "is not known to work one frame at a time")
    inputs, outputs = axes(node, timeline.facts)
    sources = {index: timeline.tracks[value] for index, value in enumerate(node.inputs) if value in timeline.tracks}
    found = {inputs[i][track.axis] if i < len(inputs) and inputs[i] else None for i, track in sources.items()}
    if len(found) != 1 or None in found:
        raise Obstacle(node, MIXES)
    (label,) = found
    for index, (value, labels) in enumerate(zip(node.inputs, inputs, strict=False)):
        if value and index not in sources and label in labels and timeline.facts.shape(value)[labels.index(label)] != 1:
            raise Obstacle(node, "has an operand as long as the whole sequence")
    track, late = timeline.aligned(node, sources)
    tracks = {
        value: replace(track, axis=outputs[min(index, len(outputs) - 1)].index(label))
        for index, value in enumerate(node.outputs)
    }
    return ChunkPlan("framewise", track, tracks, late)


def summary(timeline: Timeline, node: ir.Node, kind: Kind, arguments: dict[int, list[Dim]] | None = None) -> ChunkPlan:
    """The node will be given one frame that stands for all so far."""
    timeline.frame_clock(node, source := timeline.source(node))
    track, late = timeline.aligned(node, {0: source}, once=True)
    return ChunkPlan(kind, track, reads=late, arguments=arguments or {})
