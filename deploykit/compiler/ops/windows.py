"""The geometry of a window that slides over an image, in any number of dimensions.

An image is channels-last here, `[batch, *positions, channels]`, so that vectors run along the channels. Operators only
transpose their results lazily, so between two of them the data stays that way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.expr import Expr
from deploykit.compiler.ir.tensor import LazyTensor, Shape
from deploykit.compiler.walk import Node
from deploykit.errors import DeploykitError
from deploykit.graph.operators.sliding import kernel_axes
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, high
from deploykit.symbolic.geometry import KernelAxis


@dataclass(frozen=True)
class WindowAxis:
    """Along one axis, tap `k` of output `o` reads input `o * stride + k * dilation - before`."""

    taps: int
    stride: int
    dilation: int
    before: Dim
    outputs: Dim
    after: Dim = 0

    def position(self, output: Dim, tap: Dim) -> Dim:
        """Counted from the start of the padding."""
        return output * self.stride + tap * self.dilation

    def span(self, outputs: Dim) -> Dim:
        """How many inputs that many neighbouring outputs read."""
        return dims.most(self.position(outputs - 1, self.taps - 1) + 1, 0)


def stated_geometry(node: Node, kernel: Sequence[Dim]) -> list[KernelAxis]:
    rank = len(kernel)
    node.choice("auto_pad", None, "", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if node[0].rank != rank + 2 or not all(isinstance(taps, int) for taps in kernel):
        raise DeploykitError(f"a fixed window of {rank} axes needs an input of {rank + 2}")
    return kernel_axes(node.source, list(map(high, kernel)))


def window_of(node: Node, kernel: Sequence[Dim]) -> list[WindowAxis]:
    """Of a convolution or a pool."""
    axes = []
    for n, stated in zip(node[0].shape[2:], stated_geometry(node, kernel), strict=True):
        axis, outputs = stated.padded(n), stated.window(n).length(n)
        node.emit.require(outputs - 1, "its input is shorter than its window")
        axes.append(WindowAxis(axis.taps, axis.stride, axis.dilation, axis.before, node.extent(outputs), axis.after))
    return axes


def padded(image: LazyTensor, window: Sequence[WindowAxis], fill: Expr | None = None) -> LazyTensor:
    """All that the window reads, and no more."""
    shape = [image.shape[0], *(axis.span(axis.outputs) for axis in window), image.shape[-1]]
    return image.pad([0, *(axis.before for axis in window), 0], shape, fill)


def patches(emit: Emitter, image: LazyTensor, window: Sequence[WindowAxis], fill: Expr | None = None) -> LazyTensor:
    """`[batch, *outputs, *taps, channels]`: what each output reads, as a view (im2col)."""
    source, rank = padded(image, window, fill), len(window)
    if source.reads_data and any(axis.taps > 1 for axis in window):
        source = emit.dense(source)

    def element(index: Shape) -> Expr:
        batch, *outputs = index[: 1 + rank]
        *taps, channel = index[1 + rank :]
        return source.at([batch, *map(WindowAxis.position, window, outputs, taps), channel])

    shape = [image.shape[0], *(axis.outputs for axis in window), *(axis.taps for axis in window), image.shape[-1]]
    return LazyTensor.of(shape, element)


def tile_sizes(places: Sequence[Dim], count: int) -> list[int]:
    """The sides of a tile of about `count` outputs, among `[batch, *outputs]`.

    Neighbouring tiles both read the pixels between them, so short axes stay whole, and long ones get equal sides.
    """
    sizes = [1] * len(places)
    shortest_first = sorted(range(1, len(places)), key=lambda number: high(places[number]))
    for done, number in enumerate(shortest_first):
        side = max(round((count / math.prod(sizes)) ** (1 / (len(shortest_first) - done))), 1)
        sizes[number] = max(high(places[number]), 1) if 2 * high(places[number]) <= 3 * side else side
    sizes[0] = max(count // math.prod(sizes), 1)
    return sizes
