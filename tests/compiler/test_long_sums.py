"""Sums of many float32 terms against float64."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference
from deploykit.passes.streaming import make_streaming
from tests.compiler.running import INSTRUCTION_SETS, SLOW_INSTRUCTION_SETS, artifact, parse, run, run_streams

SUMS = """g (float[T] x, float[N, 3] w, float[N, 40] z) => (float[T] running, float[N, 3] columns, float[] all,
    float[] mean, float[] rows) {
    running = CumSum(x, zero) columns = CumSum<reverse = 1>(w, zero) all = ReduceSum<keepdims = 0>(x)
    mean = ReduceMean<keepdims = 0>(w, first) part = Slice(z, one, end, one) rows = ReduceSum<keepdims = 0>(part) }"""
CONSTANTS = {"zero": np.int64(0), "first": [0], "one": [1], "end": [38]}


def terms(*shape):
    """A large one first, beside which each of the others rounds to nothing."""
    x = np.float32(np.random.default_rng(0).uniform(0.5, 0.99, shape))
    x[0] = 2**24
    return x


@pytest.mark.parametrize("isa", SLOW_INSTRUCTION_SETS)
def test_whole_sums_do_not_drift(isa):
    folder = artifact(parse(SUMS, **CONSTANTS), INSTRUCTION_SETS[isa], limits={"T": 1 << 17, "N": 1 << 14})
    calls = [{"x": terms(t), "w": terms(n, 3), "z": terms(n, 40)[::-1].copy()} for t, n in ((100_003, 9_001), (1, 1))]
    calls.append({name: x[:3000].copy() for name, x in calls[0].items()})
    calls[-1]["x"][5], calls[-1]["w"][2000, 1] = np.inf, -np.inf
    for feeds, got in zip(calls, run(folder, calls), strict=True):
        x, w, z = map(np.float64, feeds.values())
        np.testing.assert_allclose(got["running"], x.cumsum(), rtol=2e-7)
        np.testing.assert_allclose(got["columns"], w[::-1].cumsum(0)[::-1], rtol=2e-7)
        for name, expected in {"all": x.sum(), "mean": w.mean(0), "rows": z[:, 1:38].sum()}.items():
            np.testing.assert_allclose(got[name], expected, rtol=7e-5, err_msg=name)  # the first block is plain


@pytest.mark.parametrize("target", ["host", "cortex-m4", "wasm32"])
def test_streamed_sums_do_not_drift(target):
    text = """g (float[T, 2] x) => (float[T, 2] running, float[1, 2] sum, float[1, 2] mean) {
        running = CumSum(x, zero) sum = ReduceSum(x, first) mean = ReduceMean(x, first) }"""
    model = ir.from_proto(parse(text, zero=np.int64(0), first=[0]))
    make_streaming(model, "T")
    metadata = Metadata.of(model).model_dump() | {"limits": {"T": 8}}
    x = terms(2000, 2)
    (results,) = run_streams(artifact(ir.to_proto(model), target, **metadata), [[{"x": row[None]} for row in x]])
    expected = np.float64(x).cumsum(0)
    np.testing.assert_allclose(np.concatenate([each["running"] for each in results]), expected, rtol=2e-7)
    np.testing.assert_allclose(results[-1]["sum"], expected[-1:], rtol=2e-7)
    np.testing.assert_allclose(results[-1]["mean"], expected[-1:] / len(x), rtol=5e-7)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_reference_does_not_drift(streamed):
    model = ir.from_proto(parse("g (float[T] x) => (float[T] y) { y = CumSum(x, zero) }", zero=np.int64(0)))
    if streamed:
        make_streaming(model, "T")
    x = terms(2000)
    np.testing.assert_allclose(Reference(model).run({"x": x})["y"], np.float64(x).cumsum(), rtol=2e-7)
