"""The two-step sweep: a recurrence with one row, which loads each weight once for two steps.

One row is bound by the loads of its weights, not by the arithmetic. So the units are cut into blocks, and the square
recurrent matrix with them. A step finishes one block of units after another. The blocks that it has finished are
already part of the next step's input, so the weights in those columns can be multiplied by both states at once:

                  step t goes down          step t + 1 goes up
    columns         0   1   2                 0   1   2
    units 0         1   .   .                 1   2   2        2  loaded, and used for this step and the next
    units 1         2   1   .                 .   1   2        1  loaded, and used for this step alone
    units 2         2   2   1                 .   .   1        .  not loaded: the last step left its sum pending

With n blocks, a step loads (n + 1) / 2n of the matrix, and begins with the part that is still in cache. An opening
sweep before the first step only fills the pending sums. In an integer format, each block of the state is quantized
with a scale of its own.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from deploykit.compiler.distribution import products_in
from deploykit.compiler.emitter import Emitter, address
from deploykit.compiler.ir.expr import Const
from deploykit.compiler.ir.kernel import LoopRange, TwoStepSweep
from deploykit.compiler.ir.program import Block
from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.compiler.recurrence import Tile, step_by_step, substituted, with_products
from deploykit.formats import PanelLayout
from deploykit.formats.matrix import BLOCK_GRAIN
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, Symbol, round_up

FEWEST_STEPS = 4  # that pay for the opening sweep
SMALLEST_BLOCK, MOST_BLOCKS, MOST_PADDING = 48, 8, 1.07


def blocks_for(units: int) -> int:
    """How to cut a recurrent matrix: 1 where the sweep saves too little, or pads too much."""

    def cost(blocks: int) -> float:
        padded = round_up(units, blocks * BLOCK_GRAIN)
        if padded > MOST_PADDING * units or padded < SMALLEST_BLOCK * blocks:
            return math.inf
        # The share of the matrix that a step loads, and the work of closing each block's sums.
        return (padded / units) ** 2 * ((blocks + 1) / (2 * blocks) + 8 * blocks / padded)

    best = min(range(2, MOST_BLOCKS + 1), key=cost)
    return best if cost(best) < 0.9 else 1


class _Place(NamedTuple):
    step: Dim  # within the tile; the opening sweep is -1
    finished: Dim
    block: Dim


class Sweeps:
    """Runs a recurrence's steps as rounds that each finish one block of units.

    Every tile but the last has an even length, so the sweeps go on from one tile to the next.
    """

    def __init__(
        self, emit: Emitter, layout: PanelLayout, state: Callable[[Dim], LazyTensor], scratch: LazyTensor
    ) -> None:
        """`state` gives the input of a step, counted from the very first."""
        self.blocks, self.state = layout.blocks, state
        self.block = Symbol(0, layout.blocks - 1)  # what the step's product is written for
        self.pending = emit.allocate([layout.gates, layout.units], "float32")
        for x in (self.pending, scratch):  # they pass from tile to tile
            emit.store(x, LazyTensor.full(x.shape, Const(0, x.dtype)))

    def run(self, emit: Emitter, tile: Tile) -> None:
        opening = 1 if tile.done == 0 else emit.define(dims.most(1 - tile.done, 0), 0, 1)
        rounds = LoopRange.over((tile.steps.extent + opening) * self.blocks)

        def place(number: Dim) -> _Place:
            step, finished = number // self.blocks - opening, number % self.blocks
            goes_up = step % 2
            return _Place(step, finished, finished + goes_up * (self.blocks - 1 - 2 * finished))

        now, last = place(rounds.index), place(rounds.index - 1)
        sweep = TwoStepSweep(
            step=now.step,
            finished=now.finished,
            block=now.block,
            next_source=address(self.state(tile.done + now.step + 1)),
            pending=address(self.pending),
            fresh_source=address(self.state(tile.done + last.step + 1)),
            fresh_block=last.block,
            fresh_step=last.step + 1,
        )
        body = Block()
        for statement in tile.body:
            if any(product.layout.unit_blocks > 1 for product in products_in([statement])):
                placed = substituted([statement], {tile.steps.index: now.step, self.block: now.block})
                body += with_products(placed, lambda product: replace(product, sweep=sweep))
            else:  # it fetches or projects the step's frame, and the opening sweep has none of its own
                body += substituted([statement], {tile.steps.index: dims.most(now.step, 0)})
        step_by_step(emit, Tile(tile.done, rounds, body))
