"""ONNX in; kernels, packed weights and a C driver out. Only `compile_graph` needs TVM, and imports it when called."""

from importlib import import_module
from typing import Any

_HOMES = {
    "compile_graph": "pipeline",
    "signature_of": "lowering",
    "tensors_of": "lowering",
    "unsupported_nodes": "lowering",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
