"""Operators that the standard spells out in simpler ones, and that therefore need no code of their own."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.errors import DeploykitError

_FOR_TRAINING = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def schema_of(node: ir.Node, opset: int) -> Any:
    known = not node.domain and onnx.defs.has(node.op_type, opset)
    return onnx.defs.get_schema(node.op_type, opset) if known else None


def attribute_of(node: ir.Node, opset: int, name: str) -> ir.Attr | None:
    """The node's own, else the standard's default."""
    if name in node.attributes:
        return node.attributes[name]
    schema = schema_of(node, opset)
    if schema and name in schema.attributes and (default := schema.attributes[name].default_value).name:
        return ir.serde.deserialize_attribute(default)
    return None


def has_definition(node: ir.Node, opset: int) -> bool:
    schema = None if node.op_type in _FOR_TRAINING else schema_of(node, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def definition(node: ir.Node, opset: int, inputs: Sequence[LazyTensor | None]) -> ir.Function:
    """With the node's attributes filled in, and no use of the inputs that it leaves out."""
    schema = schema_of(node, opset)
    if schema.has_context_dependent_function:
        version = min(schema.context_dependent_function_opset_versions)
        context = ir.serde.serialize_node(node).SerializeToString(), [_type(x).SerializeToString() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, *context)
    else:
        text = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise DeploykitError("this form of it is not supported")
    # A definition lists the optional outputs that it was not asked to compute too.
    made = {name for inner in function.node for name in inner.output}
    function.output[:] = [name if name in made else function.output[0] for name in function.output]
    body = ir.serde.deserialize_function(function)
    absent = {value for value, x in zip_longest(body.inputs, inputs) if x is None}
    for inner in body.all_nodes():
        for position, value in enumerate(inner.inputs):
            if value in absent:
                inner.replace_input_with(position, None)
        for reference in [attribute for attribute in inner.attributes.values() if attribute.is_ref()]:
            del inner.attributes[reference.name]
            if (given := attribute_of(node, opset, reference.ref_attr_name or "")) is not None:
                inner.attributes.add(ir.Attr(reference.name, given.type, given.value))
    return body


def _type(x: LazyTensor | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), shape)
