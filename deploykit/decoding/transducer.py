"""Greedy search for a transducer (RNN-T).

An outer loop has an iteration for each token, and runs the predictor. An inner loop runs the joiner on frame after
frame, until it gives something other than the blank. So the predictor, and the part of the joiner that reads only the
prediction, run once a token and once more a call.
"""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from deploykit.decoding.frames import FoundTokens, Frames, checked_blank
from deploykit.decoding.interface import cast, count_of, describe, find
from deploykit.decoding.step import StepModel
from deploykit.errors import DeploykitError
from deploykit.graph.build import PAST_END, Builder, make_names_unique
from deploykit.graph.edit import by_name
from deploykit.graph.loops import LoopBuilder
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import first_state
from deploykit.graph.shapes import dims
from deploykit.recipe.decoding import Decode

USUAL_MAX_SYMBOLS = 10
# icefall writes this into its predictors. sherpa-onnx starts those at [-1, ..., blank], and takes one token a frame.
_ICEFALL = "context_size"


def transducer(encoder: ir.Model, predictor: ir.Model, joiner: ir.Model, decode: Decode) -> ir.Model:
    """The predictor and the joiner have fixed sizes, for one row and one frame."""
    encoded = encoded_frames(encoder, decode)
    frames = Frames(encoder, encoded, decode)
    search = _Search(frames, predictor, joiner, decode)
    _check_fit(encoded, frames.features, search.joiner.source, "a frame of the encoder's")
    _check_fit(search.predictor.result, _size(search.predictor.result), search.joiner.others[0], "the predictor's")
    frames.decode(search, search.blank, search.max_symbols)
    make_names_unique(encoder.graph)
    passes.LiftSubgraphInitializersToMainGraphPass()(encoder)
    return encoder


def encoded_frames(encoder: ir.Model, decode: Decode) -> ir.Value:
    named = next(iter(decode.feed.values()), "")
    return _one_of(_results(encoder), named, "feed", "output of the encoder")


def prediction_of(predictor: ir.Model, decode: Decode) -> ir.Value:
    advice = " Pair each state with its next value in `state`."
    return _one_of(_results(predictor), decode.prediction, "prediction", "output of the predictor", advice)


def joiner_scores(joiner: ir.Model, decode: Decode) -> ir.Value:
    return _one_of(_results(joiner), decode.logits, "logits", "output of the joiner")


def token_name(inputs: Iterable[str], decode: Decode) -> str:
    """`inputs` are the predictor's, without its constants."""
    others = [name for name in inputs if name not in decode.state]
    if decode.token and decode.token not in others:
        find(map(ir.val, others), decode.token, "token", "input of the predictor")
    if len(others) != 1:
        raise DeploykitError(
            f"[decode] gives the predictor its tokens and its states, but its other inputs are {others}. "
            "Pair each state with its next value in `state`, and give a constant, such as a length of 1, in [fix]."
        )
    return others[0]


def joiner_names(inputs: Iterable[str], decode: Decode) -> tuple[str, str]:
    """The inputs for a frame and for the prediction."""
    names = list(inputs)
    if len(names) != 2:
        raise DeploykitError(f"a joiner takes a frame and a prediction, and not {names}. Give the rest in [fix].")
    frame = next(iter(decode.feed), names[0])
    find(map(ir.val, names), frame, "feed", "input of the joiner")
    return frame, names[names[0] == frame]


def max_symbols_of(predictor: ir.Model, decode: Decode) -> int:
    return decode.max_symbols or (1 if _ICEFALL in predictor.metadata_props else USUAL_MAX_SYMBOLS)


def first_context(predictor: ir.Model, width: int, blank: int, decode: Decode) -> np.ndarray:
    """The tokens that the predictor sees before any has been found."""
    if isinstance(decode.context, list):
        return np.array(decode.context, np.int64)
    start = blank if decode.start is None else decode.start
    return np.array([-1 if _ICEFALL in predictor.metadata_props else start] * (width - 1) + [start], np.int64)


class _Search:
    def __init__(self, frames: Frames, predictor: ir.Model, joiner: ir.Model, decode: Decode) -> None:
        self._frames, self._decode = frames, decode
        inputs = by_name(predictor.graph.inputs)
        state = Metadata.of(predictor).state
        token = inputs[token_name(inputs.keys() - state.keys(), decode)]
        self.predictor = StepModel(predictor, token, prediction_of(predictor, decode), state)
        for value in self.predictor.states:
            self.predictor.given[value] = frames.carry(str(value.name), first_state(value))
            predictor.graph.initializers.pop(str(value.name), None)
        self.predictor.infer_shapes()

        inputs = by_name(joiner.graph.inputs)
        logits = joiner_scores(joiner, decode)
        self.joiner = StepModel(joiner, inputs[joiner_names(inputs, decode)[0]], logits, {})
        self.joiner.infer_shapes()
        if sum(dim != 1 for dim in dims(logits)) != 1 or (classes := _size(logits)) is None:
            raise DeploykitError(f"the joiner's {describe(logits)} is not one score for each class. Check its [shape].")
        self.blank = checked_blank(decode.blank, classes, logits)

        self.max_symbols = max_symbols_of(predictor, decode)
        width = _size(token) or 1
        if (decode.context_size or width) != width:
            raise DeploykitError(f"[decode] context has {decode.context_size} tokens, but {describe(token)} has not.")
        self._context = frames.carry("context", first_context(predictor, width, self.blank, decode))

    def __call__(self, outer: Builder, row: ir.Value) -> FoundTokens:
        count, loop, predictor = count_of(outer, row), LoopBuilder(outer), self.predictor
        b, zero = loop.body, outer.constant(0)
        context = loop.carry("context", self._context, np.int64)
        length = loop.carry("length", zero, np.int64)
        frame = loop.carry("frame", zero, np.int64)  # the first that may still give a token
        said = loop.carry("said", zero, np.int64)  # the tokens that it has given
        tokens = cast(b, b.Reshape(context, dims(predictor.source)), ir.DataType.INT64, predictor.source.dtype)
        states = predictor.place(loop, tokens)
        token, place, score = self._next_token(b, row, frame, count)

        # After the last token, the predictor's next state is dropped: the next call of a stream finds it again.
        found = b.Not(b.Equal(token, self.blank))
        for carried, update in states.items():
            loop.update(carried, b.Where(found, update, carried))
        shifted = b.Concat(b.Slice(context, [1], [PAST_END]), b.Unsqueeze(token, [0]), axis=0)
        loop.update(context, b.Where(found, shifted, context))
        loop.update(length, b.Add(length, b.Cast(found, to=ir.DataType.INT64)))
        now_said = b.Add(b.Where(b.Equal(place, frame), said, 0), 1)
        is_spent = b.Equal(now_said, self.max_symbols)
        following = b.Add(place, b.Cast(is_spent, to=ir.DataType.INT64))
        loop.update(frame, following)
        loop.update(said, b.Where(is_spent, 0, now_said))

        columns = {"tokens": token, "frames": place, "scores": score}
        columns = {name: x for name, x in columns.items() if name == "tokens" or getattr(self._decode, name)}
        proceed = b.And(found, b.Less(following, count))
        results = loop.close(outer.Mul(count, self.max_symbols), proceed, list(columns.values()))
        for first, carried in zip([self._context, *predictor.given.values()], [context, *states], strict=True):
            self._frames.hand_on(first, results[carried])
        end = outer.Unsqueeze(results[length], [0])
        return FoundTokens(**{name: outer.Slice(results[column], [0], end) for name, column in columns.items()})

    def _next_token(self, outer: Builder, row: ir.Value, first: ir.Value, count: ir.Value) -> list[ir.Value]:
        """The first token from that frame on, or else the blank; its frame; and its log-probability."""
        loop, joiner = LoopBuilder(outer), self.joiner
        b, (prediction,) = loop.body, joiner.others
        joiner.given[prediction] = outer.Reshape(self.predictor.result, dims(prediction))
        frame = b.Add(first, loop.index)
        result = joiner.run(loop, b.Reshape(b.Gather(row, frame, axis=0), dims(joiner.source)))
        logits = b.Reshape(result, [-1])
        choice = b.ArgMax(logits, keepdims=0)
        if self._decode.unknown is not None:
            choice = b.Where(b.Equal(choice, self._decode.unknown), self.blank, choice)
        token, place = loop.carry("token", outer.constant(self.blank), np.int64), loop.carry("place", first, np.int64)
        score = loop.carry("score", outer.constant(0.0), np.float32)
        loop.update(token, choice)
        loop.update(place, frame)
        every = b.LogSoftmax(b.Log(logits) if self._decode.probabilities else logits, axis=0)
        loop.update(score, b.Gather(every, choice) if self._decode.scores else score)
        return list(loop.close(outer.Sub(count, first), b.Equal(choice, self.blank)).values())


def _results(model: ir.Model) -> list[ir.Value]:
    """The outputs that may be frames or scores, as a state or a length is not."""
    states = Metadata.of(model).state.values()
    return [x for x in model.graph.outputs if x.name not in states and x.dtype and x.dtype.is_floating_point()]


def _one_of(values: list[ir.Value], name: str, key: str, what: str, advice: str = "") -> ir.Value:
    if name:
        return find(values, name, key, what)
    if len(values) != 1:
        names = [value.name for value in values]
        raise DeploykitError(f"[decode] cannot tell which {what} to take, of {names}.{advice} Name it in `{key}`.")
    return values[0]


def _size(value: ir.Value) -> int | None:
    sizes = [dim for dim in dims(value) if isinstance(dim, int)]
    return math.prod(sizes) if value.shape is not None and len(sizes) == len(value.shape) else None


def _check_fit(value: ir.Value, size: object, taker: ir.Value, whose: str) -> None:
    if isinstance(size, int) and size != _size(taker):
        raise DeploykitError(
            f"[decode] {whose} {describe(value)} has {size} values, which do not fit the joiner's {describe(taker)}. "
            "Check `time_axis`, `feed` and [shape]."
        )
