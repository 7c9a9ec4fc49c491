"""Every kind of weight, in one model, through the ONNX file to the artifact."""

import numpy as np
import onnx
import pytest

from deploykit.artifact.manifest import read_manifest
from tests.quantizer.subjects import compiled, in_onnxruntime, precisions, quantize, worst_snr, write

ZOO = """
g (int64[T] tokens, bool flag) => (float[T, 100] tied, float[T, 64] looped, float[1, U, 32] spread) {
    embedded = Gather(table, tokens)
    direct = MatMul(embedded, square)
    steps = Unsqueeze(direct, one)
    lstm = LSTM<hidden_size = 32, direction = "bidirectional">(steps, lstm_w, lstm_r)
    joined = Reshape(lstm, as_steps)
    gru = GRU<hidden_size = 64>(joined, gru_w, gru_r)
    flat = Reshape(gru, as_rows)
    tied = Gemm<transB = 1>(flat, table)
    chosen = If(flag) <
        then_branch = yes () => (float[T, 64] taken) { taken = MatMul(flat, square) },
        else_branch = no () => (float[T, 64] untaken) { untaken = MatMul(flat, other) }>
    looped = Loop(two, "", chosen) <body = round (int64 i, bool go, float[T, 64] old) => (bool on, float[T, 64] new) {
        on = Identity(go)
        inner = MatMul(old, within)
        new = Tanh(inner)
    }>
    channels = Transpose<perm = [1, 2, 0]>(joined)
    grouped = Conv<group = 2, pads = [1, 1]>(channels, conv_w)
    wide = ConvTranspose<strides = [2]>(grouped, spread_w)
    turned = Transpose<perm = [0, 2, 1]>(wide)
    spread = MatMul(turned, small)
}"""
SHAPES = {
    "square": (64, 64),
    "other": (64, 64),
    "within": (64, 64),
    "lstm_w": (2, 128, 64),
    "lstm_r": (2, 128, 32),
    "gru_w": (1, 192, 64),
    "gru_r": (1, 192, 64),
    "conv_w": (64, 32, 3),
    "spread_w": (64, 16, 3),
    "small": (16, 32),
}


def sentences(seed, count=12, flag=True):
    random = np.random.default_rng(seed)
    return [{"tokens": random.integers(0, 100, 20 + 7 * i), "flag": np.array(flag)} for i in range(count)]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=shape) / 8 for name, shape in SHAPES.items()}
    # Channels of uneven loudness, so that there is something to equalise.
    weights["table"] = random.normal(size=(100, 64)) * np.geomspace(0.1, 3, 64)
    weights["square"] *= np.geomspace(3, 0.1, 64)[:, None]
    shapes = {"one": [1], "two": 2, "as_steps": [-1, 1, 64], "as_rows": [-1, 64]}
    source = write(tmp_path_factory.mktemp("zoo") / "zoo.onnx", ZOO, **weights, **shapes)
    return quantize(source, calibration=sentences(1), min_snr=20)


@pytest.fixture(scope="module")
def model(zoo):
    return compiled(zoo)


def test_each_large_weight_is_int8_and_a_shared_one_is_stored_once(zoo):
    plain = ["embedded", "direct", "lstm:W", "lstm:R", "gru:W", "gru:R", "inner", "grouped", "wide"]
    is_small_rounded = (small := precisions(zoo)["spread"]).startswith("int8")  # that depends on the core's prices
    assert precisions(zoo) == dict.fromkeys(plain, "int8") | {"untaken": "int8x15", "spread": small}
    stored = onnx.load(zoo.path).graph.initializer
    levels = sum(np.prod(tensor.dims) for tensor in stored if tensor.data_type == onnx.TensorProto.INT8)
    assert levels == 100 * 64 + sum(
        np.prod(shape) for name, shape in SHAPES.items() if name != "small" or is_small_rounded
    )
    assert sum(layer.error_share for layer in zoo.layers) == pytest.approx(1)


def test_a_branch_that_no_sample_took_is_named(zoo):
    assert zoo.notes == ("No calibration sample ran through untaken, so accuracy there is unchecked.",)


def test_the_file_is_standard_onnx(zoo):
    onnx.checker.check_model(zoo.path, full_check=True)
    assert 20 < worst_snr(zoo.source, in_onnxruntime(zoo.path), sentences(2)) < 60


def test_the_artifact_runs_the_chosen_kernels(zoo, model):
    sites = read_manifest(zoo.path.with_suffix("")).sites
    products = {(site.node, site.precision) for site in sites if site.kind in ("dense", "recurrence")}
    assert {node for node, precision in products if precision != "int8"} - {"spread"} == {"untaken"}


def test_the_reported_accuracy_is_the_artifacts_on_the_samples_held_back(zoo, model):
    assert zoo.accuracy.samples == 6
    assert worst_snr(zoo.source, model.run, sentences(1)[1::2]) == pytest.approx(zoo.accuracy.snr, abs=0.1)


@pytest.mark.parametrize("flag", [True, False])
def test_unseen_samples_keep_the_budget(zoo, model, flag):
    assert worst_snr(zoo.source, model.run, sentences(2, flag=flag)) > 20


def test_it_is_repeatable(zoo):
    again = quantize(zoo.source, zoo.path.with_name("again.onnx"), calibration=sentences(1), min_snr=20)
    assert again.path.read_bytes() == zoo.path.read_bytes()


def test_an_embedding_that_is_folded_into_its_projection_stays_as_it_is(tmp_path):
    random = np.random.default_rng(0)
    text = """g (int64[T] tokens) => (float[T, 32] y) {
        embedded = Gather(table, tokens) projected = MatMul(embedded, w) bent = Tanh(projected) y = MatMul(bent, v) }"""
    weights = {
        name: random.normal(size=shape) / 8
        for name, shape in {"table": (40, 128), "w": (128, 64), "v": (64, 32)}.items()
    }
    samples = [random.integers(0, 40, 30) for _ in range(8)]
    assert precisions(quantize(write(tmp_path / "m.onnx", text, **weights), calibration=samples)) == {"y": "int8"}


@pytest.mark.slow
def test_gains_that_are_much_of_a_small_model_become_halves_if_they_are_measured_to_fit(tmp_path):
    random = np.random.default_rng(0)
    text = """g (float[T, 24, 32] x) => (float[T, 24, 32] y) {
        centred = Sub(x, mean) z = MatMul(centred, w) y = LayerNormalization<axis = 1>(z, gain, offset) }"""
    weights = {name: random.normal(size=(24, 32)) for name in ("mean", "gain", "offset")}
    weights |= {"mean": 1000 + weights["mean"], "w": random.normal(size=(32, 32))}
    samples = [{"x": np.float32(weights["mean"] + random.normal(size=(3, 24, 32)))} for _ in range(8)]
    model = write(tmp_path / "m.onnx", text, **weights)
    result = quantize(model, calibration=samples)
    assert [precisions(result)[name] for name in ("centred:1", "y:1", "y:2")] == ["fp32", "fp16", "fp16"]
    assert worst_snr(result.source, compiled(result).run, samples[1::2]) == pytest.approx(result.accuracy.snr, abs=0.1)
    assert "fp16" not in precisions(quantize(model)).values()


def test_a_wide_recurrence_is_measured_as_it_runs(tmp_path):
    """It takes the two-step sweep, with a scale for each block of units."""
    random = np.random.default_rng(0)
    text = "g (float[T, 1, 16] x) => (float[T, 1, 1, 256] y) { y = LSTM<hidden_size = 256>(x, w, r) }"
    weights = {"w": random.normal(size=(1, 1024, 16)) / 4, "r": random.normal(size=(1, 1024, 256)) / 12}
    samples = [{"x": np.float32(random.normal(size=(60, 1, 16)))} for _ in range(8)]
    result = quantize(write(tmp_path / "m.onnx", text, **weights), calibration=samples)
    assert precisions(result) == {"y:W": "int8", "y:R": "int8"}
    assert worst_snr(result.source, compiled(result).run, samples[1::2]) == pytest.approx(result.accuracy.snr, abs=0.1)


def test_symmetric_filters_stay_so_however_they_are_rounded(tmp_path):
    """Their kernel reads one half, and ONNX Runtime both. The sound is a random walk, so that GPTQ is used."""
    random = np.random.default_rng(0)
    first = random.normal(size=(96, 1, 255)) * np.hanning(255)
    w = first + np.repeat([1, -1], 48)[:, None, None] * first[..., ::-1]
    text = "g (float[1, 1, T] x) => (float[1, 96, U] y) { y = Conv<strides = [5]>(x, w) }"
    source = write(tmp_path / "m.onnx", text, w=w)
    samples = [{"x": np.float32(random.normal(size=(1, 1, 2000)).cumsum(2))} for _ in range(6)]
    result = quantize(source, tmp_path / "q.onnx", calibration=samples[2:])
    assert "compensated" in result.layers[0].rounding
    for run in (in_onnxruntime(result.path), compiled(result).run):
        assert worst_snr(source, run, samples[:2]) > 25
    assert sum(site.weight_bytes for site in read_manifest(tmp_path / "q").sites) < 0.7 * w.size
