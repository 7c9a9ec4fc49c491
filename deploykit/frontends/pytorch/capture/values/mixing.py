"""A variable that is a Python number on one path and a tensor on another, as a level that starts at 0.0 is.

One tensor holds both, and is `promoted`. That is right until Python's own arithmetic would decide something: ten steps
of 0.1 reach 1 in float32, and do not in Python. The capture then starts over, and keeps numbers and tensors apart.

In the same way one float holds what may be an int or a float, until its type would decide that of a tensor.
"""

import re
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, form, recording, refusal

_MOST_APART = 3  # numbers in one call. Each doubles its cases, so a longer list has the widest of its types
_ARITHMETIC = re.compile(r"(__[ri]?)?(add|sub|mul|div|truediv|pow|neg|abs|invert)_*")
_DECIDING = re.compile(r"(__[ri]?)?(eq|ne|lt|le|gt|ge|item|mod|remainder|floordiv|floor_divide)_*")


def note_call(name: str, operands: list[Any], result: Any) -> None:
    """Of PyTorch's, which would have been Python's if all its tensors were numbers."""
    current, tensors = recording(), [x for x in operands if isinstance(x, Tensor)]
    if current.promoted and isinstance(result, Tensor) and _takes_its_type_from_a_number(result, operands):
        _keep_kinds_of_number_apart()
    if not tensors or any(id(x) not in current.promoted for x in tensors):
        return
    if _DECIDING.fullmatch(name) and any(x.is_floating_point() for x in tensors):
        current.decides_on_promoted = True
        if any(id(x) in current.computed for x in tensors):
            _keep_apart()
    elif _ARITHMETIC.fullmatch(name):
        if result.dtype == torch.bool:  # `True + True` is 2
            _keep_apart()
        note_either(result, is_computed=result.is_floating_point())


def _takes_its_type_from_a_number(result: Tensor, operands: list[Any]) -> bool:
    """From one that may be of a narrower type than the one that holds it, as in `torch.tensor(n)`."""
    if any(isinstance(x, torch.dtype) for x in operands):
        return False
    sure = [form(x)[1] for x in operands if isinstance(x, (Tensor, *NUMBERS)) and not is_promoted_number(x)]
    unsure = [form(x)[1] for x in operands if is_promoted_number(x)]
    if len(unsure) > _MOST_APART:
        return False
    return any(torch.can_cast(x, result.dtype) and not any(torch.can_cast(x, y) for y in sure) for x in unsure)


def is_promoted_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) and id(value) in recording().promoted


def may_be_int(number: Any) -> bool:
    return isinstance(number, NUMBERS) and (form(number)[1] != torch.float64 or is_promoted_number(number))


def note_either(tensor: Tensor, is_computed: bool) -> Tensor:
    """It may stand for a number. One that `is_computed` may have more bits than it holds."""
    recording().promoted[id(tensor)] = tensor
    recording().computed |= {id(tensor)} if is_computed else set()
    return tensor


def check_decisions() -> None:
    """What a branch, a loop or a call has passed on may be what a decision reads."""
    if recording().decides_on_promoted and recording().passes_on_computed:
        _keep_apart()


def _keep_kinds_of_number_apart() -> None:
    recording().findings.take(Precaution.KINDS_OF_NUMBER_APART)
    raise refusal("makes a tensor from a number whose type a branch or a loop decides. Put `float(...)` around it.")


def _keep_apart() -> None:
    recording().findings.take(Precaution.NUMBERS_APART_FROM_TENSORS)
