"""Rewrite a program so that its caller chooses, on each call, every weight's bytes and the kernel that reads them."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace

import onnx_ir as ir

from deploykit.compiler.compiled import SizeInfo
from deploykit.compiler.ir.expr import Buffer, Load, Lookup
from deploykit.compiler.ir.kernel import LoopRange, Product, Products
from deploykit.compiler.ir.program import Block, External, IfElse, KernelCall, Repeat, Statement
from deploykit.compiler.lowering import Lowering
from deploykit.graph.build import Builder
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, Symbol

# What a program reports through `External`. The region is the event plus `EVENTS` times the buffer's number.
#   DECISION    the scores behind a choice, and their count
#   NEW_PASS    rows that a matrix multiplies, as it starts to read its weights again: see `_rows_event`
#   MORE_ROWS   more rows of the same pass
DECISION, NEW_PASS, MORE_ROWS = range(EVENTS := 3)
WATCHING = "deploykit watching"  # the size that turns the reports of rows on
# Operators that turn floats into integers, from the most telling down.
_DECIDING = ({"ArgMax", "ArgMin", "TopK"}, {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})


def switch_name(number: int) -> str:
    return f"deploykit kernel {number}"


def report_decisions(model: ir.Model) -> None:
    """Report the scores behind the model's choices, as their dense elements and their count."""
    for operators in _DECIDING:
        nodes = [node for node in model.graph.all_nodes() if node.op_type in operators]
        builder = Builder(model.graph)
        for node in nodes:
            b = builder.before(node)
            scores = b.Cast(node.inputs[0], to=ir.DataType.FLOAT)
            b.op("External", scores, b.Size(scores), outputs=0, domain="deploykit", region=DECISION)
        if nodes:
            return


def instrument(lowering: Lowering, kernels: Mapping[Buffer, Sequence[str]]) -> Lowering:
    """A copy that takes the buffers of `kernels` behind its tensors, and some more sizes.

    Size `switch_name(i)` says which of its formats the i-th buffer is in. The first format reports the rows that it
    multiplies, if size `WATCHING` is 1.
    """
    program, switches = lowering.program, _Switches(kernels)
    added = tuple(SizeInfo(name, 0, dims.high(symbol)) for name, symbol in switches.sizes.items())
    instrumented = copy(lowering)
    instrumented.program = replace(
        program,
        signature=replace(program.signature, sizes=program.signature.sizes + added),
        sizes=[*program.sizes, *switches.sizes.values()],
        tensors=[*program.tensors, *kernels],
        body=switches.block(program.body),
        matrices={buffer: matrix for buffer, matrix in program.matrices.items() if buffer not in kernels},
    )
    return instrumented


class _Switches:
    def __init__(self, kernels: Mapping[Buffer, Sequence[str]]) -> None:
        self._kernels, self._numbers = kernels, {buffer: number for number, buffer in enumerate(kernels)}
        self.sizes = {switch_name(number): Symbol(0, len(kernels[buffer])) for buffer, number in self._numbers.items()}
        self.sizes[WATCHING] = Symbol(0, 1)

    def block(self, block: Block) -> Block:
        return [new for statement in block for new in self._statement(statement)]

    def _statement(self, statement: Statement) -> Block:
        if not (isinstance(statement, KernelCall) and isinstance(statement.kernel, Products)):
            inner = {field: self.block(value) for field, value in vars(statement).items() if isinstance(value, list)}
            return [replace(statement, **inner)]  # type: ignore[arg-type]
        steps, phases, node = statement.kernel.steps, statement.kernel.phases, statement.node
        if not any(phase.weights.buffer in self._kernels for phase in phases):
            return [statement]
        # Rows are reported a step at a time, since a recurrence overwrites them. Phases may differ in format, too.
        if len(phases) > 1:
            body = [each for phase in phases for each in self._switched(phase, LoopRange.over(1), node)]
            return [Repeat(steps.index, steps.extent, body)]
        return self._switched(phases[0], steps, node)

    def _switched(self, product: Product, steps: LoopRange, node: str) -> Block:
        def call(precision: str, steps: LoopRange) -> KernelCall:
            return KernelCall(
                Products(steps, (replace(product, layout=replace(product.layout, precision=precision)),)), node
            )

        if (number := self._numbers.get(product.weights.buffer)) is None:
            return [call(product.layout.precision, steps)]
        first, *others = self._kernels[product.weights.buffer]
        watched = [
            IfElse(self._is_watched(product), _report_rows(product, number, node), []),
            call(first, LoopRange.over(1)),
        ]
        chosen: Block = [Repeat(steps.index, steps.extent, watched)]  # type: ignore[arg-type]
        for place, precision in enumerate(others, 1):
            chosen = [IfElse(self.sizes[switch_name(number)] - place, chosen, [call(precision, steps)])]
        return chosen

    def _is_watched(self, product: Product) -> Dim:
        """A step of a two-step sweep has one row, however many blocks it takes, and the opening sweep has none."""
        if (sweep := product.sweep) is None:
            return self.sizes[WATCHING]
        return self.sizes[WATCHING] * dims.clamp(1 - sweep.finished, 0, 1) * dims.clamp(sweep.step + 1, 0, 1)


def _report_rows(product: Product, number: int, node: str) -> Block:
    source, rows = product.source, product.rows
    # Only a kernel can follow an index that is looked up, or gather a convolution's taps.
    gathered = product.taps or any(isinstance(atom, Lookup) for atom in dims.atoms_of(source.offset))
    stride = None if gathered else dims.stride(source.offset, rows.index)
    if stride is not None and dims.low(stride) >= 0:
        first = Load(source.buffer, dims.substitute(source.offset, {rows.index: 0}))
        return [_rows_event(product, EVENTS * number + NEW_PASS, first, stride, rows.extent)]
    body = Block()
    if gathered:
        row = Buffer("float32", product.layout.depth)
        source, body = Load(row, 0), [KernelCall(product.copy_of_row(row), node)]
    body.append(_rows_event(product, EVENTS * number + MORE_ROWS, source, 0, 1))
    opening = _rows_event(product, EVENTS * number + NEW_PASS, product.weights, 0, 0)
    return [opening, Repeat(rows.index, rows.extent, body)]


def _rows_event(product: Product, region: int, first: Load, stride: Dim, count: Dim) -> External:
    """Only addresses can be reported. The third and fourth lie `stride` and `count` bytes past the second."""
    origin = product.weights.buffer
    return External(region, (first, Load(origin, 0), Load(origin, stride), Load(origin, count)), ())
