"""Where Python's numbers and numpy's scalars part ways, or leave their range."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from deploykit import DeploykitError
from tests.frontends.pytorch.test_refusals import place
from tests.frontends.pytorch.test_values import assert_same_stream, names
from tests.random_modules.checking import capture

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
FRAME = {"x": [1, 4]}


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.seed, self.narrow = 1, np.int32(1)


class Streams(Base):
    def numpy_divides_by_zero(self, x):
        count = (x.numpy() > 1).sum()
        share = count / (x.numpy() > 0.5).sum()
        return x + (0.5 if np.isnan(share) else share) + int(7 // count) + int(7 % count)

    def numpy_adds_bools_as_or(self, x):
        count, flags = (x.numpy() > 0).sum(), list((x.numpy() > 0)[0])
        few, many = count > 1, count > 2
        return x + int(few + many) + 2 * int(~few) + 4 * int(flags[0] + flags[1]) + 8 * (bool(few) + bool(many))

    def numpy_wraps_around(self, x):
        self.narrow = self.narrow * np.int32(1103515245) + np.int32(12345)
        return x + int(self.narrow) % 7

    def powers_that_fail(self, x):
        total = x.sum().item()
        try:
            return x + math.pow(total, 0.5) + min(total**-0.5, 20.0) + min(10.0 ** (total * 200), 2.0)
        except ValueError:
            return x - 1
        except ZeroDivisionError:
            return x - 2
        except OverflowError:
            return x - 3

    def a_generator_of_32_bits(self, x):
        self.seed = (self.seed * 1664525 + 1013904223) % 2**32
        return x + self.seed / 2**32


@pytest.mark.parametrize("name", names(Streams))
def test_from_call_to_call(name):
    assert_same_stream(capture(getattr(Streams(), name), FRAME), getattr(Streams(), name))


class TooWide(Base):
    def factor(self, x):
        self.seed = (self.seed * 6364136223846793005 + 1) & 0xFFFFFFFFFFFFFFFF  # here
        return x + (self.seed >> 60)

    def modulus(self, x):
        self.seed = (self.seed * self.seed + 12345) % 1000000000039  # here
        return x + self.seed % 10


@pytest.mark.parametrize("name", names(TooWide))
def test_integers_past_64_bits_are_refused(refusal, name):
    said = refusal(method := getattr(TooWide(), name), shape=FRAME)
    assert place(method) in said and "smaller constants" in said


def test_an_integer_that_a_loop_takes_past_64_bits_fails_the_call():
    class Net(nn.Module):
        def forward(self, x):
            code = 0
            for value in x[0, :, 0].tolist():
                code = code * 31 + int(value > 0)
            return x + code % 1000

    run, short = capture(Net(), {"x": [1, "T", 4]}), torch.ones(1, 11, 4)
    assert (run([{"x": short.numpy()}])[0]["output"] == Net()(short).numpy()).all()
    with pytest.raises(DeploykitError):
        run([{"x": torch.ones(1, 20, 4).numpy()}])
