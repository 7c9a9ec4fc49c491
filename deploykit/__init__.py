"""Compile trained recurrent models to small, fast, verified C libraries.

Each command is a function of the same name. They load on first use, so `load` imports neither torch nor TVM.
"""

import os
from importlib import import_module
from typing import Any

from deploykit.errors import DeploykitError

# ONNX Runtime's Linux build holds a telemetry client, and reads this once, on import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"
_COMMANDS = [
    "bench",
    "build",
    "compile",
    "doctor",
    "export",
    "inspect",
    "load",
    "quantize",
    "record",
    "run",
    "setup",
    "targets",
    "verify",
]
__all__ = ["DeploykitError"]
__all__ += _COMMANDS


def __getattr__(name: str) -> Any:
    if name not in _COMMANDS:
        raise AttributeError(f"module 'deploykit' has no attribute {name!r}")
    return getattr(import_module(f"deploykit.commands.{name}"), name)


def __dir__() -> list[str]:
    return __all__
