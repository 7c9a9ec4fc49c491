"""The memory plan: buffers that are never alive together share the workspace.

    | buffers of a fixed size, each at its own offset | slot 0 | slot 1 | ...

A buffer whose size depends on the call shares a slot with others. The driver lays the slots out on each call, each as
large as its largest buffer then is.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from deploykit.compiler.ir.expr import Buffer
from deploykit.compiler.ir.program import (
    Block,
    DriverProgram,
    KernelCall,
    Parallel,
    Repeat,
    blocks_of,
    buffers_of,
    statements,
)
from deploykit.compiler.lowering import capacity
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, round_up

ALIGNMENT = 64


@dataclass
class WorkspaceSlot:
    sizes: dict[Buffer, Dim] = field(default_factory=dict)  # in bytes

    @cached_property
    def candidates(self) -> list[Dim]:
        """The sizes that can be the largest, once the plan is complete."""
        kept: list[Dim] = []
        for size in self.sizes.values():
            if not any(_at_least(other, size) for other in kept):
                kept = [*(other for other in kept if not _at_least(size, other)), size]
        return kept


@dataclass
class WorkspacePlan:
    fixed: dict[Buffer, range] = field(default_factory=dict)  # each one's bytes in the workspace
    slots: list[WorkspaceSlot] = field(default_factory=list)

    @property
    def fixed_bytes(self) -> int:
        return max((place.stop for place in self.fixed.values()), default=0)

    @property
    def most_bytes(self) -> int:
        """With every size at its limit."""
        return self.fixed_bytes + sum(round_up(max(map(dims.high, s.candidates)), ALIGNMENT) for s in self.slots)


def plan_memory(program: DriverProgram) -> WorkspacePlan:
    """Greedy by size: the largest buffer goes first, and each takes the first place that is free for its lifetime."""
    elsewhere = {*program.tensors, *program.matrices}
    lives = {b: life for b, life in lifetimes(program.body).items() if b.data is None and b not in elsewhere}
    sizes = {b: capacity(b.size, program.sizes) * np.dtype(b.dtype).itemsize for b in lives}
    plan = WorkspacePlan()
    for buffer in sorted(lives, key=lambda b: -dims.high(sizes[b])):
        size, life = sizes[buffer], lives[buffer]
        if isinstance(size, int):
            taken = (place for other, place in plan.fixed.items() if _overlap(lives[other], life))
            plan.fixed[buffer] = _first_gap(taken, round_up(size, ALIGNMENT))
            continue
        free = next((slot for slot in plan.slots if not any(_overlap(lives[b], life) for b in slot.sizes)), None)
        if free is None:
            plan.slots.append(free := WorkspaceSlot())
        free.sizes[buffer] = size
    return plan


def largest_buffers(program: DriverProgram, plan: WorkspacePlan) -> list[tuple[Buffer, str, int]]:
    """Each buffer, with the node that first uses it and its bytes at the limits. The largest comes first."""
    sizes = {buffer: len(place) for buffer, place in plan.fixed.items()}
    sizes |= {buffer: dims.high(size) for slot in plan.slots for buffer, size in slot.sizes.items()}
    calls = (statement for statement in statements(program.body) if isinstance(statement, KernelCall))
    found = [(b, call.node, sizes.pop(b)) for call in calls for b in buffers_of(call) if b in sizes]
    return sorted(found, key=lambda each: -each[2])


def lifetimes(body: Block) -> dict[Buffer, range]:
    """From each buffer's first use to its last, in statements, which are counted through nested blocks."""
    lives: dict[Buffer, range] = {}
    loops: list[tuple[Repeat | Parallel, range]] = []  # inner ones first
    clock = itertools.count()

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
            if isinstance(statement, Repeat | Parallel):
                loops.append((statement, range(now, next(clock))))

    visit(body)
    for loop, span in loops:
        for buffer, life in lives.items():
            # What enters or leaves a loop has to last through every iteration, and tasks overlap in any way.
            crosses = life.start < span.start or life.stop > span.stop
            if _overlap(life, span) and (crosses or isinstance(loop, Parallel)):
                extend(buffer, span)
    return lives


def _first_gap(taken: Iterable[range], size: int) -> range:
    offset = 0
    for place in sorted(taken, key=lambda place: place.start):
        if place.start >= offset + size:
            break
        offset = max(offset, place.stop)
    return range(offset, offset + size)


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _at_least(a: Dim, b: Dim) -> bool:
    return dims.low(a - b) >= 0
