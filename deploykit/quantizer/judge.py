"""Measure choices of weights against the original, as a noise that adds up over layers whatever the budget is about."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from deploykit.accuracy import Accuracy, Baseline, Budget, OutputAccuracy, Scores, Silence, Tally
from deploykit.artifact.loaded import CallRefused
from deploykit.formats import StoredWeight, largest_along
from deploykit.quantizer.calibration import SampleSplit
from deploykit.quantizer.trials import Choice, Result, TrialModel
from deploykit.samples import Arrays, Sample, Samples
from deploykit.support import progress
from deploykit.support.spool import Spool

RUINED = 1e20  # the noise of a run that broke, and the allowance where there is no bar
# Shaking stops once this share of the results has changed: enough to count, and few enough to grow in proportion.
SHAKEN_SHARE = 0.15
# The width of the shaking, over each row's peak: from where even a long sequence seldom changes.
LEAST_SHAKE, MOST_SHAKE = 2**-13, 2.0
FEWEST_SHAKEN_SAMPLES = 16
_FIRST_DECISIONS = 16  # of a decoder; further into a long sequence, most runs have parted from fp32's
_WORST_SAMPLE = 3  # its place in `_noise_parts`
_LEAST_DISAGREEMENT = 1e-4  # a budget that allows none is held to this by the estimate, and to none by the count


@dataclass(frozen=True)
class Measurement:
    accuracy: Accuracy
    noise: np.ndarray  # `_noise_parts` of each float output, and then the score error


@dataclass(frozen=True)
class Check:
    """A whole plan, on all the samples in use."""

    accuracy: Accuracy  # of the samples that were held back; agreement is counted on all
    fitted_accuracy: Accuracy
    noise_share: np.ndarray  # of the worse half of the samples
    failures: list[str]  # in either half


class _Half:
    """Samples, and what the original weights give for them."""

    def __init__(self, samples: Samples, trials: TrialModel, sequences: bool, with_silence: bool) -> None:
        self._samples, self._trials, self._sequences = samples, trials, sequences
        self._baseline, self._decisions = Baseline(samples.interface), Spool[list[bytes]]()
        self._indices: dict[str, int] = {}
        run = trials.runner({})
        for index, sample in enumerate(progress.track(samples, "Running the fp32 model")):
            result, self._indices[sample.name] = run(sample), index
            self._baseline.append(result.outputs)
            self._decisions.append(result.decisions[: _FIRST_DECISIONS if sequences else None])
        self._silence = Silence.of(samples, self._baseline, lambda each: run(each).outputs) if with_silence else None

    def spread(self, count: int) -> list[int]:
        total = len(self._samples)
        count = min(count, total)
        return [i * total // count for i in range(count)]

    def named(self, names: Collection[str]) -> list[int]:
        return [index for name, index in self._indices.items() if name in names]

    def measure(self, choice: Choice, some: Sequence[int] | None = None, scores: Scores | None = None) -> Measurement:
        """On some of the samples, or on all."""
        indices = range(len(self._samples)) if some is None else some
        tally, score_errors = Tally(self._baseline.signals, self._sequences), []
        run = self._trials.runner(choice)
        for index in progress.track(indices, "Checking a plan") if scores else indices:
            sample, expected = self._samples[index], self._baseline[index]
            got = _unless_refused(run, sample, expected)
            tally.add(expected, got.outputs, sample.name)
            score_errors.append(score_error(self._decisions[index], got.decisions))
            if scores:
                scores.add(expected, got.outputs, sample)
        accuracy = scores.added_to(tally.result()) if scores else tally.result()
        if silence := self._silence:
            pairs = zip(silence.samples, silence.expected, strict=True)
            accuracy = silence.added_to(accuracy, (_unless_refused(run, *pair).outputs for pair in pairs))
        parts = [part for output in accuracy.outputs if output.snr is not None for part in _noise_parts(output)]
        return Measurement(accuracy, np.array([*parts, np.median(score_errors)]))


def _unless_refused(run: Callable[[Sample], Result], sample: Sample, expected: Arrays) -> Result:
    try:
        return run(sample)
    except CallRefused:  # rounding took an index that the model computes out of its range
        return Result({name: np.zeros(0, x.dtype) for name, x in expected.items()}, [])


class NoiseJudge:
    def __init__(self, trials: TrialModel, split: SampleSplit, budget: Budget, sequences: bool) -> None:
        self._trials, self._surveyed = trials, split.surveyed
        self._budget, self._metric = budget, budget.loaded_metric()
        self._halves = [
            _Half(half, trials, sequences, half is split.held_back) for half in (split.held_back, split.fitted)
        ]
        self._ruined: set[str] = set()  # samples that a plan has ruined, which every later estimate includes
        floats = [np.dtype(output.dtype).kind == "f" for output in trials.interface.outputs]
        self.counts_agreement = budget.min_agreement is not None and (budget.labels or not all(floats))

        # The noise at which the budget is just spent. A metric sets none: only measuring it tells.
        allowances = _allowances(budget)
        self._allowance = np.array(allowances * sum(floats) + [RUINED])
        self.parts = len(self._allowance)
        if self.counts_agreement:
            # Integer outputs come from decisions, and labels from the float outputs.
            behind = slice(0, -1, len(allowances)) if all(floats) else slice(-1, None)
            self._allowance[behind] = np.minimum(self._allowance[behind], self._tolerated_noise()[behind])

    def noise_share(self, choice: Choice) -> np.ndarray:
        """Each part of the noise, as a share of what the budget allows. A quick estimate, from a few samples."""
        held_back, fitted = self._halves
        noise = held_back.measure(
            choice, sorted({*held_back.spread(self._surveyed), *held_back.named(self._ruined)})
        ).noise
        if ruined := fitted.named(self._ruined):
            worst_sample = slice(_WORST_SAMPLE, -1, len(_allowances(self._budget)))
            noise[worst_sample] = np.maximum(noise, fitted.measure(choice, ruined).noise)[worst_sample]
        return noise / self._allowance

    def check(self, choice: Choice) -> Check:
        measurements = [half.measure(choice, scores=Scores(self._metric)) for half in self._halves]
        strict = replace(self._budget, max_drop=self._budget.max_drop and self._budget.max_drop / 2)  # its margin
        # In half of the samples, one near tie would fail every plan but the original weights.
        held_back, fitted = (measured.accuracy for measured in measurements)
        held_back, fitted = held_back.with_agreement_of(fitted), fitted.with_agreement_of(held_back)
        failures = strict.failures(held_back) + strict.failures(fitted)
        for output in (*held_back.outputs, *fitted.outputs):
            self._ruined.update(sample.name for sample in strict.ruined_samples(output)[:1])
        noise = np.max([measured.noise for measured in measurements], axis=0)
        return Check(held_back, fitted, noise / self._allowance, failures)

    def _tolerated_noise(self) -> np.ndarray:
        """The noise that changes as many results as the budget allows.

        A hundred samples cannot show that a result changes less than twice in a hundred. But a result changes when
        the error passes the lead of its best score, so changes grow in proportion to the error's size. Shake the
        weights more and more until changes are plenty, and scale down from there.
        """
        allowed = max(1 - (self._budget.min_agreement or 0), _LEAST_DISAGREEMENT)
        peaks = {weight: largest_along(np.abs(weight.values), weight.positions, 1) for weight in self._trials.weights}
        random, shake, changes, errors = np.random.default_rng(0), LEAST_SHAKE, 0.0, np.zeros(self.parts)
        with progress.working("Finding how much error the results tolerate"):
            for half in cycle(self._halves):
                shaken = {w: self._trials.pack(w, _shaken(w.values, shake * peak, random)) for w, peak in peaks.items()}
                measured = half.measure(shaken, half.spread(max(4 * self._surveyed, FEWEST_SHAKEN_SAMPLES)))
                changed = 1 - (1.0 if measured.accuracy.agreement is None else measured.accuracy.agreement)
                changes, errors = changes + _events(changed), errors + np.sqrt(measured.noise)
                shake *= math.sqrt(2) if changes else 2 * math.sqrt(2)
                if changed >= max(SHAKEN_SHARE, allowed) or shake > MOST_SHAKE:
                    break
        return np.where(changes * errors > 0, np.square(errors * _events(allowed) / (changes or 1)), RUINED)


def _ratio(snr: float) -> float:
    return float(10 ** (-np.clip(snr, -150, 150) / 10))


def _noise_parts(output: OutputAccuracy) -> list[float]:
    """Error over signal: overall, in the worst channel, quiet passages and sample, and on silence. Then the labels'.

    Changed labels grow with the root of the noise. Only those that chance does not explain are counted.
    """
    ratios = [0 if snr is None else 10 ** (-snr / 10) for snr in (output.snr, *output.local_snrs, output.silence_snr)]
    changes = output.clear_changes - math.sqrt(output.clear_changes)
    return [*ratios, (changes / max(output.labels, 1)) ** 2]


def _allowances(budget: Budget) -> list[float]:
    """For each of `_noise_parts`."""
    local = RUINED if budget.min_local_snr is None else _ratio(budget.min_local_snr)
    labels = min(budget.max_clear_changes**2, RUINED)
    return [_ratio(budget.min_snr or 0), local, local, local, _ratio(budget.min_silence_snr), labels]


def _shaken(values: np.ndarray, width: np.ndarray, random: np.random.Generator) -> StoredWeight:
    """As in rounding, no sign changes: a filter bank that gives a negative energy makes NaN of its logarithm."""
    shaken = values + width * (random.random(values.shape, np.float32) - 0.5)
    return StoredWeight(np.where(np.sign(shaken) == np.sign(values), shaken, np.float32(0)))


def _events(share: float) -> float:
    """How often something happens to a result on average, if it happens to this share of them at least once."""
    return -math.log(max(1 - share, 0.01))


def score_error(expected: Sequence[bytes], got: Sequence[bytes]) -> float:
    """The squared error of the scores behind a typical decision.

    It is a median, since after a changed choice the two runs' scores have nothing to do with each other.
    """
    pairs = [(a, b) for a, b in zip(expected, got, strict=False) if len(a) == len(b) > 0]
    if not pairs:
        return RUINED * any(expected)
    a, b = (np.frombuffer(b"".join(side), np.float32) for side in zip(*pairs, strict=True))
    finite, counts = np.isfinite(a) & np.isfinite(b), np.array([len(scores) // 4 for scores, _ in pairs])
    errors = np.subtract(a, b, out=np.zeros(len(a)), where=finite)  # a masked score is -inf
    errors[np.isnan(b) & ~np.isnan(a)] = RUINED
    return min(float(np.median(np.add.reduceat(errors**2, counts.cumsum() - counts) / counts)), RUINED)
