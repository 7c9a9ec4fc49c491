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
from deploykit.frontends.pytorch.loading import Network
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
        self.loaded, self.floats = ModuleSnapshot(self.model), torch.float32

    def run(self, feeds: Arrays) -> list[np.ndarray]:
        """It leaves the module as it was loaded."""
        try:
            return self.run_on(feeds)
        finally:
            self.loaded.restore()

    def run_on(self, feeds: Arrays) -> list[np.ndarray]:
        """From the module as the last call left it."""
        tensors = [torch.from_numpy(np.array(feeds[name])) for name in self.names]
        method, args, kwargs = self.bound([x.to(self.floats) if x.is_floating_point() else x for x in tensors])
        try:
            with torch.no_grad(), on_cpu(), self.loaded.watched():
                returned = method(*args, **kwargs)
        except Exception as cause:
            raise RuntimeError(explained(cause)) from cause
        return [np.array((x.float() if x.is_floating_point() else x).detach().numpy()) for x in self.flat(returned)]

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
