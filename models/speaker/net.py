"""Stacked LSTM: a sequence in, a class out."""

from torch import Tensor, nn


class SpeakerNet(nn.Module):
    def __init__(self, features: int = 12, hidden: int = 128, speakers: int = 6) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.1)
        self.lstm = nn.LSTM(features, hidden, num_layers=2, dropout=0.3, batch_first=True)
        self.classify = nn.Linear(hidden, speakers)

    def forward(self, frames: Tensor) -> Tensor:
        """[batch, time, features] -> [batch, speakers]"""
        states, _ = self.lstm(self.dropout(frames))
        return self.classify(states.mean(1))
