"""Every stage in turn, for one target or several, and a report."""

from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from deploykit import __version__, progress
from deploykit.accuracy import Budget, Metric
from deploykit.artifact.fitting import ram_limit
from deploykit.artifact.replacing import is_replaceable
from deploykit.commands.artifacts import Artifact
from deploykit.commands.bench import Benchmark, Speed, check_seconds, measure
from deploykit.commands.compile import compile
from deploykit.commands.export import export, recipe_of
from deploykit.commands.quantize import Quantized, check_max_size, quantize
from deploykit.commands.verify import Verification, compare_layers, verify
from deploykit.errors import DeploykitError
from deploykit.files import atomic_file, atomic_folder
from deploykit.harness import report
from deploykit.harness.devices import can_run, check_device
from deploykit.harness.layers import LayerAccuracy
from deploykit.harness.verify_bundle import CAUTIONS, Kept
from deploykit.machines import Target, find_target
from deploykit.recipe.defaults import BUILD, EXPORTED, QUANTIZED, RECIPE
from deploykit.samples import Data, save_data, saving_samples

SAMPLES = "samples"
ENOUGH_CALIBRATION = 2048  # twice what the quantizer uses at most


@dataclass(frozen=True)
class TargetBuild:
    target: str
    description: str
    artifact: Path
    verification: Verification
    benchmark: Benchmark
    npu: dict[str, Any] | None
    quantized: Quantized | None  # for this target
    fp32: Benchmark | None  # the model before it was quantized, on the same target

    @property
    def precision(self) -> str:
        """Those of its weights, the commonest first."""
        counts = Counter[str]()
        for layer in self.quantized.layers if self.quantized else ():
            counts[layer.precision] += layer.weights
        return "+".join(name for name, count in counts.most_common() if 20 * count >= counts.total()) or "fp32"


@dataclass(frozen=True)
class Build:
    deploykit: str  # its version
    passed: bool
    name: str
    source: str
    model: Path
    model_bytes: int
    quantized: Quantized | None  # for the first target
    targets: tuple[TargetBuild, ...]
    layers: tuple[LayerAccuracy, ...]  # of a host build, which is quick to run and has the same integer sums
    report: Path
    notes: tuple[str, ...]


def build(
    source: Any = None,
    output: str | Path | None = None,
    *,
    target: str | Path | Sequence[str | Path] = "host",
    calibration: Data | None = None,
    data: Data | None = None,
    name: str | None = None,
    threads: int = 1,
    max_ram: str | int | None = None,
    fp32: bool = False,
    device: str | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    metric: str | Metric | None = None,
    max_drop: float | None = None,
    max_size: str | int | None = None,
    seconds: float = 1.0,
    npu_int16: bool = False,
    npu_plain_ops: bool = False,
    **keys: Any,
) -> Build:
    """Export, quantize, compile, verify and time a model. A missed budget does not raise: read `passed`.

    `source` and `keys` are as for `export`: a file or a live module, and the recipe's keys, such as `limit`.
    `calibration` and `data` take the place of the recipe's calibration and evaluation samples. Those that come from
    Python, such as a DataLoader's, are saved under `output`, where later commands find them.
    """
    folder, targets = Path(output or BUILD), _targets(target)
    budget: dict[str, Any] = {
        "min_snr": min_snr,
        "min_agreement": min_agreement,
        "metric": metric,
        "max_drop": max_drop,
    }
    Budget.stated(**budget).loaded_metric()
    if fp32 and max_size is not None:
        raise DeploykitError("--max-size chooses precisions, which --fp32 forbids. Give one of the two.")
    check_seconds(seconds)
    for each in targets:
        ram_limit(max_ram, each)
        if can_run(each, device):
            check_device(each, device)
        check_max_size(max_size, each)
    sets = {"calibration": calibration, "evaluation": data}
    given = {key: _on_disk(each, folder / SAMPLES / key) for key, each in sets.items() if each is not None}
    recipe = recipe_of(source, data=given, **{key: value for key, value in keys.items() if key != "example"})
    data, name = recipe.data.evaluation or recipe.data.calibration, name or recipe.name or EXPORTED.stem

    # The artifacts and their report appear together, at the end.
    with ExitStack() as outputs:
        as_html = outputs.enter_context(atomic_file(folder / report.HTML, report.is_report))
        as_json = outputs.enter_context(atomic_file(folder / report.JSON, report.is_report))
        drafts = {each: outputs.enter_context(atomic_folder(folder / each.name, is_replaceable)) for each in targets}

        with progress.working("Exporting"):
            exported = export(source, folder / EXPORTED.name, data=given, **keys)
        notes, by_target = list(exported.notes), dict[Target, Quantized]()
        if not fp32:
            by_target = _quantized(
                exported.path, targets, calibration=recipe.data.calibration, max_size=max_size, **budget
            )
            notes += [note for each in by_target.values() for note in each.notes]
        if data and not recipe.data.evaluation:
            notes.append(f"{CAUTIONS['calibration']} Name unseen ones as `evaluation` under [data].")

        built: dict[Target, TargetBuild] = {}
        # The host goes first: its speed also stands in for any target that cannot be timed here.
        for each in progress.track(sorted(targets, key=lambda each: each.name != "host"), "Building targets"):
            quantized = by_target.get(each)
            model = quantized.path if quantized else exported.path
            compile(
                model,
                drafts[each],
                target=each,
                name=name,
                threads=threads,
                max_ram=max_ram,
                npu_int16=npu_int16,
                npu_plain_ops=npu_plain_ops,
            )
            artifact, final = Artifact.at(drafts[each]), folder / each.name
            if can_run(each, device):
                verification = replace(verify(artifact.folder, data, device=device, **budget), artifact=final)
            else:
                verification = replace(_verify_host_build(model, each, data, budget), artifact=final)
            benchmark = measure(artifact, data, device, seconds, profile=True, on_host=_on_host(built.values()))
            benchmark, npu = replace(benchmark, artifact=final), artifact.manifest.npu
            before = _fp32_benchmark(artifact, data, device, seconds, notes) if quantized and not npu else None
            built[each] = TargetBuild(
                each.name, each.description, final, verification, benchmark, npu, quantized, before
            )
            notes += verification.notes

        layers: tuple[LayerAccuracy, ...] = ()
        if not all(each.npu for each in targets):
            try:
                samples, _ = artifact.samples(data)
                layers = compare_layers(
                    artifact, Kept(artifact.folder).fp32_model(), samples, find_target("host"), None
                )
            except DeploykitError as error:  # the verdict does not rest on it
                notes.append(f"Accuracy by layer was not measured: {error}")

        result = Build(
            deploykit=__version__,
            passed=all(each.verification.passed for each in built.values()),
            name=name,
            source=str(source or RECIPE) if isinstance(source, str | Path | None) else recipe.model,
            model=exported.path,
            model_bytes=exported.path.stat().st_size,
            quantized=by_target.get(targets[0]),
            targets=tuple(built[each] for each in targets),
            layers=layers,
            report=folder / report.HTML,
            notes=tuple(dict.fromkeys(notes)),
        )
        report.write(result, as_json, as_html)
    return result


def _on_disk(data: Data, folder: Path) -> str | Path:
    """Of a whole training set, evenly spaced batches are enough to calibrate with."""
    if isinstance(data, str | Path):
        return data
    rows = getattr(data, "dataset", None) if hasattr(data, "batch_sampler") else data
    every = len(rows) // ENOUGH_CALIBRATION if folder.name == "calibration" and isinstance(rows, Sized) else 1
    with progress.working(f"Saving the {folder.name} samples"), saving_samples(folder) as draft:
        save_data(data, draft, max(every, 1))
    return folder


def _quantized(model: Path, targets: Sequence[Target], **options: Any) -> dict[Target, Quantized]:
    """The first target's file has the usual name. Targets with one instruction set share a file, unless size counts."""
    made: dict[str, Quantized] = {}
    by_target = {}
    for target in targets:
        if (key := target.isa if options["max_size"] is None else target.name) not in made:
            name = f"{QUANTIZED.stem}_{target.name}.onnx" if made else QUANTIZED.name
            made[key] = quantize(model, model.with_name(name), target=target, **options)
        by_target[target] = made[key]
    return by_target


def _verify_host_build(model: Path, target: Target, data: Data | None, budget: dict[str, Any]) -> Verification:
    with TemporaryDirectory(prefix="deploykit-") as scratch:
        result = verify(compile(model, Path(scratch, "artifact")).artifact, data, **budget)
    place = replace(result.place, description=f"{result.place.description}; a host build of the same model")
    note = (
        f"Nothing on this machine runs {target.name} code, so a host build of the same model was verified. "
        "Its integer sums are the same. To check the artifact itself, run its program with --self-test on the device."
    )
    return replace(result, target=target.name, place=place, notes=(note, *result.notes))


def _fp32_benchmark(
    artifact: Artifact, data: Data | None, device: str | None, seconds: float, notes: list[str]
) -> Benchmark | None:
    """The verdict does not rest on it, and it may not fit the target."""
    target, (samples, _) = artifact.manifest.target, artifact.samples(data)
    try:
        with (
            progress.working("Compiling in fp32"),
            artifact.rebuilt(Kept(artifact.folder).fp32_model(), target) as twin,
        ):
            return replace(measure(twin, samples, device, seconds, profile=False), artifact=Path(), notes=())
    except DeploykitError as error:
        notes.append(f"The fp32 model was not measured on {target.name}: {error}")
        return None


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
