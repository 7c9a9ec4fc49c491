"""A linear-chain conditional random field: the Viterbi path, and each tag's marginal probability."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.decoding.frames import NO_TOKEN, FoundTokens, Frames, at_tokens, backwards, trace_back
from deploykit.decoding.interface import count_of, describe, find
from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder
from deploykit.graph.loops import LoopBuilder
from deploykit.recipe.decoding import Decode

# Gives the array that a key of the table names.
Lookup = Callable[[str], np.ndarray]
FORBIDDEN = -1e9  # stands in for minus infinity, whose differences are NaN


class Chain(NamedTuple):
    start: np.ndarray
    transitions: np.ndarray  # [from, to]
    end: np.ndarray


def crf(model: ir.Model, decode: Decode, lookup: Lookup) -> ir.Model:
    emissions = find(model.graph.outputs, decode.logits, "logits", "output of the model")
    frames = Frames(model, emissions, decode)
    chain = _chain(decode, lookup, frames.features, emissions)

    def search(b: Builder, row: ir.Value) -> FoundTokens:
        tags = _viterbi(b, row, chain)
        return FoundTokens(tags, scores=at_tokens(b, _marginals(b, row, chain), tags))

    return frames.decode(search, NO_TOKEN)


def _chain(decode: Decode, lookup: Lookup, classes: object, emissions: ir.Value) -> Chain:
    """The tags for the start and the end have rows in the matrix. They may have emissions too, or else come last."""
    matrix = np.asarray(lookup("transitions"))
    matrix = matrix.T if decode.transposed else matrix
    size = len(matrix) if matrix.ndim else 0
    tags, special = classes if isinstance(classes, int) else size, {decode.start, decode.end} - {None}
    if matrix.shape != (size, size) or size < tags or not set(range(tags, size)) <= special:
        raise DeploykitError(
            f"[decode] transitions has shape {list(matrix.shape)}, but {describe(emissions)} scores {tags} tags. "
            "Give a square matrix of that size, or name its further tags as `start` and `end`."
        )

    def edge(key: str, tag: int | None, by_tag: np.ndarray) -> np.ndarray:
        if tag is not None and tag >= size:
            raise DeploykitError(f"[decode] {key} is {tag}, but the transitions have only the tags 0 to {size - 1}.")
        if getattr(decode, f"{key}_scores") is None:
            return np.zeros(tags) if tag is None else by_tag[tag, :tags]
        if (scores := np.asarray(lookup(f"{key}_scores"))).size != tags:
            raise DeploykitError(f"[decode] {key}_scores has shape {list(scores.shape)}, and not one score a tag.")
        return scores.ravel()

    parts = edge("start", decode.start, matrix), matrix[:tags, :tags], edge("end", decode.end, matrix.T)
    return Chain(*(np.maximum(part, FORBIDDEN).astype(np.float32) for part in parts))


def _viterbi(outer: Builder, row: ir.Value, chain: Chain) -> ir.Value:
    count, loop = count_of(outer, row), LoopBuilder(outer)
    b = loop.body
    # Each tag's best score on arrival at this frame, the tag that it came from, and its score with the emission.
    arriving = loop.carry("arriving", outer.constant(chain.start), np.float32)
    origins = loop.carry("origins", outer.constant(np.zeros(len(chain.start), np.int64)), np.int64)
    best = loop.carry("best", outer.constant(chain.start), np.float32)
    here = b.Add(arriving, b.Gather(row, loop.index, axis=0))
    here = b.Sub(here, b.Max(b.ReduceMax(here), FORBIDDEN))  # so that long inputs lose no digits
    onward = b.Add(here, outer.constant(chain.transitions.T, "transitions"))
    sources = b.ArgMax(onward, axis=1, keepdims=0)
    loop.update(arriving, at_tokens(b, onward, sources))
    loop.update(origins, sources)
    loop.update(best, here)
    came_from = b.Identity(origins)
    results = loop.close(count, collect=[came_from])
    last = outer.ArgMax(outer.Add(results[best], chain.end), keepdims=0)
    return trace_back(outer, last, results[came_from], count)


def _marginals(b: Builder, row: ir.Value, chain: Chain) -> ir.Value:
    """Log-probabilities [frames, tags], by the forward-backward algorithm."""
    count = count_of(b, row)
    forward = _arrivals(b, row, chain.start, chain.transitions)
    backward = backwards(b, _arrivals(b, backwards(b, row, count), chain.end, chain.transitions.T), count)
    return b.LogSoftmax(b.Add(b.Add(forward, row), backward), axis=1)


def _arrivals(outer: Builder, row: ir.Value, start: np.ndarray, transitions: np.ndarray) -> ir.Value:
    """The log of the sum over all paths to each tag of each frame, less a constant for each frame."""
    loop = LoopBuilder(outer)
    b, arriving = loop.body, loop.carry("arriving", outer.constant(start), np.float32)
    here = b.LogSoftmax(b.Add(arriving, b.Gather(row, loop.index, axis=0)), axis=0)
    onward = b.Add(here, outer.constant(transitions.T, "transitions"))
    # Unlike ReduceLogSumExp, these are written alike in every opset.
    likeliest = b.ArgMax(onward, axis=1, keepdims=0)
    loop.update(arriving, at_tokens(b, b.Sub(onward, b.LogSoftmax(onward, axis=1)), likeliest))
    collected = b.Identity(arriving)
    stacked = loop.close(count_of(outer, row), collect=[collected])[collected]
    return outer.Reshape(stacked, [-1, len(start)])  # ONNX Runtime gives no iterations no width
