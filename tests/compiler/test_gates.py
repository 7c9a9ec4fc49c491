"""The stated errors of a cell's tanh and sigmoid: the quick pair beside integer products, and the exact pair."""

import numpy as np
import pytest

from tests.compiler.running import INSTRUCTION_SETS, artifact, run, side_by_side
from tests.formats.definitions import rounded, with_weights

UNITS = 16
TRUTHS = {"Tanh": np.tanh, "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2)}
# The least and the most that the largest error may be. The least shows that the quick pair was used.
ERRORS = {"int8": (5e-7, 2e-6), "fp32": (0, 5e-7)}


def activation_alone(name, precision):
    """A layer that recalls nothing, and whose units each take the input as it is."""
    text = f"""g (float[T, 1, 1] x) => (float[] y) {{
        y = RNN<hidden_size = {UNITS}, activations = ["{name}"]>(x, w, r) }}"""
    weights = {} if precision == "fp32" else {"r": rounded(precision, np.zeros((1, UNITS, UNITS)))}
    plain = {} if weights else {"r": np.zeros((1, UNITS, UNITS), np.float32)}
    return with_weights(text, weights, w=np.ones((1, UNITS, 1), np.float32), **plain)[0]


@pytest.mark.parametrize("isa", ["avx2", "neon", "simd128"])  # the last has no fused multiply-add
def test_gates_keep_their_stated_error_and_saturate_exactly(isa):
    cases = [(name, precision) for name in TRUTHS for precision in ERRORS]
    precisions = {f"{i}_r": precision for i, (_, precision) in enumerate(cases) if precision != "fp32"}
    model = side_by_side([activation_alone(*case) for case in cases])
    magnitudes = np.r_[np.linspace(0, 22, 4000), np.logspace(-30, 38, 200), np.inf]
    x = np.float32(np.r_[magnitudes, -magnitudes, np.nan])
    folder = artifact(model, INSTRUCTION_SETS[isa], precisions=precisions)
    (results,) = run(folder, [{f"{i}_x": x[:, None, None] for i in range(len(cases))}])
    for i, (name, precision) in enumerate(cases):
        y, truth, (least, most) = results[f"{i}_y"][:, 0, 0, 0], TRUTHS[name](np.float64(x)), ERRORS[precision]
        assert least < abs(y - truth)[:-1].max() <= most, cases[i]
        assert np.array_equal(y[abs(x) > 21], truth[abs(x) > 21].round()) and np.isnan(y[-1]), cases[i]
