"""Integer dot products: how an instruction set multiplies int8 weights by one row of activations.

A kernel goes along a matrix's depth in steps. In each step it multiplies the same `depth` activations by the weights
of `lanes` output units, and adds the products to those units' sums. The sums are exact, and so the same on every
instruction set.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from deploykit.machines.cores import Mix, Op

# The module `compiler.kernels.tir`. It is passed in, so that reading a target file does not load TVM.
Tir = Any
Value = Any  # a TIR expression


@dataclass(frozen=True, kw_only=True)
class Dot(ABC):
    """The defaults suit an instruction that adds four int8 products to each int32 lane."""

    sums: int  # how many vectors of sums fit in registers, beside the operands
    # Rows and vectors. Where unpacking a weight is costly, more rows share it if they take part of a panel at a time.
    tall_tile: tuple[int, int] | None = None

    depth: ClassVar[int] = 4  # it divides 16
    unrolled_steps: ClassVar[int | None] = None  # where the instruction set's own number does not suit
    loads: ClassVar[int] = 1  # of a step's weights, where taking one apart would be slower
    in_flight: ClassVar[int | None] = None  # likewise, for `Isa.sums_in_flight`
    activation_bytes: ClassVar[int] = 1  # what `store_activations` takes for each: 1, 2 or, in fixed point, 4
    unsigned_weights: ClassVar[bool] = False  # the format then adds 128 to each, and corrects the sums
    activation_offset: ClassVar[int] = 0  # that `store_activations` adds. Only the sparse formats correct for it
    most_depth: ClassVar[int] = 1 << 30  # of the products that it may add between `start` and `finish`

    # The instructions of `multiply`, of `weights` and of `finish`, by which a core prices them.
    mix: ClassVar[Mix] = {Op.DOT: 1}
    unpacking: ClassVar[Mix] = {}
    finishing: ClassVar[Mix] = {}

    def order_weights(self, weights: np.ndarray) -> np.ndarray:
        """One step's int8 `[..., lanes, depth]`, as the int8 `[..., lanes * depth]` that the kernel loads."""
        return weights.reshape(*weights.shape[:-2], -1)

    def store_activations(self, tir: Tir, levels: Value) -> Value:
        """Sixteen int32 levels, as they are kept in memory."""
        return tir.convert(levels, f"int{8 * self.activation_bytes}")

    def activations(self, tir: Tir, words: Value, lanes: int) -> Value:
        """The operand that all units share, from the int32 words that hold one step's activations, or one int16."""
        return tir.splat(words, lanes)

    def weights(self, tir: Tir, loaded: Value) -> Value:
        """The operand that all rows share."""
        return loaded

    def excess(self, tir: Tir, levels: Value) -> Value | None:
        """What `multiply` adds for each activation besides its product, whatever the weight."""
        return None

    @property
    def needs_correction(self) -> bool:
        """Whether its sums hold a term for every activation of the row."""
        return self.unsigned_weights or type(self).excess is not Dot.excess

    def start(self, tir: Tir, first: Value, lanes: int) -> list[Value]:
        """The accumulators of one vector of units, when each unit's sum is the int32 `first`."""
        return [tir.splat(first, lanes)]

    @abstractmethod
    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        """The accumulators after one more step."""

    def finish(self, tir: Tir, sums: list[Value]) -> Value:
        """Each unit's sum, as a vector of int32."""
        return sums[0]

    def finish_times(self, tir: Tir, sums: list[Value], factors: Value) -> Value:
        """The same, times an int32 factor from 0 to 127 for each unit."""
        return self.finish(tir, sums) * factors


class ColumnsDot(Dot):
    """A step's weights lie column by column, and each column is multiplied by one activation."""

    loads = Dot.depth

    def order_weights(self, weights: np.ndarray) -> np.ndarray:
        return super().order_weights(weights.swapaxes(-1, -2))

    def activations(self, tir: Tir, words: Value, lanes: int) -> Value:
        bits = 8 * self.activation_bytes
        levels = (word >> shift for word in tir.split(words, 1) for shift in range(0, 32, bits))
        return [tir.once(tir.splat(tir.convert(level, f"int{bits}"), lanes)) for level in levels]

    def weights(self, tir: Tir, loaded: Value) -> Value:
        return tir.split(loaded, tir.lanes_of(loaded) // self.depth)

    def products(self, tir: Tir, x: Value, weights: Value) -> list[Value]:
        wider = f"int{16 * self.activation_bytes}"
        return [tir.convert(a, wider) * tir.convert(b, wider) for a, b in zip(weights, x, strict=True)]


class PlainDot(ColumnsDot):
    """A multiply and an add for each weight, which any core has. int16 activations cost nothing more."""

    mix: ClassVar = {Op.PRODUCT: 4}
    unpacking: ClassVar = {Op.SHIFT: 2}
    activation_bytes = 2

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [sum(self.products(tir, x, weights), sums[0])]


class ScalarDot(Dot):
    """For a core without vectors. A step is one column, so that only one activation takes a register."""

    mix: ClassVar = {Op.MULTIPLY: 1, Op.INTEGER: 1}
    depth, activation_bytes = 1, 2

    def activations(self, tir: Tir, words: Value, lanes: int) -> Value:
        return tir.convert(words, "int32")

    def multiply(self, tir: Tir, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [sums[0] + tir.convert(weights, "int32") * x]


class UnsignedDot(ScalarDot):
    """For a core that loads an unsigned byte faster than a signed one."""

    unsigned_weights = True

    def weights(self, tir: Tir, loaded: Value) -> Value:
        return tir.reinterpret(loaded, "uint8")


class SparseDots(NamedTuple):
    """For sums that skip activations, where an instruction set's usual dot products need a correction."""

    dot: Dot
    wide_dot: Dot
    for_seven_bits: Dot  # for weights from -64 to 64
    # Gives the int32 at each of a vector's places in a table of vectors, where that is faster than a load for each.
    look_up: Callable[[Tir, Sequence[Value], Value], Value] | None = None


class LaneDot(Dot):
    """It can take a step's activations from one lane of a register, which then holds those of four steps."""

    most_unrolled: ClassVar[int]  # steps times vectors, up to which a single row gains from a panel with no loop

    @abstractmethod
    def multiply_lane(self, tir: Tir, total: Value, words: Value, lane: int, weights: Value) -> Value: ...


class ShortDot(Dot):
    """Adds in 16 bits, and widens only in `finish`. Each unit has two sums: of its even and of its odd columns.

    The additions may wrap on the way. The format proves that each true sum fits.
    """

    def start(self, tir: Tir, first: Value, lanes: int) -> list[Value]:
        """`first` holds the two int16."""
        return [tir.reinterpret(tir.splat(first, lanes), "int16")]


class EvenColumnsFirst(ShortDot):
    """For instructions that add adjacent products: a step's columns lie in the order 0, 2, 1, 3."""

    def order_weights(self, weights: np.ndarray) -> np.ndarray:
        return super().order_weights(weights[..., [0, 2, 1, 3]])

    def store_activations(self, tir: Tir, levels: Value) -> Value:
        order = [first + column for first in range(0, 16, 4) for column in (0, 2, 1, 3)]
        return tir.shuffle([tir.convert(levels, "int8")], order)


class ScalingDot(ShortDot):
    """It widens its sums by a multiplication, which can take any factor."""

    @abstractmethod
    def finish_scaled(self, tir: Tir, sums: list[Value], factors: Value) -> Value:
        """`finish`, where the int32 `factors` holds an int16 for the even columns' sums, and one for the odd."""
