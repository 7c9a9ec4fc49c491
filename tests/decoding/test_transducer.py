"""Transducers from a recipe to a library, against a search in plain Python."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import deploykit
from deploykit.errors import DeploykitError
from deploykit.graph.reference import Reference
from tests.decoding.toys import CLASSES, WIDTH, assert_decoded, log_softmax, seeded, traced

BANDS = 4


class Recurrent(nn.Module):
    """The encoder looks ahead and strides, the predictor is an LSTM, and the joiner scores all pairs."""

    blank = CLASSES - 1

    def __init__(self):
        super().__init__()
        self.front, self.gru = nn.Conv1d(BANDS, WIDTH, 5, 2, padding=2), nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.embed, self.lstm = nn.Embedding(CLASSES, WIDTH), nn.LSTM(WIDTH, 5, batch_first=True)
        self.left, self.right, self.out = nn.Linear(WIDTH, 8), nn.Linear(5, 8), nn.Linear(8, CLASSES)
        self.out.bias.data[self.blank] = 0.7

    def encode(self, x):
        return self.gru(self.front(x.transpose(1, 2)).transpose(1, 2))[0]

    def predict(self, token, state=None):
        return self.lstm(self.embed(token), state)

    def join(self, frames, predictions):
        return self.out((self.left(frames)[:, :, None] + self.right(predictions)[:, None]).tanh())

    def logits(self, frame, tokens):
        return self.join(frame[None, None], self.predict(torch.tensor([[self.blank, *tokens]]))[0][:, -1:])


class Stateless(nn.Module):
    """As icefall has it: two tokens of context, where -1 stands for none, and an encoder with its states outside."""

    blank = 0

    def __init__(self):
        super().__init__()
        self.gru, self.embed = nn.GRU(BANDS, WIDTH, batch_first=True), nn.Embedding(CLASSES, WIDTH)
        self.mix, self.out = nn.Conv1d(WIDTH, WIDTH, 2), nn.Linear(WIDTH, CLASSES)
        self.out.bias.data[self.blank] = 0.7

    def encode(self, x):
        return self.gru(x)[0]

    def whole(self, x, x_lens):
        return self.encode(x), x_lens.clone()

    def chunk(self, x, h):
        return self.gru(x, h)

    def predict(self, y):
        return self.mix((self.embed(y.clamp(min=0)) * (y >= 0)[..., None]).transpose(1, 2))[..., 0].relu()

    def join(self, frame, prediction):
        return self.out((frame + prediction).tanh())

    def logits(self, frame, tokens):
        return self.join(frame, self.predict(torch.tensor([[-1, 0, *tokens][-2:]])))


def search(module, x, max_symbols):
    """The tokens of one row, their frames and their scores."""
    found = [], [], []
    for place, frame in enumerate(module.encode(torch.tensor(x)[None])[0] if len(x) else ()):
        for _ in range(max_symbols):
            scores = log_softmax(module.logits(frame, found[0]).flatten())
            if scores.argmax() == module.blank:
                break
            for column, value in zip(found, (int(scores.argmax()), place, scores.max()), strict=True):
                column.append(value)
    return found


def sound(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=(*shape, BANDS)))


def library(source, folder, **recipe):
    path = deploykit.export(source, folder / "model.onnx", **recipe).path
    return deploykit.load(deploykit.compile(path, folder / "artifact").artifact), Reference(ir.load(path))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("files"), seeded(Stateless)
    vector, floats = (torch.float32, ["N", WIDTH]), torch.float32
    graphs = {
        "whole": ({"x": (floats, ["N", "T", BANDS]), "x_lens": (torch.int64, ["N"])}, ["encoder_out", "out_lens"]),
        "chunk": ({"x": (floats, ["N", 4, BANDS]), "h": (floats, [1, "N", WIDTH])}, ["encoder_out", "next_h"]),
        "predict": ({"y": (torch.int64, ["N", 2])}, ["decoder_out"]),
        "join": ({"encoder_out": vector, "decoder_out": vector}, ["logit"]),
    }
    for method, (inputs, outputs) in graphs.items():
        model = traced(module, method, inputs, outputs, opset=13)
        model.metadata_props.update({"context_size": "2"} if method == "predict" else {})
        ir.save(model, folder / f"{method}.onnx")
    parts = {"predictor": folder / "predict.onnx", "joiner": folder / "join.onnx"}
    return module, folder, {"kind": "transducer", "blank": 0, "time_axis": 1} | parts


def test_a_stream_from_methods_of_one_module(tmp_path):
    module, x = seeded(Recurrent), sound(1, 61)
    decode = {"kind": "transducer", "predictor": "predict", "joiner": "join", "blank": -1, "time_axis": 1}
    decode |= {"state": {"h": "hn", "c": "cn"}, "max_symbols": 3, "frames": True, "scores": True}
    shape = {"x": [1, "T", BANDS], "h": [1, 1, 5], "c": [1, 1, 5]}
    model, reference = library(module.encode, tmp_path, shape=shape, stream="T", limit={"T": 9}, decode=decode)
    tokens, frames, scores = search(module, x[0], 3)
    assert set(np.bincount(frames)) >= {0, 1, 3}

    stream = model.stream()
    calls = [*(stream.step({"x": x[:, [at]]}) for at in range(61)), stream.flush()]
    assert all(call["tokens"].shape == (1, call["length"][0]) for call in calls)
    for got in (reference.interface.join(calls), model.run({"x": x}), reference.run_sample({"x": x})):
        assert_decoded(got, [tokens], len(tokens))
        assert got["frames"].tolist() == [frames]
        np.testing.assert_allclose(got["scores"], [scores], atol=1e-4)


def test_a_batch_with_lengths_from_three_files(files, tmp_path):
    module, folder, decode = files
    runners = library(folder / "whole.onnx", tmp_path, decode=decode | {"lengths": "out_lens"})
    x, lengths = sound(4, 30), np.array([30, 0, 1, 17])
    expected = [search(module, row[:length], 1)[0] for row, length in zip(x, lengths, strict=True)]
    assert 3 < len(expected[0]) < 27
    for runner in runners:
        assert_decoded(runner.run({"x": x, "x_lens": lengths}), expected, 30, 0)
        for length in (-1, 31):
            with pytest.raises(deploykit.DeploykitError, match="out of"):
                runner.run({"x": x, "x_lens": np.array([30, 0, 1, length])})


def test_an_encoder_with_states_of_its_own(files, tmp_path):
    module, folder, decode = files
    library(folder / "chunk.onnx", tmp_path, state={"h": "next_h"}, decode=decode | {"max_symbols": 2})
    x = sound(8, 1, 4)
    deploykit.run(tmp_path / "artifact", [{"x": x}], tmp_path / "results")
    tokens = search(module, x.reshape(-1, BANDS), 2)[0]
    assert_decoded(np.load(tmp_path / "results/000.npz"), [tokens], len(tokens))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blank": CLASSES}, "has 7 classes"),
        ({"context": 3}, "context has 3 tokens"),
        ({"feed": {"encoder": "encoder_out"}}, "Did you mean 'encoder_out'"),
        ({"time_axis": 2}, "time_axis"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(files, tmp_path, changes, message):
    _, folder, decode = files
    with pytest.raises(DeploykitError, match=message):
        deploykit.export(folder / "whole.onnx", tmp_path / "x.onnx", shape={"x": [1, 9, 4]}, decode=decode | changes)


def test_a_predictor_whose_state_was_forgotten_is_refused(tmp_path):
    decode = {"kind": "transducer", "predictor": "predict", "joiner": "join", "blank": -1, "time_axis": 1}
    with pytest.raises(DeploykitError, match="Pair each state"):
        deploykit.export(seeded(Recurrent).encode, tmp_path / "x.onnx", shape={"x": [1, 9, BANDS]}, decode=decode)
