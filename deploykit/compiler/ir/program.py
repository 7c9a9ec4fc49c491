"""The driver's side of a model: kernel calls, checks and control flow, in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from deploykit.compiler.compiled import Fault, Signature
from deploykit.compiler.ir.expr import Buffer, Load
from deploykit.compiler.ir.kernel import Kernel, loads_in, written_by
from deploykit.symbolic.dims import Dim, Symbol

if TYPE_CHECKING:
    from deploykit.formats import Matrix


@dataclass(frozen=True)
class KernelCall:
    kernel: Kernel
    node: str


@dataclass(frozen=True)
class External:
    region: int
    inputs: tuple[Load, ...]
    outputs: tuple[Load, ...]


@dataclass(frozen=True)
class Assign:
    """A loaded value is clamped to the symbol's range."""

    symbol: Symbol
    value: Dim | Load


@dataclass(frozen=True)
class Require:
    """End the call with `fault` if `margin` is negative."""

    margin: Dim
    fault: Fault


@dataclass(frozen=True)
class Repeat:
    """Run `body` up to `count` times, while `going` is not 0. Afterwards `index` holds the number of iterations."""

    index: Symbol
    count: Dim
    body: Block
    going: Dim = 1
    node: str = ""  # if these are the steps of that node's recurrence, which may become one kernel


@dataclass(frozen=True)
class Parallel:
    index: Symbol
    count: int
    body: Block


@dataclass(frozen=True)
class IfElse:
    condition: Dim
    then: Block
    otherwise: Block


Statement: TypeAlias = KernelCall | External | Assign | Require | Repeat | Parallel | IfElse
Block: TypeAlias = list[Statement]


@dataclass
class DriverProgram:
    signature: Signature
    sizes: list[Symbol]
    tensors: list[Buffer]  # the caller's, in the order of the driver's argument
    output_dims: list[Dim]
    body: Block
    matrices: dict[Buffer, Matrix] = field(default_factory=dict)  # buffers that the back end fills with packed weights


def blocks_of(statement: Statement) -> list[Block]:
    match statement:
        case Repeat() | Parallel():
            return [statement.body]
        case IfElse():
            return [statement.then, statement.otherwise]
    return []


def statements(block: Block) -> Iterator[Statement]:
    """Nested ones too."""
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from statements(inner)


def all_blocks(block: Block) -> list[Block]:
    """This one, and those nested in it."""
    return [block, *(inner for statement in statements(block) for inner in blocks_of(statement))]


def buffers_of(statement: Statement) -> list[Buffer]:
    """Those that the statement itself touches, without its blocks."""
    return [] if blocks_of(statement) else list(dict.fromkeys(read.buffer for read in loads_in(statement)))


def remove_dead_calls(program: DriverProgram) -> None:
    """Drop the kernels whose results reach no output or check, such as those that only gave a shape."""
    flat = list(statements(program.body))
    live = {*program.tensors, *(b for s in flat if not isinstance(s, KernelCall) for b in buffers_of(s))}
    waiting = [statement for statement in flat if isinstance(statement, KernelCall)]
    while True:
        still = []
        for call in reversed(waiting):
            if written_by(call.kernel) & live:
                live.update(buffers_of(call))
            else:
                still.append(call)
        if len(still) == len(waiting):
            break
        waiting = still[::-1]
    dead = {id(call) for call in waiting}
    for block in all_blocks(program.body):
        block[:] = [statement for statement in block if id(statement) not in dead]
