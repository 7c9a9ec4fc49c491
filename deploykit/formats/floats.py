"""Float weights, times float activations that are read from where they lie."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from deploykit.formats.base import DepthStep, PointerLike, Row
from deploykit.formats.matrix import Matrix, PanelLayout
from deploykit.formats.registry import weight_format
from deploykit.formats.stored import Positions, StoredWeight
from deploykit.formats.sums import TiledFormat
from deploykit.graph.build import Builder
from deploykit.machines import Isa
from deploykit.machines.cores import Mix, Op, mixed
from deploykit.machines.isa.dots import Value

_UNROLLED_STEPS = (16, 24, 20, 12)  # that suit loads of many floats, the best first


class FloatFormat(TiledFormat):
    """A step is one column, and the whole depth is one run."""

    dtype: str

    @classmethod
    def nearest(
        cls, values: np.ndarray, positions: Positions, columns: np.ndarray | None = None
    ) -> StoredWeight | None:
        with np.errstate(over="ignore"):
            rounded = values.astype(cls.dtype, copy=False).astype(np.float32, copy=False)
        if (np.isinf(rounded) & np.isfinite(values)).any():
            return None
        if (vanished := (rounded == 0) & (values != 0)).any():  # an infinite input times 0 would be NaN
            rounded[vanished] = np.sign(values[vanished]) * np.finfo(cls.dtype).smallest_subnormal
        return StoredWeight(rounded, cls.name)

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        super().__init__(layout, isa)
        self.steps = self.run_steps = layout.block_depth
        self.most_sums, self.inner_loop = isa.float_sums, isa.float_loop if self.exact else None

    @property
    def step_mix(self) -> Mix:
        return {Op.FMA: 1} if self.isa.fused_multiply_add else {Op.FLOAT_MULTIPLY: 1, Op.FLOAT_ADD: 1}

    @property
    def weights_mix(self) -> Mix:
        if self.inner_loop:
            return self.inner_loop.weights_mix
        return {Op.VECTOR_LOAD: self.bits / 32 if self.isa.by_lane else 1}

    @property
    def activations_mix(self) -> Mix:
        return {Op.VECTOR_LOAD: 1 / 4 if self.isa.by_lane else 1}

    def fields(self) -> list[tuple[str, str, tuple[int, ...]]]:
        vectors = (self.layout.vectors, self.layout.lanes)
        return [("bias", "float32", vectors), ("weights", self.dtype, (self.layout.blocks * self.steps, *vectors))]

    def pack(self, matrix: Matrix) -> bytes:
        panels = np.zeros(self.layout.panels, self.panel)
        panels["bias"] = self.by_panel(matrix.bias)
        panels["weights"] = self.by_step(matrix.take(matrix.weight.values), self.steps, 1)[..., 0]
        return panels.tobytes()

    def no_total(self) -> Value:
        return self.tir.constant(-0.0, "float32", self.layout.lanes)  # adding this, unlike +0, takes no instruction

    def start(self, row: Row, run: Value) -> list[Value]:
        return [self.tir.constant(0, "float32", self.layout.lanes)]

    def activations(self, row: Row, step: DepthStep) -> Value:
        return self.tir.once(self.tir.splat(self.words(row.source, step, 1, 1, "float32"), self.layout.lanes))

    def streams(self, row: Row, step: Value) -> list[PointerLike]:
        return [row.source + step]

    def weights(self, panel: PointerLike, block: Value, vector: int, step: DepthStep) -> Value:
        number = (block * self.steps + step.first + step.offset) * self.layout.vectors + vector
        return self.tir.once(self.widened(self.field(panel, "weights", number)))

    def widened(self, weights: Value) -> Value:
        return self.tir.convert(weights, "float32")

    def multiply(self, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return [self.tir.fma(weights, x, sums[0])]

    def close(
        self, total: Value, sums: list[Value], row: Row, panel: PointerLike, block: Value, vector: int, run: Value
    ) -> Value:
        return total + sums[0]

    def rescale(self, row: Row, total: Value, earlier: Value | None = None) -> Value:
        return total if earlier is None else earlier + total

    def result(self, panel: PointerLike, vector: int, total: Value, bias: Value) -> Value:
        return total + bias


@weight_format
class Fp16(FloatFormat):
    """A float16 initializer behind `Cast`."""

    name, bits, dtype, trial_kernel = "fp16", 16, "float16", "fp32"

    @classmethod
    def write(cls, b: Builder, weight: StoredWeight) -> ir.Value:
        return b.Cast(b.constant(weight.values.astype(cls.dtype), "fp16"), to=ir.DataType.FLOAT)

    @classmethod
    def read(cls, value: ir.Value, values: np.ndarray) -> StoredWeight | None:
        weight = cls.nearest(values, [])
        return weight if weight and np.array_equal(weight.values, values, equal_nan=True) else None

    @classmethod
    def accepts(cls, matrix: Matrix) -> bool:
        return bool(np.isfinite(matrix.weight.values).all())

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        super().__init__(layout, isa)
        if isa.halves_tile:
            self.tall_tile, self.most_sums = isa.halves_tile, self.most_sums - isa.halves_tile[1]

    @property
    def weights_mix(self) -> Mix:
        widening = self.isa.widen_halves.mix if self.isa.widen_halves else {Op.CONVERT: 1}
        return mixed((super().weights_mix, 1), (widening, 1))

    def widened(self, weights: Value) -> Value:
        widen = self.isa.widen_halves
        return widen.convert(self.tir, weights) if widen else super().widened(weights)


@weight_format
class Fp32(FloatFormat):
    name, bits, dtype, exact = "fp32", 32, "float32", True
    _loads_many = False

    @classmethod
    def write(cls, b: Builder, weight: StoredWeight) -> ir.Value:
        return b.constant(weight.values, "fp32")

    @classmethod
    def read(cls, value: ir.Value, values: np.ndarray) -> StoredWeight:
        return StoredWeight(values)

    def for_one_row(self) -> None:
        if self.isa.load_floats:
            # Steps that are left over after the loop would compete with the gates for registers.
            fitting = (count for count in _UNROLLED_STEPS if self.steps % count == 0 and count < self.steps)
            self._loads_many, self.unrolled_steps = True, next(fitting, self.unrolled_steps)

    def activations(self, row: Row, step: DepthStep) -> Value:
        if not self._loads_many or self.layout.unit_blocks > 1:  # the two-step sweep has two rows after all
            return super().activations(row, step)
        return self._one_of_many(lambda skipped: row.source + (step.first + skipped), step.offset, step.unrolled, 8)

    def weights(self, panel: PointerLike, block: Value, vector: int, step: DepthStep) -> Value:
        if not self._loads_many:
            return super().weights(panel, block, vector, step)
        vectors = self.layout.vectors
        first = panel + (self.offset_of("weights") + (block * self.steps + step.first) * (4 * vectors))
        place, count = step.offset * vectors + vector, step.unrolled * vectors
        return self._one_of_many(lambda skipped: first + 4 * skipped, place, count, 16)

    def _one_of_many(self, after: Callable[[int], PointerLike], place: int, count: int, together: int) -> Value:
        """Of `count` adjacent floats, `together` share a load. LLVM keeps one of the equal loads."""
        assert self.isa.load_floats is not None
        skipped = place // together * together
        if (loaded := min(count - skipped, together)) == 1:
            return after(skipped).read(1, "float32")
        floats = self.isa.load_floats(self.tir, after(skipped).address, range(together, together + loaded))
        return self.tir.shuffle([floats], [place - skipped])
