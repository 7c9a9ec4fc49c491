"""A recurrence is a body: products with constant matrices, and the arithmetic between them.

LSTM, GRU, RNN and the body of a Scan each emit one step, for a symbolic step number. This module makes the loop:

    what is the same in every step
    for each tile of time:
        products that need no state, such as the input's projection     all the tile's rows share each weight load
        for each step: whatever reads or feeds the state                one kernel
        products that feed no state, such as an output layer            again for all the tile's rows

A buffer that the first or the last of those stages touches gets room for each step of a tile.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from deploykit.compiler.distribution import Stages, distribute, products_in, set_by
from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.expr import Buffer, Expr, Load, Lookup, substitute
from deploykit.compiler.ir.kernel import (
    Kernel,
    LoopRange,
    Nest,
    Product,
    Products,
    Steps,
    atoms_in,
    loads_in,
    transform,
)
from deploykit.compiler.ir.program import (
    Assign,
    Block,
    DriverProgram,
    KernelCall,
    Parallel,
    Repeat,
    all_blocks,
    blocks_of,
    statements,
)
from deploykit.compiler.schedule import schedule
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Atom, Dim, Substitution, Symbol, high

# A longer step is a whole network. Its kernels stay apart, where equal ones share their code and each can be profiled.
MOST_FUSED_KERNELS = 32


@dataclass(frozen=True)
class Tile:
    done: Dim  # the steps before it
    steps: LoopRange
    body: Block  # what is left to do step by step


def step_by_step(emit: Emitter, tile: Tile) -> None:
    emit.block.append(Repeat(tile.steps.index, tile.steps.extent, tile.body, node=emit.node))


def emit_recurrence(
    emit: Emitter,
    steps: LoopRange,
    body: Block,
    states: Set[Buffer],
    run: Callable[[Emitter, Tile], None] = step_by_step,
) -> None:
    """Repeat `body` for `steps`. Only `states` pass from one step to the next, and `run` emits the steps of a tile."""
    if steps.extent == 1:
        emit.block += substituted(body, {steps.index: 0})
        return
    stages = distribute(body, steps.index, states)
    with emit.repeat(dims.least(steps.extent, 1) if stages.once else 1):
        emit.block += stages.once
        with emit.tiles(steps.extent, _tile_length(stages, steps.extent)) as (done, count):
            tile = LoopRange.over(count)
            homes = _homes_in_tile(stages, states, steps.index, tile)
            before, during, after = (
                substituted(_changed(stage, lambda x: _moved(x, homes)), {steps.index: done + tile.index})
                for stage in (stages.before, stages.during, stages.after)
            )
            # Sweeping the weights to and fro starts each step on the part that is still in cache.
            during = with_products(during, lambda product: replace(product, backwards=(done + tile.index) % 2))
            emit.block += _widened(before, tile, emit.lanes)
            run(emit, Tile(done, tile, during))
            emit.block += _widened(after, tile, emit.lanes)


def _tile_length(stages: Stages, length: Dim) -> int:
    """As many steps as fill the chunk of rows of each product that has moved. With none, one tile takes all."""
    products = products_in(stages.before + stages.after)
    fitting = (each.chunk // (rows if isinstance(rows := each.rows.extent, int) else 1) for each in products)
    return min(fitting, default=max(high(length), 1))


def _homes_in_tile(stages: Stages, states: Set[Buffer], index: Symbol, tile: LoopRange) -> dict[Buffer, Load]:
    """Where a step's own copy of each buffer begins."""
    moved = stages.before + stages.after
    written = set_by(moved + stages.during)
    inner = {index, *(each for each in written if isinstance(each, Atom))}
    # What no statement reads is a result, which has a place for each step already.
    read = _read_by(moved + stages.during)
    # A size's formula often bounds it more tightly than its symbol's range does.
    formulas: dict[Atom, Any] = {each.symbol: each.value for each in statements(moved) if isinstance(each, Assign)}
    homes = {}
    for buffer in dict.fromkeys(place.buffer for place in loads_in(moved)):
        if buffer in written and buffer in read and buffer not in states:
            size = dims.ceiling(dims.substitute(buffer.size, formulas), inner)
            homes[buffer] = Load(Buffer(buffer.dtype, tile.extent * size), tile.index * size)
    return homes


def _read_by(block: Block) -> set[Buffer]:
    uses = Counter(place.buffer for place in loads_in(block))
    kernels = (statement.kernel for statement in statements(block) if isinstance(statement, KernelCall))
    parts: list[Product | Nest] = [*products_in(block), *(kernel for kernel in kernels if isinstance(kernel, Nest))]
    uses.subtract(store.target.buffer for part in parts for store in part.stores)
    return {buffer for buffer, count in uses.items() if count > 0}


def _moved(x: Any, homes: Mapping[Buffer, Load]) -> Any:
    """An expression or a formula, with its loads taken from the buffers' new homes."""
    if isinstance(x, Load):
        home = homes.get(x.buffer, Load(x.buffer, 0))
        return Load(home.buffer, home.offset + _moved(x.offset, homes))
    if isinstance(x, Expr):
        return x.rebuilt([_moved(part, homes) for part in x.operands], [_moved(index, homes) for index in x.indices])
    lookups = (atom for atom in dims.atoms_of(x) if isinstance(atom, Lookup))
    return dims.substitute(x, {atom: Lookup(_moved(atom.value, homes), atom.count) for atom in lookups})


def _widened(block: Block, tile: LoopRange, lanes: int) -> Block:
    def widen(kernel: Kernel) -> list[Kernel]:
        match kernel:
            case Products(phases=[Product() as product]):
                return [replace(kernel, phases=(_with_more_rows(product, tile),))]
            case Nest(loops, [_], reduction=None) if _is_rectangular(loops):  # the steps may vectorise better
                return list(schedule(Nest((tile, *loops), kernel.stores), lanes))
            case Nest(loops):
                return [replace(kernel, loops=(tile, *loops))]
        raise TypeError(f"{kernel} cannot take a tile of steps")

    return _with_kernels(block, widen)


def _is_rectangular(loops: Sequence[LoopRange]) -> bool:
    return atoms_in([loop.extent for loop in loops]).isdisjoint(loop.index for loop in loops)


def _with_more_rows(product: Product, tile: LoopRange) -> Product:
    each, rows = product.rows.extent, LoopRange.over(tile.extent * product.rows.extent)
    values: dict[Atom, Dim] = {tile.index: rows.index // each, product.rows.index: rows.index % each}
    growth = -(-min(high(rows.extent), product.chunk) // min(high(each), product.chunk))
    old = product.scratch
    scratch = Load(Buffer(old.dtype, old.buffer.size * growth), old.offset * growth)
    return replace(transform(product, lambda x: _substitute(x, values)), rows=rows, scratch=scratch)


def substituted(block: Block, values: Substitution) -> Block:
    return _changed(block, lambda x: _substitute(x, values))


def _substitute(x: Any, values: Substitution) -> Any:
    return substitute(x, values) if isinstance(x, Expr) else dims.substitute(x, values)


def _changed(block: Block, change: Callable[[Any], Any]) -> Block:
    """With `change` applied to each expression and formula. Nested blocks are changed in place."""
    for inner in (inner for statement in block for inner in blocks_of(statement)):
        inner[:] = _changed(inner, change)
    return [transform(statement, change) for statement in block]


def _with_kernels(block: Block, change: Callable[[Kernel], list[Kernel]]) -> Block:
    """Nested blocks are changed in place."""
    changed = Block()
    for statement in block:
        for inner in blocks_of(statement):
            inner[:] = _with_kernels(inner, change)
        if isinstance(statement, KernelCall):
            changed += [replace(statement, kernel=kernel) for kernel in change(statement.kernel)]
        else:
            changed.append(statement)
    return changed


def with_products(block: Block, change: Callable[[Product], Product]) -> Block:
    """With `change` applied to the step's own products. Those of a loop inside it stay as they are."""

    def changed(kernel: Kernel) -> list[Kernel]:
        match kernel:
            case Products(phases=[Product() as product]):
                return [replace(kernel, phases=(change(product),))]
        return [kernel]

    return [
        each for s in block for each in (_with_kernels([s], changed) if isinstance(s, KernelCall | Parallel) else [s])
    ]


def fuse_steps(program: DriverProgram) -> None:
    """Make one kernel of each recurrence's loop, unless the driver has to check, branch or share out work inside it."""
    for block in all_blocks(program.body):
        for place, loop in enumerate(block):
            if isinstance(loop, Repeat) and loop.node and 0 < len(loop.body) <= MOST_FUSED_KERNELS:
                kernels = [each.kernel for each in loop.body if isinstance(each, KernelCall)]
                fusible = tuple(kernel for kernel in kernels if isinstance(kernel, Nest | Products))
                if len(fusible) == len(loop.body):
                    block[place] = KernelCall(Steps(LoopRange(loop.index, loop.count), fusible), loop.node)
