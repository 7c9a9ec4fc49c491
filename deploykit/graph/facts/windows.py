"""Slices, pads, convolutions, pools and STFTs are one thing along each axis: a window that slides over padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from deploykit.graph.edit import attribute, operand
from deploykit.graph.facts.fact import Unknown, fixed
from deploykit.symbolic.dims import Dim, high, low, most

if TYPE_CHECKING:
    from deploykit.graph.facts.inference import Facts

# Exporters write "to the end" as this, or as the largest int32 or int64.
ENDLESS = 10**9


class Window(NamedTuple):
    """How one axis is padded and then read. Padding below zero crops."""

    before: Dim = 0
    after: Dim = 0
    span: int = 1
    step: int = 1

    def length(self, size: Dim) -> Dim:
        return (size + self.before + self.after - self.span + self.step) // self.step


def slice_windows(node: ir.Node, facts: Facts) -> dict[int, Window]:
    """The axes that a forward Slice names."""
    shape, starts, ends = facts.shape(node.inputs[0]), facts.sizes(node.inputs[1]), facts.sizes(node.inputs[2])
    axes = facts.numbers(node.inputs[3]) if operand(node, 3) else range(len(starts))
    steps = facts.numbers(node.inputs[4]) if operand(node, 4) else [1] * len(starts)
    if min(steps, default=1) < 1:
        raise Unknown
    windows = {}
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        first, last = _position(start, shape[axis], facts), _position(end, shape[axis], facts)
        windows[axis % len(shape)] = Window(before=-first, after=last - shape[axis], step=step)
    return windows


def _position(index: Dim, size: Dim, facts: Facts) -> Dim:
    if isinstance(index, int) and abs(index) >= ENDLESS:
        return size if index > 0 else 0
    if facts.is_nonnegative(index):
        return size - facts.clamped(size - index)
    if facts.is_nonnegative(-index - 1):
        return facts.clamped(size + index)
    raise Unknown


def pad_windows(node: ir.Node, facts: Facts) -> dict[int, Window]:
    rank, pads = len(facts.shape(node.inputs[0])), facts.sizes(node.inputs[1])
    axes = facts.numbers(node.inputs[3]) if operand(node, 3) else range(rank)
    return {axis % rank: Window(pads[index], pads[index + len(axes)]) for index, axis in enumerate(axes)}


class Kernel(NamedTuple):
    """One spatial axis of a convolution or a pooling, as its attributes give it."""

    span: int
    stride: int
    before: int
    after: int


def kernels(node: ir.Node, facts: Facts) -> dict[int, Kernel]:
    taps = attribute(node, "kernel_shape") or [fixed(size) for size in facts.shape(node.inputs[1])[2:]]
    rank = len(taps)
    dilations, strides = attribute(node, "dilations", [1] * rank), attribute(node, "strides", [1] * rank)
    pads = attribute(node, "pads", [0] * 2 * rank)
    return {i + 2: Kernel((taps[i] - 1) * dilations[i] + 1, strides[i], pads[i], pads[i + rank]) for i in range(rank)}


def kernel_windows(node: ir.Node, facts: Facts) -> dict[int, Window]:
    """The spatial axes of a convolution or a pooling."""
    shape, mode = facts.shape(node.inputs[0]), attribute(node, "auto_pad", "NOTSET")
    windows = {}
    for axis, (span, stride, before, after) in kernels(node, facts).items():
        if mode.startswith("SAME"):
            total = most(span - 1 - (shape[axis] - 1) % stride, 0)
            rounded = total + int(mode == "SAME_LOWER")
            front = low(rounded) // 2 if low(rounded) // 2 == high(rounded) // 2 else rounded // 2
            windows[axis] = Window(front, total - front, span, stride)
        elif attribute(node, "ceil_mode", 0) and mode == "NOTSET" and stride > 1:
            # The last window may pass the padding, but it may not start in it.
            windows[axis] = Window(before, min(after + stride - 1, span - 1), span, stride)
        else:
            windows[axis] = Window(before, after, span, stride)
    return windows


def stft_windows(node: ir.Node, facts: Facts) -> dict[int, Window]:
    (span,) = facts.numbers(node.inputs[3]) if operand(node, 3) else facts.shape(node.inputs[2])
    return {1: Window(span=fixed(span), step=facts.numbers(node.inputs[1])[0])}


KERNELS = ("Conv", "MaxPool", "AveragePool", "LpPool")
WINDOWS: dict[str, Callable[[ir.Node, Facts], dict[int, Window]]] = {
    "Slice": slice_windows,
    "Pad": pad_windows,
    "STFT": stft_windows,
    **dict.fromkeys(KERNELS, kernel_windows),
}
