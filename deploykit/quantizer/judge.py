"""Measure choices of weights against fp32, as a noise that adds up over layers whatever the budget is about."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.accuracy import Accuracy, Budget, Comparison
from deploykit.formats import StoredWeight
from deploykit.quantizer.trials import Faulted, Packed, Result, Trials
from deploykit.quantizer.weights import Weight
from deploykit.samples import Sample

Choice = Mapping[Weight, Packed]
RUINED = 1e20  # the noise of a run that broke
# Shaking stops once this share of the results has changed: enough to count, and few enough to grow in proportion.
SHAKEN_SHARE = 0.15
_GAINS = [2 ** (half / 2) for half in range(-12, 17)]  # from where even a long sequence seldom changes
_FIRST_DECISIONS = 16  # of a decoder; further into a long sequence, most runs have parted from fp32's
_LEAST_DISAGREEMENT = 1e-4  # a budget that allows none is held to this by the estimate, and to none by the count


@dataclass(frozen=True)
class Verdict:
    accuracy: Accuracy
    # Each float output's error over its signal, then the typical squared error of the scores behind a decision.
    noise: np.ndarray


class Judge:
    def __init__(self, trials: Trials, budget: Budget, sequences: bool) -> None:
        self.trials, self.budget, self.sequences = trials, budget, sequences
        self.floats = [np.dtype(output.dtype).kind == "f" for output in trials.interface.outputs]
        self.counts_agreement = budget.min_agreement is not None and (budget.labels or not all(self.floats))

    def measure(self, choices: Sequence[Choice], samples: Iterable[Sample], metric: bool = False) -> list[Verdict]:
        """All in one pass, so that no result has to be kept. The user's metric may be slow, and runs when asked."""
        comparisons = [(self.budget.comparison if metric else Comparison)(self.sequences) for _ in choices]
        wobbles: list[list[float]] = [[] for _ in choices]
        for sample in samples:
            expected = self.trials.run(sample, {})
            for choice, comparison, wobble in zip(choices, comparisons, wobbles, strict=True):
                got = self._attempt(sample, choice, expected)
                comparison.add(expected.outputs, got.outputs, sample)
                wobble.append(
                    _wobble(expected.decisions[: _FIRST_DECISIONS if self.sequences else None], got.decisions)
                )
        accuracies = [comparison.result() for comparison in comparisons]
        return [Verdict(each, _noise(each, wobble)) for each, wobble in zip(accuracies, wobbles, strict=True)]

    def _attempt(self, sample: Sample, choice: Choice, expected: Result) -> Result:
        """An index that the model computes may leave its range through rounding. That is the choice's fault."""
        try:
            return self.trials.run(sample, choice)
        except Faulted:
            return Result({name: np.zeros(0, x.dtype) for name, x in expected.outputs.items()}, [])

    def allowance(self, steps: Mapping[Weight, np.ndarray], samples: Iterable[Sample]) -> np.ndarray:
        """The noise at which the budget is just spent. A metric sets none: only measuring it tells."""
        ratio = 10 ** (-np.clip(self.budget.min_snr or 0, -150, 150) / 10)
        allowed = np.array([ratio] * sum(self.floats) + [RUINED])
        if self.counts_agreement:
            # Integer outputs come from decisions, and labels from the float outputs.
            behind = slice(-1) if all(self.floats) else slice(-1, None)
            allowed[behind] = np.minimum(allowed[behind], self._tolerated(steps, samples, behind))
        return allowed

    def _tolerated(self, steps: Mapping[Weight, np.ndarray], samples: Iterable[Sample], behind: slice) -> np.ndarray:
        """The noise that changes as many results as the budget allows.

        A hundred samples cannot show that a result changes less than twice in a hundred. But a result changes when
        the error passes the lead of its best score, so changes grow in proportion to the error's size. Shake the
        weights by more and more `steps` until changes are plenty, and scale down from there.
        """
        allowed = max(1 - (self.budget.min_agreement or 0), _LEAST_DISAGREEMENT)
        random, changes, errors = np.random.default_rng(0), 0.0, 0.0
        for gain in _GAINS:
            shaken = {
                weight: self.trials.pack(weight, _shaken(weight.values, gain * step, random))
                for weight, step in steps.items()
            }
            (verdict,) = self.measure([shaken], samples)
            changed = 1 - (1.0 if verdict.accuracy.agreement is None else verdict.accuracy.agreement)
            changes, errors = changes + _events(changed), errors + np.sqrt(verdict.noise[behind])
            if changed >= max(SHAKEN_SHARE, allowed):
                break
        return np.where(changes * errors > 0, np.square(errors * _events(allowed) / (changes or 1)), RUINED)


def _shaken(values: np.ndarray, step: np.ndarray, random: np.random.Generator) -> StoredWeight:
    return StoredWeight(values + step * (random.random(values.shape, np.float32) - 0.5))


def _events(share: float) -> float:
    """How often something happens to a result on average, if it happens to this share of them at least once."""
    return -math.log(max(1 - share, 0.01))


def _noise(accuracy: Accuracy, wobbles: Sequence[float]) -> np.ndarray:
    ratios = [10 ** (-output.snr / 10) for output in accuracy.outputs if output.snr is not None]
    return np.array([*ratios, np.median(wobbles)])


def _wobble(expected: Sequence[bytes], got: Sequence[bytes]) -> float:
    """A median, since after a changed choice the two runs' scores have nothing to do with each other."""
    pairs = [(a, b) for a, b in zip(expected, got, strict=False) if len(a) == len(b) > 0]
    if not pairs:
        return RUINED * any(expected)
    a, b = (np.frombuffer(b"".join(side), np.float32) for side in zip(*pairs, strict=True))
    finite, counts = np.isfinite(a) & np.isfinite(b), np.array([len(scores) // 4 for scores, _ in pairs])
    errors = np.subtract(a, b, out=np.zeros(len(a)), where=finite)  # a masked score is -inf
    return min(float(np.median(np.add.reduceat(errors**2, counts.cumsum() - counts) / counts)), RUINED)
