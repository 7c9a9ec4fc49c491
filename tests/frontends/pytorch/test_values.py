"""Each kind of Python value that may differ between branches, iterations and calls, against eager PyTorch."""

import copy
import enum
import logging
import statistics
import time
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import deploykit
from deploykit.graph.files import load_model
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference

LEVELS = [1] * 4 + [0] * 14 + [9, 1, 9, 9] + [1] * 20 + [0] * 3 + [9] + [1] * 10
CALLS = 0


class Phase(enum.Enum):
    IDLE = 0
    BUSY = 1


@dataclass(slots=True)
class Tracker:
    level: float = 0.0
    last: torch.Tensor | None = None

    @property
    def is_ready(self):
        return self.last is not None


def counting():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def checked(x):
    if x.abs().max() > 5:
        raise OverflowError(f"{x.abs().max():.1f} is too loud")
    return x


class Streams(nn.Module):
    """Each method takes one frame, and is named after what it keeps."""

    on_the_class = 0

    def __init__(self):
        super().__init__()
        self.cell, self.fc, self.gru = nn.GRUCell(4, 4), nn.Linear(12, 4), nn.GRU(4, 4)
        self.h, self.count, self.seconds, self.mode, self.phase = None, 0, 0.0, "quiet", Phase.IDLE
        self.ring, self.items, self.frames, self.table = deque(maxlen=3), [], torch.zeros(0, 4), {}
        self.slots, self.tracker, self.tick = [torch.zeros(1, 4)] * 3, Tracker(), counting()
        self.counts, self.best = defaultdict(int), -float("inf")

    def hangover(self, x):
        if x.abs().mean() > 0.05:
            self.count = 8
        elif self.count > 0:
            self.count -= 1
        return x + self.count

    def timer(self, x):
        for _ in range(2):
            self.seconds += 0.05
        if self.seconds >= 1.0:
            self.seconds, self.h = 0.0, None
        self.h = self.cell(x, self.h)
        return self.h

    def modes(self, x):
        gain = {"quiet": 1, "loud": 0.5, "after": -1}[self.mode] + self.phase.value
        match self.mode:
            case "loud":
                self.mode, self.phase = "after", Phase.BUSY
            case _ if x.abs().max() > 5:
                self.mode = "loud"
            case "after":
                self.mode, self.phase = "quiet", Phase.IDLE
        return x * gain

    def full_deque(self, x):
        self.ring.append(x)
        if len(self.ring) < self.ring.maxlen:
            return torch.zeros(1, 4)
        return self.fc(torch.cat(list(self.ring), 1))

    def block_by_a_counter(self, x):
        self.items.append(x)
        self.count += 1
        if self.count % 5 == 0:
            x, self.items = self.gru(torch.cat(self.items))[1], []
        return x

    def tensor_window(self, x):
        self.frames = torch.cat([self.frames, x])[-4:]
        return self.frames.mean(0)

    def levels(self, x):
        self.items.append(x.abs().mean().item())
        while len(self.items) > 4:
            self.items.pop(0)
        loud = sum(level > 0.5 for level in self.items)
        return x * loud + float(np.mean(self.items)) + statistics.median(self.items)

    def list_as_a_ring(self, x):
        self.slots[self.count % 3] = x
        self.count += 1
        return self.slots[0] - self.slots[2]

    def dicts(self, x):
        self.counts["loud" if x.abs().max() > 5 else "other"] += 1
        if "h" not in self.table:
            self.table["h"] = x
        self.table["h"] = y = self.cell(x, self.table["h"])
        return y / (1 + self.counts["loud"])

    def record_with_a_property(self, x):
        y = x - self.tracker.last if self.tracker.is_ready else x
        self.tracker.last, self.tracker.level = None if x.abs().max() > 5 else x, 0.5 * self.tracker.level + 1
        return y * self.tracker.level

    def outside_the_module(self, x):
        global CALLS
        CALLS += 1
        Streams.on_the_class += 2
        return x * (CALLS % 3) + Streams.on_the_class % 5 + self.tick()

    def made_on_first_use(self, x):
        if not hasattr(self, "previous"):
            self.previous = x
        y, self.previous, self.best = x - self.previous, x, max(self.best, x.sum().item())
        return y + self.best

    def caught_from_a_callee(self, x):
        try:
            self.h = self.cell(checked(x), self.h)
            self.count += 1
        except OverflowError:
            self.h = None
            return -x
        finally:
            self.seconds += 1
        return self.h * self.count / self.seconds


def names(kind):
    return [name for name, member in vars(kind).items() if callable(member) and not name.startswith("_")]


@pytest.fixture
def fresh(monkeypatch):
    """Gives a module again and again, with the class and the globals as they began."""
    torch.manual_seed(0)
    first = Streams().eval()

    def fresh():
        monkeypatch.setattr(Streams, "on_the_class", 0)
        monkeypatch.setitem(globals(), "CALLS", 0)
        (net := copy.deepcopy(first)).tick = counting()
        return net

    return fresh


def assert_same_stream(run_stream, method):
    frames = np.float32(np.random.default_rng(0).normal(size=(len(LEVELS), 1, 4)) * np.reshape(LEVELS, (-1, 1, 1)))
    for call, (x, got) in enumerate(zip(frames, run_stream([{"x": x} for x in frames]), strict=True)):
        assert_allclose(
            got["output"], method(torch.from_numpy(x)).detach(), atol=2e-5, rtol=1e-4, err_msg=f"call {call}"
        )


@pytest.mark.parametrize("name", names(Streams))
def test_from_call_to_call(export, fresh, name):
    path = export(getattr(net := fresh(), name), shape={"x": [1, 4]}).path
    assert (net.count, net.items, net.h, CALLS, net.tick()) == (0, [], None, 0, 1)
    assert_same_stream(Reference(load_model(path)).run_stream, getattr(fresh(), name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timer", "modes", "full_deque", "block_by_a_counter", "levels", "made_on_first_use"])
def test_through_a_real_artifact(export, fresh, tmp_path, name):
    path = export(getattr(fresh(), name), shape={"x": [1, 4]}).path
    library = deploykit.load(deploykit.compile(path, tmp_path / "artifact").artifact)
    assert_same_stream(lambda calls: map(library.stream().step, calls), getattr(fresh(), name))


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 4)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1)

    def returns_from_a_loop(self, x):
        for t in range(x.size(1)):
            if x[0, t, 0] > 0.5:
                return x[:, t]
        return -x[:, -1]

    def loop_with_else(self, x):
        for frame in x.unbind(1):
            if frame.sum() > 2:
                break
        else:
            return frame * 0
        return frame

    def flag_of_an_empty_loop(self, x):
        h, padded = None, "no"
        for _ in range(x.size(1), 3):
            h, padded = self.cell(x[:, 0], h), "yes"
        return x[:, 0] if h is None else h * len(padded)

    def tensors_as_sizes(self, x):
        longest = ((x[:, :, 0] > 0).sum(1) + 1).max()
        steps = torch.arange(longest, device=x.device)
        return x[:, :1].expand(-1, longest, -1) * steps[:, None] + torch.full((1, longest, 4), x.max())

    def causal_transformer(self, x):
        return self.encoder(x, nn.Transformer.generate_square_subsequent_mask(x.size(1))) / x.shape.numel()

    def decodes_up_to_a_length(self, x):
        ys = x[:, :1]
        while True:
            ys = torch.cat([ys, self.cell(ys.mean(1)).unsqueeze(1)], 1)
            if x.sum() > ys.sum() + 1 or ys.size(1) >= 12:
                break
        return ys

    def reads_back(self, x):
        ys = [x[:, 0]]
        for t in range(x.size(1)):
            ys.append(ys[t // 2] + x[:, t])
        return ys[-1]

    def counts_its_hits(self, x):
        h, hits = torch.zeros(len(x), 4), []
        for frame in x.unbind(1):
            h = self.cell(frame, h) * (1 + len(hits))
            if frame[0, 0] > 0:
                hits.append(h)
        return torch.stack(hits).mean(0) if hits else h

    def closure_by_a_branch(self, x):
        def scaler(k):
            return lambda v: v * k

        return (scaler(0.5) if x.size(1) > 5 else scaler(2.0))(x)

    def one_of_two_lists(self, x):
        ups, downs = [x[:, 0]], [x[:, 0]]
        (ups if x.sum() > 0 else downs).append(x[:, -1])
        return sum(ups) - 2 * sum(downs)

    def values_of_and_and_or(self, x):
        count = int((x[0, :, 0] > 0).sum())
        return x * (count and 0.5) + (count or 7)

    def size_through_numpy(self, x):
        return x / np.clip(x.size(1), 2, 5)

    def window_in_a_loop(self, x):
        recent, ys = deque(maxlen=3), []
        for frame in x.unbind(1):
            recent.append(frame)
            ys.append(sum(recent) / len(recent))
        return torch.stack(ys, 1)

    def none_is_no_zeros(self, x):
        states = [None] * 10
        for n in range(10):
            states[n] = x if states[n] is None else -x
        return sum(states)

    def only_for_people(self, x):
        start = time.perf_counter()
        logging.getLogger("model").debug(f"{x.shape} sums to {x.sum().item():.2f}")
        self.latency = time.perf_counter() - start
        return x + 1


@pytest.mark.parametrize("name", names(Sequences))
def test_through_branches_and_loops(captured, name):
    captured(getattr(Sequences(), name), sizes=((1, 1), (3, 2), (1, 3), (2, 6), (2, 13)))


class Scratch(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.window, self.seen, self.level = nn.Linear(4, 4), None, 0, torch.zeros(0)
        self.register_buffer("work", torch.zeros(4))

    def forward(self, x):
        self.level = torch.zeros_like(self.level)
        if self.level.shape != x[:, 0].shape:
            self.level = torch.zeros_like(x[:, 0])
        if self.window is None:
            self.window = torch.hann_window(4)
        self.fc.weight.data.clamp_(-0.2, 0.2)
        self.work.copy_(x[0, 0])
        self.seen += len(x)
        for frame in x.unbind(1):
            self.level = 0.9 * self.level + self.fc(frame)
        return self.level * self.window + self.work


def test_what_each_call_writes_before_it_reads_is_no_state(export):
    graph, x = export(net := Scratch(), shape={"x": ["B", "T", 4]}), torch.randn(3, 5, 4)
    assert not Metadata.of(load_model(graph.path)).state
    assert_allclose(graph.run({"x": x})["output"], net(x).detach(), atol=1e-5)


class Checking(nn.Module):
    def forward(self, x):
        assert x.size(1) % 2 == 0, "pairs"
        for frame in x.unbind(1):
            checked(frame)
        return x * 2


def test_the_models_own_checks_give_an_error_status(export, tmp_path):
    path = export(Checking(), shape={"x": [1, "T", 4]}).path
    library, x = deploykit.load(deploykit.compile(path, tmp_path / "artifact").artifact), np.ones((1, 6, 4), np.float32)
    assert_allclose(library.run({"x": x})["output"], x * 2)
    for bad in (x[:, :5], x * np.float32([1, 1, 1, 9, 1, 1])[:, None]):
        with pytest.raises(deploykit.DeploykitError, match="the model's own checks"):
            library.run({"x": bad})


def test_a_first_value_from_the_recipe(export, fresh):
    class Net(Streams):
        def forward(self, x):
            self.h = self.cell(x, self.h)
            return self.h

    path = export(net := Net(), shape={"x": [1, 4]}, initial={"h": 0.5}).path
    net.h = torch.full((1, 4), 0.5)
    assert_same_stream(Reference(load_model(path)).run_stream, net)
