"""This machine: what it has, and which targets' programs it runs as they are."""

import platform
from functools import cache

from deploykit.errors import DeploykitError
from deploykit.machines.isa import ISAS
from deploykit.machines.systems import HOSTS, Host
from deploykit.machines.target import Target


@cache
def host() -> Host:
    if platform.system() not in HOSTS:
        raise DeploykitError(f"deploykit does not run on {platform.system()}. It runs on: {', '.join(HOSTS)}.")
    return HOSTS[platform.system()]


def host_isas() -> tuple[str, ...]:
    """The instruction sets that this machine runs, best first."""
    ported = (port.architecture for port in host().systems[0].ports.values())
    own = [architecture for architecture in ported if architecture.is_called(platform.machine())]
    flags = host().cpu_flags
    return tuple(isa.name for isa in ISAS.values() if isa.architecture in own and flags.issuperset(isa.cpu_flags))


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
    return {"triple": triple, "isa": isa.name}


def runs_natively(target: Target) -> bool:
    return target.system in host().systems and target.isa in host_isas()


def emulator_command(target: Target) -> list[str]:
    """The words to put before one of the target's programs to run it here, as the target's own core."""
    return list(target.system.emulator(target).command)
