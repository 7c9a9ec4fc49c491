"""Weight formats: how each packs a matrix, prepares a row of activations, and multiplies.

A packed matrix is a run of panels, in the order in which the kernel reads them. Each holds its units' constants and
then, step by step along the depth, one vector of weights for each gate.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from deploykit.compiler.ir.kernel import Layout, Loop
from deploykit.compiler.ir.matrix import Matrix
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.nest import vectors
from deploykit.compiler.kernels.primitives import PRIMITIVES, QUICK_PRIMITIVES, ROUNDER, across_lanes
from deploykit.compiler.kernels.scope import Scope
from deploykit.compiler.kernels.tir import Array, T, Value
from deploykit.machines import Isa
from deploykit.symbolic.dims import round_up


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


class Row(NamedTuple):
    source: Memory
    slot: Value  # its place in the scratch memory


class Floats:
    """Float activations, straight from where they lie, times weights of `stored` type."""

    word = "float32"  # the activations that one step takes, and also the type of the sums
    per_step, planes, primitives = 1, 1, PRIMITIVES

    def __init__(self, stored: str, layout: Layout, isa: Isa) -> None:
        self.stored, self.layout, self.isa = stored, layout, isa
        self.steps = -(-layout.block_depth // self.per_step)  # in each block
        self.most_sums, self.first_panel = isa.float_sums, 0
        self.constants = [("bias", "float32", layout.vectors)]  # each one's name, type and number of vectors

    @cached_property
    def panel(self) -> np.dtype:
        layout = self.layout
        weights = ("weights", self.stored, (layout.blocks * self.steps, layout.vectors, layout.lanes * self.per_step))
        return np.dtype([*((name, dtype, (count, layout.lanes)) for name, dtype, count in self.constants), weights])

    def padded(self, columns: np.ndarray) -> np.ndarray:
        """With zeros up to the depth that the kernel reads."""
        missing = self.layout.blocks * self.steps * self.per_step - self.layout.depth
        return np.pad(columns, [*[(0, 0)] * (columns.ndim - 1), (0, missing)])

    def by_panel(self, rows: np.ndarray) -> np.ndarray:
        """`[gates, units, ...]` as `[panels, vectors, lanes, ...]`."""
        layout, rest = self.layout, rows.shape[2:]
        rows = np.pad(rows, [(0, 0), (0, layout.units - rows.shape[1]), *[(0, 0)] * len(rest)])
        grouped = rows.reshape(layout.gates, layout.panels, layout.groups, layout.lanes, *rest)
        return np.moveaxis(grouped, 0, 2).reshape(layout.panels, layout.vectors, layout.lanes, *rest)

    def pack(self, matrix: Matrix) -> bytes:
        panels = np.zeros(self.layout.panels, self.panel)
        panels["bias"] = self.by_panel(matrix.bias)
        panels["weights"] = np.moveaxis(self.by_panel(self.padded(matrix.take(matrix.weight.values))), -1, 1)
        return panels.tobytes()

    def field(self, panel: Memory, name: str, vector: Value) -> Value:
        dtype, offset = self.panel[name], self.panel.fields[name][1]  # type: ignore[index]
        count = dtype.shape[-1]
        return (panel + (offset + vector * (count * dtype.base.itemsize))).read(count, dtype.base.name)

    def begin(self, weights: Memory, scratch: Memory) -> None:
        """Called once in each kernel, before the rest."""

    def prepare(self, scope: Scope, row: Row, block: Value = 0) -> None:
        """Called for each row before it is multiplied."""

    def words(self, row: Row) -> list[Callable[[Value, int], Value]]:
        """For each plane: given a step and a count, the words from there."""
        return [lambda step, count: (row.source + step).read(count, self.word)]

    def first_sum(self, panel: Memory, vector: Value) -> Value:
        return tir.constant(0, self.word, self.layout.lanes)

    def multiply(self, sums: Value, x: Value, weights: Value) -> Value:
        return tir.fma(tir.convert(weights, "float32"), x, sums)

    def added(self, row: Row, sums: Sequence[Value], earlier: Value | None) -> Value:
        """One block's sums, plane by plane, as a float and on top of the earlier blocks'."""
        return sums[0] if earlier is None else earlier + sums[0]

    def total(self, panel: Memory, vector: int, sums: Value) -> Value:
        return sums + self.field(panel, "bias", vector)


class Integers(Floats):
    """int8 weights with a scale for each row. Each row of activations is scaled to its own peak as it arrives.

    With two planes an activation is `128 * high + low`, which gives it 15 bits for a second dot product per load.
    """

    word, per_step, primitives = "int32", 4, QUICK_PRIMITIVES
    _WIDTH = 16  # activations that are converted at a time

    def __init__(self, planes: int, layout: Layout, isa: Isa) -> None:
        super().__init__("int8", layout, isa)
        self.planes, self.most_sums = planes, isa.integer_sums
        self.plane_bytes = round_up(layout.block_depth, 16)
        self.first_panel = 4 * round_up(layout.blocks * layout.block_depth, 16)  # before it lie the columns' scales
        self.constants.append(("scale", "float32", layout.vectors))
        if isa.bias:
            self.constants.append(("excess", "int32", layout.blocks * layout.vectors))

    def pack(self, matrix: Matrix) -> bytes:
        layout, scales, levels = self.layout, matrix.scales(), matrix.weight.levels
        assert scales is not None and levels is not None
        levels = self.by_panel(self.padded(matrix.take(levels)))
        panels = np.zeros(layout.panels, self.panel)
        panels["bias"], panels["scale"] = self.by_panel(matrix.bias), self.by_panel(scales[0])
        if self.isa.bias:
            by_block = levels.reshape(*levels.shape[:3], layout.blocks, -1).sum(-1)
            panels["excess"] = -self.isa.bias * np.moveaxis(by_block, -1, 1).reshape(panels["excess"].shape)
        order = (0, 3, 1, 4, 2, 5) if self.isa.pairs_apart else (0, 3, 1, 2, 4, 5)
        panels["weights"] = (
            levels.reshape(*levels.shape[:3], -1, 2, 2).transpose(order).reshape(panels["weights"].shape)
        )
        return scales[1].astype(np.float32).tobytes().ljust(self.first_panel, b"\0") + panels.tobytes()

    def begin(self, weights: Memory, scratch: Memory) -> None:
        self.columns, self.scratch = weights, scratch

    def _plane(self, row: Row, plane: int) -> Memory:
        """What lies past the depth meets weights of 0. Behind the last plane comes the row's scale."""
        return self.scratch + (row.slot * self.layout.slot_bytes + plane * self.plane_bytes)

    def prepare(self, scope: Scope, row: Row, block: Value = 0) -> None:
        depth, top = self.layout.block_depth, 127 * 128 ** (self.planes - 1)
        columns, width = Loop.over(depth), min(self._WIDTH, 1 << (depth.bit_length() - 1))

        def scaled(at: Scope) -> Value:
            column = at.symbols[columns.index]
            scales = self.columns + 4 * (block * depth + column)
            return (row.source + column).read(width, "float32") * scales.read(width, "float32")

        # Compared as integers, NaN is the largest magnitude. It then spoils the scale, and so shows in the result.
        peaks = tir.registers(1, tir.vector("int32", width))
        tir.store(peaks, 0, tir.reinterpret(tir.constant(1e-30, "float32", width), "int32"))
        for at in vectors(scope, columns, width, may_repeat=True):
            tir.store(peaks, 0, T.max(peaks[0], tir.reinterpret(scaled(at), "int32") & 0x7FFFFFFF))
        widest = tir.once(peaks[0])
        while (lanes := tir.lanes_of(widest)) > self.isa.lanes:  # down to one register
            widest = tir.once(T.max(*(tir.shuffle([widest], range(at, at + lanes // 2)) for at in (0, lanes // 2))))
        peak = tir.once(tir.reinterpret(across_lanes("max", self.isa, widest), "float32"))
        self._plane(row, self.planes).write(tir.reinterpret(tir.shuffle([peak], [0]) * (1 / top), "int8"))
        gain = tir.once(tir.joined([tir.once(float(top) / peak)] * (width // lanes)))
        for at in vectors(scope, columns, width, may_repeat=True):
            level = tir.once(tir.reinterpret(tir.fma(scaled(at), gain, ROUNDER + self._offset), "int32"))
            planes = [level] if self.planes == 1 else [level >> 7, (level & 127) + (self.isa.bias - 64)]
            for plane, values in enumerate(planes):
                (self._plane(row, plane) + at.symbols[columns.index]).write(tir.convert(values, "int8"))

    @property
    def _offset(self) -> int:
        """Added before rounding: the instruction's bias and, with two planes, half a unit of the high one."""
        return self.isa.bias if self.planes == 1 else 128 * self.isa.bias + 64

    def words(self, row: Row) -> list[Callable[[Value, int], Value]]:
        def read(plane: int, step: Value, count: int) -> Value:
            return (self._plane(row, plane) + 4 * step).read(count, self.word)

        return [partial(read, plane) for plane in range(self.planes)]

    def first_sum(self, panel: Memory, vector: Value) -> Value:
        return self.field(panel, "excess", vector) if self.isa.bias else super().first_sum(panel, vector)

    def multiply(self, sums: Value, x: Value, weights: Value) -> Value:
        return self.isa.dot(tir, sums, x, weights)

    def added(self, row: Row, sums: Sequence[Value], earlier: Value | None) -> Value:
        high, *low = (tir.convert(plane, "float32") for plane in sums)
        whole = tir.fma(high, 128.0, *low) if low else high
        scale = tir.splat(self._plane(row, self.planes).read(1, "float32"), self.layout.lanes)
        return whole * scale if earlier is None else tir.fma(whole, scale, earlier)

    def total(self, panel: Memory, vector: int, sums: Value) -> Value:
        return tir.fma(sums, self.field(panel, "scale", vector), self.field(panel, "bias", vector))


FORMATS: dict[str, Callable[[Layout, Isa], Floats]] = {
    "int8": partial(Integers, 1),
    "int8x15": partial(Integers, 2),
    "fp16": partial(Floats, "float16"),
    "fp32": partial(Floats, "float32"),
}
