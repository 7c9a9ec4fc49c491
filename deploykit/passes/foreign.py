"""Write ONNX Runtime's fused operators, and scikit-learn's Scaler, as the standard operators that they stand for."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import onnx
import onnx_ir as ir

from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder, constant_of, replace
from deploykit.graph.edit import attribute, is_used, operand, remove
from deploykit.graph.facts import Facts
from deploykit.passes.base import graph_pass
from deploykit.passes.dynamic import is_dynamically_quantized, undo_dynamic_quantization
from deploykit.passes.invariants import has_only_standard_operators
from deploykit.passes.opsets import has_usual_opset
from deploykit.support.units import listed

RUNTIME = "com.microsoft"
# ONNX Runtime writes these into the standard's own domain, at opsets that lack them.
_IN_WRONG_DOMAIN = ("LayerNormalization", "SimplifiedLayerNormalization")

Expansion = Callable[[Builder, ir.Node, ir.Model], ir.Value | Sequence[ir.Value | None]]
_EXPANSIONS: dict[tuple[str, str], Expansion] = {}


@graph_pass(needs=[has_usual_opset], ensures=[has_only_standard_operators])
def expand_foreign_operators(model: ir.Model) -> None:
    builder, was_dynamic = Builder(model.graph), is_dynamically_quantized(model)
    for node in [node for node in model.graph.all_nodes() if is_expandable(node)]:
        made = _EXPANSIONS[node.domain, node.op_type](builder.before(node), node, model)
        results = dict(enumerate([made] if isinstance(made, ir.Value) else made))
        for index, old in enumerate(node.outputs):
            if (new := results.get(index)) is not None:
                replace(old, new)
            elif is_used(old):
                raise _refusal(node, f"its output {old.name!r} is meant for training")
        remove(node)
    if was_dynamic:
        undo_dynamic_quantization(model)
    for domain in set(model.opset_imports) - {""}:
        del model.opset_imports[domain]


def is_expandable(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in _EXPANSIONS


def move_to_runtime_domain(model: ir.Model) -> None:
    """Afterwards the graph is valid ONNX, though ONNX Runtime no longer knows these nodes."""
    for node in model.graph.all_nodes():
        if (
            not node.domain
            and node.op_type in _IN_WRONG_DOMAIN
            and not onnx.defs.has(node.op_type, model.opset_imports[""])
        ):
            node.domain = RUNTIME
            model.opset_imports.setdefault(RUNTIME, 1)


def foreign_refusals(model: ir.Model) -> list[str]:
    """A sentence or two for each kind of operator that is neither standard nor expanded here."""
    kinds = defaultdict(list)
    for node in model.graph.all_nodes():
        if is_foreign(node) and not is_expandable(node) and node.op_type not in _IN_WRONG_DOMAIN:
            kinds[".".join(filter(None, [node.domain, node.op_type]))].append(repr(node.name))
    refusals = []
    for kind, names in kinds.items():
        subject = f"node {names[0]}" if len(names) == 1 else f"each of the nodes {listed(names, 3)}"
        refusals.append(f"{subject} is a {kind}, which is no standard ONNX operator. {_advice(kind)}")
    return refusals


def is_foreign(node: ir.Node) -> bool:
    return bool(node.domain) or not onnx.defs.has(node.op_type)


def _advice(kind: str) -> str:
    if any(word in kind for word in ("Quant", "QLinear", "Integer", "NBits", "QGemm", "QAttention")):
        return "Another tool quantized this file. Bring the fp32 file, and use `deploykit quantize`."
    if kind.startswith(f"{RUNTIME}.nchwc"):
        return "ONNX Runtime laid it out for one CPU. Bring the original, or optimize it at ORT_ENABLE_EXTENDED."
    return "Export the model with standard operators only, and before any runtime optimizes it."


def _refusal(node: ir.Node, cause: str) -> DeploykitError:
    return DeploykitError(
        f"node {node.name!r} ({node.op_type}): {cause}. Bring the file from before ONNX Runtime changed it."
    )


def _expands(*names: str, domain: str = RUNTIME) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        _EXPANSIONS.update({(domain, name): expansion for name in names})
        return expansion

    return register


def _attributes(node: ir.Node) -> dict:
    return {name: given for name, given in node.attributes.items() if not name.startswith("activation")}


def _plus(b: Builder, *terms: ir.Value | None) -> ir.Value:
    return reduce(b.Add, [term for term in terms if term is not None])


@_expands("Scaler", domain="ai.onnx.ml")
def _scaler(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    offset, scale = np.float32(attribute(node, "offset", 0)), np.float32(attribute(node, "scale", 1))
    return b.Mul(b.Sub(b.Cast(node.inputs[0], to=ir.DataType.FLOAT), offset), scale)


@_expands("FusedConv")
def _fused_conv(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    total = _plus(b, b.Conv(*node.inputs[:3], **_attributes(node)), operand(node, 3))
    activation, parameters = attribute(node, "activation", "Identity"), attribute(node, "activation_params", [])
    if activation == "Clip":
        return b.Clip(total, *parameters)
    return b.op(activation, total, **dict(zip(("alpha", "beta"), parameters, strict=False)))


@_expands("FusedGemm")
def _fused_gemm(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    parameters = {name: attribute(node, f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return b.op(attribute(node, "activation", "Identity"), b.Gemm(*node.inputs, **_attributes(node)), **parameters)


@_expands("FusedMatMul", "TransposeMatMul")
def _fused_matmul(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    factors, facts = list(node.inputs), None
    for index, side in enumerate("AB"):
        swaps, moves_batch = attribute(node, f"trans{side}"), attribute(node, f"transBatch{side}")
        if not (swaps or moves_batch):
            continue
        facts = facts or Facts(model)
        if (shape := facts[factors[index]].shape) is None:
            raise _refusal(node, "the rank of its input cannot be told")
        order = list(range(len(shape)))
        if moves_batch:
            order.insert(-1, order.pop(0))
        if swaps:
            order[-2:] = order[-2:][::-1]
        factors[index] = b.Transpose(factors[index], perm=order)
    product, alpha = b.MatMul(*factors), attribute(node, "alpha", 1.0)
    return product if alpha == 1 else b.Mul(product, alpha)


@_expands("Gelu", "BiasGelu")
def _gelu(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    x = _plus(b, *node.inputs)
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Erf(b.Mul(x, math.sqrt(0.5))), 1.0))


@_expands("FastGelu")
def _fast_gelu(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    x = _plus(b, *node.inputs)
    cubic = b.Mul(x, b.Add(b.Mul(b.Mul(x, x), 0.044715), 1.0))
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(b.Mul(cubic, math.sqrt(2 / math.pi))), 1.0))


@_expands("QuickGelu")
def _quick_gelu(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    x = node.inputs[0]
    return b.Mul(x, b.Sigmoid(b.Mul(x, attribute(node, "alpha", 1.702))))


@_expands("LayerNormalization")
def _layer_norm(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    return b.LayerNormalization(*node.inputs, **_attributes(node))


@_expands("SkipLayerNormalization")
def _skip_layer_norm(b: Builder, node: ir.Node, model: ir.Model) -> list[ir.Value | None]:
    total = _plus(b, *node.inputs[:2], operand(node, 4))
    normed = b.LayerNormalization(total, *node.inputs[2:4], epsilon=attribute(node, "epsilon", 1e-12))
    return [normed, None, None, total]


@_expands("SimplifiedLayerNormalization")
def _simplified_layer_norm(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    x, scale = node.inputs
    if (axis := attribute(node, "axis", -1)) != -1 and axis != len(Facts(model)[x].shape or ()) - 1:
        raise _refusal(node, "it normalizes more than the last axis")
    return _rms_norm(b, model, x, scale, attribute(node, "epsilon", 1e-5))


@_expands("SkipSimplifiedLayerNormalization")
def _skip_simplified_layer_norm(b: Builder, node: ir.Node, model: ir.Model) -> list[ir.Value | None]:
    total = _plus(b, *node.inputs[:2], operand(node, 3))
    return [_rms_norm(b, model, total, node.inputs[2], attribute(node, "epsilon", 1e-12)), None, None, total]


def _rms_norm(b: Builder, model: ir.Model, x: ir.Value | None, scale: ir.Value | None, epsilon: float) -> ir.Value:
    squares = b.Mul(x, x)
    mean = b.ReduceMean(squares, axes=[-1]) if model.opset_imports[""] < 18 else b.ReduceMean(squares, [-1])
    return b.Mul(b.Div(x, b.Sqrt(b.Add(mean, epsilon))), scale)


# Operators that quantize their activations as they run. `passes/dynamic.py` makes the rest of such a file float too.


@_expands("DynamicQuantizeLSTM")
def _dynamic_lstm(b: Builder, node: ir.Node, model: ir.Model) -> Sequence[ir.Value]:
    """Its weights are [direction, input, gate], with a scale for each direction or each gate."""
    weights = []
    for slots in ((1, 8, 9), (2, 10, 11)):
        levels, scale, zero = (_constant(node, slot) for slot in slots)
        scale, zero = (x.reshape(len(levels), 1, -1) for x in (scale, zero))
        weights.append(((levels - zero) * scale).transpose(0, 2, 1))
    return b.LSTM(node.inputs[0], *weights, *node.inputs[3:8], outputs=3, **_attributes(node))


@_expands("DynamicQuantizeMatMul")
def _dynamic_matmul(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    weight = (_constant(node, 1) - _constant(node, 3)) * _constant(node, 2)
    return _plus(b, b.MatMul(node.inputs[0], weight), operand(node, 4))


@_expands("MatMulIntegerToFloat")
def _matmul_integer_to_float(b: Builder, node: ir.Node, model: ir.Model) -> ir.Value:
    sums = b.MatMulInteger(*node.inputs[:2], operand(node, 4), operand(node, 5))
    return _plus(b, b.Mul(b.Cast(sums, to=ir.DataType.FLOAT), b.Mul(*node.inputs[2:4])), operand(node, 6))


def _constant(node: ir.Node, slot: int) -> np.ndarray:
    """As floats. One that is left out is a zero point, and so 0."""
    value = operand(node, slot)
    if (data := np.zeros(()) if value is None else constant_of(value)) is None:
        raise _refusal(node, "its weights are not constant")
    return data.astype(np.float32)
