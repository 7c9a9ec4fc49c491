"""A float32 model has its reasons for a float64 tensor, so that keeps its 64 bits, except inside layers.

A model that is float64 throughout becomes float32.
"""

import re
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.constants import mapped

# ONNX Runtime or small processors have these for float32 alone.
_LAYERS = re.compile(r"conv.*d|.*pool.d|.*fft.?|i?stft|.*(batch|group|instance|layer)_norm")


def is_double(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float64


def needs_float32(name: str, operands: list[Any]) -> bool:
    return bool(_LAYERS.fullmatch(name)) and any(map(is_double, operands))


def in_float32(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = mapped(lambda x: x.float() if is_double(x) else x, (args, kwargs))
    return mapped(lambda x: x.double() if x.is_floating_point() else x, function(*args, **kwargs))
