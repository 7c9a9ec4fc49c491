"""The workspace's plan: buffers that are never alive together share memory.

Those of a fixed size get fixed offsets. The others share slots, which the driver lays out behind them on each call.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np

from deploykit.compiler.ir.expr import Buffer
from deploykit.compiler.ir.program import Block, Branch, Parallel, Program, blocks_of, buffers_of
from deploykit.compiler.lowering import capacity
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, round_up

ALIGNMENT = 64


@dataclass
class Slot:
    sizes: dict[Buffer, Dim] = field(default_factory=dict)

    @property
    def candidates(self) -> list[Dim]:
        """The sizes that can be the largest."""
        distinct = list(dict.fromkeys(self.sizes.values()))
        return [
            a
            for i, a in enumerate(distinct)
            if not any(dims.low(b - a) >= (j > i) for j, b in enumerate(distinct) if j != i)
        ]


@dataclass
class Plan:
    fixed: dict[Buffer, range] = field(default_factory=dict)
    slots: list[Slot] = field(default_factory=list)

    @property
    def fixed_bytes(self) -> int:
        return max((place.stop for place in self.fixed.values()), default=0)

    @property
    def most_bytes(self) -> int:
        return self.fixed_bytes + sum(round_up(max(map(dims.high, s.candidates)), ALIGNMENT) for s in self.slots)


def lifetimes(body: Block) -> dict[Buffer, range]:
    """In statements, counted through nested blocks."""
    lives: dict[Buffer, range] = {}
    clock, loops = itertools.count(), []

    def extend(buffer: Buffer, span: range) -> None:
        life = lives.get(buffer, span)
        lives[buffer] = range(min(life.start, span.start), max(life.stop, span.stop))

    def visit(block: Block) -> None:
        for statement in block:
            now = next(clock)
            for buffer in buffers_of(statement):
                extend(buffer, range(now, now + 1))
            for inner in blocks_of(statement):
                visit(inner)
            if blocks_of(statement) and not isinstance(statement, Branch):
                loops.append((range(now, next(clock)), isinstance(statement, Parallel)))

    visit(body)
    # What enters or leaves a loop has to last through every round, and tasks overlap in any way.
    for span, parallel in loops:
        for buffer, life in lives.items():
            if _overlap(life, span) and (parallel or life.start < span.start or life.stop > span.stop):
                extend(buffer, span)
    return lives


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def plan_memory(program: Program) -> Plan:
    elsewhere = {*program.tensors, *program.matrices}
    lives = {b: life for b, life in lifetimes(program.body).items() if b.data is None and b not in elsewhere}
    sizes = {b: capacity(b.size, program.sizes) * np.dtype(b.dtype).itemsize for b in lives}
    plan = Plan()
    for buffer in sorted(lives, key=lambda b: -dims.high(sizes[b])):
        size, life = sizes[buffer], lives[buffer]
        if isinstance(size, int):
            offset, size = 0, round_up(size, ALIGNMENT)
            for taken in sorted((p for b, p in plan.fixed.items() if _overlap(lives[b], life)), key=lambda p: p.start):
                if taken.start >= offset + size:
                    break
                offset = max(offset, taken.stop)
            plan.fixed[buffer] = range(offset, offset + size)
            continue
        free = next((slot for slot in plan.slots if not any(_overlap(lives[b], life) for b in slot.sizes)), None)
        if free is None:
            plan.slots.append(free := Slot())
        free.sizes[buffer] = size
    return plan
