"""Stands in for your own training script. It saves the weights, and some inputs as samples."""

from pathlib import Path

import numpy as np
import torch
from net import Net


def waves(count):
    labels = torch.randint(2, (count,))
    phase = (0.2 + 0.6 * labels[:, None]) * torch.arange(24) + 6.3 * torch.rand(count, 1)
    return (phase.sin() + 0.1 * torch.randn(count, 24))[..., None], labels


torch.manual_seed(0)
net = Net()
optimizer = torch.optim.Adam(net.parameters(), lr=0.003)
for _ in range(200):
    x, labels = waves(32)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(net(x), labels).backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
torch.save(net.state_dict(), "weights.pt")

for folder in ("calibration", "evaluation"):
    Path(folder).mkdir(exist_ok=True)
    for index in range(32):
        np.savez(f"{folder}/{index}.npz", x=waves(1)[0].numpy())
