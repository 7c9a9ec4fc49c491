"""The programs in examples/, built as docs/embedding.md says."""

import os
import shlex
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile

import deploykit
from deploykit.machines import find_target
from models.task import sequence
from models.transducer.task import Transducer
from tests.artifact.subjects import expected, launcher, needs, tool

ROOT = Path(__file__).parents[2]
DEMAND = [-0.7, -1.1, -1.3, -1.4]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")

    @cache
    def exported(name):
        return deploykit.export(ROOT / "models" / name / "deploy.toml", folder / f"{name}.onnx").path

    @cache
    def build(name, target="host"):
        return deploykit.compile(exported(name), folder / f"{name} for {target}", target=target).artifact

    return build


def forecasts(built, demand):
    model = built("power").with_name("power.onnx")
    return expected(model, [{"demand": np.float32(demand).reshape(1, -1, 1)}])[0]["forecast"].ravel()


def test_c_hears_a_voice_through_pkg_config(tmp_path):
    tool(sys.executable, ROOT / "examples/c/make_vad.py", tmp_path / "raw.onnx")
    deploykit.export(tmp_path / "raw.onnx", tmp_path / "vad.onnx", state={"floor": "next_floor"})
    moved = shutil.move(deploykit.compile(tmp_path / "vad.onnx", tmp_path / "vad").artifact, tmp_path / "moved here")
    flags = tool(
        "pkg-config", "--cflags", "--libs", "vad", env=os.environ | {"PKG_CONFIG_PATH": f"{moved}/lib/pkgconfig"}
    )
    tool("gcc", "-Wall", "-Werror", ROOT / "examples/c/listen.c", *shlex.split(flags), "-o", tmp_path / "listen")

    audio = np.random.default_rng(0).normal(0, 30, 32000)
    audio[8000:20000] *= 100
    assert tool(tmp_path / "listen", input=np.int16(audio).tobytes()) == "0.50 s: voice\n1.25 s: quiet\n"


@pytest.mark.parametrize("target", ["host", pytest.param("rk3588", marks=pytest.mark.slow)])
def test_cpp_links_two_models_through_cmake(built, tmp_path, target):
    needs("cmake", "make", "g++" if target == "host" else "aarch64-linux-gnu-g++")
    options = [f"-DCMAKE_PREFIX_PATH={built('phonemes', target)};{built('power', target)}"]
    options += [] if target == "host" else [f"-DCMAKE_TOOLCHAIN_FILE={ROOT}/examples/cpp/aarch64.cmake"]
    tool("cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, *options)
    tool("cmake", "--build", tmp_path)

    word, *hours = tool(
        *launcher(find_target(target)), tmp_path / "two_models", "speech", *map(str, DEMAND)
    ).splitlines()
    assert word == "speech: S P IY CH"
    np.testing.assert_allclose([float(hour.split()[-1]) for hour in hours], forecasts(built, DEMAND), atol=1e-4)


def test_python_needs_numpy_alone(built, tmp_path):
    for package in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / package.name).symlink_to(package)
    command = [sys.executable, "-S", "-B", ROOT / "examples/python/forecast.py", built("power"), *map(str, DEMAND)]
    printed = [float(line.split()[-1]) for line in tool(*command, env={"PYTHONPATH": str(tmp_path)}).splitlines()]

    demand = list(DEMAND)
    for _ in range(3):
        demand.append(forecasts(built, demand)[-1])
    np.testing.assert_allclose(printed, demand[-3:], atol=1e-4)


@pytest.mark.slow
def test_c_prints_spoken_digits_from_a_pipe(built, tmp_path):
    folder, task = built("transducer"), Transducer()
    sources = [ROOT / "examples/c/digits.c", f"-I{folder}/include", folder / "lib/libtransducer.a", "-lm"]
    tool("gcc", "-Wall", "-Werror", *sources, "-o", tmp_path / "digits")

    sound, _ = soundfile.read(task.samples_path("evaluation") / "000.flac", dtype="int16")
    spoken = sequence(task.predict(task.trained(), {"wave": np.float32(sound[None] / 32768)}))
    assert list(map(int, tool(tmp_path / "digits", input=sound.tobytes()).split())) == spoken != []
