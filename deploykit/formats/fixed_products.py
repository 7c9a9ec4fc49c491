"""An integer format's arithmetic on a core with no FPU. Its packing and its inner loop stay as they are.

A row's scale is a power of two, so finding it takes no division and undoing it no multiply. Such a core multiplies
16 bits as fast as 8, so a row gets as many bits as its sums can hold, up to 15, whatever the format is called.
"""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from deploykit.formats.base import PointerLike, Row
from deploykit.formats.fixed_point import (
    FACTOR_BITS,
    FLOAT_BIAS,
    FRACTION_BITS,
    INFINITY_BITS,
    MAGNITUDE,
    MOST_BITS,
    NAN_EXPONENT,
    SHORT_BITS,
    FixedArithmetic,
    FixedPoint,
    constant_words,
)
from deploykit.formats.integers import LOUDEST_PEAK, IntegerFormat
from deploykit.formats.matrix import Matrix
from deploykit.machines.cores import Core, Mix, Op
from deploykit.machines.isa.dots import Tir, Value

_SUM_SLACK = 7  # products mostly cancel, and few of their factors are near their peaks
_ACTIVATION_BITS = 16  # that are multiplied by the column's scale
# Adding two floats' bits multiplies them, and falls short by less than this (Mitchell's approximation).
_MITCHELL_ERROR = int(0.18 * (1 << FRACTION_BITS))


class FixedPointProducts(IntegerFormat):
    """Goes before a format among a class's bases. Totals and results are `FixedArithmetic`'s words."""

    result_type = "int64"

    @property
    def level_bits(self) -> int:
        return min(int(math.log2(2**31 / (self.largest_weight * self.layout.block_depth + 1))), 15)

    @property
    def row_mix(self) -> Mix:
        layout = self.layout
        return {Op.INTEGER: 50 * layout.fresh_depth + layout.panels * layout.vectors * (60 + 30 * layout.blocks)}

    def latency(self, core: Core) -> float:
        return 0

    def unit_constants(self, matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
        bias, scale = super().unit_constants(matrix)
        return constant_words(bias).view(np.float32), constant_words(scale, SHORT_BITS).view(np.float32)

    def begin(self, tir: Tir, header: PointerLike) -> None:
        super().begin(tir, header)
        self.fixed = FixedArithmetic(tir, self.isa)

    # Quantizing a row

    def _factors(self, row: Row, block: Value, column: Value, count: int) -> list[Value]:
        """The bits of `count` activations and of their columns' scales, and then zeros up to a whole vector."""
        places = (row.source + column, self.header + 4 * (block * self.layout.block_depth + column))
        return [self.tir.once(self.tir.padded(place.read(count, "int32"), self.isa.lanes)) for place in places]

    def measure(self, row: Row, block: Value) -> None:
        """The row's scale is the exponent of one level."""
        tir, lanes = self.tir, self.isa.lanes
        largest, peaks = (tir.Variable(tir.constant(0, "int32", lanes)) for _ in range(2))
        for chunk, count in tir.pieces(self.layout.block_depth, lanes):
            x, scales = self._factors(row, block, chunk * lanes, count)
            largest.value = tir.maximum(largest.value, x & MAGNITUDE)
            peaks.value = tir.maximum(peaks.value, ((x & MAGNITUDE) >> 2) + (scales >> 2))
        size, peak = (
            tir.shuffle([tir.once(tir.across_lanes(tir.maximum, each.value))], [0]) for each in (largest, peaks)
        )
        above_peak = (peak + (_MITCHELL_ERROR >> 2) >> FRACTION_BITS - 2) - (2 * FLOAT_BIAS - 1)
        exponent = tir.maximum(above_peak, tir.like(peak, int(math.log2(self.least_peak)))) - self.level_bits
        self._scale(row).write(self.fixed.choose(size > INFINITY_BITS, NAN_EXPONENT, exponent))

    def prepare(self, row: Row, block: Value) -> None:
        tir, fixed, lanes, depth = self.tir, self.fixed, self.isa.lanes, self.layout.block_depth
        exponent = tir.once(self._scale(row).read(1, "int32"))
        # Of the product of two significands whose exponents' fields are 0, less the bit that it is rounded by.
        most_shift = tir.once(tir.splat(exponent + (2 * FLOAT_BIAS + _ACTIVATION_BITS + SHORT_BITS - 3), lanes))
        if (padding := self.steps * self.dot.depth - depth) > 0:
            self.store_levels(row, depth, tir.once(tir.constant(0, "int32", padding)))
        for run, run_depth in tir.pieces(depth, self.run_depth):
            excess = tir.Variable(tir.constant(0, "int32", lanes))
            for chunk, count in tir.pieces(run_depth, lanes):
                column = run * self.run_depth + chunk * lanes
                x, scales = self._factors(row, block, column, count)
                product = fixed.leading_bits(x, _ACTIVATION_BITS) * fixed.leading_bits(scales, SHORT_BITS)
                shift = most_shift - ((x & MAGNITUDE) >> FRACTION_BITS) - (scales >> FRACTION_BITS)
                self.store_levels(row, column, levels := fixed.signed(fixed.shifted_down(product, shift) + 1 >> 1, x))
                if (more := self.excess(levels)) is not None:
                    excess.value += more
            if more is not None:
                self._first_sum(row, run).write(0 - tir.fold(tir.add, excess.value, 1))
        self._corrects = more is not None
        loudest = tir.like(exponent, int(math.log2(LOUDEST_PEAK)) - self.level_bits)
        self._scale(row).write(fixed.choose(exponent < NAN_EXPONENT, tir.minimum(exponent, loudest), exponent))

    # Multiplying

    @property
    def _sum_bits(self) -> int:
        """Of one block."""
        return math.ceil(math.log2(self.largest_weight * self.layout.block_depth + 1)) + self.level_bits

    @property
    def _block_bits(self) -> int:
        """That are kept of each, so that all blocks' sums fit together."""
        return min(self._sum_bits, MOST_BITS - (self.layout.blocks - 1).bit_length())

    def no_total(self) -> Value:
        return IntegerFormat.no_total(self)

    def rescale(self, row: Row, total: Value, earlier: Value | None = None) -> Value:
        tir, fixed = self.tir, self.fixed
        exponent = tir.splat(self._scale(row).read(1, "int32"), self.layout.lanes)
        own = fixed.narrowed(
            FixedPoint(total, exponent, self._sum_bits, _SUM_SLACK, tir.like(total, 0)), self._block_bits
        )
        return fixed.to_word(own if earlier is None else fixed.add(fixed.from_word(earlier, own.bits, 0), own))

    def result(self, panel: PointerLike, vector: int, total: Value, bias: Value) -> Value:
        fixed, bits = self.fixed, self._block_bits + (self.layout.blocks - 1).bit_length()
        scale, bias = (self.tir.reinterpret(each, "int32") for each in (self.field(panel, "scale", vector), bias))
        product = fixed.scale(fixed.from_word(total, bits, _SUM_SLACK), fixed.from_constant(scale, SHORT_BITS))
        return fixed.to_word(fixed.add(product, fixed.from_constant(bias, FACTOR_BITS)))


def number_of(fixed: FixedArithmetic, result: Value) -> FixedPoint:
    """From the word that `FixedPointProducts.result` gave. Infinite activations have saturated by then."""
    return replace(fixed.from_word(result, MOST_BITS, _SUM_SLACK + 2), finite=True)


@cache
def in_fixed_point(format: type[IntegerFormat]) -> type[IntegerFormat]:
    return type(format.__name__, (FixedPointProducts, format), {})
