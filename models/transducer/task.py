from collections.abc import Sequence

import numpy as np
import torch

from models import audio
from models.task import Example, Split, Task, Tensors, commonest_string_accuracy, decoded, exact_matches
from models.transducer.net import TransducerNet

BLANK = 10
FRAME = 4 * audio.HOP
TAIL = 16 * audio.HOP  # a digit is known only once it has ended


def strings(voices: list[audio.Voice], count: int, seed: int, timed: bool = False) -> list[Example]:
    """A stream cannot be scaled to its peak, so the strings come at many levels, and some after a long silence.

    If `timed`, each row of a target holds a digit and the frame at which it ends.
    """
    random, examples = np.random.default_rng(seed), []
    for sound, digits, ends in audio.strings(voices, count, seed):
        lead = random.choice([0, 0, 0, 4]) * TAIL
        quiet = random.normal(0, 10 ** random.uniform(-4, -2), lead + TAIL)
        sound = np.concatenate([quiet[:lead], sound, quiet[lead:]]) * 10 ** random.uniform(-1.2, -0.05)
        target = np.stack([digits, (lead + ends) // FRAME], 1) if timed else digits
        examples.append(Example({"wave": np.float32(sound)[None]}, target))
    return examples


class Transducer(Task):
    """Spoken digits as they are heard. Held-out strings are other recordings of the same six speakers."""

    name = "transducer"
    net = TransducerNet
    metric = "string accuracy"
    baseline_rule = "the commonest string"

    def split(self) -> Split:
        training, held_out = audio.recorded(self.data)
        synthetic = strings(audio.synthetic(audio.TRAINING_VOICES), 600, seed=1, timed=True)
        return Split(strings(training, 5400, seed=0, timed=True) + synthetic, strings(held_out, 500, seed=2))

    def baseline(self, split: Split) -> float:
        return commonest_string_accuracy(split)

    def samples(self) -> tuple[list[Tensors], list[Tensors]]:
        calibration = strings(audio.synthetic(audio.CALIBRATION_VOICES), 16, seed=3)
        evaluation = strings(audio.synthetic(audio.EVALUATION_VOICES), 8, seed=4)
        return [e.inputs for e in calibration], [e.inputs for e in evaluation]

    def predict(self, net: torch.nn.Module, inputs: Tensors) -> Tensors:
        tokens = [BLANK]
        with torch.inference_mode():
            for frame in net.encode(torch.from_numpy(inputs["wave"])).unbind(1):
                if (best := int(net.join(frame, net.predict(torch.tensor([tokens[-1:]]))).argmax())) != BLANK:
                    tokens.append(best)
        return decoded(tokens[1:])

    def score(self, results: Sequence[Tensors], examples: Sequence[Example]) -> float:
        return exact_matches(results, examples)
