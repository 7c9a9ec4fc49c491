"""Split the samples, and learn what each matrix multiplies."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from deploykit.compiler.ir.expr import Buffer
from deploykit.quantizer.trials import TrialModel, Usage
from deploykit.samples import Sample, Samples
from deploykit.support import progress

# Multiply-adds that running a whole plan may take, and one trial of the survey. Samples beyond that go unused.
# Unlike a limit on time, this gives the same result on every run.
PLAN_WORK, TRIAL_WORK, WORK_PER_CALL = 5e10, 1e9, 1e6
FEWEST_USED, MOST_USED = 32, 1024
FEWEST_SURVEYED, MOST_SURVEYED = 3, 32
MOST_OUTLIERS, OUTLIER_RATIO = 4, 4
DEEPEST_GRAM = 4096  # a Gram matrix takes the square of this in memory, and its factor the cube in time
KEPT_ROWS = 256


class InputStatistics:
    """What roundings are fitted to. Its size does not depend on the number of rows."""

    def __init__(self, depth: int) -> None:
        self.rows = 0
        self.peaks = np.zeros(depth, np.float32)
        self.gram = np.zeros((depth, depth)) if depth <= DEEPEST_GRAM else None

    def add(self, rows: np.ndarray) -> None:
        peaks = np.abs(rows).max(axis=0, initial=0)
        self.rows, self.peaks = self.rows + len(rows), np.maximum(self.peaks, peaks)
        if self.gram is not None and (peak := peaks.max()):
            scaled = rows / peak  # so that float32 holds the squares
            self.gram += np.multiply(scaled.T @ scaled, float(peak) ** 2, dtype=np.float64)


class RowSample:
    """An even, random sample of rows, which roundings are judged on."""

    def __init__(self, depth: int) -> None:
        self.rows = np.zeros((0, depth), np.float32)
        self._lots, self._random = np.zeros(0), np.random.default_rng(0)

    def add(self, rows: np.ndarray) -> None:
        lots = np.concatenate([self._lots, self._random.random(len(rows))])
        kept = np.argsort(lots)[:KEPT_ROWS]
        self.rows, self._lots = np.concatenate([self.rows, rows])[kept], lots[kept]


@dataclass(frozen=True)
class SampleSplit:
    """Roundings are fitted to every other sample, and judged on the rest."""

    fitted: Samples
    held_back: Samples
    surveyed: int  # how many of those held back each trial of the survey runs

    @classmethod
    def of(cls, samples: Samples, peaks: np.ndarray, trials: TrialModel) -> Self:
        """`peaks` has a row of `input_peaks` for each sample."""
        few = samples.spread(FEWEST_SURVEYED)
        usage = trials.watch(few, {})
        products = sum(usage[b].rows * m.positions.size for w in trials.weights for b, m in w.matrices.items())
        calls = sum(samples.interface.sizes(sample.arrays).get("calls", 1) for sample in few)
        work = (products + WORK_PER_CALL * calls) / len(few)
        count = min(max(int(PLAN_WORK / work), FEWEST_USED), MOST_USED, len(samples))
        used = [i * len(samples) // count for i in range(count)]
        fitted, held_back = samples.select(used[::2]), samples.select(used[1::2] + _outliers(peaks, used))
        surveyed = min(max(int(TRIAL_WORK / work), FEWEST_SURVEYED), MOST_SURVEYED)
        return cls(fitted, held_back or fitted, surveyed)


def input_peaks(sample: Sample) -> list[float]:
    return [float(np.abs(x).max(initial=0)) for x in sample.arrays.values() if x.dtype.kind == "f"]


def _outliers(peaks: np.ndarray, used: list[int]) -> list[int]:
    """The unused samples with values far beyond those of the used ones. They are the likeliest to be ruined."""
    beyond = (peaks / peaks[used].max(axis=0).clip(np.finfo(np.float32).tiny)).max(axis=1, initial=0)
    return [int(index) for index in np.argsort(-beyond)[:MOST_OUTLIERS] if beyond[index] > OUTLIER_RATIO]


@dataclass(frozen=True)
class Calibration:
    usage: dict[Buffer, Usage]
    statistics: dict[Buffer, InputStatistics]  # of the fitted samples; empty if none were held back
    unseen_rows: dict[Buffer, np.ndarray]  # of those held back

    @classmethod
    def run(cls, split: SampleSplit, trials: TrialModel) -> Self:
        depths = {b: matrix.positions.shape[-1] for weight in trials.weights for b, matrix in weight.matrices.items()}
        statistics = {b: InputStatistics(depth) for b, depth in depths.items() if split.held_back is not split.fitted}
        unseen = {buffer: RowSample(depth) for buffer, depth in depths.items()}
        usage = trials.watch(progress.track(split.fitted, "Calibrating"), {b: s.add for b, s in statistics.items()})
        trials.watch(split.held_back.spread(2 * split.surveyed), {b: sample.add for b, sample in unseen.items()})
        return cls(usage, statistics, {buffer: sample.rows for buffer, sample in unseen.items()})
