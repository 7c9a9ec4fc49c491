"""Python's floats and float64 tensors keep their precision, in ONNX Runtime and in the library."""

import math
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from tests.random_modules.checking import capture

COUNT = 120
RANDOM = np.random.default_rng(0)
SMALL = RANDOM.choice([-1, 1], 40) * 10 ** RANDOM.uniform(-12, 0, 40)
ANY = np.r_[0, 1, SMALL, RANDOM.uniform(-6, 6, 38), RANDOM.uniform(-30, 30, 40)]
ANGLES = np.r_[np.arange(40) * math.pi / 2, RANDOM.integers(1e7, size=20) * math.pi, 1e12, ANY[:59]]
SHARES = np.r_[0, SMALL, np.sign(SMALL) - SMALL, RANDOM.uniform(-1, 1, 39)]
POSITIVE = np.r_[[10.0**n for n in range(-15, 15)], 2.0 ** np.arange(-15, 15), 1 + SMALL / 2, abs(ANY[-20:])]
# Each function's arguments, and how far it may be from Python's in units in the last place.
FUNCTIONS = {
    **{"exp": (ANY, 1), "exp2": (ANY, 1), "expm1": (ANY, 6), "log1p": (SHARES, 3)},
    **{"log": (POSITIVE, 1), "log2": (POSITIVE, 3), "log10": (POSITIVE, 3)},
    **{"sin": (ANGLES, 3), "cos": (ANGLES, 3), "tan": (ANGLES, 4)},
    **{"asin": (SHARES, 3), "acos": (SHARES, 4), "atan": (ANY, 3)},
    **{"sinh": (ANY, 8), "cosh": (ANY, 4), "tanh": (ANY, 8)},
    **{"asinh": (ANY, 3), "acosh": (1 + POSITIVE, 4), "atanh": (SHARES, 3)},
    **{"erf": (ANY, 3), "erfc": (ANY / 5, 6)},
}


def in_parts(y):
    """Inputs and outputs are float32, and three of those hold a float64."""
    head = y.float()
    middle = (y - head).float()
    return torch.stack([head, middle, (y - head - middle).float()])


def unless_undefined(function, number):
    try:
        return function(number)
    except (ValueError, OverflowError):
        return -1.0


class Functions(nn.Module):
    def of_tensors(self, x):
        rows = x.double().sum(0)
        return in_parts(torch.stack([getattr(torch, name)(rows[n]) for n, name in enumerate(FUNCTIONS)]))

    def of_numbers(self, x):
        numbers = x.double().sum(0).tolist()
        results = [unless_undefined(getattr(math, name), numbers[n]) for n, name in enumerate(FUNCTIONS)]
        return in_parts(torch.tensor(results, dtype=torch.float64))


def runner(method, shape, engine, folder):
    if engine == "onnxruntime":
        return capture(method, {"x": list(shape)})
    path = deploykit.export(method, folder / "model.onnx", shape={"x": list(shape)}).path
    library = deploykit.load(deploykit.compile(path, folder / "artifact").artifact)
    return lambda calls: list(map(library.stream().step, calls))


ENGINES = ["onnxruntime", pytest.param("library", marks=pytest.mark.slow)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["of_tensors", pytest.param("of_numbers", marks=pytest.mark.slow)])
def test_functions_are_within_a_few_last_places(tmp_path, name, engine):
    x = in_parts(torch.tensor(np.stack([arguments for arguments, _ in FUNCTIONS.values()]))).numpy()
    calls = [x] if name == "of_tensors" else list(np.moveaxis(x, -1, 0).copy())
    results = runner(getattr(Functions(), name), calls[0].shape, engine, tmp_path)([{"x": each} for each in calls])
    rows = np.stack([each["output"].sum(0, float) for each in results], -1).reshape(-1, COUNT)
    for got, (function, (arguments, most)) in zip(rows, FUNCTIONS.items(), strict=True):
        expected = np.array([getattr(math, function)(each) for each in arguments])
        assert (abs(got - expected) <= most * np.spacing(abs(expected))).all(), function
        is_exact = np.isin(expected, range(-15, 15)) & (function not in ("tanh", "erf", "erfc", "expm1"))
        np.testing.assert_array_equal(got[is_exact], expected[is_exact], function)


class Activations(nn.Module):
    def forward(self, x):
        x = x.double() / 3
        units = "celu elu gelu hardsigmoid hardswish leaky_relu logsigmoid mish relu selu silu softplus"
        results = [getattr(nn.functional, name)(x) for name in units.split()]
        results += [x.softmax(0), x.log_softmax(0), x.logaddexp(-x), x.logcumsumexp(0), x / torch.linalg.norm(x)]
        return in_parts(torch.stack([*results, torch.tensor([x[0], x[1], x[2], x[3]])]))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_activations_keep_their_bits(tmp_path, engine):
    x = np.array([-4, -1, 2, 7], np.float32)
    (got,) = runner(Activations(), x.shape, engine, tmp_path)([{"x": x}])
    expected = Activations()(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(got["output"].sum(0, float), expected.sum(0, float), rtol=1e-13)


class Resampled(nn.Module):
    def forward(self, x):
        x, resized = x.double().view(1, 1, 4) / 3, nn.functional.interpolate
        ways = [{"scale_factor": 2}, {"size": 7, "mode": "linear"}, {"scale_factor": 1.7, "mode": "linear"}]
        return torch.cat([resized(x, **way) for way in ways], -1).float()


@pytest.mark.parametrize("engine", ENGINES)
def test_interpolation(tmp_path, engine):
    x = np.array([-4, -1, 2, 7], np.float32)
    (got,) = runner(Resampled(), x.shape, engine, tmp_path)([{"x": x}])
    np.testing.assert_allclose(got["output"], Resampled()(torch.from_numpy(x)), atol=1e-6)


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.n, self.t, self.decay, self.recent = 0, 0.0, 1.0, deque(maxlen=4)

    def forward(self, x):
        self.n, self.t, self.decay = self.n + 1, self.t + 0.01, self.decay * 1e-6
        n, t, zero = self.n, self.t, x.double().sum() * 0
        self.recent.append(t)
        waves = math.sin(2 * math.pi * 5 * t) > 0, math.cos(math.pi * n / 10) >= 0, int(100 * math.exp(-n / 10))
        powers = 10**-n == 1 / 10.0**n, 2.0**n, t**3, 1 - math.exp(-1e-6 * t), int(math.log(10.0**n) / math.log(10))
        sides = math.hypot(5 * n, 12 * n), math.dist((n, 0), (4 * n, 4 * n)), math.hypot(self.decay**2, 0) > 0
        others = 1 / t * n, t % 0.1, *math.modf(t * 7), math.isqrt(n), math.fsum(self.recent), math.atan2(n, -n)
        roundings = n * 0.1 * 10, n * 0.1 - 0.3
        met = zero + t, (zero + n / 100 > t).double(), torch.full((), t, dtype=torch.float64)
        numbers = torch.tensor([*waves, *powers, *sides, *others, *roundings], dtype=torch.float64)
        return in_parts(torch.cat([numbers, torch.stack([*met, torch.tensor(t, dtype=torch.float64)])]))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_stream_has_pythons_last_bit(tmp_path, engine):
    x, clock = np.ones((1, 4), np.float32), Clock()
    for call, got in enumerate(runner(Clock(), x.shape, engine, tmp_path)([{"x": x}] * 22)):
        np.testing.assert_array_equal(got["output"], clock(torch.from_numpy(x)), f"call {call}")
