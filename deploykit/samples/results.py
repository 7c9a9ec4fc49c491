"""What the user's own model gave for a recorded sample."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from deploykit.samples.interface import KINDS, Arrays
from deploykit.samples.layout import SampleLayout

PREFIX = "results/"  # of their names in a sample's file


@dataclass(frozen=True)
class RecordedResults:
    """They are those of a whole batch or stream, of which a sample may be one row or one call."""

    read: Callable[[], Arrays]
    layout: SampleLayout
    row: int = 0
    rows: int = 1
    call: int | None = None

    @property
    def method(self) -> str:
        return self.layout.method

    @property
    def low_precision(self) -> bool:
        return self.layout.low_precision

    @property
    def kept_state(self) -> bool:
        return self.layout.kept_state

    def contradicts(self, fixed: Mapping[str, Any]) -> bool:
        """Whether the model is to get another value for an argument than the recorded calls all had."""
        return any(
            part.name in fixed and part.kind != "input" and not part.is_constant(fixed[part.name])
            for argument in self.layout.arguments
            for part in argument.walk()
        )

    def like(self, results: Arrays) -> Arrays:
        """The counterpart of each of these results that has one, in its shape.

        A session's outputs have names. A module's are named by the recipe, so the nearest of the same shape is taken.
        """
        recorded, found = self.read(), {}
        for name, got in results.items():
            arrays = [x for own, x in recorded.items() if own == name or not self.layout.named_results]
            parts = [row for x in arrays for calls in self._calls_of(x) for row in self._row_of(calls)]
            if alike := [part.reshape(got.shape) for part in parts if _have_one_form(part, got)]:
                found[name] = alike[int(np.argmin([_distance(part, got) for part in alike]))]
        return found

    def _calls_of(self, array: np.ndarray) -> Iterator[np.ndarray]:
        """A stream's results may be stacked, joined along time, or a summary that the last call gives."""
        if self.call is not None:
            yield array[self.call, ...]
            return
        yield array
        if self.layout.stream:
            yield from (np.concatenate(array, axis) for axis in range(array.ndim - 1))
            yield array[-1, ...]

    def _row_of(self, array: np.ndarray) -> Iterator[np.ndarray]:
        """The batch may be any axis, or be folded into one as its outer or its inner part."""
        if self.rows == 1:
            yield array
            return
        for axis, length in enumerate(array.shape):
            if length % self.rows == 0:
                yield np.split(array, self.rows, axis)[self.row]
                yield array.take(range(self.row, length, self.rows), axis)


def _have_one_form(a: np.ndarray, b: np.ndarray) -> bool:
    return a.squeeze().shape == b.squeeze().shape and KINDS.get(a.dtype.kind) == KINDS.get(b.dtype.kind)


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    a, b = (np.nan_to_num(x.astype(np.float64), nan=1e30, posinf=1e30, neginf=-1e30) for x in (a, b))
    return float(np.abs(a - b).sum())
