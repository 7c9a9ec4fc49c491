"""Undo ONNX Runtime's dynamic quantization: the weights keep their rounded values, and all arithmetic is float again.

Its LSTM has no standard form, so such a file cannot keep its results to the last bit. As a float model it runs on the
tuned kernels, and `quantize` can take it.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.edit import attribute, find, operand, operator, prune

_DYNAMIC = ("DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
# Integer operator -> its float one, and the axis along which its weights may have several zero points.
_FLOAT = {"MatMulInteger": ("MatMul", -1), "ConvInteger": ("Conv", 0)}


def is_dynamically_quantized(model: ir.Model) -> bool:
    """With operators of ONNX Runtime's own. A file of standard operators only is run exactly as it is."""
    return any(node.op_type in _DYNAMIC for node in model.graph.all_nodes())


def undo_dynamic_quantization(model: ir.Model) -> None:
    builder = Builder(model.graph)
    for node in find(model.graph, "DynamicQuantizeLinear"):
        _skip_rounding(builder, node)
    for node in find(model.graph, "DequantizeLinear", "MatMulInteger"):
        _dequantize_table(builder.before(node), node)
    prune(model.graph)


def _skip_rounding(builder: Builder, node: ir.Node) -> None:
    """With a scale of 1 the input stands for its own levels, and what follows each product stays right."""
    levels, scale, _ = node.outputs
    products = [(use.node, _weight_levels(use.node)) for use in levels.uses()]
    if any(weight is None for _, weight in products):
        return
    for product, weight in products:
        b, kind = builder.before(product), _FLOAT[product.op_type][0]
        replace(product.outputs[0], getattr(b, kind)(node.inputs[0], weight, **product.attributes))
    replace(scale, builder.before(node).constant(1.0))


def _weight_levels(product: ir.Node) -> np.ndarray | None:
    """The weights less their zero point, of an integer product whose sums only ever become floats."""
    if operator(product) not in _FLOAT or any(operator(use.node) != "Cast" for use in product.outputs[0].uses()):
        return None
    levels, zero = constant_of(product.inputs[1]), _zero_point(product, 3)
    if levels is None or zero is None:
        return None
    return levels.astype(np.float32) - _along(zero, _FLOAT[product.op_type][1], levels.ndim)


def _dequantize_table(b: Builder, reader: ir.Node) -> None:
    """An embedding is stored as integers. What is looked up is then dequantized, or multiplied as it is."""
    lookup = reader.inputs[0].producer() if reader.inputs[0] else None
    if lookup is None or operator(lookup) != "Gather":
        return
    table, zero = constant_of(lookup.inputs[0]), _zero_point(reader, 2)
    is_product = operator(reader) == "MatMulInteger"
    factor = _weight_levels(reader) if is_product else constant_of(reader.inputs[1])
    if table is None or zero is None or factor is None or zero.size > 1:
        return
    rows = partial(b.Gather, axis=attribute(lookup, "axis"))
    if is_product:
        replace(reader.outputs[0], b.MatMul(rows(table - zero, lookup.inputs[1]), factor))
    elif factor.size == 1:
        replace(reader.outputs[0], rows((table - zero) * factor, lookup.inputs[1]))


def _zero_point(node: ir.Node, slot: int) -> np.ndarray | None:
    zero = np.zeros(()) if operand(node, slot) is None else constant_of(node.inputs[slot])
    return None if zero is None else zero.astype(np.float32)


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.reshape([-1 if at == axis % rank else 1 for at in range(rank)]) if values.ndim == 1 else values
