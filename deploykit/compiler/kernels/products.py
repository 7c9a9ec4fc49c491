"""The register-tiled product of rows and a packed matrix, which is both the dense kernel and the recurrence."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from deploykit.compiler.ir import dims
from deploykit.compiler.ir.dims import Dim, Symbol
from deploykit.compiler.ir.expr import Load, Total
from deploykit.compiler.ir.kernel import ROWS_PER_CHUNK, Product, Products
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.formats import FORMATS, Memory
from deploykit.compiler.kernels.scope import Scope
from deploykit.compiler.kernels.tir import T, Value

# A multiply-add's result is ready after about four cycles, and two start in each.
SUMS_IN_FLIGHT = 8
TALLEST_TILE = 8


def emit_products(scope: Scope, kernel: Products) -> None:
    with tir.loop(scope.index(kernel.steps.extent)) as step:
        for phase in kernel.phases:
            _Phase(scope.at(kernel.steps.index, step), phase).emit()


def _memory(scope: Scope, place: Load) -> Memory:
    return Memory(scope.arrays[place.buffer], tir.once(tir.index(scope.index(place.offset))))


class _Phase:
    def __init__(self, scope: Scope, product: Product) -> None:
        self.scope, self.product, self.layout = scope, product, product.layout
        self.format = FORMATS[self.layout.precision](self.layout, scope.isa)
        self.chunk: Value = 0  # its first row

    def emit(self) -> None:
        """Rows go in chunks that stay in cache. Within one, a panel serves every row before the next is fetched."""
        product, format = self.product, self.format
        weights, total = _memory(self.scope, product.weights), product.rows.extent
        format.begin(weights, _memory(self.scope, product.scratch))
        single = dims.high(total) <= ROWS_PER_CHUNK
        with tir.loop(1 if single else self.scope.index(dims.ceil_div(total, ROWS_PER_CHUNK))) as chunk:
            self.chunk, rows = chunk * ROWS_PER_CHUNK, total if single else Symbol(1, ROWS_PER_CHUNK)
            if isinstance(rows, Symbol) and not single:
                self.scope = self.scope.at(rows, tir.once(T.min(self.scope.index(total) - self.chunk, ROWS_PER_CHUNK)))
            with tir.loop(self.scope.index(rows)) as row:
                format.prepare(self.scope, row, partial(self._source, row))
            count, first, backwards = map(self.scope.index, (product.panels, product.first_panel, product.backwards))
            with tir.loop(count) as turn:
                number = tir.once(tir.index(first + turn + backwards * (count - 1 - 2 * turn)))
                panel = weights + (format.first_panel + number * format.panel.itemsize)
                for row, height in self._tiles(rows):
                    self._finish(self._totals(panel, row, height), number, row, height)

    def _source(self, row: Value) -> Memory:
        return _memory(self.scope.at(self.product.rows.index, self.chunk + row), self.product.source)

    def _tiles(self, rows: Dim) -> Iterator[tuple[Value, int]]:
        """Yields inside a loop for each height of tile, from the tallest that fits the registers down."""
        tallest = TALLEST_TILE // (2 if self.scope.isa.by_lane else 1)  # a row there takes a register for its words
        height = max(min(self.format.most_sums // (self.layout.vectors * self.format.planes), tallest), 1)
        heights = (height, rows % height) if isinstance(rows, int) else (height, 2, 1)
        left = rows
        for height in filter(None, heights):
            if dims.high(count := left // height) > 0:
                with tir.loop(self.scope.index(count)) as tile:
                    yield self.scope.index(rows - left) + tile * height, height
                left -= count * height

    def _totals(self, panel: Memory, first_row: Value, height: int) -> list[list[Value]]:
        format, lanes, vectors = self.format, self.layout.lanes, self.layout.vectors
        rows = [first_row + each for each in range(height)]
        readers = [reader for row in rows for reader in format.words(row, partial(self._source, row))]
        # With few rows, alternate steps add to separate sums, so that none waits for the last.
        chains = max(
            n for n in (1, 2, 4) if n == 1 or (n * len(readers) * vectors <= SUMS_IN_FLIGHT and 4 * n <= format.steps)
        )
        sums = [[tir.registers(chains, tir.vector(format.word, lanes)) for _ in range(vectors)] for _ in readers]
        for line in sums:
            for vector, chain in enumerate(line):
                for link in range(chains):
                    tir.store(
                        chain, link, tir.constant(0, format.word, lanes) if link else format.first_sum(panel, vector)
                    )

        def take_steps(first: Value, count: int) -> None:
            together = count if self.scope.isa.by_lane and count == 4 else 1
            for step in range(count):
                if step % together == 0:
                    words = [tir.once(read(first + step, together)) for read in readers]
                xs = [tir.once(tir.splat(tir.shuffle([word], [step % together]), lanes)) for word in words]
                for vector in range(vectors):
                    weights = tir.once(format.field(panel, "weights", (first + step) * vectors + vector))
                    for x, line in zip(xs, sums, strict=True):
                        tir.store(line[vector], step % chains, format.multiply(line[vector][step % chains], x, weights))

        unrolled = 4 if self.scope.isa.by_lane else max(chains, 2 if height == 1 else 1)
        if format.steps >= unrolled:
            with tir.loop(format.steps // unrolled) as turn:
                take_steps(turn * unrolled, unrolled)
        take_steps(format.steps - format.steps % unrolled, format.steps % unrolled)

        def total(each: int, vector: int) -> Value:
            lines = sums[each * format.planes : (each + 1) * format.planes]
            planes = [reduce(T.Add, (line[vector][link] for link in range(chains))) for line in lines]
            return format.total(panel, vector, rows[each], planes)

        return [[total(each, vector) for vector in range(vectors)] for each in range(height)]

    def _finish(self, totals: Sequence[Sequence[Value]], panel: Value, first_row: Value, height: int) -> None:
        """The stores are written once, in a loop, which LLVM unrolls where they are short."""
        product, layout = self.product, self.layout
        held = tir.registers(height * layout.vectors, tir.vector("float32", layout.lanes))
        for place, total in enumerate(total for line in totals for total in line):
            tir.store(held, place, total)
        with tir.loop(height) as row, tir.loop(layout.groups) as group:
            scope = self.scope.at(product.rows.index, self.chunk + first_row + row)
            scope = scope.at(product.unit, (panel * layout.groups + group) * layout.lanes, layout.lanes)
            first = (row * layout.groups + group) * layout.gates
            scope.known.update({Total(gate): tir.once(held[first + gate]) for gate in range(layout.gates)})
            scope.store(product.stores)
