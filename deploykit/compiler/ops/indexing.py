"""Gathers and scatters. Every index is checked before it is used, and a bad one ends the call with a status."""

from collections.abc import Callable, Sequence

import numpy as np

from deploykit.compiler.compiled import Fault
from deploykit.compiler.emitter import Emitter, address
from deploykit.compiler.ir.expr import Expr, apply, as_dim, cast, integer, lookup
from deploykit.compiler.ir.kernel import TopK
from deploykit.compiler.ir.tensor import LazyTensor, Shape, replaced
from deploykit.compiler.ops.functions import equal, where
from deploykit.compiler.walk import Node, operator
from deploykit.symbolic.dims import Dim, high, low, product


def check_range(emit: Emitter, x: LazyTensor, bottom: Dim, top: Dim) -> None:
    x, known = x.distinct().cast("int64"), as_dim(x.value)
    if x.size == 0 or (known is not None and low(known - bottom) >= 0 and low(top - known) >= 0):
        return
    if x.is_constant:
        margins = [int(x.numpy().min()) - bottom, top - int(x.numpy().max())]
    elif x.size == 1:
        (value,) = emit.integers(x)
        margins = [value - bottom, top - value]
    else:
        outside = x.map(lambda i: cast((i < integer(bottom)) | (i > integer(top)), "uint8"))
        margins = [-emit.integers(emit.reduce("max", outside, range(x.rank)))[0]]
    for margin in margins:
        emit.require(margin, "an index is out of range", Fault.INDEX)


def positions(emit: Emitter, indices: LazyTensor, count: Dim) -> Callable[[Sequence[Dim]], Dim]:
    """Check `indices` into an axis of `count`, and give the position that each stands for."""
    if indices.is_constant and indices.size != 0:
        indices = _affine(indices.numpy()) or indices
    elif indices.reads_data:
        indices = emit.computed(indices)
    check_range(emit, indices, -count, count - 1)
    forward = indices.cast("int64").map(lambda i: where(i < 0, i + integer(count), i))
    return lambda index: lookup(forward.at(index), count)


def _affine(indices: np.ndarray) -> LazyTensor | None:
    """Evenly spaced constants, as unfolding and slice updates bring them, need no table."""
    first = int(indices.flat[0])
    steps = [int(np.take(indices, min(1, n - 1), axis).flat[0]) - first for axis, n in enumerate(indices.shape)]
    formula = LazyTensor.of(indices.shape, lambda i: integer(first + sum(map(product, zip(i, steps, strict=True)))))
    return formula if np.array_equal(formula.numpy(), indices) else None


@operator("Gather")
def gather(node: Node) -> LazyTensor:
    x, indices = node[0], node[1]
    axis = node.axis(x.rank)
    position, end = positions(node.emit, indices, x.shape[axis]), axis + indices.rank
    shape = replaced(x.shape, axis, *indices.shape)
    return LazyTensor.of(shape, lambda i: x.at([*i[:axis], position(i[axis:end]), *i[end:]]))


def _elements(node: Node, x: LazyTensor) -> LazyTensor:
    """The view of `x` that GatherElements reads and ScatterElements writes."""
    indices, axis = node.emit.fitted(node[1], node[1].shape[: x.rank]), node.axis(x.rank)
    for other in set(range(x.rank)) - {axis}:
        node.emit.require(x.shape[other] - indices.shape[other], "its indices are larger than its data")
    position = positions(node.emit, indices, x.shape[axis])
    return LazyTensor.of(indices.shape, lambda i: x.at(replaced(i, axis, position(i))))


def _slices(node: Node, x: LazyTensor, batch: int = 0) -> LazyTensor:
    """The view of `x` that GatherND reads and ScatterND writes."""
    indices = node.emit.fitted(node[1], (*x.shape[:batch], *node[1].shape[batch:]))
    outer, depth = indices.rank - 1, high(indices.shape[-1])
    node.emit.same(depth, indices.shape[-1])
    columns = [positions(node.emit, indices.pick(outer, k), x.shape[batch + k]) for k in range(depth)]

    def element(index: Shape) -> Expr:
        return x.at([*index[:batch], *(column(index[:outer]) for column in columns), *index[outer:]])

    return LazyTensor.of([*indices.shape[:-1], *x.shape[batch + depth :]], element)


@operator("GatherElements")
def gather_elements(node: Node) -> LazyTensor:
    return _elements(node, node[0])


@operator("GatherND")
def gather_slices(node: Node) -> LazyTensor:
    return _slices(node, node[0], node.attribute("batch_dims"))


@operator("ScatterElements", "ScatterND")
def scatter(node: Node) -> LazyTensor:
    x, updates = node[0], node[2]
    reduction = node.choice("reduction", None, "none", "add", "mul", "min", "max") or "none"
    if node.op == "ScatterND" and reduction == "none" and (box := _box(node[1], x.shape)):
        corner, shape = box
        node.emit.same(updates.size, product(shape))
        return x.updated(corner, updates.reshape(shape))
    result = node.emit.copy(x)
    target = (_slices if node.op == "ScatterND" else _elements)(node, result)
    updates = node.emit.fitted(updates, target.shape)
    if reduction != "none":
        updates = target.map(lambda old: apply(reduction, old, updates.at(target.axes)))
    node.emit.store(target, updates)
    return result


def _box(indices: LazyTensor, shape: Shape) -> tuple[list[Dim], list[Dim]] | None:
    """The corner and shape of a slice update, which is how PyTorch writes `x[a:b] = y`."""
    if not indices.is_constant or indices.size == 0:
        return None
    points = indices.numpy().reshape(-1, high(indices.shape[-1]))
    corner, extents = points[0], points[-1] - points[0] + 1
    inside = corner.min() >= 0 and all(end < low(n) for end, n in zip(points[-1], shape, strict=False))
    if not inside or extents.min() < 1 or extents.prod() != len(points):
        return None
    if not np.array_equal(points - corner, np.indices(extents).reshape(len(extents), -1).T):
        return None
    return [*corner.tolist(), *[0] * (len(shape) - len(corner))], [*extents.tolist(), *shape[len(corner) :]]


@operator("ReverseSequence")
def reverse_sequence(node: Node) -> LazyTensor:
    x, time, batch = node[0], node.attribute("time_axis"), node.attribute("batch_axis")
    lengths = node.emit.computed(node.emit.fitted(node[1], [x.shape[batch]]))
    check_range(node.emit, lengths, 0, x.shape[time])

    def element(index: Shape) -> Expr:
        step, length = integer(index[time]), cast(lengths.at([index[batch]]), "int64")
        return x.at(replaced(index, time, lookup(where(step < length, length - 1 - step, step), x.shape[time])))

    return LazyTensor.of(x.shape, element)


@operator("OneHot")
def one_hot(node: Node) -> LazyTensor:
    indices, (off, on) = node.emit.computed(node[0].cast("int64")), node[2].items()
    axis, depth = node.axis(indices.rank + 1), node.extent(node.emit.integers(node[1].cast("int64"))[0])

    def element(index: Shape) -> Expr:
        chosen = indices.at(replaced(index, axis))
        return where(equal(chosen, integer(index[axis])) | equal(chosen, integer(index[axis] - depth)), on, off)

    return LazyTensor.of([*indices.shape[:axis], depth, *indices.shape[axis:]], element)


@operator("TopK")
def top_k(node: Node) -> list[LazyTensor]:
    emit, axis = node.emit, node.axis(node[0].rank)
    x, (k,) = node[0].move_axis(axis, -1), node.sizes("k", 1) or [0]
    *outer, length = x.shape
    for margin in (k, length - k):
        emit.require(margin, "it asks for more elements than there are")
    k = k if low(k) >= 0 and low(length - k) >= 0 else emit.define(k, 0, length)
    if length == 1 and k == 1:
        return [node[0], LazyTensor.full(node[0].shape, integer(0))]
    values, places = (emit.allocate([*outer, k], dtype) for dtype in (x.dtype, "int64"))
    source = emit.addressable(x)
    largest = bool(node.attribute("largest"))
    emit.call(TopK(address(source), address(values), address(places), product(outer), length, k, largest))
    return [values.move_axis(-1, axis), places.move_axis(-1, axis)]
