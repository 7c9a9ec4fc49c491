"""What describes a processor: its architecture, and one of that architecture's instruction sets."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from deploykit.machines.isa.dots import Dot, PlainDot, ShortDot, SparseDots, Tir, Value
from deploykit.machines.isa.halves import Widening
from deploykit.machines.isa.inner_loops import InnerLoop

__all__ = ["PEAK_VECTORS", "Architecture", "CpuCheck", "Isa", "PeakLoops", "Tir", "Value", "for_each"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What a family of instruction sets shares."""

    name: str  # as Linux's `uname -m` prints it
    aliases: tuple[str, ...] = ()  # as other systems do
    elf_machine: int | None = None  # the number in an ELF file's header
    index_type: str  # of the loop counters and offsets in kernels
    # The body of `uintptr_t swap_float_mode(uintptr_t mode)`, which sets the mode and returns the old one.
    swap_float_mode: str
    float_mode: int  # round to nearest, and flush denormals
    spin_hint: str = ""  # the instruction for a thread that waits in a loop
    cpu_flag: str = "-mcpu"  # how clang is given a core's name
    # Matches LLVM's features that change a schedule and add no instruction. With none, a target cannot choose a `cpu`.
    tuning: str | None = None
    # More such features for some cores, where LLVM's own choice does not suit the kernels.
    core_features: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    # Each way in which a kernel's assembly takes stack, with the bytes for a match.
    stack_uses: Mapping[str, Callable[[re.Match[str]], int]] = field(hash=False)
    hidden_stack: int = 0  # bytes that a call takes with no such instruction

    def is_called(self, name: str) -> bool:
        return name.lower() in (self.name, *self.aliases)

    def only_tunes(self, feature: str) -> bool:
        return self.tuning is not None and re.fullmatch(self.tuning, feature) is not None

    def stack_bytes(self, assembly: str) -> int:
        """An upper bound for one kernel."""
        uses = (size(found) for pattern, size in self.stack_uses.items() for found in re.finditer(pattern, assembly))
        return self.hidden_stack + sum(uses)


@dataclass(frozen=True)
class CpuCheck:
    """How a library finds out whether the processor has an instruction set."""

    # Of a C function that returns 0 or 1. It may call `hardware_capabilities()`, which the system provides.
    body: str = "return 1;"
    headers: tuple[str, ...] = ()
    slow: bool = False  # too slow to repeat in each call
    other_cause: str = ""  # of a failure, for the end of the status's text


@dataclass(frozen=True)
class PeakLoops:
    """Inline assembly that measures a core's limits, for `bench --profile`.

    Each loop takes %0 rounds of `PEAK_VECTORS` vectors: multiply-adds with nothing to load, or loads from %1 on.
    """

    vector_bytes: int
    fp32: str
    int8: str
    load: str
    clobbers: tuple[str, ...]

    @property
    def round_bytes(self) -> int:
        return PEAK_VECTORS * self.vector_bytes


PEAK_VECTORS = 12


def for_each(text: str, count: int = PEAK_VECTORS) -> str:
    r"""Assembly that repeats `text`, with \i counting up from 0."""
    return f".irp i,{','.join(map(str, range(count)))}\n{text}\n.endr\n"


@dataclass(frozen=True, kw_only=True)
class Isa:
    """An instruction set."""

    name: str
    architecture: Architecture
    cpu: str  # LLVM's name for the core to schedule for when nothing more is known
    features: tuple[str, ...] = ()  # LLVM's
    llvm_options: tuple[str, ...] = ()
    # zig's names for what kernels use beyond the system's baseline. The assembler refuses anything more.
    assembler_features: str = ""
    cpu_flags: tuple[str, ...] = ()  # what Linux lists for a processor that has it
    core_condition: str = "1"  # holds in C's preprocessor when it compiles for a core that has it
    cpu_check: CpuCheck = CpuCheck()
    emulated: bool = True  # whether qemu can run it
    peak_loops: PeakLoops | None = None

    lanes: int  # float32 values in a vector
    dot: Dot  # int8 weights times activations from -127 to 127
    wide_dot: Dot | None = None  # times int16 activations, where that is faster than `dot` twice
    short_dot: ShortDot | None = None  # where adding in 16 bits is faster than `dot`
    sparse_dots: SparseDots | None = None
    dot_loop: InnerLoop | None = None  # for `dot`, where LLVM's own order is slower
    float_loop: InnerLoop | None = None  # the same for float32 weights
    faster: "Isa | None" = None  # set only while a kernel is built again, with that one's dot product
    float_sums: int  # how many vectors of float sums fit in registers, beside the operands
    halves_tile: tuple[int, int] | None = None  # as `Dot.tall_tile`, where widened float16 leaves no room for those
    sums_in_flight: int = 8  # independent sums that keep the multipliers busy: their latency times their number
    tallest_tile: int = 8  # the most rows that share one load of weights
    unrolled_steps: int = 1  # along the depth, in a product's inner loop
    loads_first: bool = False  # whether a step loads all its operands before it multiplies, so that none is waited for
    by_lane: bool = False  # whether a multiply can take one lane of a register, so that one load serves four steps
    nan_minimum: bool = False  # whether one instruction gives a minimum that keeps NaN
    number_maximum: bool = False  # whether one gives a maximum that drops NaN, where a comparison takes several
    pins_constants: bool = False  # whether building a vector constant takes several instructions
    # Whether a constant that a multiply-add overwrites is better loaded again than copied in a vector pipe.
    reloads_addends: bool = False
    staged_units: int = 0  # of a cell, whose gates go in two loops, where a core cannot overlap their long chains
    # Loads adjacent floats from an address into a range of 32 scalar registers, by one instruction.
    load_floats: Callable[[Tir, Value, range], Value] | None = None
    # Whether LLVM turns "a scalar is greater than a vector" round, into a condition that also holds for NaN.
    swaps_comparisons: bool = False
    has_doubles: bool = True  # whether every core with it computes in float64
    fixed_point: bool = False  # whether integer products, and what follows them, do without floats
    long_multiply: bool = True  # whether an instruction gives the upper half of two int32's product
    counts_zeros: bool = True  # whether an instruction counts an integer's leading zeros; if not, it has no vectors
    fused_multiply_add: bool = True  # without it, the product is rounded before it is added
    widen_halves: Widening | None = None  # where LLVM's conversion is a call, or slow
    amend_assembly: Callable[[str], str] = str  # replaces instructions that LLVM cannot be told to avoid
    # For some cores, other values of the fields that change neither the packing nor the sums of integers.
    tunings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)

    def in_fixed_point(self) -> "Isa":
        """With the arithmetic of a core that has no FPU, whose activations are all int16."""
        dot = self.wide_dot or PlainDot(sums=self.float_sums)
        return replace(self, fixed_point=True, dot=dot, wide_dot=dot, short_dot=None, dot_loop=None)

    def without_fpu(self) -> "Isa":
        """For a core whose floats are calls to the compiler's helpers."""
        return replace(self.in_fixed_point(), fused_multiply_add=False, float_sums=4, tallest_tile=1)

    def tuned_for(self, cpu: str) -> "Isa":
        return replace(self, **self.tunings[cpu]) if cpu in self.tunings else self

    @property
    def identifier(self) -> str:
        return self.name.replace("-", "_")
