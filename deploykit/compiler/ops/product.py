"""Rows times a constant matrix: the call that dense layers, convolutions and recurrent layers are all made of."""

from collections.abc import Callable, Sequence

import numpy as np

from deploykit.compiler.emitter import Emitter, address
from deploykit.compiler.ir.expr import Buffer, Expr, Load, Lookup, Total, integer, substitute
from deploykit.compiler.ir.kernel import ROWS_PER_CHUNK, Loop, Product, Products, Store
from deploykit.compiler.ir.tensor import Tensor, flatten
from deploykit.formats import Matrix
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, Symbol, high, round_up

# Below this many weights, a hand-over between threads costs more than the work that it shares.
FEWEST_SHARED_WEIGHTS = 1 << 18
STAGED_ELEMENTS = 1 << 14
# Given a row, a unit and that unit's totals: each place to store to, with its value.
Epilogue = Callable[[Dim, Dim, Sequence[Expr]], Sequence[tuple[Expr, Expr]]]


def numbered(shape: Sequence[int]) -> Tensor:
    """Each element's position plus 1. Arranged like a weight, it tells which element went where; padding gives 0."""
    return Tensor.of(shape, lambda index: integer(flatten(index, shape) + 1))


class Multiplier:
    """One matrix, and the means to call kernels on it."""

    def __init__(self, emit: Emitter, matrix: Matrix) -> None:
        self.emit, self.matrix, self.layout = emit, matrix, matrix.layout(emit.lanes)
        self.weights = Buffer("uint8", 0)
        emit.matrices[self.weights] = matrix

    @property
    def tasks(self) -> int:
        shares = min(self.emit.threads, self.layout.panels // self.layout.blocks)
        return shares if self.matrix.positions.size >= FEWEST_SHARED_WEIGHTS else 1

    def scratch(self, rows: Dim) -> Tensor:
        """Room for each task's prepared activations."""
        slots = min(high(rows), ROWS_PER_CHUNK) if self.layout.blocks == 1 else 2 * self.layout.blocks
        return self.emit.allocate([self.tasks, round_up(slots * self.layout.slot_bytes, 64)], "int8")

    def product(self, x: Tensor, epilogue: Epilogue, scratch: Tensor, task: Dim, block: Dim = 0) -> Product:
        """One task's share of one block's units, for the stored rows `x`."""
        layout, rows, unit = self.layout, Loop.over(x.shape[0]), Symbol(0, self.layout.units - 1)
        row, panels = 0 if rows.extent == 1 else rows.index, layout.panels // layout.blocks
        first, end = (block * panels + panels * each // scratch.shape[0] for each in (task, task + 1))
        pairs = epilogue(row, unit, [Total(gate) for gate in range(layout.gates)])
        stores = tuple(Store(target, value) for target, value in pairs if isinstance(target, Load))
        weights, own, source = Load(self.weights, 0), address(scratch.pick(0, task)), address(x.pick(0, row))
        return Product(layout, weights, own, rows, source, unit, stores, first, end - first)

    def __call__(self, x: Tensor) -> Tensor:
        """`[rows, gates, units]` for `x` of `[rows, depth]`."""
        emit, (rows, depth), (gates, units, _) = self.emit, x.shape, self.matrix.positions.shape
        if table := self._from_table(x):
            return table
        result = emit.allocate([rows, gates, self.layout.units], "float32")
        if isinstance(x.value, Load) and (depth == 1 or dims.stride(x.value.offset, x.axes[1]) == 1):  # type: ignore[arg-type]
            self._multiply(x, result)
        else:
            size = ROWS_PER_CHUNK * max(STAGED_ELEMENTS // (ROWS_PER_CHUNK * self.layout.depth), 1)
            with emit.tiles(rows, size) as (first, count):
                self._multiply(emit.copy(x.slice(0, first, count)), result.slice(0, first, count))
        return result.slice(2, 0, units)

    def _multiply(self, x: Tensor, result: Tensor) -> None:
        def keep(row: Dim, unit: Dim, totals: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
            return [(result.at([row, gate, unit]), total) for gate, total in enumerate(totals)]

        scratch = self.scratch(x.shape[0])
        with self.emit.parallel(self.tasks) as task:
            self.emit.call(Products(Loop.over(1), (self.product(x, keep, scratch, task),)))

    def _from_table(self, x: Tensor) -> Tensor | None:
        """Rows that an embedding looks up are multiplied once, now, if the table is no larger than int8 weights."""
        lookups = [atom for atom in x.value.atoms if isinstance(atom, Lookup) and x.axes[1] not in atom.atoms]
        token = max(lookups, key=lambda atom: len(atom.atoms), default=None)
        if token is None or 3 * token.count > self.layout.depth:
            return None
        embedding = Tensor.of([token.count, x.shape[1]], lambda i: substitute(x.value, {token: i[0], x.axes[1]: i[1]}))  # type: ignore[dict-item]
        if not embedding.is_constant:
            return None
        weights = self.matrix.take(self.matrix.weight.values)
        table = Tensor.constant(np.float32(np.inner(np.float64(embedding.numpy()), weights) + self.matrix.bias))  # type: ignore[arg-type]
        return Tensor((x.shape[0], *table.shape[1:]), (x.axes[0], *table.axes[1:]), table.at([token, *table.axes[1:]]))
