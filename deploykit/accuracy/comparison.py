"""Compare results with their reference, one sample at a time and in constant memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deploykit.errors import DeploykitError, stage
from deploykit.samples import Arrays, Sample

# Scores one sample, given all of its arrays and the model's results. Higher is better.
Metric = Callable[[Arrays, Arrays], float]
# Figures stay finite, so that they are valid JSON: identical results score this, and broken ones its negative.
MAX_DECIBELS = 200.0
# An output hardly varies when its deviation is under this share of its magnitude, or it is all but zero.
STEADY_SHARE, NEAR_ZERO = 1e-3, 1e-6


@dataclass(frozen=True)
class OutputAccuracy:
    name: str
    snr: float | None  # dB; None for integers, which are judged by agreement
    steady: bool  # it hardly varies, so `snr` measures its absolute error
    cosine: float | None
    largest_error: float
    agreement: float | None  # the share of equal sequences, integers or argmax labels
    broken: int  # samples with a wrong shape, or a NaN or infinity that the reference lacks
    worst_sample: str | None
    worst_snr: float | None


@dataclass(frozen=True)
class Accuracy:
    samples: int
    outputs: tuple[OutputAccuracy, ...]
    snr: float | None  # of the worst float output
    agreement: float | None  # of the worst integer output or, when there is none, of the worst argmax
    reference_metric: float | None
    metric: float | None


def decibels(signal: float, noise: float) -> float:
    if noise == 0 or not math.isfinite(noise):
        return MAX_DECIBELS if noise == 0 else -MAX_DECIBELS
    return float(np.clip(10 * (math.log10(signal) - math.log10(noise)), -MAX_DECIBELS, MAX_DECIBELS))


class Comparison:
    """With `sequences`, as for a decoder, each row of an integer output agrees wholly or not at all."""

    def __init__(self, sequences: bool = False, metric: Metric | None = None) -> None:
        self._sequences, self._metric = sequences, metric
        self._outputs: dict[str, _Output] = {}
        self._samples = 0
        self._scores = np.zeros(2)

    def add(self, expected: Arrays, got: Arrays, sample: Sample | None = None) -> None:
        label = sample.name if sample else str(self._samples)
        self._samples += 1
        integers = [name for name, array in expected.items() if array.dtype.kind != "f"]
        diverged = self._sequences and not all(np.array_equal(expected[name], got[name]) for name in integers)
        for name, array in expected.items():
            output = self._outputs.setdefault(name, _Output(name, name in integers, self._sequences))
            # The scores of two different sequences have nothing to do with each other.
            if name in integers or not diverged:
                output.add(array, got[name], label)
        if self._metric:
            arrays = sample.arrays | sample.extras if sample else {}
            with stage(f"running the metric on sample {label}"):
                self._scores += [float(self._metric(arrays, results)) for results in (expected, got)]
            if not math.isfinite(self._scores[0]):
                raise DeploykitError(f"the metric gave {self._scores[0]} on sample {label}. It must give a number.")

    def signal(self, name: str) -> float:
        """The power that an output's error is measured against."""
        return self._outputs[name].signal()[0]

    def result(self) -> Accuracy:
        outputs = tuple(output.result() for output in self._outputs.values())
        labelled = [output for output in outputs if output.snr is None] or outputs
        scores = (
            np.nan_to_num(self._scores / self._samples, nan=-np.finfo(float).max).tolist() if self._metric else None
        )
        return Accuracy(
            samples=self._samples,
            outputs=outputs,
            snr=min((output.snr for output in outputs if output.snr is not None), default=None),
            agreement=min((output.agreement for output in labelled if output.agreement is not None), default=None),
            reference_metric=scores[0] if scores else None,
            metric=scores[1] if scores else None,
        )


class _Spread:
    """Squared deviations about each channel's mean, merged by Chan's formula so that a large mean costs no digits."""

    def __init__(self, channels: int) -> None:
        self.rows, self.mean, self.squares = 0, np.zeros(channels), 0.0

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(-1, len(self.mean))
        mean, total = rows.mean(axis=0), self.rows + len(rows)
        shift = mean - self.mean
        self.squares += float(np.square(rows - mean).sum() + np.square(shift).sum() * self.rows * len(rows) / total)
        self.mean += shift * len(rows) / total
        self.rows = total


class _Output:
    def __init__(self, name: str, integer: bool, sequences: bool) -> None:
        self.name, self.integer, self.sequences = name, integer, sequences
        self.count = self.labels = self.agreeing = self.broken = 0
        self.noise = self.power = self.got_power = self.product = self.largest = 0.0
        self.worst: tuple[float, str | None] = (0.0, None)
        self.by_channel: _Spread | None = None
        self.overall = _Spread(1)

    def add(self, expected: np.ndarray, got: np.ndarray, label: str) -> None:
        if self.integer:
            badness = self._add_integers(expected, got)
        elif expected.shape != got.shape or not _same_non_finite(expected, got):
            self.broken += 1
            badness = math.inf
        else:
            badness = self._add_floats(expected, got) if expected.size else 0.0
        if badness > self.worst[0]:
            self.worst = (badness, label)

    def _add_integers(self, expected: np.ndarray, got: np.ndarray) -> float:
        by_row = self.sequences and expected.ndim > 1
        if expected.shape == got.shape:
            same = (expected == got).all(axis=-1) if by_row else expected == got
            self.largest = max(self.largest, float(np.abs(expected.astype(float) - got).max(initial=0)))
        else:
            same = np.zeros(max(1, math.prod(expected.shape[:-1] if by_row else expected.shape)), bool)
        self._count_labels(same)
        return 1 - float(same.mean()) if same.size else 0.0

    def _add_floats(self, expected: np.ndarray, got: np.ndarray) -> float:
        if expected.ndim and expected.shape[-1] > 1:
            self._count_labels(expected.argmax(axis=-1) == got.argmax(axis=-1))
        a, b = (np.nan_to_num(x.astype(np.float64).ravel(), nan=0, posinf=0, neginf=0) for x in (expected, got))
        channels = expected.shape[-1] if expected.ndim > 1 else 1
        if not self.count:
            self.by_channel = _Spread(channels)
        if self.by_channel and len(self.by_channel.mean) == channels:
            self.by_channel.add(a)
        else:  # a last axis that changes from sample to sample is time, not channels
            self.by_channel = None
        self.overall.add(a)
        error = a - b
        self.count += a.size
        self.noise += (noise := float(error @ error))
        self.power += float(a @ a)
        self.got_power += float(b @ b)
        self.product += float(a @ b)
        self.largest = max(self.largest, float(np.abs(error).max()))
        return noise / a.size

    def _count_labels(self, same: np.ndarray) -> None:
        self.labels += same.size
        self.agreeing += int(same.sum())

    def signal(self) -> tuple[float, bool]:
        """The variance or, for an output that hardly varies, the square of a unit of absolute error."""
        count = max(self.count, 1)
        variance, magnitude = (self.by_channel or self.overall).squares / count, math.sqrt(self.power / count)
        if magnitude < NEAR_ZERO:
            return 1.0, True
        if variance > (STEADY_SHARE * magnitude) ** 2:
            return variance, False
        # The unit is 1, but never more than the output itself, nor finer than float32 can hold beside it.
        return max(min(1.0, magnitude), STEADY_SHARE * magnitude) ** 2, True

    def result(self) -> OutputAccuracy:
        agreement = self.agreeing / self.labels if self.labels else None
        badness, worst = self.worst
        if self.integer:
            return OutputAccuracy(self.name, None, False, None, self.largest, agreement, 0, worst, None)
        signal, steady = self.signal()
        snr = decibels(signal, math.inf if self.broken else self.noise / max(self.count, 1))
        norms = math.sqrt(self.power * self.got_power)
        cosine = min(1.0, self.product / norms) if norms else float(self.noise == 0)
        worst_snr = decibels(signal, badness)
        return OutputAccuracy(self.name, snr, steady, cosine, self.largest, agreement, self.broken, worst, worst_snr)


def _same_non_finite(expected: np.ndarray, got: np.ndarray) -> bool:
    """A masked score may be -inf in both."""
    odd = ~(np.isfinite(expected) & np.isfinite(got))
    return np.array_equal(expected[odd], got[odd], equal_nan=True)
