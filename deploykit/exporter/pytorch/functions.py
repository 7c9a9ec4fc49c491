"""Functions that PyTorch's exporter refuses, written with ones that it takes. They stand in while a model is traced."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _adaptive_pool(reduce: Any, rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    """The exporter needs fixed sizes that divide evenly, and loses them after a reshape, as of a video's frames."""
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    for axis, count in enumerate(sizes, input.dim() - rank):
        if count is not None:
            input = reduce(input, axis, count)
    return input


def _means(x: Tensor, axis: int, count: int) -> Tensor:
    if count == 1:
        return x.mean(axis, keepdim=True)
    windows = _windows(x.size(axis), count).float()
    return (x.transpose(axis, -1) @ (windows / windows.sum(0))).transpose(axis, -1)


def _maxima(x: Tensor, axis: int, count: int) -> Tensor:
    if count == 1:
        return x.amax(axis, keepdim=True)
    spread = torch.where(_windows(x.size(axis), count), x.transpose(axis, -1).unsqueeze(-1), -torch.inf)
    return spread.amax(-2).transpose(axis, -1)


def _windows(length: Any, count: int) -> Tensor:
    """[length, count]: whether each position overlaps each of `count` equal parts."""
    position, part = torch.arange(length).unsqueeze(1), torch.arange(count)
    return ((position + 1) * count > part * length) & (position * count < (part + 1) * length)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.adaptive_avg_pool1d: partial(_adaptive_pool, _means, 1),
    functional.adaptive_avg_pool2d: partial(_adaptive_pool, _means, 2),
    functional.adaptive_max_pool1d: partial(_adaptive_pool, _maxima, 1),
    functional.adaptive_max_pool2d: partial(_adaptive_pool, _maxima, 2),
}
