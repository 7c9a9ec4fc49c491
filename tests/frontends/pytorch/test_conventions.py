"""What a method's signature leaves open: which result is which state, how a state starts, and what parts share."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import deploykit
from deploykit.errors import DeploykitError
from deploykit.graph.reference import Reference

X = torch.tensor(np.random.default_rng(0).normal(size=(6, 1, 4)), dtype=torch.float32)
ONE_STATE = {"shape": {"x": [1, 4], "h": [1, 4]}, "state": {"h": "hn"}}
TWO_STATES = {"shape": {"x": [1, 4], "h": [1, 4], "c": [1, 4]}, "state": {"h": "hn", "c": "cn"}}
GREEDY = {"token": "token", "logits": "y", "start": 0, "end": 1, "max_length": 6, "state": {"h": "hn"}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.lstm, self.gru = nn.GRUCell(4, 4), nn.LSTMCell(4, 4), nn.GRU(4, 4)
        self.embed, self.out, self.h0 = nn.Embedding(4, 4), nn.Linear(4, 4), nn.Parameter(torch.ones(1, 4))
        self.context = None
        self.requires_grad_(False).eval()

    def state_first(self, x, h=None):
        h_new = self.cell(x, h)
        return h_new, self.out(h_new)

    def swapped(self, x, h, c):
        h, c = self.lstm(x, (h, c))
        return self.out(h), c, h

    def in_place(self, x, h):
        return self.out(h.copy_(self.cell(x, h)))

    def delaying(self, x, h, c):
        return self.out(x + h + 2 * c), x, h

    def label(self, x, h):
        h = self.cell(x, h)
        return self.out(h).argmax().item(), h

    def with_level(self, x):
        return {"y": self.out(x), "level": float(x.max())}

    def learned(self, x, h=None):
        h = self.cell(x, self.h0 if h is None else h)
        return self.out(h), h

    def loud_start(self, x, h=None):
        return self.learned(x, torch.where(x.abs() > 9, x, 0.0) if h is None else h)

    def own_zeros(self, x, h=None):
        return self.learned(x, x.new_zeros(len(x), 4) if h is None else h)

    def layer(self, x, h=None):
        assert x.max() < 1000
        y, h = self.gru(x, h)
        return self.out(y), h

    def encode(self, x):
        memory = self.gru(x)[0]
        if x.max() > 50:
            self.context = memory.mean(0, keepdim=True)
        return {"memory": memory[::700], "hn": memory[-1:], "start": self.h0}

    def step_in_context(self, token, h):
        return self.learned(self.embed(token), h if self.context is None else h + self.context)

    def step_with_memory(self, token, memory, h=None):
        self.context = memory.sum(0)
        return self.learned(self.embed(token) + self.context, h)


@pytest.fixture
def export(tmp_path):
    return lambda method, **recipe: deploykit.export(method, tmp_path / "m.onnx", **recipe)


def assert_streams_as(exported, step, first=None, frames=X):
    state, got = first, Reference(ir.load(exported.path)).run_stream([{"x": x.numpy()} for x in frames])
    for x, results in zip(frames, got, strict=True):
        y, state = step(x, state)
        np.testing.assert_allclose(*results.values(), y, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "recipe", "message"),
    [
        ("state_first", ONE_STATE, "returns `h_new` as result 1"),
        ("swapped", TWO_STATES, "returns `h` as result 3"),
        ("in_place", ONE_STATE, "writes into its argument 'h'"),
        ("label", ONE_STATE, "leaves out result_0"),
        ("learned", ONE_STATE, "starts otherwise when `h` is None"),
    ],
)
def test_code_that_contradicts_a_convention_is_refused(export, method, recipe, message):
    with pytest.raises(DeploykitError, match=message):
        export(getattr(Net(), method), **recipe)


def test_the_recipe_settles_it(export):
    net = Net()
    assert_streams_as(export(net.state_first, outputs=["hn", "y"], **ONE_STATE), lambda *x: net.state_first(*x)[::-1])
    assert_streams_as(export(net.learned, initial={"h": "h0"}, **ONE_STATE), net.learned)


def test_a_state_may_pass_on_to_the_next(export):
    def step(x, state):
        y, *state = net.delaying(x, *state)
        return y, state

    net = Net()
    assert_streams_as(export(net.delaying, **TWO_STATES), step, [0, 0])


def test_a_result_that_is_no_tensor_is_named(export):
    assert "leaves out result.level" in export(Net().with_level, shape={"x": [1, 4]}).notes[0]


@pytest.mark.parametrize("method", ["loud_start", "own_zeros", "layer", "state_first"])
def test_a_recorded_stream_starts_as_the_code_does_on_any_input(export, tmp_path, method):
    bound, order = getattr(Net(), method), -1 if method == "state_first" else 1
    with deploykit.record(bound, tmp_path / "calls"):
        for stream in X.split(3):
            h = None
            for x in stream:
                _, h = getattr(bound.__self__, method)(x, h)[::order]
    exported = export(bound, data={"calibration": tmp_path / "calls"})
    assert any("`started`" in note for note in exported.notes) == (method == "loud_start")
    assert_streams_as(exported, lambda *x: bound(*x)[::order], frames=20 * X)


@pytest.mark.slow
def test_a_step_gets_nothing_from_the_encoder_but_what_is_fed(export):
    with pytest.raises(DeploykitError, match="reads `context`, which `encode` writes"):
        export(Net().encode, shape={"x": ["T", 4]}, decode=GREEDY | {"step": "step_in_context", "feed": {"h": "hn"}})
    decode = GREEDY | {"step": "step_with_memory", "feed": {"memory": "memory"}}
    with pytest.raises(DeploykitError, match="Let the encoder give it"):
        export(Net().encode, shape={"x": ["T", 4], "h": [1, 4]}, decode=decode)


@pytest.mark.slow
def test_a_step_takes_a_length_that_only_long_inputs_change(export):
    net, x = Net(), X.repeat(250, 1, 1)[:, 0]
    decode = GREEDY | {"step": "step_with_memory", "feed": {"h": "start", "memory": "memory"}, "scores": True, "end": 3}
    got = Reference(ir.load(export(net.encode, shape={"x": ["T", 4]}, decode=decode).path)).run({"x": x.numpy()})
    y = net.step_with_memory(torch.tensor([0]), net.encode(x)["memory"])[0].log_softmax(1)
    np.testing.assert_allclose([got["tokens"][0, 0], got["scores"][0, 0]], [y.argmax(), y.max()], atol=1e-5)
