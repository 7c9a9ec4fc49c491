"""What every reference model states about its job: its data, its metric and the baseline to beat."""

import importlib
import importlib.metadata
import tomllib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent
NAMES = sorted(recipe.parent.name for recipe in ROOT.glob("*/deploy.toml"))
DATA_HELP = "the folder that holds the data sets' clones, as docs/reference-models.md lists them"

Tensors = dict[str, np.ndarray]
Item = TypeVar("Item")


class Example(NamedTuple):
    inputs: Tensors  # one call of the artifact, with a batch of 1
    target: np.ndarray


class Split(NamedTuple):
    training: list[Example]
    held_out: list[Example]


@dataclass
class Task(ABC):
    """Subclassed in each models/NAME/task.py. The default metric is the accuracy of the output `logits`."""

    name: ClassVar[str]
    net: ClassVar[type[torch.nn.Module]]
    baseline_rule: ClassVar[str]
    metric: ClassVar[str] = "accuracy"
    higher_is_better: ClassVar[bool] = True
    batch_axis: ClassVar[int] = 0

    data: Path = Path("build/data")

    @abstractmethod
    def split(self) -> Split: ...

    @abstractmethod
    def baseline(self, split: Split) -> float:
        """The held-out score of `baseline_rule`."""

    def samples(self) -> tuple[list[Tensors], list[Tensors]]:
        """The calibration and evaluation sets to commit. Tasks whose data is not packaged make their own."""
        training, held_out = self.split()
        # One changed sequence in 32 would already miss a budget of 98% agreement.
        count = 256 if "decode" in self.recipe else 32
        return [e.inputs for e in shuffled(training)[:64]], [e.inputs for e in shuffled(held_out)[:count]]

    def other_samples(self) -> dict[Path, list[Tensors]]:
        """For its other recipes, by the folder that each set goes in."""
        return {}

    def predict(self, net: torch.nn.Module, inputs: Tensors) -> Tensors:
        """PyTorch's result for one call, in the form that the artifact gives."""
        with torch.inference_mode():
            return {self.recipe["outputs"][0]: net(**as_torch(inputs)).numpy()}

    def score(self, results: Sequence[Tensors], examples: Sequence[Example]) -> float:
        labels = np.concatenate([result["logits"].argmax(-1).ravel() for result in results])
        return float(np.mean(labels == targets(examples)))

    @property
    def recipe_path(self) -> Path:
        return ROOT / self.name / "deploy.toml"

    @property
    def recipe(self) -> dict:
        return tomllib.loads(self.recipe_path.read_text())

    @property
    def weights_path(self) -> Path:
        return ROOT / self.name / "weights.safetensors"

    def samples_path(self, part: str) -> Path:
        """`part` is "calibration" or "evaluation"."""
        return (self.recipe_path.parent / self.recipe["data"][part]).resolve()

    def trained(self) -> torch.nn.Module:
        net = self.net()
        net.load_state_dict(load_file(self.weights_path))
        return net.eval()


def find_task(name: str) -> type[Task]:
    return getattr(importlib.import_module(f"models.{name}.task"), name.title())


def as_torch(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in tensors.items()}


def targets(examples: Sequence[Example]) -> np.ndarray:
    return np.concatenate([example.target.ravel() for example in examples])


def shuffled(items: Sequence[Item]) -> list[Item]:
    return [items[i] for i in np.random.default_rng(0).permutation(len(items))]


def commonest_label_accuracy(split: Split, keys: Sequence[np.ndarray]) -> float:
    """Guess the label that training saw most with each key. Each target has a key, and training's come first."""
    labels = targets(split.training)
    _, rows = np.unique(np.concatenate(keys), return_inverse=True, axis=0)
    counts = np.zeros((rows.max() + 1, labels.max() + 1))
    np.add.at(counts, (rows[: len(labels)], labels), 1)
    counts += counts.sum(0) / counts.sum()  # less than one count, so it only settles ties and unseen keys
    return float(np.mean(counts.argmax(1)[rows[len(labels) :]] == targets(split.held_out)))


def decoded(tokens: Sequence[int]) -> Tensors:
    """A sequence in the form of a decoder's result, without the padding."""
    return {"tokens": np.array([tokens], np.int64), "length": np.array([len(tokens)], np.int64)}


def sequence(result: Tensors) -> list[int]:
    return result["tokens"][0, : result["length"][0]].tolist()


def exact_matches(results: Sequence[Tensors], examples: Sequence[Example]) -> float:
    return float(np.mean([sequence(r) == e.target.tolist() for r, e in zip(results, examples, strict=True)]))


def commonest_string_accuracy(split: Split) -> float:
    return max(Counter(tuple(example.target) for example in split.held_out).values()) / len(split.held_out)


def packaged_file(package: str, path: str) -> Path:
    """A data file of an installed package, which is not imported and so needs none of its dependencies."""
    return Path(str(importlib.metadata.distribution(package).locate_file(f"{package}/{path}")))
