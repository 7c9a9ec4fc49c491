"""Real conversions, against Keras's own results: see keras/make.py."""

import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import deploykit

FOLDER = Path(__file__).with_name("keras")
WHOLE = ["lstm", "gru", "backwards", "masked_lstm", "masked_gru", "masked_bilstm", "masked_bigru"]


@pytest.mark.slow
def test_whole_sequences_through_one_real_artifact(export, tmp_path):
    joined, feeds, expected = None, {}, {}
    for name in WHOLE:
        sample = np.load(FOLDER / f"{name}.npz")
        feeds[f"{name}/x"], expected[f"{name}/output"] = sample["x"], sample["output"]
        graph = export(FOLDER / f"{name}.onnx", shape={"x": ["B", "T", *sample["x"].shape[2:]]})
        assert_allclose(graph.run({"x": sample["x"]})["output"], sample["output"], atol=1e-5, err_msg=name)
        model = onnx.compose.add_prefix(graph.proto, f"{name}/")
        joined = onnx.compose.merge_models(joined, model, io_map=[]) if joined else model
    onnx.save(joined, tmp_path / "joined.onnx")
    got = deploykit.load(deploykit.compile(tmp_path / "joined.onnx", tmp_path / "artifact").artifact).run(feeds)
    for name, array in expected.items():
        assert_allclose(got[name], array, atol=1e-5, err_msg=name)


def test_stateful_through_its_first_recipe_and_a_real_artifact(export, tmp_path):
    summary = deploykit.inspect(FOLDER / "stateful.onnx", recipe=tmp_path / "deploy.toml")
    assert summary.likely_state == {name: f"next_{name}" for name in ("lstm_state_0", "lstm_state_1", "gru_state_0")}
    artifact = deploykit.compile(export(tmp_path / "deploy.toml").path, tmp_path / "artifact")
    stream, sample = deploykit.load(artifact.artifact).stream(), np.load(FOLDER / "stateful.npz")
    assert_allclose([stream.step({"x": x})["output"] for x in sample["x"]], sample["output"], atol=1e-5)


@pytest.mark.parametrize("file", ["my model.keras", "model.H5"])
def test_without_the_extra_the_converter_is_named(refusal, tmp_path, file, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    (path := tmp_path / file).write_bytes(b"weights")
    *_, script, source, output = shlex.split(refusal(path).splitlines()[-1])
    assert Path(script).is_file() and [source, output] == [str(path), str(path.with_suffix(".onnx"))]


def test_a_saved_model_is_refused_with_the_converter(refusal, tmp_path):
    (folder := tmp_path / "saved").mkdir()
    (folder / "saved_model.pb").touch()
    for source in (folder, folder / "saved_model.pb"):
        assert f"tf2onnx.convert --saved-model {folder} --output {folder}.onnx" in refusal(source)
