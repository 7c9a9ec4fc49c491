"""Every stage in turn, for one target or several, and a report."""

from collections import Counter
from collections.abc import Hashable, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from deploykit import __version__
from deploykit.accuracy import Budget, Metric
from deploykit.artifact.names import check_name
from deploykit.artifact.replacing import is_replaceable
from deploykit.commands.artifacts import Artifact
from deploykit.commands.bench import Bench, Benchmark, Speed, check_seconds
from deploykit.commands.compile import CompileOptions, compile, compile_into
from deploykit.commands.export import Exported, export, recipe_of
from deploykit.commands.quantize import Quantized, check_max_size, quantize
from deploykit.commands.verify import Verification, compare_layers, verify
from deploykit.errors import DeploykitError
from deploykit.graph.files import load_model
from deploykit.graph.metadata import Metadata
from deploykit.harness import report
from deploykit.harness.devices import can_run, check_device
from deploykit.harness.layers import LayerAccuracy
from deploykit.harness.time_budget import TimeBudget, TimeCheck
from deploykit.harness.verdicts import Verdict, worst_of
from deploykit.harness.verify_bundle import CAUTIONS
from deploykit.machines import Target, find_target
from deploykit.recipe import Recipe
from deploykit.recipe.defaults import BUILD, EXPORTED, QUANTIZED, RECIPE
from deploykit.samples import Data, save_data, saving_samples
from deploykit.support import progress
from deploykit.support.files import atomic_file, atomic_folder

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
    verdict: Verdict  # the worst of the targets'
    passed: bool  # whether that is PASS
    name: str
    source: str
    model: Path
    model_bytes: int
    quantized: Quantized | None  # for the first target
    targets: tuple[TargetBuild, ...]
    layers: tuple[LayerAccuracy, ...]  # of a host build, which is quick to run and has the same integer sums
    layers_target: str | None  # whose model that was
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
    max_time: str | float | None = None,
    fp32: bool = False,
    device: str | None = None,
    min_snr: float | None = None,
    min_agreement: float | None = None,
    metric: str | Metric | None = None,
    max_drop: float | None = None,
    max_size: str | int | None = None,
    seconds: float = 1.0,
    keep_samples: bool = False,
    npu_int16: bool = False,
    npu_plain_ops: bool = False,
    **keys: Any,
) -> Build:
    """Export, quantize, compile, verify and time a model. A missed budget does not raise: read `verdict`.

    `source` and `keys` are as for `export`: a file or a live module, and the recipe's keys, such as `limit`.
    `calibration` and `data` take the place of the recipe's calibration and evaluation samples. Those that come from
    Python, such as a DataLoader's, are saved under `output`, where later commands find them.
    """
    folder, targets = Path(output or BUILD), _targets(target)
    budget = {"min_snr": min_snr, "min_agreement": min_agreement, "metric": metric, "max_drop": max_drop}
    options = CompileOptions(name, threads, max_ram, None, keep_samples, npu_int16, npu_plain_ops)
    time_budget = None if max_time is None else TimeBudget.stated(max_time)
    plan = _Plan(folder, targets, options, budget, fp32, max_size, time_budget, device, seconds)
    plan.check()
    sets = {"calibration": calibration, "evaluation": data}
    given = {key: _on_disk(each, folder / SAMPLES / key) for key, each in sets.items() if each is not None}
    recipe = recipe_of(source, data=given, **{key: value for key, value in keys.items() if key != "example"})

    # The artifacts and their report appear together, at the end.
    with ExitStack() as outputs:
        as_html = outputs.enter_context(atomic_file(folder / report.HTML, report.is_report))
        as_json = outputs.enter_context(atomic_file(folder / report.JSON, report.is_report))
        drafts = {each: outputs.enter_context(atomic_folder(folder / each.name, is_replaceable)) for each in targets}
        with progress.working("Exporting"):
            exported = export(source, folder / EXPORTED.name, data=given, **keys)
        called = str(source or RECIPE) if isinstance(source, str | Path | None) else recipe.model
        result = _Stages(plan, recipe, exported, drafts).run(called)
        report.write(result, as_json, as_html)
    return result


@dataclass(frozen=True)
class _Plan:
    folder: Path
    targets: list[Target]
    options: CompileOptions
    budget: dict[str, Any]  # as `quantize` and `verify` take it
    fp32: bool
    max_size: str | int | None
    max_time: TimeBudget | None
    device: str | None
    seconds: float

    def check(self) -> None:
        """Refuse now what a later stage would."""
        Budget.stated(**self.budget).loaded_metric()
        if self.fp32 and self.max_size is not None:
            raise DeploykitError("--max-size chooses precisions, which --fp32 forbids. Give one of the two.")
        check_seconds(self.seconds)
        if self.options.name:
            check_name(self.options.name)
        for target in self.targets:
            self.options.check(target)
            if can_run(target, self.device):
                check_device(target, self.device)
            check_max_size(self.max_size, target)


@dataclass
class _Stages:
    """All that follows the export."""

    plan: _Plan
    recipe: Recipe
    exported: Exported
    drafts: dict[Target, Path]  # the folders that become the artifacts
    notes: list[str] = field(default_factory=list)
    _host_speeds: dict[bytes, Speed] = field(default_factory=dict)  # by the content of the model's file

    @property
    def _data(self) -> Path | None:
        return self.recipe.data.evaluation or self.recipe.data.calibration

    @property
    def _name(self) -> str:
        return self.plan.options.name or self.recipe.name or EXPORTED.stem

    def run(self, source: str) -> Build:
        targets = self.plan.targets
        self.notes += [f"{note}." for note in self.exported.notes]
        if self.plan.max_time:
            self.plan.max_time.check_model(Metadata.of(load_model(self.exported.path)).sample_rate)
        quantized = {} if self.plan.fp32 else self._quantized()
        if self._data and not self.recipe.data.evaluation:
            self.notes.append(f"{CAUTIONS['calibration']} Name unseen ones as `evaluation` under [data].")
        # The host goes first: its speed stands in for any target that has the same model and cannot be timed here.
        host_first = progress.track(sorted(targets, key=lambda each: each.name != "host"), "Building targets")
        built = {each: self._built(each, quantized.get(each)) for each in host_first}
        on_cpu = next((each for each in targets if not each.npu), None)
        layers = self._layers(on_cpu) if on_cpu else ()
        verdict = worst_of(each.verification.verdict for each in built.values())
        return Build(
            deploykit=__version__,
            verdict=verdict,
            passed=verdict == "PASS",
            name=self._name,
            source=source,
            model=self.exported.path,
            model_bytes=self.exported.bytes,
            quantized=quantized.get(targets[0]),
            targets=tuple(built[each] for each in targets),
            layers=layers,
            layers_target=on_cpu.name if on_cpu else None,
            report=self.plan.folder / report.HTML,
            notes=tuple(dict.fromkeys(self.notes)),
        )

    def _quantized(self) -> dict[Target, Quantized]:
        """The first target's file has the usual name. Those with the same prices share it, unless size counts."""
        plan, model, calibration = self.plan, self.exported.path, self.recipe.data.calibration
        made: dict[Hashable, Quantized] = {}
        by_target = {}
        for target in plan.targets:
            if (key := (target.instructions, target.core_model) if plan.max_size is None else target.name) not in made:
                path = model.with_name(f"{QUANTIZED.stem}_{target.name}.onnx" if made else QUANTIZED.name)
                made[key] = quantize(
                    model, path, calibration=calibration, target=target, max_size=plan.max_size, **plan.budget
                )
                self.notes += made[key].notes
            by_target[target] = made[key]
        return by_target

    def _built(self, target: Target, quantized: Quantized | None) -> TargetBuild:
        plan, model = self.plan, quantized.path if quantized else self.exported.path
        draft, home = self.drafts[target], plan.folder / target.name
        options = replace(plan.options, name=self._name)
        compiled = compile_into(draft, home, load_model(model), model, target, options)
        self.notes += [f"{note}." for note in compiled.notes]
        artifact = Artifact.at(draft)
        if can_run(target, plan.device):
            verification = verify(draft, self._data, device=plan.device, **plan.budget)
        else:
            verification = _verify_host_build(model, target, self._data, plan.budget)
        benchmark, npu = self._benchmark(artifact, model), artifact.manifest.npu
        before = self._fp32_benchmark(artifact) if quantized and not npu else None
        if benchmark.time_check:
            verification = _with_time(verification, benchmark.time_check)
        self.notes += verification.notes
        verification, benchmark = replace(verification, artifact=home), replace(benchmark, artifact=home)
        return TargetBuild(target.name, target.description, home, verification, benchmark, npu, quantized, before)

    def _benchmark(self, artifact: Artifact, model: Path) -> Benchmark:
        plan, content = self.plan, model.read_bytes()
        on_host = self._host_speeds.get(content)
        benchmark = Bench(artifact, plan.device, plan.seconds, profile=True, on_host=on_host).run(
            self._data, plan.max_time
        )
        speed = benchmark.speed
        if speed and speed.place.kind == "host" and (speed.host_build or benchmark.target == "host"):
            self._host_speeds[content] = speed
        return benchmark

    def _fp32_benchmark(self, artifact: Artifact) -> Benchmark | None:
        """The verdict does not rest on it, and it may not fit the target."""
        plan, target, (samples, _) = self.plan, artifact.manifest.target, artifact.samples(self._data)
        model = load_model(self.exported.path)
        try:
            with progress.working("Compiling in fp32"), artifact.rebuilt(model, target) as in_fp32:
                benchmark = Bench(in_fp32, plan.device, plan.seconds, with_peers=False).run(samples)
        except DeploykitError as error:
            self.notes.append(f"The fp32 model was not measured on {target.name}: {error}")
            return None
        return replace(benchmark, artifact=Path(), notes=())

    def _layers(self, target: Target) -> tuple[LayerAccuracy, ...]:
        """The verdict does not rest on it."""
        artifact = Artifact.at(self.drafts[target])
        try:
            samples, _ = artifact.samples(self._data)
            return compare_layers(artifact, load_model(self.exported.path), samples, find_target("host"), None)
        except DeploykitError as error:
            self.notes.append(f"Accuracy by layer was not measured: {error}")
            return ()


def _with_time(verification: Verification, check: TimeCheck) -> Verification:
    verdict = worst_of([verification.verdict, check.verdict])
    return replace(
        verification,
        verdict=verdict,
        passed=verdict == "PASS",
        over_budget=verification.over_budget or check.verdict == "FAIL",
        failures=verification.failures + (check.finding,) * (check.verdict == "FAIL"),
        unchecked=verification.unchecked + (check.finding,) * (check.verdict == "UNCHECKED"),
        budget=f"{verification.budget}, {check.budget}" if check.verdict != "UNCHECKED" else verification.budget,
    )


def _on_disk(data: Data, folder: Path) -> str | Path:
    """Of a whole training set, evenly spaced batches are enough to calibrate with."""
    if isinstance(data, str | Path):
        return data
    rows = getattr(data, "dataset", None) if hasattr(data, "batch_sampler") else data
    every = len(rows) // ENOUGH_CALIBRATION if folder.name == "calibration" and isinstance(rows, Sized) else 1
    with progress.working(f"Saving the {folder.name} samples"), saving_samples(folder) as draft:
        save_data(data, draft, max(every, 1))
    return folder


def _verify_host_build(model: Path, target: Target, data: Data | None, budget: dict[str, Any]) -> Verification:
    with TemporaryDirectory(prefix="deploykit-") as scratch:
        result = verify(compile(model, Path(scratch, "artifact")).artifact, data, **budget)
    place = replace(result.place, description=f"{result.place.description}; a host build of the same model")
    note = (
        f"Nothing on this machine runs {target.name} code, so a host build of the same model was verified. "
        "Its integer sums are the same. To check the artifact itself, run its program with --self-test on the device."
    )
    return replace(result, target=target.name, place=place, notes=(note, *result.notes))


def _targets(given: str | Path | Sequence[str | Path]) -> list[Target]:
    words = [given] if isinstance(given, str | Path) else given
    names = [name for word in words for name in ([word] if Path(word).is_file() else str(word).split(","))]
    targets = list(dict.fromkeys(find_target(name) for name in names or ["host"]))
    if len({target.name.lower() for target in targets}) < len(targets):
        raise DeploykitError("two different targets have the same name, and so the same folder. Rename one's file.")
    return targets
