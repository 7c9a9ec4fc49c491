"""Turn a causal model of whole sequences into one that takes a chunk a call."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError, suggestion
from deploykit.graph.build import Builder, make_names_unique, replace
from deploykit.graph.edit import operands, operator, prune, reads
from deploykit.graph.facts import Facts
from deploykit.graph.facts.sizes import Size, symbols
from deploykit.graph.reference import first_state
from deploykit.metadata import Metadata
from deploykit.passes.streaming.chunks import Chunker
from deploykit.passes.streaming.prepare import prepare
from deploykit.passes.streaming.timeline import Layer, Obstacle, Timeline, Track, check_final


def make_streaming(model: ir.Model, size_name: str) -> None:
    """Afterwards each call returns the frames that are new, and its other outputs cover all the input so far."""
    metadata, graph = Metadata.of(model), model.graph
    b = Builder(graph)
    _start_states_afresh(b, metadata.state)
    prepare(b, Facts(model))
    timeline = _start(graph, Facts(model), size_name)
    chunk = next(value for value in graph.inputs if value in timeline.tracks)
    try:
        layers = _layers(graph, timeline)
    except Obstacle as obstacle:
        raise DeploykitError(
            f"cannot stream along {size_name!r}: {obstacle.node.op_type} node {obstacle.node.name!r} "
            f"{obstacle.reason}. Change that layer, or remove `stream` and pass whole sequences."
        ) from None
    head = b.before(graph[0])
    head.prefix = ""
    stream, outputs = _Stream(timeline, head, chunk), list(graph.outputs)
    for node, layer in layers.items():
        stream.add_state(b.before(node), node, layer)
        stream.set_arguments(b.before(node), node, layer)
    _trim_outputs(b, stream, outputs)
    metadata.state, metadata.stream = stream.add_outputs(b), size_name
    metadata.store(model)
    prune(graph)
    make_names_unique(graph)
    for node in graph:
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None


def _start_states_afresh(b: Builder, state: dict[str, str]) -> None:
    """A stream is one whole sequence, so a declared state only gives its first value."""
    graph = b.graph
    graph.outputs[:] = [value for value in graph.outputs if value.name not in state.values()]
    for value in [value for value in graph.inputs if value.name in state]:
        replace(value, b.constant(first_state(value), "first"))
        graph.inputs.remove(value)


def _start(graph: ir.Graph, facts: Facts, size_name: str) -> Timeline:
    named = {size.name: size for size in facts.origins if not size.is_Dummy}
    if size_name not in named:
        advice = (
            suggestion(size_name, named) if named else f'Name the time axis in [shape], as in [1, "{size_name}", 40].'
        )
        raise DeploykitError(f"`stream` names {size_name!r}, but no input has a size of that name. {advice}")
    timeline = Timeline(facts, named[size_name])
    for value in graph.inputs:
        shape = facts[value].shape or ()
        if shape.count(timeline.length) > 1:
            raise DeploykitError(f"cannot stream along {size_name!r}: input {value.name!r} has it on several axes.")
        if timeline.length in shape:
            timeline.tracks[value] = Track(shape.index(timeline.length))
    return timeline


def _layers(graph: ir.Graph, timeline: Timeline) -> dict[ir.Node, Layer]:
    layers = {}
    # What depends on all the input so far -> the node that first made it so.
    summaries: dict[ir.Value, ir.Node] = {}
    for node in graph:
        inputs = list(reads(node))
        summarizer = next((summaries[value] for value in inputs if value in summaries), None)
        if all(timeline.facts[value].data is not None for value in node.outputs):
            continue
        is_timed, axis = any(value in timeline.tracks for value in inputs), _broadcast_axis(node, timeline)
        if summarizer and (is_timed or axis is not None):
            raise Obstacle(
                summarizer, f"looks ahead: it sums up the sequence, and {node.name!r} gives that to each frame"
            )
        if is_timed:
            layers[node] = timeline.follow(node)
            timeline.tracks.update(layers[node].tracks.items())
            summaries |= {value: node for value in node.outputs if value not in timeline.tracks}
        elif axis is not None:
            timeline.tracks[node.outputs[0]] = Track(axis)
        elif any(map(timeline.tells_length, inputs)):
            raise Obstacle(node, "depends on the sequence's length")
        elif summarizer:
            summaries |= dict.fromkeys(node.outputs, summarizer)
    for value in graph.outputs:
        _check_output(value, timeline)
    return layers


def _broadcast_axis(node: ir.Node, timeline: Timeline) -> int | None:
    """Where the node repeats something once for each frame of input. It does the same for a chunk as it stands."""
    shape = timeline.facts[node.outputs[0]].shape or ()
    timed = [axis for axis, size in enumerate(shape) if timeline.length in symbols(size)]
    if operator(node) not in ("ConstantOfShape", "Expand", "Tile") or [shape[i] for i in timed] != [timeline.length]:
        return None
    repeats_length = node.op_type != "ConstantOfShape" and any(map(timeline.tells_length, operands(node)[:1]))
    return None if repeats_length else timed[0]


def _check_output(value: ir.Value, timeline: Timeline) -> None:
    if (node := value.producer()) is None:
        return
    if timeline.tells_length(value):
        raise Obstacle(node, "returns the sequence's length")
    track = check_final(timeline.tracks.get(value, Track(0)))
    if track.clock.lead:
        raise Obstacle(node, "returns frames from before the start of the input, which padding made")
    if track.merged[0] != 1 or (track.merged[1] != 1 and not track.clock.is_steady):
        raise Obstacle(node, "returns time merged with another axis")


def _trim_outputs(b: Builder, stream: Chunker, sources: list[ir.Value]) -> None:
    """Return only the real frames, and declare which axis, if any, grows from call to call."""
    timeline = stream.timeline
    named = {size for size in timeline.facts.origins if not size.is_Dummy}
    for index, source in enumerate(sources):
        output, track, shape = b.graph.outputs[index], timeline.tracks.get(source), timeline.facts[source].shape
        if track and not track.clock.is_steady:
            output = b.Slice(source, [0], stream.count(b, track.clock), [track.axis])
            output.name, source.name, output.type = source.name, output.name, source.type
            b.graph.outputs[index] = output
        if shape is not None:
            sizes = [str(size) if size in named else None if symbols(size) else size for size in shape]
            if track and track != Track(track.axis):
                sizes[track.axis] = f"{timeline.length}_out_{index}"
            output.shape = ir.Shape(sizes)


class _Stream(Chunker):
    """Keeps state in pairs of the model's inputs and outputs."""

    def __init__(self, timeline: Timeline, head: Builder, chunk: ir.Value) -> None:
        super().__init__(timeline, head, chunk)
        self._inputs: dict[ir.Value, ir.Value] = {}
        self._next: dict[ir.Value, ir.Value] = {}

    def carry(self, b: Builder, name: str, shape: Sequence[Size], first: ir.Value | np.ndarray) -> ir.Value:
        if free := symbols(*shape):
            value, axis = self.facts.origins[min(free, key=str)]
            raise DeploykitError(
                f"a stream's state has a fixed size, but it would grow with axis {axis} of input {value.name!r}. "
                "Give that axis a number in [shape]."
            )
        data = self.facts[first].data if isinstance(first, ir.Value) else first
        dtype = self.facts.dtype(first).numpy() if isinstance(first, ir.Value) else first.dtype
        carried = state = b.input(name, dtype, shape)
        if data is None:
            carried = b.Where(b.Equal(b.Squeeze(self.seen[0], [0]), 0), first, state)
        elif data.any():
            state.const_value = ir.tensor(np.broadcast_to(data, shape).copy(), name=state.name)
            b.graph.register_initializer(state)
        self._inputs[carried] = state
        return carried

    def hand_on(self, carried: ir.Value, new: ir.Value) -> None:
        self._next[self._inputs[carried]] = new

    def add_outputs(self, b: Builder) -> dict[str, str]:
        pairs = {}
        for state, new in self._next.items():
            output = b.Identity(new)
            output.name, output.type, output.shape = b.names.fresh(f"{state.name}/next"), state.type, state.shape
            b.graph.outputs.append(output)
            pairs[str(state.name)] = output.name
        return pairs
