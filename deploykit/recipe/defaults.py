"""Where commands look and write when they are given no paths."""

from pathlib import Path

from deploykit.errors import DeploykitError
from deploykit.graph.files import load_model
from deploykit.graph.metadata import Metadata
from deploykit.support.files import file_hash

RECIPE = Path("deploy.toml")
BUILD = Path("build")
EXPORTED = BUILD / "model.onnx"
QUANTIZED = BUILD / "model_int8.onnx"


def exported_model() -> Path:
    """What a bare `deploykit export` wrote."""
    if not EXPORTED.is_file():
        raise DeploykitError(f"there is no {EXPORTED} here. Name a model, or run `deploykit export` first.")
    return EXPORTED


def latest_model() -> Path:
    """What a bare `deploykit quantize` wrote, if it came from the model that was exported last; else that model."""
    digest = file_hash(exported_model())
    current = QUANTIZED.is_file() and Metadata.of(load_model(QUANTIZED)).source_sha256 == digest
    return QUANTIZED if current else EXPORTED
