"""Sound for the digit model: reading it, synthesising it, and its log-mel features."""

import io
import subprocess
import wave

import numpy as np

RATE = 8000
WINDOW, HOP, BANDS = 256, 80, 24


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


def mel_filters() -> np.ndarray:
    mels = np.log1p(np.fft.rfftfreq(WINDOW, 1 / RATE) / 700)
    centres, width = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    return np.maximum(0, 1 - np.abs(mels[:, None] - centres[1:-1]) / width)


def log_mels(sound: np.ndarray) -> np.ndarray:
    """[frames, BANDS], in steps of 1/8, which is half a decibel and keeps stored samples small."""
    frames = np.lib.stride_tricks.sliding_window_view(sound, WINDOW)[::HOP] * np.hanning(WINDOW)
    energies = np.abs(np.fft.rfft(frames)) ** 2 @ mel_filters()
    return (np.round(8 * np.log(energies + 1e-6)) / 8).astype(np.float32)
