"""Forecast several steps ahead, feeding each prediction back as the next frame."""

import math

import onnx_ir as ir

from deploykit.decoding.covariates import CovariateInput, KnownFeatures, with_dim
from deploykit.decoding.interface import add_input, add_output, count_of, describe, find, free_axes, size_along
from deploykit.decoding.step import StepModel
from deploykit.errors import DeploykitError
from deploykit.graph.build import PAST_END, Builder
from deploykit.graph.loops import LoopBuilder, time_to
from deploykit.graph.shapes import DeclaredDim, dims
from deploykit.recipe.decoding import Decode

HISTORY_LENGTH = "history_length"


def forecast(model: ir.Model, decode: Decode) -> ir.Model:
    """A model with states reads the history a frame at a time. One without reads a window, which slides."""
    source = find(model.graph.inputs, decode.history, "history", "input of the model")
    prediction = find(model.graph.outputs, decode.prediction, "prediction", "output of the model")
    shape, time = _history_shape(model, source, decode), decode.time_axis
    if decode.state and len(shape) == len(dims(source)):
        source.shape = ir.Shape(with_dim(shape, time, 1))
    features = KnownFeatures(source, shape, decode)
    inputs = [CovariateInput(model, name, source, shape, decode) for name in decode.covariates if isinstance(name, str)]
    step = StepModel(model, source, prediction, decode.state, [each.value for each in inputs])
    step.infer_shapes()
    whole = _predicts_every_frame(step, features.predicted_shape, time)

    composed, b = step.surround()
    assert source.dtype is not None
    history = add_input(b, decode.history, source.dtype, shape)
    features.add_input(b, source.dtype)
    for each in inputs:
        each.add_inputs(b)
    prediction_shape = b.Shape(features.predicted_part(b, b.Slice(history, [0], [1], [time])))
    loop = LoopBuilder(b)
    body = loop.body
    index = body.Reshape(loop.index, [1])
    if decode.state:
        step.start_states(b, _batch(b, step, history, time))
        last = b.Sub(count_of(b, history, time), 1)
        carried = loop.carry("frame", b.Gather(history, [0], axis=time), source.dtype)
        known = body.Gather(history, body.Min(index, last), axis=time)
        given = body.Where(body.Greater(loop.index, last), carried, known)
        current = [body.Gather(b.Concat(each.past, each.future, axis=time), index, axis=time) for each in inputs]
        covariates = [each.as_the_step_takes(body, frame) for each, frame in zip(inputs, current, strict=True)]
        result = step.run(loop, given if len(shape) == len(dims(source)) else body.Squeeze(given, [time]), covariates)
        frame = body.Reshape(result, prediction_shape)
        loop.update(carried, features.completed(body, frame, body.Max(body.Sub(index, last), 0)))
        iterations = b.Add(last, decode.steps)
    else:
        window = loop.carry("window", history, source.dtype)
        result = step.run(loop, window, [_sliding(loop, each, index, time) for each in inputs])
        frame = body.Reshape(body.Gather(result, [-1], axis=time) if whole else result, prediction_shape)
        loop.update(window, _slid(body, window, features.completed(body, frame, index), time))
        iterations = decode.steps
    bare = body.Squeeze(frame, [time])
    ahead = b.Slice(loop.close(iterations, collect=[bare])[bare], [-decode.steps], [PAST_END], [0])
    forecast_shape = with_dim(features.predicted_shape, time, decode.steps)
    add_output(b, "forecast", b.Transpose(ahead, perm=time_to(time, len(shape))), source.dtype, forecast_shape)
    return composed


def _sliding(loop: LoopBuilder, covariate: CovariateInput, index: ir.Value, time: int) -> ir.Value:
    """What a window's model takes for this input."""
    frame = loop.body.Gather(covariate.future, index, axis=time)
    if covariate.past is None:
        return covariate.as_the_step_takes(loop.body, frame)
    window = loop.carry("covariates", covariate.past, covariate.past.dtype)
    loop.update(window, _slid(loop.body, window, frame, time))
    return window


def _slid(b: Builder, window: ir.Value, frame: ir.Value, time: int) -> ir.Value:
    return b.Slice(b.Concat(window, frame, axis=time), [1], [PAST_END], [time])


def _history_shape(model: ir.Model, source: ir.Value, decode: Decode) -> list[DeclaredDim]:
    shape, time = dims(source), decode.time_axis
    batches = {dim for value in model.graph.inputs if value.name in decode.state for dim in dims(value)}
    if time < len(shape) and (not decode.state or (time in free_axes(source) and shape[time] not in batches)):
        return shape
    if decode.state and time <= len(shape) <= 2:  # a cell's [batch, features] has no axis for time
        return [*shape[:time], HISTORY_LENGTH, *shape[time:]]
    if shape[time : time + 1] == [1]:
        return with_dim(shape, time, HISTORY_LENGTH)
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


def _predicts_every_frame(step: StepModel, history: list[DeclaredDim], time: int) -> bool:
    """Whether the result has a frame for each of the window's, of which the last is the prediction."""
    given, frame = dims(step.result), with_dim(history, time, 1)
    whole = not step.states and len(given) == len(history) and given[time] in (history[time], None)
    counts = [
        math.prod(dim for dim in shape if isinstance(dim, int))
        for shape in (with_dim(given, time, 1) if whole else given, frame)
    ]
    if step.result.dtype != step.source.dtype or (given and None not in given and counts[0] != counts[1]):
        raise DeploykitError(
            f"[decode] prediction: {describe(step.result)} is not one frame of {describe(step.source)}, along axis "
            f"{time} and of its type, so it cannot be fed back. The model must predict every feature that it reads, "
            "except those that `covariates` lists, as in covariates = [1, 2]."
        )
    return whole
