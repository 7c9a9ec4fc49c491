"""Arm's microcontrollers: those with no FPU, those with the DSP extension, and Helium."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from deploykit.machines.cores import Op
from deploykit.machines.isa.base import CpuCheck, Isa
from deploykit.machines.isa.dots import Dot, ScalarDot, Tir, UnsignedDot, Value
from deploykit.machines.isa.halves import widen_halves
from deploykit.machines.isa.inner_loops import GatheredLoads, InterleavedLoads
from deploykit.machines.isa.neon import ARMV7

CORTEX_M = replace(
    ARMV7,
    name="cortex-m",
    aliases=(),
    index_type="int32",
    swap_float_mode=f"#ifdef __ARM_FP{ARMV7.swap_float_mode}\n#else\n    return mode;\n#endif",
    # Bits 16 to 18 must hold 4, or Helium takes every instruction to be in a loop's predicated tail.
    float_mode=ARMV7.float_mode | 4 << 16,
    stack_uses={
        **ARMV7.stack_uses,
        # Armv6-M aligns a frame by shifting, and takes a large one's size from a constant.
        r"\tlsls\t(\w+), \1, #(\d)\n\tmov\tsp, \1": lambda found: 1 << int(found[2]),
        r"\tldr\t(\w+), (\S+)\n\tadd\tsp, \1\n(?=(?s:.*?)\n\2:\n\t\.long\t(4\d{9}))": lambda found: (
            2**32 - int(found[3])
        ),
    },
    tuning=r"m\d+|use-.*|no-branch-predictor|loop-align|slowfp.*|mve\dbeat",
)


@dataclass(frozen=True, kw_only=True)
class Smlad(Dot):
    """SMLAD adds two products of int16, so int8 weights have to be unpacked. This unpacks only half of them.

    A halfword holds the weights u and v as 256 v + u, and their activations a and b are kept as b and 256 a - b:

        (256 v + u) b + u (256 a - b) = 256 (u a + v b)
    """

    mix: ClassVar = {Op.MULTIPLY: 2}
    unpacking: ClassVar = {Op.INTEGER: 1}
    activation_bytes = 2
    most_depth = 512  # 512 * 256 * 127 * 127 < 2^31

    def order_weights(self, weights: np.ndarray) -> np.ndarray:
        u, v = (super(Smlad, self).order_weights(weights)[..., half::2].astype(np.int16) for half in (0, 1))
        return np.ascontiguousarray(256 * v + u).view(np.int8)

    def store_activations(self, tir: Tir, levels: Value) -> Value:
        a, b = (tir.once(tir.shuffle([levels], range(half, 16, 2))) for half in (0, 1))
        order = [first + 8 * kind + pair for first in range(0, 8, 2) for kind in (0, 1) for pair in (0, 1)]
        return tir.convert(tir.shuffle([b, a * 256 - b], order), "int16")

    def start(self, tir: Tir, first: Value, lanes: int) -> list[Value]:
        return [first * 256]

    def weights(self, tir: Tir, loaded: Value) -> Value:
        whole = tir.once(tir.reinterpret(loaded, "int32"))
        return whole, tir.once(tir.intrinsic("arm.sxtb16", whole))

    def activations(self, tir: Tir, words: Value, lanes: int) -> Value:
        return [tir.shuffle([words], [word]) for word in (0, 1)]

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        first = tir.intrinsic("arm.smlad", weights[0], x[0], sums[0])
        return [tir.intrinsic("arm.smlad", weights[1], x[1], first)]

    def finish(self, tir: Tir, sums: list[Value]) -> Value:
        return sums[0] >> 8


@dataclass(frozen=True, kw_only=True)
class WideSmlad(Dot):
    """int16 activations. SXTB16 unpacks a word's even weights, and with a rotation its odd ones."""

    mix: ClassVar = {Op.MULTIPLY: 2}
    unpacking: ClassVar = {Op.INTEGER: 2}
    activation_bytes = 2

    def order_weights(self, weights: np.ndarray) -> np.ndarray:
        return super().order_weights(weights[..., [0, 2, 1, 3]])

    def weights(self, tir: Tir, loaded: Value) -> Value:
        word = tir.once(tir.reinterpret(loaded, "int32"))
        rotated = tir.intrinsic("fshr", word, word, tir.constant(8, "int32"))
        return [tir.once(tir.intrinsic("arm.sxtb16", each)) for each in (word, rotated)]

    activations = Smlad.activations
    multiply = Smlad.multiply


@dataclass(frozen=True, kw_only=True)
class Vmladava(Dot):
    """VMLADAVA adds sixteen products to a scalar register, so each unit has a sum of its own."""

    mix: ClassVar = {Op.DOT: 4}
    finishing: ClassVar = {Op.TRANSFER: 2}
    depth = 16

    def start(self, tir: Tir, first: Value, lanes: int) -> list[Value]:
        return [first] * lanes

    def activations(self, tir: Tir, words: Value, lanes: int) -> Value:
        return tir.reinterpret(words, "int8")

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        flags = [tir.constant(0, "int32")] * 3  # unsigned, subtract, exchange
        units = (tir.shuffle([weights], range(16 * unit, 16 * unit + 16)) for unit in range(len(sums)))
        return [tir.intrinsic("arm.mve.vmldava", *flags, total, own, x) for total, own in zip(sums, units, strict=True)]

    def finish(self, tir: Tir, sums: list[Value]) -> Value:
        return tir.joined(sums)


class ThumbDot(UnsignedDot):
    """Armv6-M loads from a fixed offset only words and unsigned parts. An index would take one register too many."""

    activation_bytes = 4

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [tir.in_order(total) for total in super().multiply(tir, sums, x, weights)]


def _load_multiple(tir: Tir, address: Value, numbers: range) -> Value:
    """VLDM. LLVM never gives a loop's loads the adjacent registers that it needs."""
    registers, count = [f"s{number}" for number in numbers], len(numbers)
    name, fields = f"load_{count}_from_{registers[0]}", f"{{{', '.join(['float'] * count)}}}"
    dtype, outputs = tir.vector("float32", count), "".join(f"={{{register}}}," for register in registers)
    lanes = "".join(
        f"""%x{i} = extractvalue {fields} %all, {i}
            %v{i + 1} = insertelement <{count} x float> {f"%v{i}" if i else "poison"}, float %x{i}, i32 {i}
            """
        for i in range(count)
    )
    definition = f"""
        define <{count} x float> @{name}(ptr %first) {{
            %all = call {fields} asm "vldmia ${count}, {{{", ".join(registers)}}}", "{outputs}r"(ptr %first)
                memory(argmem: read) nounwind willreturn
            {lanes}ret <{count} x float> %v{count}
        }}"""
    return tir.call_llvm(name, definition, dtype, address)


def _fpu_check(has_the_rest: str) -> CpuCheck:
    """A build for soft floats links without complaint, and leaves the FPU off."""
    body = f"""
    const volatile uint32_t *const cpacr = (uint32_t *)0xE000ED88, *const mvfr = (uint32_t *)0xE000EF40;
    uint32_t control, exception;
    __asm__ volatile("mrs %0, control\\n\\tmrs %1, ipsr" : "=r"(control), "=r"(exception));
    if (control & 1 && !exception) return 1; /* an unprivileged thread may not read those registers */
    return *cpacr >> 20 & 1 && {has_the_rest};"""
    return CpuCheck(body, other_cause=", or its FPU is turned off")


_HAS_FPV4 = "__ARM_ARCH_PROFILE == 'M' && __ARM_FEATURE_DSP && __ARM_FEATURE_FMA"
# Double precision is an option on each of these cores, so no library counts on it.
DSP_FPV4 = Isa(
    name="dsp-fpv4",
    architecture=CORTEX_M,
    cpu="cortex-m4",
    features=("+dsp", "-fp64"),
    has_doubles=False,
    llvm_options=(
        "-arm-prera-ldst-opt-reorder-limit:uint=2",  # moving few loads at a time lets more of them pair up as LDRD
        "-licm-mssa-optimization-cap:uint=0",  # a load that is moved out of its loop only ends on the stack
    ),
    core_condition=_HAS_FPV4,
    cpu_check=_fpu_check("mvfr[0] & 0xF0 /* single precision */"),
    lanes=1,
    dot=Smlad(sums=5),
    dot_loop=GatheredLoads(),
    wide_dot=WideSmlad(sums=5),
    float_sums=20,
    fused_multiply_add=False,  # VFMA takes three cycles, and a multiply and an add take two
    load_floats=_load_multiple,
    sums_in_flight=1,
    tallest_tile=4,
    unrolled_steps=8,
)
DSP_FPV5 = replace(
    DSP_FPV4,
    name="dsp-fpv5",
    cpu="cortex-m7",
    assembler_features="+fp_armv8d16sp",
    dot_loop=InterleavedLoads(),
    fused_multiply_add=True,
    number_maximum=True,
    core_condition=f"{_HAS_FPV4} && (__ARM_FPV5__ || __ARM_FEATURE_DIRECTED_ROUNDING)",
    cpu_check=_fpu_check("mvfr[2] & 0xF0 /* FPv5 */"),
)
HELIUM = replace(
    DSP_FPV4,
    name="helium",
    cpu="cortex-m55",
    features=("+mve.fp", "-fp64"),
    assembler_features="+v8_1m_main+mve_fp+lob+fp_armv8d16sp",
    llvm_options=("-disable-lsr:bool=1",),  # loop strength reduction makes more pointers than there are registers
    core_condition="__ARM_FEATURE_MVE & 2",
    cpu_check=_fpu_check("(mvfr[1] >> 8 & 0xF) >= 2 /* Helium with floats */"),
    lanes=4,
    dot=Vmladava(sums=1),
    dot_loop=None,
    wide_dot=None,
    float_sums=5,
    fused_multiply_add=True,
    load_floats=None,
    number_maximum=True,
    swaps_comparisons=True,
)

_SCALAR, _THUMB = ScalarDot(sums=5), ThumbDot(sums=5)
ARMV7_M = Isa(
    name="armv7-m",
    architecture=CORTEX_M,
    cpu="cortex-m3",
    has_doubles=False,
    core_condition="__ARM_ARCH_PROFILE == 'M' && __ARM_ARCH_ISA_THUMB == 2",
    lanes=1,
    dot=_SCALAR,
    wide_dot=_SCALAR,
    float_sums=4,
    sums_in_flight=1,
    unrolled_steps=8,
    loads_first=True,
    widen_halves=widen_halves,
).without_fpu()
ARMV6_M = replace(
    ARMV7_M,
    name="armv6-m",
    cpu="cortex-m0plus",
    core_condition="__ARM_ARCH_PROFILE == 'M'",
    loads_first=False,
    long_multiply=False,
    counts_zeros=False,
    dot=_THUMB,
    wide_dot=_THUMB,
)

ISAS = (HELIUM, DSP_FPV5, DSP_FPV4, ARMV7_M, ARMV6_M)
