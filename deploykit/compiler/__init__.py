"""ONNX in; kernels, packed weights and a C driver out. Only `compile_graph` needs TVM, and imports it when called."""

import os
from importlib import import_module
from typing import Any

# Beside an older PyTorch, importing TVM would compile a C++ bridge to it, which deploykit has no use for.
os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")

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
