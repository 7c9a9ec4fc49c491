"""What a forecast knows of its future, such as the calendar: some of the history's features, or other inputs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from deploykit.decoding.interface import add_input, describe, find
from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder
from deploykit.graph.shapes import DeclaredDim, dims
from deploykit.recipe.decoding import Decode, future_input


def with_dim(shape: Sequence[DeclaredDim], axis: int, dim: DeclaredDim) -> list[DeclaredDim]:
    return [*shape[:axis], dim, *shape[axis + 1 :]]


class KnownFeatures:
    """The features of the history that are given for the future too. The model predicts the others, in their order."""

    def __init__(self, source: ir.Value, history: list[DeclaredDim], decode: Decode) -> None:
        self._known = [each for each in decode.covariates if isinstance(each, int)]
        self._history, self._decode = history, decode
        self._axis = max(set(range(len(history))) - {decode.time_axis}, default=0)
        self._predicted: list[int] = []
        self.predicted_shape = history
        if not self._known:
            return
        count = history[self._axis]
        if len(history) < 2 or not isinstance(count, int) or not {*self._known} < {*range(count)}:
            raise DeploykitError(
                f"[decode] covariates: {self._known} must be some, and not all, of the features of {describe(source)}. "
                "They count from 0."
            )
        self._predicted = [feature for feature in range(count) if feature not in self._known]
        self.predicted_shape = with_dim(history, self._axis, len(self._predicted))

    def add_input(self, b: Builder, dtype: ir.DataType) -> None:
        if self._known:
            shape = with_dim(self._history, self._axis, len(self._known))
            shape[self._decode.time_axis] = self._decode.steps
            self._future = add_input(b, future_input(self._decode.history), dtype, shape)

    def predicted_part(self, b: Builder, frame: ir.Value) -> ir.Value:
        return b.Gather(frame, self._predicted, axis=self._axis) if self._known else frame

    def completed(self, b: Builder, prediction: ir.Value, ahead: ir.Value) -> ir.Value:
        """The whole frame that lies `ahead` steps after the history's end."""
        if not self._known:
            return prediction
        known = b.Gather(self._future, ahead, axis=self._decode.time_axis)
        order = np.argsort(self._predicted + self._known).tolist()
        return b.Gather(b.Concat(prediction, known, axis=self._axis), order, axis=self._axis)


class CovariateInput:
    """An input with a value for each of the history's frames or, beside a window, for the one that is predicted."""

    def __init__(
        self, model: ir.Model, name: str, source: ir.Value, history: list[DeclaredDim], decode: Decode
    ) -> None:
        self.value = find(model.graph.inputs, name, "covariates", "input of the model")
        self._decode, time, own = decode, decode.time_axis, dims(self.value)
        if self.value is source or name in decode.state:
            raise DeploykitError(f"[decode] feeds {name!r} itself, so it is no covariate. Remove it from `covariates`.")
        self._has_time = len(own) == len(history)
        self._shape = (
            with_dim(own, time, history[time]) if self._has_time else [*own[:time], history[time], *own[time:]]
        )
        length = own[time] if self._has_time else 1
        self._has_past = bool(decode.state) or length != 1 or (self._has_time and history[time] == 1)
        lengths = (1,) if decode.state else (1, history[time])
        if len(self._shape) != len(history) or (isinstance(length, int) and length not in lengths):
            raise DeploykitError(
                f"[decode] covariates: {describe(self.value)} has neither one frame nor as many as {describe(source)}, "
                f"along axis {time}. Give the model its past and its future as one input, or leave it out."
            )
        if self._has_time:
            self.value.shape = ir.Shape(
                with_dim(own, time, history[time] if self._has_past and not decode.state else 1)
            )

    def add_inputs(self, b: Builder) -> None:
        name, dtype, time = str(self.value.name), self.value.dtype, self._decode.time_axis
        assert dtype is not None
        self.past = add_input(b, name, dtype, self._shape) if self._has_past else None
        self.future = add_input(b, future_input(name), dtype, with_dim(self._shape, time, self._decode.steps))

    def as_the_step_takes(self, b: Builder, frames: ir.Value) -> ir.Value:
        return frames if self._has_time else b.Squeeze(frames, [self._decode.time_axis])
