"""A character model on a GRU of our own, whose reset gate comes before the product, as in Cho et al. (2014).

`nn.GRU` applies that gate after the product, so this cell is written out. The recipes put `step` in a loop.
"""

import torch
from torch import Tensor, nn


class ResetFirstCell(nn.Module):
    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(inputs, 3 * hidden)
        self.gates = nn.Linear(hidden, 2 * hidden, bias=False)
        self.candidate = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        x_update, x_reset, x_candidate = self.from_input(x).chunk(3, -1)
        h_update, h_reset = self.gates(h).chunk(2, -1)
        update, reset = torch.sigmoid(x_update + h_update), torch.sigmoid(x_reset + h_reset)
        return update * h + (1 - update) * torch.tanh(x_candidate + self.candidate(reset * h))


class LanguageNet(nn.Module):
    def __init__(self, characters: int = 95, embedding: int = 32, hidden: int = 192) -> None:
        super().__init__()
        self.hidden = hidden
        self.embed = nn.Embedding(characters, embedding)
        self.cell = ResetFirstCell(embedding, hidden)
        self.dropout = nn.Dropout(0.15)
        self.classify = nn.Linear(hidden, characters)

    def step(self, token: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """A character, [batch] -> the next one's logits, and the next state"""
        h = self.cell(self.embed(token), h)
        return self.classify(self.dropout(h)), h

    def forward(self, token: Tensor) -> Tensor:
        """[time, batch] -> [time, batch, characters]"""
        h, steps = torch.zeros(token.shape[1], self.hidden), []
        for row in token:
            logits, h = self.step(row, h)
            steps.append(logits)
        return torch.stack(steps)
