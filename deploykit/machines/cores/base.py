"""What describes a core's speed: its pipes, each operation's cost on them, and its caches."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple, Self, TypeAlias


class Op(Enum):
    """Classes of instructions that take the same time."""

    INTEGER = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    BRANCH = auto()
    LOAD = auto()
    STORE = auto()
    # The rest use the float or vector registers.
    VECTOR_LOAD = auto()
    NARROW_LOAD = auto()  # of half a vector or less
    VECTOR_STORE = auto()
    MOVE = auto()  # a copy of a whole register
    LOGIC = auto()  # also integer additions and comparisons
    SHIFT = auto()  # also widening and narrowing
    SHUFFLE = auto()
    TRANSFER = auto()  # to or from a general register, or across all lanes
    INSERT = auto()  # of a general register, into one lane
    PRODUCT = auto()  # of integers
    LONG_PRODUCT = auto()  # of half a vector, into a whole one
    DOT = auto()
    FLOAT_ADD = auto()  # also comparisons
    FLOAT_MULTIPLY = auto()
    FMA = auto()
    CONVERT = auto()
    FLOAT_DIVIDE = auto()  # also square roots

    @property
    def is_vector(self) -> bool:
        return self.value >= Op.VECTOR_LOAD.value


LOADS, STORES = (Op.LOAD, Op.VECTOR_LOAD, Op.NARROW_LOAD), (Op.STORE, Op.VECTOR_STORE)


# How many of each operation some work takes. A fraction of a vector's load counts as that fraction.
Mix: TypeAlias = Mapping[Op, float]


def mixed(*parts: tuple[Mix, float]) -> Mix:
    """The sum of some mixes, each so many times."""
    return {op: sum(mix.get(op, 0) * times for mix, times in parts) for op in Op if any(op in mix for mix, _ in parts)}


# What an operation is timed as, on a core whose record leaves it out.
_STAND_INS = {
    **dict.fromkeys([Op.MULTIPLY, Op.DIVIDE, Op.BRANCH, Op.LOAD, Op.FLOAT_ADD], Op.INTEGER),
    **dict.fromkeys([Op.STORE, Op.VECTOR_LOAD], Op.LOAD),
    **dict.fromkeys([Op.LOGIC, Op.FLOAT_MULTIPLY, Op.CONVERT], Op.FLOAT_ADD),
    **dict.fromkeys([Op.MOVE, Op.SHIFT, Op.SHUFFLE, Op.TRANSFER], Op.LOGIC),
    **dict.fromkeys([Op.PRODUCT, Op.FMA, Op.FLOAT_DIVIDE], Op.FLOAT_MULTIPLY),
    Op.VECTOR_STORE: Op.STORE,
    Op.NARROW_LOAD: Op.VECTOR_LOAD,
    Op.INSERT: Op.TRANSFER,
    **dict.fromkeys([Op.LONG_PRODUCT, Op.DOT], Op.PRODUCT),
}


class Cost(NamedTuple):
    pipes: str  # a letter for each pipe that can take it. With none, it only takes a slot
    latency: int = 1
    busy: int = 1  # the cycles for which each piece holds its pipe
    piece: int = 1 << 10  # bytes; a wider operand goes through in several pieces
    forwarded: int | None = None  # the latency from its accumulator, where that is needed later than the rest
    setup: int = 0  # more cycles in the pipe, before the first piece
    slots: int = 1  # of those that `Core.width` counts, for each piece. With 0, all the pieces share one

    def pieces(self, size: float) -> int:
        return max(math.ceil(size / self.piece), 1)


class Cache(NamedTuple):
    size: float  # bytes
    refill: float  # bytes a cycle, for what it does not hold

    def misses(self, distance: float) -> float:
        """The share of reads that miss, when `distance` bytes are read between one read of a line and the next.

        Nothing misses until the cache is nearly full. From there on this follows the fall of a Zen 5's bandwidth.
        """
        return max(1 - (0.8 * self.size / max(distance, 1)) ** 2, 0)


_ENDLESS = Cache(math.inf, math.inf)


@dataclass(frozen=True, kw_only=True)
class Core:
    name: str
    architectures: tuple[str, ...]  # whose code it runs
    stands_for: tuple[str, ...] = ()  # LLVM's names of other cores, for which this one is the nearest
    identity: str | None = None  # a pattern for `cpu_identity()`, where a target does not tell the core
    megahertz: float  # a common clock

    width: int = 1  # instructions that start in a cycle
    window: int = 0  # instructions in flight, if it runs them out of order
    queue: int = 0  # of those, how many may wait for their operands, in each of three units: integer, memory and vector
    taken_branch: int = 0  # cycles in which nothing starts
    costs: Mapping[Op, Cost] = field(hash=False)
    chains_loads: bool = False  # whether one word's store, and one word's load after another, need no `setup`

    caches: tuple[Cache, ...] = ()  # for data, the nearest first
    code_cache: Cache = _ENDLESS
    exposed: float = 1.0  # the share of the shorter of loading and computing that the longer does not hide
    flash_line: int = 0  # bytes that one read of flash gives, on a core that runs from flash

    def cost(self, op: Op) -> Cost:
        return self.costs[op] if op in self.costs else self.cost(_STAND_INS[op])

    def with_wait_states(self, count: int) -> Self:
        """Flash lies behind the last cache, if there is any."""
        if not count:
            return self
        *nearer, last = self.caches or (Cache(0, math.inf),)
        refill = self.flash_line / count
        return replace(
            self, caches=(*nearer, last._replace(refill=refill)), code_cache=self.code_cache._replace(refill=refill)
        )

    def issuing(self, mix: Mix, vector_bytes: int) -> float:
        """The cycles that these operations take if none waits for another: those of the busiest set of pipes."""
        slots, work = 0.0, defaultdict[frozenset[str], float](float)
        for op, count in mix.items():
            cost = self.cost(op)
            pieces = cost.pieces(vector_bytes if op.is_vector else 4)
            setup = cost.setup / 2 if self.chains_loads and op is Op.LOAD else cost.setup
            slots += count * max(pieces * cost.slots, 1)
            work[frozenset(cost.pipes)] += count * (setup + pieces * cost.busy)
        sets = {a | b for a in work for b in work if a and b}
        loads = (sum(cycles for own, cycles in work.items() if own and own <= pipes) / len(pipes) for pipes in sets)
        return max([slots / self.width, *loads])

    def loading(self, size: float, distance: float) -> float:
        """The cycles in which `size` bytes arrive that were last read `distance` bytes ago."""
        cycles = nearer = 0.0
        for cache in self.caches:
            cycles += size * cache.misses(distance) * (1 / cache.refill - nearer)
            nearer = 1 / cache.refill
        return cycles

    def fetching(self, size: float, distance: float) -> float:
        """The same for code."""
        return size * self.code_cache.misses(distance) / self.code_cache.refill

    def overlapped(self, computing: float, loading: float) -> float:
        return max(computing, loading) + self.exposed * min(computing, loading)
