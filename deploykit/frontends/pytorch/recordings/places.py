"""Where a module's code can keep a value between calls: in its layers, hooks, classes and the globals that it names."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from queue import Queue
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from deploykit.frontends.pytorch.checkpoints.reviving import EVERY_MODULES_OWN
from deploykit.frontends.pytorch.checkpoints.untrained import attributes_reached, unregistered_layers
from deploykit.frontends.pytorch.classes import is_pytorchs, is_the_models
from deploykit.frontends.pytorch.internals import hooks_of, script_attributes
from deploykit.frontends.pytorch.tables import CONSTANTS, Global, contents_of, is_record_class, is_users_class, table_of
from deploykit.frontends.pytorch.user_code import is_installed, is_users
from deploykit.frontends.pytorch.variables import hidden_in
from deploykit.frontends.pytorch.watching import Globals

_MOST_ITEMS = 256  # of a container. A longer one, such as a vocabulary, is not looked into
_DEEPEST = 6
_LARGEST_PARAMETER = 1 << 14  # of those that are not trained, and may hold a state
_OF_PYTORCH = ("_flat_weight", "bias", "num_batches_tracked", "running_", "weight")  # its layers change these
_is_the_models: Any = lru_cache(is_the_models)


class KeptPlace(NamedTuple):
    owner: str | type | Global  # a layer is given by its path, so that it can be collected
    name: str | int  # a hook goes by its number

    def __str__(self) -> str:
        name = self.name if isinstance(self.name, str) else "hook"
        stem = self.owner.__name__ if isinstance(self.owner, type) else self.owner
        return name if isinstance(stem, Global) or not stem else f"{stem}.{name}"


class KeptPlaces:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._home, self._unregistered = module, type(module), unregistered_layers(module)
        self._classes: dict[type, None] = {}
        self._globals, self._scanned, self._read = Globals(), set[CodeType](), set[str]()
        self._own = {id(layer) for _, layer in self._layers()}

    def follow(self, method: str) -> None:
        """Add the classes and globals that a call of it can reach."""
        self._read |= attributes_reached(self._module, method)[0]
        count = None
        while count != (count := len(self._classes) + len(self._scanned)):
            self._add_classes(type(layer) for _, layer in self._layers())
            parts = [part for value in self.readable().values() for _, part in self.inside(value)]
            self._add_classes(map(type, parts))
            self._add_classes(x for x in self.readable().values() if isinstance(x, type))
            for function in parts:
                if isinstance(function, FunctionType) and is_users(function.__code__.co_filename):
                    self._scan(function.__code__, function.__globals__)

    def readable(self) -> dict[KeptPlace, Any]:
        def is_readable(place: KeptPlace) -> bool:
            return isinstance(place.owner, Global) or isinstance(place.name, int) or place.name in self._read

        return {place: x for place, x in self.values().items() if is_readable(place)}

    def values(self) -> dict[KeptPlace, Any]:
        found = {KeptPlace(path, name): x for path, layer in self._layers() for name, x in self._kept_by(layer).items()}
        for cls in self._classes:
            found |= {KeptPlace(cls, name): x for name, x in vars(cls).items() if name in self._read}
        known = [each for each in self._globals.known.values() if each.name in each.namespace]
        return found | {KeptPlace(each, each.name): each.namespace[each.name] for each in known}

    def table(self, place: KeptPlace) -> Any:
        """The mapping that holds it."""
        if not isinstance(place.owner, str):
            return place.owner.namespace if isinstance(place.owner, Global) else table_of(place.owner)
        layer = dict(self._layers()).get(place.owner, nn.Module())
        return next((x for x in (layer._buffers, layer._parameters, *hooks_of(layer)) if place.name in x), vars(layer))

    def inside(self, value: Any, name: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
        """Itself and its parts, each with a name. Layers and classes have places of their own."""
        if id(value) in self._own or isinstance(value, type):
            return
        yield name, value
        if is_long(value):
            parts, depth = {"last": value[-1]} if isinstance(value, list | deque) else {}, 1
        elif isinstance(value, Queue):
            parts, depth = {"queue": value.queue}, max(depth, 2)
        else:
            parts, depth = self._parts(value) if depth else {}, min(depth, 2) if self._is_foreign(value) else depth
        for key, part in parts.items():
            yield from self.inside(part, f"{name}.{key}", depth - 1)

    def _kept_by(self, layer: nn.Module) -> dict[Any, Any]:
        """With its hooks, and what the user's code has put on one of PyTorch's layers."""
        own = () if isinstance(layer, torch.jit.ScriptModule) else (vars(layer) | layer._buffers).items()
        named = {name: x for name, x in own if name in self._read and not name.startswith(_OF_PYTORCH)}
        hooks = {number: hook for table in hooks_of(layer) for number, hook in table.items()}
        return {name: x for name, x in named.items() if name not in EVERY_MODULES_OWN} | _attributes(layer) | hooks

    def _parts(self, value: Any) -> dict[Any, Any]:
        if isinstance(value, CONSTANTS):
            return {}
        if isinstance(value, nn.Module):
            return _attributes(value) | dict(value.named_children())
        own = dict(enumerate(value)) if isinstance(value, tuple) else contents_of(value) or {}
        return own | {f"hidden_{n}": x for n, (_, x) in enumerate(hidden_in(value)) if x is not None}

    def _is_foreign(self, value: Any) -> bool:
        """An object from another package may be a whole trainer, so only its own attributes count."""
        cls = type(value)
        return is_record_class(cls) and cls is not SimpleNamespace and not self._is_ours(cls)

    def _is_ours(self, cls: type) -> bool:
        file = getattr(inspect.getmodule(cls), "__file__", None) or ""
        return is_users_class(cls) and (not is_installed(file) or _is_the_models(cls, self._home))

    def _layers(self) -> list[tuple[str, nn.Module]]:
        return [*self._module.named_modules(), *self._unregistered]

    def _add_classes(self, classes: Iterable[type]) -> None:
        self._classes |= dict.fromkeys(base for cls in {*classes} for base in cls.__mro__ if self._is_ours(base))

    def _scan(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if code not in self._scanned:
            self._scanned.add(code)
            self._read.update(code.co_names)
            if not is_installed(code.co_filename):
                self._globals.new_in(code, namespace)
            for inner in code.co_consts:
                if isinstance(inner, CodeType):
                    self._scan(inner, namespace)


def _attributes(layer: nn.Module) -> dict[str, Any]:
    """PyTorch's own layers keep no state, though a BatchNorm that is training changes its buffers."""
    if isinstance(layer, torch.jit.ScriptModule):
        own = script_attributes(layer)
    elif is_pytorchs(type(layer)):
        return {}
    else:
        frozen = {name: x for name, x in layer._parameters.items() if x is not None and not is_weight(x)}
        own = vars(layer) | layer._buffers | frozen
    return {name: x for name, x in own.items() if name not in EVERY_MODULES_OWN}


def is_weight(x: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(x) or (x.requires_grad and x.is_leaf):
        return True
    return isinstance(x, nn.Parameter) and x.numel() > _LARGEST_PARAMETER


def is_long(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | deque) and len(value) > _MOST_ITEMS
