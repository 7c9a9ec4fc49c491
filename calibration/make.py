"""Write the reference models' sample sets. Run from the repository's root: python -m calibration.make [NAME ...]"""

import argparse
from pathlib import Path

import numpy as np
import soundfile

from models.task import DATA_HELP, NAMES, Task, find_task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--data", type=Path, default=Task.data, help=DATA_HELP)
    options = parser.parse_args()
    for name in options.names:
        task = find_task(name)(options.data)
        for part, samples in zip(("calibration", "evaluation"), task.samples(), strict=True):
            folder = task.samples_path(part)
            folder.mkdir(parents=True, exist_ok=True)
            for number, sample in enumerate(samples):
                if rate := task.recipe.get("sample_rate"):
                    soundfile.write(folder / f"{number:03}.flac", sample["wave"][0], rate)
                else:
                    np.savez_compressed(folder / f"{number:03}.npz", allow_pickle=False, **sample)


if __name__ == "__main__":
    main()
