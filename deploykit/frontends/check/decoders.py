"""Hold a decoder's parts to their sources, on the calls that greedy decoding of real samples makes of them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import onnx_ir as ir

from deploykit.decoding.transducer import (
    encoded_frames,
    first_context,
    joiner_names,
    joiner_scores,
    max_symbols_of,
    prediction_of,
    token_name,
)
from deploykit.errors import DeploykitError
from deploykit.frontends.check.judge import Judge, Trial
from deploykit.frontends.check.source_check import ExportCheck
from deploykit.frontends.probes import CannotRun
from deploykit.graph.reference import Reference, Run
from deploykit.recipe.decoding import Decode
from deploykit.samples import Arrays, Samples, Tensor

_MOST_SAMPLES = 8
_MOST_CALLS = 1024  # of the step or the joiner, for one sample


class PartCheck(ExportCheck):
    @property
    def inputs(self) -> Sequence[Tensor]:
        """Without the states that it carries from call to call."""
        return self._data

    def listening(self, calls: list[Arrays]) -> Run:
        """The source at the start of a stream, which adds each call that it gets to the list."""
        run = self._original.stream()

        def noted(call: Arrays) -> Arrays:
            calls.append(call)
            try:
                return run(call)
            except Exception as cause:  # the source is the user's code
                raise CannotRun(str(cause)) from cause

        return noted

    def on_calls(self, calls: list[Arrays], where: str) -> None:
        with self._leaving_the_source_as_it_was():
            if not self._hold(self._own_judge, Trial(where, calls), self._as_stream) and calls:
                self.notes.append(f"the source could not be run{where}")

    @cached_property
    def _own_judge(self) -> Judge:
        return self._judge(self.model)


def check_parts(parts: Sequence[PartCheck], encoder: ir.Model, samples: Samples, decode: Decode) -> None:
    """`parts` are in the order of `decode.parts`. The sources pick the tokens."""
    reference = Reference(encoder)
    for sample in samples.spread(_MOST_SAMPLES):
        own = {tensor.name: sample.arrays[tensor.name] for tensor in reference.interface.inputs}
        try:
            known = own | reference.run_sample(own)
        except DeploykitError:  # the encoder's own check tells of a sample that it does not take
            continue
        if decode.step:
            calls = [_step_calls(parts[0], known, decode)]
        else:
            calls = _transducer_calls(parts[0], parts[1], encoder, known, decode)
        for key, part, its_calls in zip(decode.parts, parts, calls, strict=True):
            part.on_calls(its_calls, f" in the {key}, on {sample.place}")


def _step_calls(step: PartCheck, known: Arrays, decode: Decode) -> list[Arrays]:
    call = {name: known[source] for name, source in decode.feed.items()}
    shapes = [zip(x.shape, call[x.name].shape, strict=False) for x in step.inputs if x.name in call]
    sizes = {dim: size for shape in shapes for dim, size in shape}
    for x in step.inputs:
        shape = [dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in x.shape]
        call.setdefault(x.name, np.zeros(shape, x.dtype))
    calls: list[Arrays] = []
    run, tokens, ended = step.listening(calls), np.array(decode.start), np.array(False)
    with suppress(CannotRun):
        while len(calls) < min(decode.max_length, _MOST_CALLS) and not ended.all():
            results = run(call | {decode.token: _as_input(tokens, call[decode.token])})
            call |= {name: results[output] for name, output in decode.state.items()}
            tokens = results[decode.logits].argmax(-1)
            ended = ended | (tokens == decode.end)
    return calls


def _transducer_calls(
    predictor: PartCheck, joiner: PartCheck, encoder: ir.Model, known: Arrays, decode: Decode
) -> list[list[Arrays]]:
    """Those of the predictor and of the joiner, for the first row."""
    frames = np.moveaxis(known[str(encoded_frames(encoder, decode).name)], decode.time_axis, 0)
    token = token_name([x.name for x in predictor.inputs], decode)
    tokens, pair = predictor.probes[0].feeds[token], joiner.probes[0].feeds
    frame_input, prediction_input = joiner_names(pair, decode)
    prediction, scores = str(prediction_of(predictor.model, decode).name), str(joiner_scores(joiner.model, decode).name)
    blank = decode.blank % joiner.probes[0].results[scores].size
    context = first_context(predictor.model, tokens.size, blank, decode)

    calls: list[list[Arrays]] = [[], []]
    predict, join = predictor.listening(calls[0]), joiner.listening(calls[1])
    with suppress(CannotRun):
        predicted = predict({token: _like(context, tokens)})[prediction]
        for frame in frames:
            for _ in range(min(max_symbols_of(predictor.model, decode), _MOST_CALLS - len(calls[1]))):
                given = {frame_input: frame, prediction_input: predicted}
                choice = join({name: _like(x, pair[name]) for name, x in given.items()})[scores].argmax()
                if choice in (blank, decode.unknown):
                    break
                context = np.append(context[1:], choice)
                predicted = predict({token: _like(context, tokens)})[prediction]
    return calls


def _as_input(tokens: np.ndarray, like: np.ndarray) -> np.ndarray:
    if like.dtype.kind == "f" and like.ndim > 1 and like.shape[-1] > 1:  # one-hot
        return (np.resize(tokens, like.shape[:-1])[..., None] == np.arange(like.shape[-1])).astype(like.dtype)
    return _like(tokens, like)


def _like(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.resize(values, like.shape).astype(like.dtype)
