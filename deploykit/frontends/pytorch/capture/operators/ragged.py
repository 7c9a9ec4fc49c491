"""PyTorch's functions of a list with one item for each row of a dynamic batch, written as the loops that they are."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from deploykit.frontends.pytorch.capture.python.sequences import sample_of
from deploykit.frontends.pytorch.capture.rewriting.following import always_followed
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, recording
from deploykit.frontends.pytorch.capture.tracing.sizes import ceiling
from deploykit.frontends.pytorch.capture.values.symbolic_lists import is_symbolic


def pad_sequence(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    if not is_symbolic(sequences):
        return rnn.pad_sequence(sequences, batch_first, padding_value, padding_side)
    sizes, older = recording().sizes, recording().sizes.free
    lengths = [sizes.dim(sample_of(x).shape[0]) for x in sequences]
    most = reduce(sizes.most, [ceiling(n, lambda size: sizes.newer(older, size)) for n in lengths])
    longest = recording().item(boxed(_longest(sequences)), 0, most)
    padded = _padded(sequences, longest, padding_value, padding_side == "left")
    return padded if batch_first else padded.transpose(0, 1)


def split(tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, split_size: Any = None) -> Any:
    given = split_size if split_size_or_sections is None else split_size_or_sections
    return _pieces(tensor, given, dim % tensor.dim()) if is_symbolic(given) else torch.split(tensor, given, dim)


@always_followed
def _pieces(x: Tensor, lengths: Any, axis: int) -> tuple[Tensor, ...]:
    pieces, start = [], 0
    for length in lengths:
        pieces.append(x[(*[slice(None)] * axis, slice(start, start + length))])
        start += length
    assert start == x.shape[axis]
    return tuple(pieces)


@always_followed
def _longest(sequences: Any) -> Any:
    return max([len(x) for x in sequences])


@always_followed
def _padded(sequences: Any, length: Any, value: float, is_left: bool) -> Tensor:
    rows = []
    for x in sequences:
        row = x.new_full((length, *x.shape[1:]), value)
        row[slice(length - len(x), None) if is_left else slice(len(x))] = x
        rows.append(row)
    return torch.stack(rows)
