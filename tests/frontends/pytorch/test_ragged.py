"""Rows of a dynamic batch, each as long as the data says."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tests.frontends.pytorch.test_refusals import place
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

    def arguments_by_place_or_name(self, x):
        rows = [row[row[:, 0] > 0] for row in x]
        return pad_sequence(rows, False, 2.0, "left"), torch.split(tensor=x, split_size_or_sections=2, dim=2)[1]

    def joined_before_a_write(self, x):
        y = x[0] * 1
        blocks = torch.cat([y[t : t + 3] for t in range(0, len(y), 2)])
        return blocks.add_(1), y.mul_(2)

    def less_its_first_row(self, x):
        kept, rest = x[x[..., 0] > 0], x[:, 1:]
        return kept - kept[:1], kept[-1:].expand_as(kept), rest * rest[:, :1]


@pytest.mark.parametrize("name", names(Rows))
def test_at_each_size(captured, name):
    captured(getattr(Rows(), name))


class LostWrites(nn.Module):
    def into_a_piece(self, x):
        y = x[0] * 1
        for block in [y[t : t + 3] for t in range(0, len(y), 3)]:
            block -= block.mean(0)  # here
        return y

    def into_their_source(self, x):
        y, counts = x[0] * 1, (x[0] > 0).sum(1)
        pieces = [y[t, : counts[t]] for t in range(len(y))]
        y.mul_(2)  # here
        return torch.cat(pieces)

    def before_they_are_joined(self, x):
        pieces = [row[row > 0] for row in x[0]]
        pieces[0].mul_(2)  # here
        return torch.cat(pieces)


@pytest.mark.parametrize("name", names(LostWrites))
def test_a_write_that_padding_would_lose(refusal, name):
    said = refusal(method := getattr(LostWrites(), name), shape={"x": [1, "T", 4]})
    assert place(method) in said and "`.clone()`" in said
