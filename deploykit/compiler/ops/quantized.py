"""The operators of quantized files. They run exactly as the standard defines them, outside the tuned int8 kernels."""

import numpy as np

from deploykit.compiler.ir.expr import Expr, apply, cast
from deploykit.compiler.ir.tensor import Tensor
from deploykit.compiler.ops.convolution import convolve
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.functions import clip
from deploykit.compiler.ops.linear import general_matmul
from deploykit.compiler.walk import Node, dtype_name, operator
from deploykit.errors import DeploykitError


def _along(x: Tensor, parameter: Tensor, axis: int) -> Tensor:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape([])
    return (
        parameter.reshape([parameter.size, *[1] * (x.rank - 1 - axis % x.rank)]) if parameter.rank == 1 else parameter
    )


def _parameter(node: Node, position: int) -> Tensor:
    x, axis, block = node[0], node.attribute("axis"), node.attribute("block_size")
    if block:
        return node[position].along(axis := node.axis(x.rank), x.shape[axis], lambda i: i // block)
    return _along(x, node[position], axis)


def _centred(node: Node, x: Tensor, zero: Tensor | None) -> Tensor:
    return combine(node.emit, lambda a, b: a - b, x.cast("int32"), zero.cast("int32")) if zero else x.cast("int32")


@operator("DequantizeLinear")
def dequantize(node: Node) -> Tensor:
    if node[1].dtype != "float32":
        raise DeploykitError("its scale is not float32. Bring the float32 model")
    levels = _centred(node, node[0], node.optional(2) and _parameter(node, 2))
    return combine(node.emit, lambda level, scale: cast(level, "float32") * scale, levels, _parameter(node, 1))


@operator("QuantizeLinear")
def quantize(node: Node) -> Tensor:
    stated = node.attribute("output_dtype")
    dtype = zero.dtype if (zero := node.optional(2)) else dtype_name(stated) if stated else "uint8"

    def level(x: Expr, scale: Expr, *zero: Expr) -> Expr:
        rounded = sum((cast(z, x.dtype) for z in zero), apply("round", x / scale))
        return cast(clip(rounded, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)

    return combine(node.emit, level, node[0], *(_parameter(node, position) for position in range(1, len(node.inputs))))


def _operands(node: Node, axes: tuple[int, int]) -> list[Tensor]:
    zeros = [(zero := node.optional(2 + side)) and _along(node[side], zero, axes[side]) for side in (0, 1)]
    return [_centred(node, node[side], zeros[side]) for side in (0, 1)]


@operator("MatMulInteger")
def matmul_integer(node: Node) -> Tensor:
    a, b = _operands(node, (-2, -1))
    return general_matmul(node, a, b)


@operator("ConvInteger")
def conv_integer(node: Node) -> Tensor:
    x, weights = _operands(node, (1, 0))
    return convolve(node, x, weights)
