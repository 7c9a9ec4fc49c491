"""A stream that looks ahead, through each way to call an artifact."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import deploykit
from deploykit import DeploykitError
from tests.artifact.subjects import assert_close, tool, with_weights
from tests.artifact.test_c_api import STRICT, run_example

LIMIT, DELAY, LEAST = 4, 2, 2
GAIN = np.float32([1, 2, 3, 4, 5])
SOURCE = with_weights(
    """late (float[1, 3, T] x, float[5] gain) => (float[T, 1, 1, 5] y, float[1, 1, 5] mean) {
        centred = Conv<pads = [1, 2]>(x, K)
        frames = Transpose<perm = [2, 0, 1]>(centred)
        states = GRU<hidden_size = 5>(frames, W, R)
        y = Mul(states, gain)
        mean = ReduceMean<axes = [0], keepdims = 0>(y)
    }""",
    K=(4, 3, 5),
    W=(1, 15, 4),
    R=(1, 15, 5),
)
CALLER = r"""
#include <stdio.h>
#include "late.h"
static unsigned char workspace[LATE_WORKSPACE_SIZE];
int main(void) {
    const float gain[5] = {1, 2, 3, 4, 5};
    float y[(LATE_MAX_N_T + LATE_DELAY) * 5], mean[5];
    late_state state;
    late_shapes shapes;
    late_reset(&state);
    if (late_step(&state, workspace, sizeof workspace, 0, NULL, gain, y, mean, &shapes) != LATE_BAD_SIZE) return 1;
    for (int call = 0; call < 12; call++) { /* two streams of five frames, with no reset between them */
        const float x[3] = {(float)(call % 6), 1, -1};
        if (call % 6 < 5 ? late_step(&state, workspace, sizeof workspace, 1, x, gain, y, mean, &shapes)
                         : late_flush(&state, workspace, sizeof workspace, gain, y, mean, &shapes)) return 2;
        for (int i = 0; i < shapes.out_y[0] * 5; i++) printf("%.9g\n", (double)y[i]);
    }
    return 0;
}
"""


def inputs(length):
    return {"x": np.random.default_rng(length).standard_normal((1, 3, length), np.float32), "gain": GAIN}


def whole(feeds):
    results = onnxruntime.InferenceSession(SOURCE.SerializeToString()).run(None, feeds)
    return dict(zip(["y", "mean"], results, strict=True))


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    onnx.save(SOURCE, source := tmp_path_factory.mktemp("late") / "source.onnx")
    exported = deploykit.export(source, source.with_name("late.onnx"), stream="T", limit={"T": LIMIT})
    assert (exported.stream, exported.delay) == ("T", DELAY)
    return deploykit.compile(exported.path, source.with_name("late")).artifact


def test_the_manifest_states_the_delay_and_how_calls_are_joined(late):
    interface = json.loads((late / "manifest.json").read_text())["interface"]
    assert (interface["stream"], interface["delay"], interface["time_axes"]) == ("T", DELAY, {"y": 0})
    assert interface["least_length"] == LEAST
    assert interface["sizes"] == [{"name": "T", "least": 0, "limit": LIMIT}]


def test_the_flush_gives_what_is_owed_and_starts_a_new_stream(late):
    stream = deploykit.load(late).stream()
    for length in (5, LEAST, 3):
        feeds = inputs(length)
        calls = [stream.step(feeds | {"x": frame}) for frame in np.split(feeds["x"], length, 2)] + [stream.flush()]
        assert [len(call["y"]) for call in calls] == [*(t > DELAY for t in range(length)), min(length - 1, DELAY)]
        assert_close([calls[-1] | {"y": np.concatenate([call["y"] for call in calls])}], [whole(feeds)])
    assert len(stream.flush({"gain": GAIN})["y"]) == 0


def test_a_summary_is_nan_until_there_is_one(late):
    stream = deploykit.load(late).stream()
    assert [np.isnan(stream.step(inputs(1))["mean"]).all() for _ in range(5)] == [True, True, True, False, False]
    stream.reset()
    stream.step(inputs(LEAST - 1))
    assert np.isnan(stream.flush()["mean"]).all()


def test_an_empty_step_does_not_end_the_stream(late):
    with pytest.raises(DeploykitError, match=r"at least one frame.*flush\(\)"):
        deploykit.load(late).stream().step(inputs(0))


def test_run_takes_a_whole_sequence_of_any_length(late):
    samples, model = [inputs(length) for length in (LEAST, LIMIT, 23)], deploykit.load(late)
    assert_close(map(model.run, samples), map(whole, samples))
    with pytest.raises(DeploykitError, match=f"T is 1, and must be at least {LEAST}"):
        model.run(inputs(1))
    with pytest.raises(DeploykitError, match="'x' must have the shape"):
        model.run({"x": np.zeros(3), "gain": GAIN})


def test_the_runner_flushes_each_sample(late, tmp_path):
    samples = [inputs(length) for length in (LEAST, 23, LIMIT)]
    files = sorted(deploykit.run(late, samples, tmp_path / "results").output.iterdir())
    assert_close([dict(np.load(file)) for file in files], map(whole, samples))
    assert deploykit.verify(late, samples).passed
    assert "self-test passed" in tool(late / "bin/late-run", "--self-test")


def test_a_c_program_flushes(late, tmp_path):
    (source := tmp_path / "caller.c").write_text(CALLER)
    tool("gcc", *STRICT, f"-I{late}/include", source, late / "lib/liblate.a", "-lm", "-o", tmp_path / "caller")
    wanted = whole({"x": np.float32([[range(5), [1] * 5, [-1] * 5]]), "gain": GAIN})["y"]
    np.testing.assert_allclose(np.float32(tool(tmp_path / "caller").split()), np.tile(wanted.ravel(), 2), atol=1e-5)
    assert "out_y[0]" in run_example(late, tmp_path)
