"""Run what a graph is held to over whole streams, as it is and with other rounding."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from deploykit.graph.reference import Run
from deploykit.samples import Arrays
from deploykit.samples.inference import Stream

# Some 16 steps of float32, so that a value which rounding could carry over a threshold is carried over it.
NUDGE = 2e-6
# Each is tried in both directions.
_NUDGES = 3
IN_FLOAT64, NUDGED = "between float32 and float64", "when its inputs change in their last bits"


@dataclass(frozen=True)
class Original:
    start: Callable[[], Run]  # gives it as it is before its first call
    precise: Callable[[], Run] | None = None  # the same in float64
    state: Mapping[str, str] = field(default_factory=dict)  # what the caller carries: input -> output
    first_state: Callable[[Arrays], Arrays] = lambda call: {}

    def results(self, calls: Stream) -> list[Arrays]:
        """Of each call, up to the first that it refuses. A call may give a state's value itself."""
        return self._results(self.start, calls, lambda feeds: feeds)

    def rounded_otherwise(self, calls: Stream, nudge_zeros: bool) -> Iterator[tuple[str, list[Arrays]]]:
        """Results that are as right as `results`, each with what made them differ."""
        if self.precise:
            yield IN_FLOAT64, self._results(self.precise, calls, lambda feeds: feeds)
        for seed in range(_NUDGES):
            for amount in (NUDGE, -NUDGE):
                yield NUDGED, self._results(self.start, calls, _nudging(amount, seed, nudge_zeros))

    def _results(self, start: Callable[[], Run], calls: Stream, change: Run) -> list[Arrays]:
        results: list[Arrays] = []
        try:
            run, carried = start(), self.first_state(calls[0])
            for call in calls:
                results.append(outputs := run(change(carried | call)))
                carried = {name: outputs[output] for name, output in self.state.items()}
        except Exception:  # the source is the user's code
            return results
        return results


def _nudging(amount: float, seed: int, zeros: bool) -> Run:
    random = np.random.default_rng(seed)

    def nudged(array: np.ndarray) -> np.ndarray:
        """A whole number is exact, and may be a token or a flag."""
        share = amount * random.choice([-1, 1], array.shape)
        moved = np.where(array == np.round(array), array, array * (1 + share))
        return np.where(zeros & (array == 0), share, moved).astype(array.dtype)

    return lambda feeds: {name: nudged(x) if x.dtype.kind == "f" else x for name, x in feeds.items()}
