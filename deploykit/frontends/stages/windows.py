"""Slide a stage that takes a fixed window along a sequence. The result is a graph of whole sequences, which streams."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.frontends.source import Source
from deploykit.frontends.stages.stage import Stage, data_inputs, describe, resize, runs
from deploykit.graph.build import Builder, make_names_unique, new_model
from deploykit.graph.reference import Run, first_state
from deploykit.graph.shapes import DeclaredDim, dims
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
        resize(source.model, sizes)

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
    model = new_model(str(step.model.graph.name), step.model.opset_imports[""])
    model.ir_version = step.model.ir_version
    b, body = Builder(model.graph), step.model.graph.clone()
    inputs, outputs = ({str(value.name): value for value in values} for values in (body.inputs, body.outputs))
    window, states, firsts = inputs[name], [inputs[state] for state in step.state], dict[str, np.ndarray]()
    results = {own: value for own, value in outputs.items() if own not in step.state.values()}

    shape = [*dims(window)[:axis], length, *dims(window)[axis + bool(size) :]]
    sequence = b.input(name, window.dtype, shape)
    others = [own for own in inputs if own != name and own not in step.state]
    for own in others:
        inputs[own].replace_all_uses_with(b.input(own, inputs[own].dtype, dims(inputs[own])))
    for state in states:
        firsts[str(state.name)] = first_state(state)
        body.initializers.pop(str(state.name), None)
        state.const_value = None
    body.inputs[:] = [*states, window]
    body.outputs.clear()
    Builder(body).finish(*(outputs[output] for output in step.state.values()), *results.values())

    b.prefix = "window/"
    sequence = unfolded(b, sequence, axis, size, hop) if size else sequence
    axes = {own: min(axis, step.seen[own].ndim) for own in results}
    joins = {own: bool(sliding.frames_of(step.seen[name], step.seen[own])) for own in results}
    layout = {"scan_input_axes": [axis], "scan_output_axes": list(axes.values())}
    scanned = b.Scan(*firsts.values(), sequence, body=body, num_scan_inputs=1, outputs=len(body.outputs), **layout)
    for own, value in zip(results, scanned[len(states) :] if len(body.outputs) > 1 else [scanned], strict=True):
        each = step.seen[own].shape
        around = list(each[: axes[own]]), list(each[axes[own] + joins[own] :])
        value = b.Reshape(value, [*around[0], -1, *around[1]]) if joins[own] else value
        value.name, value.type, value.shape = own, results[own].type, ir.Shape([*around[0], None, *around[1]])
        b.finish(value)
    make_names_unique(model.graph)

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
                own: (np.concatenate if joins[own] else np.stack)([each[own] for each in made], axes[own])
                for own in results
            }

        return run

    recipe = step.source.recipe.model_copy(update={"state": {}, "initial": {}, "shape": {}, "stream": length})
    seen = step.seen[name] if size else np.expand_dims(step.seen[name], axis)
    example = step.source.example | {name: np.concatenate([seen] * (2 + 2 * hop // (size or 1)), axis)}
    return replace(step.source, model=model, recipe=recipe, example=example, notes=[], kept=(), **runs(start, step))
