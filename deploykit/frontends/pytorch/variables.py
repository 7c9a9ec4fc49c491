"""Everything that a piece of Python can change: local variables, modules' attributes, and the containers in them."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, is_dataclass
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.user_code import is_users

Path = tuple[Any, ...]  # a holder's label, a variable's name, and then keys and indices
# Past these, a container is a vocabulary or a trainer, and is taken to stay as it is.
MOST_ITEMS, MOST_DEPTH = 4096, 8
_EVERY_MODULES_OWN = {*vars(nn.Module()), "forward", "_flat_weights", "_flat_weights_names", "_flat_weight_refs"}


class Cells(MutableMapping[str, Any]):
    """The variables that a function closes over."""

    def __init__(self, function: Any, but: tuple[str, ...] = ()) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._cells: dict[str, CellType] = {name: cell for name, cell in cells if name not in but}

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cells[name].cell_contents

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._cells if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Attributes(MutableMapping[str, Any]):
    """A module's attributes, buffers and parameters, past the checks of its `__setattr__`."""

    def __init__(self, module: nn.Module) -> None:
        self._tables: tuple[dict[str, Any], ...] = vars(module), module._buffers, module._parameters

    def _table(self, name: str) -> dict[str, Any]:
        return next((table for table in self._tables if name in table), self._tables[0])

    def __getitem__(self, name: str) -> Any:
        return self._table(name)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._table(name)[name] = value

    def __delitem__(self, name: str) -> None:
        del self._table(name)[name]

    def __iter__(self) -> Iterator[str]:
        return (name for table in self._tables for name in table if name not in _EVERY_MODULES_OWN)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @contextmanager
    def overlaid(self, **values: Any) -> Iterator[None]:
        table = self._tables[0]
        hidden = {name: table[name] for name in values if name in table}
        table.update(values)
        try:
            yield
        finally:
            for name in values:
                del table[name]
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

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def overlaid(self, **values: Any) -> AbstractContextManager[None]:  # type: ignore[override]
        return super().overlaid(**{**self, **values})


def attributes_of(module: nn.Module) -> Attributes:
    if isinstance(module, torch.jit.ScriptModule):
        return ScriptAttributes(getattr(module, "_actual_script_module", module))
    return Attributes(module)


@dataclass
class Snapshot:
    """The variables at one moment. It does not see what is written into a tensor."""

    leaves: dict[Path, Any] = field(default_factory=dict)
    containers: dict[Path, tuple[Any, dict[Any, Any]]] = field(default_factory=dict)  # each with its contents

    def __contains__(self, path: Path) -> bool:
        return path in self.leaves or path in self.containers

    def __getitem__(self, path: Path) -> Any:
        return self.leaves[path] if path in self.leaves else self.containers[path][0]

    def items(self, path: Path) -> list[Any] | None:
        """The contents of a list, or None if that is not what the path leads to."""
        container, contents = self.containers.get(path, (None, {}))
        return list(contents.values()) if isinstance(container, list) else None

    def restore(self) -> None:
        for container, contents in self.containers.values():
            if isinstance(container, list | deque):
                container.clear()
                container.extend(contents.values())
            elif not isinstance(container, tuple):
                table = _table(container)
                for key in [key for key in table if key not in contents]:
                    del table[key]
                table.update({key: x for key, x in contents.items() if key not in table or table[key] is not x})


class Variables:
    def __init__(self, modules: Mapping[nn.Module, str], scope: Any = None, but: tuple[str, ...] = ()) -> None:
        """`scope` is a function that closes over the local variables."""
        self._holders: dict[Any, MutableMapping[str, Any]] = {module: attributes_of(module) for module in modules}
        self._names = modules
        if scope is not None:
            self._holders[scope] = cells = Cells(scope, but)
            # A step that is passed to a loop may assign to its own outer variables.
            steps = [x for x in cells.values() if isinstance(x, FunctionType) and is_users(x.__code__.co_filename)]
            self._holders |= {step: Cells(step, (*but, *scope.__code__.co_freevars)) for step in steps}

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        for label, holder in self._holders.items():
            _walk(holder, (label,), snapshot, ())
        return snapshot

    def restore(self, snapshot: Snapshot, attributes: Collection[Path] | None = None) -> None:
        """All variables, or only those."""
        if attributes is None:
            return snapshot.restore()
        for label, name in attributes:
            if (label, name) in snapshot:
                self._holders[label][name] = snapshot[label, name]
            else:
                self._holders[label].pop(name, None)
        return Snapshot({}, {x: each for x, each in snapshot.containers.items() if x[:2] in attributes}).restore()

    @property
    def root(self) -> nn.Module:
        return next(iter(self._names))

    def put(self, path: Path, value: Any) -> None:
        _with(self._holders[path[0]], path[1:], value)

    def name(self, path: Path) -> str:
        """As inputs are named: `rnn.hidden_0`."""
        keys = "".join(f"_{key}" if isinstance(key, int) else f".{key}" for key in path[1:])
        return (self._names.get(path[0], "") + keys).lstrip(".")


def is_same(a: Any, b: Any) -> bool:
    """Whether a variable has kept its value. A function that is defined anew counts as the same."""
    if isinstance(a, bool | int | float | str | torch.dtype | torch.device | slice | range):
        return type(a) is type(b) and (a is b or repr(a) == repr(b))
    return a is b or (isinstance(a, FunctionType) and a.__code__ is getattr(b, "__code__", None))


def is_under(path: Path, parents: Any) -> bool:
    return any(path[:length] in parents for length in range(2, len(path)))


def _walk(value: Any, path: Path, snapshot: Snapshot, outer: tuple[int, ...]) -> None:
    contents = _contents(value) if id(value) not in outer and len(path) <= MOST_DEPTH else None
    if contents is None:
        snapshot.leaves[path] = value
        return
    snapshot.containers[path] = value, contents
    for key, item in contents.items():
        _walk(item, (*path, key), snapshot, (*outer, id(value)))


def _contents(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value)) if len(value) <= MOST_ITEMS else None
    if isinstance(value, dict | Cells | Attributes) or _is_record(value):
        return dict(_table(value)) if len(_table(value)) <= MOST_ITEMS else None
    return None


def _is_record(value: Any) -> bool:
    """An object of the user's own, or one that PyTorch hands them, whose attributes may hold tensors."""
    if isinstance(value, torch.Tensor | nn.Module | type) or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    if isinstance(value, SimpleNamespace | Spectrum | torch.distributions.Distribution):
        return True
    with suppress(AttributeError):
        file = type(value).__init__.__code__.co_filename
        return not type(value).__module__.startswith("deploykit.") and (is_dataclass(value) or is_users(file))
    return False


def _table(container: Any) -> Any:
    return container if isinstance(container, list | deque | dict | Cells | Attributes) else vars(container)


def _with(container: Any, keys: Path, value: Any) -> Any:
    """The container with the value put in: itself, unless it is a tuple."""
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(container, tuple):
        items = [*container[:key], _with(container[key], rest, value), *container[key + 1 :]]
        return container._make(items) if hasattr(container, "_make") else type(container)(items)
    table = _table(container)
    table[key] = _with(table[key], rest, value) if rest else value
    return container
