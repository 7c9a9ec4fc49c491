"""The lengths at which an export is checked against its source."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from deploykit import DeploykitError
from deploykit.graph.files import load_model
from deploykit.graph.interface import model_interface
from deploykit.graph.reference import Reference

# Layers from x[1, 3, T] to z, with the least T at which z has a frame. ONNX Runtime aborts on a GRU with none.
FRONTS = {
    "difference": ("a = Slice(x, one, end, time) b = Slice(x, zero, last, time) z = Sub(a, b)", 2),
    "pool": ("z = MaxPool<kernel_shape = [2], strides = [2]>(x)", 2),
    "pool of a convolution": ("c = Conv<strides = [3]>(x, k) z = AveragePool<kernel_shape = [4]>(c)", 14),
    "late start": ("z = Slice(x, twenty, end, time, time)", 21),
    "reflection": ('z = Pad<mode = "reflect">(x, pads)', 10),
}
NUMBERS = {"zero": 0, "one": 1, "time": 2, "twenty": 20, "last": -1, "end": 2**62, "pads": [0, 0, 9, 0, 0, 0]}


@pytest.fixture
def source(onnx_file, normal):
    def source(front):
        text = f"""g (float[1, 3, T] x) => (float[U, 1, 1, 4] y, float[1, 1, 1, 4] newest) {{ {front}
            t = Transpose<perm = [2, 0, 1]>(z) y = GRU<hidden_size = 4>(t, w, r)
            newest = Slice(y, last, end, zero) }}"""
        weights = {"k": normal(3, 3, 5), "w": normal(1, 12, 3), "r": normal(1, 12, 4)}
        return onnx_file(text, **weights, **{name: np.atleast_1d(np.int64(n)) for name, n in NUMBERS.items()})

    return source


@pytest.mark.parametrize("stream", [None, "T"])
@pytest.mark.parametrize("name", FRONTS)
def test_the_check_starts_at_the_models_least_length(export, source, normal, name, stream):
    front, least = FRONTS[name]
    graph = export(path := source(front), stream=stream)
    assert min(sizes["T"] for sizes in graph.result.checked_at) == least
    if stream:
        with pytest.raises(DeploykitError, match=f"T is {least - 1}, and the model needs {least}"):
            model_interface(load_model(graph.path)).checked({"x": normal(1, 3, least - 1)})
    for x in (normal(1, 3, least), normal(1, 3, 40)):
        got = Reference(load_model(graph.path), chunk=3).run_sample({"x": x})
        for result, wanted in zip(got.values(), onnxruntime.InferenceSession(path).run(None, {"x": x}), strict=True):
            assert_allclose(result, wanted, atol=1e-6, strict=True)


def test_a_streams_limit_does_not_bound_the_check(export, source):
    graph = export(source(FRONTS["late start"][0]), stream="T", limit={"T": 1})
    assert max(sizes["T"] for sizes in graph.result.checked_at) > 100
