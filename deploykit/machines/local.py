"""This machine: what it has, and which targets' programs it runs as they are."""

import os
import platform
import re
from functools import cache

from deploykit.errors import DeploykitError, suggestion
from deploykit.machines.cores import CORES, Core
from deploykit.machines.isa import ISAS
from deploykit.machines.systems import HOSTS, Host
from deploykit.machines.systems.linux.host import cpu_identity
from deploykit.machines.target import Target

MAX_ISA_VARIABLE = "DEPLOYKIT_MAX_ISA"


@cache
def host() -> Host:
    if platform.system() not in HOSTS:
        raise DeploykitError(f"deploykit does not run on {platform.system()}. It runs on: {', '.join(HOSTS)}.")
    return HOSTS[platform.system()]


def host_isas() -> tuple[str, ...]:
    """The instruction sets that this machine runs, best first. The environment may leave out the better ones."""
    ported = (port.architecture for port in host().systems[0].ports.values())
    own = [architecture for architecture in ported if architecture.is_called(platform.machine())]
    names = [isa.name for isa in ISAS.values() if isa.architecture in own]
    if best := os.environ.get(MAX_ISA_VARIABLE, "").strip().lower():
        if best not in names:
            raise DeploykitError(f"{MAX_ISA_VARIABLE}: this machine has no isa {best!r}. {suggestion(best, names)}")
        names = names[names.index(best) :]
    return tuple(name for name in names if host().cpu_flags.issuperset(ISAS[name].cpu_flags))


def native_keys() -> dict[str, str]:
    """The keys of a target file that describes this machine."""
    if not host_isas():
        raise DeploykitError(
            "this machine is not a target: that takes x86-64 with AVX2 under Linux or Windows, or Arm with NEON "
            "under Linux or macOS. "
            "Name another with --target; `deploykit targets` lists them."
        )
    isa, ports = ISAS[host_isas()[0]], host().systems[0].ports
    triple = next(triple for triple, port in ports.items() if port.architecture == isa.architecture)
    return {"triple": triple, "isa": isa.name} | ({"core": core.name} if (core := host_core()) else {})


def host_core() -> Core | None:
    identity = cpu_identity()
    return next((core for core in CORES.values() if core.identity and re.fullmatch(core.identity, identity)), None)


def is_other_machine(target: Target) -> bool:
    """Whether it states a core or a clock that is not this machine's, as far as that is known."""
    core = host_core()
    return bool(core and target.name != "host" and (target.megahertz or target.core not in (None, core.name)))


def runs_natively(target: Target) -> bool:
    return target.system.ships_source or (target.system in host().systems and target.isa in host_isas())


def emulator_command(target: Target) -> list[str]:
    """The words to put before one of the target's programs to run it here, as the target's own core."""
    return list(target.system.emulator(target).command)
