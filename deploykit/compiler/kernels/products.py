"""The register-tiled product of rows and a packed matrix, which is both the dense kernel and the recurrence."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

from deploykit.compiler.ir.expr import Load, Total
from deploykit.compiler.ir.kernel import ROWS_PER_CHUNK, Product, Products, Turn
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.formats import FORMATS, Memory, Row
from deploykit.compiler.kernels.scope import Scope, store_side_by_side
from deploykit.compiler.kernels.tir import Array, T, Value
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, Symbol

# A multiply-add's result is ready after about four cycles, and two start in each.
SUMS_IN_FLIGHT = 8
TALLEST_TILE = 8


def emit_products(scope: Scope, kernel: Products) -> None:
    with tir.loop(scope.index(kernel.steps.extent)) as step:
        for phase in kernel.phases:
            emitter = _Phase(scope.at(kernel.steps.index, step), phase)
            if phase.turn:
                emitter.emit_turn(phase.turn)
            else:
                emitter.emit_rows()


def _memory(scope: Scope, place: Load) -> Memory:
    return Memory(scope.arrays[place.buffer], tir.once(tir.index(scope.index(place.offset))))


class _Phase:
    def __init__(self, scope: Scope, product: Product) -> None:
        self.product, self.layout = product, product.layout
        self.format = FORMATS[self.layout.precision](self.layout, scope.isa)
        self.scope = replace(scope, primitives=self.format.primitives)
        # A cell's gates are long chains of dependent steps. One row has several in flight only if it takes a bunch of
        # panels at once, as wider vectors. More than two gain nothing.
        chained = product.rows.extent == 1 and product.has_gates
        self.bunch = 2 if chained and self.layout.groups == 1 and product.panels % 2 == 0 else 1
        self.weights = _memory(scope, product.weights)
        self.format.begin(self.weights, _memory(scope, product.scratch))

    def _in_order(self, each: Value, count: Value) -> Value:
        return tir.once(tir.index(each + self.scope.index(self.product.backwards) * (count - 1 - 2 * each)))

    def _bunches(self) -> Iterator[Value]:
        """Yields each bunch's first panel, inside the loop over them."""
        count, first = map(self.scope.index, (self.product.panels // self.bunch, self.product.first_panel))
        with tir.loop(count) as each:
            yield first + self._in_order(each, count) * self.bunch

    def emit_rows(self) -> None:
        """Rows go in chunks that stay in cache. Within one, a panel serves every row before the next is fetched."""
        product, total = self.product, self.product.rows.extent
        single = dims.high(total) <= ROWS_PER_CHUNK
        with tir.loop(1 if single else self.scope.index(dims.ceil_div(total, ROWS_PER_CHUNK))) as chunk:
            first, count = chunk * ROWS_PER_CHUNK, total if single else Symbol(1, ROWS_PER_CHUNK)
            if isinstance(count, Symbol) and not single:
                self.scope = self.scope.at(count, tir.once(T.min(self.scope.index(total) - first, ROWS_PER_CHUNK)))

            def row(slot: Value) -> Row:
                return Row(_memory(self.scope.at(product.rows.index, first + slot), product.source), slot)

            with tir.loop(self.scope.index(count)) as slot:
                self.format.prepare(self.scope, row(slot))

            def sums(rows: Sequence[Row], number: Value, panel: Memory) -> list[list[Value]]:
                lines = zip(rows, self._sums(panel, rows), strict=True)
                return [[self.format.added(row, planes, None) for planes in line] for row, line in lines]

            for panel in self._bunches():
                for slot, height in self._tiles(count):
                    rows = [row(slot + each) for each in range(height)]
                    self._store(self._totals(panel, height, partial(sums, rows)), panel, first + slot, height)

    def emit_turn(self, turn: Turn) -> None:
        scope, format, layout, index = self.scope, self.format, self.layout, self.scope.index
        vectors, zero = range(layout.vectors), tir.constant(0, "float32", layout.lanes)

        def row(source: Load, step: Dim, block: Value) -> Row:
            return Row(_memory(scope, source) + block * layout.block_depth, index(step % 2) * layout.blocks + block)

        format.prepare(scope, row(turn.fresh_source, turn.fresh_step, index(turn.fresh_block)), index(turn.fresh_block))

        def sums(number: Value, panel: Memory) -> list[list[Value]]:
            now, ahead = (tir.registers(layout.vectors, tir.type_of(zero)) for _ in range(2))
            for held, vector in itertools.product((now, ahead), vectors):
                tir.store(held, vector, zero)
            with tir.loop(index(turn.finished)) as each:
                block = self._in_order(each, layout.blocks)
                rows = [row(self.product.source, turn.step, block), row(turn.next_source, turn.step + 1, block)]
                for held, own, line in zip((now, ahead), rows, self._sums(panel, rows, block), strict=True):
                    for vector in vectors:
                        tir.store(held, vector, format.added(own, line[vector], held[vector]))
            own = row(self.product.source, turn.step, index(turn.block))
            (diagonal,), line = self._sums(panel, [own], index(turn.block)), []
            for vector in vectors:
                pending = _memory(scope, turn.pending) + (number * layout.vectors + vector) * layout.lanes
                # The two triangles are added to each other first, so the sweep's direction changes no bit.
                line.append(
                    tir.once(format.added(own, diagonal[vector], now[vector] + pending.read(layout.lanes, "float32")))
                )
                pending.write(ahead[vector])
            return [line]

        for panel in self._bunches():
            totals = self._totals(panel, 1, sums)
            with tir.when(tir.index(index(turn.step)) >= 0):
                self._store(totals, panel, 0, 1)

    @property
    def _most_rows(self) -> int:
        return max(self.format.most_sums // (self.layout.vectors * self.format.planes), 1)

    def _tiles(self, rows: Dim) -> Iterator[tuple[Value, int]]:
        """Yields inside a loop for each height of tile, from the tallest that fits the registers down."""
        tallest = TALLEST_TILE // (2 if self.scope.isa.by_lane else 1)  # a row there takes a register for its words
        height = min(self._most_rows, tallest)
        heights = (height, rows % height) if isinstance(rows, int) else (height, 2, 1)
        left = rows
        for height in filter(None, heights):
            if dims.high(count := left // height) > 0:
                with tir.loop(self.scope.index(count)) as tile:
                    yield self.scope.index(rows - left) + tile * height, height
                left -= count * height

    def _sums(self, panel: Memory, rows: Sequence[Row], block: Value = 0) -> list[list[list[Value]]]:
        """Over one block's depth: for each row, for each vector, each plane's sum."""
        format, lanes, vectors = self.format, self.layout.lanes, self.layout.vectors
        if len(rows) > self._most_rows:
            return [line for row in rows for line in self._sums(panel, [row], block)]
        readers = [reader for row in rows for reader in format.words(row)]
        burst = 4 if self.scope.isa.by_lane else 1  # the steps that one load of words serves
        # With few rows, each part of the depth has sums of its own. Then none waits for the last, and the weights
        # arrive in several streams, which the caches deliver faster than one.
        chains = max(min(SUMS_IN_FLIGHT // (len(readers) * vectors), format.steps // 4, 4), 1)
        sums = [[tir.registers(chains, tir.vector(format.word, lanes)) for _ in range(vectors)] for _ in readers]
        for line, vector, link in itertools.product(sums, range(vectors), range(chains)):
            first = tir.constant(0, format.word, lanes) if link else format.first_sum(panel, block * vectors + vector)
            tir.store(line[vector], link, first)

        # Operands are loaded on first use, and the fewer kind stays in registers while the other passes through.
        order = list(itertools.product(range(len(readers)), range(vectors)))
        if burst > 1 or len(readers) < vectors:
            order.sort(key=lambda pair: pair[1])

        def take_steps(first: Value, count: int, link: int) -> None:
            words = cache(lambda line: tir.once(readers[line](first, count)))
            for step in range(count):
                x = cache(lambda line, step=step: tir.once(tir.splat(tir.shuffle([words(line)], [step]), lanes)))
                w = cache(
                    lambda v, step=step: tir.once(
                        format.field(panel, "weights", (block * format.steps + first + step) * vectors + v)
                    )
                )
                for line, vector in order:
                    total = sums[line][vector]
                    tir.store(total, link, format.multiply(total[link], x(line), w(vector)))

        turns = format.steps // (chains * burst)
        with tir.loop(turns) as turn:
            for link in range(chains):
                take_steps((link * turns + turn) * burst, burst, link)
        for step in range(turns * chains * burst, format.steps):
            take_steps(step, 1, step % chains)

        totals = [[reduce(T.Add, (chain[link] for link in range(chains))) for chain in line] for line in sums]
        by_row = (totals[at : at + format.planes] for at in range(0, len(totals), format.planes))
        return [[list(planes) for planes in zip(*lines, strict=True)] for lines in by_row]

    def _totals(self, first: Value, height: int, sums: Callable[[Value, Memory], list[list[Value]]]) -> Array:
        """`[height, bunch, vectors]`, from each panel's sums."""
        format, vectors = self.format, self.layout.vectors
        totals = tir.registers(height * self.bunch * vectors, tir.vector("float32", self.layout.lanes))
        with tir.loop(self.bunch) as each:
            place = 0 if self.bunch == 1 else self._in_order(each, self.bunch)
            panel = self.weights + (format.first_panel + (first + place) * format.panel.itemsize)
            for row, line in enumerate(sums(first + place, panel)):
                for vector in range(vectors):
                    total = format.total(panel, vector, line[vector])
                    tir.store(totals, (row * self.bunch + place) * vectors + vector, total)
        return totals

    def _store(self, totals: Array, first_panel: Value, first_row: Value, height: int) -> None:
        """The stores are written once, in a loop over the rows, which LLVM unrolls where they are short."""
        product, layout, groups = self.product, self.layout, self.bunch * self.layout.groups

        def at(row: Value) -> Scope:
            scope = self.scope.at(product.rows.index, first_row + row)
            scope = scope.at(product.unit, first_panel * layout.groups * layout.lanes, groups * layout.lanes)
            for gate in range(layout.gates):
                parts = [totals[(row * groups + group) * layout.gates + gate] for group in range(groups)]
                scope.known[Total(gate)] = tir.once(tir.joined(parts))
            return scope

        # A tiny cell leaves most of a vector empty, so several rows share one.
        together = math.gcd(height, self.scope.isa.lanes // layout.lanes) if product.has_gates else 1
        with tir.loop(height // together) as turn:
            store_side_by_side([at(turn * together + row) for row in range(together)], product.stores)
