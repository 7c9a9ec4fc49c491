"""Cortex-M firmware, with or without an RTOS: a static library, which is verified on one of qemu's boards."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.errors import DeploykitError
from deploykit.machines.isa.cortex_m import CORTEX_M
from deploykit.machines.systems import libm
from deploykit.machines.systems.bare_metal.boards import BOARDS, Board
from deploykit.machines.systems.base import Emulator, Parts, Port, System
from deploykit.machines.systems.elf import Elf

if TYPE_CHECKING:
    from deploykit.machines import Target, Toolchain

_FOLDER = Path(__file__).parent
_QEMU = "qemu-system-arm"
_TEXTS = {
    "lib/cmake/NAME/NAMEConfig.cmake": "config.cmake",
    "example/main.c": "example.c",
    "example/memory.ld": "memory.ld",
    "example/CMakeLists.txt": "CMakeLists.txt",
    "example/toolchain.cmake": "toolchain.cmake",
}
_COPIED = ("startup.c", "semihosting.h")
_HELPERS = re.compile(r"mem(cpy|set)|__aeabi_\w+")
# No float, enum or wchar_t crosses the API in a way that these ABI variants differ in, so the objects claim to suit
# all of them: hard float and softfp (28), any wchar_t (18) and any size of enum (26).
_ANY_ABI = "\t.eabi_attribute\t28, 3\n\t.eabi_attribute\t18, 0\n\t.eabi_attribute\t26, 0\n"


class FirmwareElf(Elf):
    def kernel(self, assembly: str, placeholder: str, symbol: str) -> str:
        """A program's own libm takes floats in other registers if it was built for softfp."""
        return libm.redirected(super().kernel(assembly, placeholder, symbol))


@dataclass(frozen=True)
class SystemEmulator(Emulator):
    def running(self, words: Sequence[str]) -> list[str]:
        """The firmware gets its arguments, its input and its output from qemu, by semihosting."""
        program, *arguments = words
        options = ",".join(["enable=on", "target=native", *(f"arg={word}" for word in arguments or ["--self-test"])])
        return [*self.command, "-semihosting-config", options, "-kernel", program]


def _hide_stack_note(path: Path) -> None:
    """zig puts this empty section in every object. GNU ld warns if only some have it, and a firmware's have none."""
    before, _, after = path.read_bytes().rpartition(b".note.GNU-stack")
    path.write_bytes(before + b".note.deploykit" + after)


def _port(version: str, *isas: str) -> Port:
    """The C is the same for every core, so zig builds its helpers only once."""
    llvm_triple = f"thumb{version}-unknown-none-eabihf"
    return Port(CORTEX_M, llvm_triple, "thumb-freestanding-eabihf", "cortex_m4+vfp4d16sp", "hard", isas)


_PORTS = {
    "thumbv7em-none-eabihf": _port("v7em", "dsp-fpv4", "dsp-fpv5"),
    "thumbv8m.main-none-eabihf": _port("v8m.main", "dsp-fpv5"),
    "thumbv8.1m.main-none-eabihf": _port("v8.1m.main", "helium"),
}


class BareMetal(System):
    name = "bare metal"
    ports = _PORTS
    objects = FirmwareElf()
    templates = (_FOLDER,)
    c_flags = (
        "-fno-unwind-tables",
        "-fno-stack-protector",
        "-fomit-frame-pointer",
        "-fno-addrsig",
        f"-I{libm.HEADERS}",
    )
    library, runner = "lib/libNAME.a", "bin/NAME-run.elf"
    library_stack = 128
    workspace_goal = 12_000
    emulators = (("qemu for Cortex-M", "verifying cortex-m targets", "cortex-m4"),)

    def source_ending(self, is_assembly: bool) -> str:
        return _ANY_ABI if is_assembly else f"__asm__({json.dumps(_ANY_ABI)});\n"

    def support_sources(self, kernels: str) -> dict[str, str]:
        return libm.sources_for(kernels)

    def provides(self, symbol: str) -> bool:
        return _HELPERS.fullmatch(symbol) is not None

    def package(self, toolchain: Toolchain, parts: Parts) -> dict[str, Path | str]:
        board = self.board(toolchain.target)
        files: dict[str, Path | str] = {path: parts.render(template, board=board) for path, template in _TEXTS.items()}
        files |= {f"example/{file}": (_FOLDER / file).read_text() for file in _COPIED}
        (toolchain.folder / "memory.ld").write_text(parts.render("memory.ld", board=board))
        sources = {file: parts.render(file, board=board) for file in ("self_test.c", "profiled.c", "model.c")}
        objects = toolchain.compile_all(sources)
        shared = [_FOLDER / file for file in ("startup.c", "runner.c", "counter.c", "string.c")]
        runner: list[str | Path] = [*shared, *objects.values(), *parts.objects]
        options = [f"-I{parts.runner}", f"-I{libm.HEADERS}"]
        # The self-test is a member of its own, so a firmware that does not call it gets none of its samples.
        members = [*parts.objects, objects["self_test.c"]]
        for member in members:
            _hide_stack_note(toolchain.folder / member)
        return files | {
            self.library: toolchain.archive(f"lib{parts.name}.a", members),
            self.runner: toolchain.link_program("run.elf", runner, "-T", "memory.ld", *options),
        }

    def link_program(self, toolchain: Toolchain, file: str, inputs: Sequence[str | Path], *flags: str) -> None:
        options = [*toolchain.baseline(), "-O2", "-g0", "-s", "-fno-unwind-tables", "-Wl,--gc-sections"]
        toolchain.zig("cc", *options, *flags, *inputs, "-o", file)

    def board(self, target: Target) -> Board:
        return BOARDS[target.triple, target.isa]

    def cycles_per_instruction(self, target: Target) -> float:
        return self.board(target).cycles_per_instruction

    def emulator(self, target: Target) -> Emulator:
        if not shutil.which(_QEMU):
            raise DeploykitError(
                f"running {target.name} code here needs an emulator. Install it: sudo apt-get install {_QEMU}"
            )
        board = self.board(target)
        nothing_attached = [word for part in ("-display", "-serial", "-monitor", "-nic") for word in (part, "none")]
        # Each instruction takes 2^7 ns of the board's time, which is how counter.c counts them.
        command = [_QEMU, "-M", board.name, *nothing_attached, "-icount", "shift=7"]
        return SystemEmulator(f"{_QEMU} as a {board.core}", command)


BARE_METAL = BareMetal()
