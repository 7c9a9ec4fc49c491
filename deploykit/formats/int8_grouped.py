"""`int8acc16` with a scale for each 16 activations that share a sum, in place of one for the whole row.

Each group then uses all the levels that its sum allows, however loud the row's other groups are. A group's scale is its
row's float scale times a whole factor, so a row's total is still one exact integer.

The factors cost nothing where the instruction that widens the sums also multiplies. Elsewhere each level is multiplied
by its factor as it is stored, and the arithmetic is that of `int8x15`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from deploykit.formats.base import PointerLike, Row
from deploykit.formats.int8 import Int8x15
from deploykit.formats.int8_acc16 import LARGEST_SUM, RUN_DEPTH, TOP_LEVEL, ShortSums
from deploykit.formats.integers import CHUNK, ROUNDER, ROUNDER_BITS, IntegerFormat
from deploykit.formats.matrix import Matrix, PanelLayout
from deploykit.formats.registry import weight_format
from deploykit.machines import Isa
from deploykit.machines.cores import Core, Mix, Op, mixed
from deploykit.machines.isa.dots import ScalingDot, Value
from deploykit.symbolic.dims import round_up

LARGEST_FACTOR = 127
DEEPEST = 2**31 // (2 * LARGEST_SUM * LARGEST_FACTOR) * RUN_DEPTH
_FOR_A_RUN = {Op.SHUFFLE: 7, Op.LOGIC: 12, Op.FLOAT_MULTIPLY: 3, Op.CONVERT: 2, Op.FLOAT_DIVIDE: 2, Op.VECTOR_STORE: 2}


@weight_format
class Int8Grouped(ShortSums, Int8x15):
    name, top_activation, peak = "int8grouped", TOP_LEVEL * LARGEST_FACTOR, ("int8", 1)
    RUN_DEPTH = RUN_DEPTH

    @classmethod
    def accepts(cls, matrix: Matrix) -> bool:
        return super().accepts(matrix) and matrix.positions.shape[-1] <= DEEPEST

    @classmethod
    def round_activations(cls, rows: np.ndarray) -> np.ndarray:
        depth, unit = rows.shape[1], cls.row_peaks(rows) / cls.top_activation
        runs = np.pad(cls.bounds(rows), [(0, 0), (0, -depth % RUN_DEPTH)]).reshape(len(rows), -1, RUN_DEPTH // 2, 2)
        bounds = np.broadcast_to(runs.max(axis=2, keepdims=True), runs.shape).reshape(len(rows), -1)[:, :depth]
        steps = np.ceil(bounds / unit / TOP_LEVEL).clip(1, LARGEST_FACTOR) * unit
        return np.rint(rows / steps) * steps

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        super().__init__(layout, replace(isa, wide_dot=isa.short_dot) if isinstance(isa.short_dot, ScalingDot) else isa)

    def on(self, faster: Isa) -> None:
        """A dot product of four columns would have to take each activation twice."""

    @property
    def row_mix(self) -> Mix:
        return mixed((super().row_mix, 1), (_FOR_A_RUN, self.runs * self.layout.unit_blocks))

    def latency(self, core: Core) -> float:
        return 1.25 * super().latency(core)

    def _bounds(self, row: Row, run: Value) -> PointerLike:
        """They wait where the run's levels will be."""
        return row.slot + run * (RUN_DEPTH * self.dot.activation_bytes)

    def _factors(self, row: Row, run: Value) -> PointerLike:
        """Behind levels of one byte."""
        return row.slot + (round_up(self.layout.block_depth, CHUNK) + 4 * run)

    def peak_bits(self, row: Row, block: Value) -> Value:
        tir = self.tir
        largest = tir.Variable(self.magnitude_bits(tir.constant(self.least_peak, "float32", 4)))
        least = tir.once(largest.value)
        for run, count in tir.pieces(self.layout.block_depth, RUN_DEPTH):
            x = self.scaled(row, block, run * RUN_DEPTH, count, RUN_DEPTH)
            peaks = tir.once(tir.fold(tir.maximum, self.with_pairs(*self.extremes(x, max(self.isa.lanes, 4))), 4))
            peaks = tir.once(tir.maximum(tir.maximum(peaks, least), tir.shuffle([peaks], [2, 3, 0, 1])))
            self._bounds(row, run).write(bounds := tir.once(self.with_norm(peaks, self.squares(x))))
            largest.value = tir.maximum(largest.value, bounds)
        return tir.maximum(largest.value, tir.shuffle([largest.value], [1, 0, 3, 2]))

    def rounding(self, row: Row, run: Value, gain: Value) -> Callable[[Value], Value]:
        tir, gain = self.tir, self.tir.shuffle([gain], range(4))

        def at_most(bits: Value, limit: float) -> Value:
            """NaN becomes the limit too."""
            return tir.reinterpret(tir.minimum(bits, self.magnitude_bits(tir.like(gain, limit))), "float32")

        # The gain of a row that holds infinity is so small that all its factors are 1.
        bounds = at_most(self._bounds(row, run).read(4, "int32"), float(np.finfo(np.float32).max))
        needed = at_most(self.magnitude_bits(bounds * (gain * (1 / TOP_LEVEL))), LARGEST_FACTOR - 1)
        # The next integer above, with no conversion, which is slow on RISC-V.
        shifted = tir.once((needed := tir.once(needed)) + ROUNDER)
        nearest = tir.once(tir.reinterpret(shifted, "int32") - ROUNDER_BITS)
        factors = tir.once(tir.select(tir.less(needed, shifted - ROUNDER), nearest, nearest + 1))
        gains = tir.once(gain / tir.convert(factors, "float32"))
        to_levels = super().rounding(row, run, tir.joined([gains] * (CHUNK // 4)))
        if not isinstance(self.dot, ScalingDot):
            return lambda x: tir.once(to_levels(x) * tir.joined([factors] * (CHUNK // 4)))
        self._factors(row, run).write(tir.shuffle([tir.reinterpret(factors, "int16")], [0, 2]))
        return to_levels

    def no_total(self) -> Value:
        return IntegerFormat.no_total(self)

    def close(
        self, total: Value, sums: list[Value], row: Row, panel: PointerLike, block: Value, vector: int, run: Value
    ) -> Value:
        if not isinstance(self.dot, ScalingDot):
            return super().close(total, sums, row, panel, block, vector, run)
        return total + self.dot.finish_scaled(self.tir, sums, self._factors(row, run).read(1, "int32"))
