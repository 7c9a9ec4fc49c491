"""Write a call's arguments down as data, and make them again. Nothing that a recording names is imported."""

import inspect
import json
import sys
from collections import OrderedDict, deque, namedtuple
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.arguments import Config
from deploykit.frontends.pytorch.classes import loaded_class, loaded_function
from deploykit.frontends.pytorch.structures import Slot, child_name, children, is_record, with_children
from deploykit.frontends.pytorch.unknown import UnknownValue
from deploykit.samples import Arrays
from deploykit.samples.arguments import Argument, Plain
from deploykit.samples.items import as_array

PACKED = "is a PackedSequence. Take a padded batch and its lengths, and pack them inside the model"
_MOST_PARTS = 4096  # of one argument
_ARRAY = "numpy:ndarray"
_BUILTINS: dict[str, Any] = {cls.__name__: cls for cls in (slice, range, set, frozenset)}


class _TooLarge(Exception):
    pass


def described(name: str, value: Any) -> tuple[Argument, Arrays]:
    """With a copy of each tensor, and of each number in case it turns out to differ between calls."""
    arrays: Arrays = {}
    try:
        return _described(name, name, value, arrays, count()), arrays
    except (_TooLarge, RecursionError):
        return Argument(kind="unknown", name=name, key=name, value="is too large to be recorded"), {}


def _described(name: str, key: Plain, value: Any, arrays: Arrays, parts: Iterator[int]) -> Argument:
    if next(parts) > _MOST_PARTS:
        raise _TooLarge
    cls, items = type(value), None
    value = value.item() if isinstance(value, np.generic) else value
    known: dict[str, Any] = {"type": "" if cls.__module__ == "builtins" else f"{cls.__module__}:{cls.__qualname__}"}
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        known, arrays[name] = {"kind": "input", "type": _ARRAY * isinstance(value, np.ndarray)}, as_array(value).copy()
    elif isinstance(value, PackedSequence):
        known = {"kind": "refused", "value": PACKED}
    elif isinstance(value, Enum):
        known |= {"kind": "enum", "value": value.name}
    elif isinstance(value, Plain):
        known = {"kind": "constant", "value": value} | (known if issubclass(cls, np.number) else {})
    elif (inspect.isfunction(value) or inspect.isbuiltin(value)) and _has_a_lasting_name(value):
        known = {"kind": "function", "type": f"{value.__module__}:{value.__name__}", "value": value.__name__}
    elif isinstance(value, torch.dtype | torch.device):
        known |= {"kind": "torch", "value": str(value)}
    elif (members := _members(value)) is not None:
        known = {"kind": "builtin", "type": cls.__name__, "value": json.dumps(members)}
    elif (items := children(value)) is not None and all(type(key) in (str, int) for key in items):
        own = [_described(child_name(name, value, key), key, item, arrays, parts) for key, item in items.items()]
        known |= {"kind": _container_kind(value), "items": own, "value": value.maxlen if cls is deque else None}
    else:
        known = {"kind": "unknown", "value": f"is a {cls.__name__}, which a recording cannot hold"}
    argument = Argument(name=name, key=key, **known)
    if argument.number_type():
        arrays[name] = np.array(value)
    return argument


def _has_a_lasting_name(function: Any) -> bool:
    names = getattr(function, "__globals__", None) or getattr(sys.modules.get(function.__module__), "__dict__", {})
    return names.get(function.__name__) is function


def _members(value: Any) -> list[Plain] | None:
    """Of a slice, a range or a set, if they are plain."""
    if type(value) not in _BUILTINS.values():
        return None
    members = [value.start, value.stop, value.step] if isinstance(value, slice | range) else sorted(value, key=repr)
    return members if len(members) <= _MOST_PARTS and all(isinstance(x, Plain) for x in members) else None


def _container_kind(value: Any) -> str:
    if isinstance(value, tuple):
        return "named_tuple" if hasattr(value, "_fields") else "tuple"
    return "list" if isinstance(value, list | deque) else "dict" if isinstance(value, Mapping) else "object"


def remade(argument: Argument, fixed: Mapping[str, Any], home: type) -> Any:
    """With a `Slot` for each input. `fixed` overrules the recording, by name. `home` is the model's class."""
    if argument.name in fixed:
        return fixed[argument.name]
    items: dict[Any, Any] = {item.key: remade(item, fixed, home) for item in argument.items}
    module, _, name = argument.type.partition(":")
    cls: Any = loaded_class(module, name, home) if name and argument.kind not in ("constant", "function") else None
    # A class that is not loaded is one that the model's code does not know, so anything with its fields serves.
    match argument.kind:
        case "constant":
            return np.dtype(name).type(argument.value) if name else argument.value
        case "function":
            cause = f"is the function {name}, which is neither PyTorch's nor in the model's file, and the model uses it"
            return loaded_function(module, name, home) or UnknownValue(str(refusal(argument.name, cause)))
        case "input" | "number":
            return Slot(argument.name, plain=argument.kind == "number", numpy=argument.type == _ARRAY)
        case "builtin" if make := _BUILTINS.get(argument.type):
            members = json.loads(str(argument.value))
            return make(*members) if make in (slice, range) else make(members)
        case "tuple":
            return torch.Size(items.values()) if cls is torch.Size else tuple(items.values())
        case "list" if cls is deque:
            return deque(items.values(), argument.value if isinstance(argument.value, int) else None)
        case "list":
            return list(items.values())
        case "dict" if cls is OrderedDict:
            return OrderedDict(items)
        case "dict" if not argument.type:
            return items
        case "dict":
            is_users = cls and issubclass(cls, Mapping) and cls.__module__.split(".")[0] not in sys.stdlib_module_names
            return with_children(cls() if is_users else Config(items), items)
        case "named_tuple":
            is_known = cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(items)
            return (cls if is_known else namedtuple("Recorded", items, rename=True))._make(items.values())  # type: ignore[union-attr]
        case "object":
            return with_children(cls.__new__(cls) if cls and is_record(cls) else SimpleNamespace(), items)
        case "torch":
            dtype = vars(torch).get(str(argument.value).removeprefix("torch."))
            return dtype if isinstance(dtype, torch.dtype) else torch.device("cpu")
        case "enum" if cls and issubclass(cls, Enum) and argument.value in cls.__members__:
            return cls[argument.value]
        case "enum":
            raise refusal(argument.name, f"is a {argument.type}, which the model's code does not load")
        case "unknown":
            return UnknownValue(str(refusal(argument.name, f"{argument.value}, and the model uses it")))
    raise refusal(argument.name, str(argument.value))


def refusal(name: str, cause: str) -> DeploykitError:
    if ". " in cause:  # it has a way out of its own
        return DeploykitError(f"the input {name!r} {cause}.")
    return DeploykitError(
        f"the argument {name!r} {cause}. Give it one value in [fix], or record only calls that pass it alike."
    )
