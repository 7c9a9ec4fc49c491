"""Compare a model's results with their reference."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploykit.accuracy.meters import FloatMeter, IntegerMeter, OutputAccuracy, is_broken
from deploykit.accuracy.signal import Signal
from deploykit.errors import DeploykitError, stage
from deploykit.samples import Arrays, Interface, Sample
from deploykit.support.spool import Spool

# Scores one sample, given all of its arrays and the model's results. Higher is better.
Metric = Callable[[Arrays, Arrays], float]


@dataclass(frozen=True)
class Accuracy:
    samples: int
    outputs: tuple[OutputAccuracy, ...]
    snr: float | None  # of the worst float output
    agreement: float | None  # of the worst integer output or, when there is none, of the worst argmax
    reference_metric: float | None = None
    metric: float | None = None

    def with_agreement_of(self, other: "Accuracy") -> "Accuracy":
        """Counted over the samples of both."""

        def pooled(a: OutputAccuracy, b: OutputAccuracy) -> OutputAccuracy:
            labels, agreeing = a.labels + b.labels, sum(round(x.labels * (x.agreement or 0)) for x in (a, b))
            changes = a.clear_changes + b.clear_changes
            return replace(a, labels=labels, agreement=agreeing / labels if labels else None, clear_changes=changes)

        outputs = tuple(map(pooled, self.outputs, other.outputs))
        return replace(self, outputs=outputs, agreement=_worst_agreement(outputs))


def _worst_agreement(outputs: Sequence[OutputAccuracy]) -> float | None:
    labelled = [output for output in outputs if output.snr is None] or outputs
    return min((output.agreement for output in labelled if output.agreement is not None), default=None)


class Baseline:
    """A reference's results, and the signal in each float output. The interface tells channels from time."""

    def __init__(self, interface: Interface | None = None) -> None:
        self._interface = interface
        self._results: dict[str, Spool[np.ndarray]] = {}
        self._signals: dict[str, Signal] = {}

    def append(self, expected: Arrays) -> None:
        self._signals = {}
        for name, array in expected.items():
            if name not in self._results:
                self._results[name] = Spool()
            self._results[name].append(array)

    def __getitem__(self, index: int) -> Arrays:
        return {name: arrays[index] for name, arrays in self._results.items()}

    @property
    def signals(self) -> Mapping[str, Signal]:
        if not self._signals:
            floats = {name: arrays for name, arrays in self._results.items() if arrays[0].dtype.kind == "f"}
            self._signals = {
                name: Signal(arrays.__iter__, self._run_time_axes(name)) for name, arrays in floats.items()
            }
        return self._signals

    def _run_time_axes(self, name: str) -> list[int] | None:
        if self._interface is None:
            return None
        shape = next(output.shape for output in self._interface.outputs if output.name == name)
        shape = ("calls",) * self._interface.stacks_calls + shape
        return [axis - len(shape) for axis, extent in enumerate(shape) if isinstance(extent, str)]


class Tally:
    """Adds up the error against signals that are known already.

    With `sequences`, as for a decoder, each row of an integer output agrees wholly or not at all.
    """

    def __init__(self, signals: Mapping[str, Signal], sequences: bool = False) -> None:
        self._signals, self._sequences = signals, sequences
        self._meters: dict[str, FloatMeter | IntegerMeter] = {}
        self._samples = 0

    def add(self, expected: Arrays, got: Arrays, sample: str) -> None:
        self._samples += 1
        integers = [name for name in expected if name not in self._signals]
        diverged = self._sequences and not all(np.array_equal(expected[name], got[name]) for name in integers)
        for name, array in expected.items():
            if name not in self._meters:
                signal = self._signals.get(name)
                self._meters[name] = FloatMeter(name, signal) if signal else IntegerMeter(name, self._sequences)
            # The scores of two different sequences have nothing to do with each other.
            if name in integers or not diverged:
                self._meters[name].add(array, got[name], sample)

    def result(self) -> Accuracy:
        outputs = tuple(meter.result() for meter in self._meters.values())
        return Accuracy(
            samples=self._samples,
            outputs=outputs,
            snr=min((output.snr for output in outputs if output.snr is not None), default=None),
            agreement=_worst_agreement(outputs),
        )


class Scores:
    """The mean of the user's metric, for the reference and for the model."""

    def __init__(self, metric: Metric | None) -> None:
        self._metric, self._totals, self._samples = metric, np.zeros(2), 0

    def add(self, expected: Arrays, got: Arrays, sample: Sample) -> None:
        if self._metric is None:
            return
        with stage(f"running the metric on sample {sample.name}"):
            self._totals += [float(self._metric(sample.arrays | sample.extras, each)) for each in (expected, got)]
        if not math.isfinite(self._totals[0]):
            raise DeploykitError(f"the metric gave {self._totals[0]} on sample {sample.name}. It must give a number.")
        self._samples += 1

    def added_to(self, accuracy: Accuracy) -> Accuracy:
        if not self._samples:
            return accuracy
        before, after = np.nan_to_num(self._totals / self._samples, nan=-np.finfo(float).max).tolist()
        return replace(accuracy, reference_metric=before, metric=after)


class Comparison:
    """Takes results as they come. What counts as signal is known only at the end, so they wait on disk until then."""

    def __init__(
        self, sequences: bool = False, metric: Metric | None = None, interface: Interface | None = None
    ) -> None:
        self._sequences, self._scores = sequences, Scores(metric)
        self.baseline = Baseline(interface)
        self._results: Spool[tuple[Arrays, str]] = Spool()

    @property
    def bytes(self) -> int:
        """Of the model's results so far."""
        return self._results.bytes

    def add(self, expected: Arrays, got: Arrays, sample: Sample | None = None) -> None:
        sample = sample or Sample(str(len(self._results)), "", {}, {})
        self._scores.add(expected, got, sample)
        self.baseline.append(expected)
        self._results.append((got, sample.name))

    def result(self) -> Accuracy:
        tally = Tally(self.baseline.signals, self._sequences)
        for index, (got, name) in enumerate(self._results):
            tally.add(self.baseline[index], got, name)
        return self._scores.added_to(tally.result())

    def errors(self, name: str) -> Iterator[np.ndarray]:
        """Each sample's error in a float output, unless it is broken."""
        signal = self.baseline.signals[name]
        for index, (got, _) in enumerate(self._results):
            if not is_broken(expected := self.baseline[index][name], got[name]) and expected.size:
                yield signal.error(expected, got[name], signal.real(expected))
