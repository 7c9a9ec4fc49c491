"""deploykit against itself: from Python and from C, over threads, and over length."""

from functools import partial
from pathlib import Path

import numpy as np

import deploykit
from benchmarks.compare import call_times
from benchmarks.engines.artifact import compiled
from benchmarks.report import table
from benchmarks.timing import best_times
from benchmarks.workloads import LONGEST, layer_workload
from deploykit.support.units import duration, size


def overhead(root: Path) -> str:
    """Holds the subtraction of the idle model's time to the artifact's own C program."""
    rows = []
    for hidden, form in ((32, "step"), (128, "step"), (128, "whole")):
        workload = layer_workload("LSTM", hidden, form, root)
        ((whole, idle),) = call_times(workload, [compiled(workload, "int8")])
        from_c = deploykit.bench(workload.artifact("int8"), workload.samples, seconds=0.2).speed.deploykit.median
        name = f"{workload.name}, {'one step' if form == 'step' else 'a sequence'}"
        rows.append([name, *map(duration, (whole, idle, whole - idle, from_c))])
    return table(["int8", "From Python", "The idle model", "The difference", "From C"], rows)


def threads(root: Path) -> str:
    workload = layer_workload("LSTM", 512, "whole", root)
    jobs = [partial(compiled(workload, "int8", count).run, workload.timed[0]) for count in (1, 2)]
    same = np.array_equal(*(job()[0]["y"] for job in jobs))
    one, two = best_times(jobs, rounds=40)
    row = [workload.name, duration(one), duration(two), f"{one / two:.2f}x", "yes" if same else "no"]
    return table(["int8, 100 steps", "One thread", "Two threads", "Gain", "Same results"], [row])


def length(root: Path, hidden: int = 128) -> str:
    folder, random, rows = layer_workload("LSTM", hidden, "last", root).artifact("int8"), np.random.default_rng(0), []
    for steps in (1000, LONGEST):
        measured = deploykit.bench(folder, [{"x": np.float32(random.uniform(-1, 1, (steps, 1, hidden)))}], seconds=0.3)
        rows.append([f"{steps:,}", duration(measured.speed.deploykit.median / steps), size(measured.memory.workspace)])
    return table([f"Steps of an int8 LSTM {hidden}", "A step, from C", "Workspace"], rows)
