"""Hold a graph to the results that `record` saw the user's own model give."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from deploykit.frontends.check.judge import QUANTIZED_TOLERANCE, Judge, Trial, tolerance_of
from deploykit.frontends.check.original import Original
from deploykit.graph.metadata import SourceCheck
from deploykit.samples import Arrays, Sample, Samples
from deploykit.support import progress

MOST_SAMPLES = 1024
# In half precision, near ties turn in up to this share of the samples.
_TURNED_IN_LOW_PRECISION = 0.1
_ENOUGH_FAULTS = 8


@dataclass(frozen=True)
class Recorded:
    samples: int = 0  # that held results of this model
    fault: str | None = None


def compare_with_recordings(model: ir.Model, exported: SourceCheck, sets: Iterable[Samples]) -> Recorded:
    """With the first of the sets that holds results. `model` has no decoding loop."""
    sets = sets if exported.gives_recorded_results else ()
    compared = (_compared(model, exported, samples.spread(MOST_SAMPLES)) for samples in sets)
    return next((recorded for recorded in compared if recorded.samples), Recorded())


def _compared(model: ir.Model, exported: SourceCheck, samples: Samples) -> Recorded:
    def run(arrays: Arrays) -> Arrays:
        reference = judge.reference
        return reference.run_sample({tensor.name: arrays[tensor.name] for tensor in reference.interface.inputs})

    # The model that was recorded is gone, so the graph shows what rounding does.
    judge, usual_tolerance = Judge(model, Original(lambda: run), 0), tolerance_of(model)
    count, faults, excused = 0, list[str](), 0.0
    for sample in progress.track(samples, "Comparing with the recording"):
        if not sample.recorded or not _is_of_this_model(sample, exported):
            continue
        if not (recorded := sample.recorded.like(got := run(sample.arrays))):
            continue
        count += 1
        judge.tolerance = QUANTIZED_TOLERANCE if sample.recorded.low_precision else usual_tolerance
        excused += _TURNED_IN_LOW_PRECISION * sample.recorded.low_precision
        if fault := judge.fault(Trial("", [sample.arrays]), [{name: got[name] for name in recorded}], [recorded]):
            faults.append(_explained(sample, fault.output, judge.reference.interface.stacks_calls))
        if len(faults) > excused + _ENOUGH_FAULTS:
            break
    return Recorded(count, faults[0] if len(faults) > excused else None)


def _is_of_this_model(sample: Sample, exported: SourceCheck) -> bool:
    assert sample.recorded
    if exported.is_looped and not sample.recorded.layout.stream:
        return False
    same_method = exported.method is None or sample.recorded.method in (exported.method, "run")
    return same_method and not sample.recorded.contradicts(exported.fixed)


def _explained(sample: Sample, output: str, has_state: bool) -> str:
    """It may be stored with the model, so it holds no figure that came from the sample."""
    assert sample.recorded
    reset = ", with its state as it was when each stream began" if has_state or sample.recorded.kept_state else ""
    advice = f"Export the checkpoint that was recorded{reset}, or record this one"
    if has_state and not sample.recorded.layout.stream:
        advice = f"`record` saw no state change. If one does, keep it in a plain attribute. {advice}"
    return f"the fp32 model does not give the {output!r} that was recorded for sample {sample.name}. {advice}"
