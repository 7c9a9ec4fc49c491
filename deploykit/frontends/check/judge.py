"""Tell a fault in a graph from rounding."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import onnx_ir as ir

from deploykit.errors import CheckFailed, DeploykitError
from deploykit.frontends.check.difference import Difference, Expected, differences
from deploykit.frontends.check.original import Original
from deploykit.graph.reference import Reference
from deploykit.samples import Arrays
from deploykit.samples.inference import Stream

# The largest error, as a share of the result's size. Rounding to integers turns any last bit into a whole step.
TOLERANCE, QUANTIZED_TOLERANCE = 1e-3, 5e-2
# A graph may be off by this many times as much as rounding alone moves its source.
_ALLOWANCE = 10
ADVICE = "Try `simplify = false` or fixed sizes in [shape], and see each phase with --dump."
_MOVES = "the source's own results move"

# How a graph takes the source's calls, and gives a result for each.
Replay = Callable[[Reference, Stream], list[Arrays]]
Differences = dict[str, list[Difference]]


@dataclass(frozen=True)
class Trial:
    where: str  # for messages, as in " at T = 8"
    calls: Stream
    # The inputs may be none that the model was meant for. The graph may refuse them, but not give other values.
    extreme: bool = False


class Mismatch(NamedTuple):
    call: int
    output: str
    text: str


@dataclass
class Judge:
    model: ir.Model
    original: Original
    tolerance: float
    usual: Arrays = field(default_factory=dict)  # the original's results at its usual sizes
    notes: list[str] = field(default_factory=list)
    # What to do about a trial that fails, whose last call is the first wrong one if that is known.
    advice: Callable[[Trial, Replay], str] = lambda trial, replay: ADVICE

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.model)

    def hold(self, trial: Trial, expected: Sequence[Arrays], replay: Replay) -> None:
        """Raise unless the graph gives `expected`, which may end before the trial does."""
        trial = dataclasses.replace(trial, calls=trial.calls[: len(expected)])
        try:
            got = replay(self.reference, trial.calls)
        except DeploykitError as cause:
            if trial.extreme:
                return
            raise CheckFailed(
                f"the source runs{trial.where}, but its export {cause} {self.advice(trial, replay)}"
            ) from cause
        expected = [self._aligned(*pair) for pair in zip(expected, got, strict=True)]
        if fault := self.fault(trial, expected, got):
            where = trial.where + f", in call {fault.call + 1}" * (len(expected) > 1)
            advice = self.advice(dataclasses.replace(trial, calls=trial.calls[: fault.call + 1]), replay)
            raise CheckFailed(f"the export differs from its source{where}: {fault.output!r} {fault.text}. {advice}")

    def fault(self, trial: Trial, expected: Sequence[Arrays], got: Sequence[Arrays]) -> Mismatch | None:
        """The first difference from the original's results that rounding does not explain."""
        least_sizes = {name: Expected.of(result).size for name, result in self.usual.items() if trial.extreme}
        for name, step in self.original.steps.items():  # a result that was rounded may be off by one step
            least_sizes[name] = max(least_sizes.get(name, 0), (step or 0) / self.tolerance)
        found, moved = differences(expected, got, self.tolerance, least_sizes), dict[str, list[float]]()
        if not _first_fault(found, moved):
            return None
        for cause, results in self.original.rounded_otherwise(trial.calls, nudge_zeros=trial.extreme):
            results = [self._aligned(*pair) for pair in zip(results, expected, strict=False)]
            _widen(moved, movement := differences(expected, results, self.tolerance, least_sizes), len(expected))
            if not _first_fault(found, moved):
                self._note(trial, cause, movement)
                return None
        return _first_fault(found, moved)

    def _aligned(self, results: Arrays, like: Arrays) -> Arrays:
        """Only the outputs that both have, and with any dynamic dimension of 1 that the source squeezed away."""

        def was_squeezed(name: str) -> bool:
            ours, theirs = results[name], like[name]
            return ours.ndim < self.usual.get(name, ours).ndim and ours.squeeze().shape == theirs.squeeze().shape

        return {n: x.reshape(like[n].shape) if was_squeezed(n) else x for n, x in results.items() if n in like}

    def _note(self, trial: Trial, cause: str, movement: Differences) -> None:
        if not trial.extreme and not any(note.startswith(_MOVES) for note in self.notes):
            worst, name = max((max(calls), name) for name, calls in movement.items() if calls)
            self.notes.append(
                f"{_MOVES} {cause}, and the check allowed for that:{trial.where}, {name!r} "
                f"{worst.text}. A library's results will move as much"
            )


def tolerance_of(model: ir.Model, source_rounds: bool = False) -> float:
    rounds = source_rounds or any("Quantize" in node.op_type for node in model.graph.all_nodes())
    return QUANTIZED_TOLERANCE if rounds else TOLERANCE


def _widen(moved: dict[str, list[float]], movement: Differences, count: int) -> None:
    """What rounding has moved in one call stays moved in those after it."""
    for name, calls in movement.items():
        excesses = [difference.excess for difference in calls] + [0] * (count - len(calls))
        moved[name] = list(map(max, accumulate(excesses, max), moved.get(name, excesses)))


def _first_fault(found: Differences, moved: Mapping[str, list[float]]) -> Mismatch | None:
    faults = [
        Mismatch(call, name, difference.text)
        for name, calls in found.items()
        for call, difference in enumerate(calls)
        if difference.excess > 1 + (_ALLOWANCE * moved[name][call] if name in moved else 0)
    ]
    return min(faults, key=lambda fault: fault.call, default=None)
