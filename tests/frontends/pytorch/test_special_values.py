"""NaN, infinities, signed zeros and overflow, in ONNX Runtime and in the library, against eager PyTorch."""

import random
from math import inf, nan

import onnx_ir as ir
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from deploykit.graph.reference import Reference
from tests.frontends.pytorch import op_db
from tests.frontends.pytorch.test_operators import library

ROWS = torch.tensor([[1, inf, nan, -2, inf, nan], [-inf, -inf, 0.0, -0.0, 7, -30], [3, 2, 9, nan, 5, 4]])
SHAPE = {"x": list(ROWS.shape)}


def assert_exact(method, x, *runs):
    """With no absolute tolerance, since a logarithm would magnify that."""
    for run in runs:
        for index, (want, got) in enumerate(zip(tree_leaves(method(x)), run({"x": x.numpy()}).values(), strict=True)):
            assert_allclose(got, want, rtol=1e-4 * want.is_floating_point(), err_msg=f"result {index}")


class Unsuspecting(torch.nn.Module):
    def forward(self, x):
        whole = x.clamp(-40, 40).where(x.abs() < inf, 99).long()
        return (
            (x.max(1), x.argmin(1), x.amin(0), x.cummax(1), x.relu(), x.clamp(min=0), x.clamp(max=x[0, 2])),
            (functional.max_pool1d(x, 2), functional.adaptive_avg_pool1d(x, 4), x.softmax(1), (-x).softmax(1)),
            (x.sort(stable=True), x.sort(descending=True, stable=True), x.topk(2).values),
            (x.atan2(-x[2:]), x.atan2(-x.abs() * 0), (x + 0.0).atan2(-x[2:]), x.double().atan2(-x[2:]).float()),
            (x.erfc(), x.sigmoid(), functional.logsigmoid(x), x[2][x[2] > 99].logsumexp(0), x[x < 5].logsumexp(0)),
            ((whole[2:] ** whole.abs()).sum(0) % 1000, 6 ** whole.abs() % 1000, (whole * 3.0).byte()),
        )


@pytest.mark.slow
def test_a_model_that_does_not_test_for_nan_passes_it_on_with_plain_operators(export):
    graph = export(net := Unsuspecting(), shape=SHAPE)
    assert_exact(net, ROWS, Reference(ir.load(graph.path)).run, library(graph).run)
    assert graph.operators.count("MaxPool") == 1


class Suspecting(torch.nn.Module):
    def forward(self, x):
        return x.isnan().float(), x.max(1), x.argmin(1), functional.max_pool1d(x, 2), x.nanmedian(1).values


def test_the_file_of_a_model_that_tests_for_nan_needs_no_correction(export):
    assert_exact(net := Suspecting(), ROWS, export(net, shape=SHAPE).run)


class Phases(torch.nn.Module):
    def forward(self, x):
        frames = torch.stft(x, 20, 10, window=torch.hann_window(20), center=False, return_complex=True)[:, ::10]
        z = torch.fft.rfft(x[:, :6])[:, ::3]
        parts = torch.view_as_real(frames)
        return parts[..., 1].atan2(parts[..., 0]), z.conj().angle(), (z * x[:, :2]).angle(), torch.fft.ifft(x).angle()


@pytest.mark.slow
def test_the_real_bins_of_a_spectrum_have_pytorchs_phase(export):
    x = torch.randn(6, 50, generator=torch.manual_seed(0)).index_fill(0, torch.tensor(2), 0)
    graph = export(net := Phases(), shape={"x": [6, 50]})
    for run in (graph.run, library(graph).run):
        for want, got in zip(net(x), run({"x": x.numpy()}).values(), strict=True):
            assert_allclose(got, want, atol=1e-3)


class Doubles(torch.nn.Module):
    def forward(self, x):
        wide = x.double()
        window = torch.signal.windows.kaiser(6, dtype=torch.float64) + torch.hann_window(6, dtype=torch.float64)
        mixed = wide @ torch.linalg.inv(window.diag() + 0.1)
        return torch.cat([functional.mish(mixed), functional.hardswish(wide), wide.logaddexp(window)]).float()


def test_an_operator_that_has_no_float64_form_works_in_float32(captured):
    captured(Doubles(), shape=(3, 6), sizes=[(1, 1)])


def test_one_hot_needs_its_number_of_classes(refusal, captured):
    class Net(torch.nn.Module):
        classes = -1

        def forward(self, x):
            return functional.one_hot(x.argmax(-1), self.classes).sum(-1) + functional.one_hot(torch.arange(4)).sum()

    net = Net()
    assert "Give it `num_classes`" in refusal(net, shape={"x": [2, 4]})
    net.classes = 4
    captured(net)


@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_a_mask_may_be_bytes(captured):
    class Net(torch.nn.Module):
        def forward(self, x):
            mask, levels = (x > 0).byte(), (x * 50).abs().byte()
            return torch.where(mask, levels, mask), levels.where(mask, 7), x.where(mask, -x)

    captured(Net())


@pytest.mark.slow
def test_a_seeded_part_of_op_db_is_right_or_refused_on_special_values():
    choices = random.Random(1)
    samples = [
        sample
        for name in choices.sample(list(op_db.operators()), 60)
        for sample in op_db.samples_of(name, ["float32", choices.choice(op_db.DTYPES[1:-1])], 1, special=True)
    ]
    op_db.check(samples)
    assert [str(x) for x in samples if x.verdict not in ("right", "refused")] == []
    assert sum(x.verdict == "right" for x in samples) > 0.6 * len(samples)
