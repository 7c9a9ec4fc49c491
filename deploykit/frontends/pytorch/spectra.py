"""ONNX has no complex tensors. While a model is traced, a spectrum is a pair of real ones."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.frontends.pytorch.arithmetic import atan2

_VIEWS = {"contiguous", "flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view"}


class Spectrum:
    """It does what audio models ask of a complex tensor: views, arithmetic, magnitude, phase and parts."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = real, imag

    def abs(self) -> Tensor:
        return (self.real * self.real + self.imag * self.imag).sqrt()

    __abs__ = abs

    def angle(self) -> Tensor:
        return atan2(self.imag, self.real)

    def conj(self) -> Self:
        return type(self)(self.real, -self.imag)

    def add(self, other: Any) -> Self:
        real, imag = (other.real, other.imag) if isinstance(other, Spectrum | complex) else (other, 0 * other)
        return type(self)(self.real + real, self.imag + imag)

    def mul(self, other: Any) -> Self:
        a, b = self.real, self.imag
        if isinstance(other, Spectrum | complex):
            return type(self)(a * other.real - b * other.imag, a * other.imag + b * other.real)
        return type(self)(a * other, b * other)

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul

    def view_as_real(self) -> Tensor:
        return torch.stack([self.real, self.imag], -1)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.real[index], self.imag[index])

    def __truediv__(self, divisor: Any) -> Self:
        return type(self)(self.real / divisor, self.imag / divisor)

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dim", "ndim", "shape", "size"):
            return getattr(self.real, name)
        if name in _VIEWS:
            return lambda *args, **keys: Spectrum(*(getattr(x, name)(*args, **keys) for x in (self.real, self.imag)))
        raise AttributeError(f"`{name}` of a complex tensor has no ONNX form. Work on its .real and .imag")

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("add", "mul") and not isinstance(args[0], cls):
            args = args[::-1]
        if not isinstance(args[0], cls):
            raise TypeError(f"`{function.__name__}` of a complex tensor has no ONNX form. Work on its .real and .imag")
        member = getattr(args[0], function.__name__)
        return member(*args[1:], **kwargs or {}) if callable(member) else member


def polar(abs: Tensor, angle: Tensor) -> Spectrum:
    return Spectrum(abs * angle.cos(), abs * angle.sin())


def view_as_complex(input: Tensor) -> Spectrum:
    return Spectrum(input[..., 0], input[..., 1])


def stft(original: Callable[..., Tensor], *args: Any, return_complex: bool | None = None, **keys: Any) -> Any:
    parts = original(*args, return_complex=False, **keys)
    return view_as_complex(parts) if return_complex else parts


def istft(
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
) -> Tensor:
    if return_complex:
        raise TypeError("a complex signal has no ONNX form")
    hop, spare = hop_length or n_fft // 4, n_fft - (win_length or n_fft)
    window = functional.pad(torch.ones(n_fft - spare) if window is None else window, (spare // 2, spare - spare // 2))
    frames = irfft(input.transpose(-1, -2), n_fft, norm="ortho" if normalized else None) * window
    weights = (window * window).expand(frames.size(-2), n_fft)
    signal = overlap_add(frames, hop) / overlap_add(weights, hop).clamp(min=1e-11)
    start = n_fft // 2 if center else 0
    if length is None:
        length = (frames.size(-2) - 1) * hop + n_fft - 2 * start
    return functional.pad(signal, (0, length))[..., start : start + length]


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """[..., frames, taps] as one signal, rounded up to whole hops. The taps must have a fixed size."""
    taps = int(frames.size(-1))
    last = (taps - 1) // hop
    frames = functional.pad(frames, (0, -taps % hop))
    shifted = [functional.pad(frames[..., n * hop : (n + 1) * hop], (0, 0, n, last - n)) for n in range(last + 1)]
    return sum(shifted[1:], shifted[0]).flatten(-2)


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: Any = None) -> Spectrum:
    """A product with the transform of an identity matrix. The axis must have a fixed size."""
    waves = np.fft.rfft(np.eye(int(input.size(dim))), n and int(n), norm=norm)
    return Spectrum(_times(input, waves.real, dim), _times(input, waves.imag, dim))


def irfft(input: Spectrum, n: int | None = None, dim: int = -1, norm: Any = None) -> Tensor:
    bins = np.eye(int(input.size(dim)))
    cosines, sines = (np.fft.irfft(unit * bins, n and int(n), norm=norm) for unit in (1, 1j))
    return _times(input.real, cosines, dim) + _times(input.imag, sines, dim)


def _times(x: Tensor, matrix: np.ndarray, dim: int) -> Tensor:
    return (x.transpose(dim, -1) @ torch.tensor(matrix, dtype=torch.float32)).transpose(dim, -1)
