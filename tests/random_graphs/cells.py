"""Cells that ONNX has no operator for, written out as exporters write them. Each takes one step of `[batch, width]`."""

import numpy as np


class Cell:
    """`widths` are those of its states. `step` gives the step's output, of `output` features, and the next states."""

    def __init__(self, random, inputs, units):
        self.random, self.inputs, self.units = random, inputs, units
        self.widths, self.output = [units], units

    def weights(self, *shape):
        return np.float32(self.random.normal(0, shape[0] ** -0.5, shape))

    def linear(self, b, x, depth, units):
        if self.random.random() < 0.5:
            return b.Gemm(x, self.weights(depth, units).T, self.weights(units), transB=1)
        return b.Add(b.MatMul(x, self.weights(depth, units)), self.weights(units))

    def norm(self, b, x, width):
        return b.LayerNormalization(x, 1 + self.weights(width) / 4, self.weights(width), axis=-1, epsilon=0.1)


class PlainLSTM(Cell):
    def __init__(self, random, inputs, units):
        super().__init__(random, inputs, units)
        self.widths = [units, units]

    def gates(self, b, x, h):
        count, recalled = 4 * self.units, self.widths[0]
        if self.random.random() < 0.3:
            return self.linear(b, b.Concat(x, h, axis=1), self.inputs + recalled, count)
        return b.Add(self.linear(b, x, self.inputs, count), self.linear(b, h, recalled, count))

    def hidden(self, b, o, c):
        return b.Mul(o, b.Tanh(c))

    def step(self, b, x, h, c):
        i, f, g, o = b.Split(self.gates(b, x, h), [self.units] * 4, axis=1, outputs=4)
        c = b.Add(b.Mul(b.Sigmoid(f), c), b.Mul(b.Sigmoid(i), b.Tanh(g)))
        h = self.hidden(b, b.Sigmoid(o), c)
        return h, [h, c]


class ProjectedLSTM(PlainLSTM):
    def __init__(self, random, inputs, units):
        super().__init__(random, inputs, units)
        self.output = self.widths[0] = max(units // 3, 1)

    def hidden(self, b, o, c):
        return b.MatMul(super().hidden(b, o, c), self.weights(self.units, self.output))


class LayerNormLSTM(PlainLSTM):
    def gates(self, b, x, h):
        count = 4 * self.units
        parts = (self.linear(b, x, self.inputs, count), self.linear(b, h, self.units, count))
        return b.Add(*(self.norm(b, part, count) for part in parts))

    def hidden(self, b, o, c):
        return super().hidden(b, o, self.norm(b, c, self.units))


class MinGRU(Cell):
    def step(self, b, x, h):
        z = b.Sigmoid(self.linear(b, x, self.inputs, self.units))
        h = b.Add(b.Mul(b.Sub(1.0, z), h), b.Mul(z, self.linear(b, x, self.inputs, self.units)))
        return h, [h]


class StateSpace(Cell):
    """Diagonal, with `ORDER` states for each feature, and a step size that the input selects."""

    ORDER = 4

    def __init__(self, random, inputs, units):
        super().__init__(random, inputs, units)
        self.widths = [inputs * self.ORDER]

    def step(self, b, x, h):
        width, order = self.inputs, self.ORDER
        pace = b.Unsqueeze(b.Softplus(self.linear(b, x, width, width)), [2])
        into, out = (b.Unsqueeze(b.Tanh(self.linear(b, x, width, order)), [1]) for _ in range(2))
        decay = b.Exp(b.Mul(pace, -np.float32(self.random.uniform(0.5, 2, (width, order)))))
        h = b.Add(b.Mul(decay, b.Reshape(h, [-1, width, order])), b.Mul(b.Mul(pace, into), b.Unsqueeze(x, [2])))
        y = b.Add(b.ReduceSum(b.Mul(h, out), [2], keepdims=0), x)
        return self.linear(b, y, width, self.units), [b.Reshape(h, [-1, width * order])]


class Delayed(Cell):
    """Its states pass through one another, and its output is an old one."""

    def __init__(self, random, inputs, units):
        super().__init__(random, inputs, units)
        self.widths = [units, units]

    def step(self, b, x, newer, older):
        h = b.Tanh(b.Add(self.linear(b, x, self.inputs, self.units), b.Mul(older, 0.5)))
        return self.linear(b, older, self.units, self.units), [h, newer]


CELLS = [PlainLSTM, ProjectedLSTM, LayerNormLSTM, MinGRU, StateSpace, Delayed]
