"""A graph has values where Python has objects. What shows the difference is exact, or is refused with a way out."""

import copy
import functools
from collections import deque

import pytest
import torch
from torch import nn

from tests.frontends.pytorch.test_hidden_changes import is_loud
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import assert_same_stream, names
from tests.random_modules.checking import capture

pytestmark = pytest.mark.slow
FRAME = {"x": [1, 4]}


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@functools.cache
def shared_counter():
    return Counter()


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.parts = torch.zeros(1, 4), torch.zeros(1, 4), [torch.zeros(1, 4) for _ in range(3)]
        self.pair, self.ring, self.n, self.span = torch.zeros(2), deque(maxlen=3), 0, slice(0, 2)
        self.first, self.counter, self.queue = self.pair[0], Counter(), deque()
        self.activation = nn.Sequential(nn.Dropout(), nn.ReLU(inplace=True))

    def _step(self, x):
        if is_loud(x):  # here
            self.ring = deque(maxlen=3)
        return x

    @functools.cache  # noqa: B019
    def _baseline(self):
        return self.a.clone()


class Exact(Base):
    def chosen_counter(self, x):
        counter = self.a if is_loud(x) else self.b
        counter += 1
        return x * 2 if self.a[0, 0] > 2 else x

    def buffers_that_swap(self, x):
        self.b.copy_(self.a / 2 + x)
        self.a, self.b = self.b, self.a
        return self.a - self.b

    def overlap_add_in_place(self, x):
        for gain, part in enumerate(self.parts):
            part += x * gain
        self.parts.append(torch.zeros(1, 4))
        return self.parts.pop(0)

    def dropout_gives_its_input(self, x):
        self.a = self.a / 2 + x
        return self.activation(self.a)

    def shallow_copies(self, x):
        same, also = copy.copy(self.a), torch.FloatTensor(self.a)
        self.a += x
        return same + also

    def delay_of_one_call(self, x):
        y = self.queue.popleft() if len(self.queue) == 1 else 0
        self.queue.append(x)
        return x + y

    def kept_slice(self, x):
        y, self.span, self.n = x[:, self.span].sum(), slice(self.n, self.n + 2), (self.n + 1) % 3
        return x + y


@pytest.mark.parametrize("name", names(Exact))
def test_it_is_exact(name):
    assert_same_stream(capture(getattr(Exact().eval(), name), FRAME), getattr(Exact().eval(), name))


class Faulty(Base):
    """The method after each follows the advice."""

    def reads_a_view(self, x):
        self.pair += 1  # here
        return x * 2 if self.first > 1000 else x

    def assigns_each_name(self, x):
        self.pair = self.pair.clone().add_(1)
        self.first = self.pair[0]
        return x * 2 if self.first > 20 else x

    def leaves_two_states_one_tensor(self, x):
        self.a += x  # here
        y = self.b * 1
        self.b = self.a if is_loud(x) else y
        return y + self.a

    def keeps_a_clone(self, x):
        self.a += x
        y = self.b * 1
        self.b = self.a.clone() if is_loud(x) else y
        return y + self.a

    def writes_into_a_repeated_item(self, x):
        for old in self.ring:
            old *= 0.5  # here
        self.ring.extend([x * 2] * 2)
        return sum(self.ring)

    def makes_new_items(self, x):
        self.ring = deque([old * 0.5 for old in self.ring], maxlen=3)
        self.ring.extend([x * 2] * 2)
        return sum(self.ring)

    def appends_to_what_a_call_replaces(self, x):
        self.ring.append(self._step(x))
        return x + len(self.ring)

    def calls_first(self, x):
        y = self._step(x)
        self.ring.append(y)
        return x + len(self.ring)

    def asks_for_an_items_identity(self, x):
        self.ring.append(y := x * 2)
        return sum([old for old in self.ring if old is not y], x)  # here

    def keeps_a_flag(self, x):
        self.ring.append(x * 2)
        return sum([old for age, old in enumerate(reversed(self.ring)) if age], x)

    def keeps_a_state_in_a_cache(self, x):
        return shared_counter()(x) if x.max() > 1000 else x  # here

    def keeps_it_in_an_attribute(self, x):
        return self.counter(x) if is_loud(x) else x

    def caches_a_state(self, x):
        self.a = self.a + x
        return self.a - self._baseline()  # here

    def keeps_its_first_value(self, x):
        self.a = self.a + x
        if not hasattr(self, "baseline"):
            self.baseline = self.a.clone()
        return self.a - self.baseline


@pytest.mark.parametrize(
    ("faulty", "at", "advice", "mended"),
    [
        ("reads_a_view", None, "assign that to each name", "assigns_each_name"),
        ("leaves_two_states_one_tensor", None, "`.clone()`", "keeps_a_clone"),
        ("writes_into_a_repeated_item", None, "item = item * gain", "makes_new_items"),
        ("appends_to_what_a_call_replaces", Base._step, "a statement of its own", "calls_first"),
        ("asks_for_an_items_identity", None, "Keep a flag", "keeps_a_flag"),
        ("keeps_a_state_in_a_cache", None, "in an attribute", "keeps_it_in_an_attribute"),
        ("caches_a_state", None, "in an attribute", "keeps_its_first_value"),
    ],
)
def test_the_line_and_the_way_out(refusal, faulty, at, advice, mended):
    said = refusal(method := getattr(Faulty(), faulty), shape=FRAME)
    assert place(at or method) in said and advice in said
    assert_same_stream(capture(getattr(Faulty(), mended), FRAME), getattr(Faulty(), mended))
