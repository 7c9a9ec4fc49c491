"""Operators that make constants and shapes, or only move data."""

import itertools
from functools import reduce

import numpy as np
import onnx_ir as ir

from deploykit.compiler.ir.expr import Const, Expr, apply, as_dim, cast, guard, integer, is_float
from deploykit.compiler.ir.tensor import LazyTensor, concatenate, replaced
from deploykit.compiler.ops.elementwise import broadcast_shape
from deploykit.compiler.ops.functions import where
from deploykit.compiler.walk import Node, constant, dtype_name, is_unbounded, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, ceil_div, product
from deploykit.symbolic.geometry import reshaped, slice_position

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


@operator("Constant")
def literal(node: Node) -> LazyTensor:
    (kind,) = node.source.attributes
    if kind != "value" and kind not in _LITERALS:
        raise DeploykitError(f"a constant given as {kind} is not supported")
    value = node.attribute(kind)
    return constant(value if kind == "value" else ir.tensor(np.array(value, _LITERALS[kind])))


@operator("ConstantOfShape")
def filled(node: Node) -> LazyTensor:
    (value,) = constant(node.attribute("value", ir.tensor(np.zeros(1, np.float32)))).items()
    return LazyTensor.full([node.extent(n) for n in node.emit.integers(node[0])], value)


@operator("Shape")
def shape(node: Node) -> LazyTensor:
    extents = node[0].shape[node.attribute("start") : node.attribute("end")]
    return LazyTensor.vector([integer(n) for n in extents], "int64")


@operator("Size")
def size(node: Node) -> LazyTensor:
    return LazyTensor.full([], integer(node[0].size))


@operator("Range")
def steps(node: Node) -> LazyTensor:
    start, limit, delta = (x.items()[0] for x in node.inputs)
    first, end, step = map(as_dim, (start, limit, delta))
    if first is not None and end is not None and isinstance(step, int) and step:
        count = ceil_div(end - first if step > 0 else first - end, abs(step))
    elif is_float(start.dtype):
        count = _float_steps(node, start, limit, delta)
    else:
        distance, stride = cast(limit, "int64") - cast(start, "int64"), cast(delta, "int64")
        # Division truncates, so a remainder that points the way of the steps is one step more.
        rest = apply("rem", distance, stride)
        count = node.emit.integer(distance / stride + cast(apply("where", stride > 0, rest > 0, rest < 0), "int64"))
    return LazyTensor.of([node.extent(dims.most(count, 0))], lambda i: start + cast(integer(i[0]), start.dtype) * delta)


def _float_steps(node: Node, start: Expr, limit: Expr, delta: Expr) -> Dim:
    """As ONNX Runtime counts them in float64. A microcontroller has no doubles, so float32's errors are carried."""
    if start.dtype == "float64":
        return node.emit.integer(cast(apply("ceil", (limit - start) / delta), "int64"))
    start, limit, stride = (where(delta < 0, -x, x) for x in (start, limit, delta))
    distance = limit - start
    rounded_limit = distance + start
    error = (limit - rounded_limit) - (start + (distance - rounded_limit))  # of the distance, by Knuth's TwoSum
    rest = apply("rem", distance, stride)
    rest = where(rest + rest > stride, rest - stride, rest)  # past the nearest whole step, exactly
    nearest = cast(apply("round", (distance - rest) / stride), "int64")
    count = node.emit.integer(nearest + cast(rest + error > 0, "int64"))
    node.emit.require((1 << 22) - count, "it has more steps than float32 can count. Count in integers, and cast")
    return count


@operator("EyeLike")
def eye(node: Node) -> LazyTensor:
    dtype = dtype_name(stated) if (stated := node.attribute("dtype")) else node[0].dtype
    k, one, zero = node.attribute("k"), Const(1, dtype), Const(0, dtype)
    return LazyTensor.of(node[0].shape, lambda i: guard([i[1] - i[0] - k, i[0] + k - i[1]], one, zero))


@operator("Trilu")
def triangle(node: Node) -> LazyTensor:
    x, (k,) = node[0], node.sizes("k", 1) or [0]
    above = x.axes[-1] - x.axes[-2] - k
    kept = integer(above if node.attribute("upper") else -above) >= 0
    return x.map(lambda value: apply("where", kept, value, 0))


@operator("Reshape")
def reshape(node: Node) -> LazyTensor:
    x, asked = node[0], [n if n == -1 else node.extent(n) for n in node.emit.integers(node[1])]
    shape = reshaped(x.shape, asked, node.attribute("allowzero"))
    node.emit.same(x.size, product(shape))
    return x.reshape(shape)


@operator("Flatten")
def flatten(node: Node) -> LazyTensor:
    x, axis = node[0], node.attribute("axis")
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(node: Node) -> LazyTensor:
    x = node[0]
    if (axes := node.axes(x.rank, 1)) is None:
        axes = [axis for axis, n in enumerate(x.shape) if n == 1]
        # With no axes given, a dynamic dimension of 1 would change the rank.
        for n in x.shape:
            if dims.low(n) <= 1 and not isinstance(n, int):
                node.emit.require(n - 2, "it names no axes, and the rank of its result varies")
    ones = node.emit.fitted(x, [1 if axis in axes else n for axis, n in enumerate(x.shape)])
    return ones.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


@operator("Unsqueeze")
def unsqueeze(node: Node) -> LazyTensor:
    x = node[0]
    rank = x.rank + len(node.numbers("axes", 1) or [])
    added, extents = node.axes(rank, 1) or [], iter(x.shape)
    return x.reshape([1 if axis in added else next(extents) for axis in range(rank)])


@operator("Transpose")
def transpose(node: Node) -> LazyTensor:
    x = node[0]
    order = [node.axis(x.rank, axis) for axis in node.attribute("perm", range(x.rank)[::-1])]
    if sorted(order) != list(range(x.rank)):
        raise DeploykitError(f"{order} is no order of {x.rank} axes")
    return x.transpose(order)


@operator("Expand")
def expand(node: Node) -> LazyTensor:
    x, asked = node[0], tuple(node.extent(n) for n in node.emit.integers(node[1]))
    shape = broadcast_shape(node.emit, x.shape, asked)
    return (node.emit.computed(x) if x.reads_data and product(shape) != x.size else x).broadcast(shape)


@operator("Tile")
def tile(node: Node) -> LazyTensor:
    x = node.emit.computed(node[0]) if node[0].reads_data else node[0]
    for axis, times in enumerate(node.emit.integers(node[1])):
        x = _wrapped(x, axis, 0, x.shape[axis] * node.extent(times))
    return x


def _wrapped(x: LazyTensor, axis: int, start: Dim, extent: Dim) -> LazyTensor:
    return x.along(axis, extent, lambda i: (i + start) % x.shape[axis])


@operator("Concat")
def concat(node: Node) -> LazyTensor:
    axis = node.axis(node[0].rank)
    parts = [x for x in node.inputs if x.size != 0] or node.inputs
    shape = parts[0].shape
    for x in parts:
        fitted = node.emit.fitted(x, replaced(shape, axis, *x.shape[axis : axis + 1]))
        shape = tuple(
            min(pair, key=lambda n: not isinstance(n, int)) for pair in zip(fitted.shape, x.shape, strict=True)
        )
    return concatenate([LazyTensor.of(replaced(shape, axis, x.shape[axis]), x.at) for x in parts], axis)


@operator("Split")
def split(node: Node) -> list[LazyTensor]:
    x, count = node[0], len(node.source.outputs)
    total = x.shape[axis := node.axis(x.rank)]
    if (lengths := node.sizes("split", 1)) is None:
        lengths = [ceil_div(total, count)] * (count - 1)
        lengths.append(total - sum(lengths))
    node.emit.same(total, sum(lengths))
    starts = itertools.accumulate([0, *lengths])
    return [x.slice(axis, start, node.extent(n)) for start, n in zip(starts, lengths, strict=False)]


@operator("Slice")
def slice_(node: Node) -> LazyTensor:
    x, starts, ends = node[0], node.sizes("starts", 1) or [], node.sizes("ends", 2) or []
    axes = node.axes(x.rank, 3) or range(len(starts))
    for axis, start, end, step in zip(axes, starts, ends, node.numbers("steps", 4) or [1] * len(starts), strict=True):
        if step == 0:
            raise DeploykitError("a step is 0")
        n = x.shape[axis]
        if step > 0:
            start, end = _position(node, start, n, 0, n), _position(node, end, n, 0, n)
        else:
            start, end = _position(node, start, n, 0, n - 1), _position(node, end, n, -1, n - 1)
        count = dims.most(ceil_div(end - start if step > 0 else start - end, abs(step)), 0)
        x = x.slice(axis, start, count, step if dims.high(count) > 1 else 1)
    return x


def _position(node: Node, given: Dim, extent: Dim, bottom: int, top: Dim) -> Dim:
    position = slice_position(given, extent, bottom, top)
    if isinstance(given, int) or not is_unbounded(dims.most(given, -given)):
        return position
    return node.emit.define(position, min(bottom, dims.low(top)), top)


@operator("Pad")
def pad(node: Node) -> LazyTensor:
    x, amounts = node[0], node.sizes("pads", 1) or []
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    axes = node.axes(x.rank, 3) or range(x.rank)
    sides = zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True)
    edges = [(axis, before, after) for axis, before, after in sides if (before, after) != (0, 0)]
    if mode != "constant":
        return reduce(lambda x, edge: _extended(node, x, mode, *edge), edges, node.emit.computed(x))
    corner, shape = list[Dim]([0] * x.rank), list(x.shape)
    for axis, before, after in edges:
        corner[axis], shape[axis] = before, node.extent(before + shape[axis] + after)
    return x.pad(corner, shape, fill.items()[0] if (fill := node.optional(2)) else None)


def _extended(node: Node, x: LazyTensor, mode: str, axis: int, before: Dim, after: Dim) -> LazyTensor:
    cropped = dims.most(-before, 0)
    x = x.slice(axis, cropped, n := node.extent(x.shape[axis] - cropped - dims.most(-after, 0)))
    before, after = node.extent(dims.most(before, 0)), node.extent(dims.most(after, 0))
    node.emit.require(n - 1, "there is nothing to pad with")
    if mode == "wrap":
        return _wrapped(x, axis, -before, before + n + after)
    if mode == "edge":
        return concatenate([x.slice(axis, 0, before, 0), x, x.slice(axis, n - 1, after, 0)], axis)
    node.emit.require(n - 1 - dims.most(before, after), "it reflects more elements than there are")
    return concatenate([x.slice(axis, before, before, -1), x, x.slice(axis, n - 2, after, -1)], axis)


@operator("DepthToSpace")
def depth_to_space(node: Node) -> LazyTensor:
    (batch, channels, height, width), block = node[0].shape, node.attribute("blocksize")
    depth = channels // block**2
    if node.choice("mode", "DCR", "CRD") == "DCR":
        x = node[0].reshape([batch, block, block, depth, height, width]).transpose([0, 3, 4, 1, 5, 2])
    else:
        x = node[0].reshape([batch, depth, block, block, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return x.reshape([batch, depth, height * block, width * block])
