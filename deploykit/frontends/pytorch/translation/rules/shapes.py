"""Operators that make tensors, or move their elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from deploykit.frontends.pytorch.translation.rules.adapters import Rule, widened
from deploykit.frontends.pytorch.translation.scope import Operand, Scope, Untranslatable
from deploykit.symbolic.dims import Dim, most
from deploykit.symbolic.sizes import symbols

END = np.iinfo(np.int64).max
# These keep the elements in order.
RESHAPES = (
    "view",
    "_unsafe_view",
    "reshape",
    "reshape_as",
    "view_as",
    "flatten",
    "unflatten",
    "ravel",
    "squeeze",
    "unsqueeze",
)
_COPIES = "alias clone contiguous detach lift_fresh lift_fresh_copy positive real resolve_conj resolve_neg"


def _reshape(g: Scope, x: Operand, size: Sequence[Dim] = (), shape: Sequence[Dim] = (), **keys: Any) -> Any:
    """The size that was left open stays open, since its formula is the longest."""
    if keys.get("dtype", x.dtype) != x.dtype:
        raise Untranslatable("a view of a tensor's bits as another type")
    given = list(size or shape)
    is_open = -1 in given and all(n == -1 or g.formulas.is_nonnegative(n - 1) for n in given)
    if is_open and sum(not isinstance(n, int) for n in g.shape) > 1:
        return g.Reshape(x, g.sizes(given))
    return g.reshaped(x, g.shape)


def _squeeze(g: Scope, x: Operand, dim: Any = None) -> Any:
    """A dynamic dimension stays, even where it is 1."""
    named = range(x.rank) if dim is None else np.atleast_1d(dim) % max(x.rank, 1)
    axes = [int(axis) for axis in named if x.rank and x.shape[axis] == 1]
    if len(axes) != x.rank - len(g.shape):
        return g.reshaped(x, g.shape)
    return g.Squeeze(x, axes) if axes else x


def permuted(g: Scope, x: Any, order: Sequence[int]) -> Any:
    order = [axis % len(order) for axis in order]
    return x if order == sorted(order) else g.Transpose(x, perm=order)


def swapped(g: Scope, x: Operand, a: int, b: int) -> Any:
    order = list(range(x.rank))
    if order:
        order[a], order[b] = order[b], order[a]
    return permuted(g, x, order)


def _movedim(g: Scope, x: Operand, source: Any, destination: Any) -> Any:
    moved = np.moveaxis(np.empty(range(x.rank), bool), source, destination)
    return permuted(g, x, moved.shape)


def _expand(g: Scope, x: Operand, **_: Any) -> Any:
    return g.expanded(x, g.shape, x.dtype)


def _broadcast_in_dim(g: Scope, x: Operand, shape: Any, broadcast_dimensions: Sequence[int]) -> Any:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return g.Expand(g.Unsqueeze(x, added) if added else x, g.sizes(g.shape))


def _repeat(g: Scope, x: Operand, repeats: Sequence[Dim] = (), dims: Sequence[Dim] = ()) -> Any:
    counts = [*[1] * len(g.shape), *(repeats or dims)][-len(g.shape) :]
    shape = (*[1] * (len(g.shape) - x.rank), *x.shape)
    if all(1 in pair for pair in zip(shape, counts, strict=True)):
        return g.expanded(x, g.shape)
    return g.Tile(g.reshaped(x, shape), g.sizes(counts))


def _cat(g: Scope, tensors: Sequence[Operand], dim: int, **_: Any) -> Any:
    parts = [g.cast(x) for x in tensors if x.rank == len(g.shape) and x.shape[dim] != 0]
    return g.Concat(*parts, axis=dim % len(g.shape)) if parts[1:] else parts[0] if parts else g.filled(g.shape, 0)


def _stack(g: Scope, tensors: Sequence[Operand], dim: int, **_: Any) -> Any:
    axis = dim % len(g.shape)
    parts = [g.Unsqueeze(g.cast(x), [axis]) for x in tensors]
    return g.Concat(*parts, axis=axis) if parts[1:] else parts[0]


def _split(g: Scope, x: Operand, dim: int, **_: Any) -> Any:
    if len(g.results) == 1:
        return x
    return g.Split(x, g.sizes([part.shape[dim] for part in g.results]), axis=dim % x.rank, outputs=len(g.results))


def _slice(g: Scope, x: Operand, dim: int, start: Any, end: Any, step: Dim) -> Any:
    return g.Slice(x, *(g.sizes([n]) for n in (start or 0, END if end is None else end, dim, step)))


def _padded_by_index(g: Scope, x: Operand, pairs: Sequence[tuple[Dim, Dim]], wraps: bool) -> Any:
    """What wraps around is what is left once a negative width has cut its part off."""
    result: Any = x
    for axis, (before, after) in enumerate(pairs):
        if (before, after) != (0, 0):
            first, end = most(-before, 0), x.shape[axis] - most(-after, 0)
            places = g.Range(g.size(-before), g.size(x.shape[axis] + after), 1)
            if not wraps:
                places = g.Min(g.Max(places, 0), g.size(x.shape[axis] - 1))
            elif first == 0:
                places = g.Mod(places, g.size(end))
            else:
                places = g.Add(g.Mod(g.Sub(places, g.size(first)), g.size(end - first)), g.size(first))
            result = g.Gather(result, places, axis=axis)
    return result


def _pad(g: Scope, x: Operand, pad: Sequence[Dim], mode: str = "constant", value: Any = None) -> Any:
    pairs = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * x.rank][: x.rank][::-1]
    if all(pair == (0, 0) for pair in pairs):
        return x
    if mode == "circular" or (mode == "replicate" and any(isinstance(n, int) and n < 0 for n in pad)):
        return _padded_by_index(g, x, pairs, mode == "circular")
    widths = g.sizes([pair[side] for side in (0, 1) for pair in pairs])
    padded = g.Pad(x, widths, g.cast(value) if value else None, mode={"replicate": "edge"}.get(mode, mode))
    # A row that a loop pads to one length must be seen to have it, whatever its own was.
    evens_out = g.outer and symbols(*x.shape) - symbols(*g.shape)
    return g.Reshape(padded, g.sizes(g.shape), allowzero=1) if evens_out else padded


def _flip(g: Scope, x: Operand, dims: Sequence[int]) -> Any:
    if not x.rank or not dims:
        return x
    return g.Slice(x, [-1] * len(dims), [-END] * len(dims), list(dims), [-1] * len(dims))


def _arange(g: Scope, first: Any, end: Any = None, step: Any = 1, **_: Any) -> Any:
    bounds = (0, first, step) if end is None else (first, end, step)
    if not any(isinstance(x, bool | float | Operand) for x in bounds):
        return g.cast(Operand(g.Range(*map(g.size, bounds)), g.shape, torch.int64))
    counts = g.cast(Operand(g.Range(0, g.size(g.shape[0]), 1), g.shape, torch.int64))
    return g.Add(g.Mul(counts, g.cast(step)), g.cast(bounds[0]))


def _eye(g: Scope, n: Dim, **_: Any) -> Any:
    rows, columns = (g.Range(0, g.size(size), 1) for size in g.shape)
    return g.cast(Operand(g.Equal(g.Unsqueeze(rows, [1]), columns), g.shape, torch.bool))


def _filling(number: Any) -> Rule:
    return lambda g, first, **_: g.filled(g.shape, number)


def _triangle(upper: int) -> Rule:
    return widened(lambda g, x, diagonal, **_: g.Trilu(g.cast(x), g.size(diagonal), upper=upper))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_COPIES.split(), lambda g, x, **_: x),
    **dict.fromkeys(["to", "_to_copy", "type_as", "convert_element_type"], lambda g, x, **_: g.cast(x)),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(["expand", "expand_as", "broadcast_to"], _expand),
    **dict.fromkeys(["repeat", "tile"], _repeat),
    **dict.fromkeys(["split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk"], _split),
    **dict.fromkeys(["pad", "constant_pad_nd"], widened(_pad, _pad)),
    **dict.fromkeys(["movedim", "moveaxis"], _movedim),
    **dict.fromkeys(
        ["transpose", "swapdims"],
        lambda g, x, dim0=0, dim1=0, permutation=None: (
            permuted(g, x, permutation) if permutation else swapped(g, x, dim0, dim1)
        ),
    ),
    **dict.fromkeys(["t", "numpy_T"], lambda g, x: permuted(g, x, range(x.rank)[::-1])),
    **dict.fromkeys(["full", "new_full", "full_like"], lambda g, first, fill_value, **_: g.filled(g.shape, fill_value)),
    **dict.fromkeys(["zero", "empty_strided", "empty_permuted"], _filling(0)),
    **{
        spelling.format(name): _filling(number)
        for name, number in (("zeros", 0), ("ones", 1), ("empty", 0))
        for spelling in ("{}", "new_{}", "{}_like")
    },
    "arange": _arange,
    "broadcast_in_dim": _broadcast_in_dim,
    "broadcast_tensors": lambda g, tensors: [g.expanded(x, g.shape, x.dtype) for x in tensors],
    "cat": _cat,
    "copy": lambda g, x, src, **_: g.expanded(src, g.shape),
    "eye": _eye,
    "fill": lambda g, x, value: g.expanded(value, g.shape),
    "flip": _flip,
    "iota": lambda g, length, start, step, **_: _arange(g, start, start + length * step, step),
    "mT": lambda g, x: swapped(g, x, -1, -2),
    "narrow": lambda g, x, dim, start, length: _slice(g, x, dim, start, start + length or None, 1),
    "permute": lambda g, x, dims: permuted(g, x, dims),
    "scalar_tensor": lambda g, number, **_: g.cast(number),
    "select": lambda g, x, dim, index: g.Gather(x, g.size(index), axis=dim % x.rank),
    "slice": _slice,
    "squeeze": lambda g, x, dim=None, dimensions=None: _squeeze(g, x, dim if dimensions is None else dimensions),
    "stack": _stack,
    "swapaxes": lambda g, x, axis0, axis1: swapped(g, x, axis0, axis1),
    "tril": _triangle(0),
    "triu": _triangle(1),
    "unbind": lambda g, x, dim: [g.Gather(x, index, axis=dim % x.rank) for index in range(len(g.results))],
    "unsqueeze": lambda g, x, dim: g.Unsqueeze(x, [dim % len(g.shape)]),
}
