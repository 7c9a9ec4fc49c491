"""Load an artifact into this process, with the binding that the artifact itself carries."""

from pathlib import Path

from deploykit.artifact.binding import Model
from deploykit.errors import DeploykitError


def load(artifact: str | Path) -> Model:
    """A model with `run(inputs)` and `stream()`. This imports numpy, and none of the compiler's libraries."""
    return Model(artifact, error=DeploykitError)
