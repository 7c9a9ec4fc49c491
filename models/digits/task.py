from collections.abc import Sequence
from itertools import groupby

import torch

from models import audio
from models.digits.net import DigitNet
from models.task import Example, Split, Task, Tensors, commonest_string_accuracy, decoded, exact_matches

BLANK = 10


def strings(voices: list[audio.Voice], count: int, seed: int) -> list[Example]:
    return [Example({"mels": audio.log_mels(s.sound)[None]}, s.digits) for s in audio.strings(voices, count, seed)]


class Digits(Task):
    """A spoken string of digits. Held-out strings are other recordings of the same six speakers."""

    name = "digits"
    net = DigitNet
    metric = "string accuracy"
    baseline_rule = "the commonest string"

    def split(self) -> Split:
        training, held_out = audio.recorded(self.data)
        synthetic = strings(audio.synthetic(audio.TRAINING_VOICES), 500, seed=1)
        return Split(strings(training, 4500, seed=0) + synthetic, strings(held_out, 500, seed=2))

    def baseline(self, split: Split) -> float:
        return commonest_string_accuracy(split)

    def samples(self) -> tuple[list[Tensors], list[Tensors]]:
        calibration = strings(audio.synthetic(audio.CALIBRATION_VOICES), 64, seed=3)
        evaluation = strings(audio.synthetic(audio.EVALUATION_VOICES), 32, seed=4)
        return [e.inputs for e in calibration], [e.inputs for e in evaluation]

    def predict(self, net: torch.nn.Module, inputs: Tensors) -> Tensors:
        with torch.inference_mode():
            labels = net(torch.from_numpy(inputs["mels"]))[0].argmax(-1).tolist()
        return decoded([label for label, _ in groupby(labels) if label != BLANK])

    def score(self, results: Sequence[Tensors], examples: Sequence[Example]) -> float:
        return exact_matches(results, examples)
