"""The wheel works outside the checkout, and without torch."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.compiler.running import parse

ROOT = Path(__file__).parents[1]
NOT_FOR_USERS = ("torch", "functorch", "safetensors", "deploykit", "_deploykit", "_editable")


@pytest.mark.slow
def test_the_wheel_compiles_and_verifies_for_rk3588(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    for installed in Path(sysconfig.get_path("purelib")).iterdir():  # borrowed, so that the test needs no network
        if not installed.name.startswith(NOT_FOR_USERS):
            (packages / installed.name).symlink_to(installed)
    subprocess.run([python, "-m", "pip", "install", "--no-index", *tmp_path.glob("*.whl")], check=True)
    assert subprocess.run([python, "-c", "import torch"], cwd=tmp_path, capture_output=True).returncode == 1

    weights = np.float32(np.random.default_rng(0).normal(size=(1, 24, 8)))
    text = "g (float[T, 1, 8] x) => (float[T, 1, 1, 8] y) { y = GRU<hidden_size = 8>(x, w, w) }"
    onnx.save(parse(text, w=weights), tmp_path / "model.onnx")
    command = tmp_path / "env/bin/deploykit"
    subprocess.run([command, "compile", "model.onnx", "--target", "rk3588", "-o", "out"], cwd=tmp_path, check=True)
    assert json.loads(subprocess.check_output([command, "verify", "out", "--json"], cwd=tmp_path))["passed"]
