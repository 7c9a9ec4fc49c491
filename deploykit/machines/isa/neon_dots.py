"""The integer dot products of NEON."""

import numpy as np

from deploykit.machines.isa.dots import Dot, ShortDot, Tir, Value


class SignedDot(Dot):
    """`sdot`."""

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [tir.intrinsic("aarch64.neon.sdot", sums[0], weights, tir.reinterpret(x, "int8"))]


class WideningDot(Dot):
    """Two products of ±127 fit in 16 bits: a multiply, a multiply-add, and then one pairwise widening add.

    A multiply takes eight bytes: one pair of columns for each of four units. Nothing is broadcast. Each unit starts on
    another pair, and the register of activations is rotated until every unit has met every pair.
    """

    depth, unrolled_steps, multiply_long = 16, 1, "aarch64.neon.smull"

    def order_weights(self, weights: np.ndarray) -> np.ndarray:
        rotation, half, unit, column = np.indices((4, self.depth // 8, 4, 2)).reshape(4, -1)
        return weights[..., unit, (2 * (rotation + 4 * half + unit) + column) % self.depth]

    def activations(self, tir: Tir, words: Value, lanes: int) -> Value:
        levels = tir.once(tir.reinterpret(words, "int8"))
        rotated = (tir.shuffle([levels], np.roll(range(self.depth), -2 * pairs).tolist()) for pairs in range(4))
        return [half for each in rotated for half in tir.split(each, 8)]

    def weights(self, tir: Tir, loaded: Value) -> Value:
        return [half for vector in tir.split(loaded, 16) for half in tir.split(vector, 8)]

    def products(self, tir: Tir, x: Value, weights: Value) -> list[Value]:
        return [tir.intrinsic(self.multiply_long, *half, dtype="int16x8") for half in zip(weights, x, strict=True)]

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        (total,), products = sums, self.products(tir, x, weights)
        for first, second in zip(products[::2], products[1::2], strict=True):
            total = self.add_pairs(tir, total, first + second)
        return [total]

    def add_pairs(self, tir: Tir, total: Value, shorts: Value) -> Value:
        return total + tir.intrinsic("aarch64.neon.saddlp", shorts, dtype="int32x4")


class ShortWideningDot(ShortDot, WideningDot):
    """Multiply-adds, and nothing else."""

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [sum(self.products(tir, x, weights), sums[0])]

    def finish(self, tir: Tir, sums: list[Value]) -> Value:
        return self.add_pairs(tir, tir.constant(0, "int32", 4), sums[0])


class HalfwordsDot(Dot):
    """For int16 activations: a widening multiply-add by one lane, for each column."""

    activation_bytes, multiply_long = 2, WideningDot.multiply_long

    def order_weights(self, weights: np.ndarray) -> np.ndarray:
        return super().order_weights(weights.swapaxes(-1, -2))

    def activations(self, tir: Tir, words: Value, lanes: int) -> Value:
        levels = tir.once(tir.reinterpret(words, "int16"))
        return [tir.shuffle([levels], [column] * lanes) for column in range(self.depth)]

    def weights(self, tir: Tir, loaded: Value) -> Value:
        return [column for half in tir.split(loaded, 8) for column in tir.split(tir.convert(half, "int16"), 4)]

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        (total,) = sums
        for column in zip(weights, x, strict=True):
            total = total + tir.intrinsic(self.multiply_long, *column, dtype="int32x4")
        return [total]


class Armv7WideningDot(WideningDot):
    """With half as many registers, it rotates half of one."""

    depth, unrolled_steps, multiply_long = 8, 2, "arm.neon.vmulls"

    def add_pairs(self, tir: Tir, total: Value, shorts: Value) -> Value:
        return tir.intrinsic("arm.neon.vpadals", total, shorts)


class Armv7ShortWideningDot(ShortWideningDot, Armv7WideningDot):
    def finish(self, tir: Tir, sums: list[Value]) -> Value:
        return tir.intrinsic("arm.neon.vpaddls", sums[0], dtype="int32x4")


class Armv7HalfwordsDot(HalfwordsDot):
    multiply_long = Armv7WideningDot.multiply_long
