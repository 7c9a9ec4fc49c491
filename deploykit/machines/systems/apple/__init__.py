"""macOS and iOS, as targets: static libraries, a Swift package, and on macOS a dylib."""

from __future__ import annotations

import atexit
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.machines.isa.neon import AARCH64
from deploykit.machines.systems import libm
from deploykit.machines.systems.apple.mach_o import MachO, for_macos
from deploykit.machines.systems.base import Emulator, Parts, Port, System
from deploykit.machines.systems.linux import LINUX
from deploykit.machines.systems.third_party import COMPILER_RT
from deploykit.machines.zig import run_zig

if TYPE_CHECKING:
    from deploykit.machines import Target, Toolchain

_FOLDER = Path(__file__).parent
_MAC = Port(AARCH64, "arm64-apple-macosx11.0.0-macho", "aarch64-macos.11.0", "apple_m1")
_PHONE = Port(AARCH64, "arm64-apple-ios14.0.0-macho", "aarch64-ios.14.0", "apple_a9")
_LINUX_TRIPLE = "aarch64-linux-gnu"
_IN_LIBSYSTEM = re.compile(
    r"mem(cpy|move|set|set_pattern16)|bzero|sysctlbyname|__chkstk_darwin|a?(sin|cos|tan)h?|exp2?|log|erf|pow|ldexp|fmod"
)


@dataclass(frozen=True)
class LoadingEmulator(Emulator):
    def running(self, words: Sequence[str]) -> list[str]:
        return [*self.command, str(_loader()), *words]


@cache
def _loader() -> Path:
    """A Linux program that runs a Mach-O one."""
    folder = tempfile.mkdtemp(prefix="deploykit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    target = ["-target", LINUX.ports[_LINUX_TRIPLE].zig_target, "-mcpu=generic"]
    run_zig(["cc", *target, "-O2", "-g0", "-s", _FOLDER / "loader.c", "-ldl", "-o", "loader"], Path(folder), {})
    return Path(folder, "loader")


class Apple(System):
    """What the two have in common. The runner is a macOS program for both, as zig can link no other."""

    objects = MachO()
    templates = (_FOLDER,)
    c_flags: Sequence[str] = ("-fno-stack-protector", "-D_FORTIFY_SOURCE=0")
    library, runner = "lib/libNAME.a", "bin/NAME-run"
    linked_into_runner = COMPILER_RT
    marks_programs = True
    how_to_time = "run `deploykit bench` on a Mac"
    library_stack = 1024
    platform: str  # as Apple's tools name it
    swift_platform: str

    def support_sources(self, kernels: str) -> dict[str, str]:
        return libm.sources_for(kernels)

    def provides(self, symbol: str) -> bool:
        return _IN_LIBSYSTEM.fullmatch(symbol) is not None

    def package(self, toolchain: Toolchain, parts: Parts) -> dict[str, Path | str]:
        name, framework = parts.name, "swift/NAME.xcframework"
        model = toolchain.compile("model.c", parts.render("model.c"))
        runner: list[str | Path] = [*sorted(parts.runner.glob("*.c")), _FOLDER / "runner.c", model]
        variant = f"{self.platform}-arm64"
        files: dict[str, Path | str] = {
            self.static_library: toolchain.archive(f"lib{name}.a", parts.objects),
            self.runner: toolchain.link_program(f"{name}-run", [*runner, *parts.objects], f"-I{parts.runner}"),
            "lib/cmake/NAME/NAMEConfig.cmake": parts.render("config.cmake"),
            "example/main.c": parts.render("example.c"),
            "swift/NOTICES.txt": parts.render("NOTICES.txt"),
            "swift/Package.swift": parts.render("Package.swift"),
            f"{framework}/Info.plist": parts.render("Info.plist", variant=variant),
            f"{framework}/{variant}/libNAME.a": toolchain.archive("framework.a", parts.objects),
            # In a folder of the model's own, or the module maps of two models would collide in one app.
            f"{framework}/{variant}/Headers/NAME/NAME.h": parts.render("header.h"),
            f"{framework}/{variant}/Headers/NAME/module.modulemap": parts.render("module.modulemap"),
        }
        if self.loadable:
            files[self.library] = toolchain.link_shared(f"lib{name}.dylib", parts.objects)
        return files

    def link_shared(self, toolchain: Toolchain, file: str, objects: Sequence[str]) -> None:
        self.link_program(toolchain, file, objects, "-shared", f"-Wl,-install_name,@rpath/{file}")

    def link_program(self, toolchain: Toolchain, file: str, inputs: Sequence[str | Path], *flags: str) -> None:
        options = ["-target", _MAC.zig_target, f"-mcpu={_PHONE.zig_cpu}", "-O2", "-g0", "-s", *self.c_flags]
        toolchain.zig("cc", *options, *flags, *inputs, "-o", file)

    def emulator(self, target: Target) -> Emulator:
        qemu = LINUX.emulator(target.model_copy(update={"triple": _LINUX_TRIPLE}))
        return LoadingEmulator(f"{qemu.description}, which runs the Mach-O code without {self.name}", qemu.command)


class MacOs(Apple):
    name, platform, swift_platform = "macOS", "macos", ".macOS(.v11)"
    ports = {"arm64-apple-macos": _MAC}  # noqa: RUF012
    library, soname, loadable = "lib/libNAME.dylib", "@rpath/libNAME.dylib", True
    linked_into_library = COMPILER_RT


class Ios(Apple):
    name, platform, swift_platform = "iOS", "ios", ".iOS(.v14)"
    ports = {"arm64-apple-ios": _PHONE}  # noqa: RUF012
    c_flags = (*Apple.c_flags, f"-I{libm.HEADERS}")
    slow_capabilities = True

    def link_program(self, toolchain: Toolchain, file: str, inputs: Sequence[str | Path], *flags: str) -> None:
        copies = {made: f"macos-{made}" for made in inputs if isinstance(made, str)}
        for made, copy in copies.items():
            (toolchain.folder / copy).write_bytes(for_macos((toolchain.folder / made).read_bytes()))
        MACOS.link_program(toolchain, file, [copies.get(str(each), each) for each in inputs], *flags)


MACOS, IOS = MacOs(), Ios()
