"""CTC's prefix beam search, which adds up all the alignments of a text where the best path takes one.

A beam is a prefix. It has two log-probabilities: of its alignments that end in a blank, and of those that end in its
last token. Prefixes are told apart by a 62-bit hash, so a frame's work does not grow with the text.
"""

import numpy as np
import onnx_ir as ir

from deploykit.decoding.frames import trace_back
from deploykit.decoding.interface import count_of
from deploykit.graph.build import Builder
from deploykit.graph.loops import LoopBuilder

NEVER = -1e30  # finite, since a difference of infinities is NaN
# Two polynomial hashes, whose products fit int64.
_PRIMES, _FACTORS = [2_147_483_647, 2_147_483_629], [889_516_851, 1_572_067_139]


def prefix_beam_search(outer: Builder, scores: ir.Value, blank: int | ir.Value, beams: int) -> ir.Value:
    """From log-probabilities [frames, classes] to the token that the best text gains at each frame, or the blank."""
    count, classes = count_of(outer, scores), count_of(outer, scores, 1)
    every_class, every_beam = outer.Range(0, classes, 1), np.arange(beams, dtype=np.int64)
    loop = LoopBuilder(outer)
    b = loop.body
    # At first only the empty prefix is alive.
    silent = loop.carry("silent", outer.constant([0.0] + [NEVER] * (beams - 1)), np.float32)
    speaking = loop.carry("speaking", outer.constant([NEVER] * beams), np.float32)
    last = loop.carry("last", outer.Expand(blank, [beams]), np.int64)
    key = loop.carry("key", outer.constant(np.zeros((beams, 2), np.int64)), np.int64)
    parent_key = loop.carry("parent_key", outer.constant(np.full((beams, 2), -1, np.int64)), np.int64)

    frame = b.Max(b.Gather(scores, loop.index, axis=0), NEVER)
    total = _log_add(b, silent, speaking)
    # Each prefix with each token added. Its last token counts twice only after a blank.
    repeats = b.Equal(b.Unsqueeze(last, [1]), every_class)
    before = b.Where(repeats, b.Unsqueeze(silent, [1]), b.Unsqueeze(total, [1]))
    longer = b.Reshape(b.Where(b.Equal(every_class, blank), NEVER, b.Add(before, frame)), [-1])

    # A longer prefix that is a beam already joins that beam.
    alive = b.Greater(total, NEVER / 2)
    distance = b.ReduceSum(b.Abs(b.Sub(b.Unsqueeze(parent_key, [1]), key)), [2], keepdims=0)
    is_parent = b.Cast(b.And(b.Equal(distance, 0), b.And(b.Unsqueeze(alive, [1]), alive)), to=ir.DataType.INT64)
    parent = b.ReduceSum(b.Mul(is_parent, every_beam), [1], keepdims=0)
    has_parent = b.Greater(b.ReduceSum(is_parent, [1], keepdims=0), 0)
    same_prefix = b.Where(has_parent, b.Add(b.Mul(parent, classes), last), blank)
    arriving, staying = b.Gather(longer, same_prefix), b.Add(speaking, b.Gather(frame, last))
    longer = b.ScatterElements(longer, same_prefix, [NEVER] * beams)
    now_silent, now_speaking = b.Add(total, b.Gather(frame, blank)), _log_add(b, staying, arriving)

    kept, choice = b.TopK(b.Concat(_log_add(b, now_silent, now_speaking), longer, axis=0), [beams], outputs=2)
    grows, place = b.Not(b.Less(choice, beams)), b.Max(b.Sub(choice, beams), 0)
    source = b.Where(grows, b.Div(place, classes), choice)
    token, old_key = b.Where(grows, b.Mod(place, classes), b.Gather(last, source)), b.Gather(key, source, axis=0)
    new_key = b.Mod(b.Mul(b.Add(old_key, b.Unsqueeze(b.Add(token, 1), [1])), _FACTORS), _PRIMES)
    top = b.Gather(kept, 0)  # taken off, so that long inputs lose no digits
    loop.update(silent, b.Where(grows, NEVER, b.Sub(b.Gather(now_silent, source), top)))
    loop.update(speaking, b.Sub(b.Where(grows, kept, b.Gather(now_speaking, source)), top))
    loop.update(last, token)
    loop.update(key, b.Where(b.Unsqueeze(grows, [1]), new_key, old_key))
    loop.update(parent_key, b.Where(b.Unsqueeze(grows, [1]), old_key, b.Gather(parent_key, source, axis=0)))

    # A token belongs to the frame that brought most of its probability, which need not be the first to offer it.
    moved = b.Gather(b.And(has_parent, b.Greater(arriving, _log_add(b, now_silent, staying))), source)
    sources = b.Where(b.And(moved, b.Not(grows)), b.Gather(parent, source), source)
    gains = b.Where(b.Or(moved, grows), token, blank)
    results = loop.close(count, collect=[sources, gains])
    return trace_back(outer, outer.constant(0), results[sources], count, results[gains])


def _log_add(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.Add(b.Max(x, y), b.Softplus(b.Neg(b.Abs(b.Sub(x, y)))))
