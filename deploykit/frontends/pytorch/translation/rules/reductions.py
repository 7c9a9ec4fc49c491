"""Sums, extremes and norms over axes, and their running forms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deploykit.frontends.pytorch.translation.rules import elementwise
from deploykit.frontends.pytorch.translation.scope import Operand, Scope
from deploykit.symbolic import dims

# exp() of this is lost beside exp(0), and sums of a few such terms stay finite.
_NEGLIGIBLE = -1e30


def axes_of(x: Operand, dim: Any) -> list[int]:
    named = [] if dim is None or not x.rank else [int(axis) % x.rank for axis in np.atleast_1d(dim)]
    return named or list(range(x.rank))


def reduced(g: Scope, op_type: str, value: Any, axes: list[int], keepdim: bool = True) -> Any:
    if not axes:
        return value
    if op_type == "ReduceSum":
        return g.ReduceSum(value, axes, keepdims=int(keepdim))
    return g.op(op_type, value, axes=axes, keepdims=int(keepdim))


def _reduction(op_type: str) -> Callable[..., Any]:
    def rule(g: Scope, x: Operand, dim: Any = None, keepdim: bool = False, dims: Any = None, **_: Any) -> Any:
        axes = axes_of(x, dim if dims is None else dims)
        if g.dtype not in (torch.bool, torch.uint8):
            return reduced(g, op_type, g.cast(x), axes, keepdim)
        flags = g.cast(Operand(g.cast(x, torch.bool), x.shape, torch.bool), torch.int32)
        return g.cast(Operand(reduced(g, op_type, flags, axes, keepdim), g.shape, torch.int32))

    return rule


def _position(op_type: str) -> Callable[..., Any]:
    def rule(g: Scope, x: Operand, dim: int | None = None, keepdim: bool = False, **_: Any) -> Any:
        value = g.cast(x, torch.int32) if x.dtype == torch.bool else x
        if dim is None:
            return g.reshaped(g.op(op_type, g.Reshape(value, [-1])), g.shape)
        return g.op(op_type, value, axis=dim % x.rank, keepdims=int(keepdim))

    return rule


def _extreme(kind: str) -> Callable[..., Any]:
    def rule(g: Scope, x: Operand, other: Any = None, **keys: Any) -> Any:
        if other is not None:
            return elementwise.RULES[f"{kind.lower()}imum"](g, x, other)
        values = _reduction(f"Reduce{kind}")(g, x, **keys)
        return [values, _position(f"Arg{kind}")(g, x, **keys)] if "dim" in keys else values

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
    axes, correction = axes_of(x, dim), int(unbiased) if correction is None else correction
    centred = g.Sub(x, reduced(g, "ReduceMean", x, axes))
    variance = reduced(g, "ReduceMean", g.Mul(centred, centred), axes, keepdim)
    if correction:
        count = g.cast(dims.product(x.shape[axis] for axis in axes))
        variance = g.Mul(variance, g.Div(count, g.Sub(count, g.cast(correction))))
    return [variance, reduced(g, "ReduceMean", x, axes, keepdim)]


def _norm(g: Scope, x: Operand, dim: Any = None, keepdim: bool = False, **keys: Any) -> Any:
    order, axes = keys.get("ord", keys.get("p")), axes_of(x, dim)
    if order in (None, "fro", 1, 2):
        return reduced(g, "ReduceL1" if order == 1 else "ReduceL2", x, axes, keepdim)
    if math.isinf(order):
        return reduced(g, "ReduceMax" if order > 0 else "ReduceMin", g.Abs(x), axes, keepdim)
    if order == 0:
        return NotImplemented
    return g.Pow(reduced(g, "ReduceSum", g.Pow(g.Abs(x), float(order)), axes, keepdim), 1 / order)


def _running(g: Scope, x: Any, dim: int, first: float, step: Callable[[Scope, Any, Any], Any]) -> Any:
    """A Scan, since ONNX has no such operator."""
    axis, body = dim % len(g.shape), g.subgraph("running")
    total, row = (body.input(name, g.cast(0).dtype) for name in ("total", "row"))
    total = step(body, total, row)
    start = g.filled((*g.shape[:axis], *g.shape[axis + 1 :]), first)
    layout = {"num_scan_inputs": 1, "scan_input_axes": [axis], "scan_output_axes": [axis]}
    return g.Scan(start, g.cast(x), body=body.finish(total, total), outputs=2, **layout)[1]


def _logaddexp(g: Scope, a: Any, b: Any) -> Any:
    return g.Add(g.Max(a, b), g.Softplus(g.Neg(g.Abs(g.Sub(a, b)))))


def _running_extreme(op_type: str, first: float) -> Callable[..., Any]:
    """Without the positions."""

    def rule(g: Scope, x: Operand, dim: int) -> Any:
        start = first if x.dtype.is_floating_point else int(math.copysign(torch.iinfo(x.dtype).max // 2, first))
        return _running(g, x, dim, start, lambda body, a, b: body.op(op_type, a, b))

    return rule


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["amax", "any"], _reduction("ReduceMax")),
    **dict.fromkeys(["amin", "all"], _reduction("ReduceMin")),
    **dict.fromkeys(["norm", "linalg_vector_norm", "frobenius_norm"], _norm),
    **dict.fromkeys(["softmax", "_softmax", "_safe_softmax"], lambda g, x, dim, **_: g.Softmax(g.cast(x), axis=dim)),
    **dict.fromkeys(["log_softmax", "_log_softmax"], lambda g, x, dim, **_: g.LogSoftmax(g.cast(x), axis=dim)),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cummax": _running_extreme("Max", -math.inf),
    "cummin": _running_extreme("Min", math.inf),
    "cumprod": lambda g, x, dim, **_: _running(g, x, dim, 1, lambda body, a, b: body.Mul(a, b)),
    "cumsum": lambda g, x, dim, **_: g.CumSum(g.cast(x), dim),
    "logcumsumexp": lambda g, x, dim: _running(g, x, dim, _NEGLIGIBLE, _logaddexp),
    "logsumexp": _reduction("ReduceLogSumExp"),
    "max": _extreme("Max"),
    "mean": _reduction("ReduceMean"),
    "min": _extreme("Min"),
    "prod": _reduction("ReduceProd"),
    "std": lambda g, x, **keys: g.Sqrt(_moments(g, x, **keys)[0]),
    "std_mean": lambda g, x, **keys: [g.Sqrt(_moments(g, x, **keys)[0]), _moments(g, x, **keys)[1]],
    "sum": _reduction("ReduceSum"),
    "var": lambda g, x, **keys: _moments(g, x, **keys)[0],
    "var_mean": _moments,
}
