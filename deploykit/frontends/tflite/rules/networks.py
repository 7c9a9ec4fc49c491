"""Dense layers, convolutions and pools. The file keeps channels last, and ONNX keeps them second."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from deploykit.frontends.tflite.operation import Operation, rule
from deploykit.frontends.tflite.rules.elementwise import activated
from deploykit.symbolic.dims import UNBOUNDED, Symbol
from deploykit.symbolic.geometry import KernelAxis
from deploykit.symbolic.sizes import symbols

_CHANNELS_SECOND, _CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


@rule("FULLY_CONNECTED")
def _fully_connected(op: Operation) -> ir.Value:
    b, x, (units, width) = op.b, op.inputs[0], op.shape(1)
    if getattr(op.options, "weightsFormat", 0):
        raise op.refusal("its weights are shuffled")
    flattens = not getattr(op.options, "keepNumDims", False)
    if flattens and op.shape(0)[-1:] != [width]:
        x, flattens = b.Reshape(x, [-1, width]), False
    y = b.MatMul(x, op.transposed(1, [1, 0]))
    y = activated(op, b.Add(y, op.inputs[2]) if op.optional(2) else y)
    return b.Reshape(y, [-1, units]) if flattens and op.rank(0) != 2 else y


@rule("BATCH_MATMUL")
def _batch_matmul(op: Operation) -> ir.Value:
    def factor(slot: int, option: str) -> ir.Value:
        *batch, rows, columns = range(op.rank(slot))
        return op.transposed(slot, [*batch, columns, rows]) if getattr(op.options, option, False) else op.inputs[slot]

    return op.b.MatMul(factor(0, "adjX"), factor(1, "adjY"))


@rule("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(op: Operation) -> ir.Value:
    channels, is_depthwise = op.shape(0)[3], op.operator.kind == "DEPTHWISE_CONV_2D"
    if channels < 0 and is_depthwise:
        channels = op.shape(1)[3] // op.options.depthMultiplier
    dilations = [op.options.dilationHFactor, op.options.dilationWFactor]
    y = op.b.Conv(
        op.transposed(0, _CHANNELS_SECOND),
        op.transposed(1, [3, 0, 1, 2] if is_depthwise else _CHANNELS_SECOND),
        op.optional(2),
        group=channels if is_depthwise else max(channels // op.shape(1)[3], 1),
        dilations=dilations,
        **_sliding(op, op.shape(1)[1:3], dilations),
    )
    return op.b.Transpose(activated(op, y), perm=_CHANNELS_LAST)


@rule("MAX_POOL_2D", "AVERAGE_POOL_2D")
def _pool(op: Operation) -> ir.Value:
    kind = "MaxPool" if op.operator.kind == "MAX_POOL_2D" else "AveragePool"
    taps = [op.options.filterHeight, op.options.filterWidth]
    y = op.b.op(kind, op.transposed(0, _CHANNELS_SECOND), kernel_shape=taps, **_sliding(op, taps))
    return op.b.Transpose(activated(op, y), perm=_CHANNELS_LAST)


def _sliding(op: Operation, taps: Sequence[int], dilations: Sequence[int] = (1, 1)) -> dict[str, Any]:
    """The padding is spelled out, unless it depends on a dynamic size."""
    strides = [op.options.strideH, op.options.strideW]
    if op.options.padding == schema.Padding.VALID:
        return {"strides": strides}
    sizes = [Symbol(1, UNBOUNDED) if size < 0 else size for size in op.shape(0)[1:3]]
    axes = map(partial(KernelAxis, auto_pad="SAME_UPPER"), taps, strides, dilations)
    height, width = map(KernelAxis.padded, axes, sizes)
    pads = [height.before, width.before, height.after, width.after]
    return {"strides": strides} | ({"auto_pad": "SAME_UPPER"} if symbols(*pads) else {"pads": pads})


@rule("TRANSPOSE_CONV")
def _transpose_conv(op: Operation) -> ir.Value:
    """The whole result, cut or padded to the size that the file asks for."""
    b, strides = op.b, [op.options.strideH, op.options.strideW]
    y = b.ConvTranspose(op.transposed(2, _CHANNELS_SECOND), op.transposed(1, [3, 0, 1, 2]), strides=strides)
    wanted = b.Slice(op.int64(0), [1], [3])
    excess = b.Sub(b.Shape(y, start=2), wanted)
    start = b.Div(b.Max(excess, 0), 2) if op.options.padding == schema.Padding.SAME else b.constant([0, 0])
    y = b.Pad(y, [0] * 6 + [stride - 1 for stride in strides])
    y = b.Transpose(b.Slice(y, start, b.Add(start, wanted), [2, 3]), perm=_CHANNELS_LAST)
    return activated(op, b.Add(y, op.inputs[3]) if op.optional(3) else y)


@rule("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR", moves=True)
def _resize(op: Operation) -> ir.Value:
    b, x = op.b, op.transposed(0, _CHANNELS_SECOND)
    corners, centres = (getattr(op.options, name, False) for name in ("alignCorners", "halfPixelCenters"))
    is_nearest = op.operator.kind == "RESIZE_NEAREST_NEIGHBOR"
    y = b.Resize(
        x,
        None,
        None,
        b.Concat(b.Shape(x, end=2), op.int64(1), axis=0),
        mode="nearest" if is_nearest else "linear",
        coordinate_transformation_mode="align_corners" if corners else "half_pixel" if centres else "asymmetric",
        nearest_mode="round_prefer_ceil" if corners or centres else "floor",
    )
    return b.Transpose(y, perm=_CHANNELS_LAST)
