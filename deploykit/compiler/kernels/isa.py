"""Instruction sets: a lane count, a register budget and a dot product each.

`dot(sums, x, weights)` adds four int8 products to each int32 lane. Every lane of `x` holds the same four activations.
The sums are exact, and so the same on every instruction set.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from deploykit.compiler.kernels.tir import Value, constant, convert, intrinsic, once, reinterpret, shuffle


def _dot_vnni(name: str, sums: Value, x: Value, weights: Value) -> Value:
    return intrinsic(f"x86.avx512.vpdpbusd.{name}", sums, reinterpret(x, "uint8"), weights)


def _dot_avx2(sums: Value, x: Value, weights: Value) -> Value:
    """Moving x's sign onto the weights keeps each pair's sum below 2^15, so nothing saturates."""
    x = reinterpret(x, "int8")
    signed = intrinsic("x86.avx2.psign.b", weights, x)
    pairs = intrinsic("x86.avx2.pmadd.ub.sw", intrinsic("x86.avx2.psign.b", x, x), signed, dtype="int16x16")
    return sums + intrinsic("x86.avx2.pmadd.wd", pairs, constant(1, "int16", 16), dtype="int32x8")


def _dot_sdot(sums: Value, x: Value, weights: Value) -> Value:
    return intrinsic("aarch64.neon.sdot", sums, weights, reinterpret(x, "int8"))


def _dot_widening(pairwise: str, sums: Value, x: Value, weights: Value) -> Value:
    """Two products of ±127 fit in 16 bits, so this is a multiply, a multiply-add and one pairwise widening add."""
    pairs, weights = once(reinterpret(x, "int16")), once(weights)
    first, second = (
        convert(reinterpret(shuffle([pairs], [half] * 4), "int8"), "int16")
        * convert(shuffle([weights], range(8 * half, 8 * half + 8)), "int16")
        for half in (0, 1)
    )
    return sums + intrinsic(pairwise, first + second, dtype="int32x4")


@dataclass(frozen=True)
class Isa:
    features: tuple[str, ...]  # LLVM's
    lanes: int
    dot: Callable[[Value, Value, Value], Value]
    float_sums: int  # how many vectors of sums fit in registers, beside the operands
    integer_sums: int
    bias: int = 0  # added to each activation, where `dot` takes them unsigned
    by_lane: bool = False  # whether a multiply can take one lane of a register, so that one load serves four steps
    pairs_apart: bool = False  # whether `dot` wants every unit's first two weights before any unit's last two
    nan_minimum: bool = False  # whether one instruction gives a minimum that keeps NaN


_AVX2 = ("+avx2", "+fma", "+f16c")
_AVX512 = (*_AVX2, "+avx512f", "+avx512bw", "+avx512dq", "+avx512vl", "+avx512vnni")
_neon = partial(Isa, lanes=4, by_lane=True, nan_minimum=True)
ISAS = {
    "avx512-vnni": Isa(_AVX512, 16, partial(_dot_vnni, "512"), float_sums=25, integer_sums=25, bias=128),
    "avx-vnni": Isa((*_AVX2, "+avxvnni"), 8, partial(_dot_vnni, "256"), float_sums=12, integer_sums=12, bias=128),
    "avx2": Isa(_AVX2, 8, _dot_avx2, float_sums=12, integer_sums=8),
    "neon-dot": _neon(("+neon", "+dotprod"), dot=_dot_sdot, float_sums=16, integer_sums=16),
    "neon": _neon(
        ("+neon",), dot=partial(_dot_widening, "aarch64.neon.saddlp"), float_sums=16, integer_sums=12, pairs_apart=True
    ),
    "armv7-neon": _neon(
        ("+neon", "+vfp4"),
        dot=partial(_dot_widening, "arm.neon.vpaddls"),
        float_sums=8,
        integer_sums=4,
        pairs_apart=True,
    ),
}
