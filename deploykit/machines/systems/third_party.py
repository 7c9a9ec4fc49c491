"""The code of others that zig links into a library or a program, for an artifact's NOTICES.txt."""

from dataclasses import dataclass

from deploykit.machines.zig import zig_folder


@dataclass(frozen=True)
class ThirdPartyCode:
    name: str
    terms: str
    notice_file: str = ""  # in zig's folder, where the terms ask for a notice

    @property
    def notice(self) -> str:
        return (zig_folder() / self.notice_file).read_text(encoding="utf-8")


ZIG = ThirdPartyCode("zig's run-time library", "MIT", "LICENSE")
MUSL = ThirdPartyCode("musl", "MIT", "lib/libc/musl/COPYRIGHT")
# The helpers for integers, and the functions of libm. zig ported the one from LLVM, and the other from musl.
COMPILER_RT = (
    ZIG,
    MUSL,
    ThirdPartyCode("LLVM's compiler-rt", "Apache-2.0 with the LLVM exception, which asks for no notice"),
)
GLIBC_START_UP = ThirdPartyCode(
    "glibc's start-up code", "LGPL-2.1 or later, with permission to link and distribute it without restriction"
)
