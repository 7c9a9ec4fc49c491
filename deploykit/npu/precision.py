"""Choose each region's precision, by running the whole model with the simulator in the NPU's place."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from deploykit import progress
from deploykit.accuracy import Budget
from deploykit.errors import DeploykitError
from deploykit.graph.reference import Reference
from deploykit.metadata import Metadata
from deploykit.npu.bridge import Answerer
from deploykit.npu.partition import Region
from deploykit.npu.simulator import answerer
from deploykit.npu.toolkit import Built, Call, Toolkit, shapes, start_toolkit
from deploykit.samples import Arrays, Sample, Samples

KEPT_CALLS = 64  # of each region, for the toolkit to find its ranges in
# How much louder than any sample an input may get. int16 has bits to spare for that.
HEADROOM = {"int8": 1, "int16": 4}
JUDGED_CALLS = 1000  # about this many simulated calls judge a candidate, on each half of the samples
# Unseen samples must keep the budget too, so these are held to more: in dB, and as a share of the allowed misses.
SNR_MARGIN, MISSES_ALLOWED = 3.0, 0.25

# Runs the model's driver on samples, with one answerer for each region.
Rehearsal = Callable[[Sequence[Answerer], Samples], Iterator[tuple[Sample, Arrays]]]


@dataclass(frozen=True)
class Choice:
    precision: str
    built: Built
    calibration: list[Call]
    answerer: Answerer


def build_region(toolkit: Toolkit, region: Region, precision: str, calibration: list[Call]) -> Choice:
    built = toolkit.build(region.model, precision, calibration, f"the region of {region.names[0]!r}")
    return Choice(precision, built, calibration, answerer(toolkit, built))


class _Recorder:
    """Answers a region in fp32, and keeps an even sample of its calls and the loudest one for each input."""

    def __init__(self, region: Region) -> None:
        graph = region.model.graph
        self._reference, self._random = Reference(region.model), random.Random(0)
        self.answerer = Answerer(shapes(graph.inputs), shapes(graph.outputs), self._run)
        self.count, self._calls, self._loudest = 0, list[Call](), dict[int, tuple[float, Call]]()

    def calibration(self, headroom: int) -> list[Call]:
        return self._calls + [[headroom * x for x in call] for _, call in self._loudest.values()]

    def _run(self, call: Call) -> list[np.ndarray]:
        self.count += 1
        if len(self._calls) < KEPT_CALLS:
            self._calls.append(call)
        elif (place := self._random.randrange(self.count)) < KEPT_CALLS:
            self._calls[place] = call
        for index, peak in enumerate(float(np.abs(x).max()) for x in call):
            if index not in self._loudest or peak > self._loudest[index][0]:
                self._loudest[index] = peak, call
        return list(self._reference.run({f"in{index}": x for index, x in enumerate(call)}).values())


def lower_precisions(
    toolkit: Toolkit,
    regions: Sequence[Region],
    precisions: Sequence[str],
    model: ir.Model,
    samples: Samples,
    budget: Budget,
    rehearse: Rehearsal,
) -> list[Choice]:
    """Largest region first, try the precisions in order, and keep the first with which the fp32 `model`'s budget holds.

    Ranges come from half of the samples. The budget must hold on the other half, and then on those too.
    """
    fitted, held_back = (samples.select(range(start, len(samples), 2)) for start in (0, 1))
    recorders = [_Recorder(region) for region in regions]
    for _ in rehearse([recorder.answerer for recorder in recorders], fitted):
        pass
    count = max(2, JUDGED_CALLS * len(fitted) // max(1, sum(recorder.count for recorder in recorders)))
    reference, strict = Reference(model), _with_margin(budget)

    def holds(choices: list[Choice], judged: Samples) -> bool:
        comparison = strict.comparison(bool(Metadata.of(model).decode), judged.interface)
        for sample, got in rehearse([choice.answerer for choice in choices], judged.spread(count)):
            comparison.add(reference.run_sample(sample.arrays), got, sample)
        return not strict.failures(comparison.result())

    choices = [build_region(toolkit, region, "fp16", []) for region in regions]
    reached = [index for index, recorder in enumerate(recorders) if recorder.count]
    with ExitStack() as kept:
        for index in progress.track(sorted(reached, key=lambda index: -regions[index].work), "Trying precisions"):
            for precision in precisions:
                calibration = recorders[index].calibration(HEADROOM[precision])
                # Quantizing can bring the toolkit down, so each candidate gets its own, and that only rules it out.
                with ExitStack() as process:
                    own = process.enter_context(start_toolkit(toolkit.platform))
                    try:
                        candidate = build_region(own, regions[index], precision, calibration)
                    except DeploykitError:
                        continue
                    # The toolkit leaves a GRU in fp16 without a word, and only adds conversions around it.
                    takes_effect = all(layer.dtype != "FLOAT16" for layer in candidate.built.layers)
                    trial = [*choices[:index], candidate, *choices[index + 1 :]]
                    if takes_effect and holds(trial, held_back) and holds(trial, fitted):
                        choices = trial
                        kept.push(process.pop_all())
                        break
    return choices


def _with_margin(budget: Budget) -> Budget:
    snr, agreement = budget.min_snr, budget.min_agreement
    return replace(
        budget,
        min_snr=None if snr is None else snr + SNR_MARGIN,
        min_agreement=None if agreement is None else 1 - (1 - agreement) * MISSES_ALLOWED,
    )
