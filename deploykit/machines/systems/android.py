"""Android: Linux with another C library."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from deploykit.machines.isa.neon import AARCH64
from deploykit.machines.systems.base import Port
from deploykit.machines.systems.linux import Linux
from deploykit.machines.systems.third_party import COMPILER_RT

if TYPE_CHECKING:
    from deploykit.machines import Toolchain

# zig has no Android libc. The few functions used have the same ABI in musl, and a static program runs there as it is.
_PORT = Port(AARCH64, "aarch64-unknown-linux-android", "aarch64-linux-musl", "generic+reserve_x18")
_IN_BIONIC = re.compile(
    r"mem(cpy|move|set)|getauxval|(a?(sin|cos|tan)h?|sincos|exp2?|log|erf|pow|ldexp|fmod|fma|sqrt)f?"
)


class Android(Linux):
    name = "Android"
    ports = {"aarch64-linux-android": _PORT}  # noqa: RUF012
    emulators = ()
    linked_into_library, linked_into_runner = (), COMPILER_RT
    static_programs = True

    def provides(self, symbol: str) -> bool:
        return _IN_BIONIC.fullmatch(symbol) is not None

    def link_shared(self, toolchain: Toolchain, file: str, objects: Sequence[str]) -> None:
        # Empty stand-ins make the library ask for Android's own libc and libm.
        for needed in ("libc.so", "libm.so"):
            toolchain.zig("ld.lld", "-shared", "-soname", needed, toolchain.compile("empty.s", ""), "-o", needed)
        options = ["-s", "--gc-sections", "-Bsymbolic", "-z", "now", "-z", "max-page-size=16384", "-soname", file]
        toolchain.zig("ld.lld", "-shared", *options, *objects, "libc.so", "libm.so", "-o", file)


ANDROID = Android()
