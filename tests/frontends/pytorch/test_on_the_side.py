"""What streaming code does beside its tensors: a little numpy, timing, messages and copies of its state."""

import copy
import dataclasses
import enum
import functools
import heapq
import io
import json
import logging
import math
import random
import sys
import time
from collections import deque
from datetime import UTC, datetime

import numpy as np
import pytest
import torch
from torch import nn

from tests.frontends.pytorch.test_hidden_changes import is_loud
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import assert_same_stream, names
from tests.random_modules.checking import capture

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
FRAME, LOG = {"x": [1, 4]}, logging.getLogger(__name__)
Side = enum.Enum("Side", ["A", "B", "C", "D"], start=0)


@dataclasses.dataclass
class Status:
    top: Side = Side.A
    bottom: Side = Side.A
    least: Side = Side.A
    frame: torch.Tensor | None = None
    pair: list | None = None


@functools.total_ordering
@dataclasses.dataclass
class Score:
    value: float

    def __lt__(self, other):
        return self.value < other.value


@dataclasses.dataclass
class Recent:
    scores: list

    def __str__(self):
        return f"{len(self.scores)} scores"


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.window, self.delays, self.status = deque(maxlen=4), deque(maxlen=4), Status()
        self.mean, self.spread, self.step = np.zeros(4), np.eye(4), np.eye(4) / 2
        self.start, self.delay, self.is_on = None, None, np.False_
        self.best, self.last, self.now = sys.maxsize, -sys.maxsize, 0
        self.register_buffer("previous", None)
        self.tracks, self.history = [{"score": 0.0, "age": 0, "seen": 0.0} for _ in range(2)], Recent([])

    def recent(self, x):
        self.window.append(x[0, 0].item())
        return list(self.window)


class Streams(Base):
    def items_are_pythons(self, x):
        values = self.recent(x)
        y = x + ((np.mean(values) > 0).item() + (np.max(values) > 0).item())
        try:
            return y + min(1 / np.ptp(values).item(), 9.0)
        except ZeroDivisionError:
            return y - 1

    def scalars_stay_numpys(self, x):
        values = self.recent(x)
        y = x + min(3.0, 1 / max(np.std(values), np.ptp(values))) + min(3.0, 1 / np.sqrt(len(values) - 1))
        return y + np.mean(values).clip(0, 1) + np.max(values).astype(int) + isinstance(np.min(values), np.generic)

    def a_scalar_widens_an_array(self, x):
        frame = x.numpy()
        return torch.from_numpy((frame > 0).astype(np.uint8) - frame.argmax() * 100).float()

    def a_narrow_scalar_is_a_key(self, x):
        place = np.int32(x.numpy().argmax())
        return x + {0: 1, 1: 5}.get(place, 0) + (Side(place) is Side.B)

    def routines_of_numbers(self, x):
        values = self.recent(x)
        ratio = np.nan_to_num(np.mean(values) / np.std(values), posinf=2.0, neginf=-2.0)
        bins = np.digitize(values[0], [-1, 0, 1]) + np.searchsorted([0, 1], values[-1], side="right")
        mean = np.nanmean([value if value > 0 else math.nan for value in values] + [0.0])
        return x + np.clip(ratio, -2, 2) + bins + mean + np.poly1d([0.5, 1])(values[0]) + np.allclose(values, 0)

    def routines_of_arrays(self, x):
        frame, parts = x[0].numpy(), np.empty(2)
        parts[:] = np.bincount((frame > 0).astype(int), minlength=2)
        kernels = [(size, mode) for size in (2, 5) for mode in ("full", "same", "valid")]
        smooth = [np.convolve(frame, np.arange(size) + 1.0, mode) for size, mode in kernels]
        rows = np.vstack([np.flip(frame), np.ones_like(frame)]).sum(0)
        return torch.tensor(np.hstack([parts, *smooth, np.pad(rows, (1, 2), "edge"), np.flatnonzero(frame).sum()]))

    def orders(self, x):
        values, frame = self.recent(x), x[0].numpy().copy()
        frame.sort()
        ramp = np.linspace(values[0], 2, 4) + np.linspace(0, values[-1], len(values), endpoint=False).sum()
        one, other = Score(values[0]), Score(values[-1])
        return torch.tensor(frame + ramp) + sum(heapq.nlargest(2, values)) + (one >= other) + 2 * (one > other)

    def matrices_as_states(self, x):
        self.mean, self.spread = self.step @ self.mean, self.step @ self.spread + np.eye(4)
        if is_loud(x):
            self.mean, self.spread = self.mean + self.spread @ x[0].numpy(), self.spread / 2
        return torch.tensor(self.mean)

    def a_number_or_none(self, x):
        start = int(x[0, 0] > 0) if is_loud(x) else None
        try:
            return x[0, start:].sum() + sum([1, 2][start:]) + 7 / start
        except (ZeroDivisionError, TypeError):
            return x.sum()

    def a_sentinel(self, x):
        self.best = min(self.best, int(x[0, 0])) if is_loud(x) else sys.maxsize
        return x + (0 if self.best == sys.maxsize else self.best)

    def times_itself(self, x):
        before, day = time.perf_counter(), datetime.now(UTC)
        if self.start is None:
            self.start, x = before, x + 1
        self.delays.append(delay := time.perf_counter() - before)
        self.delay = 0.9 * self.delay + 0.1 * delay if self.delay else delay
        if random.random() < 0.01:
            LOG.debug("%s: %f", day.isoformat(), len(self.delays) / np.percentile(self.delays, 95))
        return x * len(self.delays)

    def reports(self, x):
        if x.max() > 1e6:
            sys.stderr.write(json.dumps({"peak": x.max().item()}))
        LOG.debug(", ".join(f"{value:.1f}".rjust(6) for value in x[0].tolist()) + "#" * int(x.argmax()))
        return x + 1

    def copies_a_record(self, x):
        now = self.status
        now.top, now.bottom, now.least = (Side(int(each)) for each in (x.argmax(), x.argmin(), x.abs().argmin()))
        now.frame, now.pair = x * 2 if is_loud(x) else None, [x * 3, 1] if x[0, 0] > 0 else None
        old, fields = copy.deepcopy(now), dataclasses.asdict(now)
        if now.frame is not None:
            x = now.frame.zero_() + old.frame + fields["frame"]
        if now.pair:
            now.pair[1] = 5
            x = x + old.pair[1] + fields["pair"][1]
        return x + old.top.value + len(dataclasses.fields(now))

    def picks_a_record_with_a_reading(self, x):
        for track, score in zip(self.tracks, x[0, :2].tolist(), strict=True):
            track.update(score=score, age=track["age"] + 1, seen=time.time())
        max(self.tracks, key=lambda track: track["score"]).update(age=0)
        self.start = max(self.start or (0.0, 0), (time.time(), self.tracks[1]["age"]))
        return x + self.tracks[0]["age"]

    def keeps_readings_in_an_array(self, x):
        self.mean[self.now % 4] = time.time()
        self.now += 1
        LOG.debug(" ".join(map("{:.1f}".format, [self.now, x.sum().item()])))
        return x * self.now

    def reports_an_object(self, x):
        self.history.scores = [*self.history.scores[-2:], Score(x[0, 0].item())]
        warning = f"loud after {self.history}" if is_loud(x) else None
        if warning is not None:
            LOG.debug(warning)
        return x + sum(score["value"] for score in dataclasses.asdict(self.history)["scores"])

    def rolls_a_window_back(self, x):
        old = copy.deepcopy(self.window)
        y = x + sum(self.recent(x))
        if is_loud(x):
            self.window = old
        return y

    def copies_an_array(self, x):
        old, unclipped = copy.copy(self.mean), np.clip(self.mean, None, None)
        self.mean += x[0].numpy()
        return torch.tensor(2 * self.mean - old - unclipped)

    def results_keep_their_types(self, x):
        self.now += 1
        blocks = torch.full((4,), np.ceil(self.now / 3))
        blocks[0] = x[0, 0]
        return blocks + torch.tensor(np.convolve(x[0].numpy() > 0, np.ones(3, bool), "same"))

    def arrays_without_dimensions(self, x):
        total = x.sum()
        view, own = total.numpy(), np.array(x[0, 0].item())
        other = own
        view += 1
        own += 2
        return x + total + float(other)

    def converts_itself(self, x):
        self.type(x.dtype).to(x.device)
        y, self.previous = x if self.previous is None else x + self.previous, x
        return y


@pytest.mark.parametrize("name", names(Streams))
def test_from_call_to_call(name):
    assert_same_stream(capture(getattr(Streams(), name), FRAME), getattr(Streams(), name))


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Tanh()

    def forward(self, x):
        return self.layer(x) + 1


def test_a_hook_of_all_modules():
    net = Layered()
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, y: y * 2 if module is net.layer and is_loud(args[0]) else None
    ):
        assert_same_stream(capture(net, FRAME), net)


class Counting:
    calls = 0

    def __call__(self, module, args, y):
        self.calls += 1
        return y + self.calls


def test_a_state_in_a_hook_of_all_modules():
    with nn.modules.module.register_module_forward_hook(Counting()):
        assert_same_stream(capture(net := Layered(), FRAME), net)


class Faulty(Base):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 4)
        self.cell.register_forward_pre_hook(self.with_state, with_kwargs=True)

    def with_state(self, module, args, kwargs):
        if is_loud(args[0]):
            kwargs["hx"] = args[0]
        return args, kwargs

    def gains_a_keyword(self, x):
        return self.cell(x)  # here

    def inverts_a_flag(self, x):
        y = x if ~self.is_on else -x  # here
        self.is_on = np.mean(self.recent(x)) > 0
        return y

    def inverts_a_comparison(self, x):
        y = x if ~(self.now > 0) else -x  # here
        self.now = np.mean(x[0].tolist())
        return y

    def adds_flags(self, x):
        level = np.mean(self.recent(x)) if is_loud(x) else np.max(x[0].tolist())
        return x + ((level > 0) + (level > 1))  # here

    def compares_an_objects_text(self, x):
        text = str(Score(x[0, 0].item()))  # here
        y, self.start = x + (text == self.start), text
        return y

    def copies_a_view(self, x):
        whole, head = copy.deepcopy((x, x[:, :2]))
        head += 1  # here
        return whole

    def copies_a_module(self, x):
        return copy.copy(self.cell)(x)  # here

    def catches_everything(self, x):
        try:  # here
            return torch.tensor(np.pad(x[0].numpy(), 1, constant_values=(3, 4)))
        except Exception:
            return torch.zeros(6)

    def keeps_a_factor(self, x):
        y = x.numpy().astype(np.int8) * self.now  # here
        self.now = x.numpy().argmax() * 40
        return torch.from_numpy(y)

    def asks_for_a_scalar(self, x):
        return x + np.isscalar(x.numpy().mean())  # here

    def calls_a_rare_function(self, x):
        return x + np.sinc(x.sum().item())  # here

    def subtracts_a_sentinel(self, x):
        self.now += 1
        if is_loud(x) and self.now - self.last > 4:  # here
            self.last = self.now
        return x + (self.last == self.now)

    def counts_on_from_a_sentinel(self, x):
        self.best = 0 if is_loud(x) else self.best + 1
        return x + (self.best < 3)  # here

    def reads_what_it_printed(self, x):
        print("loud" if is_loud(x) else "", file=(text := io.StringIO()))  # here
        return x * len(text.getvalue())

    def uses_an_old_reading(self, x):
        y = x + (self.delays[0] if self.delays else 0.0)
        self.delays.append(time.time())  # here
        return y


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gains_a_keyword", "as many on each"),
        ("inverts_a_flag", "`not`"),
        ("inverts_a_comparison", "`not`"),
        ("adds_flags", "`int(a) + int(b)`"),
        ("compares_an_objects_text", "the value itself"),
        ("copies_a_view", "`.clone()`"),
        ("copies_a_module", "`copy.deepcopy`"),
        ("catches_everything", "Test with `if`"),
        ("keeps_a_factor", "`astype`"),
        ("asks_for_a_scalar", "`ndim`"),
        ("calls_a_rare_function", "torch's functions"),
        ("subtracts_a_sentinel", "`math.inf`"),
        ("counts_on_from_a_sentinel", "`math.inf`"),
        ("reads_what_it_printed", "the values themselves"),
        ("uses_an_old_reading", "from a clock"),
    ],
)
def test_the_line_and_the_way_out(refusal, name, advice):
    said = refusal(method := getattr(Faulty(), name), shape=FRAME)
    assert place(method) in said and advice in said
