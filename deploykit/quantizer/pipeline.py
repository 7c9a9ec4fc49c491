"""The quantizer, from top to bottom."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from deploykit import progress
from deploykit.accuracy import Accuracy, Budget
from deploykit.compiler.lowering import lower
from deploykit.formats import StoredWeight
from deploykit.metadata import Metadata
from deploykit.quantizer.judge import Judge
from deploykit.quantizer.plans import Option, strain_of
from deploykit.quantizer.rounding import roundings
from deploykit.quantizer.search import Search
from deploykit.quantizer.trials import Trials
from deploykit.quantizer.weights import Weight, find_weights, store_weights, worth_rounding
from deploykit.samples import Data, Samples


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
        pass  # reading a sample checks it, and a bad one should end the work before it starts
    with progress.working("Compiling for trials"):
        trials = Trials(model)
    search = Search(Judge(trials, budget, bool(Metadata.of(model).decode)), Samples(samples, trials.interface))
    plan, accuracy = search.settle()
    store_weights(model, {weight: option.stored for weight, option in plan.items()})

    total = np.atleast_1d(strain_of(plan))
    worst = int(total.argmax())
    shares = {weight: float(option.strain[worst] / (total[worst] or 1)) for weight, option in plan.items()}
    floats = [weight for weight, option in plan.items() if option.stored.levels is None]
    floats.sort(key=lambda weight: -search.menu[weight][0].strain.max())
    return Outcome(
        tuple(_layer(weight, plan.get(weight), shares.get(weight, 0.0)) for weight in trials.all_weights),
        accuracy,
        tuple(weight.name for weight in floats),
        tuple(weight.name for weight in search.unreached),
    )


def _unmeasured(weight: Weight) -> Option:
    """15-bit activations take no bytes, and remove the half of the risk that depends on the data."""
    rounding, stored = next(roundings(weight, {}))
    return Option(replace(stored, precision="int8x15") if weight.matrices else stored, rounding, 0, np.zeros(1))


def _layer(weight: Weight, option: Option | None, share: float | None) -> Layer:
    stored = option.stored if option else StoredWeight(weight.values)
    rounding = option.rounding if option else None
    return Layer(weight.name, stored.precision, rounding, weight.values.size, stored.bytes, share)
