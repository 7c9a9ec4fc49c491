"""The split model, with its regions put back, against ONNX Runtime on the model as it came."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.reference import Reference
from deploykit.npu.split import split
from tests.npu.graphs import feeds, layer, parse

LENGTHS = (1, 5, 16, 17, 48, 53)


def rejoined(parts):
    model = parts.model.clone()
    root = Builder(model.graph)
    for node in [node for node in model.graph.all_nodes() if node.op_type == "External"]:
        b, graph = root.before(node), parts.regions[node.attributes.get_int("region")].model.graph
        copies = {inner: b.Reshape(x, inner.shape.numpy()) for inner, x in zip(graph.inputs, node.inputs, strict=True)}
        for inner in graph:
            operands = [copies.get(value) or constant_of(value) for value in inner.inputs]
            results = b.op(inner.op_type, *operands, outputs=len(inner.outputs), **inner.attributes)
            copies.update(zip(inner.outputs, results, strict=True))
        for inner, y in zip(graph.outputs, node.outputs, strict=True):
            replace(y, b.Reshape(copies[inner], y.shape.numpy()))
        b.graph.remove(node, safe=True)
    return model


def checked_split(model):
    parts = split(model)
    for region in parts.regions:
        onnx.checker.check_model(ir.to_proto(region.model), full_check=True)
        graph = region.model.graph
        assert all(len(value.shape.numpy()) == 3 for value in [*graph.inputs, *graph.outputs])
        # The toolkit crashes on a recurrent layer with an output that nothing reads.
        assert all(value.uses() or value.is_graph_output() for node in recurrent(region) for value in node.outputs)
    before, after = Reference(model), Reference(rejoined(parts))
    for length in LENGTHS:
        arrays = feeds(model, seed=length, T=length, B=1 + length % 3)
        expected, got = before.run(arrays), after.run(arrays)
        assert list(got) == list(expected)
        for name in expected:
            np.testing.assert_allclose(got[name], expected[name], atol=2e-5, strict=True)
    return parts


def recurrent(region):
    return [node for node in region.model.graph if node.op_type in ("LSTM", "GRU")]


def operators(parts):
    return [[node.op_type for node in region.model.graph if node.op_type != "Reshape"] for region in parts.regions]


RESET_AFTER = ", linear_before_reset = 1"
SEQUENCES = {
    "padded": (1, {"kind": "LSTM"}),
    "only the last state": (1, {"kind": "GRU", "outputs": "h", "attributes": RESET_AFTER}),
    "reverse": (1, {"kind": "GRU", "direction": "reverse"}),
    "cell state": (2, {"kind": "LSTM", "outputs": "y h c", "units": 128}),
    "cell state, with steps too small to hand over": (1, {"kind": "LSTM", "outputs": "c"}),
    "both ways, any batch": (2, {"kind": "LSTM", "outputs": "y h c", "direction": "bidirectional", "batch": "B"}),
    "lengths": (1, {"kind": "LSTM", "lengths": True, "batch": 5}),
    "lengths both ways": (2, {"kind": "GRU", "direction": "bidirectional", "lengths": True, "batch": "B"}),
    "short": (1, {"kind": "LSTM", "outputs": "c", "steps": 9}),
    "whole chunks": (1, {"kind": "LSTM", "outputs": "c", "steps": 32, "units": 128}),
    "long": (2, {"kind": "LSTM", "outputs": "h c", "steps": 100, "units": 128}),
}


@pytest.mark.parametrize(("regions", "form"), SEQUENCES.values(), ids=SEQUENCES)
def test_chunks_give_the_whole_sequences_results(regions, form):
    parts = checked_split(layer(**form))
    assert (len(parts.regions), parts.share, parts.left) == (regions, 1, [])
    assert recurrent(parts.regions[0])


@pytest.mark.parametrize(
    "form",
    [
        {"kind": "LSTM", "outputs": "y h c", "direction": "bidirectional"},
        {"kind": "GRU", "batch": 3},
        {"kind": "GRU", "attributes": RESET_AFTER},
        {"kind": "GRU", "batch": "B"},
    ],
)
def test_one_step_becomes_plain_products(form):
    parts = checked_split(layer(steps=1, units=128, **form))
    assert parts.share == 1
    assert not any(recurrent(region) for region in parts.regions)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"kind": "RNN", "units": 128}, "no plain RNN"),
        ({"kind": "GRU", "units": 4}, "too small"),
        ({"kind": "GRU", "steps": 1}, "too small"),
        ({"kind": "LSTM", "attributes": ", clip = 0.5"}, "clipping"),
        ({"kind": "GRU", "attributes": ', activations = ["Sigmoid", "Relu"]'}, "other activations"),
        ({"kind": "LSTM", "outputs": "c", "lengths": True}, "sequence_lens"),
    ],
)
def test_a_layer_left_on_the_cpu_is_untouched_and_explained(form, reason):
    parts = checked_split(layer(**form))
    (left,) = parts.left
    assert (parts.regions, parts.share, left.operator) == ([], 0, form["kind"])
    assert reason in left.reason


def test_dense_layers_take_run_time_rows_in_chunks():
    model = parse(
        """g (float[B, T, 64] x, float[T, 64] rows) => (float[B, T, 80] y, float[T, 80] z) {
            y = MatMul(x, W)
            z = Gemm<transB = 1, alpha = 0.5>(rows, V, C)
        }""",
        W=(64, 80),
        V=(80, 64),
        C=(80,),
    )
    assert operators(checked_split(model)) == [["MatMul"], ["Gemm"]]


def test_a_computed_addend_does_not_keep_a_product_on_the_cpu():
    model = parse(
        """g (float[T, 64] x, float[T, 80] c, float[2, 256] u, float[2, 256] v) => (float[T, 80] y, float[2, 256] z) {
            y = Gemm<beta = 0.5>(x, W, c)
            z = Gemm<alpha = 2.0>(u, V, v)
        }""",
        W=(64, 80),
        V=(256, 256),
    )
    assert checked_split(model).share == 1


def test_a_region_is_its_products_and_what_lies_between_them():
    model = parse(
        """g (float[1, 8, 20, 20] x) => (float[1, 10] y) {
            before = Tanh(x)
            features = Conv<pads = [1, 1, 1, 1]>(before, K)
            between = Relu(features)
            flat = Flatten(between)
            scores = MatMul(flat, W)
            y = Sigmoid(scores)
        }""",
        K=(8, 8, 3, 3),
        W=(3200, 10),
    )
    assert operators(checked_split(model)) == [["Conv", "Relu", "MatMul"]]


def test_a_path_through_the_cpu_parts_two_regions():
    """The sum reads the first product both directly and through the CPU, so one region would wait for itself."""
    model = parse(
        """g (float[1, 256] x) => (float[1, 256] y, float[1, 4] z) {
            first = MatMul(x, W)
            detour = Softmax(first)
            sum = Add(first, detour)
            y = MatMul(sum, V)
            again = Softmax(y)
            z = MatMul(again, U)
        }""",
        W=(256, 256),
        V=(256, 256),
        U=(256, 4),
    )
    parts = checked_split(model)
    assert operators(parts) == [["MatMul"], ["MatMul"]]
    assert parts.share == 2 * 256 / (2 * 256 + 4)


def test_regions_are_cut_from_branches_and_loops_that_read_outer_values():
    model = parse(
        """g (float[1, 256] x) => (float[1, 256] y) <int64 count = {3}, float zero = {0}, bool yes = {1}> {
            first = MatMul(x, W)
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            picked = If(positive) <
                then_branch = a () => (float[1, 256] product) { product = MatMul(first, V) },
                else_branch = b () => (float[1, 256] negated) { negated = Neg(first) }>
            last = Loop(count, yes, picked) <
                body = c (int64 i, bool go, float[1, 256] h) => (bool on, float[1, 256] n) {
                on = Identity(go)
                mixed = MatMul(h, U)
                n = Tanh(mixed)
            }>
            y = MatMul(last, W)
        }""",
        W=(256, 256),
        V=(256, 256),
        U=(256, 256),
    )
    parts = checked_split(model)
    assert (operators(parts), parts.share) == ([["MatMul"]] * 4, 1)
