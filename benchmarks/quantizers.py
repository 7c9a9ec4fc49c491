"""Compare the accuracy and size of `deploykit quantize` with ONNX Runtime's quantizers, each on its defaults.

Run from the repository's root: python -m benchmarks.quantizers [FOLDER ...]
"""

import argparse
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static

from benchmarks import engines
from benchmarks.workloads import Workload, recipe_workloads
from deploykit.accuracy import Comparison
from deploykit.artifact.manifest import read_manifest
from deploykit.graph.files import load_model
from deploykit.graph.interface import model_interface
from deploykit.graph.reference import Reference
from deploykit.samples import Arrays, Samples
from deploykit.support.units import decibels, percent, size

HEADINGS = ["Model", "fp32 file", "deploykit", "size", "ORT dynamic", "size", "ORT static", "size"]


class Calls(CalibrationDataReader):
    """Each call of the calibration samples, with the state that the fp32 model has there."""

    def __init__(self, workload: Workload) -> None:
        self.calls = self._each(workload)

    def get_next(self) -> Arrays | None:
        return next(self.calls, None)

    @staticmethod
    def _each(workload: Workload) -> Iterator[Arrays]:
        reference, samples = (
            Reference(workload.model),
            Samples(workload.recipe.data.calibration, model_interface(workload.model)),
        )
        for sample in samples:
            state = workload.first_state
            for call in samples.interface.calls(sample.arrays):
                yield call | state
                results = reference.run(call | state)
                state = {name: results[output] for name, output in workload.metadata.state.items()}


def dynamic(workload: Workload, path: Path) -> None:
    quantize_dynamic(workload.onnx(), path, extra_options={"EnableSubgraph": True})


def static(workload: Workload, path: Path) -> None:
    quantize_static(workload.onnx(), path, Calls(workload))


def cells(workload: Workload, results: Iterable[Arrays], file: Path) -> list[str]:
    reference, comparison = Reference(workload.model), Comparison(sequences=bool(workload.metadata.decode))
    for sample, got in zip(workload.samples, results, strict=True):
        comparison.add(reference.run_sample(sample.arrays), got)
    accuracy = comparison.result()
    figure = percent(accuracy.agreement) if workload.metadata.decode else decibels(accuracy.snr)
    return [figure, f"{file.stat().st_size / workload.onnx().stat().st_size:.2f}"]


def ours(workload: Workload) -> list[str]:
    artifact, run, interface = workload.artifact("int8"), engines.artifact(workload, "int8"), workload.samples.interface
    results = (interface.join(run(calls)) for calls in workload.streams)
    return cells(workload, results, artifact / read_manifest(artifact).library)


def theirs(workload: Workload, quantizer: Callable[[Workload, Path], None]) -> list[str]:
    path = workload.folder / f"ort-{quantizer.__name__}.onnx"
    try:
        quantizer(workload, path)
        workload.metadata.store(model := load_model(path))
        run = Reference(model).run_sample
        return cells(workload, (run(sample.arrays) for sample in workload.samples), path)
    except Exception as error:  # a peer's failure is a result
        logging.error("%s, %s: %s", workload.name, quantizer.__name__, error)
        return ["fails", "-"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path("models")], help="each holds NAME/deploy.toml")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    print("|", " | ".join(HEADINGS), "|\n|" + " --- |" * len(HEADINGS))
    for each in (workload for folder in options.folders for workload in recipe_workloads(folder, options.output)):
        figures = [size(each.onnx().stat().st_size), *ours(each), *theirs(each, dynamic), *theirs(each, static)]
        print(f"| `{each.name}` |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    main()
