"""Resize, by nearest neighbour or linearly, one axis at a time."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from deploykit.compiler.ir.expr import Const, Expr, apply, cast, guard, integer, lookup, require_float
from deploykit.compiler.ir.tensor import LazyTensor, Shape, replaced
from deploykit.compiler.ops.functions import clip, maximum, where
from deploykit.compiler.walk import Node, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

# Up to here, each length that a scale may meet is tried.
LONGEST_SCALED = 1 << 22
# A length beyond this is rather refused than made the reason for a result whose shape only the call can tell.
LONGEST_USUAL = 1 << 16
# ONNX Runtime takes a position this near to a half for the half that it stands for.
TIE = 1e-6

# An output's position, the scale and the two lengths give its position in the input.
COORDINATES: dict[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: where(new > 1, (at + 0.5) / scale - 0.5, 0),
    "align_corners": lambda at, scale, old, new: at * (old - 1) / maximum(new - 1, 1),
    "asymmetric": lambda at, scale, old, new: at / scale,
}
ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "floor": lambda at: apply("floor", at),
    "ceil": lambda at: apply("ceil", at),
    "round_prefer_floor": lambda at: apply("floor", at) + cast(at - apply("floor", at) > 0.5 + TIE, "float32"),
    "round_prefer_ceil": lambda at: apply("floor", at) + cast(at - apply("floor", at) >= 0.5 - TIE, "float32"),
}
SUPPORTED = {
    "mode": ("nearest", "linear"),
    "coordinate_transformation_mode": tuple(COORDINATES),
    "nearest_mode": (*ROUNDINGS, None),
    "keep_aspect_ratio_policy": ("stretch", None),
    "antialias": (0, None),
}


def _real(size: Dim) -> Expr:
    return cast(integer(size), "float32")


@operator("Resize")
def resize(node: Node) -> LazyTensor:
    for name, allowed in SUPPORTED.items():
        node.choice(name, *allowed)
    x, scales = node[0], node.optional(2)
    if node.attribute("mode") == "linear":
        require_float(x.dtype)  # the standard and the runtimes round integers in three different ways
    axes = [node.axis(x.rank, axis) for axis in node.attribute("axes") or range(x.rank)]
    if sizes := node.sizes("sizes", 3):
        plan = [(node.extent(n), _real(n) / _real(x.shape[axis])) for axis, n in zip(axes, sizes, strict=True)]
    elif scales and scales.is_constant:
        lengths = [_scaled(node, x.shape[axis], scale) for axis, scale in zip(axes, scales.numpy(), strict=True)]
        plan = list(zip(lengths, scales.items(), strict=True))
    else:
        raise DeploykitError("its scales must be constant")
    result = x = node.emit.computed(x)
    for axis, (length, scale) in zip(axes, plan, strict=True):
        if length != x.shape[axis] or scale != _real(1):
            result = _resized(node, node.emit.computed(result), axis, length, scale)
    if sizes:
        return result
    # Scales so near 1 that they change no length leave the tensor as it is, in PyTorch and in ONNX Runtime.
    unchanged = [margin for old, new in zip(x.shape, result.shape, strict=True) for margin in (new - old, old - new)]
    return LazyTensor.of(result.shape, lambda index: guard(unchanged, x.at(index), result.at(index)))


def _scaled(node: Node, length: Dim, scale: np.float32) -> Dim:
    """`length` times `scale` in float32, rounded down: as a formula wherever one gives the same."""
    if not 0 < scale < np.inf:
        raise DeploykitError(f"it has a scale of {scale}")
    if isinstance(length, int):
        return int(np.float32(length) * scale)
    ratio = Fraction(float(scale)).limit_denominator(1 << 16)
    formula = length * ratio.numerator // ratio.denominator
    tried = np.arange(dims.low(length), min(dims.high(length), LONGEST_SCALED) + 1)
    rounded = (tried.astype(np.float32) * scale).astype(np.int64)
    differing = tried[rounded != tried * ratio.numerator // ratio.denominator]
    if float(scale).is_integer() or not differing.size:
        return formula
    if differing[0] > max(LONGEST_USUAL, dims.low(length)):
        node.emit.require(int(differing[0]) - 1 - length, "its input is too long to scale exactly")
        return formula
    computed = node.emit.integer(cast(_real(length) * Const(scale, "float32"), "int64"))  # 1.3 times 90 gives 116
    room = formula + 1 + formula // (1 << 15)
    node.emit.require(room - computed, "its input is too long to scale exactly")
    return node.emit.define(computed, 0, room)


def _resized(node: Node, x: LazyTensor, axis: int, length: Dim, scale: Expr) -> LazyTensor:
    old = x.shape[axis]
    node.emit.require(old - 1, "its input is empty")

    def sample(index: Shape, at: Expr) -> Expr:
        return x.at(replaced(index, axis, lookup(clip(cast(at, "int64"), 0, integer(old - 1)), old)))

    def element(index: Shape) -> Expr:
        at = COORDINATES[node.attribute("coordinate_transformation_mode")](
            _real(index[axis]), scale, _real(old), _real(length)
        )
        if node.attribute("mode") == "nearest":
            return sample(index, ROUNDINGS[node.attribute("nearest_mode")](at))
        left = apply("floor", at)
        return sample(index, left) * cast(1 - (at - left), x.dtype) + sample(index, left + 1) * cast(at - left, x.dtype)

    return LazyTensor.of(replaced(x.shape, axis, length), element)
