"""Outputs on which a plain SNR passes a ruined model, and those on which a stricter one would fail a good model."""

import numpy as np
import pytest

from deploykit.accuracy import Budget, Comparison
from deploykit.samples import Interface, Tensor


@pytest.fixture
def random():
    return np.random.default_rng(0)


def judged(expected, got, shape=None):
    """The first axis counts the samples."""
    interface = shape and Interface((), (Tensor("y", "float32", shape),), (), {}, None)
    comparison = Comparison(interface=interface)
    for pair in zip(expected, got, strict=True):
        comparison.add(*({"y": x if x.dtype.kind == "i" else np.float32(x)} for x in pair))
    accuracy = comparison.result()
    return accuracy.outputs[0], Budget().failures(accuracy), list(Budget().warnings(accuracy))


def noisy(x, scale, random):
    return x + random.normal(size=x.shape) * scale


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


LOWEST = float(np.finfo(np.float32).min)
MASKS = {
    **{f"filled {v:g}": lambda x, m, v=v: np.where(m, v, x) for v in (-1e9, -1e4, -100, -15, 9999, LOWEST, -np.inf)},
    **{f"added {v:g}": lambda x, m, v=v: x + np.where(m, v, 0) for v in (-1e9, -1e7, -1e4, -100, 1e6, -np.inf)},
    "added twice": lambda x, m: x - 1e4 * m - 1e4 * (m & np.roll(m, 1)),
    "both signs": lambda x, m: np.where(m, np.where(np.roll(m, 1), 1e9, -1e9), x),
    "zeros beside an offset": lambda x, m: np.where(m, 0, x + 1013),
    "minus one beside small values": lambda x, m: np.where(m, -1, x / 1000),
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(("rows", "share"), [(1, 0.5), (50, 0.1), (50, 0.95), (600, 1e-4)])
def test_the_snr_is_that_of_the_real_values(random, kind, rows, share):
    if share < 0.01 and ("beside" in kind or kind == "filled -15"):
        share = 0.01  # a small sentinel that is rarer than this changes nothing
    x, masked = random.normal(size=(12, rows, 32)), random.random((12, rows, 32)) < share
    for scale, passes in ((1.0, False), (0.01, True)):
        output, failures, _ = judged(MASKS[kind](x, masked), MASKS[kind](noisy(x, scale, random), masked))
        assert output.snr == pytest.approx(-20 * np.log10(scale), abs=1.5)
        assert (not failures) == passes


def test_masks_behind_a_log_softmax_and_padded_frames(random):
    x, banned = random.normal(size=(8, 50, 32)), random.random((8, 50, 32)) < 0.2
    padded = np.arange(50)[:, None] >= random.integers(5, 50, (8, 1, 1))
    for finish in (lambda x: log_softmax(x - 1e4 * banned), lambda x: np.where(padded, -100, x)):
        assert judged(finish(x), finish(noisy(x, 1, random)))[0].snr < 3


def test_a_mask_that_goes_missing_is_an_error(random):
    x, masked = random.normal(size=(8, 50, 32)), random.random((8, 50, 32)) < 0.1
    assert judged(np.where(masked, -1e4, x), x)[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.exp(3 * x),
        lambda x: np.maximum(x, 0),
        lambda x: x * [1, 1, 300, 1] + [0, 0, 101325, 0],
        lambda x: x + 30 * (x == x.max(-1, keepdims=True)) * abs(x),
        lambda x: 1 / (1 + np.exp(-50 * x)),
    ],
)
def test_real_values_are_not_taken_for_sentinels(random, make):
    x = make(random.normal(size=(8, 200, 4)))
    assert judged(x, x)[0].sentinels < 1e-3  # a lone outlier may be


@pytest.mark.parametrize("units", [(1000, 1), (0.1, 1e-4), (1e4, 0.1)])
@pytest.mark.parametrize(("shape", "axis"), [(("T", 8), -1), ((8, "T"), -2), ((8, "T", 2), -3), ((1, 8), -1)])
def test_a_quiet_channel_counts(random, units, shape, axis):
    loud, quiet = units
    x = random.normal(size=(16, *(40 if n == "T" else n for n in shape)))
    scales = np.where(np.arange(8) == 3, quiet, loud).reshape(-1, *[1] * (-axis - 1))
    output, failures, _ = judged(x * scales, x * scales + noisy(0 * x, quiet, random), shape)
    assert output.snr > 50 and (output.worst_channel.axis, output.worst_channel.index) == (axis, 3)
    assert len(failures) == 1 and failures[0].startswith("channel 3 of")
    assert not judged(x * scales, noisy(x, 0.02, random) * scales, shape)[1]


def test_tails_and_dead_units_do_not_count(random):
    x = random.normal(size=(8, 100, 16))
    unit = np.arange(16)
    outputs = {
        "softmax": (lambda x: np.exp(log_softmax(x - 2 * unit)), 0.02, 1e-6),
        "rare ReLU": (lambda x: np.maximum(x - 3.0 * (unit < 8), 0), 0.02, 0),
        "constant": (lambda x: x * (unit > 0) + 5, 0.01, 1e-3),
        "closed gate": (lambda x: np.tanh(x) * np.where(unit, 1, 3e-6), 0.01, 2e-6),
        "saturated": (lambda x: np.tanh(x / 2 + 4 * (unit == 0)), 0.01, 1e-3),
    }
    for name, (make, before, after) in outputs.items():
        assert not judged(make(x), noisy(make(noisy(x, before, random)), after, random))[1], name


def notes(gains):
    """Tones of 8,192 steps."""
    return np.sin(np.arange(8192) / 9)[:, None] * np.reshape(gains, (-1, 1, 1))


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("gain", [0.1, 0.01])
def test_quiet_passages_count(random, gain, offset):
    x = notes([1, 1, gain, 1]).reshape(2, -1, 1) + offset
    output, failures, _ = judged(x, noisy(x, gain / 5, random))
    assert output.snr > 25 and output.quiet_snr == pytest.approx(11, abs=0.5)
    assert len(failures) == 1 and failures[0].startswith("quiet passages of 'y'")
    assert not judged(x, noisy(x, gain / 50, random))[1]


def test_silence_and_steady_levels_do_not_count(random):
    settling = notes([1, 0, 1, 0]) + np.exp(-np.arange(8192) / 10)[:, None]
    hiss = noisy(notes([1, 0, 1, 0]), 1e-4, random)
    levels = notes([0.02] * 5) + np.reshape([-2, -1, 0, 1, 2], (-1, 1, 1))
    for x in (settling, hiss, levels):
        assert not judged(x, noisy(x, 0.01, random))[1]


def test_ruined_samples_fail_by_name(random):
    x = random.normal(size=(1000, 5, 4))
    scales = np.where(np.isin(np.arange(1000), [7, 500]), 0.5, 0.001)[:, None, None]
    (failure,) = judged(x, noisy(x, scales, random))[1]
    assert "sample 7 (" in failure and "sample 500 (" in failure and failure.count(" dB") == 2

    labels = random.integers(0, 9, (100, 20))
    (failure,) = judged(labels, labels + (np.arange(100) == 3)[:, None])[1]
    assert "sample 3 (0% agreement)" in failure


def test_a_sample_is_not_ruined_for_being_loud_or_short(random):
    gains = np.where(np.arange(400) == 7, 20, 1)[:, None, None]
    x = random.normal(size=(400, 5, 4))
    assert not judged(x * gains, noisy(x, 0.03, random) * gains)[1]

    scalars = random.normal(size=(2000, 1))
    assert not judged(scalars, noisy(scalars, 0.053, random))[1]

    sentences = [random.integers(0, 9, 1 if i == 3 else 20) for i in range(100)]
    assert not judged(sentences, [tags + (len(tags) == 1) for tags in sentences])[1]


def test_a_sample_that_drowns_the_others_is_named(random):
    x = random.normal(size=(20, 5, 4)) * np.where(np.arange(20) == 4, 300, 1)[:, None, None]
    assert any(warning.startswith("Sample 4 holds nearly all") for warning in judged(x, noisy(x, 0.1, random))[2])


@pytest.mark.parametrize("shape", [("T", 10), (10, "T")])
def test_a_collapse_of_the_argmax_fails(random, shape):
    scores = random.normal(size=(8, 50, 10)) + 100 * random.normal(size=(8, 50, 1))  # a softmax ignores the shared part
    scores = scores if shape[0] == "T" else scores.swapaxes(1, 2)
    (failure,) = judged(scores, noisy(scores, 1, random), shape)[1]
    assert failure.startswith("the argmax of 'y' agrees")
    assert judged(scores, noisy(scores, 0.01, random), shape)[1:] == ([], [])


def test_ties_among_saturated_units_are_no_collapse(random):
    states = np.tanh(3 * random.normal(size=(8, 50, 64)))
    output, failures, _ = judged(states, noisy(states, 0.003, random))
    assert output.agreement < 0.5 and not failures
