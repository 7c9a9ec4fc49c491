from functools import cache

import pytest

import deploykit
from tests.artifact import subjects


@pytest.fixture(scope="session")
def tagger_file(tmp_path_factory):
    return subjects.save(subjects.tagger(), tmp_path_factory.mktemp("tagger") / "tagger.onnx", **subjects.TAGGER)


@pytest.fixture(scope="session")
def tagger_for(tagger_file):
    """The tagger's artifact for a target, compiled once."""

    @cache
    def build(target, int8=False):
        model = tagger_file
        if int8:
            deploykit.quantize(tagger_file, model := tagger_file.with_name("int8.onnx"))
        return deploykit.compile(
            model, model.with_name(f"{model.stem}-{target}"), target=target, name="tagger"
        ).artifact

    return build


@pytest.fixture(scope="session")
def tagger(tagger_for):
    return tagger_for("host")


@pytest.fixture(scope="session")
def head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    model = subjects.save(subjects.head(), folder / "head.onnx", **subjects.HEAD_METADATA)
    return deploykit.compile(model, folder / "head").artifact


@pytest.fixture(scope="session")
def threaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threaded")
    return deploykit.compile(
        subjects.save(subjects.layer(256), folder / "layer.onnx"), folder / "two", threads=2
    ).artifact
