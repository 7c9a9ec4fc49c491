"""A model that was written for a GPU runs on the CPU: `.cuda()`, `.to("cuda")` and `device="cuda"` move nothing."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_GPU = re.compile(r"(cuda|mps|xpu)(:\d+)?")
_TYPES = [f"{name}Tensor" for name in ("Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")]


def for_cpu(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The same call, with the CPU wherever it names another device."""
    name = getattr(function, "__name__", "")
    if name in ("cuda", "pin_memory"):
        return torch.Tensor.cpu, args[:1], {}
    if name in ("to", "_parse_to", "type"):
        args = tuple("cpu" if type(x) is int else _on_cpu(x) for x in args)
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": "cpu" if type(kwargs["device"]) is int else _on_cpu(kwargs["device"])}
    return function, args, kwargs


def _on_cpu(argument: Any) -> Any:
    if isinstance(argument, str | torch.device) and _GPU.fullmatch(str(argument)):
        return "cpu"
    return argument.replace("torch.cuda.", "torch.") if isinstance(argument, str) else argument


@contextmanager
def without_gpu() -> Iterator[None]:
    """Code that picks a GPU, waits for it or loads a file onto it carries on where there is none."""
    # PyTorch lists its functions by identity, so no two may share a stand-in.
    stand_ins: list[tuple[Any, str, Any]] = [(torch, "set_default_device", lambda device: None)]
    if not torch.cuda.is_available():
        stand_ins += [
            (torch.cuda, "current_device", lambda: 0),
            (torch.cuda, "device", _AnyDevice),
            (torch.cuda, "set_device", lambda device: None),
            (torch.cuda, "synchronize", lambda device=None: None),
            (torch.serialization, "default_restore_location", lambda storage, location: storage),
        ]
    with ExitStack() as patches:
        for owner, name, stand_in in stand_ins:
            patches.enter_context(patch.object(owner, name, stand_in))
        yield


def copied(module: nn.Module) -> nn.Module:
    """With all its tensors on the CPU and none in 16 bits, those in plain attributes too."""
    with _Detaching():
        return copy.deepcopy(module)


class _Detaching(TorchFunctionMode):
    """PyTorch copies no tensor that was computed from a weight, such as a state or what `weight_norm` leaves."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__deepcopy__:
            return function(*args, **kwargs or {})
        x = args[0]
        if x.dtype in (torch.float16, torch.bfloat16):
            return x.detach().to("cpu", torch.float32)
        return function(*args) if x.is_leaf and x.is_cpu else x.detach().to("cpu", copy=True)


class _AnyDevice(nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, args, kwargs = for_cpu(function, args, kwargs or {})
        return function(*args, **kwargs)


@contextmanager
def on_cpu() -> Iterator[None]:
    """For the user's code, while it builds or runs a model."""
    with ExitStack() as patches, _OnCpu():
        for name in _TYPES:
            patches.enter_context(patch.object(torch.cuda, name, getattr(torch, name)))
        # A transformer would see the mode, and leave the path that it takes in the user's own program.
        patches.enter_context(patch.object(torch.overrides, "has_torch_function", lambda tensors: False))
        yield
