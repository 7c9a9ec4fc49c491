"""Operators with dynamic dimensions, and random chains of them, against ONNX Runtime."""

import math

import numpy as np
import onnxruntime
import pytest

from tests.compiler.running import artifact, parse, run, side_by_side

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RANDOM.normal(size=shape))


def ints(*values):
    return np.array(values, np.int64)


def graph(shape, body, result="float", **constants):
    return parse(f"g (float[{shape}] x) => ({result}[] y) {{ {body} }}", **constants)


def convolution(op, shape, weights, attributes, outputs):
    return graph(shape, f"y = {op}<{attributes}>(x, w, b)", w=normal(*weights), b=normal(outputs))


LENGTH = "s = Shape<start = 1, end = 2>(x) n = Squeeze(s) "
CASES = {
    "causal convolution": convolution("Conv", "B,5,T", (19, 5, 3), "pads = [4, 0], dilations = [2]", 19),
    "strided convolution": convolution("Conv", "B,3,T,7", (6, 3, 3, 2), 'auto_pad = "SAME_UPPER", strides = [2, 3]', 6),
    "grouped convolution": convolution("Conv", "B,6,T", (36, 2, 2), "group = 3, pads = [1, 1]", 36),
    "small groups": convolution("Conv", "B,6,T", (4, 3, 2), "group = 2, pads = [1, 1]", 4),
    "depthwise": convolution("Conv", "B,20,T,3", (40, 1, 3, 3), "group = 20, pads = [1, 1, 1, 1]", 40),
    "transposed": convolution(
        "ConvTranspose", "B,4,T", (4, 5, 5), "strides = [3], pads = [1, 2], output_padding = [1]", 5
    ),
    "transposed groups": convolution(
        "ConvTranspose", "B,4,T,2", (4, 3, 2, 3), "group = 2, strides = [2, 1], dilations = [3, 2]", 6
    ),
    "transposed depthwise": convolution("ConvTranspose", "B,9,T", (9, 1, 3), "group = 9, strides = [2]", 9),
    "max pool": graph("B,3,T", "y = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1>(x)"),
    "average pool": graph("B,17,T", "y = AveragePool<kernel_shape = [3], pads = [2, 1]>(x)"),
    "power pool": graph("B,3,T", "y = LpPool<kernel_shape = [3], strides = [2], pads = [1, 1], p = 3>(x)"),
    "local response": graph("B,7,T,2", "y = LRN<size = 3, alpha = 0.5>(x)"),
    "mel bands": graph(
        "B,T,33",
        "m = MelWeightMatrix(n, d, r, a, z) y = MatMul(x, m)",
        **dict(zip("ndraz", [*ints(20, 64, 16000), *np.float32([60, 7800])], strict=True)),
    ),
    "attention": graph("B,T,12", "k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x)"),
    "softmax over time": graph("B,T,3", "y = LogSoftmax<axis = 1>(x)"),
    "layer norm": graph("B,T,21", "y = LayerNormalization(x, g, b)", g=normal(21), b=normal(21)),
    "instance norm": graph("B,4,T", "y = InstanceNormalization(x, g, b)", g=normal(4), b=normal(4)),
    "weights on the left": graph("B,5,T", "y = MatMul(w, x)", w=normal(33, 5)),
    "einsum": graph("B,T,5", 'y = Einsum<equation = "btc,bsc->bts">(x, x)'),
    "all but the last": graph("B,T,3", "y = Slice(x, a, z, t)", a=ints(0), z=ints(-1), t=ints(1)),
    "the last eight, reversed": graph(
        "B,T,3", "y = Slice(x, a, z, t, p)", a=ints(-1), z=ints(-9), t=ints(1), p=ints(-1)
    ),
    "every third": graph("B,T", "y = Slice(x, a, z, t, p)", a=ints(1), z=ints(2**63 - 1), t=ints(1), p=ints(3)),
    "joined in time": graph("B,T,3", "r = Relu(x) y = Concat<axis = 1>(x, r, x)"),
    "rolled twice": graph(
        "B,T",
        LENGTH + "k = Mod(p, s) a = Slice(x, k, s, t) b = Slice(x, o, k, t) r = Concat<axis = 1>(a, b) "
        "j = Mod(q, s) c = Slice(r, j, s, t) d = Slice(r, o, j, t) u = Concat<axis = 1>(c, d) y = Add(u, r)",
        **dict(zip("otpq", ints([0], [1], [3], [-5]), strict=True)),
    ),
    "edge pad": graph("B,T", 'y = Pad<mode = "edge">(x, p)', p=ints(0, 3, 1, 2)),
    "tiled": graph("B,T,2", "y = Tile(x, r)", r=ints(2, 3, 2)),
    "reshaped across a transpose": graph(
        "B,T,6", "t = Transpose<perm = [1, 2, 0]>(x) y = Reshape(t, s)", s=ints(3, -1, 2)
    ),
    "positions": graph(
        "B,T", LENGTH + "r = Range(o, n, p) f = Cast<to = 1>(r) y = Add(x, f)", o=np.int64(0), p=np.int64(1)
    ),
    "half the length": graph(
        "B,T",
        LENGTH + "f = Cast<to = 1>(s) h = Div(f, two) c = Ceil(h) z = Cast<to = 7>(c) y = Slice(x, a, z, t)",
        two=np.float32(2),
        a=ints(0),
        t=ints(1),
    ),
    "causal mask": graph("B,T,T", "y = Trilu<upper = 0>(x)"),
    "running sum": graph("B,T,18", "y = CumSum<reverse = 1, exclusive = 1>(x, t)", t=np.int64(1)),
    "sorted": graph("B,T,2", LENGTH + "y, i = TopK<axis = 1>(x, s)"),
    "best step": graph("B,T,5", "y = ArgMax<axis = 1>(x)", "int64"),
    "gathered by rank": graph("B,T", LENGTH + "v, i = TopK(x, s) y = ScatterElements<axis = 1>(x, i, x)"),
    "upsampled": graph("B,2,T", 'y = Resize<mode = "linear">(x, "", s)', s=np.float32([1, 1, 2])),
    "spectrogram": graph(
        "B,T",
        "p = Pad(x, e) u = Unsqueeze(p, t) y = STFT(u, h, w)",
        e=ints(0, 40, 0, 40),
        t=ints(2),
        h=np.int64(7),
        w=normal(80) / 8,
    ),
}


def check(models, target, sizes):
    """ONNX Runtime runs each model alone, and the artifact all of them at once."""
    folder = artifact(side_by_side(list(models.values())), target)
    shapes = [model.graph.input[0].type.tensor_type.shape.dim for model in models.values()]
    calls = [
        {f"{i}_x": normal(*(at.get(d.dim_param, d.dim_value) for d in s)) for i, s in enumerate(shapes)} for at in sizes
    ]
    results = run(folder, calls)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    for i, (name, model) in enumerate(models.items()):
        model.graph.output[0].type.tensor_type.ClearField("shape")
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        for call, got in zip(calls, results, strict=True):
            (expected,) = session.run(None, {"x": call[f"{i}_x"]})
            np.testing.assert_allclose(got[f"{i}_y"], expected, rtol=1e-4, atol=1e-4, err_msg=name, strict=True)


SIZES = [{"B": 1, "T": 1}, {"B": 2, "T": 5}, {"B": 1, "T": 16}, {"B": 3, "T": 67}]


@pytest.mark.parametrize("target", ["host", pytest.param("rk3588", marks=pytest.mark.slow)])
def test_operators_take_run_time_sizes(target):
    check(CASES, target, SIZES)


def random_chain(random, length=6):
    """Moves, joins and reductions on a tensor of three axes, which all fuse into few kernels."""
    steps = {
        "transpose": lambda: (f"Transpose<perm = {random.permutation(3).tolist()}>(X)", []),
        "slice": lambda: ("Slice(X, A, B, C, D)", [[-99 if step > 0 else -1], [99 * step], [axis], [step]]),
        "pad": lambda: ("Pad(X, A)", [random.integers(0, 3, 6)]),
        "join": lambda: (f"Concat<axis = {axis}>(X, X)", []),
        "fold": lambda: ("Reshape(X, A)", [random.permutation([-1, 1, 1])]),
        "split": lambda: ("Reshape(X, A)", [[0, -1, 1]]),
        "tile": lambda: ("Tile(X, A)", [random.integers(1, 3, 3)]),
        "gather": lambda: (f"Gather<axis = {axis}>(X, A)", [random.integers(-1, 1, 3)]),
        "tanh": lambda: ("Tanh(X)", []),
        "mean": lambda: ("ReduceMean(X, A)", [[axis]]),
    }
    lines, constants = [], {}
    for i, kind in enumerate(random.choice(list(steps), length)):
        axis, step = random.integers(3), random.choice([-2, -1, 2, 3])
        call, values = steps[kind]()
        op, _, arguments = call.rpartition("(")
        for letter, value in zip("ABCD", values, strict=False):
            constants[f"{letter.lower()}{i}"], arguments = (
                ints(*value),
                arguments.replace(letter, f"{letter.lower()}{i}"),
            )
        lines.append(f"v{i} = {op}({arguments.replace('X', f'v{i - 1}' if i else 'x')}")
    shape = ",".join(random.permutation([random.choice(["B", "3"]), random.choice(["T", "4", "33"]), "6"]))
    return " ".join(lines), graph(shape, " ".join(lines) + f" y = Identity(v{length - 1})", **constants)


def test_random_chains_of_moves():
    random = np.random.default_rng(1)
    check(dict(random_chain(random) for _ in range(30)), "host", [*SIZES[:2], {"B": 3, "T": 19}])


def test_functions_are_accurate_over_their_whole_range():

    truths = {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)}
    truths |= {"Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Softplus": lambda x: np.logaddexp(x, 0)}
    magnitudes = np.r_[np.logspace(-30, 38, 3000), np.linspace(0, 87, 6000), np.inf]
    x = np.float32(np.r_[magnitudes, -magnitudes, np.nan])
    folder = artifact(side_by_side([graph("T", f"y = {op}(x)") for op in truths]))
    (results,) = run(folder, [{f"{i}_x": x for i in range(len(truths))}])
    for i, (op, truth) in enumerate(truths.items()):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(results[f"{i}_y"], np.float32(truth(np.float64(x))), 5e-7, 2e-38, err_msg=op)
    saturated = results["2_y"][np.abs(x) > 11]
    assert set(saturated) == {-1, 1}
