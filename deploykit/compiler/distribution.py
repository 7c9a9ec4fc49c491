"""Loop distribution: which statements of a recurrence's step have to wait for the step before, and which do not."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import NamedTuple

from deploykit.compiler.ir.expr import Buffer
from deploykit.compiler.ir.kernel import Nest, Product, Products, atoms_in, loads_in, written_by
from deploykit.compiler.ir.program import (
    Assign,
    Block,
    External,
    KernelCall,
    Parallel,
    Repeat,
    Require,
    Statement,
    statements,
)
from deploykit.symbolic.dims import Atom, Symbol


class Stages(NamedTuple):
    once: Block  # the same in every step
    before: Block  # products that need nothing of the state, and what feeds them
    during: Block
    after: Block  # products that the next step does not need, and what reads them


@dataclass(frozen=True, eq=False)
class _Effects:
    """The buffers and symbols that a statement uses, and those of them that it sets."""

    statement: Statement
    place: int
    uses: Set[Buffer | Atom]
    sets: Set[Buffer | Atom]

    @staticmethod
    def of(place: int, statement: Statement) -> "_Effects":
        uses: set[Buffer | Atom] = {*(read.buffer for read in loads_in(statement)), *atoms_in(statement)}
        return _Effects(statement, place, uses, set_by([statement]))

    def holds(self, kind: type) -> bool:
        return any(isinstance(inner, kind) for inner in statements([self.statement]))

    def conflicts(self, other: "_Effects") -> bool:
        return not (self.sets.isdisjoint(other.uses) and self.uses.isdisjoint(other.sets))


def set_by(block: Block) -> set[Buffer | Atom]:
    """The buffers and symbols that the statements write."""
    found: set[Buffer | Atom] = set()
    for statement in statements(block):
        match statement:
            case KernelCall(kernel):
                found |= written_by(kernel)
            case External(outputs=outputs):
                found |= {output.buffer for output in outputs}
            case Assign(symbol) | Repeat(symbol) | Parallel(symbol):
                found.add(symbol)
    return found


def products_in(block: Block) -> list[Product]:
    kernels = [statement.kernel for statement in statements(block) if isinstance(statement, KernelCall)]
    return [product for kernel in kernels if isinstance(kernel, Products) for product in kernel.phases]


def distribute(step: Block, index: Symbol, states: Set[Buffer]) -> Stages:
    """`index` counts the steps, and `states` are the buffers that pass from one to the next."""
    left = [_Effects.of(place, statement) for place, statement in enumerate(step)]

    def guards(each: _Effects) -> list[_Effects]:
        """A call may rely on any check before it to stay inside its buffers."""
        return [other for other in left if other.place < each.place and other.holds(Require) and each.holds(KernelCall)]

    def writers(each: _Effects) -> list[_Effects]:
        return [other for other in left if not other.sets.isdisjoint(each.uses)]

    def earlier(each: _Effects) -> list[_Effects]:
        return [other for other in left if other.place < each.place and other.conflicts(each)]

    def later(each: _Effects) -> list[_Effects]:
        return [other for other in left if other.place > each.place and other.conflicts(each)]

    def take(chosen: Set[_Effects]) -> Block:
        taken = [each.statement for each in left if each in chosen]
        left[:] = [each for each in left if each not in chosen]
        return taken

    stateless = {each for each in left if each.uses.isdisjoint(states) and not each.holds(External)}
    once = take(_free({each for each in stateless if index not in each.uses}, lambda e: writers(e) + guards(e)))
    # Only a product gains from taking many steps at once. Other work moves only where a product needs it to.
    wide = {each for each in left if each in stateless and _widens(each.statement, index, nested=False)}
    # A buffer can be given a place for each step, but a symbol that another statement sets cannot.
    symbols = {atom for each in left for atom in each.sets if isinstance(atom, Atom)}
    wide = {each for each in wide if symbols.isdisjoint(each.uses - each.sets)}
    before = take(_around_products(_free(wide, lambda each: earlier(each) + guards(each)), earlier))
    after = take(_around_products(_free(wide & {*left}, later), later))
    return Stages(once, before, take({*left}), after)


Neighbours = Callable[[_Effects], Iterable[_Effects]]


def _free(candidates: Set[_Effects], blockers: Neighbours) -> set[_Effects]:
    """Those that nothing blocks but each other."""
    free, blocked_by = set(candidates), {each: set(blockers(each)) for each in candidates}
    while stuck := {each for each in free if not blocked_by[each] <= free}:
        free -= stuck
    return free


def _around_products(movable: Set[_Effects], companions: Neighbours) -> set[_Effects]:
    chosen: set[_Effects] = set()
    pending = [each for each in movable if products_in([each.statement])]
    while pending:
        if (each := pending.pop()) not in chosen:
            chosen.add(each)
            pending += companions(each)
    return chosen


def _widens(statement: Statement, index: Symbol, nested: bool) -> bool:
    """Whether it can take a tile of steps at once: a nest in one more loop, and a product as more rows."""
    match statement:
        case KernelCall(Nest(loops, _, reduced)):
            return index not in atoms_in((loops, reduced))
        case KernelCall(Products(phases=[Product(sweep=None, taps=None) as product])):
            rows = product.rows.extent
            fills_a_chunk = isinstance(rows, int) and 2 * rows > product.chunk
            return not fills_a_chunk and index not in atoms_in(rows)
        case Repeat(_, count, body, going=1, node="") | Parallel(_, count, body):
            return index not in atoms_in(count) and all(_widens(inner, index, nested=True) for inner in body)
        case Assign(_, value):
            return nested and not loads_in(value) and index not in atoms_in(value)
    return False
