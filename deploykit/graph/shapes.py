"""Declared shapes are often wrong, and a simplifier would bake them in. Only the inputs' shapes are trusted."""

from collections.abc import Container, Iterable, Mapping

import onnx
import onnx_ir as ir

from deploykit.errors import stage
from deploykit.graph.build import all_values
from deploykit.samples import Tensor

DeclaredDim = int | str | None  # as a file declares it: a number, a dynamic dimension's name, or not known


def dims(value: ir.Value) -> list[DeclaredDim]:
    return [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]


def tensors(values: Iterable[ir.Value], but: Container[str | None] = ()) -> tuple[Tensor, ...]:
    """Inputs or outputs, described. A size that is not known is "?"."""
    return tuple(
        Tensor(str(x.name), x.dtype.numpy().name if x.dtype else "?", tuple("?" if n is None else n for n in dims(x)))
        for x in values
        if x.name not in but
    )


def size_names(model: ir.Model) -> list[str]:
    return list(dict.fromkeys(dim for value in model.graph.inputs for dim in dims(value) if isinstance(dim, str)))


def rename_sizes(model: ir.Model, sizes: Mapping[DeclaredDim, DeclaredDim]) -> None:
    """Give dynamic dimensions other names, or numbers."""
    for value in all_values(model.graph):
        if sizes.keys() & dims(value):
            value.shape = ir.Shape([sizes.get(dim, dim) for dim in dims(value)])


def may_match(one: ir.Value, other: ir.Value) -> bool:
    """Whether nothing that is known of two shapes tells them apart."""
    if one.shape is None or other.shape is None:
        return True
    return len(one.shape) == len(other.shape) and not any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(dims(one), dims(other), strict=True)
    )


def forget_shapes(model: ir.Model) -> None:
    """The edges of each graph keep their ranks, which ONNX asks for."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = _rank_only(value) if value.is_graph_output() else None
        if body := node.attributes.get("body"):
            # A Loop's counter and condition have one shape only.
            for value in body.as_graph().inputs[2 if node.op_type == "Loop" else 0 :]:
                value.shape = _rank_only(value)


def with_inferred_shapes(model: ir.Model) -> ir.Model:
    forget_shapes(model)
    declared = [value.shape for value in model.graph.outputs]
    for value in model.graph.outputs:
        if value.producer():
            value.shape = None  # even the rank may be wrong
    with stage("inferring shapes"):
        inferred = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True))
    for old, new, shape in zip(model.graph.outputs, inferred.graph.outputs, declared, strict=True):
        old.shape, new.shape = shape, shape if new.shape is None else new.shape
    # The names that inference invents mean nothing to a reader, and would clash when two graphs are joined.
    known = size_names(inferred)
    for value in (value for node in inferred.graph.all_nodes() for value in node.outputs if value.shape is not None):
        value.shape = ir.Shape([dim if isinstance(dim, int) or dim in known else None for dim in dims(value)])
    return inferred


def _rank_only(value: ir.Value) -> ir.Shape | None:
    return None if value.shape is None else ir.Shape([None] * len(value.shape))
