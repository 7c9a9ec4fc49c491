"""If, Loop and Scan, as control flow in the driver, and the two private operators."""

from collections.abc import Container, Sequence

import onnx_ir as ir

from deploykit.compiler.compiled import Fault
from deploykit.compiler.distribution import set_by
from deploykit.compiler.emitter import address
from deploykit.compiler.ir.expr import Const, Expr, Load, as_dim, integer, margins_of
from deploykit.compiler.ir.kernel import LoopRange
from deploykit.compiler.ir.program import (
    Assign,
    Block,
    External,
    IfElse,
    Repeat,
    Require,
    Statement,
    statements,
)
from deploykit.compiler.ir.tensor import LazyTensor, replaced
from deploykit.compiler.ops.custom_cells import gates_of
from deploykit.compiler.recurrence import emit_recurrence
from deploykit.compiler.walk import Node, dtype_name, is_unbounded, operator
from deploykit.errors import DeploykitError
from deploykit.graph.bodies import by_need_of_state
from deploykit.graph.edit import unwrapped
from deploykit.graph.operators import KERNELS
from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim, Symbol, high, low

MOST_ITERATIONS = 1 << 23  # of a loop that nothing else bounds


def _defined_in(block: Block) -> set[Symbol]:
    inner = list(statements(block))
    return {s.symbol for s in inner if isinstance(s, Assign)} | {s.index for s in inner if isinstance(s, Repeat)}


@operator("If")
def branch(node: Node) -> list[LazyTensor]:
    emit, graphs = node.emit, (node.attribute("then_branch"), node.attribute("else_branch"))
    (condition,) = emit.integers(node[0])
    if isinstance(condition, int):
        return node.walk.run(graphs[not condition], [])
    blocks: tuple[Block, Block] = [], []
    sides = []
    for graph, block in zip(graphs, blocks, strict=True):
        with emit.inside(block):
            sides.append(node.walk.run(graph, []))
    results = []
    for pair in zip(*sides, strict=True):
        if pair[0].rank != pair[1].rank:
            raise DeploykitError("its branches give results of different ranks. Fix the sizes that it tests")
        extents = zip(pair[0].shape, pair[1].shape, strict=True)
        results.append(emit.allocate([_either(a, b, blocks) for a, b in extents], pair[0].dtype))
        for x, block in zip(pair, blocks, strict=True):
            with emit.inside(block):
                emit.store(results[-1], x)
    emit.block.append(IfElse(condition, *blocks))
    return results


def _either(a: Dim, b: Dim, blocks: tuple[Block, Block]) -> Dim:
    if a == b:
        return a
    inner = _defined_in(blocks[0]) | _defined_in(blocks[1])
    size = Symbol(max(min(low(a), low(b)), 0), dims.most(dims.ceiling(a, inner), dims.ceiling(b, inner)))
    for value, block in zip((a, b), blocks, strict=True):
        block.append(Assign(size, value))
    return size


class LoopBody:
    """The body of a loop, and the values that it carries from iteration to iteration."""

    def __init__(self, node: Node, firsts: Sequence[LazyTensor], count: Dim, images: Container[int] = ()) -> None:
        """The values at the places `images` are kept with their channels last."""
        self.node, self.emit = node, node.emit
        self.carried = [
            node.emit.copy(x, [0, *range(2, x.rank), 1] if place in images else None) for place, x in enumerate(firsts)
        ]
        self.index, self.block = Symbol(0, count - 1), list[Statement]()

    def run(self, inputs: Sequence[LazyTensor], groups: Sequence[Sequence[ir.Node]] = ()) -> list[LazyTensor]:
        with self.emit.inside(self.block):
            return self.node.walk.run(self.node.attribute("body"), inputs, groups)

    def steady(self, x: LazyTensor, free: int | None = None) -> LazyTensor:
        """`x`, whose shape has to be the same in every iteration but for the axis `free`."""
        inner = _defined_in(self.block)
        shape = [
            n if axis == free else dims.substitute(dims.ceiling(n, inner), {self.index: 0})
            for axis, n in enumerate(x.shape)
        ]
        with self.emit.inside(self.block):
            return self.emit.fitted(x, shape)

    def hoist_sizes(self) -> None:
        """Read and check before the loop those sizes that the body takes from data outside it."""
        written = {address(x).buffer for x in self.carried} | set_by(self.block)
        inner, moved, kept = {self.index, *_defined_in(self.block)}, set[Symbol](), list[Statement]()
        for statement in self.block:
            match statement:
                case Assign(_, Load() as read) if read.buffer not in written:
                    is_invariant = dims.atoms_of(read.offset).isdisjoint(inner - moved)
                case Assign(_, value) if not isinstance(value, Load):
                    is_invariant = dims.atoms_of(value).isdisjoint(inner - moved)
                case Require(margin):
                    is_invariant = bool(used := dims.atoms_of(margin) & inner) and used <= moved
                case _:
                    is_invariant = False
            (self.emit.block if is_invariant else kept).append(statement)
            if is_invariant and isinstance(statement, Assign):
                moved.add(statement.symbol)
        self.block[:] = kept

    def stack(self, x: LazyTensor, count: Dim) -> LazyTensor:
        if any(dims.atoms_of(n) & _defined_in(self.block) for n in x.shape):
            self.hoist_sizes()
        x = self.steady(x)
        stacked = self.emit.allocate([count, *x.shape], x.dtype)
        with self.emit.inside(self.block):
            self.emit.store(stacked.pick(0, self.index), x)
        return stacked

    def carry(self, nexts: Sequence[LazyTensor]) -> None:
        with self.emit.inside(self.block):
            try:
                fitted = [self.emit.fitted(x, held.shape) for x, held in zip(nexts, self.carried, strict=True)]
            except DeploykitError as cause:
                raise DeploykitError(f"a carried value changes its shape ({cause}). Give it a fixed size") from cause
            self.emit.assign(self.carried, fitted)

    def close(self, nexts: Sequence[LazyTensor], count: Dim, going: Dim = 1) -> None:
        self.carry(nexts)
        self.emit.block.append(Repeat(self.index, count, self.block, going))


def _increment(before: ir.Value, after: ir.Value, first: LazyTensor) -> int | None:
    """What each iteration adds to a carried value: 0 if it passes through, and a constant if it counts."""
    if unwrapped(after) is before:
        return 0
    source = unwrapped(after).producer()
    if source and source.op_type == "Add" and before in source.inputs and first.size == 1 and "int" in first.dtype:
        other = source.inputs[source.inputs[0] is before]
        step = ir.convenience.get_const_tensor(other) if other else None
        if step is not None and step.size == 1 and len(step.shape) <= first.rank and as_dim(first.value) is not None:
            return int(step.numpy().item())
    return None


def _counted(first: LazyTensor, increment: int, iterations: Dim) -> LazyTensor:
    return first.map(lambda start: integer(as_dim(start) + increment * iterations, first.dtype)) if increment else first  # type: ignore[operator]


def _iterations_allowed(condition: Expr, loop: LoopBody) -> Dim | None:
    """How many iterations pass until a condition on the counter fails."""
    allowed: Dim = UNBOUNDED
    if (margins := margins_of(condition)) is None:
        return None
    for margin in margins:
        pace = dims.stride(margin, loop.index)
        if not isinstance(pace, int) or pace >= 0 or dims.atoms_of(margin) & _defined_in(loop.block):
            return None
        allowed = dims.least(allowed, dims.most((margin - pace * loop.index) // -pace + 2, 1))
    return allowed


@operator("Loop")
def repeat(node: Node) -> list[LazyTensor]:
    emit, body = node.emit, node.attribute("body")
    count = dims.clamp(emit.integers(given)[0], 0, UNBOUNDED) if (given := node.optional(0)) else UNBOUNDED
    tested = node.optional(1)
    starting = emit.integers(tested)[0] if tested else 1
    firsts = [node[position] for position in range(2, len(node.source.inputs))]
    increments = [_increment(*ends) for ends in zip(body.inputs[2:], body.outputs[1:], firsts, strict=False)]
    firsts = [emit.computed(x) if step == 0 and x.reads_data else x for x, step in zip(firsts, increments, strict=True)]
    most = max(MOST_ITERATIONS, node.limit) if is_unbounded(count) else count
    loop = LoopBody(node, [x for x, step in zip(firsts, increments, strict=True) if step is None], most)

    def carried(after: Dim) -> list[LazyTensor]:
        held = iter(loop.carried)
        return [next(held) if s is None else _counted(x, s, after) for x, s in zip(firsts, increments, strict=True)]

    true = LazyTensor.full(tested.shape if tested else [], Const(True, "bool"))
    condition, *results = loop.run([LazyTensor.full([], integer(loop.index)), true, *carried(loop.index)])
    nexts = [x for x, step in zip(results, increments, strict=False) if step is None]
    # The body's condition counts even where the node has none to start with, as it does in ONNX Runtime.
    allowed = _iterations_allowed(condition.items()[0], loop)
    going: Dim = 1
    if allowed is not None:
        count = dims.least(count, allowed) * starting
    else:
        going = emit.define(starting, 0, 1)
        with emit.inside(loop.block):
            loop.block.append(Assign(going, emit.integers(condition)[0]))
    room = count
    if is_unbounded(count):  # its outputs need room, and no input may make it run for ever
        room = node.limit if results[len(firsts) :] else most
        loop.block.insert(0, Require(room - 1 - loop.index, Fault.LIMIT))
    else:
        emit.require(most - count, "it runs past its limit", Fault.LIMIT)
    stacks = [loop.stack(x, room) for x in results[len(firsts) :]]
    loop.close(nexts, count, going)
    done = count if going == 1 and room == count else emit.define(loop.index, 0, room)
    return [*carried(done), *(x.slice(0, 0, done) for x in stacks)]


def _scanned(node: Node) -> tuple[list[LazyTensor], list[LazyTensor], list[int], Dim]:
    """The first carried values, the sequences, their time axes and their length."""
    count = node.attribute("num_scan_inputs")
    firsts, sequences = node.inputs[:-count], node.inputs[-count:]
    axes = [
        node.axis(x.rank, a) for x, a in zip(sequences, node.attribute("scan_input_axes") or [0] * count, strict=True)
    ]
    length = sequences[0].shape[axes[0]]
    for x, axis in zip(sequences, axes, strict=True):
        length = node.emit.same(length, x.shape[axis])
    return firsts, sequences, axes, length


@operator("Scan")
def scan(node: Node) -> list[LazyTensor]:
    firsts, sequences, axes, length = _scanned(node)
    loop = LoopBody(node, firsts, length)

    def flags(name: str) -> list[int]:
        return list(node.attribute(name) or [0] * (len(sequences) + len(node.source.outputs)))

    places = [length - 1 - loop.index if reverse else loop.index for reverse in flags("scan_input_directions")]
    frames = [x.pick(axis, place) for x, axis, place in zip(sequences, axes, places, strict=False)]
    body = node.attribute("body")
    node.walk.gates |= gates_of(body)
    results = loop.run([*loop.carried, *frames], by_need_of_state(body, len(firsts)))
    outputs = []
    for x, axis, reverse in zip(
        results[len(firsts) :], flags("scan_output_axes"), flags("scan_output_directions"), strict=False
    ):
        stacked = loop.stack(x, length)
        outputs.append((stacked.slice(0, length - 1, length, -1) if reverse else stacked).move_axis(0, axis))
    loop.carry(results[: len(firsts)])
    states = {address(x).buffer for x in loop.carried}
    emit_recurrence(node.emit, LoopRange(loop.index, length), loop.block, states)
    return [*loop.carried, *outputs]


def _feeds_a_window(history: ir.Value) -> bool:
    return any(
        reader.op_type in KERNELS or (reader.op_type in ("Concat", "Slice") and _feeds_a_window(reader.outputs[0]))
        for reader in history.consumers()
        if reader.op_type == "Concat" or reader.inputs[0] is history
    )


@operator("deploykit.TimeTiles")
def time_tiles(node: Node) -> list[LazyTensor]:
    emit, (firsts, sequences, axes, length) = node.emit, _scanned(node)
    size = emit.tiling.frames_of(node.attribute("frame_size"))
    if high(length) <= size and low(length) > 0:
        return node.walk.run(node.attribute("body"), node.inputs)
    tiles = dims.ceil_div(length, size)
    carried = node.attribute("body").inputs[: len(firsts)]
    loop = LoopBody(node, firsts, tiles, [place for place, value in enumerate(carried) if _feeds_a_window(value)])
    start, longest = loop.index * size, dims.least(length, size)
    with emit.inside(loop.block):
        frames = emit.define(dims.least(length - start, size), 1, longest)
    results = loop.run([*loop.carried, *(x.slice(a, start, frames) for x, a in zip(sequences, axes, strict=True))])
    outputs = []
    for x, axis in zip(results[len(firsts) :], node.attribute("scan_output_axes") or [0] * len(results), strict=False):
        x = loop.steady(x, axis := node.axis(x.rank, axis))
        outputs.append(emit.allocate(replaced(x.shape, axis, length), x.dtype))
        with emit.inside(loop.block):
            emit.store(outputs[-1].slice(axis, start, frames), emit.fitted(x, replaced(x.shape, axis, frames)))
    loop.close(results[: len(firsts)], tiles)
    return [*loop.carried, *outputs]


@operator("deploykit.External")
def external(node: Node) -> list[LazyTensor]:
    declared = [(value.shape.numpy(), dtype_name(value.dtype)) for value in node.source.outputs]  # type: ignore[union-attr,arg-type]
    inputs, outputs = map(node.emit.addressable, node.inputs), [node.emit.allocate(*form) for form in declared]
    node.emit.block.append(
        External(node.attribute("region"), tuple(map(address, inputs)), tuple(map(address, outputs)))
    )
    return outputs
