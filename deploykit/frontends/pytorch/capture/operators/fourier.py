"""Fourier transforms of a fixed length, whole or frame by frame."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.frontends.pytorch.capture.operators.complex_functions import (
    is_complex,
    minds_signed_zeros,
    view_as_complex,
)
from deploykit.frontends.pytorch.capture.tracing.recording import as_tensor, recording, refusal
from deploykit.frontends.pytorch.events import Operator
from deploykit.frontends.pytorch.spectra import Spectrum

# Up to this length a transform is a product with a matrix, which every later stage takes. A longer one is ONNX's DFT.
_LONGEST_MATRIX = 2048
_FROM_HALF = ("irfft", "hfft")  # they take half of a spectrum, and give a real signal


def _transform(kind: str, input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Any:
    x, sizes = input.transpose(dim, -1), recording().sizes
    x = x.clone() if is_complex(x) else x if x.is_floating_point() else x.float()
    given = sizes.dim(x.shape[-1])
    n = sizes.dim(n) if n is not None else 2 * (given - 1) if kind in _FROM_HALF else given
    if not isinstance(n, int):
        raise refusal(
            "takes an FFT whose length is a dynamic dimension. Give it a fixed `n` that is at least the longest "
            "input, or make that dimension a number in [shape]."
        )
    needed = n // 2 + 1 if kind in _FROM_HALF else n
    if not isinstance(given, int) or given > needed:
        x = functional.pad(x, (0, needed))[..., :needed]
    made = (_by_matrix if n <= _LONGEST_MATRIX else _by_operator)(kind, x, n, norm)
    if minds_signed_zeros() and is_complex(made) and not is_complex(x):
        made = _with_signed_zeros(made, n, is_inverse=kind.startswith("i"))
    return made.transpose(dim, -1)


def _with_signed_zeros(z: Spectrum, n: int, is_inverse: bool = False) -> Spectrum:
    """A real signal's spectrum, with PyTorch's zeros: 0 in a forward transform's first half, and -0 in conjugates.

    The first and the middle bin are real, whatever rounding leaves there.
    """
    bins = np.arange(int(z.shape[-1]))
    signs = torch.tensor(np.where((2 * bins > n) != is_inverse, -1.0, 1.0), dtype=z.real.dtype)
    is_zero = (z.imag == 0) | torch.tensor(2 * bins % n == 0)
    return Spectrum(torch.where(z.real == 0, 0.0, z.real), torch.where(is_zero, 0.0, z.imag * signs) * signs)


def _by_matrix(kind: str, x: Any, n: int, norm: Any) -> Any:
    """The matrix is the transform of an identity."""

    def matrix(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=x.real.dtype)

    basis, transform = np.eye(int(x.shape[-1])), partial(getattr(np.fft, kind), n=n, norm=norm)
    if kind not in _FROM_HALF:
        waves = transform(basis)
        return x @ Spectrum(matrix(waves.real), matrix(waves.imag))
    signal = x.real @ matrix(transform(basis))
    return signal + x.imag @ matrix(transform(1j * basis)) if is_complex(x) else signal


def _by_operator(kind: str, x: Any, n: int, norm: Any) -> Any:
    """An inverse transform is the conjugate of the forward one of the conjugate."""
    is_inverse, z = kind.startswith("i"), x.to(torch.complex64)
    z = functional.pad(z, (0, (n // 2 + 1 if kind in _FROM_HALF else n) - z.shape[-1]))
    if kind in _FROM_HALF:
        z = torch.cat([z, z[..., 1 : (n + 1) // 2].flip(-1).conj_physical()], -1)
    rows = torch.stack([z.real, -z.imag if is_inverse else z.imag], -1).reshape(-1, n, 2)
    parts = recording().mark(Operator("DFT", {"axis": 1}), [rows], [(rows.shape, rows.dtype)])[0]
    z = view_as_complex(parts.reshape(*z.shape, 2))
    z = z.conj_physical() if is_inverse else z
    z = z.mul(n**-0.5 if norm == "ortho" else 1 / n if is_inverse != (norm == "forward") else 1.0)
    return z.real if kind in _FROM_HALF else z[..., : n // 2 + 1] if kind in ("rfft", "ihfft") else z


def _transform_axes(kind: str, axes: Any, input: Any, s: Any = None, dim: Any = None, norm: str | None = None) -> Any:
    """`fft2`, `fftn` and their like. Only the last axis is one-sided."""
    dim = (axes or range(-len(s or input.shape), 0)) if dim is None else np.atleast_1d(dim).tolist()
    lengths = [input.shape[axis] if n == -1 else n for n, axis in zip(s or [None] * len(dim), dim, strict=True)]
    whole = "ifft" if kind.startswith("i") else "fft"
    steps = list(zip([*[whole] * (len(dim) - 1), kind], lengths, dim, strict=True))
    for each, n, axis in steps if kind in _FROM_HALF else steps[::-1]:
        input = _transform(each, input, n, axis, norm)
    return input


def _shift(sign: int, input: Tensor, dim: Any = None) -> Tensor:
    axes = list(range(input.dim())) if dim is None else np.atleast_1d(dim).tolist()
    return input.roll([sign * (input.shape[axis] // 2) for axis in axes], axes) if axes else input.clone()


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if is_complex(input) or is_complex(window) or align_to_window:
        raise refusal("takes an STFT that has no ONNX form. Cut frames with `unfold`, and give them to torch.fft.fft.")
    signal, hop = input if input.dim() == 2 else input.unsqueeze(0), hop_length or n_fft // 4
    if center:
        signal = functional.pad(signal.unsqueeze(1), (n_fft // 2, n_fft // 2), pad_mode).squeeze(1)
    frames = 1 + (signal.shape[1] - n_fft) // hop
    shape = signal.shape[0], frames, n_fft if onesided is False else n_fft // 2 + 1, 2
    window = _centred(window, win_length, n_fft).float()
    operands = [signal.unsqueeze(2).float(), as_tensor(hop), window, as_tensor(n_fft)]
    event = Operator("STFT", {"onesided": int(onesided is not False)})
    parts = recording().mark(event, operands, [(shape, torch.float32)])[0].to(input.dtype)
    if minds_signed_zeros():
        z = _with_signed_zeros(view_as_complex(parts), n_fft)
        parts = torch.stack([z.real, z.imag], -1)
    parts = parts.transpose(1, 2)
    parts = parts / n_fft**0.5 if normalized else parts
    parts = parts if input.dim() == 2 else parts.squeeze(0)
    return view_as_complex(parts) if return_complex else parts


def _istft(
    input: Spectrum,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if is_complex(window):
        raise refusal("has a complex window, which has no ONNX form. Use torch.fft.ifft and `fold`.")
    hop, window = hop_length or n_fft // 4, _centred(window, win_length, n_fft)
    kind, norm = "ifft" if return_complex else "irfft", "ortho" if normalized else None
    frames = _transform(kind, input.transpose(-1, -2), n_fft, norm=norm) * window
    weights = (window * window).expand(frames.size(-2), n_fft)
    signal = overlap_add(frames, hop) / overlap_add(weights, hop).clamp(min=1e-11)
    start = n_fft // 2 if center else 0
    if length is None:
        return signal[..., start : -(start + -n_fft % hop) or None]
    return functional.pad(signal, (0, length))[..., start : start + length]


def _centred(window: Tensor | None, win_length: int | None, n_fft: int) -> Tensor:
    """The window, padded to a whole frame."""
    spare = n_fft - (win_length or n_fft)
    return functional.pad(torch.ones(n_fft - spare) if window is None else window, (spare // 2, spare - spare // 2))


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """[..., frames, taps] as one signal, rounded up to whole hops. The taps must have a fixed size."""
    taps = int(frames.size(-1))
    last = (taps - 1) // hop
    frames = functional.pad(frames, (0, -taps % hop))
    shifted = [functional.pad(frames[..., n * hop : (n + 1) * hop], (0, 0, n, last - n)) for n in range(last + 1)]
    return sum(shifted[1:], shifted[0]).flatten(-2)


_KINDS = ("fft", "ifft", "rfft", "ihfft", *_FROM_HALF)
# These take complex tensors as well as real ones.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"fft_{kind}": partial(_transform, kind) for kind in _KINDS},
    **{f"fft_{kind}2": partial(_transform_axes, kind, (-2, -1)) for kind in _KINDS},
    **{f"fft_{kind}n": partial(_transform_axes, kind, None) for kind in _KINDS},
    "fft_fftshift": partial(_shift, 1),
    "fft_ifftshift": partial(_shift, -1),
    "istft": _istft,
    "stft": _stft,
}
