"""Loops around cells. The oracle is ONNX Runtime on the loop as it was written."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import deploykit
from deploykit.graph.build import Builder, new_model
from deploykit.graph.edit import attribute
from deploykit.graph.reference import Reference
from tests.passes.graphs import assert_close, assert_valid, eager, fuse_cells, noise, operators, traced

ROWS = ["B", 4]
# Whole, with gaps, late to start, and empty.
MASK = np.array([[1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0], [0, 0, 1, 0, 1, 1], [0, 0, 0, 0, 0, 0]], bool).T[..., None]
FEEDS = {"x": noise(6, 4, 4), "mask": MASK} | {f"first{k}": noise(4, 4, seed=k) for k in range(3)}


def lstm(b, x, h, c):
    gates = b.Add(b.MatMul(x, noise(4, 16)), b.Gemm(h, noise(4, 16, seed=1), noise(16)))
    i, f, g, o = b.Split(gates, axis=1, outputs=4)
    c = b.Add(b.Mul(b.Sigmoid(f), c), b.Mul(b.Sigmoid(i), b.Tanh(g)))
    return b.Mul(b.Sigmoid(o), b.Tanh(c)), c


def rnn(b, x, h):
    return b.Tanh(b.MatMul(b.Concat(x, h, axis=1), noise(8, 4)))


def where(b, mask, new, old):
    return b.Where(b.Tile(mask, [1, 4]), new, old)


def inverted(b, mask, new, old):
    return b.Where(b.Not(mask), old, new)


def products(b, mask, new, old):
    weight = b.Cast(mask, to=ir.DataType.FLOAT)
    return b.Add(b.Mul(old, b.Sub(1.0, weight)), b.Mul(weight, new))


def looped(step, states=3, trips=lambda b, length: length, scan=None):
    """`step(b, x, mask, *states)` gives the new states, then the step's outputs."""
    model = new_model("loop")
    b = Builder(model.graph)
    x, mask = b.input("x", np.float32, ["T", *ROWS]), b.input("mask", bool, ["T", "B", 1])
    firsts = [b.input(f"first{k}", np.float32, ROWS) for k in range(3)][:states]
    body = b.subgraph("body")
    if scan is None:
        time, going = body.input("time", np.int64, []), body.input("going", bool, [])
        old = [body.input("state", np.float32) for _ in firsts]
        results = step(body, body.Gather(x, time), body.Gather(mask, time), *old)
        count = trips(b, b.Gather(b.Shape(x), 0))
        outputs = b.Loop(count, True, *firsts, body=body.finish(going, *results), outputs=len(results))
    else:
        old = [body.input("state", np.float32) for _ in firsts]
        results = step(body, body.input("x", np.float32), body.input("mask", bool), *old)
        sequences = b.Transpose(x, perm=[1, 2, 0]), mask
        layout = {"num_scan_inputs": 2, "scan_input_axes": [-1, 0], **scan}
        outputs = b.Scan(*firsts, *sequences, body=body.finish(*results), outputs=len(results), **layout)
    for index, value in enumerate(outputs):
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([None] * (2 + (index >= states)))
    b.finish(*outputs)
    return model


def fused(model):
    expected = Reference(model).run(FEEDS)
    fuse_cells(model)
    assert_valid(model)
    results = Reference(model).run(FEEDS)
    assert list(results) == list(expected)
    assert_close(results.values(), expected.values())
    return operators(model)


def masked(select, skipped):
    def step(b, x, mask, h, c, latest):
        new_h, new_c = lstm(b, x, h, c)
        output = select(
            b, mask, new_h, {"zeros": b.constant(np.zeros(4, np.float32)), "state": h, "latest": latest}[skipped]
        )
        return select(b, mask, new_h, h), select(b, mask, new_c, c), output, output

    return step


@pytest.mark.parametrize("skipped", ["zeros", "state", "latest"])
@pytest.mark.parametrize("select", [where, inverted, products])
def test_masks_with_gaps(select, skipped):
    found = fused(looped(masked(select, skipped)))
    assert found["LSTM"] == 1 and not found["Loop"] + found["Scan"]


def test_masked_artifact(tmp_path):
    model = looped(masked(products, "latest"))
    ir.save(model, tmp_path / "m.onnx")
    deploykit.compile(tmp_path / "m.onnx", tmp_path / "m")
    assert_close(deploykit.load(tmp_path / "m").run(FEEDS).values(), Reference(model).run(FEEDS).values())


def stack(b, x, mask, h, c, top):
    h, c = lstm(b, b.Relu(b.Gemm(x, noise(4, 4), noise(4), alpha=0.5, transB=1)), h, c)
    top = rnn(b, b.Add(h, x), top)
    return h, c, top, b.Softmax(b.MatMul(b.Concat(top, h, axis=1), noise(8, 3)), axis=1)


def test_a_masked_simple_rnn():
    found = fused(looped(lambda b, x, mask, h: [products(b, mask, rnn(b, x, h), h)] * 2, states=1))
    assert found["RNN"] == 1 and not found["Scan"]


def test_gates_with_weights_of_their_own_are_not_taken_for_simple_cells():
    def step(b, x, mask, h):
        def gate(seed, state):
            return b.Gemm(state, noise(4, 4, seed=seed), b.MatMul(x, noise(4, 4, seed=seed + 3)), beta=0.5)

        z, r = b.Sigmoid(gate(0, h)), b.Sigmoid(gate(1, h))
        return [b.Add(h, b.Mul(z, b.Sub(b.Tanh(gate(2, b.Mul(r, h))), h)))] * 2

    found = fused(looped(step, states=1))
    assert found["GRU"] == 1 and not found["Scan"] + found["RNN"]


BACKWARDS = {"scan_input_directions": [1, 1], "scan_output_directions": [1], "scan_output_axes": [1]}


@pytest.mark.parametrize("scan", [None, {}, BACKWARDS])
def test_a_stack_with_work_before_and_after(scan):
    found = fused(looped(stack, scan=scan))
    assert found["LSTM"] == found["RNN"] == 1 and not found["Loop"] + found["Scan"]


def unmasked_output(b, x, mask, h, c):
    new_h, new_c = lstm(b, x, h, c)
    return where(b, mask, new_h, h), where(b, mask, new_c, c), new_h


def unmasked_memory(b, x, mask, h, c):
    new_h, c = lstm(b, x, h, c)
    return where(b, mask, new_h, h), c


def reset_by_mask(b, x, mask, h, c):
    return [where(b, mask, state, 0.0) for state in lstm(b, x, h, c)]


def soft_mask(b, x, mask, h, c):
    weight = b.Sigmoid(b.ReduceSum(x, [1]))
    return [products(b, weight, new, old) for new, old in zip(lstm(b, x, h, c), (h, c), strict=True)]


NOT_LAYERS = {
    "an output from skipped steps": unmasked_output,
    "memory that ignores the mask": unmasked_memory,
    "a mask that resets": reset_by_mask,
    "a soft mask": soft_mask,
    "swapped states": lambda b, x, mask, h, c: lstm(b, x, h, c)[::-1],
    "state fed to the input": lambda b, x, mask, h, c: lstm(b, b.Mul(x, c), h, c),
    "the memory of every step": lambda b, x, mask, h, c: (*(new := lstm(b, x, h, c)), new[1]),
    "the old state of every step": lambda b, x, mask, h, c: (*lstm(b, x, h, c), h),
}


@pytest.mark.parametrize("name", NOT_LAYERS)
def test_a_loop_that_is_no_layer_keeps_a_fused_step(name):
    found = fused(looped(NOT_LAYERS[name], states=2))
    assert found["LSTM"] == found["Scan"] == 1


@pytest.mark.parametrize(("axis", "scans"), [(1, 0), (0, 1)])
def test_a_masked_step_may_mix_its_units_but_not_its_rows(axis, scans):
    def step(b, x, mask, h):
        new = rnn(b, x, h)
        centred = b.Slice(b.Sub(new, b.ReduceMean(new, axes=[axis])), [0], [4], [1], [2])
        return b.Where(mask, new, h), b.Where(mask, b.Softmax(centred, axis=axis), 0.0)

    assert fused(looped(step, 1))["Scan"] == scans


def test_a_loop_that_stops_short_stays():
    assert fused(looped(stack, trips=lambda b, length: b.Sub(length, 1)))["Loop"] == 1


def test_what_never_changes_is_not_carried():
    model = looped(lambda b, x, mask, h, scale: (b.Sin(b.Add(b.Mul(h, scale), x)), scale, scale), states=2)
    fused(model)
    (scan,) = (node for node in model.graph if node.op_type == "Scan")
    assert len(scan.inputs) - attribute(scan, "num_scan_inputs") == 1


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTMCell(4, 4), nn.Linear(8, 4)

    def forward(self, x):
        h, c, below, above = torch.zeros(x.size(0), 4), torch.zeros(x.size(0), 4), [], []
        for t in range(x.size(1)):
            h, c = self.first(x[:, t], (h, c))
            below.append(h)
        y = torch.stack(below, 1)
        for t in range(y.size(1)):
            h = torch.tanh(self.second(torch.cat([y[:, t], h], 1)))
            above.append(h.unsqueeze(1))
        return torch.cat(above, 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_loops_that_fill_lists():
    torch.manual_seed(0)
    network, x = Scripted(), noise(3, 7, 4)
    model = traced(torch.jit.script(network), x=(noise(2, 5, 4), {0: "B", 1: "T"}))
    fuse_cells(model)
    assert_valid(model)
    assert not operators(model).keys() & {"Loop", "Scan", "SequenceEmpty"}
    assert_close(Reference(model).run({"x": x}).values(), eager(network, x))
