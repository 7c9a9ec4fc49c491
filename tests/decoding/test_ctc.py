import itertools
from collections import defaultdict

import numpy as np
import onnx_ir as ir
import pytest

from deploykit.errors import DeploykitError
from deploykit.graph.edit import prune
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference
from tests.decoding.toys import acoustic, assert_decoded, best_path, composed, log_softmax, python_prefix_search

CTC = {"kind": "ctc", "logits": "logits", "blank": 0, "time_axis": 1}


def feeds(scores):
    return {"scores": scores, "samples": np.zeros(len(scores), np.int32)}


@pytest.mark.parametrize("layout", ["BTC", "TBC", "BCT"])
@pytest.mark.parametrize("blank", [0, 1, -1])
@pytest.mark.parametrize("lengths", [None, "frames", "samples"])
def test_ctc_equals_python(layout, blank, lengths):
    keys = {"kind": "ctc", "logits": "logits", "blank": blank, "time_axis": layout.index("T"), "lengths": lengths}
    reference, random = Reference(composed(acoustic(layout), **keys)), np.random.default_rng(0)
    for batch, frames in [(1, 1), (9, 1), (9, 2), (5, 17)]:
        most = frames if lengths == "samples" else 2 * frames
        scores, samples = np.float32(random.random((batch, frames, 3))), np.int32(random.integers(0, most + 1, batch))
        counts = {None: [frames] * batch, "frames": samples // 2, "samples": samples}[lengths]
        expected = [best_path(row[:count], blank % 3) for row, count in zip(scores, counts, strict=True)]
        assert_decoded(reference.run({"scores": scores, "samples": samples}), expected, frames, blank % 3)


@pytest.mark.parametrize("length", [-1, 5, 0.5, np.nan])
def test_a_length_that_is_no_count_of_frames_is_an_error(length):
    model = ir.from_onnx_text("""<ir_version: 9, opset_import: ["": 17]>
        net (float[B, T, 3] scores, float[B] n) => (float[B, T, 3] logits) { logits = Relu(scores) }""")
    reference, scores = Reference(composed(model, **CTC, lengths="n")), np.eye(3, dtype=np.float32)[[[1, 2, 1, 2]] * 2]
    assert_decoded(reference.run({"scores": scores, "n": np.float32([4, 0])}), [[1, 2, 1, 2], []], 4, 0)
    with pytest.raises(DeploykitError, match="out of data bounds"):
        reference.run({"scores": scores, "n": np.float32([4, length])})


@pytest.mark.parametrize("time_axis", [0, 1])
def test_a_mask_whose_ones_are_not_in_front_is_an_error(time_axis):
    axes = "B, T" if time_axis else "T, B"
    model = ir.from_onnx_text(f"""<ir_version: 9, opset_import: ["": 17]>
        net (float[{axes}, 3] scores, bool[{axes}] mask) => (float[{axes}, 3] logits) {{ logits = Relu(scores) }}""")
    reference = Reference(composed(model, **CTC | {"time_axis": time_axis}, lengths="mask"))

    def run(mask):
        arrays = {"scores": np.eye(3, dtype=np.float32)[[[1, 2, 1, 2]] * 2], "mask": np.array([[1] * 4, mask], bool)}
        return reference.run({name: np.moveaxis(x, 1, time_axis) for name, x in arrays.items()})

    assert_decoded(run([1, 1, 0, 0]), [[1, 2, 1, 2], [1, 2]], 4, 0)
    for mask in ([0, 0, 1, 1], [1, 0, 1, 0]):
        with pytest.raises(DeploykitError, match="out of data bounds"):
            run(mask)


@pytest.mark.parametrize(("batch", "mask"), [("B", "B, T"), ("B", "B, 1, T"), ("1", "1, T"), ("1", "T, 1"), ("1", "T")])
def test_a_masks_shape_tells_its_axis_of_time(batch, mask):
    model = ir.from_onnx_text(f"""<ir_version: 9, opset_import: ["": 17]>
        net (float[T, {batch}, 3] x, int64[{mask}] mask) => (float[T, {batch}, 3] logits) {{ logits = Relu(x) }}""")
    reference = Reference(composed(model, **CTC | {"time_axis": 0}, lengths="mask"))
    ones = np.int64([1, 1, 1, 0]).reshape([4 if size == "T" else 1 for size in mask.split(", ")])
    got = reference.run({"x": np.eye(3, dtype=np.float32)[[[1], [2], [1], [2]]], "mask": ones})
    assert_decoded(got, [[1, 2, 1]], 4, 0)


@pytest.mark.parametrize(("axis", "is_kept"), [(2, False), (-1, False), (1, True)])
def test_a_last_softmax_is_skipped_only_if_it_is_over_the_classes(axis, is_kept):
    model = ir.from_onnx_text(f"""<ir_version: 9, opset_import: ["": 17]> net (float[1, T, 3] x)
        => (float[1, T, 3] logits) {{ p = Softmax<axis = {axis}>(x) logits = Identity(p) }}""")
    decoder, x = composed(model, **CTC), np.float32([[[0, 5, 4], [0, 9, 1]]])
    prune(decoder.graph)
    assert any(node.op_type == "Softmax" for node in decoder.graph) == is_kept
    assert_decoded(Reference(decoder).run({"x": x}), [[2, 1] if is_kept else [1]], 2, 0)


def test_logits_without_a_batch_are_one_row():
    model = ir.from_onnx_text("""<ir_version: 9, opset_import: ["": 17]>
        net (float[T, 3] scores) => (float[T, 3] logits) { logits = Relu(scores) }""")
    reference = Reference(composed(model, kind="ctc", logits="logits", blank=0, time_axis=0))
    assert_decoded(reference.run({"scores": np.eye(3, dtype=np.float32)[[1, 1, 0, 1, 2, 2]]}), [[1, 1, 2]], 6, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"time_axis": 0}, "no axis of frames"),
        ({"time_axis": 3}, "no axis of frames"),
        ({"blank": 3}, "has 3 classes"),
        ({"lengths": "frame"}, "Did you mean 'frames'"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(DeploykitError, match=message):
        composed(acoustic("BTC", batch=1), **CTC | changes)


def test_frames_and_scores_are_those_of_each_runs_first_frame():
    scores = np.float32(np.random.default_rng(0).normal(size=(4, 12, 3)))
    got = Reference(composed(acoustic("BTC"), **CTC, frames=True, scores=True)).run(feeds(scores))
    for row, frames, gains in zip(scores, got["frames"], got["decoded_scores"], strict=True):
        best = row.argmax(1)
        places = np.flatnonzero((best != 0) & (np.diff(best, prepend=-1) != 0))
        assert frames.tolist() == [*places, *[-1] * (12 - len(places))]
        np.testing.assert_allclose(gains, np.pad(log_softmax(row).max(1)[places], (0, 12 - len(places))), atol=1e-6)


def test_a_beam_that_holds_every_text_finds_the_likeliest():
    scores = np.float32(np.random.default_rng(1).normal(size=(40, 5, 3)))
    expected = []
    for row in np.exp(log_softmax(scores)):
        texts = defaultdict(float)
        for path in itertools.product(range(3), repeat=5):
            texts[tuple(best_path(np.eye(3)[list(path)], 0))] += row[range(5), path].prod()
        expected.append(list(max(texts, key=texts.get)))
    assert expected != [best_path(row, 0) for row in scores]
    assert_decoded(Reference(composed(acoustic("BTC"), **CTC, beams=64)).run(feeds(scores)), expected, 5, 0)


@pytest.mark.parametrize(("beams", "blank"), [(1, 0), (2, 1), (3, 2), (8, 0)])
def test_a_narrow_beam_equals_python(beams, blank):
    random = np.random.default_rng(beams)
    scores, lengths = np.float32(random.normal(size=(30, 40, 3))), np.int32([0, 40, *random.integers(1, 40, 28)])
    model = composed(acoustic("BTC"), **CTC | {"blank": blank}, beams=beams, lengths="samples")
    expected = [python_prefix_search(row[:n], blank, beams) for row, n in zip(scores, lengths, strict=True)]
    assert_decoded(Reference(model).run({"scores": scores, "samples": lengths}), expected, 40, blank)


def test_a_beams_token_lies_at_its_peak_and_not_where_it_was_first_offered():
    scores = np.float32([[[4, 0, -9]] * 3 + [[0, 5, -9]] + [[4, -9, 0]] * 2 + [[0, -9, 6], [4, -9, -np.inf]]])
    got = Reference(composed(acoustic("BTC"), **CTC, beams=8, frames=True)).run(feeds(scores))
    assert (got["tokens"][0, :3].tolist(), got["frames"][0, :3].tolist()) == ([1, 2, 0], [3, 6, -1])


@pytest.mark.parametrize(
    ("batch", "changes", "message"),
    [(1, {"beams": 4}, "whole input in one call"), (2, {}, "one row"), (1, {"lengths": "frames"}, "all count")],
)
def test_what_a_stream_cannot_do_is_refused(batch, changes, message):
    model = acoustic("BTC", batch)
    model.graph.outputs[0].shape = ir.Shape([batch, "T", 3])
    Metadata(stream="T").store(model)
    with pytest.raises(DeploykitError, match=message):
        composed(model, **CTC | changes)
