import numpy as np

from models.speaker.net import SpeakerNet
from models.task import Example, Split, Task, read_time_series, targets


class Speaker(Task):
    """Which of nine men said /ae/, from 12 cepstral coefficients a frame.

    Japanese Vowels, by Kudo, Toyama and Shimbo (UCI Machine Learning Repository, CC-BY-4.0), with its own split.
    """

    name = "speaker"
    net = SpeakerNet
    baseline_rule = "the commonest speaker"

    def split(self) -> Split:
        parts = [read_time_series("JapaneseVowels", part) for part in ("TRAIN", "TEST")]
        return Split(*([Example({"frames": x[None]}, np.array([who])) for x, who in part] for part in parts))

    def baseline(self, split: Split) -> float:
        return float(np.bincount(targets(split.held_out)).max() / len(split.held_out))
