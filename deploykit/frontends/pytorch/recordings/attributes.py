"""What a module keeps, before and after each recorded call.

After a recording, a live module holds the state of its last call, and its pipeline may have put its switches back.
An export from that recording starts from the values that the recorded calls started from.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from deploykit.frontends.pytorch.fingerprints import fingerprint_of, undo
from deploykit.frontends.pytorch.loaded import put_back
from deploykit.frontends.pytorch.recordings.places import KeptPlace, KeptPlaces, is_long, is_weight
from deploykit.frontends.pytorch.tables import contents_of, fill
from deploykit.frontends.pytorch.variables import MISSING
from deploykit.samples.items import as_array
from deploykit.samples.recording import Digests, digests

_MOST_STARTS = 16
Contents = list[tuple[Any, Any]]  # objects, each with a copy of what is directly in it


class _Saved(NamedTuple):
    value: Any
    contents: Contents
    digests: Digests

    def differs_from(self, other: "_Saved") -> bool:
        return self.digests != other.digests or self._long_items() != other._long_items()

    def _long_items(self) -> list[int]:
        """The digests leave out the middle of a long list, where a ring is written."""
        return [id(x) for _, items in self.contents if is_long(items) for x in items.values()]


class _Start(NamedTuple):
    folder: Path
    values: dict[KeptPlace, _Saved]
    left: dict[KeptPlace, Digests]  # at the block's end. What the user changes after that is meant


_ABSENT = _Saved(MISSING, [], {})
_STARTS = WeakKeyDictionary[nn.Module, _Start]()


class AttributeLog:
    def __init__(self, module: nn.Module, method: str) -> None:
        self._module, self._places = module, KeptPlaces(module)
        self._places.follow(method)
        self._starts: list[tuple[Digests, dict[KeptPlace, _Saved]]] = []
        self._entered: Digests = {}
        self._left: Digests | None = None
        self._changed = set[str]()  # the stems of the places that a call has changed

    def before(self) -> Digests:
        found = self._entered = self._digests()
        is_new = found != self._left and all(found != known for known, _ in self._starts)
        if is_new and len(self._starts) < _MOST_STARTS:
            self._starts.append((found, {place: self._saved(x) for place, x in self._places.values().items()}))
        return found

    def after(self) -> Digests:
        self._left = self._digests()
        self._changed |= {name.partition(".")[0] for name, _ in self._entered.items() ^ self._left.items()}
        return self._left

    def remember(self, folder: Path, start: Digests | None) -> None:
        """`start` is what the recorded calls or streams started from, if they agree."""
        _STARTS.pop(self._module, None)
        for values in [values for found, values in self._starts if found == start]:
            # A call may compute the name of what it reads, as in `getattr(self, f"h{n}")`.
            changed = {place: x for place, x in self._places.values().items() if str(hash(place)) in self._changed}
            now = {place: self._saved(x) for place, x in (self._places.readable() | changed).items()}
            left = {place: x.digests for place, x in now.items() if x.differs_from(values.get(place, _ABSENT))}
            _STARTS[self._module] = _Start(folder.resolve(), {x: values.get(x, _ABSENT) for x in left}, left)

    def _saved(self, value: Any) -> _Saved:
        return _Saved(value, _contents(x for _, x in self._places.inside(value)), _digests(self._places, value))

    def _digests(self) -> Digests:
        found = [_digests(self._places, x, f"{hash(place)}") for place, x in self._places.values().items()]
        return {name: x for each in found for name, x in each.items()}


@contextmanager
def as_recorded(module: nn.Module, folders: Sequence[Path]) -> Iterator[list[str]]:
    """Set back what the module keeps, and name it. Objects are refilled, since they may have several names."""
    start, set_back = _STARTS.get(module), {}
    with ExitStack() as afterwards:
        if start and start.folder in [folder.resolve() for folder in folders]:
            places = KeptPlaces(module)
            for place, left in start.left.items():
                if place.name in (table := places.table(place)) and _digests(places, table[place.name]) == left:
                    set_back[place] = table
            for place, table in set_back.items():
                value, contents, _ = start.values[place]
                afterwards.callback(_refill, _contents(x for x, _ in contents))
                afterwards.callback(table.__setitem__, place.name, table[place.name])
                _refill(contents)
                if value is MISSING:
                    del table[place.name]
                else:
                    table[place.name] = value
        yield list(map(str, set_back))


def _contents(objects: Iterable[Any]) -> Contents:
    def of(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.detach().clone() if _may_be_state(x) else None
        return fingerprint_of(x) if (slots := contents_of(x)) is None else slots

    return [(x, contents) for x in objects if (contents := of(x)) is not None]


def _refill(objects: Contents) -> None:
    for x, contents in objects:
        (put_back if isinstance(x, torch.Tensor) else fill if isinstance(contents, dict) else undo)(x, contents)


def _digests(places: KeptPlaces, value: Any, name: str = "") -> Digests:
    return {key: x for inner, part in places.inside(value, name) for key, x in _own_digest(inner, part).items()}


def _own_digest(name: str, value: Any) -> Digests:
    if isinstance(value, torch.Tensor):
        return digests({name: as_array(value)}) if _may_be_state(value) else {}
    if isinstance(value, np.ndarray | np.generic):
        return digests({name: np.asarray(value)}) if value.dtype.kind in "biufc" else {}
    if isinstance(value, int | float | str | Enum):
        return {name: hash(repr(value))} if value else {}
    if inspect.isroutine(value):  # a mode may be the method to call next
        return {name: hash(getattr(value, "__qualname__", ""))}
    return {name: len(value)} if is_long(value) else {}


def _may_be_state(x: torch.Tensor) -> bool:
    return not is_weight(x) and x.layout == torch.strided
