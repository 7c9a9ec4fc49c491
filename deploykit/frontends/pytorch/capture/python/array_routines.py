"""Functions of numpy's that are written with its simpler ones. The first argument of each is an array."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deploykit.frontends.pytorch.capture.branching.branches import raise_unless
from deploykit.frontends.pytorch.capture.python.arrays import Array, unwrapped
from deploykit.frontends.pytorch.capture.tracing.recording import refusal


def _is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return (np.abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(a - b) | (a == b)


def _without_nan(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x.copy()
    most = float(np.finfo(x.dtype).max)
    x = np.where(x == math.inf, most if posinf is None else posinf, x)
    return np.where(np.isnan(x), nan, np.where(x == -math.inf, -most if neginf is None else neginf, x))


def _nan_mean(x: Any, axis: Any = None) -> Any:
    total = np.where(np.isnan(x), 0, x).sum(axis)
    return total / (~np.isnan(x)).astype(np.result_type(x.dtype, 0.0)).sum(axis)


def _place_among(ordered: Any, v: Any, side: str = "left") -> Any:
    """NaN comes last."""
    v = np.expand_dims(np.zeros_like(ordered, shape=(), dtype=bool) + v, -1)
    return (~(ordered >= v if side == "left" else ordered > v)).sum(-1)


def _bin_of(x: Any, bins: Any, right: bool = False) -> Any:
    if isinstance(bins, Array):
        bins = bins.__array__()
    if np.any(np.diff(bins) < 0):
        raise refusal("gives np.digitize edges that fall. Reverse them.")
    x, bins = np.expand_dims(x, -1), np.asarray(bins)
    return (~(x <= bins if right else x < bins)).sum(-1)


def _counts(x: Any, *, minlength: int = 0) -> Any:
    raise_unless((x >= 0).all(), ValueError("a value is negative"))
    most = torch.cat([unwrapped(x).long() + 1, torch.tensor([minlength])]).amax().item()
    return (np.expand_dims(x, -1) == Array(torch.arange(most))).sum(0)


def _polynomial(factors: Any, x: Any) -> Any:
    total: Any = np.zeros_like(factors, shape=())
    for place in range(len(factors)):
        total = total * x + factors[place]
    return total


def _spaced(start: Any, stop: Any, num: Any = 50, endpoint: bool = True) -> Any:
    if start.ndim or np.ndim(stop):
        raise refusal("gives np.linspace arrays for its ends. Scale one from 0 to 1.")
    places, steps = Array(torch.arange(num)), torch.sym_max(num - int(endpoint), 1)
    return np.where(places == steps, stop, places * ((stop - start) / np.int64(1) / steps) + start)


def _padded(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Any:
    if mode not in ("constant", "edge"):
        raise refusal(f"pads a numpy array in the mode {mode!r}. Use torch's `pad`.")
    tensor = unwrapped(x)
    for axis, widths in enumerate(np.broadcast_to(np.array(pad_width, object), (x.ndim, 2))):
        ends = []
        for place, width in zip((0, -1), widths, strict=True):
            shape = [width if n == axis else size for n, size in enumerate(tensor.shape)]
            edge = tensor.narrow(axis, place, 1).expand(shape) if mode == "edge" else None
            ends.append(tensor.new_full(shape, constant_values) if edge is None else edge)
        tensor = torch.cat([ends[0], tensor, ends[1]], axis)
    return Array(tensor)


def _convolved(a: Any, v: Any, mode: str = "full") -> Any:
    if not isinstance(taps := np.shape(v)[0], int):
        raise refusal("gives np.convolve a second array of dynamic length. Give that first.")
    v, size = v if isinstance(v, Array) else np.asarray(v), a.shape[0]
    shorter, longer = torch.sym_min(size, taps), torch.sym_max(size, taps)
    start, count = {"full": (0, size + taps - 1), "same": ((shorter - 1) // 2, longer)}.get(
        mode, (shorter - 1, longer - shorter + 1)
    )
    products = Array(unwrapped(_padded(a, taps - 1)).unfold(0, taps, 1)) * np.flip(v)
    return products.sum(-1).astype(products.dtype)[start : start + count]


ROUTINES: dict[Any, Callable[..., Any]] = {
    np.allclose: lambda a, b, rtol=1e-5, atol=1e-8: _is_close(a, b, rtol, atol).all().item(),
    np.bincount: _counts,
    np.convolve: _convolved,
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.degrees: lambda x: x * (180 / math.pi),
    np.digitize: _bin_of,
    np.flatnonzero: lambda x: Array(unwrapped(x).flatten().nonzero()[:, 0]),
    np.isclose: _is_close,
    np.linspace: _spaced,
    np.nan_to_num: _without_nan,
    np.nanmean: _nan_mean,
    np.ndim: lambda x: x.ndim,
    np.pad: _padded,
    np.polyval: _polynomial,
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.radians: lambda x: x * (math.pi / 180),
    np.searchsorted: _place_among,
    np.shape: lambda x: x.shape,
    np.size: lambda x: x.size,
}
