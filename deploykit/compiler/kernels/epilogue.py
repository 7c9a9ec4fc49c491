"""What follows a product's sums: its stores, with a cell's gates or a layer's activation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.compiler.ir.expr import Apply, Expr, Load, Total
from deploykit.compiler.ir.kernel import Product, Store
from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.fixed_point import FixedPointStores
from deploykit.compiler.kernels.scope import KernelScope, store_side_by_side
from deploykit.compiler.kernels.tir import Array, Value
from deploykit.formats.fixed_point import FixedArithmetic
from deploykit.formats.fixed_products import number_of
from deploykit.machines import Isa

MOST_UNROLLED_GROUPS = 5


def _chains_in_flight(product: Product, isa: Isa) -> int:
    """A cell's gates are long chains of dependent steps. One row has enough in flight with two vectors of units."""
    return 2 if product.rows.extent == 1 and product.has_gates and isa.sums_in_flight > product.layout.gates else 1


def panels_in_a_bunch(product: Product, isa: Isa) -> int:
    """How many are multiplied before the stores of any."""
    layout = product.layout
    if (chains := _chains_in_flight(product, isa)) == 1 or layout.gates == 1:
        return 1
    most = max(isa.staged_units, chains * isa.lanes) // (layout.groups * layout.lanes)
    fitting = [count for count in range(2, most + 1) if product.panels % count == 0]
    return max(fitting, key=lambda count: (count % chains == 0, count), default=1)


@dataclass(frozen=True)
class Epilogue:
    """It is written once, in loops over the rows and the units, which LLVM unrolls where they are short."""

    scope: KernelScope
    product: Product
    results: Array  # [height, groups, gates]
    first_row: Value
    height: int
    first_unit: Value
    groups: int

    def emit(self) -> None:
        product, layout, isa = self.product, self.product.layout, self.scope.isa
        if layout.gates == 1 and self.groups <= MOST_UNROLLED_GROUPS:
            wide = self.groups
        else:
            wide = math.gcd(self.groups, _chains_in_flight(product, isa) * isa.lanes // layout.lanes)
        parts = self.groups // wide
        # A core sees too few instructions ahead to overlap whole chains, so all first halves come before any second.
        halfway = _halfway(product.stores) if self.height == 1 and parts > 1 and isa.staged_units else []
        # What the first loop finishes is stored there, unless the second still reads that memory.
        read_later = {read.buffer for store in product.stores for read in _loads(store.value, halfway)}
        early = [store for store in product.stores if store.value in halfway and store.target.buffer not in read_later]
        stored = {store.value: store.target for store in early}
        held = {x: tir.registers(parts, tir.vector(x.dtype, wide * layout.lanes)) for x in halfway if x not in stored}
        if halfway:
            with tir.loop(parts) as part:
                scope = self._with_totals(0, part * wide, wide)
                for x, values in held.items():
                    tir.store(values, part, scope.value(x))
                scope.store(early)
        # A tiny cell leaves most of a vector empty, so several rows share one.
        together = math.gcd(self.height, isa.lanes // layout.lanes) if product.has_gates and parts == 1 else 1
        with tir.loop(self.height // together) as number, tir.loop(parts) as part:
            scopes = [self._with_totals(number * together + row, part * wide, wide) for row in range(together)]
            scopes[0].known.update({x: values[part] for x, values in held.items()})
            scopes[0].known.update({x: scopes[0].value(target) for x, target in stored.items()})
            store_side_by_side(scopes, [store for store in product.stores if store not in early])

    def emit_in_fixed_point(self) -> None:
        """It is long, so it is written for one group."""
        fixed = FixedArithmetic(tir, self.scope.isa)
        with tir.loop(self.height) as row, tir.loop(self.groups) as group:
            own = [number_of(fixed, self._result(row, group, gate)) for gate in range(self.product.layout.gates)]
            FixedPointStores(self._at(row, group, 1), self.product.table, own).store(self.product.stores)

    def _at(self, row: Value, group: Value, count: int) -> KernelScope:
        scope, lanes = self.scope.at(self.product.rows.index, self.first_row + row), self.product.layout.lanes
        return scope.at(self.product.unit, self.first_unit + group * lanes, count * lanes)

    def _with_totals(self, row: Value, group: Value, count: int) -> KernelScope:
        scope = self._at(row, group, count)
        for gate in range(self.product.layout.gates):
            parts = [self._result(row, group + each, gate) for each in range(count)]
            scope.known[Total(gate)] = tir.once(tir.joined(parts))
        return scope

    def _result(self, row: Value, group: Value, gate: int) -> Value:
        return self.results[(row * self.groups + group) * self.product.layout.gates + gate]


def _loads(x: Expr, known: Sequence[Expr]) -> list[Load]:
    if x in known:
        return []
    return [read for part in x.operands for read in _loads(part, known)] if isinstance(x, Apply) else x.loads()


def _halfway(stores: Sequence[Store]) -> list[Expr]:
    """The arguments of those gates that wait for other gates."""

    def gates(x: Expr) -> list[Expr]:
        return [node for node in x.nodes() if isinstance(node, Apply) and node.op in ("gate", "tanh")]

    return list(dict.fromkeys(x for store in stores for gate in gates(store.value) for x in gate.operands if gates(x)))
