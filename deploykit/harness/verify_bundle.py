"""The artifact's subfolder for verification: its graphs, a few samples, and their fp32 results."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir
from pydantic import BaseModel, ValidationError

from deploykit.accuracy import Budget
from deploykit.artifact.manifest import VERIFY_FOLDER
from deploykit.compiler.compiled import Signature
from deploykit.errors import DeploykitError
from deploykit.graph.files import load_model
from deploykit.graph.reference import Reference
from deploykit.metadata import Metadata
from deploykit.samples import Arrays, Interface, Sample, Samples, random_samples, save_arrays
from deploykit.samples.sources import Source, read_npz

NOTES, FP32_GRAPH, QUANTIZED_GRAPH, SAMPLES, RESULTS = "kept.json", "fp32.onnx", "quantized.onnx", "samples", "results"
# Every compile pays for these. Small samples are many, so that one changed sequence is not a large share.
MAX_SAMPLES, ENOUGH_BYTES = 64, 1 << 20
MAX_CALLS, MAX_FRAMES = 256, 16_384
# A strided front end takes no short input, and a table of positions no long one.
RANDOM_LENGTHS = (32, 512, 4096, 8, 1)
# In a graph from another tool, these turn a difference in the last bit into a whole step.
ROUNDING = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeLSTM"}
CAUTIONS = {
    "random": "The samples are random: they check the code, but say little about accuracy on real data.",
    "calibration": "Accuracy was measured on calibration samples, which flatter a quantized model.",
}

Origin = Literal["evaluation", "calibration", "random"]
Replayed = tuple[list[Arrays], list[Arrays]]  # one sample's calls, and their results


class Notes(BaseModel):
    origin: Origin | None  # of the samples; None when there are none
    problems: list[str]  # why better samples were not kept
    fp32_missing: str | None  # why there is no fp32 graph
    decoder: bool
    budget: dict[str, Any]


class Kept:
    """Reads what `keep_reference` wrote."""

    def __init__(self, artifact: Path) -> None:
        self.folder = artifact / VERIFY_FOLDER
        if not (self.folder / NOTES).is_file():
            raise DeploykitError(
                f"{self.folder} is missing, and with it the fp32 model and the kept samples. "
                "Use the artifact as `compile` wrote it."
            )
        try:
            self.notes = Notes.model_validate_json((self.folder / NOTES).read_bytes())
            self.budget = Budget(**self.notes.budget)
        except (ValidationError, TypeError) as cause:
            raise DeploykitError(f"{self.folder / NOTES} is damaged. Compile the artifact again.") from cause

    def fp32_model(self) -> ir.Model:
        if self.notes.fp32_missing:
            raise DeploykitError(
                f"there is no fp32 model to compare with: when the artifact was compiled, {self.notes.fp32_missing}. "
                "Name it with --reference."
            )
        return load_model(self.folder / FP32_GRAPH)

    @property
    def is_quantized(self) -> bool:
        return (self.folder / QUANTIZED_GRAPH).exists()

    def compiled_model(self) -> ir.Model:
        return load_model(self.folder / (QUANTIZED_GRAPH if self.is_quantized else FP32_GRAPH))

    def samples(self, interface: Interface) -> Samples:
        if self.notes.origin is None:
            raise DeploykitError(f"the artifact has no kept samples: {self.notes.problems[-1]} Give some with --data.")
        return Samples(self.folder / SAMPLES, interface)

    def results(self, sample: Sample) -> Arrays:
        path = self.folder / RESULTS / f"{sample.name}.npz"
        return Source(sample.name, str(path), lambda: read_npz(path)).read()

    def cautions(self) -> list[str]:
        """What limits the worth of a figure from the kept samples."""
        problems = [f"When it was compiled, {problem}" for problem in self.notes.problems]
        origin = self.notes.origin
        return problems + ([CAUTIONS[origin]] if origin in CAUTIONS else [])


def keep_reference(folder: Path, model: ir.Model, model_path: Path, signature: Signature) -> list[Replayed]:
    """Fill `folder`, and return the kept samples. Without its fp32 file, a quantized graph gives their results."""
    metadata = Metadata.of(model)
    for part in (SAMPLES, RESULTS):
        (folder / part).mkdir(parents=True)
    fp32, missing = model, None
    if metadata.quantization is not None:
        ir.save(model, folder / QUANTIZED_GRAPH)
        try:
            fp32 = fp32_source(metadata, model_path)
        except DeploykitError as error:
            missing = str(error)
    if not missing:
        ir.save(fp32, folder / FP32_GRAPH)

    interface = Interface.of_compiled(signature, metadata.stream)
    problems: dict[Origin, str] = {}
    origin, kept = None, []
    for source, data in _sources(metadata, model_path):
        try:
            samples = (
                random_samples(fp32, length=data, interface=interface)
                if isinstance(data, int)
                else Samples(data, interface)
            )
            origin, kept = source, list(_replayed(samples, fp32))
            break
        except (DeploykitError, OSError) as error:
            problems[source] = f"the {source} samples could not be used: {str(error).rstrip('.')}."
    for sample, (_, results) in kept:
        save_arrays(folder / SAMPLES / f"{sample.name}.npz", sample.arrays | sample.extras)
        save_arrays(folder / RESULTS / f"{sample.name}.npz", interface.join(results))

    budget = Budget() if metadata.quantization is None and _rounds(model) else Budget.recorded(metadata.quantization)
    notes = Notes(
        origin=origin,
        problems=[problem for source, problem in problems.items() if source != origin],
        fp32_missing=missing,
        decoder=bool(metadata.decode),
        budget=budget.record(),
    )
    (folder / NOTES).write_text(notes.model_dump_json(indent=1), encoding="utf-8")
    return [replayed for _, replayed in kept]


def fp32_source(metadata: Metadata, model_path: Path) -> ir.Model:
    path = model_path.parent / (metadata.source or "")
    if not path.is_file():
        raise DeploykitError(f"its fp32 file ({metadata.source}) was not beside {model_path.name}")
    if hashlib.sha256(path.read_bytes()).hexdigest() != metadata.source_sha256:
        raise DeploykitError(f"its fp32 file ({metadata.source}) had changed since it was quantized")
    return load_model(path)


def _sources(metadata: Metadata, model_path: Path) -> Iterator[tuple[Origin, Path | int]]:
    """Best first: a path, or the length of random samples."""
    origins: tuple[Origin, ...] = ("evaluation", "calibration")
    yield from ((origin, model_path.parent / metadata.data[origin]) for origin in origins if origin in metadata.data)
    yield from (("random", length) for length in RANDOM_LENGTHS)


def _replayed(samples: Samples, model: ir.Model) -> Iterator[tuple[Sample, Replayed]]:
    reference, interface, size = Reference(model), samples.interface, 0
    for whole in samples.spread(MAX_SAMPLES):
        sample = _shortened(whole, interface)
        calls = list(interface.calls(sample.arrays))
        results = reference.run_stream(calls)
        yield sample, (calls, results)
        size += sum(array.nbytes for arrays in calls + results for array in arrays.values())
        if size > ENOUGH_BYTES:
            break


def _shortened(sample: Sample, interface: Interface) -> Sample:
    """The start of a long stream. Its labels would no longer fit it."""
    if interface.stacks_calls:
        arrays = {name: array[:MAX_CALLS] for name, array in sample.arrays.items()}
    else:
        arrays = interface.frames(sample.arrays, 0, MAX_FRAMES)
    if all(array.shape == sample.arrays[name].shape for name, array in arrays.items()):
        return sample
    return Sample(sample.name, sample.place, {name: array.copy() for name, array in arrays.items()}, {})


def _rounds(model: ir.Model) -> bool:
    return any(
        node.op_type in ROUNDING or any(value.dtype == ir.DataType.FLOAT16 for value in node.outputs)
        for node in model.graph.all_nodes()
    )
