"""Follow the time axis through a graph, and work out when each frame of each value can be known."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from deploykit.graph.edit import RECURRENT, attribute, is_used, operand, operator, reads, scan_parts
from deploykit.graph.facts import Facts, Unknown
from deploykit.graph.facts.operators import WINDOWS, Window
from deploykit.graph.facts.rebuild import can_build
from deploykit.graph.facts.sizes import Size, product, quotient, symbols, tidy
from deploykit.passes.streaming.axes import AXES, reduced_axes


class Obstacle(Exception):
    """A node that cannot run in chunks. The reason completes a sentence that starts with the node."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        self.node, self.reason = node, reason


class Clock(NamedTuple):
    """After T frames of input, a value has (T + offset) // stride frames."""

    stride: int = 1
    offset: int = 0

    @property
    def lead(self) -> int:
        """Frames that padding makes before any input. Each chunk starts with this many that came before it."""
        return max(self.offset // self.stride, 0)

    @property
    def is_steady(self) -> bool:
        """Whether each frame of input gives one new frame."""
        return self.stride == 1 and self.offset >= 0

    def made(self, seen: Any) -> Any:
        """The frames beyond the lead."""
        return np.maximum((seen + self.offset) // self.stride - self.lead, 0)


@dataclass(frozen=True)
class Track:
    """Where time lies in a value, and how it passes."""

    axis: int
    # The frames that later input cannot change.
    clock: Clock = field(default_factory=Clock)
    # How much longer the value is than that, in frames of input, and the node whose padding made it so.
    surplus: int = 0
    padder: ir.Node | None = field(default=None, compare=False)
    # The sizes that a Reshape has merged into the axis, before time and after it.
    merged: tuple[Size, Size] = (1, 1)


@dataclass(frozen=True)
class Layer:
    """How a node runs in chunks. An output without a track sums up everything so far, as a last state does."""

    # "framewise", "window", "recurrent", or a summary: "last", "Sum", "Mean", "Max" or "Min".
    kind: str
    source: Track
    tracks: dict[ir.Value, Track]
    # Inputs that spell out the whole sequence's length -> sizes that suit any chunk.
    arguments: dict[int, list[Size]] = field(default_factory=dict)
    window: Window = field(default_factory=Window)

    @property
    def is_summary(self) -> bool:
        return self.kind not in ("framewise", "window", "recurrent")


SUMMARIES = {f"Reduce{kind}": kind for kind in ("Sum", "Mean", "Max", "Min")} | {
    "GlobalAveragePool": "Mean",
    "GlobalMaxPool": "Max",
}
MIXES = "looks ahead: it mixes frames from the whole sequence"


class Timeline:
    def __init__(self, facts: Facts, length: Size) -> None:
        self.facts, self.length = facts, length
        self.tracks: dict[ir.Value | None, Track] = {}

    def follow(self, node: ir.Node) -> Layer:
        """For a node that reads a value in `tracks`. The caller adds the layer's tracks if it takes the layer."""
        try:
            layer = RULES.get(operator(node), Timeline._framewise)(self, node)
            has_state = layer.kind != "framewise" and node.op_type != "Scan"
            sizes = [*(self.frames_shape(node.inputs[0], 1) if has_state else ()), *chain(*layer.arguments.values())]
            if not can_build(self.facts, sizes):
                raise Unknown
        except Unknown:
            raise Obstacle(node, "has a shape or an argument that is only known at run time") from None
        lengths = [4] if operator(node) in RECURRENT and layer.kind == "recurrent" else []
        replaced = {operand(node, index) for index in (*layer.arguments, *lengths)}
        if symbols(*sizes) & symbols(self.length) or any(map(self.tells_length, set(reads(node)) - replaced)):
            raise Obstacle(node, "looks ahead: it depends on the sequence's length")
        return layer

    def frames_shape(self, value: ir.Value | None, frames: int) -> list[Size]:
        shape = list(self.facts.shape(value))
        shape[self.tracks[value].axis] = frames
        return shape

    def tells_length(self, value: ir.Value) -> bool:
        return self.facts.holds_sizes(value) and bool(symbols(*self.facts.sizes(value)) & symbols(self.length))

    def _source(self, node: ir.Node) -> Track:
        """The track of a node that takes time through its first input only."""
        if any(value in self.tracks for value in node.inputs[1:]):
            raise Obstacle(node, "has a parameter that changes with time")
        return self.tracks[node.inputs[0]]

    def _whole_frames(self, node: ir.Node, track: Track) -> Track:
        """For a layer that must see each frame once, in order, and none that may yet change."""
        if track.merged != (1, 1):
            raise Obstacle(node, "runs along an axis that merges time with another")
        if track.clock.lead:
            raise Obstacle(node, "reads padding as if it were frames, where only a convolution or a pooling may")
        return track

    def _framewise(self, node: ir.Node) -> Layer:
        if operator(node) not in AXES:
            raise Obstacle(node, "is not known to work one frame at a time")
        inputs, outputs = AXES[node.op_type](node, self.facts)
        labelled = [(value, labels) for value, labels in zip(node.inputs, inputs, strict=False) if value and labels]
        timed = [(self.tracks[value], labels) for value, labels in labelled if value in self.tracks]
        found = {labels[track.axis] for track, labels in timed}
        if len(timed) < sum(value in self.tracks for value in node.inputs) or len(found) != 1 or None in found:
            raise Obstacle(node, MIXES)
        (label,), source = found, timed[0][0]
        if any(replace(track, axis=source.axis) != source for track, _ in timed):
            for track, _ in timed:
                check_final(track)
            raise Obstacle(node, "joins sequences of different lengths")
        for value, labels in labelled:
            if value not in self.tracks and label in labels and self.facts.shape(value)[labels.index(label)] != 1:
                raise Obstacle(node, "has an operand as long as the whole sequence")
        tracks = {
            value: replace(source, axis=outputs[min(index, len(outputs) - 1)].index(label))
            for index, value in enumerate(node.outputs)
        }
        return Layer("framewise", source, tracks)

    def _reshape(self, node: ir.Node) -> Layer:
        source = self._source(node)
        old, new = self.facts.shape(node.inputs[0]), self.facts.shape(node.outputs[0])
        before = product([*old[: source.axis], source.merged[0]])
        after = product([*old[source.axis + 1 :], source.merged[1]])
        for axis in range(len(new)):
            merged = quotient(before, product(new[:axis])), quotient(after, product(new[axis + 1 :]))
            if None not in merged:
                arguments = {1: [*new[:axis], -1, *new[axis + 1 :]]} if node.op_type == "Reshape" else {}
                return Layer(
                    "framewise", source, {node.outputs[0]: replace(source, axis=axis, merged=merged)}, arguments
                )
        raise Obstacle(node, "regroups frames. Use a strided convolution in its place")

    def _expand(self, node: ir.Node) -> Layer:
        layer, shape = self._framewise(node), list(self.facts.shape(node.outputs[0]))
        axis = layer.tracks[node.outputs[0]].axis
        if shape[axis] != self.facts.shape(node.inputs[0])[layer.source.axis]:
            raise Obstacle(node, MIXES)
        return replace(layer, arguments={1: [*shape[:axis], 1, *shape[axis + 1 :]]})

    def _window(self, node: ir.Node) -> Layer:
        source = self._source(node)
        windows = WINDOWS[node.op_type](node, self.facts)
        if node.op_type == "ConvTranspose" and source.axis > 1 and source.axis not in windows:
            raise Obstacle(node, "makes several frames from each, which a stream cannot do")
        if source.axis not in windows:
            return self._framewise(node)
        window = Window(*map(self._in_the_long_run, windows[source.axis]))
        if node.op_type == "Slice" and self._is_last(node, window.before, source):
            if window.after != 0:
                raise Obstacle(node, "reads a range of frames from the end. Only the last frame is kept")
            return self._summary(node, "last", self._time_arguments(node, windows, source.axis, Window()))
        if symbols(*window):
            raise Obstacle(node, "picks frames by their place in the whole sequence. Only the last frame is kept")
        if (window != Window() and source.merged != (1, 1)) or any(map(is_used, node.outputs[1:])):
            raise Obstacle(node, MIXES)
        if window.before > 0:
            self._check_padding(node, source)
        stride, offset = source.clock
        offset += (window.before - window.span + window.step) * stride
        surplus = source.surplus + window.after * stride
        clock = Clock(stride * window.step, offset + min(surplus, 0))
        track = Track(source.axis, clock, max(surplus, 0), source.padder if source.surplus else node, source.merged)
        arguments = self._time_arguments(node, windows, source.axis, Window(step=window.step))
        return Layer("window", source, {node.outputs[0]: track}, arguments, window)

    def _check_padding(self, node: ir.Node, source: Track) -> None:
        mode = attribute(node, "mode", "constant")
        if mode not in ("constant", "edge") or (mode == "edge" and source.clock.offset != source.clock.stride - 1):
            raise Obstacle(node, f"looks ahead: its {mode!r} padding copies later frames to the start")
        if node.op_type == "AveragePool" and not attribute(node, "count_include_pad", 0):
            raise Obstacle(node, "leaves its padding out of the average. Pad the input instead")
        if node.op_type == "Pad" and operand(node, 2):
            self.facts.constant(node.inputs[2])

    def _time_arguments(self, node: ir.Node, windows: dict[int, Window], axis: int, time: Window) -> dict[int, list]:
        """The arguments of a Slice or a Pad, with another window on the time axis."""
        befores, afters, _, steps = zip(*(windows | {axis: time}).values(), strict=True)
        if node.op_type == "Pad":
            return {1: [*befores, *afters]}
        if node.op_type != "Slice":
            return {}
        shape = self.facts.shape(node.inputs[0])
        ends = [np.iinfo(np.int64).max if i == axis else shape[i] + n for i, n in zip(windows, afters, strict=True)]
        return {1: [-before for before in befores], 2: ends, 3: list(windows), 4: list(steps)}

    def _in_the_long_run(self, size: Size) -> Size:
        """Without the clamps that only matter to a sequence shorter than the model's reach."""
        return tidy(sympy.sympify(size).replace(sympy.Max, lambda *sizes: max(sizes, key=lambda n: len(symbols(n)))))

    def _is_last(self, node: ir.Node, skipped: Size, track: Track) -> bool:
        """Whether one frame is left after skipping some, counted below zero."""
        return self._in_the_long_run(self.facts.shape(node.inputs[0])[track.axis] + skipped) == 1

    def _summary(self, node: ir.Node, kind: str, arguments: dict[int, list[Size]]) -> Layer:
        return Layer(kind, check_final(self._whole_frames(node, self._source(node))), {}, arguments)

    def _gather(self, node: ir.Node) -> Layer:
        track, rank = self.tracks.get(node.inputs[0]), len(self.facts.shape(node.inputs[0]))
        if track is None or track.axis != attribute(node, "axis", 0) % rank:
            return self._framewise(node)
        indices = self.facts[node.inputs[1]].data
        index = indices.item() if indices is not None and indices.shape in ((), (1,)) else None
        if index is None or not (index == -1 or self._is_last(node, -index, track)):
            raise Obstacle(node, "picks frames by their place in the whole sequence. Only the last frame is kept")
        return self._summary(node, "last", {1: [0]})

    def _reduce(self, node: ir.Node) -> Layer:
        is_float = self.facts.dtype(node.inputs[0]).is_floating_point()
        if is_float and self._source(node).axis in reduced_axes(node, self.facts):
            return self._summary(node, SUMMARIES[node.op_type], {})
        return self._framewise(node)

    def _recurrent(self, node: ir.Node) -> Layer:
        layout = attribute(node, "layout", 0)
        if node.inputs[0] not in self.tracks or self.tracks[node.inputs[0]].axis != layout:
            return self._framewise(node)
        if attribute(node, "direction", "forward") != "forward":
            raise Obstacle(node, f"looks ahead: its direction is {attribute(node, 'direction')}")
        if lengths := operand(node, 4):
            given = self.facts[lengths].data
            if given is None or set(given.flat) != {self.facts.shape(node.inputs[0])[layout]}:
                raise Obstacle(node, "is given each row's length, which a stream does not know")
        source = self._whole_frames(node, self._source(node))
        if not attribute(node, "hidden_size"):
            raise Unknown
        if any(map(is_used, node.outputs[1:])):
            check_final(source)
        return Layer("recurrent", source, {node.outputs[0]: source})

    def _scan(self, node: ir.Node) -> Layer:
        parts = scan_parts(node)
        timed = {value for value in reads(node) if value in self.tracks}
        if sum(value in timed for value in reads(node)) != len(parts.inputs):
            raise Obstacle(node, MIXES)
        for scanned in parts.inputs:
            track = self.tracks.get(scanned.sequence)
            if track is None or track.axis != scanned.axis % len(self.facts.shape(scanned.sequence)):
                raise Obstacle(node, MIXES)
            if check_final(self._whole_frames(node, track)).clock != Clock():
                raise Obstacle(node, "is a custom cell, which cannot follow a stride or an unpadded convolution")
        if any(scanned.backwards for scanned in (*parts.inputs, *parts.outputs)):
            raise Obstacle(node, "looks ahead: it runs backwards")
        for carried in parts.carried:
            if not can_build(self.facts, self.facts.shape(carried.last)):
                raise Unknown
        tracks = {out.sequence: Track(out.axis % len(self.facts.shape(out.sequence))) for out in parts.outputs}
        return Layer("recurrent", Track(0), tracks)


def check_final(track: Track) -> Track:
    if track.surplus:
        assert track.padder is not None
        raise Obstacle(track.padder, "looks ahead: its padding makes frames past the end of the input, which are kept")
    return track


RULES: dict[str, Callable[[Timeline, ir.Node], Layer]] = {
    **dict.fromkeys(["Reshape", "Flatten"], Timeline._reshape),
    **dict.fromkeys(WINDOWS, Timeline._window),
    **dict.fromkeys(SUMMARIES, Timeline._reduce),
    **dict.fromkeys(RECURRENT, Timeline._recurrent),
    "Expand": Timeline._expand,
    "Gather": Timeline._gather,
    "Scan": Timeline._scan,
}
