import numpy as np

from models import audio
from models.speaker.net import SpeakerNet
from models.task import Example, Split, Task, Tensors, targets

COEFFICIENTS = 12


def cepstra(sound: np.ndarray) -> Tensors:
    """Mel cepstral coefficients every 20 ms, at about unit variance. The zeroth is only loudness, and is left out."""
    orders = np.arange(1, COEFFICIENTS + 1)
    cosines = np.cos(np.pi / audio.BANDS * np.outer(np.arange(audio.BANDS) + 0.5, orders))
    return {"frames": np.float32(audio.log_mels(sound)[None, ::2] @ cosines * np.sqrt(orders) / audio.BANDS)}


def examples(voices: list[audio.Voice]) -> list[Example]:
    return [Example(cepstra(sound), np.array([who])) for who, voice in enumerate(voices) for _, sound in voice]


class Speaker(Task):
    """Which of six men spoke a digit, from 12 cepstral coefficients a frame."""

    name = "speaker"
    net = SpeakerNet
    baseline_rule = "the commonest speaker"

    def split(self) -> Split:
        return Split(*map(examples, audio.recorded(self.data)))

    def baseline(self, split: Split) -> float:
        return float(np.bincount(targets(split.held_out)).max() / len(split.held_out))

    def samples(self) -> tuple[list[Tensors], list[Tensors]]:
        calibration = examples(audio.synthetic(audio.TRAINING_VOICES + audio.CALIBRATION_VOICES[:1]))
        evaluation = examples(audio.synthetic(audio.EVALUATION_VOICES + audio.CALIBRATION_VOICES[2:]))
        return [e.inputs for e in calibration[:64]], [e.inputs for e in evaluation[:32]]
