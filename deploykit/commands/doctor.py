"""Say what this machine lacks, and how to get it."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deploykit.errors import DeploykitError
from deploykit.machines import Toolchain, emulator_command, find_target, runs_natively
from deploykit.machines.systems import SYSTEMS
from deploykit.npu.environment import toolkit_python
from deploykit.support import progress


@dataclass(frozen=True)
class Finding:
    tool: str
    needed_for: str
    required: bool
    found: str | None
    fix: str | None


def doctor() -> list[Finding]:
    checks: list[tuple[str, str, bool, Callable[[], object]]] = [
        ("TVM", "compiling", True, partial(_version, "tvm")),
        ("zig", "linking", True, _zig),
        ("ONNX Runtime", "reference results", True, partial(_version, "onnxruntime")),
        ("onnxsim", "exporting", True, partial(_version, "onnxsim")),
        ("PyTorch", "PyTorch models", False, partial(_version, "torch", '".[torch]"')),
        ("this CPU", "--target host", False, lambda: find_target("host").isa),
        *(
            (tool, needed_for, False, partial(_emulator, target))
            for system in SYSTEMS
            for tool, needed_for, target in system.emulators
        ),
        ("ssh", "--device", False, _ssh),
        ("Rockchip's toolkit", "-npu targets", False, toolkit_python),
    ]
    findings = []
    for tool, needed_for, required, check in progress.track(checks, "Checking"):
        try:
            findings.append(Finding(tool, needed_for, required, str(check()), None))
        except DeploykitError as missing:
            findings.append(Finding(tool, needed_for, required, None, str(missing)))
    return findings


def _version(module: str, requirement: str = ".") -> str:
    """In a process of its own, since a broken native library can crash on import."""
    without_torch = "" if module == "torch" else "import sys; sys.modules['torch'] = None; "  # which is slow to load
    command = [sys.executable, "-P", "-c", f"{without_torch}import {module}; print({module}.__version__)"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        said = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise DeploykitError(f"{said[-1]}. In deploykit's folder, run: {sys.executable} -m pip install {requirement}")
    return done.stdout.strip()


def _zig() -> str:
    with tempfile.TemporaryDirectory() as scratch:
        toolchain = Toolchain(find_target("rk3588"), Path(scratch))
        toolchain.link_shared("libempty.so", [toolchain.compile("empty.c", "")])
    return "links for Arm"


def _emulator(name: str) -> str:
    target = find_target(name)
    return "not needed" if runs_natively(target) else str(shutil.which(emulator_command(target)[0]))


def _ssh() -> str:
    if found := shutil.which("ssh"):
        return found
    raise DeploykitError("there is no ssh program. Install it: sudo apt-get install openssh-client")
