"""DFT and STFT. A long transform is factored into short ones, and a short one is a product with a constant matrix."""

import math

import numpy as np

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.tensor import Tensor, concatenate, stack
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.product import Multiplier
from deploykit.compiler.walk import Node, dtype_name, operator
from deploykit.errors import DeploykitError
from deploykit.formats import Matrix, StoredWeight
from deploykit.symbolic.dims import product

LONGEST_DIRECT = 32
LONGEST_PRIME = 2048
NO_INPUT = -1  # the basis is ours, and not a weight of the model


def _phases(rows: int, columns: int, period: int, sign: int) -> np.ndarray:
    return np.exp(sign * 2j * np.pi * np.outer(range(rows), range(columns)) / period)


def _fourier(emit: Emitter, x: Tensor, length: int, sign: int) -> Tensor:
    """`x` is `[..., length, 1 or 2]`, real or complex. The result is complex."""
    *outer, _, parts = x.shape
    short = max(f for f in range(1, math.isqrt(length) + 1) if length % f == 0)
    if length > LONGEST_DIRECT and short > 1:  # Cooley and Tukey's split
        long, last = length // short, len(outer)
        columns = _fourier(emit, x.reshape([*outer, long, short, parts]).move_axis(last, last + 1), long, sign)
        turn = _phases(short, long, length, sign)
        operands = (
            columns.pick(last + 2, 0),
            columns.pick(last + 2, 1),
            *(Tensor.constant(part.astype(np.float32)) for part in (turn.real, turn.imag)),
        )
        real = combine(emit, lambda a, b, c, d: a * c - b * d, *operands)
        imaginary = combine(emit, lambda a, b, c, d: a * d + b * c, *operands)
        rows = _fourier(emit, stack([real, imaginary], last + 2).move_axis(last, last + 1), short, sign)
        return rows.move_axis(last, last + 1).reshape([*outer, length, 2])
    if length > LONGEST_PRIME:
        raise DeploykitError(f"its length has the prime factor {length}, and the limit is {LONGEST_PRIME}")
    turn = _phases(length, length, length, sign)
    blocks = np.array([[turn.real, -turn.imag], [turn.imag, turn.real]], np.float32)
    basis = blocks[:, : 1 if parts == 1 else 2].transpose(2, 0, 3, 1).reshape(1, 2 * length, -1)
    positions, bias = np.arange(basis.size).reshape(basis.shape), np.zeros(basis.shape[:2], np.float32)
    multiply = Multiplier(emit, Matrix(emit.node, NO_INPUT, StoredWeight(basis), positions, bias))
    return multiply(x.reshape([product(outer), length * parts])).reshape([*outer, length, 2])


def _fixed_length(x: Tensor, length: object) -> int:
    if not isinstance(length, int) or x.dtype != "float32":
        raise DeploykitError("it needs float32 data and a fixed transform length")
    return length


@operator("DFT")
def dft(node: Node) -> Tensor:
    inverse, onesided = node.attribute("inverse"), node.attribute("onesided")
    axis = node.axis(node[0].rank, (node.numbers("axis", 2) or [-2])[0])
    x = node[0].move_axis(axis, -2)
    last, given = x.rank - 2, x.shape[-2]
    (stated,) = node.sizes("dft_length", 1) or [2 * (given - 1) if inverse and onesided else given]
    length = _fixed_length(x, stated)
    half = length // 2 + 1
    if inverse and onesided:  # the missing half of a real signal's spectrum mirrors the given one
        x = node.emit.computed(x.pad_axis(last, half).pad_axis(-1, 2))
        mirrored = x.slice(last, length - half, length - half, -1)
        x = concatenate(
            [x, combine(node.emit, lambda a, b: a * b, mirrored, Tensor.constant(np.array([1, -1], np.float32)))], last
        )
    result = _fourier(node.emit, x.pad_axis(last, length), length, 1 if inverse else -1)
    if onesided:
        result = result.slice(last + 1, 0, 1) if inverse else result.slice(last, 0, half)
    return (result.map(lambda value: value / length) if inverse else result).move_axis(-2, axis)


@operator("STFT")
def stft(node: Node) -> Tensor:
    x, window, (hop,) = node.emit.computed(node[0]), node.optional(2), node.numbers("frame_step", 1) or [1]
    x = x.reshape([*x.shape, 1]) if x.rank == 2 else x
    batch, samples, parts = x.shape
    length = _fixed_length(x, (node.sizes("frame_length", 3) or [window.size if window else samples])[0])
    node.emit.require(samples - length, "its signal is shorter than a frame")
    shape = [batch, node.extent((samples - length) // hop + 1), length, parts]
    frames = Tensor.of(shape, lambda i: x.at([i[0], i[1] * hop + i[2], i[3]]))
    if window:
        frames = combine(node.emit, lambda a, b: a * b, frames, window.reshape([window.size, 1]))
    result = _fourier(node.emit, frames, length, -1)
    return result.slice(2, 0, length // 2 + 1) if node.attribute("onesided") else result


@operator("MelWeightMatrix")
def mel_weights(node: Node) -> Tensor:
    if not all(x.is_constant for x in node.inputs):
        raise DeploykitError("its inputs must be constant")
    bands, length, rate, *ends = (x.numpy().item() for x in node.inputs)
    lowest, highest = 2595 * np.log10(1 + np.array(ends) / 700)
    hertz = 700 * (10 ** (np.linspace(lowest, highest, bands + 2, endpoint=False) / 2595) - 1)
    edges, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    widths = np.maximum(np.where(bins < peak, peak - left, right - peak), 1)
    weights = np.maximum(1 - np.abs(bins - peak) / widths, 0)
    return Tensor.constant(weights.astype(dtype_name(node.attribute("output_datatype"))))
