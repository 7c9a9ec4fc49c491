"""What the user types, is told, and is refused."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.cli import invoke
from tests.quantizer.subjects import compiled, dense, precisions, rows, worst_snr, write


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Someone else's ONNX file, a recipe and samples, in the working folder."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    model = onnx.load(dense(tmp_path / "raw.onnx", random.normal(size=(64, 64))))
    del model.metadata_props[:]
    onnx.save(model, "raw.onnx")
    (tmp_path / "data").mkdir()
    for number, sample in enumerate(rows(random)):
        np.savez(f"data/{number}.npz", **sample)
    (tmp_path / "deploy.toml").write_text('model = "raw.onnx"\n[data]\ncalibration = "data"\n')
    return tmp_path


def test_bare_commands_find_the_model_and_its_samples(project, capsys):
    for command in ("export", "quantize --target rk3588", "compile", "verify"):
        assert invoke(command.split()) == 0
    printed = capsys.readouterr().out
    assert "y      int8       nearest   4.35 kB          100.0%" in printed
    assert "On 4 samples held back from the fit" in printed
    assert "Compiled build/model_int8.onnx" in printed


def test_the_budget_and_the_source_travel_to_verify(project, capsys):
    assert (
        invoke(["quantize", "raw.onnx", "--calibration", "data", "--min-snr", "30", "-o", "out/q.onnx", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["budget"] == "SNR of at least 30 dB"
    verification = deploykit.verify(deploykit.compile("out/q.onnx", "artifact").artifact)
    assert verification.passed and verification.min_snr == 30
    assert verification.accuracy.samples == 8 and verification.accuracy.snr < 50


def test_with_no_samples_it_says_that_accuracy_is_unchecked(project):
    result = deploykit.quantize("raw.onnx")
    assert result.accuracy is None and result.notes[0].startswith("Accuracy is unchecked")
    assert precisions(result) == {"y": "int8x15"}
    assert worst_snr("raw.onnx", compiled(result).run, rows(np.random.default_rng(1))) > 40


@pytest.mark.parametrize(
    ("data", "count"), [("data/0.npz", "1 sample"), (rows(np.random.default_rng(0), 5), "2 samples")]
)
def test_too_few_samples_are_warned_of(project, data, count):
    (note,) = deploykit.quantize("raw.onnx", calibration=data).notes
    assert note.startswith(f"Accuracy was judged on only {count},")


def test_a_model_with_no_weights_says_so(project):
    source = write(project / "m.onnx", "g (float[T, 64] x) => (float[T, 64] y) { y = Tanh(x) }")
    assert deploykit.quantize(source, calibration="data").notes[0].startswith("Nothing was quantized")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_sample_that_is_not_finite_is_named(project, bad):
    np.savez("data/5.npz", x=np.full((3, 64), bad, np.float32))
    with pytest.raises(DeploykitError, match=r"data/5.npz.*NaN or infinity"):
        deploykit.quantize("raw.onnx", calibration="data")


def test_a_sample_with_a_token_out_of_range_is_named(project):
    table = np.random.default_rng(0).normal(size=(64, 64))
    source = write(project / "m.onnx", "g (int64[T] t) => (float[T, 64] y) { y = Gather(table, t) }", table=table)
    np.savez("bad.npz", t=[1, 64])
    with pytest.raises(DeploykitError, match=r"bad.npz: a token, index or length in it is out of range"):
        deploykit.quantize(source, calibration="bad.npz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("raw.onnx -o raw.onnx", "raw.onnx is the fp32 model"),
        ("raw.onnx -o deploy.toml", "is no model that deploykit wrote"),
        ("raw_int8.onnx", "is already quantized"),
        ("raw.onnx --min-snr 30", "a budget needs samples"),
        ("raw.onnx --calibration nowhere", "nowhere"),
        ("raw.onnx --calibration data --metric no.py:f --max-drop 1", "names no file"),
        ("raw.onnx --max-size 20kB", "--max-size needs samples"),
        ("raw.onnx --max-size 20kg", "--max-size takes a size such as 120kB"),
        ("raw.onnx --max-size 20kB --target rk3588-npu", "--max-size is for CPU targets"),
        ("raw.onnx --target z80", "z80"),
        ("", "run `deploykit export` first"),
    ],
)
def test_refusals(project, capsys, arguments, message):
    deploykit.quantize("raw.onnx")
    before = {path: path.read_bytes() for path in project.glob("*.*")}
    assert invoke(["quantize", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in project.glob("*.*")} == before


def test_memory_does_not_grow_with_the_samples(project, prompt_garbage_collection):
    def peak(count):
        random = np.random.default_rng(0)
        tracemalloc.start()
        deploykit.quantize("raw.onnx", calibration=(rows(random, 1, length=1000)[0] for _ in range(count)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    deploykit.quantize("raw.onnx", calibration="data")  # imports and caches
    assert peak(48) < peak(8) + 500_000  # the 40 more samples hold 10 MB
