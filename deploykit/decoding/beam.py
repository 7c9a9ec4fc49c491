"""Beam search, with all beams in one batch.

Each iteration keeps the best continuations by summed log-probability. One that ends leaves its beam, and is a result,
worth that sum over `steps ** length_penalty`. The loop stops once no beam can beat the best result.
"""

import numpy as np
import onnx_ir as ir

from deploykit.decoding.decoder import Decoder
from deploykit.decoding.interface import describe, free_axes, output_tokens, size_along
from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder
from deploykit.graph.loops import LoopBuilder
from deploykit.graph.shapes import dims
from deploykit.graph.sums import compensated_add
from deploykit.recipe.decoding import Decode


def beam_search(encoder: ir.Model, step: ir.Model, decode: Decode) -> ir.Model:
    decoder = Decoder(step, decode)
    axes = [_batch_axis(decoder, state) for state in decoder.states]
    outer, batch = decoder.follow(encoder, decode.feed)
    beams, loop = decode.beams, LoopBuilder(outer)
    b = loop.body

    def filled(value: object, *shape: int) -> ir.Value:
        return outer.Expand(value, outer.Concat(batch, *([size] for size in shape), axis=0))

    token = loop.carry("token", filled(decode.start, beams), np.int64)
    # The beams start alike, so only one is alive.
    scores = loop.carry("scores", filled([0.0] + [-np.inf] * (beams - 1), beams), np.float32)
    # The best score is taken off them all and summed apart, so that long sequences lose no digits.
    base, residual = (loop.carry(name, filled(0.0, 1), np.float32) for name in ("base", "residual"))

    result, states = decoder.run_beams(loop, decoder.token_input(b, b.Transpose(token, perm=[1, 0]), beams), beams)
    logits = decoder.log_odds(b, decoder.logits(b, result, batch, beams))
    gains = b.Transpose(b.LogSoftmax(logits, axis=2), perm=[1, 0, 2])
    kept, places = b.TopK(b.Flatten(b.Add(gains, b.Unsqueeze(scores, [2])), axis=1), [beams], outputs=2)
    classes = size_along(b, logits, 2)
    parents, choice = b.Div(places, classes), b.Mod(places, classes)

    for state, axis, (carried, update) in zip(decoder.states, axes, states, strict=True):
        loop.update(carried, _reorder(b, update, parents, axis, len(dims(state))))
    ends = b.Or(b.Equal(choice, decode.end), b.Equal(loop.index, decode.max_length - 1))
    top = b.Gather(kept, [0], axis=1)
    top = b.Where(b.IsInf(top), 0.0, top)  # a row whose beams have all ended
    kept = b.Sub(kept, top)
    new_base, new_residual = compensated_add(b, base, b.Add(top, residual), np.dtype(np.float32))
    alive = b.Where(ends, -np.inf, kept)
    loop.update(base, new_base)
    loop.update(residual, new_residual)
    loop.update(token, choice)
    loop.update(scores, alive)

    penalties = (np.arange(1.0, decode.max_length + 1) ** decode.length_penalty).astype(np.float32)
    worth = b.Div(b.Where(ends, b.Add(kept, new_base), -np.inf), b.Gather(outer.constant(penalties), loop.index))
    best_worth = loop.carry("best_worth", filled(-np.inf, 1), np.float32)
    # The earlier result comes first, and so wins a tie.
    record, winner = b.TopK(b.Concat(best_worth, worth, axis=1), [1], outputs=2)
    loop.update(best_worth, record)
    slot = b.Equal(outer.Range(0, decode.max_length, 1), loop.index)

    def chosen(rows: ir.Value, indices: ir.Value) -> ir.Value:
        return b.GatherElements(rows, b.Expand(b.Unsqueeze(indices, [2]), [decode.max_length]), axis=1)

    def history(name: str, new: ir.Value, padding: object, dtype: type) -> ir.Value:
        """Keep a value of each step for each beam. Gives the variable that holds those of the best result."""
        prefixes = loop.carry(name, filled(padding, beams, decode.max_length), dtype)
        best = loop.carry(f"best_{name}", filled(padding, 1, decode.max_length), dtype)
        extended = b.Where(slot, b.Unsqueeze(new, [2]), chosen(prefixes, parents))
        loop.update(prefixes, extended)
        loop.update(best, chosen(b.Concat(best, extended, axis=1), winner))
        return best

    best, details = history("prefixes", choice, decode.end, np.int64), {}
    if decode.scores:
        gain = b.Where(b.Equal(choice, decode.end), 0.0, b.GatherElements(b.Flatten(gains, axis=1), places, axis=1))
        details["scores"] = history("gains", gain, 0.0, np.float32)
    # A sum only falls, so a beam is worth at most its sum over the largest penalty.
    hopeful = b.Cast(b.Greater(b.Div(b.Add(alive, new_base), penalties[-1]), record), to=ir.DataType.INT64)
    results = loop.close(decode.max_length, b.Greater(b.ReduceMax(hopeful, keepdims=0), 0))

    tokens = outer.Squeeze(results[best], [1])
    length = outer.ReduceSum(
        outer.Cast(outer.Not(outer.Equal(tokens, decode.end)), to=ir.DataType.INT64), [1], keepdims=0
    )
    details = {name: outer.Squeeze(results[variable], [1]) for name, variable in details.items()}
    output_tokens(outer, tokens, length, decoder.batch, decode.max_length, details)
    return encoder


def _batch_axis(decoder: Decoder, state: ir.Value) -> int | None:
    """None where all rows of the batch share the state, as they do a count of steps, or where there is one row."""
    if (axis := decoder.batch_axis(state)) is not None:
        return axis
    axes = (
        free_axes(state) if decoder.batch_name else [at for at, dim in enumerate(dims(state)) if dim == decoder.batch]
    )
    if decoder.batch == 1 or not axes:
        return None
    if len(axes) == 1:
        return axes[0]
    raise DeploykitError(
        f"[decode] state: beam search cannot tell which axis of {describe(state)} is the batch. Export the step "
        "with a batch of 1, or with one name for that axis throughout."
    )


def _reorder(b: Builder, state: ir.Value, parents: ir.Value, axis: int | None, rank: int) -> ir.Value:
    """Give each beam its parent's state. `state` is [beams, ...], and `parents` [batch, beams]."""
    if axis is None:
        return b.Gather(state, b.Gather(parents, 0), axis=0)
    shape = [0] + [-1 if at == axis else 1 for at in range(rank)]
    indices = b.Expand(b.Reshape(b.Transpose(parents, perm=[1, 0]), shape), b.Shape(state))
    return b.GatherElements(state, indices, axis=0)
