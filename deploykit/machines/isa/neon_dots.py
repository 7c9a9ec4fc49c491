"""The integer dot products of NEON."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deploykit.machines.isa.dots import Dot, ShortDot, Tir, Value


class Names(NamedTuple):
    """Of LLVM's intrinsics."""

    multiply_long: str
    add_pairs_long: str


AARCH64_NAMES = Names("aarch64.neon.smull", "aarch64.neon.saddlp")
AARCH32_NAMES = Names("arm.neon.vmulls", "arm.neon.vpaddls")


class SignedDot(Dot):
    """`sdot`."""

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [tir.intrinsic("aarch64.neon.sdot", sums[0], weights, tir.reinterpret(x, "int8"))]


@dataclass(frozen=True, kw_only=True)
class WideningDot(Dot):
    """Two products of ±127 fit in 16 bits, so a step is a multiply, a multiply-add and one pairwise widening add."""

    names: Names = AARCH64_NAMES

    def order_weights(self, weights: np.ndarray) -> np.ndarray:
        """Every unit's first two weights come before any unit's last two."""
        return np.concatenate([Dot.order_weights(self, half) for half in np.split(weights, 2, -1)], -1)

    def activations(self, tir: Tir, words: Value, lanes: int) -> Value:
        pairs = tir.once(tir.reinterpret(words, "int16"))
        return [tir.once(tir.reinterpret(tir.shuffle([pairs], [half] * lanes), "int8")) for half in (0, 1)]

    def weights(self, tir: Tir, loaded: Value) -> Value:
        return tir.split(loaded, 8)

    def products(self, tir: Tir, x: Value, weights: Value) -> list[Value]:
        halves = zip(weights, x, strict=True)
        return [tir.intrinsic(self.names.multiply_long, *half, dtype="int16x8") for half in halves]

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        first, second = self.products(tir, x, weights)
        return [sums[0] + tir.intrinsic(self.names.add_pairs_long, first + second, dtype="int32x4")]


class ShortWideningDot(ShortDot, WideningDot):
    """Two multiply-adds a step, and nothing else."""

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        first, second = self.products(tir, x, weights)
        return [sums[0] + first + second]

    def finish(self, tir: Tir, sums: list[Value]) -> Value:
        return tir.intrinsic(self.names.add_pairs_long, sums[0], dtype="int32x4")


@dataclass(frozen=True, kw_only=True)
class HalfwordsDot(Dot):
    """For int16 activations: a widening multiply-add by one lane, for each column."""

    names: Names = AARCH64_NAMES
    activation_bytes = 2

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
            total = total + tir.intrinsic(self.names.multiply_long, *column, dtype="int32x4")
        return [total]
