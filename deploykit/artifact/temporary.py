"""An artifact that is only there to be run or measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from deploykit.artifact.manifest import Manifest
from deploykit.artifact.writer import write_artifact
from deploykit.compiler import compile_graph
from deploykit.graph.metadata import Metadata
from deploykit.machines import Target


@contextmanager
def temporary_artifact(model: ir.Model, target: Target, name: str, threads: int = 1) -> Iterator[tuple[Path, Manifest]]:
    """It has the same library and program as `compile` would write, but no samples and no self-test."""
    with TemporaryDirectory(prefix="deploykit-") as scratch:
        compiled = compile_graph(model, target, name, threads=threads)
        yield Path(scratch), write_artifact(Path(scratch), compiled, target, name, stream=Metadata.of(model).stream)
