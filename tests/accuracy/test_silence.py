"""Which outputs are sound, and what counts as a hum."""

import numpy as np
import pytest

from deploykit.accuracy import Budget, Comparison, Silence
from deploykit.errors import DeploykitError
from deploykit.samples import Interface, Samples, Tensor

TONE = np.float32(0.3 * np.sin(np.arange(4096) / 9))
NOISE = np.float32(np.random.default_rng(0).normal(0, 0.3, 4096))


def failures(x, shapes, exact, rounded, rate=None, states=()):
    """None if the output is not taken for sound."""
    inputs, outputs = ((Tensor(name, "float32", shape),) for name, shape in zip("xy", shapes, strict=True))
    samples = Samples([{"x": x}], Interface(inputs, outputs, states, {}, None, rate))
    comparison = Comparison(interface=samples.interface)
    comparison.add({"y": exact(x)}, {"y": rounded(x)})
    if silence := Silence.of(samples, comparison.baseline, lambda sample: {"y": exact(sample.arrays["x"])}):
        results = ({"y": rounded(sample.arrays["x"])} for sample in silence.samples)
        return Budget().failures(silence.added_to(comparison.result(), results))
    return None


def humming(level):
    return lambda x: x + level * np.resize(TONE, x.shape)


@pytest.mark.parametrize(
    ("x", "shape", "keys"),
    [
        (NOISE[None], (1, "T"), {}),
        (NOISE.reshape(-1, 2), ("T", 2), {}),
        (NOISE.reshape(2, -1), (2, "T"), {}),
        (NOISE.reshape(8, -1), ("batch", "T"), {}),
        (TONE[None], (1, 4096), {}),
        (NOISE.reshape(-1, 1, 1), (1, 1), {"states": ("h",)}),
        (TONE.reshape(-1, 1, 128), (1, 128), {"states": ("h",)}),
        (NOISE.reshape(-1, 1, 128), (1, 128), {"states": ("h",), "rate": 8000}),
    ],
)
def test_a_hum_fails_in_any_layout(x, shape, keys):
    (failure,) = failures(x, (shape, shape), np.copy, humming(0.01), **keys)
    assert failure.startswith("on silence, 'y' hums 4")
    assert failures(x, (shape, shape), np.copy, humming(0.0003), **keys) == []


@pytest.mark.parametrize(
    ("x", "shape", "states"),
    [
        (NOISE.reshape(-1, 1, 128), (1, 128), ("h",)),
        (NOISE.reshape(-1, 32), ("T", 32), ()),
        (5 * TONE[None], (1, "T"), ()),
        (TONE[None, :200], (1, "T"), ()),
    ],
)
def test_features_and_readings_are_no_sound(x, shape, states):
    assert failures(x, (shape, shape), np.copy, humming(0.01), states=states) is None


def test_a_score_for_each_frame_is_no_sound():
    def scores(x):
        return x[:, ::16]

    assert failures(NOISE[None], ((1, "T"), (1, "F")), scores, scores, rate=8000) is None


def test_an_offset_and_the_models_own_hum_do_not_count():
    shapes = ((1, "T"), (1, "T"))
    assert failures(NOISE[None], shapes, np.copy, lambda x: x + 0.01) == []
    assert failures(NOISE[None], shapes, humming(0.1), humming(0.11)) == []


def test_a_control_keeps_its_value_while_the_sound_stops():
    x, shapes = np.stack([NOISE, np.ones_like(NOISE)], 1), (("T", 2), ("T",))
    assert failures(x, shapes, lambda x: x[:, 0], lambda x: x[:, 0] + 0.01 * x[:, 1] * TONE)


def test_a_model_that_refuses_pure_silence_is_still_heard_after_sound():
    def checked(x):
        if not x.any():
            raise DeploykitError("the input is silent")
        return x

    assert failures(NOISE[None], ((1, "T"), (1, "T")), checked, lambda x: humming(0.01)(checked(x)))
