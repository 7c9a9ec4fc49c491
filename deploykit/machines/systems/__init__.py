"""Operating systems, as targets and as hosts, with a module for each."""

from deploykit.errors import suggestion
from deploykit.machines.systems.android import ANDROID
from deploykit.machines.systems.bare_metal import BARE_METAL
from deploykit.machines.systems.base import Host, Parts, Port, System
from deploykit.machines.systems.linux import LINUX
from deploykit.machines.systems.linux.host import LinuxHost
from deploykit.machines.systems.posix import PosixHost

__all__ = ["HOSTS", "SYSTEMS", "Host", "Parts", "Port", "System", "system_of"]

SYSTEMS: list[System] = [LINUX, ANDROID, BARE_METAL]
# By `platform.system()`. An Android artifact's program is static, so Linux runs it too.
HOSTS: dict[str, Host] = {"Linux": LinuxHost(LINUX, ANDROID), "Darwin": PosixHost()}


def system_of(triple: str) -> System:
    known = {triple: system for system in SYSTEMS for triple in system.ports}
    if triple not in known:
        raise ValueError(f"unknown triple {triple!r}. {suggestion(triple, known)}")
    return known[triple]
