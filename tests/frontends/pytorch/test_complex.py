"""Complex tensors, which the graph holds as pairs of real ones."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn


class StateSpace(nn.Module):
    def __init__(self):
        super().__init__()
        self.drive = nn.Parameter(torch.randn(4, 3, dtype=torch.cfloat))
        self.register_buffer("pole", torch.polar(torch.rand(3), torch.randn(3)))

    def forward(self, x):
        h, states = torch.zeros(x.size(0), 3, dtype=torch.cfloat), []
        marks = torch.ones(x.size(1), dtype=torch.complex64)
        for t in range(x.size(1)):
            h = self.pole * h + x[:, t].to(torch.cfloat) @ self.drive
            if h.abs().mean() > 2:
                h = h.conj() / (1 + 1j)
            else:
                marks[t] *= h.mean()
            states.append(h)
        return torch.view_as_real(torch.stack(states, 1)), torch.view_as_real(marks), h.imag

    def in_place(self, x):
        z = torch.complex(x, x)
        same, row = z, z[:, 0]
        z *= 1 - 2j
        row += x[:, -1]
        z.real = z.imag.sin()
        z[..., 1:3].div_(self.pole[:2]).exp_()
        parts = x.clone()
        torch.view_as_complex(parts.unflatten(-1, (2, 2))).mul_(1j)
        assert isinstance(z, torch.Tensor) and torch.is_tensor(z) and z.is_complex()
        return torch.view_as_real(same), parts, x, sum(frame.real for frame in z.unbind(1))

    def through_a_view(self, x):
        z = torch.complex(x, x)
        torch.view_as_real(z)[..., 0] = 0
        return z.abs()

    def long_transforms(self, x):
        spectrum = torch.fft.rfft(x.flatten(1), 4096, norm="ortho")
        return (
            spectrum.imag[:, ::100],
            torch.fft.irfft(spectrum * 1j)[:, :9],
            torch.fft.ifft(spectrum, 4096).imag[:, :9],
        )

    def whole_length(self, x):
        return torch.fft.irfft(torch.fft.rfft(x, 2 * x.size(1), 1).square(), dim=1)[:, : x.size(1)]

    def fixed_length(self, x):
        return torch.fft.irfft(torch.fft.rfft(x, 64, 1).square(), dim=1)[:, : x.size(1)]


@pytest.mark.parametrize("method", ["forward", "in_place", "long_transforms"])
def test_complex_tensors_in_loops_branches_and_writes(captured, method):
    captured(getattr(StateSpace(), method))


def test_a_write_through_a_real_view_is_refused(refusal):
    assert "test_complex.py" in refusal(StateSpace().through_a_view, shape={"x": ["T", 4]})


def test_an_fft_of_dynamic_length_has_a_way_out(export, refusal):
    net, x = StateSpace(), torch.randn(1, 9, 4)
    message = refusal(net.whole_length, shape={"x": [1, "T", 4]})
    assert "2 * x.size(1)" in message and "a fixed `n`" in message
    for graph in (
        export(net.fixed_length, shape={"x": [1, "T", 4]}, limit={"T": 32}),
        export(net.whole_length, shape={"x": [1, 9, 4]}),
    ):
        assert_allclose(graph.run({"x": x})["output"], net.whole_length(x), atol=1e-4)


class Resonator(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.h, self.pole = first, torch.polar(torch.rand(4), torch.randn(4))
        self.register_buffer("total", torch.full((4,), 1j))

    def forward(self, x):
        self.h = x * 1j if self.h is None else self.pole * self.h + x
        self.total += self.h
        return (self.h * self.total).real


@pytest.mark.parametrize("first", [None, torch.full((4,), 1 - 2j)])
def test_a_complex_state_is_kept_from_call_to_call(export, first):
    from deploykit.graph.files import load_model
    from deploykit.graph.reference import Reference

    graph, x = export(net := Resonator(first), shape={"x": [4]}), torch.randn(6, 4)
    got = Reference(load_model(graph.path)).run_sample({"x": x.numpy()})["output"]
    assert_allclose(got, np.stack([net(frame) for frame in x]), atol=1e-4)
