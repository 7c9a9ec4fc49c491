"""A tensor's subscripts, as windows and whatever is left for PyTorch to index with."""

from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import is_in_try, raise_unless
from deploykit.frontends.pytorch.capture.operators.broadcasting import cut
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, recording
from deploykit.frontends.pytorch.capture.tracing.sizes import both
from deploykit.frontends.pytorch.capture.tracing.windows import position, sliced, view
from deploykit.frontends.pytorch.capture.values.symbolic_lists import Range
from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.internals import is_traced


def get_item(x: Tensor, index: Any) -> Tensor:
    x, rest = _windowed(x, index)
    if rest is None:
        return x
    return recording().may_alias(x[rest], x) if any(map(_has_dynamic_step, _parts(index))) else x[rest]


def set_item(x: Tensor, index: Any, value: Any) -> None:
    x, rest = _windowed(x, index)
    if rest is not None:
        x[rest] = value
    elif isinstance(value, Tensor):
        x.copy_(value.reshape(value.shape[value.dim() - x.dim() :]) if value.dim() > x.dim() else value)
    else:
        x.copy_(torch.scalar_tensor(value, dtype=x.dtype))


def select(input: Tensor, dim: int, index: Any) -> Tensor:
    sizes = recording().sizes
    at = position(index, size := sizes.dim(input.shape[dim]))
    if is_in_try() or (isinstance(at, int) and isinstance(size, int)):  # elsewhere the library checks it
        raise_unless(both(sizes.number(at) >= 0, sizes.number(size - at) > 0), IndexError("index out of range"))
    return view(input, Window(dim % input.dim(), at))


def _is_position(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype != torch.bool
    return isinstance(index, torch.SymInt) or (hasattr(index, "__index__") and not _is_array_or_bool(index))


def _is_array_or_bool(index: Any) -> bool:
    return isinstance(index, bool) or getattr(index, "ndim", 0) > 0


def _windowed(x: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...] | None]:
    """The view that the slices and positions choose, and what is left to index it with, if anything."""
    parts = list(map(_as_index, _parts(index)))
    # Beside other tensors, the positions that stand for a slice would mean something else.
    is_alone = sum(_has_dynamic_step(x) or (isinstance(x, Tensor) and not _is_position(x)) for x in parts) == 1
    spare = x.dim() - sum(map(_axes_taken, parts))
    widths = [spare if part is Ellipsis else _axes_taken(part) for part in parts]
    # A position at run time goes first, so that a loop sees which row is meant.
    for place in reversed([place for place, part in enumerate(parts) if isinstance(part, torch.SymInt)]):
        x = select(x, sum(widths[:place]), parts.pop(place))
    axis = 0
    rest: list[Any] = []
    for part in parts:
        if is_alone and _has_dynamic_step(part):
            x = sliced(x, axis, part.start, part.stop)
            part = _multiples(part.step, x.shape[axis])
        elif isinstance(part, slice):
            x, part = cut(x, axis, part), slice(None)
        elif part is None:
            x, part = x.unsqueeze(axis), slice(None)
        elif isinstance(part, torch.SymBool) or (isinstance(part, Tensor) and _axes_taken(part) == 0):
            x, part = x.unsqueeze(axis), boxed(part).reshape(1)  # a new axis, which is empty if the flag is False
        elif _is_position(part):
            x = select(x, axis, part)
            continue
        axis += spare if part is Ellipsis else _axes_taken(part)
        rest.append(part)
    return x, None if all(isinstance(part, slice | EllipsisType) for part in rest) else tuple(rest)


def _parts(index: Any) -> list[Any]:
    is_spread = isinstance(index, list) and any(isinstance(part, slice | list | None) for part in index)
    return list(index) if is_spread or (isinstance(index, tuple) and not isinstance(index, Range)) else [index]


def _has_dynamic_step(part: Any) -> bool:
    step = part.step if isinstance(part, slice) else None
    return isinstance(step, torch.SymInt) or (isinstance(step, Tensor) and not recording().constants.is_known(step))


def _multiples(step: Any, end: Any) -> Tensor:
    step = step.item() if isinstance(step, Tensor) else step
    require(step > 0)
    return torch.arange((end - 1) // torch.sym_max(step, 1) + 1) * step


def _as_index(part: Any) -> Any:
    """Several positions, as a tensor."""
    if isinstance(part, list | tuple | np.ndarray):
        return torch.tensor(part)
    is_mask = is_traced(part) and part.dtype == torch.uint8
    return part.bool() if is_mask else torch.tensor(list(part)) if isinstance(part, range) else part


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool | torch.SymBool):
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1
