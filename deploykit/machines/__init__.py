"""The machines that deploykit compiles for, and how their programs can be run on this one."""

from deploykit.machines.host import emulator_command, runs_natively
from deploykit.machines.isa import ISAS, Isa
from deploykit.machines.target import Target
from deploykit.machines.target_files import builtin_names, find_target

__all__ = ["ISAS", "Isa", "Target", "builtin_names", "emulator_command", "find_target", "runs_natively"]
