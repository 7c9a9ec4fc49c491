from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch

from models.digits.audio import HOP, log_mels, read_wav, synthesise
from models.digits.net import DigitNet
from models.task import Example, Split, Task, Tensors, decoded, exact_matches

BLANK = 10
HELD_OUT_TAKES = 5  # the data set's own test split
# The committed samples are synthetic, so training hears some synthetic voices too.
TRAINING_VOICES = ["en-us+m1", "en-us+m3", "en-us+f1", "en-us+f4", "en-gb+m5", "en-gb+f2"]
CALIBRATION_VOICES = ["en-us+m2", "en-us+f3", "en-gb+m4", "en-gb+f1"]
EVALUATION_VOICES = ["en-us+m6", "en-gb+f3"]

Speaker = list[tuple[int, np.ndarray]]  # digits and their sounds


def synthetic(voices: list[str]) -> list[Speaker]:
    return [[(digit, synthesise(digit, voice)) for digit in range(10)] for voice in voices]


def strings(speakers: list[Speaker], count: int, seed: int) -> list[Example]:
    """Two to five digits by one speaker, with random pauses, loudness and noise."""
    random, examples = np.random.default_rng(seed), []
    for _ in range(count):
        speaker = speakers[random.integers(len(speakers))]
        said = [speaker[i] for i in random.integers(len(speaker), size=random.integers(2, 6))]
        sound = np.concatenate([np.pad(s * random.uniform(0.3, 1), random.integers(6 * HOP, size=2)) for _, s in said])
        sound = np.pad(sound, (0, -len(sound) % (16 * HOP)))  # few distinct lengths make full batches
        sound = sound + random.normal(0, 10 ** random.uniform(-3, -2), len(sound))
        examples.append(Example({"mels": log_mels(sound)[None]}, np.array([digit for digit, _ in said])))
    return examples


class Digits(Task):
    """A spoken string of digits.

    Joined from the Free Spoken Digit Dataset (Jackson and others, CC-BY-SA-4.0):
    github.com/Jakobovski/free-spoken-digit-dataset. Held-out strings are other recordings of the same six speakers.
    """

    name = "digits"
    net = DigitNet
    metric = "string accuracy"
    baseline_rule = "the commonest string"

    def split(self) -> Split:
        training: dict[str, Speaker] = defaultdict(list)
        held_out: dict[str, Speaker] = defaultdict(list)
        for file in sorted((self.data / "free-spoken-digit-dataset" / "recordings").iterdir()):
            digit, speaker, take = file.stem.split("_")
            part = held_out if int(take) < HELD_OUT_TAKES else training
            part[speaker].append((int(digit), read_wav(file.read_bytes())))
        real = strings(list(training.values()), 4500, seed=0)
        return Split(real + strings(synthetic(TRAINING_VOICES), 500, seed=1), strings(list(held_out.values()), 500, 2))

    def baseline(self, split: Split) -> float:
        [(commonest, _)] = Counter(tuple(e.target) for e in split.held_out).most_common(1)
        return self.score([decoded(commonest)] * len(split.held_out), split.held_out)

    def samples(self) -> tuple[list[Tensors], list[Tensors]]:
        calibration = strings(synthetic(CALIBRATION_VOICES), 64, seed=3)
        evaluation = strings(synthetic(EVALUATION_VOICES), 32, seed=4)
        return [e.inputs for e in calibration], [e.inputs for e in evaluation]

    def predict(self, net: torch.nn.Module, inputs: Tensors) -> Tensors:
        with torch.inference_mode():
            labels = net(torch.from_numpy(inputs["mels"]))[0].argmax(-1).tolist()
        return decoded([label for label, _ in groupby(labels) if label != BLANK])

    def score(self, results: Sequence[Tensors], examples: Sequence[Example]) -> float:
        return exact_matches(results, examples)
