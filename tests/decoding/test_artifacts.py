"""Each kind of loop the way a user takes it: through `export` and `compile`, to a library on the host."""

import numpy as np
import onnx_ir as ir
import pytest

import deploykit
from deploykit.graph.files import load_model
from deploykit.graph.reference import Reference
from tests.decoding.toys import (
    CLASSES,
    END,
    FEATURES,
    LONGEST,
    START,
    STEPS,
    WIDTH,
    Attentive,
    Forecaster,
    Language,
    Odd,
    Plain,
    acoustic,
    assert_decoded,
    best_path,
    keys,
    python_beam_search,
    python_greedy,
    seeded,
    words,
)


@pytest.fixture
def built(tmp_path):
    def build(source, **recipe):
        deploykit.export(source, tmp_path / "model.onnx", **recipe)
        deploykit.compile(tmp_path / "model.onnx", tmp_path / "artifact")
        return deploykit.load(tmp_path / "artifact")

    return build


def test_greedy_from_two_methods_of_one_module(built):
    module = seeded(Plain)
    model = built(module.encode, shape={"word": ["B", "T"]}, dtype={"word": "int64"}, decode=keys(module, step="step"))
    for rows in words("B"):
        assert_decoded(model.run({"word": rows}), [python_greedy(module, word) for word in rows], LONGEST)


@pytest.mark.parametrize(("kind", "batch"), [(Attentive, "B"), (Odd, 1)])
@pytest.mark.slow
def test_beam_search_from_two_files(built, tmp_path, kind, batch):
    module, paths = seeded(kind), [tmp_path / "encoder.onnx", tmp_path / "step.onnx"]
    for graph, path in zip(module.graphs(batch), paths, strict=True):
        ir.save(graph, path)
    model = built(paths[0], decode=keys(module, step=paths[1], kind="beam", beams=CLASSES + 2, length_penalty=0.6))
    for rows in words(batch, 6):
        expected = [python_beam_search(module, word, CLASSES + 2, 0.6) for word in rows]
        assert_decoded(model.run({"word": rows}), expected, LONGEST)


def test_ctc(built, tmp_path):
    ir.save(acoustic("TBC"), tmp_path / "acoustic.onnx")
    decode = {"kind": "ctc", "logits": "logits", "blank": -1, "time_axis": 0, "lengths": "frames"}
    model, random = built(tmp_path / "acoustic.onnx", decode=decode), np.random.default_rng(0)
    for batch, frames in [(1, 1), (9, 2), (5, 17)]:
        scores, samples = np.float32(random.random((batch, frames, 3))), np.int32(random.integers(0, 2 * frames, batch))
        expected = [best_path(row[: count // 2], 2) for row, count in zip(scores, samples, strict=True)]
        assert_decoded(model.run({"scores": scores, "samples": samples}), expected, frames, 2)
    for length in (-1, 18, -(2**30)):
        with pytest.raises(deploykit.DeploykitError, match="sequence length is out of range"):
            model.run({"scores": scores, "samples": np.int32([*samples[:-1], 2 * length])})


@pytest.mark.parametrize("top_k", [None, 4])
def test_sampling_draws_what_onnx_runtime_draws(built, tmp_path, top_k):
    decode = {"kind": "sample", "token": "tokens", "logits": "logits", "state": {"h": "hn"}, "max_length": LONGEST}
    model = built(
        seeded(Language, gain=2.0),
        shape={"tokens": ["B", "T"], "h": [1, "B", WIDTH]},
        dtype={"tokens": "int64"},
        decode=decode | {"start": START, "end": END, "top_k": top_k},
    )
    reference = Reference(load_model(tmp_path / "model.onnx"))
    for length, temperature, seed in [(0, 1.0, 0), (1, 0.0, 1), (3, 0.7, -5), (6, 2.0, 2**63 - 1)]:
        prompt = np.random.default_rng(length).integers(0, CLASSES, (20, length))
        feeds = {"prompt": prompt, "temperature": np.float32(temperature), "seed": np.int64(seed)}
        np.testing.assert_equal(model.run(feeds), reference.run(feeds))


@pytest.mark.parametrize("method", ["sequence", "window"])
def test_forecast(built, method):
    module, stateful = seeded(Forecaster, gain=1.5), method == "sequence"
    decode = {"kind": "forecast", "history": "x", "prediction": "y", "steps": STEPS, "time_axis": 1}
    model = built(
        getattr(module, method),
        shape={"x": ["B", "T", FEATURES]} | ({"h": [1, "B", WIDTH]} if stateful else {}),
        decode=decode | {"state": {"h": "hn"} if stateful else {}},
    )
    for batch, length in [(1, 1), (3, 8)]:
        history = np.float32(np.random.default_rng(0).normal(size=(batch, length, FEATURES)))
        expected = module.ahead(history, slides=not stateful)
        np.testing.assert_allclose(model.run({"x": history})["forecast"], expected, atol=1e-5, strict=True)
