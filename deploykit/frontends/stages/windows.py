"""Slide a stage that takes a fixed window along a sequence. The result is a graph of whole sequences, which streams."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.frontends.source import Source
from deploykit.frontends.stages.stage import Stage, data_inputs, describe, runs
from deploykit.graph.build import Builder, make_names_unique, new_model_like
from deploykit.graph.edit import by_name
from deploykit.graph.loops import make_scan_body
from deploykit.graph.reference import Run, first_state
from deploykit.graph.shapes import DeclaredDim, dims, rename_sizes
from deploykit.recipe.stages import WindowKeys
from deploykit.samples import Arrays


@dataclass(frozen=True)
class Sliding:
    input: str
    axis: int
    size: int | None  # None for a step that takes one frame, and has no axis for time
    hop: int

    def fix_sizes(self, source: Source) -> None:
        """Give the window its size, and a batch the size 1."""
        value = data_inputs(source)[self.input]
        sizes: dict[DeclaredDim, DeclaredDim] = {dim: 1 for dim in dims(value) if isinstance(dim, str)}
        if self.size and (length := dims(value)[self.axis]) in sizes:
            sizes[length] = self.size
        rename_sizes(source.model, sizes)

    def frames_of(self, window: np.ndarray, result: np.ndarray) -> int | None:
        """Of one window's result, or None if it has no axis for time. A last axis may hold classes."""
        if self.size is None or result.ndim != window.ndim:
            return None
        frames = result.shape[self.axis]
        return frames if self.axis < result.ndim - 1 or frames in (1, self.hop) else None


def stated_sliding(source: Source, name: str, window: WindowKeys) -> Sliding:
    value, axis, size, hop = data_inputs(source)[name], window.time_axis, window.size, window.hop
    if axis >= len(shape := dims(value)):
        raise DeploykitError(f"[window] time_axis is {axis}, but {name!r} is {describe(value)}. Count its axes from 0.")
    if not isinstance(length := shape[axis], int) and not size:
        raise DeploykitError(f"{name!r} is {describe(value)}, so [window] needs a `size`: the frames of one window.")
    if isinstance(length, int) and size not in (None, length):
        raise DeploykitError(f"[window] size is {size}, but {name!r} is {describe(value)}. Leave `size` out.")
    sliding = Sliding(name, axis, length if isinstance(length, int) else size, hop)
    if sliding.size == 1 and hop > 1:
        raise DeploykitError(f"[window] time_axis is {axis}, where {name!r}, {describe(value)}, has only one frame.")
    return sliding


def implied_sliding(source: Source, name: str, frames: ir.Value, pace: int) -> Sliding | None:
    """A stage that takes one frame, or the `pace` frames that come at a time, runs on each of those."""
    taken, given = dims(data_inputs(source)[name]), dims(frames)
    if len(times := [axis for axis, dim in enumerate(given) if not isinstance(dim, int)]) != 1:
        return None
    if len(taken) == len(given) - 1:
        return Sliding(name, times[0], None, 1) if source.recipe.state else None
    size = taken[times[0]] if len(taken) == len(given) else None
    return Sliding(name, times[0], size, size) if isinstance(size, int) and size in (1, pace) else None


def unfolded(b: Builder, sequence: ir.Value, axis: int, size: int, hop: int) -> ir.Value:
    """The axis becomes two: one of the whole windows, and one of each window's frames."""
    starts = b.Range(0, b.Sub(b.Squeeze(b.Shape(sequence, start=axis, end=axis + 1), [0]), size - 1), hop)
    return b.Gather(sequence, b.Add(b.Unsqueeze(starts, [1]), np.arange(size)), axis=axis)


def windowed(step: Stage, sliding: Sliding, length: str) -> Source:
    """`length` names the sequence's. Each result follows the last along time, and the states pass between windows."""
    name, axis, size, hop = sliding.input, sliding.axis, sliding.size, sliding.hop
    inputs = by_name(step.model.graph.inputs)
    firsts = {state: first_state(inputs[state]) for state in step.state}
    others = [own for own in inputs if own != name and own not in step.state]
    results = {
        own: _ResultAxis(min(axis, step.seen[own].ndim), bool(sliding.frames_of(step.seen[name], step.seen[own])))
        for own in by_name(step.model.graph.outputs)
        if own not in step.state.values()
    }

    def start(precise: bool) -> Run:
        def run(feeds: Arrays) -> Arrays:
            call, made = step.start(precise), []
            carried = {state: first for state, first in firsts.items() if state not in step.source.kept}
            for first in range(0, feeds[name].shape[axis] - (size or 1) + 1, hop):
                frames = np.take(feeds[name], range(first, first + size) if size else first, axis)
                made.append(call({own: feeds[own] for own in others} | {name: frames} | carried))
                carried = {state: made[-1][step.state[state]] for state in carried}
            if not made:
                raise ValueError("it is shorter than a window")
            return {
                own: (np.concatenate if time.exists else np.stack)([each[own] for each in made], time.axis)
                for own, time in results.items()
            }

        return run

    model = _scanned(step, sliding, length, others, results)
    recipe = step.source.recipe.model_copy(update={"state": {}, "initial": {}, "shape": {}, "stream": length})
    seen = step.seen[name] if size else np.expand_dims(step.seen[name], axis)
    example = step.source.example | {name: np.concatenate([seen] * (2 + 2 * hop // (size or 1)), axis)}
    return replace(step.source, model=model, recipe=recipe, example=example, notes=[], kept=(), **runs(start, step))


class _ResultAxis(NamedTuple):
    axis: int  # of time
    exists: bool  # in one window's result already


def _scanned(
    step: Stage, sliding: Sliding, length: str, others: list[str], results: dict[str, _ResultAxis]
) -> ir.Model:
    """The step's graph in a Scan over the windows. Its `others` are inputs that all windows share."""
    model, axis = new_model_like(step.model), sliding.axis
    b, body = Builder(model.graph), step.model.graph.clone()
    inputs, outputs = by_name(body.inputs), by_name(body.outputs)
    window, states = inputs[sliding.input], [inputs[state] for state in step.state]
    shape = [*dims(window)[:axis], length, *dims(window)[axis + bool(sliding.size) :]]
    sequence, firsts = b.input(sliding.input, window.dtype, shape), list(map(first_state, states))
    for own in others:
        inputs[own].replace_all_uses_with(b.input(own, inputs[own].dtype, dims(inputs[own])))
    make_scan_body(body, states, [window], [outputs[own] for own in (*step.state.values(), *results)])

    b.prefix = "window/"
    sequence = unfolded(b, sequence, axis, sliding.size, sliding.hop) if sliding.size else sequence
    layout = {"scan_input_axes": [axis], "scan_output_axes": [time.axis for time in results.values()]}
    scanned = b.Scan(*firsts, sequence, body=body, num_scan_inputs=1, outputs=len(body.outputs), **layout)
    for (own, time), value in zip(results.items(), scanned[len(states) :], strict=True):
        before, after = step.seen[own].shape[: time.axis], step.seen[own].shape[time.axis + time.exists :]
        value = b.Reshape(value, [*before, -1, *after]) if time.exists else value
        value.name, value.type, value.shape = own, outputs[own].type, ir.Shape([*before, None, *after])
        b.finish(value)
    make_names_unique(model.graph)
    return model
