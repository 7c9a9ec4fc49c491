"""Sums, extremes and norms over axes, and their running forms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from deploykit.frontends.pytorch.translation.rules import elementwise
from deploykit.frontends.pytorch.translation.rules.adapters import (
    BOOL,
    INT,
    Rule,
    along_axis,
    comparable,
    converted,
    typed,
    widened,
)
from deploykit.frontends.pytorch.translation.scope import Operand, Scope
from deploykit.symbolic import dims
from deploykit.symbolic.sizes import symbols


def axes_of(x: Operand, dim: Any) -> list[int]:
    named = [] if dim is None or not x.rank else [int(axis) % x.rank for axis in np.atleast_1d(dim)]
    return named or list(range(x.rank))


def reduced(g: Scope, op_type: str, value: Any, axes: list[int], keepdim: bool = True) -> Any:
    if not axes:
        return value
    if op_type == "ReduceSum":
        return g.ReduceSum(value, axes, keepdims=int(keepdim))
    return g.op(op_type, value, axes=axes, keepdims=int(keepdim))


def positions_along(g: Scope, x: Operand, axis: int) -> Any:
    """0, 1, 2 and so on, shaped to broadcast along that axis."""
    counts, after = g.Range(0, g.size(x.shape[axis]), 1), list(range(1, x.rank - axis % x.rank))
    return g.Unsqueeze(counts, after) if after else counts


def _reduction(op_type: str, of_nothing: float | None = None) -> Rule:
    def rule(g: Scope, x: Operand, dim: Any = None, keepdim: bool = False, dims: Any = None, **_: Any) -> Any:
        if 0 in x.shape and of_nothing is not None:
            return g.filled(g.shape, of_nothing)
        axes = axes_of(x, dim if dims is None else dims)
        if op_type == "ReduceMean":
            return _mean(g, g.cast(x), x, axes, keepdim)
        return reduced(g, op_type, g.cast(x), axes, keepdim)

    return rule


def _mean(g: Scope, value: Any, like: Operand, axes: list[int], keepdim: bool = True) -> Any:
    """That of a window or a selection that is empty is NaN, where ONNX Runtime gives 0."""
    count = dims.product(like.shape[axis] for axis in axes)
    if dims.low(count) > 0 or all(symbol.low > 0 for symbol in symbols(count)):
        return reduced(g, "ReduceMean", value, axes, keepdim)
    return g.Div(reduced(g, "ReduceSum", value, axes, keepdim), g.cast(count))


def _quantifier(op_type: str, g: Scope, x: Operand, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    flags, axes = comparable(g, converted(g, x, BOOL)), [] if dim == [] else axes_of(x, dim)
    return typed(g, g.Greater(reduced(g, op_type, flags, axes, keepdim), np.int32(0)), BOOL)


def _position(op_type: str, g: Scope, x: Operand, dim: int | None = None, keepdim: bool = False, **_: Any) -> Any:
    keys = comparable(g, x)
    if dim is None:
        return g.reshaped(g.op(op_type, g.Reshape(keys, [-1])), g.shape)
    return g.op(op_type, keys, axis=dim % x.rank, keepdims=int(keepdim))


def _extreme(kind: str) -> Rule:
    def of_one(g: Scope, x: Operand, **keys: Any) -> Any:
        values = _reduction(f"Reduce{kind}")(g, x, **keys)
        return [values, _position(f"Arg{kind}", g, x, **keys)] if "dim" in keys else values

    def rule(g: Scope, x: Operand, **keys: Any) -> Any:
        chosen = elementwise.RULES[f"{kind.lower()}imum"] if "other" in keys else along_axis(widened(of_one))
        return chosen(g, x, **keys)

    return rule


def _moments(
    g: Scope,
    x: Operand,
    dim: Any = None,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: Any = None,
    **_: Any,
) -> list[Any]:
    """The variance and the mean."""
    if 0 in x.shape:
        return [g.filled(g.shape, math.nan)] * 2
    axes, correction = axes_of(x, dim), int(unbiased) if correction is None else correction
    centred = g.Sub(x, reduced(g, "ReduceMean", x, axes))
    variance = _mean(g, g.Mul(centred, centred), x, axes, keepdim)
    if correction:
        count = g.cast(dims.product(x.shape[axis] for axis in axes))
        freedom = g.Sub(count, g.cast(correction))
        variance = g.Mul(variance, g.Div(count, freedom if correction <= 1 else g.Relu(freedom)))
    return [variance, _mean(g, x, x, axes, keepdim)]


def _norm(g: Scope, x: Operand, dim: Any = None, keepdim: bool = False, **keys: Any) -> Any:
    order, axes, x = keys.get("ord", keys.get("p")), axes_of(x, dim), converted(g, x, g.dtype)
    if order in (None, "fro", 1, 2):
        return reduced(g, "ReduceL1" if order == 1 else "ReduceL2", x, axes, keepdim)
    if math.isinf(order):
        return reduced(g, "ReduceMax" if order > 0 else "ReduceMin", g.Abs(x), axes, keepdim)
    if order == 0:
        return reduced(g, "ReduceSum", g.cast(converted(g, x, BOOL)), axes, keepdim)
    return g.Pow(reduced(g, "ReduceSum", g.Pow(g.Abs(x), float(order)), axes, keepdim), 1 / order)


def _running(g: Scope, rows: Any, dim: int, first: Any, step: Callable[[Scope, Any, Any], Any]) -> Any:
    """A Scan from the constant `first`, since ONNX has no such operator."""
    axis, body = dim % len(g.shape), g.subgraph("running")
    total, row = (body.input(name, first.dtype) for name in ("total", "row"))
    total = step(body, total, row)
    start = g.Expand(first, g.sizes(shape)) if (shape := (*g.shape[:axis], *g.shape[axis + 1 :])) else first
    layout = {"num_scan_inputs": 1, "scan_input_axes": [axis], "scan_output_axes": [axis]}
    return g.Scan(start, g.value(rows), body=body.finish(total, total), outputs=2, **layout)[1]


def _running_extreme(op_type: str, g: Scope, x: Operand, dim: int) -> Any:
    """With the last position at which each was reached."""
    is_float = g.dtype.is_floating_point
    lowest, highest = (-math.inf, math.inf) if is_float else (torch.iinfo(g.dtype).min, torch.iinfo(g.dtype).max)
    first = g.cast(lowest if op_type == "Max" else highest)
    values = _running(g, g.cast(x), dim, first, lambda body, a, b: body.op(op_type, a, b))
    is_reached = g.Or(g.Equal(x, values), g.IsNaN(x)) if is_float else g.Equal(g.cast(x), values)
    reached = g.Where(is_reached, positions_along(g, x, dim), 0)
    return [values, _running(g, reached, dim, g.constant(0), lambda body, a, b: body.Max(a, b))]


def _count_nonzero(g: Scope, x: Operand, dim: Any = None) -> Any:
    return reduced(g, "ReduceSum", g.cast(converted(g, x, BOOL), INT), axes_of(x, dim), keepdim=False)


def _softmax(op_type: str) -> Rule:
    return lambda g, x, dim, **_: g.op(op_type, g.cast(x), axis=dim)


def safe_softmax(g: Scope, scores: Any, dim: int, **_: Any) -> Any:
    """A row that is all masked gives zeros."""
    is_masked = g.IsInf(g.ReduceMax(scores, axes=[dim]), detect_positive=0)
    return g.Where(is_masked, 0.0, g.Softmax(scores, axis=dim))


_ALONG_AXES: dict[str, Rule] = {
    **dict.fromkeys(["norm", "linalg_vector_norm", "frobenius_norm"], _norm),
    **dict.fromkeys(["softmax", "_softmax"], _softmax("Softmax")),
    **dict.fromkeys(["log_softmax", "_log_softmax"], _softmax("LogSoftmax")),
    "_safe_softmax": lambda g, x, dim, **_: safe_softmax(g, g.cast(x), dim),
    "all": partial(_quantifier, "ReduceMin"),
    "amax": widened(_reduction("ReduceMax")),
    "amin": widened(_reduction("ReduceMin")),
    "any": partial(_quantifier, "ReduceMax"),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "count_nonzero": _count_nonzero,
    "cummax": widened(partial(_running_extreme, "Max")),
    "cummin": widened(partial(_running_extreme, "Min")),
    "cumprod": widened(
        lambda g, x, dim, **_: _running(g, g.cast(x), dim, g.cast(1), lambda body, a, b: body.Mul(a, b)), promotes=True
    ),
    "cumsum": widened(lambda g, x, dim, **_: g.CumSum(g.cast(x), dim), promotes=True),
    "logcumsumexp": lambda g, x, dim: _running(g, x, dim, g.cast(-math.inf), elementwise.logaddexp),
    "logsumexp": _reduction("ReduceLogSumExp", -math.inf),
    "mean": _reduction("ReduceMean", math.nan),
    "prod": widened(_reduction("ReduceProd", 1), promotes=True),
    "std": lambda g, x, **keys: g.Sqrt(_moments(g, x, **keys)[0]),
    "std_mean": lambda g, x, **keys: [g.Sqrt(_moments(g, x, **keys)[0]), _moments(g, x, **keys)[1]],
    "sum": widened(_reduction("ReduceSum", 0), promotes=True),
    "var": lambda g, x, **keys: _moments(g, x, **keys)[0],
    "var_mean": _moments,
}
RULES: dict[str, Rule] = {
    **{name: along_axis(rule) for name, rule in _ALONG_AXES.items()},
    "max": _extreme("Max"),
    "min": _extreme("Min"),
}
