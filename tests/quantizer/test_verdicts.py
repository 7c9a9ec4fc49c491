"""What would make `verify` fail, `quantize` avoids or owns up to."""

import numpy as np
import pytest

import deploykit
from deploykit.accuracy import Budget
from deploykit.cli import invoke
from deploykit.errors import CheckFailed
from tests.quantizer.subjects import compiled, dense, floats, in_onnxruntime, precisions, quantize, rows, write


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.slow
def test_a_size_never_lowers_the_bar(tmp_path, random, capsys):
    source, output = dense(tmp_path / "m.onnx", random.normal(size=(256, 256))), tmp_path / "q.onnx"
    for part in ("calibration", "evaluation"):
        (tmp_path / part).mkdir()
        for number, sample in enumerate(rows(random, width=256)):
            np.savez(tmp_path / part / f"{number}.npz", **sample)
    options = {"calibration": tmp_path / "calibration", "max_size": "60kB", "target": "x86-64-v3"}
    with pytest.raises(CheckFailed, match="the budget that it keeps: --min-snr 1"):
        quantize(source, output, min_snr=25, **options)
    assert not output.exists()

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert invoke(["quantize", str(source), "-o", str(output), *flags]) == 1
    kept = capsys.readouterr().err.split("keeps:")[1].split()
    assert kept[0] == "--min-snr"
    artifact = deploykit.compile(output, tmp_path / "artifact").artifact
    assert not deploykit.verify(artifact, tmp_path / "evaluation").passed
    assert deploykit.verify(artifact, tmp_path / "evaluation", min_snr=float(kept[1])).passed


def test_a_budget_that_an_earlier_release_lowered_is_the_default_again():
    assert Budget.recorded({"budget": {"min_snr": 6, "lowered": True}}) == Budget()
    assert Budget.recorded({"budget": {"min_snr": 6, "lowered": False}}) == Budget(min_snr=6)


@pytest.mark.parametrize("place", [6, 7, 2047], ids=["fitted", "held back", "beyond those in use"])
def test_a_rare_sample_is_not_ruined(tmp_path, random, place):
    """A code for a missing reading, in a channel that hardly counts, leaves the others no level of 8 bits."""
    weights = floats(random.normal(size=(64, 64)))
    weights[0] = 1e-4
    samples = rows(random, 2048 if place > 400 else 400, length=2)
    samples[place]["x"][:, 0] = -9999
    result = quantize(dense(tmp_path / "m.onnx", weights), calibration=samples)
    expected = samples[place]["x"] @ weights
    assert np.square(compiled(result).run(samples[place])["y"] - expected).mean() < 64 * 10**-1.5


def test_labels_do_not_collapse_under_a_part_that_all_scores_share(tmp_path, random):
    weights = floats(random.normal(size=(64, 40)) + 100 * random.normal(size=(64, 1)))
    source, samples, (unseen,) = dense(tmp_path / "m.onnx", weights), rows(random), rows(random, 1, length=2000)

    def agreement(**budget):
        got = compiled(quantize(source, calibration=samples, **budget)).run(unseen)["y"]
        return np.mean(got.argmax(1) == (unseen["x"] @ weights).argmax(1))

    assert agreement() > 0.9
    assert agreement(min_snr=25, min_agreement=0) < 0.7


def amplifier(path):
    """It settles on silence, but with rounded activations it circles."""
    random = np.random.default_rng(1)
    scales = {"w": ((1, 192, 1), 2), "r": ((1, 192, 48), 0.3), "b": ((1, 384), 0.5), "v": ((48, 1), 0.3)}
    weights = {name: random.normal(size=shape) * scale for name, (shape, scale) in scales.items()}
    text = (
        """g (float[T, 1, 1] x) => (float[T, 1, 1, 1] y) { s = LSTM<hidden_size = 48>(x, w, r, b) y = MatMul(s, v) }"""
    )
    return write(path, text, **weights)


def test_sound_stays_quiet_on_silence(tmp_path, random):
    source = amplifier(tmp_path / "m.onnx")
    samples = [{"x": floats(random.normal(0, 0.3, (2000, 1, 1)))} for _ in range(8)]
    usual, silence = in_onnxruntime(source)(samples[0])["y"].var(), {"x": np.zeros((2000, 1, 1), np.float32)}

    def hum(result):
        return np.float64(compiled(result).run(silence)["y"][1000:]).var() / usual

    assert hum(quantize(source, calibration=samples, target="x86-64-v3")) < 1e-6
    # Snippets this short are not taken for sound.
    careless = quantize(source, calibration=[{"x": each["x"][:200]} for each in samples], target="x86-64-v3")
    assert hum(careless) > 1e-5
    failures = deploykit.verify(careless.path.with_suffix(""), samples).failures
    assert any(failure.startswith("on silence, 'y' hums") for failure in failures)


@pytest.mark.parametrize("compared", ["next", "state", "frame"])
def test_a_loop_may_compare_anything(tmp_path, random, compared):
    text = f"""g (float[T, 1, 64] x) => (float[1, 64] last, float[T, 1, 64] y) {{
        last, y = Scan<num_scan_inputs = 1, body = step (float[1, 64] state, float[1, 64] frame)
            => (float[1, 64] next, float[1, 64] out) {{
            driven = MatMul(frame, u) decayed = Mul(state, half) next = Add(decayed, driven)
            above = Greater({compared}, half) spikes = Cast<to = 1>(above) out = MatMul(spikes, v) }}>(first, x) }}"""
    weights = {name: random.normal(size=(64, 64)) for name in "uv"}
    source = write(tmp_path / "m.onnx", text, first=np.zeros((1, 64)), half=0.5, **weights)
    result = quantize(source, calibration=[floats(random.normal(size=(12, 1, 64))) for _ in range(8)])
    assert precisions(result)["out"].startswith("int8") and result.accuracy.snr > 25
