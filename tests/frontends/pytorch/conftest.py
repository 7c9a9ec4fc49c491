import runpy
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils._pytree import tree_leaves

from deploykit.frontends import pytorch
from deploykit.recipe import Recipe
from tests.frontends.pytorch.training_script import CODE


@pytest.fixture
def captured():
    """Holds the graph that torch.export gives, before any pass, to the method at sizes that `export` does not try."""

    def captured(method, shape=("B", "T", 4), sizes=((1, 1), (3, 2), (2, 13))):
        recipe = Recipe(model="live", shape={"x": list(shape)}, limit={"T": 20, "B": 3})
        with pytorch.opened(recipe, method) as network:
            model = pytorch.pytorch_source(network, recipe).model
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
        for seed, (batch, length) in enumerate(sizes):
            x = np.random.default_rng(seed).normal(size=[{"B": batch, "T": length}.get(n, n) for n in shape])
            x = torch.tensor(x, dtype=torch.float32)
            got = session.run(None, {"x": x.numpy()})
            for index, (want, have) in enumerate(zip(tree_leaves(method(x)), got, strict=True)):
                assert have.shape == want.shape, index
                assert_allclose(have, want.detach(), atol=2e-5, rtol=1e-4, err_msg=f"result {index}")
        return [node.op_type for node in model.graph.all_nodes()]

    torch.manual_seed(0)
    return captured


@pytest.fixture
def code(tmp_path, monkeypatch):
    """The training script, which is `__main__` to a pickle."""
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(CODE)
    torch.manual_seed(1)
    vars(module := ModuleType("__main__")).update(runpy.run_path("net.py", run_name="__main__"))
    return module
