"""Turn a model of whole sequences, which looks ahead by a bounded number of frames, into one that takes chunks."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace as changed
from functools import reduce

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError, suggestion
from deploykit.graph.build import Builder, make_names_unique, replace
from deploykit.graph.edit import is_used, prune, reads
from deploykit.graph.facts import Facts, fixed
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import first_state
from deploykit.graph.shapes import size_names
from deploykit.passes.base import graph_pass
from deploykit.passes.invariants import has_no_state
from deploykit.passes.streaming.chunks import Chunker
from deploykit.passes.streaming.clock import LONG_RUN, Clock, same_rate
from deploykit.passes.streaming.mirrors import respell_mirrors
from deploykit.passes.streaming.prepare import bound_slice, prepare
from deploykit.passes.streaming.rewrite import rewrite, set_arguments
from deploykit.passes.streaming.rules import plan_for
from deploykit.passes.streaming.timeline import ChunkPlan, Obstacle, Read, Timeline, Track
from deploykit.symbolic.dims import Dim
from deploykit.symbolic.sizes import symbols

Plans = dict[ir.Node, ChunkPlan]


@graph_pass(ensures=[has_no_state])
def start_states_afresh(model: ir.Model) -> None:
    """A stream is one whole sequence, so a state that the source has only gives its first value."""
    metadata, graph, b = Metadata.of(model), model.graph, Builder(model.graph)
    graph.outputs[:] = [value for value in graph.outputs if value.name not in metadata.state.values()]
    for value in [value for value in graph.inputs if value.name in metadata.state]:
        replace(value, b.constant(first_state(value), "first"))
        graph.inputs.remove(value)
    prune(graph)
    Metadata.update(model, state={})


def make_streaming(model: ir.Model, size_name: str) -> None:
    """Afterwards each call returns the frames that are new, and its other outputs cover all the frames so far.

    If there is a delay, a last call with an empty chunk returns the rest.
    """
    if size_name not in (names := size_names(model)):
        advice = (
            suggestion(size_name, names) if names else f'Name the time axis in [shape], as in [1, "{size_name}", 40].'
        )
        raise DeploykitError(f"`stream` names {size_name!r}, but no input has a size of that name. {advice}")
    start_states_afresh(model)
    graph, b = model.graph, Builder(model.graph)
    facts = _prepared(model, b, size_name)
    least = bisect_left(range(LONG_RUN), True, lo=1, key=lambda frames: facts.runs_at({size_name: frames}))
    timeline, plans, delay = _planned(graph, facts, size_name, least)

    outputs = list(graph.outputs)
    head = b.before(graph[0]) if len(graph) else b
    head.prefix = ""
    stream = _Stream(timeline, head, next(value for value in graph.inputs if value in timeline.tracks), least)
    if delay:
        stream.pad_empty_chunks()
    for node, plan in plans.items():
        set_arguments(stream, b.before(node), node, plan)
        rewrite(stream, b.before(node), node, plan)
    for index, whole in enumerate(outputs):
        if reductions := timeline.reductions.get(whole):
            _blank_until_ready(b, stream, index, [plans[node].track.clock for node in reductions])
        _return_new_frames(b, stream, index, whole)

    warm_up = max(track.clock.input_for(1) for track in timeline.tracks.values())
    may_be_empty = Metadata.of(model).may_be_empty + ([size_name] if delay else [])
    Metadata.update(model, state=stream.add_outputs(b), stream=size_name, may_be_empty=may_be_empty)
    Metadata.update(model, delay=delay, least_length=least, warm_up=warm_up)
    prune(graph)
    make_names_unique(graph)
    for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
        value.shape = None


def _prepared(model: ir.Model, b: Builder, size_name: str) -> Facts:
    """The facts of a long sequence."""
    long_run = {size_name: LONG_RUN}
    facts = Facts(model, long_run)
    while bound_slice(b, facts, facts.named[size_name]):
        facts = Facts(model, long_run)
    respell_mirrors(b, facts, facts.named[size_name])
    prepare(b, facts)
    return Facts(model, long_run)


def _planned(graph: ir.Graph, facts: Facts, size_name: str, least: int) -> tuple[Timeline, Plans, int]:
    """With the delay. A stream that has one is planned again, to end in a flush."""
    try:
        timeline, plans = _follow(graph, Timeline(facts, facts.named[size_name]))
        if delay := _delay(graph, timeline, plans, least):
            timeline, plans = _follow(graph, Timeline(facts, facts.named[size_name], flushes=True))
    except Obstacle as obstacle:
        raise DeploykitError(
            f"cannot stream along {size_name!r}: {obstacle.node.op_type} node {obstacle.node.name!r} "
            f"{obstacle.reason}. Change that layer, or remove `stream` and pass whole sequences."
        ) from None
    return timeline, plans, delay


def _follow(graph: ir.Graph, timeline: Timeline) -> tuple[Timeline, Plans]:
    for value in graph.inputs:
        shape = timeline.facts[value].shape or ()
        if shape.count(timeline.length) > 1:
            raise DeploykitError(
                f"cannot stream along '{timeline.length}': input {value.name!r} has it on several axes."
            )
        if timeline.length in shape:
            timeline.tracks[value] = Track(shape.index(timeline.length))
    plans: Plans = {}
    for node in graph:
        if all(timeline.facts[value].data is not None for value in node.outputs):
            continue
        inputs = list(reads(node))
        reductions = list(dict.fromkeys(each for value in inputs for each in timeline.reductions.get(value, ())))
        if any(value in timeline.tracks or timeline.tells_length(value) for value in inputs):
            plans[node] = plan = plan_for(timeline, node)
            for reduction in reductions:
                _check_in_time(reduction, plans[reduction], node, plan)
            if timeline.flushes and not all(same_rate(x.clock.ready, x.clock.length) for x in plan.outputs.values()):
                raise Obstacle(node, "pads by an amount that grows with the sequence")
            timeline.tracks.update(plan.outputs.items())
            reductions = [node]
        timeline.reductions |= {value: reductions for value in node.outputs if value not in timeline.tracks}
    for value in graph.outputs:
        if (maker := value.producer()) and timeline.tells_length(value):
            raise Obstacle(maker, "returns the sequence's length")
        track = timeline.tracks.get(value)
        if maker and track and (track.rows != 1 or symbols(track.block)):
            raise Obstacle(maker, "returns time merged with another axis")
    return timeline, plans


def _check_in_time(reduction: ir.Node, summed: ChunkPlan, reader: ir.Node, plan: ChunkPlan) -> None:
    """Of all summaries only the first frame is ever final, and only from when it has come."""
    if summed.kind != "first":
        raise Obstacle(reduction, f"looks ahead: it sums up the sequence, and {reader.name!r} gives that to each frame")
    if plan.track.clock.input_for(1) < summed.track.clock.input_for(1):
        raise Obstacle(reduction, f"takes a first frame that comes later than those of {reader.name!r}")


def _delay(graph: ir.Graph, timeline: Timeline, plans: Plans, least: int) -> int:
    """The longest wait of anything that is returned or summed up."""
    ends = [(value.producer(), timeline.tracks[value].clock) for value in graph.outputs if value in timeline.tracks]
    for node, plan in plans.items():
        if any(is_used(value) and value not in plan.outputs for value in node.outputs):
            ends.append((node, plan.track.clock))
    for maker, clock in ends:
        if maker and not same_rate(clock.ready, clock.length):
            raise Obstacle(maker, "has padding that grows with the sequence")
    return max((clock.delay(least) for _, clock in ends), default=0)


def _blank_until_ready(b: Builder, stream: Chunker, index: int, clocks: Sequence[Clock]) -> None:
    """A summary of no frames, or of fewer than the source takes, must not pass for a result."""
    late = [clock for clock in dict.fromkeys(clocks) if stream.timeline.flushes or not stream.is_steady(clock)]
    conditions = [b.Greater(stream.made(clock)[1], 0) for clock in late]
    if stream.least > 1:
        conditions.append(b.GreaterOrEqual(stream.seen[1], stream.least))
    if not conditions:
        return
    old, is_ready = b.graph.outputs[index], b.Squeeze(reduce(b.And, conditions), [0])
    dtype = old.dtype or stream.facts.dtype(old)
    if dtype == ir.DataType.BOOL:
        new = b.And(is_ready, old)
    elif dtype.is_floating_point():
        new = b.Where(is_ready, old, np.array(np.nan, dtype.numpy()))
    else:  # ONNX Runtime chooses between few types of integer
        new = b.Cast(b.Where(is_ready, b.Cast(old, to=ir.DataType.INT64), -1), to=dtype)
    new.name, old.name, new.type, new.shape = old.name, new.name, old.type, old.shape
    b.graph.outputs[index] = new


def _return_new_frames(b: Builder, stream: Chunker, index: int, whole: ir.Value) -> None:
    """Leave out any lead or placeholder, and declare which axis, if any, grows from call to call."""
    timeline, facts, track = stream.timeline, stream.facts, stream.timeline.tracks.get(whole)
    old = new = b.graph.outputs[index]
    if track and track.clock.lead:
        clock = changed(track.clock.times(fixed(track.block)), lead=0)
        new = stream.read(b, new, Read(track, clock), facts.shape(whole), facts.dtype(whole))
        track = Track(track.axis, clock)
    if track and (timeline.flushes or not stream.is_steady(track.clock)):
        new = b.Slice(new, [0], b.Mul(stream.count(track.clock), track.block), [track.axis])
        new.name, old.name, new.type = old.name, new.name, old.type
        b.graph.outputs[index] = new
    if (shape := facts[whole].shape) is not None:
        sizes = [str(n) if n in facts.named.values() else n if isinstance(n, int) else None for n in shape]
        if track and track != Track(track.axis):
            sizes[track.axis] = f"{timeline.length}_out_{index}"
        new.shape = ir.Shape(sizes)


class _Stream(Chunker):
    """Keeps state in pairs of the model's inputs and outputs."""

    def __init__(self, timeline: Timeline, head: Builder, chunk: ir.Value, least: int) -> None:
        super().__init__(timeline, head, chunk, least)
        self._inputs: dict[ir.Value, ir.Value] = {}
        self._next: dict[ir.Value, ir.Value] = {}

    def pad_empty_chunks(self) -> None:
        """The flush has no frames, so each input gets a placeholder."""
        b, tracks = self.head, self.timeline.tracks
        readers = {value: list(value.uses()) for value in b.graph.inputs if value in tracks}
        missing = b.Sub(self.width(Clock()), self.frames)
        for value, uses in readers.items():
            rank = len(self.facts.shape(value))
            padded = b.Pad(value, b.Mul(missing, np.eye(2 * rank, dtype=np.int64)[rank + tracks[value].axis]))
            self.facts[padded], tracks[padded] = self.facts[value], tracks[value]
            for node, index in uses:
                node.replace_input_with(index, padded)

    def carry(
        self, b: Builder, name: str, shape: Sequence[Dim], first: ir.Value | np.ndarray, clock: Clock
    ) -> ir.Value:
        if free := symbols(*shape):
            value, axis = self.facts.origins[min(free, key=str)]
            raise DeploykitError(
                f"a stream's state has a fixed size, but it would grow with axis {axis} of input {value.name!r}. "
                "Give that axis a number in [shape]."
            )
        data = self.facts[first].data if isinstance(first, ir.Value) else first
        dtype = self.facts.dtype(first).numpy() if isinstance(first, ir.Value) else first.dtype
        carried = state = b.state(name, np.full(list(map(fixed, shape)), 0 if data is None else data, dtype))
        if data is None:
            carried = b.Where(b.Equal(b.Squeeze(self.made(clock)[0], [0]), 0), first, state)
        self._inputs[carried] = state
        return carried

    def hand_on(self, carried: ir.Value, new: ir.Value) -> None:
        self._next[self._inputs[carried]] = new

    def add_outputs(self, b: Builder) -> dict[str, str]:
        outputs = {str(state.name): b.next_state(state, new) for state, new in self._next.items()}
        b.graph.outputs.extend(outputs.values())
        return {name: str(output.name) for name, output in outputs.items()}
