"""Operators that read or write at positions that a tensor gives."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from deploykit.frontends.pytorch.translation.rules.elementwise import where
from deploykit.frontends.pytorch.translation.rules.shapes import permuted
from deploykit.frontends.pytorch.translation.scope import Operand, Scope

INT = torch.int64


class _Positions:
    """The index tensors of `x[a, :, b]`, as GatherND and ScatterND want them once their axes are in front."""

    def __init__(self, g: Scope, x: Operand, indices: Sequence[Operand | None]) -> None:
        self.axes: list[int] = []
        self.parts: list[Any] = []
        self.rank = axis = 0
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                found = g.NonZero(index)
                self.parts += [g.Gather(found, row) for row in range(index.rank)]
            elif index is not None:
                self.parts.append(g.cast(index, INT))
            if index is not None:
                self.rank = max(self.rank, 1 if index.dtype == torch.bool else index.rank)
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
    if mask and mask.dtype == torch.bool and not any(skipped) and set(values.shape) <= {1} and not accumulate:
        trailing = range(mask.rank, x.rank - len(skipped))
        spread = Operand(g.Unsqueeze(mask, list(trailing)) if trailing else mask.value, (), torch.bool)
        return where(g, spread, Operand(g.reshaped(values, []), (), values.dtype), x)
    at = _Positions(g, x, indices)
    moved, places = permuted(g, x, at.order), at.joined()
    rank = len(at.result_order)
    updates = g.Unsqueeze(g.cast(values), list(range(rank - values.rank))) if rank > values.rank else g.cast(values)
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
    **keys: Any,
) -> Any:
    reductions = {None: None, "add": "add", "sum": "add", "multiply": "mul", "prod": "mul"}
    if reduce not in reductions or not keys.get("include_self", True):
        return NotImplemented
    if src is None or not src.rank:
        updates = g.expanded(value if src is None else src, index.shape)
    else:
        updates = (
            g.cast(src) if src.shape == index.shape else g.Slice(g.cast(src), [0] * src.rank, g.sizes(index.shape))
        )
    return g.ScatterElements(x, g.cast(index, INT), updates, axis=dim, reduction=reductions[reduce])


def _along(g: Scope, x: Operand, dim: int, index: Operand, source: Any) -> Any:
    """index_copy and index_fill."""
    shape = tuple(index.shape[0] if axis == dim % x.rank else size for axis, size in enumerate(x.shape))
    column = g.Reshape(g.cast(index, INT), [-1 if axis == dim % x.rank else 1 for axis in range(x.rank)])
    return g.ScatterElements(x, g.Expand(column, g.sizes(shape)), g.expanded(source, shape), axis=dim)


def _index_select(g: Scope, x: Operand, dim: int, index: Operand, **_: Any) -> Any:
    return g.Gather(x, index if index.rank else g.Unsqueeze(index, [0]), axis=dim % x.rank)


def _masked_select(g: Scope, x: Operand, mask: Operand) -> Any:
    shape = g.Shape(g.And(g.cast(x, torch.bool), mask)) if x.shape != mask.shape else g.sizes(x.shape)
    values, flags = (g.Reshape(g.Expand(each, shape), [-1]) for each in (x, mask))
    return g.Gather(values, g.Gather(g.NonZero(flags), 0))


def _one_hot(g: Scope, x: Operand, num_classes: Any) -> Any:
    classes = g.Range(0, g.size(g.shape[-1]), 1)
    return g.cast(Operand(g.Equal(g.Unsqueeze(x, [-1]), classes), g.shape, torch.bool))


def _topk(g: Scope, x: Operand, k: Any, dim: int, largest: bool, **_: Any) -> Any:
    return g.TopK(x, g.sizes([k]), axis=dim % x.rank, largest=int(largest), outputs=2)


def _sort(g: Scope, x: Operand, dim: int, descending: bool, **_: Any) -> Any:
    return _topk(g, x, x.shape[dim], dim, descending)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    **dict.fromkeys(["index_put", "_unsafe_index_put"], _index_put),
    **dict.fromkeys(["scatter", "scatter_reduce"], _scatter),
    "argsort": lambda g, x, **keys: _sort(g, x, **keys)[1],
    "embedding": lambda g, weight, indices, **_: g.Gather(weight, indices),
    "gather": lambda g, x, dim, index, **_: g.GatherElements(x, index, axis=dim),
    "index_copy": _along,
    "index_fill": lambda g, x, dim, index, value: _along(g, x, dim, index, value),
    "index_select": _index_select,
    "masked_select": _masked_select,
    "nonzero": lambda g, x: g.Transpose(g.NonZero(x), perm=[1, 0]),
    "nonzero_numpy": lambda g, x: [g.Gather(g.NonZero(x), axis) for axis in range(x.rank)],
    "one_hot": _one_hot,
    "scatter_add": lambda g, x, **keys: _scatter(g, x, reduce="add", **keys),
    "sort": _sort,
    "take": lambda g, x, index: g.Gather(g.Reshape(x, [-1]), index),
    "topk": _topk,
}
