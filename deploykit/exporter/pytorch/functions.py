"""Functions that PyTorch's exporter refuses or gets wrong, written with ones that it takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.exporter.pytorch import spectra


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


def _pool(original: Any, reduce: Any, input: Tensor, kernel_size: Any, *args: Any, **keys: Any) -> Tensor:
    """A window as long as the sequence, as in `max_pool1d(x, x.size(2))`, would keep its traced length."""
    (window,) = kernel_size if isinstance(kernel_size, tuple | list) else [kernel_size]
    if isinstance(window, Tensor) and window == input.size(-1):
        return reduce(input, -1, 1)
    return original(input, kernel_size, *args, **keys)


def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = dimension % x.dim()
    indices = torch.arange(0, x.size(axis) - size + 1, step).unsqueeze(1) + torch.arange(size)
    return x[*[slice(None)] * axis, indices].permute(*range(axis + 1), *range(axis + 2, x.dim() + 1), axis + 1)


def _diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = torch.cat([part for part in (prepend, input, append) if part is not None], dim).transpose(dim, 0)
    for _ in range(n):
        x = x[1:] - x[:-1]
    return x.transpose(dim, 0)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    squares = (input * input).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normal = input / (squares + (torch.finfo().eps if eps is None else eps)).sqrt()
    return normal if weight is None else normal * weight


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    result = functional.linear((input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(1))
    return result if bias is None else result + bias


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.adaptive_avg_pool1d: partial(_adaptive_pool, _means, 1),
    functional.adaptive_avg_pool2d: partial(_adaptive_pool, _means, 2),
    functional.adaptive_max_pool1d: partial(_adaptive_pool, _maxima, 1),
    functional.adaptive_max_pool2d: partial(_adaptive_pool, _maxima, 2),
    functional.avg_pool1d: partial(_pool, functional.avg_pool1d, _means),
    functional.max_pool1d: partial(_pool, functional.max_pool1d, _maxima),
    functional.bilinear: _bilinear,
    functional.rms_norm: _rms_norm,
    torch.diff: _diff,
    torch.fft.rfft: spectra.rfft,
    torch.stft: partial(spectra.stft, torch.stft),
}
TENSOR_MEMBERS: dict[str, Any] = {
    "data": property(Tensor.detach, Tensor.data.__set__),  # a trace takes `.data` for a constant
    "diff": _diff,
    "unfold": _unfold,
}
