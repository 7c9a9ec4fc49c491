"""Operators that make, rearrange, join and pad tensors."""

import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from deploykit.frontends.tflite.operation import Operation, rule
from deploykit.frontends.tflite.rules.elementwise import activated
from deploykit.frontends.tflite.rules.indexing import written_row
from deploykit.graph.build import BEFORE_START, constant_of


@rule("SHAPE")
def _shape(op: Operation) -> ir.Value:
    return op.as_result(op.b.Shape(op.inputs[0]))


@rule("RANK")
def _rank(op: Operation) -> ir.Value:
    return op.b.constant(np.int32(op.rank(0)))


@rule("RESHAPE", moves=True)
def _reshape(op: Operation) -> ir.Value:
    """Older files have the shape among the options."""
    if op.optional(1) is not None and op.rank(1) == 1:
        return op.b.Reshape(op.inputs[0], op.int64(1))
    return op.b.Reshape(op.inputs[0], np.array(op.options.newShape if op.result.shape else [], np.int64))


@rule("EXPAND_DIMS", moves=True)
def _expand_dims(op: Operation) -> ir.Value:
    return op.b.Unsqueeze(op.inputs[0], [op.numbers(1)[0] % (op.rank(0) + 1)])


@rule("SQUEEZE", moves=True)
def _squeeze(op: Operation) -> ir.Value:
    given = getattr(op.options, "squeezeDims", None)
    axes = [] if given is None else [int(axis) % op.rank(0) for axis in given]
    axes = axes or [axis for axis, size in enumerate(op.shape(0)) if size == 1]
    return op.b.Squeeze(op.inputs[0], axes) if axes else op.inputs[0]


@rule("TRANSPOSE", moves=True)
def _transpose(op: Operation) -> ir.Value:
    return op.transposed(0, op.axes(1))


@rule("CONCATENATION", moves=True)
def _concatenation(op: Operation) -> ir.Value:
    return activated(op, written_row(op) or op.b.Concat(*op.inputs, axis=getattr(op.options, "axis", 0)))


@rule("PACK", moves=True)
def _pack(op: Operation) -> ir.Value:
    axis = op.options.axis % (op.rank(0) + 1)
    return op.b.Concat(*(op.b.Unsqueeze(x, [axis]) for x in op.inputs), axis=axis)


@rule("UNPACK", moves=True)
def _unpack(op: Operation) -> list[ir.Value]:
    return [op.b.Gather(op.inputs[0], index, axis=op.options.axis) for index in range(len(op.operator.outputs))]


@rule("SPLIT", moves=True)
def _split(op: Operation) -> list[ir.Value]:
    return _pieces(op, op.inputs[1], op.axes(0, of=1)[0], None)


@rule("SPLIT_V", moves=True)
def _split_v(op: Operation) -> list[ir.Value]:
    axis, sizes = op.axes(2)[0], op.numbers(1)
    rest = op.b.Sub(op.size(0, axis), sum(sizes) + 1)
    return _pieces(op, op.inputs[0], axis, op.vector([rest if size == -1 else size for size in sizes]))


def _pieces(op: Operation, x: ir.Value, axis: int, sizes: ir.Value | None) -> list[ir.Value]:
    count = len(op.operator.outputs)
    return list(op.b.Split(x, sizes, axis=axis, outputs=count)) if count > 1 else [x]


@rule("TILE", moves=True)
def _tile(op: Operation) -> ir.Value:
    return op.b.Tile(op.inputs[0], op.int64(1))


@rule("BROADCAST_TO", moves=True)
def _broadcast_to(op: Operation) -> ir.Value:
    return op.b.Expand(op.inputs[0], op.int64(1))


@rule("BROADCAST_ARGS")
def _broadcast_args(op: Operation) -> ir.Value:
    b = op.b
    return op.as_result(b.Shape(b.Expand(b.ConstantOfShape(op.int64(0)), op.int64(1))))


@rule("FILL", moves=True)
def _fill(op: Operation) -> ir.Value:
    return op.b.Expand(op.inputs[1], op.int64(0))


@rule("ZEROS_LIKE")
def _zeros_like(op: Operation) -> ir.Value:
    return op.b.Expand(op.scalar(0), op.b.Shape(op.inputs[0]))


@rule("RANGE")
def _range(op: Operation) -> ir.Value:
    return op.b.Range(*op.inputs)


@rule("REVERSE_V2", moves=True)
def _reverse(op: Operation) -> ir.Value:
    count = len(axes := op.axes(1))
    return op.b.Slice(op.inputs[0], [-1] * count, [BEFORE_START] * count, axes, [-1] * count)


@rule("REVERSE_SEQUENCE", moves=True)
def _reverse_sequence(op: Operation) -> ir.Value:
    b, front = op.b, [op.options.seqDim, op.options.batchDim]
    order = front + [axis for axis in range(op.rank(0)) if axis not in front]
    turned = b.ReverseSequence(op.transposed(0, order), op.int64(1), time_axis=0, batch_axis=1)
    return b.Transpose(turned, perm=np.argsort(order).tolist())


@rule("PAD", "PADV2", moves=True)
def _pad(op: Operation) -> ir.Value:
    return op.b.Pad(op.inputs[0], _pads(op), op.optional(2) and op.b.Reshape(op.inputs[2], []))


@rule("MIRROR_PAD", moves=True)
def _mirror_pad(op: Operation) -> ir.Value:
    b, x = op.b, op.inputs[0]
    if op.options.mode == schema.MirrorPadMode.REFLECT:
        return b.Pad(x, _pads(op), mode="reflect")
    for axis, (before, after) in enumerate(op.constant(1).tolist()):
        front = [b.Slice(x, [before - 1], [BEFORE_START], [axis], [-1])] if before else []
        back = [b.Slice(x, [-1], [-after - 1], [axis], [-1])] if after else []
        x = b.Concat(*front, x, *back, axis=axis)
    return x


def _pads(op: Operation) -> ir.Value:
    """From a pair for each axis to ONNX's order."""
    if (pairs := constant_of(op.inputs[1])) is not None:
        return op.vector(pairs.T.ravel().tolist())
    return op.b.Reshape(op.b.Transpose(op.int64(1)), [-1])


@rule("SPACE_TO_BATCH_ND", moves=True)
def _space_to_batch(op: Operation) -> ir.Value:
    """With `BATCH_TO_SPACE_ND`, it is how TensorFlow dilates a convolution. The result is [block, batch, ...]."""
    b, blocks = op.b, op.numbers(1)
    count = len(blocks)
    none = np.zeros([1, 2], np.int64)
    x = b.Pad(op.inputs[0], b.Reshape(b.Transpose(b.Concat(none, op.int64(2), none, axis=0)), [-1]))
    batch, *sizes, channels = (b.Gather(b.Shape(x), axis) for axis in range(count + 2))
    sizes = [b.Div(size, block) for size, block in zip(sizes, blocks, strict=True)]
    x = b.Reshape(x, op.vector([batch, *(n for pair in zip(sizes, blocks, strict=True) for n in pair), channels]))
    x = b.Transpose(x, perm=[*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)])
    return b.Reshape(x, op.vector([b.Mul(batch, int(np.prod(blocks))), *sizes, channels]))


@rule("BATCH_TO_SPACE_ND", moves=True)
def _batch_to_space(op: Operation) -> ir.Value:
    b, blocks = op.b, op.numbers(1)
    count = len(blocks)
    batch, *sizes, channels = (op.size(0, axis) for axis in range(count + 2))
    batch = b.Div(batch, int(np.prod(blocks)))
    x = b.Reshape(op.inputs[0], op.vector([*blocks, batch, *sizes, channels]))
    x = b.Transpose(x, perm=[count, *(n for axis in range(count) for n in (count + 1 + axis, axis)), 2 * count + 1])
    sizes = [b.Mul(size, block) for size, block in zip(sizes, blocks, strict=True)]
    before, after = (b.Gather(op.int64(2), side, axis=1) for side in (0, 1))
    x = b.Reshape(x, op.vector([batch, *sizes, channels]))
    return b.Slice(x, before, b.Sub(op.vector(sizes), after), list(range(1, count + 1)))
