"""ONNX has no complex tensors. While a model is traced, a spectrum is a pair of real ones."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

_VIEWS = {"contiguous", "flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view"}


class Spectrum:
    """It does what audio front ends ask of a complex tensor: views, scaling, magnitude and parts."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = real, imag

    def abs(self) -> Tensor:
        return (self.real * self.real + self.imag * self.imag).sqrt()

    __abs__ = abs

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
        spectrum = next((x for x in args if isinstance(x, cls)), None)
        member = getattr(spectrum, function.__name__)
        return member(*args[1:], **kwargs or {}) if callable(member) else member


def stft(original: Callable[..., Tensor], *args: Any, return_complex: bool | None = None, **keys: Any) -> Any:
    parts = original(*args, return_complex=False, **keys)
    return Spectrum(parts[..., 0], parts[..., 1]) if return_complex else parts


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: Any = None) -> Spectrum:
    """A product with the transform of an identity matrix. The axis must have a fixed size."""
    waves = np.fft.rfft(np.eye(int(input.size(dim))), n and int(n), norm=norm)
    rows = input.transpose(dim, -1)
    return Spectrum(
        *((rows @ torch.tensor(x, dtype=torch.float32)).transpose(dim, -1) for x in (waves.real, waves.imag))
    )
