"""Score the reference models in PyTorch and as fp32 and int8 artifacts, and print the table of the manual.

Run from the repository's root: python -m models.evaluate [NAME ...] [--share 0.2]
It exits 1 if an artifact's score is worse than its source's by over 1% and by over one sample.
"""

import argparse
import sys
from itertools import pairwise
from pathlib import Path

import torch

import deploykit
from deploykit.artifact.manifest import read_manifest
from deploykit.support.units import size
from models.task import DATA_HELP, NAMES, Task, find_task

HEADINGS = "Model|Metric|Baseline|PyTorch|fp32|int8|fp32 library|int8 library|Workspace|State"


def build(task: Task, folder: Path, share: float | None) -> tuple[Path, Path]:
    """The fp32 and the int8 artifact, for this machine."""
    exported = deploykit.export(task.recipe_path, folder / "fp32.onnx").path
    max_size = int(share * exported.stat().st_size) if share else None
    deploykit.quantize(exported, folder / "int8.onnx", max_size=max_size)
    for precision in ("fp32", "int8"):
        deploykit.compile(folder / f"{precision}.onnx", folder / precision, name=task.name)
    return folder / "fp32", folder / "int8"


def measure(task: Task, folder: Path, share: float | None) -> tuple[list[str], bool]:
    """A row of the table, and whether each stage kept the score."""
    split, net, artifacts = task.split(), task.trained(), build(task, folder, share)
    runs = [lambda inputs: task.predict(net, inputs), *(deploykit.load(artifact).run for artifact in artifacts)]
    scores = [task.score([run(example.inputs) for example in split.held_out], split.held_out) for run in runs]

    is_share = task.metric.endswith("accuracy")
    losses = [(before - after) * (1 if task.higher_is_better else -1) for before, after in pairwise(scores)]
    allowed = max(0.01 * scores[0], is_share / len(split.held_out))
    figures = [f"{score:.1%}" if is_share else f"{score:#.4g}" for score in (task.baseline(split), *scores)]
    manifests = [read_manifest(artifact) for artifact in artifacts]
    libraries = [(artifact / m.library).stat().st_size for artifact, m in zip(artifacts, manifests, strict=True)]
    memory = manifests[-1].memory
    sizes = [size(count) for count in (*libraries, memory.workspace_limit, memory.state)]
    return [f"`{task.name}`", task.metric, *figures, *sizes], max(losses) <= allowed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--data", type=Path, default=Task.data, help=DATA_HELP)
    parser.add_argument("--share", type=float, help="fit each quantized library into this share of its fp32 ONNX file")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/reference-models"))
    options = parser.parse_args()
    torch.set_num_threads(1)

    headings, missed = HEADINGS.split("|"), []
    print("|", " | ".join(headings), "|\n|" + " --- |" * len(headings))
    for name in options.names:
        row, kept = measure(find_task(name)(options.data), options.output / name, options.share)
        print("|", " | ".join(row), "|", flush=True)
        missed += [] if kept else [name]
    if missed:
        print("These lost more than 1%:", ", ".join(missed), file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
