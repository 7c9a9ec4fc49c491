"""The form of a model's samples, as its graph and metadata give it."""

from dataclasses import replace

import onnx_ir as ir

from deploykit.graph.elements import inputs_that_take_nan
from deploykit.graph.metadata import Metadata
from deploykit.samples import Interface, Tensor
from deploykit.samples.text import Text


def model_interface(model: ir.Model) -> Interface:
    metadata, graph = Metadata.of(model), model.graph
    inputs = [_tensor(v) for v in graph.inputs if v.name not in metadata.state and v.name not in graph.initializers]
    with_gaps = inputs_that_take_nan(graph)
    inputs = [replace(tensor, takes_nan=tensor.name in with_gaps) for tensor in inputs]
    outputs = [_tensor(v) for v in graph.outputs if v.name not in metadata.state.values()]
    sizes = [dim for tensor in inputs for dim in tensor.shape if isinstance(dim, str)]
    bounds = {size: (int(size not in metadata.may_be_empty), metadata.limits.get(size)) for size in sizes}
    stated = metadata.sample_rate, metadata.token_count, metadata.least_length
    raw = metadata.text or Text(), metadata.columns or {}
    return Interface(tuple(inputs), tuple(outputs), tuple(metadata.state), bounds, metadata.stream, *stated, *raw)


def _tensor(value: ir.Value) -> Tensor:
    dims = enumerate(value.shape or ())
    shape = tuple(dim if isinstance(dim, int) else str(dim.value or f"{value.name}_{axis}") for axis, dim in dims)
    return Tensor(str(value.name), (value.dtype or ir.DataType.FLOAT).numpy().name, shape)
