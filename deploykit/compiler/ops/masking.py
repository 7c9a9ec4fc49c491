"""NonZero and Compress, which `x[mask]` becomes. The data decides the result's length, and the mask's bounds it."""

import numpy as np

from deploykit.compiler.emitter import Emitter, address
from deploykit.compiler.ir.expr import Const, Expr, apply, integer, lookup
from deploykit.compiler.ir.tensor import LazyTensor, stack
from deploykit.compiler.ops.functions import equal, where
from deploykit.compiler.ops.reduction import running_totals
from deploykit.compiler.walk import Node, operator
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim


def _chosen(emit: Emitter, x: LazyTensor) -> LazyTensor:
    """The positions, in row-major order, of the elements that are not 0."""
    size = x.size
    mask = x.reshape([size]).map(lambda value: ~equal(value, 0))
    if mask.is_constant:
        return LazyTensor.constant(np.flatnonzero(mask.numpy()))
    if mask.value == Const(True, "bool"):  # how older exporters write `arange`
        return LazyTensor.of([size], lambda index: integer(index[0]))
    ranks = running_totals(emit, "add", mask.cast("int64"), 0)
    # Each chosen position goes to its rank among them, and all the others to one spare place at the end.
    chosen = emit.allocate([size + 1], "int64")

    def place(position: Dim) -> Dim:
        rank = ranks.at([position])
        return lookup(where(rank < ranks.at([position + 1]), rank, integer(size)), size + 1)

    emit.store(chosen.along(0, size, place), LazyTensor.of([size], lambda index: integer(index[0])))
    return chosen.slice(0, 0, emit.define(address(ranks.pick(0, size)), 0, size))


@operator("NonZero")
def non_zero(node: Node) -> LazyTensor:
    x = node[0] if node[0].rank else node[0].reshape([1])
    chosen = _chosen(node.emit, x)

    def coordinate(flat: Expr, axis: int) -> Expr:
        coarse = flat / integer(dims.product(x.shape[axis + 1 :]))
        return apply("rem", coarse, integer(x.shape[axis])) if axis else coarse

    return stack([chosen.map(lambda flat, axis=axis: coordinate(flat, axis)) for axis in range(x.rank)], 0)  # type: ignore[misc]


@operator("Compress")
def compress(node: Node) -> LazyTensor:
    x = node[0].reshape([node[0].size]) if node.attribute("axis") is None else node[0]
    axis, mask = node.axis(x.rank, node.attribute("axis", 0)), node[1]
    length = x.shape[axis]
    chosen = _chosen(node.emit, mask.slice(0, 0, dims.least(mask.size, length)))  # what lies past either is dropped
    return x.along(axis, chosen.size, lambda place: lookup(chosen.at([place]), length))
