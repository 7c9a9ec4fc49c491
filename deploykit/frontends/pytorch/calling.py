"""Call a method with flat, named tensors, and flatten what it returns."""

import copy
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from deploykit.frontends.pytorch.binding import Binding, flat_results, signature_of
from deploykit.frontends.pytorch.devices import on_cpu
from deploykit.frontends.pytorch.loaded import ModuleSnapshot
from deploykit.frontends.pytorch.loading import Network, is_float64
from deploykit.frontends.pytorch.structures import flattened
from deploykit.frontends.pytorch.user_code import explained
from deploykit.samples import Arrays


class Call:
    """Takes the inputs in the order of `names`, and gives a flat tuple. This is what gets captured."""

    def __init__(self, network: Network, names: Sequence[str], fixed: Mapping[str, Any]) -> None:
        self.model, self.method, self.fixed = network.module, network.method, dict(fixed)
        self.binding = Binding(signature_of(network), names, fixed)
        self.names = self.binding.names
        self.result_names: list[str] = []  # those of a dict's keys or a named tuple's fields, once it has run
        self.kept: list[int] | None = None  # which results are outputs, if not all
        self.loaded = ModuleSnapshot(self.model)
        self.floats = torch.float64 if is_float64(self.model) else torch.float32

    def run(self, feeds: Arrays) -> list[np.ndarray]:
        """It leaves the module as it was loaded."""
        try:
            return self.run_on(feeds)
        finally:
            self.loaded.restore()

    def run_on(self, feeds: Arrays) -> list[np.ndarray]:
        """From the module as the last call left it."""
        return [_array(x) for x in self.flat(_returned(self.loaded, *self.bound(self._tensors(feeds))))]

    def observe(self, feeds: Arrays) -> tuple[Any, Any, Arrays]:
        """The method, what it returns, and what it leaves in the place of each input among its arguments."""
        method, *arguments = self.bound(tensors := self._tensors(feeds))
        names = dict(zip(map(id, tensors), self.names, strict=True))
        inputs = {place: names.get(id(x)) for place, x in flattened(arguments, torch.Tensor, "arguments")}
        try:
            returned = _returned(self.loaded, method, *arguments)
            left = flattened(arguments, torch.Tensor, "arguments")
            return method, returned, {name: _array(x) for place, x in left if (name := inputs.get(place))}
        finally:
            self.loaded.restore()

    def _tensors(self, feeds: Arrays) -> list[torch.Tensor]:
        tensors = [torch.from_numpy(np.array(feeds[name])) for name in self.names]
        return [x.to(self.floats) if x.is_floating_point() else x for x in tensors]

    def torch_dtype(self, name: str) -> torch.dtype:
        return self.floats if name.startswith("float") else getattr(torch, name)

    def in_float64(self) -> "Call":
        """Of a copy of the module as it was loaded."""
        self.loaded.restore()
        precise = copy.copy(self)
        precise.model, precise.floats = copy.deepcopy(self.model).double(), torch.float64
        precise.loaded = ModuleSnapshot(precise.model)
        return precise

    def bound(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        method = self.model if self.method == "forward" else attrgetter(self.method)(self.model)
        return method, *self.binding.arguments(tensors)

    def flat(self, returned: Any) -> tuple[Any, ...]:
        results = flat_results(returned)
        self.result_names[:] = [name for name, _ in results]
        chosen = [results[index][1] for index in self.kept or range(len(results))]
        return tuple(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in chosen)


def are_close(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)


def _returned(loaded: ModuleSnapshot, method: Any, args: Any, kwargs: Any) -> Any:
    try:
        with torch.no_grad(), on_cpu(), loaded.watched():
            return method(*args, **kwargs)
    except Exception as cause:
        raise RuntimeError(explained(cause)) from cause


def _array(x: torch.Tensor) -> np.ndarray:
    return np.array((x.float() if x.is_floating_point() else x).detach().resolve_neg().numpy())
