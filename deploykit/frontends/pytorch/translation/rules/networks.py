"""Products, convolutions, pools, norms, attention and recurrent layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from deploykit.frontends.pytorch.events import Operator
from deploykit.frontends.pytorch.layers import Recurrence, write_recurrence
from deploykit.frontends.pytorch.translation.rules.adapters import Rule, converted, typed, widened
from deploykit.frontends.pytorch.translation.rules.reductions import reduced, safe_softmax
from deploykit.frontends.pytorch.translation.rules.shapes import swapped
from deploykit.frontends.pytorch.translation.scope import Operand, Scope, Untranslatable, as_array
from deploykit.symbolic.dims import product
from deploykit.symbolic.sizes import exact_quotient


def _weight(g: Scope, x: Operand | None) -> Any:
    """What is computed from weights alone, as under weight_norm, is a weight too."""
    return g.folded(x) if x and x.fold and x.value.producer() else x


def _linear(g: Scope, x: Operand, weight: Operand, bias: Operand | None) -> Any:
    if x.rank == 2 and weight.rank == 2 and bias and x.dtype.is_floating_point:
        return g.Gemm(x, _weight(g, weight), _weight(g, bias), transB=1)
    total = g.MatMul(x, g.folded(weight, np.transpose) if weight.fold else swapped(g, weight, 0, -1))
    return g.Add(total, _weight(g, bias)) if bias else total


def _matmul(g: Scope, x: Operand, **others: Any) -> Any:
    return g.MatMul(_weight(g, x), _weight(g, next(iter(others.values()))))


def _add_product(g: Scope, x: Operand, beta: Any, alpha: Any, out: Any = None, **factors: Operand) -> Any:
    total = g.MatMul(*(_weight(g, factor) for factor in factors.values()))
    total = total if alpha == 1 else g.Mul(total, g.cast(alpha))
    return total if beta == 0 else g.Add(total, x if beta == 1 else g.Mul(x, g.cast(beta)))


def _einsum(g: Scope, equation: str, tensors: Sequence[Operand], **_: Any) -> Any:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    spans = {x.rank - len(term) + 3 for x, term in zip(tensors, terms.split(","), strict=True) if "..." in term}
    if len(spans) > 1 or (spans and arrow and "..." not in result):  # ONNX neither broadcasts nor sums an ellipsis
        return NotImplemented
    is_sum = any(axis not in result if arrow else terms.count(axis) > 1 for axis in terms if axis.isalpha())
    if is_sum and not g.dtype.is_floating_point:  # ONNX Runtime would add integers as float64
        return NotImplemented
    return g.Einsum(*(_weight(g, converted(g, x, g.dtype)) for x in tensors), equation=terms + arrow + result)


def _each(numbers: Any, rank: int) -> list[int]:
    numbers = list(numbers) if isinstance(numbers, list | tuple) else [numbers]
    if not all(isinstance(n, int) for n in numbers):
        raise Untranslatable("a window or a stride whose size is only known at run time")
    return numbers * (rank // len(numbers))


def _batched(g: Scope, x: Operand, rank: int, apply: Callable[[Any], Any]) -> Any:
    """PyTorch's layers take one sample without its batch axis too."""
    if not x.dtype.is_floating_point:
        raise Untranslatable("a convolution or a pool of integers")
    return apply(x) if x.rank == rank + 2 else g.Squeeze(apply(g.Unsqueeze(x, [0])), [0])


def _convolution(
    g: Scope, x: Operand, weight: Operand, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int, **keys: Any
) -> Any:
    rank, is_transposed = weight.rank - 2, keys.get("transposed", "output_padding" in keys)
    kernel, dilations = _each(weight.shape[2:], rank), _each(dilation, rank)
    spans = [gap * (taps - 1) * (padding == "same") for gap, taps in zip(dilations, kernel, strict=True)]
    pads = (
        [n // 2 for n in spans] + [n - n // 2 for n in spans] if isinstance(padding, str) else _each(padding, rank) * 2
    )
    attributes: dict[str, Any] = {
        "kernel_shape": kernel,
        "strides": _each(stride, rank),
        "pads": pads,
        "dilations": dilations,
    }
    if is_transposed and any(keys["output_padding"]):
        attributes["output_padding"] = extra = _each(keys["output_padding"], rank)
        if any(n >= step for n, step in zip(extra, attributes["strides"], strict=True)):
            raise Untranslatable("an `output_padding` as large as the stride")
    op_type, weights = "ConvTranspose" if is_transposed else "Conv", [_weight(g, w) for w in (weight, bias) if w]
    return _batched(g, x, rank, lambda batch: g.op(op_type, batch, *weights, group=groups, **attributes))


def _pool(
    op_type: str,
    rank: int,
    g: Scope,
    x: Operand,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    **keys: Any,
) -> Any:
    if keys.get("divisor_override"):
        raise Untranslatable("a pool with `divisor_override`")
    attributes: dict[str, Any] = {
        "kernel_shape": _each(kernel_size, rank),
        "strides": _each(stride or kernel_size, rank),
        "pads": _each(padding, rank) * 2,
        "ceil_mode": int(ceil_mode),
    }
    if op_type == "MaxPool":
        attributes["dilations"] = _each(keys["dilation"], rank)
    else:
        attributes["count_include_pad"] = int(keys["count_include_pad"])
    pooled = _batched(g, x, rank, lambda batch: g.op(op_type, batch, **attributes))
    if len(g.results) == 1:
        return pooled
    # The positions have a node of their own, which is dropped unless they are read. ONNX counts across the channels.
    places = _batched(g, x, rank, lambda batch: g.op(op_type, batch, outputs=2, **attributes)[1])
    return [pooled, g.Mod(places, g.size(product(x.shape[-rank:])))]


def _or_filled(g: Scope, x: Operand | None, shape: Any, number: float) -> Any:
    return _weight(g, x) if x else g.filled(tuple(shape), number)


def _layer_norm(g: Scope, x: Operand, normalized_shape: Any, weight: Any, bias: Any, eps: float, **_: Any) -> Any:
    scale = _or_filled(g, weight, normalized_shape, 1)
    return g.LayerNormalization(x, scale, _weight(g, bias), axis=-len(normalized_shape), epsilon=float(eps))


def _affine(g: Scope, value: Any, rank: int, weight: Operand | None, bias: Operand | None) -> Any:
    for op_type, each in (("Mul", weight), ("Add", bias)):
        value = g.op(op_type, value, g.reshaped(each, [each.shape[0], *[1] * (rank - 2)])) if each else value
    return value


def _batch_norm(g: Scope, x: Operand, weight: Any, bias: Any, eps: float, **keys: Any) -> Any:
    if keys.get("training") or keys.get("use_input_stats"):
        axes = [0] * ("training" in keys) + list(range(2, x.rank))
        if 0 not in axes:
            scales = _or_filled(g, weight, x.shape[1:2], 1), _or_filled(g, bias, x.shape[1:2], 0)
            return g.InstanceNormalization(x, *scales, epsilon=float(eps))
        centred = g.Sub(x, reduced(g, "ReduceMean", x, axes))
        spread = g.Sqrt(g.Add(reduced(g, "ReduceMean", g.Mul(centred, centred), axes), float(eps)))
        return _affine(g, g.Div(centred, spread), x.rank, weight, bias)
    scales = _or_filled(g, weight, x.shape[1:2], 1), _or_filled(g, bias, x.shape[1:2], 0)
    return g.BatchNormalization(x, *scales, keys["running_mean"], keys["running_var"], epsilon=float(eps))


def _group_norm(g: Scope, x: Operand, num_groups: int, weight: Any, bias: Any, eps: float, **_: Any) -> Any:
    ones, zeros = np.ones(num_groups, np.float32), np.zeros(num_groups, np.float32)
    normal = g.InstanceNormalization(g.Reshape(x, [0, num_groups, -1]), ones, zeros, epsilon=float(eps))
    return _affine(g, g.reshaped(normal, x.shape), x.rank, weight, bias)


def _attention(
    g: Scope, query: Operand, key: Operand, value: Operand, attn_mask: Any, is_causal: bool, scale: Any, **keys: Any
) -> Any:
    if keys["dropout_p"] or keys.get("enable_gqa"):
        return NotImplemented
    factor = g.Reciprocal(g.Sqrt(g.cast(query.shape[-1]))) if scale is None else g.cast(scale)
    scores = g.MatMul(g.Mul(query, factor), swapped(g, key, -1, -2))
    if is_causal:
        rows, columns = (g.Range(0, g.size(x.shape[-2]), 1) for x in (query, key))
        scores = g.Where(g.GreaterOrEqual(g.Unsqueeze(rows, [1]), columns), scores, -math.inf)
    if not attn_mask:
        return g.MatMul(g.Softmax(scores, axis=-1), value)
    scores = g.Where(attn_mask, scores, -math.inf) if attn_mask.dtype == torch.bool else g.Add(scores, attn_mask)
    return g.MatMul(safe_softmax(g, scores, -1), value)


def _linear_upsample(g: Scope, x: Operand, output_size: Any, align_corners: bool, **keys: Any) -> Any:
    if not x.dtype.is_floating_point:
        raise Untranslatable("a linear interpolation of integers")
    coordinates = "align_corners" if align_corners else "half_pixel"
    narrow = g.cast(x, torch.float32)  # ONNX Runtime resizes no float64
    resized = partial(g.Resize, narrow, None, mode="linear", coordinate_transformation_mode=coordinates)
    if output_size is not None:
        return typed(g, resized(None, g.sizes(g.shape)), torch.float32)
    # PyTorch copies an axis that keeps its size.
    axes = zip(x.shape, g.shape, [1, 1, *keys["scale_factors"]], strict=True)
    scales = np.array([1 if old == new else scale for old, new, scale in axes], np.float32)
    return typed(g, resized(scales, None), torch.float32)


def _nearest_upsample(g: Scope, x: Operand, **keys: Any) -> Any:
    """PyTorch multiplies each position by a float32 step. `Resize` divides, and so picks other frames at some sizes."""
    factors = [exact_quotient(new, old) for old, new in zip(x.shape, g.shape, strict=True)]
    scales = keys.get("scale_factors") or [None] * (x.rank - 2)
    # Only the kernels for images ignore a scale that comes to the same size or to twice that.
    ignored = (1, 2) if x.rank > 3 else ()
    pairs = zip(factors[2:], scales, strict=True)
    is_whole = all(isinstance(n, int) and (scale in (None, n) or n in ignored) for n, scale in pairs)
    if is_whole and x.dtype != torch.float64:
        attributes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return g.Resize(x, None, np.array(factors, np.float32), **attributes)
    result = x.value
    for axis, scale in enumerate(scales, 2):
        old, new = x.shape[axis], g.shape[axis]
        step = np.float32(1 / scale) if scale else g.Div(g.cast(old, torch.float32), g.cast(new, torch.float32))
        positions = g.Mul(g.Cast(g.Range(0, g.size(new), 1), to=ir.DataType.FLOAT), step)
        result = g.Gather(result, g.Min(g.Cast(positions, to=ir.DataType.INT64), g.size(old - 1)), axis=axis)
    return result


def _recurrence(g: Scope, kind: Recurrence, *operands: Operand, in_loop: bool) -> Sequence[Any]:
    count, states = len(kind.weight_names), 1 + (kind.mode == "LSTM")
    weights, (x, *rest) = dict(zip(kind.weight_names, operands, strict=False)), operands[count:]
    if not all(weight.fold for weight in weights.values()):
        raise Untranslatable("a recurrent layer whose weights depend on the inputs")
    # A loop's first iteration has to look like the others.
    firsts = [None if state.is_zero and not in_loop else state.value for state in rest[:states]]
    arrays = {name: as_array(weight.fold()) for name, weight in weights.items() if weight.fold}
    g.prefix = g.prefix or f"{kind.mode.partition('_')[0].lower()}/"
    lengths = rest[states].value if rest[states:] else None
    return write_recurrence(g, kind, arrays, x.value, lengths, [*firsts, None][:2])


def _operator(g: Scope, event: Operator, *operands: Operand, in_loop: bool) -> Any:
    return g.op(event.op_type, *operands, **event.attributes)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot", "vdot"], widened(_matmul)),
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], widened(_add_product)),
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    **{f"{name}{rank}d": _convolution for name in ("conv", "conv_transpose") for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": partial(_pool, "AveragePool", rank) for rank in (1, 2, 3)},
    **{f"max_pool{rank}d{end}": partial(_pool, "MaxPool", rank) for rank in (1, 2, 3) for end in ("", "_with_indices")},
    **{f"upsample_nearest{rank}d": _nearest_upsample for rank in (1, 2, 3)},
    **{f"upsample_{name}": _linear_upsample for name in ("linear1d", "bilinear2d", "trilinear3d")},
    **dict.fromkeys(["batch_norm", "instance_norm"], _batch_norm),
    "einsum": widened(_einsum),
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "linear": widened(_linear),
    "scaled_dot_product_attention": _attention,
}
EVENTS: dict[str, Rule] = {"Operator": _operator, "Recurrence": _recurrence}
