"""Forecasts that know their calendar, compiled and held to a loop in PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from deploykit.errors import DeploykitError
from tests.decoding.toys import composed, seeded, traced

STEPS, PAST = 4, 5
ROWS = np.float32(np.random.default_rng(0).normal(size=(PAST + STEPS, 3)))  # the hour, the load and the day


class Load(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.RNN(3, 6, batch_first=True), nn.Linear(6, 1)

    def joined(self, x, h):
        y, h = self.rnn(x, h)
        return self.out(y), h

    def window(self, x):
        return self.joined(x, None)[0]

    def apart(self, x, calendar, h):
        return self.joined(torch.cat([calendar[..., :1], x, calendar[..., 1:]], -1), h)

    def cell(self, x, calendar, h):
        y, h = self.apart(x[:, None], calendar[:, None], h)
        return y[:, 0], h

    def window_apart(self, x, calendar):
        return self.apart(x, calendar, None)[0][:, -1]

    def target(self, x, calendar):
        return self.window_apart(x, calendar[:, None].expand(-1, PAST, -1))


NET, STATE = seeded(Load, gain=1.5), {"h": [1, 1, 6]}


@torch.no_grad()
def expected(method):
    rows = torch.tensor(ROWS[None])
    for step in range(STEPS):
        seen = rows[:, step * (method not in ("joined", "apart", "cell")) : PAST + step]
        load = NET.target(seen[..., 1:2], rows[:, PAST + step, ::2]) if method == "target" else NET.window(seen)[:, -1]
        rows[:, PAST + step, 1] = load[:, 0]
    return rows[:, PAST:, 1:2].numpy()


def keys(shapes, covariates):
    fixed = {"kind": "forecast", "history": "x", "prediction": "y", "steps": STEPS, "time_axis": 1}
    return fixed | {"covariates": covariates, "state": {"h": "hn"} if "h" in shapes else {}}


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        ("joined", {"x": [1, "T", 3], **STATE}),
        ("window", {"x": [1, PAST, 3]}),
        ("apart", {"x": [1, "T", 1], "calendar": [1, "T", 2], **STATE}),
        ("cell", {"x": [1, 1], "calendar": [1, 2], **STATE}),
        ("window_apart", {"x": [1, "T", 1], "calendar": [1, "T", 2]}),
        ("target", {"x": [1, PAST, 1], "calendar": [1, 2]}),
    ],
)
@pytest.mark.slow
def test_a_table_gives_the_history_and_the_known_future(method, shapes, tmp_path):
    pandas = pytest.importorskip("pandas", reason="needs pandas")
    apart = "calendar" in shapes
    exported = deploykit.export(
        getattr(NET, method),
        tmp_path / "model.onnx",
        shape=shapes,
        outputs=["y", "hn"] if "h" in shapes else ["y"],
        decode=keys(shapes, ["calendar"] if apart else [2, 0]),
        columns={"x": ["load"], "calendar": ["hour", "day"]} if apart else ["hour", "load", "day"],
    )
    artifact = deploykit.compile(exported.path, tmp_path / "artifact").artifact
    deploykit.run(artifact, pandas.DataFrame(ROWS, columns=["hour", "load", "day"]), tmp_path / "results")
    (result,) = (tmp_path / "results").iterdir()
    np.testing.assert_allclose(np.load(result)["forecast"], expected(method), atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("method", "shapes", "covariates", "message"),
    [
        ("window", {"x": [1, PAST, 3]}, [], "except those that `covariates` lists"),
        ("window", {"x": [1, PAST, 3]}, [0, 3], "They count from 0"),
        ("window", {"x": [1, PAST, 3]}, ["x"], "it is no covariate"),
        ("window", {"x": [1, PAST, 3]}, ["calendar"], "input of the model"),
    ],
)
def test_covariates_that_do_not_fit_are_refused(method, shapes, covariates, message):
    model = traced(NET, method, {name: (torch.float32, shape) for name, shape in shapes.items()}, ["y"])
    with pytest.raises(DeploykitError, match=message):
        composed(model, **keys(shapes, covariates))
