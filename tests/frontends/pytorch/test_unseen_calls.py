"""Hooks, properties, patterns and libraries look at a value where no line of the user's does."""

import copy
import dataclasses
import enum
import functools
import logging
import math
import random
import time
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tests.frontends.pytorch.test_hidden_changes import is_loud
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import assert_same_stream, names
from tests.random_modules.checking import capture

pytestmark = pytest.mark.slow
FRAME, IDLE, BUSY = {"x": [1, 4]}, (0, 0.5), (1, 2.0)
Level = enum.IntEnum("Level", ["LOW", "HIGH"])


@dataclasses.dataclass
class Memory:
    h: torch.Tensor | None = None
    age: int = 0


@dataclasses.dataclass(order=True)
class Guess:
    score: float
    place: int


class Reading:
    def __init__(self, value):
        self.value = value if isinstance(value, float) else 0.0


class Base(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.clipped, self.scaled = nn.GRUCell(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.clipped.register_forward_hook(lambda module, args, y: y.sign() if is_loud(y) else None)
        self.scaled.register_forward_pre_hook(lambda module, args: args[0] / 4 if is_loud(args[0]) else None)
        self.register_buffer("h", None)
        self.memory, self.window, self.best, self.late = Memory(), deque(maxlen=3), Guess(0.0, 0), 0
        self.votes, self.last = Counter(loud=0, quiet=0), Reading(0.0)
        self.peak = self.last

    def forward(self, x):
        return self.cell(x)

    @property
    def doubled(self):
        return self.level * 2

    def logarithms(self, x):
        assert x.max() < 2
        for value in x[0].tolist():
            try:
                yield math.log(value)
            except ValueError:
                yield -1.0


class Streams(Base):
    def hooks_that_may_return_none(self, x):
        return self.clipped(x) + self.scaled(x)

    def a_constructor_asks_for_a_type(self, x):
        return x + Reading(x.sum().item()).value

    def a_buffer_that_may_be_none(self, x):
        self.to(x.device).float()
        count, h = len(list(self.buffers())), self.cell(x, self.h)
        self.h = h if is_loud(x) else None
        return h + count

    def a_library_maps_a_tree(self, x):
        a, b = tree_map_only(torch.Tensor, torch.tanh, [self.h, {"key": self.h}])
        self.h = x if is_loud(x) else None
        return x if a is None else a + b["key"]

    def deep_copies(self, x):
        memory, fields = copy.deepcopy(self.memory), dataclasses.asdict(self.memory)
        memory.h, memory.age = self.cell(x, fields["h"]).detach(), memory.age + 1
        self.memory = memory if is_loud(x) else Memory()
        return memory.h * memory.age

    def patterns(self, x):
        match {"level": Level.HIGH if is_loud(x) else Level.LOW, "memory": self.memory}:
            case {"memory": Memory(h=None)}:
                y = x
            case {"level": Level.LOW, "memory": Memory(torch.Tensor() as h, int(age))} if age > 1:
                y = h * age
            case _:
                y = -x
        self.memory = Memory(x, self.memory.age + 1) if is_loud(x) else Memory()
        return y

    def errors_of_a_generator(self, x):
        try:
            return x + sum(self.logarithms(x))
        except AssertionError:
            return x * 0

    def attributes_that_may_be_unset(self, x):
        y = x + (self.doubled if hasattr(self, "doubled") else 5)
        try:
            if is_loud(x):
                self.level += 1.5
            else:
                del self.level
        except AttributeError:
            self.level = 10.0
        return y

    def keys_that_may_be_unset(self, x):
        table, keys = {"a": 1}, []
        if is_loud(x):
            table["b"] = 2
        keys.extend(table)
        try:
            y = x * ({"a": 1.0}["b"] if x.sum() > 0 else 2)
        except KeyError:
            y = -x
        return y + len(keys) + len(list(zip({"p": 1, "q": 2}, table, strict=False)))

    def a_window_that_is_full_or_empty(self, x):
        try:
            highest = np.max(self.window)
            self.window.insert(0, x.sum().item())
        except ValueError:
            highest = 4.0
            self.window.append(1.0)
        except IndexError:
            self.window.clear()
        return x + highest

    def the_class_of_a_choice(self, x):
        return x + ((self.last if is_loud(x) else self.best).__class__ is Guess)

    def tuples_and_records_in_order(self, x):
        guess, pair = Guess(x.sum().item(), int(x.argmax())), (int(x.argmin()), x.max().item())
        if guess > self.best:
            self.best = guess
        ranked = sorted([(round(value), -n) for n, value in enumerate(x[0].tolist())], reverse=True)
        return x + self.best.place + 2 * (pair < BUSY) + 4 * ranked[1][1]

    def the_commonest(self, x):
        self.votes["loud" if is_loud(x) else "quiet"] += 1
        return x + (self.votes.most_common(1)[0][0] == "loud")

    def numbered_members(self, x):
        self.window.append(Level.HIGH if is_loud(x) else Level.LOW)
        return x + self.window.count(Level.HIGH) + 2 * sum(self.window) + 8 * (self.window[0] is Level.LOW)

    def a_warning_of_a_slow_call(self, x):
        start = time.perf_counter()
        y = super().forward(x) if is_loud(x) else x
        if time.perf_counter() - start > 0.01:
            logging.warning("late")
            self.late += 1
        return y

    def a_seeded_generator(self, x):
        return x + np.random.default_rng(0).normal()


@pytest.mark.parametrize("name", names(Streams))
def test_from_call_to_call(name):
    assert_same_stream(capture(getattr(Streams(), name), FRAME), getattr(Streams(), name))


class Faulty(Base):
    def one_tuple(self, x):
        mode = BUSY if is_loud(x) else IDLE
        return x + (mode is BUSY)  # here

    def one_object(self, x):
        y = x + (self.last == self.peak)  # here
        self.last = Reading(x.sum().item())
        self.peak = self.last if self.last.value > self.peak.value else self.peak
        return y

    def keeps_a_flag(self, x):
        mode = BUSY if (is_busy := is_loud(x)) else IDLE
        return x * mode[1] + is_busy

    def falls_back_on_its_class(self, x):
        self.gain = 2.0
        if is_loud(x):
            del self.gain  # here
        return x * self.gain

    def takes_the_classs_value(self, x):
        self.gain = type(self).gain if is_loud(x) else 2.0
        return x * self.gain

    def shuffles(self, x):
        random.shuffle(order := [0, 1, 2, 3])  # here
        return x[:, order]

    def makes_a_generator(self, x):
        return x + np.random.default_rng().normal()  # here

    def has_a_deadline(self, x):
        return x if time.time() < 0 else x / 2  # here

    @functools.singledispatchmethod
    def widened(self, value):
        return value

    def dispatches(self, x):
        return x + self.widened(x.sum().item())  # here


@pytest.mark.parametrize(
    ("faulty", "advice", "mended"),
    [
        ("one_tuple", "Keep a flag", "keeps_a_flag"),
        ("one_object", "Keep a flag", None),
        ("falls_back_on_its_class", "the class's value", "takes_the_classs_value"),
        ("shuffles", "at random", None),
        ("makes_a_generator", "at random", None),
        ("has_a_deadline", "from a clock", None),
        ("dispatches", "`isinstance`", None),
    ],
)
def test_the_line_and_the_way_out(refusal, faulty, advice, mended):
    said = refusal(method := getattr(Faulty(), faulty), shape=FRAME)
    assert place(method) in said and advice in said
    if mended:
        assert_same_stream(capture(getattr(Faulty(), mended), FRAME), getattr(Faulty(), mended))
