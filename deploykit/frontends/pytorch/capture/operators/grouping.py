"""Functions that gather equal values, or bags of rows, into groups."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    if dim is not None and input.dim() != 1:
        return NotImplemented
    x = input.flatten()
    places = torch.arange(x.shape[0])
    starts = (places == 0) | (x != x[places - 1])
    values, groups = x[starts], starts.cumsum(0) - 1
    counts = torch.zeros(values.shape, dtype=torch.int64).index_add(0, groups, torch.ones_like(groups))
    extras = [*[groups.reshape(input.shape)] * return_inverse, *[counts] * return_counts]
    return (values, *extras) if extras else values


def _unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    if dim is not None and input.dim() != 1:
        return NotImplemented
    x, order = input.flatten().sort()
    values, groups, counts = _unique_consecutive(x, True, True)
    extras = [*[groups.scatter(0, order, groups).reshape(input.shape)] * return_inverse, *[counts] * return_counts]
    return (values, *extras) if extras else values


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    places = input.long()
    count = torch.cat([places + 1, places.new_full((1,), minlength)]).max().item()
    if weights is None:
        weights = torch.ones_like(places)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(torch.sym_max(count, minlength)).index_add(0, places, weights)


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    **_: Any,
) -> Tensor:
    """Each bag is a row of a mask, which says which of the indices are in it."""
    rows = functional.embedding(input, weight, max_norm=max_norm, norm_type=norm_type)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(-1)
    members = torch.ones_like(input, dtype=torch.bool) if padding_idx is None else input != padding_idx % len(weight)
    if input.dim() == 1 and offsets is not None:
        edges = offsets if include_last_offset else torch.cat([offsets, offsets.new_full((1,), input.shape[0])])
        places = torch.arange(input.shape[0])
        members = members & (edges[:-1, None] <= places) & (places < edges[1:, None])
    members = members.unsqueeze(-1)
    if mode == "max":
        return torch.where(members.any(-2), torch.where(members, rows, -torch.inf).amax(-2), 0.0)
    totals = torch.where(members, rows, 0.0).sum(-2)
    return totals if mode == "sum" else totals / members.sum(-2).clamp(min=1)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "bincount": _bincount,
    "embedding_bag": _embedding_bag,
    "unique": _unique,
    "unique_consecutive": _unique_consecutive,
}
