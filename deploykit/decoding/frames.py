"""What the searches over frames share: CTC, transducers and CRFs.

A search is written for one row of `[frames, features]`. Batches, lengths, padding and streams are dealt with here.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.decoding.interface import cast, count_of, describe, find, infer_afresh, output_tokens, size_along
from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder
from deploykit.graph.checks import checked
from deploykit.graph.edit import operands, operator, unwrapped
from deploykit.graph.loops import LoopBuilder
from deploykit.graph.metadata import Metadata
from deploykit.graph.shapes import DeclaredDim, dims
from deploykit.recipe.decoding import Decode

NO_TOKEN = NO_FRAME = -1


class FoundTokens(NamedTuple):
    """Vectors of one length. What the recipe does not ask for may be left out."""

    tokens: ir.Value
    frames: ir.Value | None = None
    scores: ir.Value | None = None


Search = Callable[[Builder, ir.Value], FoundTokens]


class Frames:
    """Continues `model` after its output `source`. The model's states stay, and its other outputs go."""

    def __init__(self, model: ir.Model, source: ir.Value, decode: Decode) -> None:
        self._model, self._source, self._decode = model, source, decode
        self._metadata = metadata = Metadata.of(model)
        self.streams = bool(metadata.state or metadata.stream)
        graph, declared_rank = model.graph, len(dims(source))
        self._lengths = self._find_lengths()
        self._state_outputs = [value for value in graph.outputs if value.name in metadata.state.values()]
        if not self.streams:
            infer_afresh(model)
        shape, time = dims(source) or [None] * declared_rank, decode.time_axis
        if len(shape) not in (2, 3) or time >= len(shape) or (shape[time] == 1 and not self.streams):
            raise DeploykitError(
                f"[decode] time_axis is {time}, which is no axis of frames in {describe(source)}. Give 1 for "
                "[batch, time, classes], 0 for [time, batch, classes] or [time, classes], or 2 for time last."
            )
        *self._batch_axis, self.feature_axis = (axis for axis in range(len(shape)) if axis != time)
        self._batch: DeclaredDim = shape[self._batch_axis[0]] if self._batch_axis else 1
        self._count, self.features = shape[time], shape[self.feature_axis]
        if self.streams and isinstance(self._batch, int) and self._batch != 1:
            raise DeploykitError(
                f"[decode] takes a stream of one row, but with time_axis = {time}, {describe(source)} has "
                f"{self._batch}. Make the batch 1 in [shape], and give each row a stream of its own."
            )
        self.b = Builder(graph, "decode/")
        graph.outputs.clear()

    def _find_lengths(self) -> ir.Value | None:
        if self._decode.lengths is None:
            return None
        if self._metadata.stream:
            raise DeploykitError("[decode] lengths has no meaning with `stream`, whose frames all count. Remove it.")
        graph = self._model.graph
        return find([*graph.outputs, *graph.inputs], self._decode.lengths, "lengths", "output or input of the model")

    def skip(self, softmax: str) -> bool:
        """If the model ends in that operator, over the features, the search reads its input instead."""
        node = unwrapped(self._source).producer()
        axes = self.feature_axis, self.feature_axis - len(self._batch_axis) - 2
        if not (node and operator(node) == softmax and node.attributes.get_int("axis", -1) in axes):
            return False
        self._source = operands(node)[0]
        return True

    def carry(self, name: str, first: np.ndarray) -> ir.Value:
        """A value that a stream keeps from call to call. Give its next value to `hand_on`."""
        return self.b.state(name, first) if self.streams else self.b.constant(first)

    def hand_on(self, state: ir.Value, new: ir.Value) -> None:
        if self.streams:
            self._state_outputs.append(output := self.b.next_state(state, new))
            self._metadata.state[str(state.name)] = str(output.name)

    def decode(self, search: Search, padding: int | ir.Value, per_frame: int = 1) -> ir.Model:
        """Add the outputs of a search that finds at most `per_frame` tokens in a frame."""
        b, order = self.b, [*self._batch_axis, self._decode.time_axis, self.feature_axis]
        rows = cast(b, b.Transpose(self._source, perm=order), self._source.dtype, ir.DataType.FLOAT)
        rows = rows if self._batch_axis else b.Unsqueeze(rows, [0])
        wanted = ["tokens", *(name for name in ("frames", "scores") if getattr(self._decode, name))]
        if self.streams:
            width: DeclaredDim = "new_tokens"
            length, *columns = self._new_tokens(search, rows, wanted)
        else:
            width = self._count if per_frame == 1 else None
            fills = {"tokens": padding, "frames": NO_FRAME, "scores": 0.0}
            length, *columns = self._padded_tokens(search, rows, {name: fills[name] for name in wanted}, per_frame)
        tokens, *details = columns
        batch = 1 if self.streams else self._batch
        output_tokens(b, tokens, length, batch, width, dict(zip(wanted[1:], details, strict=True)))
        b.graph.outputs.extend(self._state_outputs)
        self._metadata.token_count = length.name if self.streams else None
        self._metadata.store(self._model)
        return self._model

    def _new_tokens(self, search: Search, rows: ir.Value, wanted: Sequence[str]) -> list[ir.Value]:
        b = self.b
        row = self._row(b, rows, 0)
        found = search(b, row)
        if self._decode.frames:
            seen = self.carry("frames_seen", np.zeros(1, np.int64))
            self.hand_on(seen, b.Add(seen, size_along(b, row, 0)))
            found = found._replace(frames=b.Add(found.frames, seen))
        return [b.Shape(found.tokens), *(b.Unsqueeze(getattr(found, name), [0]) for name in wanted)]

    def _padded_tokens(self, search: Search, rows: ir.Value, fills: dict, per_frame: int) -> list[ir.Value]:
        outer = self.b
        width = outer.Mul(size_along(outer, rows, 1), per_frame)

        def one_row(b: Builder, index: int | ir.Value) -> list[ir.Value]:
            found = search(b, self._row(b, rows, index))
            length = b.Shape(found.tokens)
            pads = b.Concat([0], b.Sub(width, length), axis=0)
            return [b.Squeeze(length, [0]), *(b.Pad(getattr(found, name), pads, fill) for name, fill in fills.items())]

        if self._batch == 1:
            return [outer.Unsqueeze(value, [0]) for value in one_row(outer, 0)]
        loop = LoopBuilder(outer)
        return list(loop.close(count_of(outer, rows), collect=one_row(loop.body, loop.index)).values())

    def _row(self, b: Builder, rows: ir.Value, index: int | ir.Value) -> ir.Value:
        row = b.Gather(rows, index, axis=0)
        if self._lengths is None:
            return row
        return b.Slice(row, [0], b.Gather(self._checked_lengths(self._lengths, rows), index, axis=0), [0])

    def _checked_lengths(self, given: ir.Value, rows: ir.Value) -> ir.Value:
        """[batch, 1]. A length that is no count of frames fails the call, as does a mask with a 0 before a 1."""
        b, frames = self.b, count_of(self.b, rows, 1)
        if (mask := self._as_mask(given)) is not None:
            lengths = b.ReduceSum(b.Cast(mask, to=ir.DataType.INT64), [1])
            misplaced = b.Cast(b.Xor(mask, b.Less(b.Range(0, frames, 1), lengths)), to=ir.DataType.INT64)
            return checked(b, lengths, np.int64, b.Greater(b.ReduceSum(misplaced, [1]), 0))
        lengths = b.Cast(given, to=ir.DataType.INT64)
        is_wrong = b.Or(b.Less(lengths, 0), b.Greater(lengths, frames))
        if given.dtype and given.dtype.is_floating_point():
            is_wrong = b.Or(is_wrong, b.Not(b.Equal(b.Floor(given), given)))
        return b.Reshape(checked(b, lengths, np.int64, is_wrong), [-1, 1])

    def _as_mask(self, given: ir.Value) -> ir.Value | None:
        """As bool [batch, frames], unless it has one number for each row. Axes of 1 count for nothing."""
        b, sizes = self.b, [dim or "?" for dim in dims(given) if dim != 1]
        match sizes:
            case [size] if self._batch == 1 and (size == self._count or isinstance(size, int) or dims(given)[1:]):
                mask = b.Reshape(given, [1, -1])
            case [first, second]:
                time_first = first == self._count or second == self._batch
                if time_first == (second == self._count or first == self._batch):  # its shape does not tell
                    time_first = self._decode.time_axis == 0
                ones = [axis for axis, dim in enumerate(dims(given)) if dim == 1]
                mask = b.Transpose(b.Squeeze(given, ones) if ones else given, perm=[1, 0] if time_first else [0, 1])
            case [] | [_]:
                return None
            case _:
                raise DeploykitError(f"[decode] lengths: {describe(given)} is no length for each row, and no mask.")
        return b.Cast(mask, to=ir.DataType.BOOL)


def backwards(b: Builder, rows: ir.Value, count: ir.Value) -> ir.Value:
    return b.Gather(rows, b.Sub(b.Sub(count, 1), b.Range(0, count, 1)), axis=0)


def trace_back(
    outer: Builder, end: ir.Value, sources: ir.Value, count: ir.Value, labels: ir.Value | None = None
) -> ir.Value:
    """Follow `sources` [frames, states] from the last frame's state `end`. Gives each frame's state, or its label."""
    loop = LoopBuilder(outer)
    b, state = loop.body, loop.carry("state", end, np.int64)
    frame = b.Sub(outer.Sub(count, 1), loop.index)
    loop.update(state, b.Gather(b.Gather(sources, frame, axis=0), state))
    label = b.Identity(state) if labels is None else b.Gather(b.Gather(labels, frame, axis=0), state)
    return backwards(outer, loop.close(count, collect=[label])[label], count)


def at_tokens(b: Builder, scores: ir.Value, tokens: ir.Value) -> ir.Value:
    """One of each row's scores."""
    return b.Squeeze(b.GatherElements(scores, b.Unsqueeze(tokens, [1]), axis=1), [1])


def checked_blank(blank: int, classes: int, logits: ir.Value) -> int:
    if not -classes <= blank < classes:
        raise DeploykitError(
            f"[decode] blank is {blank}, but {describe(logits)} has {classes} classes. Give the blank's "
            "index, or -1 for the last."
        )
    return blank % classes
