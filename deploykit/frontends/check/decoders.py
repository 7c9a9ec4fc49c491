"""Hold a decoder's step or joiner to its source on what the encoder makes of real samples."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from deploykit.decoding.transducer import encoded_frames, joiner_names
from deploykit.errors import DeploykitError
from deploykit.frontends.check.judge import Trial
from deploykit.frontends.check.source_check import ExportCheck
from deploykit.graph.reference import Reference
from deploykit.recipe.decoding import Decode
from deploykit.samples import Arrays, Samples

_MOST_SAMPLES, _MOST_STEPS, _MOST_FRAMES = 8, 16, 64


class PartCheck(ExportCheck):
    def on_encoded(self, encoder: ir.Model, samples: Samples, decode: Decode) -> None:
        judge, reference = self._judge(self._model), Reference(encoder)
        with self._leaving_the_source_as_it_was():
            for sample in samples.spread(_MOST_SAMPLES):
                own = {tensor.name: sample.arrays[tensor.name] for tensor in reference.interface.inputs}
                try:
                    known = own | reference.run_sample(own)
                except DeploykitError:  # the encoder's own check tells of a sample that it does not take
                    continue
                if decode.step:
                    calls = list(self._greedy_calls(known, decode))
                else:
                    calls = list(self._joiner_calls(known[str(encoded_frames(encoder, decode).name)], decode))
                where = f" in the {'step' if decode.step else 'joiner'}, on {sample.place}"
                self._hold(judge, Trial(where, calls), self._as_stream)

    def _greedy_calls(self, known: Arrays, decode: Decode) -> Iterator[Arrays]:
        """The source picks the tokens."""
        call = {name: known[source] for name, source in decode.feed.items()}
        shapes = [zip(x.shape, call[x.name].shape, strict=False) for x in self._data if x.name in call]
        sizes = {dim: size for shape in shapes for dim, size in shape}
        for x in self._data:
            shape = [dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in x.shape]
            call.setdefault(x.name, np.zeros(shape, x.dtype))
        tokens = np.array(decode.start)
        for _ in range(min(decode.max_length, _MOST_STEPS)):
            yield (call := call | {decode.token: _as_input(tokens, call[decode.token])})
            results = self._original.results([call])
            if not results or ((tokens := results[0][decode.logits].argmax(-1)) == decode.end).all():
                return
            call = call | {name: results[0][output] for name, output in decode.state.items()}

    def _joiner_calls(self, encoded: np.ndarray, decode: Decode) -> Iterator[Arrays]:
        """Frames of the first row, each with the prediction that the joiner was probed with."""
        usual = self.probes[0].feeds
        name, _ = joiner_names(usual, decode)
        frames = np.moveaxis(encoded, decode.time_axis, 0)
        for frame in frames[:: len(frames) // _MOST_FRAMES + 1]:
            yield usual | {name: np.resize(frame, usual[name].shape)}


def _as_input(tokens: np.ndarray, like: np.ndarray) -> np.ndarray:
    if like.dtype.kind == "f" and like.ndim > 1 and like.shape[-1] > 1:  # one-hot
        return (np.resize(tokens, like.shape[:-1])[..., None] == np.arange(like.shape[-1])).astype(like.dtype)
    return np.resize(tokens, like.shape).astype(like.dtype)
