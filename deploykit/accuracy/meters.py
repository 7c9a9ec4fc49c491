"""One output's figures, added up over samples in constant memory."""

import heapq
import math
from dataclasses import dataclass

import numpy as np

from deploykit.accuracy.signal import QUIET_BANDS, Signal, total_along

# Figures stay finite, so that they are valid JSON: identical results score this, and broken ones its negative.
MAX_DECIBELS = 200.0
WORST_SAMPLES = 5
FEWEST_SAMPLE_VALUES = 8  # with fewer, one changed label or one unlucky error would make a sample look ruined
LOUD_SAMPLE = 2  # a sample with more than this many times the output's variance may have as much more error
# Scores tie within this share of their row's deviation, or of 1 if that is less, and within float32's own error.
NEAR_TIE, FLOAT_TIE = 0.02, 1e-5
LEAST_BAND_SHARE = 0.02  # of all passages; a band with fewer is not judged
# A sample drowns the others when it holds this share of the variance of at least so many.
DROWNING_SHARE, FEWEST_DROWNED = 0.95, 8


@dataclass(frozen=True)
class Channel:
    axis: int  # counted from the end
    index: int
    snr: float  # dB, against its own variance

    def __str__(self) -> str:
        return f"channel {self.index}" + f" of axis {self.axis}" * (self.axis != -1)


@dataclass(frozen=True)
class SampleAccuracy:
    name: str
    snr: float | None  # dB: the output's overall signal over this sample's error, with an allowance if it is loud
    agreement: float | None  # of an integer output with many values

    def __str__(self) -> str:
        figure = f"{self.agreement:.0%} agreement" if self.snr is None else f"{self.snr:.1f} dB"
        return f"{self.name} ({figure})"


@dataclass(frozen=True)
class OutputAccuracy:
    name: str
    snr: float | None  # dB; None for integers, which are judged by agreement
    largest_error: float
    agreement: float | None  # the share of equal sequences, integers or argmax labels
    worst_sample: str | None
    worst_snr: float | None = None
    worst_samples: tuple[SampleAccuracy, ...] = ()
    steady: bool = False  # it hardly varies, so `snr` measures its absolute error
    cosine: float | None = None
    broken: int = 0  # samples with a wrong shape, or a NaN or infinity that the reference lacks
    sentinels: float = 0.0  # the share of its values that are masks or the like, and no signal
    worst_channel: Channel | None = None
    quiet_snr: float | None = None  # dB, of its worst band of quiet passages, against their own variance
    loud_sample: str | None = None  # one that holds nearly all of the signal
    labels: int = 0  # how many results `agreement` is a share of
    clear_changes: int = 0  # the argmax labels that changed, other than by a near tie
    silence_snr: float | None = None  # dB: how far under its usual level a sound stays when the input is silent

    @property
    def local_snrs(self) -> tuple[float | None, ...]:
        """Of its worst channel, its quiet passages and its worst sample."""
        return self.worst_channel.snr if self.worst_channel else None, self.quiet_snr, self.worst_snr


def decibels(signal: float, noise: float) -> float:
    if noise == 0 or not math.isfinite(noise):
        return MAX_DECIBELS if noise == 0 else -MAX_DECIBELS
    return float(np.clip(10 * (math.log10(signal) - math.log10(noise)), -MAX_DECIBELS, MAX_DECIBELS))


def _worst_of(worst: list[tuple[float, str]], badness: float, sample: str) -> list[tuple[float, str]]:
    return heapq.nlargest(WORST_SAMPLES, [*worst, (badness, sample)], key=lambda pair: pair[0]) if badness else worst


class _Meter:
    def __init__(self, name: str) -> None:
        self.name, self.largest_error = name, 0.0
        self._labels = self._agreeing = 0
        self._worst: list[tuple[float, str]] = []

    def _count_labels(self, same: np.ndarray) -> None:
        self._labels += same.size
        self._agreeing += int(same.sum())

    def _rank(self, badness: float, sample: str) -> None:
        self._worst = _worst_of(self._worst, badness, sample)

    @property
    def _agreement(self) -> float | None:
        return self._agreeing / self._labels if self._labels else None

    @property
    def _worst_sample(self) -> str | None:
        return self._worst[0][1] if self._worst else None


class IntegerMeter(_Meter):
    """With `sequences`, as for a decoder, each row agrees wholly or not at all."""

    def __init__(self, name: str, sequences: bool) -> None:
        super().__init__(name)
        self._sequences = sequences
        self._long_samples: list[tuple[float, str]] = []

    def add(self, expected: np.ndarray, got: np.ndarray, sample: str) -> None:
        by_row = self._sequences and expected.ndim > 1
        if expected.shape == got.shape:
            same = (expected == got).all(axis=-1) if by_row else np.asarray(expected == got)
            self.largest_error = max(self.largest_error, float(np.abs(expected.astype(float) - got).max(initial=0)))
        else:
            same = np.zeros(max(1, math.prod(expected.shape[:-1] if by_row else expected.shape)), bool)
        self._count_labels(same)
        self._rank(wrong := 1 - float(same.mean()) if same.size else 0.0, sample)
        if same.size >= FEWEST_SAMPLE_VALUES:
            self._long_samples = _worst_of(self._long_samples, wrong, sample)

    def result(self) -> OutputAccuracy:
        worst = tuple(SampleAccuracy(sample, None, 1 - wrong) for wrong, sample in self._long_samples)
        return OutputAccuracy(
            self.name, None, self.largest_error, self._agreement, self._worst_sample, None, worst, labels=self._labels
        )


class FloatMeter(_Meter):
    def __init__(self, name: str, signal: Signal) -> None:
        super().__init__(name)
        self.signal = signal
        self._samples = self._broken = self._values = self._real_values = self._clear_changes = 0
        self._noise = self._power = self._got_power = self._product = self._deviations = 0.0
        self._loudest: tuple[float, str | None] = (0.0, None)
        # The squared error and the count of values at each index along an axis.
        self._by_channel = {axis: np.zeros((2, len(each))) for axis, each in signal.channel_variances.items()}
        # The variance, the squared error and the count of the passages in each band.
        self._by_band = np.zeros((3, QUIET_BANDS + 1))

    def add(self, expected: np.ndarray, got: np.ndarray, sample: str) -> None:
        if is_broken(expected, got):
            self._broken += 1
            self._rank(math.inf, sample)
        elif expected.size:
            self._add_labels(expected, got)
            self._add_values(expected, got, sample)

    def _add_labels(self, expected: np.ndarray, got: np.ndarray) -> None:
        axis = self.signal.axes.channels or -1
        if expected.ndim and expected.shape[axis] > 1:
            has_label = expected.max(axis) > expected.min(axis)  # a padded frame has none
            self._count_labels((same := np.asarray(expected.argmax(axis) == got.argmax(axis)))[has_label])
            changed = has_label & ~same
            scores, real, chosen = (
                np.moveaxis(x, axis, -1)[changed] for x in (expected, self.signal.real(expected), got)
            )
            self._clear_changes += _clear_changes(scores.astype(np.float64), real, chosen.argmax(-1))

    def _add_values(self, expected: np.ndarray, got: np.ndarray, sample: str) -> None:
        signal = self.signal
        real = signal.real(expected)
        error, centred, count = signal.error(expected, got, real), signal.centred(expected, real), int(real.sum())
        squares = np.square(error)
        noise, deviations = float(squares.sum()), float(np.vdot(centred, centred))
        a, b = (np.where(real, x, 0).astype(np.float64) for x in (expected, got))

        self._samples += 1
        self._values += expected.size
        self._real_values += count
        self._noise += noise
        self._deviations += deviations
        self._power += float(np.vdot(a, a))
        self._got_power += float(np.vdot(b, b))
        self._product += float(np.vdot(a, b))
        self.largest_error = max(self.largest_error, float(np.abs(error).max()))
        self._loudest = max(self._loudest, (deviations, sample), key=lambda pair: pair[0])
        loudness = max(deviations / max(count, 1) / (LOUD_SAMPLE * signal.variance), 1)
        by_chance = 1 + 2 / max(count, 1) if count < FEWEST_SAMPLE_VALUES else 1
        self._rank(noise / max(count, 1) / loudness / by_chance, sample)
        for axis, sums in self._by_channel.items():
            sums += total_along(squares, axis), total_along(real, axis)
        if signal.has_passages:
            bands, levels = signal.quiet_bands(centred)
            for row, weights in enumerate((levels, signal.passages(squares).mean(axis=(1, 2)), None)):
                self._by_band[row] += np.bincount(bands, weights, QUIET_BANDS + 1)

    def result(self) -> OutputAccuracy:
        variance = self.signal.variance
        norms = math.sqrt(self._power * self._got_power)
        deviations, loudest = self._loudest
        drowns = self._samples >= FEWEST_DROWNED and deviations > DROWNING_SHARE * self._deviations
        return OutputAccuracy(
            name=self.name,
            snr=decibels(variance, math.inf if self._broken else self._noise / max(self._real_values, 1)),
            largest_error=self.largest_error,
            agreement=self._agreement,
            worst_sample=self._worst_sample,
            worst_snr=decibels(variance, self._worst[0][0] if self._worst else 0),
            worst_samples=tuple(SampleAccuracy(name, decibels(variance, noise), None) for noise, name in self._worst),
            steady=self.signal.steady,
            cosine=min(1.0, self._product / norms) if norms else float(self._noise == 0),
            broken=self._broken,
            sentinels=1 - self._real_values / self._values if self._values else 0.0,
            worst_channel=min(self._worst_channels(), key=lambda channel: channel.snr, default=None),
            quiet_snr=self._quiet_snr(),
            loud_sample=loudest if drowns and self.signal.has_units else None,
            labels=self._labels,
            clear_changes=self._clear_changes,
        )

    def _worst_channels(self) -> list[Channel]:
        found = []
        for axis, (noise, count) in self._by_channel.items():
            variances = self.signal.channel_variances[axis]
            if np.isfinite(variances).any():
                ratios = noise / count.clip(1) / variances
                found.append(Channel(axis, int(ratios.argmax()), decibels(1, ratios.max())))
        return found

    def _quiet_snr(self) -> float | None:
        least = max(LEAST_BAND_SHARE * self._by_band[2].sum(), 1)
        return min(
            (decibels(level, noise) for level, noise, count in self._by_band.T[1:] if count >= least), default=None
        )


def _clear_changes(scores: np.ndarray, real: np.ndarray, chosen: np.ndarray) -> int:
    """How many rows of `scores` put the `chosen` label clearly under their best. Saturated units tie, for example."""
    best, spread = scores.max(axis=1), np.ma.array(np.where(real, scores, 0), mask=~real).std(axis=1).filled(0)
    tie = NEAR_TIE * np.minimum(spread, 1) + FLOAT_TIE * abs(np.nan_to_num(best))
    return int((scores[np.arange(len(scores)), chosen] < best - tie).sum())


def is_broken(expected: np.ndarray, got: np.ndarray) -> bool:
    """A masked score may be -inf in both."""
    if expected.shape != got.shape:
        return True
    odd = ~(np.isfinite(expected) & np.isfinite(got))
    return not np.array_equal(expected[odd], got[odd], equal_nan=True)
