"""Weight formats: how each packs a matrix, prepares a row of activations, and multiplies.

A packed matrix is a run of panels, in the order in which the kernel reads them. Each holds its units' constants and
then, step by step along the depth, one vector of weights for each gate.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from deploykit.compiler.ir.dims import round_up
from deploykit.compiler.ir.kernel import ROWS_PER_CHUNK, Layout, Loop
from deploykit.compiler.ir.matrix import Matrix
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.isa import Isa
from deploykit.compiler.kernels.nest import vectors
from deploykit.compiler.kernels.primitives import ROUNDER, across_lanes
from deploykit.compiler.kernels.scope import Scope
from deploykit.compiler.kernels.tir import Array, T, Value


class Memory:
    """An array, from some offset on."""

    def __init__(self, array: Array, start: Value) -> None:
        self.array, self.start = array, start

    def __add__(self, offset: Value) -> "Memory":
        return Memory(self.array, self.start + offset)

    def read(self, count: int, dtype: str) -> Value:
        """`count` values of `dtype`, whatever the array's own type."""
        elements = count * np.dtype(dtype).itemsize // np.dtype(str(self.array.dtype)).itemsize
        return tir.reinterpret(self.array[tir.run(self.start, elements)], dtype)

    def write(self, value: Value) -> None:
        tir.store(self.array, tir.run(self.start, tir.lanes_of(value)), value)


class Floats:
    """Float activations, straight from where they lie, times weights of `stored` type."""

    word = "float32"  # the activations that one step takes, and also the type of the sums
    per_step, planes = 1, 1
    constants: tuple[tuple[str, str], ...] = (("bias", "float32"),)

    def __init__(self, stored: str, layout: Layout, isa: Isa) -> None:
        self.stored, self.layout, self.isa = stored, layout, isa
        self.steps = -(-layout.depth // self.per_step)
        self.most_sums, self.first_panel = isa.float_sums, 0

    @cached_property
    def panel(self) -> np.dtype:
        shape = (self.layout.vectors, self.layout.lanes)
        weights = ("weights", self.stored, (self.steps, shape[0], shape[1] * self.per_step))
        return np.dtype([*((name, dtype, shape) for name, dtype in self.constants), weights])

    def by_panel(self, rows: np.ndarray) -> np.ndarray:
        """`[gates, units, ...]` as `[panels, vectors, lanes, ...]`."""
        layout, rest = self.layout, rows.shape[2:]
        rows = np.pad(rows, [(0, 0), (0, layout.units - rows.shape[1]), *[(0, 0)] * len(rest)])
        grouped = rows.reshape(layout.gates, layout.panels, layout.groups, layout.lanes, *rest)
        return np.moveaxis(grouped, 0, 2).reshape(layout.panels, layout.vectors, layout.lanes, *rest)

    def pack(self, matrix: Matrix) -> bytes:
        panels = np.zeros(self.layout.panels, self.panel)
        panels["bias"] = self.by_panel(matrix.bias)
        panels["weights"] = np.moveaxis(self.by_panel(matrix.take(matrix.weight.values)), -1, 1)
        return panels.tobytes()

    def field(self, panel: Memory, name: str, vector: Value) -> Value:
        dtype, offset, *_ = (self.panel.fields or {})[name]
        count = dtype.shape[-1]
        return (panel + (offset + vector * (count * dtype.base.itemsize))).read(count, dtype.base.name)

    def begin(self, weights: Memory, scratch: Memory) -> None:
        """Called once in each kernel, before the rest."""

    def prepare(self, scope: Scope, row: Value, source: Callable[[], Memory]) -> None:
        """Called for each row of a chunk, before any is multiplied."""

    def words(self, row: Value, source: Callable[[], Memory]) -> list[Callable[[Value, int], Value]]:
        """For each plane: given a step and a count, the words from there."""
        return [lambda step, count, x=source(): (x + step).read(count, self.word)]  # type: ignore[misc]

    def first_sum(self, panel: Memory, vector: int) -> Value:
        return self.field(panel, "bias", vector)

    def multiply(self, sums: Value, x: Value, weights: Value) -> Value:
        return tir.fma(tir.convert(weights, "float32"), x, sums)

    def total(self, panel: Memory, vector: int, row: Value, sums: Sequence[Value]) -> Value:
        return sums[0]


class Integers(Floats):
    """int8 weights with a scale for each row. Each row of activations is scaled to its own peak as it arrives.

    With two planes an activation is `128 * high + low`, which gives it 15 bits for a second dot product per load.
    """

    word, per_step = "int32", 4
    _WIDTH = 16  # activations that are converted at a time

    def __init__(self, planes: int, layout: Layout, isa: Isa) -> None:
        super().__init__("int8", layout, isa)
        self.planes, self.most_sums = planes, isa.integer_sums
        self.row_bytes = round_up(layout.depth, 64)
        self.first_panel = 4 * round_up(layout.depth, 16)  # before it lie the columns' scales
        self.constants = (("bias", "float32"), ("scale", "float32"), *[("excess", "int32")] * bool(isa.bias))

    def pack(self, matrix: Matrix) -> bytes:
        layout, scales, levels = self.layout, matrix.scales(), matrix.weight.levels
        assert scales is not None and levels is not None
        levels = self.by_panel(np.pad(matrix.take(levels), [(0, 0), (0, 0), (0, 4 * self.steps - layout.depth)]))
        panels = np.zeros(layout.panels, self.panel)
        panels["bias"], panels["scale"] = self.by_panel(matrix.bias), self.by_panel(scales[0])
        if self.isa.bias:
            panels["excess"] = -self.isa.bias * levels.sum(-1)
        order = (0, 3, 1, 4, 2, 5) if self.isa.pairs_apart else (0, 3, 1, 2, 4, 5)
        panels["weights"] = (
            levels.reshape(*levels.shape[:3], -1, 2, 2).transpose(order).reshape(panels["weights"].shape)
        )
        return scales[1].astype(np.float32).tobytes().ljust(self.first_panel, b"\0") + panels.tobytes()

    def begin(self, weights: Memory, scratch: Memory) -> None:
        self.columns, self.scratch, self.scales = weights, scratch, tir.registers(ROWS_PER_CHUNK, "float32")

    def _plane(self, row: Value, plane: int) -> Memory:
        """Whatever lies past the row's depth meets weights of 0."""
        return self.scratch + (row * self.planes + plane) * self.row_bytes

    def prepare(self, scope: Scope, row: Value, source: Callable[[], Memory]) -> None:
        x, columns = source(), Loop.over(self.layout.depth)
        width, top = min(self._WIDTH, 1 << (self.layout.depth.bit_length() - 1)), 127 * 128 ** (self.planes - 1)

        def scaled(at: Scope) -> Value:
            column = at.symbols[columns.index]
            return (x + column).read(width, "float32") * (self.columns + 4 * column).read(width, "float32")

        # Compared as integers, NaN is the largest magnitude. It then spoils the scale, and so shows in the result.
        peaks = tir.registers(1, tir.vector("int32", width))
        tir.store(peaks, 0, tir.reinterpret(tir.constant(1e-30, "float32", width), "int32"))
        for at in vectors(scope, columns, width, may_repeat=True):
            tir.store(peaks, 0, T.max(peaks[0], tir.reinterpret(scaled(at), "int32") & 0x7FFFFFFF))
        peak = tir.once(tir.reinterpret(across_lanes("max", self.isa, peaks[0]), "float32"))
        tir.store(self.scales, row, peak * (1 / top))
        gain = tir.once(tir.splat(float(top) / peak, width))
        for at in vectors(scope, columns, width, may_repeat=True):
            level = tir.once(tir.reinterpret(tir.fma(scaled(at), gain, ROUNDER + self._offset), "int32"))
            planes = [level] if self.planes == 1 else [level >> 7, (level & 127) + (self.isa.bias - 64)]
            for plane, values in enumerate(planes):
                (self._plane(row, plane) + at.symbols[columns.index]).write(tir.convert(values, "int8"))

    @property
    def _offset(self) -> int:
        """Added before rounding: the instruction's bias and, with two planes, half a unit of the high one."""
        return self.isa.bias if self.planes == 1 else 128 * self.isa.bias + 64

    def words(self, row: Value, source: Callable[[], Memory]) -> list[Callable[[Value, int], Value]]:
        def read(plane: int, step: Value, count: int) -> Value:
            return (self._plane(row, plane) + 4 * step).read(count, self.word)

        return [partial(read, plane) for plane in range(self.planes)]

    def first_sum(self, panel: Memory, vector: int) -> Value:
        return self.field(panel, "excess", vector) if self.isa.bias else tir.constant(0, "int32", self.layout.lanes)

    def multiply(self, sums: Value, x: Value, weights: Value) -> Value:
        return self.isa.dot(sums, x, weights)

    def total(self, panel: Memory, vector: int, row: Value, sums: Sequence[Value]) -> Value:
        high, *low = (tir.convert(plane, "float32") for plane in sums)
        scale = self.field(panel, "scale", vector) * self.scales[row]
        return tir.fma(tir.fma(high, 128.0, *low) if low else high, scale, self.field(panel, "bias", vector))


FORMATS: dict[str, Callable[[Layout, Isa], Floats]] = {
    "int8": partial(Integers, 1),
    "int8x15": partial(Integers, 2),
    "fp16": partial(Floats, "float16"),
    "fp32": partial(Floats, "float32"),
}
