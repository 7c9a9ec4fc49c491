"""Run zig, which is the C compiler, the assembler and the linker for every target."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from deploykit.errors import DeploykitError

_CACHE_VARIABLE = "ZIG_GLOBAL_CACHE_DIR"
# Set once zig's own cache has proved to be unwritable or damaged.
_spare_cache: dict[str, str] = {}


class ZigFailed(DeploykitError):
    pass


def zig_folder() -> Path:
    spec = find_spec("ziglang")
    if not spec or not spec.origin:
        raise DeploykitError(f"the cross compiler is missing. Install it: {sys.executable} -m pip install ziglang")
    return Path(spec.origin).parent


def run_zig(arguments: Sequence[str | Path], folder: Path, variables: Mapping[str, str]) -> None:
    """zig keeps its run-time libraries in the user's cache folder. A failure is tried again without that folder."""
    used = dict(_spare_cache)
    if (cause := _failure(arguments, folder, {**variables, **used})) is None:
        return
    if used:
        raise ZigFailed(cause)
    spare = tempfile.mkdtemp(prefix="deploykit-zig-")
    atexit.register(shutil.rmtree, spare, ignore_errors=True)
    if cause := _failure(arguments, folder, {**variables, _CACHE_VARIABLE: spare}):
        raise ZigFailed(cause)
    _spare_cache.setdefault(_CACHE_VARIABLE, spare)


def _failure(arguments: Sequence[str | Path], folder: Path, variables: Mapping[str, str]) -> str | None:
    command, environment = [zig_folder() / "zig", *arguments], {**os.environ, **variables}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    if not done.returncode:
        return None
    said = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"]
    return next((line for line in said if "error" in line), said[-1])
