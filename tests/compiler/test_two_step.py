"""The two-step sweep, in every format and on every instruction set."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.compiler.ir.kernel import Product, Products
from deploykit.compiler.ir.program import KernelCall, statements
from deploykit.compiler.lowering import lower
from deploykit.graph.metadata import Metadata
from deploykit.machines import ISAS
from tests.compiler.running import INSTRUCTION_SETS, SLOW_INSTRUCTION_SETS, artifact, run, side_by_side
from tests.compiler.test_recurrent import Layer, check_layers
from tests.formats.definitions import product, rounded, with_weights

WITH_SWEEPS = [case for case in SLOW_INSTRUCTION_SETS if not ISAS[case.values[0]].fixed_point]


def swept_layouts(model, precisions):
    """Of each product that takes the sweep."""
    model = ir.from_proto(model)
    Metadata(precisions=precisions).store(model)
    kernels = [each.kernel for each in statements(lower(model).program.body) if isinstance(each, KernelCall)]
    phases = [phase for kernel in kernels if isinstance(kernel, Products) for phase in kernel.phases]
    return [phase.layout for phase in phases if isinstance(phase, Product) and phase.sweep]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Cell:
    """Its input is narrow and in fp32, so that only the recurrence rounds."""

    def __init__(self, random, op, size, precision):
        self.op, self.size, rows = op, size, (4 if op == "LSTM" else 3) * size
        self.w = np.float32(random.normal(size=(1, rows, 3)))
        self.r = rounded(precision, random.normal(size=(1, rows, size)) / size**0.5)
        extra = ", linear_before_reset = 1" if op == "GRU" else ""
        text = f"g (float[T, 1, 3] x) => (float[] y) {{ y = {op}<hidden_size = {size}{extra}>(x, w, r) }}"
        self.model, precisions = with_weights(text, {"r": self.r}, w=self.w)
        (self.layout,) = swept_layouts(self.model, precisions)
        assert self.layout.precision == precision and self.layout.blocks > 1

    def expected(self, x, y):
        """Each step from the kernel's own last state, so that the same levels are chosen and no error adds up."""
        h = np.pad(y[:-1], [(1, 0), (0, 0)])
        recalled = product(h, self.r, lambda w: w[0], self.layout.block_depth)
        projected = np.float64(x) @ self.w[0].T
        if self.op == "GRU":
            z, reset, _ = np.split(sigmoid(projected + recalled), 3, 1)
            return (1 - z) * np.tanh(projected[:, -self.size :] + reset * recalled[:, -self.size :]) + z * h
        c, states = 0, []
        for i, o, forget, new in (projected + recalled).reshape(len(x), 4, -1):
            c = sigmoid(forget) * c + sigmoid(i) * np.tanh(new)
            states.append(sigmoid(o) * np.tanh(c))
        return np.array(states)


def check_cells(target, shapes, threads=1):
    random = np.random.default_rng(0)
    cells = [Cell(random, *shape) for shape in shapes]
    precisions = {f"{i}_r": cell.r.precision for i, cell in enumerate(cells)}
    folder = artifact(side_by_side([cell.model for cell in cells]), target, threads, precisions=precisions)
    inputs = [np.float32(random.normal(size=(steps, 1, 3))) for steps in (1, 2, 51)]
    results = run(folder, [{f"{i}_x": x for i in range(len(cells))} for x in inputs])
    for x, result in zip(inputs, results, strict=True):
        for i, cell in enumerate(cells):
            y = result[f"{i}_y"][:, 0, 0]
            np.testing.assert_allclose(y, cell.expected(x[:, 0], y), rtol=0, atol=1e-5, err_msg=str(shapes[i]))
    return results


@pytest.mark.parametrize("isa", WITH_SWEEPS)
def test_each_step_follows_its_format(isa):
    """An even number of blocks, and an odd one with padding. One wrong level would be an error of about 1e-3."""
    shapes = [("LSTM", 235, "int8"), ("GRU", 128, "int8x15"), ("GRU", 235, "int8acc16"), ("LSTM", 235, "int4")]
    check_cells(INSTRUCTION_SETS[isa], [*shapes, ("GRU", 128, "fp16")])


def test_threads_change_no_bit():
    shapes = [("LSTM", 400, "int8"), ("LSTM", 400, "int8x15")]
    np.testing.assert_equal(check_cells("host", shapes, threads=3), check_cells("host", shapes))


def test_the_sweep_takes_lengths_first_states_and_both_directions():
    seed, sizes, ops = 20, (128, 235), ("GRU", "LSTM")
    random = np.random.default_rng(seed)
    layers = [Layer(random, op, size, 1) for op in ops for size in sizes]
    swept = [layer for layer in layers if swept_layouts(layer.model(), {})]
    assert {"lengths", "h0"} <= {name for layer in swept for name in layer.given}
    assert {layer.attributes["direction"] for layer in swept} - {"forward"}
    check_layers("host", seed, sizes=sizes, ops=ops, batch=1)
