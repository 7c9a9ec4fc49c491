"""Rows of a dynamic batch, each as long as the data says."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tests.frontends.pytorch.test_values import names

pytestmark = pytest.mark.slow


class Rows(nn.Module):
    def padded(self, x):
        counts = (x[..., 0] > 0).sum(1)
        cut = pad_sequence([x[b, : counts[b]] for b in range(x.size(0))], batch_first=True)
        return cut, pad_sequence([row[row[:, 0] > 0] for row in x], padding_value=-1.0, padding_side="left")

    def split_by_their_counts(self, x):
        is_kept = x[..., 0] > 0
        pieces = x[is_kept].split(is_kept.sum(1).tolist())
        return torch.stack([piece.sum(0) + len(piece) for piece in pieces]), pieces[-1]

    def fewer_each_time(self, x):
        order, kept = x[0, :, 0].argsort(descending=True, stable=True), []
        while order.numel() > 0:
            kept.append(order[0])
            order = order[1:][(order[1:] - order[0]).abs() > 2]
        return torch.stack(kept)


@pytest.mark.parametrize("name", names(Rows))
def test_at_each_size(captured, name):
    captured(getattr(Rows(), name))
