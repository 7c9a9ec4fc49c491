"""Write the reference models' sample sets. Run from the repository's root: python -m calibration.make [NAME ...]"""

import argparse
from pathlib import Path

import numpy as np

from models.task import NAMES, find_task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    for name in parser.parse_args().names:
        for part, samples in zip(("calibration", "evaluation"), find_task(name)().samples(), strict=True):
            folder = Path(__file__).parent / name / part
            folder.mkdir(parents=True, exist_ok=True)
            for number, sample in enumerate(samples):
                np.savez_compressed(folder / f"{number:03}.npz", allow_pickle=False, **sample)


if __name__ == "__main__":
    main()
