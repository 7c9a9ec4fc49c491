import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import deploykit
from deploykit.errors import CheckFailed
from deploykit.frontends import normalize
from deploykit.graph.files import load_model
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference
from deploykit.passes.simplify import simplify

ACCUMULATOR = "g (float[B, 3] x, float[B, 3] h) => (float[B, 3] y, float[B, 3] hn) { hn = Add(x, h) y = Relu(hn) }"


def metadata(graph):
    return Metadata.of(load_model(graph.path))


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 21, 23])
def test_any_opset_keeps_its_meaning(export, onnx_file, normal, opset):
    # Before opset 13, Softmax runs over every axis from its own on.
    text = """g (float[T, 1, 3] x) => (float[T, 1, 1, 4] y)
        { h = GRU<hidden_size = 4>(x, w, r) y = Softmax<axis = 1>(h) }"""
    path, x = onnx_file(text, opset, w=normal(1, 12, 3), r=normal(1, 12, 4)), normal(5, 1, 3)
    graph = export(path)
    assert graph.proto.opset_import[0].version == max(opset, 17)
    assert_allclose(graph.run({"x": x})["y"], onnxruntime.InferenceSession(path).run(None, {"x": x})[0], atol=1e-6)


def test_the_opset_that_onnx_writes_by_default(export, onnx_file, normal):
    text, w, x = "g (float[T, 3] x) => (float[T, 2] y) { y = Gemm(x, w) }", normal(3, 2), normal(4, 3)
    graph = export(onnx_file(text, onnx.defs.onnx_opset_version(), w=w))
    assert_allclose(graph.run({"x": x})["y"], x @ w, atol=1e-6)


def test_the_scan_of_opset_8_keeps_its_batch(export, onnx_file, normal):
    text = """g (float[B, 2] first, float[B, T, 2] x) => (float[B, 2] last, float[B, T, 2] y) {
        last, y = Scan("", first, x) <num_scan_inputs = 1, body = b (float[2] a, float[2] e) => (float[2] s, float[2] z)
            { s = Add(a, e) z = Identity(s) }> }"""
    first, x = normal(3, 2), normal(3, 4, 2)
    got = export(onnx_file(text, 8)).run({"first": first, "x": x})
    assert_allclose(got["y"], first[:, None] + x.cumsum(1), atol=1e-6)


def test_wrong_declared_shapes_are_not_baked_in(export, onnx_file, normal):
    text = """g (float[1, T] x) => (float[1, 11] y, int64[2] size) <float[1, 11] a>
        { a = Relu(x) size = Shape(a) y = Reshape(a, size) }"""
    graph = export(onnx_file(text))
    assert graph.run({"x": normal(1, 5)})["size"].tolist() == [1, 5]
    assert graph.result.outputs[0].shape == (1, "T")


def test_unnamed_sizes_get_names_of_their_own(export, onnx_file):
    path = onnx_file("g (float[?, unk__7, 2] x) => (float[?, ?, 2] y) { y = Relu(x) }")
    assert export(path).shapes == {"x": ["x_0", "x_1", 2]}
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    onnx.save(model, path)
    assert export(path).shapes == {"x": ["x_0", "x_1", 2]}


@pytest.mark.parametrize(
    ("declared", "order", "keys", "expected"),
    [
        ("unk__6, unk__7", "1, 0", {}, [1, "x_1"]),
        ("?, 5", "1, 0", {}, [1, 5]),
        ("x_dynamic_axes_1, s77", "1, 0", {}, [1, "s77"]),
        ("?, ?", "0, 1", {}, ["x_0", 1]),
        ("?, 3", "0, 1", {}, ["x_0", 3]),
        ("batch, ?", "1, 0", {}, ["batch", "x_1"]),
        ("?, 5", "1, 0", {"limit": {"x_0": 4}}, ["x_0", 5]),
    ],
)
def test_a_batch_that_nobody_named_is_one(export, onnx_file, normal, declared, order, keys, expected):
    text = f"""g (float[{declared}, 2] x) => (float[1, ?, 3] y)
        {{ t = Transpose<perm = [{order}, 2]>(x)  all, y = RNN<hidden_size = 3>(t, W, R) }}"""
    assert export(onnx_file(text, W=normal(1, 3, 2), R=normal(1, 3, 3)), **keys).shapes == {"x": [*expected, 2]}


def test_shape_renames_a_size_in_every_input_and_frees_a_fixed_one(export, onnx_file, normal):
    path = onnx_file("g (float[B, 4] x, float[B, 1] k) => (float[B, 4] y) { y = Mul(x, k) }")
    graph = export(path, shape={"x": [1, "T"]}, limit={"T": 9})
    assert graph.shapes == {"x": [1, "T"], "k": [1, 1]}
    assert metadata(graph).limits == {"T": 9}
    assert max(sizes["T"] for sizes in graph.result.checked_at) == 9


def test_a_length_that_the_file_baked_in_is_refused(refusal, onnx_file):
    path = onnx_file("g (float[8, 2] x) => (float[4, 4] y) { y = Reshape(x, s) }", s=np.array([4, 4]))
    said = refusal(path, shape={"x": ["T", 2]})
    assert "runs only at T = 8" in said and "cannot be reshaped" in said and "::" not in said


def test_a_fixed_input_inlines_its_branch(export, onnx_file, normal):
    text = """g (float[T] x, int64 rate) => (float[T] y) {
        high = Equal(rate, wanted)
        y = If(high) <then_branch = a () => (float[T] p) { k = Constant<value_float = 3.0>() p = Mul(x, k) },
                      else_branch = b () => (float[T] q) { q = Neg(x) }> }"""
    path, x = onnx_file(text, wanted=np.array(16000)), normal(4)
    for rate, factor in ((16000, 3), (8000, -1)):
        graph = export(path, fix={"rate": rate})
        assert "If" not in graph.operators
        assert_allclose(graph.run({"x": x})["y"], factor * x)


def test_weights_listed_as_inputs_become_constants(export, onnx_file, normal):
    path = onnx_file("g (float[T, 3] x, float[3, 2] w) => (float[T, 2] y) { y = MatMul(x, w) }", w=normal(3, 2))
    assert [value.name for value in export(path).proto.graph.input] == ["x"]


def test_a_state_starts_at_its_initializer_and_is_not_folded(export, onnx_file):
    text = "g (float[3] x, float[3] h) => (float[3] y, float[3] hn) { hn = Add(h, h) y = Add(x, hn) }"
    graph = export(onnx_file(text, h=np.float32([1, 2, 3])), state={"h": "hn"})
    results = Reference(load_model(graph.path)).run_sample({"x": np.zeros((2, 3), np.float32)})
    assert results["y"].tolist() == [[2, 4, 6], [4, 8, 12]]


def test_initial_takes_a_number_a_list_or_a_file(export, onnx_file, tmp_path):
    np.save(tmp_path / "h0.npy", np.array([2.0, 2.0, 2.0]))
    for given in (2, [[2, 2, 2]], tmp_path / "h0.npy"):
        graph = export(onnx_file(ACCUMULATOR), state={"h": "hn"}, initial={"h": given})
        assert graph.shapes == {"x": [1, 3]}
        assert graph.run({"x": np.ones((1, 3), np.float32)})["y"].tolist() == [[3, 3, 3]]


def test_an_unnamed_batch_beside_a_state_is_one(export, onnx_file):
    assert export(onnx_file(ACCUMULATOR.replace("B", "?")), state={"h": "hn"}).shapes == {"x": [1, 3]}


@pytest.mark.parametrize("stream", [None, "T"])
def test_loop_repeats_a_step(export, onnx_file, normal, stream):
    graph = export(onnx_file(ACCUMULATOR), state={"h": "hn"}, initial={"h": 1}, loop="T", stream=stream)
    x = normal(6, 1, 3)
    assert_allclose(graph.run({"x": x})["y"], np.maximum(1 + x.cumsum(0), 0), atol=1e-6)
    assert (metadata(graph).state, metadata(graph).stream) == ({"h": "hn"} if stream else {}, stream)


def test_outputs_can_cut_a_graph_short(export, refusal, onnx_file):
    path = onnx_file("g (float[T] x) => (float[?] y) { a = Relu(x) y = Unique(a) }")
    assert "Unique" in refusal(path)
    assert export(path, outputs=["a"]).operators == ["Relu"]


def test_any_characters_in_names(export, onnx_file, normal):
    model = onnx.load(path := onnx_file(ACCUMULATOR))
    names = {"x": "*/ <script>", "h": "状态=1", "y": "int", "hn": 'a"\n\\b'}
    for node in model.graph.node:
        node.name = "same"
        node.input[:], node.output[:] = [names[n] for n in node.input], [names[n] for n in node.output]
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]
    onnx.save(model, path)
    graph = export(path, state={names["h"]: names["hn"]})
    assert metadata(graph).state == {names["h"]: names["hn"]}
    assert list(graph.run({names["x"]: normal(1, 3), names["h"]: normal(1, 3)})) == ["int", names["hn"]]
    assert len({node.name for node in graph.proto.graph.node}) == len(graph.operators)


def test_batch_first_layout(export, onnx_file, normal):
    text = """g (float[B, T, 3] x) => (float[B, T, 1, 4] y, float[B, 1, 4] h)
        { y, h = LSTM<layout = 1>(x, w, r) }"""
    path, x = onnx_file(text, w=normal(1, 16, 3), r=normal(1, 16, 4)), normal(2, 5, 3)
    got = export(path).run({"x": x})
    for name, expected in zip("yh", ReferenceEvaluator(str(path)).run(None, {"x": x}), strict=True):
        assert_allclose(got[name], expected, atol=1e-6)


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_floats_become_float32(export, onnx_file, normal, name, dtype):
    text = f"g ({name}[T, 1, 3] x) => ({name}[T, 1, 1, 4] y) {{ y = RNN<hidden_size = 4>(x, w, r) }}"
    w, r, x = (normal(*shape).astype(dtype) for shape in ((1, 4, 3), (1, 4, 4), (1, 1, 3)))
    graph = export(onnx_file(text, w=w, r=r))
    assert name.replace("double", "float64") in graph.result.notes[0]
    assert_allclose(graph.run({"x": np.float32(x)})["y"][0], np.tanh(np.float64(x) @ w[0].T), atol=1e-6)


def test_functions_are_inlined(export, onnx_file):
    text = """g (float[T] x) => (float[T] y) { y = own.Twice(x) }
        <domain: "own", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }"""
    graph = export(onnx_file(text, domains=', "own": 1'))
    assert graph.operators == ["Add"]
    assert [entry.domain for entry in graph.proto.opset_import] == [""]


def test_a_loop_is_not_unrolled_and_its_weights_are_folded(export, onnx_file, normal):
    text = """g (float[1, 3] x) => (float[1, 3] y) {
        y = Loop(n, , x) <body = b (int64 i, bool c, float[1, 3] a) => (bool d, float[1, 3] z)
            { d = Identity(c) wt = Transpose(w) p = MatMul(a, wt) z = Sin(p) }> }"""
    graph = export(onnx_file(text, n=np.array(50), w=normal(3, 3)))
    (loop,) = [node for node in graph.proto.graph.node if node.op_type in ("Loop", "Scan")]
    body = next(attribute.g for attribute in loop.attribute if attribute.name == "body")
    assert "Transpose" not in [node.op_type for node in body.node] + graph.operators


def test_large_constants_are_not_folded(export, refusal, onnx_file):
    text = """g (float[1] x) => (float y) { r = Range(zero, n, one) c = Unsqueeze(r, axis) big = Sub(c, r)
        z = Mul(big, x) y = ReduceMax<keepdims = 0>(z) }"""
    weights = {"zero": np.float32(0), "one": np.float32(1), "axis": np.array([1])}
    assert export(onnx_file(text, n=np.float32(1000), **weights)).result.bytes < 20_000
    assert "the limit is 1,024" in refusal(onnx_file(text, n=np.float32(100_000), **weights))


def test_a_wrong_simplification_fails_the_check(export, refusal, onnx_file, monkeypatch):
    def spoiled(model):
        model.graph.node(0).op_type = "Abs"

    monkeypatch.setattr(simplify, "rewrite", spoiled)
    path = onnx_file("g (float[T] x) => (float[T] y) { y = Relu(x) }")
    assert "differs from its source at T = 8: 'y' is off by" in refusal(path, CheckFailed)
    with pytest.raises(CheckFailed):
        normalize(load_model(path))
    assert export(path, simplify=False).operators == ["Relu"]


def test_compile_says_when_it_cannot_check_a_raw_file(onnx_file, tmp_path):
    path = onnx_file("g (float[4] x) => (float[4] y) { s = Sub(x, least) y = Sqrt(s) }", least=np.float32(100))
    (note,) = deploykit.compile(path, tmp_path / "artifact").notes
    assert "was not checked" in note and "--example" in note


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.rest = iter([feeds])

    def get_next(self):
        return next(self.rest, None)


@pytest.mark.parametrize("operators", [{"MatMulInteger", "ConvInteger"}, {"QuantizeLinear", "DequantizeLinear"}])
def test_files_that_another_tool_quantized(export, onnx_file, normal, tmp_path, operators):
    text = """g (float[T, 2, 8] x) => (float[T, 1, 1, 4] y)
        { a = MatMul(x, m) b = Conv(a, k) y = LSTM<hidden_size = 4>(b, w, r) }"""
    path = onnx_file(text, m=normal(8, 10), k=normal(1, 2, 3), w=normal(1, 16, 8), r=normal(1, 16, 4))
    quantized, feeds = tmp_path / "quantized.onnx", {"x": normal(5, 2, 8)}
    if "MatMulInteger" in operators:
        quantization.quantize_dynamic(path, quantized, ["MatMul", "Conv"], weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(path, quantized, Calibration(feeds))
    graph = export(quantized)
    assert operators <= set(graph.operators)
    artifact = deploykit.compile(graph.path, tmp_path / "artifact").artifact
    expected = Reference(load_model(quantized)).run(feeds)["y"]
    assert_allclose(deploykit.load(artifact).run(feeds)["y"], expected, atol=1e-5)


def test_outputs_that_are_inputs_constants_or_twins(export, onnx_file):
    text = """g (float[T] x, float[2] h) => (float[T] x, float[2] w, float[T] a, float[T] b, float[2] hn)
        { a = Neg(x) b = Neg(x) hn = Identity(h) }"""
    graph = export(onnx_file(text, w=np.float32([1, 2])), state={"h": "hn"})
    got = graph.run({"x": np.float32([3]), "h": np.float32([4, 5])})
    assert {name: y.tolist() for name, y in got.items()} == {"x": [3], "w": [1, 2], "a": [-3], "b": [-3], "hn": [4, 5]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shape": {"X": [1, 3]}}, "[shape] names 'X', which is no input of the model. Did you mean 'x'?"),
        ({"shape": {"x": [3]}}, "[shape] x has 1 sizes, but the model's input is [B,3]"),
        ({"shape": {"x": [1, 4]}}, "given x float32[1, 4]"),
        ({"state": {"h": "hnn"}}, "Did you mean 'hn'?"),
        ({"state": {"h": "hn"}, "shape": {"h": ["B", 3]}}, "state 'h' has the dynamic dimension B"),
        ({"state": {"h": "hn"}, "shape": {"x": [2, 3], "h": [1, 3]}}, "its next value 'hn' is float32[2, 3]"),
        ({"state": {"h": "hn"}, "initial": {"h": [1, 2]}}, "[initial] h does not fit"),
        ({"fix": {"h": "three"}}, "[fix] h does not fit"),
        ({"limit": {"T": 5}}, "[limit] names 'T', which is no dynamic dimension"),
        ({"stream": "T"}, "`stream` names 'T', but no input has a size of that name. Choose from: B."),
        ({"loop": "T"}, "needs [state]"),
        ({"args": {"hidden": 3}}, "`args` is for PyTorch sources"),
    ],
)
def test_a_recipe_that_does_not_fit_the_model(refusal, onnx_file, keys, message):
    said = refusal(path := onnx_file(ACCUMULATOR), **keys)
    assert said.startswith(str(path)) and message in said


def test_exporting_again_keeps_what_was_told(export, onnx_file, tmp_path):
    first = export(onnx_file(ACCUMULATOR), state={"h": "hn"}, initial={"h": 2}).path.rename(tmp_path / "first.onnx")
    again = export(first)
    assert metadata(again).state == {"h": "hn"}
    assert again.run({"x": np.zeros((1, 3), np.float32)})["y"].tolist() == [[2, 2, 2]]


def test_the_same_source_gives_the_same_bytes_without_torch(export, onnx_file, tmp_path):
    path, other = onnx_file(ACCUMULATOR), tmp_path / "other.onnx"
    code = "import sys, deploykit; deploykit.export(*sys.argv[1:]); assert not {'torch', 'tvm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, path, other], check=True)
    assert other.read_bytes() == export(path).path.read_bytes()
