"""Counters and buffers in the graph: what a node needs of its chunk, and of the chunks before.

A chunk of a sequence holds its clock's lead and then its new frames. No tensor is ever empty: if there is no new
frame, one placeholder stands in, and nothing that is carried or returned depends on it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import PAST_END, Builder
from deploykit.graph.facts import fixed
from deploykit.graph.facts.rebuild import build_size
from deploykit.passes.streaming.clock import FRAMES, Clock, history
from deploykit.passes.streaming.mirrors import SYMMETRIC
from deploykit.passes.streaming.timeline import Read, Timeline, copied_frames
from deploykit.symbolic.dims import UNBOUNDED, Dim, Symbol, high, low, most, substitute

_COUNT = Symbol(0, UNBOUNDED, "<count>")


class Chunker(ABC):
    """Subclasses say where state lives between chunks. Counts are int64 vectors of one number."""

    def __init__(self, timeline: Timeline, head: Builder, chunk: ir.Value, least: int = 1) -> None:
        """`head` inserts ahead of every layer, and `chunk` is an input. The model needs `least` frames to run."""
        self.timeline, self.facts, self.head, self.chunk, self.least = timeline, timeline.facts, head, chunk, least
        self._built: dict[ir.Value, dict[Dim, ir.Value]] = {}
        self.made, self.count, self.width = cache(self._made), cache(self._count), cache(self._width)

    @abstractmethod
    def carry(
        self, b: Builder, name: str, shape: Sequence[Dim], first: ir.Value | np.ndarray, clock: Clock
    ) -> ir.Value:
        """A value from the previous chunk. Until `clock` has ticked it is `first`, which may be a scalar to fill it."""

    @abstractmethod
    def hand_on(self, carried: ir.Value, new: ir.Value) -> None:
        """Say what a carried value is in the next chunk."""

    def is_steady(self, clock: Clock) -> bool:
        return clock.is_steady and (not self.timeline.flushes or clock.length == clock.ready)

    def unless_empty(self, b: Builder, clock: Clock, new: ir.Value, old: ir.Value) -> ir.Value:
        """`new`, or `old` in a call that has only a placeholder."""
        if self.is_steady(clock) and not self.timeline.flushes:
            return new
        return b.Where(b.Squeeze(b.Greater(self.count(clock), 0), [0]), new, old)

    @cached_property
    def frames(self) -> ir.Value:
        axis = self.timeline.tracks[self.chunk].axis
        return self.head.Shape(self.chunk, start=axis, end=axis + 1)

    @cached_property
    def seen(self) -> tuple[ir.Value, ir.Value]:
        """How many frames have come in, before this chunk and with it."""
        before = self.carry(self.head, "frames_seen", [1], np.zeros((), np.int64), Clock())
        after = self.head.Add(before, self.frames)
        self.hand_on(before, after)
        return before, after

    @cached_property
    def _ended(self) -> ir.Value:
        """A stream that is too short for the model owes nothing."""
        return self.head.And(self.head.Equal(self.frames, 0), self.head.Greater(self.seen[0], self.least - 1))

    def _formula(self, size: Dim, count: ir.Value) -> ir.Value:
        return build_size(self.head, size, self._built.setdefault(count, {_COUNT: count}))

    def _made(self, clock: Clock) -> tuple[ir.Value, ir.Value]:
        """`Clock.made`, before this chunk and with it."""
        b = self.head
        made, length = (
            most(substitute(size, {FRAMES: _COUNT}), 0) for size in (clock.ready - clock.lead, clock.length)
        )
        before, after = (self._formula(made, seen) for seen in self.seen)
        if high(substitute(made, {_COUNT: clock.start - 1})) > 0:
            before = b.Where(b.Less(self.seen[0], clock.start), 0, before)
            after = b.Where(b.Less(self.seen[1], clock.start), 0, after)
        if self.timeline.flushes and not self.is_steady(clock):
            after = b.Where(self._ended, self._formula(length, self.seen[1]), after)
        return before, after

    def _count(self, clock: Clock) -> ir.Value:
        """The new frames."""
        if self.is_steady(clock):
            return self.frames
        b, (before, after) = self.head, self.made(clock)
        # As the size of a slice, the count has a bound, from which the compiler plans memory.
        room = self._formula(clock.most_new(_COUNT, self.timeline.flushes), self.frames)
        return b.Shape(b.Slice(b.ConstantOfShape(room), [0], b.Sub(after, before)))

    def _width(self, clock: Clock) -> ir.Value:
        """The frames in a chunk, with its lead or its placeholder."""
        if clock.lead:
            return self.head.Add(self.frames, clock.lead)
        if self.is_steady(clock) and not self.timeline.flushes:
            return self.frames
        return self.head.Max(self.count(clock), 1)

    def range(self, b: Builder, count: ir.Value) -> ir.Value:
        return b.Range(0, b.Squeeze(count, [0]), 1)

    def along(self, b: Builder, vector: ir.Value, axis: int, rank: int) -> ir.Value:
        """Ready to broadcast along that axis."""
        return b.Reshape(vector, [-1] + [1] * (rank - 1 - axis))

    def read(self, b: Builder, chunk: ir.Value, read: Read, shape: Sequence[Dim], dtype: ir.DataType) -> ir.Value:
        """The frames that the new windows cover, padding included. `shape` and `dtype` are the whole sequence's."""
        source, window, axis = read.source, read.window, read.source.axis
        before = fixed(window.before)
        is_static = source.block == 1 and self.is_steady(source.clock) and self.is_steady(read.clock)
        is_static &= window.step == 1 and read.mode in ("constant", "edge")
        is_static &= not (self.timeline.flushes and window.after != 0)
        past = history(source.clock.times(fixed(source.block)), read.clock, window)
        if is_static or isinstance(read.fill, ir.Value):
            past = max(past, before)
        if read.mode != "constant" and self.timeline.flushes and window.after != 0:
            past = max(past, copied_frames(read.mode, high(window.after)))
        fill = read.fill if isinstance(read.fill, ir.Value) else np.array(read.fill, dtype.numpy())
        frames = chunk
        if past:
            old = self.carry(b, "history", [*shape[:axis], past, *shape[axis + 1 :]], fill, source.clock)
            frames = self._with_history(b, chunk, read, old, past, is_static)
        if not is_static:
            return self._gathered(b, frames, read, past, fill, len(shape))
        start, spare = past - before, source.clock.lead + before - read.clock.lead - window.span + 1
        return b.Slice(frames, [start], [-spare or PAST_END], [axis]) if start or spare else frames

    def _with_history(
        self, b: Builder, chunk: ir.Value, read: Read, carried: ir.Value, past: int, is_static: bool
    ) -> ir.Value:
        clock, axis, old = read.source.clock, read.source.axis, carried
        if is_static and read.mode == "edge":
            old = b.Where(b.Equal(self.seen[0], 0), b.Slice(chunk, [0], [1], [axis]), carried)
        frames = b.Concat(old, chunk, axis=axis)
        if self.is_steady(clock):
            lead = clock.lead * fixed(read.source.block)
            self.hand_on(carried, b.Slice(frames, [-past - lead], [-lead or PAST_END], [axis]))
        else:
            new = b.Mul(self.count(clock), read.source.block)
            self.hand_on(carried, b.Gather(frames, b.Add(self.range(b, b.constant([past])), new), axis=axis))
        return frames

    def _gathered(self, b: Builder, frames: ir.Value, read: Read, past: int, fill: Any, rank: int) -> ir.Value:
        """Positions count from the start of `frames`, which is the history and then the chunk."""
        (before, after, span, step), source = read.window, read.source
        origin = b.Sub(past, b.Mul(self.made(source.clock)[0], source.block))  # of the sequence's first frame
        last = b.Add(b.Mul(self.count(source.clock), source.block), past + source.clock.lead * source.block - 1)
        first = b.Add(origin, b.Sub(b.Mul(self.made(read.clock)[0], step), before))
        positions = b.Add(self.range(b, b.Add(b.Mul(self.width(read.clock), step), span - step)), first)

        pads_front, pads_end = low(before) > 0, self.timeline.flushes and high(after) > 0
        is_padding = []
        if read.mode == "constant":
            # A history that is long enough starts out as the padding.
            is_padding += [b.Less(positions, origin)] if past < low(before) else []
            is_padding += [b.Greater(positions, last)] if pads_end else []
        elif read.mode == "edge":
            positions = b.Max(positions, origin)
        else:
            # A symmetric mirror stands half a frame further out.
            front, end = (b.Sub(origin, 1), b.Add(last, 1)) if read.mode == SYMMETRIC else (origin, last)
            positions = b.Max(positions, b.Sub(b.Add(origin, front), positions)) if pads_front else positions
            positions = b.Min(positions, b.Sub(b.Add(last, end), positions)) if pads_end else positions
        result = b.Gather(frames, b.Max(b.Min(positions, last), 0), axis=source.axis)
        for flags in is_padding:
            result = b.Where(self.along(b, flags, source.axis, rank), fill, result)
        return result
