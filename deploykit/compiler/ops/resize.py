"""Resize, by nearest neighbour or linearly, one axis at a time."""

from collections.abc import Callable
from fractions import Fraction

from deploykit.compiler.ir.expr import Expr, apply, cast, integer, lookup
from deploykit.compiler.ir.tensor import Shape, Tensor, replaced
from deploykit.compiler.ops.functions import clip, maximum, where
from deploykit.compiler.walk import Node, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic.dims import Dim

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
    "round_prefer_floor": lambda at: apply("ceil", at - 0.5),
    "round_prefer_ceil": lambda at: apply("floor", at + 0.5),
}
SUPPORTED = {
    "mode": ("nearest", "linear"),
    "coordinate_transformation_mode": tuple(COORDINATES),
    "keep_aspect_ratio_policy": ("stretch", None),
    "antialias": (0, None),
}


def _real(size: Dim) -> Expr:
    return cast(integer(size), "float32")


@operator("Resize")
def resize(node: Node) -> Tensor:
    for name, allowed in SUPPORTED.items():
        if node.attribute(name) not in allowed:
            raise DeploykitError(f"{name}={node.attribute(name)} is not supported")
    x, scales = node[0], node.optional(2)
    axes = [node.axis(x.rank, axis) for axis in node.attribute("axes") or range(x.rank)]
    if sizes := node.sizes("sizes", 3):
        plan = [(node.extent(n), _real(n) / _real(x.shape[axis])) for axis, n in zip(axes, sizes, strict=True)]
    elif scales and scales.is_constant:
        ratios = [Fraction(scale).limit_denominator(1 << 16) for scale in scales.numpy().tolist()]
        lengths = [x.shape[axis] * r.numerator // r.denominator for axis, r in zip(axes, ratios, strict=True)]
        plan = list(zip(lengths, scales.items(), strict=True))
    else:
        raise DeploykitError("its scales must be constant")
    for axis, (length, scale) in zip(axes, plan, strict=True):
        if length != x.shape[axis] or scale != _real(1):
            x = _resized(node, node.emit.computed(x), axis, length, scale)
    return x


def _resized(node: Node, x: Tensor, axis: int, length: Dim, scale: Expr) -> Tensor:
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

    return Tensor.of(replaced(x.shape, axis, length), element)
