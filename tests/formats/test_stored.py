"""Each format's ONNX form and rounding."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from deploykit.errors import DeploykitError
from deploykit.formats import FORMATS, Grid, GroupScales, Matrix, cost_of, read_weight, stored_bytes
from deploykit.formats.block_sparse import BlockSparse
from deploykit.graph.reference import Reference
from deploykit.machines import ISAS, find_target
from tests.compiler.running import artifact, compiled, parse, run
from tests.formats.definitions import positions, rounded, with_weights

DENSE = "g (float[T, 70] x) => (float[T, 24] y) { y = MatMul(x, w) }"
DENSE_FORMATS = {name: format for name, format in FORMATS.items() if not issubclass(format, BlockSparse)}


def weights(shape=(70, 24)):
    return np.float32(np.random.default_rng(0).normal(size=shape))


def decibels(values, weight):
    return 10 * np.log10((values**2).sum() / ((values - weight.values) ** 2).sum())


@pytest.mark.parametrize("precision", [name for name, format in DENSE_FORMATS.items() if not format.exact])
def test_onnx_runtime_computes_the_stored_values_and_they_are_read_back(precision):
    weight = rounded(precision, weights(), 0, columns=np.float32(np.linspace(0.5, 2, 70))[:, None])
    proto, _ = with_weights(DENSE, {"w": weight})
    onnx.checker.check_model(proto, full_check=True)
    model = ir.from_proto(proto)
    np.testing.assert_allclose(Reference(model).run({"x": np.eye(70, dtype="f")})["y"], weight.values, rtol=1e-6)
    read = read_weight(model.graph[-1].inputs[1], weight.values, precision)
    assert (
        stored_bytes(read)
        == stored_bytes(weight)
        == pytest.approx(sum(len(x.raw_data) for x in proto.graph.initializer), abs=4)
    )
    if weight.grid:
        np.testing.assert_allclose(read.levels * read.grid.step, weight.values, rtol=1e-6)


@pytest.mark.parametrize(("precision", "least"), [("fp16", 70), ("int8", 42), ("int8acc16", 40), ("int4", 21)])
def test_rounding_to_nearest_is_as_accurate_as_its_bits_allow(precision, least):
    values = weights((64, 256))
    assert decibels(values, rounded(precision, values)) > least


def test_a_loud_group_does_not_coarsen_the_rest_of_its_row():
    values = weights((16, 128))
    values[:, :32] *= 8
    weight = rounded("int4", values)
    assert decibels(values[:, 32:], replace(weight, values=weight.values[:, 32:])) > 20
    assert stored_bytes(weight) == 16 * (128 // 2 + 128 // 32 + 4)


def test_values_that_a_format_cannot_hold_are_not_rounded():
    assert rounded("fp16", weights() * 1e6) is None and rounded("int8", weights() * np.inf) is None


def test_no_half_float_vanishes():
    assert (np.sign(rounded("fp16", weights() * 1e-9).values) == np.sign(weights())).all()


def _blocked_int8():
    text = DENSE.replace("{", "{ w = DequantizeLinear<axis = 0, block_size = 32>(q, s)")
    return parse(text, 21, q=np.int8(weights() * 20), s=abs(weights((3, 24)))), {"w": "int8"}


def _a_scale_for_each_element():
    weight = FORMATS["int8"].from_levels(weights() * 20, Grid(-127, 127, (abs(weights()),)))
    return with_weights(DENSE, {"w": weight})


def _groups_across_rows():
    groups = GroupScales(np.uint8(abs(weights((70, 1))) * 9 + 1), 1, 32, 24)
    weight = FORMATS["int4"].from_levels(weights() * 3, Grid(-8, 7, (np.ones((1, 24), "f"),), groups))
    return with_weights(DENSE, {"w": weight})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (_blocked_int8, "not stored as int8 weights are"),
        (_a_scale_for_each_element, "neither for each output nor for each input"),
        (_groups_across_rows, "change within a group"),
        (lambda: (parse(DENSE, w=weights()), {"w": "fp16"}), "not stored as fp16 weights are"),
        (lambda: (parse(DENSE, w=weights()), {"w": "int3"}), "unknown precision 'int3'"),
    ],
)
def test_a_form_that_its_format_does_not_know_is_refused(make, message):
    model, precisions = make()
    with pytest.raises(DeploykitError, match=message):
        compiled(model, precisions=precisions)


def test_an_int4_embedding_stays_packed():
    weight = rounded("int4", weights((301, 45)))
    model, precisions = with_weights("g (int64[T] x) => (float[T, 45] y) { y = Gather(w, x) }", {"w": weight})
    assert len(compiled(model, precisions=precisions).weights) < stored_bytes(weight) + 3 * 64
    (results,) = run(artifact(model, precisions=precisions), [{"x": np.array([0, 300, 7])}])
    np.testing.assert_allclose(results["y"], weight.values[[0, 300, 7]], rtol=1e-6)


def lstm_matrix(units):
    values = np.zeros((4, units, units), np.float32)
    (places,) = positions(values.shape)
    return Matrix("", 2, rounded("fp32", values), places.reshape(values.shape), values[..., 0])


def cheapest(isa, units, precisions):
    """For a step of an LSTM's recurrence, on the instruction set's typical core."""
    target = find_target("aarch64").with_isa(ISAS[isa])
    return min(precisions, key=lambda name: cost_of(name, lstm_matrix(units), target, passes=1, rows=1))


def test_costs_follow_the_instruction_set_and_the_size():
    usual = ("int8", "int8acc16", "int8x15", "fp32")
    assert [cheapest(isa, 128, usual) for isa in ("avx512-vnni", "neon-dot")] == ["int8", "int8"]
    assert [cheapest(isa, 128, usual) for isa in ("avx2", "neon", "armv7-neon")] == ["int8acc16"] * 3
    assert cheapest("avx512-vnni", 16, usual) == "fp32"
    assert cheapest("avx512-vnni", 1024, DENSE_FORMATS) == "int4"


def test_a_format_that_takes_no_faster_dot_product_costs_more_where_there_may_be_one():
    def ratio(target):
        prices = [cost_of(name, lstm_matrix(128), find_target(target), 1, 48) for name in ("int8grouped", "int8acc16")]
        return prices[0] / prices[1]

    assert ratio("x86-64-v3") < 1.05 and ratio("x86-64") > 1.05


def test_a_scale_for_each_group_keeps_quiet_activations_beside_a_loud_one():
    x = np.float32(np.random.default_rng(0).normal(size=(50, 256)) * ([30] + [1] * 255))
    grouped, plain = (np.square(FORMATS[name].round_activations(x) - x).sum() for name in ("int8grouped", "int8"))
    assert grouped < plain / 8


def test_a_price_counts_all_that_a_step_reads():
    target, matrix = find_target("rk3588"), lstm_matrix(128)
    alone, crowded = (
        {name: cost_of(name, matrix, target, 1, 1, {others: 1}) for name in DENSE_FORMATS} for others in (0, 2e7)
    )
    assert min(alone, key=alone.get) == "int8" and alone["int4"] > 1.3 * alone["int8"]
    assert min(crowded, key=crowded.get) == "int4"


def test_importing_the_formats_does_not_load_tvm():
    subprocess.run([sys.executable, "-c", "import sys, deploykit.formats; assert 'tvm' not in sys.modules"], check=True)
