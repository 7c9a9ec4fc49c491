"""Windows as the host."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property

from deploykit.machines.systems.base import INTERRUPTED, Host
from deploykit.machines.zig import zig_folder

# LLVM's names for the features that Linux calls otherwise.
_LINUX_NAMES = {"bmi": "bmi1", "lzcnt": "abm", "avxvnni": "avx_vnni", "avx512vnni": "avx512_vnni"}
_CRASHES = {0xC0000005: "Access violation", 0xC000001D: "Illegal instruction", 0xC00000FD: "Stack overflow"}
_LEAST_CRASH = 0xC0000000


class WindowsHost(Host):
    @cached_property
    def cpu_flags(self) -> frozenset[str]:
        """Windows tells only a few. clang lists them all, in the command that it would run for this processor."""
        command = [str(zig_folder() / "zig"), "clang", "-march=native", "-###", "-E", "-"]
        words = subprocess.run(command, input="", capture_output=True, text=True, errors="replace").stderr.split('"')
        return frozenset(_LINUX_NAMES.get(word[1:], word[1:]) for word in words if word.startswith("+"))

    def cpu_name(self) -> str:
        if sys.platform != "win32":
            return platform.machine()
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()

    def usable_cores(self) -> set[int]:
        return set(range(min(os.cpu_count() or 1, 64)))

    def crash_name(self, status: int) -> str | None:
        return _CRASHES.get(status, f"exception {status:#x}") if status >= _LEAST_CRASH else None

    def supervise(self, work: Callable[[], int]) -> int:
        """With no fork, a crash in native code ends the command without a message of deploykit's."""
        try:
            return work()
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return INTERRUPTED
