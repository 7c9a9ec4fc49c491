"""The files that the benchmark writes for LiteRT. A fault in one would flatter deploykit."""

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from onnxruntime import InferenceSession

from benchmarks.tflite.graph import Graph, Op
from benchmarks.tflite.recurrences import recurrences, unroll
from benchmarks.tflite.weights import make_products_dense, quantize


def run(graph, path, *inputs):
    graph.write(path)
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return np.concatenate([interpreter.get_tensor(each["index"]).ravel() for each in interpreter.get_output_details()])


@pytest.mark.parametrize(("cell", "gates", "more"), [("LSTM", 4, ""), ("GRU", 3, ", linear_before_reset = 1")])
def test_an_unrolled_layer_matches_onnx_runtime(cell, gates, more, tmp_path):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[6, 3, 40] x, float[2, 3, 64] h) => (float[6, 2, 3, 64] y, float[2, 3, 64] last)
        {{ y, last = {cell}<hidden_size = 64, direction = "bidirectional"{more}>(x, w, r, b, "", h) }}""")
    for name, shape in {"w": (2, gates * 64, 40), "r": (2, gates * 64, 64), "b": (2, gates * 128)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(random.normal(0, 0.1, shape)), name))
    inputs = {name: np.float32(random.uniform(-1, 1, shape)) for name, shape in (("x", (6, 3, 40)), ("h", (2, 3, 64)))}
    expected = np.concatenate([y.ravel() for y in InferenceSession(model.SerializeToString()).run(None, inputs)])

    graph, (layer,) = Graph(), recurrences(model)
    graph.inputs = [graph.tensor(array.shape) for array in inputs.values()]
    graph.outputs = list(map(graph.joined, unroll(graph, layer, dict(zip(inputs, graph.inputs, strict=True)))[:2]))
    np.testing.assert_allclose(run(graph, fp32 := tmp_path / "fp32", *inputs.values()), expected, atol=1e-5)
    quantize(graph)
    np.testing.assert_allclose(run(graph, int8 := tmp_path / "int8", *inputs.values()), expected, atol=0.03)
    assert int8.stat().st_size < 0.5 * fp32.stat().st_size


def test_a_product_with_a_constant_becomes_dense(tmp_path):
    random, graph = np.random.default_rng(0), Graph()
    x, w = np.float32(random.normal(size=(2, 3, 8))), np.float32(random.normal(size=(8, 5)))
    graph.inputs = [graph.tensor(x.shape)]
    operands = [*graph.inputs, graph.constant(w)]
    graph.outputs = [graph.apply(Op.BATCH_MATMUL, operands, (2, 3, 5), schema.BatchMatMulOptionsT())]
    make_products_dense(graph)
    assert [graph.codes[operator.opcodeIndex] for operator in graph.operators] == [Op.FULLY_CONNECTED]
    np.testing.assert_allclose(run(graph, tmp_path / "dense", x), (x @ w).ravel(), atol=1e-5)
