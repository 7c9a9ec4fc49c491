"""Run an artifact on samples, and save its results."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

from deploykit.commands.artifacts import Artifact
from deploykit.errors import DeploykitError
from deploykit.files import atomic_folder
from deploykit.harness.provenance import Place
from deploykit.recipe.defaults import BUILD
from deploykit.samples import Data, save_arrays

# In each file's zip comment, because a folder of results looks just like a folder of the user's samples.
MARK = b"deploykit results"


@dataclass(frozen=True)
class Ran:
    artifact: Path
    output: Path
    samples: int
    data: str
    place: Place


def run(
    artifact: str | Path | None = None,
    data: Data | None = None,
    output: str | Path | None = None,
    *,
    device: str | None = None,
) -> Ran:
    """Write one .npz file of results for each sample, under the sample's name."""
    chosen, output = Artifact.at(artifact), Path(output or BUILD / "results")
    samples, called = chosen.samples(data)
    if isinstance(data, str | Path) and Path(data).resolve().is_relative_to(output.resolve()):
        raise DeploykitError(f"{output} holds the samples, and would be replaced. Choose another output path.")
    with atomic_folder(output, _holds_results) as folder, chosen.program(device) as program:
        with program.results(samples, "Running") as results:
            for sample, arrays in results:
                save_arrays(folder / f"{sample.name}.npz", arrays, MARK)
        return Ran(chosen.folder, output, len(samples), called, program.device.place)


def _holds_results(folder: Path) -> bool:
    return all(_is_result(path) for path in folder.iterdir())


def _is_result(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == MARK
