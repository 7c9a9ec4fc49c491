import numpy as np
import pytest
import torch

from deploykit.errors import DeploykitError
from deploykit.graph.reference import Reference
from tests.decoding.toys import FEATURES, STEPS, WIDTH, Forecaster, composed, seeded, traced

MODULE = seeded(Forecaster, gain=1.5)


def forecaster(method, shape, time_axis):
    stateful = not method.startswith("window")
    h = {"h": (torch.float32, [1, "B" if "B" in shape else 1, WIDTH])} if stateful else {}
    model = traced(MODULE, method, {"x": (torch.float32, shape)} | h, ["y", "hn"] if stateful else ["y"])
    keys = {"kind": "forecast", "history": "x", "prediction": "y", "steps": STEPS, "time_axis": time_axis}
    return composed(model, **keys, state={"h": "hn"} if stateful else {})


@pytest.mark.parametrize(
    ("method", "shape", "time_axis", "lengths"),
    [
        ("sequence", ["B", "T", FEATURES], 1, [1, 8]),
        ("sequence", [1, 1, FEATURES], 1, [1, 8]),
        ("time_first", ["T", "B", FEATURES], 0, [1, 8]),
        ("cell", ["B", FEATURES], 1, [1, 8]),
        ("cell", ["B", FEATURES], 0, [1, 8]),
        ("window", ["B", "T", FEATURES], 1, [1, 8]),
        ("window", [1, 4, FEATURES], 1, [4]),
        ("window_last", ["B", 4, FEATURES], 1, [4]),
    ],
)
def test_forecast_equals_python(method, shape, time_axis, lengths):
    reference = Reference(forecaster(method, shape, time_axis))
    for length in lengths:
        history = np.float32(np.random.default_rng(0).normal(size=(3 if "B" in shape else 1, length, FEATURES)))
        result = reference.run({"x": history.swapaxes(1, time_axis)})["forecast"].swapaxes(1, time_axis)
        expected = MODULE.ahead(history, slides=method.startswith("window"))
        np.testing.assert_allclose(result, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("method", "shape", "time_axis", "message"),
    [
        ("sequence", ["B", "T", FEATURES], 0, "no axis of time"),
        ("sequence", [1, 4, FEATURES], 1, "no axis of time"),
        ("window", [1, 4, FEATURES], 3, "no axis of time"),
        ("time_first", ["T", 1, FEATURES], 1, "set time_axis = 0"),
        ("first_feature", [1, "T", FEATURES], 1, "must predict every feature"),
        ("window_last", [1, 4, FEATURES], 0, "is not one frame"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(method, shape, time_axis, message):
    with pytest.raises(DeploykitError, match=message):
        forecaster(method, shape, time_axis)
