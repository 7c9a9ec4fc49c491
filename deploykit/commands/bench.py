"""Measure an artifact's speed and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from deploykit.artifact.manifest import VERIFY_FOLDER
from deploykit.commands.artifacts import Artifact
from deploykit.errors import DeploykitError
from deploykit.harness.counts import Counts, Cycles, kernel_counts
from deploykit.harness.devices import can_run, is_board, keeps_time
from deploykit.harness.estimate import Estimate, estimate_calls
from deploykit.harness.profile import Profile, profile_of
from deploykit.harness.provenance import Provenance
from deploykit.harness.time_budget import TimeBudget, TimeCheck
from deploykit.harness.timing import Timing, Work, onnxruntime_name, time_onnxruntime
from deploykit.harness.traces import CannotTrace, Tracer, tracing_emulator
from deploykit.harness.verify_bundle import VerifyBundle
from deploykit.machines import find_target, host_isas
from deploykit.machines.local import host_core, is_other_machine
from deploykit.machines.tracing import stand_in
from deploykit.samples import Data, Samples
from deploykit.support import progress

MAX_SECONDS = 3600
# Timed samples are all held in memory, on the board too.
TIMED_SAMPLES = 64
COUNTED_SAMPLES = 4  # a count or an estimate has no noise to average out
BUDGET_PASSES = 3  # over the samples, so that one disturbed call fails no budget


@dataclass(frozen=True)
class Memory:
    """Bytes, in the target's own build."""

    weights: int
    code: int
    library: int  # the shared library's file, which holds both
    workspace: int | None  # the most that these samples needed
    workspace_limit: int  # with every dynamic dimension at its limit
    state: int
    stack: int
    flash: int  # weights and code
    ram: int  # workspace, state and stack
    stack_measured: int | None = None  # the most that these samples took, where `stack` is a bound


@dataclass(frozen=True)
class Speed:
    place: Provenance
    # The target's code cannot be timed here, so these figures are of the same graph compiled for the host.
    host_build: bool
    threads: int
    deploykit: Timing
    onnxruntime: Timing | None  # on the fp32 model, called from Python
    peer: str | None  # its name and version
    speedup: float | None  # of the medians
    profile: Profile | None


@dataclass(frozen=True)
class Benchmark:
    artifact: Path
    target: str
    data: str
    work: Work
    memory: Memory
    speed: Speed | None
    notes: tuple[str, ...]
    counts: Counts | None  # where the target's code runs on an emulator
    estimate: Estimate | None  # where it cannot be timed here, on a board, and on request
    time_check: TimeCheck | None = None  # against `max_time`
    cycles: Cycles | None = None  # through a GDB server

    @property
    def own_speed(self) -> Speed | None:
        """Of the target's own code."""
        return None if self.speed and self.speed.host_build else self.speed


def bench(
    artifact: str | Path | None = None,
    data: Data | None = None,
    *,
    device: str | None = None,
    seconds: float = 1.0,
    profile: bool = False,
    estimate: bool = False,
    max_time: str | float | None = None,
) -> Benchmark:
    """Time the artifact in its own program. An emulator or a simulator is never timed, but gives an estimate.

    `estimate` adds one to a measured time. `max_time` is in seconds, or text such as "8ms" or "50%" of real time.
    A miss does not raise: read `time_check.verdict`.
    """
    check_seconds(seconds)
    budget = None if max_time is None else TimeBudget.stated(max_time)
    return Bench(Artifact.at(artifact), device, seconds, profile, estimate).run(data, budget)


def check_seconds(seconds: float) -> None:
    if not 0 < seconds <= MAX_SECONDS:
        raise DeploykitError(f"--seconds must be over 0 and at most {MAX_SECONDS}, not {seconds:g}.")


@dataclass(frozen=True)
class Bench:
    chosen: Artifact
    device: str | None
    seconds: float
    profile: bool = False
    always_estimates: bool = False
    with_peers: bool = True  # whether to time ONNX Runtime, and a host build of what cannot be timed here
    on_host: Speed | None = None  # the same graph's speed on the host, if that has been measured already
    least_passes: int = 1
    _notes: list[str] = field(default_factory=list, init=False)

    def run(self, data: Data | None, budget: TimeBudget | None = None) -> Benchmark:
        samples, called = self.chosen.samples(data)
        if budget:
            budget.check_model(samples.interface.sample_rate)
        bench = replace(self, least_passes=BUDGET_PASSES) if budget and not budget.of_real_time else self
        result = bench._measured(samples, called)
        return replace(result, time_check=bench._checked(budget, result, samples)) if budget else result

    def _measured(self, samples: Samples, called: str) -> Benchmark:
        counts = self.chosen.manifest.target.system.counts_instructions
        return self._counted(samples, called) if counts else self._timed(samples, called)

    def _counted(self, samples: Samples, called: str) -> Benchmark:
        """A firmware counts its own instructions, or on a board its cycles, and measures its stack."""
        chosen, manifest, samples = self.chosen, self.chosen.manifest, samples.spread(COUNTED_SAMPLES)
        with chosen.program(self.device) as program, progress.working("Counting"):
            figures, place = program.measure("bench", samples, 0), program.device.place
            if not figures["instructions"]:
                raise DeploykitError(f"the core at {self.device} has no cycle counter that runs. `verify` needs none.")
            kernels = kernel_counts(program.measure("profile", samples, 0), manifest.sites) if self.profile else []
        target, work, estimate = manifest.target, Work.of(samples), self._estimated(samples, None)
        speed = counts = cycles = None
        if is_board(self.device):
            cycles = Cycles.counted(place, figures["each"], target.megahertz or target.core_model.megahertz, kernels)
            if place.kind == "board":
                timing = Timing.of_calls([count * 1e3 / cycles.megahertz for count in figures["each"]], work)
                speed = Speed(place, False, 1, timing, None, None, None, None)
        else:
            counts = Counts.counted(place, figures, kernels)
            estimate = estimate and estimate.for_counts(counts.instructions, counts.most_instructions, work)
        memory, notes = _memory(chosen, figures["workspace"], figures["stack"]), tuple(self._notes)
        return Benchmark(
            chosen.folder, target.name, called, work, memory, speed, notes, counts, estimate, cycles=cycles
        )

    def _timed(self, samples: Samples, called: str) -> Benchmark:
        chosen, device, notes, samples = self.chosen, self.device, self._notes, samples.spread(TIMED_SAMPLES)
        target, work = chosen.manifest.target, Work.of(samples)
        bundle = VerifyBundle(chosen.folder) if self.with_peers and (chosen.folder / VERIFY_FOLDER).exists() else None
        elsewhere = f"To measure {target.name}'s speed, {target.system.how_to_time}."

        speed = workspace = counts = estimate = None
        if can_run(target, device) and keeps_time(target, device):
            # ONNX Runtime's time here says nothing beside a board's, or beside that of another kind of engine.
            native = target.system.runner_is_c
            peer = bundle if native and not is_board(device) else None
            profiles = self.profile and native and target.instructions.peak_loops is not None
            speed, workspace = _speed(chosen, device, peer, samples, work, self.seconds, profiles, self.least_passes)
            if self.profile and not profiles:
                notes.append(
                    f"There is no profile for {target.name}. Compile for the host to see which layers cost most."
                )
            if target.system.ships_source:
                speed = replace(speed, host_build=True)
                notes.append(
                    f"There is no estimate, since deploykit knows neither your core nor its compiler. {elsewhere}"
                )
                notes.append("The code's size and its stack are this machine's. Your compiler's will differ.")
            elif device is None and is_other_machine(target):
                speed, estimate = replace(speed, host_build=True), self._estimated(samples, None)
                notes.append(
                    f"{target.name} states another core or clock. If this is that machine, add --device local."
                )
            elif self.always_estimates or (is_board(device) and not target.npu):
                estimate = self._estimated(samples, speed.place)
        elif target.npu:
            notes.append(f"The NPU's simulator does not keep time, and there is no estimate for an NPU. {elsewhere}")
        else:
            if can_run(target, device):
                with chosen.program(device) as program:
                    workspace, place = program.measure("bench", _largest(samples), 0)["workspace"], program.device.place
                estimate = self._estimated(samples, None)
                counts = Counts.traced(place, estimate) if estimate else None
                notes.append(elsewhere)
            else:
                notes.append(f"Nothing on this machine runs {target.name} code. {elsewhere}")
                estimate = self._estimated(samples, None)
            speed = self._host_build(bundle, samples, work)
        if speed and self.with_peers and not speed.onnxruntime and not is_board(device) and target.system.runner_is_c:
            notes.append("The artifact holds no fp32 model, so ONNX Runtime was not timed.")
        if target.npu:
            notes.append("Weights, code and workspace are the CPU's share. The library also holds the NPU's models.")
        memory = _memory(chosen, workspace)
        return Benchmark(chosen.folder, target.name, called, work, memory, speed, tuple(notes), counts, estimate)

    def _host_build(self, bundle: VerifyBundle | None, samples: Samples, work: Work) -> Speed | None:
        speed = self.on_host
        if not speed and bundle and host_isas():
            with (
                progress.working("Compiling for the host"),
                self.chosen.rebuilt(bundle.compiled_model(), find_target("host")) as twin,
            ):
                speed, _ = _speed(twin, None, bundle, samples, work, self.seconds, self.profile)
        return replace(speed, host_build=True) if speed else None

    def _estimated(self, samples: Samples, measured_on: Provenance | None) -> Estimate | None:
        """Beside a measurement it is for this machine's core, or for the board's clock."""
        manifest, target = self.chosen.manifest, self.chosen.manifest.target
        is_here = measured_on and measured_on.kind == "host" and not target.core
        core = (host_core() if is_here else None) or target.core_model
        clock = max((each.megahertz for each in measured_on.clocks), default=0) if measured_on else 0
        megahertz, samples = clock or target.megahertz or core.megahertz, samples.spread(COUNTED_SAMPLES)
        try:
            with progress.working("Estimating"), self._tracer() as tracer:
                estimate = estimate_calls(tracer, samples, core, megahertz, target.instructions)
        except CannotTrace as cause:
            self._notes.append(f"There is no estimate: {cause}")
            return None
        if (traced := tracer.manifest.target.isa) != target.isa:
            self._notes.append(f"qemu cannot run {target.isa} code, so the estimate is scaled from that for {traced}.")
        if manifest.threads > 1:
            self._notes.append(f"The estimate is for one thread, where the library takes {manifest.threads}.")
        if target.faster_isas:
            self._notes.append(f"The estimate is for the kernels that {tracer.emulator.description} chooses.")
        return estimate if self.profile else replace(estimate, kernels=())

    @contextmanager
    def _tracer(self) -> Iterator[Tracer]:
        chosen, target = self.chosen, self.chosen.manifest.target
        if target.npu:
            raise CannotTrace("deploykit has no model of an NPU's speed.")
        if not (other := stand_in(target)):
            yield Tracer(chosen.folder, chosen.manifest)
            return
        tracing_emulator(other)
        if not (chosen.folder / VERIFY_FOLDER).exists():
            raise CannotTrace(f"for {target.name} it takes the artifact's {VERIFY_FOLDER} folder, which is missing.")
        with chosen.rebuilt(VerifyBundle(chosen.folder).compiled_model(), other) as twin:
            yield Tracer(twin.folder, twin.manifest)

    def _checked(self, budget: TimeBudget, result: Benchmark, samples: Samples) -> TimeCheck:
        """A measurement counts before an estimate. A call's time is the slowest, the largest sample's included."""
        runs, was_all = [result], len(samples) <= (TIMED_SAMPLES if result.own_speed and not result.cycles else 1)
        if not budget.of_real_time and not was_all and (result.own_speed or result.estimate):
            again = replace(self, profile=False, always_estimates=False, with_peers=False, on_host=None)
            runs.append(again.run(_largest(samples)))
        if speed := result.own_speed:
            slowest = max(run.speed.deploykit.slowest for run in runs if run.speed)
            return budget.judged(slowest, speed.deploykit.real_time, f"on the {speed.place.kind}")
        if estimate := result.estimate:
            slowest = max(run.estimate.most_cycles for run in runs if run.estimate) / estimate.megahertz / 1e6
            source = f"by estimate, on a {estimate.core} at {estimate.megahertz:g} MHz"
            return budget.judged(slowest, estimate.real_time, source, self.chosen.manifest.threads - 1)
        return budget.unchecked(f"{result.target} can be neither timed nor estimated here")


def _memory(chosen: Artifact, workspace: int | None, stack_measured: int | None = None) -> Memory:
    planned = chosen.manifest.memory
    return Memory(
        weights=planned.weights,
        code=planned.code,
        library=chosen.manifest.library_bytes(chosen.folder),
        workspace=workspace,
        workspace_limit=planned.workspace_limit,
        state=planned.state,
        stack=planned.stack,
        flash=planned.flash,
        ram=(workspace or planned.workspace_limit) + planned.state + planned.stack,
        stack_measured=stack_measured,
    )


def _speed(
    timed: Artifact,
    device: str | None,
    bundle: VerifyBundle | None,
    samples: Samples,
    work: Work,
    seconds: float,
    profile: bool,
    least_passes: int = 1,
) -> tuple[Speed, int]:
    """The speed, and the bytes of workspace that the samples needed."""
    threads = timed.manifest.threads
    with timed.program(device) as program, progress.working("Timing"):
        figures = program.measure("bench", samples, seconds)
        if figures["calls"] < least_passes * work.calls:
            longer = least_passes * work.calls * figures["mean_ns"] / 1e9
            figures = program.measure("bench", samples, min(longer, MAX_SECONDS))
        place = program.device.place
        kernels = profile_of(program.measure("profile", samples, seconds), timed.manifest.sites) if profile else None
    ours, theirs = Timing.of(figures, work), None
    if bundle and not bundle.notes.fp32_missing:
        with progress.working("Timing ONNX Runtime"):
            theirs = time_onnxruntime(bundle.fp32_model(), samples, work, seconds, threads)
    peer, speedup = (onnxruntime_name(), theirs.median / ours.median) if theirs else (None, None)
    return Speed(place, False, threads, ours, theirs, peer, speedup, kernels), figures["workspace"]


def _largest(samples: Samples) -> Samples:
    sizes = [sum(array.size for array in next(samples.interface.calls(s.arrays)).values()) for s in samples]
    return samples.select([sizes.index(max(sizes))])
