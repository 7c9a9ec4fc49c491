"""From an ONNX model to a program: its interface, the walk, and the sizes that it turns out to accept."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from deploykit.compiler import ops  # noqa: F401
from deploykit.compiler.compiled import Signature, SizeInfo, StateInfo, TensorInfo
from deploykit.compiler.definitions import has_definition
from deploykit.compiler.emitter import Emitter, address, is_dense
from deploykit.compiler.fusion import remove_unread_stores
from deploykit.compiler.ir.expr import Buffer
from deploykit.compiler.ir.program import DriverProgram, Require, buffers_of, remove_dead_calls, statements
from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.compiler.tiling import DEFAULT_TILING, Tiling
from deploykit.compiler.walk import OPERATORS, GraphWalk, dtype_name, operator_name
from deploykit.errors import DeploykitError
from deploykit.graph.elements import inputs_that_take_nan
from deploykit.graph.metadata import Metadata
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, Symbol

DEFAULT_LIMIT = 1 << 20
MOST_ELEMENTS = 1 << 52  # of one tensor at the limits, so that sums of byte counts stay within 64 bits


def unsupported_nodes(model: ir.Model) -> list[str]:
    """Each node that the compiler has no code for, as "'name' (Operator)"."""
    opset = model.opset_imports.get("", 1)
    return [
        f"{node.name!r} ({operator_name(node)})"
        for node in model.graph.all_nodes()
        if operator_name(node) not in OPERATORS and not has_definition(node, opset)
    ]


class Lowering:
    """One walk, for sizes in the given ranges."""

    def __init__(self, model: ir.Model, ranges: Sequence[SizeInfo], emit: Emitter) -> None:
        self.graph, self.ranges, metadata = model.graph, tuple(ranges), Metadata.of(model)
        self.symbols = {size.name: Symbol(size.least, size.limit) for size in ranges}
        self.emit = emit
        self.walk = GraphWalk(emit, model.opset_imports.get("", 1), metadata)
        self.walk.dimensions |= self.symbols.keys()
        given = {value.name or "": self._input(value) for value in self.graph.inputs}
        made = self.walk.run(self.graph, list(given.values()))
        results = {value.name or "": x for value, x in zip(self.graph.outputs, made, strict=True)}
        inputs = {name: x for name, x in given.items() if name not in metadata.state}
        outputs = {name: x for name, x in results.items() if name not in metadata.state.values()}
        states = {name: given[name] for name in metadata.state}
        nexts = [self._next_state(name, states[name], results[output]) for name, output in metadata.state.items()]

        emit.node = "outputs"
        tensors = [address(x).buffer for x in inputs.values()]
        held = [address(x).buffer for x in states.values()]
        for x in outputs.values():
            tensors.append(self._output(x, {*tensors, *held}))
        emit.node = "state"
        emit.assign(list(states.values()), nexts)

        with_gaps = inputs_that_take_nan(model.graph)
        signature = Signature(
            self.ranges,
            tuple(replace(self.describe(name, x), takes_nan=name in with_gaps) for name, x in inputs.items()),
            tuple(self.describe(name, x) for name, x in outputs.items()),
            tuple(StateInfo(name, output, self._first(name, states[name])) for name, output in metadata.state.items()),
            metadata.sample_rate,
            metadata.token_count,
            metadata.delay,
            metadata.least_length,
            metadata.text,
            metadata.columns,
        )
        output_dims = [extent for x in outputs.values() for extent in x.shape]
        self.program = DriverProgram(
            signature, list(self.symbols.values()), tensors + held, output_dims, emit.block, emit.matrices
        )
        remove_unread_stores(self.program)
        remove_dead_calls(self.program)

    def _input(self, value: ir.Value) -> LazyTensor:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            raise DeploykitError(f"the input {value.name!r} is not a tensor of known rank. Give it under [shape].")
        shape = [
            n if isinstance(n, int) else self.symbols[_size_name(value, axis)] for axis, n in enumerate(value.shape)
        ]
        try:
            return self.emit.allocate(shape, dtype_name(value.type.dtype))
        except DeploykitError as cause:
            raise DeploykitError(f"the input {value.name!r}: {cause}.") from cause

    def _output(self, x: LazyTensor, taken: set[Buffer]) -> Buffer:
        """A result that already fills a buffer is computed straight into the caller's memory."""
        if is_dense(x) and (start := address(x)).offset == 0:
            buffer = start.buffer
            if buffer.size == x.size and buffer.data is None and buffer not in taken:
                return buffer
        return address(self.emit.copy(x)).buffer

    def _next_state(self, name: str, state: LazyTensor, x: LazyTensor) -> LazyTensor:
        try:
            if x.dtype != state.dtype:
                raise DeploykitError(f"it is {state.dtype}, and its output is {x.dtype}")
            return self.emit.fitted(x, state.shape)
        except DeploykitError as cause:
            raise DeploykitError(f"the state {name!r} does not match the output that feeds it: {cause}.") from cause

    def _first(self, name: str, state: LazyTensor) -> np.ndarray:
        if not isinstance(state.size, int):
            raise DeploykitError(f"the state {name!r} has a dynamic dimension. Give it a fixed one under [shape].")
        stored = self.graph.initializers.get(name)
        first = stored.const_value.numpy() if stored and stored.const_value is not None else 0
        return np.full([dims.high(n) for n in state.shape], first, state.dtype)

    def spell(self, size: Dim) -> int | str:
        names = {symbol: name for name, symbol in self.symbols.items()}
        return size if isinstance(size, int) else dims.spell(size, names.__getitem__)

    def describe(self, name: str, x: LazyTensor) -> TensorInfo:
        sizes = list(self.symbols.values())
        bounds = [capacity(extent, sizes) for extent in x.shape]
        varies = bounds != list(x.shape)
        # A bound is no promise, so it never passes for a fixed size.
        shape = [self.spell(b) if b == n else str(self.spell(b)) for b, n in zip(bounds, x.shape, strict=True)]
        return TensorInfo(name, x.dtype, tuple(shape), varies)

    def accepted_ranges(self) -> tuple[SizeInfo, ...]:
        """The ranges, less the ends that a check on that size alone refuses."""
        checks = [statement.margin for statement in self.program.body if isinstance(statement, Require)]
        return tuple(_accepted(size, self.symbols[size.name], checks) for size in self.ranges)

    def most_elements(self) -> int:
        buffers = {buffer for statement in statements(self.program.body) for buffer in buffers_of(statement)}
        return max((dims.high(buffer.size) for buffer in buffers), default=0)


def capacity(size: Dim, known: Sequence[Symbol]) -> Dim:
    """An upper bound of `size` that can be computed before the model runs."""
    while unknown := {atom for atom in dims.atoms_of(size) if isinstance(atom, Symbol)} - set(known):
        size = dims.ceiling(size, unknown)
    return size


def _size_name(value: ir.Value, axis: int) -> str:
    dim = value.shape[axis] if value.shape else None
    return dim.value if isinstance(dim, ir.SymbolicDim) and dim.value else f"{value.name}_{axis}"


def _accepted(size: SizeInfo, symbol: Symbol, checks: Sequence[Dim]) -> SizeInfo:
    own = [check for check in checks if {a for a in dims.atoms_of(check) if isinstance(a, Symbol)} == {symbol}]

    def all_refused(least: int, most: int) -> bool:
        return any(dims.high(dims.substitute(check, {symbol: Symbol(least, most)})) < 0 for check in own)

    count = size.limit - size.least + 1
    below = bisect_left(range(count), True, key=lambda n: not all_refused(size.least, size.least + n))
    above = bisect_left(range(count), True, key=lambda n: not all_refused(size.limit - n, size.limit))
    if below + above >= count:
        raise DeploykitError(f"no value of {size.name} from {size.least} to {size.limit} suits this model.")
    return SizeInfo(size.name, size.least + below, size.limit - above)


def lower(
    model: ir.Model, lanes: int = 4, threads: int = 1, tiling: Tiling = DEFAULT_TILING, fixed_point: bool = False
) -> Lowering:
    if refused := unsupported_nodes(model):
        raise DeploykitError(f"unsupported operator in node {', '.join(refused)}. See docs/operators.md.")
    metadata = Metadata.of(model)
    shapes = [(value, value.shape or ()) for value in model.graph.inputs]
    names = [
        _size_name(value, axis) for value, shape in shapes for axis, n in enumerate(shape) if not isinstance(n, int)
    ]

    def ranges(limits: Mapping[str, int], default: int) -> list[SizeInfo]:
        return [SizeInfo(n, int(n not in metadata.may_be_empty), limits.get(n, default)) for n in dict.fromkeys(names)]

    default, emitter = DEFAULT_LIMIT, partial(Emitter, lanes, threads, tiling, fixed_point)
    while (lowering := Lowering(model, ranges(metadata.limits, default), emitter())).most_elements() > MOST_ELEMENTS:
        if (default := default // 16) < 16:
            raise DeploykitError("at its limits the model's tensors are too large for any memory. Lower [limit].")
    # Knowing that T is at least a window long, say, lets a second walk prove more and check less.
    accepted = lowering.accepted_ranges()
    return lowering if accepted == lowering.ranges else Lowering(model, accepted, emitter())


def signature_of(model: ir.Model) -> Signature:
    return lower(model).program.signature


def tensors_of(model: ir.Model) -> dict[str, TensorInfo]:
    """The type and shape of every value, in subgraphs too."""
    lowering = lower(model)
    return {value.name: lowering.describe(value.name, x) for value, x in lowering.walk.tensors.items() if value.name}
