"""Stands in for your own training script."""

import torch
from net import Net
from waves import loader

torch.manual_seed(0)
net = Net()
optimizer = torch.optim.Adam(net.parameters(), lr=0.003)
for x, labels in loader(6400):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(net(x), labels).backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
torch.save(net.state_dict(), "weights.pt")
