import compileall
import gc
import json
import os

import onnx
import pytest

import deploykit
from deploykit.cli import invoke
from deploykit.compiler.kernels.cache import FOLDER_VARIABLE
from deploykit.passes.base import Pass
from deploykit.support.isolation import collect_garbage_rarely
from tests import graphs
from tests.missing_tools import pytest_runtest_makereport  # noqa: F401


def pytest_configure(config):
    """The tests' kernels stay out of the user's cache. zig's cache and Rockchip's toolkit are shared."""
    os.environ[FOLDER_VARIABLE] = str(config.rootpath / ".pytest_cache" / "kernels")
    # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
    compileall.compile_dir(deploykit.__path__[0], quiet=2)
    collect_garbage_rarely()
    Pass.checks_invariants = True


@pytest.fixture
def prompt_garbage_collection():
    """Python's own pace, for a test of peak memory."""
    gc.collect()
    gc.set_threshold(700, 10, 10)
    yield
    collect_garbage_rarely()


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its status, and gives what it printed."""

    def run(*arguments, status=0):
        returned = invoke([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert returned == status, printed.err
        assert "Traceback" not in printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("模型 with spaces")
    onnx.save(graphs.sequence_model(), folder / "sequence.onnx")
    onnx.save(graphs.step_model(), folder / "step.onnx")
    graphs.write_sequences(folder / "calibration", [40] * 12, seed=1)
    graphs.write_sequences(folder / "evaluation", [1, 17, 200, 33], seed=2)
    data = '[data]\ncalibration = "calibration"\nevaluation = "evaluation"\n'
    (folder / "deploy.toml").write_text(f'model = "sequence.onnx"\n{data}')
    return folder


@pytest.fixture(scope="session")
def plain(project):
    """fp32, from a raw file, so its kept samples are random."""
    return deploykit.compile(project / "sequence.onnx", project / "plain").artifact


@pytest.fixture(scope="session")
def stateful(project):
    exported = deploykit.export(project / "step.onnx", project / "step_exported.onnx", state={"h": "hn"})
    return deploykit.compile(exported.path, project / "stateful").artifact


@pytest.fixture(scope="session")
def built(project):
    """int8, for the host and for a board."""
    return deploykit.build(project / "deploy.toml", project / "out", target=["rk3588", "host"], seconds=0.02)
