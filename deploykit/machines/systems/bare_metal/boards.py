"""qemu's boards, which run an artifact's runner and its example."""

from dataclasses import dataclass

_MIB = 1 << 20


@dataclass(frozen=True)
class Board:
    name: str
    core: str
    gcc_options: str  # for the core, without double precision
    boot: int  # where the core looks for its vector table
    flash: int  # the board's largest memory stands in for it
    ram: int
    counter: int  # a register that counts the board's clock
    # llvm-mca's figure for all that an int8 LSTM step of 64 units executes, with memory that has no wait states.
    cycles_per_instruction: float
    flash_bytes: int = 16 * _MIB
    ram_bytes: int = 4 * _MIB


# By triple and instruction set.
BOARDS = {
    ("thumbv7em-none-eabihf", "dsp-fpv4"): Board(
        "mps2-an386", "Cortex-M4", "-mcpu=cortex-m4", 0, 0x2100_0000, 0x2000_0000, 0x4002_8018, 1.0
    ),
    ("thumbv7em-none-eabihf", "dsp-fpv5"): Board(
        "mps2-an500", "Cortex-M7", "-mcpu=cortex-m7+nofp.dp", 0, 0x6000_0000, 0x2000_0000, 0x4002_8018, 1.0
    ),
    ("thumbv8m.main-none-eabihf", "dsp-fpv5"): Board(
        "mps2-an505", "Cortex-M33", "-mcpu=cortex-m33", 0x1000_0000, 0x8000_0000, 0x3800_0000, 0x5030_2018, 1.0
    ),
    ("thumbv8.1m.main-none-eabihf", "helium"): Board(
        "mps3-an547", "Cortex-M55", "-mcpu=cortex-m55", 0, 0x6000_0000, 0x2100_0000, 0x5930_2018, 1.0
    ),
}
