"""The values that a checkpoint holds beside its weights, such as a fitted mean: each is used, or does not matter."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.checkpoints.files import Checkpoint
from deploykit.frontends.pytorch.checkpoints.pickles import Pickled, is_module
from deploykit.frontends.pytorch.checkpoints.progress import SCHEDULED_BY, is_progress, is_trainers
from deploykit.frontends.pytorch.checkpoints.reviving import EVERY_MODULES_OWN, Reviver, plain_attribute
from deploykit.frontends.pytorch.checkpoints.settings import LONGEST_TABLE, NEVER_MATTERS, TABLE
from deploykit.frontends.pytorch.checkpoints.trained_forms import Key
from deploykit.frontends.pytorch.classes import is_pytorchs
from deploykit.frontends.pytorch.structures import children

_ABSENT = object()


class Attribute(NamedTuple):
    layer: nn.Module
    name: str
    value: Any
    depth: int  # how many of a key's names lead to it


def attribute_at(module: nn.Module, key: Key) -> Attribute | None:
    """The plain attribute that a key leads to, or into."""
    for depth, name in enumerate(key, 1):
        if (layer := module._modules.get(name)) is None:
            value = _attribute(module, name)
            return None if value is _ABSENT else Attribute(module, name, value, depth)
        module = layer
    return None


def _attribute(layer: nn.Module, name: str) -> Any:
    is_weight = name in layer._buffers and name not in layer._non_persistent_buffers_set
    is_torchs = name in EVERY_MODULES_OWN or hasattr(nn.Module, name) or is_pytorchs(type(layer))
    return _ABSENT if is_weight or is_torchs or name in layer._modules else plain_attribute(layer, name, _ABSENT)


class Beside:
    """`prefix` leads to the weights. The recipe has `stated` some values itself."""

    def __init__(self, checkpoint: Checkpoint, prefix: Key, reviver: Reviver, stated: Iterable[str]) -> None:
        self._checkpoint, self._prefix, self._reviver = checkpoint, prefix, reviver
        self._stated = set(stated)
        closed = {key for key, x in checkpoint.entries.items() if is_module(x) or (key and is_trainers(key[-1], x))}
        closed -= {key for key in closed if key and SCHEDULED_BY.fullmatch(key[-1])}
        closed |= {(*place, name) for place in ((), prefix) for name in self._stated}
        self._left = {key: x for key, x in checkpoint.entries.items() if key and not _lies_in(key, closed)}

    def assign(self, module: nn.Module) -> None:
        """An entry whose names lead to a plain attribute is its value. A table may be only a config object's copy."""
        used = set[Key]()
        for key, saved in self._left.items():
            path = key[len(self._prefix) :] if self._is_among_weights(key) else key
            place = None if _lies_in(key, used) else attribute_at(module, path)
            if place is None or place.depth < len(path) or is_progress(place.name, saved):
                continue
            if type(saved) is not dict or type(place.value) in (dict, NoneType):
                used.add(key)
                self._reviver.assign(place.layer, place.name, saved, ".".join(path))
                if isinstance(place.value, torch.Tensor) and not isinstance(saved, torch.Tensor):
                    _make_a_tensor(vars(place.layer), place.name)
        self._left = {key: x for key, x in self._left.items() if not _lies_in(key, used)}

    def check(self, module: nn.Module, read: Container[str]) -> None:
        """An entry that only has an attribute's name may be its value or not, unless they are the same."""
        unset = vars(module).keys() - self._stated
        entries = {key: x for key, x in self._left.items() if _may_be_fitted(key, x, unset) and self._is_loose(key)}
        own = _values_by_name(module, {key[-1] for key in entries} - module.state_dict().keys(), read)
        for key, saved in entries.items():
            if not (places := own.get(key[-1])) or NEVER_MATTERS.fullmatch(key[-1]):
                continue
            if not any(_are_close(self._reviver.value(saved, key[-1]), value) for value in places.values()):
                raise DeploykitError(
                    f"{self._checkpoint.path} holds `{'.'.join(key)}`, and this {type(module).__name__} has another "
                    f"value as `{next(iter(places))}`. Name a function that makes the model and loads this file into "
                    "it as your own code does, and leave out `weights`."
                )

    def unused(self) -> list[str]:
        """Arrays, such as the mean of the training data or a running average of the weights."""
        keys = [key for key, x in self._left.items() if _is_array(x) and not self._is_among_weights(key)]
        keys = [key for key in keys if key[:1] == self._prefix[:1] or not TABLE.fullmatch(key[0])]
        return sorted({".".join(key if key[:1] == self._prefix[:1] else key[:1]) for key in keys})

    def _is_among_weights(self, key: Key) -> bool:
        return key[: len(self._prefix)] == self._prefix

    def _is_loose(self, key: Key) -> bool:
        """No setting, no word of a vocabulary, and no part of a dotted name, as other sets of weights have them."""
        table = self._checkpoint.entries.get(key[:-1])
        if key[1:] and (table is None or len(table) > LONGEST_TABLE):
            return False
        return not any(map(TABLE.fullmatch, key[:-1])) or _is_array(self._left[key])


def _lies_in(key: Key, prefixes: Container[Key]) -> bool:
    return any(key[:cut] in prefixes for cut in range(len(key) + 1))


def _is_array(saved: Any) -> bool:
    return isinstance(saved, torch.Tensor) or (isinstance(saved, Pickled) and saved.name == "_reconstruct")


def _may_be_fitted(key: Key, saved: Any, own: Container[str]) -> bool:
    """Most whole numbers are sizes and counts, whose names many layers share. So only the model's `own` count."""
    number = int | float if key[-1] in own else float
    if isinstance(saved, list | tuple):
        return bool(saved) and all(isinstance(x, number) for x in saved)
    is_number = isinstance(saved, number) or (isinstance(saved, Pickled) and saved.name == "scalar")
    return is_number or _is_array(saved) or (len(key) == 1 and isinstance(saved, bool | str))


def _values_by_name(module: nn.Module, names: set[str], read: Container[str]) -> dict[str, dict[str, Any]]:
    """For each name, the places that have it: attributes that are read, and the fields of those.

    `scaler_mean` is a name of `scaler.mean` too.
    """
    found = defaultdict[str, dict[str, Any]](dict)
    for path, layer in module.named_modules():
        for place, value in _values(layer, names, read):
            parts = f"{path}.{place}".lstrip(".").split(".")
            if isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float | str | list | tuple | None):
                for name in names & {parts[-1], "_".join(parts[-2:])}:
                    found[name][".".join(parts)] = value
    return found


def _values(layer: nn.Module, names: set[str], read: Container[str]) -> Iterator[tuple[str, Any]]:
    for name in sorted({*vars(layer), *names}):
        if name in read and (value := _attribute(layer, name)) is not _ABSENT:
            yield name, value
            fields = children(value) or getattr(value, "__dict__", {})  # a transform with `__call__` has no children
            yield from ((f"{name}.{field}", x) for field, x in fields.items() if isinstance(field, str))


def _make_a_tensor(attributes: dict[str, Any], name: str) -> None:
    if isinstance(attributes.get(name), np.ndarray | list):
        tensor = torch.tensor(attributes[name])
        attributes[name] = tensor.float() if tensor.is_floating_point() else tensor


def _are_close(saved: Any, own: Any) -> bool:
    """Whatever their types, and with any axes of length 1."""
    try:
        a, b = (torch.as_tensor(x, dtype=torch.complex128).flatten() for x in (saved, own))
    except (TypeError, ValueError, RuntimeError):
        return isinstance(saved, str) and isinstance(own, str) and saved == own
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
