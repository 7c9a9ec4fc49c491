"""The machines that deploykit compiles for, and how their programs can be run on this one."""

from deploykit.target.files import builtin_names, find_target
from deploykit.target.host import emulator_command, runs_natively
from deploykit.target.spec import ISAS, Target

__all__ = ["ISAS", "Target", "builtin_names", "emulator_command", "find_target", "runs_natively"]
