"""The quantizer, from top to bottom."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from deploykit import progress
from deploykit.accuracy import Accuracy, Budget
from deploykit.compiler.ir.expr import Buffer
from deploykit.compiler.lowering import lower
from deploykit.graph.weights import StoredWeight
from deploykit.metadata import Metadata
from deploykit.quantizer.judge import Judge, Verdict
from deploykit.quantizer.rounding import Inputs, roundings
from deploykit.quantizer.search import Option, Plan, cheapest, strain_of
from deploykit.quantizer.trials import Trials
from deploykit.quantizer.weights import Weight, find_weights, store_weights, worth_rounding
from deploykit.samples import Data, Samples

# Shares of the allowed noise. Unseen samples differ, so a plan has to stay 2 dB within the budget.
NEEDED, WANTED = 10**-0.2, 10**-0.3
# Changed results grow with the root of the noise, so this is half as many as the budget allows.
WANTED_FOR_AGREEMENT = 1 / 4
# A cleverer rounding has to leave at most this share of a plainer one's noise.
MEASURABLY_LESS = 0.9
MOST_SAMPLES = 1024
SURVEY_MULTIPLY_ADDS, FEWEST_SURVEYED = 2e11, 4
# A model of a kernel's time for one weight, in int8 multiply-adds: to read it once, and to use it for one row.
TIME = {"int8": (3, 1), "int8x15": (3, 2), "fp16": (6, 4), "fp32": (12, 4)}


@dataclass(frozen=True)
class Layer:
    name: str
    precision: str
    rounding: str | None  # how int8 levels were chosen
    weights: int
    bytes: int
    error_share: float | None  # of the worst output; None when nothing was measured


@dataclass(frozen=True)
class Outcome:
    layers: tuple[Layer, ...]
    accuracy: Accuracy | None = None  # on the samples that were held back
    at_fault: tuple[str, ...] = ()  # the layers that the budget kept out of int8, the noisiest in int8 first
    unreached: tuple[str, ...] = ()  # those that no sample ran through


def quantize_model(model: ir.Model, calibration: Data | None, budget: Budget) -> Outcome:
    """Changes `model` in place."""
    if calibration is None:
        weights = find_weights(lower(model))
        chosen = {weight: _unmeasured(weight) for weight in worth_rounding(weights)}
        store_weights(model, {weight: option.stored for weight, option in chosen.items()})
        return Outcome(tuple(_layer(weight, chosen.get(weight), None) for weight in weights))

    samples = Samples(calibration, model)
    for _ in progress.track(samples, "Checking the samples"):
        pass
    with progress.working("Compiling for trials"):
        trials = Trials(model)
    search = Search(Judge(trials, budget, bool(Metadata.of(model).decode)), Samples(samples, trials.interface))
    plan, verdict = search.settle()
    store_weights(model, {weight: option.stored for weight, option in plan.items()})

    total = np.atleast_1d(strain_of(plan))
    worst = int(total.argmax())
    shares = {weight: float(option.strain[worst] / (total[worst] or 1)) for weight, option in plan.items()}
    floats = [weight for weight, option in plan.items() if option.stored.levels is None]
    return Outcome(
        tuple(_layer(weight, plan.get(weight), shares.get(weight, 0.0)) for weight in trials.all_weights),
        verdict.accuracy,
        tuple(weight.name for weight in sorted(floats, key=lambda weight: -search.menu[weight][0].strain.max())),
        tuple(weight.name for weight in search.unreached),
    )


class Search:
    """Roundings are fitted to every other sample, and judged on the rest."""

    def __init__(self, judge: Judge, samples: Samples) -> None:
        self.judge, self.trials, samples = judge, judge.trials, samples.spread(MOST_SAMPLES)
        self.fitted = samples.select(range(0, len(samples), 2))
        self.held_back = samples.select(range(1, len(samples), 2)) or self.fitted
        self.seen = self.trials.watch(progress.track(self.fitted, "Calibrating"))
        weights = self.trials.weights
        self.unreached = [w for w in weights if w.matrices and not any(self.seen[b].rows for b in w.matrices)]
        # With nothing held back, nothing may be fitted.
        usable = self.seen if len(samples) > 1 else {}
        self.roundings = {w: dict(roundings(w, usable)) for w in progress.track(weights, "Rounding")}

        work = sum(self.seen[b].rows * m.positions.size for w in weights for b, m in w.matrices.items())
        affordable = int(SURVEY_MULTIPLY_ADDS * len(self.fitted) / (work * 9 * len(weights) or 1))
        self.surveyed = self.held_back.spread(max(affordable, FEWEST_SURVEYED))
        steps = {w: found["nearest"].factors[0] for w, found in self.roundings.items()}
        with progress.working("Finding the noise that the budget allows"):
            self.allowance = judge.allowance(steps, samples.spread(4 * len(self.surveyed)))
        self.menu = {weight: self._options(weight, ["int8"]) for weight in progress.track(weights, "Trying int8")}

    def settle(self) -> tuple[Plan, Verdict]:
        """Noise adds up only roughly, so each plan is run whole, and the next is corrected by what that shows."""
        wanted = WANTED_FOR_AGREEMENT if self.judge.counts_agreement else WANTED
        plan = {weight: options[0] for weight, options in self.menu.items()}
        verdict, strain, holds = self._confirm(plan)
        if not plan or (holds and strain <= wanted and not self.unreached):
            return plan, verdict
        for weight in progress.track(self.menu, "Trying safer precisions"):
            wider = self._options(weight, ["int8x15"] * bool(weight.matrices) + ["fp16", "fp32"])
            self.menu[weight] = wider[:1] if weight in self.unreached else self.menu[weight] + wider
        scale = 1.0 if holds or strain > NEEDED else strain_of(plan).max() / NEEDED / 2
        while True:
            plan = cheapest(self.menu, scale * NEEDED, scale * wanted)
            verdict, strain, holds = self._confirm(plan)
            if (holds and strain <= NEEDED) or not (expected := strain_of(plan).max()):
                return plan, verdict
            # Aim a little under what was missed. One wild result says little about how far to go.
            scale = expected / NEEDED * (max(0.95 * NEEDED / strain, 0.1) if strain > NEEDED else 0.5)

    def _confirm(self, plan: Plan) -> tuple[Verdict, float, bool]:
        """The verdict of the samples held back, and the worse half's strain, and whether both keep the budget."""
        choice = {weight: self.trials.pack(weight, option.stored) for weight, option in plan.items()}
        halves = [progress.track(half, "Checking a plan") for half in (self.held_back, self.fitted)]
        verdicts = [self.judge.measure([choice], half)[0] for half in halves]
        budget = self.judge.budget
        budget = budget if budget.max_drop is None else replace(budget, max_drop=budget.max_drop / 2)
        strain = max(float((verdict.noise / self.allowance).max()) for verdict in verdicts)
        return verdicts[0], strain, not any(budget.failures(verdict.accuracy) for verdict in verdicts)

    def _options(self, weight: Weight, precisions: list[str]) -> list[Option]:
        """The best rounding in each precision, measured with every other weight in fp32."""
        tried = [each for precision in precisions for each in self._versions(weight, precision)]
        verdicts = self.judge.measure([{weight: self.trials.pack(weight, x)} for _, x in tried], self.surveyed)
        best: dict[str, Option] = {}
        for (rounding, stored), verdict in zip(tried, verdicts, strict=True):
            strain, rival = verdict.noise / self.allowance * (stored.precision != "fp32"), best.get(stored.precision)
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
        time = _time(weight, stored.precision, self.seen) / (sum(_time(w, "int8", self.seen) for w in weights) or 1)
        return time + stored.bytes / sum(w.values.size for w in weights)


def _time(weight: Weight, precision: str, seen: Mapping[Buffer, Inputs]) -> float:
    to_read, to_use = TIME[precision]
    return sum(
        m.positions.size * (seen[b].passes * to_read + seen[b].rows * to_use) for b, m in weight.matrices.items()
    )


def _unmeasured(weight: Weight) -> Option:
    """15-bit activations take no bytes, and remove the half of the risk that depends on the data."""
    rounding, stored = next(roundings(weight, {}))
    return Option(replace(stored, precision="int8x15") if weight.matrices else stored, rounding, 0, np.zeros(1))


def _layer(weight: Weight, option: Option | None, share: float | None) -> Layer:
    stored = option.stored if option else StoredWeight(weight.values)
    rounding = option.rounding if option else None
    return Layer(weight.name, stored.precision, rounding, weight.values.size, stored.bytes, share)
