"""Parts of tensors with dynamic dimensions.

PyTorch would size a slice by what holds for the example: `x[:, :10]` is all of an example of 8 frames, and so of any.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.internals import is_traced, layout_of, storage_of
from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim

MOST_KEPT = 1 << 16  # items at the end of a list or a tensor that grows without end
_with_gaps = WeakValueDictionary[int, Tensor]()  # by storage: the views that may skip parts of PyTorch's memory


class Tail(NamedTuple):
    """The end of a tensor that grows without end. No tensor in the graph holds the rest."""

    axis: int
    last: Tensor
    kept: int  # how many items it keeps from call to call
    keeps_last: Callable[[int], bool]  # whether it has that many, where the whole has. If not, the next attempt will


def tail_of(x: Any) -> Tail | None:
    current = recording()
    is_known = id(x) in current.origins.tails and current.constants.key(x) not in current.constants.written
    return current.origins.tails[id(x)][1] if is_known else None


def with_tail(x: Tensor, tail: Tail) -> Tensor:
    recording().origins.tails[id(x)] = x, tail
    return x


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
    if (tail := tail_of(x)) and part.axis == tail.axis and part.step > 0:
        back = 0 if part.length == 0 else sizes.dim(shape[part.axis]) - part.start
        if (most := sizes.bounds(back)[1]) <= MOST_KEPT and tail.keeps_last(most):
            inside = replace(part, start=sizes.shape(tail.last)[part.axis] - back, written=None)
            return recording().may_alias(view(tail.last, inside), x)
    shape[part.axis : part.axis + 1] = [] if part.length is None else [sizes.number(part.length)]
    (result,) = recording().mark(part, [x], [(shape, x.dtype)])
    if part.step != 1 or any(size != 1 for size in sizes.shape(x)[: part.axis]) or _has_gaps(x) or _is_out_of_order(x):
        _with_gaps[storage_of(result)] = result
    if tail and part.axis != tail.axis:
        axis = tail.axis - (part.length is None and part.axis < tail.axis)
        with_tail(result, tail._replace(axis=axis, last=view(tail.last, part)))
    return result


def _is_out_of_order(x: Tensor, taken_as: Callable[[Dim], Dim] = lambda size: size) -> bool:
    """Whether its last axis that is more than 1 long skips memory."""
    sizes = recording().sizes
    steps = [step for size, step in layout_of(x) if taken_as(sizes.dim(size)) != 1]
    return bool(steps) and taken_as(sizes.dim(steps[-1])) != 1


def may_be_contiguous(x: Tensor) -> bool:
    """A transposed tensor is, when a dynamic dimension is 1."""
    return not _is_out_of_order(x, lambda size: max(recording().sizes.low(size), 1))


def _has_gaps(x: Tensor) -> bool:
    return storage_of(x) in _with_gaps


def as_reshaped(result: Tensor, x: Tensor) -> Tensor:
    """A marker's result has no gaps, so it can always be reshaped in place. PyTorch may have to copy the slice."""
    if is_traced(x) and storage_of(result) != storage_of(x):
        return recording().may_alias(result, x) if may_be_contiguous(x) else result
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
