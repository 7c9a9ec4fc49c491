import errno
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.artifact import binding, writer
from deploykit.artifact.manifest import Manifest, read_manifest
from deploykit.artifact.names import check_name, model_name
from deploykit.artifact.replacing import is_replaceable
from deploykit.cli import invoke
from tests.artifact import subjects
from tests.artifact.subjects import assert_close, expected, tagger_inputs

# Written by the first release. They stay as they are: a new format version adds files of its own.
FORMAT_1 = Path(__file__).with_name("format_1")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_same_model_gives_the_same_bytes(tagger, tagger_file, tmp_path):
    """In another process, at another path, with another order of sets."""
    shutil.copy(tagger_file, tmp_path)
    subjects.tool(sys.executable, "-m", "deploykit", "compile", "tagger.onnx", cwd=tmp_path)
    assert contents(tmp_path / "build/tagger") == contents(tagger)


def test_the_manifest_has_a_hash_of_all_that_ships(tagger):
    shipped = {path: data for path, data in contents(tagger).items() if not path.startswith(("verify/", "manifest"))}
    assert read_manifest(tagger).files == {path: hashlib.sha256(data).hexdigest() for path, data in shipped.items()}


def test_with_no_source_it_works_in_build(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert invoke(["compile"]) == 2
    assert "run `deploykit export` first" in capsys.readouterr().err
    Path("build").mkdir()
    subjects.save(subjects.head(), Path("build/model.onnx"), **subjects.HEAD_METADATA)
    assert invoke(["compile", "--target", "RK3588", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["artifact"] == "build/model-rk3588"
    assert read_manifest(Path("build/model-rk3588")).target.cpu == "cortex-a76"


@pytest.mark.parametrize("interruption", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupted_compile_leaves_the_earlier_artifact(tagger, head, tmp_path, monkeypatch, interruption):
    def interrupt(*_):
        raise interruption

    earlier = shutil.copytree(tagger, tmp_path / "out")
    monkeypatch.setattr(writer, "write_manifest", interrupt)
    with pytest.raises(type(interruption)):
        deploykit.compile(head.with_suffix(".onnx"), earlier)
    assert contents(earlier) == contents(tagger)
    assert list(tmp_path.iterdir()) == [earlier]


def test_other_peoples_files_are_not_replaced(tagger, tagger_file, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(DeploykitError, match="did not make"):
        deploykit.compile(tagger_file, tmp_path)
    with pytest.raises(DeploykitError, match="holds the model"):
        deploykit.compile(tagger / "verify/fp32.onnx", tagger)

    added_to = shutil.copytree(tagger, tmp_path / "out")
    (added_to / "example/my_app.c").write_text("int main(void) {}")
    with pytest.raises(DeploykitError, match=r"did not make .*my_app\.c"):
        deploykit.compile(tagger_file, added_to)


@pytest.mark.parametrize(
    "file",
    ["example/main.c", "include/tagger.h", "verify/notes.txt", "verify/samples/000.npz", "verify/samples/777.npz"],
)
def test_an_added_or_edited_file_is_never_lost(file, tagger, tmp_path):
    copy = shutil.copytree(tagger, tmp_path / "out")
    assert is_replaceable(copy)
    with (copy / file).open("a") as opened:
        opened.write("mine")
    with pytest.raises(DeploykitError, match=f"{file}.*would be lost"):
        is_replaceable(copy)


@pytest.mark.parametrize("pattern", ["manifest.json", "lib/lib*.so"])
def test_a_damaged_artifact_can_be_replaced(pattern, threaded, tmp_path):
    damaged = shutil.copytree(threaded, tmp_path / "out")
    os.truncate(next(damaged.glob(pattern)), 100)
    assert is_replaceable(damaged)


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("vad", "vad"),
        ("my-net.v2", "my_net_v2"),
        ("3d", "model_3d"),
        ("模型", "model"),
        ("m", "m_model"),
        ("time", "time_model"),
    ],
)
def test_a_stem_becomes_a_usable_name(stem, name):
    assert check_name(model_name(stem)) == name


@pytest.mark.parametrize("name", ["", "my-net", "../up", "_x", "x\n", "math", "x" * 65])
def test_an_unusable_name_is_refused_with_one_that_works(tagger_file, name):
    with pytest.raises(DeploykitError, match=f"Try --name {model_name(name)}$"):
        deploykit.compile(tagger_file, name=name)


def test_format_1_still_reads_and_compiles(tagger_file, tmp_path):
    old = Manifest.model_validate(binding.read_manifest(FORMAT_1))
    artifact = deploykit.compile(FORMAT_1 / "tagger.onnx", tmp_path / "out").artifact
    assert read_manifest(artifact).interface == old.interface
    calls, stream = [tagger_inputs(3), tagger_inputs(2)], deploykit.load(artifact).stream()
    assert_close([stream.step(inputs) for inputs in calls], expected(tagger_file, calls))
