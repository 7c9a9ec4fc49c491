"""A method whose first call, with None for its state, is not the same as a call on zeros.

The capture follows the code in this file as it does the user's.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from deploykit.frontends.pytorch.calling import Call

STARTED = "started"


class Starting(nn.Module):
    """Takes one more state than the model, which is false in a stream's first call, and gives its next value last."""

    def __init__(self, first: Call, later: Call) -> None:
        super().__init__()
        self.model, self.method = later.model, None if later.method == "forward" else later.method
        self.first, self.later = first.binding.by_name, later.binding.by_name
        self.flat: Callable[[Any], tuple[Any, ...]] = later.flat

    def forward(self, inputs: dict[str, torch.Tensor], started: torch.Tensor) -> tuple[Any, ...]:
        results = self._results(self.later, inputs) if started else self._results(self.first, inputs)
        return *results, torch.ones_like(started)

    def _results(self, arranged: Callable[..., Any], inputs: dict[str, torch.Tensor]) -> tuple[Any, ...]:
        args, kwargs = arranged(inputs)
        method = attrgetter(self.method)(self.model) if self.method else self.model
        return self.flat(method(*args, **kwargs))
