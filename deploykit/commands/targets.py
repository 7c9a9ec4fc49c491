"""List the targets, and how each can be verified on this machine."""

from dataclasses import dataclass

from deploykit.errors import DeploykitError
from deploykit.machines import Target, builtin_names, emulator_command, find_target, host_isas, runs_natively
from deploykit.npu.environment import toolkit_python


@dataclass(frozen=True)
class ListedTarget:
    name: str
    description: str
    isa: str
    verified_on: str | None  # host, emulator or simulator; None when only a board will do
    missing: str | None  # what stands in the way


def targets() -> list[ListedTarget]:
    return [_listed(find_target(name)) for name in builtin_names() if name != "host" or host_isas()]


def _listed(target: Target) -> ListedTarget:
    try:
        if not runs_natively(target):
            emulator_command(target)
        if target.npu:
            toolkit_python()
    except DeploykitError as missing:
        return ListedTarget(target.name, target.description, target.isa, None, str(missing))
    place = "simulator" if target.npu else "host" if runs_natively(target) else "emulator"
    return ListedTarget(target.name, target.description, target.isa, place, None)
