"""The shapes that ONNX's own inference loses when a size is symbolic, and the sizes that a node cannot run without."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import onnx_ir as ir

from deploykit.graph.edit import ELEMENTWISE, RECURRENT, attribute, operand, operands, scan_parts
from deploykit.graph.facts.fact import Unknown, fixed
from deploykit.graph.facts.windows import KERNELS, WINDOWS, kernels, pad_windows
from deploykit.symbolic.dims import Dim, ceil_div, least, low, most, product
from deploykit.symbolic.sizes import Shape, exact_quotient

if TYPE_CHECKING:
    from deploykit.graph.facts.inference import Facts


def _windowed(node: ir.Node, facts: Facts) -> Shape:
    source = facts.shape(node.inputs[0])
    shape = list(source if node.op_type in ("Slice", "Pad") else facts.shape(node.outputs[0]))
    for axis, window in WINDOWS[node.op_type](node, facts).items():
        length = window.length(source[axis])
        shape[axis] = facts.clamped(length) if node.op_type == "Slice" else length
    return tuple(shape)


def _transposed(node: ir.Node, facts: Facts) -> Shape:
    source, shape = facts.shape(node.inputs[0]), list(facts.shape(node.outputs[0]))
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME") or attribute(node, "output_shape"):
        raise Unknown
    extra = attribute(node, "output_padding", [0] * len(source))
    for axis, (span, stride, before, after) in kernels(node, facts).items():
        shape[axis] = (source[axis] - 1) * stride + span + extra[axis - 2] - before - after
    return tuple(shape)


def _resized(node: ir.Node, facts: Facts) -> Shape:
    source, shape = facts.shape(node.inputs[0]), list(facts.shape(node.outputs[0]))
    axes = attribute(node, "axes", range(len(source)))
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unknown
    if operand(node, 3):
        for axis, size in zip(axes, facts.sizes(node.inputs[3]), strict=True):
            shape[axis] = size
    else:
        for axis, scale in zip(axes, facts.numbers(operand(node, 2)), strict=True):
            if scale.is_integer():
                shape[axis] = source[axis] * int(scale)
    return tuple(shape)


def _reshaped(node: ir.Node, facts: Facts) -> Shape:
    source, target = facts.shape(node.inputs[0]), facts.sizes(node.inputs[1])
    if not attribute(node, "allowzero", 0):
        target = [source[axis] if size == 0 else size for axis, size in enumerate(target)]
    if -1 in target:
        whole, others = product(source), -product(target)
        rest = exact_quotient(whole, others)
        if others == 0:
            raise Unknown
        # The model runs only where the division is exact.
        target[target.index(-1)] = whole // fixed(others) if rest is None else rest
    return tuple(target)


def _flattened(node: ir.Node, facts: Facts) -> Shape:
    shape, axis = facts.shape(node.inputs[0]), attribute(node, "axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _agreed(sizes: Sequence[Dim]) -> Dim | None:
    """Sizes above 1 that meet are equal wherever the model runs, though their formulas may differ."""
    stretched = list(dict.fromkeys(size for size in sizes if size != 1)) or [1]
    if len(stretched) > 1 and any(isinstance(size, int) or low(size) <= 1 for size in stretched):
        return None
    return reduce(least, stretched)


def _aligned(shapes: Sequence[Sequence[Dim]]) -> list[Dim | None]:
    rank = max(map(len, shapes))
    padded: list[Shape] = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return [_agreed(sizes) for sizes in zip(*padded, strict=True)]


def _broadcast(node: ir.Node, facts: Facts) -> Shape:
    agreed = _aligned([facts.shape(value) for value in operands(node)])
    return tuple(old if new is None else new for old, new in zip(facts.shape(node.outputs[0]), agreed, strict=True))


def _expanded(node: ir.Node, facts: Facts) -> Shape:
    agreed = _aligned([facts.shape(node.inputs[0]), facts.sizes(node.inputs[1])])
    if None in agreed:
        raise Unknown
    return tuple(size for size in agreed if size is not None)


def _tiled(node: ir.Node, facts: Facts) -> Shape:
    return tuple(map(product, zip(facts.shape(node.inputs[0]), facts.sizes(node.inputs[1]), strict=True)))


def _joined(node: ir.Node, facts: Facts) -> Shape:
    shape, axis = list(_broadcast(node, facts)), attribute(node, "axis")
    shape[axis] = sum(facts.shape(value)[axis] for value in node.inputs)
    return tuple(shape)


def _shuffled(node: ir.Node, facts: Facts) -> Shape:
    (batch, channels, height, width), n = facts.shape(node.inputs[0]), attribute(node, "blocksize")
    if node.op_type == "DepthToSpace":
        return batch, channels // n**2, height * n, width * n
    return batch, channels * n**2, height // n, width // n


def _ranged(node: ir.Node, facts: Facts) -> Shape:
    (start,), (limit,), (delta,) = (facts.sizes(value) for value in node.inputs)
    if fixed(delta) < 1:
        raise Unknown
    return (facts.clamped(ceil_div(limit - start, delta)),)


# The shape of the first output. These run after ONNX's inference, and may build on its result.
SHAPES: dict[str, Callable[[ir.Node, Facts], Shape]] = {
    **dict.fromkeys(ELEMENTWISE, _broadcast),
    **dict.fromkeys(WINDOWS, _windowed),
    "ConvTranspose": _transposed,
    "Resize": _resized,
    "Reshape": _reshaped,
    "Flatten": _flattened,
    "Expand": _expanded,
    "Tile": _tiled,
    "Concat": _joined,
    "DepthToSpace": _shuffled,
    "SpaceToDepth": _shuffled,
    "Range": _ranged,
    "ConstantOfShape": lambda node, facts: tuple(facts.sizes(node.inputs[0])),
}


def positive_sizes(node: ir.Node, facts: Facts) -> Iterator[Dim]:
    """The sizes that must be at least 1 for the node to run. Runtimes differ on the rest, and some crash."""
    if node.op_type in (*KERNELS, "ConvTranspose", "STFT", *RECURRENT):
        yield from facts.shape(node.inputs[0])
        yield from facts.shape(node.outputs[0])
    elif node.op_type == "Scan":
        yield from (facts.shape(each.sequence)[each.axis] for each in scan_parts(node).inputs)
    elif node.op_type == "Pad" and attribute(node, "mode") in ("edge", "reflect"):
        for axis, window in pad_windows(node, facts).items():
            reach = most(window.before, window.after) if attribute(node, "mode") == "reflect" else 0
            yield facts.shape(node.inputs[0])[axis] - reach
