"""Gated graph network (Li et al., 2016): messages along the edges, a GRU update, and a read-out for every node."""

import torch
from torch import Tensor, nn


class MoleculeNet(nn.Module):
    def __init__(self, elements: int = 10, hidden: int = 64, rounds: int = 6, classes: int = 4) -> None:
        super().__init__()
        self.rounds = rounds
        self.embed = nn.Embedding(elements, hidden)
        self.message = nn.Linear(hidden, hidden)
        self.update = nn.GRUCell(hidden, hidden)
        self.read_out = nn.Sequential(nn.Linear(2 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, classes))

    def forward(self, atoms: Tensor, bonds: Tensor) -> Tensor:
        """[batch, nodes] elements and a [batch, nodes, nodes] adjacency matrix -> [batch, nodes, classes]"""
        h = first = self.embed(atoms)
        for _ in range(self.rounds):
            received = bonds @ self.message(h).relu()
            h = self.update(received.flatten(0, 1), h.flatten(0, 1)).view_as(h)
        return self.read_out(torch.cat([first, h], -1))
