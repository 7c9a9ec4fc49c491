"""A step that reads a token and scores the next: what greedy decoding, beam search and sampling have in common."""

import math

import numpy as np
import onnx_ir as ir

from deploykit.decoding.interface import cast, describe, find, infer_afresh, size_along
from deploykit.decoding.step import StepModel
from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder, replace
from deploykit.graph.facts import Facts
from deploykit.graph.shapes import DeclaredDim, dims, may_match
from deploykit.recipe.decoding import Decode


class Decoder(StepModel):
    def __init__(self, model: ir.Model, decode: Decode) -> None:
        token = find(model.graph.inputs, decode.token, "token", "input of the step")
        logits = find(model.graph.outputs, decode.logits, "logits", "output of the step")
        if _is_one_hot(token, logits, infer_afresh(model)):
            token = _index_for(token, model.graph, decode.start)
        super().__init__(model, token, logits, decode.state)
        # Any other free size is time, and an iteration is one step of it.
        shape = [dim if isinstance(dim, int) or dim == self.batch_name else 1 for dim in dims(token)]
        token.shape = ir.Shape(shape)
        self._token_shape = [dim if isinstance(dim, int) else -1 for dim in shape]
        rows = [dim for dim in shape if dim != 1]
        if len(rows) > 1 or (isinstance(fixed := (rows or [1])[0], int) and not self._has_rows(fixed)):
            raise DeploykitError(
                f"[decode] token: {describe(token)} is not one token's index for each row of the batch. "
                "Give the step a token of shape [batch] or [batch, 1], or a one-hot row for each."
            )
        self.batch: DeclaredDim = fixed
        self.infer_shapes()
        self._gives_probabilities = decode.probabilities
        self._classes = self._count_classes()
        if decode.end is not None and self._classes is not None and decode.end >= self._classes:
            raise DeploykitError(
                f"[decode] end is {decode.end}, but {describe(logits)} scores only the tokens 0 to "
                f"{self._classes - 1}. Give the end token's index."
            )

    def _has_rows(self, rows: int) -> bool:
        return rows == 1 or any(rows in dims(value) for value in self.states or self.others)

    def _count_classes(self) -> int | None:
        """None for a number that only a run tells, as when the step points at a position of the input."""
        sizes = [dim for dim in dims(self.result) if dim != 1]
        if isinstance(self.batch, int):
            numbers = [dim for dim in sizes if isinstance(dim, int)]
            if numbers == sizes and sizes:
                return math.prod(numbers) // self.batch
        return sizes[-1] if sizes and isinstance(sizes[-1], int) and sizes[-1] != self.batch else None

    def token_input(self, b: Builder, tokens: ir.Value, beams: int | None = None) -> ir.Value:
        """[batch] or [beams, batch], in the step's own shape and type."""
        shape = self._token_shape if beams is None else [beams, *self._token_shape]
        return cast(b, b.Reshape(tokens, shape), ir.DataType.INT64, self.source.dtype)

    def logits(self, b: Builder, result: ir.Value, batch: ir.Value, beams: int | None = None) -> ir.Value:
        """The step's result as float32 [batch, classes] or [beams, batch, classes]."""
        leading = [] if beams is None else [[beams]]
        logits = b.Reshape(result, b.Concat(*leading, batch, [self._classes or -1], axis=0))
        return cast(b, logits, self.result.dtype, ir.DataType.FLOAT)

    def log_odds(self, b: Builder, logits: ir.Value) -> ir.Value:
        return b.Log(logits) if self._gives_probabilities else logits

    def follow(self, encoder: ir.Model, feed: dict[str, str]) -> tuple[Builder, ir.Value]:
        """Feed the step from the encoder. Gives a builder that continues its graph, and the batch's size as [1]."""
        infer_afresh(encoder)
        graph = encoder.graph
        b, offered = Builder(graph, "decode/"), [*graph.outputs, *graph.inputs]
        graph.outputs.clear()
        fed = {
            find([*self.states, *self.others], name, "feed", "input of the step, its token aside"): find(
                offered, output, "feed", "output or input of the encoder"
            )
            for name, output in feed.items()
        }
        if unfed := [value for value in self.others if value not in fed]:
            raise DeploykitError(
                f"[decode] gives the step's input {unfed[0].name!r} no value. Add it to feed or state."
            )
        for own, value in fed.items():
            _check_feed(own, value)
            # Where inference cannot tell, this makes a wrong size an error at run time, and not a broadcast.
            shape = [dim if isinstance(dim, int) else 0 for dim in dims(own)]
            self.given[own] = value if value.shape == own.shape else b.Reshape(value, shape)
        batch = self._batch_of(b, fed)
        self.start_states(b, batch)
        return b, batch

    def _batch_of(self, b: Builder, fed: dict[ir.Value, ir.Value]) -> ir.Value:
        if isinstance(self.batch, int):
            return b.constant([self.batch])
        for own in sorted(fed, key=lambda own: (self.batch_name not in dims(own), own not in self.states)):
            if (axis := self.batch_axis(own)) is not None:
                self.batch = dims(fed[own])[axis] if dims(fed[own]) else None
                return size_along(b, self.given[own], axis)
        raise DeploykitError(
            f"[decode] feed: no input that it feeds has the size {self.batch_name!r} of the step's batch. "
            "Export the step with one name for that axis throughout."
        )


def _is_one_hot(token: ir.Value, logits: ir.Value, facts: Facts) -> bool:
    """Whether it has a float for each class that the step scores."""
    classes, scored = dims(token)[-1:], facts[logits].shape or ()
    return token.dtype == ir.DataType.FLOAT and len(dims(token)) > 1 and classes != [1] and classes == [*scored[-1:]]


def _index_for(one_hot: ir.Value, graph: ir.Graph, start: int | None) -> ir.Value:
    """A new input that takes the place of that one."""
    *shape, classes = dims(one_hot)
    assert isinstance(classes, int)
    if (start or 0) >= classes:
        raise DeploykitError(f"[decode] start is {start}, but {describe(one_hot)} has the tokens 0 to {classes - 1}.")
    index, b = ir.val(one_hot.name, ir.DataType.INT64, ir.Shape(shape)), Builder(graph).before(graph[0])
    graph.inputs[graph.inputs.index(one_hot)] = index
    replace(one_hot, b.Cast(b.Equal(b.Unsqueeze(index, [-1]), np.arange(classes)), to=ir.DataType.FLOAT))
    return index


def _check_feed(own: ir.Value, value: ir.Value) -> None:
    if own.dtype != value.dtype or not may_match(own, value):
        raise DeploykitError(
            f"[decode] feed: the encoder's {describe(value)} {value.dtype} does not fit the step's {describe(own)} "
            f"{own.dtype}. Pair the right tensors, or convert it in the encoder."
        )
    for wanted, given in zip(dims(own), dims(value), strict=False):
        if isinstance(wanted, int) and isinstance(given, str):
            raise DeploykitError(
                f"[decode] feed: the encoder's {describe(value)} has the dynamic dimension {given!r} where the step's "
                f"{describe(own)} has {wanted}. Make {given!r} {wanted} in [shape], or export the step with it free."
            )
