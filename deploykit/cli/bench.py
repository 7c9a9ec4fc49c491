from typing import TYPE_CHECKING, Annotated

import typer

from deploykit.cli import options
from deploykit.cli.printing import say, show, table
from deploykit.cli.verify import STYLES
from deploykit.errors import CheckFailed
from deploykit.support.units import counted, duration, figure, percent, size

if TYPE_CHECKING:
    from deploykit.commands.bench import Benchmark, Speed
    from deploykit.harness.counts import Counts, Cycles
    from deploykit.harness.estimate import Estimate
    from deploykit.harness.profile import Profile

KERNELS_SHOWN = 30


def bench(
    artifact: options.Artifact = None,
    data: options.Data = None,
    device: options.Device = None,
    seconds: options.Seconds = 1.0,
    profile: Annotated[bool, typer.Option("--profile", help="Time or count each kernel too.")] = False,
    estimate: Annotated[bool, typer.Option("--estimate", help="Add the estimate to a measured time.")] = False,
    max_time: options.MaxTime = None,
) -> None:
    """Measure latency, throughput and memory, beside ONNX Runtime."""
    from deploykit.commands.bench import bench

    def for_people(result: "Benchmark") -> None:
        describe(result)
        if result.cycles and result.cycles.kernels:
            _kernel_cycles(result.cycles)
        elif result.estimate and result.estimate.kernels:
            _kernel_estimates(result.estimate)
        elif result.counts and result.counts.kernels:
            _kernel_counts(result.counts)
        if result.speed and result.speed.profile:
            say()
            say(f"Kernels {'of a host build' if result.speed.host_build else 'as measured'}", "bold")
            _profile(result.speed.profile)

    result = bench(
        artifact, data, device=device, seconds=seconds, profile=profile, estimate=estimate, max_time=max_time
    )
    show(result, for_people)
    if result.time_check and result.time_check.verdict != "PASS":
        raise CheckFailed(f"{result.artifact}: {result.time_check.finding}.")


def describe(result: "Benchmark") -> None:
    say(f"Memory of {result.artifact} on {result.target}", "bold")
    memory = result.memory
    headings = ["weights", "code", "workspace", "at its limits", "state", "stack"]
    counts = [memory.weights, memory.code, memory.workspace, memory.workspace_limit, memory.state, memory.stack]
    table(headings, [["-" if count is None else size(count) for count in counts]])
    if memory.stack_measured is not None:
        say(f"Flash: {size(memory.flash)}. RAM: {size(memory.ram)}. Stack, as measured: {memory.stack_measured:,} B.")
    if result.counts:
        _counts(result.counts)
    if result.cycles:
        _cycles(result.cycles)
    if result.estimate:
        _estimate(result, result.estimate)
    if speed := result.speed:
        say()
        whose = f"Speed of a host build, not of {result.target}," if speed.host_build else "Speed"
        say(f"{whose} on {speed.place}", "bold")
        say(f"{result.work.description} ({result.data}); {counted(speed.threads, 'thread')}", "dim")
        _timings(speed)
    for note in result.notes:
        say(note, "dim")
    if check := result.time_check:
        say(f"{check.verdict}  time; budget: {check.budget}; {check.finding}", STYLES[check.verdict])


def _counts(counts: "Counts") -> None:
    say()
    say(f"Instructions on {counts.place}", "bold")
    about = "" if counts.exact else "about "
    say(f"One call executes {about}{counts.instructions:,} on average, and at most {counts.most_instructions:,}.")


def _cycles(cycles: "Cycles") -> None:
    say()
    say(f"Cycles on {cycles.place}", "bold")
    say(f"The median call takes {cycles.median:,} cycles, and the longest {cycles.most:,}.")
    if cycles.place.kind == "board":
        say(f"The board was as after a reset. The times below are those cycles at {cycles.megahertz:g} MHz.", "dim")
    else:
        say("An emulator's counter says nothing of a chip's speed.", "dim")


def _kernel_cycles(cycles: "Cycles") -> None:
    say()
    say("Kernels as counted", "bold")
    rows = [[k.node, k.kind, k.precision, f"{k.cycles:,}", percent(k.share)] for k in cycles.kernels[:KERNELS_SHOWN]]
    table(["node", "kernel", "precision", "cycles", "share"], rows)
    _unlisted([kernel.share for kernel in cycles.kernels[KERNELS_SHOWN:]])


def _estimate(result: "Benchmark", estimate: "Estimate") -> None:
    say()
    say(f"Estimate for a {estimate.core} at {estimate.megahertz:g} MHz, not a measurement", "bold")
    flash = "" if estimate.wait_states is None else f"; flash with {counted(estimate.wait_states, 'wait state')}"
    say(f"{estimate.work} ({result.data}){flash}", "dim")
    row = [figure(estimate.cycles), duration(estimate.seconds), figure(estimate.steps_per_second)]
    table(["one call", "cycles", "time", "steps a second"], [["estimated mean", *row]])
    if speed := result.own_speed:
        say(f"The measured median is {speed.deploykit.median / estimate.seconds:.2f} times that.")
    if estimate.real_time and estimate.needed_megahertz:
        share, needed = figure(100 * estimate.real_time), figure(estimate.needed_megahertz)
        say(f"That is {share}% of real time, which takes {needed} MHz.", "yellow" * (estimate.real_time > 1))
    if 0 < estimate.traced < 0.9:
        say(f"{estimate.traced:.0%} of it was traced, and the rest is scaled from that.", "dim")


def _kernel_estimates(estimate: "Estimate") -> None:
    say()
    say("Kernels by estimate", "bold")
    rows = [
        [
            *(each.node, each.kind, each.precision, f"{each.cycles:,}", percent(each.share), f"{each.waiting:.0%}"),
            *(f"{each.instructions:,}", f"{each.multiply_adds:,}"),
        ]
        for each in estimate.kernels[:KERNELS_SHOWN]
    ]
    table(["node", "kernel", "precision", "cycles", "share", "for memory", "instructions", "multiply-adds"], rows)
    _unlisted([kernel.share for kernel in estimate.kernels[KERNELS_SHOWN:]])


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
    if speed.deploykit.real_time:
        say(f"That is {figure(100 * speed.deploykit.real_time)}% of real time.")
    if speed.speedup:
        say(f"{speed.speedup:.2f} times as fast as ONNX Runtime, by the medians.")


def _profile(profile: "Profile") -> None:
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
