"""NonZero and Compress, whose results have a length that the data decides."""

import numpy as np
import onnxruntime
import pytest

import deploykit
from tests.compiler.running import artifact, compiled, parse, run, side_by_side

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "level": np.float32(0),
    "last": [2],
    "second": [1],
    "fixed": np.array([True, False, True]),
    "W": np.float32(RANDOM.normal(size=(1, 15, 3))),
    "R": np.float32(RANDOM.normal(size=(1, 15, 5))),
}
FRAMES = "peak = ReduceMax<keepdims = 0>(x, last)  loud = Greater(peak, level)  at = NonZero(loud)  i = Transpose(at)"
BODIES = [
    ("int64", "r = Relu(x)  y = NonZero(r)"),
    ("int64", "r = Relu(x)  s = ReduceSum<keepdims = 0>(r)  y = NonZero(s)"),
    ("float", f"{FRAMES}  y = GatherND(x, i)"),
    ("float", f"{FRAMES}  f = GatherND(x, i)  e = Exp(f)  y = ScatterND(x, i, e)"),
    ("float", f"{FRAMES}  f = GatherND(x, i)  c = Concat<axis = 0>(f, R0)  u = Unsqueeze(c, second)"
              "  y = GRU<hidden_size = 5>(u, W, R)"),
    ("float", "m = Greater(x, level)  s = Size(x)  n = Mul(s, second)  k = Reshape(m, n)  y = Compress(x, k)"),
    ("float", "p = Gather<axis = 2>(x, last)  q = Gather(p, o)  r = Squeeze(q, second)  m = Less(r, level)"
              "  y = Compress<axis = -2>(x, m)"),
    ("float", "y = Compress<axis = 2>(x, fixed)"),
]  # fmt: skip


def graph(result, body):
    text = f"g (float[B, T, 3] x) => ({result}[] y) {{ {body} }}"
    return parse(text, **CONSTANTS, R0=np.ones((1, 3), np.float32), o=np.int64(0))


@pytest.mark.parametrize("target", ["host", pytest.param("armv7", marks=pytest.mark.slow)])
def test_masks_choose_what_onnx_runtime_does(target):
    models = [graph(*case) for case in BODIES]
    inputs = [np.float32(RANDOM.normal(-0.5, 1, (*sizes, 3))) for sizes in [(1, 1), (2, 5), (3, 67)]]
    inputs += [-np.abs(inputs[1]), np.abs(inputs[1])]  # none is chosen, and all are
    results = run(artifact(side_by_side(models), target), [{f"{i}_x": x for i in range(len(models))} for x in inputs])
    for i, model in enumerate(models):
        model.graph.output[0].type.tensor_type.ClearField("shape")
        session = onnxruntime.InferenceSession(model.SerializeToString())
        for x, got in zip(inputs, results, strict=True):
            (expected,) = session.run(None, {"x": x})
            np.testing.assert_allclose(got[f"{i}_y"], expected, atol=1e-5, strict=True, err_msg=BODIES[i][1])


def test_the_mask_bounds_the_result():
    (output,) = compiled(graph(*BODIES[2])).signature.outputs
    assert output.varies and sorted(output.shape[0].split(" * ")) == ["B", "T"]


def test_a_file_with_a_mask_compiles_and_verifies(tmp_path):
    model = graph(*BODIES[4])
    model.graph.output[0].type.tensor_type.ClearField("shape")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert deploykit.verify(deploykit.compile(tmp_path / "m.onnx", tmp_path / "m").artifact).passed
