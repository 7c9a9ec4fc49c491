"""Call a method with flat, named tensors, and flatten what it returns."""

import copy
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import nn

from deploykit.frontends.pytorch.binding import Binding, flat_results, signature_of
from deploykit.frontends.pytorch.devices import on_cpu
from deploykit.frontends.pytorch.loading import Network
from deploykit.frontends.pytorch.state import Moment, State
from deploykit.frontends.pytorch.user_code import explained
from deploykit.samples import Arrays


class Call(nn.Module):
    """Takes the inputs in the order of `names`, and returns a flat tuple. This is what gets captured.

    The states that the module keeps follow the inputs, and their next values follow the results.
    """

    def __init__(self, network: Network, names: Sequence[str], fixed: Mapping[str, Any]) -> None:
        super().__init__()
        self.eval()  # the exporter leaves every submodule in the mode that it found this one in
        self.model, self.method, self.fixed = network.module, network.method, dict(fixed)
        self.binding = Binding(signature_of(network), names, fixed)
        self.names = self.binding.names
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
        method = self.model if self.method == "forward" else attrgetter(self.method)(self.model)
        return method, *self.binding.arguments(tensors)

    def _flat(self, returned: Any) -> tuple[Any, ...]:
        results = flat_results(returned)
        self.result_names[:] = [name for name, _ in results]
        chosen = [results[index][1] for index in self.kept or range(len(results))]
        return tuple(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in chosen)

    def _eagerly(self, call: Callable[[], Sequence[torch.Tensor]]) -> list[np.ndarray]:
        try:
            with torch.no_grad(), on_cpu():
                results = call()
        except Exception as cause:
            raise RuntimeError(explained(cause)) from cause
        return [np.array((x.float() if x.is_floating_point() else x).detach().numpy()) for x in results]
