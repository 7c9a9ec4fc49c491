"""Memory as the budget: how much workspace a program needs, and the largest tiles with which it fits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

from deploykit.compiler.compiled import HeldTensor
from deploykit.compiler.ir.expr import Buffer, Load
from deploykit.compiler.ir.program import DriverProgram
from deploykit.compiler.lowering import Lowering
from deploykit.compiler.memory import ALIGNMENT, WorkspacePlan, largest_buffers, plan_memory
from deploykit.compiler.recurrence import fuse_steps
from deploykit.compiler.tiling import DEFAULT_TILING, Tiling
from deploykit.symbolic.dims import Atom, Dim, high, round_up, substitute

# A goal gives way to what the smallest tiles need, and this much more. The last few percent would cost much time.
_SLACK = 1.1
# Where the workspace grows without limit, tilings are compared at this length, which is more than any tile's.
_LONG = 256


def fit_tiles(lower: Callable[[Tiling], Lowering], goal: int | None, max_memory: int | None) -> Lowering:
    """The walk with the largest tiles whose workspace is near `goal`, and fits `max_memory` beside the state.

    If none fits, it is the one that needs least.
    """
    if goal is None and max_memory is None:
        return lower(DEFAULT_TILING)
    # A walk can take seconds, so few tilings get one.
    walked = cache(lower)
    workspace = cache(lambda tiling: _compared_workspace(walked(tiling)))
    tilings = [DEFAULT_TILING]
    while smaller := tilings[-1].halved():
        tilings.append(smaller)

    most = workspace(DEFAULT_TILING)
    state = sum(each.first.nbytes for each in walked(DEFAULT_TILING).program.signature.states)
    room = most if max_memory is None else max_memory - state
    if most <= min(room, goal or room):
        return walked(DEFAULT_TILING)
    least = workspace(tilings[-1])
    allowed = max(min(room, max(goal or room, _SLACK * least)), least)
    if most <= allowed:
        return walked(DEFAULT_TILING)
    return walked(tilings[bisect_left(tilings, True, 1, len(tilings) - 1, key=lambda t: workspace(t) <= allowed)])


def _compared_workspace(lowering: Lowering) -> int:
    fuse_steps(lowering.program)  # it changes how long buffers live
    plan = plan_memory(lowering.program)
    unlimited = unlimited_sizes(plan, lowering)
    sizes = [min(max(_LONG, n.least), n.limit) if n.name in unlimited else n.limit for n in lowering.ranges]
    return workspace_for(plan, lowering.program, sizes)


def workspace_for(plan: WorkspacePlan, program: DriverProgram, sizes: Sequence[int]) -> int:
    values: dict[Atom, Dim] = dict(zip(program.sizes, sizes, strict=True))
    slots = (max(0, *(high(substitute(size, values)) for size in slot.candidates)) for slot in plan.slots)
    return plan.fixed_bytes + sum(round_up(size, ALIGNMENT) for size in slots)


def unlimited_sizes(plan: WorkspacePlan, lowering: Lowering) -> tuple[str, ...]:
    """Those that the workspace grows with, and that the user gave no limit."""
    program, stated = lowering.program, lowering.walk.metadata.limits

    def needed(halved: str | None) -> int:
        return workspace_for(plan, program, [size.limit // (2 if size.name == halved else 1) for size in sizes])

    sizes = program.signature.sizes
    return tuple(size.name for size in sizes if size.name not in stated and needed(size.name) < needed(None))


def largest_tensor(plan: WorkspacePlan, lowering: Lowering) -> HeldTensor | None:
    """Of those in the workspace and the state."""
    names: dict[Buffer, str | None] = {}
    for value, x in lowering.walk.tensors.items():
        if isinstance(x.value, Load):
            names.setdefault(x.value.buffer, value.name)
    held = [
        HeldTensor(f"the tensor {names[buffer]!r}" if names.get(buffer) else f"a buffer of node {node!r}", size)
        for buffer, node, size in largest_buffers(lowering.program, plan)[:1]
    ]
    held += [HeldTensor(f"the state {s.name!r}", s.first.nbytes) for s in lowering.program.signature.states]
    return max(held, key=lambda tensor: tensor.bytes, default=None)
