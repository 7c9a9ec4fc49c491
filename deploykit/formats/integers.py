"""What the integer formats share: per-channel scales, dynamic quantization of each row, and exact sums.

A row's slot holds its levels as the dot product wants them, the first value of each run's sums, and its scale.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from deploykit.formats.base import DepthStep, PointerLike, Row, WeightFormat
from deploykit.formats.borrowing import Borrowing
from deploykit.formats.matrix import Matrix, PanelLayout
from deploykit.formats.stored import Positions, StoredWeight
from deploykit.formats.sums import TiledFormat
from deploykit.graph.build import Builder, constant_of
from deploykit.machines import Isa
from deploykit.machines.cores import Core, Mix, Op, mixed
from deploykit.machines.isa.dots import Dot, ShortDot, Value
from deploykit.symbolic.dims import round_up

CHUNK = 16  # activations that are quantized at a time
# Adding this leaves a small float's nearest integer in the low bits of the sum.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
# The instructions for a vector of activations, and for a vector of sums.
_QUANTIZING = {Op.VECTOR_LOAD: 4, Op.FLOAT_MULTIPLY: 2, Op.LOGIC: 4, Op.FMA: 1, Op.SHUFFLE: 1.5, Op.VECTOR_STORE: 0.5}
_RESCALING = {Op.CONVERT: 1, Op.FLOAT_MULTIPLY: 1, Op.FMA: 1, Op.VECTOR_LOAD: 1}
# Finding a row's peak and dividing by it is one chain, which only other rows can overlap.
_FOR_A_PEAK = {Op.VECTOR_LOAD: 3, Op.SHUFFLE: 4, Op.LOGIC: 8, Op.TRANSFER: 2, Op.FLOAT_MULTIPLY: 3, Op.FLOAT_DIVIDE: 1}
# A louder row is scaled down to this, which saturates any gate and leaves the sums room to stay finite.
LOUDEST_PEAK = 2.0**100
# In a row whose peak is infinite, clearing this bit of the exponent makes infinity 2^127, and this gain makes that a
# level of 4. No level then passes 8, which every format's sums hold. It takes one instruction where a clamp takes six.
_LAST_EXPONENT_BIT, _GAIN_OF_INFINITY = 1 << 23, 2.0**-125
# What an ONNX file has in place of a weight that was rounded to 0, since infinity times 0 is NaN.
_ALL_BUT_ZERO = np.finfo(np.float32).tiny


class IntegerFormat(TiledFormat):
    quick_gates, peak = True, ("int8", 1.0)
    code_bytes = 600
    top_activation: ClassVar[int] = 127  # the level of a row's peak
    largest_weight: ClassVar[int] = 127  # that a level is multiplied by
    least_peak: ClassVar[float] = 1e-30

    @classmethod
    def accepts(cls, matrix: Matrix) -> bool:
        return matrix.takes_integers

    @classmethod
    def nearest(
        cls, values: np.ndarray, positions: Positions, columns: np.ndarray | None = None
    ) -> StoredWeight | None:
        grid = cls.grid(values, positions, columns) if np.isfinite(values).all() else None
        return cls.from_levels(np.rint(values / grid.step), grid) if grid else None

    @classmethod
    def for_products(cls, b: Builder, value: ir.Value, weight: StoredWeight) -> ir.Value:
        return value if weight.values.all() else b.Add(value, b.constant(_ALL_BUT_ZERO, "all_but_zero"))

    @classmethod
    def round_activations(cls, rows: np.ndarray) -> np.ndarray:
        steps = cls.row_peaks(rows) / cls.top_activation
        return np.rint(rows / steps) * steps

    @classmethod
    def row_peaks(cls, rows: np.ndarray) -> np.ndarray:
        """What `peak_bits` finds, for `[rows, depth]`."""
        return np.abs(rows).max(axis=1, keepdims=True, initial=cls.least_peak)

    def __init__(self, layout: PanelLayout, isa: Isa, dot: Dot, run_depth: int = 1 << 30) -> None:
        super().__init__(layout, isa)
        self.dot, self.most_sums = dot, dot.sums
        self.unrolled_steps = dot.unrolled_steps or isa.unrolled_steps
        self.sums_in_flight, self.tall_tile = dot.in_flight or isa.sums_in_flight, dot.tall_tile
        self.steps = -(-layout.block_depth // dot.depth)
        self.run_depth = min(run_depth, dot.most_depth // CHUNK * CHUNK, round_up(layout.block_depth, CHUNK))
        self.run_steps = self.run_depth // dot.depth
        self.weight_offset = 128 if dot.unsigned_weights else 0  # what is added to each level as it is packed
        self.header_bytes = round_up(4 * layout.blocks * layout.block_depth, 64)  # each column's scale
        self.borrowing = Borrowing()

    @property
    def runs(self) -> int:
        return -(-self.layout.block_depth // self.run_depth)

    @property
    def step_mix(self) -> Mix:
        return mixed((self.dot.mix, 1), (self.closing_mix, 1 / min(self.run_steps, self.steps)))

    @property
    def closing_mix(self) -> Mix:
        """For one run of one vector and one row."""
        return mixed((self.dot.finishing, 1), (self.on_integers({Op.LOGIC: 1}), 1))

    @property
    def weights_mix(self) -> Mix:
        if self.inner_loop:
            return self.inner_loop.weights_mix
        loads = max(self.dot.depth / 4, self.isa.lanes == 1) * self.bits / 8
        return mixed((self.on_integers({Op.VECTOR_LOAD: loads}), 1), (self.dot.unpacking, 1))

    @property
    def activations_mix(self) -> Mix:
        size = self.dot.depth * self.dot.activation_bytes
        is_vector = self.isa.by_lane or size >= 4 * self.isa.lanes > 4
        return self.on_integers({Op.VECTOR_LOAD: size / (4 * self.isa.lanes) if is_vector else max(size / 4, 1)})

    @property
    def row_mix(self) -> Mix:
        layout = self.layout
        inputs, sums = (
            round_up(layout.fresh_depth, CHUNK) / layout.lanes,
            layout.panels * layout.vectors * layout.blocks,
        )
        setting_up = {**_FOR_A_PEAK, Op.INTEGER: 30}
        return mixed((super().row_mix, 1), (_QUANTIZING, inputs), (_RESCALING, sums), (setting_up, layout.unit_blocks))

    def latency(self, core: Core) -> float:
        return sum(core.cost(op).latency * count for op, count in _FOR_A_PEAK.items()) * (core.width > 1)

    def on_integers(self, mix: Mix) -> Mix:
        """Without vectors, integers stay in the general registers."""
        if self.isa.lanes > 1:
            return mix
        scalar = {Op.VECTOR_LOAD: Op.LOAD, Op.PRODUCT: Op.MULTIPLY}
        return mixed(*(({scalar.get(op, Op.INTEGER): count}, 1) for op, count in mix.items()))

    def fields(self) -> list[tuple[str, str, tuple[int, ...]]]:
        layout = self.layout
        constants = [(name, "float32", (layout.vectors, layout.lanes)) for name in ("bias", "scale")]
        weights = (layout.blocks * self.steps, layout.vectors, layout.lanes * self.dot.depth)
        return [*constants, ("weights", "int8", weights)]

    def pack(self, matrix: Matrix) -> bytes:
        assert matrix.weight.levels is not None
        panels = np.zeros(self.layout.panels, self.panel)
        panels["bias"], panels["scale"] = map(self.by_panel, self.unit_constants(matrix))
        levels = self.by_step(matrix.take(matrix.weight.levels), self.steps, self.dot.depth)
        ordered = self.dot.order_weights((levels.view(np.uint8) + np.uint8(self.weight_offset)).view(np.int8))
        self.pack_weights(panels, ordered, matrix)
        return self.pack_header(matrix).ljust(self.header_bytes, b"\0") + panels.tobytes()

    def unit_constants(self, matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """Each unit's bias and scale."""
        return matrix.bias, matrix.scales()[0]

    def pack_header(self, matrix: Matrix) -> bytes:
        return matrix.scales()[1].astype(np.float32).tobytes()

    def pack_weights(self, panels: np.ndarray, ordered: np.ndarray, matrix: Matrix) -> None:
        """`ordered` is `[panels, steps, vectors, bytes]`."""
        panels["weights"] = ordered

    def on(self, faster: Isa) -> WeightFormat | None:
        # Nothing is known of the core, so nothing is tuned for the faster one's.
        faster = replace(faster, lanes=self.isa.lanes, reloads_addends=self.isa.reloads_addends)
        other: IntegerFormat = type(self)(self.layout, faster)  # type: ignore[call-arg]
        if type(other.dot) is type(self.dot) or (other.panel, other.dot.depth) != (self.panel, self.dot.depth):
            return None
        flips_sign = self.weight_offset != other.weight_offset
        other.borrowing = Borrowing.between(self.dot, other.dot, self.layout.lanes, flips_sign)
        return other

    # Quantizing a row

    def measure(self, row: Row, block: Value) -> None:
        tir = self.tir
        peak = tir.once(tir.shuffle([tir.reinterpret(self.peak_bits(row, block), "float32")], [0]))
        loudest = tir.like(peak, LOUDEST_PEAK)
        self._scale(row).write(tir.select(peak > loudest, loudest, peak) * (1 / self.top_activation))
        self._first_sum(row, 0).write(float(self.top_activation) / peak)  # the gain waits there for `prepare`

    def prepare(self, row: Row, block: Value) -> None:
        tir = self.tir
        gain = tir.once(self._first_sum(row, 0).read(1, "float32"))
        infinite = tir.equal(tir.reinterpret(gain, "int32"), tir.constant(0, "int32"))
        kept_bits = tir.select(infinite, tir.constant(~_LAST_EXPONENT_BIT, "int32"), tir.constant(-1, "int32"))
        gain = tir.select(infinite, tir.like(gain, _GAIN_OF_INFINITY), gain)
        kept_bits, gain = (tir.once(tir.splat(each, CHUNK)) for each in (kept_bits, gain))
        # A short dot product has one sum for the even columns and one for the odd.
        halves = 2 if isinstance(self.dot, ShortDot) else 1
        for run, run_depth in tir.pieces(self.layout.block_depth, self.run_depth):
            excess = tir.Variable(tir.constant(0, "int32", max(self.isa.lanes, halves)))
            to_levels = self.rounding(row, run, gain)
            for chunk, count in tir.pieces(run_depth, CHUNK):
                column = run * self.run_depth + chunk * CHUNK
                bits = tir.reinterpret(self.scaled(row, block, column, count, CHUNK), "int32") & kept_bits
                self.store_levels(row, column, levels := to_levels(tir.reinterpret(bits, "float32")))
                if (more := self.excess(levels)) is not None:
                    excess.value += tir.fold(tir.add, more, tir.lanes_of(excess.value))
            if more is not None:
                first = 0 - tir.fold(tir.add, excess.value, halves)
                self._first_sum(row, run).write(tir.convert(first, f"int{32 // halves}"))
        self._corrects = more is not None

    def rounding(self, row: Row, run: Value, gain: Value) -> Callable[[Value], Value]:
        """What turns each chunk of a run's activations into levels."""
        tir = self.tir
        return lambda x: tir.once(
            tir.reinterpret(tir.fused(x, gain, tir.addend(gain, ROUNDER)), "int32") - ROUNDER_BITS
        )

    def scaled(self, row: Row, block: Value, column: Value, count: int, width: int) -> Value:
        """`count` activations times their columns' scales, and then zeros up to `width`."""
        scales = self.header + 4 * (block * self.layout.block_depth + column)
        scaled = (row.source + column).read(count, "float32") * scales.read(count, "float32")
        return self.tir.once(self.tir.padded(scaled, width))

    def magnitude_bits(self, x: Value) -> Value:
        """Compared as integers, NaN is the largest magnitude. It then spoils the scale, and so shows in the result."""
        return self.tir.reinterpret(x, "int32") & 0x7FFFFFFF

    def peak_bits(self, row: Row, block: Value) -> Value:
        """The magnitude that becomes `top_activation`, as a scalar or in a vector's first lane."""
        tir = self.tir
        peaks = tir.Variable(self.magnitude_bits(tir.constant(self.least_peak, "float32", self.isa.lanes)))
        for chunk, count in tir.pieces(self.layout.block_depth, CHUNK):
            magnitudes = self.magnitude_bits(self.scaled(row, block, chunk * CHUNK, count, CHUNK))
            peaks.value = tir.maximum(peaks.value, tir.fold(tir.maximum, magnitudes, self.isa.lanes))
        return tir.across_lanes(tir.maximum, peaks.value)

    def store_levels(self, row: Row, column: Value, levels: Value) -> None:
        ordered = self.borrowing.activations(self.tir, levels)
        (row.slot + column * self.dot.activation_bytes).write(self.dot.store_activations(self.tir, ordered))

    def excess(self, levels: Value) -> Value | None:
        """What each activation adds to every unit's sum besides its products. The sums start from minus that."""
        parts = [levels * self.weight_offset if self.weight_offset else None, self.dot.excess(self.tir, levels)]
        found = [part for part in parts if part is not None]
        return reduce(self.tir.add, found) if found else None

    def _first_sum(self, row: Row, run: Value) -> PointerLike:
        return row.slot + (self.layout.level_bytes * round_up(self.layout.block_depth, CHUNK) + 4 * run)

    def _scale(self, row: Row) -> PointerLike:
        return row.slot + (self.layout.slot_bytes - 4)

    # Multiplying

    def no_total(self) -> Value:
        return self.tir.constant(0, "int32", self.layout.lanes)

    def start(self, row: Row, run: Value) -> list[Value]:
        first = self._first_sum(row, run).read(1, "int32") if self._corrects else self.tir.constant(0, "int32")
        return self.dot.start(self.tir, first, self.layout.lanes)

    def activations(self, row: Row, step: DepthStep) -> Value:
        size = self.dot.depth * self.dot.activation_bytes
        words = self.tir.once(self.words(row.slot, step, size, -(-size // 4), f"int{8 * min(size, 4)}"))
        return self.dot.activations(self.tir, words, self.layout.lanes)

    def streams(self, row: Row, step: Value) -> list[PointerLike]:
        return [row.slot + step * (self.dot.depth * self.dot.activation_bytes)]

    def weights(self, panel: PointerLike, block: Value, vector: int, step: DepthStep) -> Value:
        number = (block * self.steps + step.first + step.offset) * self.layout.vectors + vector
        return self.operand(self.field(panel, "weights", number, self.dot.loads))

    def operand(self, levels: Value) -> Value:
        """From one step's packed levels."""
        return self.dot.weights(self.tir, self.tir.once(self.borrowing.weights(self.tir, levels)))

    def multiply(self, sums: list[Value], x: Value, weights: Value) -> list[Value]:
        return self.dot.multiply(self.tir, sums, x, weights)

    def close(
        self, total: Value, sums: list[Value], row: Row, panel: PointerLike, block: Value, vector: int, run: Value
    ) -> Value:
        return total + self.dot.finish(self.tir, sums)

    def as_float(self, total: Value) -> Value:
        return self.tir.convert(total, "float32")

    def rescale(self, row: Row, total: Value, earlier: Value | None = None) -> Value:
        tir = self.tir
        total, scale = self.as_float(total), tir.splat(self._scale(row).read(1, "float32"), self.layout.lanes)
        return total * scale if earlier is None else tir.fma(total, scale, earlier)

    def result(self, panel: PointerLike, vector: int, total: Value, bias: Value) -> Value:
        return self.tir.fma(total, self.field(panel, "scale", vector), bias)


def write_factors(b: Builder, value: ir.Value, factors: tuple[np.ndarray, ...]) -> ir.Value:
    return reduce(lambda product, factor: b.Mul(product, b.constant(factor, "factor")), factors, value)


def read_factors(value: ir.Value) -> tuple[ir.Node, tuple[np.ndarray, ...]] | None:
    """The `DequantizeLinear` behind any number of `Mul`s by positive constants, and those. It has no zero point."""
    factors: tuple[np.ndarray, ...] = ()
    node = value.producer()
    if node and node.op_type == "Add" and np.array_equal(constant_of(node.inputs[1]), _ALL_BUT_ZERO):  # type: ignore[arg-type]
        node = source.producer() if (source := node.inputs[0]) else None
    while node and node.op_type == "Mul":
        source, factor = node.inputs[0], constant_of(node.inputs[1])
        if source is None or factor is None or not (factor > 0).all():
            return None
        node, factors = source.producer(), (factor, *factors)
    return (node, factors) if node and node.op_type == "DequantizeLinear" and len(node.inputs) == 2 else None
