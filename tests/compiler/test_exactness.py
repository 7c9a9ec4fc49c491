"""Integers at the ends of their range against Python's own, functions against float64, and Resize at every length."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest

import deploykit
from deploykit.errors import DeploykitError
from tests.compiler.running import artifact, compiled, parse, run, side_by_side


def power(x, y):
    if y != int(y):
        return math.isqrt(x)
    return x ** int(y) if y >= 0 else x ** int(-y) * (abs(x) == 1)


def each(function):
    return lambda *arrays: list(map(function, *arrays))


def quotient(a, b):
    return int(Fraction(a, b))


BIG = 2**62 + 1
BASES, EXPONENTS = [3, -7, 2, 2**31 - 1, -1, -1, 0, 1, 5, BIG, 0], [39, 21, 62, 2, 101, -3, 64, -9, -1, 1, 0]
ROWS_32 = [[2**31 - 1, 0, 0], [46341, 46341, -46341], [2 * 32000**2, 64000, 0], [-(2**30), -(2**30), -(2**30)]]
ROWS_64 = [[BIG, BIG, BIG + 2], [-BIG, -BIG, 1 - BIG], [BIG, -1, 0], [3, -1, 0], [-3, 1, 0]]
REDUCED = "<keepdims = 0>(a, last)"
# Each operator's result in Python's integers, and its inputs. The first has the result's type.
INTEGERS = [
    ("Pow(a, b)", each(power), np.int64(BASES), np.int64(EXPONENTS)),
    ("Pow(a, b)", each(power), np.int64([*BASES, 49]), np.float32([*EXPONENTS, 0.5])),
    ("Pow(a, b)", each(power), np.int32([3, -2, 46340]), np.int32([19, 31, 2])),
    ("Pow(a, five)", each(lambda x: x**5), np.int64([6007, -6007])),
    ("Div(a, b)", each(quotient), np.int64([BIG, -BIG, BIG]), np.int64([3, 3, -1])),
    ("Mod(a, b)", each(lambda x, y: x % y), np.int64([BIG, -BIG, BIG]), np.int64([7, 7, -7])),
    ("Max(a, b)", each(max), np.uint64([2**64 - 1, 2**63]), np.uint64([2**64 - 2, 1])),
    ("Shrink<lambd = 1.5, bias = 1.0>(a)", lambda _: [2**31 - 2, 1, 0, 0, -1], np.int32([2**31 - 1, 2, 1, -1, -2])),
    (f"ReduceL2{REDUCED}", each(lambda row: math.isqrt(sum(x * x for x in row))), np.int32(ROWS_32)),
    (f"ReduceMean{REDUCED}", each(lambda row: quotient(sum(row), 3)), np.int32(ROWS_32)),
    (f"ReduceMean{REDUCED}", each(lambda row: quotient(sum(row), 3)), np.int64(ROWS_64)),
    (f"ReduceMean{REDUCED}", each(lambda row: sum(row) // 2), np.uint64([[2**64 - 1, 2**64 - 2]])),
    (f"ReduceLogSum{REDUCED}", each(lambda row: int(math.log(sum(row)))), np.int32([[2**31 - 1] * 3])),
    (f"ReduceMin{REDUCED}", each(min), np.uint64([[2**64 - 1, 2**64 - 2]])),
    (f"ReduceMax{REDUCED}", each(max), np.int64(ROWS_64)),
    (f"ReduceSum{REDUCED}", each(sum), np.int64(ROWS_64[2:])),
    ("CumSum(a, zero)", lambda a: list(itertools.accumulate(a)), np.int64([BIG, 1, 1])),
    ("Gemm<alpha = 2.0>(a, b)", lambda *_: [[2**61 + 8]], np.int64([[2**60 + 1, 1]]), np.int64([[1], [3]])),
    ("Range(a, b, c)", lambda *ends: list(range(*ends)), np.int64(BIG), np.int64(BIG + 7), np.int64(3)),
    ("Range(a, b, c)", lambda *ends: list(range(*ends)), np.int32(2e9), np.int32(-2e9), np.int32(-1.5e9)),
    ("Range(a, b, five)", lambda a, b: list(range(a, b, 5)), np.int64(-BIG), np.int64(10 - BIG)),
]
SETTINGS = {"last": [-1], "five": np.int64(5), "zero": np.int64(0)}


def applied(call, *arrays, **constants):
    model = parse(f"g () => () {{ y = {call} }}", **constants)
    for name, array in zip("abc", arrays, strict=False):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
    model.graph.output.add(name="y")
    return model


@pytest.mark.parametrize("target", ["host", pytest.param("armv7", marks=pytest.mark.slow)])
def test_integers_keep_every_bit(target):
    """Each case twice: computed by a kernel, and folded from constants."""
    computed = [applied(call, *arrays, **SETTINGS) for call, _, *arrays in INTEGERS]
    folded = [applied(call, **dict(zip("abc", arrays, strict=False)), **SETTINGS) for call, _, *arrays in INTEGERS]
    feeds = {f"{i}_{name}": x for i, case in enumerate(INTEGERS) for name, x in zip("abc", case[2:], strict=False)}
    (results,) = run(artifact(side_by_side(computed + folded), target), [{n: np.asarray(x) for n, x in feeds.items()}])
    for i, (call, truth, *arrays) in enumerate(INTEGERS * 2):
        assert results[f"{i}_y"].dtype == arrays[0].dtype
        assert results[f"{i}_y"].tolist() == truth(*(x.tolist() for x in arrays)), call


@pytest.mark.parametrize(
    "call",
    [
        "Gemm<alpha = 0.5>(a, a)",
        "Gemm<beta = 0.5>(a, a, a)",
        'Resize<mode = "linear">(a, "", scales)',
        "Shrink<bias = 0.5>(a)",
        "ReduceLogSumExp(a)",
        "ReduceL2(a)",
        "Erf(a)",
    ],
)
def test_what_integers_cannot_hold_is_refused_and_a_cast_is_the_way_out(call):
    scales = np.float32([1, 2])
    with pytest.raises(DeploykitError, match=rf"\({call[:3]}.*Cast its input"):
        compiled(applied(call, np.ones((2, 2), np.int64), scales=scales))
    assert compiled(applied(call, np.ones((2, 2), np.float32), scales=scales)).sites


@pytest.mark.parametrize("call", ['Pad<mode = "mirror">(a, pads)', 'DepthToSpace<blocksize = 2, mode = "mirror">(a)'])
def test_a_mode_that_is_unknown_is_refused(call):
    with pytest.raises(DeploykitError, match="mode=mirror is not supported"):
        compiled(applied(call, np.ones((1, 4, 2, 2), np.float32), pads=np.int64([0, 0, 0, 1] * 2)))


def test_functions_stay_accurate_where_their_formulas_would_overflow_or_cancel():
    truths = {"Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh, "Sinh": np.sinh, "Atan": np.arctan}
    truths |= {"Elu": lambda x: np.where(x < 0, np.expm1(x), x), "Sign": np.sign, "Reciprocal": np.reciprocal}
    truths["Mish"] = lambda x: x * np.tanh(np.logaddexp(x, 0))
    near_one = 1 + np.logspace(-7, 0, 50) * [[1], [-1]]
    magnitudes = np.r_[np.logspace(-30, 38.5, 600), near_one.ravel(), 0, 1, np.inf]
    x = np.float32(np.r_[magnitudes, -magnitudes, np.nan])
    model = deploykit.load(artifact(side_by_side([applied(f"{op}(a)", x) for op in truths])))
    results = model.run({f"{i}_a": x for i in range(len(truths))})
    for i, (op, truth) in enumerate(truths.items()):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(results[f"{i}_y"], np.float32(truth(np.float64(x))), 1e-6, 2e-38, err_msg=op)


def test_resize_takes_the_frames_that_onnx_runtime_does_at_every_length():
    linear = [f'mode = "linear", coordinate_transformation_mode = "{mode}"' for mode in ("half_pixel", "asymmetric")]
    nearest = [f'nearest_mode = "{mode}"' for mode in ("round_prefer_floor", "round_prefer_ceil", "floor")]
    ends = [(', "", s', np.float32([1, 1, scale])) for scale in (1.1, 1.3, 0.7)]
    ends += [(', "", s', np.float32([1, 2, 1.1])), (', "", "", s', [1, 2, 7]), (', "", "", s', [1, 2, 50])]
    cases = [(form, *end) for form in linear + nearest for end in ends if form in nearest or end[1][1] == 1]
    texts = [f"g (float[1, 2, T] x) => (float[1, C, U] y) {{ y = Resize<{form}>(x{rest}) }}" for form, rest, _ in cases]
    models = [parse(text, s=case[2]) for text, case in zip(texts, cases, strict=True)]
    model = deploykit.load(artifact(side_by_side(models)))
    sessions = [onnxruntime.InferenceSession(each.SerializeToString()) for each in models]
    for length in range(2, 200):
        x = np.float32(np.random.default_rng(length).normal(size=(1, 2, length)))
        results = model.run({f"{i}_x": x for i in range(len(models))})
        for i, session in enumerate(sessions):
            (expected,) = session.run(None, {"x": x})
            assert results[f"{i}_y"].shape == expected.shape, (cases[i], length)
            assert np.allclose(results[f"{i}_y"], expected, atol=1e-4), (cases[i], length)


def recurrent(op, units, batch, rest="", inputs=""):
    gates, random = {"RNN": 1, "GRU": 3, "LSTM": 4}[op[: op.index("<")]], np.random.default_rng(units)
    directions = 1 + ("bidirectional" in op)
    weights = {
        n: np.float32(random.normal(0, 0.1, (directions, gates * units, depth)))
        for n, depth in [("W", 8), ("R", units)]
    }
    lasts = ["h", "c"][: 1 + (gates == 4)]
    outputs = ", ".join(f"float[?, ?, ?] {name}" for name in lasts)
    text = f"""g (float[T, {batch}, 8] x{inputs}) => (float[?, ?, ?, ?] y, {outputs}) {{
        y, {", ".join(lasts)} = {op}hidden_size = {units}>(x, W, R{rest}) }}"""
    return parse(text, **weights)


def assert_like_onnx_runtime(models, feeds):
    results = deploykit.load(artifact(side_by_side(models))).run(
        {f"{i}_{value.name}": feeds[value.name] for i, model in enumerate(models) for value in model.graph.input}
    )
    for i, model in enumerate(models):
        session = onnxruntime.InferenceSession(model.SerializeToString())
        expected = session.run(None, {value.name: feeds[value.name] for value in model.graph.input})
        for value, want in zip(model.graph.output, expected, strict=True):
            np.testing.assert_allclose(results[f"{i}_{value.name}"], want, atol=1e-4, equal_nan=False)


def test_an_infinite_input_only_saturates_the_gates_whatever_the_padding():
    x = np.float32(np.random.default_rng(0).normal(size=(9, 1, 8)))
    x[2, 0, 3], x[5, 0, 0] = -np.inf, np.inf
    layers = [("GRU<linear_before_reset = 1, ", 191), ("LSTM<", 235), ("GRU<", 21), ("RNN<", 70), ("LSTM<", 5)]
    assert_like_onnx_runtime([recurrent(op, units, 1) for op, units in layers], {"x": x})


def test_a_row_of_no_steps_ends_in_zeros():
    inputs = ", int32[3] lengths, float[2, 3, 6] first"
    ops = {"RNN": ', "", lengths, first', "GRU": ', "", lengths, first', "LSTM": ', "", lengths, first, first'}
    models = [recurrent(f'{op}<direction = "bidirectional", ', 6, 3, rest, inputs) for op, rest in ops.items()]
    x, first = (np.float32(np.random.default_rng(0).normal(size=shape)) for shape in [(4, 3, 8), (2, 3, 6)])
    for lengths in ([0, 4, 2], [0, 0, 0]):
        assert_like_onnx_runtime(models, {"x": x, "lengths": np.int32(lengths), "first": first})
