"""Streaming code as people write it, against eager PyTorch."""

import argparse
import itertools
import queue
import threading
import types
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from tests.frontends.pytorch.test_hidden_changes import is_loud
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import assert_same_stream, names
from tests.random_modules.checking import capture

FRAME = {"x": [1, 4]}
SCALERS = [lambda x, gain=gain: x * gain if x.sum() > 0 else x for gain in (2, 3)]


@dataclass(eq=False)
class Event:
    size: float = 0.0


class Ring:
    def __init__(self):
        self.items = deque(maxlen=3)

    def __iter__(self):
        return iter(self.items)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.n, self.seconds, self.last, self.items, self.window = 0, 0.0, None, [], deque(maxlen=3)
        self.ring, self.queue, self.votes = Ring(), queue.Queue(2), deque(maxlen=7)
        self.settings, self.listeners = argparse.Namespace(gain=1.0), {Event()}
        self.stop, self.module = threading.Event(), types.ModuleType("counts")
        self.register_buffer("clock", torch.zeros((), dtype=torch.float64))


class Streams(Base):
    def list_that_a_timer_empties(self, x):
        self.items.append(x)
        self.seconds += 0.02
        if self.seconds >= 0.09:
            x, self.items, self.seconds = torch.stack(self.items).mean(0), [], 0.0
        return x

    def end_of_an_endless_list(self, x):
        self.items.append(x)
        if is_loud(x):
            self.items.clear()
        return sum(self.items[-3:], x) + len(self.items)

    def tuple_and_list_that_fill(self, x):
        self.last = (*(self.last or ()), x)[-4:]
        if len(self.items) < 3:
            self.items.append(x)
        elif is_loud(x):
            self.items = []
        return sum(self.last) + sum(self.items)

    def window_with_none_in_it(self, x):
        self.window.append(None if is_loud(x) else x)
        oldest, *_ = self.window
        return x if oldest is None else oldest

    def objects_in_odd_places(self, x):
        (listener,) = self.listeners
        if x.max() > 5 and (peak := x.max().item()) < 100:
            self.settings.gain, listener.size = self.settings.gain / 2, peak
        return SCALERS[1](x) * self.settings.gain + listener.size

    def own_iterator_and_queue(self, x):
        self.ring.items.append(self.queue.get() if self.queue.full() else x * 0)
        self.queue.put(x)
        return sum(self.ring) + sum(self.ring.items * 2)

    def unpacks_none_only_at_first(self, x):
        y = x
        if x.max() > 5:
            first, second = self.last
            y = first - second
        self.last = x, x * 2
        return y

    def divisors(self, x):
        self.n += 1
        self.window.append(x.abs().sum().item())
        is_due = self.n > 5 and 12 % (self.n - 5) == 0
        return x * is_due + 17 // (self.n % 4 * 2 - 3) + bool(1 / np.max(self.window) > 9) + bin(self.n).count("1")

    def states_as_keywords(self, x):
        def block(x, total=0):
            return x + total, {"total": x + total / 2}

        self.last = {} if self.last is None else self.last
        y, self.last["block"] = block(x, **self.last.get("block", {}))
        return y

    def float64_timer(self, x):
        self.clock += 0.1
        return x + (self.clock >= 1.0) + torch.sin(self.clock + 1e6).float()


class Slower(Base):
    def ties_in_a_set(self, x):
        self.votes.append(int(x.argmax()) * 8 + int(x.argmin()) * 3 - 4)
        return x + max(set(self.votes), key=self.votes.count)

    def tally(self, x):
        self.window.append(int(x.argmax()))
        counts = Counter(self.window)
        return x + max(counts, key=counts.get)

    def writes_into_an_item(self, x):
        if is_loud(x):
            self.window.append(Event())
        elif self.window:
            self.window[-1].size += 1.0
        return x + sum(event.size for event in self.window)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Streams, name) for name in names(Streams)]
    + [pytest.param(Slower, name, marks=pytest.mark.slow) for name in names(Slower)],
)
def test_from_call_to_call(kind, name):
    with np.errstate(divide="ignore"):
        assert_same_stream(capture(getattr(kind(), name), FRAME), getattr(kind(), name))


@pytest.mark.slow
def test_float64_through_a_real_artifact(export, tmp_path):
    path = export(Streams().float64_timer, shape=FRAME).path
    library = deploykit.load(deploykit.compile(path, tmp_path / "artifact").artifact)
    assert_same_stream(lambda calls: map(library.stream().step, calls), Streams().float64_timer)


class Sequences(nn.Module):
    def _blocks(self, x, made):
        for start in range(0, x.size(1), 2):
            made[0] += 1
            yield x[:, start : start + 2].mean(1)

    def generator_that_is_left_early(self, x):
        y, made = x[:, 0], [0]
        for block in self._blocks(x, made):
            y = y + block
            if block.max() > 1:
                break
        return y + made[0]

    def items_are_made_in_turn(self, x):
        gain, y = 1.0, x[:, 0]
        for frame in (each * gain for each in x.unbind(1)):
            y, gain = y + frame, gain * 0.9
        return y + isinstance(range(x.size(1)), range)

    def mask_of_bytes(self, x):
        mask = (x > 0).byte()
        return torch.where(mask, x, 2 * x) + (3 * mask).where(x > 1, mask)

    def runs_of_equal_tokens(self, x):
        return x + sum(token for token, _ in itertools.groupby(x[0, :, :2].argmax(-1).tolist()))


@pytest.mark.filterwarnings("ignore:where received a uint8")
@pytest.mark.parametrize("name", names(Sequences))
def test_at_many_lengths(captured, name):
    captured(getattr(Sequences(), name), (1, "T", 4), [(1, length) for length in (1, 2, 3, 10, 19)])


class Refused(Base):
    def Event(self, x):
        if x.max() > 1000:  # here
            self.stop.set()
        return x * self.stop.is_set()

    def attribute(self, x):
        if x.max() > 1000:
            self.module.n = 1  # here
        return x * hasattr(self.module, "n")

    def bound(self, x):
        self.items.append(x)
        return self.items[-1] + self.items[0]  # here

    def share(self, x):
        if is_loud(x):
            self.last = {"age": 0}
            self.window.append(self.last)
        elif self.last:
            self.last["age"] += 1  # here
        return x + sum(each["age"] for each in self.window)

    def item(self, x):
        if is_loud(x):
            self.window.append([0])
            self.last = self.window[-1]
        elif self.window:
            self.window[-1][0] += 1  # here
        return x + (self.last or [0])[0]


@pytest.mark.parametrize("word", names(Refused))
def test_it_is_refused(refusal, word):
    said = refusal(method := getattr(Refused(), word), shape=FRAME)
    assert place(method) in said and word in said.replace(place(method), "")
