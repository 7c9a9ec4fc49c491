"""Files that other tools optimized, quantized or got wrong, against ONNX Runtime's own reading of them."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnxruntime import quantization

import deploykit

DOMAINS = ', "com.microsoft": 1, "ai.onnx.ml": 1'
M = "com.microsoft."
FUSED = [
    "ai.onnx.ml.Scaler<offset = [1.0, 2.0, 3.0, 4.0], scale = [0.5, 2.0, 1.0, 3.0]>(rows)",
    M + 'FusedConv<activation = "Clip", activation_params = [-0.2, 0.3], pads = [1, 1]>(x, k, c, x)',
    M + 'FusedConv<activation = "HardSigmoid", activation_params = [0.4, 0.1]>(x, k)',
    M + 'FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>(rows, m, v)',
    M + "FusedMatMul<transA = 1, alpha = 0.5>(x, x)",
    M + "FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
    M + "Gelu(x)",
    M + "BiasGelu(x, v)",
    M + "FastGelu(x, v)",
    M + "QuickGelu<alpha = 1.3>(x)",
    M + "SkipLayerNormalization(x, x, v, u, u)",
    M + "SkipSimplifiedLayerNormalization(x, x, v, u)",
    "LayerNormalization<epsilon = 0.01>(x, v, u)",
    "SimplifiedLayerNormalization<epsilon = 0.01>(x, v)",
]


def run(path, feeds):
    session = onnxruntime.InferenceSession(path)
    return dict(zip([y.name for y in session.get_outputs()], session.run(None, feeds), strict=True))


@pytest.mark.parametrize("opset", [13, 18])
def test_fused_operators(export, onnx_file, normal, opset):
    outputs = ", ".join(f"float[] y{n}" for n in range(len(FUSED)))
    body = " ".join(f"y{n} = {node}" for n, node in enumerate(FUSED))
    weights = {"k": normal(3, 3, 3), "c": normal(3), "m": normal(4, 4), "v": normal(4), "u": normal(4)}
    text = f"g (float[T, 3, 4] x) => ({outputs}) {{ rows = Flatten<axis = 2>(x) {body} }}"
    path, feeds = onnx_file(text, opset, domains=DOMAINS, **weights), {"x": 2 * normal(5, 3, 4)}
    graph = export(path)
    assert [entry.domain for entry in graph.proto.opset_import] == [""]
    got = graph.run(feeds)
    for node, (name, expected) in zip(FUSED, run(path, feeds).items(), strict=True):
        assert_allclose(got[name], expected, atol=1e-5, err_msg=node)


@pytest.mark.parametrize(("per_channel", "optimized"), [(False, False), (True, True)])
def test_a_dynamically_quantized_lstm_becomes_float(export, onnx_file, normal, tmp_path, per_channel, optimized):
    text = """g (int64[T, 2] x) => (float[T, 2, 1, 4] y, float[T, 2, 10] z) {
        e = Gather(table, x) a = MatMul(e, m) z = MatMul(e, n) b = Conv(a, k)
        s = LSTM<hidden_size = 4, direction = "bidirectional">(b, w, r) y = MatMul(s, d) }"""
    shapes = {"table": (5, 8), "m": (8, 10), "n": (8, 10), "k": (1, 2, 3), "w": (2, 16, 8), "r": (2, 16, 4)}
    path = onnx_file(text, d=normal(4, 4), **{name: normal(*shape) / 2 for name, shape in shapes.items()})
    quantized, feeds = tmp_path / "quantized.onnx", {"x": np.arange(12).reshape(6, 2) % 5}
    quantization.quantize_dynamic(path, quantized, per_channel=per_channel, reduce_range=True)
    if optimized:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        onnxruntime.InferenceSession(quantized, options)
        quantized = tmp_path / "optimized.onnx"
    graph = export(quantized)
    assert "LSTM" in graph.operators and not [op for op in graph.operators if "Integer" in op or "uantize" in op]
    assert "now a float model" in graph.result.notes[0]
    for name, expected in run(quantized, feeds).items():
        assert_allclose(graph.run(feeds)[name], expected, atol=0.02 * np.abs(expected).max())


def test_a_wrong_declared_rank_at_an_old_opset(export, onnx_file, normal):
    text = """g (float[T, 6] x) => (float[1, ?] y)
        { size = Shape(x) t = Gather(size, first) target = Concat<axis = 0>(t, tail) y = Reshape(x, target) }"""
    graph = export(onnx_file(text, 12, first=np.int64([0]), tail=np.int64([2, 3])))
    assert graph.run({"x": normal(5, 6)})["y"].shape == (5, 2, 3)
    assert len(graph.result.outputs[0].shape) == 3


def baked(onnx_file, normal, joined, tail="y = Identity(j)", **constants):
    text = f"""g (float[T, 1, 3] x) => (float[] y) {{
        s = GRU<hidden_size = 4, direction = "bidirectional">(x, w, r)
        t = Transpose<perm = [0, 2, 1, 3]>(s) j = Reshape(t, joined) {tail} }}"""
    random = np.random.default_rng(0)
    weights = {name: np.float32(random.normal(size=(2, 12, n))) for name, n in (("w", 3), ("r", 4))}
    return onnx_file(text, file=f"{joined[0]}.onnx", joined=np.int64(joined), **weights, **constants)


@pytest.mark.parametrize("joined", [[20, 1, 8], [20, 1, -1]])
def test_a_baked_length_is_repaired(export, onnx_file, normal, joined):
    graph = export(baked(onnx_file, normal, joined, "y = Reshape(j, again)", again=np.int64([1, 20, -1, 2])))
    feeds = {"x": normal(40, 1, 3)}
    expected = run(baked(onnx_file, normal, [0, 0, -1]), feeds)["y"].reshape(1, 40, 4, 2)
    assert_allclose(graph.run(feeds)["y"], expected, atol=1e-6, strict=True)
    assert "into 2 Reshape" in graph.result.notes[0]


@pytest.mark.parametrize(("node", "number"), [("Gather", np.int64(19)), ("Div", np.float32(20))])
def test_a_baked_length_elsewhere_is_named(export, refusal, onnx_file, normal, node, number):
    path = baked(onnx_file, normal, [20, 1, 8], f"[culprit] y = {node}(j, number)", number=np.array(number))
    assert "baked the traced length into this file: node 'culprit'" in refusal(path)
    assert export(path, shape={"x": [20, 1, 3]}).shapes == {"x": [20, 1, 3]}


@pytest.mark.parametrize(
    "nodes",
    [
        {"a": "com.microsoft.Attention(x)", "b": "com.example.Own(x)", "c": "Unique(x)"},
        {"a": "Det(x)", "b": "CumSum(x, axis)", "c": "CumSum(a, axis)"},
    ],
)
def test_inspect_lists_every_blocker(onnx_file, nodes):
    body = " ".join(f"[culprit_{name}] {name} = {node}" for name, node in nodes.items())
    text = f"g (float[T, 2, 2] x, int64 axis) => (float[] a, float[] b, float[] c) {{ {body} }}"
    blockers = deploykit.inspect(onnx_file(text, domains=DOMAINS + ', "com.example": 1')).unsupported
    assert [sum(f"culprit_{name}" in blocker for blocker in blockers) for name in nodes] == [1, 1, 1]


def test_a_length_baked_into_attention_is_repaired(export, onnx_file, normal):
    def attention(length):
        text = """g (float[T, B, 8] x) => (float[] y) {
            s = Shape<start = 1, end = 2>(x) rows = Mul(s, two) target = Concat<axis = 0>(length, rows, four)
            heads = Reshape(x, target) q = Transpose<perm = [1, 0, 2]>(heads) k = Transpose<perm = [1, 2, 0]>(heads)
            y = MatMul(q, k) }"""
        return onnx_file(text, file=f"{length}.onnx", length=np.int64([length]), two=np.int64([2]), four=np.int64([4]))

    graph, feeds = export(attention(20)), {"x": normal(7, 3, 8)}
    assert_allclose(graph.run(feeds)["y"], run(attention(7), feeds)["y"], atol=1e-6, strict=True)
    assert "into 1 Reshape" in graph.result.notes[0]
