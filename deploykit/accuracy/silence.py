"""Whether a model that gives sound falls quiet when its input does.

Rounding inside a recurrence can keep it circling where fp32 settles. Recordings seldom hold true silence, so it is
made up here: from the start, and after sound.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from deploykit.accuracy.comparison import Accuracy, Baseline
from deploykit.accuracy.meters import decibels, is_broken
from deploykit.errors import DeploykitError
from deploykit.samples import Arrays, Interface, Sample, Samples, Tensor

MOST_AUDIO_CHANNELS, FEWEST_STEPS = 4, 256
MOST_DOWNSAMPLING = 6  # an output with still fewer steps than its input has frames of features
# Without a sample rate, an input is sound if it lies about 0, and is no louder than a full-scale sine.
FULL_SCALE_POWER = 0.5
LEAST_CORRELATION = 0.5  # of neighbouring values, which tells a block of sound from a vector of features
FADED_SAMPLES = 3  # which cycle a recurrence falls into depends on where it comes from
LEVEL_SAMPLES = 16  # give the usual level
PIECES = 8  # are judged apart, so that a click which fp32 has too hides no hum


class TimeAxis(NamedTuple):
    """Of a sample's array. Where calls are stacked, time runs along them first."""

    axis: int
    stacks_calls: bool
    dynamic: bool
    channels: int  # without the rows of a dynamic batch

    @classmethod
    def of(cls, tensor: Tensor, x: np.ndarray, stacks_calls: bool) -> Self:
        """The longest dynamic axis, or else the longest."""
        shape = x.shape[stacks_calls:]
        declared = dict(enumerate(tensor.shape))
        ranks = [(isinstance(declared.get(axis), str) and extent > 1, extent) for axis, extent in enumerate(shape)]
        dynamic, extent = best = max(ranks, default=(False, 1))
        time = ranks.index(best) if ranks else 0
        channels = math.prod(size for axis, (varies, size) in enumerate(ranks) if axis != time and not varies)
        return cls(time, stacks_calls, dynamic or extent == 1, channels)

    def waveform(self, x: np.ndarray) -> np.ndarray:
        """`[steps, channels]`."""
        calls = x if self.stacks_calls else x[None]
        by_step = np.moveaxis(calls, self.axis + 1, 1) if calls.ndim > 1 else calls[:, None]
        return by_step.reshape(math.prod(by_step.shape[:2]), math.prod(by_step.shape[2:]))


@dataclass(frozen=True)
class Silence:
    samples: Samples
    expected: list[Arrays]
    outputs: dict[str, tuple[TimeAxis, float]]  # those that are sound, and their usual power

    @classmethod
    def of(cls, samples: Samples, baseline: Baseline, reference: Callable[[Sample], Arrays]) -> Self | None:
        """None if the model gives no sound. `baseline` holds the reference's results for `samples`."""
        interface = samples.interface
        floats = [tensor for tensor in interface.inputs if np.dtype(tensor.dtype).kind == "f"]
        if not floats or not (shaped := _mono_or_stereo(interface, baseline)):
            return None
        longest = sorted(range(len(samples)), key=lambda index: -baseline[index][next(iter(shaped))].size)
        arrays, results = samples[longest[0]].arrays, baseline[longest[0]]
        times = {t.name: TimeAxis.of(t, arrays[t.name], interface.stacks_calls) for t in floats}
        main = max(times, key=lambda name: len(times[name].waveform(arrays[name])))
        heard = times[main].waveform(arrays[main])
        if interface.sample_rate is None and not _looks_like_sound(heard, times[main]):
            return None
        outputs = {
            name: (time, power)
            for name, time in shaped.items()
            if _keeps_up(len(time.waveform(results[name])), len(heard), time)
            and (power := _power([time.waveform(baseline[index][name]) for index in longest[:LEVEL_SAMPLES]])) > 0
        }
        if not outputs:
            return None
        sources = [samples[index].arrays for index in longest[:FADED_SAMPLES]]
        made = [_silenced(arrays, times, 0), *(_silenced(source, times, 1 / 4) for source in sources)]
        silent = Samples(made, interface)
        expected = {}
        for index, sample in enumerate(silent):
            with suppress(DeploykitError):  # the model's own check may refuse silence
                expected[index] = reference(sample)
        return cls(silent.select(expected), list(expected.values()), outputs) if expected else None

    def added_to(self, accuracy: Accuracy, results: Iterable[Arrays]) -> Accuracy:
        """`results` are the model's, for `samples`."""
        hums = dict.fromkeys(self.outputs, 0.0)
        for expected, got in zip(self.expected, results, strict=True):
            for name, (time, _) in self.outputs.items():
                hums[name] = max(hums[name], _hum(expected[name], got[name], time))
        levels = {name: decibels(power, hums[name]) for name, (_, power) in self.outputs.items()}
        outputs = tuple(replace(output, silence_snr=levels.get(output.name)) for output in accuracy.outputs)
        return replace(accuracy, outputs=outputs)


def _mono_or_stereo(interface: Interface, baseline: Baseline) -> dict[str, TimeAxis]:
    """The float outputs that have few channels."""
    found = {}
    for tensor in interface.outputs:
        if tensor.name in baseline.signals:
            time = TimeAxis.of(tensor, baseline[0][tensor.name], interface.stacks_calls)
            if time.channels <= MOST_AUDIO_CHANNELS:
                found[tensor.name] = time
    return found


def _looks_like_sound(waveform: np.ndarray, time: TimeAxis) -> bool:
    """One channel is enough, since the others may be a device's controls."""
    if len(waveform) < FEWEST_STEPS or time.channels > MOST_AUDIO_CHANNELS:
        return False
    x = waveform.astype(np.float64)
    power = np.square(x).mean(axis=0)
    flows = time.dynamic | ((x[1:] * x[:-1]).mean(axis=0) > LEAST_CORRELATION * power)
    return bool((flows & (power <= FULL_SCALE_POWER) & (power <= 2 * x.var(axis=0))).any())


def _keeps_up(steps: int, input_steps: int, time: TimeAxis) -> bool:
    """A block of fixed length may as well be scores or an embedding, unless it is as long as the input's."""
    return steps >= FEWEST_STEPS and (
        steps * MOST_DOWNSAMPLING >= input_steps if time.dynamic else steps == input_steps
    )


def _power(waveforms: list[np.ndarray]) -> float:
    return float(np.mean([x.var(axis=0, dtype=np.float64).mean() for x in waveforms if x.size]))


def _silenced(arrays: Arrays, times: dict[str, TimeAxis], share: float) -> Arrays:
    """Zeros after this share of the time. What stays constant, or is short, is a control and keeps its value."""
    silenced = dict(arrays)
    steps = {name: len(time.waveform(arrays[name])) for name, time in times.items()}
    for name, time in times.items():
        if steps[name] >= min(FEWEST_STEPS, max(steps.values())) and (x := arrays[name]).ndim:
            x = silenced[name] = x.copy()
            by_step = x if time.stacks_calls else np.moveaxis(x, time.axis, 0)
            varies = (by_step != by_step[0]).any(axis=0)
            rest = by_step[int(share * len(by_step)) :]
            rest[...] = np.where(varies, 0, rest)
    return silenced


def _hum(expected: np.ndarray, got: np.ndarray, time: TimeAxis) -> float:
    """The power that the second half has beyond twice the reference's, which may still be fading."""
    if not np.isfinite(expected).all():  # the model itself cannot take silence
        return 0.0
    if is_broken(expected, got):
        return math.inf
    halves = (np.array_split(time.waveform(x).astype(np.float64), 2)[1] for x in (expected, got))
    pieces = zip(*(np.array_split(half, PIECES) for half in halves), strict=True)
    return sum(float((b.var(axis=0) - 2 * a.var(axis=0)).max(initial=0)) for a, b in pieces if a.size) / PIECES
