"""This machine: what it has, and how it runs another machine's programs."""

import platform
import shutil
from functools import cache
from pathlib import Path

from deploykit.errors import DeploykitError
from deploykit.machines.isa import ISAS
from deploykit.machines.target import TRIPLES, Target

# Architecture -> qemu's program, and the folder and name of the Debian package with that architecture's libc.
_EMULATORS = {
    "x86_64": ("qemu-x86_64", "/usr/x86_64-linux-gnu", "libc6-amd64-cross"),
    "aarch64": ("qemu-aarch64", "/usr/aarch64-linux-gnu", "libc6-arm64-cross"),
    "armv7l": ("qemu-arm", "/usr/arm-linux-gnueabihf", "libc6-armhf-cross"),
}


@cache
def host_isas() -> tuple[str, ...]:
    """The instruction sets that this machine runs, best first."""
    if platform.system() != "Linux":
        return ()
    flags = set(Path("/proc/cpuinfo").read_text().split())
    own = (isa for isa in ISAS.values() if isa.architecture.name == platform.machine())
    return tuple(isa.name for isa in own if flags.issuperset(isa.cpu_flags))


def native_keys() -> dict[str, str]:
    """The keys of a target file that describes this machine."""
    if not host_isas():
        raise DeploykitError(
            "this machine is not a target: that takes Linux on x86-64 with AVX2, or on Arm with NEON. "
            "Name another with --target; `deploykit targets` lists them."
        )
    triple = next(triple for triple, arch in TRIPLES.items() if arch == platform.machine())
    return {"triple": triple, "isa": host_isas()[0]}


def runs_natively(target: Target) -> bool:
    return target.isa in host_isas()


def emulator_command(target: Target) -> list[str]:
    """The words to put before one of the target's programs to run it under qemu, as the target's own core."""
    program, libc, package = _EMULATORS[target.arch]
    if not target.instructions.emulated:
        raise DeploykitError(f"qemu cannot run {target.isa} code. Use a machine that has it, with --device ssh://HOST.")
    # An Android artifact's program is linked statically.
    needs_libc = target.arch != platform.machine() and not target.android
    missing = [] if shutil.which(program) else ["qemu-user"]
    if needs_libc and not Path(libc, "lib/libc.so.6").exists():
        missing.append(package)
    if missing:
        raise DeploykitError(
            f"running {target.name} code here needs an emulator. Install it: sudo apt-get install {' '.join(missing)}"
        )
    return [program, "-cpu", target.emulator, *(["-L", libc] if needs_libc else [])]
