"""Look into the tuples, lists, dicts and objects in which a method takes and gives its tensors."""

import argparse
import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

_MAX_NESTING = 16


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of an input among a method's arguments."""

    name: str
    plain: bool = False  # the method takes a Python number, or a list of them
    numpy: bool = False  # the method takes an array


@dataclasses.dataclass(frozen=True)
class Featureless(Slot):
    """A tensor whose last axis is empty. It is no input, but shares its first axes with the input `name`."""

    shape: tuple[int | None, ...] = ()  # None for those axes
    dtype: str = "float32"


def is_record(cls: type, or_callable: bool = False) -> bool:
    """Whether an object of this class is no more than its attributes, like a dataclass or a user's own `Batch`."""
    if dataclasses.is_dataclass(cls) or cls in (SimpleNamespace, argparse.Namespace):
        return True
    libraries = {*sys.stdlib_module_names, "torch", "numpy", "deploykit"} - {"__main__"}
    bases = [base for base in cls.__mro__ if base.__module__ not in ("abc", "typing") and base is not object]
    actions = ["__del__", "__torch_function__"] + ([] if or_callable else ["__call__"])
    acts = any(name in vars(base) for base in bases for name in actions)
    is_users = bool(bases) and all(base.__module__.partition(".")[0] not in libraries for base in bases)
    return is_users and not acts and cls.__new__ is object.__new__


def children(value: Any) -> dict[Any, Any] | None:
    """By key, field or index. None for what is no container."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list | deque):
        return dict(zip(value._fields, value, strict=True) if hasattr(value, "_fields") else enumerate(value))
    if isinstance(value, Slot | Enum) or not is_record(type(value)):
        return None
    state: Any = object.__getstate__(value)  # None, the attributes, or those and the slots
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state or {})


def child_name(name: str, container: Any, key: Any) -> str:
    if isinstance(container, tuple | list | deque) and isinstance(key, int):
        return name and f"{name}_{key}"
    return f"{name}.{key}" if name else str(key)


def flattened(tree: Any, leaf: Any, name: str = "", around: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf in order, with the key or field that it lies under, if any. Whatever is no leaf is left out."""
    if isinstance(tree, leaf):
        yield name, tree
    elif id(tree) not in around and len(around) < _MAX_NESTING:
        for key, item in (children(tree) or {}).items():
            yield from flattened(item, leaf, child_name(name, tree, key), (*around, id(tree)))


def mapped(tree: Any, leaf: Any, change: Callable[[str, Any], Any], name: str = "", around: tuple = ()) -> Any:
    """A copy in which each leaf is `change(name, leaf)`. An object that holds no leaf is not copied."""
    if isinstance(tree, leaf):
        return change(name, tree)
    if id(tree) in around or len(around) == _MAX_NESTING or (old := children(tree)) is None:
        return tree
    new = {key: mapped(x, leaf, change, child_name(name, tree, key), (*around, id(tree))) for key, x in old.items()}
    if type(tree) not in (list, dict, deque) and all(new[key] is old[key] for key in old):
        return tree
    return with_children(tree, new)


def with_children(like: Any, items: dict[Any, Any]) -> Any:
    """No constructor of an object runs, since `__post_init__` has done its work on the values already."""
    if isinstance(like, tuple | list):
        return getattr(type(like), "_make", type(like))(items.values())
    if isinstance(like, deque):
        return deque(items.values(), like.maxlen)
    cls: Any = type(like)
    made: Any = copy.copy(like) if isinstance(like, Mapping) else cls.__new__(cls)
    for key, item in items.items():
        if isinstance(like, Mapping):
            made[key] = item
        if not isinstance(like, Mapping) or key in getattr(made, "__dict__", ()):
            object.__setattr__(made, key, item)
    return made
