"""What every weight format defines.

The class answers for a weight: its ONNX form, its rounding and its cost. An instance answers for one matrix on one
instruction set: its packing and its arithmetic.

A packed matrix is a header and then panels, in the order in which the kernel reads them. A panel holds its units'
constants and then, step by step along the depth, the weights of each of its vectors of units. The kernel does this
for each row and vector:

    total = no_total()
    for run in the runs of `run_steps` steps:
        sums = start(row, run)
        for step in run:
            sums = multiply(sums, activations(row, step), weights(panel, block, vector, step))
        total = close(total, sums, row, panel, block, vector, run)
    result = result(panel, vector, rescale(row, total), field(panel, "bias", vector))
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from deploykit.formats.matrix import Matrix, PanelLayout
from deploykit.formats.stored import Grid, Positions, StoredWeight
from deploykit.graph.build import Builder
from deploykit.machines import Isa
from deploykit.machines.cores import Core, Mix, Op, mixed
from deploykit.machines.isa.dots import Tir, Value

# Beyond this many rows, a kernel reads its weights again.
ROWS_PER_PASS = 48


class PointerLike(Protocol):
    """An array, from some offset on."""

    @property
    def address(self) -> Value: ...
    def __add__(self, offset: Value) -> PointerLike: ...
    def read(self, count: int, dtype: str) -> Value: ...
    def write(self, value: Value) -> None: ...
    def prefetch(self) -> None: ...


class Row(NamedTuple):
    source: PointerLike  # its floats
    slot: PointerLike  # its `PanelLayout.slot_bytes` of scratch memory


class DepthStep(NamedTuple):
    """Step `first + offset` of a block, among `unrolled` steps whose code is unrolled together."""

    first: Value
    offset: int
    unrolled: int


class WeightFormat(ABC):
    name: ClassVar[str]
    bits: ClassVar[int]  # of one stored element
    trial_kernel: ClassVar[str]  # the format whose kernel gives the same results from this one's values
    exact: ClassVar[bool] = False  # whether it keeps every float32
    for_tables: ClassVar[bool] = True  # whether it is a way to store an embedding, which multiplies nothing
    opset: ClassVar[int] = 13  # the oldest that has its ONNX form
    # For the profile: the measured peak that bounds it, and how many of those multiply-adds each of its own takes.
    peak: ClassVar[tuple[str, float]] = ("fp32", 1)
    result_type: ClassVar[str] = "float32"  # of `rescale` and `result`
    code_bytes: ClassVar[int] = 0  # that its kernel typically takes beyond a float one
    quick_gates: ClassVar[bool] = False  # whether its own error hides that of a cheaper tanh

    # The ONNX form

    @classmethod
    @abstractmethod
    def write(cls, b: Builder, weight: StoredWeight) -> ir.Value:
        """Standard nodes whose result is `weight.values`."""

    @classmethod
    def for_products(cls, b: Builder, value: ir.Value, weight: StoredWeight) -> ir.Value:
        """What `write` gave, as a product should read it, and no embedding. `read` takes either."""
        return value

    @classmethod
    @abstractmethod
    def read(cls, value: ir.Value, values: np.ndarray) -> StoredWeight | None:
        """The parts of `value`, which works out to `values`. None if it is not in this format."""

    # Rounding

    @classmethod
    def accepts(cls, matrix: Matrix) -> bool:
        """Whether its kernel takes a matrix of this shape."""
        return True

    @classmethod
    def layout_for(cls, matrix: Matrix, lanes: int) -> PanelLayout:
        return matrix.layout(cls.name, lanes)

    @classmethod
    def element_bytes(cls, values: np.ndarray) -> int:
        """What a weight's elements take, without scales or padding."""
        return -(-values.size * cls.bits // 8)

    @classmethod
    def grid(cls, values: np.ndarray, positions: Positions, columns: np.ndarray | None = None) -> Grid | None:
        """What `values` are rounded to, if that is whole levels. `columns` is a factor for each input channel."""
        return None

    @classmethod
    def from_levels(cls, levels: np.ndarray, grid: Grid) -> StoredWeight:
        levels = levels.clip(grid.lowest, grid.highest).astype(np.int8)
        return StoredWeight(levels * grid.step, cls.name, levels, grid)

    @classmethod
    @abstractmethod
    def nearest(
        cls, values: np.ndarray, positions: Positions, columns: np.ndarray | None = None
    ) -> StoredWeight | None:
        """Each element rounded on its own. None if the format cannot hold them."""

    @classmethod
    def round_activations(cls, rows: np.ndarray) -> np.ndarray:
        """`[rows, depth]` about as its kernel sees them, for estimating its error."""
        return rows

    # Cost

    def cost(self, core: Core, passes: float, rows: float, between: Mapping[float, float] | None = None) -> float:
        """The cycles that `rows` rows take, when they arrive in `passes` calls of the kernel.

        `between` says what else is read from one pass to the next: its bytes, and the share of the passes.
        """
        layout, vector_bytes = self.layout, 4 * self.layout.lanes
        share = (layout.unit_blocks + 1) / (2 * layout.unit_blocks)  # of the matrix, which a two-step sweep loads
        sweeps, size = max(passes, rows / ROWS_PER_PASS) * share, self.packed_bytes
        first = sum(part * core.loading(size, size + others) for others, part in (between or {0: 1}).items())
        loading = passes * share * first + (sweeps - passes * share) * core.loading(size, size)

        height = min(self.most_rows, self.isa.tallest_tile)
        tiles = max(sweeps * math.ceil(rows / (sweeps or 1) / height) if share == 1 else sweeps, rows / height)
        loading += (tiles - sweeps) * core.loading(size, self.panel.itemsize)  # each tile reads its panel again
        activations = rows / (layout.vectors if self.most_sums > 1 else 1)
        step = mixed((self.step_mix, rows), (self.weights_mix, tiles), (self.activations_mix, activations))
        steps = layout.panels * layout.vectors * layout.blocks * self.steps
        looping = {Op.INTEGER: 2 * tiles / layout.vectors / self.unrolled_steps}
        outside = core.issuing(self.row_mix, vector_bytes) * rows + passes * self.latency(core)
        return core.overlapped(steps * core.issuing(mixed((step, 1), (looping, 1)), vector_bytes), loading) + outside

    @property
    def packed_bytes(self) -> int:
        return self.header_bytes + self.layout.panels * self.panel.itemsize

    @property
    @abstractmethod
    def step_mix(self) -> Mix:
        """For one step of one vector and one row."""

    @property
    @abstractmethod
    def weights_mix(self) -> Mix:
        """For one step of one vector, however many rows share it."""

    @property
    @abstractmethod
    def activations_mix(self) -> Mix:
        """For one step of one row, however many vectors share it."""

    @property
    def row_mix(self) -> Mix:
        """For one row, outside the inner loop."""
        vectors = self.layout.panels * self.layout.vectors
        return mixed(({Op.VECTOR_LOAD: 1, Op.FLOAT_ADD: 1, Op.VECTOR_STORE: 1, Op.INTEGER: 2}, vectors))

    def latency(self, core: Core) -> float:
        """Of a pass, before its first multiply can start."""
        return 0

    # Packing

    steps: int  # in each block
    run_steps: int
    most_sums: int  # rows times vectors, that fit in registers
    header_bytes = 0

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        self.layout, self.isa = layout, isa
        self.unrolled_steps, self.sums_in_flight = isa.unrolled_steps, isa.sums_in_flight

    @abstractmethod
    def fields(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """Each part of a panel: its name, type and shape. The kernel reads the last axis as one vector."""

    @abstractmethod
    def pack(self, matrix: Matrix) -> bytes: ...

    @cached_property
    def panel(self) -> np.dtype:
        return np.dtype(self.fields(), align=True)  # or an odd number of weights would misalign the next one's floats

    def by_panel(self, rows: np.ndarray) -> np.ndarray:
        """`[gates, units, ...]` as `[panels, vectors, lanes, ...]`."""
        layout, rest = self.layout, rows.shape[2:]
        rows = np.pad(rows, [(0, 0), (0, layout.units - rows.shape[1]), *[(0, 0)] * len(rest)])
        grouped = rows.reshape(layout.gates, layout.panels, layout.groups, layout.lanes, *rest)
        return np.moveaxis(grouped, 0, 2).reshape(layout.panels, layout.vectors, layout.lanes, *rest)

    def by_step(self, elements: np.ndarray, steps: int, depth: int) -> np.ndarray:
        """`[gates, units, columns]` as `[panels, blocks * steps, vectors, lanes, depth]`, padded with zeros."""
        layout, rows = self.layout, elements.shape[:2]
        whole = np.pad(elements, [(0, 0), (0, 0), (0, layout.blocks * layout.block_depth - elements.shape[-1])])
        blocks = whole.reshape(*rows, layout.blocks, layout.block_depth)
        padded = np.pad(blocks, [(0, 0), (0, 0), (0, 0), (0, steps * depth - layout.block_depth)])
        return np.moveaxis(self.by_panel(padded.reshape(*rows, -1, depth)), 3, 1)

    def on(self, faster: Isa) -> WeightFormat | None:
        """Arithmetic for another instruction set that reads this one's packing, if there is any that is faster."""
        return None

    # Arithmetic

    def for_one_row(self) -> None:  # noqa: B027
        """Called before `begin`, in a kernel whose single row leaves most of the registers free."""

    def begin(self, tir: Tir, header: PointerLike) -> None:
        """Called once in each kernel, before the rest."""
        self.tir, self.header = tir, header

    def measure(self, row: Row, block: Value) -> None:  # noqa: B027  (floats need nothing)
        """Called for each block of each row, before `prepare`. Apart, each is short enough for rows to overlap."""

    def prepare(self, row: Row, block: Value) -> None:  # noqa: B027
        """Called for each block of each row, before it is multiplied."""

    @property
    @abstractmethod
    def most_rows(self) -> int:
        """Whose sums fit in registers together."""

    @abstractmethod
    def totals(self, panel: PointerLike, rows: Sequence[Row], block: Value = 0) -> list[list[Value]]:
        """The loop over one block of a panel's weights. For each row, each vector's total, yet to be rescaled."""

    @abstractmethod
    def no_total(self) -> Value: ...

    @abstractmethod
    def start(self, row: Row, run: Value) -> list[Value]:
        """The accumulators of one vector of units. Sets of them may be added element by element."""

    @abstractmethod
    def activations(self, row: Row, step: DepthStep) -> Value: ...

    @abstractmethod
    def weights(self, panel: PointerLike, block: Value, vector: int, step: DepthStep) -> Value: ...

    @abstractmethod
    def multiply(self, sums: list[Value], x: Value, weights: Value) -> list[Value]: ...

    @abstractmethod
    def close(
        self, total: Value, sums: list[Value], row: Row, panel: PointerLike, block: Value, vector: int, run: Value
    ) -> Value:
        """`total` with one more run's sums."""

    @abstractmethod
    def rescale(self, row: Row, total: Value, earlier: Value | None = None) -> Value:
        """One block's total, free of the row's own scale, and on top of the earlier blocks'."""

    @abstractmethod
    def result(self, panel: PointerLike, vector: int, total: Value, bias: Value) -> Value:
        """With the units' own scales, and their bias."""

    def offset_of(self, name: str) -> int:
        return self.panel.fields[name][1]  # type: ignore[index]

    def field(self, panel: PointerLike, name: str, vector: Value, loads: int = 1) -> Value:
        dtype, offset = self.panel[name], self.offset_of(name)
        count = dtype.shape[-1]
        return self.read_in_parts(
            panel + (offset + vector * (count * dtype.base.itemsize)), count, dtype.base.name, loads
        )

    def read_in_parts(self, place: PointerLike, count: int, dtype: str, loads: int) -> Value:
        part = count // loads
        return self.tir.joined(
            [(place + each * part * np.dtype(dtype).itemsize).read(part, dtype) for each in range(loads)]
        )

    def words(self, first: PointerLike, step: DepthStep, stride: int, count: int, dtype: str) -> Value:
        """A step's `count` values of 32 bits. Steps lie `stride` apart, and share a load where the machine can."""
        together = max(4 // count, 1) if self.isa.by_lane else 1
        lane = step.offset % together
        shared = min(together, step.unrolled - (step.offset - lane))
        loaded = (first + (step.first + (step.offset - lane)) * stride).read(shared * count, dtype)
        return loaded if shared == 1 else self.tir.shuffle([loaded], range(lane * count, (lane + 1) * count))
