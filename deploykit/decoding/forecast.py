"""Forecast several steps ahead, feeding each prediction back as the next frame."""

import math

import onnx_ir as ir

from deploykit.decoding.interface import (
    Dim,
    add_input,
    add_output,
    describe,
    find,
    free_axes,
    size_along,
)
from deploykit.decoding.step import StepModel
from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder
from deploykit.graph.loops import LoopBuilder
from deploykit.graph.shapes import dims
from deploykit.recipe.decoding import Decode

HISTORY_LENGTH = "history_length"


def forecast(model: ir.Model, decode: Decode) -> ir.Model:
    """A model with states reads the history a frame at a time. One without reads a window, which slides."""
    source = find(model.graph.inputs, decode.history, "history", "input of the model")
    prediction = find(model.graph.outputs, decode.prediction, "prediction", "output of the model")
    shape, time = _history_shape(model, source, decode), decode.time_axis
    if decode.state and len(shape) == len(dims(source)):
        source.shape = ir.Shape(_with(shape, time, 1))
    step = StepModel(model, source, prediction, decode.state)
    step.infer_shapes()
    whole = _predicts_every_frame(step, shape, time)

    composed, b = step.surround()
    assert source.dtype is not None
    history = add_input(b, decode.history, source.dtype, shape)
    frame_shape = b.Shape(b.Slice(history, [0], [1], [time]))
    loop = LoopBuilder(b)
    body = loop.body
    if decode.state:
        step.start_states(b, _batch(b, step, history, time))
        last = b.Sub(b.Squeeze(size_along(b, history, time), [0]), 1)
        carried = loop.carry("frame", b.Gather(history, [0], axis=time), source.dtype)
        known = body.Gather(history, body.Min(loop.index, b.Unsqueeze(last, [0])), axis=time)
        given = body.Where(body.Greater(loop.index, last), carried, known)
        result = step.run(loop, given if len(shape) == len(dims(source)) else body.Squeeze(given, [time]))
        frame = body.Reshape(result, frame_shape)
        loop.update(carried, frame)
        iterations = b.Add(last, decode.steps)
    else:
        window = loop.carry("window", history, source.dtype)
        result = step.run(loop, window)
        frame = body.Reshape(body.Gather(result, [-1], axis=time) if whole else result, frame_shape)
        loop.update(window, body.Slice(body.Concat(window, frame, axis=time), [1], [2**62], [time]))
        iterations = decode.steps
    bare = body.Squeeze(frame, [time])
    ahead = b.Slice(loop.close(iterations, collect=[bare])[bare], [-decode.steps], [2**62], [0])
    order = [*range(1, time + 1), 0, *range(time + 1, len(shape))]
    add_output(b, "forecast", b.Transpose(ahead, perm=order), source.dtype, _with(shape, time, decode.steps))
    return composed


def _with(shape: list[Dim], axis: int, dim: Dim) -> list[Dim]:
    return [*shape[:axis], dim, *shape[axis + 1 :]]


def _history_shape(model: ir.Model, source: ir.Value, decode: Decode) -> list[Dim]:
    shape, time = dims(source), decode.time_axis
    batches = {dim for value in model.graph.inputs if value.name in decode.state for dim in dims(value)}
    if time < len(shape) and (not decode.state or (time in free_axes(source) and shape[time] not in batches)):
        return shape
    if decode.state and time <= len(shape) <= 2:  # a cell's [batch, features] has no axis for time
        return [*shape[:time], HISTORY_LENGTH, *shape[time:]]
    if shape[time : time + 1] == [1]:
        return _with(shape, time, HISTORY_LENGTH)
    raise DeploykitError(
        f"[decode] time_axis is {time}, which is no axis of time in {describe(source)}. With states, the model "
        "must take one frame, or any number of frames, along it."
    )


def _batch(b: Builder, step: StepModel, history: ir.Value, time: int) -> ir.Value:
    axes = [axis for axis in free_axes(history) if axis != time]
    if axes and step.batch_name is None:
        raise DeploykitError(
            f"[decode] time_axis is {time}, but {describe(step.source)} has a dynamic dimension that is no batch of "
            f"the states. If that is time, set time_axis = {axes[0]}."
        )
    return size_along(b, history, dims(history).index(step.batch_name)) if axes else b.constant([1])


def _predicts_every_frame(step: StepModel, history: list[Dim], time: int) -> bool:
    """Whether the result has a frame for each of the window's, of which the last is the prediction."""
    given, frame = dims(step.result), _with(history, time, 1)
    whole = not step.states and len(given) == len(history) and given[time] in (history[time], None)
    counts = [
        math.prod(dim for dim in shape if isinstance(dim, int))
        for shape in (_with(given, time, 1) if whole else given, frame)
    ]
    if step.result.dtype != step.source.dtype or (given and None not in given and counts[0] != counts[1]):
        raise DeploykitError(
            f"[decode] prediction: {describe(step.result)} is not one frame of {describe(step.source)}, along axis "
            f"{time} and of its type, so it cannot be fed back. The model must predict every feature that it reads."
        )
    return whole
