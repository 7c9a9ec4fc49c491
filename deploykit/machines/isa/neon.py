"""Arm's application cores, with NEON: AArch64 with and without the dot product, and ARMv7."""

import re

from deploykit.machines.isa.base import PEAK_VECTORS, Architecture, CpuCheck, Isa, PeakLoops, for_each
from deploykit.machines.isa.halves import widen_halves_in_neon
from deploykit.machines.isa.inner_loops import SplitLoads
from deploykit.machines.isa.neon_dots import (
    Armv7HalfwordsDot,
    HalfwordsDot,
    RotatingDot,
    ShortRotatingDot,
    ShortWideningDot,
    SignedDot,
    WideningDot,
)

_FLUSH_TO_ZERO = 1 << 24
_TUNING = r"a\d+|(fuse|use|zc[mz]|avoid|predictable|balance|enable)-.*|.*-(fusion|slow|fast)\b.*"

AARCH64 = Architecture(
    name="aarch64",
    aliases=("arm64",),
    elf_machine=183,
    index_type="int64",
    swap_float_mode=r"""
    uintptr_t old;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
    return old;""",
    float_mode=_FLUSH_TO_ZERO,
    spin_hint="yield",
    tuning=_TUNING,
    core_features={"cortex-a55": ("+disable-ldp",)},  # it issues in order, and a paired load holds up the multiplies
    stack_uses={
        r"\[sp, #-(\d+)\]!": lambda found: int(found[1]),
        r"\tsub\t\w+, sp, #(\d+)(, lsl #12)?": lambda found: int(found[1]) << (12 if found[2] else 0),
    },
    hidden_stack=128,  # a frame may be aligned down to the size of its widest vector
)


def _pushed_bytes(found: re.Match[str]) -> int:
    return (8 if found[1] else 4) * (found[2].count(",") + 1)


ARMV7 = Architecture(
    name="armv7l",
    aliases=("armv8l",),
    elf_machine=40,
    index_type="int64",
    swap_float_mode=r"""
    uintptr_t old;
    __asm__ volatile("vmrs %0, fpscr\n\tvmsr fpscr, %1" : "=&r"(old) : "r"(mode) : "memory");
    return old;""",
    float_mode=_FLUSH_TO_ZERO,
    spin_hint="yield",
    tuning=_TUNING,
    stack_uses={
        r"\t(v)?push(?:\.w)?\t\{(.*)\}": _pushed_bytes,
        r"\[sp, #-(\d+)\]!": lambda found: int(found[1]),
        r"\tsub(?:\.w|w)?\tsp, (?:sp, )?#(\d+)": lambda found: int(found[1]),
        r"\tbfc\t\w+, #0, #(\d)\n(?:.*\n)?\tmov\tsp,|\tbfc\tsp, #0, #(\d)": lambda found: (
            1 << int(found[1] or found[2])
        ),
    },
)


def _capabilities(*bits: int) -> CpuCheck:
    """By their numbers in Linux's AT_HWCAP."""
    wanted = sum(1 << bit for bit in bits)
    return CpuCheck(f"return (hardware_capabilities() & {wanted:#x}) == {wanted:#x};")


def _aarch64_loops(int8: str) -> PeakLoops:
    def loop(body: str) -> str:
        zeros = for_each(r"movi v\i\().4s, 0", 16)
        return f".arch_extension dotprod\n{zeros}1:\n{body}subs %0, %0, 1\nb.ne 1b"

    return PeakLoops(
        vector_bytes=16,
        fp32=loop(for_each(r"fmla v\i\().4s, v14.4s, v15.4s")),
        int8=loop(for_each(int8)),
        load=loop(for_each(r"ldr q\i, [%1, \i*16]") + f"add %1, %1, {PEAK_VECTORS * 16}\n"),
        clobbers=tuple(f"v{number}" for number in range(16)),
    )


def _armv7_loops() -> PeakLoops:
    def loop(body: str) -> str:
        zeros = for_each(r"vmov.i32 q\i, #0", 16)
        return f".fpu neon-vfpv4\n{zeros}1:\n{body}subs %0, %0, #1\nbne 1b"

    return PeakLoops(
        vector_bytes=16,
        fp32=loop(for_each(r"vfma.f32 q\i, q14, q15")),
        int8=loop(for_each("vmull.s8 q12, d28, d30\nvmlal.s8 q12, d29, d31\nvpadal.s16 q\\i, q12")),
        load=loop(for_each("vld1.8 {d0-d3}, [%1:128]!", PEAK_VECTORS // 2)),
        clobbers=tuple(f"q{number}" for number in range(16)),
    )


# A core that issues in order has no load to spare, and needs LLVM to know every instruction.
_IN_ORDER = {"reloads_addends": False, "staged_units": 0}
_A55 = {
    **_IN_ORDER,
    "pins_constants": False,  # a constant that is spilled costs more than one that is built again
    "dot_loop": SplitLoads("sdot {total}.4s, {weights}.16b, {x}.4b[{lane}]"),
    "float_loop": SplitLoads("fmla {total}.4s, {weights}.4s, {x}.s[{lane}]"),
}
NEON_DOT = Isa(
    name="neon-dot",
    architecture=AARCH64,
    cpu="cortex-a76",
    features=("+neon", "+dotprod"),
    assembler_features="+v8_2a+dotprod+fullfp16+rcpc",
    cpu_flags=("asimd", "asimdhp", "asimddp"),
    core_condition="__ARM_FEATURE_DOTPROD",
    cpu_check=_capabilities(1, 10, 20),
    peak_loops=_aarch64_loops(r"sdot v\i\().4s, v14.16b, v15.16b"),
    lanes=4,
    dot=SignedDot(sums=16),
    float_sums=16,
    tallest_tile=4,  # each row takes a register for its activations
    unrolled_steps=4,
    by_lane=True,
    nan_minimum=True,
    pins_constants=True,
    reloads_addends=True,
    staged_units=128,
    tunings={"cortex-a55": _A55, "cortex-a510": _IN_ORDER, "cortex-a520": _IN_ORDER},
)
NEON = Isa(
    name="neon",
    architecture=AARCH64,
    cpu="cortex-a53",
    features=("+neon",),
    cpu_flags=("asimd",),
    cpu_check=_capabilities(1),
    peak_loops=_aarch64_loops(
        "smull v12.8h, v14.8b, v15.8b\nsmlal2 v12.8h, v14.16b, v15.16b\nsadalp v\\i\\().4s, v12.8h"
    ),
    lanes=4,
    dot=WideningDot(sums=12),
    wide_dot=HalfwordsDot(sums=16),
    short_dot=ShortWideningDot(sums=8),
    float_sums=16,
    tallest_tile=4,
    unrolled_steps=4,
    by_lane=True,
    nan_minimum=True,
    pins_constants=True,
)
ARMV7_NEON = Isa(
    name="armv7-neon",
    architecture=ARMV7,
    cpu="cortex-a7",
    features=("+neon", "+vfp4", "+use-misched"),  # LLVM's older scheduler finishes one sum at a time, and spills
    assembler_features="+neon+vfp4+hwdiv+hwdiv_arm",
    cpu_flags=("neon", "vfpv4", "idiva"),
    core_condition="__ARM_NEON && __ARM_FEATURE_FMA && __ARM_FEATURE_IDIV",
    cpu_check=_capabilities(12, 16, 17),
    peak_loops=_armv7_loops(),
    lanes=4,
    dot=RotatingDot(sums=4),
    wide_dot=Armv7HalfwordsDot(sums=8),
    short_dot=ShortRotatingDot(sums=4),
    float_sums=8,
    tallest_tile=4,
    unrolled_steps=4,
    by_lane=True,
    nan_minimum=True,
    loads_first=True,
    widen_halves=widen_halves_in_neon,
)

ISAS = (NEON_DOT, NEON, ARMV7_NEON)
