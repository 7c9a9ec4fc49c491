"""Write PyTorch's recurrent layers and cells as ONNX operators."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from torch import nn

from deploykit.graph.build import Builder

FLOAT = ir.DataType.FLOAT
# By PyTorch's mode: the operator, and PyTorch's gates in ONNX's order.
_KINDS = {
    "LSTM": ("LSTM", (0, 3, 1, 2)),
    "GRU": ("GRU", (1, 0, 2)),
    "RNN_TANH": ("RNN", (0,)),
    "RNN_RELU": ("RNN", (0,)),
}
Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Recurrence:
    """A layer or a cell, without its weights."""

    mode: str
    layers: int = 1
    directions: int = 1
    has_bias: bool = True
    is_projected: bool = False
    is_cell: bool = False

    @classmethod
    def of(cls, module: Any) -> Self:
        if isinstance(module, nn.RNNBase):
            return cls(module.mode, module.num_layers, 1 + module.bidirectional, module.bias, module.proj_size > 0)
        mode = "LSTM" if isinstance(module, nn.LSTMCell) else "GRU"
        mode = f"RNN_{module.nonlinearity.upper()}" if isinstance(module, nn.RNNCell) else mode
        return cls(mode, has_bias=module.bias, is_cell=True)

    def suffixes(self, layer: int) -> list[str]:
        return [""] if self.is_cell else [f"_l{layer}{side}" for side in ("", "_reverse")[: self.directions]]

    @property
    def weight_names(self) -> list[str]:
        """In the order in which PyTorch's functions take them."""
        stems = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.has_bias, *["weight_hr"] * self.is_projected]
        return [stem + suffix for layer in range(self.layers) for suffix in self.suffixes(layer) for stem in stems]


def write_recurrence(
    b: Builder, kind: Recurrence, weights: Weights, x: Any, lengths: Any, firsts: list[Any]
) -> list[ir.Value]:
    """The last layer's output, then every layer's last states. `x` has time first."""
    write, lasts = _projected if kind.is_projected else _plain, []
    for index in range(kind.layers):
        rows = [index * kind.directions], [(index + 1) * kind.directions]
        states = [b.Slice(first, *rows, [0]) if first and kind.layers > 1 else first for first in firsts]
        x, *last = write(b, kind, weights, kind.suffixes(index), x, lengths, states)
        lasts.append(last)
    return [x, *(b.Concat(*states, axis=0) if states[1:] else states[0] for states in zip(*lasts, strict=True))]


def _plain(
    b: Builder, kind: Recurrence, weights: Weights, suffixes: list[str], x: Any, lengths: Any, states: list[Any]
) -> list[ir.Value]:
    (operator, gates), units = _KINDS[kind.mode], weights["weight_hh" + suffixes[0]].shape[1]

    def stacked(name: str) -> np.ndarray:
        blocks = [np.split(weights[name + suffix], len(gates)) for suffix in suffixes]
        return np.stack([np.concatenate([block[gate] for gate in gates]) for block in blocks])

    w, r = (b.constant(stacked(name), name + suffixes[0]) for name in ("weight_ih", "weight_hh"))
    bias = None
    if kind.has_bias:
        bias = b.constant(np.hstack([stacked("bias_ih"), stacked("bias_hh")]), "bias" + suffixes[0])
    count = 2 if operator == "LSTM" else 1
    y, *lasts = b.op(
        operator,
        *(x, w, r, bias, lengths and b.Cast(lengths, to=ir.DataType.INT32), *states[:count]),
        outputs=1 + count,
        name=b.prefix + operator + suffixes[0],
        hidden_size=units,
        direction="bidirectional" if len(suffixes) == 2 else None,
        linear_before_reset=1 if operator == "GRU" else None,
        activations=[kind.mode.removeprefix("RNN_").title()] * len(suffixes) if operator == "RNN" else None,
    )
    if len(suffixes) == 1:
        return [b.Squeeze(y, [1]), *lasts]
    return [b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 2 * units]), *lasts]


def _projected(
    b: Builder, kind: Recurrence, weights: Weights, suffixes: list[str], x: Any, lengths: Any, states: list[Any]
) -> list[ir.Value]:
    """ONNX's LSTM has no projection, so each direction is a Scan. The input's product stays outside it."""
    present = []
    if lengths is not None:
        steps = b.Range(0, b.Gather(b.Shape(x), 0), 1)
        present = [b.Less(b.Unsqueeze(steps, [1, 2]), b.Unsqueeze(lengths, [1]))]
    sides = []
    for backwards, suffix in enumerate(suffixes):
        driven = b.MatMul(x, b.constant(weights[f"weight_ih{suffix}"].T, f"weight_ih{suffix}"))
        if kind.has_bias:
            driven = b.Add(driven, weights[f"bias_ih{suffix}"] + weights[f"bias_hh{suffix}"])
        firsts = [
            b.Gather(state, backwards)
            if state
            else b.ConstantOfShape(b.Concat(b.Shape(x, start=1, end=2), [n], axis=0))
            for state, n in zip(states, weights[f"weight_hr{suffix}"].shape, strict=True)
        ]
        h, c, y = b.Scan(
            *(*firsts, driven, *present),
            outputs=3,
            body=_projected_step(b, weights, suffix, masked=bool(present)),
            num_scan_inputs=1 + len(present),
            scan_input_directions=[backwards] * (1 + len(present)),
            scan_output_directions=[backwards],
        )
        sides.append((y, b.Unsqueeze(h, [0]), b.Unsqueeze(c, [0])))
    return [b.Concat(*parts, axis=axis) for parts, axis in zip(zip(*sides, strict=True), (2, 0, 0), strict=True)]


def _projected_step(b: Builder, weights: Weights, suffix: str, masked: bool) -> ir.Graph:
    names = (f"weight_hh{suffix}", f"weight_hr{suffix}")
    recurrence, projection = (b.constant(weights[name].T, name) for name in names)
    body, units = b.subgraph(f"step{suffix}"), weights[names[1]].shape[1]
    h, c, driven = (body.input(name, FLOAT, [None, None]) for name in ("h", "c", "driven"))
    i, f, g, o = body.Split(body.Add(driven, body.MatMul(h, recurrence)), [units] * 4, axis=1, outputs=4)
    new_c = body.Add(body.Mul(body.Sigmoid(f), c), body.Mul(body.Sigmoid(i), body.Tanh(g)))
    new_h = body.MatMul(body.Mul(body.Sigmoid(o), body.Tanh(new_c)), projection)
    if not masked:
        return body.finish(new_h, new_c, new_h)
    present = body.input("present", ir.DataType.BOOL, [None, 1])
    return body.finish(body.Where(present, new_h, h), body.Where(present, new_c, c), body.Where(present, new_h, 0.0))
