"""Operators against eager PyTorch: on its own samples, at dynamic sizes, and on inputs that it rejects."""

import copy
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves

import deploykit
from tests.frontends.pytorch import op_db

# Each of these has been wrong or refused, for some type.
EVERY_TYPE = ["max.reduction_no_dim", "bitwise_and", "bitwise_right_shift", "cummin", "floor_divide", "masked_scatter"]
FLOATS = ["nanmedian", "nn.functional.pad.circular", "nn.functional.embedding", "expm1", "fft.hfft", "hypot"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def library(graph):
    return deploykit.load(deploykit.compile(graph.path, graph.path.with_name("artifact")).artifact)


def assert_same(runner, method, **inputs):
    got = runner.run({name: x.numpy() for name, x in inputs.items()})
    for index, (want, have) in enumerate(zip(tree_leaves(method(**inputs)), got.values(), strict=True)):
        assert have.shape == want.shape, index
        assert_allclose(have, want.detach(), atol=2e-5, rtol=1e-4, err_msg=f"result {index}")


@pytest.mark.slow
def test_operators_that_must_be_right_in_the_library_too():
    samples = [x for name in EVERY_TYPE for x in op_db.samples_of(name, ["uint8", "int16", "int64"], 1, special=True)]
    samples += [x for name in FLOATS for x in op_db.samples_of(name, ["float32"], 3, special=True)]
    op_db.check(samples, compiled="host")
    assert [str(x) for x in samples if x.verdict != "right"] == []


@pytest.mark.slow
def test_a_seeded_part_of_op_db_is_right_or_refused():
    choices = random.Random(0)
    names = choices.sample(list(op_db.operators()), 80)
    samples = [x for name in names for x in op_db.samples_of(name, ["float32", choices.choice(op_db.DTYPES[1:])], 1)]
    op_db.check(samples)
    assert [str(x) for x in samples if x.verdict not in ("right", "refused")] == []
    assert sum(x.verdict == "right" for x in samples) > 0.6 * len(samples)


def test_a_wrong_rule_is_found(monkeypatch):
    from deploykit.frontends.pytorch.translation.rules import RULES

    monkeypatch.setitem(RULES, "amax", RULES["amin"])
    op_db.check(samples := op_db.samples_of("amax", ["uint8"], most=6))
    assert "wrong" in {x.verdict for x in samples}


class Dynamic(nn.Module):
    def forward(self, x):
        gaps, levels = torch.where(x > 1, torch.nan, x), (x * 50).abs().to(torch.uint8)
        signal = x.flatten(1)
        return (
            gaps.nanmedian(1),
            x.median(1).values,
            x.cummax(1),
            x.masked_scatter(x > 0, x.flip(1)),
            x[x > 0],
            (gaps.max(1).indices, gaps.argmin(2), gaps.amin(2), functional.max_pool1d(gaps, 2)),
            torch.stack([x[x > 9].median(), x[x > 0].median(), gaps[x > 0].median()]),
            (x.clone().frac_(), (x[0].T @ x[0]).fill_diagonal_(2)),
            (x[0, 0] * 9).long() ** torch.tensor([0, 3, 11, -1]),
            functional.interpolate(x, scale_factor=2.1),
            functional.interpolate(x[:, None, :1], scale_factor=(2.5, 1.1), mode="bilinear"),
            levels.max() + (levels & 0x3C) + (levels >> 2 | levels.flip(1)),
            torch.bucketize(x, torch.tensor([-1.0, 0.0, 0.5])),
            (x @ x.mT).diagonal(0, 1, 2),
            torch.cdist(x, x[:, :1]),
            functional.max_pool1d(x, 2, return_indices=True),
            signal.as_strided((x.size(0), x.size(1), 3), (signal.stride(0), 2, 1)),
            torch.fft.fft(x, 20, dim=1).real,
            x.repeat_interleave((x[0, :, 0].abs() * 2).long() + 1, 1),
            pad_sequence([x[0], x[0, :2], x[0, 1:]], padding_value=-1.0),
        )


def test_operators_at_dynamic_sizes(captured):
    captured(Dynamic())


class OfAnyLength(nn.Module):
    def forward(self, x):
        length, scores, labels = x.size(1), x[0] @ x[0].T, x[0].argmax(1)
        spaced, step = x.clone(), max(1, length // 4)
        spaced[:, 1::step] = 0
        return (
            (x[0, ::step, 1], spaced, x.tensor_split(3, 1), x.tensor_split([2], 1)),
            (torch.hann_window(length), torch.hamming_window(length, False), torch.blackman_window(length)),
            (scores.clone().fill_diagonal_(0), scores.diag(1), scores.trace(), torch.triu_indices(length, length, 1)),
            (labels.bincount(minlength=3), labels.bincount(x[0, :, 0]), functional.one_hot(x[0].argmax(0), length)),
            functional.interpolate(x.mT, 7, mode="area"),
            x * torch.equal(x[:, :2], x[:, -3:-1]),
        )


@pytest.mark.slow
def test_functions_in_which_pytorch_would_fix_the_length(captured):
    captured(OfAnyLength(), sizes=[(1, 1), (1, 2), (1, 3), (2, 13)])


@pytest.mark.slow
def test_a_decomposition_may_not_fix_the_length(refusal, monkeypatch):
    from deploykit.frontends.pytorch.capture.operators import interception

    monkeypatch.delitem(interception._STAND_INS, "interpolate")
    assert "no ONNX form" in refusal(OfAnyLength(), shape={"x": [1, "T", 4]})


class Gradients(nn.Module):
    def unused(self, x):
        with torch.enable_grad():
            y = x * torch.is_grad_enabled()
        with torch.no_grad():
            return y + torch.is_grad_enabled()

    def jacobian(self, x):
        return torch.autograd.functional.jacobian(torch.tanh, x)


@pytest.mark.slow
def test_autograd_is_refused_where_it_is_used(captured, refusal):
    captured(Gradients().unused)
    assert "uses autograd" in refusal(Gradients().jacobian, shape={"x": [4]})


class Bits(nn.Module):
    def forward(self, x):
        return x.view(torch.int32)


def test_a_view_as_another_type_is_refused(refusal):
    assert "bits as another type" in refusal(Bits(), shape={"x": [2]})


class Layouts(nn.Module):
    def through_einsum(self, x):
        torch.einsum("btc->ctb", y := x * 2)[1:].mul_(0.5)
        return y

    def summed_integers(self, x):
        return torch.einsum("btc->bt", (x > 0) + 2**55) % 7

    def strided(self, x):
        return (x.t() if x.sum() > 0 else x).as_strided((1, 4), (4, 1))

    def indexed(self, x):
        return x.flatten()[torch.arange(4)][None]


def test_a_write_through_the_view_that_einsum_gives(captured):
    captured(Layouts().through_einsum)


def test_einsum_adds_integers_exactly(export, tmp_path):
    path = export(method := Layouts().summed_integers, shape={"x": [1, 3, 4]}).path
    assert_same(deploykit.load(deploykit.compile(path, tmp_path / "artifact").artifact), method, x=torch.randn(1, 3, 4))


def test_the_memory_of_a_tensor_that_a_branch_chose_is_not_read(refusal, captured):
    assert "index with torch.arange" in refusal(Layouts().strided, shape={"x": [4, 4]})
    captured(Layouts().indexed, (4, 4))


class Lookups(nn.Module):
    def forward(self, x, token, row, column, label, position, start):
        return (
            functional.embedding(token, torch.arange(10.0).reshape(5, 2)),
            x.index_select(0, row),
            x.gather(1, column[None]),
            functional.one_hot(label, 5),
            x.select(0, position.item()),
            x.narrow(0, start.item(), 2),
        )


def test_an_index_that_pytorch_rejects_fails_the_call(export):
    good = {"x": torch.randn(5, 5)} | dict.fromkeys(["token", "row", "column", "label"], torch.tensor([1]))
    good |= dict.fromkeys(["position", "start"], torch.tensor([1]))
    model = library(export(net := Lookups(), example=good, shape={name: list(x.shape) for name, x in good.items()}))
    for name in list(good)[1:]:
        for index in range(-7, 7):
            inputs = good | {name: torch.tensor([index])}
            try:
                net(**inputs)
            except (IndexError, RuntimeError):
                with pytest.raises(deploykit.DeploykitError, match="out of range"):
                    model.run({key: x.numpy() for key, x in inputs.items()})
            else:
                assert_same(model, net, **inputs)


class Chunks(nn.Module):
    def forward(self, x):
        total = torch.zeros(2)
        for part in x.chunk(4):
            total = total / 2 + part.sum(0) + 1
        first, second = torch.cat([x, -x]).chunk(2)
        return total, first - second


def test_a_short_input_gives_fewer_chunks(export):
    model = library(export(net := Chunks(), shape={"x": ["T", 2]}))
    for length in range(1, 14):
        assert_same(model, net, x=torch.randn(length, 2))


class Bounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 4, max_norm=1.5)

    def forward(self, x):
        return self.embed(x) + self.embed(x.flip(0))

    def tied(self, x):
        return self.embed(x) @ self.embed.weight.T

    def bounded_once(self):
        self.embed.weight.data = self.embed.weight.renorm(2, 0, self.embed.max_norm)
        self.embed.max_norm = None
        return self


def test_an_embedding_keeps_its_max_norm(export, refusal):
    net, keys = Bounded(), {"shape": {"x": ["T"]}, "dtype": {"x": "int64"}}
    assert_same(export(copy.deepcopy(net), **keys), copy.deepcopy(net), x=torch.arange(50))
    assert "max_norm = None" in refusal(copy.deepcopy(net).tied, **keys)
    assert_same(export(net.bounded_once().tied, **keys), net.tied, x=torch.arange(50))


class Ragged(nn.Module):
    def forward(self, x, lengths):
        x = x[:, : lengths.max()].tanh()
        return torch.cat([row[:n] for row, n in zip(x, lengths, strict=True)])


def test_rows_are_cut_to_their_lengths_and_joined(export):
    model = library(export(net := Ragged(), shape={"x": ["B", "T", 2], "lengths": ["B"]}, dtype={"lengths": "int64"}))
    for lengths in ([1], [3, 7, 5], [2, 2]):
        assert_same(model, net, x=torch.randn(len(lengths), 7, 2), lengths=torch.tensor(lengths))


class ForGpu(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 3, batch_first=True)

    def forward(self, x):
        first = torch.zeros(1, x.size(0), 3, device="cuda:0") + torch.cuda.FloatTensor([0.5])
        y = self.gru.cuda()(x.to(torch.device("cuda")), first.cuda())[0]
        torch.cuda.synchronize()
        return y.type(torch.cuda.FloatTensor).to("cuda", torch.float32).cpu()


def test_a_gpu_in_the_code_is_harmless(export):
    graph = export(net := ForGpu(), shape={"x": [1, "T", 4]})
    assert_same(graph, lambda x: net.gru(x, torch.full((1, 1, 3), 0.5))[0], x=torch.randn(1, 9, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("fused", [0, 1])
def test_fake_quantization_rounds_as_in_training(export, fused):
    quantization = torch.ao.quantization
    net = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
    net.qconfig = quantization.get_default_qat_qconfig("x86", fused)
    (net := quantization.prepare_qat(net))(torch.randn(20, 4))
    net.eval().apply(quantization.disable_observer)
    assert_same(export(net, shape={"input": ["T", 4]}), net, input=torch.randn(9, 4) * 2)


class WithGaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(65, 64, batch_first=True)

    def forward(self, x, load):
        return self.gru(torch.cat([x.nan_to_num(), x.isnan().float(), load], -1))[0]


@pytest.mark.slow
def test_nan_marks_a_missing_reading_where_the_model_tests_for_it(tmp_path):
    def sample():
        x = torch.randn(1, 20, 32)
        return {"x": x.masked_fill(torch.rand(x.shape) < 0.2, torch.nan), "load": torch.randn(1, 20, 1)}

    (folder := tmp_path / "samples").mkdir()
    for number in range(8):
        np.savez(folder / f"{number}.npz", **sample())
    net, shape = WithGaps(), {"x": [1, "T", 32], "load": [1, "T", 1]}
    built = deploykit.build(net, tmp_path / "built", shape=shape, calibration=folder, data=folder)
    assert built.verdict == "PASS" and any(layer.precision != "fp32" for layer in built.quantized.layers)
    inputs = sample()
    (got,) = deploykit.load(built.targets[0].artifact).run({name: x.numpy() for name, x in inputs.items()}).values()
    assert_allclose(got, net(**inputs).detach(), atol=0.1)
    np.savez(folder / "8.npz", **inputs | {"load": np.full((1, 20, 1), np.nan, np.float32)})
    with pytest.raises(deploykit.DeploykitError, match="'load' holds NaN"):
        deploykit.verify(built.targets[0].artifact, data=folder)
