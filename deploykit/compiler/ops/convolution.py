"""Convolutions, in any number of dimensions. Each takes one of four kernels:

- a stencil, where an output reads one channel: depthwise layers, and first layers with a small window;
- a product over the taps, where pixels have enough channels: each pixel is quantized once, for all windows;
- a product over patches (im2col), where they have few, or where windows do not overlap. Symmetric filters take
  half of each patch;
- a plain reduction, where the weights are not constant.

A transposed convolution is a plain one that computes `stride` outputs at each position.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.expr import Const, Expr, guard
from deploykit.compiler.ir.tensor import LazyTensor, Shape
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.fourier_basis import fourier_product
from deploykit.compiler.ops.linear import Arrangement, grouped_matrices
from deploykit.compiler.ops.product import GroupedProduct, multiply
from deploykit.compiler.ops.stencil import Stencil
from deploykit.compiler.ops.symmetric_filters import folded, halved_filters
from deploykit.compiler.ops.windows import WindowAxis, padded, patches, stated_geometry, window_of
from deploykit.compiler.walk import Node, operator
from deploykit.formats import Matrix
from deploykit.symbolic.dims import Dim, ceil_div, high, product

# With fewer channels, rescaling each tap's sums costs more than quantizing each patch.
FEWEST_CHANNELS_PER_TAP = 16
MOST_TAPS_OF_A_FIRST_LAYER, FEWEST_CHANNELS_OF_A_STENCIL = 25, 4


def _correlate(
    node: Node,
    x: LazyTensor,
    window: Sequence[WindowAxis],
    arrange: Arrangement,
    weights: LazyTensor | None,
    bias: LazyTensor | None,
) -> LazyTensor:
    """`[batch, *outputs, groups * units]`. `arrange` makes the weights `[groups, units, taps, inputs]`.

    `weights` stands in for input 1 where the node does not use that as it is.
    """
    emit, arranged = node.emit, arrange(weights or node[1])
    groups, units, taps, inputs = map(high, arranged.shape)
    image = emit.fitted(x.move_axis(1, -1), [x.shape[0], *x.shape[2:], groups * inputs])
    bias = bias and emit.fitted(bias, [groups * units])
    places = [image.shape[0], *(axis.outputs for axis in window)]
    one_channel_each = inputs == 1 and (groups > 1 or (len(window) > 1 and taps <= MOST_TAPS_OF_A_FIRST_LAYER))
    if one_channel_each and max(groups, units) >= FEWEST_CHANNELS_OF_A_STENCIL and taps > 1:
        return _depthwise(emit, image, window, arranged.reshape([groups, units, taps]), bias)

    offsets = bias.numpy() if bias and bias.is_constant else 0
    is_layer = not weights and not one_channel_each and image.size != 0
    matrices = grouped_matrices(node, 1, arrange, offsets) if is_layer else []
    if not matrices:
        views = patches(emit, image, window).reshape([*places, taps, groups, inputs])
        return _plus(emit, _as_reduction(emit, views, arranged).reshape([*places, groups * units]), bias)
    channels = groups * inputs // len(matrices)
    windows_overlap = any(high(axis.span(1)) > axis.stride for axis in window)
    if windows_overlap and channels >= FEWEST_CHANNELS_PER_TAP and all(_taps_share_scales(m, taps) for m in matrices):
        result = GroupedProduct(emit, [replace(matrix, taps=taps) for matrix in matrices], places).over(image, window)
    else:
        views = patches(emit, image, window).reshape([product(places), taps, len(matrices), channels])
        rows = views.move_axis(2, 1).reshape([product(places), len(matrices), taps * channels])
        if groups * inputs == 1 and (halves := halved_filters(matrices[0])):
            matrices, rows = halves, folded(rows.pick(1, 0), halves)
        result = multiply(emit, matrices, rows).reshape([*places, groups * units])
    return result if bias and bias.is_constant else _plus(emit, result, bias)


def _taps_share_scales(matrix: Matrix, taps: int) -> bool:
    """Whether a pixel can be quantized once for all taps. Otherwise each patch is."""
    if matrix.weight.grid is None:
        return True
    by_tap = matrix.scales()[1].reshape(taps, -1)
    return bool(((by_tap == by_tap.max(0)) | (by_tap == 0)).all())


def _plus(emit: Emitter, x: LazyTensor, bias: LazyTensor | None) -> LazyTensor:
    return combine(emit, lambda a, b: a + b, x, bias) if bias else x


def _depthwise(
    emit: Emitter, image: LazyTensor, window: Sequence[WindowAxis], weights: LazyTensor, bias: LazyTensor | None
) -> LazyTensor:
    """`weights` is `[groups, units, taps]`. Vectors run along the groups, unless each has more units than that."""
    groups, units, _ = map(high, weights.shape)
    order = [0, 1] if units > groups else [1, 0]
    outer = image.rank - 1

    def ordered(x: LazyTensor) -> LazyTensor:
        """Its last two axes are groups and units. This is its own inverse."""
        return x.transpose([*range(x.rank - 2), *(x.rank - 2 + axis for axis in order)])

    image = emit.vectors(image) if groups >= units else emit.plain(image)
    image = image.reshape([*image.shape, 1]).broadcast([*image.shape, units])
    weights = weights.move_axis(2, 0).reshape([*(axis.taps for axis in window), groups, units])
    bias = bias and emit.dense(ordered(bias.reshape([groups, units])))
    result = Stencil(emit, ordered(image), window, "add", emit.dense(ordered(weights)), bias).run()
    return ordered(result).reshape([*result.shape[:outer], groups * units])


def _as_reduction(emit: Emitter, x: LazyTensor, weights: LazyTensor) -> LazyTensor:
    weights = emit.dense(weights.transpose([2, 3, 0, 1]))
    taps, inputs, groups, units = weights.shape

    def term(index: Shape) -> Expr:
        *place, group, unit, tap, channel = index
        return x.at([*place, tap, group, channel]) * weights.at([tap, channel, group, unit])

    terms = LazyTensor.of([*x.shape[:-3], groups, units, taps, inputs], term)
    return emit.reduce("add", terms, [terms.rank - 2, terms.rank - 1])


def convolve(
    node: Node, x: LazyTensor, weights: LazyTensor | None = None, bias: LazyTensor | None = None
) -> LazyTensor:
    outputs, inputs, *kernel = (weights or node[1]).shape
    groups = node.attribute("group")

    def arrange(w: LazyTensor) -> LazyTensor:
        return w.move_axis(1, -1).reshape([groups, outputs // groups, product(kernel), inputs])

    return _correlate(node, x, window_of(node, kernel), arrange, weights, bias).move_axis(-1, 1)


@operator("Conv")
def conv(node: Node) -> LazyTensor:
    return convolve(node, node[0], bias=node.optional(2))


class _TransposedAxis(NamedTuple):
    """Output `stride * m + phase` reads inputs m, m - 1 and so on, so it is one unit of a plain window at m."""

    taps: int
    stride: int
    dilation: int
    window: WindowAxis
    start: Dim  # of the wanted outputs, among those that the plain window gives
    length: Dim

    def source(self, phase: Dim, tap: Dim) -> tuple[Dim, list[Dim]]:
        """The weights' own tap that meets a tap of the plain window, and margins that are negative if none does."""
        offset = (self.window.taps - 1 - tap) * self.window.dilation * self.stride + phase
        own = offset // self.dilation
        return own, [-(offset % self.dilation), self.taps - 1 - own]


def _transposed_axes(node: Node, kernel: Sequence[Dim]) -> list[_TransposedAxis]:
    axes = []
    for n, axis in zip(node[0].shape[2:], stated_geometry(node, kernel), strict=True):
        taps, stride, dilation, reach = axis.taps, axis.stride, axis.dilation, axis.span - 1
        start, length = axis.transposed(n)
        first, spacing = start // stride, dilation if stride == 1 else 1
        positions = node.extent(ceil_div(start + length, stride) - first)
        window = WindowAxis(reach // stride // spacing + 1, 1, spacing, reach // stride - first, positions)
        axes.append(_TransposedAxis(taps, stride, dilation, window, start - first * stride, node.extent(length)))
    return axes


def _inverse_stft(node: Node, axes: Sequence[_TransposedAxis], bias: LazyTensor | None) -> LazyTensor | None:
    """`[batch, positions, phases]` by an FFT and overlap-add, if the weights of the one output are a Fourier basis."""
    emit, (axis, *others), weight = node.emit, axes, node.weight(1)
    if others or axis.dilation > 1 or axis.stride == 1 or weight is None:
        return None
    x, hop, window = node[0].move_axis(1, -1), axis.stride, axis.window
    x = emit.fitted(x, [*x.shape[:2], len(weight.values)])
    if not (frames := fourier_product(emit, x.reshape([product(x.shape[:2]), x.shape[2]]), weight.values[:, 0].T)):
        return None
    frames = frames.reshape([*x.shape[:2], axis.taps])
    frames = padded(emit.copy(frames.pad_axis(2, window.taps * hop)) if axis.taps % hop else frames, [window])

    def term(index: Shape) -> Expr:
        batch, position, phase, tap = index
        return frames.at([batch, position + tap, (window.taps - 1 - tap) * hop + phase])

    result = emit.allocate([x.shape[0], window.outputs, hop], "float32")
    emit.fold(result, "add", LazyTensor.of([*result.shape, window.taps], term))
    return _plus(emit, result, bias)


@operator("ConvTranspose")
def conv_transpose(node: Node) -> LazyTensor:
    x, (channels, units, *kernel), groups = node[0], node[1].shape, node.attribute("group")
    axes, rank, inputs = _transposed_axes(node, kernel), len(kernel), channels // groups
    window, phases = [axis.window for axis in axes], [axis.stride for axis in axes]
    taps = [axis.taps for axis in window]

    def arrange(w: LazyTensor) -> LazyTensor:
        def element(index: Shape) -> Expr:
            group, *phase, unit = index[: rank + 2]
            *tap, channel = index[rank + 2 :]
            sources = [axis.source(p, k) for axis, p, k in zip(axes, phase, tap, strict=True)]
            weight = w.at([group * inputs + channel, unit, *(own for own, _ in sources)])
            return guard([margin for _, margins in sources for margin in margins], weight, Const(0, w.dtype))

        spread = LazyTensor.of([groups, *phases, units, *taps, inputs], element)
        return spread.reshape([groups, product(phases) * units, product(taps), inputs])

    if bias := node.optional(2):
        bias = bias.reshape([groups, 1, units]).broadcast([groups, product(phases), units])
        bias = bias.reshape([bias.size])
    overlapped = _inverse_stft(node, axes, bias) if groups == units == 1 else None
    result = overlapped or _correlate(node, x, window, arrange, None, bias)
    # [batch, *positions, groups, *phases, units], with each phase then moved behind its position.
    result = result.reshape([*result.shape[:-1], groups, *phases, units])
    interleaved = [axis for place in range(1, rank + 1) for axis in (place, place + rank + 1)]
    result = result.transpose([0, rank + 1, result.rank - 1, *interleaved])
    result = result.reshape([x.shape[0], groups * units, *(axis.window.outputs * axis.stride for axis in axes)])
    for number, axis in enumerate(axes, 2):
        result = result.slice(number, axis.start, axis.length)
    return result
