"""Bring anyone's ONNX file to one dialect that ONNX Runtime runs: no functions, float32, time first."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from deploykit.errors import DeploykitError, stage
from deploykit.graph.build import Builder, all_values, make_names_unique, replace
from deploykit.graph.edit import operator
from deploykit.graph.files import MAX_NODES
from deploykit.graph.operators import RECURRENT
from deploykit.passes.foreign import foreign_refusals
from deploykit.passes.opsets import OPSET

IR_VERSION = 8  # the one that came with OPSET
_OTHER_FLOATS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def standardize(model: ir.Model) -> list[str]:
    """In place. The result holds what the user should be told."""
    with stage("reading the graph"):
        _inline_functions(model)
        _use_default_domain(model)
        make_names_unique(model.graph)
        model.ir_version = max(model.ir_version, IR_VERSION)
        builder = Builder(model.graph)
        for node in [node for node in model.graph.all_nodes() if operator(node) in RECURRENT]:
            _state_hidden_size(node)
            _put_time_first(node, builder.before(node))
        return [f"the model's {dtype.numpy().name} tensors are now float32" for dtype in _use_float32(model)]


def refuse_foreign_operators(model: ir.Model) -> None:
    if refusals := foreign_refusals(model):
        raise DeploykitError(" ".join(refusals))
    for domain in set(model.opset_imports) - {"", *(node.domain for node in model.graph.all_nodes())}:
        del model.opset_imports[domain]


def _inline_functions(model: ir.Model) -> None:
    """Functions that call each other can grow without bound, so they are counted first."""
    counts: dict[ir.OperatorIdentifier, int] = {}

    def count(graph: ir.Graph | ir.Function) -> int:
        return sum(size(node.op_identifier()) for node in graph.all_nodes())

    def size(operator: ir.OperatorIdentifier) -> int:
        if operator in model.functions and operator not in counts:
            counts[operator] = MAX_NODES + 1  # what a call to itself finds
            counts[operator] = count(model.functions[operator])
        return counts.get(operator, 1)

    if model.functions:
        if count(model.graph) > MAX_NODES:
            raise DeploykitError(f"its functions expand to over {MAX_NODES:,} nodes, the limit. Use a Loop instead.")
        passes.InlinePass()(model)


def _use_default_domain(model: ir.Model) -> None:
    """ONNX's own domain has two spellings."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.opset_imports.setdefault("", OPSET)


def _state_hidden_size(node: ir.Node) -> None:
    """ONNX lets it be left out, and ONNX Runtime does not."""
    weights = node.inputs[2]
    if "hidden_size" not in node.attributes and weights is not None and weights.shape is not None:
        node.attributes.add(ir.AttrInt64("hidden_size", weights.shape.numpy()[-1]))


def _put_time_first(node: ir.Node, b: Builder) -> None:
    """ONNX Runtime refuses `layout=1`."""
    if not node.attributes.get_int("layout", 0):
        return
    swap = [1, 0, 2]
    inputs = [b.Transpose(x, perm=swap) if x and slot in (0, 5, 6) else x for slot, x in enumerate(node.inputs)]
    attributes: dict[str, Any] = {name: attribute for name, attribute in node.attributes.items() if name != "layout"}
    results = b.op(node.op_type, *inputs, outputs=3 if node.op_type == "LSTM" else 2, **attributes)
    for old, new, order in zip(node.outputs, results, ([2, 0, 1, 3], swap, swap), strict=False):
        replace(old, b.Transpose(new, perm=order))
    results[0].producer().name = node.name
    b.graph.remove(node, safe=True)


def _use_float32(model: ir.Model) -> list[ir.DataType]:
    """Convert the float types that inputs or weights have. A mere cast to another type is meant, and stays."""
    values = list(all_values(model.graph))
    attributes = [(node, attribute) for node in model.graph.all_nodes() for attribute in node.attributes.values()]
    tensors = [value.const_value for value in values if value.const_value is not None]
    tensors += [attribute.value for _, attribute in attributes if attribute.type == ir.AttributeType.TENSOR]
    used = {value.dtype for value in model.graph.inputs} | {t.dtype for t in tensors if len(t.shape) > 1}
    others = _OTHER_FLOATS & used

    def as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)

    for value in values:
        if value.const_value is not None and value.const_value.dtype in others:
            value.const_value = as_float32(value.const_value)
        if value.dtype in others:
            value.dtype = ir.DataType.FLOAT
    for node, attribute in attributes:
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in others:
            node.attributes.add(ir.AttrTensor(attribute.name, as_float32(attribute.value)))
        elif attribute.name in _TYPE_ATTRIBUTES and attribute.value in others:
            node.attributes.add(ir.AttrInt64(attribute.name, int(ir.DataType.FLOAT)))
    return sorted(others)
