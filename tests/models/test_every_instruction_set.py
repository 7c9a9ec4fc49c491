"""The reference models verify in int8 on each instruction set: one on each, or all of them with EVERY_MODEL=1."""

import os
from functools import cache
from itertools import cycle, product

import pytest

import deploykit
from deploykit.machines import find_target
from models.task import NAMES, ROOT
from tests.compiler.running import INSTRUCTION_SETS, runnable

pytestmark = pytest.mark.slow
ISAS = sorted(INSTRUCTION_SETS)
PAIRS = list(product(NAMES, ISAS) if os.environ.get("EVERY_MODEL") else zip(cycle(NAMES), ISAS, strict=False))


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    @cache
    def quantize(name):
        folder = tmp_path_factory.mktemp(name)
        deploykit.export(ROOT / name / "deploy.toml", folder / "fp32.onnx")
        layers = deploykit.quantize(folder / "fp32.onnx", folder / "int8.onnx").layers
        assert any(layer.precision.startswith("int") for layer in layers)
        return folder / "int8.onnx"

    return quantize


@pytest.mark.parametrize(("name", "isa"), PAIRS)
def test_a_reference_model_verifies(name, isa, quantized, tmp_path):
    target = INSTRUCTION_SETS[isa]
    if runnable(target) != find_target(target):
        pytest.skip(f"this CPU has no {isa}")
    artifact = deploykit.compile(quantized(name), tmp_path / "artifact", target=target, keep_samples=True).artifact
    assert deploykit.verify(artifact).passed
