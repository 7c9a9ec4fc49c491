"""`record` finds a state wherever the module keeps it, and where each stream starts."""

import queue
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import deploykit
from tests.commands.test_record_calls import Net, X, assert_gives, exported


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Tally:
    def __init__(self, inner):
        self.inner = inner


class Leaky(nn.Module):
    def forward(self, x):
        self.level = self.level / 2 + x
        return self.level


class Scattered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.peak = [Leaky()], nn.Parameter(torch.zeros(()), requires_grad=False)

    def reset(self):
        self.tally, self.delay, self.step = Tally(Tally(SimpleNamespace(count=0))), queue.Queue(2), self.first
        self.layers[0].level, self.peak.data = torch.zeros(1, 5, 2), torch.zeros(())

    def first(self, x):
        self.step = self.later
        return -x

    def later(self, x):
        return x

    def forward(self, x):
        self.tally.inner.inner.count += 1
        self.peak.data = torch.maximum(self.peak, x.max())
        y = self.delay.get() if self.delay.full() else 0
        self.delay.put(x)
        return self.layers[0](self.step(x) + y) * self.tally.inner.inner.count + self.peak


def test_streams_are_found_wherever_the_module_keeps_its_state():
    net, expected = Scattered(), []
    with deploykit.record(net):
        for stream in (X[:3], X[3:] / 9):
            net.reset()
            expected.append(torch.stack([net(x) for x in stream]))
    assert_gives(expected, net)


KEPT, CALLS = {"level": 0}, 0


def smoothed(x):
    KEPT["level"] = KEPT["level"] / 2 + x
    return KEPT["level"]


class Peak:
    def __call__(self, x):
        global CALLS
        CALLS += 1
        self.peak = torch.maximum(self.peak, x)
        return self.peak * CALLS


class Outside(nn.Module):
    """Each method keeps its state in one kind of place that is no plain attribute of the user's layers."""

    calls = 0

    def __init__(self):
        super().__init__()
        total, self.holder, self.shared = 0, Peak(), {"sum": torch.zeros(1, 5, 2)}
        self.also = self.shared

        def summed(x, keep=1):
            nonlocal total
            total = total * keep + x
            return total

        self.summed = summed
        self.plain, self.hooked, cache = nn.Identity(), nn.Identity(), {}
        self.hooked.register_forward_hook(lambda layer, _, y: cache.update(y=cache.get("y", 0) + y) or cache["y"])
        self.hooked.register_forward_hook(lambda layer, _, y: y.tanh())
        self.forget = cache.clear

    def reset(self):
        global CALLS
        CALLS = KEPT["level"] = Outside.calls = 0
        self.holder.peak = self.summed(torch.zeros(1, 5, 2), 0).clone()
        self.shared["sum"].zero_()
        self.shared["count"] = 0
        self.plain.total = self.total_0 = torch.zeros(1, 5, 2)
        self.ring, self.place = [0.0] * 300, 0
        self.forget()

    def in_a_global(self, x):
        return smoothed(x)

    def in_a_class(self, x):
        Outside.calls += 1
        return x * Outside.calls

    def in_a_closure(self, x):
        return self.summed(x)

    def in_a_callable(self, x):
        return self.holder(x)

    def under_two_names(self, x):
        self.shared["count"] += 1
        self.shared["sum"] += x
        return self.also["sum"] / self.also["count"]

    def on_a_layer_of_pytorch(self, x):
        self.plain.total = self.plain.total + x
        return self.plain.total

    def in_a_hook(self, x):
        return self.hooked(x)

    def under_a_computed_name(self, x, layer=0):
        setattr(self, f"total_{layer}", getattr(self, f"total_{layer}") + x)
        return getattr(self, f"total_{layer}")

    def in_a_long_ring(self, x):
        self.ring[self.place], self.place = x.sum().item(), (self.place + 1) % 300
        return x + self.ring[2]


OUTSIDE = ["in_a_global", "in_a_class", "in_a_closure", "in_a_callable", "under_two_names", "on_a_layer_of_pytorch"]
OUTSIDE += ["in_a_hook", "under_a_computed_name", pytest.param("in_a_long_ring", marks=pytest.mark.slow)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OUTSIDE)
def test_streams_start_from_the_reset_of_a_state_outside_the_layers(name, mode):
    net, expected = Outside(), []
    with mode(), deploykit.record(method := getattr(net, name)):
        for stream in (X[:3], X[3:] / 9):
            net.reset()
            expected.append(torch.stack([getattr(net, name)(x) for x in stream]))
    left = CALLS, KEPT["level"], Outside.calls, net.shared["count"], net.shared["sum"].tolist()
    assert_gives(expected, method)
    assert left == (CALLS, KEPT["level"], Outside.calls, net.shared["count"], net.shared["sum"].tolist())


class InAWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.peak = nn.Parameter(torch.zeros(1, 5, 2))

    def forward(self, x):
        self.peak.data = torch.where(x > 9, x, self.peak.data)
        return x + self.peak


@pytest.mark.slow
@pytest.mark.parametrize("gain", [1, 99])
def test_a_state_that_changed_unseen_does_not_pass_for_the_recorded_model(gain):
    with torch.no_grad(), deploykit.record(net := InAWeight()):
        for x in X:
            net(x * gain)
    notes = " ".join(exported(net).notes)
    assert "keeps a state" in notes and ("`record` saw no state change" in notes) == (gain > 1)


class FromZeros(Net):
    def forward(self, x, h=None):
        return self.gru(x, h)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "frames", "keys", "compared"), [(3, "T", {}, 6), (3, 5, {}, 6), (1, 1, {}, 0), (3, 5, {"loop": "N"}, 0)]
)
def test_whole_sequences_may_be_recorded_for_a_model_with_state(rows, frames, keys, compared):
    with torch.no_grad(), deploykit.record(net := FromZeros().eval()):
        for x in X.reshape(-1, rows, 5, 2):
            net(x)
    shape = {"x": [1, frames, 2], "h": [1, 1, 8]}
    keys = {"outputs": ["y", "hn"], "state": {"h": "hn"}, "shape": shape, **keys}
    assert not any("was recorded" in note for note in exported(net, **keys).notes)
    if compared:
        assert_gives(net(X[:, 0])[0], net, **keys)
