"""DFT, STFT and mel filters."""

import numpy as np

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.fft import FORWARD, INVERSE, fft, inverse_real_fft, real_fft
from deploykit.compiler.walk import Node, dtype_name, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic.dims import product


def _transform(emit: Emitter, x: LazyTensor, length: int, inverse: bool, onesided: bool) -> LazyTensor:
    """Of `[..., points, 1 or 2]`, real or complex, which is cut or padded to the points that `length` needs."""
    *outer, points, parts = x.shape
    rows, half = x.reshape([product(outer), points, parts]).move_axis(2, 1), length // 2 + 1
    if inverse and onesided:
        result = inverse_real_fft(emit, rows.pad_axis(2, half).pad_axis(1, 2), length)
        result = result.reshape([result.shape[0], 1, length])
    elif onesided and parts == 1:
        result = real_fft(emit, rows.pad_axis(2, length).pick(1, 0))
    else:
        result = fft(emit, rows.pad_axis(2, length).pad_axis(1, 2), INVERSE if inverse else FORWARD)
        result = result.slice(2, 0, half if onesided else length)
    result = result.map(lambda value: value * (1 / length)) if inverse else result
    return result.move_axis(1, 2).reshape([*outer, result.shape[2], result.shape[1]])


def _fixed_length(x: LazyTensor, length: object) -> int:
    if not isinstance(length, int) or length < 1 or x.dtype != "float32":
        raise DeploykitError("it needs float32 data and a fixed transform length")
    return length


@operator("DFT")
def dft(node: Node) -> LazyTensor:
    inverse, onesided = node.attribute("inverse"), node.attribute("onesided")
    axis = node.axis(node[0].rank, (node.numbers("axis", 2) or [-2])[0])
    x = node[0].move_axis(axis, -2)
    (length,) = node.sizes("dft_length", 1) or [2 * (x.shape[-2] - 1) if inverse and onesided else x.shape[-2]]
    return _transform(node.emit, x, _fixed_length(x, length), inverse, onesided).move_axis(-2, axis)


@operator("STFT")
def stft(node: Node) -> LazyTensor:
    x, window, (hop,) = node.emit.computed(node[0]), node.optional(2), node.numbers("frame_step", 1) or [1]
    x = x.reshape([*x.shape, 1]) if x.rank == 2 else x
    batch, samples, parts = x.shape
    length = _fixed_length(x, (node.sizes("frame_length", 3) or [window.size if window else samples])[0])
    node.emit.require(samples - length, "its signal is shorter than a frame")
    shape = [batch, node.extent((samples - length) // hop + 1), length, parts]
    frames = LazyTensor.of(shape, lambda i: x.at([i[0], i[1] * hop + i[2], i[3]]))
    if window:
        frames = combine(node.emit, lambda a, b: a * b, frames, window.reshape([window.size, 1]))
    return _transform(node.emit, frames, length, inverse=False, onesided=node.attribute("onesided"))


@operator("MelWeightMatrix")
def mel_weights(node: Node) -> LazyTensor:
    if not all(x.is_constant for x in node.inputs):
        raise DeploykitError("its inputs must be constant")
    bands, length, rate, *ends = (x.numpy().item() for x in node.inputs)
    lowest, highest = 2595 * np.log10(1 + np.array(ends) / 700)
    hertz = 700 * (10 ** (np.linspace(lowest, highest, bands + 2, endpoint=False) / 2595) - 1)
    edges, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    widths = np.maximum(np.where(bins < peak, peak - left, right - peak), 1)
    weights = np.maximum(1 - np.abs(bins - peak) / widths, 0)
    return LazyTensor.constant(weights.astype(dtype_name(node.attribute("output_datatype"))))
