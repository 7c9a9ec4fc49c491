"""What there is to say about a graph at a glance: its layers, its cost and its likely states."""

import math
from dataclasses import dataclass
from difflib import SequenceMatcher

import onnx_ir as ir

from deploykit.graph.build import constant_of
from deploykit.graph.edit import ancestors, attribute, operand, operands, operator, reads, subgraphs
from deploykit.graph.operators import CONVOLUTIONS, MOVES, RECURRENT
from deploykit.graph.shapes import dims, size_names
from deploykit.symbolic.axes import is_batch


@dataclass(frozen=True)
class RecurrentLayer:
    name: str
    kind: str  # LSTM, GRU or RNN; or Loop or Scan, for a recurrence of plain operators
    description: str


def recurrent_layers(model: ir.Model) -> tuple[RecurrentLayer, ...]:
    layers = []
    for node in model.graph.all_nodes():
        if operator(node) in RECURRENT:
            width = (dims(operands(node)[1]) or ["?"])[-1] or "?"
            direction = attribute(node, "direction", "forward")
            text = f"{node.op_type} {width} -> {attribute(node, 'hidden_size')}, {direction}"
            layers.append(RecurrentLayer(str(node.name), node.op_type, text))
        elif operator(node) in ("Loop", "Scan"):
            text = f"{node.op_type} of {len(attribute(node, 'body'))} operators"
            layers.append(RecurrentLayer(str(node.name), node.op_type, text))
    return tuple(layers)


def parameter_count(model: ir.Model) -> int:
    """Elements of constants, less those of shapes and indices."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    values += [node.outputs[0] for node in model.graph.all_nodes() if operator(node) == "Constant"]
    arrays = [array for value in values if (array := constant_of(value)) is not None]
    return sum(array.size for array in arrays if array.dtype.name not in ("int64", "int32", "bool"))


def multiply_adds(graph: ir.Graph) -> int:
    """Of one step: each dynamic dimension counts as 1, each loop runs once, and an `If` takes its dearer branch."""
    return sum(_multiply_adds(node) for node in graph)


def batch_sizes(model: ir.Model) -> set[str]:
    """Those that are named like a batch, are a layer's batch, or lead another and are no layer's time."""
    layers = [node for node in model.graph.all_nodes() if operator(node) in RECURRENT]
    rows = {dim for node in layers for dim in dims(operands(node)[0])[1:2]}
    steps = {dim for node in layers for dim in dims(operands(node)[0])[:1]}
    shapes = [dims(value) for value in model.graph.inputs]
    rows |= {shape[0] for shape in shapes if any(isinstance(dim, str) and dim != shape[0] for dim in shape)} - steps
    return {size for size in size_names(model) if is_batch(size) or size in rows}


def likely_states(model: ir.Model) -> dict[str, str]:
    """Inputs, each with the output of its own type and shape that depends on it and is most like it in name."""
    inputs, outputs = list(model.graph.inputs), list(model.graph.outputs)
    pairs = [
        (SequenceMatcher(None, str(x.name).lower(), str(y.name).lower()).ratio() - (y is outputs[0]) / 10, x, y)
        for x in inputs
        if x.dtype is not None and x.dtype.is_floating_point() and len(inputs) > 1
        if x is not inputs[0] or _starts_a_layer(x)
        for y in outputs
        if x.dtype == y.dtype and _may_have_one_shape(x, y) and _depends_on(y, x)
    ]
    states: dict[ir.Value, ir.Value] = {}
    for _, x, y in sorted(pairs, key=lambda pair: -pair[0]):
        if x not in states and y not in states.values():
            states[x] = y
    return {str(x.name): str(states[x].name) for x in inputs if x in states}


def _multiply_adds(node: ir.Node) -> int:
    inputs, kind = operands(node), operator(node).removesuffix("Integer")
    if kind in RECURRENT:
        return _elements(inputs[0], slice(2)) * (_elements(inputs[1]) + _elements(inputs[2]))
    if kind in CONVOLUTIONS:
        positions = node.outputs[0] if kind == "Conv" else inputs[0]
        return _elements(positions, slice(1)) * _elements(positions, slice(2, None)) * _elements(inputs[1])
    if kind == "Gemm":
        return _elements(node.outputs[0], slice(1)) * _elements(inputs[1])
    if kind == "MatMul":
        return _elements(node.outputs[0], slice(-1)) * _elements(inputs[1], slice(-2, None))
    return max(map(multiply_adds, subgraphs(node)), default=0)


def _elements(value: ir.Value, axes: slice = slice(None)) -> int:
    return math.prod(dim for dim in dims(value)[axes] if isinstance(dim, int))


def _may_have_one_shape(x: ir.Value, y: ir.Value) -> bool:
    return len(dims(x)) == len(dims(y)) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in zip(dims(x), dims(y), strict=True)
    )


def _starts_a_layer(value: ir.Value) -> bool:
    return any(
        (operator(node) in RECURRENT and value in (operand(node, 5), operand(node, 6)))
        or (operator(node) in (*MOVES, "Cast") and slot == 0 and any(map(_starts_a_layer, node.outputs)))
        for node, slot in value.uses()
    )


def _depends_on(y: ir.Value, x: ir.Value) -> bool:
    return x is y or any(x in reads(node) for node in ancestors([y], stop=lambda value: False))
