"""Call a method with flat, named tensors, and flatten what it returns."""

import copy
import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import nn

from deploykit.errors import DeploykitError, suggestion
from deploykit.frontends.pytorch.loading import Network
from deploykit.frontends.pytorch.state import Moment, State
from deploykit.frontends.pytorch.user_code import explained
from deploykit.samples import Arrays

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


@runtime_checkable
class _TensorLike(Protocol):
    __torch_function__: Any


class Call(nn.Module):
    """Takes the inputs in the order of `names`, and returns a flat tuple. This is what gets captured.

    The states that the module keeps follow the inputs, and their next values follow the results.
    """

    def __init__(self, network: Network, names: Sequence[str], fixed: Mapping[str, Any]) -> None:
        super().__init__()
        self.eval()  # the exporter leaves every submodule in the mode that it found this one in
        self.model, self.method, self.fixed = network.module, network.method, dict(fixed)
        self.signature = signature_of(network)
        self.arguments = _arranged(self.signature, names, fixed)
        self.names = [name for _, name in flattened(list(self.arguments.values()), str)]
        self.result_names: list[str] = []  # those of a dict's keys or a named tuple's fields, once it has run
        self.kept: list[int] | None = None  # which results are outputs, if not all
        self.state, self.floats = State(Moment(self.model)), torch.float32

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given, states = tensors[: len(self.names)], tensors[len(self.names) :]
        method, args, kwargs = self._bound(given)
        # A capture follows both sides of this.
        if self.state.has_started(states):
            self.state.put(states)
            results = self._flat(method(*args, **kwargs)) + self.state.read()
        else:
            results = self._flat(method(*args, **kwargs)) + self.state.read()
        return results

    def run(self, feeds: Arrays) -> list[np.ndarray]:
        """It leaves the module as it was. A state that `feeds` leaves out has its first value."""
        try:
            return self._eagerly(lambda: self(*self.tensors(feeds)))
        finally:
            self.state.loaded.restore()

    def run_on(self, feeds: Arrays) -> list[np.ndarray]:
        """The method alone, from the attributes as they are."""
        method, args, kwargs = self._bound([self._tensor(feeds[name]) for name in self.names])
        return self._eagerly(lambda: self._flat(method(*args, **kwargs)))

    def tensors(self, feeds: Arrays) -> tuple[torch.Tensor, ...]:
        states = [feeds.get(name, first) for name, first in self.state.first_values().items()]
        return tuple(map(self._tensor, [*(feeds[name] for name in self.names), *states]))

    def torch_dtype(self, name: str) -> torch.dtype:
        return self.floats if name.startswith("float") else getattr(torch, name)

    def use_float64(self) -> None:
        self.model = copy.deepcopy(self.model).double()
        self.state, self.floats = State(Moment(self.model)), torch.float64

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array)).to(self.torch_dtype(array.dtype.name))

    def _bound(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        bound = self.signature.bind_partial()
        bound.arguments.update(self.fixed | _filled(self.arguments, dict(zip(self.names, tensors, strict=True))))
        method = self.model if self.method == "forward" else attrgetter(self.method)(self.model)
        return method, bound.args, bound.kwargs

    def _flat(self, returned: Any) -> tuple[Any, ...]:
        results = list(flattened(returned, (torch.Tensor, np.ndarray, _TensorLike)))
        self.result_names[:] = [name for name, _ in results]
        chosen = [results[index][1] for index in self.kept or range(len(results))]
        return tuple(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in chosen)

    def _eagerly(self, call: Callable[[], Sequence[torch.Tensor]]) -> list[np.ndarray]:
        try:
            with torch.no_grad():
                results = call()
        except Exception as cause:
            raise RuntimeError(explained(cause)) from cause
        return [np.array((x.float() if x.is_floating_point() else x).detach().numpy()) for x in results]


def flattened(tree: Any, leaf: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf in order, with the key or field that it lies under, if any. Whatever is no leaf is left out."""
    if isinstance(tree, leaf):
        yield name, tree
        return
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping):
        tree = vars(tree)
    fields = tree._asdict() if hasattr(tree, "_asdict") else tree
    if isinstance(fields, Mapping):
        for key, item in fields.items():
            yield from flattened(item, leaf, f"{name}.{key}" if name else str(key))
    elif isinstance(tree, tuple | list):
        for index, item in enumerate(tree):
            yield from flattened(item, leaf, name and f"{name}_{index}")


def _arranged(signature: inspect.Signature, names: Sequence[str], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Parameter -> an input's name, or a tuple or dict of them. Names of no parameter fill a tuple, in order."""
    parameters = {n: p for n, p in signature.parameters.items() if n not in fixed and p.kind != p.VAR_KEYWORD}
    arguments: dict[str, Any] = {}
    for parameter in parameters:
        parts = {name.removeprefix(parameter): name for name in names if owner(name, signature) == parameter}
        if parts:
            arguments[parameter] = _nested({tuple(_steps(suffix)): name for suffix, name in parts.items()})
    loose = [name for name in names if owner(name, signature) is None]
    free = [p for p in parameters.values() if p.name not in arguments]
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
    return {name: arguments[name] for name in parameters if name in arguments}


def _steps(suffix: str) -> list[int | str]:
    return [suffix[1:]] if suffix.startswith(".") else [int(index) for index in suffix.split("_")[1:]]


def _nested(names: dict[tuple[Any, ...], str]) -> Any:
    if () in names:
        return names[()]
    heads = sorted({path[0] for path in names}, key=lambda head: (isinstance(head, str), head))
    items = {head: _nested({path[1:]: name for path, name in names.items() if path[0] == head}) for head in heads}
    return tuple(items.values()) if isinstance(heads[0], int) else items


def _tuple_type(annotation: Any) -> Any:
    """The tuple or list in an annotation, which may be optional."""
    choices = [annotation, *typing.get_args(annotation)]
    return next((x for x in choices if (typing.get_origin(x) or x) in (tuple, list, Sequence)), None)


def _taken(names: list[str], annotation: Any) -> Any:
    """Take names from the front of the list, nested as the annotation says."""
    if (sequence := _tuple_type(annotation)) is None:
        return names.pop(0)
    parts = typing.get_args(sequence) or (Any,)
    items: list[Any] = []
    is_fixed = len(parts) > 1 and parts[-1] is not Ellipsis
    while names and not (is_fixed and len(items) == len(parts)):
        items.append(_taken(names, parts[len(items) if is_fixed else 0]))
    return tuple(items)


def _filled(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(tree, dict):
        return {key: _filled(item, tensors) for key, item in tree.items()}
    return tensors[tree] if isinstance(tree, str) else tuple(_filled(item, tensors) for item in tree)
