"""The arithmetic of cores with no FPU. The host runs it too, and one test holds the cores to the host's bits."""

import re
from itertools import product

import numpy as np
import onnx
import pytest

import deploykit
from tests.artifact.subjects import tool
from tests.compiler.recurrent_reference import reference
from tests.compiler.running import artifact, parse, run, side_by_side
from tests.formats.definitions import rounded, with_weights

UNITS = 12
MAGNITUDES = np.r_[np.linspace(0, 22, 1500), np.logspace(-30, 30, 100)]
SWEEP = np.float32(np.r_[MAGNITUDES, -MAGNITUDES])


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    path = tmp_path_factory.mktemp("targets") / "fixed.toml"
    path.write_text('base = "host"\nfixed_point = true')
    return path


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def weights_of(random, *shape):
    """None rounds to 0, so every gate feels an input that drowns the others."""
    return random.uniform(0.02, 0.4, (1, *shape)) * random.choice([-1, 1], shape)


def recurrent(op, seed=0, bias=None, inputs=UNITS, gain=1.0, **attributes):
    """Its model, and a function that gives its results in float64."""
    random, rows = np.random.default_rng(seed), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * UNITS
    weights = {n: rounded("int8x15", gain * weights_of(random, rows, d)) for n, d in (("w", inputs), ("r", UNITS))}
    bias = np.float32(random.normal(0, 0.3, (1, 2 * rows)) if bias is None else bias * np.ones((1, 2 * rows)))
    attributes["hidden_size"] = UNITS
    stated = ", ".join(f"{name} = {value}".replace("'", '"') for name, value in attributes.items())
    outputs = "y, h, last" if op == "LSTM" else "y, last"
    text = f"g (float[T, 1, {inputs}] x) => (float[] y, float[] last) {{ {outputs} = {op}<{stated}>(x, w, r, b) }}"

    def expected(x):
        y, *states = reference(op, attributes, np.float64(x), weights["w"].values, weights["r"].values, bias)
        return {"y": y, "last": states[op == "LSTM"]}

    return with_weights(text, weights, b=bias)[0], expected


def dense(nodes):
    """`y` from `t`, whose one unit is the input with only the rounding of a row to 15 bits."""
    text = f"g (float[N, 1] x) => (float[] y, float[] plain) {{ t = MatMul(x, w) {nodes} plain = MatMul(x, r) }}"
    weights = {name: rounded("int8", np.full((1, 1), 127.0), 0) for name in "wr"}
    return with_weights(text, weights, **{name: np.float32(x) for name, x in {"zero": 0, "six": 6}.items()})[0]


def results_of(models, target, *calls):
    """For each call, each model's outputs."""
    precisions = {f"{i}_{name}": "int8x15" for i in range(len(models)) for name in "wr"}
    folder = artifact(side_by_side(models), target, precisions=precisions)
    found = run(folder, [{f"{i}_x": np.float32(x) for i, x in enumerate(call)} for call in calls])
    return [
        [
            {name.partition("_")[2]: x for name, x in each.items() if name.startswith(f"{i}_")}
            for i in range(len(models))
        ]
        for each in found
    ]


CELLS = [
    recurrent("LSTM"),
    recurrent("LSTM", inputs=2, clip=3.0),
    recurrent("GRU", linear_before_reset=1),
    recurrent("GRU"),
    recurrent("RNN", gain=0.5, activations=["Relu"]),
]
# The nodes, their function, and the error that is allowed: relative, and absolute.
ACTIVATIONS = [
    ("y = Tanh(t)", np.tanh, 0, 1e-6),
    ("y = Sigmoid(t)", sigmoid, 3e-5, 1e-37),
    ("y = Exp(t)", np.exp, 3e-5, 1e-37),
    ("y = Clip(t, zero, six)", lambda t: t.clip(0, 6), 1e-7, 0),
    ("y = LeakyRelu<alpha = 0.25>(t)", lambda t: np.maximum(t, t / 4), 1e-4, 0),
    ("y = Softsign(t)", lambda t: t / (1 + abs(t)), 1e-4, 0),
    ("s = Div(t, six) y = Mul(s, t)", lambda t: t * t / 6, 1e-4, 1e-37),
    ("y = Softplus(t)", lambda t: np.logaddexp(0, t), 1e-4, 1e-7),
]


def noise(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape)


def cell_inputs(steps):
    return [noise(steps, 1, model.graph.input[0].type.tensor_type.shape.dim[2].dim_value) for model, _ in CELLS]


def test_cells_follow_float64_at_any_level_and_nan_shows(host):
    calls = [[x * gain for x in cell_inputs(40)] for gain in (1, 1e-20, 0)]
    spoiled = cell_inputs(3)
    for x in spoiled:
        x[1, 0, 0] = np.nan
    *results, with_nan = results_of([model for model, _ in CELLS], host, *calls, spoiled)
    for call, each in zip(calls, results, strict=True):
        for x, got, (_, expected) in zip(call, each, CELLS, strict=True):
            np.testing.assert_allclose(got["y"], expected(x)["y"], atol=5e-4)
    assert all(np.isfinite(got["y"][0]).all() and np.isnan(got["y"][1:]).all() for got in with_nan)


def test_activations_keep_their_stated_error(host):
    (results,) = results_of(
        [dense(nodes) for nodes, *_ in ACTIVATIONS], host, [SWEEP[:, None] / 127] * len(ACTIVATIONS)
    )
    for got, (nodes, function, relative, absolute) in zip(results, ACTIVATIONS, strict=True):
        np.testing.assert_allclose(got["plain"].ravel()[abs(SWEEP) > 1e-24], SWEEP[abs(SWEEP) > 1e-24], rtol=2e-4)
        with np.errstate(over="ignore"):
            expected = np.float32(function(np.float64(got["plain"])))
        np.testing.assert_allclose(got["y"], expected, relative, absolute, err_msg=nodes)
    assert abs(results[0]["y"]).max() == 1


def test_functions_apart_from_a_layer_keep_a_small_relative_error(host):
    x = np.float32(np.logspace(-6, 1.9, 5000) * np.resize([1, -1], 5000))
    alone = parse("g (float[N] x) => (float[] y, float[] e) { y = Tanh(x) e = Exp(x) }")
    ((got, _),) = results_of([alone, dense("y = Relu(t)")], host, [x, x[:, None]])
    np.testing.assert_allclose([got["y"], got["e"]], [np.tanh(np.float64(x)), np.exp(np.float64(x))], rtol=2e-5)


def test_quiet_streams_stay_exact_and_silence_ends_in_zeros(host):
    """With forget gates that remember for 150 steps, rounding to nearest would leave a state stuck above zero."""
    long_memory = np.zeros((2, 4, UNITS))
    long_memory[0, 2] = 5
    cells = [recurrent("LSTM", bias=long_memory.ravel(), gain=0.002), recurrent("GRU", bias=0, linear_before_reset=1)]
    x = np.concatenate([noise(200, 1, UNITS), np.zeros((6000, 1, UNITS))])
    loud, quiet = results_of([model for model, _ in cells], host, [x, x], [x[:200] * 0.1, x[:200] * 1e-4])
    assert all(got["y"][:200].all() and not got["y"][-100:].any() and not got["last"].any() for got in loud)
    for got, (_, expected), gain in zip(quiet, cells, (0.1, 1e-4), strict=True):
        want = expected(x[:200] * gain)["y"]
        assert np.std(got["y"] - want) < 2e-3 * np.std(want)


def test_a_long_stream_does_not_drift_and_a_cell_may_grow_large(host):
    """Half of the cells count for ever, as those of trained models do."""
    bias = np.zeros((2, 4, UNITS))
    bias[0, 2], bias[0, [0, 2, 3], ::2] = np.linspace(0, 6, UNITS), 30
    (model, expected), x = recurrent("LSTM", bias=bias.ravel(), gain=0.3), noise(40_000, 1, UNITS)
    ((got,),), want = results_of([model], host, [x]), expected(x)
    assert (got["last"][..., ::2] == len(x)).all()
    errors = np.square(got["y"] - want["y"]).reshape(10, -1).mean(1) / want["y"].var()
    assert errors.max() < 1e-7 and errors[-1] < 2 * errors[0]


@pytest.mark.filterwarnings("ignore:overflow")
def test_huge_and_infinite_inputs_saturate(host):
    cells, x = [CELLS[0], CELLS[2]], noise(60, 1, UNITS)
    x[2, 0, 3], x[5, 0, 0], x[8], x[11, 0, 7] = 1e6, -3e38, x[8] * 1e25, 1e30
    infinite = x.copy()
    infinite[11, 0, 7] = np.inf
    for results in results_of([model for model, _ in cells], host, [x, x], [infinite, infinite]):
        for got, (_, expected) in zip(results, cells, strict=True):
            np.testing.assert_allclose(got["y"], expected(x)["y"], atol=2e-3)


def test_infinities_give_what_they_give_in_floats(host):
    """`t` is 0, 127 or -127, and `u` and `v` are its row's other inputs."""
    formulas = {
        "a = Add(t, u) y = Sub(a, v)": lambda t, u, v: t + u - v,
        "a = Mul(t, u) y = Mul(a, v)": lambda t, u, v: t * u * v,
        "a = Mul(t, u) y = Div(a, v)": lambda t, u, v: t * u / v,
        "a = Add(t, u) e = Exp(a) y = Mul(e, v)": lambda t, u, v: np.exp(t + u) * v,
        "a = Add(t, u) b = LessOrEqual(a, v) y = Where(b, u, t)": lambda t, u, v: np.where(t + u <= v, u, t),
    }
    values = [0, -300, 400, np.inf, -np.inf, np.nan]
    x, u, v = np.float32(list(product([0, 1, -1], values, values))).T[..., None]
    text = "g (float[N, 1] x, float[N, 1] u, float[N, 1] v) => (float[] y) {{ t = MatMul(x, w) {} }}"
    weights = {"w": rounded("int8", np.full((1, 1), 127.0), 0)}
    models = [with_weights(text.format(nodes), weights)[0] for nodes in formulas]
    folder = artifact(side_by_side(models), host, precisions={f"{i}_w": "int8x15" for i in range(len(models))})
    (got,) = run(
        folder, [{f"{i}_{n}": each for i in range(len(models)) for n, each in zip("xuv", (x, u, v), strict=True)}]
    )
    for i, (nodes, formula) in enumerate(formulas.items()):
        with np.errstate(all="ignore"):
            expected = formula(127 * x, u, v)
        sure = ~np.isin(abs(127 * x + u), [127, 173]) | (
            "Exp" not in nodes
        )  # e^127 is finite here, and e^-127 is not 0
        np.testing.assert_allclose(got[f"{i}_y"][sure], expected[sure], rtol=1e-3, err_msg=nodes)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_depthwise_convolution_keeps_nearly_a_floats_precision(host):
    """Beside it is an integer layer, without which a model stays in floats."""
    k, x = np.float32(noise(8, 1, 5, 5)), np.float32(noise(1, 8, 9, 7) * np.logspace(-30, 30, 8)[:, None, None])
    x[0, 0, 0, 0], x[0, 1, 0, :2] = np.nan, np.inf
    model = parse("g (float[1, 8, 9, N] x) => (float[] y) { y = Conv<pads = [2, 2, 2, 2], group = 8>(x, k) }", k=k)
    (results,) = results_of([model, dense("y = Relu(t)")], host, [x, np.ones((7, 1))])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)]), (5, 5), (2, 3))
    terms = np.float64(windows) * k[:, :, None]
    largest = np.nan_to_num(abs(terms), posinf=0).max((-2, -1))
    np.testing.assert_allclose(results[0]["y"] / largest, terms.sum((-2, -1)) / largest, atol=2e-5)
    assert np.isfinite(results[0]["y"]).sum() == x.size - 9 - 12


@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m3", "rv32imc"])
def test_the_host_gives_a_cores_own_bits(host, core):
    exact = [nodes for nodes, *_ in ACTIVATIONS[:3]]
    models = [CELLS[0][0], CELLS[2][0], *map(dense, exact)]
    x = noise(30, 1, UNITS) * np.logspace(-9, 9, 30)[:, None, None]
    call = [x, x, *[np.r_[SWEEP[::16], np.inf, np.nan][:, None]] * len(exact)]
    np.testing.assert_equal(results_of(models, core, call), results_of(models, host, call))


@pytest.mark.parametrize("core", ["cortex-m0plus", "rv32imc"])
def test_layers_call_no_software_float(core, tmp_path):
    text = """g (float[1, 16, T] x) => (float[] y) {
        f = Conv<pads = [2, 0], group = 16>(x, each, b) z = Tanh(f)
        c = Conv<pads = [1, 1]>(z, k) a = Relu(c) t = Transpose<perm = [2, 0, 1]>(a)
        h = LSTM<hidden_size = 8>(t, w, r) d = MatMul(h, v) y = Sigmoid(d) }"""
    shapes = {"each": (16, 1, 3), "b": (16,), "k": (12, 16, 3), "w": (1, 32, 12), "r": (1, 32, 8), "v": (8, 2)}
    onnx.save(
        parse(text, **{name: np.float32(noise(*shape) / 4) for name, shape in shapes.items()}), tmp_path / "m.onnx"
    )
    samples = [np.float32(noise(1, 16, 20, seed=seed)) for seed in range(9)]
    exported = deploykit.export(tmp_path / "m.onnx", tmp_path / "fp32.onnx").path
    judged = deploykit.quantize(exported, tmp_path / "model.onnx", calibration=samples[1:], target=core)
    folder = deploykit.compile(judged.path, tmp_path / "model", target=core).artifact
    (kernels,) = re.findall(r"kernels\.o:\n((?:.+\n)+)", tool("nm", folder / "lib/libmodel.a"))
    assert " U __" not in kernels
    assert deploykit.verify(folder, samples[:1]).accuracy.snr == pytest.approx(judged.accuracy.snr, abs=3)
