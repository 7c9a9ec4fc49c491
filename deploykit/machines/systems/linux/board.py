"""What deploykit asks of a Linux board over a POSIX shell, and what the answers mean."""

import re
from dataclasses import dataclass

from deploykit.machines.isa import ISAS, Architecture
from deploykit.machines.isa.neon import ARMV7_NEON, NEON
from deploykit.machines.systems.linux import Linux
from deploykit.machines.systems.linux.host import CPUINFO, cpu_name
from deploykit.machines.target import Target

READ_CPU = f"cat {CPUINFO}"
# The kernel's architecture would mislead: 32-bit Raspberry Pi OS boots a 64-bit kernel.
READ_A_PROGRAM = 'cat "$(command -v sh)"'
READ_CLOCKS = """
cd /sys/devices/system/cpu || exit 0
for core in cpu[0-9]*; do
    echo $core $(cd $core/cpufreq && cat scaling_cur_freq cpuinfo_max_freq scaling_governor)
done
"""


@dataclass(frozen=True)
class Survey:
    """The answers to `READ_CPU` and `READ_A_PROGRAM`."""

    cpuinfo: str
    program: bytes

    @property
    def userland(self) -> Architecture | None:
        """The architecture of the board's own programs and libraries, if deploykit knows it."""
        machine = int.from_bytes(self.program[18:20], "little") if self.program.startswith(b"\x7fELF") else -1
        architectures = (port.architecture for port in Linux.ports.values())
        return next((each for each in architectures if each.elf_machine == machine), None)

    @property
    def cpu(self) -> str:
        return cpu_name(self.cpuinfo, self.userland.name if self.userland else "an unknown CPU")

    @property
    def cores(self) -> set[int]:
        return {int(index) for index in re.findall(r"^processor\s*:\s*(\d+)", self.cpuinfo, re.MULTILINE)}

    @property
    def cpu_flags(self) -> set[str]:
        """A 64-bit kernel lists only the 64-bit names, and every such core has the 32-bit instructions too."""
        listed = set(self.cpuinfo.split())
        return listed | set(ARMV7_NEON.cpu_flags) if listed.issuperset(NEON.cpu_flags) else listed

    def obstacle(self, target: Target) -> str | None:
        """Why the board cannot run the target's programs, as the end of a sentence about it."""
        if not isinstance(target.system, Linux):
            return f"runs Linux, but {target.name} code is for {target.system.name}"
        if self.userland != target.architecture:
            system = f"an {self.userland.name} system" if self.userland else "a system of an unknown architecture"
            return f"runs {system}, but {target.name} code is {target.architecture.name}"
        if lacking := [flag for flag in ISAS[target.isa].cpu_flags if flag not in self.cpu_flags]:
            return f"lacks {', '.join(lacking)}, which {target.name} code uses"
        return None
