"""Functions that PyTorch's exporter refuses or gets wrong, written with ones that it takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.frontends.pytorch import spectra
from deploykit.frontends.pytorch.arithmetic import METHODS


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


def maxima(x: Tensor, axis: int, count: int) -> Tensor:
    if count == 1:
        return x.amax(axis, keepdim=True)
    spread = torch.where(_windows(x.size(axis), count), x.transpose(axis, -1).unsqueeze(-1), -torch.inf)
    return spread.amax(-2).transpose(axis, -1)


def _windows(length: Any, count: int) -> Tensor:
    """[length, count]: whether each position overlaps each of `count` equal parts."""
    position, part = torch.arange(length).unsqueeze(1), torch.arange(count)
    return ((position + 1) * count > part * length) & (position * count < (part + 1) * length)


def pool(original: Any, reduce: Any, rank: int, input: Tensor, kernel_size: Any, *args: Any, **keys: Any) -> Tensor:
    """A window as long as the sequence, as in `max_pool1d(x, x.size(2))`, would keep its traced length."""
    given = list(kernel_size) if isinstance(kernel_size, tuple | list) else [kernel_size]
    windows = given * (rank // len(given))
    whole = [axis for axis in range(-rank, 0) if _varies(windows[axis]) and windows[axis] == input.size(axis)]
    for axis in whole:
        input, windows[axis] = reduce(input, axis, 1), 1
    return input if len(whole) == rank else original(input, windows, *args, **keys)


def _varies(size: Any) -> bool:
    return isinstance(size, Tensor | torch.SymInt)


def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = dimension % x.dim()
    indices = torch.arange(0, x.size(axis) - size + 1, step).unsqueeze(1) + torch.arange(size)
    return x[*[slice(None)] * axis, indices].permute(*range(axis + 1), *range(axis + 2, x.dim() + 1), axis + 1)


def _pairs(*sizes: Any) -> list[Any]:
    return [x if isinstance(x, tuple | list) else (x, x) for x in sizes]


def _patches(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """PyTorch's own fixes the height and the width."""
    x = input
    for taps, gap, pad, hop in zip(*_pairs(kernel_size, dilation, padding, stride), strict=True):
        x = _unfold(functional.pad(x, (0, 0, pad, pad)), -2, gap * (taps - 1) + 1, hop)[..., ::gap]
    return x.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2)


def _fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """An overlap-add along each of the two axes."""
    pairs = _pairs(output_size, kernel_size, dilation, padding, stride)
    axes = list(zip(*pairs, strict=True))
    rows, columns = ((n + 2 * pad - gap * (taps - 1) - 1) // hop + 1 for n, taps, gap, pad, hop in axes)
    x = input.reshape(-1, *pairs[1], rows, columns)
    for order, (n, taps, gap, pad, hop) in zip([(0, 2, 4, 3, 1), (0, 3, 2, 1)], axes, strict=True):
        x = x.permute(order)  # this axis's windows, then its taps, go last
        spread = functional.pad(x.unsqueeze(-1), (0, gap - 1)).reshape(*x.shape[:-1], taps * gap)
        x = functional.pad(spectra.overlap_add(spread, hop), (0, hop))[..., pad : pad + n]
    return x.reshape(*input.shape[:-2], -1, *pairs[0])


def _linspace(start: Any, end: Any, steps: Any, **keys: Any) -> Tensor:
    """The exporter's own gives NaN for one step."""
    counts = torch.arange(steps)
    return (start + counts * ((end - start) / counts[-1].clamp(min=1))).to(keys.get("dtype") or torch.float32)


def _layer_norm(
    original: Any, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """With no weight, the exporter makes one of the traced shape, which `x.shape[1:]` does not keep."""
    if weight is None and any(map(_varies, normalized_shape)):
        centre = input.mean(list(range(-len(normalized_shape), 0)), keepdim=True)
        normal = _rms_norm(input - centre, normalized_shape, eps=eps)
        return normal if bias is None else normal + bias
    return original(input, [int(n) for n in normalized_shape], weight, bias, eps)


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
    functional.adaptive_max_pool1d: partial(_adaptive_pool, maxima, 1),
    functional.adaptive_max_pool2d: partial(_adaptive_pool, maxima, 2),
    functional.adaptive_avg_pool3d: partial(_adaptive_pool, _means, 3),
    functional.avg_pool1d: partial(pool, functional.avg_pool1d, _means, 1),
    functional.avg_pool2d: partial(pool, functional.avg_pool2d, _means, 2),
    functional.max_pool1d: partial(pool, functional.max_pool1d, maxima, 1),
    functional.max_pool2d: partial(pool, functional.max_pool2d, maxima, 2),
    functional.bilinear: _bilinear,
    functional.fold: _fold,
    functional.unfold: _patches,
    functional.layer_norm: partial(_layer_norm, functional.layer_norm),
    functional.logsigmoid: lambda input: -functional.softplus(-input),  # the exporter's own reaches -inf early
    functional.rms_norm: _rms_norm,
    torch.complex: spectra.Spectrum,
    torch.fft.irfft: spectra.irfft,
    torch.fft.rfft: spectra.rfft,
    torch.hstack: lambda tensors: torch.cat(tensors, min(tensors[0].dim() - 1, 1)),
    torch.istft: spectra.istft,
    torch.linspace: _linspace,
    torch.polar: spectra.polar,
    torch.stft: partial(spectra.stft, torch.stft),
    torch.view_as_complex: spectra.view_as_complex,
    **{getattr(torch, name): method for name, method in METHODS.items()},
}
TENSOR_MEMBERS: dict[str, Any] = {
    "data": property(Tensor.detach, Tensor.data.__set__),  # a trace takes `.data` for a constant
    "mT": property(lambda x: x.transpose(-1, -2)),
    "unfold": _unfold,
    "__floordiv__": METHODS["floor_divide"],
    "__ifloordiv__": lambda x, other: x.copy_(x // other) if x.dim() else x // other,
    "index_add_": lambda x, *args, **keys: x.copy_(x.index_add(*args, **keys)),
    **METHODS,
}
