"""An instruction set, a weight format and an operator from outside the package, with no change to it."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import deploykit
from deploykit.artifact.manifest import read_manifest
from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.compiler.walk import OPERATORS, operator
from deploykit.formats import FORMATS, StoredWeight, weight_format
from deploykit.formats.floats import FloatFormat
from deploykit.graph.edit import find
from deploykit.graph.facts import Facts
from deploykit.graph.files import load_model
from deploykit.graph.operators import RECORDS, define
from deploykit.machines import ISAS, Isa, find_target
from deploykit.machines.isa.dots import Dot
from tests.compiler.running import artifact, run
from tests.formats.definitions import rounded, with_weights
from tests.graphs import parse

HOST = find_target("host")


class ScalarDot(Dot):
    """Takes each byte out of its word by two shifts."""

    def multiply(self, tir, sums, x, weights):
        words = x, tir.reinterpret(weights, "int32")
        columns = ([(word << 24 - 8 * column) >> 24 for word in words] for column in range(self.depth))
        return [sum((a * b for a, b in columns), sums[0])]


SCALAR = Isa(name="scalar", architecture=HOST.architecture, cpu=HOST.cpu, lanes=1, dot=ScalarDot(sums=4), float_sums=8)


class Q12(FloatFormat):
    """Fixed point: int16 weights with 12 fractional bits, times float activations."""

    name, bits, dtype = "q12", 16, "int16"
    STEP = np.float32(2**-12)

    @classmethod
    def nearest(cls, values, positions, columns=None):
        return StoredWeight(np.rint(values / cls.STEP) * cls.STEP, cls.name) if abs(values).max() < 7.9 else None

    @classmethod
    def write(cls, b, weight):
        return b.Mul(b.Cast(b.constant(np.int16(weight.values / cls.STEP)), to=1), cls.STEP)

    @classmethod
    def read(cls, value, values):
        return cls.nearest(values, [])

    def pack(self, matrix):
        return super().pack(replace(matrix, weight=StoredWeight(matrix.weight.values / self.STEP)))

    def close(self, total, sums, row, panel, block, vector, run):
        return total + sums[0] * float(self.STEP)


@pytest.fixture
def scalar_target(monkeypatch, tmp_path):
    monkeypatch.setitem(ISAS, SCALAR.name, SCALAR)
    (path := tmp_path / "scalar.toml").write_text(f'triple = "{HOST.triple}"\nisa = "scalar"', encoding="utf-8")
    weight_format(Q12)
    yield str(path)
    del FORMATS[Q12.name]


def test_an_lstm_runs_through_a_new_instruction_set_and_a_new_format(scalar_target):
    random = np.random.default_rng(0)
    weights = {"w": rounded("int8", random.normal(0, 0.3, (1, 80, 18)))}
    weights["r"] = rounded("q12", random.normal(0, 0.3, (1, 80, 20)))
    text = "g (float[T, 1, 18] x) => (float[T, 1, 1, 20] y) { y = LSTM<hidden_size = 20>(x, w, r) }"
    model, precisions = with_weights(text, weights)
    # Rows of whole levels that reach 127 lose nothing when they are quantized, so ONNX Runtime's floats must agree.
    x = np.float32(np.c_[random.integers(-127, 128, (60, 17)), np.full(60, 127)] / 127)[:, None]
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    for target in (scalar_target, "host"):
        folder = artifact(model, target, precisions=precisions)
        kernels = {site.kind: site.precision for site in read_manifest(folder).sites}
        assert (kernels["dense"], kernels["recurrence"]) == ("int8", "q12")
        np.testing.assert_allclose(run(folder, [{"x": x}])[0]["y"], expected, atol=1e-5)


def determinant_axes(node, facts):
    batch = range(facts.rank(node.inputs[0]) - 2)
    return [[*batch, None, None]], [batch]


def determinant(node):
    """Of 2 x 2 matrices."""
    x = node.emit.fitted(node[0], [*node[0].shape[:-2], 2, 2])
    return LazyTensor.of(
        x.shape[:-2], lambda i: x.at([*i, 0, 0]) * x.at([*i, 1, 1]) - x.at([*i, 0, 1]) * x.at([*i, 1, 0])
    )


@pytest.fixture
def det():
    define("Det", axes=determinant_axes)
    operator("Det")(determinant)
    yield
    RECORDS.pop("Det", None)
    del OPERATORS["Det"]


def saved(path, text, **weights):
    onnx.save(parse(text, weights), path)
    return path


def library(source, folder, **recipe):
    exported = deploykit.export(source, folder / "exported.onnx", **recipe)
    return load_model(exported.path), deploykit.load(deploykit.compile(exported.path, folder / "artifact").artifact)


def test_a_new_operator_has_known_shapes_and_streams(det, tmp_path):
    text = """g (float[1, 4, T] x) => (float[1, 1, N] y) <int64[4] blocks = {-1, 1, 2, 2}, int64[3] row = {1, 1, -1}> {
        c = Conv<strides = [2]>(x, K)  frames = Transpose<perm = [2, 0, 1]>(c)  m = Reshape(frames, blocks)
        d = Det(m)  flat = Reshape(d, row)  y = Conv(flat, L) }"""
    source = saved(tmp_path / "source.onnx", text, K=(4, 4, 3), L=(1, 1, 2))
    facts = Facts(model := load_model(source))
    assert facts.shape(find(model.graph, "Det")[0].outputs[0]) == ((facts.named["T"] - 1) // 2, 1)

    x = np.random.default_rng(0).standard_normal((1, 4, 21), np.float32)
    stream = library(source, tmp_path, stream="T", limit={"T": 8})[1].stream()
    y = np.concatenate([stream.step({"x": chunk})["y"] for chunk in np.split(x, [1, 6, 8, 15], 2)], 2)
    np.testing.assert_allclose(y, onnxruntime.InferenceSession(source).run(None, {"x": x})[0], atol=1e-5, strict=True)

    del RECORDS["Det"]
    with pytest.raises(deploykit.DeploykitError, match=r"Det node .* is not known to work one frame at a time"):
        deploykit.export(source, tmp_path / "refused.onnx", stream="T")


def test_a_new_operator_takes_all_beams_at_once(det, tmp_path):
    encoder = saved(tmp_path / "encoder.onnx", "g (float[1, 24] x) => (float[1, 24] first) { first = Tanh(x) }")
    text = """g (int64[1] token, float[1, 24] h) => (float[1, 6] logits, float[1, 24] hn)
        <int64[4] blocks = {1, 6, 2, 2}, float gain = {9}> {
        e = Gather(table, token)  p = MatMul(h, R)  s = Add(e, p)  hn = Tanh(s)
        m = Reshape(hn, blocks)  d = Det(m)  logits = Mul(d, gain) }"""
    step = saved(tmp_path / "step.onnx", text, table=(6, 24), R=(24, 24))
    decode = {"kind": "beam", "beams": 3, "step": step, "token": "token", "logits": "logits", "start": 0, "end": 1}
    decode |= {"max_length": 6, "feed": {"h": "first"}, "state": {"h": "hn"}}
    model, batched = library(encoder, tmp_path, decode=decode)
    assert len(find(model.graph, "Loop")) == len(find(model.graph, "Det")) == 1

    # Without its record it runs beam by beam, here with ONNX Runtime's own kernel.
    del RECORDS["Det"]
    one_by_one = deploykit.export(encoder, tmp_path / "one_by_one.onnx", decode=decode).path
    assert len(find(load_model(one_by_one).graph, "Loop")) == 2
    session, found = onnxruntime.InferenceSession(one_by_one), set()
    for x in np.random.default_rng(0).standard_normal((8, 1, 24), np.float32):
        tokens = batched.run({"x": x})["tokens"]
        np.testing.assert_equal(tokens, session.run(["tokens"], {"x": x})[0])
        found.add(tokens.tobytes())
    assert len(found) > 4
