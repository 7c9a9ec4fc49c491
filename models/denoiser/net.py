"""Sound in and sound out: a GRU masks the spectrum between torch.stft and torch.istft."""

import torch
from torch import Tensor, nn


class DenoiserNet(nn.Module):
    def __init__(self, window: int = 256, hop: int = 128, hidden: int = 96) -> None:
        super().__init__()
        self.size, self.hop = window, hop
        self.register_buffer("window", torch.hann_window(window), persistent=False)
        self.squeeze = nn.Linear(window // 2 + 1, hidden)
        self.gru = nn.GRU(hidden, hidden, batch_first=True)
        self.mask = nn.Linear(hidden, window // 2 + 1)

    def forward(self, wave: Tensor) -> Tensor:
        """[batch, samples] -> the same without its noise, cut to a whole number of hops"""
        spectrum = torch.stft(wave, self.size, self.hop, window=self.window, return_complex=True)
        levels = (spectrum.abs() + 0.01).log().transpose(1, 2)
        states, _ = self.gru(self.squeeze(levels).relu())
        mask = self.mask(states).sigmoid().transpose(1, 2)
        return torch.istft(spectrum * mask, self.size, self.hop, window=self.window)
