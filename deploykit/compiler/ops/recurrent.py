"""RNN, GRU and LSTM, as bodies of a recurrence: the input's projection, then products that end in a cell's gates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from deploykit.compiler.emitter import address
from deploykit.compiler.ir.expr import Const, Expr, Load, cast, integer
from deploykit.compiler.ir.kernel import LoopRange, Products
from deploykit.compiler.ir.program import Block, IfElse
from deploykit.compiler.ir.tensor import LazyTensor, stack
from deploykit.compiler.ops.cells import CELLS, Activation, Phase, Unit
from deploykit.compiler.ops.elementwise import combine
from deploykit.compiler.ops.functions import FUNCTIONS, clip, gate, parameters, where
from deploykit.compiler.ops.indexing import check_range
from deploykit.compiler.ops.linear import matrix_of
from deploykit.compiler.ops.product import Multiplier
from deploykit.compiler.ops.two_step import FEWEST_STEPS, Sweeps, blocks_for
from deploykit.compiler.recurrence import emit_recurrence, step_by_step
from deploykit.compiler.walk import Node, operator
from deploykit.errors import DeploykitError
from deploykit.formats import Matrix
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, high

X, W, R, BIAS, LENGTHS, FIRST_STATES, PEEPHOLES = 0, 1, 2, 3, 4, 5, 7
ACTIVATIONS = {name.lower(): f for name, f in FUNCTIONS.items()} | {"sigmoid": gate}
FEWEST_WEIGHTS_SIDE_BY_SIDE = 1 << 12
# Up to these, projecting an input inside the step is less work than storing the projection and loading it again.
WIDEST_FUSED_INPUT, MOST_FUSED_WEIGHTS = 4, 1024


class RecurrentNode:
    """What the directions of one node share."""

    def __init__(self, node: Node) -> None:
        self.node, self.emit = node, node.emit
        self.cell = CELLS[node.op, bool(node.attribute("linear_before_reset"))]
        directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        self.reverses = directions[node.choice("direction", *directions)]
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

    def time_major(self, x: LazyTensor) -> LazyTensor:
        return x.move_axis(0, 1) if self.node.attribute("layout") else x

    def constant(self, position: int, shape: Sequence[int]) -> np.ndarray:
        if (weight := self.node.weight(position)) is None:
            raise DeploykitError("its weights must be float32 constants")
        self.emit.same(weight.values.size, dims.product(shape))
        return weight.values.reshape(shape)

    def _lengths(self) -> LazyTensor | None:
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

    def matrix(self, position: int, direction: int, gates: range, bias: np.ndarray) -> Matrix:
        def arrange(w: LazyTensor) -> LazyTensor:
            by_gate = w.pick(0, direction).reshape([self.cell.gates, self.size, w.shape[-1]])
            return by_gate.slice(0, gates.start, len(gates))

        matrix = matrix_of(self.node, position, arrange, bias[gates])
        if matrix is None:
            raise DeploykitError("its weights must be float32 constants")
        return matrix


class Direction:
    """One pass over time."""

    def __init__(self, layer: RecurrentNode, index: int) -> None:
        self.layer, self.index, self.emit, cell = layer, index, layer.emit, layer.cell
        one_row = layer.batch == 1 and high(layer.steps) >= FEWEST_STEPS
        bound_by_loads = one_row and not self.emit.fixed_point
        input_bias, state_bias = layer.biases[index].copy()
        recall = [layer.matrix(R, index, phase.gates, state_bias) for phase in cell.phases]
        # A pruned matrix takes no sweep in any precision, so that the quantizer's trials round as its sparse form does.
        sweeps = bound_by_loads and len(recall) == 1 and cell.gates > 1 and not recall[0].pattern
        self.blocks = blocks_for(layer.size) if sweeps else 1
        # In these gates the projection takes both biases, and then is the bias of the recurrent product.
        self.summed = cell.summed if self.blocks == 1 and not self.emit.fixed_point else 0
        input_bias[: self.summed] += state_bias[: self.summed]
        self.project = Multiplier(self.emit, layer.matrix(W, index, range(cell.gates), input_bias))
        self.recall = [Multiplier(self.emit, replace(matrix, blocks=self.blocks)) for matrix in recall]
        # Kernels work on whole vectors. The units past the layer's size only ever meet weights of 0.
        self.units = max(multiplier.layout.units for multiplier in self.recall)
        self.states = {name: self.emit.allocate([2, layer.batch, self.units], "float32") for name in cell.carried}
        self.states |= {name: self.emit.allocate([1, layer.batch, self.units], "float32") for name in cell.passing}
        self.peepholes = None
        if layer.node.optional(PEEPHOLES):
            weights = layer.constant(PEEPHOLES, (len(layer.reverses), 3, layer.size))[index]
            self.peepholes = LazyTensor.constant(np.pad(weights, [(0, 0), (0, self.units - layer.size)]))
        for position, name in enumerate(cell.carried, FIRST_STATES):
            first = LazyTensor.full([layer.batch, layer.size], Const(0, "float32"))
            if given := layer.node.optional(position):
                first = self.emit.fitted(layer.time_major(given), [len(layer.reverses), *first.shape]).pick(0, index)
            self.emit.store(self.state(name, 0), first.pad_axis(1, self.units))

    def state(self, name: str, step: Dim) -> LazyTensor:
        """As it is before `step`. A carried state has two copies, since a step reads all of one as it writes."""
        return self.states[name].pick(0, step % self.states[name].shape[0])

    def run(self, y: LazyTensor | None) -> None:
        layer, emit, steps, body = self.layer, self.emit, LoopRange.over(self.layer.steps), Block()
        time, input_time = self._times(steps)
        scratches = [multiplier.scratch(layer.batch) for multiplier in self.recall]
        sweeps = None
        if self.blocks > 1:
            sweeps = Sweeps(emit, self.recall[0].layout, partial(self.state, "h"), scratches[0])
        with emit.inside(body):
            inputs = self._projected(layer.x.pick(0, input_time))
            for phase, multiplier, scratch in zip(layer.cell.phases, self.recall, scratches, strict=True):
                source = self.state(phase.source, steps.index)
                update = partial(self._update, phase, inputs, y, steps.index, time)
                with emit.parallel(multiplier.tasks) as task:
                    product = multiplier.product(source, update, scratch, task, sweeps.block if sweeps else 0)
                    summed = (gate for gate in phase.gates if gate < self.summed)
                    biases = tuple(inputs.at([product.rows.position, gate, product.unit]) for gate in summed)
                    emit.call(Products(LoopRange.over(1), (replace(product, biases=biases),)))
        states = {address(x).buffer for x in self.states.values()}
        emit_recurrence(emit, steps, body, states, sweeps.run if sweeps else step_by_step)

    def _times(self, steps: LoopRange) -> tuple[Dim, Dim]:
        """The frame that a step stands for, as the cell counts it and as the projection does."""
        layer, x = self.layer, self.layer.x
        origin, pace = (steps.extent - 1, -1) if layer.reverses[self.index] else (0, 1)
        plain = origin + pace * steps.index
        if len(layer.reverses) == 1 or steps.extent == 1:
            return plain, plain
        # As arguments, both directions share their kernels. Other index arithmetic needs the bounds of the plain form.
        shared = self.emit.define(origin, 0, steps.extent) + self.emit.define(pace, -1, 1) * steps.index
        is_strided = isinstance(x.value, Load) and dims.stride(x.value.offset, x.axes[0]) is not None  # type: ignore[arg-type]
        return shared, shared if is_strided else plain

    def _projected(self, x: LazyTensor) -> LazyTensor:
        """`[batch, gates, units]`, in memory that whole vectors can be read from."""
        matrix = self.project.matrix
        if high(x.shape[1]) <= WIDEST_FUSED_INPUT and matrix.positions.size <= MOST_FUSED_WEIGHTS:
            return _projected_in_place(self.emit.plain(x), matrix, self.units)
        rows = self.project(x)
        stored = isinstance(rows.value, Load) and rows.value.buffer.data is None
        if self.units != self.layer.size and not (stored and self.project.layout.units >= self.units):
            rows = self.emit.copy(rows.pad_axis(2, self.units))
        return LazyTensor.of([*rows.shape[:2], self.units], rows.at)

    def _update(
        self,
        phase: Phase,
        inputs: LazyTensor,
        y: LazyTensor | None,
        step: Dim,
        time: Dim,
        row: Dim,
        unit: Dim,
        totals: Sequence[Expr],
    ) -> list[tuple[Expr, Expr]]:
        layer, limit, each = self.layer, self.layer.node.attribute("clip"), len(self.layer.cell.activations)
        old = {name: self.state(name, step).at([row, unit]) for name in self.states}
        seen = Unit(
            x=[Const(0, "float32")] * self.summed
            + [inputs.at([row, number, unit]) for number in range(self.summed, layer.cell.gates)],
            state=old,
            peepholes=[self.peepholes.at([number, unit]) for number in range(3)] if self.peepholes else [],
            activations=layer.activations[self.index * each :],
            clip=lambda total: clip(total, -limit, limit) if limit else total,
            coupled=bool(layer.node.attribute("input_forget")),
        )
        new = phase.update(seen, *totals)
        if self.blocks > 1 and self.units > layer.size:
            # Whole blocks of the state are multiplied, and a weight of 0 makes NaN of an infinite input.
            is_real = LazyTensor.constant((np.arange(self.units) < layer.size).astype(np.float32)).at([unit]) > 0
            new["h"] = where(is_real, new["h"], 0)
        # Past its length a row keeps its state, so a reverse pass really starts at the row's last valid step.
        valid = integer(time) < cast(layer.lengths.at([row]), "int64") if layer.lengths else Const(True, "bool")
        stores = [(self.state(name, step + 1).at([row, unit]), where(valid, x, old[name])) for name, x in new.items()]
        if y and "h" in new:
            stores.append((y.at([time, row, self.index, unit]), where(valid, new["h"], 0)))
        return stores


def _projected_in_place(x: LazyTensor, matrix: Matrix, units: int) -> LazyTensor:
    """As arithmetic that its reader does."""
    gates, size, depth = matrix.positions.shape
    by_input = np.moveaxis(matrix.take(matrix.weight.values), 2, 0)
    terms = LazyTensor.constant(np.pad([*by_input, matrix.bias], [(0, 0), (0, 0), (0, units - size)]))

    def element(index: Sequence[Dim]) -> Expr:
        row, *place = index
        return sum((x.at([row, k]) * terms.at([k, *place]) for k in range(depth)), terms.at([depth, *place]))

    return LazyTensor.of([x.shape[0], gates, units], element)


@operator("RNN", "GRU", "LSTM")
def recurrent(node: Node) -> list[LazyTensor | None]:
    emit, layer = node.emit, RecurrentNode(node)
    node.emit.same(layer.x.shape[-1], node[W].shape[-1])
    passes = [Direction(layer, index) for index in range(len(layer.reverses))]
    one_step = layer.steps == 1 and layer.lengths is None
    y = emit.allocate([layer.steps, layer.batch, len(passes), max(each.units for each in passes)], "float32")
    _run(layer, passes, y if node.wants(0) and not one_step else None)
    lasts = [
        stack([each.state(name, layer.steps) for each in passes], 0).slice(2, 0, layer.size)
        for name in layer.cell.carried
    ]
    if layer.lengths:  # a row of no steps ends in zeros, as in ONNX Runtime
        started = layer.lengths.reshape([layer.batch, 1]).map(lambda length: length > 0)
        lasts = [combine(emit, lambda started, x: where(started, x, 0), started, x) for x in lasts]
    y = lasts[0].reshape([1, *lasts[0].shape]) if one_step else y.slice(3, 0, layer.size).move_axis(2, 1)
    return [y.move_axis(2, 0) if node.attribute("layout") else y, *map(layer.time_major, lasts)]


def _run(layer: RecurrentNode, passes: Sequence[Direction], y: LazyTensor | None) -> None:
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
        emit.block.append(IfElse(task, *blocks))
