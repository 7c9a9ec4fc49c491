"""Stands in for your own data."""

import torch
from torch.utils.data import DataLoader, TensorDataset


def loader(count):
    labels = torch.randint(2, (count,))
    phase = (0.2 + 0.6 * labels[:, None]) * torch.arange(24) + 6.3 * torch.rand(count, 1)
    x = (phase.sin() + 0.1 * torch.randn(count, 24))[..., None]
    return DataLoader(TensorDataset(x, labels), batch_size=32)
