"""A variable that is a Python number on one path and a tensor on another, as a level that starts at 0.0 is.

One tensor holds both, and is `promoted`. That is right until Python's own arithmetic would decide something: ten steps
of 0.1 reach 1 in float32, and do not in Python. The capture then starts over, and keeps numbers and tensors apart.
"""

import re
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import recording

_ARITHMETIC = re.compile(r"(__[ri]?)?(add|sub|mul|div|truediv|pow|neg|abs|invert)_*")
_DECIDING = re.compile(r"(__[ri]?)?(eq|ne|lt|le|gt|ge|item|mod|remainder|floordiv|floor_divide)_*")


def note_call(name: str, operands: list[Any], result: Any) -> None:
    """Of PyTorch's, which would have been Python's if all its tensors were numbers."""
    origins, tensors = recording().origins, [x for x in operands if isinstance(x, Tensor)]
    if not tensors or any(id(x) not in origins.promoted for x in tensors):
        return
    if _DECIDING.fullmatch(name) and any(x.is_floating_point() for x in tensors):
        origins.decides_on_promoted = True
        if any(id(x) in origins.computed for x in tensors):
            _keep_apart()
    elif _ARITHMETIC.fullmatch(name):
        if result.dtype == torch.bool:  # `True + True` is 2
            _keep_apart()
        note_either(result, is_computed=result.is_floating_point())


def note_either(tensor: Tensor, is_computed: bool) -> Tensor:
    """It may stand for a number. One that `is_computed` may have more bits than it holds."""
    recording().origins.promoted[id(tensor)] = tensor
    recording().origins.computed |= {id(tensor)} if is_computed else set()
    return tensor


def check_decisions() -> None:
    """What a branch, a loop or a call has passed on may be what a decision reads."""
    if recording().origins.decides_on_promoted and recording().origins.passes_on_computed:
        _keep_apart()


def _keep_apart() -> None:
    recording().findings.take(Precaution.NUMBERS_APART_FROM_TENSORS)
