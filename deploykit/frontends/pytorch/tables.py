"""Each kind of mutable Python object as a table of slots, to read and assign past the object's own checks."""

import argparse
import queue
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import is_dataclass
from enum import Enum
from fractions import Fraction
from functools import cache
from types import CellType, FunctionType, MemberDescriptorType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.user_code import is_library, is_users

_by_class: Callable[[Any], Callable[[type], Any]] = cache
Table = MutableMapping[Any, Any]
CONSTANTS = (NoneType, bool, int, float, complex, str, bytes, Enum, Fraction, range, slice, frozenset, np.generic)
CONSTANTS += (torch.dtype, torch.device)  # type: ignore[assignment]
SEQUENCES = (list, deque)  # they have no table, and are read and filled whole
_EVERY_MODULES_OWN = {*vars(nn.Module()), "forward", "_flat_weights", "_flat_weights_names", "_flat_weight_refs"}
_EVERY_MODULES_OWN -= {"training"}


class OwnRecord:
    """One of the capture's own objects, whose attributes are followed as those of the user's objects are."""


_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_RECORDS = (OwnRecord, *_NAMESPACES, Spectrum, torch.distributions.Distribution, queue.Queue, UserDict, UserList)


class Global:
    """One name of a Python module."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name = namespace, name


class _Slots(MutableMapping[str, Any]):
    """A table that is given by its possible keys, and raises KeyError for those that are unset."""

    _keys: Any

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._keys if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Cell(_Slots):
    _keys = ("",)

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, key: str) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        self._cell.cell_contents = value

    def __delitem__(self, key: str) -> None:
        del self._cell.cell_contents


class _Name(_Slots):
    _keys = ("",)

    def __init__(self, place: Global) -> None:
        self._place = place

    def __getitem__(self, key: str) -> Any:
        return self._place.namespace[self._place.name]

    def __setitem__(self, key: str, value: Any) -> None:
        self._place.namespace[self._place.name] = value

    def __delitem__(self, key: str) -> None:
        del self._place.namespace[self._place.name]


class _Class(_Slots):
    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._keys = [key for key in vars(kind) if not key.startswith(("__", "_abc_"))]

    def __getitem__(self, key: str) -> Any:
        return vars(self._kind)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        type.__setattr__(self._kind, key, value)

    def __delitem__(self, key: str) -> None:
        type.__delattr__(self._kind, key)


class _Record(_Slots):
    """Of an object with `__slots__`."""

    def __init__(self, record: Any) -> None:
        self._record, self._keys = record, [*_slot_names(type(record)), *getattr(record, "__dict__", ())]

    def __getitem__(self, key: str) -> Any:
        try:
            return object.__getattribute__(self._record, key)
        except AttributeError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        object.__setattr__(self._record, key, value)

    def __delitem__(self, key: str) -> None:
        object.__delattr__(self._record, key)


class Attributes(MutableMapping[str, Any]):
    """A module's attributes, buffers, parameters and submodules."""

    def __init__(self, module: nn.Module) -> None:
        own = vars(module)
        self._tables: tuple[dict[str, Any], ...] = own, own["_buffers"], own["_parameters"], own["_modules"]

    def _table(self, name: str) -> dict[str, Any]:
        return next((table for table in self._tables if name in table), self._tables[0])

    def __getitem__(self, name: str) -> Any:
        return self._table(name)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._table(name)[name] = value

    def __delitem__(self, name: str) -> None:
        del self._table(name)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def copy(self) -> dict[str, Any]:
        return {name: x for table in self._tables[::-1] for name, x in table.items() if name not in _EVERY_MODULES_OWN}

    @contextmanager
    def overlaid(self, **values: Any) -> Iterator[None]:
        table = self._tables[0]
        hidden = {name: table[name] for name in values if name in table}
        table.update(values)
        try:
            yield
        finally:
            for name in values:
                table.pop(name, None)
            table.update(hidden)


class ScriptAttributes(Attributes):
    """Those of a TorchScript module. While it is captured, Python attributes of the same names stand in for them."""

    def __init__(self, module: Any) -> None:
        self._module, self._tables = module, (vars(module),)
        self._names = [name for name in module._concrete_type.get_attributes() if name not in _EVERY_MODULES_OWN]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in vars(self._module):
            vars(self._module)[name] = value
        else:
            setattr(self._module, name, value)

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self._names} | dict(self._module.named_children())

    def overlaid(self, **values: Any) -> AbstractContextManager[None]:  # type: ignore[override]
        return super().overlaid(**{**{name: self[name] for name in self._names}, **values})


def attributes_of(module: nn.Module) -> Attributes:
    if isinstance(module, torch.jit.ScriptModule):
        return ScriptAttributes(getattr(module, "_actual_script_module", module))
    return Attributes(module)


def table_of(value: Any) -> Table | None:
    """None for a sequence, and for what is immutable or has its insides hidden."""
    kind = type(value)
    if isinstance(value, dict):
        return value
    if kind is CellType:
        return _Cell(value)
    if kind is Global:
        return _Name(value)
    if isinstance(value, nn.Module):
        return attributes_of(value) if "_modules" in vars(value) else vars(value)
    if isinstance(value, type):
        return _Class(value) if is_users_class(value) and not issubclass(value, Enum) else None
    if kind is FunctionType:
        return vars(value) if is_users(value.__code__.co_filename) else None
    if not is_record_class(kind):
        return None
    return _Record(value) if _slot_names(kind) else getattr(value, "__dict__", None)


def contents_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, SEQUENCES):
        return dict(enumerate(value))
    if type(value) is CellType:  # the commonest by far
        try:
            return {"": value.cell_contents}
        except ValueError:
            return {}
    table = table_of(value)
    return table.copy() if isinstance(table, Attributes) else None if table is None else dict(table.items())


def fill(container: Any, contents: dict[Any, Any]) -> None:
    """Afterwards it holds just those contents."""
    if isinstance(container, SEQUENCES):
        container.clear()
        container.extend(contents.values())
        return
    table, now = table_of(container), contents_of(container)
    assert table is not None and now is not None
    is_reordered = isinstance(container, dict) and list(now) != list(contents)
    for key in [key for key in now if is_reordered or key not in contents]:
        del table[key], now[key]
    for key, value in contents.items():
        if key not in now or now[key] is not value:
            table[key] = value


def made_with(kind: type, contents: dict[Any, Any]) -> Any:
    """An object of a record class, which no constructor has seen."""
    record: Any = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)
    fill(record, contents)
    return record


@_by_class
def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None:  # a notebook's, or one of a file that was imported under no lasting name
        return not is_library(kind.__module__)
    return file.endswith(".py") and is_users(file)


@_by_class
def is_record_class(kind: type) -> bool:
    """Whether its instances are the user's own objects, or ones that a library hands them, and have attributes."""
    if issubclass(kind, torch.Tensor | nn.Module | type | Enum | tuple | str | BaseException):
        return False
    is_own = kind.__module__.startswith("deploykit.")
    return issubclass(kind, _RECORDS) or (not is_own and (is_dataclass(kind) or is_users_class(kind)))


@_by_class
def _slot_names(kind: type) -> list[str]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for base in bases for name, member in vars(base).items() if isinstance(member, MemberDescriptorType)]
