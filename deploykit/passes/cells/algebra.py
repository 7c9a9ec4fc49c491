"""Read a cell's arithmetic by its meaning. Tensors count as rows, with units along the last axis.

Whatever does not have the form asked for raises `Unknown`.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from deploykit.graph.edit import attribute, operand, operands, operator
from deploykit.graph.facts import Facts, Unknown, fixed
from deploykit.graph.operators import DENSE
from deploykit.graph.operators.sliding import slice_windows
from deploykit.passes.cells.views import is_view, rows_source, size_of
from deploykit.symbolic.geometry import SlidingWindow
from deploykit.symbolic.sizes import symbols

ARITHMETIC = ("Add", "Sub", "Mul")
ACTIVATIONS = ("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus", "HardSigmoid", "Clip")
# The most operators between a gate's activation and its matrix products.
DEEPEST = 10
# ONNX's default HardSigmoid. Other slopes go into the weights, since runtimes disagree on how a layer lists them.
SLOPE, MIDDLE = 0.2, 0.5


@dataclass(frozen=True)
class Affine:
    """bias + sum(value @ matrix) + sum(value * vector)"""

    bias: np.ndarray
    matrices: dict[ir.Value, np.ndarray] = field(default_factory=dict)
    vectors: dict[ir.Value, np.ndarray] = field(default_factory=dict)

    def __add__(self, other: Self) -> "Affine":
        def merged(one: dict[ir.Value, np.ndarray], two: dict[ir.Value, np.ndarray]) -> dict[ir.Value, np.ndarray]:
            return one | two | {value: one[value] + two[value] for value in one if value in two}

        return Affine(
            self.bias + other.bias, merged(self.matrices, other.matrices), merged(self.vectors, other.vectors)
        )

    def __mul__(self, factor: Any) -> "Affine":
        scaled = ({value: array * factor for value, array in terms.items()} for terms in (self.matrices, self.vectors))
        return Affine(self.bias * factor, *scaled)


class Gate(NamedTuple):
    activation: str
    argument: Affine


def width(value: ir.Value, facts: Facts) -> int:
    shape = facts.shape(value)
    if not shape:
        raise Unknown
    return fixed(shape[-1])


def activation(value: ir.Value, facts: Facts) -> tuple[str, ir.Value, float, float]:
    """As (name, x, scale, shift), for value = name(scale * x + shift)."""
    node = rows_source(value, facts).producer()
    if node is None or operator(node) not in ACTIVATIONS:
        raise Unknown
    if node.op_type == "Clip" and [facts.fill(operand(node, index)) for index in (1, 2)] != [0, 1]:
        raise Unknown
    if node.op_type not in ("Clip", "HardSigmoid"):
        return node.op_type, operands(node)[0], 1, 0
    slope, middle = attribute(node, "alpha", SLOPE), attribute(node, "beta", MIDDLE)
    slope, middle = (1, 0) if node.op_type == "Clip" else (slope, middle)
    return "HardSigmoid", operands(node)[0], slope / SLOPE, (middle - MIDDLE) / SLOPE


def gate(value: ir.Value, facts: Facts) -> Gate:
    """The value as an activation of an affine form. The gates may be split apart before it or after."""
    value, columns = _uncut(value, np.arange(width(value, facts)), facts)
    name, argument, scale, shift = activation(value, facts)
    return Gate(name, affine(argument, facts, columns) * scale + Affine(np.full(len(columns), shift, np.float32)))


def _uncut(value: ir.Value, columns: np.ndarray, facts: Facts) -> tuple[ir.Value, np.ndarray]:
    """Trace some columns back through every Split and Slice of the last axis."""
    value = rows_source(value, facts)
    node, last = value.producer(), len(facts.shape(value)) - 1
    if node and operator(node) == "Split" and attribute(node, "axis", 0) in (-1, last):
        start = sum(width(part, facts) for part in node.outputs[: value.index()])
        return _uncut(operands(node)[0], start + columns, facts)
    if node and operator(node) == "Slice":
        cuts = {axis: window for axis, window in slice_windows(node, facts).items() if window != SlidingWindow()}
        if list(cuts) == [last] and not symbols(*cuts[last]):
            return _uncut(operands(node)[0], columns * cuts[last].step - fixed(cuts[last].before), facts)
    return value, columns


def affine(value: ir.Value, facts: Facts, columns: np.ndarray, depth: int = DEEPEST) -> Affine:
    if facts[value].data is not None:
        return Affine(_row(value, facts, columns))
    value, columns = _uncut(value, columns, facts)
    node = value.producer()
    if node is None or depth == 0:
        raise Unknown
    kind, inputs = operator(node), operands(node)
    terms = inputs[2:] if kind in DENSE else inputs
    varying = [part for part in terms if facts[part].data is None]
    if any(size_of(part, facts) != size_of(value, facts) for part in varying):
        raise Unknown
    if kind in DENSE:
        added = (affine(part, facts, columns, depth - 1) * attribute(node, "beta", 1.0) for part in terms)
        return sum(added, _projection(node, facts, columns))
    if kind not in (*ARITHMETIC, "Sum"):
        raise Unknown
    if kind == "Mul" and len(varying) == 2:
        if not np.array_equal(columns, np.arange(width(value, facts))):
            raise Unknown
        return Affine(np.zeros(len(columns), np.float32), vectors={value: np.ones(len(columns), np.float32)})
    first, *others = (affine(part, facts, columns, depth - 1) for part in inputs)
    if kind == "Mul":
        return first * others[0].bias if inputs[0] in varying else others[0] * first.bias
    return first + others[0] * -1 if kind == "Sub" else sum(others, first)


def _row(value: ir.Value, facts: Facts, columns: np.ndarray) -> np.ndarray:
    """A constant that is the same for every row."""
    data = facts.constant(value)
    if data.size == 1:
        return np.full(len(columns), data.item(), data.dtype)
    if data.size != data.shape[-1]:
        raise Unknown
    return data.ravel()[columns]


def _projection(node: ir.Node, facts: Facts, columns: np.ndarray) -> Affine:
    weights = facts.constant(node.inputs[1])
    if weights.ndim != 2 or attribute(node, "transA", 0):
        raise Unknown
    weights = (weights.T if attribute(node, "transB", 0) else weights)[:, columns] * attribute(node, "alpha", 1.0)
    result, start = Affine(np.zeros(len(columns), weights.dtype)), 0
    for part in _joined(operands(node)[0], facts):
        end = start + width(part, facts)
        result, start = result + Affine(np.zeros_like(result.bias), {part: weights[start:end]}), end
    return result


def _joined(value: ir.Value, facts: Facts) -> list[ir.Value]:
    value = rows_source(value, facts)
    node = value.producer()
    if node and operator(node) == "Concat" and attribute(node, "axis") in (-1, len(facts.shape(value)) - 1):
        return [part for joined in operands(node) for part in _joined(joined, facts)]
    return [value]


Polynomial = dict[tuple[ir.Value, ...], float]


def monomial(*factors: ir.Value) -> tuple[ir.Value, ...]:
    return tuple(sorted(factors, key=id))


def polynomial(value: ir.Value, facts: Facts, depth: int) -> Polynomial:
    """Multiply out sums and products, `depth` operators deep. All the factors have the value's rows and width."""
    node = value.producer()
    if node is None or operator(node) not in ARITHMETIC or depth == 0:
        return {(value,): 1}
    left, right = (_operand_polynomial(part, value, facts, depth - 1) for part in operands(node))
    terms: Polynomial = defaultdict(float)
    if node.op_type == "Mul":
        for one, a in left.items():
            for two, b in right.items():
                terms[monomial(*one, *two)] += a * b
    else:
        terms |= left
        for term, coefficient in right.items():
            terms[term] += coefficient if node.op_type == "Add" else -coefficient
    return {term: coefficient for term, coefficient in terms.items() if coefficient}


def _operand_polynomial(value: ir.Value, result: ir.Value, facts: Facts, depth: int) -> Polynomial:
    if facts.fill(value) == 1:
        return {(): 1}
    if size_of(value, facts) != size_of(result, facts):
        raise Unknown
    value = rows_source(value, facts)
    # What a matrix product or an activation reads is a state or a gate, however it was made.
    is_private = all(operator(reader) in ARITHMETIC or is_view(reader, facts) for reader in value.consumers())
    return polynomial(value, facts, depth if is_private else 0)
