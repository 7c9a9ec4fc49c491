"""RISC-V: application cores with vectors 1.0, and 32-bit microcontrollers with and without an FPU."""

import operator
import re
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from deploykit.machines.cores import Op
from deploykit.machines.isa.base import Architecture, CpuCheck, Isa
from deploykit.machines.isa.dots import ColumnsDot, PlainDot, ScalarDot, ShortDot, Tir, Value
from deploykit.machines.isa.halves import widen_halves, widen_halves_by_scaling

LONGEST_VECTOR_BYTES = 128  # that the bound on the stack allows for. The results are right at any length
_ARITHMETIC: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["li", "mv", "csrr"], int),
    **dict.fromkeys(["add", "addi", "addiw"], operator.add),
    **{"lui": lambda upper: upper << 12, "slli": operator.lshift, "mul": operator.mul, "sub": operator.sub},
}


def _computed_frame(found: re.Match[str]) -> int:
    """A large frame's size, or one that holds vectors, is worked out in registers, among other instructions."""
    values = {"vlenb": LONGEST_VECTOR_BYTES}
    for name, result, rest in re.findall(r"\t(\w+)\t(\w+), (.*)", found.string[: found.start()]):
        operands = [int(each) if re.fullmatch(r"-?\d+", each) else values.get(each) for each in rest.split(", ")]
        if name in _ARITHMETIC and None not in operands:
            values[result] = _ARITHMETIC[name](*operands)
    return values[found[1]]


RISCV64 = Architecture(
    name="riscv64",
    elf_machine=243,
    index_type="int64",
    swap_float_mode=r"""
#ifdef __riscv_flen
    __asm__ volatile("fscsr %0, %0" : "+r"(mode) : : "memory");
#endif
    return mode;""",
    float_mode=0,  # no mode flushes denormals
    spin_hint="nop",
    stack_uses={
        r"\t(?:addi|andi)\tsp, sp, -(\d+)": lambda found: int(found[1]),
        r"\tsub\tsp, sp, (\w+)": _computed_frame,
    },
)
RISCV32 = replace(RISCV64, name="riscv32", index_type="int32")


class VectorDot(ColumnsDot):
    """`vwmul` and `vwmacc` add two products in 16 bits, and `vwadd` widens that."""

    mix: ClassVar = {Op.PRODUCT: 2, Op.LOGIC: 2}

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        a, b, c, d = self.products(tir, x, weights)
        return [sums[0] + tir.convert(a + b, "int32") + tir.convert(c + d, "int32")]


class ShortVectorDot(ShortDot, ColumnsDot):
    """`vwmacc`, and nothing else."""

    mix: ClassVar = {Op.PRODUCT: 2}
    finishing: ClassVar = {Op.LOGIC: 2}

    def start(self, tir: Tir, first: Value, lanes: int) -> list[Value]:
        return [tir.splat(tir.convert(half, "int16"), lanes) for half in (first, first >> 16)]

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        products = self.products(tir, x, weights)
        return [sum(products[half::2], sums[half]) for half in (0, 1)]

    def finish(self, tir: Tir, sums: list[Value]) -> Value:
        return tir.convert(sums[0], "int32") + tir.convert(sums[1], "int32")


# Some kernels report the draft 0.7.1 as V too. It has no "ta, ma", and so marks that setting as illegal.
_HAS_VECTORS = r"""
    long setting, length;
    if (!(hardware_capabilities() >> ('V' - 'A') & 1)) return 0;
    __asm__ volatile(".option push\n\t.option arch, +v\n\t"
                     "vsetvli %1, zero, e8, m1, ta, ma\n\tcsrr %0, vtype\n\t.option pop"
                     : "=r"(setting), "=r"(length));
    return setting >= 0 && length >= 16;"""


def _truncating_by_mode(assembly: str) -> str:
    """qemu 7, which Debian 12 has, aborts at the conversions that name their rounding. Kernels run in mode 0."""
    return re.sub(r"(?m)^(\tvf[nw]?cvt)\.rtz(.*)$", r"\tfsrmi\t1\n\1\2\n\tfsrmi\t0", assembly)


# A vector of 16 floats is a group of four registers, of which the first 512 bits are used however long they are.
RVV = Isa(
    name="rvv",
    architecture=RISCV64,
    cpu="generic-rv64",
    features=("+m", "+a", "+f", "+d", "+c", "+v"),
    assembler_features="+v",
    cpu_flags=("v",),
    core_condition="__riscv_v",
    cpu_check=CpuCheck(_HAS_VECTORS),
    lanes=16,
    dot=VectorDot(sums=5),
    wide_dot=PlainDot(sums=5),
    short_dot=ShortVectorDot(sums=5),
    float_sums=5,
    sums_in_flight=2,
    unrolled_steps=2,
    amend_assembly=_truncating_by_mode,
    widen_halves=widen_halves_by_scaling,
)

_SCALAR = ScalarDot(sums=16)
RV32IMAFC = Isa(
    name="rv32imafc",
    architecture=RISCV32,
    cpu="rocket-rv32",  # unlike the generic one, it knows that floats take several cycles
    features=("+m", "+f", "+c"),
    core_condition="__riscv_mul && __riscv_compressed && __riscv_flen",
    has_doubles=False,
    counts_zeros=False,
    lanes=1,
    dot=_SCALAR,
    wide_dot=_SCALAR,
    float_sums=20,
    sums_in_flight=1,
    tallest_tile=2,
    unrolled_steps=16,
    loads_first=True,
    widen_halves=widen_halves_by_scaling,
)
RV32IMC = replace(
    RV32IMAFC,
    name="rv32imc",
    cpu="generic-rv32",
    features=("+m", "+c"),
    core_condition="__riscv_mul && __riscv_compressed",
    widen_halves=widen_halves,  # a chip's own helpers for floats may flush denormals
).without_fpu()

ISAS = (RVV, RV32IMAFC, RV32IMC)
