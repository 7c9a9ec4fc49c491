"""Firmware, with or without an RTOS: a static library, which is verified on one of qemu's boards.

Each architecture has a package here, with a subclass of `BareMetal` and four files:

    startup.c      from reset to `main`
    core.h         the trap for semihosting, the stack pointer, and whatever else needs assembly
    counter.c.j2   the runner's count of instructions
    cycles.c       its count of cycles, on a real board
"""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.errors import DeploykitError
from deploykit.machines.systems import firmware, libm
from deploykit.machines.systems.bare_metal.probe import BoardMemory, DebuggedCore, Image, link_image
from deploykit.machines.systems.base import Emulator, Parts, System
from deploykit.machines.systems.elf import Elf, discard_sections
from deploykit.machines.systems.third_party import COMPILER_RT

if TYPE_CHECKING:
    from deploykit.machines import Target, Toolchain

_FOLDER = Path(__file__).parent
_TEXTS = {
    "lib/cmake/NAME/NAMEConfig.cmake": "config.cmake",
    "example/main.c": "example.c",
    "example/memory.ld": "memory.ld",
    "example/CMakeLists.txt": "CMakeLists.txt",
    "example/toolchain.cmake": "toolchain.cmake",
}
MIB = 1 << 20


@dataclass(frozen=True)
class EmulatedBoard:
    """One of qemu's, which runs an artifact's runner and its example."""

    machine: str  # qemu's options that choose it
    core: str
    gcc_options: str
    boot: int  # where the core starts
    flash: int  # the board's largest memory stands in for it
    ram: int
    counter: int = 0  # the address of a timer that counts the board's clock, where the core has none
    flash_bytes: int = 16 * MIB
    ram_bytes: int = 4 * MIB


class FirmwareElf(Elf):
    def kernel(self, assembly: str, placeholder: str, symbol: str) -> str:
        """A firmware's own libm may take floats in other registers."""
        return libm.redirected(super().kernel(assembly, placeholder, symbol))


@dataclass(frozen=True)
class SystemEmulator(Emulator):
    def running(self, words: Sequence[str]) -> list[str]:
        """The firmware gets its arguments, its input and its output from qemu, by semihosting."""
        program, *arguments = words
        options = ",".join(["enable=on", "target=native", *(f"arg={word}" for word in arguments or ["--self-test"])])
        return [*self.command, "-semihosting-config", options, "-kernel", program]


class BareMetal(System):
    name = "bare metal"
    objects = FirmwareElf()
    c_flags: Sequence[str] = (
        "-fno-unwind-tables",
        "-fno-stack-protector",
        "-fomit-frame-pointer",
        "-fno-addrsig",
        f"-I{libm.HEADERS}",
    )
    library, runner = "lib/libNAME.a", "bin/NAME-run.elf"
    linked_into_runner = COMPILER_RT
    counts_instructions = True
    library_stack = 128
    workspace_goal = firmware.WORKSPACE_GOAL
    runner_object = "bin/NAME-run.o"  # the runner's part for this model, from which it is linked for a real board
    how_to_time = "add --device gdb://localhost:3333"

    boards: Mapping[tuple[str, str], EmulatedBoard]  # by triple and instruction set
    qemu: str
    qemu_package: str  # Debian's
    gcc: str
    gcc_has_libc = True
    cmake_processor: str
    debugged: DebuggedCore
    # zig puts this empty one in every object. GNU ld warns if only some have it, and a firmware's have none.
    unwanted_sections: Sequence[str] = (".note.GNU-stack",)

    def __init__(self, architecture_folder: Path) -> None:
        self._own = architecture_folder
        self.templates = (architecture_folder, _FOLDER, firmware.TEMPLATES)

    def support_sources(self, kernels: str) -> dict[str, str]:
        return libm.sources_for(kernels)

    def package(self, toolchain: Toolchain, parts: Parts) -> dict[str, Path | str]:
        board, startup = self.board(toolchain.target), self._own / "startup.c"
        files: dict[str, Path | str] = {path: parts.render(template, board=board) for path, template in _TEXTS.items()}
        libc = [] if self.gcc_has_libc else [_FOLDER / "string.c"]
        for copied in (startup, self._own / "core.h", _FOLDER / "semihosting.h", *libc):
            files[f"example/{copied.name}"] = copied.read_text(encoding="utf-8")
        (toolchain.folder / "memory.ld").write_text(parts.render("memory.ld", board=board))
        sources = {file: parts.render(file, board=board) for file in ("self_test.c", "model.c")}
        objects = toolchain.compile_all(sources, f"-I{self._own}")
        runner: list[str | Path] = [*self._runner_sources, *objects.values(), *parts.objects]
        options = [f"-I{folder}" for folder in (parts.runner, libm.HEADERS, *self.templates)]
        # The self-test is a member of its own, so a firmware that does not call it gets none of its data.
        members = [*parts.objects, objects["self_test.c"]]
        for member in members:
            discard_sections(toolchain.folder / member, self.unwanted_sections)
        return files | {
            **firmware.project_files(parts),
            self.library: toolchain.archive(f"lib{parts.name}.a", members),
            f"src/{self.arduino_core(toolchain.target)}/libNAME.a": toolchain.archive("arduino.a", members),
            self.runner: toolchain.link_program("run.elf", runner, "-T", "memory.ld", *options),
            self.runner_object: toolchain.folder / objects["model.c"],
        }

    def arduino_core(self, target: Target) -> str:
        """The board's `build.mcu`, which names the folder of a library's archive. Espressif gives the chip's name."""
        return target.name.replace("-", "")

    def link_for_board(self, toolchain: Toolchain, runner: Path, objects: Sequence[Path], memory: BoardMemory) -> Image:
        """`runner` is as in `Parts`, and `objects` are an artifact's `runner_object` and `library`."""
        sources = [*self._runner_sources, self._own / "cycles.c", *objects]
        return link_image(toolchain, sources, [runner, libm.HEADERS, *self.templates], memory)

    @property
    def _runner_sources(self) -> list[Path]:
        return [self._own / "startup.c", _FOLDER / "runner.c", _FOLDER / "string.c"]

    def link_program(self, toolchain: Toolchain, file: str, inputs: Sequence[str | Path], *flags: str) -> None:
        options = [*toolchain.baseline(), "-O2", "-g0", "-s", "-fno-unwind-tables", "-Wl,--gc-sections"]
        toolchain.zig("cc", *options, *flags, *inputs, "-o", file)

    def board(self, target: Target) -> EmulatedBoard:
        return self.boards[target.triple, target.isa]

    def emulator(self, target: Target) -> Emulator:
        if not shutil.which(self.qemu):
            raise DeploykitError(
                f"running {target.name} code here needs an emulator. "
                f"Install it: sudo apt-get install {self.qemu_package}"
            )
        board = self.board(target)
        nothing_attached = [word for part in ("-display", "-serial", "-monitor", "-nic") for word in (part, "none")]
        # Each instruction takes 2^7 ns of the board's time, which is how counter.c.j2 counts them.
        command = [self.qemu, *board.machine.split(), *nothing_attached, "-icount", "shift=7"]
        return SystemEmulator(f"{self.qemu} as a {board.core}", command)
