"""deploykit against itself: over threads, over length, and from Python against from C."""

from functools import partial
from pathlib import Path

import numpy as np

import deploykit
from benchmarks.engines import artifact
from benchmarks.report import table
from benchmarks.timing import best_times
from benchmarks.workloads import LONGEST, layer_workload
from deploykit.support.units import duration, size

THREADED_SIZES = (512, 1024)
BINDING_SIZES = (32, 128)
LENGTHS = (1000, 10_000, LONGEST)


def threads(root: Path) -> str:
    rows = []
    for hidden in THREADED_SIZES:
        workload = layer_workload("LSTM", hidden, "whole", root)
        jobs = [partial(artifact(workload, "int8", count), workload.streams[0]) for count in (1, 2)]
        same = np.array_equal(*(job()[0]["y"] for job in jobs))
        one, two = best_times(jobs, rounds=40)
        rows.append([workload.name, duration(one), duration(two), f"{one / two:.2f}x", "yes" if same else "no"])
    return table(["int8 layer", "One thread", "Two threads", "Gain", "Same results"], rows)


def binding(root: Path) -> str:
    rows = []
    for hidden in BINDING_SIZES:
        workload = layer_workload("LSTM", hidden, "step", root)
        calls, job = workload.streams[0], partial(artifact(workload, "int8"), workload.streams[0])
        from_c = from_python = float("inf")
        for _ in range(4):
            speed = deploykit.bench(workload.artifact("int8"), workload.samples, seconds=0.1).speed
            from_c = min(from_c, speed.deploykit.median)
            from_python = min(from_python, best_times([job])[0] / len(calls))
        rows.append([workload.name, *map(duration, (from_c, from_python, from_python - from_c))])
    return table(["int8 step", "From C", "From Python", "The binding's cost"], rows)


def length(root: Path, hidden: int = 128) -> str:
    folder = layer_workload("LSTM", hidden, "last", root).artifact("int8")
    model, random = deploykit.load(folder), np.random.default_rng(0)
    inputs = [{"x": np.float32(random.uniform(-1, 1, (steps, 1, hidden)))} for steps in LENGTHS]
    rows = []
    for steps, feeds, seconds in zip(LENGTHS, inputs, best_times([partial(model.run, x) for x in inputs]), strict=True):
        workspace = deploykit.bench(folder, [feeds], seconds=0.01).memory.workspace
        rows.append([f"{steps:,}", duration(seconds), duration(seconds / steps), size(workspace)])
    return table([f"Steps of an int8 LSTM {hidden}", "Time", "Time a step", "Workspace"], rows)
