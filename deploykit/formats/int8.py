"""int8 weights with a scale for each output channel, times activations of 8 or 15 bits."""

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from deploykit.formats.base import DepthStep, PointerLike, Row
from deploykit.formats.integers import CHUNK, ROUNDER, ROUNDER_BITS, IntegerFormat, read_factors, write_factors
from deploykit.formats.matrix import PanelLayout
from deploykit.formats.registry import weight_format
from deploykit.formats.stored import Grid, Positions, StoredWeight, largest_along
from deploykit.graph.build import Builder, constant_of
from deploykit.machines import Isa
from deploykit.machines.cores import Mix, mixed
from deploykit.machines.isa.dots import LaneDot, Value
from deploykit.symbolic.dims import round_up


class Int8Weights(IntegerFormat):
    """Levels from -127 to 127, behind `DequantizeLinear` and then any number of `Mul`s by positive constants."""

    bits = 8
    top_weight: ClassVar[int] = 127  # the level of a row's largest

    @classmethod
    def write(cls, b: Builder, weight: StoredWeight) -> ir.Value:
        """The first factor goes into `DequantizeLinear` if it varies along one axis at most."""
        assert weight.grid is not None
        first, others = weight.grid.factors[0], weight.grid.factors[1:]
        axes = [axis for axis, extent in enumerate(first.shape) if extent > 1]
        if len(axes) > 1:
            first, others, axes = np.ones((), np.float32), weight.grid.factors, []
        levels, scale = b.constant(weight.levels, "levels"), b.constant(first.squeeze(), "scale")
        return write_factors(b, b.DequantizeLinear(levels, scale, axis=axes[0] if axes else None), others)

    @classmethod
    def read(cls, value: ir.Value, values: np.ndarray) -> StoredWeight | None:
        if (found := read_factors(value)) is None:
            return None
        node, factors = found
        levels, scale = map(constant_of, node.inputs)
        if (
            levels is None
            or levels.dtype != np.int8
            or levels.shape != values.shape
            or abs(np.int16(levels)).max() > cls.top_weight
        ):
            return None
        if scale is None or not (scale > 0).all() or node.attributes.get_int("block_size"):
            return None
        axis = node.attributes.get_int("axis", 1) % values.ndim
        scale = scale.reshape([-1 if each == axis else 1 for each in range(values.ndim)])
        return StoredWeight(values, cls.name, levels, Grid(-cls.top_weight, cls.top_weight, (scale, *factors)))

    @classmethod
    def grid(cls, values: np.ndarray, positions: Positions, columns: np.ndarray | None = None) -> Grid:
        least = cls.least_steps(values if columns is None else values / columns, positions)
        rows = np.maximum(largest_along(least, positions, 1), np.finfo(np.float32).tiny)
        return Grid(-cls.top_weight, cls.top_weight, (rows,) if columns is None else (rows, columns))

    @classmethod
    def least_steps(cls, values: np.ndarray, positions: Positions) -> np.ndarray:
        """The finest step that each element allows its row."""
        return np.abs(values) / cls.top_weight


@weight_format
class Int8(Int8Weights):
    name = "int8"
    _holds_row = False

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        super().__init__(layout, isa, isa.dot)
        self.inner_loop = isa.dot_loop
        # A small sum that starts from these bits is a float all along, and a subtraction is faster than a conversion.
        self._sums_are_floats = (
            isa.reloads_addends and layout.block_depth * self.largest_weight * self.top_activation < 2**22
        )

    def for_one_row(self) -> None:
        """With no loop along the depth, the activations stay in registers from panel to panel."""
        is_short = isinstance(self.dot, LaneDot) and self.steps * self.layout.vectors <= self.dot.most_unrolled
        if is_short and self._sums_are_floats and self.layout.blocks == 1:
            self._holds_row, self.unrolled_steps = True, self.steps

    def activations(self, row: Row, step: DepthStep) -> Value:
        if not self._holds_row:
            return super().activations(row, step)
        return self.tir.once((row.slot + step.offset // 4 * 16).read(4, "int32")), step.offset % 4

    def multiply(self, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        if not (self._holds_row and isinstance(self.dot, LaneDot)):
            return super().multiply(sums, x, weights)
        words, lane = x
        return [self.dot.multiply_lane(self.tir, sums[0], words, lane, weights)]

    def start(self, row: Row, run: Value) -> list[Value]:
        return [self.tir.addend(self.no_total(), ROUNDER_BITS)] if self._sums_are_floats else super().start(row, run)

    def as_float(self, total: Value) -> Value:
        return self.tir.reinterpret(total, "float32") - ROUNDER if self._sums_are_floats else super().as_float(total)


@weight_format
class Int8x15(Int8Weights):
    """Activations have 15 bits. Without a dot product for int16, each is `128 * high + low`, and takes two."""

    name, top_activation, for_tables, peak = "int8x15", 127 * 128, False, ("int8", 2)
    RUN_DEPTH = 1024  # 1024 * 127 * top_activation < 2^31

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        super().__init__(layout, isa, isa.wide_dot or isa.dot, self.RUN_DEPTH)
        self.planes = 1 if isa.wide_dot else 2
        self.most_sums //= self.planes
        self.inner_loop = None if isa.wide_dot else isa.dot_loop

    @property
    def step_mix(self) -> Mix:
        return mixed((super().step_mix, self.planes))

    @property
    def activations_mix(self) -> Mix:
        return mixed((super().activations_mix, self.planes))

    def _planes(self, row: Row) -> list[Row]:
        """The low one first."""
        size = round_up(self.layout.block_depth, CHUNK)
        return [Row(row.source, row.slot + plane * size) for plane in range(self.planes)]

    def store_levels(self, row: Row, column: Value, levels: Value) -> None:
        high = self.tir.once((levels + 64) >> 7)
        parts = [levels] if self.planes == 1 else [levels - (high << 7), high]
        for plane, part in zip(self._planes(row), parts, strict=True):
            super().store_levels(plane, column, part)

    def no_total(self) -> Value:
        return self.tir.constant(-0.0, "float32", self.layout.lanes)

    def start(self, row: Row, run: Value) -> list[Value]:
        low = super().start(row, run)
        return low + [self.tir.like(each, 0) for each in low] * (self.planes - 1)

    def activations(self, row: Row, step: DepthStep) -> Value:
        return [IntegerFormat.activations(self, plane, step) for plane in self._planes(row)]

    def streams(self, row: Row, step: Value) -> list[PointerLike]:
        return [each for plane in self._planes(row) for each in IntegerFormat.streams(self, plane, step)]

    def _by_plane(self, sums: list[Value]) -> list[list[Value]]:
        count = len(sums) // self.planes
        return [sums[first : first + count] for first in range(0, len(sums), count)]

    def multiply(self, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        planes = zip(self._by_plane(sums), x, strict=True)
        return [each for own, plane in planes for each in self.dot.multiply(self.tir, own, plane, weights)]

    def close(
        self, total: Value, sums: list[Value], row: Row, panel: PointerLike, block: Value, vector: int, run: Value
    ) -> Value:
        low, *high = (self.dot.finish(self.tir, own) for own in self._by_plane(sums))
        return total + self.tir.convert(low + (high[0] << 7) if high else low, self.tir.element_of(total))
