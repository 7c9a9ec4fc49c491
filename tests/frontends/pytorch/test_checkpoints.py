import argparse
import collections
import runpy
import sys
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose

NET = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, hidden, layers=1):
        super().__init__()
        self.embed, self.gru = nn.Embedding(6, hidden), nn.GRU(hidden, hidden, layers)
        self.out = nn.Linear(hidden, 6)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.gru(self.embed(tokens))[0])
"""
KEYS = {"args": {"hidden": 4}, "shape": {"tokens": ["T", 1]}, "dtype": {"tokens": "int64"}}
TOKENS = torch.tensor([[5], [0], [3]])
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class AttributeDict(dict):
    pass


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    torch.manual_seed(1)
    return runpy.run_path(str(tmp_path / "net.py"), run_name="net")["Net"](4).half().float()


def prefixed(net, prefix):
    return {prefix + name: tensor for name, tensor in net.state_dict().items()}


def lightning(net, path):
    settings = AttributeDict(options=argparse.Namespace(rate=0.1), folder=Path("logs"), best=np.float64(0.5))
    weights = prefixed(net, "model._orig_mod.") | {"loss.weight": torch.ones(6)}
    optimizer = {"state": {0: {"exp_avg": torch.zeros(6, 4)}}, "seen": collections.defaultdict(list, a=[1])}
    torch.save({"epoch": 3, "state_dict": weights, "optimizer_states": [optimizer], "hyper_parameters": settings}, path)


def on_cuda(net, path):
    torch.save(net.state_dict(), path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    assert b"cuda:0" in path.read_bytes()


def save_whole(net, path, wrap=lambda net: net, **options):
    """From a training script whose module no longer exists."""
    net.register_buffer("scratch", torch.ones(2), persistent=False)
    with patch.dict(sys.modules, net=SimpleNamespace(Net=type(net))), warnings.catch_warnings(action="ignore"):
        torch.save(wrap(net), path, **options)


SAVERS = {
    "plain.pt": lambda net, path: torch.save(net.state_dict(), path),
    "legacy.pth": lambda net, path: torch.save(net.state_dict(), path, _use_new_zipfile_serialization=False),
    "nested.tar": lambda net, path: torch.save({"step": 1, "model_state": prefixed(net, "module.")}, path),
    "protocol_4.pt": lambda net, path: torch.save(net.state_dict(), path, pickle_protocol=4),
    "whole.pth": lambda net, path: save_whole(net, path),
    "whole_legacy.pth": lambda net, path: save_whole(net, path, _use_new_zipfile_serialization=False),
    "whole_nested.pth": lambda net, path: save_whole(net, path, wrap=lambda net: {"net": torch.nn.DataParallel(net)}),
    "half.pt": lambda net, path: torch.save({name: x.half() for name, x in net.state_dict().items()}, path),
    "lightning.ckpt": lightning,
    "cuda.pt": on_cuda,
    "tied.safetensors": lambda net, path: safetensors.torch.save_model(net, path),
    "script.pt": lambda net, path: torch.jit.trace(net, TOKENS).save(path),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("file", SAVERS)
def test_weights_as_users_save_them(export, net, tmp_path, file):
    SAVERS[file](net, tmp_path / file)
    graph = export(f"{tmp_path}/net.py:Net", weights=tmp_path / file, **KEYS)
    assert_allclose(graph.run({"tokens": TOKENS})["output"], net(TOKENS).detach(), atol=1e-5)
    assert ["loss.weight" in note for note in graph.result.notes] == [True] * (file == "lightning.ckpt")


def test_two_sets_of_weights_need_a_choice(export, refusal, net, tmp_path):
    zeros = {name: torch.zeros_like(tensor) for name, tensor in net.state_dict().items()}
    torch.save({"model": zeros, "ema": net.state_dict()}, path := tmp_path / "two.pt")
    assert 'Set weights_key to "model" or "ema"' in refusal(f"{tmp_path}/net.py:Net", weights=path, **KEYS)
    graph = export(f"{tmp_path}/net.py:Net", weights=path, weights_key="ema", **KEYS)
    assert_allclose(graph.run({"tokens": TOKENS})["output"], net(TOKENS).detach(), atol=1e-5)


def test_keys_that_do_not_fit_are_named(refusal, net, tmp_path):
    weights = net.state_dict() | {"gru.weight_ih_l1": torch.zeros(12, 4), "out.bias": torch.zeros(9)}
    del weights["gru.bias_hh_l0"]
    torch.save({"model": weights}, tmp_path / "w.pt")
    said = refusal(f"{tmp_path}/net.py:Net", weights=tmp_path / "w.pt", **KEYS)
    assert "Missing: gru.bias_hh_l0. Extra: gru.weight_ih_l1. Wrong shape: out.bias is [9], not [6]." in said


def test_a_checkpoint_runs_no_code(export, refusal, net, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"model": net.state_dict(), "log": Touch()}, path := tmp_path / "w.pt")
    export(f"{tmp_path}/net.py:Net", weights=path, **KEYS)
    assert not (tmp_path / "touched").exists()
    torch.save({"model": net.state_dict(), "log": Touch()}, path, _use_new_zipfile_serialization=False)
    export(f"{tmp_path}/net.py:Net", weights=path, **KEYS)
    assert not (tmp_path / "touched").exists()
    torch.save({"epoch": 3}, path)
    assert "Save the model's state_dict()" in refusal(f"{tmp_path}/net.py:Net", weights=path, **KEYS)
    path.write_bytes(path.read_bytes()[:200])
    assert "is cut short" in refusal(f"{tmp_path}/net.py:Net", weights=path, **KEYS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [torch.nn.GRU, torch.nn.Linear])
def test_a_dynamically_quantized_checkpoint_is_recognised(refusal, net, tmp_path, layer):
    quantized = torch.ao.quantization.quantize_dynamic(net, {layer})
    torch.save(quantized.state_dict(), tmp_path / "state.pt")
    save_whole(quantized, tmp_path / "whole.pt")
    for file in ("state.pt", "whole.pt"):
        assert "as quantize_dynamic does" in refusal(f"{tmp_path}/net.py:Net", weights=tmp_path / file, **KEYS)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("net.py", KEYS, "needs a class"),
        ("net.py:Nett", KEYS, "has no 'Nett'"),
        ("net.py:Net.encode", KEYS, "no method 'encode'"),
        ("net.py:Net", KEYS | {"args": {}}, "missing 1 required positional argument: 'hidden'"),
        ("net.py:Net", KEYS | {"dtype": {}}, "net.py:13: RuntimeError"),
        ("absent.py:Net", KEYS, "does not exist"),
        ("broken.py:Net", KEYS, "broken.py:2: ModuleNotFoundError"),
        ("w.pt", {}, "deploykit export net.py:Class --weights w.pt"),
    ],
)
def test_a_source_that_cannot_be_made(refusal, net, tmp_path, source, keys, message):
    (tmp_path / "broken.py").write_text("import torch\nimport an_absent_module\n")
    torch.save(net.state_dict(), tmp_path / "w.pt")
    assert message in refusal(f"{tmp_path}/{source}", weights=False, **keys)


def test_each_model_imports_its_own_neighbours(export, tmp_path):
    for factor, statement in (
        (2, "from scale import FACTOR"),
        (3, "from scale import FACTOR"),
        (4, "from .scale import *"),
    ):
        (folder := tmp_path / str(factor)).mkdir()
        (folder / "scale.py").write_text(f"FACTOR = {factor}")
        code = f"import torch\n{statement}\nclass Net(torch.nn.Module):\n def forward(self, x): return x * FACTOR"
        (folder / "net.py").write_text(code)
        assert export(f"{folder}/net.py:Net", shape={"x": [1]}).run({"x": np.float32([1])})["output"] == factor
        assert "scale" not in sys.modules and not (folder / "__pycache__").exists()


def test_the_first_calibration_sample_is_the_example(export, net, tmp_path):
    (folder := tmp_path / "calibration").mkdir()
    np.savez(folder / "0.npz", tokens=TOKENS.numpy(), label=np.array(1))
    graph = export(f"{tmp_path}/net.py:Net", args=[4], weights=False, data={"calibration": folder})
    assert [(x.name, x.dtype, x.shape) for x in graph.result.inputs] == [("tokens", "int64", ("T", 1))]
