"""A file that has its length built in is refused for a dynamic dimension, and works at that length."""

import numpy as np
import onnx
import onnxruntime
import pytest

import deploykit
from tests.graphs import parse

WEIGHTS = {"M": (4, 4), "W": (1, 4, 4), "R": (1, 4, 4), "h0": (1, 4), "K": (4, 4, 2)}
CONSTANTS = """<int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64 i4 = {4}, int64 i5 = {5}, int64 back = {-1},
    int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] a4 = {4}, int64[1] a5 = {5}, int64[1] end = {2147483647},
    int32[1] lengths = {5}, float five = {5}, float fifth = {0.2}, bool yes = {1}>"""
STEPS = " ".join(
    f"x{t} = Gather(x, i{t}) s{t} = Add(x{t}, h{t}) p{t} = MatMul(s{t}, M) h{t + 1} = Tanh(p{t})" for t in range(3)
)
LAYER = "all = RNN<hidden_size = 4>(x, W, R)"
CHANNELS_FIRST = "c = Transpose<perm = [1, 2, 0]>(x)"
# The length that it was exported for, and the graph.
FIXED = {
    "unrolled": (3, f"{STEPS} y = Identity(h3)"),
    "unbound": (2, "ones = Concat<axis = 0>(a1, a1) first, second = Split(x, ones) y = Add(first, second)"),
    "one step": (1, "frame = Gather(x, i0) y = MatMul(frame, M)"),
    "the last frame by its index": (5, f"{LAYER} y = Gather(all, i4)"),
    "the last frame by a slice": (5, f"{LAYER} y = Slice(all, a4, end, a0)"),
    "a slice to the end": (5, "y = Slice(x, a1, a5, a0)"),
    "the last frame after a stride": (6, f"{CHANNELS_FIRST} d = Conv<strides = [2]>(c, K) y = Gather<axis = 2>(d, i2)"),
    "a pool over all frames": (5, f"{CHANNELS_FIRST} y = MaxPool<kernel_shape = [5], strides = [5]>(c)"),
    "a mean by division": (5, "s = ReduceSum(x, a0) y = Div(s, five)"),
    "a mean by a factor": (5, "s = ReduceSum(x, a0) y = Mul(fifth, s)"),
    "constant lengths": (5, "all, y = RNN<hidden_size = 4>(x, W, R, , lengths)"),
    "a constant number of iterations": (
        5,
        """y = Loop(i5, yes, h0) <body = step (int64 t, bool go, float[1, 4] h) => (bool more, float[1, 4] next) {
            more = Identity(go) frame = Gather(x, t) s = Add(frame, h) next = Tanh(s) }>""",
    ),
}
FREE = {
    "the last frame from the end": f"{LAYER} y = Gather(all, back)",
    "the first frame": f"{LAYER} y = Gather(all, i0)",
    "two frames added": "first = Gather(x, i0) second = Gather(x, i1) y = Add(first, second)",
    "a crop": "y = Slice(x, a1, end, a0)",
    "a sum over features": "two = Add(a1, a1) s = ReduceSum(x, two) y = Div(s, five)",
}


def saved(folder, length, body):
    model = parse(f"g (float[{length}, 1, 4] x) => (float[?] y) {CONSTANTS} {{ {body} }}", WEIGHTS)
    onnx.save(model, folder / "source.onnx")
    return folder / "source.onnx"


def run(path, length):
    x = np.random.default_rng(0).standard_normal((length, 1, 4), np.float32)
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


@pytest.mark.parametrize("case", FIXED)
def test_a_built_in_length_cannot_be_made_dynamic(tmp_path, case):
    length, body = FIXED[case]
    source = saved(tmp_path, length, body)
    with pytest.raises(deploykit.DeploykitError, match=rf"exported for T = {length}: node .* Put {length} in \[shape"):
        deploykit.export(source, tmp_path / "out.onnx", shape={"x": ["T", 1, 4]})
    exported = deploykit.export(source, tmp_path / "out.onnx", shape={"x": [length, 1, 4]})
    np.testing.assert_allclose(run(exported.path, length), run(source, length), atol=1e-6)


def test_a_traced_loop_is_refused_though_its_file_declares_any_length(tmp_path):
    source = saved(tmp_path, "T", FIXED["unrolled"][1])
    with pytest.raises(deploykit.DeploykitError, match="unrolled over 3 steps"):
        deploykit.export(source, tmp_path / "out.onnx")
    exported = deploykit.export(source, tmp_path / "out.onnx", shape={"x": [3, 1, 4]})
    np.testing.assert_allclose(run(exported.path, 3), run(source, 3), atol=1e-6)


@pytest.mark.parametrize("case", FREE)
def test_a_length_that_is_only_declared_can_be_made_dynamic(tmp_path, case):
    exported = deploykit.export(saved(tmp_path, 5, FREE[case]), tmp_path / "out.onnx", shape={"x": ["T", 1, 4]})
    np.testing.assert_allclose(run(exported.path, 9), run(saved(tmp_path, 9, FREE[case]), 9), atol=1e-6)
