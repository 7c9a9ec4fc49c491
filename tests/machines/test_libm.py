import itertools

import mpmath
import numpy as np
import pytest

from deploykit.artifact.manifest import read_manifest
from tests.compiler.running import artifact, parse, run

ANGLES = np.float32([0, -0.0, 1e-9, 0.5, -0.74, 0.76, np.pi, -100, 355, 5e4, 1e9, -1e20, 3e38, np.inf, np.nan])
FUNCTIONS = {
    **{"Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Atan": np.arctan, "Asin": np.arcsin, "Acos": np.arccos},
    **{"Sinh": np.sinh, "Cosh": np.cosh, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sqrt": np.sqrt},
    **{"Pow": np.power, "Mod<fmod=1>": np.fmod},
}


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55", "rv32imc", "wasm32", "windows-x86-64", "macos-arm64"])
@pytest.mark.slow
def test_the_functions_of_libm_are_the_librarys_own(target):
    random = np.random.default_rng(0)
    x = np.float32([*ANGLES, 1, -1, 2.5, -1.5, 88, *random.normal(0, 10 ** random.uniform(-1, 1.5, 400))])
    z = np.float32([*random.normal(0, 3, 200), *random.integers(-4, 5, len(x) - 200)])
    binary = ("Pow", "Mod<fmod=1>")
    nodes = [f"y{i} = {op}({'x, z' if op in binary else 'x'})" for i, op in enumerate(FUNCTIONS)]
    outputs = ", ".join(f"float[{len(x)}] y{i}" for i in range(len(nodes)))
    model = parse(f"g (float[{len(x)}] x, float[{len(x)}] z) => ({outputs}) {{ {'  '.join(nodes)} }}")
    (got,) = run(artifact(model, target), [{"x": x, "z": z}])
    for i, (op, function) in enumerate(FUNCTIONS.items()):
        with np.errstate(all="ignore"):
            expected = np.float32(function(*np.float64([x, z] if op in binary else [x])))
        np.testing.assert_allclose(got[f"y{i}"], expected, rtol=1e-6, atol=2e-38, err_msg=op)


# Each call, with numpy's function for zeros, infinities and NaN, and mpmath's for the rest where numpy's may round.
OF_DOUBLES = {
    **{f"{name.title()}(x)": (getattr(np, name), getattr(mpmath, name)) for name in ("exp", "log", "sin", "cos")},
    "Tanh(x)": (np.tanh, mpmath.tanh),
    "Pow(x, z)": (np.power, mpmath.power),
    "Pow(ten, x)": (lambda x: 10**x, lambda x: 10**x),
    "Mod<fmod=1>(x, z)": (np.fmod, None),
    "Sub(product, z)": (lambda x, z: x * z - z, None),
    **{f"{name}(x)": (FUNCTIONS[name], None) for name in ("Sqrt", "Round", "Floor", "Ceil")},
}
SLOW_TARGETS = ["c", "rv32imc", "cortex-m0plus", "wasm32", "windows-x86-64", "macos-arm64"]


def doubles():
    random, edges = np.random.default_rng(0), np.array([0, 1e-300, 0.5, 1, 2, 2.5, 3, 2.0**52 + 1, 1e300, np.inf])
    edges = [*edges, *-edges, np.nan]
    pairs = [*itertools.product(edges, edges), *((n, 2) for n in range(-30, 23)), *((n * n, 0.5) for n in range(30))]
    pairs += [(n * np.pi / 6, -n) for n in range(50)]
    pairs += zip(random.normal(0, 200, 50), random.integers(-99, 99, 50), strict=True)
    pairs += zip(10 ** random.uniform(-300, 300, 50), random.normal(0, 1, 50), strict=True)
    pairs += zip(10 ** random.uniform(-9, 1.5, 50), random.normal(0, 9, 50), strict=True)
    pairs += [(1 + random.normal() / 10**n, 10**n) for n in range(1, 14)]
    return np.array(pairs, float).T.copy()


@pytest.mark.parametrize("target", ["cortex-m4", *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_TARGETS)])
def test_the_functions_of_doubles_round_to_the_nearest(target):
    x, z = doubles()
    outputs = ", ".join(f"double[{len(x)}] y{i}" for i in range(len(OF_DOUBLES)))
    nodes = "product = Mul(x, z)  " + "  ".join(f"y{i} = {call}" for i, call in enumerate(OF_DOUBLES))
    model = parse(f"g (double[{len(x)}] x, double[{len(x)}] z) => ({outputs}) {{ {nodes} }}", ten=np.float64(10))
    (results,) = run(artifact(model, target), [{"x": x, "z": z}])
    for i, (call, (function, exact)) in enumerate(OF_DOUBLES.items()):
        operands, got = np.array([x, z] if "z" in call else [x]), results[f"y{i}"]
        with np.errstate(all="ignore"):
            expected = function(*operands)
        rounds = np.isfinite([expected, *operands]).all(0) & (expected != 0) & bool(exact)
        np.testing.assert_array_equal(got[~rounds], expected[~rounds], call)
        most = 2 if target == "c" and "Tanh" in call else 0.55 if target == "c" else 0.501  # that has the host's libm
        with mpmath.workprec(100):
            for result, given in zip(got[rounds], operands.T[rounds], strict=True):
                assert abs(result - exact(*map(mpmath.mpf, given))) <= most * np.spacing(abs(result)), (call, given)


@pytest.mark.parametrize("target", ["cortex-m0plus", "rv32imafc", "riscv64", "armv7", "wasm32", "c"])
def test_an_embedding_in_float16_needs_no_helper(target):
    """It holds every float16."""
    table = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(-1, 32)
    model = parse(
        "g (int64[N] rows) => (float[N, 32] y) { wide = Cast<to = 1>(table) y = Gather(wide, rows) }", table=table
    )
    folder = artifact(model, target)
    (got,) = run(folder, [{"rows": np.arange(len(table))}])
    np.testing.assert_array_equal(got["y"], np.float32(table))
    assert read_manifest(folder).memory.weights == table.nbytes
