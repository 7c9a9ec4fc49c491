"""Pools, in any number of dimensions."""

from collections.abc import Sequence
from dataclasses import replace

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.expr import Const, apply
from deploykit.compiler.ir.kernel import neutral
from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.functions import absolute
from deploykit.compiler.ops.stencil import Stencil
from deploykit.compiler.ops.windows import WindowAxis, patches, window_of
from deploykit.compiler.walk import Node, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic.dims import low, product

FEWEST_CHANNELS = 4  # with fewer, vectors had better run along the positions


def _pooled(emit: Emitter, x: LazyTensor, window: Sequence[WindowAxis], reduction: str) -> LazyTensor:
    image = x.move_axis(1, -1)
    *outer, channels = image.shape
    shape = [outer[0], *(axis.outputs for axis in window), channels]
    if x.reads_data and low(channels) >= FEWEST_CHANNELS:
        pooled = Stencil(emit, emit.vectors(image).reshape([*outer, 1, channels]), window, reduction).run()
    else:
        views = patches(emit, image, window, neutral(reduction, x.dtype))
        pooled = emit.reduce(reduction, views, range(len(outer), views.rank - 1))
    return pooled.reshape(shape).move_axis(-1, 1)


@operator("MaxPool")
def max_pool(node: Node) -> LazyTensor:
    if node.wants(1):
        raise DeploykitError("its second output, the indices, is not supported")
    return _pooled(node.emit, node[0], window_of(node, node.attribute("kernel_shape")), "max")


@operator("AveragePool")
def average_pool(node: Node) -> LazyTensor:
    x, window = node[0], window_of(node, node.attribute("kernel_shape"))
    extents, counted = x.shape[2:], window
    if node.attribute("count_include_pad"):
        # What `ceil_mode` adds past the pads is left out as in PyTorch, but counts in the standard's dilated cases.
        pairs = zip(window, extents, strict=True)
        extents = tuple(a.span(a.outputs) if a.dilation > 1 else a.before + n + a.after for a, n in pairs)
        counted = [replace(axis, before=0) for axis in window]
    counts = _pooled(node.emit, LazyTensor.full([1, 1, *extents], Const(1, x.dtype)), counted, "add")
    return combine(node.emit, lambda total, count: total / count, _pooled(node.emit, x, window, "add"), counts)


@operator("LpPool")
def lp_pool(node: Node) -> LazyTensor:
    p, window = node.attribute("p"), window_of(node, node.attribute("kernel_shape"))
    total = _pooled(node.emit, node[0].map(lambda x: apply("pow", absolute(x), p)), window, "add")
    return total.map(lambda x: apply("pow", x, 1 / p))


@operator("LRN")
def local_response_norm(node: Node) -> LazyTensor:
    x, (size, alpha, beta, bias) = node[0], map(node.attribute, ("size", "alpha", "beta", "bias"))
    # Its window slides along the channels, so they take the place of a pool's positions.
    squares = x.map(lambda x: x * x).reshape([*x.shape[:2], product(x.shape[2:])]).move_axis(1, -1)
    total = _pooled(node.emit, squares, [WindowAxis(size, 1, 1, (size - 1) // 2, x.shape[1])], "add")
    total = total.move_axis(-1, 1).reshape(x.shape)
    return combine(node.emit, lambda x, total: x / apply("pow", total * (alpha / size) + bias, beta), x, total)
