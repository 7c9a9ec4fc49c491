"""Index tensors with dynamic dimensions.

PyTorch would size a slice by what holds for the example: `x[:, :10]` is all of an example of 8 frames, and so of any.
"""

from types import EllipsisType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.conditions import require
from deploykit.frontends.pytorch.capture.recording import recording, refusal
from deploykit.frontends.pytorch.capture.sizes import both
from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.internals import is_contiguous, is_traced, storage_of
from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim

_with_gaps = WeakValueDictionary[int, Tensor]()  # by storage: the views that may skip parts of PyTorch's memory


def get_item(x: Tensor, index: Any) -> Tensor:
    x, rest = _windowed(x, index)
    return x if rest is None else x[rest]


def set_item(x: Tensor, index: Any, value: Any) -> None:
    x, rest = _windowed(x, index)
    if rest is not None:
        x[rest] = value
    elif isinstance(value, Tensor):
        x.copy_(value.reshape(value.shape[value.dim() - x.dim() :]) if value.dim() > x.dim() else value)
    else:
        x.copy_(torch.scalar_tensor(value, dtype=x.dtype))


def select(input: Tensor, dim: int, index: Any) -> Tensor:
    from deploykit.frontends.pytorch.capture.branches import Attempt, raise_unless  # which takes views in its turn

    sizes = recording().sizes
    at = position(index, size := sizes.dim(input.shape[dim]))
    if any(isinstance(construct, Attempt) for construct in recording().open):  # elsewhere the library checks it
        raise_unless(both(sizes.number(at) >= 0, sizes.number(size - at) > 0), IndexError("index out of range"))
    return view(input, Window(dim % input.dim(), at))


def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    sizes = recording().sizes
    size, count = sizes.dim(input.shape[dim]), sizes.dim(_number(length))
    first = position(start, size)
    for margin in (first, count, size - first - count):
        require(sizes.is_nonnegative(margin) or sizes.number(margin) >= 0)
    return view(input, Window(dim % input.dim(), first, sizes.most(count, 0)))


def sliced(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    return view(x, window(dim % x.dim(), slice(start, end, step), recording().sizes.dim(x.shape[dim])))


def view(x: Tensor, part: Window) -> Tensor:
    sizes, shape = recording().sizes, list(x.shape)
    if part == Window(part.axis, 0, sizes.dim(shape[part.axis])):
        return x
    shape[part.axis : part.axis + 1] = [] if part.length is None else [sizes.number(part.length)]
    (result,) = recording().mark(part, [x], [(shape, x.dtype)])
    if part.step != 1 or any(size != 1 for size in sizes.shape(x)[: part.axis]) or _has_gaps(x) or not is_contiguous(x):
        _with_gaps[storage_of(result)] = result
    return result


def _has_gaps(x: Tensor) -> bool:
    return storage_of(x) in _with_gaps


def as_reshaped(result: Tensor, x: Tensor) -> Tensor:
    """A marker's result has no gaps, so it can always be reshaped in place. PyTorch may have to copy the slice."""
    if not _has_gaps(x):
        return result
    before, after = ([size for size in recording().sizes.shape(each) if size != 1] for each in (x, result))
    return result if len(before) < 2 or before == after else recording().may_alias(result.clone(), x)


def padded(x: Tensor, axis: int, length: Any) -> Tensor:
    """With zeros at the end."""
    return torch.nn.functional.pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, length - x.shape[axis]])


def position(index: Any, size: Dim) -> Dim:
    """Counted from the front."""
    sizes = recording().sizes
    at = sizes.dim(_number(index))
    return at + size * sizes.holds(-at - 1)


def window(axis: int, part: slice, size: Dim) -> Window:
    """As Python slices a sequence of that size."""
    sizes, step = recording().sizes, 1 if part.step is None else _number(part.step)
    if not isinstance(step, int):
        raise refusal("slices with a step that is only known at run time. Index with torch.arange(start, end, step).")
    part = slice(*(None if given is None else _number(given) for given in (part.start, part.stop)))
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Dim) -> Dim:
        if isinstance(given, int) and given >= UNBOUNDED:  # TorchScript's way to say "to the end"
            return highest
        return default if given is None else sizes.least(sizes.most(position(given, size), lowest), highest)

    start, stop = bound(part.start, lowest if step > 0 else highest), bound(part.stop, highest if step > 0 else lowest)
    span = stop - start if step > 0 else start - stop
    length = dims.ceil_div(span if part.start is None or part.stop is None else sizes.most(span, 0), abs(step))
    first, last = (None if given is None else sizes.dim(given) for given in (part.start, part.stop))
    return Window(axis, recording().named(start), recording().named(length), step, (first, last))


def _number(index: Any) -> Any:
    if isinstance(index, Tensor):
        return index.item()
    return index if isinstance(index, torch.SymInt) else index.__index__()


def _is_position(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype != torch.bool
    return isinstance(index, torch.SymInt) or (hasattr(index, "__index__") and not _is_array_or_bool(index))


def _is_array_or_bool(index: Any) -> bool:
    return isinstance(index, bool) or getattr(index, "ndim", 0) > 0


def _windowed(x: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...] | None]:
    """The view that the slices and positions choose, and what is left to index it with, if anything."""
    is_spread = isinstance(index, list) and any(isinstance(part, slice | list | None) for part in index)
    parts = [_as_index(part) for part in (index if isinstance(index, tuple) or is_spread else [index])]
    spare = x.dim() - sum(map(_axes_taken, parts))
    widths = [spare if part is Ellipsis else _axes_taken(part) for part in parts]
    # A position at run time goes first, so that a loop sees which row is meant.
    for place in reversed([place for place, part in enumerate(parts) if isinstance(part, torch.SymInt)]):
        x = select(x, sum(widths[:place]), parts.pop(place))
    axis = 0
    rest: list[Any] = []
    for part in parts:
        if isinstance(part, slice):
            x, part = sliced(x, axis, part.start, part.stop, part.step), slice(None)
        elif part is None:
            x, part = x.unsqueeze(axis), slice(None)
        elif _is_position(part):
            x = select(x, axis, part)
            continue
        axis += spare if part is Ellipsis else _axes_taken(part)
        rest.append(part)
    return x, None if all(isinstance(part, slice | EllipsisType) for part in rest) else tuple(rest)


def _as_index(part: Any) -> Any:
    """Several positions, as a tensor."""
    if isinstance(part, list | tuple | np.ndarray):
        return torch.tensor(part)
    is_mask = is_traced(part) and part.dtype == torch.uint8
    return part.bool() if is_mask else torch.tensor(list(part)) if isinstance(part, range) else part


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1
