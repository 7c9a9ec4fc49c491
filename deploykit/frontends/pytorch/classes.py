"""Find a class or a function that a file names among those that are loaded already. To import it would run code."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def loaded_class(module: str, name: str, home: type) -> type | None:
    """Its module may have another name by now. Of several, the one that the code of the model `home` names is best."""

    def fitness(cls: type) -> tuple[bool, ...]:
        is_current = getattr(sys.modules.get(cls.__module__), name, None) is cls
        return _is_named_by(cls, home), cls.__module__ == module, is_current

    found = [cls for cls in _every_class() if type.__dict__["__qualname__"].__get__(cls) == name]
    alike = [cls for cls in found if _is_named_by(cls, home) or _last(cls.__module__) == _last(module)]
    return max(alike, key=fitness, default=None)


def is_pytorchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.")


def is_the_models(cls: type, home: type) -> bool:
    """Whether the model's own code names it, or it is from the model's package."""
    return _is_named_by(cls, home) or cls.__module__.partition(".")[0] == home.__module__.partition(".")[0] != "torch"


def loaded_function(module: str, name: str, home: type) -> Any:
    """PyTorch's arithmetic, or a function that is written in the model's own package. No other is to be had by name."""
    if module.partition(".")[0] != "torch":
        return next((names[name] for names in _namespaces(home) if _is_written_with(names.get(name), home)), None)
    places = (nn.functional, torch) if "nn" in module else (torch, nn.functional)
    functions = [vars(place).get(name) for place in places]
    return next((x for x in functions if callable(x) and x in torch.overrides.get_testing_overrides()), None)


def own_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Those that it does not have from PyTorch, or from `object`."""
    for base in cls.__mro__[:-1]:
        if not is_pytorchs(base):
            yield from vars(base).items()


def has_own_method(cls: type, name: str, home: type) -> bool:
    """One from the model's own package. Another package's might unpickle what it is given."""
    return _is_written_with(inspect.getattr_static(cls, name, None), home)


def _is_written_with(function: Any, home: type) -> bool:
    package = home.__module__.partition(".")[0]
    return inspect.isfunction(function) and str(function.__module__).partition(".")[0] == package != "torch"


def _is_named_by(cls: type, home: type) -> bool:
    return any(names.get(cls.__qualname__) is cls for names in _namespaces(home))


def _namespaces(home: type) -> list[dict[str, Any]]:
    return [x.__globals__ for _, x in own_members(home) if hasattr(x, "__globals__")]


def _last(module: str) -> str:
    return str(module).rpartition(".")[2]


def _every_class() -> list[type]:
    found: dict[int, type] = {}
    waiting = [object]
    while waiting:
        if id(cls := waiting.pop()) not in found:
            found[id(cls)] = cls
            waiting += type.__subclasses__(cls)
    return list(found.values())
