"""Each recurrent layer or cell is one marker. PyTorch would unroll it, and so fix its length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from deploykit.frontends.pytorch import packing
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.tracing.windows import padded, view
from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.layers import Recurrence


def layer(forward: Callable[..., Any], module: Any, input: Any, hx: Any = None) -> Any:
    """nn.LSTM's `forward` and its like. Only a packed sequence needs help here."""
    if not isinstance(input, PackedSequence):
        return forward(module, input, hx)
    if input.data.dim() != 3:
        raise refusal("takes sequences that pack_padded_sequence did not pack. Pad them, and pack them with that.")
    kind = Recurrence.of(module)
    weights = [getattr(module, name) for name in kind.weight_names]
    y, *lasts = _recur(kind, weights, input.data, _states(hx), input.batch_sizes)
    return input._replace(data=y), tuple(lasts) if kind.mode == "LSTM" else lasts[0]


def unpack(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[Tensor, Tensor]:
    current, (data, lengths, *_) = recording(), sequence
    room = current.sizes.dim(data.shape[0])
    if total_length is None:
        total_length = current.receive_size(current.send(lengths.max()), 1, room)
    if not current.sizes.is_nonnegative(room - current.sizes.dim(total_length)):
        return packing.unpack(sequence, batch_first, padding_value, total_length)
    return packing.filled(data[:total_length], lengths, batch_first, padding_value), lengths


def _stack(mode: str, x: Tensor, hx: Any, weights: Sequence[Tensor], has_bias: bool, layers: int, *rest: Any) -> Any:
    """torch.lstm and its like."""
    _, _, bidirectional, batch_first = rest
    is_projected = len(weights) // (layers * (1 + bidirectional)) % 2 == 1
    kind = Recurrence(mode, layers, 1 + bidirectional, has_bias, is_projected)
    y, *lasts = _recur(kind, weights, x.transpose(0, 1) if batch_first else x, _states(hx))
    return y.transpose(0, 1) if batch_first else y, *lasts


def _cell(mode: str, x: Tensor, hx: Any, *weights: Tensor | None) -> Any:
    given = [weight for weight in weights if weight is not None]
    kind = Recurrence(mode, has_bias=len(given) > 2, is_cell=True)
    _, *lasts = _recur(kind, given, x.unsqueeze(0), [state.unsqueeze(0) for state in _states(hx)])
    return tuple(last.squeeze(0) for last in lasts) if mode == "LSTM" else lasts[0].squeeze(0)


def _states(hx: Any) -> list[Tensor]:
    return [] if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)


def _recur(kind: Recurrence, weights: Sequence[Tensor], x: Tensor, states: list[Tensor], *lengths: Tensor) -> Any:
    """The marker's operands are the weights, then x, the first states and the lengths."""
    (steps, batch, _), (gates, width) = x.shape, weights[1].shape
    widths = [width, gates // 4] if kind.mode == "LSTM" else [width]
    shapes = [(steps, batch, kind.directions * width), *((kind.layers * kind.directions, batch, n) for n in widths)]
    states, current = states or [x.new_zeros(shape) for shape in shapes[1:]], recording()
    rows = current.sizes.dim(batch)
    if lengths or isinstance(rows, int) or batch.node.hint is not None or current.sizes.is_nonnegative(rows - 1):
        return current.mark(kind, [*weights, x, *states, *lengths], [(shape, x.dtype) for shape in shapes])
    # A mask may choose no rows, on which ONNX Runtime ends its process.
    room = torch.sym_max(batch, 1)
    given = [padded(each, 1, room) for each in (x, *states)]
    results = current.mark(kind, [*weights, *given], [((n, room, width), x.dtype) for n, _, width in shapes])
    return [view(each, Window(1, 0, rows)) for each in results]


FUNCTIONS = {
    mode.lower() + suffix: partial(function, mode)
    for mode in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
    for suffix, function in (("", _stack), ("_cell", _cell))
}
