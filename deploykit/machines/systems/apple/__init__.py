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
from deploykit.machines.isa.x86 import X86_64
from deploykit.machines.systems import libm
from deploykit.machines.systems.apple.mach_o import MachO, for_macos, universal
from deploykit.machines.systems.base import Emulator, Parts, Port, System
from deploykit.machines.systems.linux import LINUX
from deploykit.machines.systems.third_party import COMPILER_RT
from deploykit.machines.zig import run_zig

if TYPE_CHECKING:
    from deploykit.machines import Target, Toolchain

_FOLDER = Path(__file__).parent
_MAC = Port(AARCH64, "arm64-apple-macosx11.0.0-macho", "aarch64-macos.11.0", "apple_m1")
_INTEL_MAC = Port(X86_64, "x86_64-apple-macosx11.0.0-macho", "x86_64-macos.11.0", "x86_64", isas=("avx2",))
_PHONE = Port(AARCH64, "arm64-apple-ios14.0.0-macho", "aarch64-ios.14.0", "apple_a9")
# Apple's name for each architecture, and the Linux that stands in for it.
_ARCHITECTURES = {AARCH64: ("arm64", "aarch64-linux-gnu"), X86_64: ("x86_64", "x86_64-linux-gnu")}
_IN_LIBSYSTEM = re.compile(
    r"mem(cpy|move|set|set_pattern16)|(__)?bzero|sysctlbyname|_?__chkstk_darwin"
    r"|a?(sin|cos|tan)h?|erf"
)


@dataclass(frozen=True, kw_only=True)
class LoadingEmulator(Emulator):
    linux: Port

    def running(self, words: Sequence[str]) -> list[str]:
        return [*self.command, str(_loader(self.linux)), *words]


@cache
def _loader(linux: Port) -> Path:
    """A Linux program that runs a Mach-O one."""
    folder = tempfile.mkdtemp(prefix="deploykit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    target = ["-target", linux.zig_target, f"-mcpu={linux.zig_cpu}"]
    run_zig(["cc", *target, "-O2", "-g0", "-s", _FOLDER / "loader.c", "-ldl", "-o", "loader"], Path(folder), {})
    return Path(folder, "loader")


class Apple(System):
    """What the two have in common. The runner is a macOS program for both, as zig can link no other."""

    objects = MachO()
    templates = (_FOLDER,)
    c_flags: Sequence[str] = ("-fno-stack-protector", "-D_FORTIFY_SOURCE=0")
    library, runner = "lib/libNAME.a", "bin/NAME-run"
    runner_source = _FOLDER / "runner.c"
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
        architectures = self.architectures(toolchain.target)
        variant = f"{self.platform}-{'_'.join(architectures)}"
        files: dict[str, Path | str] = {
            self.static_library: toolchain.archive(f"lib{name}.a", parts.objects),
            self.runner: self.link_runner(toolchain, parts),
            "lib/cmake/NAME/NAMEConfig.cmake": parts.render("config.cmake"),
            "example/main.c": parts.render("example.c"),
            "swift/NOTICES.txt": parts.render("NOTICES.txt"),
            "swift/Package.swift": parts.render("Package.swift"),
            f"{framework}/Info.plist": parts.render("Info.plist", variant=variant, architectures=architectures),
            f"{framework}/{variant}/libNAME.a": toolchain.archive("framework.a", parts.objects),
            # In a folder of the model's own, or the module maps of two models would collide in one app.
            f"{framework}/{variant}/Headers/NAME/NAME.h": parts.render("header.h"),
            f"{framework}/{variant}/Headers/NAME/module.modulemap": parts.render("module.modulemap"),
        }
        if self.loadable:
            files[self.library] = toolchain.link_shared(f"lib{name}.dylib", parts.objects)
        return files

    def architectures(self, target: Target) -> list[str]:
        return [_ARCHITECTURES[target.architecture][0]]

    def link_shared(self, toolchain: Toolchain, file: str, objects: Sequence[str]) -> None:
        self.link_program(toolchain, file, objects, "-shared", f"-Wl,-install_name,@rpath/{file}")

    def link_program(self, toolchain: Toolchain, file: str, inputs: Sequence[str | Path], *flags: str) -> None:
        mac = _MAC if toolchain.target.port == _PHONE else toolchain.target.port
        options = [
            "-target",
            mac.zig_target,
            f"-mcpu={toolchain.target.port.zig_cpu}",
            "-O2",
            "-g0",
            "-s",
            *self.c_flags,
        ]
        toolchain.zig("cc", *options, *flags, *inputs, "-o", file)

    def emulator(self, target: Target) -> Emulator:
        linux = target.model_copy(update={"triple": _ARCHITECTURES[target.architecture][1]})
        qemu = LINUX.emulator(linux)
        description = f"{qemu.description}, which runs the Mach-O code without {self.name}"
        return LoadingEmulator(description, qemu.command, linux=linux.port)


class MacOs(Apple):
    name, platform, swift_platform = "macOS", "macos", ".macOS(.v11)"
    ports = {"arm64-apple-macos": _MAC, "x86_64-apple-macos": _INTEL_MAC}  # noqa: RUF012
    library, soname, loadable = "lib/libNAME.dylib", "@rpath/libNAME.dylib", True
    linked_into_library = COMPILER_RT


class UniversalMacOs(MacOs):
    """Apple silicon's artifact, with Intel's code as a second slice of each library and of the runner."""

    ports = {"universal-apple-macos": _MAC}  # noqa: RUF012
    second_slice = "macos-x86-64"

    def architectures(self, target: Target) -> list[str]:
        return [name for name, _ in _ARCHITECTURES.values()]

    def package(self, toolchain: Toolchain, parts: Parts) -> dict[str, Path | str]:
        assert parts.second_slice
        for path, made in (files := super().package(toolchain, parts)).items():
            if isinstance(made, Path):
                twin = (self.static_library if path.endswith(".a") else path).replace("NAME", parts.name)
                made.write_bytes(universal([made.read_bytes(), (parts.second_slice / twin).read_bytes()]))
        return files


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


MACOS, UNIVERSAL_MACOS, IOS = MacOs(), UniversalMacOs(), Ios()
