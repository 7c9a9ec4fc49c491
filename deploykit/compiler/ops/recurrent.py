"""RNN, GRU and LSTM: one recurrence for every cell.

Time goes in tiles. The input's projection does not depend on the state, so a whole tile's is one product whose rows
share each weight load. Then one kernel takes the tile's steps, applying the gates from registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from deploykit.compiler.ir.expr import Const, Expr, Load, apply, cast, integer
from deploykit.compiler.ir.kernel import Loop, Product, Products
from deploykit.compiler.ir.program import Block, Branch
from deploykit.compiler.ir.tensor import Tensor, stack
from deploykit.compiler.ops.cells import CELLS, Activation, Phase, Unit
from deploykit.compiler.ops.functions import FUNCTIONS, clip, parameters, where
from deploykit.compiler.ops.indexing import check_range
from deploykit.compiler.ops.linear import matrix_of
from deploykit.compiler.ops.product import Multiplier
from deploykit.compiler.ops.two_step import FEWEST_STEPS, Sweeps, blocks_for
from deploykit.compiler.walk import Node, operator
from deploykit.errors import DeploykitError
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, high

X, W, R, BIAS, LENGTHS, FIRST_STATES, PEEPHOLES = 0, 1, 2, 3, 4, 5, 7
# A gate needs a small absolute error, not a small relative one, and this form is about half the work.
ACTIVATIONS = {name.lower(): f for name, f in FUNCTIONS.items()} | {"sigmoid": lambda x: apply("gate", x)}
FEWEST_WEIGHTS_SIDE_BY_SIDE = 1 << 12


class RecurrentNode:
    """What the directions of one node share."""

    def __init__(self, node: Node) -> None:
        self.node, self.emit = node, node.emit
        self.cell = CELLS[node.op, bool(node.attribute("linear_before_reset"))]
        self.reverses = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
            node.attribute("direction")
        ]
        self.size, count = high(node[R].shape[-1]), len(self.reverses)
        for position, depth in ((W, node[W].shape[-1]), (R, self.size)):
            self.emit.fitted(node[position], [count, self.cell.gates * self.size, depth])
        self.x = self.time_major(node[X])
        self.steps, self.batch, _ = self.x.shape
        if count > 1 and self.x.reads_data:
            self.x = self.emit.computed(self.x)
        self.lengths = self._lengths()
        self.activations = self._activations()
        self.biases = np.zeros((count, 2, self.cell.gates, self.size), np.float32)
        if node.optional(BIAS):
            self.biases = self.constant(BIAS, self.biases.shape)

    def time_major(self, x: Tensor) -> Tensor:
        return x.move_axis(0, 1) if self.node.attribute("layout") else x

    def constant(self, position: int, shape: Sequence[int]) -> np.ndarray:
        if (weight := self.node.weight(position)) is None:
            raise DeploykitError("its weights must be float32 constants")
        self.emit.same(weight.values.size, dims.product(shape))
        return weight.values.reshape(shape)

    def _lengths(self) -> Tensor | None:
        lengths = self.node.optional(LENGTHS)
        if lengths is None or lengths.cast("int64").value == integer(self.steps):
            return None
        lengths = self.emit.computed(self.emit.fitted(lengths, [self.batch]))
        check_range(self.emit, lengths, 0, self.steps)
        return lengths

    def _activations(self) -> list[Activation]:
        """Each takes the next alpha and the next beta, if it has such a parameter."""
        values = {name: iter(self.node.attribute(f"activation_{name}") or ()) for name in ("alpha", "beta")}
        needed = self.cell.activations * len(self.reverses)
        names = self.node.attribute("activations") or needed
        if len(names) < len(needed) or any(name.lower() not in ACTIVATIONS for name in names):
            raise DeploykitError(f"it needs {len(needed)} known activations, and has {', '.join(names)}")
        functions = [ACTIVATIONS[name.lower()] for name in names]
        stated = [{p: v for p in parameters(f) if (v := next(values[p], None)) is not None} for f in functions]
        return [partial(function, **keywords) for function, keywords in zip(functions, stated, strict=True)]

    def multiplier(self, position: int, direction: int, gates: range, blocks: int = 1) -> Multiplier:
        def arrange(w: Tensor) -> Tensor:
            by_gate = w.pick(0, direction).reshape([self.cell.gates, self.size, w.shape[-1]])
            return by_gate.slice(0, gates.start, len(gates))

        matrix = matrix_of(self.node, position, arrange, self.biases[direction, position - W, gates])
        if matrix is None:
            raise DeploykitError("its weights must be float32 constants")
        return Multiplier(self.emit, replace(matrix, blocks=blocks))


class Direction:
    """One pass over time."""

    def __init__(self, layer: RecurrentNode, index: int) -> None:
        self.layer, self.index, self.emit, cell = layer, index, layer.emit, layer.cell
        self.project = layer.multiplier(W, index, range(cell.gates))
        one_row = layer.batch == 1 and high(layer.steps) >= FEWEST_STEPS
        self.blocks = blocks_for(layer.size) if one_row and len(cell.phases) == 1 and cell.gates > 1 else 1
        self.recall = [layer.multiplier(R, index, phase.gates, self.blocks) for phase in cell.phases]
        # Kernels work on whole vectors. The units past the layer's size only ever meet weights of 0.
        self.units = max(multiplier.layout.units for multiplier in self.recall)
        self.states = {name: self.emit.allocate([2, layer.batch, self.units], "float32") for name in cell.carried}
        self.states |= {name: self.emit.allocate([1, layer.batch, self.units], "float32") for name in cell.passing}
        self.peepholes = None
        if layer.node.optional(PEEPHOLES):
            weights = layer.constant(PEEPHOLES, (len(layer.reverses), 3, layer.size))[index]
            self.peepholes = Tensor.constant(np.pad(weights, [(0, 0), (0, self.units - layer.size)]))
        for position, name in enumerate(cell.carried, FIRST_STATES):
            first = Tensor.full([layer.batch, layer.size], Const(0, "float32"))
            if given := layer.node.optional(position):
                first = self.emit.fitted(layer.time_major(given), [len(layer.reverses), *first.shape]).pick(0, index)
            self.emit.store(self.state(name, 0), first.pad_axis(1, self.units))

    def state(self, name: str, step: Dim) -> Tensor:
        """As it is before `step`. A carried state has two copies, since a step reads all of one as it writes."""
        return self.states[name].pick(0, step % self.states[name].shape[0])

    def run(self, y: Tensor | None) -> None:
        layer, emit, reverse = self.layer, self.emit, self.layer.reverses[self.index]
        tile = max(emit.tiling.rows // layer.batch, 1) if isinstance(layer.batch, int) else emit.tiling.rows
        scratches = [multiplier.scratch(layer.batch) for multiplier in self.recall]
        pending = emit.allocate([layer.cell.gates, self.units], "float32")
        if self.blocks > 1:  # the two-step sweep passes these on from call to call
            for x in (pending, *scratches):
                emit.store(x, Tensor.full(x.shape, Const(0, x.dtype)))
        with emit.tiles(layer.steps, tile) as (done, count):
            start = layer.steps - done - count if reverse else done
            inputs = self._projected(layer.x.slice(0, start, count))
            pace: Dim
            origin, pace = (count - 1, -1) if reverse else (0, 1)
            if len(layer.reverses) > 1 and count != 1:  # as arguments, so that both directions share one kernel
                start, origin, pace = (
                    emit.define(start, 0, layer.steps),
                    emit.define(origin, 0, tile),
                    emit.define(pace, -1, 1),
                )

            def product(phase: int, step: Dim, task: Dim, block: Dim = 0) -> Product:
                place, own = origin + pace * step, layer.cell.phases[phase]
                update = partial(self._update, own, inputs.pick(0, place), y, done + step, start + place)
                made = self.recall[phase].product(
                    self.state(own.source, done + step), update, scratches[phase], task, block
                )
                # Sweeping the weights to and fro starts each step on the part that is still in cache.
                return replace(made, backwards=step % 2)

            if self.blocks == 1:
                self._repeat(count, [partial(product, phase) for phase in range(len(self.recall))])
            else:
                states = partial(self.state, "h")
                sweeps = Sweeps(emit, self.blocks, done, count, states, pending)
                self._repeat(sweeps.rounds, [partial(sweeps.product, partial(product, 0))])

    def _repeat(self, count: Dim, phases: Sequence[Callable[[Dim, Dim], Product]]) -> None:
        """In one kernel or, with threads, a hand-over for each phase of each round."""
        emit, rounds = self.emit, Loop.over(count)
        if (tasks := self.recall[0].tasks) == 1:
            emit.call(Products(rounds, tuple(phase(0 if count == 1 else rounds.index, 0) for phase in phases)))
            return
        with emit.repeat(count) as number:
            for phase in phases:
                with emit.parallel(tasks) as task:
                    emit.call(Products(Loop.over(1), (phase(number, task),)))

    def _projected(self, x: Tensor) -> Tensor:
        """`[steps, batch, gates, units]`, in memory that whole vectors can be read from."""
        steps, batch, depth = x.shape
        rows = self.project(x.reshape([steps * batch, depth]))
        stored = isinstance(rows.value, Load) and rows.value.buffer.data is None
        if self.units != self.layer.size and not (stored and self.project.layout.units >= self.units):
            rows = self.emit.copy(rows.pad_axis(2, self.units))
        return Tensor.of([*rows.shape[:2], self.units], rows.at).reshape([steps, batch, rows.shape[1], self.units])

    def _update(
        self,
        phase: Phase,
        inputs: Tensor,
        y: Tensor | None,
        step: Dim,
        time: Dim,
        row: Dim,
        unit: Dim,
        totals: Sequence[Expr],
    ) -> list[tuple[Expr, Expr]]:
        layer, limit, each = self.layer, self.layer.node.attribute("clip"), len(self.layer.cell.activations)
        old = {name: self.state(name, step).at([row, unit]) for name in self.states}
        seen = Unit(
            x=[inputs.at([row, gate, unit]) for gate in range(layer.cell.gates)],
            state=old,
            peepholes=[self.peepholes.at([gate, unit]) for gate in range(3)] if self.peepholes else [],
            activations=layer.activations[self.index * each :],
            clip=lambda total: clip(total, -limit, limit) if limit else total,
            coupled=bool(layer.node.attribute("input_forget")),
        )
        new = phase.update(seen, *totals)
        # Past its length a row keeps its state, so a reverse pass really starts at the row's last valid step.
        valid = integer(time) < cast(layer.lengths.at([row]), "int64") if layer.lengths else Const(True, "bool")
        stores = [(self.state(name, step + 1).at([row, unit]), where(valid, x, old[name])) for name, x in new.items()]
        if y and "h" in new:
            stores.append((y.at([time, row, self.index, unit]), where(valid, new["h"], 0)))
        return stores


@operator("RNN", "GRU", "LSTM")
def recurrent(node: Node) -> list[Tensor | None]:
    emit, layer = node.emit, RecurrentNode(node)
    node.emit.same(layer.x.shape[-1], node[W].shape[-1])
    passes = [Direction(layer, index) for index in range(len(layer.reverses))]
    one_step = layer.steps == 1 and layer.lengths is None
    y = emit.allocate([layer.steps, layer.batch, len(passes), passes[0].units], "float32")
    _run(layer, passes, y if node.wants(0) and not one_step else None)
    lasts = [
        stack([each.state(name, layer.steps) for each in passes], 0).slice(2, 0, layer.size)
        for name in layer.cell.carried
    ]
    y = lasts[0].reshape([1, *lasts[0].shape]) if one_step else y.slice(3, 0, layer.size).move_axis(2, 1)
    return [y.move_axis(2, 0) if node.attribute("layout") else y, *map(layer.time_major, lasts)]


def _run(layer: RecurrentNode, passes: Sequence[Direction], y: Tensor | None) -> None:
    emit = layer.emit
    if len(passes) == 1 or emit.threads == 1 or layer.cell.gates * layer.size**2 < FEWEST_WEIGHTS_SIDE_BY_SIDE:
        for each in passes:
            each.run(y)
        return
    with emit.parallel(2) as task:
        blocks: tuple[Block, Block] = [], []
        for each, block in zip(passes, blocks, strict=True):
            with emit.inside(block):
                each.run(y)
        emit.block.append(Branch(task, *blocks))
