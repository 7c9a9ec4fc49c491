from collections.abc import Sequence

import numpy as np

from models import audio
from models.denoiser.net import DenoiserNet
from models.task import Example, Split, Task, Tensors

LENGTH = 8192  # about a second


def noise(random: np.random.Generator) -> np.ndarray:
    """Hiss or rumble with a random spectrum, swelling and fading, and at times a hum. Its power is 1."""
    hertz, seconds = np.fft.rfftfreq(LENGTH, 1 / audio.RATE), np.arange(LENGTH) / audio.RATE
    bumps = np.interp(hertz, np.linspace(0, hertz[-1], 8), random.normal(0, 0.5, 8))
    gains = (hertz + 100) ** random.uniform(-1, 0.3) * np.exp(bumps)
    sound = np.fft.irfft(np.fft.rfft(random.normal(size=LENGTH)) * gains)
    sound *= (1 + random.uniform(0, 0.6) * np.sin(random.uniform(1, 12) * seconds + random.uniform(0, 6))) / sound.std()
    sound += random.choice([0, 1]) * np.sin(2 * np.pi * random.uniform(50, 1000) * seconds)
    return sound / sound.std()


def mixtures(voices: list[audio.Voice], count: int, seed: int) -> list[Example]:
    """Speech with noise from 0 to 12 dB below it, at a random loudness."""
    random, examples = np.random.default_rng(seed), []
    for spoken in audio.strings(voices, count, seed):
        speech = np.resize(spoken.sound, LENGTH)
        mixture = speech + noise(random) * speech.std() * 10 ** random.uniform(-0.6, 0)
        gain = 10 ** random.uniform(-1.2, -0.1) / np.abs(mixture).max()
        examples.append(Example({"wave": np.float32(mixture * gain)[None]}, np.float32(speech * gain)))
    return examples


class Denoiser(Task):
    """Spoken digits without the synthetic noise that was added to them."""

    name = "denoiser"
    net = DenoiserNet
    metric = "SNR in dB"
    baseline_rule = "the noisy sound itself"

    def split(self) -> Split:
        training, held_out = audio.recorded(self.data)
        synthetic = mixtures(audio.synthetic(audio.TRAINING_VOICES), 400, seed=1)
        return Split(mixtures(training, 3600, seed=0) + synthetic, mixtures(held_out, 300, seed=2))

    def baseline(self, split: Split) -> float:
        return self.score([{"clean": example.inputs["wave"]} for example in split.held_out], split.held_out)

    def samples(self) -> tuple[list[Tensors], list[Tensors]]:
        calibration = mixtures(audio.synthetic(audio.CALIBRATION_VOICES), 16, seed=3)
        evaluation = mixtures(audio.synthetic(audio.EVALUATION_VOICES), 8, seed=4)
        return [e.inputs for e in calibration], [e.inputs for e in evaluation]

    def score(self, results: Sequence[Tensors], examples: Sequence[Example]) -> float:
        got, speech = np.concatenate([r["clean"] for r in results]), np.stack([e.target for e in examples])
        return float(np.mean(10 * np.log10(np.sum(speech**2, 1) / np.sum((got - speech) ** 2, 1))))
