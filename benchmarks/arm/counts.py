"""Count the instructions of deploykit, ONNX Runtime and ncnn under qemu-aarch64. Instructions are not cycles.

Run from the repository's root: sh benchmarks/arm/root.sh && python -m benchmarks.arm.counts
"""

import argparse
import os
import pickle
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.engines import ncnn, onnxruntime
from benchmarks.report import table
from benchmarks.workloads import Workload, layer_workload, recipe_workloads
from deploykit.accuracy import Accuracy, Comparison
from deploykit.graph.reference import Reference
from deploykit.machines import find_target
from deploykit.samples import Arrays

HERE = Path(__file__).parent
ENGINES = ("deploykit int8", "ONNX Runtime int8", "ONNX Runtime fp32", "ncnn int8", "ncnn fp16")
MOST_CALLS = 20  # of a model that keeps a state


class Core(NamedTuple):
    target: str
    part: int  # its number in /proc/cpuinfo, by which the peers choose kernels
    features: str


CORES = {
    "A76": Core("rk3588", 0xD0B, "fp asimd crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc asimddp"),
    "A72": Core("rpi4", 0xD08, "fp asimd crc32 cpuid"),
}


class Job(NamedTuple):
    """For guest.py."""

    function: str
    arguments: tuple
    calls: list[Arrays]


def jobs(workload: Workload, core: Core) -> Iterator[Job]:
    """In the order of `ENGINES`. ncnn's converter fails on whole models, so it gets single layers alone."""
    stream, state = workload.first_steps, workload.metadata.state
    calls = stream[: MOST_CALLS + 1] if len(stream) > 1 else stream * 2
    yield Job("deploykit", (str(workload.artifact("int8", target=core.target)),), calls)
    for precision in ("int8", "fp32"):
        path = onnxruntime.exported_file(workload, precision)
        yield Job("onnxruntime", (str(path), workload.first_state, dict(state)), calls)
    if workload.is_layer:
        yield Job("ncnn", (str(ncnn.write_layer(workload, "int8")), False), calls)
        yield Job("ncnn", (str(ncnn.write_layer(workload, "fp32")), True), calls)


def emulate(work: list[Job], core: Core, root: Path) -> list[tuple[int, list[Arrays]]]:
    """Each job's instructions and results. qemu looks for each file under `root` first."""
    (root / "proc").mkdir(exist_ok=True)
    lines = ["processor\t: 0", f"Features\t: {core.features}", "CPU implementer\t: 0x41", "CPU architecture: 8"]
    processor = "\n".join([*lines, "CPU variant\t: 0x0", f"CPU part\t: {core.part:#x}", "CPU revision\t: 0", "\n"])
    cores = (processor.replace("0", str(number), 1) for number in range(os.cpu_count() or 1))
    (root / "proc/cpuinfo").write_text("".join(cores))
    plugin, given, results = (root / name for name in ("counter.so", "jobs.pickle", "results.pickle"))
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", HERE / "counter.c", "-o", plugin], check=True)
    given.write_bytes(pickle.dumps([tuple(job) for job in work]))

    qemu = ["qemu-aarch64", "-cpu", find_target(core.target).emulator, "-L", root, "-plugin", plugin]
    python = {"PYTHONHOME": f"{root}/usr", "PYTHONPATH": f"{root}/site", "PYTHONHASHSEED": "0"}
    command = [*qemu, root / "usr/bin/python3.11", HERE / "guest.py", given, results]
    done = subprocess.run(command, env=os.environ | python, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"the emulated run failed:\n{done.stderr}")
    counts = re.findall(r"^instructions (\d+)$", done.stderr, re.M)[1::2]
    return list(zip(map(int, counts), pickle.loads(results.read_bytes()), strict=True))


def row(workload: Workload, calls: list[Arrays], counted: list[tuple[int, list[Arrays]]]) -> list[str]:
    expected, cells = Reference(workload.model).run_stream(calls)[1:], []
    join = workload.samples.interface.join
    for count, results in counted:
        comparison = Comparison(sequences=bool(workload.metadata.decode))
        comparison.add(join(expected), join(results))
        cells.append(f"{count / len(results) / 1000:,.0f}{_loss(comparison.result())}")
    ours, *peers = (count for count, _ in counted)
    return [workload.name, *cells, *["-"] * (len(ENGINES) - len(cells)), f"{min(peers) / ours:.1f}x"]


def _loss(accuracy: Accuracy) -> str:
    if accuracy.snr is None:
        return f" ({accuracy.agreement:.1%})"
    return f" ({accuracy.snr:.0f} dB)" if accuracy.snr < 90 else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cores", nargs="+", choices=CORES, default=list(CORES))
    parser.add_argument("--layers", nargs="*", default=["LSTM-32", "LSTM-128", "GRU-128"])
    parser.add_argument("--recipes", type=Path, default=Path("models"), help="holds NAME/deploy.toml for each model")
    parser.add_argument("--models", nargs="*", metavar="NAME", help="only these of the recipes")
    parser.add_argument("--root", type=Path, default=Path("build/benchmarks/arm64"), help="what root.sh made")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmarks"), help="builds are kept here")
    options = parser.parse_args()
    if not (options.root / "site").is_dir():
        parser.error(f"there is no arm64 Python in {options.root}. Run: sh benchmarks/arm/root.sh {options.root}")
    layers = (name.split("-") for name in options.layers)
    workloads = [layer_workload(cell, int(size), "whole", options.output) for cell, size in layers]
    found = recipe_workloads(options.recipes, options.output)
    workloads += [each for each in found if options.models is None or each.name in options.models]

    for name in options.cores:
        work = [list(jobs(workload, CORES[name])) for workload in workloads]
        counted = iter(emulate([job for own in work for job in own], CORES[name], options.root.resolve()))
        rows = [row(w, own[0].calls, [next(counted) for _ in own]) for w, own in zip(workloads, work, strict=True)]
        print(table([f"Cortex-{name}, thousands a call", *ENGINES, "Gain"], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
