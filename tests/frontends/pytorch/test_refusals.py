"""Whatever tracing would bake in is refused, with its line."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

FRAMES = {"x": ["B", "T", 3]}


class Baking(nn.Module):
    """In each method, the line at fault is marked."""

    def __init__(self):
        super().__init__()
        self.cell, self.gru, self.h = nn.GRUCell(3, 3), nn.GRU(3, 3, batch_first=True), None

    def counts(self, x, h=None):
        for t in range(x.size(1)):  # here
            h = self.cell(x[:, t], h)
        return h

    def iterates(self, x, h=None):
        for frame in x.transpose(0, 1):  # here
            h = self.cell(frame, h)
        return h

    def splits(self, x):
        return sum(x.split(1, dim=1))  # here

    def measures(self, x):
        return x + torch.ones(len(x), 1, 1)  # here

    def crops(self, x):
        if x.shape[1] > 500:  # here
            x = x[:, :500]
        return x

    def averages(self, x):
        return x.sum(1) / int(x.shape[1] + 1)  # here

    def branches(self, x):
        y = torch.zeros(1)
        y[0] = self.gru(x)[0].abs().max()
        return x if y > 1000 else -x  # here

    def decodes(self, x):
        h = self.gru(x)[1][0]
        for _ in range(5):
            h = self.cell(h, h)
            if h[0].argmax().item() == 7:  # here
                break
        return h

    def lists(self, x):
        lengths = (x.abs().sum(-1) >= 0).sum(1).tolist()  # here
        return self.gru(pack_padded_sequence(x, lengths, batch_first=True))[1]

    def remembers(self, x):
        y, self.h = self.gru(x, self.h)
        return y

    def inverts(self, x):
        return torch.linalg.eigvalsh(x.transpose(1, 2) @ x)


def place(method):
    lines, start = inspect.getsourcelines(method)
    return f"{__file__}:{start + next(n for n, line in enumerate(lines) if '# here' in line)}:"


@pytest.mark.parametrize(
    ("method", "size"),
    [("counts", "T"), ("iterates", "T"), ("splits", "T"), ("measures", "B"), ("crops", "T"), ("averages", "T")],
)
def test_python_on_a_run_time_size(refusal, method, size):
    said = refusal(method := getattr(Baking(), method), shape=FRAMES)
    assert said.count(place(method)) == 1 and f"run-time size {size}" in said and "[state]" in said


@pytest.mark.parametrize("method", ["branches", "decodes", "lists"])
def test_python_on_a_value(refusal, method):
    said = refusal(method := getattr(Baking(), method), shape=FRAMES)
    assert place(method) in said and "[decode]" in said


def test_a_loop_is_refused_from_an_example_alone_and_allowed_at_a_fixed_length(export, refusal):
    net, x = Baking(), torch.randn(2, 4, 3)
    assert place(net.counts) in refusal(net.counts, example=x)
    got = export(net.counts, shape={"x": ["B", 4, 3]}).run({"x": x})["output"]
    assert torch.allclose(torch.from_numpy(got), net.counts(x), atol=1e-6)


def test_a_package_beside_torch_is_watched_too(refusal):
    file, names = f"{Path(torch.__file__).parent}audio/layers.py", {}
    exec(compile("def forward(self, x): return x if x.sum() > 0 else -x", file, "exec"), names)
    assert f"{file}:1:" in refusal(type("Net", (nn.Module,), {"forward": names["forward"]})(), shape=FRAMES)


def test_a_state_kept_in_an_attribute(refusal):
    assert "keeps a state in an attribute" in refusal(Baking().remembers, shape={"x": [1, "T", 3]})


@pytest.mark.filterwarnings("ignore")
def test_models_that_pytorch_scripted_or_quantized_past_its_exporter(refusal):
    keys = {"shape": {"input": ["T", 1, 3]}}
    assert "Export its Python class" in refusal(
        torch.jit.trace(nn.LSTM(3, 2, proj_size=1), torch.ones(2, 1, 3)), **keys
    )
    assert "Bring the float one" in refusal(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRU(3, 2))), **keys)


def test_an_operator_without_an_onnx_form(refusal, capfd):
    assert "linalg_eig" in refusal(Baking().inverts, shape=FRAMES)
    assert capfd.readouterr() == ("", "")
    assert nn.GRU(3, 3)(torch.zeros(1, 1, 3))[0].abs().max() < 1  # the layers are PyTorch's own again


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "nothing gives the input 'input'"),
        ({"shape": {"inputs": ["T", 1, 3]}}, "Did you mean 'input'?"),
        ({"shape": {"input": ["T", 1, 4]}}, "Expected 3, got 4"),
        ({"shape": {"input": ["T", 1, 3]}, "outputs": ["y"]}, "returns 2 tensors, of shapes [8, 1, 3], [1, 1, 3]"),
        ({"shape": {"input": ["T", 1, 3]}, "outputs": ["y", "input"]}, "two inputs or outputs are named 'input'"),
        ({"shape": {"input": ["T", "B", 3], "hx": [1, 2, 3]}}, "runs only at B = 2"),
        ({"shape": {"input": [1, 1, 3]}, "state": {"hx": "hn"}}, "nothing gives the shape of 'hx'"),
        ({"example": (pack_padded_sequence(torch.zeros(2, 1, 3), [2]),)}, "pack them inside"),
        ({"shape": {"input": [1, 3]}, "example": torch.zeros(1, 1, 3)}, "the example's is [1, 1, 3]"),
    ],
)
def test_a_recipe_that_does_not_fit_the_method(refusal, keys, message):
    assert message in refusal(nn.GRU(3, 3), **keys)
