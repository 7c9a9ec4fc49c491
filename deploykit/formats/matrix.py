"""A layer's weights as the matrix that its kernel multiplies by."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.formats.sparsity import LARGEST_SHARE, BlockPattern, find_pattern
from deploykit.formats.stored import StoredWeight
from deploykit.symbolic.dims import round_up

# Narrower matrices run in float whatever they are stored in: preparing integer activations costs more than it saves.
FEWEST_INTEGER_UNITS = 8
# Sums of this many products of ±127 still fit in 32 bits.
DEEPEST_INTEGER_PRODUCT = (1 << 31) // 127**2
# Blocks are whole vectors on every instruction set, so that all of them round the same activations together.
BLOCK_GRAIN = 16


@dataclass(frozen=True)
class PanelLayout:
    """How a matrix is cut: into panels of `groups` times `gates` vectors, each for `lanes` units."""

    precision: str
    depth: int
    panels: int
    groups: int
    gates: int
    lanes: int
    blocks: int = 1  # along the depth. Each block of a row is quantized on its own
    unit_blocks: int = 1  # the two-step sweep cuts a square matrix alike along both sides
    level_bytes: int = 2  # the most that any format takes for one activation
    pattern: BlockPattern | None = None  # of a sparse format

    @property
    def block_depth(self) -> int:
        return (self.depth if self.unit_blocks == 1 else self.units) // self.blocks

    @property
    def fresh_depth(self) -> int:
        """What each row adds to be quantized. A convolution's other taps are pixels that earlier rows have had."""
        return self.block_depth * self.unit_blocks

    @property
    def slot_bytes(self) -> int:
        """The scratch memory that any format may use for one block of one row."""
        depth = round_up(self.block_depth, 16)
        plain_copy = 2 * depth if self.pattern else 0
        return self.level_bytes * depth + plain_copy + round_up(depth // 4 + 4, 16)

    @property
    def vectors(self) -> int:
        return self.groups * self.gates

    @property
    def units(self) -> int:
        return self.panels * self.groups * self.lanes


@dataclass(frozen=True)
class Matrix:
    """Row `(gate, unit)` and column `k` hold element `positions[gate, unit, k]` of `weight`, or 0 where that is -1."""

    node: str
    input: int
    weight: StoredWeight
    positions: np.ndarray
    bias: np.ndarray  # [gates, units]
    blocks: int = 1  # along each side, for the two-step sweep
    taps: int = 1  # of a convolution whose kernel takes its rows a pixel at a time
    fixed_point: bool = False  # whether its core has no FPU, where integers pay however few its units are
    # Of filters that are symmetric (1) or antisymmetric (-1), `positions` has only the first half of the taps.
    symmetry: int = 0

    def take(self, elements: np.ndarray) -> np.ndarray:
        """Arrange an array that broadcasts to the weight's shape as the matrix."""
        flat = np.broadcast_to(elements, self.weight.values.shape).ravel()
        return np.append(flat, flat.dtype.type(0))[self.positions]

    @property
    def mirrored(self) -> np.ndarray:
        """With a `symmetry`: for each of `positions`, that of the tap which is as far from the filter's other end."""
        taps = self.weight.values[0].size
        return self.positions + (taps - 1 - 2 * (self.positions % taps))

    @property
    def takes_integers(self) -> bool:
        _, units, depth = self.positions.shape
        is_suited = not np.isnan(self.bias).any() if self.fixed_point else units >= FEWEST_INTEGER_UNITS
        return is_suited and depth <= DEEPEST_INTEGER_PRODUCT

    @cached_property
    def pattern(self) -> BlockPattern | None:
        """Of its zeros, if it was pruned in blocks."""
        if np.count_nonzero(self.weight.elements) > LARGEST_SHARE * self.weight.values.size:
            return None
        return find_pattern(self.take(self.weight.elements != 0), self.taps)

    def scales(self) -> tuple[np.ndarray, np.ndarray]:
        """The grid's factors, as one for each row and one for each column."""
        assert self.weight.grid is not None
        gates, units, depth = self.positions.shape
        rows, columns = np.ones((gates, units, 1), np.float32), np.ones((1, 1, depth), np.float32)
        held = self.positions >= 0
        for factor in map(self.take, self.weight.grid.factors):
            for scale, others in ((rows, (2,)), (columns, (0, 1))):
                shared = factor.max(others, keepdims=True)
                if ((factor == shared) | ~held).all():
                    scale *= shared
                    break
            else:
                raise self.refusal("scales that are neither for each output nor for each input")
        by_tap = (columns * held.any((0, 1))).reshape(self.taps, -1)
        return rows[..., 0], np.tile(by_tap.max(0), self.taps)

    def refusal(self, found: str) -> DeploykitError:
        return DeploykitError(
            f"the {self.weight.precision} weights of node {self.node!r} have {found}. Quantize the fp32 model again."
        )

    def layout(self, precision: str, lanes: int) -> PanelLayout:
        """Its geometry is the same in every dense precision."""
        gates, units, depth = self.positions.shape
        lanes = min(lanes, max(4, 1 << (units - 1).bit_length()))
        vectors = -(-(units if self.blocks == 1 else round_up(units, self.blocks * BLOCK_GRAIN)) // lanes)
        # Four vectors a panel suit every register file. Three or five do where they need less padding.
        groups = 1 if gates > 1 else vectors if vectors < 3 else min((4, 3, 5), key=lambda n: -vectors % n)
        panels = -(-vectors // groups)
        blocks, level_bytes = self.blocks * self.taps, 4 if self.fixed_point else 2
        return PanelLayout(precision, depth, panels, groups, gates, lanes, blocks, self.blocks, level_bytes)
