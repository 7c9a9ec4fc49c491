import copy
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import deploykit
from deploykit import DeploykitError
from tests.artifact import subjects
from tests.artifact.subjects import LIMIT, assert_close, expected, tagger_inputs, tool


def test_a_stream_carries_state_and_run_does_not(tagger, tagger_file):
    # The lengths grow and come back, so that memory is replaced and calls are reused.
    calls = [tagger_inputs(length, seed) for seed, length in enumerate([1, 1, 3, LIMIT, 3, 1])]
    model = deploykit.load(tagger)
    stream = model.stream()
    assert_close([stream.step(inputs) for inputs in calls], expected(tagger_file, calls))
    assert_close([model.run(inputs) for inputs in calls], [expected(tagger_file, [inputs])[0] for inputs in calls])
    stream.reset()
    assert_close([stream.step(calls[0])], expected(tagger_file, calls[:1]))


def test_state_is_copied_saved_and_restored(tagger, tagger_file):
    first, second = tagger_inputs(3, seed=1), tagger_inputs(2, seed=2)
    model = deploykit.load(tagger)
    stream, restored = model.stream(), model.stream()
    stream.step(first)
    restored.restore(stream.save())
    streams = [stream, stream.copy(), copy.copy(stream), copy.deepcopy(stream), restored]
    assert_close([each.step(second) for each in streams], expected(tagger_file, [first, second])[1:] * 5)
    with pytest.raises(DeploykitError, match="148 bytes, and that has 3"):
        stream.restore(b"abc")


def test_outputs_take_the_shape_that_the_call_produced(head):
    model, x = deploykit.load(head), np.float32(range(15)).reshape(5, 3)
    cases = [(5, 2), (5, 5), (5, 0), (5, 2), (0, 1)]
    got = [model.run({"x": x[:length], "count": np.int64([count])}) for length, count in cases]
    assert_close(got, [{"y": -x[:length][:count], "total": np.array(x[:length].sum())} for length, count in cases])
    assert all(result["y"].flags.owndata for result in got)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.tolist(),
        lambda x: x.astype(np.float64),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.repeat(x, 2, axis=0)[::2],
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
    ids=["lists", "float64", "big-endian", "strided", "read-only and misaligned"],
)
def test_inputs_in_other_forms_give_the_same_bytes(tagger, change):
    model, inputs = deploykit.load(tagger), tagger_inputs(4)
    wanted = model.run(inputs)["y"]
    np.testing.assert_array_equal(model.run({name: change(x) for name, x in reversed(inputs.items())})["y"], wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": 0}, r"the inputs are \['tokens', 'x', 'lens'\], and the call gave .*'X'"),
        ({"h": 0}, "A stream carries the state itself"),
        ({"x": np.zeros((4, 5))}, r"'x' must have the shape \['T', 1, 5\], and has \[4, 5\]"),
        ({"x": np.zeros((4, 1, 1))}, "'x' must have the shape"),
        ({"x": np.zeros((1, 1, 5))}, "'x' has T = 1, and an earlier axis gave 4"),
        ({"x": "text"}, "'x' must be float32, and is <U4"),
        ({"x": [[1], [1, 2]]}, "'x' is not an array"),
        ({"tokens": np.full((4, 1), 0.5)}, "'tokens' must be int64, and has float64 values that do not fit"),
        ({"lens": [2**32 + 4]}, "'lens' must be int32"),
        ({"tokens": np.full((4, 1), 99)}, "a token, index or sequence length is out of range"),
        (tagger_inputs(0), "T is 0, and must be from 1 to 40"),
        (tagger_inputs(LIMIT + 1), "T is 41.*higher limit"),
    ],
)
def test_bad_inputs_are_named_and_change_nothing(tagger, change, message):
    stream = deploykit.load(tagger).stream()
    stream.step(tagger_inputs(4))
    before = stream.save()
    with pytest.raises(DeploykitError, match=message):
        stream.step(tagger_inputs(4) | change)
    assert stream.save() == before


def test_a_bare_array_is_refused(head):
    with pytest.raises(DeploykitError, match=r"inputs go in a dict with the keys \['x', 'count'\]"):
        deploykit.load(head).run(np.zeros((2, 3)))


def test_threads_share_a_model(tagger):
    model = deploykit.load(tagger)

    def last_result(seed):
        stream = model.stream()
        return [stream.step(tagger_inputs(LIMIT - step % 3, seed))["y"] for step in range(100)][-1]

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(last_result, range(8))), [last_result(i) for i in range(8)])


def test_a_rebuild_at_the_same_path_is_another_model(tagger, tagger_file, tmp_path):
    shutil.copytree(tagger, tmp_path / "out")
    old = deploykit.load(tmp_path / "out")
    other = subjects.save(subjects.tagger(seed=1), tmp_path / "tagger.onnx", **subjects.TAGGER)
    new = deploykit.load(deploykit.compile(other, tmp_path / "out").artifact)
    inputs = tagger_inputs(3)
    assert_close([old.run(inputs), new.run(inputs)], expected(tagger_file, [inputs]) + expected(other, [inputs]))


def test_load_imports_none_of_the_heavy_libraries(head):
    code = "import sys, deploykit; deploykit.load(sys.argv[1]); print(*sys.modules)"
    imported = set(tool(sys.executable, "-c", code, head).split())
    assert "numpy" in imported
    assert not imported & {"torch", "tvm", "onnx", "onnx_ir", "onnxruntime", "pydantic"}


def test_another_architecture_says_what_to_do(tagger_for):
    with pytest.raises(DeploykitError, match=r"built for armv7.*--target host.*deploykit run"):
        deploykit.load(tagger_for("armv7"))


def edit_manifest(artifact, change):
    manifest = json.loads((artifact / "manifest.json").read_text())
    change(manifest)
    (artifact / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: (at / "manifest.json").unlink(), "is not an artifact"),
        (lambda at: os.truncate(at / "manifest.json", 300), "manifest.json is damaged"),
        (lambda at: (at / "manifest.json").write_text("[]"), "manifest.json is damaged"),
        (lambda at: edit_manifest(at, lambda m: m["memory"].update(state=4)), "manifest.json is damaged"),
        (lambda at: edit_manifest(at, lambda m: m.update(format_version=2)), "format version 2.*Upgrade deploykit"),
        (lambda at: os.truncate(at / "lib/libtagger.so", 5000), "libtagger.so is damaged"),
        (lambda at: (at / "lib/libtagger.so").unlink(), "libtagger.so is missing"),
    ],
)
def test_a_damaged_artifact_is_named(tagger, tmp_path, damage, message):
    deploykit.load(tagger)
    damage(shutil.copytree(tagger, tmp_path / "copy"))
    with pytest.raises(DeploykitError, match=message):
        deploykit.load(tmp_path / "copy")


def test_a_manifest_survives_windows_line_ends(head, tmp_path):
    manifest = shutil.copytree(head, tmp_path / "copy") / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert deploykit.load(tmp_path / "copy").run({"x": [[1, 2, 3]], "count": [1]})["total"] == 6
