"""Read a model's inputs and outputs, and give the composed model its own."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError, suggestion
from deploykit.graph.build import Builder
from deploykit.graph.edit import by_name, operands, operator
from deploykit.graph.facts import Facts
from deploykit.graph.operators import MOVES
from deploykit.graph.shapes import DeclaredDim, dims
from deploykit.samples import Arrays
from deploykit.support.units import shape_text

_PROBABILITIES = "probabilities"


def find(values: Iterable[ir.Value], name: str, key: str, what: str) -> ir.Value:
    """The value that the recipe's `key` names."""
    known = by_name(values)
    if name not in known:
        raise DeploykitError(f"[decode] {key} names {name!r}, which is no {what}. {suggestion(name, known)}")
    return known[name]


def free_axes(value: ir.Value) -> list[int]:
    return [axis for axis, dim in enumerate(dims(value)) if not isinstance(dim, int)]


def describe(value: ir.Value) -> str:
    return f"{value.name!r} {shape_text(dims(value))}"


def infer_afresh(model: ir.Model) -> Facts:
    """Replace declared shapes, which real files get wrong, by what follows from the inputs."""
    facts = Facts(model)
    names = {size: dims(value)[axis] for size, (value, axis) in facts.origins.items()}
    for value in (value for node in model.graph for value in node.outputs):
        shape = facts[value].shape
        value.shape = None if shape is None else ir.Shape(n if isinstance(n, int) else names.get(n) for n in shape)
    return facts


def size_along(b: Builder, value: ir.Value, axis: int) -> ir.Value:
    """As a vector of one number, ready to be part of a shape."""
    return b.Shape(value, start=axis, end=axis + 1 or None)


def count_of(b: Builder, value: ir.Value, axis: int = 0) -> ir.Value:
    """The same as a scalar."""
    return b.Squeeze(size_along(b, value, axis), [0])


def add_input(b: Builder, name: str, dtype: ir.DataType, shape: Sequence[DeclaredDim]) -> ir.Value:
    if any(value.name == name for value in b.graph.inputs):
        raise DeploykitError(f"[decode] adds an input named {name!r}, and the model has one already. Rename yours.")
    value = ir.val(name, dtype, ir.Shape(shape))
    b.graph.inputs.append(value)
    return value


def add_output(b: Builder, name: str, value: ir.Value, dtype: ir.DataType, shape: Sequence[DeclaredDim]) -> None:
    """ONNX has one namespace, so an input that is called `tokens` makes the output `decoded_tokens`."""
    while any(taken.name == name for taken in b.graph.inputs):
        name = f"decoded_{name}"
    value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
    b.graph.outputs.append(value)


def output_tokens(
    b: Builder,
    tokens: ir.Value,
    length: ir.Value,
    batch: DeclaredDim,
    width: DeclaredDim,
    details: Mapping[str, ir.Value],
) -> None:
    """`details` holds `frames` or `scores`, which have the tokens' shape."""
    add_output(b, "tokens", tokens, ir.DataType.INT64, [batch, width])
    add_output(b, "length", length, ir.DataType.INT64, [batch])
    for name, value in details.items():
        add_output(b, name, value, ir.DataType.FLOAT if name == "scores" else ir.DataType.INT64, [batch, width])


def note_probabilities(model: ir.Model, results: Arrays) -> None:
    """Mark the outputs that were distributions in a run. Many are, with no `Softmax` at the end of the graph."""
    for name, value in by_name(model.graph.outputs).items():
        value.meta[_PROBABILITIES] = name in results and _are_distributions(results[name])


def _are_distributions(x: np.ndarray) -> bool:
    """Along any axis. A masked row may be all zeros."""
    totals = (x.sum(axis).round(2) for axis, size in enumerate(x.shape) if size > 1)
    return bool((x >= 0).all()) and any(total.any() and np.isin(total, (0, 1)).all() for total in totals)


def holds_probabilities(value: ir.Value) -> bool:
    """Keras's models, for one, end in a softmax, which a second softmax would flatten."""
    node = value.producer()
    while node is not None and operator(node) in (*MOVES, "Cast"):
        node = operands(node)[0].producer()
    return operator(node) == "Softmax" or bool(value.meta.get(_PROBABILITIES))


def cast(b: Builder, value: ir.Value, source: ir.DataType | None, to: ir.DataType | None) -> ir.Value:
    return value if source == to else b.Cast(value, to=to)
