"""Python calls hashes, comparisons, iterators and handlers by itself, where no call shows in the user's code."""

import contextlib
import contextvars
import enum
import functools
import itertools
import sys
import time
from collections import deque
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from tests.frontends.pytorch.test_hidden_changes import is_loud
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import assert_same_stream, names
from tests.random_modules.checking import capture

pytestmark = pytest.mark.slow
FRAME, FRAMES = {"x": [1, 4]}, {"x": [1, "T", 4]}
Flags = enum.IntFlag("Flags", ["LOUD", "POSITIVE"])
RUN, KEY, COUNTS = contextvars.ContextVar("run", default=0), "mode %s", {"calls": 0}


@dataclass
class Pending:
    peak: int = 0
    items: list = field(default_factory=list)


@dataclass
class Stamp:
    at: float = field(default_factory=time.time)


class Clamped(list):
    def __getitem__(self, index):
        return super().__getitem__(max(0, index))


class Frames:
    def __init__(self, x):
        self.x, self.place = x, 0

    def __getitem__(self, index):
        if index >= self.x.size(1):
            raise IndexError
        return self.x[:, index]


class Framer(Frames):
    def __iter__(self):
        return self

    def __next__(self):
        if self.place >= self.x.size(1):
            raise StopIteration
        self.place += 1
        return self.x[:, self.place - 1]


@functools.singledispatch
def scaled(value):
    return value


scaled.register(float, lambda value: value * 10)


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except ValueError:
        pass


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.ring, self.pending, self.best, self.last = deque(maxlen=2), Pending(), (0.0, 0), None
        self.buffers_by_name, self.gains, self.module = (
            {"in": deque(maxlen=3)},
            Clamped([1, 2, 3]),
            sys.modules[__name__],
        )
        self.conv = nn.Conv1d(4, 4, 3)

    @property
    def _peak(self):
        return self.last.max()


class Streams(Base):
    def window_as_a_key(self, x):
        self.ring.append(int(x.argmax()))
        return x + {(0, 0): 1.0, (1, 2): 2.0, (3,): 3.0}.get(tuple(self.ring), 0.5)

    def tensor_of_a_deque(self, x):
        self.ring.append(float(x.sum()))
        return x + torch.tensor(self.ring).mean() + torch.FloatTensor(self.ring).max()

    def flags_from_a_number(self, x):
        return x * 2 if Flags.LOUD in Flags(int(is_loud(x)) + 2 * int(x.sum() > 0)) else x

    def equal_records(self, x):
        y = x + (self.pending == Pending()) + 2 * ({"items": self.pending.items} != {"items": []})
        self.pending = Pending(int(x.argmax()), [*self.pending.items, 1][-3:] if is_loud(x) else [])
        return y

    def ordered_tuples(self, x):
        if (float(x.max()), len(self.ring)) >= self.best and sys.version_info >= (3, 0):
            self.best = (float(x.max()), self.best[1] + 1)
        return x + self.best[1]

    def own_subscript(self, x):
        return x * self.gains[int(x.argmax()) - 1]

    def dispatched_by_type(self, x):
        return x + scaled(float(x.mean())) + scaled(int(x.argmax()))

    def default_argument(self, x):
        self.ring.append(x)

        def mean(total, count=len(self.ring)):  # noqa: B008
            return total / count

        return mean(sum(self.ring))

    def deque_in_a_dict(self, x):
        new = [x, x * 2]
        self.buffers_by_name["in"] += new
        return sum(self.buffers_by_name["in"])

    def attributes_that_may_fail(self, x):
        y, self.last = x + getattr(self, "_peak", 1.0), x if is_loud(x) else None
        if is_loud(x):
            self.__loudest = x
        try:
            return y + self.__loudest
        except AttributeError:
            return y

    def key_that_keeps_its_place(self, x):
        features = {}
        if is_loud(x):
            features["a"] = x
        features["b"] = x + 1
        return features.get("a", x) + next(iter(features.values()))

    def filtered_dict(self, x):
        return x + len({name: peak for name, peak in [("a", x.max()), ("b", x.min())] if peak > 0})

    def item_of_several(self, x):
        try:
            return x + (x[0] > 1).nonzero().item()
        except RuntimeError:
            return -x


@pytest.mark.parametrize("name", names(Streams))
def test_from_call_to_call(name):
    assert_same_stream(capture(getattr(Streams(), name), FRAME), getattr(Streams(), name))


class Sequences(Base):
    def own_iterator(self, x):
        return torch.stack([frame * 2 for frame in Framer(x)])

    def own_sequence(self, x):
        y = x[:, 0]
        for frame in Frames(x):
            y = y / 2 + frame
        return y

    def accumulated(self, x):
        return torch.stack(list(itertools.accumulate(x.unbind(1), lambda h, frame: h / 2 + frame)))

    def reshaped_at_other_lengths(self, x):
        return x.view(1, -1, 8).sum(1)[:, :4] if x.size(1) % 2 == 0 else x.sum(1)


@pytest.mark.parametrize("name", names(Sequences))
def test_at_many_lengths(captured, name):
    captured(getattr(Sequences(), name), (1, "T", 4), [(1, length) for length in (1, 2, 5, 6)])


class Faulty(Base):
    """The method after each follows the advice, if there is one to follow."""

    def waits_for_pytorchs_error(self, x):
        try:
            return self.conv(x.transpose(1, 2)).mean(2)  # here
        except RuntimeError:
            return x.mean(1)

    def tests_the_size(self, x):
        return self.conv(x.transpose(1, 2)).mean(2) if x.size(1) >= 3 else x.mean(1)

    def raises_inside_a_manager(self, x):
        with forgiving():
            if x.sum() > 0:
                raise ValueError  # here
            x = -x
        return x * 2

    def catches_it_itself(self, x):
        try:
            if x.sum() > 0:
                raise ValueError
            x = -x
        except ValueError:
            pass
        return x

    def sets_a_key_again(self, x):
        features = {"a": x} if x.sum() > 0 else {}
        features["b"], features["a"] = x + 1, x * 2
        return torch.cat(list(features.values()))  # here

    def has_all_keys(self, x):
        features = {"a": x if x.sum() > 0 else None}
        features["b"], features["a"] = x + 1, x * 2
        return torch.cat(list(features.values()))

    def formats_a_key(self, x):
        return x * {"mode 1": 2}.get(KEY % int(x.argmax()), 1)  # here

    def takes_the_value(self, x):
        return x * {1: 2}.get(int(x.argmax()), 1)

    def reads_the_hour(self, x):
        return x / 2 if time.localtime().tm_hour > 24 else x  # here

    def reads_a_clock_by_default(self, x):
        return x / 2 if Stamp().at < 0 else x  # here

    def counts_in_a_module(self, x):
        if x.max() > 1000:
            self.module.COUNTS["calls"] += 1  # here
        return x * self.module.COUNTS["calls"]


@pytest.mark.parametrize(
    ("faulty", "advice", "mended"),
    [
        ("waits_for_pytorchs_error", "Test the size", "tests_the_size"),
        ("raises_inside_a_manager", "`try` and `except`", "catches_it_itself"),
        ("sets_a_key_again", "all its keys", "has_all_keys"),
        ("formats_a_key", "the value itself", "takes_the_value"),
        ("reads_the_hour", "from a clock", None),
        ("reads_a_clock_by_default", "from a clock", None),
        ("counts_in_a_module", "an attribute of the model", None),
    ],
)
def test_the_line_and_the_way_out(refusal, captured, faulty, advice, mended):
    said = refusal(method := getattr(Faulty(), faulty), shape=FRAMES)
    assert place(method) in said and advice in said
    if mended:
        captured(getattr(Faulty(), mended))


def test_a_context_variable_is_no_constant(refusal):
    class Net(nn.Module):
        def forward(self, x):
            RUN.set(RUN.get() + 1)
            return x * 2 if RUN.get() > 10**6 else x

    assert "`RUN`, a ContextVar that changes" in refusal(Net(), shape=FRAME)
