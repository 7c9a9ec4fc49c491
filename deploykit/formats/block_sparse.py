"""int8 weights of which only the blocks that are not all zero are packed and multiplied.

In ONNX they are plain int8 weights with their zeros in place, and the results are those of the dense formats.

A strip is as many units of one gate as a block is high. It has a list of blocks for each run of columns, and a byte
for each block tells its place in the run. The kernel takes a round of 16 columns at a time:

    header | panels: constants, and where each list starts | each round's weights | each round's places

A block that is as wide as a step of the dot product finds its activations where the row was prepared. Those of
narrower blocks are first gathered there, list by list, from a plain copy of the row's levels. Where blocks of 4
columns fill only part of a vector, `_looked_up` picks their activations from registers.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from deploykit.formats.base import DepthStep, PointerLike, Row
from deploykit.formats.int8 import Int8, Int8Weights, Int8x15
from deploykit.formats.matrix import Matrix, PanelLayout
from deploykit.formats.registry import weight_format
from deploykit.formats.sparsity import ROUND, diagonal_of, in_blocks, stored_blocks
from deploykit.formats.sums import MOST_CHAINS, Totals, accumulate, end_step, merged
from deploykit.machines import Isa
from deploykit.machines.cores import Mix, Op, mixed
from deploykit.machines.isa.dots import PlainDot, ScalarDot, Value
from deploykit.symbolic.dims import round_up

_PLACES_IN_A_RUN = 256
_WORD = 4  # activations. With a look-up, a vector holds a whole round of as many units
_PREFETCHED = 1024  # bytes ahead. A core's own prefetcher falls behind among so many short loops


class _List(NamedTuple):
    """Of one strip's blocks in one run."""

    places: PointerLike
    run: Value
    first: Value  # its first round, among the whole matrix's
    rounds: Value


class BlockSparse(Int8Weights):
    """Goes before a dense int8 format among a class's bases."""

    for_tables = False

    @classmethod
    def accepts(cls, matrix: Matrix) -> bool:
        return super().accepts(matrix) and matrix.pattern is not None

    @classmethod
    def layout_for(cls, matrix: Matrix, lanes: int) -> PanelLayout:
        """A panel has whole strips, and enough of them to fill the vectors of what follows the product."""
        (_, units, _), pattern = matrix.positions.shape, matrix.pattern
        assert pattern is not None
        if lanes == 1 and pattern.width >= 4:  # the registers hold no more sums, so taller blocks would only add code
            pattern = replace(pattern, height=4)
        if pattern.height < lanes == ROUND and pattern.width > _WORD:  # a look-up is faster than two loads
            pattern = replace(pattern, width=_WORD)
        own_lanes, panel_units = min(lanes, pattern.height), max(pattern.height, lanes)
        panels, groups = -(-units // panel_units), panel_units // own_lanes
        dense = replace(matrix, blocks=1).layout(cls.name, lanes)
        return replace(dense, panels=panels, groups=groups, lanes=own_lanes, pattern=pattern)

    @classmethod
    def element_bytes(cls, values: np.ndarray) -> int:
        """About: the places depend on the blocks' size, which only a matrix tells."""
        return round(np.count_nonzero(values) * (1 + 1 / ROUND))

    def __init__(self, layout: PanelLayout, isa: Isa) -> None:
        super().__init__(layout, self._with_sparse_dots(isa))  # type: ignore[call-arg]
        assert layout.pattern is not None
        self.pattern = pattern = layout.pattern
        self.run_depth = min(self.run_depth, _PLACES_IN_A_RUN * pattern.width)
        self.unrolled_steps = self.steps  # the lists' own loops are priced below
        self.gathers = pattern.width < self.dot.depth
        self.strip_vectors = pattern.height // layout.lanes
        self.strips = layout.vectors // self.strip_vectors  # of a panel
        self.lists = layout.blocks * self.strips * self.runs  # likewise
        self.vectors_together = min(self.strip_vectors, 1 << max(self.most_sums, 1).bit_length() - 1)
        # Where a strip fills only part of a vector, several steps lie side by side in it.
        self.steps_together = isa.lanes // layout.lanes if isa.sparse_dots and not isa.fixed_point else 1
        self.look_up = isa.sparse_dots.look_up if isa.sparse_dots and self.steps_together > 1 else None
        if not (pattern.width == self.dot.depth == _WORD and layout.block_depth >= _WORD * isa.lanes):
            self.look_up = None
        self.plain_type = "int16" if self.top_activation > 127 or isa.fixed_point else "int8"

    @classmethod
    def _with_sparse_dots(cls, isa: Isa) -> Isa:
        """A correction for a whole row's activations does not suit sums that skip some of them."""
        dot, wide_dot = isa.dot, isa.wide_dot
        if (own := isa.sparse_dots) and not isa.fixed_point:
            dot, wide_dot = own.for_seven_bits if cls.top_weight <= 64 else own.dot, own.wide_dot
        elif dot.needs_correction:
            dot = wide_dot = (ScalarDot if isa.lanes == 1 else PlainDot)(sums=dot.sums)
        return replace(isa, dot=dot, wide_dot=wide_dot, reloads_addends=False, dot_loop=None)

    def on(self, faster: Isa) -> None:
        """Its loads bound it, so a faster dot product gains nothing."""

    # Cost, for each step of the dense matrix

    @property
    def packed_bytes(self) -> int:
        layout, pattern = self.layout, self.pattern
        weights = pattern.density * layout.gates * layout.units * layout.blocks * round_up(layout.block_depth, ROUND)
        return self._weights_offset + round(weights * (1 + 1 / (pattern.height * pattern.width)))

    @property
    def step_mix(self) -> Mix:
        return mixed((super().step_mix, self.pattern.density / self.steps_together))

    @property
    def weights_mix(self) -> Mix:
        rounds, blocks = self.dot.depth / ROUND / self.vectors_together, ROUND // self.pattern.width
        finding = {Op.LOAD: -(-blocks // 4), Op.INTEGER: blocks + 3} if not self.gathers else {Op.INTEGER: 3}
        return mixed((mixed((super().weights_mix, 1 / self.steps_together), (finding, rounds)), self.pattern.density))

    @property
    def activations_mix(self) -> Mix:
        """A dense panel's vectors all share them, and here only a strip's do."""
        loads, blocks = self.on_integers({Op.VECTOR_LOAD: 1}), self.dot.depth / self.pattern.width
        loading = super().activations_mix if self.pattern.width >= ROUND or not self.isa.by_lane else loads
        gathering = mixed((loads, 1), (self.on_integers({Op.SHUFFLE: 1}), 1), ({Op.INTEGER: 1, Op.LOAD: 0.25}, 1))
        own = mixed((loading, 1 / self.vectors_together), (gathering, self.gathers * blocks / self.strip_vectors))
        return mixed((own, self.pattern.density * (self.layout.vectors if self.most_sums > 1 else 1)))

    @property
    def row_mix(self) -> Mix:
        each_list = mixed(({Op.LOAD: 2, Op.INTEGER: 6, Op.BRANCH: 2}, 1), (self.on_integers({Op.LOGIC: 6}), 1))
        return mixed((super().row_mix, 1), (each_list, self.layout.panels * self.lists))

    # Packing

    def fields(self) -> list[tuple[str, str, tuple[int, ...]]]:
        layout, (*constants, _) = self.layout, super().fields()
        vectors = (layout.vectors, layout.lanes)
        return [
            *constants,
            ("corrections", "int32", (layout.blocks * bool(self.dot.activation_offset), *vectors)),
            ("starts", "int32", (self.lists + 1, 1)),  # in rounds
            ("places", "int32", (1, 1)),  # where those of the first round of all lie
            ("first_column", "int32", (int(self.pattern.diagonal), 1)),
            ("diagonal", "int8", (int(self.pattern.diagonal), *vectors)),
        ]

    @property
    def _weights_offset(self) -> int:
        return round_up(self.header_bytes + self.layout.panels * self.panel.itemsize, 64)

    def pack(self, matrix: Matrix) -> bytes:
        assert matrix.weight.levels is not None
        layout, levels = self.layout, matrix.take(matrix.weight.levels)
        panels = np.zeros(layout.panels, self.panel)
        panels["bias"], panels["scale"] = map(self.by_panel, self.unit_constants(matrix))
        if self.pattern.diagonal:
            on_diagonal = diagonal_of(*levels.shape[1:])
            panels["diagonal"][:, 0], levels = self.by_panel(levels[:, on_diagonal]), levels * ~on_diagonal
            panels["first_column"][:, 0, 0] = np.arange(layout.panels) * layout.groups * layout.lanes % layout.depth
        by_block = levels.reshape(*levels.shape[:2], layout.blocks, -1)
        if self.dot.activation_offset:
            panels["corrections"] = np.moveaxis(self.by_panel(by_block.sum(-1)), -1, 1) * -self.dot.activation_offset

        weights, places, rounds = self._lists(by_block)
        ends = np.cumsum(rounds).reshape(layout.panels, -1)
        panels["starts"][..., 0] = np.c_[np.r_[0, ends[:-1, -1]], ends]
        panels["places"] = self._weights_offset + weights.size
        front = self.pack_header(matrix).ljust(self.header_bytes, b"\0") + panels.tobytes()
        places = np.pad(places, (0, self.isa.lanes if self.look_up else 0))  # the last look-up reads a whole vector
        return front.ljust(self._weights_offset, b"\0") + weights.tobytes() + places.astype(np.uint8).tobytes()

    def _lists(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From `[gates, units, taps, depth]`: all lists' weights in order, their blocks' places, and their rounds."""
        layout, height, width = self.layout, self.pattern.height, self.pattern.width
        levels = np.pad(levels, [(0, 0), (0, layout.units - levels.shape[1]), (0, 0), (0, 0)])
        blocks = in_blocks(levels.swapaxes(1, 2), height, width, self.run_depth)
        blocks = blocks.reshape(layout.gates, layout.blocks, layout.panels, -1, *blocks.shape[3:])
        blocks = np.moveaxis(blocks, (0, 2), (3, 0)).reshape(layout.panels * self.lists, *blocks.shape[-3:])
        is_kept, counts = stored_blocks(blocks)
        # Blocks of zeros pad each list.
        lists, positions = np.nonzero(np.arange(is_kept.shape[1]) < counts[:, None])
        places = np.argsort(~is_kept, kind="stable")[lists, positions]
        by_round = blocks[lists, places].reshape(-1, ROUND // width, height, width).swapaxes(1, 2)
        by_step = by_round.reshape(-1, self.strip_vectors, layout.lanes, ROUND // self.dot.depth, self.dot.depth)
        weights = self.dot.order_weights(np.moveaxis(by_step, 3, 1)) if len(by_step) else by_step
        if self.look_up:  # unit by unit, so that the vector's quarters all take the same activations
            weights = by_round.reshape(-1, _WORD, height // _WORD, ROUND).swapaxes(1, 2)
        return weights, places, counts * width // ROUND

    # Arithmetic

    def _plain(self, row: Row, column: Value) -> PointerLike:
        """Behind the prepared levels, and behind the gain that waits for them."""
        return self._first_sum(row, 2) + column * np.dtype(self.plain_type).itemsize

    def store_levels(self, row: Row, column: Value, levels: Value) -> None:
        if self.gathers or self.pattern.diagonal:
            self._plain(row, column).write(self.tir.convert(levels, self.plain_type))
        if not self.gathers:
            super().store_levels(row, column, levels)

    @property
    def most_rows(self) -> int:
        if self.look_up:
            return self.most_sums * _WORD // self.layout.lanes
        return max(self.most_sums // self.vectors_together, 1) if self.isa.lanes > 1 else 1

    def totals(self, panel: PointerLike, rows: Sequence[Row], block: Value = 0) -> list[list[Value]]:
        tir, layout = self.tir, self.layout
        held = [tir.registers(layout.vectors, tir.type_of(self.no_total())) for _ in rows]
        places = self.header + self._number(panel, "places", 0)

        def vector_of(stack: Value, gate: Value, position: Value) -> Value:
            return tir.index((stack * self.strip_vectors + position) * layout.gates + gate)

        for stack, gate in self._strips(unrolled=bool(self.isa.sparse_dots) and len(rows) == 1):
            with tir.loop(self.strip_vectors) as position:
                vector = vector_of(stack, gate, position)
                for row, totals in zip(rows, held, strict=True):
                    tir.store(totals, vector, self._beside_blocks(panel, row, block, vector))
            with tir.loop(self.runs) as run:
                number = (block * self.strips + stack * layout.gates + gate) * self.runs + run
                first, end = (self._number(panel, "starts", number + each) for each in (0, 1))
                own = _List(places + first * (ROUND // self.pattern.width), run, first, end - first)
                for row in rows if self.gathers else ():
                    self._gather(row, own)
                with tir.loop(self.strip_vectors // self.vectors_together) as part:
                    positions = [part * self.vectors_together + each for each in range(self.vectors_together)]
                    found = self._looked_up(rows, own) if self.look_up else self._sums(rows, own, positions)
                    for (line, place), sums in found.items():
                        totals, vector = held[line], vector_of(stack, gate, positions[place])
                        total = self.close(totals[vector], sums, rows[line], panel, block, vector, run)
                        tir.store(totals, vector, total)
        return [[totals[vector] for vector in range(layout.vectors)] for totals in held]

    def _strips(self, unrolled: bool) -> Iterator[tuple[Value, Value]]:
        """Each strip of a panel: its place among those of its gate, and that gate. Unrolled, short lists overlap."""
        tir, gates = self.tir, self.layout.gates
        if unrolled:
            yield from (divmod(strip, gates) for strip in range(self.strips))
            return
        with tir.loop(self.strips // gates) as stack, tir.loop(gates) as gate:
            yield stack, gate

    def _number(self, panel: PointerLike, name: str, position: Value) -> Value:
        return self.tir.once(self.tir.convert(self.field(panel, name, position), self.tir.index_type()))

    def _beside_blocks(self, panel: PointerLike, row: Row, block: Value, vector: Value) -> Value:
        """What a vector's total has from the diagonal, and to undo the activations' offset."""
        tir, layout, total = self.tir, self.layout, self.no_total()
        if self.dot.activation_offset:
            total = self.field(panel, "corrections", block * layout.vectors + vector)
        if self.pattern.diagonal:
            column = self._number(panel, "first_column", 0) + tir.divide(vector, tir.index(layout.gates)) * layout.lanes
            factors = (
                self.field(panel, "diagonal", vector),
                self._plain(row, column).read(layout.lanes, self.plain_type),
            )
            total += tir.convert(tir.multiply(*(tir.convert(x, "int32") for x in factors)), tir.element_of(total))
        return total

    def _places(self, own: _List, round: Value) -> list[Value]:
        """Of one round's blocks, counted in blocks from the row's first column."""
        tir, count = self.tir, ROUND // self.pattern.width
        # Beside vectors, shifts cost less than loads. A core with `sparse_dots` has the ports for two loads in four.
        size = min(count, 2 if self.isa.sparse_dots else 4) if self.isa.lanes > 1 else 1
        words = ((own.places + (round * count + each)).read(1, f"uint{8 * size}") for each in range(0, count, size))
        shifted = (word >> tir.like(word, 8 * each) for word in map(tir.once, words) for each in range(size))
        first = own.run * (self.run_depth // self.pattern.width)
        return [tir.once(tir.convert(tir.convert(x, "uint8"), tir.index_type()) + first) for x in shifted]

    def _gather(self, row: Row, own: _List) -> None:
        tir, width = self.tir, self.pattern.width
        size = width * np.dtype(self.plain_type).itemsize
        word = min(size, 4)
        with tir.loop(own.rounds) as round:
            blocks = (self._plain(row, place * width) for place in self._places(own, round))
            words = [(block + first).read(1, f"int{8 * word}") for block in blocks for first in range(0, size, word)]
            levels = tir.convert(tir.reinterpret(tir.once(tir.joined(words)), self.plain_type), "int32")
            super().store_levels(row, round * ROUND, tir.once(levels))

    def _sums(self, rows: Sequence[Row], own: _List, positions: Sequence[Value]) -> Totals:
        """For each row and each of a strip's vectors at `positions`: the accumulators after one list."""
        tir, together = self.tir, self.steps_together
        size = together * self.layout.lanes * self.dot.depth
        zeros = [tir.padded(each, together * tir.lanes_of(each)) for each in self.start(rows[0], 0)]
        pairs = [(row, place) for row in range(len(rows)) for place in range(len(positions))]
        count = min(self.sums_in_flight // (len(pairs) * len(zeros)), ROUND // self.dot.depth // together, MOST_CHAINS)
        chains = [{pair: list(map(tir.Variable, zeros)) for pair in pairs} for _ in range(max(count, 1))]
        with tir.loop(own.rounds) as round:
            if self.isa.sparse_dots:
                tir.keep_rolled()
            packed, steps = self._weights_of(own, round), self._steps(own, round)
            for number in range(len(steps) // together):
                places = (packed + (number * self.strip_vectors + position) * size for position in positions)
                weights = [self.operand(self.read_in_parts(place, size, "int8", self.dot.loads)) for place in places]
                activations = [self._side_by_side(row, steps[number * together :][:together]) for row in rows]
                for (row, place), sums in chains[number % len(chains)].items():
                    accumulate(self, sums, activations[row], weights[place])
                end_step(self, chains[number % len(chains)].values())
        totals = {pair: merged(tir, [chain[pair] for chain in chains]) for pair in pairs}
        return {
            pair: [tir.fold(tir.add, each, tir.lanes_of(each) // together) for each in sums]
            for pair, sums in totals.items()
        }

    def _weights_of(self, own: _List, round: Value) -> PointerLike:
        return self.header + (self._weights_offset + (own.first + round) * (self.pattern.height * ROUND))

    def _looked_up(self, rows: Sequence[Row], own: _List) -> Totals:
        """`_sums`, with no load for each block. A look-up finds a word for each lane: several rounds' worth."""
        assert self.look_up is not None
        tir, lanes, blocks, parts = self.tir, self.isa.lanes, ROUND // _WORD, self.layout.lanes // _WORD
        rounds, size = lanes // blocks, _WORD * lanes
        firsts, starts = [row.slot + own.run * self.run_depth for row in rows], range(0, self.run_depth, size)
        tables = [[tir.once((first + start).read(lanes, "int32")) for start in starts] for first in firsts]
        zero, chains = tir.constant(0, "int32", lanes), 2 if len(rows) == 1 else 1
        sums = [[[tir.Variable(zero) for _ in range(parts)] for _ in range(chains)] for _ in rows]
        with tir.loop(tir.divide(own.rounds + (rounds - 1), tir.index(rounds))) as group, ExitStack() as conditions:
            places = tir.once(tir.convert((own.places + group * lanes).read(lanes, "uint8"), "int32"))
            found = [tir.once(self.look_up(tir, table, places)) for table in tables]
            for each in range(rounds):
                if each:
                    conditions.enter_context(tir.when(group * rounds + each < own.rounds))
                spread = [each * blocks + lane % blocks for lane in range(lanes)]
                activations = [tir.once(tir.shuffle([words], spread)) for words in found]
                for part in range(parts):
                    packed = self._weights_of(own, group * rounds + each) + part * size
                    (packed + _PREFETCHED).prefetch()
                    weights = self.operand(packed.read(size, "int8"))
                    for line, x in zip(sums, activations, strict=True):
                        accumulate(self, [line[each % chains][part]], x, weights)
        return {(row, 0): [self._by_unit(merged(tir, line))] for row, line in enumerate(sums)}

    def _by_unit(self, sums: Sequence[Value]) -> Value:
        """Add each unit's four neighbouring lanes. The vectors take turns to give a unit, so shuffles are short."""
        tir, lanes = self.tir, np.arange(len(sums) * self.isa.lanes).reshape(len(sums), -1, 2, 2)
        low, high = (tir.shuffle(sums, half.ravel().tolist()) for half in lanes.transpose(2, 1, 0, 3))
        pairs = tir.once(tir.reinterpret(low + high, "int64"))
        return tir.convert(pairs + (pairs >> 32), "int32")

    def _side_by_side(self, row: Row, steps: Sequence[DepthStep]) -> Value:
        """The steps' activations, each in its own lanes."""
        first, *others = (self.activations(row, step) for step in steps)
        if others and isinstance(first, list):  # one operand for each plane
            return [self.tir.once(self.tir.joined(planes)) for planes in zip(first, *others, strict=True)]
        return self.tir.once(self.tir.joined([first, *others])) if others else first

    def _steps(self, own: _List, round: Value) -> list[DepthStep]:
        """Where each step of a round finds its activations."""
        count = (ROUND if self.gathers else self.pattern.width) // self.dot.depth
        places = [round] if self.gathers else self._places(own, round)
        return [DepthStep(place * count, offset, count) for place in places for offset in range(count)]


@weight_format
class Int8Sparse(BlockSparse, Int8):
    name, trial_kernel = "int8sparse", "int8"


@weight_format
class Int7Sparse(BlockSparse, Int8):
    """Levels from -64 to 64, for dot products that add two products in 16 bits whatever the activations are."""

    name, trial_kernel, top_weight = "int7sparse", "int8", 64


@weight_format
class Int8x15Sparse(BlockSparse, Int8x15):
    name, trial_kernel = "int8x15sparse", "int8x15"
