"""The operators of quantized files. They run exactly as the standard defines them, outside the tuned int8 kernels."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from deploykit.compiler.ir.expr import Const, Expr, apply, cast, integer
from deploykit.compiler.ir.tensor import LazyTensor, flatten
from deploykit.compiler.ops.convolution import convolve
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.functions import clip
from deploykit.compiler.ops.linear import general_matmul
from deploykit.compiler.walk import Node, dtype_name, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic.dims import Dim


def _along(x: LazyTensor, parameter: LazyTensor, axis: int) -> LazyTensor:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape([])
    return (
        parameter.reshape([parameter.size, *[1] * (x.rank - 1 - axis % x.rank)]) if parameter.rank == 1 else parameter
    )


def _parameter(node: Node, x: LazyTensor, position: int) -> LazyTensor:
    axis, block = node.attribute("axis"), node.attribute("block_size")
    if block:
        return node[position].along(axis := node.axis(x.rank), x.shape[axis], lambda i: i // block)
    return _along(x, node[position], axis)


def _centred(node: Node, x: LazyTensor, zero: LazyTensor | None) -> LazyTensor:
    return combine(node.emit, lambda a, b: a - b, x.cast("int32"), zero.cast("int32")) if zero else x.cast("int32")


def _stored_levels(node: Node) -> LazyTensor:
    """Input 0. A constant of int4 stays two to a byte, the first in the low bits."""
    stored = value.const_value if (value := node.source.inputs[0]) else None
    if stored is None or stored.dtype != ir.DataType.INT4:
        return node[0]
    packed, shape = LazyTensor.constant(np.frombuffer(stored.tobytes(), np.uint8)), stored.shape.numpy()

    def level(index: Sequence[Dim]) -> Expr:
        place = flatten(index, shape)
        byte, shift = cast(packed.at([place // 2]), "int32"), cast(integer(28 - 4 * (place % 2)), "int32")
        return apply("shift_right", apply("shift_left", byte, shift), Const(28, "int32"))

    return LazyTensor.of(shape, level)


@operator("DequantizeLinear")
def dequantize(node: Node) -> LazyTensor:
    if node[1].dtype != "float32":
        raise DeploykitError("its scale is not float32. Bring the float32 model")
    x = _stored_levels(node)
    levels = _centred(node, x, node.optional(2) and _parameter(node, x, 2))
    return combine(node.emit, lambda level, scale: cast(level, "float32") * scale, levels, _parameter(node, x, 1))


@operator("QuantizeLinear")
def quantize(node: Node) -> LazyTensor:
    stated = node.attribute("output_dtype")
    dtype = zero.dtype if (zero := node.optional(2)) else dtype_name(stated) if stated else "uint8"

    parameters = (_parameter(node, node[0], position) for position in range(1, len(node.inputs)))
    return _levels(node, dtype, node[0], *parameters)


def _levels(node: Node, dtype: str, *operands: LazyTensor) -> LazyTensor:
    def level(x: Expr, scale: Expr, *zero: Expr) -> Expr:
        rounded = sum((cast(z, x.dtype) for z in zero), apply("round", x / scale))
        return cast(clip(rounded, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)

    return combine(node.emit, level, *operands)


def _operand(node: Node, position: int, zero_position: int, axis: int) -> LazyTensor:
    zero = node.optional(zero_position)
    return _centred(node, node[position], zero and _along(node[position], zero, axis))


@operator("MatMulInteger")
def matmul_integer(node: Node) -> LazyTensor:
    return general_matmul(node, _operand(node, 0, 2, -2), _operand(node, 1, 3, -1))


@operator("ConvInteger")
def conv_integer(node: Node) -> LazyTensor:
    return convolve(node, _operand(node, 0, 2, 1), _operand(node, 1, 3, 0))


@operator("QLinearMatMul", "QLinearConv")
def requantized(node: Node) -> LazyTensor:
    if node.op == "QLinearConv":
        sums, axes = convolve(node, _operand(node, 0, 2, 1), _operand(node, 3, 5, 0), node.optional(8)), (1, 1)
    else:
        sums, axes = general_matmul(node, _operand(node, 0, 2, -2), _operand(node, 3, 5, -1)), (-2, -1)
    scales = (_along(sums, node[position], axis) for position, axis in zip((1, 4), axes, strict=True))
    real = combine(node.emit, lambda total, a, b: cast(total, "float32") * (a * b), sums, *scales)
    return _levels(node, node[7].dtype, real, node[6], node[7])
