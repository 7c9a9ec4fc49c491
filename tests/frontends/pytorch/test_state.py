"""State in attributes and buffers becomes the model's own."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import deploykit
from deploykit.graph.files import load_model
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.conv = nn.LSTM(3, 3, batch_first=True), nn.Conv1d(3, 3, 3)
        self.register_buffer("level", torch.full((3,), 0.5))
        self.hidden, self.context, self.previous, self.scores = None, torch.zeros(0), None, torch.zeros(1, 3)
        self.rate, self.calls, self.log, self.table = 0, 0, [], None

    def forward(self, x):
        self.level[:] = 0.9 * self.level + 0.1 * x.mean((0, 1))
        return x - self.level

    def from_none(self, x):
        y, self.hidden = self.lstm(x, self.hidden)
        return y

    def from_empty(self, x):
        if self.rate != 16000 or not len(self.context):
            self.context = torch.zeros(len(x), 2, 3)
        x = torch.cat([self.context, x], 1)
        self.context, self.rate = x[:, -2:], 16000
        return self.conv(x.transpose(1, 2))

    def first_call_apart(self, x):
        if self.previous is None:
            self.previous = x[:, :1]
        y, self.previous = x - self.previous, x[:, -1:]
        self.calls += 1
        return y / self.calls

    def only_for_show(self, x):
        if self.table is None or len(self.table) != x.size(1):
            self.table = torch.arange(x.size(1)).unsqueeze(1)
        self.hidden = self.lstm(x)[1]
        self.scores = self.hidden[0][0]
        self.log.append(x)
        return x * self.table

    def growing(self, x):
        self.context = torch.cat([self.context, x], 1)
        return self.context.mean(1)

    def full_from_the_start(self, x):
        self.scores = torch.cat([self.scores, x.mean(1)])[1:]
        return self.scores


def assert_streams_alike(path, method):
    calls = [{"x": np.random.default_rng(n).normal(size=(1, n, 3)).astype(np.float32)} for n in (2, 1, 5, 3)]
    for call, got in zip(calls, Reference(load_model(path)).run_stream(calls), strict=True):
        assert_allclose(got["output"], method(torch.from_numpy(call["x"])).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "states"),
    [
        ("forward", ["level"]),
        ("from_none", ["hidden_0", "hidden_1"]),
        ("from_empty", ["context", "context.case", "rate"]),
        ("first_call_apart", ["calls", "previous", "previous.case"]),
        ("only_for_show", []),
    ],
)
def test_by_its_own_name_and_from_its_own_first_value(export, name, states):
    graph = export(method := getattr(net := Keeping(), name), shape={"x": [1, "T", 3]})
    assert sorted(Metadata.of(load_model(graph.path)).state) == states
    assert net.hidden is None and net.level.tolist() == [0.5] * 3 and not net.log
    assert_streams_alike(graph.path, method)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.h = nn.GRU(3, 3, batch_first=True), torch.zeros(0)

    def forward(self, x):
        if not len(self.h):
            self.h = torch.ones(1, x.size(0), 3)
        y, self.h = self.gru(x, self.h)
        return y


@pytest.mark.slow
def test_a_torchscript_file_through_a_real_artifact(export, tmp_path):
    torch.jit.script(net := Scripted()).save(tmp_path / "net.pt")
    graph = export(tmp_path / "net.pt", shape={"x": [1, "T", 3]})
    stream = deploykit.load(deploykit.compile(graph.path, tmp_path / "artifact").artifact).stream()
    for x in torch.randn(3, 1, 2, 3):
        assert_allclose(stream.step({"x": x.numpy()})["output"], net(x).detach(), atol=1e-5)


def test_an_exported_program(export, tmp_path):
    net = Keeping()
    program = torch.export.export(
        copy.deepcopy(net), (torch.randn(1, 4, 3),), dynamic_shapes=[{1: torch.export.Dim("T")}], strict=False
    )
    torch.export.save(program, tmp_path / "net.pt2")
    assert_streams_alike(export(tmp_path / "net.pt2", shape={"x": [1, "T", 3]}).path, net)


@pytest.mark.parametrize(("name", "axis"), [("from_none", 1), ("from_empty", 2)])
def test_with_a_stream(export, name, axis):
    graph, x = export(getattr(net := Keeping(), name), shape={"x": [1, "T", 3]}, stream="T"), torch.randn(1, 7, 3)
    calls = Reference(load_model(graph.path)).run_stream([{"x": part.numpy()} for part in x.split(3, 1)])
    assert_allclose(np.concatenate([call["output"] for call in calls], axis), getattr(net, name)(x).detach(), atol=1e-5)


def test_a_state_of_no_fixed_size_is_refused_and_the_way_out_works(export, refusal):
    assert "has the dynamic dimension B. Make B a number" in refusal(Keeping().from_none, shape={"x": ["B", 2, 3]})
    assert "`context`, which changes its size" in refusal(Keeping().growing, shape={"x": [1, 2, 3]})
    assert_streams_alike(export(method := Keeping().full_from_the_start, shape={"x": [1, "T", 3]}).path, method)
