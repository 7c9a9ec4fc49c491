"""What there is to say about a graph at a glance: its layers, its cost and its likely states."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import onnx_ir as ir

from deploykit.graph.bodies import dependents
from deploykit.graph.build import constant_of
from deploykit.graph.edit import attribute, operands, operator, subgraphs
from deploykit.graph.elements import uses_of_elements
from deploykit.graph.operators import CONVOLUTIONS, RECURRENT
from deploykit.graph.shapes import DeclaredDim, dims, may_match, size_names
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
    return sum(map(multiply_adds_of, graph))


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
    reached = {x: dependents(model.graph, [x]) for x in inputs}
    pairs = [
        (SequenceMatcher(None, str(x.name).lower(), str(y.name).lower()).ratio() - (y is outputs[0]) / 10, x, y)
        for x in inputs
        if x.dtype is not None and x.dtype.is_floating_point() and len(inputs) > 1
        if x is not inputs[0] or _starts_a_layer(x)
        for y in outputs
        if x.dtype == y.dtype and len(dims(x)) == len(dims(y)) and may_match(x, y) and y in reached[x]
    ]
    states: dict[ir.Value, ir.Value] = {}
    for _, x, y in sorted(pairs, key=lambda pair: -pair[0]):
        if x not in states and y not in states.values():
            states[x] = y
    return {str(x.name): str(states[x].name) for x in inputs if x in states}


def multiply_adds_of(node: ir.Node, shape_of: Callable[[ir.Value], Sequence[DeclaredDim]] = dims) -> int:
    def elements(value: ir.Value, axes: slice = slice(None)) -> int:
        return math.prod(dim for dim in shape_of(value)[axes] if isinstance(dim, int))

    inputs, result, kind = operands(node), node.outputs[0], operator(node).removesuffix("Integer")
    if kind in RECURRENT:
        return elements(inputs[0], slice(2)) * (elements(inputs[1]) + elements(inputs[2]))
    if kind in CONVOLUTIONS:
        positions = result if kind == "Conv" else inputs[0]
        return elements(positions, slice(1)) * elements(positions, slice(2, None)) * elements(inputs[1])
    if kind == "Gemm":
        return elements(result, slice(1)) * elements(inputs[1])
    if kind == "MatMul":
        return elements(result, slice(-1)) * elements(inputs[1], slice(-2, None))
    if kind == "Einsum" and len(inputs) == 2:  # each element of the result sums over the letters that it lacks
        given, arrow, kept = attribute(node, "equation").replace(" ", "").partition("->")
        kept = kept if arrow else [letter for letter in given if given.count(letter) == 1]
        before, _, after = given.partition(",")[0].partition("...")
        letters = [*enumerate(before), *enumerate(after, -len(after))]
        summed = (slice(axis, axis + 1 or None) for axis, letter in letters if letter not in kept)
        return elements(result) * math.prod(elements(inputs[0], each) for each in summed)
    return max(map(multiply_adds, subgraphs(node)), default=0)


def _starts_a_layer(value: ir.Value) -> bool:
    return any(operator(node) in RECURRENT and slot in (5, 6) for node, slot in uses_of_elements(value, alone=True))
