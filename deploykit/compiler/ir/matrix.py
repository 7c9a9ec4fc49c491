"""A layer's weights as the matrix that its kernel multiplies by."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from deploykit.compiler.ir.kernel import Layout
from deploykit.graph.weights import StoredWeight
from deploykit.symbolic.dims import round_up

# Narrower matrices run in float whatever they are stored in: preparing integer activations costs more than it saves.
FEWEST_INTEGER_UNITS = 9
# Sums of this many products of ±127 still fit in 32 bits.
DEEPEST_INTEGER_PRODUCT = (1 << 31) // 127**2
# Blocks are whole vectors on every instruction set, so that all of them round the same activations together.
BLOCK_GRAIN, SMALLEST_BLOCK, MOST_PADDING = 16, 48, 1.07


@dataclass(frozen=True)
class Matrix:
    """Row `(gate, unit)` and column `k` hold element `positions[gate, unit, k]` of `weight`, or 0 where that is -1."""

    node: str
    input: int
    weight: StoredWeight
    positions: np.ndarray
    bias: np.ndarray  # [gates, units]
    blocks: int = 1

    def take(self, elements: np.ndarray) -> np.ndarray:
        """Arrange an array that broadcasts to the weight's shape as the matrix."""
        flat = np.broadcast_to(elements, self.weight.values.shape).ravel()
        return np.append(flat, flat.dtype.type(0))[self.positions]

    @property
    def takes_integers(self) -> bool:
        _, units, depth = self.positions.shape
        return units >= FEWEST_INTEGER_UNITS and depth <= DEEPEST_INTEGER_PRODUCT

    def scales(self) -> tuple[np.ndarray, np.ndarray] | None:
        """An int8 weight's factor for each row and for each column, if its factors fall apart that way."""
        gates, units, depth = self.positions.shape
        rows, columns = np.ones((gates, units, 1), np.float32), np.ones((1, 1, depth), np.float32)
        held = self.positions >= 0
        for factor in map(self.take, self.weight.factors):
            for scale, others in ((rows, (2,)), (columns, (0, 1))):
                shared = factor.max(others, keepdims=True)
                if ((factor == shared) | ~held).all():
                    scale *= shared
                    break
            else:
                return None
        return rows[..., 0], columns[0, 0] * held.any((0, 1))

    @property
    def precision(self) -> str:
        if self.weight.levels is None or (self.takes_integers and self.scales() is not None):
            return self.weight.precision
        return "fp32"

    def layout(self, lanes: int) -> Layout:
        """Its geometry is the same in every precision."""
        gates, units, depth = self.positions.shape
        lanes = min(lanes, max(4, 1 << (units - 1).bit_length()))
        vectors = -(-(units if self.blocks == 1 else round_up(units, self.blocks * BLOCK_GRAIN)) // lanes)
        # Four vectors a panel suit every register file. Three or five do where they need less padding.
        groups = 1 if gates > 1 else vectors if vectors < 3 else min((4, 3, 5), key=lambda n: -vectors % n)
        return Layout(self.precision, depth, -(-vectors // groups), groups, gates, lanes, self.blocks)


def blocks_for(units: int) -> int:
    """How to cut a recurrent matrix for `kernel.Turn`: 1 where that saves too little, or pads too much."""

    def cost(blocks: int) -> float:
        padded = round_up(units, blocks * BLOCK_GRAIN)
        if padded > MOST_PADDING * units or padded < SMALLEST_BLOCK * blocks:
            return np.inf
        # The share of the matrix that a step loads, and the work of closing each block's sums.
        return (padded / units) ** 2 * ((blocks + 1) / (2 * blocks) + 8 * blocks / padded)

    return best if cost(best := min(range(2, 9), key=cost)) < 0.9 else 1
