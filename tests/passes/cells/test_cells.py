from itertools import permutations
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deploykit.graph.build import all_values, make_names_unique
from deploykit.graph.reference import Reference
from tests.passes.graphs import Network, assert_close, assert_valid, eager, fuse_cells, noise, operators, traced

UNITS = 4
# The input is as wide as the state, so that nothing is told apart by its shape.
X, H, C = (noise(3, UNITS, seed=seed) for seed in range(3))


def dense(gates, inputs=UNITS):
    return nn.Linear(inputs, gates * UNITS)


def two_products(function, gates):
    return Network(lambda n, x, h, c: function(n.w(x) + n.r(h), c), w=dense(gates), r=dense(gates))


def lstm_gates(i, f, g, o, c, gate=torch.sigmoid, squash=torch.tanh):
    c = gate(f) * c + gate(i) * squash(g)
    return gate(o) * squash(c), c


def activated_together(a, c):
    i, f, o = a[:, :12].sigmoid().split(UNITS, 1)
    c = a[:, 12:].tanh() * i + c * f
    return c.tanh() * o, c


def joined(n, x, h, c):
    i, g, f, o = n.w(torch.cat([h, x, x * x], -1)).chunk(4, -1)
    return lstm_gates(i, f + 1, g, o, c)


def gru(blend, before=False):
    def forward(n, x, h, c):
        xr, xz, xn = n.w(x).chunk(3, 1)
        hr, hz = n.r(h).chunk(2, 1)
        r, z = (xr + hr).sigmoid(), (hz + xz).sigmoid()
        return blend(z, h, (xn + (n.u(r * h) if before else n.u(h) * r)).tanh())

    return Network(forward, w=dense(3), r=dense(2), u=dense(1))


def joined_gru(n, x, h, c):
    r, z = n.w(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
    return z * h + (1 - z) * n.u(torch.cat([x, r * h], 1)).tanh()


def stacked(n, x, h, c):
    first = n.a(x, (h, c))
    return *first, *n.b(first[0], (c, h))


def lstm_with(**activations):
    return two_products(lambda a, c: lstm_gates(*a.chunk(4, 1), c, **activations), 4)


FUSED = {
    "LSTMCell": (Network(lambda n, x, h, c: n.a(x, (h, c)), a=nn.LSTMCell(4, 4)), "LSTM"),
    "GRUCell": (Network(lambda n, x, h, c: n.a(x, h), a=nn.GRUCell(4, 4)), "GRU"),
    "GRUCell without bias": (Network(lambda n, x, h, c: n.a(x, h), a=nn.GRUCell(4, 4, bias=False)), "GRU"),
    "RNNCell": (Network(lambda n, x, h, c: n.a(x, h), a=nn.RNNCell(4, 4)), "RNN"),
    "relu RNNCell": (Network(lambda n, x, h, c: n.a(x, h), a=nn.RNNCell(4, 4, nonlinearity="relu")), "RNN"),
    "stacked": (Network(stacked, a=nn.LSTMCell(4, 4), b=nn.LSTMCell(4, 4)), "LSTM"),
    "activated together": (two_products(activated_together, 4), "LSTM"),
    "interleaved": (two_products(lambda a, c: lstm_gates(*(a[:, k::4] for k in range(4)), c), 4), "LSTM"),
    "joined, with a forget bias": (Network(joined, w=dense(4, 12)), "LSTM"),
    "a layer for each gate": (
        Network(
            lambda n, x, h, c: lstm_gates(*(n[k](torch.cat([x, h], 1)) for k in "ifgo"), c),
            **{k: dense(1, 8) for k in "ifgo"},
        ),
        "LSTM",
    ),
    "hard sigmoid": (lstm_with(gate=F.hardsigmoid), "LSTM"),
    "clipped line": (lstm_with(gate=lambda a: (0.2 * a + 0.5).clamp(0, 1), squash=torch.relu), "LSTM"),
    "memory scaled first": (two_products(lambda a, c: lstm_gates(*a.chunk(4, 1), c * c[:, :1]), 4), "LSTM"),
    "reset after": (gru(lambda z, h, n: (1 - z) * n + z * h), "GRU"),
    "reset before": (gru(lambda z, h, n: n + z * (h - n), before=True), "GRU"),
    "update swapped": (gru(lambda z, h, n: h + z * (n - h)), "GRU"),
    "ones_like": (gru(lambda z, h, n: (torch.ones_like(z) - z) * h + z * n, before=True), "GRU"),
    "joined GRU": (Network(joined_gru, w=dense(2, 8), u=dense(1, 8)), "GRU"),
}


def peephole(a, c):
    i, f, g, o = a.chunk(4, 1)
    return lstm_gates(i + c, f + c, g, o, c)


NEAR_MISSES = {
    "peepholes": two_products(peephole, 4),
    "gates normalised": two_products(lambda a, c: lstm_gates(*F.layer_norm(a, [16]).chunk(4, 1), c), 4),
    "gates returned": two_products(lambda a, c: (*lstm_gates(*a.chunk(4, 1), c), a), 4),
    "rows reversed": two_products(lambda a, c: lstm_gates(*a.flip(0).chunk(4, 1), c), 4),
    "one memory for all rows": two_products(lambda a, c: lstm_gates(*a.chunk(4, 1), c[:1]), 4),
    "one gate for all units": two_products(lambda a, c: lstm_gates(a[:, :1], *a.chunk(4, 1)[1:], c), 4),
    "wider clip": lstm_with(gate=lambda a: a.clamp(-1, 1)),
    "no blend": gru(lambda z, h, n: (1 + z) * n + z * h),
    "another state blended": gru(lambda z, h, n: (1 - z) * n + z * h.sin()),
    "a dense layer": Network(lambda n, x, h, c: (n.w(x) + n.r(h)).tanh().sum(1), w=dense(1), r=dense(1)),
}


def fused(network, axes):
    model = traced(network, x=(X, axes), h=(H, axes), c=(C, axes))
    fuse_cells(model)
    assert_valid(model)
    feeds = {value.name: {"x": X, "h": H, "c": C}[value.name] for value in model.graph.inputs}
    assert_close(Reference(model).run(feeds).values(), eager(network, X, H, C))
    return operators(model)


@pytest.mark.parametrize("axes", [{}, {0: "batch"}])
@pytest.mark.parametrize("name", FUSED)
def test_cells_become_standard_nodes(name, axes):
    network, expected = FUSED[name]
    found = fused(network, axes)
    assert found[expected] and not found["MatMul"] + found["Gemm"]


@pytest.mark.parametrize("order", list(permutations(range(4)))[::5])
def test_any_gate_order(order):
    assert fused(two_products(lambda a, c: lstm_gates(*(a.split(UNITS, 1)[k] for k in order), c), 4), {})["LSTM"] == 1


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_a_cell_stays(name):
    assert not fused(NEAR_MISSES[name], {}).keys() & {"LSTM", "GRU", "RNN"}


def test_unrolled_steps_share_their_weights():
    def forward(n, x, h, c):
        for _ in range(5):
            h = n.a(x := x.sin(), h)
        return h

    network = Network(forward, a=nn.GRUCell(4, 4))
    model = traced(network, x=X, h=H, c=C)
    fuse_cells(model)
    layers = [node for node in model.graph if node.op_type == "GRU"]
    assert len(layers) == 5 and len({node.inputs[1] for node in layers}) == 1
    assert_close(Reference(model).run({"x": X, "h": H}).values(), eager(network, X, H, C))


KERAS = Path(__file__).parents[2] / "frontends" / "keras"


@pytest.mark.parametrize("name", ["gru", "backwards", "masked_lstm", "masked_gru", "masked_bilstm", "masked_bigru"])
def test_keras_loops_become_layers_with_one_copy_of_each_weight(name):
    def weights():
        return sum(v.const_value.size for v in all_values(model.graph) if v.const_value and v.const_value.size > 50)

    model, sample = ir.load(KERAS / f"{name}.onnx"), np.load(KERAS / f"{name}.npz")
    make_names_unique(model.graph)
    before = weights()
    fuse_cells(model)
    assert_valid(model)
    assert not operators(model).keys() & {"Loop", "Scan", "MatMul", "Gemm"}
    assert weights() <= before
    assert_close(Reference(model).run({"x": sample["x"]}).values(), [sample["output"]])
