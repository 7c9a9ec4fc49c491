"""If, Loop and Scan in the driver, and the calls and models that are refused."""

import numpy as np
import onnxruntime
import pytest

import deploykit
from deploykit.errors import DeploykitError
from tests.compiler.running import artifact, compiled, parse

NUMBERS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "yes": np.array(True),
    "level": np.float32(0),
    "top": np.float32(50),
}
NESTED = """g (float[T, 5] x) => (float[5] total, float[T, 5] trail, float[N, 5] doubled, float[M, 5] part) {
    s = Shape<end = 1>(x)  n = Squeeze(s)  first = Gather(x, zero)  second = Neg(first)
    total, other, trail = Loop(n, "", first, second) <body = outer (int64 i, bool go, float[5] a, float[5] b)
        => (bool more, float[5] next_a, float[5] next_b, float[5] seen) {
        more = Identity(go)  row = Gather(x, i)  sum = ReduceSum<keepdims = 0>(row)  up = Greater(sum, level)
        next_b = Identity(a)
        next_a = If(up) <
            then_branch = rise () => (float[5] risen) {
                risen = Scan(b, x) <num_scan_inputs = 1, body = inner (float[5] c, float[5] r) => (float[5] d) {
                    e = Mul(c, r)  f = Tanh(e)  d = Add(f, row) }> },
            else_branch = fall () => (float[5] fallen) { fallen = Sub(b, row) }>
        seen = Add(a, b) }>
    size = Abs(first)
    last, doubled = Loop("", yes, size) <body = grow (int64 j, bool on, float[5] v)
        => (bool small, float[5] w, float[5] u) {
        w = Add(v, v)  u = Identity(v)  peak = ReduceMax<keepdims = 0>(w)  small = Less(peak, top) }>
    lead = ReduceSum<keepdims = 0>(first)  long = Greater(lead, level)
    part = If(long) <then_branch = twice () => (float[M, 5] p) { p = Concat<axis = 0>(x, doubled) },
                     else_branch = once () => (float[M, 5] q) { q = Identity(x) }>
}"""


@pytest.fixture(scope="module")
def nested():
    return deploykit.load(artifact(parse(NESTED, **NUMBERS), limits={"N": 40}))


@pytest.mark.parametrize("length", [1, 2, 9, 30])
def test_nested_regions_match_onnx_runtime(nested, length):
    session = onnxruntime.InferenceSession(parse(NESTED, **NUMBERS).SerializeToString())
    x = np.float32(np.random.default_rng(length).normal(size=(length, 5)))
    for feeds in ({"x": x}, {"x": -x}):
        for got, expected in zip(nested.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-4, strict=True)


def test_a_loop_that_never_ends_stops_at_its_limit(nested):
    with pytest.raises(DeploykitError, match="passed its stated maximum"):
        nested.run({"x": np.zeros((2, 5), np.float32)})


def test_a_counter_bounds_a_loop_with_no_trip_count():
    text = """g (float[T] x) => (float[T] y) { s = Shape(x)  n = Squeeze(s)
        end, y = Loop("", yes, zero) <body = b (int64 i, bool go, int64 k) => (bool more, int64 after, float item) {
            after = Add(k, one)  more = Less(after, n)  item = Gather(x, k) }> }"""
    (output,) = compiled(parse(text, **NUMBERS)).signature.outputs
    assert (output.shape, output.varies) == (("T",), False)


def test_the_body_can_end_a_loop_that_has_only_a_trip_count():
    text = """g (float x) => (float y) { y = Loop(many, "", x) <body = b (int64 i, bool go, float v)
        => (bool more, float w) { w = Add(v, v)  more = Less(w, top) }> }"""
    model, feeds = parse(text, many=np.int64(20), **NUMBERS), {"x": np.array(1, np.float32)}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert deploykit.load(artifact(model)).run(feeds)["y"] == expected == 64


def test_a_window_sets_the_least_length():
    model = parse("g (float[1, 1, T] x) => (float[] y) { y = Conv(x, w) }", w=np.ones((1, 1, 5), np.float32))
    assert compiled(model).signature.sizes[0].least == 5


def test_sizes_that_must_agree_are_checked_on_each_call():
    model = deploykit.load(artifact(parse("g (float[A] a, float[B] b) => (float[] y) { y = Add(a, b) }")))
    assert model.run({"a": np.float32([1, 2]), "b": np.float32([3, 4])})["y"].tolist() == [4, 6]
    with pytest.raises(DeploykitError, match="size"):
        model.run({"a": np.float32([1, 2]), "b": np.float32([3, 4, 5])})


def test_nan_is_no_index():
    text = "g (float[3] x, float[T] at) => (float[] y) { i = Cast<to = 7>(at)  y = Gather(x, i) }"
    model, x = deploykit.load(artifact(parse(text))), np.float32([5, 6, 7])
    assert model.run({"x": x, "at": np.float32([2, -3, np.nan])})["y"].tolist() == [7, 5, 5]
    for bad in (3, -4, np.inf):
        with pytest.raises(DeploykitError, match="range"):
            model.run({"x": x, "at": np.float32([0] * 20 + [bad])})


GROWING = """y = Loop(three, "", x) <body = b (int64 i, bool go, float[] v) => (bool more, float[] w) {
    more = Identity(go)  w = Concat<axis = 0>(v, x) }>"""


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("[culprit] y = Unique(x)", r"unsupported operator in node 'culprit' \(Unique\)"),
        ("[culprit] y = Gather(x, three)", r"'culprit' \(Gather\): an index is out of range"),
        ("[culprit] y = Softmax<axis = 2>(x)", "'culprit'.*axis 2"),
        (f"[culprit] {GROWING}", "'culprit'.*changes its shape"),
    ],
)
def test_a_refusal_names_the_node(body, said):
    with pytest.raises(DeploykitError, match=said):
        compiled(parse(f"g (float[2] x) => (float[] y) {{ {body} }}", three=np.int64(3)))


def test_joins_at_run_time_positions_stay_few_kernels():
    """Each cut at such a seam makes the next one's formula longer, so the scheduler has to stop early."""
    lines = [
        f"a{i} = Slice(v{i}, first, at)  b{i} = Slice(v{i}, at, end)  v{i + 1} = Concat<axis = 0>(b{i}, a{i})"
        for i in range(3)
    ]
    text = f"g (float[9] v0, int64[1] at) => (float[] v3) {{ {' '.join(lines)} }}"
    model = parse(text, first=np.int64([0]), end=np.int64([9]))
    assert len(compiled(model).sites) <= 8
    x, rotate = np.arange(9, dtype=np.float32), deploykit.load(artifact(model))
    for at in (0, 2, 9, -4):
        np.testing.assert_array_equal(rotate.run({"v0": x, "at": np.int64([at])})["v3"], np.roll(x, -3 * at))


def test_a_number_that_is_looked_up_in_a_range_can_be_a_size():
    text = """g (float[T] x, int64[1] at) => (float[] y) {
        n = Size(x)  all = Range(zero, n, one)  end = Gather(all, at)  y = Slice(x, start, end) }"""
    model = deploykit.load(artifact(parse(text, start=[0], **NUMBERS)))
    assert model.run({"x": np.float32([5, 6, 7, 8]), "at": np.array([-2])})["y"].tolist() == [5, 6]
