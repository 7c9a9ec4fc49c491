"""RISC-V firmware: its two ABIs, and qemu's board."""

import re
from pathlib import Path

from deploykit.machines.isa.riscv import RISCV32
from deploykit.machines.systems.bare_metal import MIB, BareMetal, EmulatedBoard
from deploykit.machines.systems.bare_metal.probe import DebuggedCore
from deploykit.machines.systems.base import Port

# What every C library has, and the helpers for floats and 64-bit integers that every compiler has. Not for halves.
_HELPERS = re.compile(r"mem(cpy|move|set)|__(?!\w*hf)[a-z]+[sd][fi][23]?")


def _port(isa: str, abi: str, zig_features: str) -> Port:
    """zig takes the ABI from the features."""
    cpu = f"generic_rv32{zig_features}"
    return Port(RISCV32, "riscv32-unknown-none-elf", "riscv32-freestanding-none", cpu, isas=(isa,), abi=abi)


def _board(core: str, cpu: str, gcc_options: str) -> EmulatedBoard:
    """`virt` has nothing but RAM. gcc for RISC-V often comes without a C library, so the example needs none."""
    machine, options = f"-M virt -bios none -cpu {cpu}", f"{gcc_options} -ffreestanding -nostdlib"
    return EmulatedBoard(machine, core, options, 0x8000_0000, 0x8001_0000, 0x8400_0000, 63 * MIB, 32 * MIB)


class RiscV(BareMetal):
    ports = {  # noqa: RUF012
        "riscv32imafc-none-elf": _port("rv32imafc", "ilp32f", "+m+f+c"),
        "riscv32imc-none-elf": _port("rv32imc", "ilp32", "+m+c"),
    }
    boards = {  # noqa: RUF012
        ("riscv32imafc-none-elf", "rv32imafc"): _board("SiFive E34", "sifive-e34", "-march=rv32imafc -mabi=ilp32f"),
        ("riscv32imc-none-elf", "rv32imc"): _board("SiFive E31", "sifive-e31", "-march=rv32imc -mabi=ilp32"),
    }
    qemu, qemu_package = "qemu-system-riscv32", "qemu-system-misc"
    gcc, cmake_processor = "riscv64-unknown-elf-gcc", "riscv32"
    emulators = (("qemu for 32-bit RISC-V", "verifying rv32 targets", "rv32imc"),)
    debugged = DebuggedCore("org.gnu.gdb.riscv.cpu", 0x8000_0000)
    gcc_has_libc = False
    # GNU ld refuses the names and versions of extensions that are newer than itself. The header still gives the ABI.
    unwanted_sections = (*BareMetal.unwanted_sections, ".riscv.attributes")

    def provides(self, symbol: str) -> bool:
        return _HELPERS.fullmatch(symbol) is not None


RISCV_FIRMWARE = RiscV(Path(__file__).parent)
