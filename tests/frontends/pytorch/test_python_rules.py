"""Where Python's numbers, containers and errors follow other rules than tensors and algebra do."""

import copy
import enum
import functools
import itertools
import math
import statistics
import sys
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from deploykit.frontends.pytorch.capture.python import sequences
from deploykit.frontends.pytorch.translation.rules import RULES
from tests.frontends.pytorch.test_hidden_changes import is_loud
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import Phase, assert_same_stream, names
from tests.random_modules.checking import capture

FRAME, FRAMES = {"x": [1, 4]}, {"x": [1, "T", 4]}
OFF, ON = 0, 1
NEXT = {("idle", True): "busy", ("busy", False): "idle"}
Side = enum.Enum("Side", ["LEFT", "RIGHT"], start=0)


class Window(deque):
    pushes = 0

    def push(self, x):
        self.append(x)
        self.pushes += 1
        return sum(self) / len(self)


@functools.cache
def shared_table():
    return {"calls": 0}


def in_the_type_of(tensor):
    return torch.full_like(tensor, 1.5)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.n, self.seconds, self.flag, self.mode, self.last = 0, 0.0, False, "idle", None
        self.ring, self.items, self.window, self.table = deque(maxlen=9), [], Window(maxlen=3), {}
        self.least, self.level, self.counts, self.array = sys.maxsize, math.nan, defaultdict(int), np.zeros(3)
        self.total = torch.tensor(0.0)
        self.frames, self.cap, self.gains = torch.zeros(0, 4), torch.tensor(5.0), iter([1, 2])


class Streams(Base):
    def huge_integer(self, x):
        if is_loud(x):
            self.least = min(self.least, int(x.argmax()))
        return x if self.least == sys.maxsize else x * self.least

    def backoff(self, x):
        self.n += 3
        return x + min(2**self.n, 100) + min(3 << self.n, 50) + (-1) ** self.n + 1 / 2**self.n

    def nan_as_unset(self, x):
        self.level = 1.0 if math.isnan(self.level) else math.nan if is_loud(x) else self.level / 2
        return x if self.level != self.level else x * self.level

    def floats_round_at_each_step(self, x):
        self.n += 1
        return x + int((self.n + 1.0) * 0.1 * 10) + int(math.log10(self.n * 100)) + int(math.log(self.n * 100, 10))

    def timer_that_may_be_a_tensor(self, x):
        self.seconds = x.sum() if x.max() > 100 else self.seconds + 0.1
        return x + (self.seconds >= 1.0)

    def timer_under_a_tensor(self, x):
        self.seconds = min(self.seconds + 0.1, self.cap)
        return x + (self.seconds >= 1.0)

    def bool_that_becomes_a_tensor(self, x):
        y, self.flag = x + (self.flag + self.flag) + ~self.flag, x.sum() > 0
        return y

    def ties_of_sums(self, x):
        self.ring.append(0.1)
        return x + (sum(self.ring) * 10 >= len(self.ring)) + 2 * (statistics.mean(self.ring) == 0.1)

    def integer_modes(self, x):
        if is_loud(x):
            self.n = ON if self.n is OFF else OFF
        return x * (self.n is ON) + (Side(self.n) is Side.LEFT) + np.isscalar(self.n) + (self.n in range(1, 9, 2))

    def table_of_modes(self, x):
        self.mode = NEXT.get((self.mode, bool(is_loud(x))), self.mode)
        match self.mode, bool(x.sum() > 0):
            case "busy", True:
                return -x
            case mode, _ if mode == "busy":
                return x * 2
        return x

    def keys_from_argmax(self, x):
        self.counts[key := int(x[0, :2].argmax())] += 1
        return x * self.counts[key] + Counter({0: 3})[key]

    def keys_that_may_be_unset(self, x):
        gains, extra = {"gain": 1.0}, {}
        if is_loud(x):
            extra["gain"] = 2.0
        gains.update(extra)
        return x * gains["gain"] + (3 if extra else 0) + (extra == {})

    def deque_operators(self, x):
        self.ring += [x, -x / 2]
        pairs = itertools.pairwise(itertools.islice(self.ring, 1, None))
        return sum(self.ring + deque([x])) + sum((a * b / 9 for a, b in pairs), x)

    def endless_iterator(self, x):
        self.ring.append(x)
        return sum(weight * frame for weight, frame in zip(itertools.count(1), self.ring))

    def own_kind_of_deque(self, x):
        return self.window.push(x) * self.window.pushes

    def window_of_labels(self, x):
        self.ring.append(Phase.BUSY if is_loud(x) else Phase.IDLE)
        return x * self.ring.count(Phase.BUSY) + self.ring[0].value

    def numpy_state(self, x):
        self.array[0] += 0.1
        self.array[1 + self.n % 2] = x.sum().item()
        self.n += 1
        return x * float(self.array[1:].mean()) + bool(self.array[0] >= 1.0)

    def empty_window(self, x):
        try:
            peak = self.frames.amax(0)
        except IndexError:
            peak = x
        y = peak + torch.nan_to_num(self.frames.mean(0, keepdim=True), 7.0)
        self.frames = self.frames[:0] if is_loud(x) else torch.cat([self.frames, x])[-2:]
        return y

    def buffer_made_on_first_use(self, x):
        if not hasattr(self, "mean"):
            self.register_buffer("mean", torch.zeros_like(x))
        return self.mean.lerp_(x, 0.3).clone()

    def view_of_a_dict(self, x):
        gains = {"gain": 1.0}
        values = gains.values()
        if is_loud(x):
            gains = {"gain": 2.0}
        gains["gain"] += 2
        return x * sum(values)

    def float_cut_to_an_integer(self, x):
        self.seconds += 0.1
        (places := torch.zeros(4, dtype=torch.int64))[0] = self.seconds
        return x + places + torch.tensor(self.seconds, dtype=torch.int64)

    def int_or_float(self, x):
        y = x + in_the_type_of(torch.tensor(self.n + 1)) + 2 * in_the_type_of(torch.full((4,), self.n))
        self.n = self.n + 0.5 if is_loud(x) else 0
        return y

    def int_or_float_by_max(self, x):
        return x + in_the_type_of(torch.tensor(max(0, x.sum().item())))

    def window_of_ints_and_floats(self, x):
        self.ring.append(x.sum().item() if is_loud(x) else 0)
        return x + torch.tensor(list(self.ring)).max() + torch.tensor(sum(self.ring))

    def numpy_float32_timer(self, x):
        self.seconds += np.float32(0.1)
        self.n += 1
        return x + bool(self.seconds >= 1.0) + int(self.n * np.float32(0.1) * 30)

    def items_of_a_float32_array(self, x):
        self.n += 1
        total = sum((x[0] * 0 + 0.1).numpy())
        return x + int(total * self.n * 2.5) + bool(total == 0.4)

    def sum_of_bytes(self, x):
        self.ring.append((x > 0).to(torch.uint8) * 200)
        return sum(self.ring).float()

    def joined_in_place(self, x):
        torch.cat([x[0, :1], x[0, 2:]], out=(y := torch.empty(3)))
        torch.stack([y, -y], out=(z := torch.empty(2, 3)))
        return z

    def flag_as_an_index(self, x):
        y = x.clone()
        y[is_loud(x)] = 2
        y[:, bool(x.sum() > 0)] *= 3
        return y + x[is_loud(x)].sum(0)

    def fails_only_at_first(self, x):
        y = sum(self.items) / len(self.items) + self.items[-1] - self.last if is_loud(x) else x
        self.items, self.last = [x], x * 2
        return y


@pytest.mark.parametrize("name", names(Streams))
def test_from_call_to_call(name):
    eager = copy.deepcopy(net := Streams())
    assert_same_stream(capture(getattr(net, name), FRAME), getattr(eager, name))
    assert type(net.array) is np.ndarray and not net.array.any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["huge_integer", "backoff", "nan_as_unset", "ties_of_sums", "numpy_state"])
def test_through_a_real_artifact(export, tmp_path, name):
    path = export(getattr(Streams(), name), shape=FRAME).path
    library = deploykit.load(deploykit.compile(path, tmp_path / "artifact").artifact)
    assert_same_stream(lambda calls: map(library.stream().step, calls), getattr(Streams(), name))


def test_the_compensated_sum_of_newer_pythons():
    numbers = [0.1] * 10 + [1e100, 1.0, -1e100]
    assert sequences.sum_in_order(torch.tensor(numbers, dtype=torch.float64), True).item() == math.fsum(numbers)


def test_an_integer_that_outgrows_64_bits_is_an_error():
    class Net(Base):
        def forward(self, x):
            self.n = self.n * 2 + 1
            return x + min(self.n, 8)

    run, call = capture(Net(), FRAME), {"x": np.zeros((1, 4), np.float32)}
    assert run([call] * 60)[-1]["output"][0, 0] == 8
    with pytest.raises(deploykit.DeploykitError):
        run([call] * 70)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 4)

    def later_iterations_need_a_first(self, x):
        token, ys = None, []
        for frame in x.unbind(1):
            ys.append(frame if token is None else self.table(token - 1) + x[:, 1])
            token = frame.argmax(-1) + 1
        return torch.stack(ys, 1)

    def last_row_of_what_grows(self, x):
        y = x[:, :1]
        for block in x.split(3, 1):
            y = block + y[:, -1:]
        return y

    def cut_only_once_it_is_long(self, x):
        last, first = torch.zeros(0, 4), torch.zeros(0, 4)
        for frame in x.unbind(1):
            last = torch.cat([last, frame])[-2:]
        for frame in x.unbind(1):
            first = torch.cat([first, frame])
            if first.shape[0] >= 5:
                break
        return last, first

    def break_inside_a_loop(self, x):
        y = x[:, 0]
        for i in range(x.size(1)):
            for j in range(i):
                if x[0, j, 0] > x[0, i, 0]:
                    break
                y = y * 0.5 + x[:, j]
        return y

    def bounded_by_its_test(self, x):
        tokens = [0]
        while len(tokens) < 6 and tokens[-1] != 3:
            tokens.append(int(x.sum(1).roll(sum(tokens)).argmax()))
        return torch.tensor(tokens)

    def length_regulator(self, x):
        return torch.cat([frame.expand(max(int(frame[0].item() * 2), 0), -1) for frame in x[0]])

    def old_ways_to_make_tensors(self, x):
        mask = np.triu(np.ones((1, x.size(1), x.size(1))), k=1).astype("uint8")
        return (torch.from_numpy(mask) == 0).float() @ x + x.new().resize_as_(x).fill_(2)

    def short_runs_dropped(self, x):
        flags = []
        for is_on, group in itertools.groupby((x[0, :, 0] > 0).tolist()):
            count = len(list(group))
            flags += [is_on and count > 1] * count
        return torch.tensor(flags)

    def share_of_the_length(self, x):
        return torch.arange(x.size(1) * 9) < x.size(1) * 9 * 0.3


@pytest.mark.parametrize("name", names(Sequences))
def test_at_many_lengths(captured, name):
    captured(getattr(Sequences(), name), (1, "T", 4), [(1, length) for length in (1, 2, 3, 7, 10, 20)])


@pytest.mark.slow
def test_a_list_that_a_counter_empties_across_chunks():
    class Net(Base):
        def forward(self, x):
            y = x[:, 0]
            for frame in x.unbind(1):
                self.items.append(frame)
                self.n += 1
                if self.n % 5 == 0:
                    y, self.items = y + sum(self.items), []
            return y

    chunks, eager = torch.randn(1, 40, 4).split([1, 2, 3, 13, 4, 1, 16], 1), Net()
    for x, got in zip(chunks, capture(Net(), FRAMES)([{"x": x.numpy()} for x in chunks]), strict=True):
        np.testing.assert_allclose(got["output"], eager(x), atol=1e-5)


class Refused(Base):
    def _passes_finally(self, x):
        try:
            if is_loud(x):
                raise ValueError
        finally:
            self.n += 1

    def attribute(self, x):
        self.cap.age = 1  # here
        return x

    def dtype(self, x):
        self.ring.append(x.sum().item() if is_loud(x) else 0)
        return x + torch.tensor(list(self.ring)).new_tensor(1.5)  # here

    def key(self, x):
        self.n += 1
        self.table[self.n] = x  # here
        return self.table.get(self.n - 1, x)

    def loop(self, x):
        places = [0, 1, 2, 3]
        for n in places:  # here
            if x[0, n] > 0:
                places.remove(n)
        return x * sum(places)

    def iterator(self, x):
        return x * next(self.gains) if x.max() > 1000 else x  # here

    def share(self, x):
        self.items.append(x)
        if len(self.items) == 3:
            self.last = self.items
            self.items.clear()
        return sum(self.last or [], x)

    def object(self, x):
        y = x * (self.last is self.table)  # here
        self.last, self.table = self.table if is_loud(x) else self.last, {} if x.sum() > 0 else self.table
        return y

    def cached(self, x):
        if x.max() > 1000:
            shared_table()["calls"] += 1  # here
        return x * shared_table()["calls"]

    def clone(self, x):
        if is_loud(x):
            self.cap.data = self.total.data  # here
        self.total += x.sum()
        return x + self.cap

    def passes(self, x):
        try:  # here
            self._passes_finally(x)
        except ValueError:
            x = -x
        return x + self.n


@pytest.mark.parametrize("word", names(Refused))
def test_it_is_refused(refusal, word):
    said = refusal(method := getattr(Refused(), word), shape=FRAME)
    assert word in said.rpartition(".py:")[2].partition("` ")[2]
    assert (f"{__file__}:" if word == "share" else place(method)) in said


class Lengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = torch.arange(20.0)

    def squeezes(self, x):
        frames = x.squeeze()  # here
        return x + frames.mean(0)

    def names_the_axis(self, x):
        return x + x.squeeze(0).mean(0) + x.squeeze().softmax(-1)

    def writes_through(self, x):
        y = x * 2
        y.transpose(1, 2).contiguous().relu_()  # here
        return y

    def clones(self, x):
        y = x * 2
        return y + y.transpose(1, 2).clone().relu_().transpose(1, 2)

    def extends(self, x):
        if len(self.positions) < x.size(1):  # here
            self.positions = torch.zeros(x.size(1))
            self.positions += torch.arange(x.size(1))
        return x + self.positions[: x.size(1), None]

    def cancels_in_float64(self, x):
        return (x.double() + 1e7 - 1e7).float()


@pytest.mark.parametrize(
    ("faulty", "advice", "mended", "keys"),
    [
        ("squeezes", "Name the axis", "names_the_axis", {}),
        ("writes_through", ".clone()", "clones", {}),
        ("extends", "[limit]", "extends", {"limit": {"T": 20}}),
    ],
)
def test_what_only_some_lengths_show(refusal, export, faulty, advice, mended, keys):
    said = refusal(method := getattr(Lengths(), faulty), shape=FRAMES)
    assert place(method) in said and advice in said and "simplify" not in said
    graph, x = export(method := getattr(Lengths(), mended), shape=FRAMES, **keys), torch.randn(1, 1, 4)
    np.testing.assert_allclose(graph.run({"x": x})["output"], method(x), atol=1e-6)


class Iterators(nn.Module):
    def twice(self, x):
        peaks = (frame.max() for frame in x[0])
        return (lambda items: sum(items) + sum(items))(peaks)  # here

    def in_a_loop(self, x):
        total = 0
        pairs = enumerate(x[0])
        for _ in range(2):
            for index, frame in pairs:  # here
                total = total + index * frame
        return total

    def listed(self, x):
        peaks = list(frame.max() for frame in x[0])  # noqa: C400
        chain = torch.tanh
        x = chain(x)
        once = (frame.min() for frame in x[0])
        fixed = zip([1, 2], [3, 4], strict=True)
        return sum(peaks) + sum(peaks) + sum(once) + len(list(fixed)) + len(list(fixed))


@pytest.mark.parametrize("name", ["twice", "in_a_loop"])
def test_a_reused_iterator_is_refused(refusal, name):
    said = refusal(method := getattr(Iterators(), name), shape=FRAMES)
    assert place(method) in said and "list(...)" in said


class Fading(nn.Module):
    """The loop changes what the generator reads."""

    def __init__(self, wrapped):
        super().__init__()
        self.wrapped = wrapped

    def forward(self, x):
        gain, total = 1.0, 0
        for y in self.wrapped(map(lambda frame: frame * gain, x[0])):  # noqa: C417
            total, gain = total + y, gain / 2
        return total


def _first_three(items):
    return itertools.islice(items, 3)


def _paired(items):
    return (item for _, item in zip(range(3), items, strict=False))


def _flattened(items):
    return (value for item in items for value in item)


@pytest.mark.parametrize("wrapped", [itertools.chain, _first_three, _paired])
def test_items_that_would_be_made_early_are_refused(refusal, wrapped):
    said = refusal(Fading(wrapped), shape=FRAMES)
    assert f"{__file__}:" in said and "`for` loops" in said and "list(...)" in said


@pytest.mark.parametrize("wrapped", [iter, list, _flattened])
def test_items_that_are_made_when_python_makes_them(captured, wrapped):
    captured(Fading(wrapped), (1, "T", 4), [(1, 1), (1, 5)])


def test_a_list_may_be_reused(captured):
    captured(Iterators().listed, (1, "T", 4), [(1, 1), (1, 5)])


def test_a_float64_tensor_keeps_its_bits(captured):
    captured(Lengths().cancels_in_float64)


def test_a_failed_check_names_the_line_of_a_float64_model(refusal):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x.double()) + 1e7 - 1e7  # here

    said = refusal(Net(4, 4).double(), shape=FRAME)
    assert place(Net.forward) in said and "float64" in said


def test_a_failed_check_names_the_line_that_first_runs(refusal, monkeypatch):
    monkeypatch.setitem(RULES, "cosh", RULES["sinh"])

    class Net(Base):
        def forward(self, x):
            self.n += 1
            if self.n == 20:
                x = x + x.tanh().cosh()  # here
            return x + self.n

    assert f"{place(Net.forward)} `x = x" in refusal(Net(), shape=FRAME)
