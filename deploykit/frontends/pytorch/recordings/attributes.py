"""A module's attributes around each recorded call.

After a recording, a live module holds the state of its last call, and its pipeline may have put its switches back.
An export from that recording starts from the attributes that the recorded calls started from.
"""

import copy
import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import lru_cache
from pathlib import Path
from queue import Queue
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from deploykit.frontends.pytorch.checkpoints.reviving import EVERY_MODULES_OWN
from deploykit.frontends.pytorch.checkpoints.untrained import attributes_reached, unregistered_layers
from deploykit.frontends.pytorch.classes import is_the_models
from deploykit.frontends.pytorch.internals import script_attributes
from deploykit.frontends.pytorch.structures import children, is_record, with_children
from deploykit.samples.items import as_array
from deploykit.samples.recording import Digests, digests

Place = tuple[str, str]  # a layer's path, and its attribute
_MOST_ITEMS = 256  # of a container in an attribute. A longer one, such as a vocabulary, is known by its length
_MOST_STARTS = 16
_DEEPEST = 5
_LARGEST_PARAMETER = 1 << 14  # of those that are not trained, and may hold a state
_ABSENT = object()
_is_the_models: Any = lru_cache(is_the_models)


class _Start(NamedTuple):
    folder: Path
    values: dict[Place, Any]
    left: dict[Place, Digests]  # at the block's end. What the user changes after that is meant


_STARTS = WeakKeyDictionary[nn.Module, _Start]()


class AttributeLog:
    def __init__(self, module: nn.Module, method: str) -> None:
        self._module, (self._read, _) = module, attributes_reached(module, method)
        self._home, self._unregistered = type(module), unregistered_layers(module)
        self._starts: list[tuple[Digests, dict[Place, Any]]] = []
        self._left: Digests | None = None

    def before(self) -> Digests:
        found = self._digests()
        is_new = found != self._left and all(found != known for known, _ in self._starts)
        if is_new and len(self._starts) < _MOST_STARTS:
            readable = {place: x for place, x in self._attributes() if place[1] in self._read}
            self._starts.append((found, {place: _copied(value, self._home) for place, value in readable.items()}))
        return found

    def after(self) -> Digests:
        self._left = self._digests()
        return self._left

    def remember(self, folder: Path, start: Digests | None) -> None:
        """`start` is what the recorded calls or streams started from, if they agree."""
        _STARTS.pop(self._module, None)
        for values in [values for found, values in self._starts if found == start]:
            now = {place: _digests(x, self._home) for place, x in self._attributes()}
            changed = {place: values.get(place, _ABSENT) for place in now if place[1] in self._read}
            changed = {place: x for place, x in changed.items() if _digests(x, self._home) != now[place]}
            _STARTS[self._module] = _Start(folder.resolve(), changed, {place: now[place] for place in changed})

    def _digests(self) -> Digests:
        found = [_digests(value, self._home, ".".join(place)) for place, value in self._attributes()]
        return {name: x for each in found for name, x in each.items()}

    def _attributes(self) -> Iterator[tuple[Place, Any]]:
        return _attributes([*self._module.named_modules(), *self._unregistered])


@contextmanager
def as_recorded(module: nn.Module, folders: Sequence[Path]) -> Iterator[list[str]]:
    """Set back the module's attributes, and name them."""
    start, places = _STARTS.get(module), []
    with ExitStack() as undo:
        if start and start.folder in [folder.resolve() for folder in folders]:
            layers, home = dict([*module.named_modules(), *unregistered_layers(module)]), type(module)
            now = dict(_attributes(layers.items()))
            places = [
                place for place, left in start.left.items() if place in now and _digests(now[place], home) == left
            ]
            for path, name in places:
                layer: Any = layers[path]
                table = next(x for x in (layer._buffers, layer._parameters, vars(layer)) if name in x)
                undo.callback(table.__setitem__, name, table.pop(name))
                if (value := start.values[path, name]) is not _ABSENT:
                    table[name] = _copied(value, home)
        yield [".".join(place).lstrip(".") for place in places]


def _copied(value: Any, home: type, depth: int = _DEEPEST) -> Any:
    """As far down as `_digests` looks."""
    if isinstance(value, torch.Tensor):
        if _is_weight(value):
            return value
        own = value.detach().cpu().clone()
        return nn.Parameter(own, False) if isinstance(value, nn.Parameter) else own
    if isinstance(value, np.ndarray | set) or _is_long(value):
        return copy.copy(value)
    old, depth = _parts(value, home, depth)
    if _is_foreign(value, home) and not any(isinstance(x, torch.Tensor | np.ndarray) for x in old.values()):
        return value
    items = {key: _copied(item, home, depth) for key, item in old.items()}
    if isinstance(value, Queue):
        made = type(value)(value.maxsize)
        made.queue = items["queue"]
        return made
    if any(item is not old[key] or is_record(type(value)) for key, item in items.items()):
        return with_children(value, items)
    return copy.copy(value) if isinstance(value, list | dict | deque) else value


def _attributes(layers: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[Place, Any]]:
    """PyTorch's own layers keep no state, though a BatchNorm that is training changes its buffers."""
    for path, part in layers:
        if isinstance(part, torch.jit.ScriptModule):
            own = script_attributes(part)
        elif not type(part).__module__.startswith("torch."):
            frozen = {name: x for name, x in part._parameters.items() if x is not None and not _is_weight(x)}
            own = vars(part) | part._buffers | frozen
        else:
            continue
        for name in own.keys() - EVERY_MODULES_OWN:
            yield (path, name), own[name]


def _digests(value: Any, home: type, name: str = "", depth: int = _DEEPEST) -> Digests:
    if isinstance(value, torch.Tensor):
        return {} if _is_weight(value) or value.layout != torch.strided else digests({name: as_array(value)})
    if isinstance(value, np.ndarray | np.generic):
        return {} if value.dtype.kind not in "biufc" else digests({name: np.asarray(value)})
    if isinstance(value, int | float | str | Enum):
        return {name: hash(repr(value))} if value else {}
    if inspect.isroutine(value):  # a mode may be the method to call next
        return {name: hash(getattr(value, "__qualname__", ""))}
    if _is_long(value):
        last = value[-1] if isinstance(value, list | deque) else None
        return {name: len(value)} | _digests(last, home, f"{name}.last", 0)
    items, depth = _parts(value, home, depth)
    return {k: x for key, item in items.items() for k, x in _digests(item, home, f"{name}.{key}", depth).items()}


def _parts(value: Any, home: type, depth: int) -> tuple[dict[Any, Any], int]:
    """With how far to look into them. `home` is the model's class."""
    if isinstance(value, Queue):
        return {"queue": value.queue}, max(depth - 1, 1)
    return (children(value) or {}) if depth else {}, min(depth - 1, 1) if _is_foreign(value, home) else depth - 1


def _is_foreign(value: Any, home: type) -> bool:
    """An object from another package may be a whole trainer, so only its own attributes count."""
    return is_record(cls := type(value)) and cls is not SimpleNamespace and not _is_the_models(cls, home)


def _is_weight(x: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(x) or (x.requires_grad and x.is_leaf):
        return True
    return isinstance(x, nn.Parameter) and x.numel() > _LARGEST_PARAMETER


def _is_long(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | deque) and len(value) > _MOST_ITEMS
