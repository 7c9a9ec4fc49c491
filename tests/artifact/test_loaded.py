"""A model that is linked and called in this process."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.artifact.loaded import CallRefused, LoadedModel
from deploykit.compiler import compile_graph
from deploykit.graph.metadata import Metadata
from deploykit.machines import find_target
from tests import graphs


def test_it_carries_state_through_a_sample_and_starts_the_next_afresh():
    model = ir.from_proto(graphs.step_model())
    Metadata(state={"h": "hn"}).store(model)
    loaded = LoadedModel(compile_graph(model, find_target("host"), "stepper"), "stepper", None)
    tokens = np.array([3, 1, 4, 1, 5]).reshape(-1, 1, 1)
    for _ in range(2):
        np.testing.assert_allclose(loaded.run_sample({"token": tokens})["y"], graphs.step_oracle(tokens), atol=1e-5)
    with pytest.raises(CallRefused, match="out of range"):
        loaded.run_sample({"token": tokens + 10})
