"""int4 weights with a scale for each group of 32 along a row, times activations of 8 bits.

A group's scale is its row's float scale times a small whole factor. So a whole row's sum is still one exact integer,
and a weight takes 4.25 bits. In ONNX it is a blocked `DequantizeLinear` by the factors, and then `Mul`s as for int8.
"""

import numpy as np
import onnx_ir as ir

from deploykit.formats.base import DepthStep, PointerLike, Row
from deploykit.formats.integers import CHUNK, IntegerFormat, read_factors, write_factors
from deploykit.formats.matrix import Matrix, PanelLayout
from deploykit.formats.registry import weight_format
from deploykit.formats.stored import Grid, GroupScales, Positions, StoredWeight, largest_along
from deploykit.graph.build import Builder, constant_of
from deploykit.machines import Isa
from deploykit.machines.cores import Mix, Op, mixed
from deploykit.machines.isa.dots import Value
from deploykit.symbolic.dims import round_up

LOWEST, HIGHEST = -8, 7
GROUP, LARGEST_FACTOR = 32, 63
DEEPEST = 2**31 // (-LOWEST * LARGEST_FACTOR * 127)
# The steps that are tried for a group, as shares of the finest that clips nothing.
_STEP_SHARES = np.linspace(0.75, 1.1, 8, dtype=np.float32)


@weight_format
class Int4(IntegerFormat):
    name, bits, opset = "int4", 4, 21
    largest_weight = -LOWEST * LARGEST_FACTOR

    @classmethod
    def write(cls, b: Builder, weight: StoredWeight) -> ir.Value:
        assert weight.levels is not None and weight.grid is not None
        levels = b.constant(weight.levels.astype(ir.DataType.INT4.numpy()), "levels")
        if groups := weight.grid.groups:
            factors = b.Cast(b.constant(groups.factors, "groups"), to=ir.DataType.FLOAT)
            value = b.DequantizeLinear(levels, factors, axis=groups.axis, block_size=groups.size)
        else:
            value = b.DequantizeLinear(levels, 1.0)
        return write_factors(b, value, weight.grid.factors)

    @classmethod
    def read(cls, value: ir.Value, values: np.ndarray) -> StoredWeight | None:
        if (found := read_factors(value)) is None:
            return None
        (node, factors), groups = found, None
        levels, scale = constant_of(node.inputs[0]), node.inputs[1]
        if levels is None or levels.dtype != ir.DataType.INT4.numpy() or levels.shape != values.shape:
            return None
        if size := node.attributes.get_int("block_size"):
            cast = scale.producer() if scale else None
            whole = constant_of(cast.inputs[0]) if cast and cast.op_type == "Cast" else None
            if whole is None or whole.dtype != np.uint8 or whole.max() > LARGEST_FACTOR:
                return None
            axis = node.attributes.get_int("axis", 1) % values.ndim
            groups = GroupScales(whole, axis, size, values.shape[axis])
        elif not np.array_equal(constant_of(scale), 1):  # type: ignore[arg-type]
            return None
        return StoredWeight(values, cls.name, levels.astype(np.int8), Grid(LOWEST, HIGHEST, factors, groups))

    @classmethod
    def accepts(cls, matrix: Matrix) -> bool:
        """Its groups of scales would break a symmetry."""
        return matrix.takes_integers and matrix.positions.shape[-1] <= DEEPEST and not matrix.symmetry

    @classmethod
    def grid(cls, values: np.ndarray, positions: Positions, columns: np.ndarray | None = None) -> Grid:
        """A weight whose rows have no such groups, as in some convolutions, gets one scale for each row."""
        scaled, others = (values, ()) if columns is None else (values / columns, (columns,))
        tiny = np.finfo(np.float32).tiny
        if (axis := _grouped_axis(values.shape, positions)) is None:
            rows = largest_along(np.maximum(scaled / HIGHEST, scaled / LOWEST), positions, 1)
            return Grid(LOWEST, HIGHEST, (np.maximum(rows, tiny), *others))
        steps = GroupScales(_best_steps(scaled, axis), axis, GROUP, values.shape[axis])
        rows = np.maximum(largest_along(steps.for_each_element(), positions, 1) / LARGEST_FACTOR, tiny)
        factors = np.rint(steps.factors / rows).clip(1, LARGEST_FACTOR).astype(np.uint8)
        return Grid(LOWEST, HIGHEST, (rows, *others), steps._replace(factors=factors))

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        # Blocks that begin in the middle of a group take each half of it as a run.
        halved = layout.blocks > 1 and layout.block_depth % GROUP == CHUNK
        super().__init__(layout, isa, isa.short_dot or isa.dot, CHUNK if halved else GROUP)
        self.weight_offset = -LOWEST
        # A load holds this many steps: the first half of their weights in its low nibbles, the second in its high ones.
        self.load_steps = 2 if self.dot.depth < CHUNK else 1
        self.steps, self.unrolled_steps = round_up(self.steps, self.load_steps), self.run_steps
        self.load_bytes = self.load_steps * layout.lanes * self.dot.depth // 2

    @property
    def closing_mix(self) -> Mix:
        return mixed((super().closing_mix, 1), (self.on_integers({Op.VECTOR_LOAD: 0.5, Op.SHIFT: 2, Op.PRODUCT: 1}), 1))

    @property
    def weights_mix(self) -> Mix:
        nibbles = self.on_integers({Op.LOGIC: 0.5 if self.isa.by_lane else 1, Op.SHIFT: 0.5})
        return mixed((super().weights_mix, 1), (nibbles, max(self.dot.depth / 4, 1)))

    def fields(self) -> list[tuple[str, str, tuple[int, ...]]]:
        layout, (*constants, _) = self.layout, super().fields()
        loads = (layout.blocks * self.steps // self.load_steps, layout.vectors, self.load_bytes)
        factors = (round_up(layout.blocks * self.runs * layout.vectors, 4), layout.lanes)  # whole vectors of 32 bits
        return [*constants, ("factors", "uint8", factors), ("weights", "uint8", loads)]

    def pack_weights(self, panels: np.ndarray, ordered: np.ndarray, matrix: Matrix) -> None:
        count, _, vectors, _ = ordered.shape
        by_load = ordered.view(np.uint8).reshape(count, -1, self.load_steps, vectors, ordered.shape[-1])
        low, high = np.split(by_load.swapaxes(2, 3).reshape(count, -1, vectors, by_load[0, 0, :, 0].size), 2, -1)
        panels["weights"] = low | high << 4

        assert matrix.weight.grid is not None
        groups = matrix.weight.grid.groups
        each = matrix.take(groups.for_each_element() if groups else np.ones((), np.uint8))
        by_run = self.by_step(each, self.runs, self.run_depth)  # 0 where the matrix has no weight
        factors = by_run.max(-1, keepdims=True)
        if ((by_run != factors) & (by_run != 0)).any():
            raise matrix.refusal(f"scales that change within a group of {GROUP} inputs")
        panels["factors"][:, : factors.shape[1] * vectors] = factors.reshape(count, -1, self.layout.lanes)

    def weights(self, panel: PointerLike, block: Value, vector: int, step: DepthStep) -> Value:
        tir, vectors = self.tir, self.layout.vectors
        load, place = divmod(step.offset, self.load_steps)
        before = block * self.steps + step.first  # whole loads
        first = panel + (before >> self.load_steps - 1) * (vectors * self.load_bytes)
        loaded = tir.once(self.field(first, "weights", load * vectors + vector))
        nibbles = [loaded & tir.like(loaded, 15), loaded >> tir.like(loaded, 4)]
        if self.isa.lanes == 1 and self.load_bytes == 4:  # without vectors, a word at a time
            word = tir.reinterpret(loaded, "uint32")
            nibbles = [each & tir.like(word, 0x0F0F0F0F) for each in (word, word >> tir.like(word, 4))]
        own = nibbles[place] if self.load_steps == 2 else tir.joined(nibbles)
        return self.operand(tir.reinterpret(own, "int8"))

    def close(
        self, total: Value, sums: list[Value], row: Row, panel: PointerLike, block: Value, vector: int, run: Value
    ) -> Value:
        factors = self.field(panel, "factors", (block * self.runs + run) * self.layout.vectors + vector)
        return total + self.dot.finish_times(self.tir, sums, self.tir.convert(factors, "int32"))


def _grouped_axis(shape: tuple[int, ...], positions: Positions) -> int | None:
    """The axis whose groups are every matrix's runs of columns, if there is one."""

    def fits(axis: int, matrix: np.ndarray) -> bool:
        index = list(np.unravel_index(np.maximum(matrix, 0), shape))
        index[axis] = index[axis] // GROUP
        groups = np.where(matrix >= 0, np.ravel_multi_index(index, shape), -1)
        runs = np.pad(groups, [(0, 0), (0, -matrix.shape[1] % GROUP)], constant_values=-1).reshape(-1, GROUP)
        return bool(((runs == runs.max(1, keepdims=True)) | (runs < 0)).all())

    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    usable = all(matrix.shape[1] > 1 for matrix in positions)
    return next((axis for axis in axes if usable and all(fits(axis, matrix) for matrix in positions)), None)


def _best_steps(values: np.ndarray, axis: int) -> np.ndarray:
    """For each group along `axis`, the step that leaves the least squared error."""
    last = np.moveaxis(values, axis, -1)
    padded = np.pad(last, [*[(0, 0)] * (last.ndim - 1), (0, -last.shape[-1] % GROUP)])
    groups = padded.reshape(*last.shape[:-1], -1, GROUP)
    whole = np.maximum(groups / HIGHEST, groups / LOWEST).max(-1, keepdims=True)
    levels = groups / np.where(whole > 0, whole, 1)
    errors = [np.square(np.rint(levels / s).clip(LOWEST, HIGHEST) * s - levels).sum(-1) for s in _STEP_SHARES]
    return np.moveaxis(whole[..., 0] * _STEP_SHARES[np.argmin(errors, 0)], -1, axis)
