"""The quantizer, from top to bottom."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from deploykit.accuracy import Accuracy, Budget
from deploykit.compiler.lowering import lower
from deploykit.formats import StoredWeight, cost_of, stored_bytes
from deploykit.formats.base import ROWS_PER_PASS
from deploykit.graph.interface import model_interface
from deploykit.graph.metadata import Metadata
from deploykit.machines import Target
from deploykit.quantizer.calibration import Calibration, SampleSplit, input_peaks
from deploykit.quantizer.judge import NoiseJudge
from deploykit.quantizer.options import ENOUGH_BITS, Format, Option, Options, formats_for, typical_error, unmeasured
from deploykit.quantizer.search import CheckedPlan, Plan, Search
from deploykit.quantizer.sizing import library_bytes
from deploykit.quantizer.trials import TrialModel
from deploykit.quantizer.weights import Weight, find_weights, with_weights, worth_rounding
from deploykit.samples import Data, Samples
from deploykit.support import progress


@dataclass(frozen=True)
class ChosenPrecision:
    """Of one weight."""

    name: str
    precision: str
    rounding: str | None  # how integer levels were chosen
    weights: int
    bytes: int
    error_share: float | None  # of the worst output; None when nothing was measured


@dataclass(frozen=True)
class Outcome:
    model: ir.Model
    layers: tuple[ChosenPrecision, ...]
    accuracy: Accuracy | None = None  # on the samples that were held back
    fitted_accuracy: Accuracy | None = None  # on the others
    at_fault: tuple[str, ...] = ()  # the layers that the budget kept in float, the noisiest as integers first
    not_worth_it: tuple[str, ...] = ()  # those that integers would make neither faster nor usefully smaller
    unreached: tuple[str, ...] = ()  # those that no sample ran through
    library_bytes: int | None = None  # measured only under a limit


def quantize_unmeasured(model: ir.Model, target: Target) -> Outcome:
    weights = find_weights(lower(model, fixed_point=target.instructions.fixed_point))
    plan = {weight: unmeasured(weight) for weight in worth_rounding(weights, target) if not weight.is_gain}
    return Outcome(_stored(model, plan), tuple(_chosen(weight, plan.get(weight), None) for weight in weights))


def quantize_model(model: ir.Model, data: Data, budget: Budget, target: Target, most_bytes: int | None) -> Outcome:
    """The fastest model for `target` that keeps the budget or, given `most_bytes`, the most accurate that fits."""
    samples = Samples(data, model_interface(model))
    # Reading a sample checks it, and a bad one should end the work before it starts.
    peaks = np.array([input_peaks(sample) for sample in progress.track(samples, "Checking the samples")])
    trials = TrialModel(model, target, most_bytes is not None)
    trials.expect({weight: _likely_kernels(weight, target) for weight in trials.weights})
    split = SampleSplit.of(Samples(samples, trials.interface), peaks, trials)
    options = Options(trials.weights, Calibration.run(split, trials), target, most_bytes is not None)
    search = Search(trials, NoiseJudge(trials, split, budget, bool(Metadata.of(model).decode)), options)
    if most_bytes is None:
        found, fit = search.fastest_within_budget(), None
    else:
        found, fit = search.most_accurate_within(
            most_bytes, target.instructions, lambda plan, compact: library_bytes(_stored(model, plan, compact), target)
        )

    floats = [weight for weight, option in found.plan.items() if option.stored.levels is None and not weight.is_gain]
    not_worth_it = [weight for weight in floats if options.cheapest(weight).stored.levels is None]
    at_fault = sorted((w for w in floats if w not in not_worth_it), key=search.first_noise_share, reverse=True)
    shares = _error_shares(search, found)
    return Outcome(
        model=_stored(model, found.plan, bool(fit and fit.compact_code)),
        layers=tuple(_chosen(w, found.plan.get(w), shares.get(w, 0.0)) for w in trials.all_weights),
        accuracy=found.check.accuracy,
        fitted_accuracy=found.check.fitted_accuracy,
        at_fault=tuple(weight.name for weight in at_fault),
        not_worth_it=tuple(weight.name for weight in not_worth_it),
        unreached=tuple(weight.name for weight in search.unreached),
        library_bytes=fit.bytes if fit else None,
    )


def _likely_kernels(weight: Weight, target: Target) -> list[str]:
    """A guess at the first plan's, from before the samples have run. It only saves compiling a second time."""

    def cycles(format: Format, rows: int) -> tuple[bool, float, float]:
        time = sum(cost_of(format.name, matrix, target, 1, rows) for matrix in weight.matrices.values())
        return format.bits != ENOUGH_BITS, time, typical_error(format)

    return [min(formats_for(weight), key=partial(cycles, rows=rows)).trial_kernel for rows in (1, ROWS_PER_PASS)]


def _stored(model: ir.Model, plan: Plan, compact_code: bool = False) -> ir.Model:
    model = with_weights(model, {weight: option.stored for weight, option in plan.items()})
    Metadata.update(model, compact_code=compact_code)
    return model


def _error_shares(search: Search, found: CheckedPlan) -> dict[Weight, float]:
    """Each weight's share of the part of the noise that is nearest to its bar."""
    noise = {weight: search.noise_share(weight, option) for weight, option in found.plan.items()}
    together = np.atleast_1d(sum(noise.values()))
    return {weight: float(each[together.argmax()] / (together.max() or 1)) for weight, each in noise.items()}


def _chosen(weight: Weight, option: Option | None, share: float | None) -> ChosenPrecision:
    stored = option.stored if option else StoredWeight(weight.values)
    rounding = option.rounding if option else None
    return ChosenPrecision(weight.name, stored.precision, rounding, weight.values.size, stored_bytes(stored), share)
