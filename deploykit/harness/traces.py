"""What an artifact's calls execute under qemu: which kernels they call, and each instruction of some of them.

Tracing is slow, so it takes two runs of the artifact's program. Both write little-endian int64s.

    list     for each kernel that a call runs: its site, multiply-adds and bytes. After each call: -1, 0, 0
    trace    the address of the function that makes a call, each kernel's, and 0. Then it makes the calls
"""

import os
import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from deploykit.artifact import protocol
from deploykit.artifact.manifest import Manifest
from deploykit.compiler.compiled import SiteInfo
from deploykit.errors import DeploykitError
from deploykit.harness.processes import ProgramFailed, last_lines
from deploykit.machines import Target
from deploykit.machines.cores import Core
from deploykit.machines.systems.base import Emulator
from deploykit.machines.tracing import Trace, can_log, logging_to, read_log, replay
from deploykit.samples.inference import Stream

MOST_LOG_BYTES = 120_000_000  # about 1.5 million blocks, which take a few seconds


class Visit(NamedTuple):
    """One run of a kernel."""

    site: int
    multiply_adds: int
    bytes: int

    @property
    def work(self) -> float:
        """Roughly in proportion to its time, among the visits of one site."""
        return self.multiply_adds + self.bytes / 4 + 100


Listing = tuple[Visit, ...]  # of one call


class Executed(NamedTuple):
    instructions: float
    cycles: float  # with all that it reads in the first cache
    code: float  # bytes of distinct instructions


@dataclass(frozen=True)
class TracedCall:
    kernels: list[Executed]  # for each visit, as far as the trace reaches
    driver: Executed | None  # all the rest, if the trace reaches the end
    whole: Executed  # as far as the trace reaches, even into a visit


class CannotTrace(DeploykitError):
    pass


def tracing_emulator(target: Target) -> Emulator:
    try:
        emulator = target.system.emulator(target)
    except DeploykitError as error:
        raise CannotTrace(str(error)) from error
    if not can_log(emulator):
        raise CannotTrace(f"it takes a trace from qemu, which cannot run {target.name}'s code.")
    return emulator


class Tracer:
    def __init__(self, artifact: Path, manifest: Manifest) -> None:
        self.manifest, self._program = manifest, artifact.absolute() / manifest.runner
        self.emulator = tracing_emulator(manifest.target)

    def listed(self, stream: Stream, most_work: float) -> list[Listing]:
        """The first calls, until they have done so much work."""
        calls, visits, work = list[Listing](), list[Visit](), 0.0
        with self._running(self.emulator, "list", [stream]) as process:
            assert process.stdout is not None
            while work < most_work and len(record := process.stdout.read(24)) == 24:
                if (visit := Visit(*struct.unpack("<3q", record))).site >= 0:
                    visits.append(visit)
                else:
                    calls.append(tuple(visits))
                    work, visits = work + sum(each.work for each in visits), []
            if work < most_work:
                process.wait()
        return calls

    def traced(self, streams: Sequence[Stream], listings: Sequence[Listing], core: Core) -> list[TracedCall]:
        """The calls of all the streams in turn, until the log is full."""
        with TemporaryDirectory(prefix="deploykit-") as scratch:
            (log := Path(scratch, "log")).touch()
            with self._running(logging_to(log, self.emulator), "trace", streams) as process:
                assert process.stdout is not None
                words = iter(lambda: int.from_bytes(process.stdout.read(8), "little"), 0)  # type: ignore[union-attr]
                addresses = np.array(list(words), np.uint64)
                while process.poll() is None and log.stat().st_size < MOST_LOG_BYTES:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(timeout=0.05)
            with log.open("rb") as file:
                trace = read_log(file.read(MOST_LOG_BYTES))
        if not len(addresses) or trace.entry_points(addresses)[0] not in trace.starts:
            raise CannotTrace(f"deploykit finds no call in the log of {self.emulator.command[0]}.")
        serial = [_takes_steps(visit, self.manifest.sites[visit.site]) for listing in listings for visit in listing]
        return _calls_in(trace, addresses[0], addresses[1:], serial, self.manifest.target.architecture.name, core)

    @contextmanager
    def _running(self, emulator: Emulator, mode: str, streams: Sequence[Stream]) -> Iterator[subprocess.Popen[bytes]]:
        """A program that still runs at the end is stopped."""
        command, environment = emulator.running([str(self._program), mode, "-"]), {**os.environ, **emulator.environment}
        with TemporaryFile() as calls, TemporaryFile() as errors:
            protocol.write_calls(calls, self.manifest.interface, streams)
            calls.seek(0)
            with subprocess.Popen(command, stdin=calls, stdout=subprocess.PIPE, stderr=errors, env=environment) as run:
                try:
                    yield run
                finally:
                    status = run.poll()
                    run.kill()
            if status:
                raise _failure(status, errors)


def _takes_steps(visit: Visit, site: SiteInfo) -> bool:
    return site.kind == "recurrence" and visit.bytes >= 2 * site.weight_bytes


def _failure(status: int, errors: IO[bytes]) -> DeploykitError:
    errors.seek(0)
    if b"usage:" in errors.read():
        return CannotTrace("an earlier deploykit made this artifact. Compile it again.")
    return ProgramFailed(status, last_lines(errors))


def _calls_in(
    trace: Trace, invoke: int, kernels: np.ndarray, serial: Sequence[bool], architecture: str, core: Core
) -> list[TracedCall]:
    """`serial` marks the visits whose every part reads what the last part stored. Others wait only as they start."""
    calls = list(_spans(trace, np.array([invoke], np.uint64)))
    visits = np.array(list(_spans(trace, kernels)), int).reshape(-1, 2)
    inside, waits = np.zeros((2, len(trace.order)), bool)
    for start, stop in calls:
        inside[start:stop] = True
    for (start, stop), is_serial in zip(visits, serial, strict=False):
        waits[start : stop if is_serial else start + 1] = True
    totals = np.zeros((2, len(trace.order) + 1))
    totals[:, 1:][:, inside] = replay(Trace(trace.blocks, trace.order[inside]), architecture, core, waits[inside])
    totals, sizes = totals.cumsum(axis=1), np.array([len(block.code) for block in trace.blocks])

    def executed(start: int, stop: int) -> np.ndarray:
        return np.r_[totals[:, stop] - totals[:, start], sizes[np.unique(trace.order[start:stop])].sum()]

    found = []
    for start, stop in calls:
        own = visits[(start <= visits[:, 0]) & (visits[:, 1] < stop)]
        parts = [executed(*visit) for visit in own]
        in_kernels = np.concatenate([trace.order[:0], *(trace.order[first:last] for first, last in own)])
        whole = executed(start, stop)
        rest = whole - sum(parts)
        rest[2] = sizes[np.setdiff1d(trace.order[start:stop], in_kernels)].sum()
        driver = Executed(*rest) if stop < len(trace.order) else None
        found.append(TracedCall([Executed(*part) for part in parts], driver, Executed(*whole)))
    return found


def _spans(trace: Trace, functions: np.ndarray) -> Iterator[tuple[int, int]]:
    """Where each run of these functions starts in the trace, and where it has returned or the trace ends."""
    starts, ends = trace.starts, trace.ends
    entries = np.flatnonzero(np.isin(starts, trace.entry_points(functions)))
    returns = {address: np.flatnonzero(starts == address) for address in np.unique(ends[entries - 1])}
    stop = 0
    for entry in entries:
        if entry >= stop:  # or else it is a loop back to the function's first instruction
            later = returns[ends[entry - 1]]
            stop = int(later[place]) if (place := later.searchsorted(entry)) < len(later) else len(starts)
            yield int(entry), stop
