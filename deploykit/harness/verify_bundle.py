"""The artifact's subfolder for verification: its graphs, where the user's samples lie, and some inputs with results.

The inputs are made up, unless the user asks for their own to be kept.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir
from pydantic import BaseModel, ValidationError

from deploykit.accuracy import Budget
from deploykit.artifact.manifest import VERIFY_FOLDER
from deploykit.errors import DeploykitError
from deploykit.frontends import read_model
from deploykit.graph.files import load_model
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference
from deploykit.harness.replays import MAX_SAMPLES, Replay, made_up_replays, real_replays
from deploykit.samples import Arrays, Interface, Sample, Samples, save_arrays
from deploykit.samples.sources import SampleSource, read_npz
from deploykit.support.files import file_hash

NOTES, FP32_GRAPH, QUANTIZED_GRAPH, SAMPLES, RESULTS = "kept.json", "fp32.onnx", "quantized.onnx", "samples", "results"
# In a graph from another tool, these turn a difference in the last bit into a whole step.
ROUNDING = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeLSTM"}
CAUTIONS = {
    "random": "The samples are random: they check the code, but say little about accuracy on real data.",
    "calibration": "Accuracy was measured on calibration samples, which flatter a quantized model.",
}
# The cause may quote a cell or a text, which the artifact must not hold.
_UNUSABLE = "the {} samples could not be used. To see why, give them with --data."

Origin = Literal["evaluation", "calibration", "random"]
_REAL: tuple[Origin, ...] = ("evaluation", "calibration")  # best first


class Notes(BaseModel):
    origin: Origin | None  # of the samples in the bundle; None when there are none
    data: dict[Origin, str] = {}  # the user's samples, by their path from the artifact's folder
    problems: list[str]  # why better samples cannot be used
    fp32_missing: str | None  # why there is no fp32 graph
    decoder: bool
    budget: dict[str, Any]


@dataclass(frozen=True)
class DefaultSamples:
    """What a command takes when it is given no data."""

    samples: Samples
    origin: Origin
    in_bundle: bool
    cautions: tuple[str, ...]  # what limits the worth of a figure from them

    @property
    def description(self) -> str:
        return f"{self.origin} samples kept in the artifact" if self.in_bundle else f"the {self.origin} samples"


class VerifyBundle:
    """Reads what `write_bundle` wrote."""

    def __init__(self, artifact: Path) -> None:
        self.folder = artifact / VERIFY_FOLDER
        if not (self.folder / NOTES).is_file():
            raise DeploykitError(
                f"{self.folder} is missing, and with it the fp32 model and the way to the samples. "
                "Use the artifact as `compile` wrote it."
            )
        try:
            self.notes = Notes.model_validate_json((self.folder / NOTES).read_bytes())
            self.budget = Budget.from_record(self.notes.budget)
        except (ValidationError, TypeError) as cause:
            raise DeploykitError(f"{self.folder / NOTES} is damaged. Compile the artifact again.") from cause
        self._data = {origin: (artifact.resolve() / path).resolve() for origin, path in self.notes.data.items()}

    def fp32_model(self) -> ir.Model:
        if self.notes.fp32_missing:
            raise DeploykitError(
                f"there is no fp32 model to compare with: when the artifact was compiled, {self.notes.fp32_missing}. "
                "Name it with --reference."
            )
        return load_model(self.folder / FP32_GRAPH)

    @property
    def is_quantized(self) -> bool:
        """By deploykit."""
        return (self.folder / QUANTIZED_GRAPH).exists()

    def compiled_model(self) -> ir.Model:
        return load_model(self.folder / (QUANTIZED_GRAPH if self.is_quantized else FP32_GRAPH))

    def default_samples(self, interface: Interface) -> DefaultSamples:
        """The user's own if the bundle holds them or they still lie where they did, and else the made-up ones."""
        cautions, origin = [f"When it was compiled, {problem}" for problem in self.notes.problems], self.notes.origin
        path = self.folder / SAMPLES
        for real, place in self._data.items() if origin not in _REAL else ():
            if place.exists():
                origin, path = real, place
                break
            cautions.append(f"The {real} samples are not at {place}. If they or the artifact moved, give --data.")
        if origin is None:
            raise DeploykitError(f"there are no samples to use. {' '.join(cautions)} Give some with --data.")
        cautions += [CAUTIONS[origin]] if origin in CAUTIONS else []
        return DefaultSamples(Samples(path, interface), origin, path == self.folder / SAMPLES, tuple(cautions))

    def users_samples(self, interface: Interface) -> Iterator[Samples]:
        """Some of each set that still lies where it did."""
        yield from _usable(self._data, interface, []).values()

    def results(self, sample: Sample) -> Arrays:
        """The fp32 model's, for a sample in the bundle."""
        path = self.folder / RESULTS / f"{sample.name}.npz"
        return SampleSource(sample.name, str(path), lambda: read_npz(path)).read()


@dataclass(frozen=True)
class WrittenBundle:
    budget: Budget
    replays: list[Replay]  # those in the bundle
    made_up: bool
    users: Samples | None  # some of the best samples that the user named


def write_bundle(
    folder: Path, home: Path, model: ir.Model, model_path: Path, interface: Interface, keep_samples: bool
) -> WrittenBundle:
    """Fill `folder`, for an artifact at `home`. Without its fp32 file, a quantized graph gives results."""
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

    paths = {origin: model_path.parent / metadata.data[origin] for origin in _REAL if origin in metadata.data}
    problems: list[str] = []
    usable = _usable(paths, interface, problems)
    origin, users = next(iter(usable.items()), (None, None))
    replays, reference = [], Reference(fp32)
    try:
        if users and keep_samples:
            replays = real_replays(users, reference)
        else:
            origin = "random"
            replays = made_up_replays(fp32, reference, interface, users)
    except DeploykitError as error:
        if keep_samples or not users:
            problems.append(f"the {origin} samples could not be used: {str(error).rstrip('.')}.")
    for sample, _, results in replays:
        save_arrays(folder / SAMPLES / f"{sample.name}.npz", sample.arrays | sample.extras)
        save_arrays(folder / RESULTS / f"{sample.name}.npz", interface.join(results))

    rounds = metadata.quantization is None and (is_quantized_elsewhere(model) or _has_halves(model))
    budget = Budget() if rounds else Budget.recorded(metadata.quantization)
    notes = Notes(
        origin=origin if replays else None,
        data={each: Path(os.path.relpath(paths[each].resolve(), home.resolve())).as_posix() for each in usable},
        problems=problems,
        fp32_missing=missing,
        decoder=bool(metadata.decode),
        budget=budget.record(),
    )
    (folder / NOTES).write_text(notes.model_dump_json(indent=1), encoding="utf-8")
    return WrittenBundle(budget, replays, origin == "random", users)


def fp32_source(metadata: Metadata, model_path: Path) -> ir.Model:
    path = model_path.parent / (metadata.source or "")
    if not path.is_file():
        raise DeploykitError(f"its fp32 file ({metadata.source}) was not beside {model_path.name}")
    if file_hash(path) != metadata.source_sha256:
        raise DeploykitError(f"its fp32 file ({metadata.source}) had changed since it was quantized")
    return read_model(path, check=False)


def is_quantized_elsewhere(model: ir.Model) -> bool:
    return any(node.op_type in ROUNDING for node in model.graph.all_nodes())


def _has_halves(model: ir.Model) -> bool:
    return any(value.dtype == ir.DataType.FLOAT16 for node in model.graph.all_nodes() for value in node.outputs)


def _usable(paths: dict[Origin, Path], interface: Interface, problems: list[str]) -> dict[Origin, Samples]:
    """A spread of each set whose samples fit the artifact. Only a set before the first such is a problem."""
    usable: dict[Origin, Samples] = {}
    for origin, path in paths.items():
        try:
            samples = Samples(path, interface).spread(MAX_SAMPLES)
            for _ in samples:
                pass
            usable[origin] = samples
        except (DeploykitError, OSError):
            problems += [] if usable else [_UNUSABLE.format(origin)]
    return usable
