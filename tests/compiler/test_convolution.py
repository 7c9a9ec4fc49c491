"""Convolutions, pools and grouped products, and what is fused into them, against ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.compiler.ir.kernel import Products
from deploykit.compiler.ir.program import KernelCall, statements
from deploykit.compiler.lowering import lower
from deploykit.machines import ISAS
from tests.compiler.running import INSTRUCTION_SETS, SLOW_INSTRUCTION_SETS, artifact, run, side_by_side
from tests.compiler.test_operators import check, graph, ints, normal

NUMBERS = {name: np.float32(value) for name, value in {"zero": 0, "three": 3, "six": 6}.items()}
HARD_SWISH = "s = Add(c, three) k = Clip(s, zero, six) m = Mul(c, k) y = Div(m, six)"


def weights(*shape):
    return normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)


def conv(shape, kernel, attributes="", then="y = Identity(c)", op="Conv", **constants):
    text = f"c = {op}<{attributes or 'group = 1'}>(x, w) {then}"
    return graph(shape, text, w=weights(*kernel), **constants, **{n: v for n, v in NUMBERS.items() if n in then})


CASES = {
    "3x3 with relu and pooling": conv(
        "B,16,5,T",
        (20, 16, 3, 3),
        "pads = [1, 1, 1, 1]",
        "r = Relu(c) y = MaxPool<kernel_shape = [2, 2], strides = [2, 1], pads = [0, 1, 0, 1]>(r)",
    ),
    "two run-time axes": conv("1,17,B,T", (9, 17, 2, 3), "pads = [2, 3, 0, 1], strides = [1, 2], dilations = [2, 2]"),
    "groups by tap": conv("B,32,T", (22, 16, 3), "group = 2, pads = [2, 0]", "y = PRelu(c, p)", p=normal(22, 1)),
    "many narrow groups": conv("B,24,T", (48, 2, 2), "group = 12, pads = [1, 0]", "y = Tanh(c)"),
    "first layer": conv("B,1,4,T", (24, 1, 3, 3), "pads = [1, 1, 1, 1]", "y = LeakyRelu(c)"),
    "depthwise 5x5": conv("B,19,3,T", (19, 1, 5, 5), "group = 19, pads = [2, 2, 2, 2], strides = [2, 1]", HARD_SWISH),
    "depthwise, fixed width": conv("B,32,T,21", (32, 1, 1, 3), "group = 32, pads = [0, 1, 0, 1], strides = [1, 2]"),
    "long depthwise": conv("B,8,T", (8, 1, 15), "group = 8, pads = [20, 9], dilations = [2]"),
    "depth multiplier": conv("B,2,T", (36, 1, 3), 'group = 2, auto_pad = "SAME_LOWER", strides = [2]', "y = Relu(c)"),
    "transposed by tap": conv("B,16,T", (16, 6, 5), "strides = [2], pads = [1, 2]", "y = Relu(c)", "ConvTranspose"),
    "result read twice": conv("B,5,T", (12, 5, 1), then="r = Sigmoid(c) y = Concat<axis = 1>(c, r)"),
    "gated halves": conv("B,5,T", (12, 5, 1), then="p, q = Split<axis = 1, num_outputs = 2>(c) y = Mul(p, q)"),
    "reversed residual": conv(
        "B,16,T",
        (16, 16, 1),
        then="r = Slice(c, a, z, t, a) y = Add(c, r)",
        a=ints(-1),
        z=ints(-(2**62)),
        t=ints(2),
    ),
    "average pool": graph("B,9,5,T", "y = AveragePool<kernel_shape = [2, 3], pads = [1, 1, 0, 1]>(x)"),
    "grouped einsum": graph("B,T,3,7", 'c = Einsum<equation = "btgi,gih->btgh">(x, w) y = Relu(c)', w=normal(3, 7, 20)),
    "einsum, weights first": graph("B,T,4,3", 'y = Einsum<equation = "ohi,btih->obt">(w, x)', w=normal(10, 3, 4)),
    "batched matmul": graph("B,4,T,6", "y = MatMul(x, w)", w=normal(4, 6, 5)),
    "batched matmul, broadcast": graph("B,1,6,T", "y = MatMul(w, x)", w=normal(1, 3, 9, 6)),
    "wide softmax": graph("B,T,1100", "y = Softmax(x)"),
}


def filter_bank(taps, *signs):
    """Sixteen filters for each sign, whose second half mirrors the first."""
    halves = [weights(16, 1, taps) for _ in signs]
    return np.concatenate([w + np.float32(sign) * w[..., ::-1] for w, sign in zip(halves, signs, strict=True)])


BANKS = {"sines and cosines": filter_bank(41, -1, 1), "symmetric filters": filter_bank(32, 1)}
for name, bank in BANKS.items():
    CASES[name] = graph("B,1,T", "y = Conv<strides = [3], pads = [20, 20]>(x, w, b)", w=bank, b=normal(len(bank)))
CASES["residual"] = graph(
    "B,T,24", "m = MatMul(x, w) a = Add(m, b) r = Add(a, x) y = Relu(r)", w=weights(24, 24), b=normal(24)
)
# Below, at and past a tile of eight outputs, and past a tile of the input.
SIZES = [{"B": 1, "T": 1}, {"B": 2, "T": 9}, {"B": 1, "T": 12}, {"B": 3, "T": 59}, {"B": 1, "T": 1103}]


@pytest.mark.parametrize("target", ["host", pytest.param("aarch64", marks=pytest.mark.slow)])
def test_layers_take_run_time_sizes(target):
    check(CASES, target, SIZES if target == "host" else SIZES[:4])


def kernels_of(model):
    return [
        each.kernel for each in statements(lower(ir.from_proto(model)).program.body) if isinstance(each, KernelCall)
    ]


def test_a_mobilenet_block_stores_only_its_layers_results():
    """Channels stay last, nothing is padded, and the biases, activations and the residual take no pass of their own."""
    text = """t = Transpose<perm = [0, 3, 1, 2]>(x)  p = Conv(t, w1)  r = Relu(p)
        c = Conv<group = 32, pads = [1, 1, 1, 1]>(r, w2)  s = Add(c, three)  k = Clip(s, zero, six)  m = Mul(c, k)
        h = Div(m, six)  q = Conv(h, w3)  n = Mul(q, scale)  a = Add(n, t)  y = Transpose<perm = [0, 2, 3, 1]>(a)"""
    shapes = {"w1": (32, 16, 1, 1), "w2": (32, 1, 3, 3), "w3": (16, 32, 1, 1), "scale": (16, 1, 1)}
    model = graph("1,8,T,16", text, **{name: weights(*shape) for name, shape in shapes.items()}, **NUMBERS)
    expand, tiles, border, project = kernels_of(model)
    assert len(expand.phases[0].stores) == len(project.phases[0].stores) == len(border.stores) == 1
    assert len(tiles.stores) == 8 and len(tiles.terms) == 8 * 3
    check({"block": model}, "host", SIZES[:4])


@pytest.mark.parametrize("case", ["grouped einsum", "einsum, weights first", "batched matmul", "many narrow groups"])
def test_constant_weights_take_the_product_kernel(case):
    kernels = kernels_of(CASES[case])
    assert any(isinstance(kernel, Products) for kernel in kernels)
    assert not any(kernel.terms for kernel in kernels if not isinstance(kernel, Products))


@pytest.mark.parametrize("case", BANKS)
def test_symmetric_filters_take_half_the_multiplications(case):
    depths = {kernel.phases[0].layout.depth for kernel in kernels_of(CASES[case]) if isinstance(kernel, Products)}
    assert depths == {(BANKS[case].shape[-1] + 1) // 2}


def quantized(x, top):
    """Each row of `x`, rounded to whole levels of its own peak."""
    peak = np.maximum(abs(x).max(-1, keepdims=True), np.float32(1e-30))
    return np.rint(np.float64(x) * (np.float32(top) / peak)) * (np.float64(peak) / top)


@pytest.mark.parametrize("isa", SLOW_INSTRUCTION_SETS)
def test_integer_convolutions_follow_their_definition(isa):
    """A pixel has a scale of its own. Where the weights' scales differ from tap to tap, a whole patch has one."""
    random, channels, units = np.random.default_rng(0), 21, 24
    levels = random.integers(-127, 128, (units, channels, 3), np.int8)
    rows, by_tap = (np.float32(random.uniform(0.5, 2, shape)) for shape in (units, (channels, 3)))
    layers = [("int8", 127, by_tap[:, :1]), ("int8x15", 127 * 128, by_tap[:, :1]), ("int8", 127, by_tap)]
    text = "d = DequantizeLinear<axis = 0>(q, rows)  w = Mul(d, columns)  y = Conv<pads = [1, 1]>(x, w)"
    models = [graph(f"1,{channels},T", text, q=levels, rows=rows, columns=columns) for *_, columns in layers]
    precisions = {f"{i}_w": precision for i, (precision, *_) in enumerate(layers)}
    x = np.float32(random.normal(size=(1, channels, 61)) * np.logspace(-3, 3, 61))
    folder = artifact(side_by_side(models), INSTRUCTION_SETS[isa], precisions=precisions)
    (results,) = run(folder, [{f"{i}_x": x for i in range(len(layers))}])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(0, 0), (1, 1)]), 3, 1).transpose(1, 2, 0)
    for i, (_, top, columns) in enumerate(layers):
        scaled = windows * columns.T
        rounded = quantized(scaled.reshape(61, 3 // columns.shape[1], -1), top).reshape(scaled.shape)
        exact, tolerance = (scaled, 5e-4) if ISAS[isa].fixed_point else (rounded, 2e-6)  # it has levels of its own
        expected = np.einsum("tkc,uck,u->ut", exact, levels, rows)
        scale = abs(expected).max(0)
        np.testing.assert_allclose(results[f"{i}_y"][0] / scale, expected / scale, atol=tolerance)
