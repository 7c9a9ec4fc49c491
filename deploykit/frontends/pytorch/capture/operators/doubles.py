"""A float32 model has its reasons for a float64 tensor, so that keeps its 64 bits, except inside layers.

A model that is float64 throughout becomes float32.
"""

import re
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.python.mathematics import OF_DOUBLES
from deploykit.frontends.pytorch.capture.tracing.constants import mapped

# ONNX Runtime or small processors have these for float32 alone.
_NARROW = re.compile(
    r"conv.*d|.*pool.d|.*fft.?|i?stft|interpolate|.*_norm|(log_?)?(softmax|sigmoid)|softplus|.*[ei]lu|a?(sin|cos|tan)h"
)
_IN_PARTS = {name: function for name, function in OF_DOUBLES.items() if function is not getattr(torch, name)}


def is_double(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float64


def needs_float32(name: str, operands: list[Any]) -> bool:
    return (name in _IN_PARTS or bool(_NARROW.fullmatch(name))) and any(map(is_double, operands))


def in_float32(function: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name in _IN_PARTS and not kwargs:
        return _IN_PARTS[name](*args)
    args, kwargs = mapped(lambda x: x.float() if is_double(x) else x, (args, kwargs))
    return mapped(lambda x: x.double() if x.is_floating_point() else x, function(*args, **kwargs))
