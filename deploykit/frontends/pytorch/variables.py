"""Everything that a piece of Python can change, at one moment: all that can be reached from its variables."""

import gc
import weakref
from collections import UserDict, UserList, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from functools import cached_property, partial
from types import BuiltinMethodType, FunctionType, MethodType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.frontends.pytorch.fingerprints import fingerprint_of, undo
from deploykit.frontends.pytorch.internals import FakeTensor, hooks_of
from deploykit.frontends.pytorch.tables import (
    CONSTANTS,
    SEQUENCES,
    contents_of,
    fill,
    is_record_class,
    is_users_class,
    table_of,
)

# The id of a mutable object, then one of its keys, and then keys into what that slot holds. With no key, a whole list.
Path = tuple[Any, ...]
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Most values, told by one look-up.
_LEAVES = {NoneType, bool, int, float, str, Tensor, nn.Parameter, FakeTensor, *SYMBOLIC}
# They read a container as it is at the time, so no copy may take its place.
_READERS = (enumerate, zip, *map(type, (iter([]), reversed([]), {}.keys(), {}.values(), {}.items(), vars(int))))


class _Missing:
    def __repr__(self) -> str:
        return "undefined"


MISSING: Any = _Missing()  # what a slot holds when it is unset


class StandIn:
    """What the capture puts in place of a Python value that is only known at run time.

    Its own members are private, since the public ones are those of the value.
    """

    def _cases(self) -> list[tuple[Any, Any]]:
        """Each value that it may have, after the condition under which it has that."""
        raise NotImplementedError

    def _values(self) -> list[Any]:
        """The same without their conditions, wherever the code now runs."""
        return []

    def _parts(self) -> Iterable[Any]:
        """The Python objects that it may turn out to be."""
        return ()


class Snapshot:
    """It does not see what is written into a tensor."""

    def __init__(self, roots: Iterable[tuple[str, Any]] = (), ignored: Collection[int] = ()) -> None:
        """Each root is a mutable object, with the name of its variable. The objects `ignored` are left out."""
        self.objects: dict[int, Any] = {}
        self.contents: dict[int, dict[Any, Any]] = {}
        self.fingerprints: dict[int, Any] = {}  # of the mutable objects that have no slots, such as numpy arrays
        self.wiring: dict[int, dict[str, Any]] = {}  # of each module
        self.holders: dict[int, list[Path | None]] = defaultdict(list)  # the slots that refer to each. None is no slot
        self._places: dict[int, str | Path] = {}
        self._owners: dict[int, Any] = {}  # by the attributes that they have beside their items
        self._ignored = ignored
        self.include(roots)

    def include(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Add what it does not hold yet, as that is now."""
        for name, root in roots:
            pending: deque[tuple[Any, str | Path, Path | None]] = deque([(root, name, None)])
            while pending:
                pending += self._visit(*pending.popleft())

    def _visit(self, value: Any, place: str | Path, slot: Path | None) -> list[tuple[Any, str | Path, Path | None]]:
        """`slot` is where another value could be put in its stead."""
        key = id(value)
        if key in self.objects:
            self.holders[key].append(slot)
            return []
        if type(value) in _LEAVES:
            return []
        if type(value) in weakref.ProxyTypes or type(value) is weakref.ref:
            return [(_referent(value), place, None)]
        if isinstance(value, tuple):
            steps = [(item, (*place, n) if isinstance(place, tuple) else place, n) for n, item in enumerate(value)]
            return [(item, inner, slot and (*slot, n)) for item, inner, n in steps if type(item) not in _LEAVES]
        if isinstance(value, StandIn):
            return [(part, place, slot) for part in value._parts()]
        if key in self._ignored or isinstance(value, (Tensor, *CONSTANTS, *SYMBOLIC)):
            return []
        found: list[tuple[Any, str | Path, Path | None]] = [(x, name or place, None) for name, x in hidden_in(value)]
        if (contents := contents_of(value)) is not None:
            self.contents[key] = contents
            if _is_eager_module(value):
                self.wiring[key] = _wiring(value)
            elif (attributes := _attributes_beside_items(value)) is not None:
                self._owners[id(attributes)] = value
            if isinstance(value, UserDict | UserList):  # whose methods are not followed, and so would miscount
                self.fingerprints[key] = len(value.data)
            found[:0] = [(x, (key, name), (key, name)) for name, x in contents.items() if type(x) not in _LEAVES]
        elif (fingerprint := fingerprint_of(value)) is not None:
            self.fingerprints[key] = fingerprint
        else:
            return found
        self.objects[key], self._places[key] = value, place
        self.holders[key].append(slot)
        return found

    def __getitem__(self, path: Path) -> Any:
        """An attribute that an object lacks is its class's."""
        value = self.objects.get(path[0], MISSING)
        for key in path[1:]:
            owner, value = self._owners.get(id(value), value), (self.contents_of(value) or {}).get(key, MISSING)
            if value is MISSING and (isinstance(owner, nn.Module) or is_record_class(type(owner))):
                inherited = [self.contents.get(id(base), {}) for base in type(owner).__mro__]
                value = next((table[key] for table in inherited if key in table), MISSING)
                value = MISSING if isinstance(value, cached_property) else value
        return value

    def contents_of(self, value: Any) -> dict[Any, Any] | None:
        return dict(enumerate(value)) if isinstance(value, tuple) else self.contents.get(id(value))

    def items(self, path: Path) -> list[Any] | None:
        """The contents of a list, or None if that is not what the path leads to."""
        return list(self.contents[id(self[path])].values()) if isinstance(self[path], list) else None

    def tensors(self) -> Iterator[tuple[Path, Tensor]]:
        """Each with its slot, in which it may lie inside tuples."""

        def inside(value: Any) -> list[Tensor]:
            if isinstance(value, tuple):
                return [tensor for item in value for tensor in inside(item)]
            return [value] if isinstance(value, Tensor) else []

        for key, contents in self.contents.items():
            yield from (((key, name), tensor) for name, value in contents.items() for tensor in inside(value))

    def list_items(self) -> Iterator[Any]:
        """The containers among them."""
        lists = (contents for key, contents in self.contents.items() if isinstance(self.objects[key], SEQUENCES))
        return (item for contents in lists for item in contents.values() if self.is_container(item))

    def is_container(self, value: Any) -> bool:
        """Whether a copy of it can be made from its slots."""
        if id(value) not in self.contents:
            return False
        if isinstance(value, SEQUENCES):
            return _attributes_beside_items(value) is None
        return not _attributes_beside_items(value) if isinstance(value, dict) else is_record_class(type(value))

    def is_owned(self, value: Any) -> bool:
        """Whether it is a container that only one slot refers to, so that a copy could take its place."""
        return self.is_container(value) and len(self.holders[id(value)]) == 1

    def differences(self, other: "Snapshot") -> Iterator[Path]:
        """Among the objects that both hold: each slot that differs, and each list whose length may differ."""
        for key, ours in list(self.contents.items()):
            theirs = other.contents.get(key)
            if theirs is None or _are_identical(ours, theirs):
                continue
            if isinstance(self.objects[key], SEQUENCES) and not are_aligned(ours.values(), theirs.values()):
                yield (key,)
            else:
                slots = [(key, name) for name in ours | theirs]
                yield from (slot for slot in slots if not is_same(self[slot], other[slot]))

    def altered(self, other: "Snapshot") -> list[Any]:
        """The objects without slots that have changed."""
        theirs = other.fingerprints
        return [self.objects[key] for key, ours in self.fingerprints.items() if theirs.get(key, ours) != ours]

    def dicts_in(self, other: "Snapshot") -> list[tuple[Any, dict[Any, Any], dict[Any, Any]]]:
        """Each dict that both hold, with its contents in each."""
        shared = [key for key in self.contents if isinstance(self.objects[key], dict) and key in other.contents]
        return [(self.objects[key], self.contents[key], other.contents[key]) for key in shared]

    def rewired(self, other: "Snapshot") -> list[Any]:
        return [self.objects[key] for key, ours in self.wiring.items() if other.wiring.get(key, ours) != ours]

    def restore(self, objects: Iterable[int] | None = None) -> None:
        """All objects, or those with these ids."""
        for key in self.objects if objects is None else objects:
            value = self.objects[key]
            if key in self.fingerprints:
                undo(value, self.fingerprints[key])
            if key in self.contents and not _are_identical(self.contents[key], contents_of(value) or {}):
                fill(value, self.contents[key])
            if key in self.wiring and _wiring(value) != self.wiring[key]:
                _rewire(value, self.wiring[key])

    def can_restore(self, value: Any) -> bool:
        return isinstance(self.fingerprints[id(value)], bytes | frozenset)

    def put(self, path: Path, value: Any) -> None:
        """Into the objects themselves. A whole list is given as another."""
        owner = self.objects[path[0]]
        if path[1:]:
            _with(owner, path[1:], value)
        else:
            fill(owner, dict(enumerate(value)))

    def name(self, path: Path) -> str:
        """As inputs are named: `rnn.hidden_0`."""
        place = self._places[path[0]]
        stem = place if isinstance(place, str) else self.name(place)
        return (stem + "".join(key_name(key) for key in path[1:])).lstrip(".")


def key_name(key: Any) -> str:
    return f"_{key}" if isinstance(key, int) else f".{getattr(key, 'name', key)}".rstrip(".")


def variables_of(scope: Any) -> list[tuple[str, Any]]:
    """The cells that a function closes over, as roots."""
    return list(zip(scope.__code__.co_freevars, scope.__closure__ or (), strict=True))


def is_same(a: Any, b: Any) -> bool:
    """Whether either can stand for the other. A function that is defined anew over the same values can."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, CONSTANTS):
        return a == b if isinstance(a, Enum | frozenset) else repr(a) == repr(b)
    if isinstance(a, SYMBOLIC):
        return bool(a.node.expr == b.node.expr)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, MethodType | BuiltinMethodType):
        return bool(a == b)
    if isinstance(a, FunctionType):
        return a.__code__ is b.__code__ and is_same(*(tuple(x for _, x in hidden_in(f)) for f in (a, b)))
    return False


def is_under(path: Path, parents: Collection[Path]) -> bool:
    return any(path[:length] in parents for length in range(1, len(path)))


def are_aligned(one: Collection[Any], other: Collection[Any]) -> bool:
    """Whether two lists surely have one length, with items that can be compared in pairs."""
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and not any(a is not b and (is_stretch(a) or is_stretch(b)) for a, b in pairs)


def may_be_missing(value: Any) -> bool:
    """Whether the slot that holds it is unset on some paths."""
    return isinstance(value, StandIn) and any(each is MISSING for each in value._values())


def is_stretch(item: Any) -> bool:
    """Whether it stands for any number of a list's items."""
    return isinstance(item, StandIn) and "length" in vars(item)


def _are_identical(one: Mapping[Any, Any], other: Mapping[Any, Any]) -> bool:
    return list(one) == list(other) and all(other[key] is value for key, value in one.items())


def _is_eager_module(value: Any) -> bool:
    return isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule)


def _wiring(module: nn.Module) -> dict[str, Any]:
    """What a call of it runs."""
    hooks = [{key: _original(hook) for key, hook in table.items()} for table in hooks_of(module)]
    return {"forward": _original(vars(module).get("forward")), "hooks": hooks}


def _original(function: Any) -> Any:
    """What the capture puts around it is no change."""
    return getattr(function, "stands_for", function)


def _rewire(module: nn.Module, wiring: dict[str, Any]) -> None:
    own = vars(module)
    for table, hooks in zip(hooks_of(module), wiring["hooks"], strict=True):
        fill(table, hooks)
    if _wiring(module) != wiring:
        own.pop("forward", None)
        own.update({} if wiring["forward"] is None else {"forward": wiring["forward"]})


def hidden_in(value: Any) -> list[tuple[str, Any]]:
    """What can be reached from it other than through its slots, with a name if that has one of its own."""
    if isinstance(value, FunctionType):
        cells = [(name, cell) for name, cell in variables_of(value) if name != "__class__"]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        is_followed = table_of(value) is not None
        return [*cells, *(("", x) for x in defaults)] if is_followed else [("", vars(value).get("__wrapped__"))]
    if isinstance(value, type):
        methods = [x for name, x in vars(value).items() if name.startswith("__") and isinstance(x, FunctionType)]
        return [*_classes(value.__bases__), *(("", x) for x in methods)] if is_users_class(value) else []
    if isinstance(value, _READERS):
        return [("", x) for x in gc.get_referents(value)]
    if isinstance(value, partial):
        return [("", x) for x in (value.func, *value.args, *value.keywords.values())]
    if isinstance(value, property):
        return [("", value.fget), ("", value.fset)]
    if isinstance(value, MethodType | BuiltinMethodType | staticmethod | classmethod):
        return [("", getattr(value, name, None)) for name in ("__self__", "__func__")]
    if _is_eager_module(value):
        hooks = [hook for table in hooks_of(value) for hook in table.values()]
        return [*_classes([type(value)]), *(("", x) for x in (vars(value).get("forward"), *hooks))]
    keys = [("", key) for key in value if type(key) not in _LEAVES] if isinstance(value, dict | set) else []
    return [*_classes([type(value)]), ("", _attributes_beside_items(value)), *keys]


def _attributes_beside_items(value: Any) -> dict[str, Any] | None:
    """Of the user's own kind of list or dict, unless they are its items under another spelling."""
    if not isinstance(value, (dict, *SEQUENCES)) or not is_users_class(type(value)):
        return None
    own = getattr(value, "__dict__", None)
    return None if own and isinstance(value, dict) and own.keys() <= value.keys() else own


def _referent(weak: Any) -> Any:
    """None once it is gone."""
    try:
        return weak() if type(weak) is weakref.ref else getattr(weak.__repr__, "__self__", None)
    except ReferenceError:
        return None


def _classes(kinds: Iterable[type]) -> list[tuple[str, Any]]:
    return [(kind.__name__, kind) for kind in kinds if is_users_class(kind)]


def _with(container: Any, keys: Path, value: Any) -> Any:
    """The container with the value put in: itself, unless it is a tuple."""
    key, rest = keys[0], keys[1:]
    table = container if isinstance(container, (tuple, *SEQUENCES)) else table_of(container)
    assert table is not None
    value = _with(table[key], rest, value) if rest else value
    if isinstance(container, tuple):
        return like_tuple(container, [*container[:key], value, *container[key + 1 :]])
    if value is not MISSING:
        table[key] = value  # type: ignore[index]
    elif key in table:
        del table[key]  # type: ignore[union-attr]
    return container


def like_tuple(like: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return like._make(items) if hasattr(like, "_make") else type(like)(list(items))
