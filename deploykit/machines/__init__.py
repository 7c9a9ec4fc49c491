"""The machines that deploykit compiles for, and how their programs can be run on this one."""

from deploykit.machines.host import emulator_command, runs_natively
from deploykit.machines.target import ISAS, Target
from deploykit.machines.target_files import builtin_names, find_target

__all__ = ["ISAS", "Target", "builtin_names", "emulator_command", "find_target", "runs_natively"]
