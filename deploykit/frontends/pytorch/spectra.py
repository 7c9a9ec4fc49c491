"""ONNX has no complex tensors. While a model is traced, a spectrum is a pair of real ones."""

import operator
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.frontends.pytorch.arithmetic import atan2

# What is done to a complex tensor by doing it to both parts.
_LINEAR = {"__getitem__", "__neg__", "neg", "sum", "mean", "cumsum", "pad", "cat", "stack", "flip", "roll", "clone"}
_LINEAR |= {"contiguous", "flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view", "view_as", "t"}
_LINEAR |= {"expand", "repeat", "movedim", "unflatten", "narrow", "select", "index_select", "detach", "cpu", "copy_"}
_LINEAR |= {"zeros_like", "empty_like", "new_zeros", "new_empty", "__setitem__", "resolve_conj"}
_PRODUCTS = {"mul": operator.mul, "matmul": operator.matmul, "mm": operator.matmul, "bmm": operator.matmul}
_PRODUCTS |= {"mv": operator.matmul, "linear": functional.linear, "outer": torch.outer}


class Spectrum:
    """It does what audio and state-space models ask of a complex tensor: views, arithmetic, magnitude and phase."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = real, imag

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()

    @property
    def T(self) -> Any:
        return Spectrum(self.real.T, self.imag.T)

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dim", "ndim", "shape", "size", "numel"):
            return getattr(self.real, name)
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self.method, name)

    def __getitem__(self, index: Any) -> Any:
        return self.method("__getitem__", index)

    def method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.apply(name, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.apply(function.__name__.partition(".")[0], args, kwargs or {})

    @staticmethod
    def apply(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch's function of that name. The arguments that are no `Spectrum` may be real, or Python's complex."""
        if name.strip("_") in _OPERATORS and name.startswith("__"):
            name = name.strip("_")
        elif name.startswith("__r") and name[3:-2] in _OPERATORS:
            name, args = name[3:-2], args[::-1]
        if name in _LINEAR:
            return _on_parts(name, args, kwargs)
        if name in _PRODUCTS:
            product = _product(_PRODUCTS[name], *args[:2])
            return product if len(args) < 3 or args[2] is None else product + args[2]
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*args, **kwargs)
        raise TypeError(f"`{name}` of a complex tensor has no ONNX form. Work on its .real and .imag")


_OPERATORS = ("abs", "add", "sub", "mul", "matmul", "truediv", "pow")
for _name in ("setitem", "neg", *_OPERATORS, *(f"r{name}" for name in _OPERATORS[1:])):
    setattr(Spectrum, f"__{_name}__", partialmethod(Spectrum.method, f"__{_name}__"))


def _parts(x: Any) -> tuple[Any, Any]:
    if isinstance(x, Spectrum | complex):
        return x.real, x.imag
    return x, torch.zeros_like(x) if isinstance(x, Tensor) else 0


def _is_complex(x: Any) -> bool:
    return isinstance(x, Spectrum | complex)


def _on_parts(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    def part(index: int) -> Any:
        if name in ("cat", "stack"):
            return getattr(torch, name)([_parts(x)[index] for x in args[0]], *args[1:], **kwargs)
        given = [_parts(x)[index] if _is_complex(x) else x for x in args]
        if name in ("__setitem__", "copy_"):
            given[-1] = _parts(args[-1])[index]
        owner = functional if name == "pad" else Tensor if hasattr(Tensor, name) else torch
        return getattr(owner, name)(*given, **kwargs)

    return Spectrum(part(0), part(1))


def _product(times: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Spectrum:
    if not _is_complex(x):
        return Spectrum(times(x, y.real), times(x, y.imag))
    if not _is_complex(y):
        return Spectrum(times(x.real, y), times(x.imag, y))
    return Spectrum(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


def _sum(plus: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Spectrum:
    return Spectrum(*torch.broadcast_tensors(*map(plus, _parts(x), _parts(y))))


def _quotient(x: Any, y: Any) -> Spectrum:
    if not _is_complex(y):
        return Spectrum(x.real / y, x.imag / y)
    conjugate = y.conjugate() if isinstance(y, complex) else y.conj()
    return _quotient(_product(operator.mul, x, conjugate), y.real * y.real + y.imag * y.imag)


def _einsum(equation: str, *operands: Any) -> Spectrum:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if len(operands) != 2:
        raise TypeError("`einsum` of complex tensors takes two of them. Write it as several")
    return _product(partial(torch.einsum, equation), *operands)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: (x.real * x.real + x.imag * x.imag).sqrt(),
    "add": partial(_sum, operator.add),
    "angle": lambda x: atan2(x.imag, x.real),
    "conj": lambda x: Spectrum(x.real, -x.imag),
    "einsum": _einsum,
    "exp": lambda x: polar(x.real.exp(), x.imag),
    "imag": lambda x: x.imag,
    "is_complex": lambda x: True,
    "log": lambda x: Spectrum(x.abs().log(), x.angle()),
    "pow": lambda x, exponent: polar(x.abs() ** exponent, x.angle() * exponent),
    "real": lambda x: x.real,
    "rsub": lambda x, y: _sum(operator.sub, y, x),
    "sub": partial(_sum, operator.sub),
    "view_as_real": lambda x: torch.stack([x.real, x.imag], -1),
    **dict.fromkeys(["div", "truediv"], _quotient),
    **dict.fromkeys(["to", "type", "type_as", "cfloat"], lambda x, *args, **kwargs: Spectrum(*_parts(x))),
}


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
    hop, window = hop_length or n_fft // 4, centred(window, win_length, n_fft)
    frames = irfft(input.transpose(-1, -2), n_fft, norm="ortho" if normalized else None) * window
    weights = (window * window).expand(frames.size(-2), n_fft)
    signal = overlap_add(frames, hop) / overlap_add(weights, hop).clamp(min=1e-11)
    start = n_fft // 2 if center else 0
    if length is None:
        return signal[..., start : -(start + -n_fft % hop) or None]
    return functional.pad(signal, (0, length))[..., start : start + length]


def centred(window: Tensor | None, win_length: int | None, n_fft: int) -> Tensor:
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
