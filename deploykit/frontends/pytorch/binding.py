"""Arrange flat, named tensors as a method's arguments, and flatten what it returns."""

import inspect
import re
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn

from deploykit.errors import DeploykitError, suggestion
from deploykit.frontends.pytorch.loading import Network
from deploykit.frontends.pytorch.structures import Featureless, Slot, flattened, mapped

Parameter = inspect.Parameter


def signature_of(network: Network) -> inspect.Signature:
    try:
        method = attrgetter(network.method)(network.module)
    except AttributeError as cause:
        own = [name for name in dir(network.module) if not name.startswith("_") and not hasattr(nn.Module, name)]
        raise DeploykitError(f"it has no method {network.method!r}. {suggestion(network.method, own)}") from cause
    method = method.forward if isinstance(method, nn.Module) else method
    if schema := getattr(method, "schema", None):  # TorchScript
        return inspect.Signature(
            [
                Parameter(x.name.replace(".", "_"), Parameter.POSITIONAL_OR_KEYWORD, default=default)
                for x in schema.arguments[1:]
                for default in [x.default_value if x.has_default_value() else Parameter.empty]
            ]
        )
    with suppress(Exception):  # an annotation may name something that only a type checker imports
        return inspect.signature(method, eval_str=True)
    return inspect.signature(method)


def owner(name: str, signature: inspect.Signature) -> str | None:
    """The parameter that an input belongs to by its name: `state`, `state_0_1` and `state.key` are all `state`."""
    stems = (name, re.sub(r"(_\d+)+$", "", name), name.partition(".")[0])
    return next((stem for stem in stems if stem in signature.parameters), None)


class Binding:
    """Where each input goes among a method's arguments. `names` has the inputs in the order of the parameters.

    `fixed` has whole arguments, which may hold a `Slot` for some inputs, and parts of them, such as `batch.mode`.
    """

    def __init__(self, signature: inspect.Signature, names: Sequence[str], fixed: Mapping[str, Any]) -> None:
        self._signature, self._arranged = signature, _arranged(signature, names, fixed)
        self.names = list(dict.fromkeys(slot.name for _, slot in flattened(self._arranged, Slot)))

    def inputs_in(self, parameter: str) -> list[str]:
        return [slot.name for _, slot in flattened(self._arranged.get(parameter), Slot)]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.by_name(dict(zip(self.names, tensors, strict=True)))

    def by_name(self, given: Mapping[str, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def filled(_: str, slot: Slot) -> Any:
            if isinstance(slot, Featureless):
                shape = [given[slot.name].shape[axis] if n is None else n for axis, n in enumerate(slot.shape)]
                return torch.zeros(shape, dtype=getattr(torch, slot.dtype))
            tensor = given[slot.name]
            return tensor.tolist() if slot.plain else tensor.numpy() if slot.numpy else tensor

        bound = self._signature.bind_partial()
        bound.arguments.update(mapped(self._arranged, Slot, filled))
        return bound.args, bound.kwargs


@runtime_checkable
class _TensorLike(Protocol):
    __torch_function__: Any


def flat_results(returned: Any) -> list[tuple[str, Any]]:
    """Each tensor that a method returned, with the key or field that it came under, if any."""
    return list(flattened(returned, (torch.Tensor, np.ndarray, _TensorLike)))


def _arranged(signature: inspect.Signature, names: Sequence[str], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Parameter -> its argument, with a `Slot` for each input. Names of no parameter fill a tuple, in order."""
    arguments = {name: value for name, value in fixed.items() if name in signature.parameters}
    placed = {slot.name for _, slot in flattened(arguments, Slot) if not isinstance(slot, Featureless)}
    leaves = {name: Slot(name) for name in names if name not in placed} | dict(fixed)
    parameters = {n: p for n, p in signature.parameters.items() if n not in arguments}
    for parameter in parameters:
        parts = {name.removeprefix(parameter): x for name, x in leaves.items() if owner(name, signature) == parameter}
        if parts:
            arguments[parameter] = _nested({tuple(_steps(suffix)): leaf for suffix, leaf in parts.items()})
    loose = [name for name in leaves if owner(name, signature) is None]
    free = [p for p in parameters.values() if p.name not in arguments and p.kind != p.VAR_KEYWORD]
    for p in sorted(free, key=lambda p: (p.default is not p.empty, not _tuple_type(p.annotation))):
        if len(loose) > 1 or (loose and p.kind == p.VAR_POSITIONAL):
            arguments[p.name] = _taken(loose, _tuple_type(p.annotation) or tuple)
        elif p.default is p.empty and p.kind != p.VAR_POSITIONAL and not loose:
            raise DeploykitError(
                f'nothing gives the input {p.name!r}. State it in [shape], as in --shape "{p.name}=1,T,40"; '
                "for a tuple, give each of its tensors a name and a shape. A plain value belongs in [fix]."
            )
    if loose:
        raise DeploykitError(
            f"{loose[0]!r} is no parameter of the method. {suggestion(loose[0], signature.parameters)}"
        )
    return {name: arguments[name] for name in signature.parameters if name in arguments}


def _steps(suffix: str) -> list[int | str]:
    return [suffix[1:]] if suffix.startswith(".") else [int(index) for index in suffix.split("_")[1:]]


def _nested(leaves: dict[tuple[Any, ...], Any]) -> Any:
    if () in leaves:
        return leaves[()]
    heads = sorted({path[0] for path in leaves}, key=lambda head: (isinstance(head, str), head))
    items = {head: _nested({path[1:]: x for path, x in leaves.items() if path[0] == head}) for head in heads}
    return tuple(items.values()) if isinstance(heads[0], int) else items


def _tuple_type(annotation: Any) -> Any:
    """The tuple or list in an annotation, which may be optional."""
    choices = [annotation, *typing.get_args(annotation)]
    return next((x for x in choices if (typing.get_origin(x) or x) in (tuple, list, Sequence)), None)


def _taken(names: list[str], annotation: Any) -> Any:
    """Take names from the front of the list, nested as the annotation says."""
    if (sequence := _tuple_type(annotation)) is None:
        return Slot(names.pop(0))
    parts = typing.get_args(sequence) or (Any,)
    items: list[Any] = []
    is_fixed = len(parts) > 1 and parts[-1] is not Ellipsis
    while names and not (is_fixed and len(items) == len(parts)):
        items.append(_taken(names, parts[len(items) if is_fixed else 0]))
    return tuple(items)
