"""Turn what `pickles` read into the values that were saved. The only code that runs is the model's own."""

import inspect
import io
import re
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from deploykit.errors import DeploykitError, stage
from deploykit.frontends.pytorch.arguments import Config
from deploykit.frontends.pytorch.checkpoints.pickles import Pickled, attributes_of, is_module, is_reference, read_pickle
from deploykit.frontends.pytorch.checkpoints.trained_forms import Key, folded
from deploykit.frontends.pytorch.classes import (
    has_own_method,
    is_the_models,
    loaded_class,
    loaded_function,
    own_members,
)
from deploykit.frontends.pytorch.structures import children, is_record, with_children
from deploykit.frontends.pytorch.unknown import UnknownLayer, UnknownObject, UnknownValue

EVERY_MODULES_OWN = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
_WORKED_OUT = {"_flat_weights", "_flat_weight_refs"}  # by a recurrent layer, from its parameters
_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")
_MOST_PARENTS = 32  # of a node in a config
_FACTORIES = {"list": list, "dict": dict, "int": int, "long": int, "float": float}
# What these hooks compute is in the weights, as they are loaded.
_WEIGHT_HOOKS = ("torch.nn.utils.prune", "torch.nn.utils.weight_norm")


class Change(NamedTuple):
    module: nn.Module
    attribute: str
    place: str  # from the model's top
    before: Any


class Reviver:
    """`home` is the model's class. `advice` is the way out where a value that the model uses cannot be made."""

    def __init__(self, path: Path, home: type, advice: str) -> None:
        self._path, self._home, self._advice = path, home, advice
        self._made: dict[int, Any] = {}  # so that what was one object is one again
        self._filled: set[nn.Module] = set()  # so that what were two layers are two again
        self.changes: list[Change] = []

    def value(self, saved: Any, place: str, current: Any = None) -> Any:
        """`current` is what the constructor put in that place. It stays if it is the same, and a module is filled."""
        if isinstance(saved, str) and _ACCELERATOR.fullmatch(saved):
            return "cpu"
        if isinstance(saved, bool | int | float | complex | str | bytes | None):
            return saved
        if id(saved) not in self._made:
            self._made[id(saved)] = self._unknown(saved, place)  # for a value that holds itself
            with suppress(TypeError, ValueError, LookupError, AttributeError, RecursionError):  # the file is anyone's
                self._made[id(saved)] = self._value(saved, place, current)
        return self._made[id(saved)]

    def fill(self, saved: Pickled, module: nn.Module, place: str = "", but: Container[str] = ()) -> nn.Module:
        """Give a module, and those inside it, the attributes that they had when they were saved whole."""
        for each, live, path in (pairs := list(self._paired(saved, module, place))):
            self._check_hooks(each, live, path)
            own = attributes_of(each)
            live.training = bool(own.get("training"))  # `eval` does not reach a module in a plain list
            stated = {name for name in vars(live) if live is module and name in but}
            for name in sorted(own.keys() - EVERY_MODULES_OWN - _WORKED_OUT - live._parameters.keys() - stated):
                self.assign(live, name, own[name], _inside(path, name))
            if own.get("_forward_pre_hooks"):
                _refresh_weights(live)
            if isinstance(live, nn.RNNBase):
                live._init_flat_weights()
            if each.name == type(live).__qualname__:
                _remove_optional(live, {*own, *own["_modules"], *(own.get("_buffers") or ()), *stated})
        for each, live, path in reversed(pairs):
            if has_own_method(type(live), "__setstate__", self._home):
                with stage(f"giving {path or 'the model'} its saved attributes"):
                    live.__setstate__({name: x for name, x in vars(live).items() if name in attributes_of(each)})
        return module

    def _paired(self, saved: Pickled, module: nn.Module, place: str) -> Iterator[tuple[Pickled, nn.Module, str]]:
        """Layers and weights come before any plain attribute, which may refer to one of them."""
        self._made[id(saved)] = module
        self._filled.add(module)
        yield saved, module, place
        own = attributes_of(saved)
        joined = module._parameters.keys() - set(own.get("_parameters") or ())  # from parts, as they were loaded
        for table in ("_parameters", "_buffers"):
            for name, tensor in dict(own.get(table) or {}).items():
                if name.rpartition("_")[0] not in joined:
                    self._set_weight(module, table, name, tensor, _inside(place, name))
        layers = dict(own["_modules"])
        if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict) and list(layers) != list(module._modules):
            module._modules = {name: module._modules.get(name) for name in layers}  # they run in this order
        for name, layer in layers.items():
            if (layer := _unwrapped(layer)) is None or id(layer) in self._made:
                module._modules[name] = self._made.get(id(layer))
                continue
            current = _unwrapped(module._modules.get(name))
            if (live := self._module(layer, current)) is None:
                vars(module).pop(name, None)
                module._modules[name] = UnknownLayer(self._unknown(layer, _inside(place, name)))
                continue
            if live is not current:
                vars(module).pop(name, None)
                module._modules[name] = live
            yield from self._paired(layer, live, _inside(place, name))

    def _set_weight(self, module: nn.Module, table: str, name: str, saved: Any, place: str) -> None:
        tensors = getattr(module, table)
        if saved is None:
            tensors[name] = None
            return
        tensor, current = self.value(saved, place), tensors.get(name)
        if not isinstance(tensor, torch.Tensor):
            raise DeploykitError(f"{self._path} holds a {_name_of(saved)} as `{place}`. Save it as a dense tensor.")
        if current is not None and current.shape == tensor.shape and torch.can_cast(tensor.dtype, current.dtype):
            with torch.no_grad():
                tensor = current.copy_(tensor)
        elif table == "_parameters" and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, tensor.is_floating_point())
        vars(module).pop(name, None)
        tensors[name] = self._made[id(saved)] = tensor

    def assign(self, module: nn.Module, name: str, saved: Any, place: str) -> None:
        current = plain_attribute(module, name, None)
        if are_alike(value := self.value(saved, place, current), current) and name in dir(module):
            return
        self.changes.append(Change(module, name, place, current))
        module._modules.pop(name, None)
        module._buffers.pop(name, None)
        vars(module)[name] = value

    def _check_hooks(self, saved: Pickled, module: nn.Module, place: str) -> None:
        for table in ("_forward_pre_hooks", "_forward_hooks"):
            own = [getattr(hook, "__name__", type(hook).__name__) for hook in getattr(module, table).values()]
            for hook in dict(attributes_of(saved).get(table) or {}).values():
                name = _name_of(hook).rpartition(".")[2]
                if name not in own and getattr(hook, "module", "") not in _WEIGHT_HOOKS:
                    raise DeploykitError(
                        f"{self._path} has the hook {name} on {place or 'the model'}, which may change its results. "
                        "Register it in the constructor too, or remove it before you save the model."
                    )

    def _module(self, saved: Any, current: Any) -> nn.Module | None:
        """The one to fill: the constructor's, or an empty one of PyTorch's layers or of the model's own classes."""
        if not is_module(saved):
            return None
        if isinstance(current, nn.Module) and type(current).__qualname__ == saved.name and current not in self._filled:
            return current
        cls = loaded_class(saved.module, saved.name, self._home)
        if not (cls and issubclass(cls, nn.Module)):
            return None
        return blank(cls) if cls.__module__.startswith("torch.nn.modules.") or is_the_models(cls, self._home) else None

    def _value(self, saved: Any, place: str, current: Any) -> Any:
        if isinstance(saved, torch.Tensor):
            return saved.float() if saved.dtype in (torch.float16, torch.bfloat16) else saved
        if is_module(saved):
            module = self._module(saved, current)
            return self._unknown(saved, place) if module is None else self.fill(saved, module, place)
        if isinstance(saved, Pickled) or is_reference(saved):
            return current if _would_be_saved_as(current, saved) else self._object(saved, place, current)
        if isinstance(saved, dict):
            return type(saved)(self._items(saved, place, current))
        items = self._items(dict(enumerate(saved)), place, current)
        return type(saved)(items.values())

    def _items(self, saved: Mapping[Any, Any], place: str, current: Any) -> dict[Any, Any]:
        own = dict(enumerate(current)) if isinstance(current, tuple) else children(current) or {}
        keys = {key: self.value(key, place) for key in saved}
        return {keys[key]: self.value(x, f"{place}.{key}", own.get(keys[key])) for key, x in saved.items()}

    def _object(self, saved: Any, place: str, current: Any) -> Any:
        if function := self._function(saved, place):
            return function
        cls: Any = loaded_class(saved.module, saved.name, self._home)
        cls = type(current) if type(current).__qualname__ == saved.name else cls
        is_known = cls is type(current) or (cls is not None and is_the_models(cls, self._home))
        if is_reference(saved):
            is_layer = cls and issubclass(cls, nn.Module) and cls.__module__.startswith("torch.nn.modules.")
            return cls if is_layer else self._unknown(saved, place)
        arguments, attributes = saved.arguments, attributes_of(saved)
        match saved.module.partition(".")[0], saved.name:
            case "numpy", "_reconstruct" if isinstance(saved.state[-1], list):  # of objects, such as labels
                return np.fromiter(self.value(saved.state[-1], place), object).reshape(saved.state[1])
            case "numpy", "_reconstruct" | "_frombuffer" | "scalar":
                return _array(saved)
            case "_codecs", "encode":
                return _bytes(saved)
            case "torch", "device":
                return torch.device("cpu")
            case "torch", "Size":
                return torch.Size(*arguments)
            case "pathlib", _:
                return Path(*arguments)
            case "__builtin__" | "builtins", "slice":
                return slice(*self.value(arguments, place))
            case "__builtin__" | "builtins", "range" | "xrange":
                return range(*arguments)
            case "__builtin__" | "builtins", "frozenset":
                return frozenset(*self.value(arguments, place))
            case "collections", "Counter":
                return Counter(*self.value(arguments, place))
            case "collections", "deque":
                return deque(self._items(saved, place, current).values(), *arguments[1:])
            case "collections", "defaultdict":
                return defaultdict(_FACTORIES[arguments[0].name], self._items(saved, place, current))
            case "omegaconf", _ if isinstance(text := attributes.get("_val"), str) and "${" in text:
                return self.value(_interpolated(saved, text), place)
            case "omegaconf", _:
                content = self.value(attributes["_content" if "_content" in attributes else "_val"], place)
                return Config(content) if isinstance(content, dict) else content
            case "argparse" | "types", "Namespace" | "SimpleNamespace":
                return SimpleNamespace(**self._items(attributes, place, current))
        if is_known and issubclass(cls, Enum):
            return cls(self.value(arguments[0], place))
        if is_known and issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return cls._make(self._items(dict(enumerate(arguments)), place, current).values())
        is_plain = is_known and is_record(cls, or_callable=True)  # such as a fitted scaler
        if is_plain and has_own_method(cls, "__setstate__", self._home):
            (made := object.__new__(cls)).__setstate__(self.value(saved.state, place))
            return made
        if is_plain:
            return with_children(object.__new__(cls), self._items(attributes, place, current))
        if saved and all(isinstance(key, str) for key in saved):  # a dict of some class
            items = self._items(saved, place, current)
            return with_children(current, items) if is_known and isinstance(current, Mapping) else Config(items)
        if not attributes:
            return self._unknown(saved, place)
        vars(made := self._unknown(saved, place, UnknownObject)).update(self._items(attributes, place, current))
        return made

    def _function(self, saved: Any, place: str) -> Any:
        """An activation, a method of the model's, or a dtype."""
        if is_reference(saved):
            dtype = vars(torch).get(saved.name) if saved.module == "torch" else None
            return dtype if isinstance(dtype, torch.dtype) else loaded_function(saved.module, saved.name, self._home)
        if saved.name == "getattr":
            owner, name = saved.arguments
            if is_reference(owner):
                return loaded_function("torch", name, self._home) if owner.module.startswith("torch.") else None
            owner = self.value(owner, place)
            is_method = name == "forward" or has_own_method(type(owner), name, self._home)
            return getattr(owner, name) if is_method and isinstance(owner, nn.Module) else None
        if saved.name == "partial":  # the file may choose numbers for a function, and no text
            function, arguments, keywords = self.value(saved.state[:3], place)
            if all(isinstance(x, int | float | torch.Tensor | None) for x in (*arguments, *keywords.values())):
                return partial(function, *arguments, **keywords)
        return None

    def _unknown(self, saved: Any, place: str, kind: type[UnknownValue] = UnknownValue) -> UnknownValue:
        return kind(
            f"{self._path} holds a {_name_of(saved)} as `{place}`. The model uses it, and it cannot be read "
            f"without running the file's code. {self._advice}"
        )


def blank(cls: type[nn.Module]) -> nn.Module:
    """As pickle makes one, with no call of its constructor."""
    module = object.__new__(cls)
    nn.Module.__init__(module)
    return module


def _remove_optional(module: nn.Module, saved: Container[str]) -> None:
    """What the saved module lacked, if its code asks for it by name, as `hasattr` and `getattr` do."""
    methods = [inspect.unwrap(x) for _, x in own_members(type(module)) if inspect.isfunction(x)]
    asking = [x.__code__ for x in methods if {"hasattr", "getattr"} & set(x.__code__.co_names)]
    for name in {x for code in asking for x in code.co_consts if isinstance(x, str) and x not in saved}:
        for table in () if name in EVERY_MODULES_OWN else (vars(module), module._modules, module._buffers):
            table.pop(name, None)


def plain_attribute(module: nn.Module, name: str, default: Any) -> Any:
    """A layer, a buffer, or a value on the object or its class. No property is run."""
    found = (module._modules | module._buffers | vars(module)).get(name, getattr(type(module), name, default))
    return default if name not in vars(module) and hasattr(type(found), "__get__") else found


def _refresh_weights(module: nn.Module) -> None:
    """The weight that a hook left beside its parts is from before the optimizer's last step."""
    parts: dict[Key, Any] = {(name,): x for name, x in (module._parameters | module._buffers).items() if x is not None}
    weights = folded(parts, lambda key: key[0] in vars(module))
    vars(module).update({name: weights[name,].detach() for (name,) in weights.keys() - parts.keys()})


def are_alike(a: Any, b: Any) -> bool:
    """For plain data, live or as it was read."""
    if a is b or isinstance(a, UnknownValue) or isinstance(b, UnknownValue):
        return a is b
    if is_reference(a) or is_reference(b):
        return is_reference(a) and is_reference(b) and a.name == b.name
    if isinstance(a, Pickled) and isinstance(b, Pickled):
        return are_alike(*([x.name, x.arguments, x.state, dict(x)] for x in (a, b)))
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and bool(((a == b) | (a != a) & (b != b)).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if isinstance(a, dict) and isinstance(b, dict):
        return list(a) == list(b) and all(are_alike(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(are_alike, a, b))
    return all(isinstance(x, int | float | str | bytes | set | torch.device) for x in (a, b)) and a == b


def _would_be_saved_as(current: Any, saved: Any) -> bool:
    if current is None or not (callable(current) or type(current).__qualname__ == saved.name):
        return False
    with suppress(Exception):  # not everything can be pickled
        torch.save(current, file := io.BytesIO())
        return are_alike(read_pickle(file), saved)
    return False


def _interpolated(node: Any, text: str) -> Any:
    """The node of an OmegaConf that `${a.b}` or `${.b}` stands for. Any other form raises a LookupError."""
    dots, path = re.findall(r"^\$\{(\.*)([\w.]+)\}$", text)[0]
    for _ in range(len(dots) or _MOST_PARENTS):
        node = node if (parent := attributes_of(node)["_parent"]) is None else parent
    for name in path.split("."):
        content = attributes_of(node)["_content"]
        node = content[int(name) if isinstance(content, list) else name]
    return node


def _array(saved: Pickled) -> Any:
    if saved.name == "scalar":
        (dtype, data), shape, order = saved.arguments, (), "C"
    elif saved.name == "_frombuffer":
        data, dtype, shape, order = saved.arguments[:4]
    else:
        _, shape, dtype, is_fortran, data = saved.state
        order = "F" if is_fortran else "C"
    # numpy makes no array of objects from bytes.
    own_type = np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.state[1])
    return np.frombuffer(_bytes(data), own_type).reshape(shape, order=order).copy()[()]  # type: ignore[call-overload]


def _bytes(saved: Any) -> bytes:
    data = (saved.arguments or [""])[0] if isinstance(saved, Pickled) else saved
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


def _unwrapped(layer: Any) -> Any:
    """Without what DataParallel and torch.compile put around it, whether it is live or as it was read."""
    layers = attributes_of(layer)["_modules"] if is_module(layer) else getattr(layer, "_modules", {})
    name = layer.name if is_module(layer) else type(layer).__name__
    if name in ("DataParallel", "DistributedDataParallel", "OptimizedModule") and len(layers) == 1:
        return _unwrapped(*layers.values())
    return layer


def _name_of(saved: Any) -> str:
    return f"{saved.module}.{saved.name}" if isinstance(saved, Pickled) or is_reference(saved) else type(saved).__name__


def _inside(place: str, name: str) -> str:
    return f"{place}.{name}" if place else name
