"""Convolutions and pools, in any number of dimensions.

All of them slide a window over channels-last data, so that vectors run along the channels. A transposed convolution
is a plain one that computes `stride` outputs at each position.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.compiler.emitter import Emitter, neutral
from deploykit.compiler.ir.expr import Const, Expr, apply, guard
from deploykit.compiler.ir.tensor import Shape, Tensor, concatenate
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.functions import absolute
from deploykit.compiler.ops.linear import Arrangement, linear
from deploykit.compiler.walk import Node, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, ceil_div, high, product

MOST_SEPARATE_GROUPS = 16


@dataclass(frozen=True)
class Sweep:
    """Along one axis, tap `k` of output `o` reads input `o * stride + k * dilation - before`."""

    taps: int
    stride: int
    dilation: int
    before: Dim
    outputs: Dim
    after: Dim = 0

    @property
    def span(self) -> Dim:
        return dims.most((self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1, 0)


def _geometry(node: Node, kernel: Sequence[Dim]) -> list[tuple[int, int, int, int, int]]:
    """Taps, stride, dilation and the two pads of each axis."""
    rank = len(kernel)
    if node[0].rank != rank + 2 or not all(isinstance(taps, int) for taps in kernel):
        raise DeploykitError(f"a fixed window of {rank} axes needs an input of {rank + 2}")
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.attribute("pads") or [0] * 2 * rank
    return list(zip(map(high, kernel), strides, dilations, pads[:rank], pads[rank:], strict=True))


def _sweeps(node: Node, kernel: Sequence[Dim]) -> list[Sweep]:
    sweeps, automatic = [], node.attribute("auto_pad")
    for n, (taps, stride, dilation, *pads) in zip(node[0].shape[2:], _geometry(node, kernel), strict=True):
        window = (taps - 1) * dilation + 1
        before: Dim
        after: Dim
        before, after = pads
        if automatic.startswith("SAME"):
            total = dims.most((ceil_div(n, stride) - 1) * stride + window - n, 0)
            before = (total + (automatic == "SAME_LOWER")) // 2
            after = total - before
        room = before + n + after - window
        outputs = room // stride + 1
        if node.attribute("ceil_mode") and automatic == "NOTSET":  # but no window starts in the padding at the end
            outputs = dims.least(ceil_div(room, stride) + 1, ceil_div(before + n, stride))
        node.emit.require(outputs - 1, "its input is shorter than its window")
        sweeps.append(Sweep(taps, stride, dilation, before, node.extent(outputs), after))
    return sweeps


def _windows(emit: Emitter, x: Tensor, sweeps: Sequence[Sweep], fill: Expr | None = None) -> Tensor:
    """`[batch, *outputs, *taps, channels]` of `x`, which is `[batch, channels, *positions]`."""
    rank, (batch, channels) = len(sweeps), x.shape[:2]
    padded = x.move_axis(1, -1).pad(
        [0, *(s.before for s in sweeps), 0], [batch, *(s.span for s in sweeps), channels], fill
    )
    if padded.reads_data and any(sweep.taps > 1 for sweep in sweeps):
        padded = emit.dense(padded)

    def element(index: Shape) -> Expr:
        places = (o * s.stride + k * s.dilation for s, o, k in zip(sweeps, index[1:], index[1 + rank :], strict=False))
        return padded.at([index[0], *places, index[-1]])

    return Tensor.of([batch, *(s.outputs for s in sweeps), *(s.taps for s in sweeps), channels], element)


def _correlate(
    node: Node, windows: Tensor, arrange: Arrangement, weights: Tensor | None, bias: Tensor | None
) -> Tensor:
    """`[batch, *outputs, groups * units]`. `arrange` makes the weights `[groups, units, taps, inputs]`.

    `weights` stands in for input 1 where the node does not use that as it is.
    """
    arranged, places = arrange(weights or node[1]), windows.shape[: windows.rank // 2]
    groups, units, taps, inputs = map(high, arranged.shape)
    node.emit.same(windows.shape[-1], groups * inputs)
    x = windows.reshape([*places, taps, groups, inputs])
    depthwise = groups > 1 and inputs == 1
    if weights or depthwise or groups > MOST_SEPARATE_GROUPS or not arranged.is_constant:
        result = _as_reduction(node.emit, x, arranged).reshape([*places, groups * units])
        return combine(node.emit, lambda a, b: a + b, result, bias) if bias else result
    if groups * units <= 16:  # one vector holds every group, so the zeros between them are free
        rows = x.reshape([*places, taps * groups * inputs])
        return linear(node, rows, 1, lambda w: _block_diagonal(arrange(w)), bias)

    def one_group(group: int) -> Tensor:
        rows = x.pick(x.rank - 2, group).reshape([*places, taps * inputs])
        own_bias = bias and bias.slice(0, group * units, units)
        return linear(node, rows, 1, lambda w: arrange(w).pick(0, group).reshape([units, taps * inputs]), own_bias)

    return concatenate([one_group(group) for group in range(groups)], len(places))


def _block_diagonal(w: Tensor) -> Tensor:
    groups, units, taps, inputs = w.shape
    blocks = Tensor.of(
        [groups, units, taps, groups, inputs],
        lambda i: guard([i[0] - i[3], i[3] - i[0]], w.at([*i[:3], i[4]]), Const(0, w.dtype)),
    )
    return blocks.reshape([groups * units, taps * groups * inputs])


def _as_reduction(emit: Emitter, x: Tensor, weights: Tensor) -> Tensor:
    weights = emit.dense(weights.transpose([2, 3, 0, 1]))
    taps, inputs, groups, units = weights.shape
    terms = Tensor.of(
        [*x.shape[:-3], groups, units, taps, inputs],
        lambda i: x.at([*i[:-4], i[-2], i[-4], i[-1]]) * weights.at([*i[-2:], *i[-4:-2]]),
    )
    return emit.reduce("add", terms, [terms.rank - 2, terms.rank - 1])


def convolve(node: Node, x: Tensor, weights: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    outputs, inputs, *kernel = (weights or node[1]).shape
    groups = node.attribute("group")

    def arrange(w: Tensor) -> Tensor:
        return w.move_axis(1, -1).reshape([groups, outputs // groups, product(kernel), inputs])

    return _correlate(node, _windows(node.emit, x, _sweeps(node, kernel)), arrange, weights, bias).move_axis(-1, 1)


@operator("Conv")
def conv(node: Node) -> Tensor:
    return convolve(node, node[0], bias=node.optional(2))


@operator("ConvTranspose")
def conv_transpose(node: Node) -> Tensor:
    x, (inputs, units, *kernel), groups = node[0], node[1].shape, node.attribute("group")
    geometry, automatic, rank = _geometry(node, kernel), node.attribute("auto_pad"), len(kernel)
    asked = node.attribute("output_shape") or [None] * rank
    sweeps, crops = [], []
    for n, (taps, stride, dilation, before, after), extra, wanted in zip(
        x.shape[2:], geometry, node.attribute("output_padding") or [0] * rank, asked[-rank:], strict=True
    ):
        window = (taps - 1) * dilation
        full = (n - 1) * stride + window + 1 + extra
        length, start = full - before - after, before
        if wanted or automatic.startswith("SAME"):
            length = wanted or n * stride
            start = dims.most(full - length + (automatic != "SAME_UPPER"), 0) // 2  # type: ignore[assignment]
        # Output `stride * m + phase` reads inputs m, m - 1, … back to m - window // stride.
        first, spacing = start // stride, dilation if stride == 1 else 1
        positions = node.extent(ceil_div(start + length, stride) - first)
        sweeps.append(Sweep(window // stride // spacing + 1, 1, spacing, window // stride - first, positions))
        crops.append((start - first * stride, node.extent(length)))
    phases, window_taps = [stride for _, stride, *_ in geometry], [sweep.taps for sweep in sweeps]

    def arrange(w: Tensor) -> Tensor:
        def element(index: Shape) -> Expr:
            group, phase, unit, tap, channel = index[0], index[1:], index[1 + rank], index[2 + rank :], index[-1]
            margins, source = [], []
            for (taps, stride, dilation, *_), sweep, p, k in zip(geometry, sweeps, phase, tap, strict=False):
                offset = (sweep.taps - 1 - k) * sweep.dilation * stride + p
                source.append(offset // dilation)
                margins += [-(offset % dilation), taps - 1 - source[-1]]
            return guard(margins, w.at([group * (inputs // groups) + channel, unit, *source]), Const(0, w.dtype))

        spread = Tensor.of([groups, *phases, units, *window_taps, inputs // groups], element)
        return spread.reshape([groups, product(phases) * units, product(window_taps), inputs // groups])

    if bias := node.optional(2):
        bias = bias.reshape([groups, 1, units]).broadcast([groups, product(phases), units])
        bias = bias.reshape([bias.size])
    result = _correlate(node, _windows(node.emit, x, sweeps), arrange, None, bias)
    result = result.reshape([*result.shape[:-1], groups, *phases, units])
    interleaved = [axis for place in range(1, rank + 1) for axis in (place, place + rank + 1)]
    result = result.transpose([0, rank + 1, result.rank - 1, *interleaved])
    result = result.reshape([x.shape[0], groups * units, *(s.outputs * n for s, n in zip(sweeps, phases, strict=True))])
    for axis, (start, length) in enumerate(crops, 2):
        result = result.slice(axis, start, length)
    return result


def _pooled(emit: Emitter, x: Tensor, sweeps: Sequence[Sweep], reduction: str) -> Tensor:
    windows = _windows(emit, x, sweeps, neutral(reduction, x.dtype))
    pooled = emit.reduce(reduction, windows, range(1 + len(sweeps), windows.rank - 1))
    return pooled.reshape([*windows.shape[: 1 + len(sweeps)], windows.shape[-1]]).move_axis(-1, 1)


@operator("MaxPool")
def max_pool(node: Node) -> Tensor:
    if node.wants(1):
        raise DeploykitError("its second output, the indices, is not supported")
    return _pooled(node.emit, node[0], _sweeps(node, node.attribute("kernel_shape")), "max")


@operator("LpPool")
def lp_pool(node: Node) -> Tensor:
    p, sweeps = node.attribute("p"), _sweeps(node, node.attribute("kernel_shape"))
    total = _pooled(node.emit, node[0].map(lambda x: apply("pow", absolute(x), p)), sweeps, "add")
    return total.map(lambda x: apply("pow", x, 1 / p))


@operator("LRN")
def local_response_norm(node: Node) -> Tensor:
    x, (size, alpha, beta, bias) = node[0], map(node.attribute, ("size", "alpha", "beta", "bias"))
    # Its window slides along the channels, so they take the place of a pool's positions.
    squares = x.map(lambda x: x * x).reshape([*x.shape[:2], product(x.shape[2:])]).move_axis(1, -1)
    total = _pooled(node.emit, squares, [Sweep(size, 1, 1, (size - 1) // 2, x.shape[1])], "add")
    total = total.move_axis(-1, 1).reshape(x.shape)
    return combine(node.emit, lambda x, total: x / apply("pow", total * (alpha / size) + bias, beta), x, total)


@operator("AveragePool")
def average_pool(node: Node) -> Tensor:
    x, sweeps = node[0], _sweeps(node, node.attribute("kernel_shape"))
    extents, counted = x.shape[2:], sweeps
    if node.attribute("count_include_pad"):
        # What `ceil_mode` adds past the pads is left out as in PyTorch, but counts in the standard's dilated cases.
        pairs = zip(sweeps, extents, strict=True)
        extents = tuple(s.span if s.dilation > 1 else s.before + n + s.after for s, n in pairs)
        counted = [Sweep(s.taps, s.stride, s.dilation, 0, s.outputs) for s in sweeps]
    counts = _pooled(node.emit, Tensor.full([1, 1, *extents], Const(1, x.dtype)), counted, "add")
    return combine(node.emit, lambda total, count: total / count, _pooled(node.emit, x, sweeps, "add"), counts)
