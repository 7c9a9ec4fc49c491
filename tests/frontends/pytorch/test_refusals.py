"""What cannot be followed is refused with its line, and each way out works."""

import array
import inspect
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

FRAMES = {"x": ["B", "T", 3]}


class Faulty(nn.Module):
    """In each method, the line at fault is marked. The next method follows the advice."""

    def uses_numpy(self, x):
        return torch.as_tensor(np.sinc(x.numpy()))  # here

    def uses_torch(self, x):
        return torch.sinc(x)

    def returns_none(self, x):
        return x if x.sum() < 1000 else None  # here

    def returns_zeros(self, x):
        return x if x.sum() < 1000 else torch.zeros_like(x)

    def writes_through_an_alias(self, x):
        y = x if x.sum() > 0 else x * 2
        y += 1  # here
        return x + y

    def writes_into_a_clone(self, x):
        y = (x if x.sum() > 0 else x * 2).clone()
        y += 1
        return x + y

    def collects_what_it_overwrites(self, x):
        h, ys = x[:, 0] * 1, []
        for frame in x.unbind(1):
            h += frame  # here
            ys.append(h)
        return torch.stack(ys)

    def collects_clones(self, x):
        h, ys = x[:, 0] * 1, []
        for frame in x.unbind(1):
            h += frame
            ys.append(h.clone())
        return torch.stack(ys)

    def counts_in_an_array(self, x):
        count = array.array("i", [0])
        for _ in range(x.size(1)):
            count[0] += 1  # here
        return x * count[0]

    def counts_in_a_number(self, x):
        count = 0
        for _ in range(x.size(1)):
            count += 1
        return x * count

    def draws_now_and_then(self, x):
        return x * random.gauss(0, 1) if x.sum() > 1000 else x  # here

    def never_forces(self, x, ratio=0.0):
        return -x if random.random() < ratio else x

    def names_by_a_size(self, x):
        return x * {"8": 1}.get(f"{x.size(1)}", 2)  # here

    def picks_by_a_size(self, x):
        return x * (1 if x.size(1) == 8 else 2)

    def catches_from_a_loop(self, x):
        try:  # here
            for frame in x.unbind(1):
                if frame.sum() > 1:
                    raise StopIteration
        except StopIteration:
            pass
        return frame

    def breaks(self, x):
        for frame in x.unbind(1):
            if frame.sum() > 1:
                break
        return frame

    def needs_a_number(self, x):
        return x * len(bytes(x.size(1)))  # here

    def inverts(self, x):
        return torch.linalg.eigvalsh(x.transpose(1, 2) @ x)  # here

    def draws(self, x):
        return x + torch.randn_like(x)

    def crosses(self, x):
        return torch.max_pool1d_with_indices(x, [2])[1]


def place(method):
    lines, start = inspect.getsourcelines(method)
    return f"{inspect.getsourcefile(method)}:{start + next(n for n, line in enumerate(lines) if '# here' in line)}:"


@pytest.mark.parametrize(
    ("faulty", "advice", "mended"),
    [
        ("uses_numpy", "torch's functions", "uses_torch"),
        ("returns_none", "zeros in place of None", "returns_zeros"),
        ("writes_through_an_alias", "`.clone()`", "writes_into_a_clone"),
        ("collects_what_it_overwrites", "`.clone()`", "collects_clones"),
        ("counts_in_an_array", "a tensor, a number", "counts_in_a_number"),
        ("draws_now_and_then", "draws at random", "never_forces"),
        ("names_by_a_size", "Use the value itself", "picks_by_a_size"),
        ("catches_from_a_loop", "`break`", "breaks"),
    ],
)
def test_the_line_and_the_way_out(refusal, captured, faulty, advice, mended):
    said = refusal(method := getattr(Faulty(), faulty), shape=FRAMES)
    assert place(method) in said and advice in said and "[decode]" not in said
    captured(getattr(Faulty(), mended))


def test_a_size_that_has_to_be_a_number(refusal, captured):
    said = refusal(method := Faulty().needs_a_number, shape=FRAMES)
    assert place(method) in said and "Make T a number in [shape]" in said
    captured(method, ("B", 5, 3))


def test_code_with_no_source_even_in_a_package_beside_torch(refusal):
    file, names = f"{Path(torch.__file__).parent}audio/layers.py", {}
    exec(compile("def forward(self, x): return x if x.sum() > 0 else -x", file, "exec"), names)
    said = refusal(type("Net", (nn.Module,), {"forward": names["forward"]})(), shape=FRAMES)
    assert f"{file}:1:" in said and ".py file" in said


def test_random_numbers(refusal):
    assert "draws random numbers" in refusal(Faulty().draws, shape=FRAMES)


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_pytorch_has_quantized(refusal):
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRU(3, 2)))
    assert "Bring the float weights" in refusal(quantized, shape={"input": ["T", 1, 3]})


def test_an_operator_without_an_onnx_form(refusal, capfd):
    said = refusal(method := Faulty().inverts, shape=FRAMES)
    assert place(method) in said and "linalg_eig" in said
    assert capfd.readouterr() == ("", "")
    assert nn.GRU(3, 3)(torch.zeros(1, 1, 3))[0].abs().max() < 1  # the layers are PyTorch's own again


def test_the_indices_of_a_pooling(export):
    method, x = Faulty().crosses, torch.randn(2, 3, 6)
    assert export(method, shape={"x": ["B", 3, 6]}).run({"x": x})["output"].tolist() == method(x).tolist()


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
