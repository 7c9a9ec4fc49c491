"""Each weight format against its definition in numpy, on every instruction set."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.compiler import compile_graph
from deploykit.formats import FORMATS, Grid, GroupScales
from deploykit.graph.metadata import Metadata
from deploykit.machines import ISAS, find_target
from tests.compiler.running import INSTRUCTION_SETS, SLOW_INSTRUCTION_SETS, artifact, run, side_by_side
from tests.formats.definitions import TOP_LEVELS, product, rounded, with_weights

ROWS = 59


class Dense:
    def __init__(self, random, weight, rows="T"):
        self.weight, (self.depth, units) = weight, weight.values.shape
        self.bias = np.float32(random.normal(size=units))
        text = f"g (float[{rows}, {self.depth}] x) => (float[] y) {{ y = Gemm(x, w, b) }}"
        self.model, _ = with_weights(text, {"w": weight}, b=self.bias)
        self.x = np.float32(random.normal(size=(ROWS if rows == "T" else rows, self.depth)))


def ordinary(random, precision, depth, units, rows="T"):
    columns = np.float32(random.uniform(0.5, 2, (depth, 1)))
    values = random.standard_t(5, (depth, units)) * random.uniform(0.5, 2, units)
    layer = Dense(random, rounded(precision, values, 0, columns), rows)
    x = layer.x
    x[0], x[1], x[2], x[3, -1] = 0, 1 / columns.T, -1e20 / columns.T, np.nan
    return layer


def worst_case(random, precision, depth, largest):
    """Levels that are all as large as can be, and rows that are parallel to them, so that no product cancels."""
    format, units = FORMATS[precision], 16
    signs = np.ones((depth, units))
    signs[:, 1], signs[:, 2:] = -1, random.choice([-1, 1], (depth, units - 2))
    groups = GroupScales(np.full((-(-depth // 32), units), 63, np.uint8), 0, 32, depth) if precision == "int4" else None
    grid = Grid(*((-8, 7) if groups else (-127, 127)), (np.ones((1, units), np.float32),), groups)
    layer = Dense(random, format.from_levels(largest * signs, grid), rows=8)
    layer.x[:4] = signs.T[:4]
    # One loud pair, one loud value, and values that all round away from zero.
    layer.x[4:7] = 0
    layer.x[4, [0, 2]], layer.x[5, -1], layer.x[6] = [1, 1.008], -1, signs.T[4] * random.uniform(0.99, 1, depth)
    return layer


def precisions_of(layers):
    return {f"{i}_w": layer.weight.precision for i, layer in enumerate(layers)}


def feeds_of(layers):
    return {f"{i}_x": layer.x for i, layer in enumerate(layers)}


def check(target, layers):
    folder = artifact(side_by_side([layer.model for layer in layers]), target, precisions=precisions_of(layers))
    results, saturated = run(folder, [feeds_of(layers), {name: overloaded(x) for name, x in feeds_of(layers).items()}])
    (assert_fixed_point_products if find_target(target).instructions.fixed_point else assert_products)(results, layers)
    for i, layer in enumerate(layers):
        if layer.weight.grid:
            assert_saturates(saturated[f"{i}_y"], layer)


def overloaded(x):
    """Four rows: with one infinity, one huge value, opposite infinities, and nothing but infinities."""
    x = np.ones_like(x)
    x[0, 1], x[1, -1], x[2, [0, 2]], x[3] = -np.inf, np.finfo(np.float32).max, (np.inf, -np.inf), -np.inf
    return x


def assert_saturates(got, layer):
    about, levels = f"{layer.weight.precision}, depth {layer.depth}", layer.weight.levels
    assert np.isfinite(got).all(), about
    for row, signs in ((0, -np.sign(levels[1])), (1, np.sign(levels[-1]))):
        assert (got[row] * signs > 1e20)[signs != 0].all(), about


def assert_products(results, layers):
    for i, layer in enumerate(layers):
        expected = product(layer.x, layer.weight, np.transpose) + layer.bias
        scale = abs(expected).max(1, keepdims=True)
        about = f"{layer.weight.precision}, depth {layer.depth}"
        assert (np.isnan(results[f"{i}_y"]) == np.isnan(layer.x).any(1, keepdims=True)).all(), about
        np.testing.assert_allclose(results[f"{i}_y"] / scale, expected / scale, rtol=0, atol=1e-6, err_msg=about)


def assert_fixed_point_products(results, layers):
    """Each activation is within half a level, and a row's peak has at least 13.8 bits if the sums can hold them."""
    for i, layer in enumerate(layers):
        x, weights, got = np.float64(layer.x), np.float64(layer.weight.values), results[f"{i}_y"]
        allowed = 1e-4 * abs(x) @ abs(weights) + 1e-6 * abs(layer.bias)
        if grid := layer.weight.grid:
            columns = grid.factors[1] if len(grid.factors) > 1 else np.ones((layer.depth, 1))
            top = min(2**15, 2**30 / FORMATS[layer.weight.precision].largest_weight / layer.depth) / 2.3
            allowed += abs(x * columns.T).max(1, keepdims=True) / top / 2 * abs(weights / columns).sum(0)
        has_nan, about = np.isnan(x).any(1), f"{layer.weight.precision}, depth {layer.depth}"
        assert np.isnan(got[has_nan]).all() and (abs(got - x @ weights - layer.bias) <= allowed)[~has_nan].all(), about


@pytest.mark.parametrize("isa", SLOW_INSTRUCTION_SETS)
def test_products_follow_their_definition_and_no_sum_overflows(isa):
    random = np.random.default_rng(0)
    rows = 5 if ISAS[isa].fixed_point else "T"  # its tiles have one row, and its floats are slow
    layers = [ordinary(random, precision, 130, 70, rows) for precision in (*TOP_LEVELS, "fp16")]
    layers += [ordinary(random, precision, 3, 9, rows=4) for precision in TOP_LEVELS]
    layers += [worst_case(random, precision, 2100, 127) for precision in TOP_LEVELS]
    layers += [worst_case(random, "int8acc16", 2100, largest) for largest in (1, 45, 100)]
    layers += [worst_case(random, "int8grouped", 8192, 45)]
    if ISAS[isa].halves_tile:  # five vectors take a tall tile's two at a time, and then one
        layers += [ordinary(random, precision, 20, 40, rows=7) for precision in ("int8x15", "fp16")]
    check(INSTRUCTION_SETS[isa], layers)


def test_avx_vnni_compiles_to_its_own_encoding():
    model = ir.from_proto(ordinary(np.random.default_rng(0), "int8", 130, 70).model)
    Metadata(precisions={"w": "int8"}).store(model)
    target = find_target("x86-64-v3").model_copy(update={"isa": "avx-vnni"})
    assembly = compile_graph(model, target, "model").assembly
    assert "{vex}\tvpdpbusd" in assembly and "zmm" not in assembly
