"""Python's builtins, `math`, `statistics` and numpy on values that are only known at run time, against themselves."""

import bisect
import copy
import inspect
import math
import statistics
from collections import Counter, deque

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import deploykit
from deploykit.graph.files import load_model
from deploykit.graph.reference import Reference

LEVELS = [1] * 6 + [0] * 3 + [9, 1, 9, 9] + [1] * 12


class Total:
    def __init__(self):
        self.count, self.sum = 0, torch.zeros(1, 4)

    def __len__(self):
        return self.count

    def __float__(self):
        return self.sum.mean().item()

    def exceeds(self, x, level):
        self.count += 1
        self.sum += x
        return x.abs().max().item() > level


def row(*numbers):
    return torch.tensor([float(number) for number in numbers])


class Streams(nn.Module):
    """Each method takes one frame."""

    def __init__(self):
        super().__init__()
        self.count, self.bits, self.peak, self.was_loud, self.best = 0, 0, 0.0, False, (0.0, 0)
        self.votes, self.words = deque(maxlen=4), deque(["quiet"] * 3, maxlen=3)
        self.first, self.second, self.saved = Total(), Total(), Total()
        self.noise, self.ramp, self.gains = np.zeros(4, np.float32), torch.linspace(0, 1, 7), torch.ones(4)

    def mathematics(self, x):
        a, b, power = x[0, 0].item(), x[0, 1].item(), x.square().sum().item()
        self.count += 1
        try:
            decibels = 10 * math.log10(power)
        except ValueError:
            decibels = -99.0
        odds = math.exp(power) / (1 + math.exp(power)), math.exp(-power) / math.exp(-power - 1)
        angles = math.atan2(a, b), math.cos(a), math.hypot(a, b), math.copysign(2, a), math.fmod(a, 0.3)
        return row(decibels, *odds, *angles, math.log1p(power), math.isclose(a, b), round(self.count / 20, 1))

    def extremes(self, x):
        share, self.count = (x[0, 0] / x.abs().sum()).item(), self.count + 1  # NaN in silence
        self.peak, self.best = max(self.peak * 0.9, share), max(self.best, (round(x[0, 1].item(), 0), self.count))
        scores = {"left": x[0, 0].item(), "right": x[0, 1].item()}
        ranked = sorted(enumerate(x[0].tolist()), key=lambda pair: -abs(pair[1]))
        clamped = max(torch.tensor(-0.1), min(torch.tensor(0.1), x[0, 0] / x.abs().sum()))
        return row(self.peak, self.best[1], max(scores, key=scores.get) == "left", ranked[1][0], clamped)

    def bits_and_tables(self, x):
        level, k = x.abs().max().item(), int(x.argmax())
        edge, self.was_loud = (level > 1) ^ self.was_loud, level > 1
        self.bits = ((self.bits << 1) | edge) & 0xF
        gain = next((gain for least, gain in [(5, 0.1), (1, 0.5)] if level > least), 1.0)
        try:
            fade = self.ramp[self.count]
        except IndexError:
            fade = torch.tensor(2.0)
        self.count += 1
        picked = {0: 0.5, 2: 2.0}.get(k, 1.0), "abcb"[k] == "b", np.array([3, 1, 4, 1.5])[k]
        return row(self.bits ^ 5, gain, fade, *picked, bisect.bisect([1, 2], level))

    def majority(self, x):
        try:
            before = statistics.mean(self.votes)
        except statistics.StatisticsError:
            before = -1.0
        self.votes.append(k := int(x.argmax()))
        self.words.append("loud" if x.abs().max() > 1 else "quiet")
        winner, count = Counter(self.votes).most_common(1)[0]
        found = self.votes.index(k), self.words.count("loud"), 2 in self.votes, list(self.votes)[-2:] == [0, 0]
        return row(before, winner, count, len(set(self.votes)), *found)

    def helpers(self, x):
        is_loud = any(total.exceeds(x, level) for total, level in [(self.first, 1.5), (self.second, 1.0)])
        if is_loud and self.second:
            self.saved = copy.deepcopy(self.second)
        return row(is_loud, len(self.second), float(self.second), len(self.saved), float(self.saved))

    def arrays(self, x):
        a = x.numpy()[0]
        self.noise = 0.9 * self.noise + 0.1 * np.abs(a)
        if a.max() > 5:
            self.gains.numpy()[1:] *= 0.5
        with np.errstate(invalid="ignore"):
            is_uneven = ~(a.sum() / np.abs(a).max() > 0) + (a[0] > 0)  # in silence, NaN is no error
        table = a.repeat(2).reshape(2, 4).T
        numbers = a.std(), a.var(ddof=1), a.size, np.percentile(a, 30), np.sqrt(np.mean(a**2)), np.argmax(a).item()
        parts = self.noise, table.max(0), np.median(table, axis=1), np.sort(a)[::-1], np.where(a > 0, a, 1), a.cumsum()
        return torch.cat([row(*numbers, is_uneven), torch.from_numpy(np.concatenate(parts)), self.gains])


def assert_same_stream(run_stream, name):
    frames = np.float32(np.random.default_rng(0).normal(size=(len(LEVELS), 1, 4)) * np.reshape(LEVELS, (-1, 1, 1)))
    method = getattr(Streams(), name)
    for call, (x, got) in enumerate(zip(frames, run_stream([{"x": x} for x in frames]), strict=True)):
        assert_allclose(got["output"], method(torch.from_numpy(x)), atol=2e-5, rtol=1e-4, err_msg=f"call {call}")


@pytest.mark.parametrize(
    "name", ["extremes", "bits_and_tables", pytest.param("majority", marks=pytest.mark.slow), "helpers", "arrays"]
)
def test_from_call_to_call(export, name):
    path = export(getattr(Streams(), name), shape={"x": [1, 4]}).path
    assert_same_stream(Reference(load_model(path)).run_stream, name)


def test_mathematics_through_a_real_artifact(export, tmp_path):
    path = export(Streams().mathematics, shape={"x": [1, 4]}).path
    library = deploykit.load(deploykit.compile(path, tmp_path / "artifact").artifact)
    assert_same_stream(lambda calls: map(library.stream().step, calls), "mathematics")


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept, self.total = np.zeros(4, np.float32), Total()

    def copies(self, x):
        y = x[0] * 1
        values, frames = y[:, 0].tolist(), [frame * 2 for frame in y]
        torch.stack(frames).zero_()
        torch.stack(y.unbind()).zero_()
        torch.tensor(values).zero_()
        total = y.sum()
        y.zero_()
        return torch.tensor(values), torch.stack(frames), total

    def searches(self, x):
        peaks = [value for value in x[0, :, 0].tolist() if value > 0]
        place = peaks.index(max(peaks)) if peaks else -1
        spread = sum(frame.std() for frame in x[0].numpy()), x.numpy().std(axis=(0, 2)).sum()
        is_loud = any(frame.sum() > 2 for frame in x[0])
        return row(place, max(peaks, default=0.0), min([-n for n in x[0, :, 1].numpy()]), is_loud, *spread)

    def writes_into_a_reshaped_slice(self, x):
        y = x * 1
        y[..., :2].reshape(-1).zero_()  # here
        return y

    def writes_into_the_greater(self, x):
        a, b = x.sum(), x.mean()
        max(a, b).zero_()  # here
        return a + b

    def writes_into_a_kept_array(self, x):
        torch.from_numpy(self.kept).add_(x[0, 0])  # here
        return x + torch.from_numpy(self.kept)

    def stops_early(self, x):
        return x * any(self.total.exceeds(frame, 1) for frame in x[0]) + len(self.total)  # here

    def partitions_an_array_in_place(self, x):
        x.numpy().partition(1)  # here
        return x

    def goes_through_a_set(self, x):
        votes = x[0, 0].tolist()
        return x * max(set(votes), key=votes.count)  # here


@pytest.mark.parametrize("name", ["copies", "searches"])
def test_over_a_sequence(captured, name):
    captured(getattr(Sequences(), name))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("writes_into_a_reshaped_slice", "`.clone()`"),
        ("writes_into_the_greater", "`.clone()`"),
        ("writes_into_a_kept_array", "Keep it in an attribute"),
        ("stops_early", "`for`, with `break`"),
        ("partitions_an_array_in_place", "numpy's `partition`"),
        ("goes_through_a_set", "max(votes, key=votes.count)"),
    ],
)
def test_what_cannot_be_exact_is_refused_at_its_line(export, name, advice):
    lines, start = inspect.getsourcelines(method := getattr(Sequences(), name))
    with pytest.raises(deploykit.DeploykitError) as refusal:
        export(method, shape={"x": [1, "T", 4]})
    assert f"{__file__}:{start + next(n for n, line in enumerate(lines) if '# here' in line)}:" in str(refusal.value)
    assert advice in str(refusal.value)
