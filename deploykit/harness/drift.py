"""Error against time, in memory that depends on neither the length nor the number of samples."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from deploykit.accuracy import Comparison, decibels
from deploykit.samples import Interface, Tensor
from deploykit.symbolic.axes import is_batch

SPANS = 64


@dataclass(frozen=True)
class Drift:
    output: str
    steps: int  # of the longest sample
    span: int  # steps in each entry of `snr`
    snr: tuple[float, ...]  # dB: the output's overall signal over the error in that span


class DriftMeter:
    def __init__(self, output: Tensor, interface: Interface) -> None:
        self.name = output.name
        axis = interface.time_axis(output)
        computed = [i for i, dim in enumerate(output.shape) if isinstance(dim, str) and not is_batch(dim)]
        self._axes = computed if axis is None else [axis]
        self._steps, self._span = 0, 1
        self._sums = np.zeros((2, SPANS))  # squared errors, and their count

    def add(self, error: np.ndarray) -> None:
        if not self._axes:
            return
        axis = max(self._axes, key=lambda axis: error.shape[axis])
        steps = error.shape[axis]
        self._steps = max(self._steps, steps)
        while steps > self._span * SPANS:
            self._span *= 2
            self._sums = np.pad(self._sums.reshape(2, -1, 2).sum(axis=2), [(0, 0), (0, SPANS // 2)])
        by_step, spans = np.moveaxis(np.square(error), axis, 0).reshape(steps, -1), np.arange(steps) // self._span
        self._sums[0] += np.bincount(spans, by_step.sum(axis=1), SPANS)
        self._sums[1] += np.bincount(spans, minlength=SPANS) * by_step.shape[1]

    def result(self, signal: float) -> Drift | None:
        """None for an output with no time in it."""
        snr = tuple(decibels(signal, noise / count) for noise, count in self._sums.T if count)
        return Drift(self.name, self._steps, self._span, snr) if len(snr) > 1 else None


def drift_of(comparison: Comparison, interface: Interface) -> Iterator[Drift]:
    for output in interface.outputs:
        if signal := comparison.baseline.signals.get(output.name):
            meter = DriftMeter(output, interface)
            for error in comparison.errors(output.name):
                meter.add(error)
            if drift := meter.result(signal.variance):
                yield drift
