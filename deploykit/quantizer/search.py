"""Measure each weight's options one at a time, then try whole plans until one keeps the budget."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from deploykit import progress
from deploykit.accuracy import Accuracy
from deploykit.formats import StoredWeight
from deploykit.quantizer.judge import Judge
from deploykit.quantizer.plans import Option, Plan, cheapest, strain_of
from deploykit.quantizer.rounding import roundings
from deploykit.quantizer.weights import Weight
from deploykit.samples import Samples

# Unseen samples differ. These are the shares of the allowed noise that a plan may use, and that it had better use.
SNR_MARGINS = 10**-0.2, 10**-0.3  # 2 dB and 3 dB
AGREEMENT_MARGINS = 0.65**2, 0.45**2  # changed results grow with the root of the noise
# A cleverer rounding has to leave at most this share of a plainer one's noise.
MEASURABLY_LESS = 0.9
# This many multiply-adds pay for running one plan, and also for trying all options. Samples beyond that go unused.
# Unlike a limit on time, it gives the same result on every run.
WORK, WORK_PER_CALL, TRIALS_PER_WEIGHT = 3e11, 2e6, 10
FEWEST_SURVEYED, FEWEST_USED, MOST_USED = 4, 32, 1024
# A model of a kernel's time for one weight, in int8 multiply-adds: to read it once, and to use it for one row.
TIME = {"int8": (3, 1), "int8x15": (3, 2), "fp16": (6, 4), "fp32": (12, 4)}
# A recurrence in turns halves the loads, which then no longer hide a second dot product.
TIME_IN_TURNS = {"int8": (1.5, 1), "int8x15": (1.5, 3.5), "fp16": (3, 4), "fp32": (6, 4)}
# Added to each measured strain, so that only fp32 has none and a failing plan can always be made safer.
LEAST_STRAIN = {"int8": 1e-8, "int8x15": 4e-9, "fp16": 1e-12, "fp32": 0}


class Check(NamedTuple):
    accuracy: Accuracy  # of the samples that were held back
    strain: float  # of the worse half of the samples
    holds: bool  # whether both halves keep the budget


class Search:
    """Roundings are fitted to every other sample, and judged on the rest."""

    def __init__(self, judge: Judge, samples: Samples) -> None:
        self.judge, self.trials = judge, judge.trials
        affordable = int(WORK / self._work(samples.spread(FEWEST_SURVEYED)))
        samples = samples.spread(min(max(affordable, FEWEST_USED), MOST_USED))
        self.fitted = samples.select(range(0, len(samples), 2))
        self.held_back = samples.select(range(1, len(samples), 2)) or self.fitted
        self.seen = self.trials.watch(progress.track(self.fitted, "Calibrating"))
        weights = self.trials.weights
        self.unreached = [w for w in weights if w.matrices and not any(self.seen[b].rows for b in w.matrices)]
        usable = self.seen if len(samples) > 1 else {}  # with nothing held back, nothing may be fitted
        self.roundings = {w: dict(roundings(w, usable)) for w in progress.track(weights, "Rounding")}

        trials = TRIALS_PER_WEIGHT * max(len(weights), 1)
        self.surveyed = self.held_back.spread(max(affordable // trials, FEWEST_SURVEYED))
        steps = {weight: found["nearest"].grid.factors[0] for weight, found in self.roundings.items()}  # type: ignore[union-attr]
        self.allowance = judge.allowance(steps, samples.spread(4 * len(self.surveyed)))
        self.menu = {weight: self._options(weight, ["int8"]) for weight in progress.track(weights, "Trying int8")}

    def settle(self) -> tuple[Plan, Accuracy]:
        """Noise adds up only roughly, so each plan is run whole, and the next is corrected by what that shows."""
        limit, wanted = AGREEMENT_MARGINS if self.judge.counts_agreement else SNR_MARGINS
        plan = {weight: options[0] for weight, options in self.menu.items()}
        check = self._check(plan)
        if not plan or (check.holds and check.strain <= wanted and not self.unreached):
            return plan, check.accuracy
        self._add_safer_options()
        needed, failed = limit, []
        while True:
            expected = strain_of(plan).max()
            # One wild result says little about how far to go.
            trust = np.clip(expected / check.strain, 0.1, 1) if check.strain else 1
            if not check.holds or check.strain > limit:
                failed.append(plan)
            # Where the noise was small enough and yet a count failed, first try what takes few bytes.
            aim = min(trust * wanted, np.inf if check.holds or check.strain > limit else expected / 2)
            needed = min(needed, trust * limit)
            while (plan := cheapest(self.menu, needed, aim)) in failed:
                needed = 0.7 * strain_of(plan).max()
            check = self._check(plan)
            if (check.holds and check.strain <= limit) or not strain_of(plan).any():
                return plan, check.accuracy

    def _work(self, samples: Samples) -> float:
        """For one sample, on average."""
        seen, interface = self.trials.watch(samples), self.trials.interface
        products = sum(seen[b].rows * m.positions.size for w in self.trials.weights for b, m in w.matrices.items())
        calls = sum(interface.sizes(sample.arrays).get("calls", 1) for sample in samples)
        return (products + WORK_PER_CALL * calls) / len(samples)

    def _check(self, plan: Plan) -> Check:
        choice = {weight: self.trials.pack(weight, option.stored) for weight, option in plan.items()}
        with progress.working("Checking a plan"):
            verdicts = [self.judge.measure([choice], half, metric=True)[0] for half in (self.held_back, self.fitted)]
        budget = self.judge.budget
        budget = replace(budget, max_drop=budget.max_drop and budget.max_drop / 2)  # a metric's margin
        strain = max(float((verdict.noise / self.allowance).max()) for verdict in verdicts)
        return Check(verdicts[0].accuracy, strain, not any(budget.failures(verdict.accuracy) for verdict in verdicts))

    def _add_safer_options(self) -> None:
        for weight in progress.track(self.menu, "Trying safer precisions"):
            safer = self._options(weight, ["int8x15"] * bool(weight.matrices) + ["fp16", "fp32"])
            self.menu[weight] = safer if weight in self.unreached else self.menu[weight] + safer

    def _options(self, weight: Weight, precisions: list[str]) -> list[Option]:
        """The best rounding in each precision, measured with every other weight in fp32."""
        tried = [each for precision in precisions for each in self._versions(weight, precision)]
        verdicts = self.judge.measure([{weight: self.trials.pack(weight, x)} for _, x in tried], self.surveyed)
        best: dict[str, Option] = {}
        for (rounding, stored), verdict in zip(tried, verdicts, strict=True):
            least, rival = LEAST_STRAIN[stored.precision], best.get(stored.precision)
            strain = least + verdict.noise / self.allowance * bool(least)
            if rival is None or strain.max() < MEASURABLY_LESS * rival.strain.max():
                best[stored.precision] = Option(stored, rounding, self._cost(weight, stored), strain)
        return list(best.values())

    def _versions(self, weight: Weight, precision: str) -> Iterator[tuple[str | None, StoredWeight]]:
        if precision.startswith("int8"):
            yield from ((name, replace(x, precision=precision)) for name, x in self.roundings[weight].items())
        elif precision == "fp32":
            yield None, StoredWeight(weight.values)
        elif np.abs(weight.values).max() <= np.finfo(np.float16).max:
            yield None, StoredWeight(weight.values.astype(np.float16).astype(np.float32), "fp16")

    def _cost(self, weight: Weight, stored: StoredWeight) -> float:
        """Its time and its bytes, each as a share of the whole model's in int8."""
        weights = self.trials.weights
        time = self._time(weight, stored.precision) / (sum(self._time(each, "int8") for each in weights) or 1)
        return time + stored.bytes / sum(each.values.size for each in weights)

    def _time(self, weight: Weight, precision: str) -> float:
        time = 0.0
        for buffer, matrix in weight.matrices.items():
            to_read, to_use = (TIME if matrix.blocks == 1 else TIME_IN_TURNS)[precision]
            time += matrix.positions.size * (self.seen[buffer].passes * to_read + self.seen[buffer].rows * to_use)
        return time
