import numpy as np
import onnx_ir as ir
import pytest

from deploykit.errors import DeploykitError
from deploykit.graph.reference import Reference
from deploykit.metadata import Metadata
from tests.decoding.toys import acoustic, assert_decoded, best_path, composed


@pytest.mark.parametrize("layout", ["BTC", "TBC", "BCT"])
@pytest.mark.parametrize("blank", [0, 1, -1])
@pytest.mark.parametrize("lengths", [None, "frames", "samples"])
def test_ctc_equals_python(layout, blank, lengths):
    keys = {"kind": "ctc", "logits": "logits", "blank": blank, "time_axis": layout.index("T"), "lengths": lengths}
    reference, random = Reference(composed(acoustic(layout), **keys)), np.random.default_rng(0)
    for batch, frames in [(1, 1), (9, 1), (9, 2), (5, 17)]:
        scores, samples = np.float32(random.random((batch, frames, 3))), np.int32(random.integers(0, 2 * frames, batch))
        counts = {None: [frames] * batch, "frames": samples // 2, "samples": samples}[lengths]
        expected = [best_path(row[:count], blank % 3) for row, count in zip(scores, counts, strict=True)]
        assert_decoded(reference.run({"scores": scores, "samples": samples}), expected, frames, blank % 3)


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
        composed(acoustic("BTC", batch=1), **{"kind": "ctc", "logits": "logits", "blank": 0, "time_axis": 1} | changes)


def test_a_stream_is_refused():
    model = acoustic("BTC")
    Metadata(stream="T").store(model)
    with pytest.raises(DeploykitError, match="whole input in one call"):
        composed(model, kind="ctc", logits="logits", blank=0, time_axis=1)
