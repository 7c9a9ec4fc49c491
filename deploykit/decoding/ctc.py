"""CTC: the best path, which is each frame's likeliest class without repeats and blanks, or a prefix beam search."""

import numpy as np
import onnx_ir as ir

from deploykit.decoding.frames import NO_TOKEN, FoundTokens, Frames, at_tokens, checked_blank
from deploykit.decoding.interface import count_of, find
from deploykit.decoding.prefixes import prefix_beam_search
from deploykit.graph.build import PAST_END, Builder
from deploykit.recipe.decoding import Decode


def ctc(model: ir.Model, decode: Decode) -> ir.Model:
    logits = find(model.graph.outputs, decode.logits, "logits", "output of the model")
    frames = Frames(model, logits, decode)
    blank: int | ir.Value = decode.blank
    if isinstance(frames.features, int):
        blank = checked_blank(decode.blank, frames.features, logits)
    elif decode.blank < 0:
        blank = frames.b.Add(count_of(frames.b, logits, frames.feature_axis), blank)
    # A softmax keeps the order of the classes, and there may be thousands.
    skipped = frames.skip("Softmax" if decode.probabilities else "LogSoftmax")

    def log_probabilities(b: Builder, scores: ir.Value) -> ir.Value:
        return b.LogSoftmax(b.Log(scores) if decode.probabilities and not skipped else scores, axis=1)

    def best_path(b: Builder, row: ir.Value) -> ir.Value:
        """A repeat may span two calls of a stream."""
        best, previous = b.ArgMax(row, axis=1, keepdims=0), frames.carry("previous", np.array([NO_TOKEN], np.int64))
        chain = b.Concat(previous, best, axis=0)
        frames.hand_on(previous, b.Slice(chain, [-1], [PAST_END]))
        return b.Where(b.Equal(best, b.Slice(chain, [0], [-1])), blank, best)

    def search(b: Builder, row: ir.Value) -> FoundTokens:
        # Each frame's new token, or the blank.
        if "beams" in decode.model_fields_set:
            path = prefix_beam_search(b, log_probabilities(b, row), blank, decode.beams)
        else:
            path = best_path(b, row)
        places = b.Squeeze(b.NonZero(b.Not(b.Equal(path, blank))), [0])
        tokens = b.Gather(path, places)
        return FoundTokens(tokens, places, at_tokens(b, log_probabilities(b, b.Gather(row, places, axis=0)), tokens))

    return frames.decode(search, blank)
