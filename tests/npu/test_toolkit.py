"""`setup`, and the ways in which a toolkit fails, with a mock of it in an environment of its own."""

import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

import deploykit
from deploykit import DeploykitError
from deploykit.cli import invoke
from deploykit.npu import environment, toolkit
from tests.npu.graphs import parse

MOCK = """
import ctypes, os, time

class RKNN:
    def __init__(self, verbose):
        open("litter", "w").close()
        open(os.environ["MOCK_NOTES"], "w").write(f"{os.getpid()} {os.getcwd()}")
    def build(self, **options):
        return eval(os.environ["MOCK_BUILD"])
    def __getattr__(self, name):
        return lambda *arguments, **options: 0
"""
LOG_WITHOUT_OUTPUT = """
D RKNN: [10:00:00.123] 0 InputOperator FLOAT16 CPU (1,1,4) InputOperator:in0
D RKNN: [10:00:00.123] 1 Conv FLOAT16 NPU (1,1,4) Conv:node0
D RKNN: [10:00:00.123] Total Internal Memory Size: 1KB
D RKNN: [10:00:00.123] Total Weight Memory Size: 1KB
"""


@pytest.fixture(autouse=True)
def fresh_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def mock(tmp_path):
    venv.create(folder := tmp_path / "my environment", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "numpy.pth").write_text(str(Path(np.__file__).parents[1]))
    (packages / "rknn").mkdir()
    (packages / "rknn" / "api.py").write_text(MOCK)
    return folder


def test_nothing_is_installed_before_the_licence_is_accepted(capsys):
    assert invoke(["setup", "rknn"]) == 2
    assert environment.LICENCE in capsys.readouterr().err
    assert not environment.home().exists()


@pytest.mark.parametrize(("answer", "status"), [("y", 0), ("", 2)])
def test_a_terminal_is_asked_about_the_licence(answer, status, mock, monkeypatch):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda question, err: environment.LICENCE in question and answer == "y")
    monkeypatch.setattr(environment, "install", lambda base: mock / "bin" / "python")
    assert invoke(["setup", "rknn"]) == status
    assert bool(environment.chosen_python()) == (status == 0)


def test_a_python_that_is_too_new_is_refused_at_once_or_another_is_used(mock, tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_python_version", lambda: "3.13")
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "python3.12").write_text("#!/bin/sh\nexit 127")
    (tmp_path / "python3.12").chmod(0o755)
    with pytest.raises(DeploykitError, match=r"this is 3\.13\. Put python3\.12 on the PATH"):
        deploykit.setup("rknn")
    (tmp_path / "python3.11").symlink_to(sys.executable)
    monkeypatch.setattr(environment, "install", {str(tmp_path / "python3.11"): mock / "bin/python"}.get)
    assert deploykit.setup("rknn", accept_licence=True).changed


def test_the_users_environment_is_remembered(mock):
    first, again = deploykit.setup("rknn", python=mock), deploykit.setup("RKNN", accept_licence=True)
    assert first.python == again.python == environment.toolkit_python() == mock / "bin" / "python"
    assert (first.changed, again.changed) == (True, False)


def test_an_environment_without_the_toolkit_is_refused(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    with pytest.raises(DeploykitError, match="No module named 'rknn'"):
        deploykit.setup("rknn", python=tmp_path / "bare")
    with pytest.raises(DeploykitError, match="does not exist"):
        deploykit.setup("rknn", python=tmp_path / "absent")
    with pytest.raises(DeploykitError, match="deploykit setup rknn"):
        environment.toolkit_python()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        ("os.kill(os.getpid(), 11)", r"it crashed \(Segmentation fault\)"),
        ("ctypes.CDLL(None).puts(b'E RKNN: [10:00:00.123] no such layer') and 0", "fp16: no such layer"),
        ("os.write(2, b'progress 50%E RKNN: [10:00:00.123] in mid-line') and 0", "fp16: in mid-line"),
        ("[][0]", "IndexError: list index out of range"),
        ("-1", "build returned -1"),
        ("0", "no table of layers"),
        (f"print({LOG_WITHOUT_OUTPUT!r})", "changed the number of inputs or outputs"),
        ("time.sleep(1000)", "no answer in 0.1 seconds"),
    ],
)
def test_a_failure_is_a_message_and_leaves_nothing_behind(build, message, mock, tmp_path, monkeypatch):
    deploykit.setup("rknn", python=mock)
    monkeypatch.setenv("MOCK_BUILD", build)
    monkeypatch.setenv("MOCK_NOTES", str(notes := tmp_path / "notes"))
    model = parse("g (float[1, 1, 4] x) => (float[1, 1, 4] y) { y = MatMul(x, W) }", W=(4, 4))
    if "sleep" in build:
        monkeypatch.setattr(toolkit, "TIME_LIMIT", 0.1)
    with (
        pytest.raises(DeploykitError, match=f"compiling the probe in .*{message}"),
        toolkit.start_toolkit("rk3588") as started,
    ):
        started.build(model, "fp16", [], "the probe")
    if "sleep" not in build:  # which may be ended before it has written its notes
        process, scratch = notes.read_text().split(" ", 1)
        assert not Path(scratch).exists()
        assert not Path("/proc", process).exists()
