"""An instruction set and a weight format from outside the package: one definition each, and nothing else."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from deploykit.artifact.manifest import read_manifest
from deploykit.formats import FORMATS, StoredWeight, weight_format
from deploykit.formats.floats import FloatFormat
from deploykit.machines import ISAS, Isa, find_target
from deploykit.machines.isa.dots import Dot
from tests.compiler.running import artifact, run
from tests.formats.definitions import rounded, with_weights

HOST = find_target("host")


class ScalarDot(Dot):
    """Takes each byte out of its word by two shifts."""

    def multiply(self, tir, sums, x, weights):
        words = x, tir.reinterpret(weights, "int32")
        columns = ([(word << 24 - 8 * column) >> 24 for word in words] for column in range(self.depth))
        return [sum((a * b for a, b in columns), sums[0])]


SCALAR = Isa(
    name="scalar", architecture=HOST.architecture, cpu=HOST.cpu, lanes=1, dot=ScalarDot(sums=4, cycles=12), float_sums=8
)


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

    def close(self, total, sums, panel, block, vector, run):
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
