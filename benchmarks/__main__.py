"""Time deploykit beside ONNX Runtime, OpenVINO, ncnn and PyTorch. Run from the repository's root."""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks import report, scaling
from benchmarks.chart import chart
from benchmarks.compare import Row, compare
from benchmarks.workloads import STEPS, Workload, layer_workload, recipe_workloads
from deploykit import DeploykitError

TITLES = {
    "layers": f"Single layers, {STEPS} steps a call",
    "steps": "Single layers, one step a call",
    "models": "Whole models",
    "threads": "Two threads",
    "binding": "The Python binding",
    "length": "Long sequences",
}
SCALING = {"threads": scaling.threads, "binding": scaling.binding, "length": scaling.length}
CHARTED = ("models", "layers")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--cells", nargs="+", choices=["LSTM", "GRU"], default=["LSTM", "GRU"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[32, 128, 256, 512, 1024])
    parser.add_argument("--recipes", type=Path, default=Path("models"), help="holds NAME/deploy.toml for each model")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="only these of the recipes")
    parser.add_argument("--recompile", action="store_true", help="compile again from the kept ONNX files")
    parser.add_argument("--chart", type=Path, help="where the SVG goes; by default beside results.md")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmarks"), help="builds are kept here")
    options = parser.parse_args()
    found = [workload.name for workload in recipe_workloads(options.recipes, options.output)]
    if "models" in options.parts and (missing := set(options.models or found or ["NAME"]) - set(found)):
        parser.error(f"there is no {options.recipes / min(missing) / 'deploy.toml'}")
    return options


def workloads(part: str, options: argparse.Namespace) -> list[Workload]:
    if part == "models":
        found = recipe_workloads(options.recipes, options.output)
        return [workload for workload in found if not options.models or workload.name in options.models]
    form = "whole" if part == "layers" else "step"
    return [layer_workload(cell, size, form, options.output) for cell in options.cells for size in options.sizes]


def compared(part: str, options: argparse.Namespace) -> tuple[list[Row], list[str]]:
    """The rows, and a line for each workload that deploykit refused."""
    rows, refusals = [], []
    for workload in workloads(part, options):
        print(f"{part}: {workload.name}", file=sys.stderr)
        try:
            rows.append(compare(workload))
        except DeploykitError as error:
            refusals.append(f"deploykit cannot run {workload.name}: {error}")
    return rows, refusals


def main() -> int:
    options = parse()
    options.output.mkdir(parents=True, exist_ok=True)
    if options.recompile:
        for folder in list(options.output.glob("*/**/artifacts")):
            shutil.rmtree(folder)

    sections, panels, refused = [report.machine()], {}, False
    for part in options.parts:
        sections.append(f"## {TITLES[part]}")
        if part in SCALING:
            sections.append(SCALING[part](options.output))
        else:
            rows, refusals = compared(part, options)
            sections += ([report.comparison(rows)] if rows else []) + refusals
            refused |= bool(refusals)
            if rows and part in CHARTED:
                panels[TITLES[part]] = rows
        (options.output / "results.md").write_text("\n\n".join(sections) + "\n")
    if panels:
        (options.chart or options.output / "speed.svg").write_text(chart(panels, report.machine()))
    print("\n\n".join(sections))
    return int(refused)


if __name__ == "__main__":
    sys.exit(main())
