"""Changes that no variable's value shows, and lists whose bound is hard to see: each is exact, or is refused."""

import contextlib
import copy
import enum
import functools
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from torch import nn

from deploykit.graph.files import load_model
from deploykit.graph.reference import Reference
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import assert_same_stream, names


class Gear(enum.IntEnum):
    LOW = 0
    HIGH = 1


def is_loud(x):
    return x.abs().max() > 5


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.h, self.gear, self.step, self.count = nn.Linear(4, 4), torch.ones(1, 4), Gear.LOW, self._rest, 0
        self.items, self.ring, self.level, self.gains = [], deque(maxlen=5), 0.0, OrderedDict(a=1.0, b=2.0)
        self.cell = nn.GRUCell(4, 4)
        self.hook = self.fc.register_forward_hook(lambda module, args, y: y * 2)

    def _rest(self, x):
        self.step = self._work if is_loud(x) else self._rest
        return x

    def _work(self, x):
        self.step = self._rest
        return -x

    @functools.cached_property
    def _ramp(self):
        return torch.arange(4.0)


class Exact(Base):
    def int_enum_and_method_as_modes(self, x):
        if is_loud(x):
            self.gear = Gear.HIGH if self.gear is Gear.LOW else Gear.LOW
        return self.step(x) * (3 if self.gear is Gear.HIGH else 1)

    def attributes_that_may_be_unset(self, x):
        y = x * self._ramp
        with contextlib.suppress(AttributeError):
            y = y - self.last
        self.last = x
        if is_loud(x):
            del self.last
        return y

    def data_replaced(self, x):
        before = self.h.detach()
        self.h.data = 0.5 * self.h + x
        return self.h - before

    def last_tokens(self, x):
        if (token := int(x.argmax())) == 1 or token == 2:
            self.items.append(token)
        if len(self.items) > 3:
            self.items.pop(0)
        return x + sum(self.items)

    def filtered_timers(self, x):
        self.items = [left - 1 for left in self.items if left > 1]
        if x.abs().max() > 1 and len(self.items) < 3:
            self.items.append(5)
        return x + sum(self.items)

    def recent_events(self, x):
        self.count += 1
        if x.abs().max() > 1.5:
            self.ring.append(self.count)
        while self.ring and self.ring[0] < self.count - 4:
            self.ring.popleft()
        return x * len(self.ring)

    def large_counter(self, x):
        self.count += 2**25 + 1
        return x + (self.count / 4 - self.count // 4)

    def dropped_weights(self, x):
        weights = [nn.functional.dropout(w.clone(), training=False) for w in self.cell.parameters()]
        return torch.gru_cell(x, self.h, *weights)

    def item_replaced(self, x):
        if is_loud(x):
            self.ring.append((0, 1))
        if self.ring:
            self.ring[-1] = (self.ring[-1][0], self.ring[-1][1] + 1)
        return x + (self.ring[-1][1] if self.ring else 0)


@pytest.mark.parametrize("name", names(Exact))
def test_it_is_exact(export, name):
    net = Exact().eval()
    eager = copy.deepcopy(net)
    path = export(getattr(net, name), shape={"x": [1, 4]}).path
    assert_same_stream(Reference(load_model(path)).run_stream, getattr(eager, name))


class Refused(Base):
    def __init__(self):
        super().__init__()
        self.array = np.ones(4, np.float32)
        self.on_the_array = torch.from_numpy(self.array)

    def _tick(self):
        self.count += 1
        return self.count

    @property
    def _next(self):
        return self._tick()

    def hooks(self, x):
        if is_loud(x):  # here
            self.hook.remove()
        return self.fc(x)

    def order(self, x):
        if is_loud(x):
            self.gains.move_to_end("a")  # here
        return x * next(iter(self.gains.values()))

    def item(self, x):
        if is_loud(x):
            self.ring.append([0, 1])
        if self.ring:
            span = self.ring[-1]
            span[1] += 1  # here
        return x + (self.ring[-1][1] if self.ring else 0)

    def clone(self, x):
        before = self.level
        self.level += x.mean()  # here
        return x + (self.level - before)

    def test(self, x):
        while self._next % 3:  # here
            x = x / 2
        return x

    def ndarray(self, x):
        if is_loud(x):  # here
            self.array *= 0.5
        return x * self.on_the_array

    def rearranges(self, x):
        y = x.view(2, 2) * 2
        if is_loud(x):
            y.t_()  # here
        return y

    def copied(self, x):
        rows = [None] * x.nonzero().size(0)
        same = list(rows)
        for n in range(len(rows)):
            rows[n] = x  # here
        return x if not same or same[0] is None else -x


@pytest.mark.parametrize("word", names(Refused))
def test_it_is_refused_and_the_module_is_left_as_it_was(refusal, word):
    said = refusal(method := getattr(net := Refused(), word), shape={"x": [1, 4]})
    assert place(method) in said and word in said.replace(place(method), "")
    assert (len(net.fc._forward_hooks), list(net.gains), net.array[0], net.count) == (1, ["a", "b"], 1, 0)
