"""What a model's constructor takes, as its signature and its code tell."""

import dis
import inspect
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from torch import nn

from deploykit.frontends.pytorch.checkpoints.reviving import are_alike
from deploykit.frontends.pytorch.classes import is_pytorchs


def parameters_of(maker: Any) -> dict[str, inspect.Parameter]:
    """With those of its bases that have defaults, as far as `**kwargs` hands them on."""
    bases = [base for base in getattr(maker, "__mro__", ()) if not is_pytorchs(base)]
    constructors = [x for base in bases if inspect.isfunction(x := vars(base).get("__init__"))]
    named, passed = dict[str, inspect.Parameter](), set[Any]()
    for depth, function in enumerate([maker, *constructors[1:]]):
        parameters = inspect.signature(function).parameters.values()
        own = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in named]
        named |= {p.name: p for p in own if not depth or (p.default is not p.empty and p.name not in passed)}
        if not constructors or not any(p.kind == p.VAR_KEYWORD for p in parameters):
            break
        # The keywords that it passes itself.
        passed.update(*(x for x in inspect.unwrap(constructors[depth]).__code__.co_consts if isinstance(x, tuple)))
    return named


def names_given(maker: Callable[..., Any], given: Mapping[str, Any] | list) -> list[str]:
    return list(given) if isinstance(given, Mapping) else list(inspect.signature(maker).parameters)[: len(given)]


def handed_on(maker: Any, module: nn.Module) -> dict[str, inspect.Parameter]:
    """Those of the user's layers, which its `**kwargs` may go to, unless it passes them itself."""
    code = _code_of(maker)
    if not (code and code.co_flags & inspect.CO_VARKEYWORDS and dis.opmap["CALL_FUNCTION_EX"] in code.co_code[::2]):
        return {}
    passed = {name for x in code.co_consts for name in (x if isinstance(x, tuple) else [x]) if isinstance(name, str)}
    return {
        name: parameter
        for layer in module.children()
        if not is_pytorchs(type(layer))
        for name, parameter in parameters_of(type(layer)).items()
        if name not in passed and (name not in vars(layer) or has_default(layer, name))
    }


def mentioned_by(maker: Any) -> set[str]:
    """The attributes that it names, and in quotes the keys that it may look up, as `kwargs.get("heads", 1)` does."""
    if (code := _code_of(maker)) is None:
        return set()
    looks_up = not {"get", "pop", "getattr"}.isdisjoint(code.co_names)
    return {*code.co_names, *(repr(x) for x in code.co_consts if looks_up and isinstance(x, str))}


def has_default(layer: nn.Module, name: str) -> bool:
    """Whether one of the user's layers takes this argument, and seems not to have been given it."""
    if name not in vars(layer) or is_pytorchs(type(layer)):
        return False
    parameter = parameters_of(type(layer)).get(name)
    return parameter is not None and are_alike(parameter.default, vars(layer)[name])


def _code_of(maker: Any) -> CodeType | None:
    function = inspect.unwrap(inspect.getattr_static(maker, "__init__") if isinstance(maker, type) else maker)
    return getattr(function, "__code__", None)
