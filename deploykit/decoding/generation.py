"""One token an iteration for each row: the likeliest after an encoder, or a sampled one after a prompt."""

import numpy as np
import onnx_ir as ir

from deploykit.decoding.decoder import Decoder
from deploykit.decoding.frames import NO_TOKEN
from deploykit.decoding.interface import add_input, count_of, output_tokens, size_along
from deploykit.decoding.noise import gumbel, key_of
from deploykit.graph.build import Builder
from deploykit.graph.loops import LoopBuilder
from deploykit.recipe.decoding import Decode

PROMPT_LENGTH = "prompt_length"


def greedy(encoder: ir.Model, step: ir.Model, decode: Decode) -> ir.Model:
    decoder = Decoder(step, decode)
    b, batch = decoder.follow(encoder, decode.feed)
    loop = LoopBuilder(b)
    token = loop.carry("token", b.Expand(decode.start, batch), np.int64)
    logits = decoder.logits(loop.body, decoder.run(loop, decoder.token_input(loop.body, token)), batch)
    choice = loop.body.ArgMax(logits, axis=1, keepdims=0)
    loop.update(token, choice)
    _write(loop, decoder, logits, choice, loop.index, decode.max_length, batch, decode)
    return encoder


def sample(model: ir.Model, decode: Decode) -> ir.Model:
    """The prompt goes through the same loop, so the step's code and weights appear once."""
    decoder = Decoder(model, decode)
    composed, b = decoder.surround()
    prompt = add_input(b, "prompt", ir.DataType.INT64, [decoder.batch, PROMPT_LENGTH])
    temperature = b.Relu(add_input(b, "temperature", ir.DataType.FLOAT, []))
    key = key_of(b, add_input(b, "seed", ir.DataType.INT64, []))
    batch = size_along(b, prompt, 0)
    decoder.start_states(b, batch)
    if decoder.source.dtype == ir.DataType.INT32:
        prompt = b.Clip(prompt, -(2**31), 2**31 - 1)  # a token that is out of range must not wrap into it
    if decode.start is not None:
        prompt = b.Concat(b.Expand(decode.start, b.Concat(batch, [1], axis=0)), prompt, axis=1)
    last = b.Sub(count_of(b, prompt, 1), 1)

    loop = LoopBuilder(b)
    body = loop.body
    previous = loop.carry("token", b.Expand(0, batch), np.int64)
    prompted = body.Gather(prompt, body.Min(loop.index, last), axis=1)
    token = body.Where(body.Greater(loop.index, last), previous, prompted)
    logits = decoder.logits(body, decoder.run(loop, decoder.token_input(body, token)), batch)
    choice = _draw(body, decoder.log_odds(body, logits), decode.top_k, temperature, body.Add(key, loop.index))
    loop.update(previous, choice)
    _write(loop, decoder, logits, choice, body.Sub(loop.index, last), b.Add(last, decode.max_length), batch, decode)
    return composed


def _draw(b: Builder, logits: ir.Value, top_k: int | None, temperature: ir.Value, key: ir.Value) -> ir.Value:
    """The largest of `logits + temperature * Gumbel noise` is distributed as `softmax(logits / temperature)`.

    It needs no division, so 0 is greedy, and rounding changes a choice only where two tokens nearly tie.
    """
    rows, classes = (count_of(b, logits, axis) for axis in (0, 1))
    if top_k is None:
        tokens = b.Range(0, classes, 1)
    else:
        logits, tokens = b.TopK(logits, b.Min(size_along(b, logits, 1), [top_k]), outputs=2)
    counters = b.Add(b.Unsqueeze(b.Mul(b.Range(0, rows, 1), classes), [1]), tokens)
    best = b.ArgMax(b.Add(logits, b.Mul(temperature, gumbel(b, key, counters))), axis=1)
    return b.Squeeze(best if top_k is None else b.GatherElements(tokens, best, axis=1), [1])


def _write(
    loop: LoopBuilder,
    decoder: Decoder,
    logits: ir.Value,
    choice: ir.Value,
    position: ir.Value,
    iterations: int | ir.Value,
    batch: ir.Value,
    decode: Decode,
) -> None:
    """Close the loop, writing each row's choice at `position` until it chooses `end`, and add the outputs."""
    b, body = loop.outer, loop.body
    end = NO_TOKEN if decode.end is None else decode.end
    shape = b.Concat(batch, [decode.max_length], axis=0)
    tokens = loop.carry("tokens", b.Expand(end, shape), np.int64)
    length = loop.carry("length", b.Expand(0, batch), np.int64)
    # A row that has ended falls behind the position, and in a prompt the position is negative.
    grows = body.And(body.Equal(length, position), body.Not(body.Equal(choice, end)))
    slot = body.And(body.Unsqueeze(grows, [1]), body.Equal(b.Range(0, decode.max_length, 1), position))
    longer = body.Add(length, body.Cast(grows, to=ir.DataType.INT64))
    loop.update(tokens, body.Where(slot, body.Unsqueeze(choice, [1]), tokens))
    loop.update(length, longer)
    if decode.scores:
        scores = loop.carry("scores", b.Expand(0.0, shape), np.float32)
        every = body.LogSoftmax(decoder.log_odds(body, logits), axis=1)
        loop.update(scores, body.Where(slot, body.GatherElements(every, body.Unsqueeze(choice, [1]), axis=1), scores))
    results = loop.close(iterations, body.Greater(body.ReduceMax(longer, keepdims=0), position))
    details = {"scores": results[scores]} if decode.scores else {}
    output_tokens(b, results[tokens], results[length], decoder.batch, decode.max_length, details)
