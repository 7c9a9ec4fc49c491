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
