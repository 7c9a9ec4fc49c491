"""Each weight format against its definition in numpy, on every instruction set."""

import numpy as np
import pytest

from tests.compiler.running import INSTRUCTION_SETS, artifact, parse, run, side_by_side

LEVELS = {"int8": 127, "int8x15": 127 * 128}
SHAPES = [(3, 9), (130, 70)]


class Dense:
    def __init__(self, random, precision, depth, units):
        self.precision, self.depth = precision, depth
        self.levels = random.integers(-127, 128, (depth, units), np.int8)
        self.levels[:, :2] = [127, -127]
        self.rows, self.columns = (np.float32(random.uniform(0.5, 2, shape)) for shape in (units, (depth, 1)))
        self.halves, self.bias = np.float16(random.normal(size=(depth, units))), np.float32(random.normal(size=units))

    def model(self):
        integers = self.precision in LEVELS
        weights = "d = DequantizeLinear(q, rows) w = Mul(d, columns)" if integers else "w = Cast<to = 1>(q)"
        text = f"g (float[T, {self.depth}] x) => (float[] y) {{ {weights} y = Gemm(x, w, b) }}"
        return parse(
            text, q=self.levels if integers else self.halves, rows=self.rows, columns=self.columns, b=self.bias
        )

    def expected(self, x):
        if self.precision not in LEVELS:
            return np.float64(x) @ self.halves + self.bias
        x, top = x * self.columns.T, np.float32(LEVELS[self.precision])
        peak = np.maximum(abs(x).max(1, keepdims=True), np.float32(1e-30))
        return np.rint(np.float64(x) * (top / peak)) @ self.levels * (np.float64(peak) / top) * self.rows + self.bias


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_products_follow_their_definition(isa):
    random = np.random.default_rng(0)
    layers = [Dense(random, precision, *shape) for precision in (*LEVELS, "fp16") for shape in SHAPES]
    precisions = {f"{i}_w": layer.precision for i, layer in enumerate(layers)}
    folder = artifact(side_by_side([layer.model() for layer in layers]), INSTRUCTION_SETS[isa], precisions=precisions)
    feeds = {f"{i}_x": np.float32(random.normal(size=(59, layer.depth))) for i, layer in enumerate(layers)}
    for x, layer in zip(feeds.values(), layers, strict=True):
        x[0], x[1], x[2], x[3, -1] = 0, 1 / layer.columns.T, -1e20 / layer.columns.T, np.nan
    (results,) = run(folder, [feeds])
    for i, layer in enumerate(layers):
        expected = layer.expected(feeds[f"{i}_x"])
        scale = abs(expected).max(1, keepdims=True)
        assert np.isnan(results[f"{i}_y"][3]).all()
        np.testing.assert_allclose(results[f"{i}_y"] / scale, expected / scale, atol=2e-6, err_msg=layer.precision)
