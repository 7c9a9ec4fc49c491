"""manifest.json: what an artifact is, how to call it, and the hashes of its files."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from deploykit.artifact import binding
from deploykit.compiler.compiled import BufferInfo, SiteInfo, SizeInfo, TensorInfo
from deploykit.errors import DeploykitError
from deploykit.machines import Target
from deploykit.samples.text import Text
from deploykit.support.files import file_hash

FILE = "manifest.json"
# Holds what `verify` needs. It need not ship.
VERIFY_FOLDER = "verify"


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)


class StateMember(_Section):
    """One tensor in the state struct."""

    name: str
    output: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


class ManifestInterface(_Section):
    sizes: tuple[SizeInfo, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    states: tuple[StateMember, ...]
    # The size that a streamed model takes in chunks. If it may be 0, such a call is the flush.
    stream: str | None = None
    delay: int = 0  # the frames of input by which a stream's outputs are late
    least_length: int = 1  # the frames of input that a whole stream needs for its outputs to mean anything
    # A stream's output -> the axis along which its calls are joined. Of any other output, the last call's counts.
    time_axes: dict[str, int] | None = None
    token_count: str | None = None  # a streamed decoder's output that counts each call's tokens, and so adds up
    sample_rate: int | None = None  # in hertz, if the input is a waveform
    text: Text | None = None
    columns: dict[str, tuple[str, ...]] | None = None  # input -> the columns of a table that it reads


class MemoryPlan(_Section):
    """Sizes are in bytes."""

    weights: int
    code: int
    state: int
    stack: int  # a bound for one call, on each thread that takes part
    workspace_limit: int  # with every size at its limit
    workspace_formula: str  # of the planned buffers; the C API adds room to align them
    buffers: tuple[BufferInfo, ...]

    @property
    def flash(self) -> int:
        return self.weights + self.code

    @property
    def ram(self) -> int:
        """With every size at its limit."""
        return self.workspace_limit + self.state + self.stack


class Manifest(_Section):
    format_version: int = binding.FORMAT_VERSION
    deploykit: str  # the version that made it
    name: str
    target: Target
    threads: int
    interface: ManifestInterface
    memory: MemoryPlan
    sites: tuple[SiteInfo, ...]
    npu: dict[str, Any] | None = None
    files: dict[str, str]  # path in the folder -> SHA-256, for all that ships
    verify_files: dict[str, str] = {}  # the same for the rest

    @property
    def runner(self) -> str:
        return self.target.system.runner.replace("NAME", self.name)

    @property
    def library(self) -> str:
        return self.target.system.library.replace("NAME", self.name)

    def library_bytes(self, folder: Path) -> int:
        """Of its file. Source counts as what it compiles to."""
        return self.memory.flash if self.target.system.ships_source else (folder / self.library).stat().st_size


def is_artifact(folder: Path) -> bool:
    """Whether deploykit made this folder, even if it is damaged or of another version."""
    return recorded_name(folder) is not None


def recorded_name(folder: Path) -> str | None:
    head = (folder / FILE).read_bytes()[:400] if (folder / FILE).is_file() else b""
    found = re.search(rb'"deploykit": "[^"]*",\s*"name": "(\w+)"', head)
    return found[1].decode() if found else None


def read_manifest(folder: Path) -> Manifest:
    """The manifest of an artifact whose runner and library are whole, and so is what they are built from."""
    try:
        fields = binding.read_manifest(folder)
        manifest = Manifest.model_validate(fields)
        parts = [file for file in manifest.files if re.fullmatch(r"src/.*\.c|bin/.*\.o", file)]
        for file in dict.fromkeys([manifest.runner, manifest.library, *parts]):
            binding.open_checked(folder, fields, file).close()
    except binding.ModelError as cause:
        raise DeploykitError(str(cause)) from cause
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    (folder / FILE).write_text(
        json.dumps(fields | {"checksum": binding.checksum(fields)}, indent=1) + "\n", newline="\n"
    )


def hash_files(folder: Path, *, for_verify: bool) -> dict[str, str]:
    """Of the files in the folder for `verify`, or else of all the others."""
    paths = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path != folder / FILE)
    return {
        path.as_posix(): file_hash(folder / path) for path in paths if (path.parts[0] == VERIFY_FOLDER) == for_verify
    }
