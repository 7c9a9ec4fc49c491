"""Importing this refuses a PyTorch that deploykit was not tested with, since the capture relies on its internals."""

import torch

from deploykit.errors import DeploykitError

OLDEST, NEWEST = "2.8", "2.14"  # as in pyproject.toml and the Makefile


def _minor_release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


if not _minor_release(OLDEST) <= _minor_release(torch.__version__) <= _minor_release(NEWEST):
    raise DeploykitError(
        f"deploykit needs PyTorch {OLDEST} to {NEWEST}, and this is {torch.__version__}. "
        f'Run pip install "torch=={NEWEST}.*", or give deploykit an ONNX file.'
    )
