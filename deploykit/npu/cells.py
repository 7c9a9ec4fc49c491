"""One direction of an LSTM or GRU, in the two forms that the toolkit compiles without crashing."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of
from deploykit.graph.edit import operand

States = list[ir.Value]  # the hidden state, then an LSTM's cell state, each [batch, units]


@dataclass(frozen=True)
class CellWeights:
    kind: str
    reverse: bool
    reset_after: bool  # ONNX's linear_before_reset
    weights: np.ndarray  # [gates * units, inputs]
    recurrent: np.ndarray  # [gates * units, units]
    biases: np.ndarray  # [2, gates * units]

    @property
    def units(self) -> int:
        return self.recurrent.shape[1]

    @property
    def work(self) -> int:
        """Multiply-adds for one frame."""
        return self.weights.size + self.recurrent.size

    def step(self, b: Builder, x: ir.Value, states: States) -> States:
        """One frame, [batch, inputs], as plain operators. The toolkit's own one-step layers crash or go wrong."""
        from_input = b.Gemm(x, self.weights, self.biases[0], transB=1)
        return (self._lstm if self.kind == "LSTM" else self._gru)(b, from_input, *states)

    def layer(self, b: Builder, x: ir.Value, states: States) -> tuple[ir.Value, States]:
        """Several frames of one sequence, [frames, inputs]. The toolkit crashes unless every output is read."""
        y, *last = b.op(
            self.kind,
            b.Unsqueeze(x, [1]),
            self.weights[None],
            self.recurrent[None],
            self.biases.reshape(1, -1),
            None,
            *(b.Unsqueeze(state, [0]) for state in states),
            outputs=1 + len(states),
            hidden_size=self.units,
            linear_before_reset=1 if self.reset_after else None,
        )
        return b.Squeeze(y, [1, 2]), [b.Squeeze(state, [0]) for state in last]

    def _lstm(self, b: Builder, from_input: ir.Value, h: ir.Value, c: ir.Value) -> States:
        i, o, f, g = self._split(b, b.Add(from_input, self._from_state(b, h, 0, 4)), 4)
        c = b.Add(b.Mul(b.Sigmoid(f), c), b.Mul(b.Sigmoid(i), b.Tanh(g)))
        return [b.Mul(b.Sigmoid(o), b.Tanh(c)), c]

    def _gru(self, b: Builder, from_input: ir.Value, h: ir.Value) -> States:
        gates = 3 if self.reset_after else 2
        xz, xr, xn = self._split(b, from_input, 3)
        hz, hr, *hn = self._split(b, self._from_state(b, h, 0, gates), gates)
        z, r = b.Sigmoid(b.Add(xz, hz)), b.Sigmoid(b.Add(xr, hr))
        n = b.Tanh(b.Add(xn, b.Mul(r, *hn) if self.reset_after else self._from_state(b, b.Mul(r, h), 2, 3)))
        return [b.Add(n, b.Mul(z, b.Sub(h, n)))]

    def _from_state(self, b: Builder, h: ir.Value, first_gate: int, end_gate: int) -> ir.Value:
        rows = slice(first_gate * self.units, end_gate * self.units)
        return b.Gemm(h, self.recurrent[rows], self.biases[1, rows], transB=1)

    def _split(self, b: Builder, x: ir.Value, gates: int) -> Any:
        return b.Split(x, [self.units] * gates, axis=1, outputs=gates)


def cells_of(node: ir.Node) -> list[CellWeights]:
    """A cell for each direction."""
    weights, recurrent, biases = (constant_of(operand(node, index)) for index in (1, 2, 3))
    assert weights is not None and recurrent is not None
    if biases is None:
        biases = np.zeros((len(weights), 2 * weights.shape[1]), np.float32)
    direction = node.attributes.get_string("direction", "forward")
    reset_after = bool(node.attributes.get_int("linear_before_reset", 0))
    return [
        CellWeights(node.op_type, direction == "reverse" or index == 1, reset_after, w, r, bias.reshape(2, -1))
        for index, (w, r, bias) in enumerate(zip(weights, recurrent, biases, strict=True))
    ]
