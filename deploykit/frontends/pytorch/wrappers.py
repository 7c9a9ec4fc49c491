"""Modules that make two calls of the user's model. The capture follows the code in this file as it does the user's."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from deploykit.frontends.pytorch.calling import Call
from deploykit.frontends.pytorch.loading import Network
from deploykit.frontends.pytorch.structures import Slot

Inputs = dict[str, torch.Tensor]


class _TwoCalls(nn.Module):
    def __init__(self, first: Call, second: Call) -> None:
        super().__init__()
        self.model = second.model
        self.methods = [None if call.method == "forward" else call.method for call in (first, second)]
        self.arrangers = [first.binding.by_name, second.binding.by_name]
        self.flat: Callable[[Any], tuple[Any, ...]] = second.flat

    def as_call(self, names: list[str], **arguments: dict[str, str]) -> Call:
        """Each of `arguments` is a dict of tensors, given here by the names of the inputs that they are."""
        slots = {own: {key: Slot(name) for key, name in table.items()} for own, table in arguments.items()}
        return Call(Network(self, "forward", []), names, slots)

    def _returned(self, index: int, inputs: Inputs) -> Any:
        args, kwargs = self.arrangers[index](inputs)
        method = self.methods[index]
        return (attrgetter(method)(self.model) if method else self.model)(*args, **kwargs)


class Starting(_TwoCalls):
    """Takes one more state than the model, which is false in a stream's first call, and gives its next value last."""

    def forward(self, inputs: Inputs, started: torch.Tensor) -> tuple[Any, ...]:
        results = self.flat(self._returned(1, inputs)) if started else self.flat(self._returned(0, inputs))
        return *results, torch.ones_like(started)


class BesideZeros(_TwoCalls):
    """Gives the results of a stream's first call, and then those of a later call whose `states` are zeros.

    A graph's first output carries all its checks, so a blank comes before them.
    """

    def forward(self, inputs: Inputs, states: Inputs) -> tuple[Any, ...]:
        zeros = {name: torch.zeros_like(x) for name, x in states.items()}
        return torch.zeros(()), *self.flat(self._returned(0, inputs)), *self.flat(self._returned(1, inputs | zeros))


class ReadingFirst(_TwoCalls):
    """The reader runs before the writer, so whatever it would get from the writer is a state of the whole."""

    def forward(self, writers: Inputs, readers: Inputs) -> tuple[Any, ...]:
        results = self.flat(self._returned(1, readers))
        self._returned(0, writers)
        return results
