"""The export check finds a graph that is wrong in one corner, and lets a right one through.

Each source here is numpy, so that a test can make it differ from its graph.
"""

import wave
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import deploykit
from deploykit.errors import CheckFailed
from deploykit.frontends import Export, opening
from deploykit.frontends.check import ExportCheck, check_on_samples
from deploykit.frontends.source import Source
from deploykit.recipe import Recipe


def checked(text, step, first=None, precise=None, data=None, **constants):
    """`step(state, **inputs)` gives y. The dict `state` lasts for a stream, and starts as `first`."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in constants.items())

    def streams_of(step):
        def streams():
            state = dict(first or {})
            return lambda feeds: {"y": np.asarray(step(state, **feeds))}

        return streams

    kept = tuple(first or ())
    recipe = Recipe(model="m", state={name: f"{name}_next" for name in kept}, data=data or {}, simplify=False)
    streams = streams_of(step)
    source = Source(
        *(ir.from_proto(proto), recipe, lambda feeds: streams()(feeds), {}, {}.get, []),
        streams=streams,
        precise=precise and streams_of(precise),
        kept=kept,
    )
    check = ExportCheck(model := Export(recipe).prepared(source), source, [])
    check.on_made_up_inputs()
    return check, check_on_samples(check, model, model, model, recipe, None)


def is_found(where, text, step, right, wrong, **keys):
    checked(text, lambda state, **feeds: step(right, state, **feeds), **keys)
    with pytest.raises(CheckFailed, match=where):
        checked(text, lambda state, **feeds: step(wrong, state, **feeds), **keys)


def test_a_size_is_tried_on_both_sides_of_what_it_is_compared_with():
    text = """(float[T] x) => (float[T] y) { t = Shape(x)  h = Div(t, two)  long = Greater(h, n)  z = Neg(x)
        y = Where(long, z, x) }"""

    def step(n, state, x):
        return -x if len(x) > n else x

    is_found("T = 1402", text, step, 1401, 1402, two=[2], n=[700])
    is_found("T = 1401", text, step, 1401, 1400, two=[2], n=[700])


def test_a_slice_is_such_a_comparison():
    text = "(float[T] x) => (float[1] y) { head = Slice(x, zero, n)  y = ReduceSum(head) }"
    is_found("T = 901", text, lambda n, state, x: x[:n].sum(keepdims=True), 900, 901, zero=[0], n=[900])


def test_a_stream_outlasts_a_periodic_reset():
    text = """(float[2] x, int64 n) => (float[2] y, int64 n_next) { more = Add(n, one)  n_next = Mod(more, period)
        due = Equal(n_next, zero)  z = Neg(x)  y = Where(due, z, x) }"""

    def step(period, state, x):
        state["n"] = (state["n"] + 1) % period
        return x if state["n"] else -x

    is_found("in a stream, in call 500", text, step, 500, 501, first={"n": 0}, one=1, zero=0, period=500)


def test_a_stream_outlasts_a_timer():
    text = """(float[2] x, double t) => (float[2] y, double t_next) { t_next = Add(t, tick)
        late = Greater(t_next, end)  z = Neg(x)  y = Where(late, z, x) }"""

    def step(end, state, x):
        state["t"] += 0.01
        return -x if state["t"] > end else x

    is_found("in call 25[01]", text, step, 2.5, 2.6, first={"t": 0.0}, tick=0.01, end=2.5)


def test_silence_outlasts_a_hangover():
    text = """(float[16] x, int64 left) => (int64 y, int64 left_next) { a = Abs(x)  level = ReduceMax<keepdims = 0>(a)
        loud = Greater(level, bar)  less = Sub(left, one)  rest = Max(less, zero)  left_next = Where(loud, full, rest)
        y = Min(left_next, one) }"""

    def step(full, state, x):
        state["left"] = full if np.abs(x).max() > 0.1 else max(state["left"] - 1, 0)
        return min(state["left"], 1)

    keys = {"first": {"left": 0}, "bar": np.float32(0.1), "one": 1, "zero": 0, "full": 80}
    is_found("stretch of silence, in call 86", text, step, 80, 81, **keys)


@pytest.mark.parametrize(
    ("where", "wrong"),
    [
        ("overload", lambda x: x.clip(-20, 20)),
        ("quiet input", lambda x: x + np.float32(np.abs(x).max() < 0.05) * x.any()),
        ("silence", lambda x: x + np.float32(np.abs(x).max() < 1e-4)),
    ],
)
def test_a_branch_that_the_graph_lacks_shows_at_another_level(where, wrong):
    text = "(float[1, T, 8] x) => (float[1, T, 8] y) { y = Identity(x) }"
    is_found(where, text, lambda change, state, x: change(x), np.copy, wrong)


@pytest.mark.parametrize(("mask", "classes"), [(-1e9, 3), (-np.inf, 3), (-9999, 40), (-1000, 40)])
def test_a_mask_hides_no_fault(mask, classes):
    bias = np.float32([mask] + [0] * (classes - 1))
    text = f"(float[1, {classes}] x) => (float[1, {classes}] y) {{ t = Tanh(x)  y = Add(t, bias) }}"
    is_found("is off by", text, lambda gain, state, x: gain * np.tanh(x) + bias, 1, 1.05, bias=bias)


def test_the_value_that_the_graph_looks_for_is_tried():
    text = "(float[T] x) => (float[T] y) { gap = Equal(x, code)  y = Where(gap, fill, x) }"
    constants = {"code": np.float32(-9999), "fill": np.float32(0)}
    is_found("-9999", text, lambda fill, state, x: np.where(x == -9999, np.float32(fill), x), 0, 1, **constants)


def test_a_flag_is_held_until_a_counter_runs_out():
    text = """(bool reset, int64 n) => (int64 y, int64 n_next) { more = Add(n, one)  n_next = Where(reset, zero, more)
        y = Min(n_next, most) }"""

    def step(most, state, reset):
        state["n"] = 0 if reset else state["n"] + 1
        return min(state["n"], most)

    is_found("held False", text, step, 90, 91, first={"n": 0}, one=1, zero=0, most=90)


def test_integers_are_tried_over_their_whole_range():
    text = "(uint8[T] x) => (float[T] y) { y = Cast<to = 1>(x) }"
    is_found("'x' from", text, lambda kind, state, x: x.astype(kind).astype("f"), np.uint8, np.int8)


def test_tokens_reach_the_end_of_their_table():
    text, table = "(int64[T] x) => (float[T] y) { y = Gather(table, x) }", np.arange(5000, dtype="f")
    is_found("to 4999", text, lambda rows, state, x: rows[x], table, np.append(table[:-1], table[0]), table=table)


def test_where_the_source_raises_the_graph_is_free():
    def step(state, x):
        assert np.abs(x).max() < 5
        return x

    checked("(float[T] x) => (float[T] y) { y = Clip(x, low, high) }", step, low=np.float32(-5), high=np.float32(5))


def test_a_fault_that_only_a_real_stream_shows(tmp_path):
    text = "(float[2] x, float[2] h) => (float[2] y, float[2] h_next) { h_next = Identity(x)  y = Add(x, h) }"
    x = np.random.default_rng(0).normal(size=(60, 2)).astype("f")
    x[40] = -9999
    np.savez(tmp_path / "gap.npz", x=x)

    def step(missing, state, x):
        before, state["h"] = state["h"], np.where(x == missing, 0, x)
        return x + before

    keys = {"first": {"h": np.zeros(2, "f")}, "data": {"evaluation": tmp_path}}
    is_found("gap.npz, in call 42", text, step, None, -9999, **keys)
    assert checked(text, lambda state, x: step(None, state, x), **keys)[1].samples == 1


LOGISTIC = """(float[1] x, float[1] h) => (float[1] y, float[1] h_next) { a = Sub(one, h)  b = Mul(h, a)
    c = Mul(b, rate)  s = Sin(x)  p = Mul(s, s)  d = Mul(p, gain)  h_next = Add(c, d)  y = Identity(h_next) }"""


def logistic(rate, dtype):
    def step(state, x):
        h = state["h"].astype(dtype)
        state["h"] = dtype(np.float32(rate)) * h * (1 - h) + np.sin(x) ** 2 * np.float32(0.02)
        return state["h"].astype("f")

    return step


@pytest.mark.parametrize("in_float64", [True, False])
def test_chaos_is_allowed_for_and_told_but_hides_no_fault(in_float64, tmp_path):
    np.savez(tmp_path / "long.npz", x=np.random.default_rng(0).normal(size=(300, 1)).astype("f"))
    keys = {name: np.float32(value) for name, value in {"one": 1, "rate": 3.9, "gain": 0.02}.items()}
    keys |= {"first": {"h": np.zeros(1, "f")}, "data": {"evaluation": tmp_path}}
    check, _ = checked(
        LOGISTIC, logistic(3.9, np.float32), precise=logistic(3.9, np.float64) if in_float64 else None, **keys
    )
    assert len(check.notes) == 1 and "the source's own results move" in check.notes[0]
    with pytest.raises(CheckFailed):
        checked(
            LOGISTIC, logistic(3.88, np.float32), precise=logistic(3.88, np.float64) if in_float64 else None, **keys
        )


def test_a_source_that_float64_moves_is_allowed_for():
    text, big = "(int64[4] x) => (float[4] y) { f = Cast<to = 1>(x)  y = Div(f, three) }", 2**20

    def step(dtype):
        return lambda state, x: ((x.astype(dtype) / 3 + big) - big).astype("f")

    check, _ = checked(text, step(np.float32), precise=step(np.float64), three=np.float32(3))
    assert "between float32 and float64" in check.notes[0]
    with pytest.raises(CheckFailed):
        checked(text, step(np.float32), three=np.float32(3))


def test_a_near_tie_on_a_real_sample_is_no_fault(tmp_path):
    text = "(float[3] x) => (bool[1] y) { s = CumSum(x, zero)  last = Gather(s, two)  y = Greater(last, bar) }"
    x = np.float32([0.1, 0.2, -0.3])
    sums = x.cumsum()[-1], x[::-1].cumsum()[-1]
    assert sums[0] != sums[1]
    np.savez(tmp_path / "tie.npz", x=x)
    bar = min(sums)
    keys = {"zero": 0, "two": [2], "bar": bar, "data": {"evaluation": tmp_path}}
    assert checked(text, lambda state, x: x[::-1].cumsum()[-1:] > bar, **keys)[1].samples == 1


def test_the_runtimes_rough_sigmoid_is_no_fault_under_overload():
    text = "(float[T] x) => (float[T] y) { h = Mul(x, half)  s = Sigmoid(h)  y = Log(s) }"
    checked(text, lambda state, x: -np.logaddexp(0, -x / 4).astype("f"), half=np.float32(0.25))


def test_silence_is_not_given_to_a_loop_that_it_would_never_end(onnx_file, tmp_path):
    text = """g (float[4] x) => (float[4] y) { go = Constant<value = bool {1}>()  y = Loop("", go, x) <body =
        b (int64 i, bool c, float[4] v) => (bool small, float[4] w) { w = Add(v, v)  n = ReduceL2<keepdims = 0>(w)
        small = Less(n, bar) }> }"""
    assert deploykit.export(onnx_file(text, bar=np.float32(50)), tmp_path / "out.onnx").checked_at == ({},)


def test_sound_files_are_among_the_real_samples(onnx_file, tmp_path):
    (tmp_path / "sounds").mkdir()
    with wave.open(str(tmp_path / "sounds/tone.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.int16(9000 * np.sin(np.arange(400))).tobytes())
    source = onnx_file("g (float[1, T] x) => (float[1, T] y) { y = Tanh(x) }")
    result = deploykit.export(source, tmp_path / "out.onnx", sample_rate=8000, data={"evaluation": tmp_path / "sounds"})
    assert (result.checked_samples, result.notes) == (1, ())


@pytest.mark.parametrize("kind", ["sample", "forecast"])
def test_a_step_is_checked_on_the_prompts_or_histories_of_its_loop(kind, onnx_file, tmp_path, normal):
    step = "s = Add(e, h)  hn = Tanh(s)  y = MatMul(hn, w) }"
    if kind == "sample":
        text = "g (int64[1] x, float[1, 4] h) => (float[1, 4] y, float[1, 4] hn) { e = Gather(w, x) " + step
        keys = {"token": "x", "logits": "y", "max_length": 5}
        np.savez(tmp_path / "real.npz", prompt=[[1, 3, 2]], temperature=1.0, seed=7)
    else:
        text = "g (float[1, 4] e, float[1, 4] h) => (float[1, 4] y, float[1, 4] hn) { " + step
        keys = {"history": "e", "prediction": "y", "steps": 3, "time_axis": 1}
        np.savez(tmp_path / "real.npz", e=normal(1, 9, 4))
    decode, data = {"kind": kind, "state": {"h": "hn"}, **keys}, {"evaluation": tmp_path / "real.npz"}
    result = deploykit.export(onnx_file(text, w=normal(4, 4)), tmp_path / "out.onnx", decode=decode, data=data)
    assert (result.checked_samples, result.notes) == (1, ())


def faulty_where(condition, monkeypatch):
    """Each ONNX source gives other results than its graph, for the inputs that meet the condition."""
    onnx_source = opening.onnx_source

    def with_a_rare_fault(*arguments):
        source = onnx_source(*arguments)

        def run(feeds):
            return {name: -y if condition(feeds) else y for name, y in source.run(feeds).items()}

        return replace(source, run=run)

    monkeypatch.setattr(opening, "onnx_source", with_a_rare_fault)


@pytest.mark.parametrize("part", ["step", "predictor", "joiner"])
def test_a_decoder_is_checked_on_the_states_of_a_whole_output(part, onnx_file, tmp_path, monkeypatch):
    """The state adds up the tokens. Only after 40 of those that the sample leads to is it 40 times that token's row."""
    w = np.float32([[0, 0, 0], [0, 0, 0], [0, 0, 0.75]])

    def saved(name, text):
        return str(onnx_file(f"g {text}", w=w).rename(tmp_path / f"{name}.onnx"))

    adding = "(int64[1] t, float[1, 3] h{}) => (float[1, 3] y, float[1, 3] hn) {{ v = Gather(w, t) hn = Add(v, h) {} }}"
    rows, decode = 1 if part == "step" else "T", {"state": {"h": "hn"}, "start": 0}
    if part == "step":
        decode |= {"step": saved("step", adding.format(", float[1, 3] m", "y = Add(hn, m)")), "feed": {"m": "e"}}
        decode |= {"token": "t", "logits": "y", "end": 1, "max_length": 50}
    else:
        decode |= {"kind": "transducer", "blank": 0, "time_axis": 0}
        decode["predictor"] = saved("predictor", adding.format("", "y = Identity(hn)"))
        decode["joiner"] = saved("joiner", "(float[1, 3] m, float[1, 3] p) => (float[1, 3] y) { y = Add(m, p) }")
    encoder = saved("encoder", f"(float[{rows}, 3] x) => (float[{rows}, 3] e) " + "{ e = Neg(x) }")
    np.savez(tmp_path / "real.npz", x=np.float32([[3, 2, 1]] * (1 if part == "step" else 5)))
    watched = "p" if part == "joiner" else "h"
    faulty_where(lambda feeds: np.allclose(feeds.get(watched, 0), 40 * w[2:], atol=0.1), monkeypatch)
    with pytest.raises(CheckFailed, match=rf"in the {part}, on .*real\.npz, in call 4[12]"):
        deploykit.export(encoder, tmp_path / "out.onnx", decode=decode, data={"evaluation": tmp_path / "real.npz"})


@pytest.mark.parametrize(("part", "one_hot"), [("step", False), ("step", True), ("joiner", False)])
def test_a_decoder_is_checked_on_what_its_encoder_gives(part, one_hot, onnx_file, tmp_path, normal, monkeypatch):
    def saved(name, text):
        return str(onnx_file(f"g {text}", w=normal(4, 4)).rename(tmp_path / f"{name}.onnx"))

    rows = 1 if part == "step" else "T"
    encoder = saved("encoder", f"(float[{rows}, 4] x) => (float[{rows}, 4] e) " + "{ e = Neg(x) }")
    if part == "step":
        token, read = ("float[1, 4]", "MatMul(t, w)") if one_hot else ("int64[1]", "Gather(w, t)")
        text = f"({token} t, float[1, 4] m) => (float[1, 4] y) {{ v = {read}  y = Add(v, m) }}"
        decode = {"token": "t", "logits": "y", "start": 0, "end": 1, "max_length": 3, "feed": {"m": "e"}}
    else:
        text = "(float[1, 4] m, float[1, 4] p) => (float[1, 4] y) { y = Add(m, p) }"
        predictor = saved("predictor", "(int64[1] t) => (float[1, 4] p) { p = Gather(w, t) }")
        decode = {"kind": "transducer", "predictor": predictor, "blank": 0, "time_axis": 0}
    np.savez(tmp_path / "real.npz", x=np.float32([[777, 700, 710, 720]]))
    keys = {"decode": decode | {part: saved(part, text)}, "data": {"evaluation": tmp_path / "real.npz"}}
    assert deploykit.export(encoder, tmp_path / "out.onnx", **keys).checked_samples == 1
    faulty_where(lambda feeds: np.any(feeds.get("m") == -777), monkeypatch)
    with pytest.raises(CheckFailed, match=rf"in the {part}, on .*real\.npz"):
        deploykit.export(encoder, tmp_path / "out.onnx", **keys)
