"""Run what a graph is held to over whole streams, as it is and with other rounding."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deploykit.graph.reference import Run
from deploykit.samples import Arrays
from deploykit.samples.inference import Stream

# Some 16 steps of float32, so that a value which rounding could carry over a threshold is carried over it.
NUDGE = 2e-6
# Each is tried in both directions.
_NUDGES = 3
_DYNAMIC_LEVELS = 255
IN_FLOAT64, NUDGED = "between float32 and float64", "when its inputs change in their last bits"


@dataclass(frozen=True)
class Original:
    start: Callable[[], Run]  # gives it as it is before its first call
    precise: Callable[[], Run] | None = None  # the same in float64
    state: Mapping[str, str] = field(default_factory=dict)  # what the caller carries: input -> output
    first_state: Callable[[Arrays], Arrays] = lambda call: {}
    steps: Mapping[str, float | None] = field(default_factory=dict)  # see `Source.steps`

    def results(self, calls: Stream) -> list[Arrays]:
        """Of each call, up to the first that it refuses. A call may give a state's value itself."""
        return self._results(self.start, calls, lambda feeds: feeds)

    def rounded_otherwise(self, calls: Stream, nudge_zeros: bool) -> Iterator[tuple[str, list[Arrays]]]:
        """Results that are as right as `results`, each with what made them differ."""
        if self.precise:
            yield IN_FLOAT64, self._results(self.precise, calls, lambda feeds: feeds)
        for seed in range(_NUDGES):
            for amount in (NUDGE, -NUDGE):
                yield NUDGED, self._results(self.start, calls, _nudging(amount, seed, nudge_zeros, self.steps))

    def stream(self, start: Callable[[], Run] | None = None, change: Run = lambda feeds: feeds) -> Run:
        """Takes one call after another, and carries the state."""
        run, carried = (start or self.start)(), None

        def next_call(call: Arrays) -> Arrays:
            nonlocal carried
            outputs = run(change((self.first_state(call) if carried is None else carried) | call))
            carried = {name: outputs[output] for name, output in self.state.items()}
            return outputs

        return next_call

    def _results(self, start: Callable[[], Run], calls: Stream, change: Run) -> list[Arrays]:
        results: list[Arrays] = []
        with suppress(Exception):  # the source is the user's code
            run = self.stream(start, change)
            for call in calls:
                results.append(run(call))
        return results


def _nudging(amount: float, seed: int, zeros: bool, steps: Mapping[str, float | None]) -> Run:
    random = np.random.default_rng(seed)

    def nudged(array: np.ndarray) -> np.ndarray:
        """A whole number is exact, and may be a token or a flag."""
        share = amount * random.choice([-1, 1], array.shape)
        moved = np.where(array == np.round(array), array, array * (1 + share))
        return np.where(zeros & (array == 0), share, moved).astype(array.dtype)

    def stepped(array: np.ndarray, step: float | None) -> np.ndarray:
        """The last bit of an input that is rounded is a whole step."""
        step = step or float(np.abs(array).max(initial=0)) / _DYNAMIC_LEVELS
        info: Any = np.finfo(array.dtype) if array.dtype.kind == "f" else np.iinfo(array.dtype)
        moved = array + np.sign(amount) * step * random.choice([-1, 1], array.shape)
        return np.asarray(moved.clip(info.min, info.max), array.dtype)

    def changed(name: str, array: np.ndarray) -> np.ndarray:
        if name in steps:
            return stepped(array, steps[name])
        return nudged(array) if array.dtype.kind == "f" else array

    return lambda feeds: {name: changed(name, array) for name, array in feeds.items()}
