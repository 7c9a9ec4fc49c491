"""Read a model's inputs and outputs, and give the composed model its own."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from deploykit.errors import DeploykitError, suggestion
from deploykit.graph.build import Builder
from deploykit.graph.edit import by_name
from deploykit.graph.facts import Facts
from deploykit.graph.shapes import DeclaredDim, dims
from deploykit.support.units import shape_text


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


def cast(b: Builder, value: ir.Value, source: ir.DataType | None, to: ir.DataType | None) -> ir.Value:
    return value if source == to else b.Cast(value, to=to)
