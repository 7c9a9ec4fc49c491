"""Time deploykit beside LiteRT, ONNX Runtime, OpenVINO, ncnn and PyTorch. Run from the repository's root."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report, scaling
from benchmarks.chart import chart
from benchmarks.compare import Row, compare
from benchmarks.engines.artifact import build
from benchmarks.trials import PROCESSES, try_peers
from benchmarks.workloads import STEPS, Workload, layer_workload, recipe_workloads, remove_builds
from deploykit import DeploykitError

COMPARED = {
    "models": "Whole models",
    "layers": f"Single layers, {STEPS} steps a call",
    "steps": "Single layers, one step a call",
}
SCALING = {
    "overhead": ("The cost of Python", scaling.overhead),
    "threads": ("Two threads", scaling.threads),
    "length": ("Long sequences", scaling.length),
}
CHARTED = ("models", "layers")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*COMPARED, *SCALING], default=[*COMPARED, *SCALING])
    parser.add_argument("--cells", nargs="+", choices=["LSTM", "GRU"], default=["LSTM", "GRU"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[32, 128, 512])
    parser.add_argument("--recipes", nargs="+", type=Path, default=[Path("models")], help="each holds NAME/deploy.toml")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="only these of the recipes")
    parser.add_argument("--prepare", action="store_true", help="only export, and convert and check the peers' models")
    parser.add_argument("--rebuild", action="store_true", help="quantize and compile again, from the kept exports")
    parser.add_argument("--chart", type=Path, help="where the SVG goes; by default beside results.md")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmarks"), help="builds are kept here")
    options = parser.parse_args()
    found = [workload.name for workload in workloads("models", options)]
    if "models" in options.parts and (missing := set(options.models or found or ["NAME"]) - set(found)):
        parser.error(f"there is no {min(missing)}/deploy.toml in {' or '.join(map(str, options.recipes))}")
    return options


def workloads(part: str, options: argparse.Namespace) -> list[Workload]:
    if part == "models":
        found = [workload for folder in options.recipes for workload in recipe_workloads(folder, options.output)]
        return sorted((w for w in found if not options.models or w.name in options.models), key=lambda w: w.name)
    form = "whole" if part == "layers" else "step"
    return [layer_workload(cell, size, form, options.output) for cell in options.cells for size in options.sizes]


def compared(chosen: list[Workload]) -> tuple[list[Row], list[str]]:
    """The rows, and a line for each workload that deploykit refused."""
    rows, refusals = [], []
    for workload in chosen:
        print(f"Timing {workload.folder.name}", file=sys.stderr)
        try:
            rows.append(compare(workload))
        except DeploykitError as error:
            refusals.append(f"deploykit cannot run {workload.name}: {error}")
    return rows, refusals


def main() -> int:
    options = parse()
    options.output.mkdir(parents=True, exist_ok=True)
    chosen = {part: workloads(part, options) for part in COMPARED if part in options.parts}
    every = [workload for own in chosen.values() for workload in own]
    if options.prepare:
        for workload in every:
            print(f"Preparing {workload.folder.name}", file=sys.stderr)
            try_peers(workload)
        return 0
    if options.rebuild:
        remove_builds(options.output)
    with ProcessPoolExecutor(mp_context=PROCESSES) as pool:
        for workload in every:
            pool.submit(build, workload)  # a refusal comes again in `compare`, which reports it

    sections, measured, refused = [], {}, False
    for part, own in chosen.items():
        rows, refusals = compared(own)
        sections += [f"### {COMPARED[part]}", *([report.times(rows)] if rows else []), *refusals]
        refused |= bool(refusals)
        if rows:
            measured[part] = rows
    for part, rows in measured.items():
        sections += [f"### Accuracy and size: {COMPARED[part].lower()}", report.accuracies(rows)]
    for title, measure in (SCALING[part] for part in SCALING if part in options.parts):
        sections += [f"### {title}", measure(options.output)]

    summary = [report.summary({COMPARED[part]: rows for part, rows in measured.items()})] if measured else []
    results = "\n\n".join([report.machine(), *summary, *sections])
    (options.output / "results.md").write_text(results + "\n")
    if panels := {COMPARED[part]: rows for part, rows in measured.items() if part in CHARTED}:
        (options.chart or options.output / "speed.svg").write_text(chart(panels, report.machine()))
    print(results)
    return int(refused)


if __name__ == "__main__":
    sys.exit(main())
