"""Against the pytorch-crf package."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import deploykit
from deploykit.decoding import compose
from deploykit.errors import DeploykitError
from deploykit.graph.reference import Reference
from deploykit.recipe.decoding import Decode
from tests.decoding.toys import acoustic, assert_decoded, seeded

torchcrf = pytest.importorskip("torchcrf")
NAMES = {"transitions": "transitions", "start_scores": "start_transitions", "end_scores": "end_transitions"}


class Tagger(nn.Module):
    def __init__(self, tags=3):
        super().__init__()
        self.embed, self.crf = nn.Embedding(9, tags), torchcrf.CRF(tags, batch_first=True)

    def forward(self, words, mask):
        return self.embed(words) * mask[..., None] / 20


def tagger(tags=3):
    return seeded(Tagger, tags, gain=15.0)


def reference(arrays, layout="BTC", **keys):
    decode = Decode(kind="crf", logits="logits", time_axis=layout.index("T"), **dict.fromkeys(arrays, "name"), **keys)
    return Reference(compose(acoustic(layout), [], decode, arrays.get))


def weights(crf):
    return {key: getattr(crf, name).numpy() for key, name in NAMES.items()}


def batch(rows, frames):
    random = np.random.default_rng(frames)
    lengths = np.int32(random.integers(1, frames + 1, rows))
    return (
        np.float32(random.normal(size=(rows, frames, 3))),
        lengths,
        torch.arange(frames) < torch.tensor(lengths)[:, None],
    )


@pytest.mark.parametrize("layout", ["BTC", "TBC", "BCT"])
def test_the_paths_are_pytorch_crfs(layout):
    crf = tagger().crf
    model = reference(weights(crf), layout, lengths="samples")
    for scores, lengths, mask in (batch(1, 1), batch(9, 2), batch(30, 17)):
        expected = crf.decode(torch.tensor(scores), mask)
        assert_decoded(model.run({"scores": scores, "samples": lengths}), expected, scores.shape[1], -1)
    assert expected != [row[:n].argmax(1).tolist() for row, n in zip(scores, lengths, strict=True)]
    for length in (-1, 18):
        with pytest.raises(DeploykitError, match="out of data bounds"):
            model.run({"scores": scores, "samples": np.int32([length, *lengths[1:]])})


def test_a_score_is_the_tags_marginal_probability():
    crf, (scores, lengths, mask) = tagger().crf, batch(6, 9)
    emissions, zeros = torch.tensor(scores, requires_grad=True), torch.zeros(6, 9, dtype=torch.int64)
    crf(emissions, zeros, mask).backward()  # its gradient is the given tags less the marginals
    marginals = (nn.functional.one_hot(zeros, 3) - emissions.grad).numpy()
    lengths[0], mask[0] = 0, False
    got = reference(weights(crf), lengths="samples", scores=True).run({"scores": scores, "samples": lengths})
    expected = np.take_along_axis(marginals, got["tokens"][..., None], 2)[..., 0]
    np.testing.assert_allclose(np.exp(got["decoded_scores"]), np.where(mask, expected, 1), atol=1e-5)


def test_the_start_and_the_end_as_tags_of_a_transposed_matrix():
    crf, (scores, lengths, mask) = tagger().crf, batch(20, 7)
    matrix = np.full((5, 5), -np.inf)
    matrix[:3, :3], matrix[3, :3], matrix[:3, 4] = crf.transitions, crf.start_transitions, crf.end_transitions
    model = reference({"transitions": matrix.T}, lengths="samples", transposed=True, start=3, end=4)
    assert_decoded(model.run({"scores": scores, "samples": lengths}), crf.decode(torch.tensor(scores), mask), 7, -1)


@pytest.mark.parametrize(
    ("arrays", "keys", "message"),
    [
        ({"transitions": np.zeros((5, 5))}, {}, "scores 3 tags"),
        ({"transitions": np.zeros(3)}, {}, "square matrix"),
        ({"transitions": np.zeros((3, 3))}, {"start": 3}, "only the tags 0 to 2"),
        ({"transitions": np.zeros((3, 3)), "end_scores": np.zeros(4)}, {}, "one score a tag"),
    ],
)
def test_scores_that_do_not_fit_are_refused(arrays, keys, message):
    with pytest.raises(DeploykitError, match=message):
        reference(arrays, **keys)


def test_a_library_from_a_module_with_a_mask(tmp_path):
    module = tagger(5)
    np.save(tmp_path / "end.npy", module.crf.end_transitions)
    decode = {key: f"crf.{name}" for key, name in NAMES.items()} | {"end_scores": tmp_path / "end.npy"}
    decode |= {"kind": "crf", "logits": "emissions", "time_axis": 1, "lengths": "mask", "scores": True}
    shape, dtype = dict.fromkeys(["words", "mask"], ["B", "T"]), {"words": "int64", "mask": "bool"}  # noqa: RUF024
    path = deploykit.export(module, tmp_path / "crf.onnx", shape=shape, dtype=dtype, decode=decode).path
    model = deploykit.load(deploykit.compile(path, tmp_path / "crf").artifact)
    for scores, _, mask in (batch(1, 1), batch(12, 20)):
        words = torch.tensor(scores[..., 0] * 100).long() % 9
        got = model.run(feeds := {"words": words.numpy(), "mask": mask.numpy()})
        assert_decoded(got, module.crf.decode(module(words, mask), mask), mask.shape[1], -1)
        np.testing.assert_allclose(got["scores"], Reference(ir.load(path)).run(feeds)["scores"], atol=1e-5)


def test_scores_that_grow_along_the_frames_change_no_path():
    """A constant that all tags share stands in for a long input: its sum leaves float32 no digits."""
    model = reference(weights(tagger().crf))
    scores = np.float32(np.random.default_rng(0).integers(-64, 64, (1, 4000, 3)) / 32)
    paths = [model.run({"scores": scores + shared, "samples": np.int32([4000])})["tokens"] for shared in (0, 1024)]
    assert np.mean(paths[0] == paths[1]) > 0.999
