"""Find what a model still holds of its constructor's random numbers, by making it twice."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import nn

from deploykit.frontends.pytorch.checkpoints.reviving import EVERY_MODULES_OWN, are_alike
from deploykit.frontends.pytorch.classes import is_pytorchs
from deploykit.frontends.pytorch.structures import child_name, children, flattened


def random_parameters(module: nn.Module, again: nn.Module) -> list[str]:
    own, other = module.state_dict(keep_vars=True), again.state_dict(keep_vars=True)
    tensors = {name: x for name, x in own.items() if isinstance(x, torch.Tensor)}
    return [name for name, x in tensors.items() if nn.parameter.is_lazy(x) or not are_alike(x, other.get(name))]


def unsaved_tensors(module: nn.Module, place: str = "") -> dict[str, Any]:
    """Those that `state_dict` lacks: in plain attributes, transient buffers and unregistered layers."""
    found: dict[str, Any] = {}
    saved = {id(x) for x in (*module.modules(), *module.state_dict(keep_vars=True).values())}
    for path, part in module.named_modules(prefix=place):
        if is_pytorchs(type(part)):
            continue
        own = {name: x for name, x in (vars(part) | part._buffers).items() if name not in EVERY_MODULES_OWN}
        for name, x in flattened(own, (torch.Tensor, np.ndarray, nn.Module), path):
            if id(x) not in saved:
                found |= x.state_dict(prefix=f"{name}.") if isinstance(x, nn.Module) else {name: x}
    return found


def unregistered_layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Those in plain lists and dicts, which `named_modules` does not give. Any other object may be a whole trainer."""

    def inside(value: Any, name: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(value, nn.Module):
            yield from value.named_modules(seen, name)
        elif depth and isinstance(value, list | tuple | dict):
            for key, item in (children(value) or {}).items():
                yield from inside(item, child_name(name, value, key), depth - 1)

    layers = list(module.named_modules())
    count, seen = len(layers), set(module.modules())
    for path, part in layers:
        if not is_pytorchs(type(part)):
            layers += inside({name: x for name, x in vars(part).items() if name not in EVERY_MODULES_OWN}, path, 4)
    return layers[count:]


def random_attributes(module: nn.Module, again: nn.Module, method: str) -> list[str]:
    """Those that the method can read. One that it also assigns is a state, for which any random start will do."""
    own, other = unsaved_tensors(module), unsaved_tensors(again)
    read, written = attributes_reached(module, method)
    layers = {path for path, _ in module.named_modules()}

    def attribute(name: str) -> set[str]:
        parts = name.split(".")
        own = next(parts[n] for n in reversed(range(len(parts))) if ".".join(parts[:n]) in layers)
        return {own, *(own.rsplit("_", count)[0] for count in (1, 2) if own[-1].isdigit())}

    used = [name for name in own if attribute(name) & read and not attribute(name) & written]
    return [name for name in used if not are_alike(own[name], other.get(name))]


def attributes_reached(module: nn.Module, method: str) -> tuple[set[str], set[str]]:
    """The names that the method and each `forward` can read and assign, through whatever they call by name."""
    layers = [*module.named_modules(), *unregistered_layers(module)]
    classes = {base for _, part in layers for base in type(part).__mro__[:-1]}
    classes = {cls for cls in classes if not is_pytorchs(cls)}
    read, written, seen = {*method.split("."), "forward", "__call__"}, set[str](), set[CodeType]()
    waiting = [vars(cls).get(name) for cls in classes for name in read]
    while waiting:
        function = waiting.pop()
        with suppress(Exception):  # any object may be here
            function = inspect.unwrap(function.fget if isinstance(function, property) else function)  # type: ignore[arg-type]
        if not inspect.isfunction(function) or function.__code__ in seen:
            continue
        seen.add(function.__code__)
        for step in _instructions(function.__code__):
            if step.opname == "STORE_ATTR":
                written.add(step.argval)
            elif step.opname == "LOAD_GLOBAL":
                waiting.append(function.__globals__.get(step.argval))
            elif step.opname.startswith("LOAD_") and "FAST" not in step.opname and isinstance(step.argval, str):
                read.add(step.argval)
                waiting += [vars(cls).get(step.argval) for cls in classes]
    return read, written


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
