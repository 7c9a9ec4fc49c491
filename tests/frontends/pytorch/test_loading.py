"""Models inside projects, and the ways in which they are made."""

import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch

import deploykit
from deploykit.frontends.pytorch import opened
from deploykit.graph.reference import Reference
from deploykit.recipe import load_recipe

NET = """
import dataclasses, torch
{imports}

@dataclasses.dataclass
class Sizes:
    inputs: int
    outputs: int = 7

class Net(torch.nn.Linear):
    def __init__(self, config):
        super().__init__(config.layer.inputs * FACTOR, config["layer"].outputs, **vars(config.options))

    @classmethod
    def small(cls, outputs):
        return torch.nn.Linear(FACTOR, outputs)

def build(sizes: "Sizes | None"):
    return torch.nn.Linear(sizes.inputs * FACTOR, sizes.outputs), "a vocabulary"
"""
CONFIG = "{ config = { layer = { inputs = 2, outputs = 7 }, options = { bias = false } } }"
PACKAGE = {"speech/__init__.py": "", "speech/nets/__init__.py": ""}


def project(folder, files, imports):
    files = {"speech/layers.py": "FACTOR = 3", "speech/nets/net.py": NET.format(imports=imports)} | files
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def made(folder, model, args=CONFIG):
    (folder / "deploy.toml").write_text(f'model = "{model}"\nweights = false\nargs = {args}')
    with opened(load_recipe(folder / "deploy.toml")) as network:
        module = network.module
    assert not [name for name in sys.modules if name.startswith(("speech", "_deploykit_net"))]
    return module


@pytest.mark.parametrize("model", ["speech/nets/net.py:Net", "speech.nets.net:Net"])
@pytest.mark.parametrize("imports", ["from ..layers import FACTOR", "from speech.layers import FACTOR"])
@pytest.mark.parametrize("files", [PACKAGE, {}, PACKAGE | {"speech/__init__.py": "import an_absent_trainer"}])
def test_a_model_in_a_package(tmp_path, model, imports, files):
    project(tmp_path, files, imports)
    module = made(tmp_path, model)
    assert module.weight.shape == (7, 6) and module.bias is None


def test_a_package_that_exports_its_model(tmp_path):
    files = PACKAGE | {"speech/__init__.py": "FACTOR = 5\nfrom .nets.net import Net"}
    project(tmp_path, files, "from .. import FACTOR")
    for model in ("speech:Net", "speech/nets/net.py:Net"):
        assert made(tmp_path, model).weight.shape == (7, 10)


@pytest.mark.parametrize(
    ("maker", "args", "shape"),
    [
        ("build", "{ sizes = { inputs = 2 } }", (7, 6)),
        ("build", "[{ inputs = 1 }]", (7, 3)),
        ("Net.small", "[4]", (4, 3)),
    ],
)
def test_factories(tmp_path, maker, args, shape):
    project(tmp_path, PACKAGE, "from ..layers import FACTOR")
    assert made(tmp_path, f"speech.nets.net:{maker}", args).weight.shape == shape


def test_an_installed_module(export, refusal):
    graph = export("torch.nn:LeakyReLU", args=[0.25], shape={"input": [2]})
    assert graph.run({"input": np.float32([-4, 4])})["output"].tolist() == [-1, 4]
    assert "Install what provides an_absent_package" in refusal("an_absent_package.nets:Net")


def test_a_float64_model_is_the_truth_as_it_is(refusal, tmp_path):
    class Net(torch.nn.GRU):
        def forward(self, x):
            y, self.h = super().forward(x, self.h)
            return y + self.offset - self.offset

    net, x = Net(4, 4).double(), np.float32([[1, 2, 3, 4]])
    net.h, net.offset = None, 1e7
    assert "computes in float64" in refusal(net, shape={"x": [1, 4]})
    net.offset = 1.0
    got = Reference(ir.load(deploykit.export(net, tmp_path / "m.onnx", shape={"x": [1, 4]}).path)).run_stream(
        [{"x": x}] * 2
    )
    for results in got:
        np.testing.assert_allclose(results["output"], net(torch.tensor(x).double()).detach(), atol=1e-6)
