"""A dynamic dimension never broadcasts, and `squeeze` keeps it. But `x[i : i + 1]` is meant to have one row.

It is dynamic only because it would be empty past the end. So where it is used as one row, the call checks that it is.
"""

import re
from itertools import count, zip_longest
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.recording import recording
from deploykit.frontends.pytorch.capture.tracing.sizes import either, is_whole
from deploykit.frontends.pytorch.capture.tracing.windows import padded, sliced
from deploykit.symbolic.dims import Dim

_BROADCASTS = re.compile(
    r"_*[ri]?(add|sub|mul|(true|floor)?div|pow|and|or|xor|[lg][te]|eq|ne|where|where_self|m(ax|in)imum|copy|"
    r"masked_fill|expand|expand_as|cosine_similarity)_*"
)
_SIGNS = {"add": 1, "__add__": 1, "__radd__": 1, "sub": -1, "__sub__": -1}


def note_offset(name: str, operands: list[Any], result: Any) -> None:
    """So that the ends of `x[position : position + 1]` are one number, where the position is a tensor."""
    if name in _SIGNS and len(operands) == 2 and isinstance(operands[0], Tensor) and is_whole(operands[1]):
        base, offset = operands
        if base.dtype == torch.int64:
            recording().origins.offsets[id(result)] = result, base, _SIGNS[name] * offset, _writes(base, result)


def _writes(*tensors: Tensor) -> list[int]:
    constants = recording().constants
    return [constants.writes[constants.key(x)] for x in tensors]


def _based(end: Any) -> tuple[Any, Any]:
    _, base, offset, writes = recording().origins.offsets.get(id(end), (end, end, 0, None))
    return (base, offset) if writes and writes == _writes(base, end) else (end, 0)


def cut(x: Tensor, axis: int, part: slice) -> Tensor:
    current, start, stop = recording(), part.start, part.stop
    (base, before), (other, after) = _based(start), _based(stop)
    if isinstance(base, Tensor) and base is other:
        start, stop = (number := base.item()) + before, number + after
    result = sliced(x, axis, start, stop, part.step)
    if is_whole(start) and is_whole(stop) and current.sizes.dim(stop) - current.sizes.dim(start) == 1:
        current.origins.single_rows.add(current.sizes.dim(result.shape[axis]))
    return result


def with_single_rows(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments. Those axes have a fixed size from here on, or in this call if the other operand may be empty."""
    if name != "squeeze" and not _BROADCASTS.fullmatch(name):
        return args
    operands = leaves((args, kwargs))
    sizes, rows = recording().sizes, recording().origins.single_rows
    shapes = [sizes.shape(x) for x in operands if isinstance(x, Tensor)]
    found: set[Dim] = set()
    if name == "squeeze":
        found = rows & {*([shapes[0][axis] for axis in operands[1:] if shapes[0]] or shapes[0])}
    elif name == "expand":
        shapes.append(tuple(sizes.dim(size) for size in operands[1:] if is_whole(size)))
    for axis, each in zip(count(-1, -1), zip_longest(*(x[::-1] for x in shapes), fillvalue=1), strict=False):
        column = {*each} - {1, -1}
        bounds = {size: (0, 1) if size in rows else sizes.bounds(size) for size in column if len(column) > 1}
        short = {size for size in bounds if bounds[size] == (0, 1)}
        if any(least > 0 and most > 1 for least, most in bounds.values()):
            found |= short
        elif long := [size for size in bounds if bounds[size][1] > 1]:
            for size in sorted(short, key=str):
                require(either(sizes.number(size) == 1, sizes.number(min(long, key=str)) == 0))
                args = tuple(_with_a_row(x, axis, size) for x in args)
    for size in sorted((size for size in found if not isinstance(size, int)), key=str):
        require(sizes.number(size) == 1)
    return args


def _with_a_row(x: Any, axis: int, size: Dim) -> Any:
    if not isinstance(x, Tensor) or x.dim() < -axis or recording().sizes.shape(x)[axis] != size:
        return x
    return recording().may_alias(padded(x, axis % x.dim(), 1), x)
