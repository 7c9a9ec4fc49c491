from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from models.language.net import LanguageNet
from models.prose import paragraphs
from models.task import ROOT, Example, Split, Task, Tensors, targets

FIRST_CHARACTER = ord(" ")  # tokens are the printable ASCII characters


def encode(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - FIRST_CHARACTER


def windows(text: list[str], length: int, stride: int) -> list[Example]:
    rows = np.lib.stride_tricks.sliding_window_view(encode(" ".join(text)), length + 1)[::stride].copy()
    return [Example({"token": row[:-1, None]}, row[1:]) for row in rows]


class Language(Task):
    """The next character of Python's language reference."""

    name = "language"
    net = LanguageNet
    metric = "perplexity"
    higher_is_better = False
    baseline_rule = "character frequencies"
    batch_axis = 1  # the recipe's loop puts time first

    def split(self) -> Split:
        training, held_out = paragraphs()
        return Split(windows(training, length=64, stride=16), windows(held_out, length=256, stride=256))

    def other_samples(self) -> dict[Path, list[Tensors]]:
        """generate.toml's prompts are the starts of the texts that deploy.toml scores."""
        sets = {}
        for part in ("calibration", "evaluation"):
            texts = [np.load(file)["token"] for file in sorted(self.samples_path(part).iterdir())]
            sets[ROOT.parent / "calibration" / "prompts" / part] = [
                {"prompt": text[:24].T, "temperature": np.array(0.8, np.float32), "seed": np.array(seed, np.int64)}
                for seed, text in enumerate(texts)
            ]
        return sets

    def baseline(self, split: Split) -> float:
        logits = np.log1p(np.bincount(targets(split.training), minlength=encode("~")[0] + 1))
        return self.score([{"logits": np.tile(logits, (e.target.size, 1, 1))} for e in split.held_out], split.held_out)

    def score(self, results: Sequence[Tensors], examples: Sequence[Example]) -> float:
        logits = torch.from_numpy(np.concatenate([result["logits"][:, 0] for result in results]))
        return float(torch.nn.functional.cross_entropy(logits, torch.from_numpy(targets(examples))).exp())
