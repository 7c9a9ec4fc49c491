import errno

import pytest

from deploykit.errors import DeploykitError
from deploykit.support.files import atomic_file, atomic_files, atomic_folder


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_leaves_the_earlier_output_and_nothing_else(failure, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a").write_text("old")
    with pytest.raises(type(failure)), atomic_file(tmp_path / "out/a") as file:
        file.write_text("half")
        raise failure
    with pytest.raises(type(failure)), atomic_folder(tmp_path / "out", lambda folder: True) as folder:
        (folder / "a").write_text("half")
        raise failure
    assert contents(tmp_path) == {"out": False, "out/a": "old"}


def test_a_full_disk_is_reported_with_the_output_path(tmp_path):
    with pytest.raises(OSError, match=r"model\.onnx"), atomic_file(tmp_path / "model.onnx"):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_folder_is_replaced_whole_through_a_link(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/stale").write_text("old")
    (tmp_path / "link").symlink_to("real")
    with atomic_folder(tmp_path / "link", lambda folder: True) as folder:
        (folder / "a").write_text("new")
    assert contents(tmp_path / "real") == {"a": "new"}
    assert (tmp_path / "link").is_symlink()


def test_what_is_not_ours_is_kept(tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("mine")
    monkeypatch.chdir(tmp_path.parent)
    for output in (
        atomic_folder(tmp_path, lambda folder: False),
        atomic_folder(tmp_path / "notes", lambda folder: True),
        atomic_folder(".", lambda folder: True),
        atomic_file(tmp_path),
        atomic_file(tmp_path / "notes", lambda file: False),
    ):
        with pytest.raises(DeploykitError, match="would be replaced"), output:
            pass
    assert contents(tmp_path) == {"notes": "mine"}


def test_what_arrives_during_the_block_is_kept(tmp_path):
    with pytest.raises(DeploykitError, match="did not make"), atomic_file(tmp_path / "a", lambda file: False) as file:
        file.write_text("new")
        (tmp_path / "a").write_text("mine")
    with (
        pytest.raises(DeploykitError, match="did not make"),
        atomic_folder(tmp_path / "out", lambda _: False) as folder,
    ):
        (folder / "b").write_text("new")
        (tmp_path / "out").mkdir()
        (tmp_path / "out/.b").write_text("mine")
    assert contents(tmp_path) == {"a": "mine", "out": False, "out/.b": "mine"}


def test_a_clash_with_a_users_file_leaves_the_earlier_files(tmp_path):
    (tmp_path / "ours").write_text("old")
    (tmp_path / "theirs").write_text("mine")
    with pytest.raises(DeploykitError, match="theirs"), atomic_files(tmp_path, lambda file: file.name == "ours") as new:
        for name in ("ours", "more", "theirs"):
            (new / name).write_text("new")
    assert contents(tmp_path) == {"ours": "old", "theirs": "mine"}
