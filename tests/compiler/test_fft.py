"""Fourier transforms, as operators and as weights, against numpy's in float64."""

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.compiler.lowering import lower
from tests.compiler.running import artifact, compiled, parse, run, side_by_side
from tests.compiler.test_operators import check, graph, normal

# A length, and whether the transform is inverse and one-sided. They cover each radix, and primes in two places.
TRANSFORMS = [(512, 0, 1), (400, 1, 1), (2, 0, 1), (1, 1, 0), (45, 0, 1), (21, 1, 1), (143, 1, 0), (96, 0, 0)]
MORE_TRANSFORMS = [(n, inverse, 1) for n in (4, 6, 14, 34, 320, 1022, 2048) for inverse in (0, 1)]


def transform(length, inverse, onesided):
    points, parts = (length // 2 + 1, 2) if inverse and onesided else (length, 2 - onesided)
    text = f"y = DFT<inverse = {inverse}, onesided = {onesided}>(x, n)"
    return parse(f"g (float[T, {points}, {parts}] x) => (float[] y) {{ {text} }}", 20, n=np.int64(length))


def expected(x, length, inverse, onesided):
    x = np.float64(x) @ [1, 1j][: x.shape[-1]]
    y = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided](x, length)
    return np.stack([y.real, y.imag][: 1 + np.iscomplexobj(y)], -1)


@pytest.mark.parametrize(
    ("target", "transforms"),
    [
        ("host", TRANSFORMS),
        pytest.param("host", MORE_TRANSFORMS, marks=pytest.mark.slow),
        pytest.param("aarch64", TRANSFORMS, marks=pytest.mark.slow),
        pytest.param("cortex-m4", TRANSFORMS, marks=pytest.mark.slow),
    ],
)
def test_transforms(target, transforms):
    models = [transform(*each) for each in transforms]
    shapes = [[n.dim_value for n in model.graph.input[0].type.tensor_type.shape.dim[1:]] for model in models]
    calls = [{f"{i}_x": normal(rows, *shape) for i, shape in enumerate(shapes)} for rows in (1, 19)]
    for call, results in zip(calls, run(artifact(side_by_side(models), target, limits={"T": 19}), calls), strict=True):
        for i, each in enumerate(transforms):
            wanted = expected(call[f"{i}_x"], *each)
            np.testing.assert_allclose(results[f"{i}_y"], wanted, 0, 5e-7 * abs(wanted).max(), err_msg=str(each))


def waves(length, taps):
    """`[2, bins, taps]`, under a Hann window."""
    turns = np.fft.rfft(np.eye(length)[:taps]).T * np.hanning(taps + 1)[:-1]
    return np.float32([turns.real, turns.imag]) / 8


STFT = waves(128, 128).reshape(130, 1, 128)
SYNTHESIS = np.float32(np.fft.irfft(1j * np.eye(65)))
BASES = {
    "convolution": graph("B,1,T", "y = Conv<strides = [32], pads = [64, 64]>(x, w, b)", w=STFT, b=normal(130)),
    "short window, interleaved": graph("B,T,100", "y = MatMul(x, w)", w=waves(160, 100).T.reshape(100, 162)),
    "cosines alone": graph("B,T,128", "y = MatMul(x, w)", w=waves(128, 128)[0].T),
    "inverse of the sines": graph("B,T,65", "y = MatMul(x, w)", w=SYNTHESIS),
    "overlap-add": graph(
        "B,130,T", "y = ConvTranspose<strides = [48], pads = [50, 3]>(x, w, b)", w=STFT * normal(130, 1, 1), b=normal(1)
    ),
}


def is_dense(model):
    return bool(lower(ir.from_proto(model)).program.matrices)


def test_a_fourier_basis_takes_the_fft():
    assert not any(map(is_dense, BASES.values()))
    check(BASES, "host", [{"B": 1, "T": 1}, {"B": 2, "T": 5}, {"B": 1, "T": 1103}])


@pytest.mark.parametrize("place", [(0, 0, 5), (77, 0, 127), (129, 0, 64)])
@pytest.mark.parametrize("change", [1e-6, np.nan, np.inf])
def test_any_other_weights_stay_dense(place, change):
    weights = STFT.copy()
    weights[place] += change
    assert is_dense(graph("B,1,T", "y = Conv<strides = [32]>(x, w)", w=weights))


def test_a_long_stft_is_small_on_a_microcontroller():
    """The dense basis would take 1 MB."""
    made = compiled(graph("1,512,1", "y = STFT(x, h, w)", h=np.int64(128), w=normal(512)), "cortex-m4")
    assert len(made.weights) < 7000 and made.workspace_limit < 7000
