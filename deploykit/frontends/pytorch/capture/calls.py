"""What runs when the user's code calls something."""

import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from deploykit.frontends.pytorch.capture.library import LIBRARY
from deploykit.frontends.pytorch.capture.recording import recording
from deploykit.frontends.pytorch.capture.rewriting import rewritten
from deploykit.frontends.pytorch.capture.sequences import LIST_METHODS
from deploykit.frontends.pytorch.user_code import is_users


def callee(function: Any) -> Any:
    if isinstance(function, nn.Module):
        adopt(function)
        return function
    if isinstance(function, torch.jit.ScriptFunction | torch.ScriptMethod):
        from deploykit.frontends.pytorch.capture.script import interpreted  # which calls this in its turn

        return interpreted(function)
    if isinstance(function, partial):
        return partial(callee(function.func), *function.args, **function.keywords)
    owner = getattr(function, "__self__", None) if isinstance(function, MethodType | BuiltinMethodType) else None
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and function.__name__ == "apply":
        return partial(_applied, owner)
    if isinstance(function, MethodType):
        return MethodType(callee(function.__func__), owner)
    if isinstance(owner, list) and function.__name__ in LIST_METHODS:
        return partial(LIST_METHODS[function.__name__], owner)
    if id(function) in LIBRARY:
        return LIBRARY[id(function)]
    if isinstance(function, FunctionType):
        if function.__code__.co_name in ("decorate_context", "decorate_autocast"):  # torch.no_grad() and its like
            return callee(function.__wrapped__)  # type: ignore[attr-defined]
        return followed(function) if is_users(function.__code__.co_filename) else function
    is_object = isinstance(call := vars(type(function)).get("__call__"), FunctionType)
    return MethodType(callee(call), function) if is_object else function


def followed(function: Any) -> Callable[..., Any]:
    """The function, with its loops, branches and calls in the hands of the capture."""
    return rewritten(function, sys.modules[f"{__package__}.runtime"])


def adopt(root: nn.Module) -> None:
    """Follow each `forward` in a module, whoever calls it. The capture's end undoes this."""
    current = recording()
    if root in current.modules:
        return
    for name, module in root.named_modules():
        if module not in current.modules:
            current.add_module(module, name, partial(_forward, module, _own_forward(module)))


def _own_forward(module: nn.Module) -> Any:
    try:
        return module.forward
    except AttributeError:  # a TorchScript module that only holds others
        return None


def _forward(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    current = recording()
    outer, current.module = current.module, current.modules[module] or current.module
    result = callee(forward)(*args, **kwargs)
    current.module = outer
    return result


class _Context:
    """What an autograd function keeps for its backward pass."""

    needs_input_grad = (False,) * 32

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def _applied(function: Any, *args: Any, **kwargs: Any) -> Any:
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    return callee(function.forward)(*[_Context()] * takes_context, *args, **kwargs)
