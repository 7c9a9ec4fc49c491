"""Round a model's weights to the fastest precisions that keep a budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.accuracy import Accuracy, Budget, Metric
from deploykit.errors import CheckFailed, DeploykitError
from deploykit.formats import FORMATS
from deploykit.frontends import naming, normalize, read_model
from deploykit.graph.files import check_replaceable, save_model
from deploykit.graph.metadata import Metadata
from deploykit.machines import Target, find_target
from deploykit.quantizer import ChosenPrecision, Outcome, quantize_model, quantize_unmeasured
from deploykit.recipe.defaults import exported_model
from deploykit.samples import Data
from deploykit.support.files import file_hash, seen_from
from deploykit.support.units import counted, listed, parse_size, percent, size

FEWEST_JUDGED = 4


@dataclass(frozen=True)
class Quantized:
    path: Path
    source: Path
    bytes: int
    source_bytes: int
    budget: str | None  # in words; None, like `accuracy`, when there were no samples
    accuracy: Accuracy | None  # on this machine, on the calibration samples that were held back from the fit
    layers: tuple[ChosenPrecision, ...]
    notes: tuple[str, ...]
    target: str  # that the precisions were priced for
    library_bytes: int | None  # for that target; measured only with `max_size`
    failures: tuple[str, ...] = ()  # of the default budget, by the best model that fits in `max_size`
    would_keep: str | None = None  # then, the options for a budget that it does keep


def quantize(
    model: str | Path | None = None,
    output: str | Path | None = None,
    *,
    calibration: Data | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    metric: str | Metric | None = None,
    max_drop: float | None = None,
    target: str | Path | Target = "host",
    max_size: str | int | None = None,
) -> Quantized:
    """Quantize an fp32 ONNX file; with no `model`, the one that `export` left in build/.

    The result goes in `output`, or else beside the model as NAME_int8.onnx. `calibration` defaults to the recipe's.
    The default budget is 25 dB on float outputs and 98% agreement on integer ones.
    The result is the fastest on `target` that keeps the budget, and still compiles for any other target.
    With `max_size`, it is the most accurate one whose library for `target` is no larger. If that one misses the
    default budget, it is still written: read `failures`.
    """
    budget = Budget.stated(min_snr, min_agreement, metric, max_drop)
    budget.loaded_metric()  # refuses one that does not load
    stated = any(bar is not None for bar in (min_snr, min_agreement, metric))
    target = target if isinstance(target, Target) else find_target(target)
    most_bytes = check_max_size(max_size, target)
    source = exported_model() if model is None else Path(model)
    notes: list[str] = []
    graph = read_model(source, note=notes.append)
    path = Path(output or source.with_name(f"{source.stem}_int8.onnx"))
    if Metadata.of(graph).quantization is not None:
        raise DeploykitError(f"{source} is already quantized. Give the fp32 model that it came from.")
    if path.exists() and path.samefile(source):
        raise DeploykitError(f"{path} is the fp32 model, which `verify` needs later. Choose another -o.")
    check_replaceable(path)

    with naming(str(source)):
        graph = normalize(graph)
    data = {key: source.parent / place for key, place in Metadata.of(graph).data.items()}
    if isinstance(calibration, str | Path):
        data["calibration"] = Path(calibration)
    calibration = data.get("calibration") if calibration is None else calibration
    if calibration is not None:
        outcome = quantize_model(graph, calibration, budget, target, most_bytes)
    elif stated or most_bytes:
        needy = "a budget" if stated else "--max-size"
        raise DeploykitError(f"{needy} needs samples to be measured on. Give them with --calibration.")
    else:
        outcome = quantize_unmeasured(graph, target)
    accuracy, halves = outcome.accuracy, [each for each in (outcome.accuracy, outcome.fitted_accuracy) if each]
    failures = next((tuple(missed) for half in halves if (missed := budget.failures(half))), ())
    would_keep = budget.options_kept_by(halves) if failures else None
    _check_size(outcome, most_bytes, target)
    if failures and not most_bytes:
        raise CheckFailed(f"no choice of precisions keeps the budget: {failures[0]}. State a looser one.")
    if failures and stated:
        raise CheckFailed(_missed_budget(failures, would_keep))

    _save(outcome, path, source, data, budget)
    notes += _notes(outcome, budget, target)
    if failures:
        notes.append(f"Expect `verify` to fail: {_missed_budget(failures, would_keep)}")
    return Quantized(
        path=path,
        source=source,
        bytes=path.stat().st_size,
        source_bytes=source.stat().st_size,
        budget=budget.describe(accuracy) if accuracy else None,
        accuracy=accuracy,
        layers=outcome.layers,
        notes=tuple(notes),
        target=target.name,
        library_bytes=outcome.library_bytes,
        failures=failures,
        would_keep=would_keep,
    )


def check_max_size(max_size: str | int | None, target: Target) -> int | None:
    if max_size is not None and target.npu:
        raise DeploykitError(f"--max-size is for CPU targets: {target.name}'s toolkit decides the size of its models.")
    return None if max_size is None else parse_size(max_size, "--max-size")


def _save(outcome: Outcome, path: Path, source: Path, data: dict[str, Path], budget: Budget) -> None:
    """With what `verify` needs to find the fp32 model and the samples, and to judge it."""
    accuracy = outcome.accuracy
    measured = accuracy and {"samples": accuracy.samples, "snr": accuracy.snr, "agreement": accuracy.agreement}
    Metadata.update(
        outcome.model,
        data={key: seen_from(path, place) for key, place in data.items()},
        source=seen_from(path, source),
        source_sha256=file_hash(source),
        quantization={"budget": budget.record(), "measured": measured},
    )
    save_model(outcome.model, path)


def _check_size(outcome: Outcome, most_bytes: int | None, target: Target) -> None:
    if most_bytes and (least := outcome.library_bytes or 0) > most_bytes:
        raise CheckFailed(
            f"the model does not fit in {size(most_bytes)}: its smallest library for {target.name} takes "
            f"{least:,} bytes, code included. Raise --max-size to that, or train a smaller model."
        )


def _missed_budget(failures: Sequence[str], would_keep: str | None) -> str:
    way_out = f"if your task can bear it, state the budget that it keeps: {would_keep}"
    return (
        f"the best model that fits misses the budget: {failures[0]}. "
        f"Raise --max-size or, {way_out if would_keep else 'since it keeps no budget at all, train a smaller model'}."
    )


def _notes(outcome: Outcome, budget: Budget, target: Target) -> Iterator[str]:
    total = sum(layer.weights for layer in outcome.layers)
    in_int8 = sum(layer.weights for layer in outcome.layers if FORMATS[layer.precision].bits <= 8)
    if outcome.library_bytes is None and outcome.at_fault and 2 * in_int8 < total:
        yield (
            f"The budget leaves only {percent(in_int8 / total)} of the weights in int8. At fault, the worst first: "
            f"{listed(outcome.at_fault)}. A looser budget gives a smaller, faster model."
        )
    elif outcome.not_worth_it and 2 * in_int8 < total:
        yield (
            f"On {target.name}, int8 would make {listed(outcome.not_worth_it)} neither faster nor usefully smaller, "
            "so it is not used there. --max-size takes it all the same."
        )
    elif not in_int8 and outcome.library_bytes is None:
        yield "Nothing was quantized: the model has no constant weight matrix that the int8 kernels take."
    if Metadata.of(outcome.model).compact_code:
        yield "To leave more of --max-size for the weights, layers take one frame at a time: less code, but slower."
    if outcome.unreached:
        yield f"No calibration sample ran through {listed(outcome.unreached)}, so accuracy there is unchecked."
    if outcome.accuracy is None:
        yield "Accuracy is unchecked: there were no calibration samples. Give some with --calibration."
        return
    yield from budget.warnings(outcome.accuracy)
    judged, enough = outcome.accuracy.samples, FEWEST_JUDGED
    if Metadata.of(outcome.model).decode and budget.min_agreement is not None:
        enough = max(enough, round(0.5 / max(1 - budget.min_agreement, 1e-3)))
    if judged < enough:
        yield (
            f"Accuracy was judged on only {counted(judged, 'sample')}, too few to rely on. "
            f"Give at least {2 * enough} calibration samples: half are held back to judge with."
        )
