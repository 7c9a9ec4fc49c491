"""The integer dot products of x86-64, on 128 to 512 bits."""

from collections.abc import Sequence
from typing import ClassVar

from deploykit.machines.cores import Op
from deploykit.machines.isa.dots import Dot, EvenColumnsFirst, ScalingDot, Tir, Value


def _add_byte_pairs(tir: Tir, unsigned: Value, signed: Value) -> Value:
    """`vpmaddubsw`: the sums of adjacent products, in 16 bits. It saturates."""
    count = tir.lanes_of(signed) // 2
    name = {8: "x86.ssse3.pmadd.ub.sw.128", 16: "x86.avx2.pmadd.ub.sw", 32: "x86.avx512.pmaddubs.w.512"}[count]
    return tir.intrinsic(name, unsigned, signed, dtype=f"int16x{count}")


def _add_halfword_pairs(tir: Tir, a: Value, b: Value) -> Value:
    """`vpmaddwd`: the sums of adjacent products, in 32 bits."""
    count = tir.lanes_of(a) // 2
    name = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[count]
    return tir.intrinsic(name, a, tir.like(a, b), dtype=f"int32x{count}")


def _add_byte_fours(tir: Tir, total: Value, unsigned: Value, signed: Value) -> Value:
    """`vpdpbusd`, which needs VNNI."""
    return tir.intrinsic(f"x86.avx512.vpdpbusd.{8 * tir.lanes_of(signed)}", total, unsigned, signed)


def look_up(tir: Tir, table: Sequence[Value], places: Value) -> Value:
    """On 512 bits. `vpermi2d` picks from two vectors, and the places' higher bits pick among its results."""
    if len(table) <= 2:
        return tir.intrinsic("x86.avx512.vpermi2var.d.512", table[0], places, table[-1])
    half = 1 << (len(table) - 1).bit_length() - 1
    is_low = tir.equal(places & 16 * half, tir.like(places, 0))
    return tir.select(is_low, look_up(tir, table[:half], places), look_up(tir, table[half:], places))


class VnniDot(Dot):
    unsigned_weights = True

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [_add_byte_fours(tir, sums[0], weights, tir.reinterpret(x, "int8"))]


class BytesDot(Dot):
    """For any levels. With |x| as the unsigned operand, no pair of products can saturate.

    Where x is negative the weight's bits are inverted, which gives `-w - 1`. Negating it would take `vpsignb`, and that
    competes with the multiplies for their ports.
    """

    mix: ClassVar = {Op.LOGIC: 2, Op.PRODUCT: 2}
    activation_bytes = 2

    def store_activations(self, tir: Tir, levels: Value) -> Value:
        """For each step, four magnitudes and then four masks of the signs."""
        levels = tir.once(tir.convert(levels, "int8"))
        signs = tir.once(levels >> tir.like(levels, 7))
        words = [tir.reinterpret(each, "int32") for each in ((levels ^ signs) - signs, signs)]
        return tir.shuffle(words, [0, 4, 1, 5, 2, 6, 3, 7])

    def activations(self, tir: Tir, words: Value, lanes: int) -> Value:
        return [tir.reinterpret(tir.splat(word, lanes), "int8") for word in tir.split(words, 1)]

    def excess(self, tir: Tir, levels: Value) -> Value:
        return tir.minimum(levels, tir.like(levels, 0))

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        magnitudes, signs = x
        return [sums[0] + _add_halfword_pairs(tir, _add_byte_pairs(tir, magnitudes, weights ^ signs), 1)]


class SignsDot(Dot):
    """For any levels, with nothing to correct: each weight takes its activation's sign."""

    mix: ClassVar = {Op.LOGIC: 2, Op.PRODUCT: 3}  # `vpsignb` takes the multiplies' ports

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        x = tir.once(tir.reinterpret(x, "int8"))
        zero = tir.like(x, 0)
        if tir.lanes_of(x) == 32:
            signed = tir.intrinsic("x86.avx2.psign.b", weights, x)
        else:
            signed = tir.select(x < zero, zero - weights, weights)
        return [sums[0] + _add_halfword_pairs(tir, _add_byte_pairs(tir, tir.maximum(x, zero - x), signed), 1)]


class OffsetDot(Dot):
    """The activations are the unsigned operand. A pair's sum saturates, unless the weights lie from -64 to 64."""

    mix: ClassVar = {Op.LOGIC: 1, Op.PRODUCT: 2}
    activation_offset = 128

    def store_activations(self, tir: Tir, levels: Value) -> Value:
        return tir.convert(levels + self.activation_offset, "int8")

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [sums[0] + _add_halfword_pairs(tir, _add_byte_pairs(tir, tir.reinterpret(x, "int8"), weights), 1)]


class OffsetVnniDot(OffsetDot):
    """For any weights."""

    mix: ClassVar = {Op.DOT: 1}

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [_add_byte_fours(tir, sums[0], tir.reinterpret(x, "int8"), weights)]


class PairsDot(Dot):
    """For int16 activations. The weights are widened as they are loaded."""

    mix: ClassVar = {Op.PRODUCT: 1, Op.LOGIC: 1}
    unpacking: ClassVar = {Op.SHUFFLE: 1}
    depth, activation_bytes = 2, 2

    def weights(self, tir: Tir, loaded: Value) -> Value:
        return tir.convert(loaded, "int16")

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [sums[0] + _add_halfword_pairs(tir, weights, tir.reinterpret(x, "int16"))]


class ShortBytesDot(EvenColumnsFirst, ScalingDot):
    """One multiply and one addition for each step."""

    mix: ClassVar = {Op.PRODUCT: 1, Op.LOGIC: 1}
    finishing: ClassVar = {Op.PRODUCT: 1}
    unsigned_weights = True

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [sums[0] + _add_byte_pairs(tir, weights, tir.reinterpret(x, "int8"))]

    def finish(self, tir: Tir, sums: list[Value]) -> Value:
        return _add_halfword_pairs(tir, sums[0], 1)

    def finish_scaled(self, tir: Tir, sums: list[Value], factors: Value) -> Value:
        return _add_halfword_pairs(tir, sums[0], *self.start(tir, factors, tir.lanes_of(sums[0]) // 2))

    def finish_times(self, tir: Tir, sums: list[Value], factors: Value) -> Value:
        halves = tir.reinterpret(factors, "int16")
        return _add_halfword_pairs(
            tir, sums[0], tir.shuffle([halves], [lane & ~1 for lane in range(tir.lanes_of(halves))])
        )
