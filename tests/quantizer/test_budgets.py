"""A budget is kept on unseen samples, by the fastest precisions that can."""

import numpy as np
import pytest

from deploykit.errors import CheckFailed
from tests.quantizer.subjects import (
    compiled,
    dense,
    floats,
    in_onnxruntime,
    precisions,
    quantize,
    rows,
    worst_snr,
    write,
)


@pytest.fixture
def random():
    return np.random.default_rng(0)


# For Gaussian weights and inputs, each side's 8 bits leave about 44 dB, both 41, and half floats 73.
@pytest.mark.parametrize(("min_snr", "precision"), [(25, "int8"), (40, "int8x15"), (60, "fp16"), (90, "fp32")])
def test_a_tighter_budget_takes_the_next_precision(tmp_path, random, min_snr, precision):
    source = dense(tmp_path / "m.onnx", random.normal(size=(128, 128)))
    result = quantize(source, calibration=rows(random, width=128), min_snr=min_snr)
    assert precisions(result) == {"y": precision}
    assert worst_snr(source, compiled(result).run, rows(random, width=128)) > min_snr
    assert any("only 0.0% of the weights in int8. At fault, the worst first: y." in n for n in result.notes) == (
        min_snr > 50
    )


def test_only_the_fragile_layer_leaves_plain_int8(tmp_path, random):
    """Its inputs ride on a large offset that its weights cancel, and 8 bits cannot hold both."""
    fragile = random.normal(size=(64, 64))
    text = """g (float[T, 64] x) => (float[T, 64] y) {
        a = MatMul(x, u) b = Add(a, offset) c = MatMul(b, v) y = MatMul(c, w) }"""
    weights = {"u": random.normal(size=(64, 64)) / 8, "v": fragile - fragile.mean(0), "w": random.normal(size=(64, 64))}
    source = write(tmp_path / "m.onnx", text, offset=100.0, **weights)
    result = quantize(source, calibration=rows(random), min_snr=28)
    assert precisions(result) == {"a": "int8", "c": "int8x15", "y": "int8"}
    assert worst_snr(source, compiled(result).run, rows(random)) > 28


@pytest.mark.parametrize("rounding", ["nearest", "equalised", "compensated"])
def test_a_cleverer_rounding_is_used_where_it_helps(tmp_path, random, rounding):
    gains = np.geomspace(1, 100, 64) if rounding == "equalised" else np.ones(64)
    samples = rows(random, gains=gains)
    if rounding == "compensated":  # channels that move together, all equally loud
        samples = [{"x": np.tile(sample["x"][:, :8], 8)} for sample in samples]
    source = dense(tmp_path / "m.onnx", random.normal(size=(64, 64)) / gains[:, None])
    assert [layer.rounding for layer in quantize(source, calibration=samples).layers] == [rounding]


def test_a_rounding_that_only_suits_the_fitted_samples_is_turned_down(tmp_path, random):
    samples = rows(random, length=1024)
    for fitted in samples[::2]:
        fitted["x"] = np.tile(fitted["x"][:, :8], 8)
    result = quantize(dense(tmp_path / "m.onnx", random.normal(size=(64, 64))), calibration=samples)
    assert [layer.rounding for layer in result.layers] == ["nearest"]


@pytest.mark.parametrize("in_graph", [True, False])
@pytest.mark.parametrize(("agreement", "precision"), [(0.9, "int8"), (0.995, "fp32")])
def test_agreement_holds_at_rates_that_the_samples_are_too_few_to_show(
    tmp_path, random, in_graph, agreement, precision
):
    """int8 changes about one label in 70, and there are 40 to calibrate with."""
    text = "g (float[T, 64] x) => (int64[T, 1] y) { scores = MatMul(x, w) y = ArgMax<axis = 1>(scores) }"
    weights = random.normal(size=(64, 64))
    source = write(tmp_path / "m.onnx", text, w=weights) if in_graph else dense(tmp_path / "m.onnx", weights)
    result = quantize(source, calibration=rows(random, 40, length=1), min_agreement=agreement)
    assert list(precisions(result).values()) == [precision]
    (unseen,) = rows(random, 1, length=20_000)
    expected, got = (run(unseen)["y"] for run in (in_onnxruntime(source), compiled(result).run))
    assert np.mean(expected == got if in_graph else expected.argmax(1) == got.argmax(1)) > agreement


def test_integers_that_no_score_is_behind_are_held_by_counting(tmp_path, random):
    text = "g (float[T, 64] x) => (int64[T, 64] y) { scores = MatMul(x, w) y = Cast<to = 7>(scores) }"
    source = write(tmp_path / "m.onnx", text, w=random.normal(size=(64, 64)))
    assert precisions(quantize(source, calibration=rows(random))) == {"scores": "fp32"}


def closeness(sample, results):
    return -np.abs(results["y"] - sample["target"]).mean()


@pytest.mark.parametrize(("max_drop", "precision"), [(1, "int8"), (0.01, "fp32")])
def test_a_metric_sees_the_samples_labels(tmp_path, random, max_drop, precision):
    weights = floats(random.normal(size=(64, 64)))
    samples = [sample | {"target": sample["x"] @ weights} for sample in rows(random)]
    result = quantize(dense(tmp_path / "m.onnx", weights), calibration=samples, metric=closeness, max_drop=max_drop)
    assert precisions(result) == {"y": precision}
    drop = result.accuracy.reference_metric - result.accuracy.metric
    assert 0 < drop < max_drop if precision == "int8" else drop == 0


def test_a_budget_that_not_even_fp32_keeps_writes_nothing(tmp_path, random):
    source = dense(tmp_path / "m.onnx", random.normal(size=(64, 64)))
    with pytest.raises(CheckFailed, match="no choice of precisions keeps the budget"):
        quantize(source, calibration=rows(random), min_snr=500)
    assert list(tmp_path.iterdir()) == [source]
