"""Measure an artifact's speed and memory."""

from dataclasses import dataclass, replace
from pathlib import Path

from deploykit.artifact.manifest import VERIFY_FOLDER
from deploykit.commands.artifacts import Artifact
from deploykit.errors import DeploykitError
from deploykit.harness.counts import Counts, estimate_of, kernel_counts
from deploykit.harness.devices import can_run, is_board, keeps_time
from deploykit.harness.profile import Profile, profile_of
from deploykit.harness.provenance import Provenance
from deploykit.harness.timing import Timing, Work, onnxruntime_name, time_onnxruntime
from deploykit.harness.verify_bundle import VerifyBundle
from deploykit.machines import find_target, host_isas
from deploykit.samples import Data, Samples
from deploykit.support import progress

MAX_SECONDS = 3600
# Timed samples are all held in memory, on the board too.
TIMED_SAMPLES = 64
COUNTED_SAMPLES = 4  # a count has no noise to average out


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
    counts: Counts | None = None  # in place of `speed`, where the emulator counts instructions


def bench(
    artifact: str | Path | None = None,
    data: Data | None = None,
    *,
    device: str | None = None,
    seconds: float = 1.0,
    profile: bool = False,
) -> Benchmark:
    """Time the artifact in its own program. An emulator or a simulator is never timed."""
    check_seconds(seconds)
    return measure(Artifact.at(artifact), data, device, seconds, profile)


def check_seconds(seconds: float) -> None:
    if not 0 < seconds <= MAX_SECONDS:
        raise DeploykitError(f"--seconds must be over 0 and at most {MAX_SECONDS}, not {seconds:g}.")


def measure(
    chosen: Artifact, data: Data | None, device: str | None, seconds: float, profile: bool, on_host: Speed | None = None
) -> Benchmark:
    """`on_host` is the same graph's speed on the host, if that has been measured already."""
    target = chosen.manifest.target
    samples, called = chosen.samples(data)
    if cycles := target.system.cycles_per_instruction(target):
        return _count(chosen, device, samples.spread(COUNTED_SAMPLES), called, profile, cycles)
    samples = samples.spread(TIMED_SAMPLES)
    work = Work.of(samples)
    bundle = VerifyBundle(chosen.folder) if (chosen.folder / VERIFY_FOLDER).exists() else None
    elsewhere = f"For {target.name}'s speed, {target.system.how_to_time}."

    speed, workspace, notes = None, None, []
    if can_run(target, device) and keeps_time(target, device):
        # ONNX Runtime's time on this machine says nothing beside a board's, or beside that of another kind of engine.
        native = target.system.runner_is_c
        peer = bundle if native and not is_board(device) else None
        speed, workspace = _speed(chosen, device, peer, samples, work, seconds, profile and native, host_build=False)
        if profile and not native:
            notes.append(f"There is no profile for {target.name}. Compile for the host to see which layers cost most.")
    elif target.npu:
        notes.append(f"The NPU's simulator does not keep time. {elsewhere}")
    else:
        if can_run(target, device):
            with chosen.program(device) as program:
                workspace = program.measure("bench", _largest(samples), 0)["workspace"]
            notes.append(f"Time under an emulator means nothing. {elsewhere}")
        else:
            notes.append(f"Nothing on this machine runs {target.name} code. {elsewhere}")
        if on_host:
            speed = replace(on_host, host_build=True)
        elif bundle and host_isas():
            with (
                progress.working("Compiling for the host"),
                chosen.rebuilt(bundle.compiled_model(), find_target("host")) as twin,
            ):
                speed, _ = _speed(twin, None, bundle, samples, work, seconds, profile, host_build=True)
    if speed and not speed.onnxruntime and not is_board(device) and target.system.runner_is_c:
        notes.append("The artifact holds no fp32 model, so ONNX Runtime was not timed.")

    if target.npu:
        notes.append("Weights, code and workspace are the CPU's share. The library also holds the NPU's models.")

    return Benchmark(chosen.folder, target.name, called, work, _memory(chosen, workspace), speed, tuple(notes))


def _memory(chosen: Artifact, workspace: int | None, stack_measured: int | None = None) -> Memory:
    planned = chosen.manifest.memory
    return Memory(
        weights=planned.weights,
        code=planned.code,
        library=(chosen.folder / chosen.manifest.library).stat().st_size,
        workspace=workspace,
        workspace_limit=planned.workspace_limit,
        state=planned.state,
        stack=planned.stack,
        flash=planned.flash,
        ram=(workspace or planned.workspace_limit) + planned.state + planned.stack,
        stack_measured=stack_measured,
    )


def _count(
    chosen: Artifact, device: str | None, samples: Samples, called: str, profile: bool, cycles_per_instruction: float
) -> Benchmark:
    manifest = chosen.manifest
    with chosen.program(device) as program, progress.working("Counting instructions"):
        figures, place = program.measure("bench", samples, 0), program.device.place
        kernels = kernel_counts(program.measure("profile", samples, 0), manifest.sites) if profile else ()
    instructions = round(figures["instructions"] / figures["calls"])
    estimate = estimate_of(instructions, cycles_per_instruction, manifest.target.megahertz)
    counts = Counts(place, instructions, figures["most_instructions"], estimate, kernels)
    memory = _memory(chosen, figures["workspace"], figures["stack"])
    return Benchmark(chosen.folder, manifest.target.name, called, Work.of(samples), memory, None, (), counts)


def _speed(
    timed: Artifact,
    device: str | None,
    bundle: VerifyBundle | None,
    samples: Samples,
    work: Work,
    seconds: float,
    profile: bool,
    host_build: bool,
) -> tuple[Speed, int]:
    """The speed, and the bytes of workspace that the samples needed."""
    threads = timed.manifest.threads
    with timed.program(device) as program, progress.working("Timing"):
        figures = program.measure("bench", samples, seconds)
        place = program.device.place
        kernels = profile_of(program.measure("profile", samples, seconds), timed.manifest.sites) if profile else None
    ours, theirs = Timing.of(figures, work), None
    if bundle and not bundle.notes.fp32_missing:
        with progress.working("Timing ONNX Runtime"):
            theirs = time_onnxruntime(bundle.fp32_model(), samples, work, seconds, threads)
    peer, speedup = (onnxruntime_name(), theirs.median / ours.median) if theirs else (None, None)
    return Speed(place, host_build, threads, ours, theirs, peer, speedup, kernels), figures["workspace"]


def _largest(samples: Samples) -> Samples:
    sizes = [sum(array.size for array in next(samples.interface.calls(s.arrays)).values()) for s in samples]
    return samples.select([sizes.index(max(sizes))])
