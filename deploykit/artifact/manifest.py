"""manifest.json: what an artifact is, how to call it, and the hashes of its files."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from deploykit.artifact import binding
from deploykit.compiler.compiled import BufferInfo, SiteInfo, SizeInfo, TensorInfo
from deploykit.errors import DeploykitError
from deploykit.machines import Target

FILE = "manifest.json"
# Holds what `verify` needs. It need not ship, so the manifest has no hashes for it.
VERIFY_FOLDER = "verify"
# Known without the manifest, so that a damaged artifact can be replaced too. The last two are the system's litter.
_OUR_PATHS = r"""(?x) manifest\.json | include/NAME(_pool)?\.h | lib/(lib)?NAME(_pool)?\.(a|so) | bin/NAME-run
    | lib/cmake/NAME/NAMEConfig\.cmake | lib/pkgconfig/NAME\.pc | example/main\.c | python/NAME_binding\.py
    | self-test/(calls|results)\.bin | verify/.* | python/__pycache__/.* | (.*/)?\.DS_Store"""


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)


class StateMember(_Section):
    """One tensor in the state struct."""

    name: str
    output: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Interface(_Section):
    sizes: tuple[SizeInfo, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    states: tuple[StateMember, ...]
    stream: str | None = None  # the size that a streamed model takes in chunks


class Memory(_Section):
    """Sizes are in bytes."""

    weights: int
    code: int
    state: int
    stack: int  # a bound for one call, on each thread that takes part
    workspace_limit: int  # with every size at its limit
    workspace_formula: str  # of the planned buffers; the C API adds room to align them
    buffers: tuple[BufferInfo, ...]


class Manifest(_Section):
    format_version: int = binding.FORMAT_VERSION
    deploykit: str  # the version that made it
    name: str
    target: Target
    threads: int
    interface: Interface
    memory: Memory
    sites: tuple[SiteInfo, ...]
    npu: dict[str, Any] | None = None
    files: dict[str, str]  # path in the folder -> SHA-256

    @property
    def runner(self) -> str:
        return f"bin/{self.name}-run"

    @property
    def library(self) -> str:
        return f"lib/lib{self.name}.so"


def is_artifact(folder: Path) -> bool:
    """Whether deploykit made this folder, even if it is damaged or of another version."""
    return _recorded_name(folder) is not None


def is_replaceable(folder: Path) -> bool:
    """Whether this is an artifact. One that the user has added files to is an error, which names one of them."""
    if (name := _recorded_name(folder)) is None:
        return False
    ours = re.compile(_OUR_PATHS.replace("NAME", name))
    for path in folder.rglob("*"):
        if not path.is_dir() and not ours.fullmatch(path.relative_to(folder).as_posix()):
            raise DeploykitError(
                f"deploykit did not make {path}, which would be lost. Move it, or choose another output path."
            )
    return True


def _recorded_name(folder: Path) -> str | None:
    head = (folder / FILE).read_bytes()[:400] if (folder / FILE).is_file() else b""
    found = re.search(rb'"deploykit": "[^"]*",\s*"name": "(\w+)"', head)
    return found[1].decode() if found else None


def read_manifest(folder: Path) -> Manifest:
    """The manifest of an artifact whose runner and shared library are whole."""
    try:
        fields = binding.read_manifest(folder)
        manifest = Manifest.model_validate(fields)
        for file in (manifest.runner, manifest.library):
            binding.open_checked(folder, fields, file).close()
    except binding.ModelError as cause:
        raise DeploykitError(str(cause)) from cause
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    (folder / FILE).write_text(json.dumps(fields | {"checksum": binding.checksum(fields)}, indent=1) + "\n")


def hash_files(folder: Path) -> dict[str, str]:
    paths = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        path.as_posix(): hashlib.sha256((folder / path).read_bytes()).hexdigest()
        for path in paths
        if path.parts[0] != VERIFY_FOLDER
    }
