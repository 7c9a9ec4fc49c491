"""float16 weights on a core for which LLVM has no good conversion."""

from collections.abc import Callable
from dataclasses import dataclass, field

from deploykit.machines.cores import Mix, Op
from deploykit.machines.isa.dots import Tir, Value


@dataclass(frozen=True)
class Widening:
    """Of finite float16 to float32."""

    convert: Callable[[Tir, Value], Value]
    mix: Mix = field(hash=False)


def _by_bits(tir: Tir, halves: Value) -> Value:
    """Exact for every finite float16. No step takes a denormal float32, which would be slow on many processors."""
    bits = tir.once(tir.convert(tir.reinterpret(halves, "int16"), "int32") << 13)
    as_normal = tir.once(tir.reinterpret((bits & 0x0FFFE000) + (112 << 23), "float32"))
    # A denormal float16 has no leading 1. For a normal one, the second value is the larger.
    magnitude = tir.minimum(as_normal, as_normal + as_normal - 2.0**-14)
    return tir.reinterpret(tir.reinterpret(magnitude, "int32") | (bits & -(2**31)), "float32")


def _by_scaling(tir: Tir, halves: Value) -> Value:
    """For an FPU that neither flushes denormals nor slows down on them."""
    bits = tir.convert(tir.reinterpret(halves, "int16"), "int32") << 13
    return tir.reinterpret(bits & ~0x70000000, "float32") * 2.0**112


def _by_neon(tir: Tir, halves: Value) -> Value:
    return tir.intrinsic("arm.neon.vcvthf2fp", tir.reinterpret(halves, "int16"), dtype="float32x4")


widen_halves = Widening(_by_bits, {Op.LOGIC: 6, Op.FLOAT_ADD: 3})
widen_halves_by_scaling = Widening(_by_scaling, {Op.LOGIC: 2, Op.FLOAT_MULTIPLY: 1})
widen_halves_in_neon = Widening(_by_neon, {Op.CONVERT: 1})  # on ARMv7, LLVM would convert lane by lane
