"""Write the reference models' sample sets. Run from the repository's root: python -m calibration.make [NAME ...]"""

import argparse
from pathlib import Path

import numpy as np
import soundfile

from models.task import DATA_HELP, NAMES, Task, Tensors, find_task


def write(samples: list[Tensors], folder: Path, sample_rate: int | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples):
        if sample_rate:
            soundfile.write(folder / f"{number:03}.flac", sample["wave"][0], sample_rate)
        else:
            np.savez_compressed(folder / f"{number:03}.npz", allow_pickle=False, **sample)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--data", type=Path, default=Task.data, help=DATA_HELP)
    options = parser.parse_args()
    for name in options.names:
        task = find_task(name)(options.data)
        for part, samples in zip(("calibration", "evaluation"), task.samples(), strict=True):
            write(samples, task.samples_path(part), task.recipe.get("sample_rate"))
        for folder, samples in task.other_samples().items():
            write(samples, folder)


if __name__ == "__main__":
    main()
