"""A recipe with its samples, and the files built from it. Whatever is already in its folder is used again."""

import pickle
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from safetensors.torch import save_file

import deploykit
from benchmarks import layer
from deploykit.graph.files import load_model
from deploykit.graph.interface import model_interface
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference, first_state
from deploykit.recipe import Recipe, load_recipe
from deploykit.samples import Arrays, Samples

STEPS = 100
LONGEST = 100_000
TIMED_CALLS = 50  # of a stream
TIMED_DECODINGS = 20  # a decoder's time depends on its input, so it needs more samples for a fair mean


class Expected(NamedTuple):
    """ONNX Runtime's results in fp32."""

    example: Arrays  # every output, state included
    samples: list[Arrays]


@dataclass
class Workload:
    name: str
    recipe_path: Path
    folder: Path
    is_layer: bool = False

    def onnx(self, precision: str = "fp32", target: str = "host") -> Path:
        path = self.folder / ("fp32.onnx" if precision == "fp32" else f"int8-{target}.onnx")
        if not path.exists():
            if precision == "fp32":
                deploykit.export(self.recipe_path, path)
            else:
                deploykit.quantize(self.onnx(), path, calibration=self.recipe.data.calibration, target=target)
        return path

    def artifact(self, precision: str, threads: int = 1, target: str = "host") -> Path:
        path = self.folder / "artifacts" / f"{precision}-{target}-{threads}"
        if not path.exists():
            deploykit.compile(self.onnx(precision, target), path, name="model", target=target, threads=threads)
        return path

    @cached_property
    def recipe(self) -> Recipe:
        return load_recipe(self.recipe_path)

    @cached_property
    def model(self) -> ir.Model:
        return load_model(self.onnx())

    @cached_property
    def metadata(self) -> Metadata:
        return Metadata.of(self.model)

    @property
    def outputs(self) -> list[str]:
        return [str(value.name) for value in self.model.graph.outputs]

    @property
    def first_state(self) -> Arrays:
        return {str(v.name): first_state(v) for v in self.model.graph.inputs if v.name in self.metadata.state}

    @cached_property
    def samples(self) -> Samples:
        if not (data := self.recipe.data.evaluation or self.recipe.data.calibration):
            raise deploykit.DeploykitError(f"{self.recipe_path} names no samples. Add [data] evaluation.")
        return Samples(data, model_interface(self.model))

    @cached_property
    def streams(self) -> list[list[Arrays]]:
        """The inputs of each call of each sample."""
        return [list(self.samples.interface.calls(sample.arrays)) for sample in self.samples]

    @cached_property
    def typical(self) -> list[int]:
        """The samples whose calls have the median shapes. Only these are timed, so that a peer may fix its shapes."""
        shapes = [[x.shape for x in calls[0].values()] for calls in self.streams]
        median = sorted(shapes)[len(shapes) // 2]
        return [number for number, own in enumerate(shapes) if own == median]

    @cached_property
    def timed(self) -> list[list[Arrays]]:
        streams = [self.streams[number] for number in self.typical[: TIMED_DECODINGS if self.metadata.decode else 1]]
        return [calls[: TIMED_CALLS - 1] + calls[TIMED_CALLS - 1 :][-1:] for calls in streams]  # the last may flush

    @property
    def first_steps(self) -> list[Arrays]:
        """The first timed sample's calls, without the flush that ends a stream with a delay."""
        return self.timed[0][:-1] if self.samples.interface.flushes else self.timed[0]

    @cached_property
    def example(self) -> Arrays:
        """The first timed call's inputs, state included, in the graph's order."""
        call = self.timed[0][0] | self.first_state
        return {v.name: call[v.name] for v in self.model.graph.inputs if v.name in call}

    @cached_property
    def expected(self) -> Expected:
        if not (path := self.folder / "expected.pickle").exists():
            reference = Reference(self.model)
            results = [reference.run_sample(sample.arrays) for sample in self.samples]
            path.write_bytes(pickle.dumps(Expected(reference.run(self.example), results)))
        return pickle.loads(path.read_bytes())


def remove_builds(root: Path) -> None:
    """What deploykit quantized and compiled. The exports stay, since the peers' files are made from them."""
    for folder in (path.parent for path in list(root.rglob("fp32.onnx"))):
        shutil.rmtree(folder / "artifacts", ignore_errors=True)
        for path in folder.glob("int8-*.onnx"):
            path.unlink()


def recipe_workloads(recipes: Path, root: Path) -> list[Workload]:
    paths = sorted(recipes.resolve().glob("*/deploy.toml"))
    return [Workload(path.parent.name, path, root / "recipes" / path.parts[-3] / path.parent.name) for path in paths]


def layer_workload(cell: str, size: int, form: str, root: Path) -> Workload:
    """`form` is "whole" for a sequence a call, "last" for its last state alone, or "step" for one step a call."""
    folder = root / "layers" / f"{cell}-{size}-{form}"
    workload = Workload(f"{cell} {size}", folder / "deploy.toml", folder, is_layer=True)
    if workload.recipe_path.exists():
        return workload

    random, shape = np.random.default_rng(size), (STEPS, 1, 1, size) if form == "step" else (STEPS, 1, size)
    for part, count in (("calibration", 8), ("evaluation", 2)):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            np.savez(folder / part / f"{number}.npz", x=np.float32(random.uniform(-1, 1, shape)))
    shutil.copy(layer.__file__, folder)
    torch.manual_seed(size)
    save_file(layer.Layer(cell, size).state_dict(), folder / "weights.safetensors")

    states = {"LSTM": ["h", "c"], "GRU": ["h"]}[cell] if form == "step" else []
    method = f"{cell.lower()}_step" if states else form
    lines = [
        f"model = 'layer.py:Layer.{method}'",
        "weights = 'weights.safetensors'",
        f"args = {[cell, size]}",
        f"outputs = {['y', *(f'{state}n' for state in states)]}",
        *(f"shape.{name} = {[1 if states else 'T', 1, size]}" for name in ["x", *states]),
        *([f"state.{state} = '{state}n'" for state in states] or [f"limit.T = {LONGEST}"]),
        "data = { calibration = 'calibration', evaluation = 'evaluation' }",
    ]
    workload.recipe_path.write_text("\n".join(lines) + "\n")
    return workload
