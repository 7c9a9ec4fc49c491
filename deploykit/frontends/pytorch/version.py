"""Importing this refuses a PyTorch that is too old."""

import torch

from deploykit.errors import DeploykitError

OLDEST = "2.8"

if torch.__version__ < OLDEST:  # it compares as a version, and not as text
    raise DeploykitError(
        f"deploykit needs PyTorch {OLDEST} or later, and this is {torch.__version__}. "
        "Upgrade it, or give deploykit an ONNX file."
    )
