"""Hold an artifact's results against its fp32 model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from deploykit import progress
from deploykit.accuracy import Accuracy, Budget, Comparison, Metric
from deploykit.accuracy.budget import DEFAULT_SNR
from deploykit.commands.artifacts import Artifact
from deploykit.errors import DeploykitError
from deploykit.frontends import normalize
from deploykit.graph.files import load_model
from deploykit.graph.reference import Reference
from deploykit.harness.drift import Drift, drift_of
from deploykit.harness.layers import LayerAccuracy, add_probes, layers_of
from deploykit.harness.provenance import Place
from deploykit.harness.verify_bundle import Kept
from deploykit.machines import Target
from deploykit.samples import Data, Interface, Samples

LAYER_SAMPLES, LAYER_BYTES = 16, 1 << 26


@dataclass(frozen=True)
class Verification:
    passed: bool
    failures: tuple[str, ...]
    budget: str
    min_snr: float | None
    min_agreement: float | None
    artifact: Path
    target: str
    place: Place
    data: str
    random: bool
    accuracy: Accuracy
    drift: tuple[Drift, ...]
    layers: tuple[LayerAccuracy, ...] | None
    first_bad_layer: str | None  # the first under the budget's SNR
    notes: tuple[str, ...]


def verify(
    artifact: str | Path | None = None,
    data: Data | None = None,
    *,
    device: str | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    metric: str | Metric | None = None,
    max_drop: float | None = None,
    layers: bool = False,
    reference: str | Path | None = None,
) -> Verification:
    """Compare the results of the artifact's own program with ONNX Runtime's on the fp32 model.

    The budget is the one that the artifact was built to, unless one is stated. A miss does not raise: read `passed`.
    """
    chosen = Artifact.at(artifact)
    kept, target = Kept(chosen.folder), chosen.manifest.target
    if layers and target.npu:
        raise DeploykitError("--layers would change which layers the NPU takes. Use it on a CPU target's artifact.")
    budget = _budget(kept.budget, bool(target.npu), min_snr, min_agreement, metric, max_drop)
    fp32 = kept.fp32_model() if reference is None else normalize(load_model(reference))
    samples, called = chosen.samples(data)
    _check_same_interface(fp32, samples.interface, reference or kept.folder)
    expected = kept.results if data is None and reference is None else Reference(fp32).result_of

    comparison = budget.comparison(kept.notes.decoder, samples.interface)
    with chosen.program(device) as program:
        with program.results(samples, "Verifying") as results:
            for sample, got in results:
                comparison.add(expected(sample), got, sample)
        place = program.device.place
    accuracy = comparison.result()
    failures = tuple(budget.failures(accuracy))
    by_layer = compare_layers(chosen, fp32, samples, target, device) if layers else None
    bar = DEFAULT_SNR if budget.min_snr is None else budget.min_snr
    notes = [*budget.warnings(accuracy), *(kept.cautions() if data is None else ())]
    if failures:
        notes += _what_to_try_on_the_board(chosen.manifest.npu) if place.kind == "board" else []
        notes.append(_what_to_try(kept, accuracy, budget, bool(target.npu)))
    return Verification(
        passed=not failures,
        failures=failures,
        budget=budget.describe(accuracy),
        min_snr=budget.min_snr,
        min_agreement=budget.min_agreement,
        artifact=chosen.folder,
        target=target.name,
        place=place,
        data=called,
        random=data is None and kept.notes.origin == "random",
        accuracy=accuracy,
        drift=tuple(drift_of(comparison, samples.interface)),
        layers=by_layer,
        first_bad_layer=next((layer.name for layer in by_layer or () if layer.snr < bar), None),
        notes=tuple(notes),
    )


def _budget(
    built_to: Budget,
    npu: bool,
    min_snr: float | None,
    min_agreement: float | None,
    metric: str | Metric | None,
    max_drop: float | None,
) -> Budget:
    if metric is not None and max_drop is None and built_to.metric is not None:
        return replace(built_to, metric=metric)
    if any(option is not None for option in (min_snr, min_agreement, metric, max_drop)):
        return Budget.stated(min_snr, min_agreement, metric, max_drop)
    if built_to.metric is not None:
        raise DeploykitError(
            f"the artifact's budget uses the metric {built_to.metric}, and deploykit runs no code that an artifact "
            "names. Give it again with --metric, or state another budget with --min-snr."
        )
    # The NPU computes in fp16 at best.
    return Budget() if npu and built_to == Budget.recorded(None) else built_to


def _what_to_try_on_the_board(npu: dict[str, Any] | None) -> list[str]:
    from deploykit.npu.offload import board_advice  # it loads the compiler, which a pass does not need

    advice = board_advice(npu) if npu else None
    return [advice] if advice else []


def _what_to_try(kept: Kept, accuracy: Accuracy, budget: Budget, npu: bool) -> str:
    if npu:
        return "Try compiling the fp32 model, which the NPU runs in fp16, or try a CPU target."
    if not kept.is_quantized:
        return (
            "The model is not quantized. Try `deploykit verify --layers` to find the layer that leaves the reference."
        )
    if budget != kept.budget and not replace(kept.budget, labels=False).failures(accuracy):
        return "The model keeps the budget that it was quantized for. Try quantizing it again with this one."
    worst = min(accuracy.outputs, key=lambda output: output.snr or 0).worst_sample
    tighter = "--min-snr" if budget.min_snr is not None and accuracy.snr is not None else "--min-agreement"
    return (
        f"Try quantizing again with more calibration samples like {f'sample {worst}' if worst else 'these'}. "
        f"Or quantize with a higher {'--max-size' if budget.lowered else tighter}, and give this budget to verify. "
        "`deploykit verify --layers` shows where the error starts."
    )


def _check_same_interface(model: ir.Model, interface: Interface, source: str | Path) -> None:
    theirs, ours = (sorted(tensor.name for tensor in i.inputs + i.outputs) for i in (Interface.of(model), interface))
    if theirs != ours:
        raise DeploykitError(
            f"{source} is not this artifact's model: it has the tensors {theirs}, and the artifact {ours}. "
            "Give --reference the file that `export` wrote."
        )


def compare_layers(
    chosen: Artifact, fp32: ir.Model, samples: Samples, target: Target, device: str | None
) -> tuple[LayerAccuracy, ...]:
    fp32, compiled = fp32.clone(), Kept(chosen.folder).compiled_model()
    probes, comparison = add_probes(fp32, compiled), Comparison()
    expected = Reference(fp32).result_of
    with (
        progress.working("Compiling with each layer as an output"),
        chosen.rebuilt(compiled, target) as probed,
        probed.program(device) as program,
        program.results(probed.samples(samples.spread(LAYER_SAMPLES))[0], "Comparing layers") as results,
    ):
        for sample, got in results:
            if comparison.bytes < LAYER_BYTES:
                comparison.add(expected(sample), got, sample)
    return layers_of(probes, {output.name: output.snr for output in comparison.result().outputs})
