"""Compile and link for any target, with zig as the cross compiler."""

import os
import struct
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from deploykit.errors import DeploykitError
from deploykit.machines import Target

# LLVM's triple -> zig's target and the CPU that all its machines have. glibc 2.17 suits old and new boards alike.
# zig has no Android libc: the few functions used have the same ABI in musl, and a static program runs there as it is.
_BASELINES = {
    "x86_64-linux-gnu": ("x86_64-linux-gnu.2.17", "x86_64"),
    "aarch64-linux-gnu": ("aarch64-linux-gnu.2.17", "generic"),
    "aarch64-linux-android": ("aarch64-linux-musl", "generic+reserve_x18"),
    "armv7-linux-gnueabihf": ("arm-linux-gnueabihf.2.17", "generic+v7a+aclass+vfp3d16"),
}
# What Arm kernels may use beyond that. It is what the library checks for, so the assembler refuses anything more.
# The x86 assembler takes every instruction.
_FEATURES = {"neon-dot": "+v8_2a+dotprod+fullfp16+rcpc", "armv7-neon": "+neon+vfp4+hwdiv+hwdiv_arm"}
_C_FLAGS = ("-Os", "-g0", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections")


def zig_folder() -> Path:
    spec = find_spec("ziglang")
    if not spec or not spec.origin:
        raise DeploykitError(f"the cross compiler is missing. Install it: {sys.executable} -m pip install ziglang")
    return Path(spec.origin).parent


def check_cpu_name(target: Target) -> None:
    """Given a name that it does not know, TVM would only log that, and schedule for a generic core."""
    flag = "-march" if target.arch == "x86_64" else "-mcpu"
    command = [str(zig_folder() / "zig"), "clang", f"--target={target.triple}", f"{flag}={target.cpu}", "-E", "-"]
    if f"'{target.cpu}'".encode() in subprocess.run(command, input=b"", capture_output=True, check=False).stderr:
        raise DeploykitError(
            f"target {target.name}: LLVM knows no cpu {target.cpu!r} for {target.triple}. "
            "Give a name such as cortex-a76, or leave `cpu` out."
        )


@dataclass(frozen=True)
class Toolchain:
    """Works in a scratch folder. Files are named relative to it, so that no path gets into what it makes."""

    target: Target
    folder: Path

    def compile(self, file: str, text: str, *flags: str) -> str:
        """Write and compile C, for every CPU of the architecture, or assembly (.s). Gives the object's name."""
        (self.folder / file).write_text(text, encoding="utf-8")
        made = str(Path(file).with_suffix(".o"))
        if file.endswith(".s"):
            options = [*self._machine(_FEATURES.get(self.target.isa, "")), "-g0"]
        else:
            options = [*self._machine(), *_C_FLAGS, "-I.", "-Xclang", "-stack-usage-file", "-Xclang", f"{made}.stack"]
        # zig's cache does not see what .incbin reads, and would keep a copy of every model's weights.
        self._zig("cc", *options, *flags, "-c", file, "-o", made, ZIG_LOCAL_CACHE_DIR=str(self.folder / "cache"))
        return made

    def embed(self, symbol: str, data: bytes) -> str:
        """An object with `data` as a hidden, read-only symbol that starts on a cache line."""
        (self.folder / "weights.bin").write_bytes(data)
        lines = [
            f'.section .rodata.{symbol},"a",%progbits',
            f".globl {symbol}",
            f".hidden {symbol}",
            ".balign 64",
            f'{symbol}: .incbin "weights.bin"',
            '.section .note.GNU-stack,"",%progbits',
        ]
        return self.compile("weights.s", "\n".join(lines) + "\n")

    def stack_bytes(self, made: str) -> int:
        """The sum of the frames of a C object's functions, which bounds any chain of calls without recursion."""
        report = self.folder / f"{made}.stack"
        return sum(int(line.split("\t")[1]) for line in report.read_text().splitlines()) if report.exists() else 0

    def archive(self, file: str, objects: Sequence[str]) -> Path:
        self._zig("ar", "rcsD", file, *objects)
        return self.folder / file

    def link_shared(self, file: str, objects: Sequence[str]) -> Path:
        if self.target.android:
            # Empty stand-ins make the library ask for Android's own libc and libm.
            for needed in ("libc.so", "libm.so"):
                self._zig("ld.lld", "-shared", "-soname", needed, self.compile("empty.s", ""), "-o", needed)
            options = ["-s", "--gc-sections", "-Bsymbolic", "-z", "now", "-z", "max-page-size=16384", "-soname", file]
            self._zig("ld.lld", "-shared", *options, *objects, "libc.so", "libm.so", "-o", file)
        else:
            self._link(file, objects, "-shared", f"-Wl,-soname,{file},-Bsymbolic,-z,defs")
        return self.folder / file

    def link_program(self, file: str, inputs: Sequence[str | Path], *flags: str) -> Path:
        """Inputs may be C files that many models share: zig keeps their objects in its cache."""
        self._link(file, inputs, *flags)
        return self.folder / file

    def _link(self, file: str, inputs: Sequence[str | Path], *flags: str) -> None:
        self._zig("cc", *self._machine(), "-O2", "-g0", "-s", "-Wl,--gc-sections", *flags, *inputs, "-lm", "-o", file)

    def _machine(self, features: str = "") -> list[str]:
        triple, cpu = _BASELINES[self.target.triple]
        return ["-target", triple, f"-mcpu={cpu}{features}"]

    def _zig(self, *arguments: str | Path, **variables: str) -> None:
        command, environment = [zig_folder() / "zig", *arguments], os.environ | variables
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, check=False)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"]
            cause = next((line for line in said if "error" in line), said[-1])
            raise DeploykitError(f"failed while making {self.target.name} code with zig: {cause}")


def code_bytes(library: Path) -> int:
    """The size of an ELF file's executable segments."""
    data = library.read_bytes()
    wide = data[4] == 2
    table, entry_size, count = struct.unpack_from("<32xQ14xHH" if wide else "<28xI10xHH", data)
    total = 0
    for entry in range(table, table + count * entry_size, entry_size):
        kind, *fields = struct.unpack_from("<II24xQ" if wide else "<I12xI4xI", data, entry)
        flags, size = fields if wide else reversed(fields)
        total += size if kind == 1 and flags & 1 else 0
    return total
