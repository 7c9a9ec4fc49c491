"""The shapes and data that ONNX's own inference loses when a size is symbolic."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from deploykit.graph.edit import RESHAPES, attribute, operand
from deploykit.graph.facts.sizes import ENDLESS, Shape, Size, product, quotient, symbols, tidy

if TYPE_CHECKING:
    from deploykit.graph.facts.inference import Facts


class Unknown(Exception):
    """A rule needs something that is only known at run time."""


class Window(NamedTuple):
    """How one axis is padded and then read. Padding below zero crops."""

    before: Size = 0
    after: Size = 0
    span: int = 1
    step: int = 1

    def length(self, size: Size) -> Size:
        return tidy((size + self.before + self.after - self.span + self.step) // self.step)


def slice_windows(node: ir.Node, facts: Facts) -> dict[int, Window]:
    """The axes that a forward Slice names."""
    shape, starts, ends = facts.shape(node.inputs[0]), facts.sizes(node.inputs[1]), facts.sizes(node.inputs[2])
    axes = facts.numbers(node.inputs[3]) if operand(node, 3) else range(len(starts))
    steps = facts.numbers(node.inputs[4]) if operand(node, 4) else [1] * len(starts)
    if min(steps, default=1) < 1:
        raise Unknown
    return {
        axis % len(shape): Window(
            -_position(start, shape[axis], facts), tidy(_position(end, shape[axis], facts) - shape[axis]), 1, step
        )
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=True)
    }


def _position(index: Size, size: Size, facts: Facts) -> Size:
    if isinstance(index, int) and abs(index) >= ENDLESS:
        return size if index > 0 else 0
    if facts.is_nonnegative(index):
        return tidy(size - facts.clamped(size - index))
    if facts.is_nonnegative(-index - 1):
        return facts.clamped(size + index)
    raise Unknown


def pad_windows(node: ir.Node, facts: Facts) -> dict[int, Window]:
    rank, pads = len(facts.shape(node.inputs[0])), facts.sizes(node.inputs[1])
    axes = facts.numbers(node.inputs[3]) if operand(node, 3) else range(rank)
    return {axis % rank: Window(pads[index], pads[index + len(axes)]) for index, axis in enumerate(axes)}


def kernel_windows(node: ir.Node, facts: Facts) -> dict[int, Window]:
    """The spatial axes of a convolution or a pooling."""
    shape = facts.shape(node.inputs[0])
    kernel = attribute(node, "kernel_shape") or facts.shape(node.inputs[1])[2:]
    rank, mode = len(kernel), attribute(node, "auto_pad", "NOTSET")
    pads = attribute(node, "pads", [0] * 2 * rank)
    windows = {}
    for index, size in enumerate(shape[2:]):
        span = (kernel[index] - 1) * attribute(node, "dilations", [1] * rank)[index] + 1
        step = attribute(node, "strides", [1] * rank)[index]
        before, after = pads[index], pads[index + rank]
        if step > 1 and span > 1 and symbols(size) and mode.startswith("SAME"):
            raise Unknown
        if mode.startswith("SAME"):
            total = span - 1 if symbols(size) else max(span - 1 - (size - 1) % step, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        if step > 1 and attribute(node, "ceil_mode", 0):
            raise Unknown
        windows[index + 2] = Window(before, after, span, step)
    return windows


def transposed_windows(node: ir.Node, facts: Facts) -> dict[int, Window]:
    """The axes without a stride, along which a transposed convolution is a plain one."""
    kernel = facts.shape(node.inputs[1])[2:]
    rank = len(kernel)
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or attribute(node, "output_shape"):
        raise Unknown
    pads, extra = attribute(node, "pads", [0] * 2 * rank), attribute(node, "output_padding", [0] * rank)
    reaches = [(size - 1) * gap for size, gap in zip(kernel, attribute(node, "dilations", [1] * rank), strict=True)]
    return {
        index + 2: Window(reach - pads[index], reach - pads[index + rank], reach + 1)
        for index, reach in enumerate(reaches)
        if attribute(node, "strides", [1] * rank)[index] == 1 and not extra[index]
    }


def stft_windows(node: ir.Node, facts: Facts) -> dict[int, Window]:
    (span,) = facts.numbers(node.inputs[3]) if operand(node, 3) else facts.shape(node.inputs[2])
    return {1: Window(span=span, step=facts.numbers(node.inputs[1])[0])}


KERNELS = ("Conv", "MaxPool", "AveragePool", "LpPool")
WINDOWS = {"Slice": slice_windows, "Pad": pad_windows, "STFT": stft_windows, "ConvTranspose": transposed_windows}
WINDOWS |= dict.fromkeys(KERNELS, kernel_windows)


def _windowed(node: ir.Node, facts: Facts) -> Shape:
    source = facts.shape(node.inputs[0])
    shape = list(source if node.op_type in ("Slice", "Pad") else facts.shape(node.outputs[0]))
    for axis, window in WINDOWS[node.op_type](node, facts).items():
        length = window.length(source[axis])
        shape[axis] = facts.clamped(length) if node.op_type == "Slice" else length
        if node.op_type in KERNELS:
            facts.assume_positive(length)
    return tuple(shape)


def _reshaped(node: ir.Node, facts: Facts) -> Shape:
    source, target = facts.shape(node.inputs[0]), facts.sizes(node.inputs[1])
    if not attribute(node, "allowzero", 0):
        target = [source[axis] if size == 0 else size for axis, size in enumerate(target)]
    if -1 in target:
        target[target.index(-1)] = quotient(product(source), -product(target))
    if None in target:
        raise Unknown
    return tuple(target)


def _flattened(node: ir.Node, facts: Facts) -> Shape:
    shape, axis = facts.shape(node.inputs[0]), attribute(node, "axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _expanded(node: ir.Node, facts: Facts) -> Shape:
    source, target = facts.shape(node.inputs[0]), facts.sizes(node.inputs[1])
    rank = max(len(source), len(target))
    pairs = list(zip(*([1] * (rank - len(shape)) + list(shape) for shape in (source, target)), strict=True))
    if any(1 not in (have, want) and have != want for have, want in pairs):
        raise Unknown
    return tuple(want if have == 1 else have for have, want in pairs)


def _tiled(node: ir.Node, facts: Facts) -> Shape:
    return tuple(map(product, zip(facts.shape(node.inputs[0]), facts.sizes(node.inputs[1]), strict=True)))


def _joined(node: ir.Node, facts: Facts) -> Shape:
    shape, axis = list(facts.shape(node.outputs[0])), attribute(node, "axis")
    shape[axis] = tidy(sum(facts.shape(value)[axis] for value in node.inputs))
    return tuple(shape)


def _ranged(node: ir.Node, facts: Facts) -> Shape:
    if facts.numbers(node.inputs[2]) != [1]:
        raise Unknown
    return (facts.clamped(facts.sizes(node.inputs[1])[0] - facts.sizes(node.inputs[0])[0]),)


# The shape of the first output. These run after ONNX's inference, and may build on its result.
SHAPES: dict[str, Callable[[ir.Node, Facts], Shape]] = {
    "Reshape": _reshaped,
    "Flatten": _flattened,
    "Expand": _expanded,
    "Tile": _tiled,
    "Concat": _joined,
    "Range": _ranged,
    "ConstantOfShape": lambda node, facts: tuple(facts.sizes(node.inputs[0])),
} | dict.fromkeys(WINDOWS, _windowed)


def _slice(node: ir.Node, shape: Shape, data: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * data.ndim
    for place, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[place], ends[place], None if steps is None else steps[place])
    return data[tuple(index)]


def _split(node: ir.Node, shape: Shape, data: Any, sizes: Any = None) -> Any:
    axis = attribute(node, "axis", 0)
    ends = np.cumsum([shape[axis]] * len(node.outputs) if sizes is None else sizes)
    return tuple(np.split(data, ends[:-1], axis))


def _equal(left: Size, right: Size) -> bool:
    verdict = sympy.Eq(left, right)
    if symbols(verdict):
        raise Unknown
    return bool(verdict)


def _divide(node: ir.Node, shape: Shape, left: Any, right: Any) -> Any:
    if left.dtype.kind == "f":
        return left / right
    # ONNX rounds towards zero, which is Python's rounding only above it.
    if not all(sympy.sympify(size).is_nonnegative for size in (*left.flat, *(right - 1).flat)):
        raise Unknown
    return left // right


def _fill(node: ir.Node, shape: Shape, sizes: Any) -> Any:
    fill = attribute(node, "value")
    return np.full(shape, 0 if fill is None else fill.numpy().item())


# These only rearrange the numbers of their first input.
MOVES = (*RESHAPES, "Transpose", "Slice", "Split", "Gather", "Expand", "Tile")
# The data of the outputs, from the first one's shape and the inputs' data: weights, or arrays of sizes.
DATA: dict[str, Callable[..., Any]] = {
    "Cast": lambda node, shape, data: data,
    "Expand": lambda node, shape, data, sizes: np.broadcast_to(data, shape),
    "ConstantOfShape": _fill,
    "Transpose": lambda node, shape, data: data.transpose(attribute(node, "perm")),
    "Concat": lambda node, shape, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Gather": lambda node, shape, data, indices: np.take(data, indices, attribute(node, "axis", 0)),
    "Slice": _slice,
    "Split": _split,
    "Neg": lambda node, shape, data: -data,
    "Add": lambda node, shape, left, right: left + right,
    "Sub": lambda node, shape, left, right: left - right,
    "Mul": lambda node, shape, left, right: left * right,
    "Div": _divide,
    "ReduceProd": lambda node, shape, data, *axes: np.reshape(data.prod(), shape),
    "Equal": lambda node, shape, left, right: (
        np.vectorize(_equal, [bool])(left, right) if "O" in left.dtype.kind + right.dtype.kind else left == right
    ),
    "Where": lambda node, shape, *operands: np.where(*operands),
    **dict.fromkeys(RESHAPES, lambda node, shape, data, *rest: data.reshape(shape)),
}
