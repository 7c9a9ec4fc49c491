"""A step that makes its cache when it is given None, changes it in place and returns it, as language models do."""

import math

import pytest
import torch
from torch import nn

from tests.frontends.pytorch.test_hidden_changes import is_loud
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import assert_same_stream, names
from tests.random_modules.checking import capture

pytestmark = pytest.mark.slow
FRAME, KERNEL = {"x": [1, 4]}, torch.linspace(-1, 1, 48).reshape(4, 4, 3)


class Layer:
    window = None

    def start(self, x):
        self.window = torch.zeros(1, 4, 3)
        self.window[..., -1] = x


class Cache:
    def __init__(self):
        self.layers = [Layer()]


class Steps:
    def a_row_for_each_layer(x, cache):
        if cache is None:
            cache = [torch.zeros(1, 4, 2) - n for n in range(2)]
        for layer in range(2):
            total, peak = (each[..., layer] for each in cache)
            total, peak = total / 2 + x, torch.maximum(peak / 2, x)
            cache[0][..., layer], cache[1][..., layer] = total, peak
            x = total * peak.tanh()
        return x, cache

    def a_ring(x, cache):
        cache = cache or {"ring": torch.zeros(3, 4), "count": 0}
        if cache["count"] > 0:
            cache["ring"].mul_(0.5)
        cache["ring"][cache["count"] % 3] = x[0]
        cache["count"] += 1
        return cache["ring"].sum(0), cache if is_loud(x) or cache["count"] < 9 else None

    def objects_in_an_object(x, cache):
        if cache is None:
            cache = Cache()
        if cache.layers[0].window is None:
            cache.layers[0].start(x)
            return x, cache
        window = cache.layers[0].window
        window.copy_(torch.cat([window[..., 1:], x[..., None]], -1))
        return window.sum(-1), cache

    def frames_until_a_kernel_fits(x, cache):
        cache = x[..., None] if cache is None else torch.cat([cache, x[..., None]], -1)
        if cache.shape[-1] < 3:
            return x, cache
        return nn.functional.conv1d(cache, KERNEL)[..., 0], cache[..., 2:]

    def a_stride_counted_in_floats(x, cache):
        x = x[..., None] if cache is None else torch.cat([cache, x[..., None]], -1)
        count = max(0, math.floor((x.shape[-1] - 3) / 2) + 1)
        y = nn.functional.conv1d(x[..., : 2 * count + 1], KERNEL, stride=2) if count > 0 else torch.empty(1, 4, 0)
        return y.sum(-1), x[..., 2 * count :]

    def empty_along_every_axis(x, cache):
        cache = torch.zeros(0, 0, 0) if cache is None or x.max() > 9 else cache
        keys, values = x[:, None], x[:, None] * 2
        if cache.size(0) > 0:
            old = torch.split(cache, cache.size(-1) // 2, -1)
            keys, values = torch.cat([old[0], keys], 1), torch.cat([old[1], values], 1)
        y = (x[:, None] @ keys.mT / 99).softmax(-1) @ values
        return y, torch.cat([keys, values], -1)[:, max(keys.size(1) - 4, 0) :]


class Streaming(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.step, self.cache = getattr(Steps, name), None

    def forward(self, x):
        y, self.cache = self.step(x, self.cache)
        return y


@pytest.mark.parametrize("name", names(Steps))
def test_from_call_to_call(name):
    assert_same_stream(capture(Streaming(name), FRAME), Streaming(name))


def test_a_write_into_zeros_that_two_states_share_is_refused(refusal):
    class Net(nn.Module):
        cache = None

        def forward(self, x):
            if self.cache is None:
                self.cache = [torch.zeros(1, 4)] * 2
            self.cache[0] += x  # here
            return self.cache[1] * 2

    assert Net()(torch.ones(1, 4)).tolist() == [[2] * 4]
    said = refusal(method := Net().forward, shape=FRAME)
    assert place(method) in said and "`.clone()`" in said


class Attends(nn.Module):
    keys = values = None

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x):
        self.keys = x if self.keys is None else torch.cat([self.keys[-2:], x])
        self.values = -x if self.values is None else torch.cat([self.values[-2:], -x])
        return self.attention(x, self.keys, self.values)[0]


def test_attention_to_keys_and_values_that_start_as_none():
    net = Attends().eval()
    assert_same_stream(capture(net, FRAME), net)


class StartsEmpty(nn.Module):
    """As Silero's voice detector keeps its state."""

    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.LSTMCell(4, 4), torch.zeros(0)

    def forward(self, x):
        if x.max() > 9:
            self.state = torch.zeros(0)
        h, c = self.cell(x, (self.state[0], self.state[1])) if len(self.state) else self.cell(x)
        self.state = torch.stack([h, c])
        return h


def test_a_torchscript_state_that_starts_empty():
    net = StartsEmpty()
    assert_same_stream(capture(torch.jit.script(net), FRAME), net)


def test_a_question_to_a_device_that_may_be_absent():
    class Net(nn.Module):
        def forward(self, x):
            try:
                is_capturing = torch.xpu.is_current_stream_capturing()
            except Exception:
                is_capturing = False
            return -x if is_capturing else x + 1

    assert_same_stream(capture(Net(), FRAME), Net())
