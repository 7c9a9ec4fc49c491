"""A packed sequence that stays padded: `data` is [time, batch, features], and `batch_sizes` holds the rows' lengths."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> PackedSequence:
    if isinstance(lengths, list | tuple) and all(isinstance(n, Tensor) for n in lengths):
        lengths = torch.stack(lengths)
    return PackedSequence(input.transpose(0, 1) if batch_first else input, torch.as_tensor(lengths).long())


def unpack(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[Tensor, Tensor]:
    data, lengths = sequence.data, sequence.batch_sizes
    if total_length is None:
        data = data[: lengths.max()]
    else:
        data = data.index_select(0, torch.arange(total_length).clamp(max=data.size(0) - 1))
    return filled(data, lengths, batch_first, padding_value), lengths


def filled(data: Tensor, lengths: Tensor, batch_first: bool, padding_value: float) -> Tensor:
    present = torch.arange(data.size(0)).unsqueeze(1) < lengths
    for _ in range(data.dim() - 2):
        present = present.unsqueeze(-1)
    data = data.masked_fill(~present, padding_value)
    return data.transpose(0, 1) if batch_first else data
