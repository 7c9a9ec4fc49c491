"""A streaming transducer (RNN-T) from sound to digits. The mel front end is part of its encoder."""

import torch
from torch import Tensor, nn

RATE, WINDOW, HOP, BANDS = 8000, 256, 80, 24


def mel_filters() -> Tensor:
    mels = torch.log1p(torch.fft.rfftfreq(WINDOW, 1 / RATE) / 700)
    centres = torch.linspace(0, mels[-1], BANDS + 2)
    return (1 - (mels[:, None] - centres[1:-1]).abs() / centres[1]).relu()


class TransducerNet(nn.Module):
    def __init__(self, channels: int = 64, hidden: int = 96, joint: int = 48, classes: int = 11) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW), persistent=False)
        self.register_buffer("mels", mel_filters(), persistent=False)
        self.subsample = nn.Sequential(
            nn.BatchNorm1d(BANDS),
            nn.Conv1d(BANDS, channels, 5, stride=2, padding=2, bias=False),
            nn.BatchNorm1d(channels),
            nn.ReLU(),
            nn.Conv1d(channels, channels, 5, stride=2, padding=2, bias=False),
            nn.BatchNorm1d(channels),
            nn.ReLU(),
            nn.Dropout(0.15),
        )
        self.lstm = nn.LSTM(channels, hidden, batch_first=True)
        self.project = nn.Linear(hidden, joint)
        self.embed = nn.Embedding(classes, joint)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.classify = nn.Linear(joint, classes)

    def encode(self, wave: Tensor) -> Tensor:
        """[batch, samples] -> [batch, a frame every 40 ms, joint]"""
        spectrum = torch.stft(wave, WINDOW, HOP, window=self.window, center=False, return_complex=True)
        energies = torch.view_as_real(spectrum).square().sum(-1).transpose(1, 2) @ self.mels
        features = self.subsample((energies + 1e-4).log().transpose(1, 2))
        return self.project(self.lstm(features.transpose(1, 2))[0])

    def predict(self, token: Tensor) -> Tensor:
        """The last digit, [batch, 1] -> [batch, joint]. Digits come in any order, so more context would not help."""
        return self.embed(token[:, 0])

    def join(self, frame: Tensor, prediction: Tensor) -> Tensor:
        """-> [batch, the ten digits and the blank]"""
        return self.classify((frame + prediction).tanh())
