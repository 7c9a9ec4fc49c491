"""From one loop nest with any index arithmetic to a few nests that vectorise.

Concatenations and pads leave guards, which go when a loop is cut at the seam. Reshapes leave quotients, which go when
a loop is split at the divisor. What is left is mostly affine, and the cheapest loop takes the vector lanes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from deploykit.compiler.ir.expr import Apply, Expr, Guard, Load, Lookup, Total, substitute
from deploykit.compiler.ir.kernel import LoopRange, Nest, Store, Term, atoms_in, loads_in
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Atom, Dim, Quotient, Symbol, high

MOST_PIECES = 24  # past this, guards stay in the code
LONGEST_SEAM = 600  # as printed. A seam holds the ones before it, so its formula can double with each cut
MOST_MINIMA_IN_A_SEAM = 2  # each cut at a run-time position nests two more in the pieces' extents
TILE_ROWS = 4
ACCUMULATORS = 4  # vectors that a long reduction folds side by side, so that no step waits for the last
TYPICAL_EXTENT = 64  # for costing a loop whose extent is only known at run time


def schedule(nest: Nest, lanes: int) -> Iterator[Nest]:
    """`nest` has one store, and at most one term."""
    pending, pieces = [nest], 1
    while pending:
        nest = pending.pop()
        if any(high(loop.extent) <= 0 for loop in nest.loops):
            continue
        if pieces < MOST_PIECES and (halves := _cut_at_a_guard(nest)):
            pending += reversed(halves)
            pieces += 1
        elif split := _split_at_a_quotient(nest):
            pending.append(split)
        else:
            yield from _tile(_vectorize(_merge(_in_memory_order(nest)), lanes), lanes)


def _rewritten(nest: Nest, old: Sequence[LoopRange], new: Sequence[LoopRange], values: dict[Atom, Dim]) -> Nest:
    """`new` loops take the place of the `old` ones, whose indices become `values`."""
    single: dict[Atom, Dim] = {loop.index: 0 for loop in new if loop.extent == 1}
    values = {index: dims.substitute(value, single) for index, value in values.items()}

    def loops(among: Sequence[LoopRange]) -> tuple[LoopRange, ...]:
        spliced = (part for loop in among for part in (new if loop == old[0] else [] if loop in old else [loop]))
        return tuple(loop for loop in spliced if loop.index not in single)

    stores = tuple(Store(_target_at(store, values), substitute(store.value, values)) for store in nest.stores)
    terms = tuple(Term(term.total, substitute(term.value, values)) for term in nest.terms)
    return replace(nest, loops=loops(nest.loops), reduced=loops(nest.reduced), stores=stores, terms=terms)


def _target_at(store: Store, values: dict[Atom, Dim]) -> Load:
    return Load(store.target.buffer, dims.substitute(store.target.offset, values))


def _target(nest: Nest) -> Load:
    return nest.stores[0].target


def _element(nest: Nest) -> Expr:
    """What the innermost loop computes."""
    return (nest.terms or nest.stores)[0].value


def _margins(nest: Nest) -> list[Dim]:
    return [margin for node in _element(nest).nodes() if isinstance(node, Guard) for margin in node.indices]


def _cut_at_a_guard(nest: Nest) -> list[Nest]:
    """Two nests, in each of which one guard always goes the same way."""
    for margin in _margins(nest):
        for loop in nest.loops:
            if (seam := _seam(nest, loop, margin)) is not None:
                first, second = LoopRange.over(seam), LoopRange.over(loop.extent - seam)
                return [
                    _rewritten(nest, [loop], [first], {loop.index: first.index}),
                    _rewritten(nest, [loop], [second], {loop.index: seam + second.index}),
                ]
    return []


def _seam(nest: Nest, loop: LoopRange, margin: Dim) -> Dim | None:
    """Where along `loop` the margin changes its sign, if the driver can work that out cheaply."""
    sign = dims.stride(margin, loop.index)
    if sign is None or sign not in (1, -1):
        return None
    rest = margin - sign * loop.index
    if dims.minima_in(rest) + dims.minima_in(loop.extent) > MOST_MINIMA_IN_A_SEAM:
        return None
    indices = {each.index for each in (*nest.loops, *nest.reduced)}
    if any(isinstance(atom, Lookup) or atom in indices for atom in dims.atoms_of(rest)):
        return None
    seam = dims.clamp(-rest if sign == 1 else rest + 1, 0, loop.extent)
    return None if seam in (0, loop.extent) or len(str(seam)) > LONGEST_SEAM else seam


def _split_at_a_quotient(nest: Nest) -> Nest | None:
    loops = {loop.index: loop for loop in (*nest.loops, *nest.reduced)}
    for atom in sorted(atoms_in((nest.stores, nest.terms)), key=repr):
        if isinstance(atom, Quotient) and isinstance(atom.dividend, Symbol) and (loop := loops.get(atom.dividend)):
            count, left = dims.divide(loop.extent, atom.divisor)
            if left == 0:
                outer, inner = LoopRange.over(count), LoopRange.over(atom.divisor)
                values: dict[Atom, Dim] = {atom: outer.index, loop.index: outer.index * atom.divisor + inner.index}
                return _rewritten(nest, [loop], [outer, inner], values)
    return None


def _in_memory_order(nest: Nest) -> Nest:
    def slowest_first(loops: Sequence[LoopRange], offset: Dim) -> tuple[LoopRange, ...]:
        return tuple(sorted(loops, key=lambda loop: -dims.reach(dims.stride(offset, loop.index) or dims.UNBOUNDED)))

    source = next((read.offset for read in _element(nest).loads()), 0)
    loops, reduced = slowest_first(nest.loops, _target(nest).offset), slowest_first(nest.reduced, source)
    return replace(nest, loops=loops, reduced=reduced)


def _merge(nest: Nest) -> Nest:
    """Join neighbouring loops that every access walks as one."""
    if _carried_distances(nest):
        return nest
    indices = [index for node in (_target(nest), *_element(nest).nodes()) for index in node.indices]
    for loops in (nest.loops, nest.reduced):
        for outer, inner in pairwise(loops):
            strides = [(dims.stride(i, outer.index), dims.stride(i, inner.index)) for i in indices]
            if all(b is not None and a == b * inner.extent for a, b in strides):
                both = LoopRange.over(outer.extent * inner.extent)
                return _merge(_rewritten(nest, [outer, inner], [both], {outer.index: 0, inner.index: both.index}))
    return nest


def _carried_distances(nest: Nest) -> set[Dim]:
    """How far from its target a store reads its own buffer, as a running sum does."""
    target = _target(nest)
    gaps = {target.offset - read.offset for read in _element(nest).loads() if read.buffer == target.buffer} - {0}
    return gaps | {-gap for gap in gaps}


def _vectorize(nest: Nest, lanes: int) -> Nest:
    """Give the lanes to the loop that leaves the fewest instructions, if any beats scalar code."""
    loops = (*reversed(nest.loops), *reversed(nest.reduced))
    costs = {loop: _cost(nest, loop, lanes) for loop in loops if _can_take_lanes(nest, loop, lanes)}
    best = min(costs, key=costs.__getitem__, default=None)
    if best is None or costs[best] >= _cost(nest, None, 1):
        return nest
    width = min(lanes, high(best.extent))
    if best in nest.reduced:
        long = dims.low(best.extent) >= 4 * ACCUMULATORS * lanes and lanes > 1
        width = ACCUMULATORS * lanes if long else 1 << (width.bit_length() - 1)
        reduced = (*(loop for loop in nest.reduced if loop != best), best)
        return replace(nest, reduced=reduced, width=width, lanes_reduce=True)
    return replace(nest, loops=(*(loop for loop in nest.loops if loop != best), best), width=width)


def _can_take_lanes(nest: Nest, loop: LoopRange, lanes: int) -> bool:
    # A guard has to give every lane one answer, or it could not keep loads inside their buffers.
    lookups = [atom.value for atom in atoms_in((nest.stores, nest.terms)) if isinstance(atom, Lookup)]
    guards = [node for root in (_element(nest), *lookups) for node in root.nodes() if isinstance(node, Guard)]
    if min(lanes, high(loop.extent)) < 2 or loop.index in atoms_in([guard.indices for guard in guards]):
        return False
    step = dims.stride(_target(nest).offset, loop.index)
    stores_to_one_place = step == 0 and loop not in nest.reduced
    return step is not None and not stores_to_one_place and step not in _carried_distances(nest)


def _cost(nest: Nest, loop: LoopRange | None, lanes: int) -> float:
    """Instructions per element, roughly, with the lanes along `loop`. A gather or a scatter goes lane by lane."""
    reads = dict.fromkeys(read.offset for read in _element(nest).loads())
    arithmetic = 1 + len({node for node in _element(nest).nodes() if isinstance(node, Apply)})
    terms = max(math.prod(min(high(each.extent), TYPICAL_EXTENT) for each in nest.reduced), 1)
    if loop is None:
        return arithmetic + len(reads) + 1 / terms
    width = min(lanes, high(loop.extent))
    loading = sum(1 if dims.stride(offset, loop.index) in (0, 1) else 1.5 * width for offset in reads)
    if loop in nest.reduced:
        return (arithmetic + loading) / width + 8 / terms  # the lanes have to be folded at the end
    storing = 1 if dims.stride(_target(nest).offset, loop.index) == 1 else 2 * width
    return (arithmetic + loading + storing / terms) / width


def _tile(nest: Nest, lanes: int) -> list[Nest]:
    """Fold several results at once: they share loads, and their sums do not wait for each other."""
    if not nest.loops or not nest.reduced or nest.lanes_reduce or nest.width != lanes:
        return [nest]
    columns = nest.loops[-1].extent
    nest = replace(nest, width=lanes * (2 if columns % (2 * lanes) == 0 else 1))
    if len(nest.loops) < 2 or _margins(nest) or high((rows := nest.loops[-2]).extent) < TILE_ROWS:
        return [nest]
    if all(rows.index in read.atoms for read in loads_in(_element(nest))):
        return [nest]
    tiles, row, rest = (
        LoopRange.over(rows.extent // TILE_ROWS),
        LoopRange.over(TILE_ROWS),
        LoopRange.over(rows.extent % TILE_ROWS),
    )
    tiled = _rewritten(nest, [rows], [tiles], {rows.index: tiles.index * TILE_ROWS + row.index})
    stores, terms = [], []
    for each in range(TILE_ROWS):
        total = Total(each, _element(nest).dtype)
        stores.append(Store(_target_at(tiled.stores[0], {row.index: each}), total))
        terms.append(Term(total, substitute(_element(tiled), {row.index: each})))
    remainder = _rewritten(nest, [rows], [rest], {rows.index: tiles.extent * TILE_ROWS + rest.index})
    return [replace(tiled, stores=tuple(stores), terms=tuple(terms)), *([] if rest.extent == 0 else [remainder])]
