"""A list gets room only for a length that no stream can pass. The streams here aim at the longest."""

import bisect
import heapq
import itertools
import random
from collections import deque

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from deploykit.frontends.pytorch.capture.bounding.polyhedra import Hull, Linear
from deploykit.graph.files import load_model
from deploykit.graph.reference import Reference
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import names
from tests.random_modules.checking import capture

FRAME, FRAMES = {"x": [1, 4]}, {"x": [1, "T", 4]}
LEVELS = [1] * 30 + [-1] * 30 + [1, -1, 1, 1, -1, -1, -1] * 4 + list(np.linspace(2, -2, 20))
STREAM = torch.tensor(LEVELS, dtype=torch.float32)[:, None] + torch.linspace(0, 0.1, 4)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.events, self.frames, self.full = [], deque(), torch.zeros(0, 4), [0.0] * 60
        self.n, self.m, self.seconds, self.text, self.seen = 0, 0, 0.0, "", set()
        self.ring, self.marks, self.values = [0.0] * 20, [False] * 4, torch.zeros(0, 4)


class Bounded(Base):
    def two_counters_meet(self, x):
        self.items.append(x)
        self.n += 1
        if self.n % 3 == 0 and self.n % 4 == 1:
            self.items = []
        return sum(self.items, x)

    def end_of_an_endless_tensor(self, x):
        self.frames = torch.cat([self.frames, x]) if x.sum() > 0 else self.frames[:0]
        return self.frames[-3:].sum(0) + len(self.frames)

    def shift_register(self, x):
        self.full = [*self.full[1:], x.sum().item()]
        return x * self.full[45] + sum(self.full)


class Slower(Base):
    def since_the_last_flush(self, x):
        self.items.append(x)
        if self.n - self.m > 4:
            self.items, self.m = [], self.n
        self.n += 1
        return sum(self.items, x)

    def expired_by_an_index(self, x):
        self.n += 1
        if x.sum() > 0:
            self.events.append(self.n)
        while self.events and self.events[0] < self.n - 20:
            self.events.popleft()
        return x + sum(self.events)

    def keys_and_values_in_step(self, x):
        self.frames, self.values = torch.cat([self.frames, x.tanh()])[-4:], torch.cat([self.values, x])[-4:]
        return (x @ self.frames.T).softmax(-1) @ self.values

    def pairs_that_a_clock_filters(self, x):
        self.seconds += 0.1
        self.items = [(time, frame) for time, frame in [*self.items, (self.seconds, x)] if self.seconds - time < 1.0]
        return sum(frame for _, frame in self.items)

    def sliding_maximum(self, x):
        level = x.sum().item()
        while self.events and self.events[-1][1] <= level:
            self.events.pop()
        self.events.append((self.n, level))
        if self.events[0][0] <= self.n - 10:
            self.events.popleft()
        self.n += 1
        return x + self.events[0][1]

    def ring_buffer(self, x):
        self.ring[self.n] = x.sum().item()
        self.n = (self.n + 7) % 20
        return x + sum(self.ring)

    def sorted_in_place_of_a_heap(self, x):
        bisect.insort(self.items, x.sum().item())
        del self.items[3:]
        return x + self.items[-1]

    def letters_in_a_deque(self, x):
        self.events = deque([*self.events, "L" if x.sum() > 0 else "q"], maxlen=5)
        return x + self.events.count("L")

    def flags_in_place_of_a_set(self, x):
        self.marks[int(x.argmax())] = True
        return x + sum(self.marks)

    def shift_register_in_a_branch(self, x):
        self.ring = [*self.ring[1:], x.sum().item()]
        if x.sum() > 0:
            self.ring = [1.0, *self.ring[:-1]]
        return x * self.ring[15] + sum(self.ring)

    def phase_that_wraps(self, x):
        self.items.append(x)
        before, self.seconds = self.seconds, (self.seconds + 0.3) % 2.0
        if self.seconds < before:
            x, self.items = sum(self.items), []
        return x


class Chunked(Base):
    def __init__(self):
        super().__init__()
        self.recent = deque(maxlen=4)

    def end_of_a_tensor_that_a_loop_grows(self, x):
        for frame in x.unbind(1):
            self.frames = torch.cat([self.frames, frame + self.frames[-1:].sum(0) / 2])
        return self.frames[-3:].sum(0)

    def drained_into_a_deque(self, x):
        self.frames = torch.cat([self.frames, x[0]])
        while len(self.frames) >= 3:
            self.recent.append(self.frames[:3])
            self.frames = self.frames[2:]
        return sum(self.recent, torch.zeros(3, 4))

    def drained_until_a_break(self, x):
        self.frames, y = torch.cat([self.frames, x[0]]), x[0, 0]
        while True:
            if len(self.frames) < 3:
                break
            y, self.frames = y + self.frames[:3].sum(0), self.frames[3:]
        return y

    def too_short_for_a_frame(self, x):
        self.frames = torch.cat([self.frames, x[0]])
        if len(self.frames) < 6:
            return torch.zeros(1, 4)
        y = self.frames.unfold(0, 6, 2).mean(2)
        self.frames = self.frames[2 * len(y) :]
        return y

    def too_short_for_a_range(self, x):
        places = torch.arange(x.size(1) - 2) if x.size(1) > 2 else None
        return x if places is None else x[:, places]

    def blocks_of_blocks(self, x):
        y = x[:, 0]
        for frame in x.unbind(1):
            self.n += 1
            if self.n % 2 == 0:
                self.items.append(frame)
            if self.n % 10 == 0:
                y, self.items = sum(self.items), []
        return y


def assert_same(run, method, calls):
    for call, (x, got) in enumerate(zip(calls, run([{"x": x.numpy()} for x in calls]), strict=True)):
        assert_allclose(got["output"], method(x), atol=1e-4, rtol=1e-5, err_msg=f"call {call}")


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Bounded, name) for name in names(Bounded)]
    + [pytest.param(Slower, name, marks=pytest.mark.slow) for name in names(Slower)],
)
def test_no_stream_overfills_it(kind, name):
    assert_same(capture(getattr(kind(), name), FRAME), getattr(kind(), name), STREAM.split(1))


@pytest.mark.slow
@pytest.mark.parametrize("name", names(Chunked))
def test_chunks_of_any_length(name):
    chunks = STREAM[None, 20:40].split([1, 1, 13, 2, 3], 1)
    assert_same(capture(getattr(Chunked(), name), FRAMES), getattr(Chunked(), name), chunks)


@pytest.mark.slow
def test_a_long_segment_that_starts_with_what_came_before():
    class Net(Base):
        def forward(self, x):
            if self.m:
                self.items.append(x)
                self.n += 1
            else:
                self.items, self.m = [*self.items[-9:], x], 1 if x.sum() > 0 else 0
            if self.n >= 3000:
                self.items, self.n, self.m = [], 0, 0
            return sum(self.items, x)

    assert_same(capture(Net(), FRAME), Net(), STREAM[40:].split(1))


class Block(Base):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        self.items.append(x)
        self.n += 1
        if self.n >= self.size:
            x, self.items, self.n = sum(self.items), [], 0
        return x


def test_a_long_block_gets_just_its_room():
    run = capture(Block(3000), FRAME)
    assert_same(run, Block(3000), [torch.ones(1, 4)] * 3001)


@pytest.mark.slow
def test_a_counter_that_the_recipe_starts_lower(export):
    path, eager = export(Block(4), shape=FRAME, initial={"n": -9}).path, Block(4)
    eager.n = -9
    assert_same(Reference(load_model(path)).run_stream, eager, STREAM[:20].split(1))


class Endless(Base):
    """Each is named after a word of its way out."""

    def deque(self, x):
        """The counter starts over, and the list does not."""
        y = x[:, 0]
        if y.sum() > 100:
            self.n = 0
        for frame in x.unbind(1):  # here
            self.items.append(frame)
            self.n += 1
            if self.n == 5:
                y, self.items, self.n = sum(self.items), [], 0
        return y

    def last(self, x):
        """Two appends step over the length that empties it."""
        self.items += [x[:, 0]] * (2 if x.sum() > 100 else 1)
        if len(self.items) == 6:
            self.items = []
        return sum(self.items, x)  # here

    def maxlen(self, x):
        """The clock may stand still."""
        self.n += bool(x.sum() < 100)
        self.events.append(self.n)
        if self.events[0] < self.n - 5:  # here
            self.events.popleft()
        return x + len(self.events)

    def parts(self, x):
        self.text = (self.text + ("L" if x.sum() > 0 else "q"))[-5:]  # here
        return x + self.text.count("L")

    def insort(self, x):
        heapq.heappush(self.items, x.sum().item())  # here
        return x + self.items[0]

    def flags(self, x):
        self.seen.add(int(x.argmax()))  # here
        return x + len(self.seen)


@pytest.mark.parametrize(
    "word", [pytest.param(x, marks=[pytest.mark.slow] * (x in ("deque", "maxlen"))) for x in names(Endless)]
)
def test_what_some_stream_would_overfill_is_refused(refusal, word):
    said = refusal(method := getattr(Endless(), word), shape=FRAMES)
    assert place(method) in said and word in said


@pytest.mark.parametrize("seed", range(20))
def test_a_polyhedron_holds_the_points_that_its_inequalities_do(seed):
    chance, grid = random.Random(seed), list(itertools.product(range(-3, 4), repeat=3))
    margins = [Linear((chance.randint(0, 5), *(chance.randint(-2, 2) for _ in range(3)))) for _ in range(5)]
    part = Hull.of([(1, *point) for point in itertools.product((-3, 3), repeat=3)]).polyhedron.where(*margins)
    hull = Hull.of(part.cone.generators)
    for point in grid:
        assert hull.holds([(1, *point)]) == all(np.dot(x.terms, (1, *point)) >= 0 for x in margins)
