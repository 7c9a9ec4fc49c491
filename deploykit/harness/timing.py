"""Latency of an artifact's program, and of ONNX Runtime on the same calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from deploykit.graph import session
from deploykit.graph.reference import Reference
from deploykit.samples import Arrays, Interface, Samples
from deploykit.samples.audio import sound_seconds
from deploykit.support import isolation
from deploykit.support.units import counted
from deploykit.symbolic.axes import is_batch


@dataclass(frozen=True)
class Work:
    """What is timed. A step is one position along the longest dynamic dimension or, where there is none, one call."""

    description: str
    calls: int
    steps_per_call: float
    sound_per_call: float  # seconds; 0 unless the model takes a waveform

    @classmethod
    def of(cls, samples: Samples) -> Self:
        interface = samples.interface
        sounds = [sound_seconds(call, interface) for sample in samples for call in interface.calls(sample.arrays)]
        calls = len(sounds)
        sizes = [{"calls": 1} | interface.sizes(sample.arrays) for sample in samples]
        parts, totals = [counted(len(samples), "sample")], []
        if calls != len(samples):
            parts.append(counted(calls, "call"))
        for name in interface.bounds:
            least, most = min(size[name] for size in sizes), max(size[name] for size in sizes)
            parts.append(f"{name} = {least:,}" + f" to {most:,}" * (most > least))
            if not is_batch(name):
                totals.append(sum(size[name] * size["calls"] for size in sizes))
        return cls(", ".join(parts), calls, max(totals, default=calls) / calls, sum(sounds) / calls)

    def share_of_real_time(self, seconds_per_call: float) -> float | None:
        return seconds_per_call / self.sound_per_call if self.sound_per_call else None


def steps_in(call: Arrays, interface: Interface) -> int:
    sizes = (pair for tensor in interface.inputs for pair in zip(tensor.shape, call[tensor.name].shape, strict=True))
    return max((length for size, length in sizes if isinstance(size, str) and not is_batch(size)), default=1)


@dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    calls: int
    median: float
    p99: float
    slowest: float  # the longest of each call's own medians
    steps_per_second: float
    real_time: float | None  # for sound: the share of its duration that the calls take

    @classmethod
    def of(cls, figures: dict[str, Any], work: Work) -> Self:
        """From the program's own figures."""
        median, p99, mean = (max(figures[f"{key}_ns"], 1) / 1e9 for key in ("median", "p99", "mean"))
        slowest = figures.get("slowest_ns", 0) / 1e9 or p99  # an earlier deploykit's program does not give it
        return cls(figures["calls"], median, p99, slowest, work.steps_per_call / mean, work.share_of_real_time(mean))

    @classmethod
    def of_calls(cls, times: Sequence[float], work: Work) -> Self:
        """From each one's nanoseconds."""
        figures = {"median_ns": np.median(times), "p99_ns": np.percentile(times, 99), "mean_ns": np.mean(times)}
        figures["slowest_ns"] = np.max(times)
        return cls.of({key: float(value) for key, value in figures.items()} | {"calls": len(times)}, work)


def time_onnxruntime(model: ir.Model, samples: Samples, work: Work, seconds: float, threads: int) -> Timing:
    streams = [list(samples.interface.calls(sample.arrays)) for sample in samples]
    return Timing.of_calls(Reference(model, threads, timed=True).time(streams, seconds), work)


def onnxruntime_name() -> str:
    return f"ONNX Runtime {isolation.call(session.version)}"
