"""Spoken digits for the speech models: recorded, synthesised, joined into strings, and as log-mel features.

The recordings are the Free Spoken Digit Dataset (Jackson and others, CC-BY-SA-4.0):
github.com/Jakobovski/free-spoken-digit-dataset.
"""

import io
import subprocess
import wave
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

RATE = 8000
WINDOW, HOP, BANDS = 256, 80, 24
HELD_OUT_TAKES = 5  # the data set's own test split
# The committed samples are synthetic, so training hears some synthetic voices too.
TRAINING_VOICES = ["en-us+m1", "en-us+m3", "en-us+f1", "en-us+f4", "en-gb+m5", "en-gb+f2"]
CALIBRATION_VOICES = ["en-us+m2", "en-us+f3", "en-gb+m4", "en-gb+f1"]
EVALUATION_VOICES = ["en-us+m6", "en-gb+f3"]

Voice = list[tuple[int, np.ndarray]]  # one speaker's digits and their sounds


class Spoken(NamedTuple):
    sound: np.ndarray
    digits: np.ndarray
    ends: np.ndarray  # of each digit and the pause after it, in samples


def read_wav(content: bytes) -> np.ndarray:
    """16-bit mono sound, at RATE and with a peak of 1."""
    with wave.open(io.BytesIO(content)) as file:
        pcm = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        length = len(pcm) * RATE // file.getframerate()
    sound = np.fft.irfft(np.fft.rfft(pcm), length)  # dropping the upper bins resamples it
    return (sound / np.abs(sound).max()).astype(np.float32)


def synthesise(digit: int, voice: str) -> np.ndarray:
    command = ["espeak-ng", "-z", "--stdout", "-v", voice, str(digit)]
    return read_wav(subprocess.run(command, capture_output=True, check=True).stdout)


def synthetic(voices: list[str]) -> list[Voice]:
    return [[(digit, synthesise(digit, voice)) for digit in range(10)] for voice in voices]


def recorded(data: Path) -> tuple[list[Voice], list[Voice]]:
    """Training and held-out recordings of the same six speakers."""
    training: dict[str, Voice] = defaultdict(list)
    held_out: dict[str, Voice] = defaultdict(list)
    for file in sorted((data / "free-spoken-digit-dataset" / "recordings").iterdir()):
        digit, speaker, take = file.stem.split("_")
        part = held_out if int(take) < HELD_OUT_TAKES else training
        part[speaker].append((int(digit), read_wav(file.read_bytes())))
    return list(training.values()), list(held_out.values())


def strings(voices: list[Voice], count: int, seed: int) -> Iterator[Spoken]:
    """Two to five digits by one speaker, with random pauses, loudness and noise."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        voice = voices[random.integers(len(voices))]
        said = [voice[i] for i in random.integers(len(voice), size=random.integers(2, 6))]
        parts = [np.pad(s * random.uniform(0.3, 1), random.integers(6 * HOP, size=2)) for _, s in said]
        ends = np.cumsum([len(part) for part in parts])
        sound = np.pad(np.concatenate(parts), (0, -ends[-1] % (16 * HOP)))  # few distinct lengths make full batches
        sound = sound + random.normal(0, 10 ** random.uniform(-3, -2), len(sound))
        yield Spoken(sound, np.array([digit for digit, _ in said]), ends)


def mel_filters() -> np.ndarray:
    mels = np.log1p(np.fft.rfftfreq(WINDOW, 1 / RATE) / 700)
    centres, width = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    return np.maximum(0, 1 - np.abs(mels[:, None] - centres[1:-1]) / width)


def log_mels(sound: np.ndarray) -> np.ndarray:
    """[frames, BANDS], in steps of 1/8, which is half a decibel and keeps stored samples small."""
    frames = np.lib.stride_tricks.sliding_window_view(sound, WINDOW)[::HOP] * np.hanning(WINDOW)
    energies = np.abs(np.fft.rfft(frames)) ** 2 @ mel_filters()
    return (np.round(8 * np.log(energies + 1e-6)) / 8).astype(np.float32)
