"""`deploykit export model.keras`, where the [keras] extra is installed: `make test-keras`."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import deploykit

os.environ["KERAS_BACKEND"] = "tensorflow"
pytest.importorskip("tf2onnx", reason="needs deploykit[keras]")
keras = pytest.importorskip("keras", reason="needs deploykit[keras]")
layers = keras.layers


def test_named_inputs_and_a_mask(export, tmp_path):
    inputs = {"words": keras.Input([None], dtype="int32", name="words"), "bias": keras.Input([3], name="bias")}
    states = layers.Bidirectional(layers.LSTM(4))(layers.Embedding(9, 5, mask_zero=True)(inputs["words"]))
    model = keras.Model(inputs, layers.Add(name="y")([layers.Dense(3)(states), inputs["bias"]]))
    model.save(tmp_path / "model.keras")
    graph, words = export(tmp_path / "model.keras", fix={"bias": 0.5}), np.int32([[3, 8, 1, 0, 0]])
    assert "LSTM" in graph.operators
    expected = model({"words": words, "bias": np.full((1, 3), 0.5)})
    assert_allclose(graph.run({"words": words})["y"], expected, atol=1e-5)


def test_a_stateful_layer_becomes_the_artifacts_state(export, normal, tmp_path):
    model = keras.Sequential([keras.Input([2, 3], batch_size=1), layers.GRU(4, stateful=True), layers.Dense(2)])
    model.save(tmp_path / "model.h5")
    graph = export(tmp_path / "model.h5")
    stream = deploykit.load(deploykit.compile(graph.path, tmp_path / "artifact").artifact).stream()
    for x in normal(4, 1, 2, 3):
        assert_allclose(*stream.step(dict.fromkeys(graph.shapes, x)).values(), model(x), atol=1e-5)
    assert deploykit.inspect(tmp_path / "model.h5").likely_state == graph.result.state


def test_a_damaged_file(refusal, tmp_path):
    (tmp_path / "model.keras").write_bytes(b"weights")
    assert "model.keras in Keras" in refusal(tmp_path / "model.keras")
