"""int8 products that are added in 16 bits, for instruction sets on which widening each product is the cost.

Columns go in runs of 32. In a run, the 16 even columns have one 16-bit sum, and the 16 odd ones another. Two bounds
keep those sums exact, for any weights and any input:

- A sum is at most the norm of its weights times the norm of its activations (Cauchy and Schwarz). The weights' largest
  norm is found as they are packed, and each row of activations is scaled so that the product stays under 2^15.
- An instruction may first add the products of columns k and k + 2, with weights of up to 255, and saturate. So the sum
  of each such pair of activations is kept within 128.

An instruction set with a real dot product scales the activations in the same way, and so gets the same sums.
"""

import math
from typing import Any

import numpy as np

from deploykit.formats.base import Row
from deploykit.formats.int8 import Int8Weights
from deploykit.formats.matrix import Matrix, PanelLayout
from deploykit.formats.registry import weight_format
from deploykit.formats.stored import Positions
from deploykit.machines import Isa
from deploykit.machines.cores import Core, Mix, Op, mixed
from deploykit.machines.isa.dots import ShortDot, Tir, Value
from deploykit.symbolic.dims import round_up

RUN_DEPTH = 32
LARGEST_SUM, TOP_LEVEL = 2**15 - 1, 127
# Rounding moves each of 16 activations by up to a half, and their norm by up to 2. The rest covers float32's error.
ROUNDING_NORM = 2.01


def _norms(rows: np.ndarray) -> np.ndarray:
    """Along the last axis: for each element, the norm of those that share a sum with it."""
    depth = rows.shape[-1]
    padded = np.pad(np.float64(rows), [*[(0, 0)] * (rows.ndim - 1), (0, -depth % RUN_DEPTH)])
    runs = padded.reshape(*rows.shape[:-1], -1, RUN_DEPTH // 2, 2)
    norms = np.broadcast_to(np.linalg.norm(runs, axis=-2, keepdims=True), runs.shape)
    return norms.reshape(padded.shape)[..., :depth]


def _plus_next_but_one(tir: Tir, x: Value) -> Value:
    """Of each four lanes, the first and the third get the sum of those two, and the others likewise."""
    return x + tir.shuffle([x], [lane ^ 2 for lane in range(tir.lanes_of(x))])


class ShortSums(Int8Weights):
    """The weights' side of the bounds, and the pieces from which a format finds the activations' side."""

    for_tables = False
    least_peak = 2.0**-48  # the squares that vanish beside this one's are too small to matter

    @classmethod
    def least_steps(cls, values: np.ndarray, positions: Positions) -> np.ndarray:
        """Weights and activations get equal shares of the bound."""
        elements = np.append(values, np.float32(0))  # holes land on the last
        steps = super().least_steps(elements, positions)
        for matrix in positions:
            steps[matrix] = np.maximum(steps[matrix], _norms(elements[matrix]) / math.sqrt(LARGEST_SUM))
        return steps[:-1].reshape(values.shape)

    @classmethod
    def bounds(cls, rows: np.ndarray) -> np.ndarray:
        """For each element of `[rows, depth]`: the largest of itself, its pair's sum and its sum's weighted norm."""
        padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)])
        pairs = padded + padded[:, np.arange(padded.shape[1]) ^ 2]
        weighted = _norms(rows) * (TOP_LEVEL / (math.sqrt(LARGEST_SUM) - ROUNDING_NORM))
        return np.abs([rows, pairs[:, : rows.shape[1]], weighted]).max(axis=0).astype(np.float32)

    @classmethod
    def row_peaks(cls, rows: np.ndarray) -> np.ndarray:
        return super().row_peaks(cls.bounds(rows))

    def __init__(self, layout: PanelLayout, isa: Isa, *arithmetic: Any) -> None:
        super().__init__(layout, isa, *arithmetic)
        if isinstance(self.dot, ShortDot):
            self.unrolled_steps = self.run_steps
        self._bound_offset = 4 * layout.blocks * layout.block_depth
        self.header_bytes = round_up(self._bound_offset + 4, 64)

    @property
    def row_mix(self) -> Mix:
        norms = {Op.SHUFFLE: 1.5, Op.FLOAT_ADD: 2, Op.LOGIC: 2, Op.FMA: 1}
        root = {Op.SHUFFLE: 4, Op.LOGIC: 6, Op.FLOAT_MULTIPLY: 2, Op.FLOAT_DIVIDE: 1}
        inputs = round_up(self.layout.fresh_depth, RUN_DEPTH) / self.layout.lanes
        return mixed((super().row_mix, 1), (norms, inputs), (root, self.layout.unit_blocks))

    def latency(self, core: Core) -> float:
        return 1.4 * super().latency(core)

    def pack_header(self, matrix: Matrix) -> bytes:
        """Behind the columns' scales: what the activations' norm is multiplied by, to count as their peak."""
        assert matrix.weight.levels is not None
        blocks = self.by_step(matrix.take(matrix.weight.levels), 1, self.layout.block_depth)
        allowed = LARGEST_SUM / max(_norms(blocks).max(), 1) - ROUNDING_NORM
        columns = super().pack_header(matrix).ljust(self._bound_offset, b"\0")
        return columns + np.float32(TOP_LEVEL / allowed).tobytes()

    def extremes(self, x: Value, lanes: int) -> tuple[Value, Value]:
        """The bits of a run's largest activations, and of its pairs' largest sums. Each lane keeps its parity."""
        tir = self.tir
        peaks, pairs = (tir.fold(tir.maximum, self.magnitude_bits(v), lanes) for v in (x, _plus_next_but_one(tir, x)))
        return peaks, pairs

    def with_pairs(self, peaks: Value, pairs: Value) -> Value:
        """Opposite infinities add up to NaN, which only a NaN among the activations should give."""
        tir = self.tir
        infinity = self.magnitude_bits(tir.constant(math.inf, "float32", tir.lanes_of(pairs)))
        return tir.maximum(peaks, tir.minimum(pairs, infinity))

    def squares(self, x: Value) -> Value:
        """The bits of a run's squared norms: even, odd, even, odd. Every instruction set adds them in one order."""
        tir = self.tir
        first, second = tir.split(x, RUN_DEPTH // 2)
        sums = tir.once(tir.fold(tir.add, tir.fused(first, first, second * second), 4))
        return tir.reinterpret(_plus_next_but_one(tir, sums), "int32")

    def with_norm(self, peak: Value, square: Value) -> Value:
        """The larger of a peak and a weighted norm, as bits. Where squares overflow, four peaks bound the norm."""
        tir = self.tir
        norms = tir.intrinsic("sqrt", tir.reinterpret(square, "float32")), tir.reinterpret(peak, "float32") * 4.0
        norm = tir.reinterpret(tir.minimum(*(tir.reinterpret(each, "int32") for each in norms)), "float32")
        weighted = norm * tir.splat((self.header + self._bound_offset).read(1, "float32"), tir.lanes_of(peak))
        return tir.maximum(peak, tir.reinterpret(weighted, "int32"))


@weight_format
class Int8Acc16(ShortSums):
    name = "int8acc16"

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        super().__init__(layout, isa, *((isa.short_dot, RUN_DEPTH) if isa.short_dot else (isa.dot,)))

    def peak_bits(self, row: Row, block: Value) -> Value:
        """The largest of any activation, any pair's sum, and any weighted norm."""
        tir, largest, lanes = self.tir, self.tir.maximum, self.isa.lanes
        peaks = tir.Variable(self.magnitude_bits(tir.constant(self.least_peak, "float32", lanes)))
        pairs = tir.Variable(peaks.value)
        # The end is worked out in a short vector, since moving its floats to scalar registers and back is slow.
        short = min(lanes, 4)
        squares = tir.Variable(tir.constant(0, "int32", max(short, 2)))
        for run, count in tir.pieces(self.layout.block_depth, RUN_DEPTH):
            x = self.scaled(row, block, run * RUN_DEPTH, count, RUN_DEPTH)
            for held, values in zip((peaks, pairs), self.extremes(x, lanes), strict=True):
                held.value = largest(held.value, values)
            squares.value = largest(squares.value, tir.shuffle([self.squares(x)], range(max(short, 2))))
        vectors = self.with_pairs(peaks.value, pairs.value), squares.value
        return self.with_norm(*(tir.once(tir.across_lanes(largest, tir.fold(largest, x, short))) for x in vectors))
