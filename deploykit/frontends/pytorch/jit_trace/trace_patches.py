"""While a model is traced, each recurrent layer or cell stands in as one private operator, which `layers` writes out.

PyTorch's exporter refuses projections, and gets the length and padding of unpacked sequences wrong. The
replacements in `functions` and `packing` are put in place here too.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.functions import FUNCTIONS, TENSOR_MEMBERS
from deploykit.frontends.pytorch.packing import pack, unpack
from deploykit.passes.opsets import OPSET

DOMAIN = "deploykit"
_OPERATOR = f"{DOMAIN}::recurrent"


@contextmanager
def standing_in() -> Iterator[list[nn.Module]]:
    """Gives the list of the layers that ran. An operator's attribute `layer` is an index into it."""
    layers: list[nn.Module] = []
    replacements = {rnn.pack_padded_sequence: pack, rnn.pad_packed_sequence: unpack, **FUNCTIONS}
    functions = {id(original): replacement for original, replacement in replacements.items()}
    with ExitStack() as patches:
        for kind in (nn.RNN, nn.GRU, nn.LSTM):
            patches.enter_context(patch.object(kind, "forward", partialmethod(_layer, layers)))
        for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell):
            patches.enter_context(patch.object(kind, "forward", partialmethod(_cell, layers)))
        patches.enter_context(patch.multiple(Tensor, **TENSOR_MEMBERS))
        torch.onnx.register_custom_op_symbolic("aten::unbind", _unbind, OPSET)
        patches.callback(torch.onnx.unregister_custom_op_symbolic, "aten::unbind", OPSET)
        # Most code imports these functions by name.
        for module in list(sys.modules.values()):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in functions:
                    patches.enter_context(patch.object(module, name, functions[id(value)]))
        yield layers


def _layer(module: nn.RNNBase, layers: list[nn.Module], input: Any, hx: Any = None) -> tuple[Any, Any]:
    if isinstance(input, PackedSequence):
        if input.data.dim() != 3:
            raise DeploykitError("only pack_padded_sequence can be exported. Take a padded batch and its lengths.")
        y, last = _recur(module, layers, input.data, input.batch_sizes, hx)
        return input._replace(data=y), last
    if input.dim() == 2:
        y, last = _recur(module, layers, input.unsqueeze(1), None, _each(hx, torch.unsqueeze, 1))
        return y.squeeze(1), _each(last, torch.squeeze, 1)
    y, last = _recur(module, layers, input.transpose(0, 1) if module.batch_first else input, None, hx)
    return y.transpose(0, 1) if module.batch_first else y, last


def _cell(module: nn.RNNCellBase, layers: list[nn.Module], input: Tensor, hx: Any = None) -> Any:
    if input.dim() == 1:
        return _each(_cell(module, layers, input.unsqueeze(0), _each(hx, torch.unsqueeze, 0)), torch.squeeze, 0)
    _, last = _recur(module, layers, input.unsqueeze(0), None, _each(hx, torch.unsqueeze, 0))
    return _each(last, torch.squeeze, 0)


def _recur(module: Any, layers: list[nn.Module], x: Tensor, lengths: Tensor | None, hx: Any) -> tuple[Tensor, Any]:
    is_lstm = isinstance(module, nn.LSTM | nn.LSTMCell)
    h, c = hx if is_lstm and hx is not None else (hx, None)
    directions = 1 + getattr(module, "bidirectional", False)
    width = getattr(module, "proj_size", 0) or module.hidden_size
    sizes = [directions * width, directions * getattr(module, "num_layers", 1), width, module.hidden_size]
    layers.append(module)
    y, h, c = torch.ops.deploykit.recurrent(x, lengths, h, c, len(layers) - 1, sizes)
    return y, (h, c) if is_lstm else h


def _each(state: Any, change: Any, axis: int) -> Any:
    if state is None:
        return None
    return change(state, axis) if isinstance(state, Tensor) else tuple(change(x, axis) for x in state)


def _shapes(steps: Any, batch: Any, sizes: list[int]) -> list[list[Any]]:
    features, states, width, hidden = sizes
    return [[steps, batch, features], [states, batch, width], [states, batch, hidden]]


def _placeholders(x: Tensor, lengths: Any, h: Any, c: Any, layer: int, sizes: list[int]) -> tuple[Tensor, ...]:
    """A trace needs the results' shapes alone."""
    return tuple(x.new_ones(shape) for shape in _shapes(x.size(0), x.size(1), sizes))


@torch.onnx.symbolic_helper.parse_args("v", "v", "v", "v", "i", "is")
def _as_node(g: Any, x: Any, lengths: Any, h: Any, c: Any, layer: int, sizes: list[int]) -> Any:
    results = g.op(_OPERATOR, x, lengths, h, c, layer_i=layer, outputs=3)
    steps, batch, _ = x.type().varyingSizes() or [None] * 3
    for result, shape in zip(results, _shapes(steps, batch, sizes), strict=True):
        result.setType(torch.TensorType.get().with_dtype(torch.float32).with_sizes(shape))
    return results


@torch.onnx.symbolic_helper.parse_args("v", "i", "i")
def _unbind(g: Any, x: Any, dim: int = 0, _outputs: int | None = None) -> Any:
    """The exporter's own translation gives a TorchScript list's elements one axis too many."""
    if _outputs is None:
        return g.op("SplitToSequence", x, axis_i=dim, keepdims_i=0)
    return [g.op("Gather", x, g.op("Constant", value_t=torch.tensor(n)), axis_i=dim) for n in range(_outputs)]


torch.library.define(
    _OPERATOR, "(Tensor x, Tensor? lengths, Tensor? h, Tensor? c, int layer, int[] sizes) -> (Tensor, Tensor, Tensor)"
)
torch.library.impl(_OPERATOR, "cpu", _placeholders)
torch.onnx.register_custom_op_symbolic(_OPERATOR, _as_node, 1)
