"""Operators that read or write at positions that a tensor gives."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.frontends.pytorch.translation.rules.adapters import (
    BOOL,
    INT,
    Rule,
    along_axis,
    converted,
    typed,
    widened,
)
from deploykit.frontends.pytorch.translation.rules.logic import where
from deploykit.frontends.pytorch.translation.rules.reductions import positions_along
from deploykit.frontends.pytorch.translation.rules.shapes import permuted
from deploykit.frontends.pytorch.translation.scope import Operand, Scope
from deploykit.graph.edit import operands
from deploykit.graph.operators import MOVES
from deploykit.symbolic import dims

_OUTSIDE = np.iinfo(np.int32).max  # of any axis
_FINDERS = {("ArgMax", 0), ("ArgMin", 0), ("NonZero", 0), ("TopK", 1)}


def from_front(g: Scope, index: Operand) -> Any:
    """ONNX counts a negative index from the end. Where PyTorch rejects one, it must be out of range instead."""
    value = g.cast(index, INT)
    if bool((index.fold() >= 0).all()) if index.fold else _is_position(value):
        return value
    return g.Where(g.Less(value, 0), _OUTSIDE, value)


def _is_position(index: ir.Value) -> bool:
    """Whether an operator that finds positions has made it."""
    while (node := index.producer()) and node.op_type in MOVES and index.index() == 0:
        index = operands(node)[0]
    return node is not None and (node.op_type, index.index()) in _FINDERS


class _Positions:
    """The index tensors of `x[a, :, b]`, as GatherND and ScatterND want them once their axes are in front."""

    def __init__(self, g: Scope, x: Operand, indices: Sequence[Operand | None]) -> None:
        self.axes: list[int] = []
        self.parts: list[Any] = []
        self.rank = axis = 0
        for index in indices:
            if index is not None and index.dtype == BOOL:
                found = g.NonZero(index)
                self.parts += [g.Gather(found, row) for row in range(index.rank)]
            elif index is not None:
                self.parts.append(g.cast(index, INT))
            if index is not None:
                self.rank = max(self.rank, 1 if index.dtype == BOOL else index.rank)
            added = len(self.parts) - len(self.axes)
            self.axes += range(axis, axis + added)
            axis += max(added, 1)
        self.order = [*self.axes, *(axis for axis in range(x.rank) if axis not in self.axes)]
        self._g = g
        # The indices' own axes stay where they were if those are adjacent.
        place = self.axes[0] if self.axes[-1] - self.axes[0] == len(self.axes) - 1 else 0
        after = range(self.rank + place, self.rank + x.rank - len(self.axes))
        self.result_order = [*range(self.rank, self.rank + place), *range(self.rank), *after]

    def joined(self) -> Any:
        g, parts = self._g, self.parts
        shape = g.Shape(reduce(g.Add, parts))
        return g.Concat(*(g.Unsqueeze(g.Expand(part, shape) if parts[1:] else part, [-1]) for part in parts), axis=-1)


def _index(g: Scope, x: Operand, indices: Sequence[Operand | None]) -> Any:
    at = _Positions(g, x, indices)
    if len(at.axes) == 1:
        return g.Gather(x, at.parts[0], axis=at.axes[0])
    return permuted(g, g.GatherND(permuted(g, x, at.order), at.joined()), at.result_order)


def _index_put(g: Scope, x: Operand, indices: Sequence[Any], values: Operand, accumulate: bool, **_: Any) -> Any:
    *skipped, mask = indices
    if mask and mask.dtype == BOOL and not any(skipped) and set(values.shape) <= {1} and not accumulate:
        trailing = range(mask.rank, x.rank - len(skipped))
        spread = Operand(g.Unsqueeze(mask, list(trailing)) if trailing else mask.value, (), BOOL)
        return where(g, spread, Operand(g.reshaped(values, []), (), values.dtype), x)
    at = _Positions(g, x, indices)
    moved, places = permuted(g, g.cast(x), at.order), at.joined()
    rank = len(at.result_order)
    updates = g.reshaped(converted(g, values, g.dtype), ((1,) * rank + values.shape)[values.rank :])
    shape = g.Concat(g.Shape(places, end=-1), g.sizes([x.shape[axis] for axis in at.order[len(at.axes) :]]), axis=0)
    updates = g.Expand(permuted(g, updates, np.argsort(at.result_order).tolist()), shape)
    written = g.ScatterND(moved, places, updates, reduction="add" if accumulate else None)
    return permuted(g, written, np.argsort(at.order).tolist())


def _scatter(
    g: Scope,
    x: Operand,
    dim: int,
    index: Operand,
    src: Any = None,
    value: Any = None,
    reduce: str | None = None,
    include_self: bool = True,
    **_: Any,
) -> Any:
    if 0 in index.shape:
        return g.cast(x)
    if src is None or not src.rank:
        updates = g.expanded(value if src is None else src, index.shape)
    else:
        updates = (
            g.cast(src) if src.shape == index.shape else g.Slice(g.cast(src), [0] * src.rank, g.sizes(index.shape))
        )
    places = from_front(g, index)

    def scattered(into: Any, items: Any, reduction: str | None = None) -> Any:
        return g.ScatterElements(into, places, items, axis=dim, reduction=reduction)

    if reduce is None:
        return scattered(g.cast(x), updates)
    if reduce in ("amax", "amin"):
        if any(m != n for axis, (m, n) in enumerate(zip(x.shape, index.shape, strict=True)) if axis != dim % x.rank):
            return NotImplemented
        start = g.cast(x) if include_self else scattered(g.cast(x), updates)
        return _scattered_extremes(g, reduce[1:].title(), start, dim % x.rank, places, updates)
    if reduce == "mean" and not g.dtype.is_floating_point:
        return NotImplemented
    is_product = reduce in ("multiply", "prod")
    start = g.cast(x) if include_self else scattered(g.cast(x), g.filled(index.shape, int(is_product)))
    totals = scattered(start, updates, "mul" if is_product else "add")
    if reduce != "mean":
        return totals
    counts = scattered(g.filled(x.shape, int(include_self)), g.filled(index.shape, 1), "add")
    return g.Div(totals, g.Max(counts, g.cast(1)))


def _scattered_extremes(g: Scope, op_type: str, start: Any, axis: int, places: Any, updates: Any) -> Any:
    """The exported opset scatters only sums and products, so each position looks at every update."""
    positions = g.Range(0, g.size(g.shape[axis]), 1)
    checked, column = g.Gather(positions, places), g.Unsqueeze(positions, list(range(1, len(g.shape) - axis + 1)))
    old = g.Unsqueeze(start, [axis + 1])
    offered = g.Where(g.Equal(g.Unsqueeze(checked, [axis]), column), g.Unsqueeze(updates, [axis]), old)
    return g.op(op_type, start, g.op(f"Reduce{op_type}", offered, axes=[axis + 1], keepdims=0))


def _spread(g: Scope, x: Operand, dim: int, index: Operand) -> Operand:
    """A list of positions along an axis, as the index of a scatter."""
    shape = tuple(dims.product(index.shape) if axis == dim % x.rank else size for axis, size in enumerate(x.shape))
    column = g.Reshape(g.cast(index, INT), [-1 if axis == dim % x.rank else 1 for axis in range(x.rank)])
    return Operand(g.Expand(column, g.sizes(shape)), shape, INT)


def _index_fill(g: Scope, x: Operand, dim: int, index: Operand, value: Any) -> Any:
    places = _spread(g, x, dim, index)
    return g.ScatterElements(x, places, g.expanded(value, places.shape), axis=dim)


def _index_copy(g: Scope, x: Operand, dim: int, index: Operand, source: Operand, **keys: Any) -> Any:
    return _scatter(g, x, dim, _spread(g, x, dim, index), source, **keys)


def _index_add(g: Scope, x: Operand, dim: int, index: Operand, source: Operand, alpha: Any, **_: Any) -> Any:
    scaled = source if alpha == 1 else Operand(g.Mul(g.cast(source), g.cast(alpha)), source.shape, g.dtype)
    return _index_copy(g, x, dim, index, scaled, reduce="add")


def _index_select(g: Scope, x: Operand, dim: int, index: Operand, **_: Any) -> Any:
    places = from_front(g, index)
    return g.Gather(x, places if index.rank else g.Unsqueeze(places, [0]), axis=dim % x.rank)


def _nonzero(g: Scope, x: Operand) -> Any:
    """[axes, count]"""
    return g.NonZero(g.cast(x, BOOL))


def _masked_select(g: Scope, x: Operand, mask: Operand) -> Any:
    shape = g.Shape(g.And(g.cast(x, BOOL), mask)) if x.shape != mask.shape else g.sizes(x.shape)
    values, flags = (g.Reshape(g.Expand(each, shape), [-1]) for each in (x, mask))
    return g.Gather(values, g.Gather(g.NonZero(flags), 0))


def _masked_scatter(g: Scope, x: Operand, mask: Operand, source: Operand) -> Any:
    """Each chosen element counts its place in the source. The others read a spare one in front of it."""
    flags = g.Reshape(g.expanded(mask, g.shape, INT), [-1])
    places = g.reshaped(g.Mul(g.CumSum(flags, 0), flags), g.shape)
    items = g.Concat(g.filled((1,), 0), g.reshaped(source, [dims.product(source.shape)]), axis=0)
    return where(g, mask, Operand(g.Gather(items, places), g.shape, g.dtype), x)


def _one_hot(g: Scope, x: Operand, num_classes: Any) -> Any:
    classes = g.Range(0, g.size(num_classes), 1)
    checked = g.Gather(classes, from_front(g, x))
    return typed(g, g.Equal(g.Unsqueeze(checked, [-1]), classes), BOOL)


def _repeated_positions(g: Scope, counts: Any, length: Any) -> Any:
    """Each position as often as its count says: the number of runs that have ended before each place."""
    ends, total = g.CumSum(counts, 0), g.ReduceSum(counts, keepdims=0)
    places = g.Where(g.Less(counts, 0), _OUTSIDE, ends)
    room = g.Range(0, g.Add(total, 1), 1)
    marks = g.ScatterElements(g.Mul(room, 0), places, g.filled((length,), 1, INT), reduction="add")
    return g.Slice(g.CumSum(marks, 0), [0], [-1])


def _repeat_interleave(g: Scope, x: Operand, repeats: Any = None, dim: int | None = None, **_: Any) -> Any:
    if repeats is None:  # `x` holds the counts
        return typed(g, _repeated_positions(g, g.cast(x, INT), x.shape[0]), INT)
    if isinstance(repeats, Operand):
        length = dims.product(x.shape) if dim is None else x.shape[dim]
        places = _repeated_positions(g, g.expanded(repeats, (length,), INT), length)
        return g.Gather(g.Reshape(x, [-1]) if dim is None else x, places, axis=dim)
    axis = x.rank if dim is None else dim % x.rank + 1
    spread = g.Expand(g.Unsqueeze(x, [axis]), g.sizes([*[1] * axis, repeats, *[1] * (x.rank - axis)]))
    return g.reshaped(spread, g.shape)


def _diagonal(g: Scope, x: Operand, offset: int, dim1: int, dim2: int) -> Any:
    axes = [dim1 % x.rank, dim2 % x.rank]
    moved = permuted(g, x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    rows, columns = (x.shape[axis] for axis in axes)
    steps = positions_along(g, Operand(moved, g.shape, INT), -1)
    places = g.Add(g.Mul(steps, g.size(columns + 1)), g.size(offset if offset >= 0 else -offset * columns))
    return g.Gather(g.reshaped(moved, (*g.shape[:-1], rows * columns)), places, axis=-1)


def _put(g: Scope, x: Operand, accumulate: bool, **keys: Any) -> Any:
    """A plain write needs no arithmetic, and so no wider type."""
    return (widened(_index_put) if accumulate else _index_put)(g, x, accumulate=accumulate, **keys)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    **dict.fromkeys(["index_put", "_unsafe_index_put"], _put),
    **dict.fromkeys(["scatter", "scatter_reduce"], along_axis(widened(_scatter))),
    **dict.fromkeys(["index_copy", "index_reduce"], along_axis(widened(_index_copy))),
    "diagonal": _diagonal,
    "embedding": lambda g, weight, indices, **_: g.Gather(weight, from_front(g, indices)),
    "gather": along_axis(lambda g, x, dim, index, **_: g.GatherElements(x, from_front(g, index), axis=dim)),
    "index_add": along_axis(widened(_index_add)),
    "index_fill": along_axis(_index_fill),
    "index_select": along_axis(_index_select),
    "masked_scatter": _masked_scatter,
    "masked_select": _masked_select,
    "nonzero": lambda g, x: g.Transpose(_nonzero(g, x), perm=[1, 0]) if x.rank else NotImplemented,
    "nonzero_numpy": lambda g, x: [g.Gather(_nonzero(g, x), axis) for axis in range(max(x.rank, 1))],
    "one_hot": _one_hot,
    "repeat_interleave": _repeat_interleave,
    "scatter_add": along_axis(widened(lambda g, x, **keys: _scatter(g, x, reduce="add", **keys))),
    "take": lambda g, x, index: g.Gather(g.Reshape(x, [-1]), index),
}
