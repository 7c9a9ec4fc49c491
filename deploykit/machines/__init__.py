"""All that depends on a processor or an operating system: the targets, their toolchain, and this machine."""

from deploykit.machines.isa import ISAS, Isa
from deploykit.machines.local import emulator_command, host, host_isas, runs_natively
from deploykit.machines.target import Target
from deploykit.machines.target_files import builtin_names, find_target
from deploykit.machines.toolchain import Toolchain

__all__ = [
    "ISAS",
    "Isa",
    "Target",
    "Toolchain",
    "builtin_names",
    "emulator_command",
    "find_target",
    "host",
    "host_isas",
    "runs_natively",
]
