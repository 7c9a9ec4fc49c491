"""Convolutions, a bidirectional GRU, and a class for every frame, which the recipe decodes by CTC."""

from torch import Tensor, nn


class DigitNet(nn.Module):
    def __init__(self, bands: int = 24, channels: int = 64, hidden: int = 64, classes: int = 11) -> None:
        super().__init__()
        self.convolve = nn.Sequential(
            nn.Conv1d(bands, channels, 5, stride=2, padding=2, bias=False),
            nn.BatchNorm1d(channels),
            nn.ReLU(),
            nn.Conv1d(channels, channels, 5, stride=2, padding=2, bias=False),
            nn.BatchNorm1d(channels),
            nn.ReLU(),
            nn.Dropout(0.15),
        )
        self.gru = nn.GRU(channels, hidden, bidirectional=True, batch_first=True)
        self.classify = nn.Linear(2 * hidden, classes)

    def forward(self, mels: Tensor) -> Tensor:
        """[batch, time, bands] -> [batch, time / 4, the ten digits and the blank]"""
        centred = mels - mels.mean(1, keepdim=True)  # removes the microphone's colour and the loudness
        states, _ = self.gru(self.convolve(centred.transpose(1, 2)).transpose(1, 2))
        return self.classify(states)
