"""Sorting, order statistics, and searching what is sorted."""

import math
from functools import partial
from typing import Any

from deploykit.frontends.pytorch.translation.rules.adapters import BOOL, FLOAT, INT, Rule, along_axis, typed, widened
from deploykit.frontends.pytorch.translation.rules.logic import alike
from deploykit.frontends.pytorch.translation.scope import Operand, Scope
from deploykit.symbolic import dims


def _topk(g: Scope, x: Operand, k: Any, dim: int, largest: bool, **_: Any) -> Any:
    """NaN counts as the largest. Equal values keep their order."""
    axis = dim % x.rank

    def order_of(keys: Any) -> Any:
        return g.TopK(keys, g.sizes([k]), axis=axis, largest=int(largest), outputs=2)[1]

    if x.dtype.is_floating_point:
        # No float lies above infinity, so NaN takes its key. A second order tells those two apart.
        infinity, is_gap = g.cast(math.inf, x.dtype), g.Not(g.Equal(x, x))
        keys = g.Where(is_gap, infinity, x)
        order = order_of(keys)
        ranks = g.Add(*(typed(g, flags, BOOL, FLOAT) for flags in (g.Equal(keys, infinity), is_gap)))
        order = g.Where(g.Equal(g.GatherElements(keys, order, axis=axis), infinity), order_of(ranks), order)
    else:
        order = order_of(g.cast(x, INT if x.dtype == BOOL else x.dtype))
    return [g.GatherElements(x, order, axis=axis), order]


def _sort(g: Scope, x: Operand, dim: int, descending: bool, **_: Any) -> Any:
    return _topk(g, x, x.shape[dim], dim, descending)


def _kthvalue(g: Scope, x: Operand, k: Any, dim: int, keepdim: bool) -> Any:
    return [g.Gather(part, [-1] if keepdim else -1, axis=dim) for part in _topk(g, x, k, dim, False)]


def _median(skips_nan: bool, g: Scope, x: Operand, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two in the middle."""
    if dim is None and 0 in x.shape:
        return g.filled((), math.nan)
    if dim is None:
        flat = Operand(g.Reshape(x, [-1]), (dims.product(x.shape),), x.dtype)
        if not x.dtype.is_floating_point or g.formulas.is_nonnegative(flat.shape[0] - 1):
            return _median(skips_nan, g, flat, 0)[0]
        # A spare NaN is the median of a selection that is empty.
        spare = Operand(g.Concat(flat, g.filled((1,), math.nan), axis=0), (flat.shape[0] + 1,), x.dtype)
        middle, gaps = _median(True, g, spare, 0)[0], g.ReduceSum(typed(g, g.IsNaN(spare), BOOL, INT), keepdims=0)
        return middle if skips_nan else g.Where(g.Greater(gaps, 1), g.cast(math.nan), middle)
    middle = (x.shape[dim] - 1) // 2
    if not x.dtype.is_floating_point:
        return _kthvalue(g, x, middle + 1, dim, keepdim)
    gaps = typed(g, g.IsNaN(x), BOOL, INT)
    missing, order = g.ReduceSum(gaps, [dim]), _topk(g, x, middle + 1, dim, False)[1]
    if skips_nan:
        rank = g.Div(g.Sub(g.size(x.shape[dim] - 1), missing), 2)  # -1 / 2 is 0, for a row that is all NaN
        place = g.GatherElements(order, rank, axis=dim)
    else:
        place = g.Where(g.Greater(missing, 0), g.ArgMax(gaps, axis=dim), g.Gather(order, [-1], axis=dim))
    return [part if keepdim else g.Squeeze(part, [dim]) for part in (g.GatherElements(x, place, axis=dim), place)]


def _searchsorted(
    g: Scope, boundaries: Operand, self: Any, right: bool, side: str | None = None, sorter: Any = None, **_: Any
) -> Any:
    """It counts the boundaries that are not above each value, so their order is of no account."""
    edges, values = alike(g, boundaries, self)
    rows = g.Unsqueeze(edges, [-2]) if boundaries.rank > 1 else edges
    is_above = g.op("Greater" if right or side == "right" else "GreaterOrEqual", rows, g.Unsqueeze(values, [-1]))
    return g.ReduceSum(typed(g, g.Not(is_above), BOOL), [-1], keepdims=0)


RULES: dict[str, Rule] = {
    "argsort": along_axis(lambda g, x, **keys: _sort(g, x, **keys)[1]),
    "bucketize": lambda g, x, boundaries, **keys: _searchsorted(g, boundaries, x, **keys),
    "kthvalue": along_axis(_kthvalue),
    "median": along_axis(widened(partial(_median, False))),
    "nanmedian": along_axis(widened(partial(_median, True))),
    "searchsorted": _searchsorted,
    "sort": along_axis(_sort),
    "topk": along_axis(_topk),
}
