from typing import TYPE_CHECKING, Annotated

import typer

from deploykit.cli import options
from deploykit.cli.printing import say, show, table
from deploykit.support.units import counted, duration, figure, percent, size

if TYPE_CHECKING:
    from deploykit.commands.bench import Benchmark, Speed
    from deploykit.harness.counts import Counts
    from deploykit.harness.profile import Profile

KERNELS_SHOWN = 30


def bench(
    artifact: options.Artifact = None,
    data: options.Data = None,
    device: options.Device = None,
    seconds: options.Seconds = 1.0,
    profile: Annotated[bool, typer.Option("--profile", help="Time or count each kernel too.")] = False,
) -> None:
    """Measure latency, throughput and memory, beside ONNX Runtime."""
    from deploykit.commands.bench import bench

    def for_people(result: "Benchmark") -> None:
        describe(result)
        if result.speed and result.speed.profile:
            _profile(result.speed.profile)
        if result.counts and result.counts.kernels:
            _kernel_counts(result.counts)

    show(bench(artifact, data, device=device, seconds=seconds, profile=profile), for_people)


def describe(result: "Benchmark") -> None:
    say(f"Memory of {result.artifact} on {result.target}", "bold")
    memory = result.memory
    headings = ["weights", "code", "workspace", "at its limits", "state", "stack"]
    counts = [memory.weights, memory.code, memory.workspace, memory.workspace_limit, memory.state, memory.stack]
    table(headings, [["-" if count is None else size(count) for count in counts]])
    if result.counts:
        _counts(result, result.counts)
    if speed := result.speed:
        say()
        whose = f"Speed of a host build, not of {result.target}," if speed.host_build else "Speed"
        say(f"{whose} on {speed.place}", "bold")
        say(f"{result.work.description} ({result.data}); {counted(speed.threads, 'thread')}", "dim")
        _timings(speed)
    for note in result.notes:
        say(note, "dim")


def _counts(result: "Benchmark", counts: "Counts") -> None:
    memory, estimate = result.memory, counts.estimate
    say(f"Flash: {size(memory.flash)}. RAM: {size(memory.ram)}. The stack, as measured: {memory.stack_measured:,} B.")
    say()
    say(f"Instructions on {counts.place}", "bold")
    say(f"{result.work.description} ({result.data})", "dim")
    say(f"One call executes {counts.instructions:,} on average, and at most {counts.most_instructions:,}.")
    time = f", or {duration(estimate.seconds)} at {estimate.megahertz:g} MHz" if estimate.seconds else ""
    say(f"Estimate: {figure(estimate.cycles)} cycles{time}.")
    say(f"That assumes no wait states, and a CPI of {estimate.cycles_per_instruction:g}.", "dim")


def _kernel_counts(counts: "Counts") -> None:
    say()
    rows = [
        [each.node, each.kind, each.precision, f"{each.instructions:,}", percent(each.share), f"{each.multiply_adds:,}"]
        for each in counts.kernels[:KERNELS_SHOWN]
    ]
    table(["node", "kernel", "precision", "instructions", "share", "multiply-adds"], rows)
    _unlisted([kernel.share for kernel in counts.kernels[KERNELS_SHOWN:]])


def _unlisted(shares: list[float]) -> None:
    if shares:
        say(f"{counted(len(shares), 'more kernel')}: {percent(sum(shares))}. --json lists them.", "dim")


def _timings(speed: "Speed") -> None:
    sides = {"deploykit, in native code": speed.deploykit, f"{speed.peer} fp32, from Python": speed.onnxruntime}
    rows = [[side, duration(t.median), duration(t.p99), figure(t.steps_per_second)] for side, t in sides.items() if t]
    table(["one call", "median", "p99", "steps a second"], rows)
    if speed.speedup:
        say(f"{speed.speedup:.2f} times as fast as ONNX Runtime, by the medians.")


def _profile(profile: "Profile") -> None:
    say()
    rows = [
        [
            *(kernel.node, kernel.kind, kernel.precision, duration(kernel.seconds), percent(kernel.share)),
            *(figure(kernel.multiply_adds_per_second / 1e9), figure(kernel.bytes_per_second / 1e9)),
            *(f"{kernel.of_limit:.0%}", kernel.bound),
        ]
        for kernel in profile.kernels[:KERNELS_SHOWN]
    ]
    table(["node", "kernel", "precision", "time", "share", "GMAC/s", "GB/s", "of limit", "limit"], rows)
    _unlisted([kernel.share for kernel in profile.kernels[KERNELS_SHOWN:]])
    peaks = ", ".join(
        f"{figure(rate / 1e9)} GMAC/s in {name}" for name, rate in profile.multiply_adds_per_second.items()
    )
    levels = [f"{figure(rate / 1e9)} GB/s over {size(n)}" for n, rate in sorted(profile.bytes_per_second.items())]
    say(f"Limits measured on one core: {peaks}; reads from {levels[0]} to {levels[-1]}.", "dim")
