"""Comparisons, choices, and operators on truth values and bits."""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from deploykit.frontends.pytorch.translation.rules.adapters import (
    BOOL,
    INT,
    Rule,
    comparable,
    typed,
    widened,
)
from deploykit.frontends.pytorch.translation.scope import Operand, Scope
from deploykit.graph.build import constant_of
from deploykit.symbolic.sizes import symbols


def alike(g: Scope, x: Any, y: Any) -> list[Operand]:
    """Two tensors or numbers in the type that PyTorch compares them in."""

    def example(each: Any) -> Any:
        if isinstance(each, Operand):
            return torch.empty([0] * each.rank, dtype=each.dtype)
        return each if isinstance(each, bool | float) else 0

    dtype = torch.result_type(example(x), example(y))
    return [comparable(g, Operand(g.cast(each, dtype), getattr(each, "shape", ()), dtype)) for each in (x, y)]


def _comparison(op_type: str, g: Scope, x: Any, other: Any, **_: Any) -> Any:
    return typed(g, g.op(op_type, *alike(g, x, other)), BOOL)


def _logical(op_type: str, g: Scope, x: Any, other: Any = None, **_: Any) -> Any:
    return typed(g, g.op(op_type, *(g.cast(each, BOOL) for each in (x, other) if each is not None)), BOOL)


def _test(op_type: str, g: Scope, x: Operand, **attributes: Any) -> Any:
    if not x.dtype.is_floating_point:
        return g.filled(g.shape, False)
    return g.op(op_type, x, **attributes)


def has_sign_bit(g: Scope, x: Operand) -> Any:
    zero = g.cast(0, x.dtype)
    if not x.dtype.is_floating_point or _has_zero_added(x.value):
        return g.Less(x, zero)
    return g.Less(g.Add(x, g.Reciprocal(x)), zero)  # that of -0 is minus infinity


def _has_zero_added(x: ir.Value) -> bool:
    """`x + 0.0` is how people get rid of -0, and every simplifier would drop that sum."""
    terms = map(constant_of, node.inputs) if (node := x.producer()) and node.op_type == "Add" else ()
    return any(term is not None and not term.any() and not np.signbit(term).any() for term in terms)


def _choice(g: Scope, condition: Any, self: Any = None, other: Any = None, **_: Any) -> Any:
    return g.Where(g.cast(condition, BOOL), g.cast(self), g.cast(other))


def _choice_of_bools(g: Scope, condition: Any, self: Any = None, other: Any = None, **_: Any) -> Any:
    chosen = g.cast(condition, BOOL)
    return g.Or(g.And(chosen, g.cast(self)), g.And(g.Not(chosen), g.cast(other)))


def where(g: Scope, condition: Any, self: Any = None, other: Any = None, **_: Any) -> Any:
    if self is None:
        return NotImplemented
    return widened(_choice, _choice_of_bools)(g, condition, self=self, other=other)


def _fill_diagonal(g: Scope, x: Operand, fill_value: Any, wrap: bool) -> Any:
    """PyTorch asks which side is the longer, and its answer would bind a dynamic one."""
    if x.rank != 2 or wrap or symbols(*x.shape):
        return NotImplemented
    rows, columns = (g.Range(0, g.size(size), 1) for size in x.shape)
    return where(g, Operand(g.Equal(g.Unsqueeze(rows, [1]), columns), x.shape, BOOL), fill_value, x)


# The exported opset has no operators on bits, so these are arithmetic.


def floor_quotient(g: Scope, a: Any, b: Any) -> Any:
    """Of integers. ONNX rounds towards zero."""
    whole = g.Div(a, b)
    is_rounded_up = g.Not(g.Equal(g.Sub(a, g.Mul(whole, b)), g.Mod(a, b)))
    return g.Sub(whole, typed(g, is_rounded_up, BOOL))


def _low_bits(g: Scope, x: Any, count: int) -> Any:
    """The number that the lowest bits make. All of them, with the sign's, make `x` itself."""
    if count >= torch.iinfo(g.dtype).bits:
        return x
    if count == torch.iinfo(g.dtype).bits - 1:
        return g.Where(g.Less(x, g.cast(0)), g.Sub(x, g.cast(torch.iinfo(g.dtype).min)), x)
    return g.Mod(x, g.cast(1 << count))


def _masked(g: Scope, x: Any, mask: int) -> Any:
    """Each run of ones in the mask is a difference of two remainders."""
    bits = [mask >> place & 1 for place in range(torch.iinfo(g.dtype).bits)]
    edges = np.flatnonzero(np.diff(bits, prepend=0, append=0)).tolist()
    total = None if edges else g.Mul(x, g.cast(0))
    for low, high in zip(edges[::2], edges[1::2], strict=True):
        run = g.Sub(_low_bits(g, x, high), _low_bits(g, x, low)) if low else _low_bits(g, x, high)
        total = run if total is None else g.Add(total, run)
    return total


def _common_bits(g: Scope, x: Any, other: Any) -> Any:
    if isinstance(x, int) or isinstance(other, int):
        return _masked(g, g.cast(other), x) if isinstance(x, int) else _masked(g, g.cast(x), other)
    limits, total = torch.iinfo(g.dtype), None
    a, b = (_low_bits(g, g.cast(each), limits.bits - 1) for each in (x, other))
    # Four bits at a time, from a table.
    table, base = typed(g, np.bitwise_and(*np.indices((16, 16))).ravel(), INT), g.cast(16)
    for place in range(0, limits.bits, 4):
        high, low = (g.Mod(g.Div(each, g.cast(1 << place)), base) for each in (a, b))
        digit = g.Mul(g.Gather(table, g.Add(g.Mul(high, base), low)), g.cast(1 << place))
        total = digit if total is None else g.Add(total, digit)
    is_negative = g.And(*(g.Less(g.cast(each), g.cast(0)) for each in (x, other)))
    return g.Where(is_negative, g.Add(total, g.cast(limits.min)), total)


def _bitwise(op_type: str, g: Scope, x: Any, other: Any = None, **_: Any) -> Any:
    if op_type == "Not":
        return g.Sub(g.cast(-1), g.cast(x))
    both = _common_bits(g, x, other)
    if op_type == "And":
        return both
    return g.Add(g.Sub(g.cast(x), both), g.cast(other) if op_type == "Or" else g.Sub(g.cast(other), both))


def _shift(is_left: bool, g: Scope, x: Any, other: Any, **_: Any) -> Any:
    """A count that is negative or too large shifts every bit out."""
    bits = torch.iinfo(g.dtype).bits
    powers = np.array([*(1 << place for place in range(bits - 1)), -(1 << bits - 1), 0])
    if isinstance(other, int):
        factor = g.cast(int(powers[other if 0 <= other < bits else bits]))
    else:
        count, most = g.cast(other), g.cast(bits)
        is_outside = g.Or(g.Less(count, g.cast(0)), g.Greater(count, most))
        factor = g.Gather(typed(g, powers, INT), g.Where(is_outside, most, count))
    if is_left:
        return g.Mul(g.cast(x), factor)
    keeps_bits, signs = g.Greater(factor, g.cast(0)), g.Neg(typed(g, g.Less(g.cast(x), g.cast(0)), BOOL))
    return g.Where(keeps_bits, floor_quotient(g, g.cast(x), g.Where(keeps_bits, factor, g.cast(1))), signs)


_COMPARISONS = {
    "Equal": ["eq"],
    "Less": ["lt", "less"],
    "LessOrEqual": ["le", "less_equal"],
    "Greater": ["gt", "greater"],
    "GreaterOrEqual": ["ge", "greater_equal"],
}
_CONNECTIVES = ("And", "Or", "Xor", "Not")
RULES: dict[str, Rule] = {
    **{name: partial(_comparison, op_type) for op_type, names in _COMPARISONS.items() for name in names},
    **{f"logical_{op_type.lower()}": partial(_logical, op_type) for op_type in _CONNECTIVES},
    **{
        prefix + op_type.lower(): widened(partial(_bitwise, op_type), partial(_logical, op_type), promotes=True)
        for op_type in _CONNECTIVES
        for prefix in ("", "bitwise_")
    },
    **dict.fromkeys(["lshift", "bitwise_left_shift"], widened(partial(_shift, True), promotes=True)),
    **dict.fromkeys(["rshift", "bitwise_right_shift"], widened(partial(_shift, False), promotes=True)),
    **dict.fromkeys(["ne", "not_equal"], lambda g, x, other, **_: typed(g, g.Not(g.Equal(*alike(g, x, other))), BOOL)),
    "fill_diagonal": _fill_diagonal,
    "isfinite": lambda g, x: g.Not(g.Or(_test("IsNaN", g, x), _test("IsInf", g, x))),
    "isinf": partial(_test, "IsInf"),
    "isnan": partial(_test, "IsNaN"),
    "masked_fill": lambda g, x, mask, value: where(g, mask, value, x),
    "signbit": lambda g, x, **_: has_sign_bit(g, comparable(g, x)),
    "where": where,
}
