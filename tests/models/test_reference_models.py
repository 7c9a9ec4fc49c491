"""What the reference recipes add to their networks, against the same written in Python."""

from functools import cache

import numpy as np
import pytest
import soundfile
import torch

import deploykit
from models.language.task import Language, encode
from models.tagger import task as tagger
from models.task import NAMES, ROOT, find_task, sequence


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(recipe):
        folder = tmp_path_factory.mktemp("model")
        deploykit.export(recipe, folder / "model.onnx")
        deploykit.compile(folder / "model.onnx", folder / "artifact")
        return deploykit.load(folder / "artifact")

    return build


def evaluation_samples(name):
    files = sorted(find_task(name)().samples_path("evaluation").iterdir())
    assert len(files) >= 8
    return [
        dict(np.load(file)) if file.suffix == ".npz" else {"wave": soundfile.read(file, dtype="float32")[0][None]}
        for file in files[:8]
    ]


# `build` holds the others to PyTorch itself, in test_builds.py.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if "decode" in find_task(name)().recipe])
def test_a_decoder_matches_its_loop_in_python(name, built):
    task = find_task(name)()
    net, model = task.trained(), built(task.recipe_path)
    for inputs in evaluation_samples(name):
        expected, got = task.predict(net, inputs), model.run(inputs)
        assert got.keys() == expected.keys()
        assert sequence(got) == sequence(expected) != []


def test_power_in_chunks_equals_the_whole_day(built):
    task, day = find_task("power")(), evaluation_samples("power")[0]
    stream = built(task.recipe_path).stream()
    chunks = [stream.step({"demand": chunk})["forecast"] for chunk in np.split(day["demand"], [1, 2, 9], axis=1)]
    np.testing.assert_allclose(np.concatenate(chunks, 1), task.predict(task.trained(), day)["forecast"], atol=1e-4)


@pytest.mark.slow
def test_phonemes_of_a_plain_word(built):
    model = built(ROOT / "phonemes" / "deploy.toml")
    result = model.run(model.encode("Shipping"))
    assert [model.labels[token] for token in sequence(result)] == ["SH", "IH", "P", "IH", "NG"]


def test_the_tagger_hashes_a_sentence_as_in_training(built):
    model = built(ROOT / "tagger" / "deploy.toml")
    inputs = model.encode("Émile quickly painted 12 old boats.")
    np.testing.assert_array_equal(
        inputs["words"], tagger.encode(["Émile", "quickly", "painted", "12", "old", "boats", "."])["words"]
    )
    tags = [model.labels[tag] for tag in model.run(inputs)["logits"][0].argmax(-1)]
    assert tags[1:] == ["ADV", "VERB", "NUM", "ADJ", "NOUN", "PUNCT"]


def test_cold_generation_follows_pytorchs_likeliest_characters(built):
    prompt = encode("The value of the ")
    model = built(ROOT / "language" / "generate.toml")
    written = sequence(model.run(model.encode("The value of the ") | {"temperature": 0.0, "seed": 0}))[:40]
    text = torch.tensor([0, *prompt, *written])
    likeliest = Language().trained()(text[:-1, None]).argmax(-1)[len(prompt) :, 0]
    assert len(written) == 40
    assert written == likeliest.tolist() == encode("".join(model.labels[token] for token in written)).tolist()
