"""A product's inner loop: a tile of rows times one panel, along the depth of one block."""

import itertools
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from deploykit.formats.base import DepthStep, PointerLike, Row, WeightFormat
from deploykit.machines.isa.dots import Tir, Value
from deploykit.machines.isa.inner_loops import InnerLoop

MOST_CHAINS, SHORTEST_CHAIN = 4, 4
Variable = Any  # `tir.Variable`
# The accumulators of each row and vector.
Sums = dict[tuple[int, int], list[Variable]]
Totals = dict[tuple[int, int], list[Value]]


class TiledFormat(WeightFormat):
    """Every weight is packed, and each step multiplies all of a panel's vectors."""

    tall_tile: tuple[int, int] | None = None  # as `Dot.tall_tile`
    inner_loop: InnerLoop | None = None  # in place of `activations`, `weights` and `multiply`, for the tiles it takes

    def streams(self, row: Row, step: Value) -> list[PointerLike]:
        """For `inner_loop`: the activations of each of a vector's accumulators, from this step on."""
        raise NotImplementedError

    @property
    def most_rows(self) -> int:
        whole = max(self.most_sums // self.layout.vectors, 1)
        if self.tall_tile and (self.layout.vectors % self.tall_tile[1] == 0 or 2 * whole < self.tall_tile[0]):
            return self.tall_tile[0]
        return whole

    def totals(self, panel: PointerLike, rows: Sequence[Row], block: Value = 0) -> list[list[Value]]:
        tir, vectors = self.tir, self.layout.vectors
        if len(rows) > self.most_rows:
            return [self.totals(panel, [row], block)[0] for row in rows]
        if self.most_sums > 1 and (len(rows) == 1 or len(rows) * vectors <= self.most_sums):
            return _Tile(self, panel, rows, block, range(vectors)).totals()
        # The registers hold the sums of only some vectors, so the others follow in a loop.
        together = self.tall_tile[1] if self.tall_tile else 1
        held = [tir.registers(vectors, tir.type_of(self.no_total())) for _ in rows]
        for part, count in tir.pieces(vectors, together):
            own = [part * together + each for each in range(count)]
            for totals, line in zip(held, _Tile(self, panel, rows, block, own).totals(), strict=True):
                for vector, total in zip(own, line, strict=True):
                    tir.store(totals, vector, total)
        return [[totals[vector] for vector in range(vectors)] for totals in held]


def accumulate(format: WeightFormat, sums: Sequence[Variable], x: Value, weights: Value) -> None:
    for each, result in zip(sums, format.multiply([each.value for each in sums], x, weights), strict=True):
        each.value = result


def end_step(format: WeightFormat, sums: Iterable[Sequence[Variable]]) -> None:
    """Where a step loads first, LLVM may order its multiplies, but not put its additions off."""
    if format.isa.loads_first:
        for each in itertools.chain(*sums):
            format.tir.in_order(each.value)


def merged(tir: Tir, chains: Sequence[Sequence[Variable]]) -> list[Value]:
    return [reduce(tir.add, (each.value for each in alike)) for alike in zip(*chains, strict=True)]


class _Tile:
    def __init__(
        self, format: TiledFormat, panel: PointerLike, rows: Sequence[Row], block: Value, vectors: Sequence[Value]
    ) -> None:
        self.format, self.panel, self.rows, self.block, self.vectors = format, panel, rows, block, vectors
        # Each pair of a row and a vector, in the order in which a step multiplies them. Operands are loaded on first
        # use, so the kind that there are fewer of stays in registers while the other passes through.
        self.pairs = list(itertools.product(range(len(rows)), range(len(vectors))))
        if format.isa.by_lane or len(rows) < len(vectors):
            self.pairs.sort(key=lambda pair: pair[1])

    def totals(self) -> list[list[Value]]:
        format, tir = self.format, self.format.tir
        totals = {pair: tir.Variable(format.no_total()) for pair in self.pairs}
        for run, steps in tir.pieces(format.steps, format.run_steps):
            for (row, vector), sums in self._run(run, steps).items():
                total, place = totals[row, vector], (self.panel, self.block, self.vectors[vector], run)
                total.value = format.close(total.value, sums, self.rows[row], *place)
        vectors = range(len(self.vectors))
        return [[totals[row, vector].value for vector in vectors] for row in range(len(self.rows))]

    def _run(self, run: Value, steps: int) -> Totals:
        """The accumulators after one run of steps.

        A small tile cuts the run into chains, each with sums of its own. Then no multiply waits for the last, and the
        weights arrive in several streams, which the caches deliver faster than one.
        """
        tir, first, unrolled = self.format.tir, run * self.format.run_steps, self.format.unrolled_steps
        starts = {pair: self.format.start(self.rows[pair[0]], run) for pair in self.pairs}
        loop, streams = self.format.inner_loop, sum(map(len, starts.values())) // len(self.vectors)
        if loop and len(self.vectors) == self.format.layout.vectors and loop.takes(streams, len(self.vectors), steps):
            return self._in_loop(loop, starts, first, steps)
        wanted = self.format.sums_in_flight // sum(map(len, starts.values()))
        shortest = min(max(SHORTEST_CHAIN, unrolled), 2 * SHORTEST_CHAIN)
        count = max(min(wanted, steps // shortest, MOST_CHAINS), 1)
        zeros = {pair: [tir.like(each, 0) for each in start] for pair, start in starts.items()}
        chains: list[Sums] = [
            {pair: [tir.Variable(each) for each in values[pair]] for pair in self.pairs}
            for values in [starts, *[zeros] * (count - 1)]
        ]

        rounds, left = divmod(steps, count * unrolled)
        if rounds:
            with tir.loop(rounds) as number:
                for place, chain in enumerate(chains):
                    for offset in range(unrolled):
                        self._step(chain, DepthStep(first + (place * rounds + number) * unrolled, offset, unrolled))
        for offset in range(left):
            self._step(chains[offset % count], DepthStep(first + (steps - left), offset, left))
        return {pair: merged(tir, [chain[pair] for chain in chains]) for pair in self.pairs}

    def _in_loop(self, loop: InnerLoop, starts: Totals, first: Value, steps: int) -> Totals:
        format, tir, left = self.format, self.format.tir, steps % loop.steps_together
        streams = {
            (row, part): stream.address
            for row, each in enumerate(self.rows)
            for part, stream in enumerate(format.streams(each, first))
        }
        step_bytes = format.panel["weights"].itemsize // (format.layout.blocks * format.steps)
        weights = self.panel + (format.offset_of("weights") + (self.block * format.steps + first) * step_bytes)
        before = [[starts[row, vector][part] for vector in self.vectors] for row, part in streams]
        sums: Sums = {pair: [] for pair in self.pairs}
        after = loop(tir, before, list(streams.values()), weights.address, steps - left)
        for (row, _), line in zip(streams, after, strict=True):
            for vector, total in enumerate(line):
                sums[row, vector].append(tir.Variable(total))
        for offset in range(left):
            self._step(sums, DepthStep(first + (steps - left), offset, left))
        return {pair: merged(tir, [sums[pair]]) for pair in self.pairs}

    def _step(self, sums: Sums, step: DepthStep) -> None:
        format = self.format
        activations: dict[int, Value] = {}
        weights: dict[int, Value] = {}
        if format.isa.loads_first:
            activations = {place: format.activations(row, step) for place, row in enumerate(self.rows)}
            weights = {place: format.weights(self.panel, self.block, v, step) for place, v in enumerate(self.vectors)}
        for row, vector in self.pairs:
            if row not in activations:
                activations[row] = format.activations(self.rows[row], step)
            if vector not in weights:
                weights[vector] = format.weights(self.panel, self.block, self.vectors[vector], step)
            accumulate(format, sums[row, vector], activations[row], weights[vector])
        end_step(format, sums.values())
