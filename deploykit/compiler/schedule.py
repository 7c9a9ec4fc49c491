"""From one loop nest with any index arithmetic to a few nests that vectorise.

Concatenations and pads leave guards, which go when a loop is cut at the seam. Reshapes leave quotients, which go when
a loop is split at the divisor. What is left is mostly affine, and the cheapest loop takes the vector lanes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from deploykit.compiler.ir.expr import Apply, Guard, Load, Lookup, substitute
from deploykit.compiler.ir.kernel import Loop, Nest, Store, atoms_in, loads_in
from deploykit.compiler.ir.tensor import flatten
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Atom, Dim, Quotient, Symbol, high

MOST_PIECES = 24  # past this, guards stay in the code
LONGEST_SEAM = 600  # as printed. A seam holds the ones before it, so its formula can double with each cut
MOST_MINIMA_IN_A_SEAM = 2  # each cut at a run-time position nests two more in the pieces' extents
TILE_ROWS = 4
TYPICAL_EXTENT = 64  # for costing a loop whose extent is only known at run time


def schedule(nest: Nest, lanes: int) -> Iterator[Nest]:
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


def _rewritten(nest: Nest, old: Sequence[Loop], new: Sequence[Loop], values: dict[Atom, Dim]) -> Nest:
    """`new` loops take the place of the `old` ones, whose indices become `values`."""
    single: dict[Atom, Dim] = {loop.index: 0 for loop in new if loop.extent == 1}
    values = {index: dims.substitute(value, single) for index, value in values.items()}

    def loops(among: Sequence[Loop]) -> tuple[Loop, ...]:
        spliced = (part for loop in among for part in (new if loop == old[0] else [] if loop in old else [loop]))
        return tuple(loop for loop in spliced if loop.index not in single)

    stores = tuple(_store_with(store, values) for store in nest.stores)
    return replace(nest, loops=loops(nest.loops), reduced=loops(nest.reduced), stores=stores)


def _store_with(store: Store, values: dict[Atom, Dim]) -> Store:
    target = Load(store.target.buffer, dims.substitute(store.target.offset, values))
    return Store(target, substitute(store.value, values))


def _margins(nest: Nest) -> list[Dim]:
    return [m for store in nest.stores for n in store.value.nodes() if isinstance(n, Guard) for m in n.indices]


def _cut_at_a_guard(nest: Nest) -> list[Nest]:
    indices = {loop.index for loop in (*nest.loops, *nest.reduced)}
    for margin in _margins(nest):
        for loop in nest.loops:
            sign = dims.stride(margin, loop.index)
            if sign is None or sign not in (1, -1):
                continue
            rest = margin - sign * loop.index
            if dims.minima_in(rest) + dims.minima_in(loop.extent) > MOST_MINIMA_IN_A_SEAM:
                continue
            if all(isinstance(a, Symbol | Quotient | dims.Least) and a not in indices for a in dims.atoms_of(rest)):
                seam = dims.clamp(-rest if sign == 1 else rest + 1, 0, loop.extent)
                if seam in (0, loop.extent) or len(str(seam)) > LONGEST_SEAM:
                    continue
                first, second = Loop.over(seam), Loop.over(loop.extent - seam)
                return [
                    _rewritten(nest, [loop], [first], {loop.index: first.index}),
                    _rewritten(nest, [loop], [second], {loop.index: seam + second.index}),
                ]
    return []


def _split_at_a_quotient(nest: Nest) -> Nest | None:
    loops = {loop.index: loop for loop in (*nest.loops, *nest.reduced)}
    for atom in sorted(atoms_in(nest.stores), key=repr):
        if isinstance(atom, Quotient) and isinstance(atom.dividend, Symbol) and (loop := loops.get(atom.dividend)):
            count, left = dims.divide(loop.extent, atom.divisor)
            if left == 0:
                outer, inner = Loop.over(count), Loop.over(atom.divisor)
                values: dict[Atom, Dim] = {atom: outer.index, loop.index: outer.index * atom.divisor + inner.index}
                return _rewritten(nest, [loop], [outer, inner], values)
    return None


def _in_memory_order(nest: Nest) -> Nest:
    def slowest_first(loops: Sequence[Loop], offset: Dim) -> tuple[Loop, ...]:
        return tuple(sorted(loops, key=lambda loop: -dims.reach(dims.stride(offset, loop.index) or dims.UNBOUNDED)))

    (store,) = nest.stores
    source = next((read.offset for read in store.value.loads()), 0)
    loops, reduced = slowest_first(nest.loops, store.target.offset), slowest_first(nest.reduced, source)
    return replace(nest, loops=loops, reduced=reduced)


def _merge(nest: Nest) -> Nest:
    """Join neighbouring loops that every access walks as one."""
    if _carried_distances(nest):
        return nest
    indices = [i for store in nest.stores for n in (store.target, *store.value.nodes()) for i in n.indices]
    for loops in (nest.loops, nest.reduced):
        for outer, inner in pairwise(loops):
            strides = [(dims.stride(i, outer.index), dims.stride(i, inner.index)) for i in indices]
            if all(b is not None and a == b * inner.extent for a, b in strides):
                both = Loop.over(outer.extent * inner.extent)
                return _merge(_rewritten(nest, [outer, inner], [both], {outer.index: 0, inner.index: both.index}))
    return nest


def _carried_distances(nest: Nest) -> set[Dim]:
    """How far from its target a store reads its own buffer, as a running sum does."""
    pairs = ((store.target, read) for store in nest.stores for read in store.value.loads())
    gaps = {target.offset - read.offset for target, read in pairs if target.buffer == read.buffer} - {0}
    return gaps | {-gap for gap in gaps}


def _vectorize(nest: Nest, lanes: int) -> Nest:
    (store,) = nest.stores
    reads = dict.fromkeys(read.offset for read in store.value.loads())
    arithmetic = 1 + len({node for node in store.value.nodes() if isinstance(node, Apply)})
    # A guard has to give every lane one answer, or it could not keep loads inside their buffers.
    roots = [store.value, *(atom.value for atom in atoms_in(store) if isinstance(atom, Lookup))]
    guarded = atoms_in([node.indices for root in roots for node in root.nodes() if isinstance(node, Guard)])
    folds = 1.0
    for loop in nest.reduced:
        folds *= min(high(loop.extent), TYPICAL_EXTENT)

    def cost(loop: Loop) -> float:
        """Instructions per element, roughly."""
        width = min(lanes, high(loop.extent))
        step = dims.stride(store.target.offset, loop.index)
        if loop.index in guarded or step is None or width < 2 or step in _carried_distances(nest):
            return float("inf")
        loading = sum(1 if dims.stride(offset, loop.index) in (0, 1) else 1.5 * width for offset in reads)
        ending = 8 if loop in nest.reduced else 1 if step == 1 else 2 * width
        if step == 0 and loop not in nest.reduced:  # every lane would store to one place
            return float("inf")
        return (arithmetic + loading) / width + ending / max(folds, 1) / (1 if loop in nest.reduced else width)

    best = min((*reversed(nest.loops), *reversed(nest.reduced)), key=cost, default=None)
    if best is None or cost(best) >= arithmetic + len(reads) + 1 / max(folds, 1):
        return nest
    width = min(lanes, high(best.extent))
    if best in nest.reduced:
        reduced = (*(loop for loop in nest.reduced if loop != best), best)
        return replace(nest, reduced=reduced, width=1 << (width.bit_length() - 1), lanes_reduce=True)
    return replace(nest, loops=(*(loop for loop in nest.loops if loop != best), best), width=width)


def _tile(nest: Nest, lanes: int) -> list[Nest]:
    """Fold several results at once: they share loads, and their sums do not wait for each other."""
    if not nest.reduced or nest.lanes_reduce or nest.width != lanes:
        return [nest]
    columns = nest.loops[-1].extent
    nest = replace(nest, width=lanes * (2 if columns % (2 * lanes) == 0 else 1))
    if len(nest.loops) < 2 or _margins(nest) or high((rows := nest.loops[-2]).extent) < TILE_ROWS:
        return [nest]
    if all(rows.index in read.atoms for read in loads_in(nest.stores[0].value)):
        return [nest]
    tiles, row, rest = Loop.over(rows.extent // TILE_ROWS), Loop.over(TILE_ROWS), Loop.over(rows.extent % TILE_ROWS)
    tiled = _rewritten(nest, [rows], [tiles], {rows.index: flatten([tiles.index, row.index], [0, TILE_ROWS])})
    stores = tuple(_store_with(tiled.stores[0], {row.index: each}) for each in range(TILE_ROWS))
    remainder = _rewritten(nest, [rows], [rest], {rows.index: tiles.extent * TILE_ROWS + rest.index})
    return [replace(tiled, stores=stores), *([] if rest.extent == 0 else [remainder])]
