"""Each weight format against its definition in numpy, on every instruction set."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.compiler import compile_graph
from deploykit.machines import find_target
from deploykit.metadata import Metadata
from tests.compiler.recurrent_reference import reference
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


@pytest.mark.parametrize("precision", LEVELS)
def test_turns_give_the_same_bits_with_threads_and_stay_near_float64(precision):
    random, size = np.random.default_rng(1), 400
    levels = {name: random.integers(-127, 128, (1, 4 * size, size), np.int8) for name in ("qw", "qr")}
    scales = np.float32(random.uniform(0.5, 1, 4 * size) / 127 / size**0.5)
    text = f"""g (float[T, 1, {size}] x) => (float[] y) {{
        w = DequantizeLinear(qw, s)  r = DequantizeLinear(qr, s)  y = LSTM<hidden_size = {size}>(x, w, r) }}"""
    model, precisions = parse(text, s=scales, **levels), {"w": precision, "r": precision}
    calls = [{"x": np.float32(random.uniform(-1, 1, (steps, 1, size)))} for steps in (1, 49, 200)]
    one, three = (run(artifact(model, threads=threads, precisions=precisions), calls) for threads in (1, 3))
    for call, alone, shared in zip(calls, one, three, strict=True):
        np.testing.assert_array_equal(alone["y"], shared["y"])
        expected = reference("LSTM", {}, call["x"], *(q * scales[:, None] for q in levels.values()))[0]
        np.testing.assert_allclose(alone["y"], expected, atol=1 / LEVELS[precision])


def test_avx_vnni_compiles_to_its_own_encoding():
    model = ir.from_proto(Dense(np.random.default_rng(0), "int8", 130, 70).model())
    Metadata(precisions={"w": "int8"}).store(model)
    assembly = compile_graph(model, find_target("x86-64-v3").model_copy(update={"isa": "avx-vnni"}), "model").assembly
    assert "{vex}\tvpdpbusd" in assembly and "zmm" not in assembly
