"""Every stage in turn, for one target or several, and a report."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deploykit import __version__, progress
from deploykit.accuracy import Budget, Metric
from deploykit.artifact.replacing import is_replaceable
from deploykit.commands.artifacts import Artifact
from deploykit.commands.bench import Benchmark, Speed, check_seconds, measure
from deploykit.commands.compile import compile
from deploykit.commands.export import export
from deploykit.commands.quantize import Quantized, quantize
from deploykit.commands.verify import Verification, compare_layers, verify
from deploykit.errors import DeploykitError
from deploykit.files import atomic_file, atomic_folder
from deploykit.harness import report
from deploykit.harness.devices import check_device
from deploykit.harness.layers import Layer
from deploykit.harness.verify_bundle import CAUTIONS, Kept
from deploykit.machines import Target, find_target
from deploykit.recipe import find_recipe
from deploykit.recipe.defaults import BUILD, EXPORTED, QUANTIZED, RECIPE


@dataclass(frozen=True)
class TargetBuild:
    target: str
    description: str
    artifact: Path
    verification: Verification
    benchmark: Benchmark
    npu: dict[str, Any] | None


@dataclass(frozen=True)
class Build:
    deploykit: str  # its version
    passed: bool
    name: str
    source: str
    model: Path
    model_bytes: int
    quantized: Quantized | None
    targets: tuple[TargetBuild, ...]
    layers: tuple[Layer, ...]  # of a host build, which is quick to run and has the same integer sums
    report: Path
    notes: tuple[str, ...]


def build(
    source: str | Path | None = None,
    output: str | Path | None = None,
    *,
    target: str | Path | Sequence[str | Path] = "host",
    calibration: str | Path | None = None,
    data: str | Path | None = None,
    name: str | None = None,
    threads: int = 1,
    fp32: bool = False,
    device: str | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    metric: str | Metric | None = None,
    max_drop: float | None = None,
    seconds: float = 1.0,
    npu_int16: bool = False,
    npu_plain_ops: bool = False,
) -> Build:
    """Export, quantize, compile, verify and time a model. A missed budget does not raise: read `passed`.

    `calibration` and `data` take the place of the recipe's calibration and evaluation samples.
    """
    given = {key: path for key, path in (("calibration", calibration), ("evaluation", data)) if path}
    recipe, folder, targets = find_recipe(source, data=given), Path(output or BUILD), _targets(target)
    budget: dict[str, Any] = {
        "min_snr": min_snr,
        "min_agreement": min_agreement,
        "metric": metric,
        "max_drop": max_drop,
    }
    Budget.stated(**budget).comparison()
    check_seconds(seconds)
    for each in targets:
        check_device(each, device)
    data, name = recipe.data.evaluation or recipe.data.calibration, name or EXPORTED.stem

    # The artifacts and their report appear together, at the end.
    with ExitStack() as outputs:
        as_html = outputs.enter_context(atomic_file(folder / report.HTML, report.is_report))
        as_json = outputs.enter_context(atomic_file(folder / report.JSON, report.is_report))
        drafts = {each: outputs.enter_context(atomic_folder(folder / each.name, is_replaceable)) for each in targets}

        with progress.working("Exporting"):
            exported = export(source, folder / EXPORTED.name, data=given)
        notes, model, quantized = list(exported.notes), exported.path, None
        if not fp32:
            model = folder / QUANTIZED.name
            quantized = quantize(exported.path, model, calibration=recipe.data.calibration, **budget)
            notes += quantized.notes
        if data and not recipe.data.evaluation:
            notes.append(f"{CAUTIONS['calibration']} Name unseen ones as `evaluation` under [data].")

        built: dict[Target, TargetBuild] = {}
        # The host goes first: its speed also stands in for any target that cannot be timed here.
        for each in progress.track(sorted(targets, key=lambda each: each.name != "host"), "Building targets"):
            compile(
                model,
                drafts[each],
                target=each,
                name=name,
                threads=threads,
                npu_int16=npu_int16,
                npu_plain_ops=npu_plain_ops,
            )
            artifact, final = Artifact.at(drafts[each]), folder / each.name
            verification = replace(verify(artifact.folder, data, device=device, **budget), artifact=final)
            benchmark = measure(artifact, data, device, seconds, profile=True, on_host=_on_host(built.values()))
            benchmark, npu = replace(benchmark, artifact=final), artifact.manifest.npu
            built[each] = TargetBuild(each.name, each.description, final, verification, benchmark, npu)
            notes += verification.notes

        layers: tuple[Layer, ...] = ()
        if not all(each.npu for each in targets):
            try:
                samples, _ = artifact.samples(data)
                layers = compare_layers(artifact, Kept(artifact.folder).fp32_model(), samples, "host", None)
            except DeploykitError as error:  # the verdict does not rest on it
                notes.append(f"Accuracy by layer was not measured: {error}")

        result = Build(
            deploykit=__version__,
            passed=all(each.verification.passed for each in built.values()),
            name=name,
            source=str(source or RECIPE),
            model=exported.path,
            model_bytes=exported.path.stat().st_size,
            quantized=quantized,
            targets=tuple(built[each] for each in targets),
            layers=layers,
            report=folder / report.HTML,
            notes=tuple(dict.fromkeys(notes)),
        )
        report.write(result, as_json, as_html)
    return result


def _targets(given: str | Path | Sequence[str | Path]) -> list[Target]:
    words = [given] if isinstance(given, str | Path) else given
    names = [name for word in words for name in ([word] if Path(word).is_file() else str(word).split(","))]
    targets = list(dict.fromkeys(find_target(name) for name in names or ["host"]))
    if len({target.name.lower() for target in targets}) < len(targets):
        raise DeploykitError("two different targets have the same name, and so the same folder. Rename one's file.")
    return targets


def _on_host(built: Iterable[TargetBuild]) -> Speed | None:
    for each in built:
        speed = each.benchmark.speed
        if speed and speed.place.kind == "host" and (speed.host_build or each.target == "host"):
            return speed
    return None
