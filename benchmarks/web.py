"""Time deploykit's ES module beside onnxruntime-web, in node, and compare what a page downloads."""

import argparse
import gzip
import json
import subprocess
from pathlib import Path

from benchmarks.engines.onnxruntime import exported_file
from benchmarks.workloads import Workload, layer_workload, recipe_workloads
from deploykit.machines import host
from deploykit.samples import Arrays
from deploykit.support.units import duration, size

PEER = "onnxruntime-web@1.31.1"
# The least of its builds, which has only the CPU back end.
PEER_FILES = ("ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm")
TIMED_CALLS = 20
ENGINES = ("deploykit int8", "deploykit fp32", "onnxruntime-web int8", "onnxruntime-web fp32")


def module(workload: Workload, precision: str) -> Path:
    return workload.artifact(precision, target="wasm32") / "js/model.js"


def as_json(arrays: Arrays) -> dict[str, dict]:
    return {name: {"type": x.dtype.name, "data": x.ravel().tolist(), "dims": x.shape} for name, x in arrays.items()}


def times(workload: Workload, packages: Path) -> dict[str, float]:
    job = {
        "packages": f"{packages}/",
        "modules": {f"deploykit {precision}": str(module(workload, precision)) for precision in ("int8", "fp32")},
        "graphs": {f"onnxruntime-web {p}": str(exported_file(workload, p)) for p in ("int8", "fp32")},
        "calls": [as_json(call) for call in workload.first_steps[:TIMED_CALLS]],
        "first_state": as_json(workload.first_state),
        "state": workload.metadata.state,
    }
    script = Path(__file__).with_suffix(".mjs")
    return json.loads(subprocess.check_output(["node", script], input=json.dumps(job).encode()))


def download(*files: Path) -> str:
    contents = [file.read_bytes() for file in files]
    return f"{size(sum(map(len, contents)))} ({size(sum(len(gzip.compress(each)) for each in contents))})"


def row(workload: Workload, packages: Path) -> list[str]:
    seconds, ours = times(workload, packages), module(workload, "int8")
    gain = min(seconds[engine] for engine in ENGINES[2:]) / seconds[ENGINES[0]]
    runtime = [packages / "node_modules/onnxruntime-web/dist" / file for file in PEER_FILES]
    downloads = download(ours, ours.with_suffix(".wasm")), download(*runtime, exported_file(workload, "int8"))
    return [workload.name, *(duration(seconds[engine]) for engine in ENGINES), f"{gain:.1f}x", *downloads]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.web", description=__doc__)
    parser.add_argument("--sizes", nargs="*", type=int, default=[32, 128, 256, 512], help="of the single layers")
    parser.add_argument("--recipes", type=Path, default=Path("models"), help="holds NAME/deploy.toml for each model")
    parser.add_argument("--models", nargs="*", default=["speaker"], metavar="NAME")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmarks"), help="builds are kept here")
    options = parser.parse_args()
    output = options.output.resolve()
    recipes = {workload.name: workload for workload in recipe_workloads(options.recipes, output)}
    if missing := set(options.models) - set(recipes):
        parser.error(f"there is no {options.recipes / min(missing) / 'deploy.toml'}")
    if not (packages := output / "web").joinpath("node_modules").exists():
        subprocess.run(["npm", "install", "--silent", "--prefix", packages, PEER], check=True)

    layers = [layer_workload(cell, units, "whole", output) for cell in ("LSTM", "GRU") for units in options.sizes]
    node = subprocess.check_output(["node", "--version"], text=True).strip()
    print(f"Measured in node {node} on the host, {host().cpu_name()}, with {PEER}.\n")
    headings = ["", *ENGINES, "int8 gain", "deploykit's download (gzip)", "onnxruntime-web's"]
    for cells in (headings, ["---"] * len(headings)):
        print(f"| {' | '.join(cells)} |")
    for workload in [*layers, *(recipes[name] for name in options.models)]:
        print(f"| {' | '.join(row(workload, packages))} |", flush=True)


if __name__ == "__main__":
    main()
