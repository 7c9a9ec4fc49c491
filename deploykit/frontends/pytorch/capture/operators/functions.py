"""Functions for which PyTorch would fix a dynamic dimension or fail, written with ones that do not.

Each has the name and the parameters of PyTorch's own. NotImplemented means that the original will do.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.frontends.pytorch.capture.operators.fourier import overlap_add
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.events import Branch, Loop, Operator


def _adaptive_pool(pooled: Any, rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    if return_indices:
        return NotImplemented
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size]
    sizes = list(sizes) * (rank // len(sizes))
    for axis, count in enumerate(sizes, input.dim() - rank):
        if count is not None:
            input = pooled(input, axis, count)
    return input.clone()


def _means(x: Tensor, axis: int, count: int) -> Tensor:
    if count == 1:
        return x.mean(axis, keepdim=True)
    windows, sizes = _windows(x, axis, count, 0.0)
    return (windows.sum(-1) / sizes).transpose(axis, -1)


def _maxima(x: Tensor, axis: int, count: int) -> Tensor:
    if count == 1:
        return x.amax(axis, keepdim=True)
    return _windows(x, axis, count, -torch.inf)[0].amax(-1).transpose(axis, -1)


def _windows(x: Tensor, axis: int, count: int, filler: float) -> tuple[Tensor, Any]:
    """[..., count, places]: what overlaps each of `count` equal parts of the axis, and how many elements that is.

    A product with a matrix of weights would spread one NaN over all the parts.
    """
    x, length = x.transpose(axis, -1), x.size(axis)
    if isinstance(length, int) and isinstance(count, int) and length % count == 0:
        return x.unflatten(-1, (count, length // count)), length // count
    position, part = torch.arange(length), torch.arange(count).unsqueeze(1)
    overlaps = ((position + 1) * count > part * length) & (position * count < (part + 1) * length)
    return torch.where(overlaps, x.unsqueeze(-2), filler), overlaps.sum(-1)


def _interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any) -> Any:
    """PyTorch's "area" is an adaptive pool."""
    if mode == "bicubic" and not input.is_floating_point():  # PyTorch rounds its weights and each pass
        raise refusal("interpolates integers. Give it `.float()`.")
    if mode != "area":
        return NotImplemented
    if size is None:
        factors = np.broadcast_to(scale_factor, input.dim() - 2).tolist()
        size = [torch.sym_int(n * factor) for n, factor in zip(input.shape[2:], factors, strict=True)]
    return _adaptive_pool(_means, input.dim() - 2, input, size)


def _pool(original: Any, pooled: Any, rank: int, input: Tensor, kernel_size: Any, *args: Any, **keys: Any) -> Any:
    """A window as long as the sequence, as in `max_pool1d(x, x.size(2))`, would keep its traced length."""
    if keys.pop("return_indices", False):
        return NotImplemented
    given = list(kernel_size) if isinstance(kernel_size, tuple | list) else [kernel_size]
    windows = given * (rank // len(given))
    dim, padding = recording().sizes.dim, args[1] if args[1:] else keys.get("padding", 0)
    is_plain = not np.any(padding) and not keys.get("divisor_override")
    whole = [
        axis
        for axis in range(-rank, 0)
        if is_plain and _varies(windows[axis]) and dim(windows[axis]) == dim(input.size(axis))
    ]
    for axis in whole:
        input, windows[axis] = pooled(input, axis, 1), 1
    return input if len(whole) == rank else original(input, windows, *args, **keys)


def _max_pool1d(*args: Any, **keys: Any) -> Tensor:
    """Without its indices, PyTorch fixes the length."""
    return functional.max_pool1d_with_indices(*args, **keys)[0]


def _varies(size: Any) -> bool:
    return isinstance(size, Tensor | torch.SymInt)


def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return NotImplemented
    axis = dimension % x.dim()
    indices = torch.arange(0, x.size(axis) - size + 1, step).unsqueeze(1) + torch.arange(size)
    frames = x[*[slice(None)] * axis, indices]
    return recording().may_alias(frames, x).movedim(axis + 1, -1)


def _as_strided(input: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Tensor:
    """As of a tensor that fills its memory in order."""
    if storage_offset is not None or not input.is_contiguous() or _layouts_may_be_lost():
        raise refusal("reads a tensor's memory directly. Cut the frames with `unfold`, or index with torch.arange.")
    places = torch.zeros((), dtype=torch.int64)
    for count, step in zip(size, stride, strict=True):
        places = places.unsqueeze(-1) + torch.arange(count) * step
    return recording().may_alias(torch.take(input, places), input)


def _layouts_may_be_lost() -> bool:
    """What a branch or a loop hands on seems contiguous, and so does all that is computed from it."""
    finished = [event for marked in recording().events for event, _ in marked]
    is_in_loop = any(hasattr(construct, "fixed_length") for construct in recording().open)
    return is_in_loop or any(isinstance(x, Loop) or (isinstance(x, Branch) and x.merged) for x in finished)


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
        x = functional.pad(overlap_add(spread, hop), (0, hop))[..., pad : pad + n]
    return x.reshape(*input.shape[:-2], -1, *pairs[0])


def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, **_: Any) -> Any:
    if not any(isinstance(x, Tensor | torch.SymInt | torch.SymFloat) for x in (start, end, steps)):
        return NotImplemented
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    counts = torch.arange(steps)
    last = torch.full((), steps - 1).clamp(min=1)
    share = counts / last
    return (start * (1 - share) + end * share).to(dtype or torch.float32)


def _window(
    terms: tuple[float, ...], window_length: Any, periodic: bool = True, *rest: Any, dtype: Any = None, **keys: Any
) -> Any:
    """A sum of cosines."""
    if not isinstance(window_length, torch.SymInt) or rest or keys.keys() & {"alpha", "beta"}:
        return NotImplemented
    length = torch.full((), window_length)
    angles = torch.arange(window_length, dtype=dtype or torch.float32) * (2 * np.pi) / (length - int(not periodic))
    return torch.where(length == 1, 1.0, sum(term * (n * angles).cos() for n, term in enumerate(terms)))


def _triangle_indices(part: Any, row: Any, col: Any, offset: Any = 0, dtype: Any = None, **_: Any) -> Any:
    if not any(map(_varies, (row, col, offset))):
        return NotImplemented
    return part(torch.ones(row, col), offset).nonzero().t().to(dtype or torch.int64)


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if wrap or x.dim() != 2:
        return NotImplemented
    return x.masked_fill_(torch.arange(x.shape[0]).unsqueeze(1) == torch.arange(x.shape[1]), fill_value)


def _layer_norm(input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    if weight is not None or not any(map(_varies, normalized_shape)):
        return NotImplemented
    centre = input.mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normal = _rms_norm(input - centre, normalized_shape, eps=eps)
    return normal if bias is None else normal + bias


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    squares = (input * input).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normal = input / (squares + (torch.finfo(input.dtype).eps if eps is None else eps)).sqrt()
    return normal if weight is None else normal * weight


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    return functional.linear((input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


def _roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    if dims in (None, (), []):
        return _roll(input.flatten(), shifts, 0).reshape(input.shape)
    for shift, axis in zip(*(x if isinstance(x, tuple | list) else [x] for x in (shifts, dims)), strict=True):
        places = (torch.arange(input.size(axis)) - shift) % torch.sym_max(input.size(axis), 1)
        input = input[*[slice(None)] * (axis % input.dim()), places]
    return input


def _diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    parts = [prepend, input, append] if n else [input]
    x = torch.cat([part for part in parts if part is not None], dim).transpose(dim, 0)
    for _ in range(n):
        x = x[1:] != x[:-1] if x.dtype == torch.bool else x[1:] - x[:-1]
    return x.transpose(dim, 0)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return torch.take(input, indices.flatten())
    x, places, dim_of = input.movedim(dim, -1), indices.movedim(dim, -1), recording().sizes.dim
    shape = [m if dim_of(n) == 1 else n for m, n in zip(places.shape[:-1], x.shape[:-1], strict=True)]
    places = torch.where(places < 0, places + x.shape[-1], places)
    return x.expand(*shape, -1).gather(-1, places.expand(*shape, -1)).movedim(-1, dim)


def _pad_sequence(sequences: Any, batch_first: bool = False, padding_value: float = 0.0, side: str = "right") -> Any:
    sizes = recording().sizes
    longest = sizes.number(reduce(sizes.most, [sizes.dim(x.shape[0]) for x in sequences]))

    def padded(x: Tensor) -> Tensor:
        widths = [0, longest - x.shape[0]] if side == "right" else [longest - x.shape[0], 0]
        filler = x.new_full((sum(widths), *x.shape[1:]), padding_value)
        return torch.cat([x, filler] if side == "right" else [filler, x])[:longest].reshape(longest, *x.shape[1:])

    return torch.stack([padded(x) if sequences[1:] else x for x in sequences], 0 if batch_first else 1)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    gaps = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    # Unlike a norm, its count passes NaN on.
    return gaps.abs().ceil().clamp(max=1).sum(-1) if p == 0 else torch.linalg.vector_norm(gaps, p, dim=-1)


def _where(condition: Any, *args: Any, **keys: Any) -> Any:
    """Only eager PyTorch takes bytes for the condition."""
    is_bytes = getattr(condition, "dtype", None) == torch.uint8
    return torch.where(condition.bool(), *args, **keys) if is_bytes else NotImplemented


def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False, out: Any = None) -> Tensor:
    """PyTorch asks whether it is empty, which a selection may be."""
    if out is not None or not any(map(_varies, input.shape)):
        return NotImplemented
    x = input if input.is_floating_point() else input.float()
    event = Operator("ReduceLogSumExp", {"axes": np.atleast_1d(dim).tolist(), "keepdims": int(keepdim)})
    return recording().mark(event, [x], [(x.sum(dim, keepdim).shape, x.dtype)])[0]


def _one_hot(input: Tensor, num_classes: Any = -1) -> Tensor:
    if _varies(num_classes):
        classes = torch.arange(num_classes)
        return (classes.gather(0, input.flatten()).reshape(*input.shape, 1) == classes).long()
    if num_classes != -1:
        return NotImplemented
    if not recording().constants.is_known(input):
        raise refusal("lets the data decide how wide `one_hot` is. Give it `num_classes`.")
    return functional.one_hot(input, int(input.max()) + 1)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive_pool, _means, rank) for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive_pool, _maxima, rank) for rank in (1, 2, 3)},
    "avg_pool1d": partial(_pool, functional.avg_pool1d, _means, 1),
    "avg_pool2d": partial(_pool, functional.avg_pool2d, _means, 2),
    "max_pool1d": partial(_pool, _max_pool1d, _maxima, 1),
    "max_pool2d": partial(_pool, functional.max_pool2d, _maxima, 2),
    "blackman_window": partial(_window, (0.42, -0.5, 0.08)),
    "hamming_window": partial(_window, (0.54, -0.46)),
    "hann_window": partial(_window, (0.5, -0.5)),
    "tril_indices": partial(_triangle_indices, torch.tril),
    "triu_indices": partial(_triangle_indices, torch.triu),
    "as_strided": _as_strided,
    "bilinear": _bilinear,
    "cdist": _cdist,
    "diag": lambda input, diagonal=0: input.diagonal(diagonal).clone() if input.dim() == 2 else NotImplemented,
    "diff": _diff,
    "fill_diagonal_": _fill_diagonal,
    "fold": _fold,
    "im2col": _patches,
    "interpolate": _interpolate,
    "layer_norm": _layer_norm,
    "linspace": _linspace,
    "logsumexp": _logsumexp,
    "one_hot": _one_hot,
    "pad_sequence": _pad_sequence,
    "rms_norm": _rms_norm,
    "roll": _roll,
    "special_logsumexp": _logsumexp,
    "take_along_dim": _take_along_dim,
    "trace": lambda input: input.diagonal().sum(),
    "unfold": _unfold,
    "where": _where,
    "where_self": lambda x, condition, other: _where(condition, x, other),
}
