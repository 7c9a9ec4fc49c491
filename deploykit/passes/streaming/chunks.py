"""Rewrite layers in place, so that they take a chunk of frames and hand what they need on to the next.

No tensor is ever empty. A chunk of n input frames gives every value its clock's lead and then ceil(n / stride) frames,
of which the first `count` are real. So shapes do not depend on the phase of a stride; only indices do.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, replace
from deploykit.graph.edit import attribute, operand, scan_parts, set_attributes, set_operand
from deploykit.graph.facts.operators import KERNELS, kernel_windows
from deploykit.graph.facts.rebuild import build_sizes
from deploykit.graph.facts.sizes import Size
from deploykit.passes.streaming.timeline import Clock, Layer, Timeline

END = np.iinfo(np.int64).max


class Chunker(ABC):
    """Subclasses say where state lives between chunks."""

    def __init__(self, timeline: Timeline, head: Builder, chunk: ir.Value) -> None:
        """`head` inserts ahead of every layer, and `chunk` is one of the sequences that come in."""
        self.timeline, self.facts, self.head, self.chunk = timeline, timeline.facts, head, chunk
        self._made: dict[tuple[Clock, ir.Value], ir.Value] = {}

    @abstractmethod
    def carry(self, b: Builder, name: str, shape: Sequence[Size], first: ir.Value | np.ndarray) -> ir.Value:
        """A value from the previous chunk. At first it is `first`, which may be a scalar to fill it with."""

    @abstractmethod
    def hand_on(self, carried: ir.Value, new: ir.Value) -> None:
        """Say what a carried value is in the next chunk."""

    @cached_property
    def frames(self) -> ir.Value:
        axis = self.timeline.tracks[self.chunk].axis
        return self.head.Shape(self.chunk, start=axis, end=axis + 1)

    @cached_property
    def seen(self) -> tuple[ir.Value, ir.Value]:
        """How many frames have come in, before this chunk and with it."""
        before = self.carry(self.head, "frames_seen", [1], np.zeros((), np.int64))
        after = self.head.Add(before, self.frames)
        self.hand_on(before, after)
        return before, after

    def made(self, clock: Clock, seen: ir.Value) -> ir.Value:
        """`Clock.made`, in the graph."""
        if (clock, seen) not in self._made:
            ticks = self.head.Max(self.head.Add(seen, clock.offset - clock.lead * clock.stride), 0)
            self._made[clock, seen] = self.head.Div(ticks, clock.stride)
        return self._made[clock, seen]

    def count(self, b: Builder, clock: Clock) -> ir.Value:
        before, after = self.seen
        return b.Sub(self.made(clock, after), self.made(clock, before))

    def set_arguments(self, b: Builder, node: ir.Node, layer: Layer) -> None:
        for index, sizes in layer.arguments.items():
            is_scalar = self.facts[operand(node, index)].shape == ()
            set_operand(node, index, b.constant(*sizes) if is_scalar else build_sizes(b, self.facts, sizes))

    def add_state(self, b: Builder, node: ir.Node, layer: Layer) -> None:
        if layer.kind == "window":
            self._window(b, node, layer)
        elif layer.kind == "recurrent":
            (self._scan if node.op_type == "Scan" else self._recurrent)(b, node, layer)
        elif layer.is_summary:
            self._summary(b, node, layer)

    def _room(self, b: Builder, clock: Clock) -> ir.Value:
        """The frames that a chunk has after its lead, real or not."""
        return b.Div(b.Add(self.frames, clock.stride - 1), clock.stride)

    def _neutral(self, like: ir.Value | None, kind: str) -> np.ndarray:
        """The number that changes no maximum, no minimum or, for any other kind, no sum."""
        dtype = self.facts.dtype(like)
        return np.array(dtype.min if "Max" in kind else dtype.max if "Min" in kind else 0, dtype.numpy())

    def _window(self, b: Builder, node: ir.Node, layer: Layer) -> None:
        """Replace padding with history, and show the node just the frames that its new outputs need."""
        axis, window = layer.source.axis, layer.window
        source, target = layer.source.clock, layer.tracks[node.outputs[0]].clock
        # How far the first frame needed lies after the chunk's first, over every phase and the start-up.
        seen = np.arange(abs(source.offset) + abs(target.offset) + 2 * target.stride + 1)
        gaps = target.made(seen) * window.step - window.before - source.made(seen)
        history = max(-int(gaps.min()), 0)
        frames = self._with_history(b, node, layer, history) if history else node.inputs[0]
        needed = (target.lead - 1) * window.step + window.span
        if window.step == 1 and gaps.min() == gaps.max():
            start = history + int(gaps[0])
            spare = history + source.lead - start - needed
            frames = b.Slice(frames, [start], [-spare or END], [axis]) if start or spare else frames
        else:
            gap = b.Sub(b.Mul(self.made(target, self.seen[0]), window.step), self.made(source, self.seen[0]))
            length = b.Add(b.Mul(self._room(b, target), window.step), needed)
            indices = b.Add(b.Range(0, b.Squeeze(length, [0]), 1), b.Add(gap, history - window.before))
            last = b.Add(self._room(b, source), history + source.lead - 1)
            frames = b.Gather(frames, b.Min(indices, last), axis=axis)
        if node.op_type in KERNELS:
            kept = [(0, 0) if i == axis else other[:2] for i, other in kernel_windows(node, self.facts).items()]
            set_attributes(node, auto_pad="NOTSET", pads=[pair[side] for side in (0, 1) for pair in kept])
        if node.op_type == "ConvTranspose":
            # Its pads crop. Cropping all the partial sums leaves a convolution without padding.
            rank = len(self.facts.shape(node.outputs[0])) - 2
            pads = np.reshape(attribute(node, "pads", [0] * 2 * rank), (2, rank))
            pads[:, axis - 2] = window.span - 1
            set_attributes(node, pads=pads.ravel().tolist())
        node.replace_input_with(0, frames)

    def _with_history(self, b: Builder, node: ir.Node, layer: Layer, length: int) -> ir.Value:
        chunk, axis, clock = node.inputs[0], layer.source.axis, layer.source.clock
        fill = self._neutral(chunk, node.op_type)
        if node.op_type == "Pad" and operand(node, 2):
            fill = self.facts.constant(node.inputs[2]).reshape(())
        history = carried = self.carry(b, "history", self.timeline.frames_shape(chunk, length), fill)
        if attribute(node, "mode") == "edge":
            history = b.Where(b.Equal(self.seen[0], 0), b.Slice(chunk, [0], [1], [axis]), history)
        frames = b.Concat(history, chunk, axis=axis)
        if clock.is_steady:
            self.hand_on(carried, b.Slice(frames, [-length - clock.lead], [-clock.lead or END], [axis]))
        else:
            self.hand_on(carried, b.Gather(frames, b.Add(np.arange(length), self.count(b, clock)), axis=axis))
        return frames

    def _recurrent(self, b: Builder, node: ir.Node, layer: Layer) -> None:
        clock, layout = layer.source.clock, layer.source.axis
        shape = [*self.timeline.frames_shape(node.inputs[0], 1)[:2], attribute(node, "hidden_size")]
        names = ["hidden", "cell"] if node.op_type == "LSTM" else ["hidden"]
        node.resize_outputs(1 + len(names))
        set_operand(node, 4, None)
        if not clock.is_steady:
            count = self.count(b, clock)
            set_operand(node, 4, b.Expand(b.Cast(b.Max(count, 1), to=ir.DataType.INT32), [shape[1 - layout]]))
        for index, name in enumerate(names):
            old = self.carry(b, name, shape, operand(node, 5 + index) or self._neutral(node.inputs[0], "Sum"))
            set_operand(node, 5 + index, old)
            new = computed = node.outputs[1 + index]
            new.name = new.name or b.names.fresh(f"{node.name}:{1 + index}")
            if not clock.is_steady:
                new = b.Where(b.Greater(count, 0), computed, old)
                node.append(new.producer())
                replace(computed, new)
            self.hand_on(old, new)

    def _scan(self, b: Builder, node: ir.Node, layer: Layer) -> None:
        for index, carried in enumerate(scan_parts(node).carried):
            old = self.carry(b, "state", self.facts.shape(carried.last), carried.first)
            node.replace_input_with(index, old)
            self.hand_on(old, carried.last)

    def _summary(self, b: Builder, node: ir.Node, layer: Layer) -> None:
        """Give the node one frame that stands for all so far."""
        chunk, axis, clock = node.inputs[0], layer.source.axis, layer.source.clock
        fill = self._neutral(chunk, layer.kind)
        old = self.carry(b, layer.kind.lower(), self.timeline.frames_shape(chunk, 1), fill)
        if layer.kind == "last" and clock.is_steady:
            new = b.Slice(chunk, [-1], [END], [axis])
        elif layer.kind == "last":
            new = b.Gather(b.Concat(old, chunk, axis=axis), self.count(b, clock), axis=axis)
        else:
            if not clock.is_steady:
                place = b.Range(0, b.Squeeze(self._room(b, clock), [0]), 1)
                real = b.Less(place, self.count(b, clock))
                trailing = len(self.facts.shape(chunk)) - 1 - axis
                chunk = b.Where(b.Reshape(real, [-1] + [1] * trailing), chunk, fill)
            new = self._accumulate(b, layer, old, chunk, self.facts.dtype(node.inputs[0]))
        self.hand_on(old, new)
        node.replace_input_with(0, new)

    def _accumulate(self, b: Builder, layer: Layer, old: ir.Value, chunk: Any, dtype: ir.DataType) -> ir.Value:
        axis = layer.source.axis
        if layer.kind in ("Max", "Min"):
            reduce = getattr(b, f"Reduce{layer.kind}")
            # The axes became an input in opset 18.
            extreme = reduce(chunk, [axis]) if self.facts.opset >= 18 else reduce(chunk, axes=[axis])
            return b.op(layer.kind, old, extreme)
        total = b.ReduceSum(chunk, [axis])
        if layer.kind == "Sum":
            return b.Add(old, total)
        before, after = (self.made(layer.source.clock, seen) for seen in self.seen)
        change = b.Sub(total, b.Mul(old, b.Cast(b.Sub(after, before), to=dtype)))
        return b.Add(old, b.Div(change, b.Cast(b.Max(after, 1), to=dtype)))
