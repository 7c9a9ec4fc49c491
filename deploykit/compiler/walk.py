"""The walk over an ONNX graph: each node's lowering writes its results as lazy tensors, in terms of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.compiler.compiled import Fault
from deploykit.compiler.definitions import attribute_of, definition, has_definition
from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.errors import DeploykitError
from deploykit.formats import StoredWeight, read_weight
from deploykit.graph.edit import is_used, operand
from deploykit.graph.metadata import Metadata
from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim

Operator = Callable[["Node"], LazyTensor | Sequence[LazyTensor | None]]
OPERATORS: dict[str, Operator] = {}
DTYPES = {"bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
DEFAULT_COMPUTED_LIMIT = 4096  # for a size that the data decides
LARGEST_EXPRESSION = 96
LONGEST_SHAPE = 16


class NodeRefused(DeploykitError):
    """An error that already names its node."""


def operator(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def dtype_name(onnx_type: int) -> str:
    if (name := ir.DataType(onnx_type).numpy().name) not in DTYPES:
        raise DeploykitError(f"tensors of {ir.DataType(onnx_type).name} are not supported. Bring the float32 model")
    return name


def constant(tensor: ir.TensorProtocol) -> LazyTensor:
    # Half precision is for storage: the Cast that follows is the only arithmetic that it gets.
    if tensor.dtype != ir.DataType.FLOAT16:
        dtype_name(tensor.dtype)
    return LazyTensor.constant(tensor.numpy())


class GraphWalk:
    def __init__(self, emit: Emitter, opset: int, metadata: Metadata, in_definition: bool = False) -> None:
        """Inside an operator's definition, calls and errors go under the name of the user's node."""
        self.emit, self.opset, self.metadata, self.in_definition = emit, opset, metadata, in_definition
        self.dimensions: set[str] = set()  # the names of the inputs' dynamic ones
        self.tensors: dict[ir.Value, LazyTensor] = {}
        self.gates: set[ir.Node] = set()  # the sigmoids of custom cells that need only a small absolute error

    def tensor(self, value: ir.Value) -> LazyTensor:
        if value not in self.tensors:
            if value.const_value is None:
                raise DeploykitError(f"nothing computes {value.name!r} before it is used")
            self.tensors[value] = constant(value.const_value)
        return self.tensors[value]

    def run(
        self, graph: ir.Graph, inputs: Sequence[LazyTensor | None], groups: Sequence[Iterable[ir.Node]] = ()
    ) -> list[LazyTensor]:
        """`groups` gives the nodes in another order. No node is fused into a kernel of an earlier group."""
        self.tensors.update((value, x) for value, x in zip(graph.inputs, inputs, strict=False) if x)
        for nodes in groups or [graph]:
            self._visit(nodes)
            if groups:
                self.emit.producer = None
        return [self.tensor(value) for value in graph.outputs]

    def _visit(self, nodes: Iterable[ir.Node]) -> None:
        outer = self.emit.node
        for source in nodes:
            self.emit.node = outer if self.in_definition else source.name or source.op_type
            try:
                results = OPERATORS.get(operator_name(source), _by_definition)(Node(self, source))
                made = zip(source.outputs, [results] if isinstance(results, LazyTensor) else results, strict=False)
                self.tensors.update({value: self._settled(x, value) for value, x in made if x})
            except DeploykitError as cause:
                if self.in_definition or isinstance(cause, NodeRefused):
                    raise
                raise NodeRefused(f"node {source.name!r} ({source.op_type}): {cause}.") from cause
        self.emit.node = outer

    def _settled(self, x: LazyTensor, value: ir.Value) -> LazyTensor:
        """Decide whether a result stays lazy, to fuse with its reader."""
        if isinstance(x.size, int) and 0 < x.size <= LONGEST_SHAPE and not x.reads_data:
            return LazyTensor.vector(x.items(), x.dtype).reshape(x.shape)
        if x.distinct().is_constant:
            widened = x.dtype == "float32" and any(np.dtype(r.dtype).itemsize < 4 for r in x.value.loads())
            held = sum(dims.high(read.buffer.size) for read in x.value.loads())
            cheaper_stored = x.computes and not widened and dims.high(x.distinct().size) <= 2 * held
            return self.emit.stored(x) if cheaper_stored or x.value.size > LARGEST_EXPRESSION else x
        x = self.emit.fused(x)
        readers = {use.node for use in value.uses() if use.node.op_type not in ("Shape", "Size")}
        repeated = len(readers) + value.is_graph_output() > 1 or any(r.graph is not value.graph for r in readers)
        return self.emit.stored(x) if (repeated and x.computes) or x.value.size > LARGEST_EXPRESSION else x


@dataclass
class Node:
    """What an operator sees of its node."""

    walk: GraphWalk
    source: ir.Node

    @property
    def emit(self) -> Emitter:
        return self.walk.emit

    @property
    def op(self) -> str:
        return self.source.op_type

    @property
    def inputs(self) -> list[LazyTensor]:
        return [x for position in range(len(self.source.inputs)) if (x := self.optional(position))]

    def optional(self, position: int) -> LazyTensor | None:
        value = operand(self.source, position)
        return None if value is None else self.walk.tensor(value)

    def __getitem__(self, position: int) -> LazyTensor:
        if (x := self.optional(position)) is None:
            raise DeploykitError(f"input {position} is missing")
        return x

    def wants(self, position: int) -> bool:
        outputs = self.source.outputs
        return position < len(outputs) and is_used(outputs[position])

    def attribute(self, name: str, otherwise: Any = None) -> Any:
        """The node's value, else the standard's default, else `otherwise`."""
        found = attribute_of(self.source, self.walk.opset, name)
        return otherwise if found is None else found.value

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute that names one of a few ways."""
        if (found := self.attribute(name)) not in allowed:
            raise DeploykitError(f"{name}={found} is not supported")
        return found

    def sizes(self, name: str, position: int) -> list[Dim] | None:
        """A list that is an attribute in older opsets and an input in newer ones."""
        if x := self.optional(position):
            return self.emit.integers(x)
        stated = self.attribute(name)
        return None if stated is None else np.ravel(stated).tolist()

    def numbers(self, name: str, position: int) -> list[int] | None:
        """Such a list, where it decides what code there is."""
        found = self.sizes(name, position)
        if found and not all(isinstance(item, int) for item in found):
            raise DeploykitError(f"its {name} must be constant. Name the input that decides it under [fix]")
        return found  # type: ignore[return-value]

    def axis(self, rank: int, given: int | None = None) -> int:
        axis = self.attribute("axis") if given is None else given
        if not -rank <= axis < rank:
            raise DeploykitError(f"axis {axis} is not one of a tensor's {rank}")
        return axis % rank

    def axes(self, rank: int, position: int) -> list[int] | None:
        found = self.numbers("axes", position)
        return None if found is None else [self.axis(rank, axis) for axis in found]

    @property
    def limit(self) -> int:
        """The stated maximum of a size that the data decides, under the node's name or a declared dimension's."""
        declared = [str(dim) for value in self.source.outputs for dim in value.shape or () if not isinstance(dim, int)]
        limits: Mapping[str, int] = self.walk.metadata.limits
        # In [B, ?], the batch's limit says nothing of the other axis.
        names = [name for name in declared if name not in self.walk.dimensions]
        if not names and declared:
            names = [max(declared, key=lambda name: limits.get(name, DEFAULT_COMPUTED_LIMIT))]
        return next((limits[n] for n in (self.emit.node, *names) if n in limits), DEFAULT_COMPUTED_LIMIT)

    def extent(self, size: Dim) -> Dim:
        """`size` as the extent of a result: never negative, and bounded so that memory can be planned for it."""
        self.emit.require(size, f"it gives a result the size {dims.high(size)}")
        if is_unbounded(size):
            self.emit.require(self.limit - size, "its result passes its limit", Fault.LIMIT)
            return self.emit.define(size, 0, self.limit)
        return size if dims.low(size) >= 0 else dims.most(size, 0)

    def weight(self, position: int) -> StoredWeight | None:
        """The input as a layer's weights, if it is a float32 constant."""
        x, value = self[position], self.source.inputs[position]
        if not x.is_constant or x.dtype != "float32" or x.size == 0 or value is None:
            return None
        return read_weight(value, x.numpy(), self.walk.metadata.precisions.get(value.name or "", "fp32"))


def is_unbounded(size: Dim) -> bool:
    """Whether nothing but the data's own type limits it."""
    parts = [size, *dims.atoms_of(size)]
    return dims.high(size) > UNBOUNDED >> 16 and any(
        isinstance(part, int | dims.Symbol) and dims.high(part) >= UNBOUNDED for part in parts
    )


def _by_definition(node: Node) -> list[LazyTensor]:
    walk = node.walk
    if not has_definition(node.source, walk.opset):
        raise DeploykitError(f"the operator {operator_name(node.source)} is not supported")
    given = [node.optional(position) for position in range(len(node.source.inputs))]
    function = definition(node.source, walk.opset, given)
    inner = GraphWalk(walk.emit, function.opset_imports.get("", walk.opset), walk.metadata, in_definition=True)
    return inner.run(function.graph, [x and walk.emit.computed(x) for x in given])
