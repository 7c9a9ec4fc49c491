"""Settings and results in objects that compute their own attributes and keys, as Lightning's and transformers' do."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from tests.frontends.pytorch.test_hidden_changes import is_loud
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import assert_same_stream, names
from tests.random_modules.checking import capture

pytestmark = pytest.mark.slow
FRAME = {"x": [1, 4]}


class AttributeDict(dict):
    def __getattr__(self, key):
        try:
            return self[key]
        except KeyError as error:
            raise AttributeError(key) from error

    def __setattr__(self, key, value):
        self[key] = value


class Lenient(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class Strict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Defaults:
    def __getattribute__(self, key):
        own = super().__getattribute__("__dict__")
        if key == "last" and own[key] is None:
            own["misses"] += 1
            return 0.5
        return super().__getattribute__(key)


class Config(Defaults):
    def __init__(self):
        self.synonyms, self.last, self.misses = {"previous": "last"}, None, 0

    def __getattribute__(self, key):
        return super().__getattribute__(super().__getattribute__("synonyms").get(key, key))


class Output(OrderedDict):
    def __contains__(self, key):
        return super().__contains__(key.lower())


class Streams(nn.Module):
    def __init__(self):
        super().__init__()
        self.state, self.config = AttributeDict(hangover=0, gain=2.0), Config()
        self.lenient, self.strict = Lenient(), None

    def keys_as_attributes(self, x):
        self.state.hangover = 3 if is_loud(x) else max(self.state.hangover - 1, 0)
        return x * self.state.gain if self.state.hangover else x

    def a_key_that_may_be_absent(self, x):
        y = self.lenient.total = x if self.lenient.total is None else self.lenient.total + x
        if is_loud(x):
            self.lenient.clear()
        return y

    def made_on_first_use(self, x):
        if self.strict is None:
            self.strict = Strict(total=torch.zeros(1, 4))
        self.strict.total = self.strict.total + x
        return self.strict.total

    def computed_attributes(self, x):
        y = x + self.config.previous
        self.config.last = y if is_loud(x) else None
        return y + self.config.misses

    def keys_in_any_case(self, x):
        output = Output(y=x if is_loud(x) else None)
        return output["y"] * 2 if "Y" in output and output["y"] is not None else x


@pytest.mark.parametrize("name", names(Streams))
def test_from_call_to_call(name):
    assert_same_stream(capture(getattr(Streams(), name), FRAME), getattr(Streams(), name))


def clipped(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(0, 5)


torch.library.custom_op("tests::relu", clipped, mutates_args=()).register_fake(torch.empty_like)


def test_a_custom_operator_does_not_get_the_rule_of_its_namesake(refusal):
    class Net(nn.Module):
        def forward(self, x):
            return torch.ops.tests.relu(x)  # here

        def plain(self, x):
            return clipped(x)

    said = refusal(method := Net().forward, shape=FRAME)
    assert place(method) in said and "the custom operator tests::relu" in said
    assert_same_stream(capture(Net().plain, FRAME), Net().plain)
