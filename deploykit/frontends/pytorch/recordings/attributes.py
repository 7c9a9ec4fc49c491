"""A module's attributes around each recorded call.

After a recording, a live module holds the state of its last call, and its pipeline may have put its switches back.
An export from that recording starts from the attributes that the recorded calls started from.
"""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from deploykit.frontends.pytorch.checkpoints.reviving import EVERY_MODULES_OWN
from deploykit.frontends.pytorch.checkpoints.untrained import attributes_reached
from deploykit.frontends.pytorch.structures import children, is_record, mapped
from deploykit.samples.items import as_array
from deploykit.samples.recording import Digests, digests

Place = tuple[str, str]  # a layer's path, and its attribute
_MOST_ITEMS = 256  # of a container in an attribute. A longer one, such as a vocabulary, is known by its length
_MOST_STARTS = 16
_ABSENT = object()


class _Start(NamedTuple):
    folder: Path
    values: dict[Place, Any]
    left: dict[Place, Digests]  # at the block's end. What the user changes after that is meant


_STARTS = WeakKeyDictionary[nn.Module, _Start]()


class AttributeLog:
    def __init__(self, module: nn.Module, method: str) -> None:
        self._module, (self._read, _) = module, attributes_reached(module, method)
        self._starts: list[tuple[Digests, dict[Place, Any]]] = []
        self._left: Digests | None = None

    def before(self) -> Digests:
        found = self._digests()
        is_new = found != self._left and all(found != known for known, _ in self._starts)
        if is_new and len(self._starts) < _MOST_STARTS:
            readable = {place: x for place, x in _attributes(self._module) if place[1] in self._read}
            self._starts.append((found, {place: _copied(value) for place, value in readable.items()}))
        return found

    def after(self) -> Digests:
        self._left = self._digests()
        return self._left

    def remember(self, folder: Path, start: Digests | None) -> None:
        """`start` is what the recorded calls or streams started from, if they agree."""
        _STARTS.pop(self._module, None)
        for values in [values for found, values in self._starts if found == start]:
            now = {place: _digests(x) for place, x in _attributes(self._module)}
            changed = {place: values.get(place, _ABSENT) for place in now if place[1] in self._read}
            changed = {place: x for place, x in changed.items() if _digests(x) != now[place]}
            _STARTS[self._module] = _Start(folder.resolve(), changed, {place: now[place] for place in changed})

    def _digests(self) -> Digests:
        return {k: x for place, value in _attributes(self._module) for k, x in _digests(value, ".".join(place)).items()}


@contextmanager
def as_recorded(module: nn.Module, live: nn.Module, folders: Sequence[Path]) -> Iterator[list[str]]:
    """Set back the attributes of `module`, which is `live` or its copy, and name them."""
    start, places = _STARTS.get(live), []
    with ExitStack() as undo:
        if start and start.folder in [folder.resolve() for folder in folders]:
            now = dict(_attributes(module))
            places = [place for place, left in start.left.items() if _digests(now.get(place)) == left]
            for path, name in places:
                layer = module.get_submodule(path)
                table = layer._buffers if name in layer._buffers else vars(layer)
                undo.callback(table.__setitem__, name, table.pop(name))
                if (value := start.values[path, name]) is not _ABSENT:
                    table[name] = _copied(value)
        yield [".".join(place).lstrip(".") for place in places]


def _copied(value: Any) -> Any:
    def copied(_: str, leaf: Any) -> Any:
        return leaf.detach().cpu().clone() if isinstance(leaf, torch.Tensor) else copy.copy(leaf)

    return mapped(value, (torch.Tensor, np.ndarray, deque), copied)


def _attributes(module: nn.Module) -> Iterator[tuple[Place, Any]]:
    """PyTorch's own layers keep no state, though a BatchNorm that is training changes its buffers."""
    for path, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            own = {name: getattr(part, name) for name in part._concrete_type.get_attributes()}
        elif not type(part).__module__.startswith("torch."):
            own = vars(part) | part._buffers
        else:
            continue
        for name in own.keys() - EVERY_MODULES_OWN - set(part._parameters.keys()):
            yield (path, name), own[name]


def _digests(value: Any, name: str = "", depth: int = 4) -> Digests:
    if isinstance(value, torch.Tensor):
        is_weight = (value.requires_grad and value.is_leaf) or nn.parameter.is_lazy(value)
        return {} if is_weight or value.layout != torch.strided else digests({name: as_array(value)})
    if isinstance(value, np.ndarray | np.generic):
        return {} if value.dtype.kind not in "biufc" else digests({name: np.asarray(value)})
    if isinstance(value, int | float | str | Enum):
        return {name: hash(repr(value))} if value else {}
    if isinstance(value, dict | list | tuple | deque) and len(value) > _MOST_ITEMS:
        last = value[-1] if isinstance(value, list | deque) else None
        return {name: len(value)} | _digests(last, f"{name}.last", 0)
    items = dict(enumerate(value)) if isinstance(value, deque) else children(value) if depth else None
    # An object may be a whole trainer, so only its own attributes count.
    depth = min(depth - 1, 1) if is_record(type(value)) else depth - 1
    return {k: x for key, item in (items or {}).items() for k, x in _digests(item, f"{name}.{key}", depth).items()}
