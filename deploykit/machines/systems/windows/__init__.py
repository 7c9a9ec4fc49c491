"""Windows 10 and later, as a target for MSVC and MinGW alike.

zig's `cc` would spend minutes on building MinGW's runtime, and add 70 kB of it. So clang and the linker are run by
themselves, against the C runtime that is part of Windows.
"""

from __future__ import annotations

import platform
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from deploykit.errors import DeploykitError, NoEmulator
from deploykit.machines.isa.x86 import X86_64
from deploykit.machines.systems import libm
from deploykit.machines.systems.base import Emulator, Parts, Port, System
from deploykit.machines.systems.windows.coff import Coff
from deploykit.machines.zig import zig_folder

if TYPE_CHECKING:
    from deploykit.machines import Target, Toolchain

_FOLDER = Path(__file__).parent
# MinGW's triple even for MSVC, whose own gives constants names that joined kernels would define twice.
# LLVM writes unwind data only for a function that it does not know to throw nothing.
_PORT = Port(
    X86_64,
    "x86_64-w64-windows-gnu",
    "x86_64-windows-gnu",
    "x86-64",
    llvm_options=("-disable-nounwind-inference:bool=1",),
)
_IN_C_RUNTIME = re.compile(r"mem(cpy|move|set)|a?(sin|cos|tan)h?|erf")
_IN_KERNEL32 = re.compile(r"[A-Z]\w+")


class Windows(System):
    name = "Windows"
    ports = {"x86_64-pc-windows": _PORT}  # noqa: RUF012
    objects = Coff()
    templates = ()
    c_flags = (
        "-fvisibility=default",  # hidden symbols leave directives in the objects that MSVC's linker does not know
        "-fno-function-sections",  # with these two, unwind data goes in COMDATs with no symbol, which it rejects
        "-fno-data-sections",
        "-fno-stack-protector",
        "-fno-addrsig",
        "-D_UCRT",
        "-D__USE_MINGW_ANSI_STDIO=0",
    )
    library, runner = "lib/NAME.dll", "bin/NAME-run.exe"
    static_library, import_library = "lib/NAME_static.lib", "lib/NAME.lib"
    loadable = True
    library_stack = 1024
    runner_source = _FOLDER / "runner.c"
    emulators = (("wine", "verifying windows-x86-64", "windows-x86-64"),)

    def compiler(self, toolchain: Toolchain, features: str = "") -> list[str]:
        headers = [zig_folder() / "lib" / folder for folder in ("include", "libc/include/any-windows-any")]
        return ["clang", f"--target={_PORT.llvm_triple}", "-nostdinc", *(f"-isystem{folder}" for folder in headers)]

    def support_sources(self, kernels: str) -> dict[str, str]:
        return {"stack_probe.s": (_FOLDER / "stack_probe.s").read_text(encoding="utf-8"), **libm.sources_for(kernels)}

    def provides(self, symbol: str) -> bool:
        return _IN_C_RUNTIME.fullmatch(symbol) is not None

    def package(self, toolchain: Toolchain, parts: Parts) -> dict[str, Path | str]:
        name = parts.name
        declared = set(re.findall(rf"\b{name}_\w+(?=\()", parts.render("header.h")))
        self._link_dll(toolchain, f"{name}.dll", parts.objects, declared)
        return {
            self.library: toolchain.folder / f"{name}.dll",
            self.import_library: toolchain.folder / f"{name}.lib",
            self.static_library: toolchain.archive(f"{name}_static.lib", parts.objects),
            self.runner: self.link_runner(toolchain, parts),
            "lib/cmake/NAME/NAMEConfig.cmake": parts.render("config.cmake"),
            "example/main.c": parts.render("example.c"),
        }

    def link_shared(self, toolchain: Toolchain, file: str, objects: Sequence[str]) -> None:
        self._link_dll(toolchain, file, objects, None)

    def link_program(self, toolchain: Toolchain, file: str, inputs: Sequence[str | Path], *flags: str) -> None:
        sources = {f"runner-{path.name}": path for path in inputs if isinstance(path, Path)}
        texts = {name: path.read_text(encoding="utf-8") for name, path in sources.items()}
        objects = [*toolchain.compile_all(texts, "-O2", *flags).values(), *(x for x in inputs if isinstance(x, str))]
        self._link(toolchain, file, objects, "-entry:dk_entry", "-subsystem:console")

    def _link_dll(self, toolchain: Toolchain, file: str, objects: Sequence[str], wanted: set[str] | None) -> None:
        """The linker writes the import library beside it."""
        defined = self.objects.defined_symbols([toolchain.folder / made for made in objects])
        exported = sorted(name for name in defined if name.isidentifier() and (wanted is None or name in wanted))
        self._link(toolchain, file, objects, "-dll", "-noentry", f"-def:{_definitions(toolchain, file, exported)}")

    def _link(self, toolchain: Toolchain, file: str, objects: Sequence[str], *options: str) -> None:
        needed = self.objects.undefined_symbols([toolchain.folder / made for made in objects])
        functions = sorted({symbol.removeprefix("__imp_") for symbol in needed})
        system = [name for name in functions if _IN_KERNEL32.fullmatch(name)]
        imports = []
        for dll, names in (("kernel32.dll", system), ("ucrtbase.dll", sorted({*functions} - {*system}))):
            if names:
                imports.append(f"{dll}.a")
                toolchain.zig(
                    "dlltool", "-m", "i386:x86-64", "-d", _definitions(toolchain, dll, names), "-l", imports[-1]
                )
        toolchain.zig("lld-link", "-nodefaultlib", "-Brepro", "-opt:ref", *options, f"-out:{file}", *objects, *imports)

    def emulator(self, target: Target) -> Emulator:
        if platform.system() != "Linux" or not X86_64.is_called(platform.machine()):
            raise NoEmulator(f"{target.name} code runs only on Windows, or under wine on x86-64 Linux.")
        if not (wine := shutil.which("wine")):
            raise DeploykitError(f"running {target.name} code here needs wine. Install it: sudo apt-get install wine")
        # A prefix of its own leaves the user's alone, and wine is kept from offering to download anything.
        prefix = user_cache_path("deploykit", ensure_exists=True) / "wine"
        quiet = {
            "WINEPREFIX": str(prefix),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
        }
        return Emulator("wine", [wine], quiet, keeps_time=True)


def _definitions(toolchain: Toolchain, dll: str, exported: Sequence[str]) -> str:
    (toolchain.folder / f"{dll}.def").write_text("\n".join([f"LIBRARY {dll}", "EXPORTS", *exported, ""]), "utf-8")
    return f"{dll}.def"


WINDOWS = Windows()
