"""Python's floats and conditions that are only known at run time, from the formulas that PyTorch keeps of them."""

from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.frontends.pytorch.capture.tracing.logic import kind
from deploykit.frontends.pytorch.translation.scope import Scope, Untranslatable

_COMPARISONS = {
    "Equality": "Equal",
    "GreaterThan": "GreaterOrEqual",
    "StrictGreaterThan": "Greater",
    "LessThan": "LessOrEqual",
    "StrictLessThan": "Less",
}
_ROUNDINGS = {"FloorToInt": "Floor", "CeilToInt": "Ceil", "RoundToInt": "Round", "TruncToInt": "Identity"}
_ARITHMETIC = {
    **{name: name for name in ("Add", "Mul", "Max", "Min")},
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], "Div"),
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], "Pow"),
}
_FUNCTIONS = {"Abs": "Abs", "OpaqueUnaryFn_sqrt": "Sqrt", "ToFloat": "Identity", "floor": "Floor", "ceiling": "Ceil"}


def evaluated(g: Scope, formula: Any, dtype: Any) -> ir.Value:
    """A scalar of that numpy type."""
    if isinstance(formula, int | float):
        return g.constant(np.array(formula).astype(dtype))
    name, parts = kind(formula), formula.args

    def cast(value: ir.Value, has: Any) -> ir.Value:
        return value if np.dtype(has) == np.dtype(dtype) else g.Cast(value, to=ir.DataType.from_numpy(np.dtype(dtype)))

    if formula in g.scalars:
        return cast(g.scalars[formula], g.scalars[formula].dtype.numpy())
    if formula.is_Integer:
        return evaluated(g, int(formula), dtype)
    if formula.is_Number or name in ("BooleanTrue", "BooleanFalse"):
        return g.constant(np.array(float(formula) if formula.is_Number else bool(formula)).astype(dtype))
    if formula.is_Relational or name in ("And", "Or", "Not"):
        return cast(_condition(g, formula), np.bool_)
    if name == "Piecewise":
        (then, condition), (otherwise, _) = parts
        return g.Where(evaluated(g, condition, np.bool_), evaluated(g, then, dtype), evaluated(g, otherwise, dtype))
    size: Any = g.formulas.of_expression(formula) if formula.is_integer else None
    if formula.is_integer and g.formulas.expressions.get(size) != formula:
        return cast(g.size(size), np.int64)
    if formula.is_Symbol:
        if size not in g.vectors and size not in g.scalars:
            raise Untranslatable("a number that was read in another branch or loop")
        return cast(g.size(size), np.int64)
    floats = np.float32 if dtype == np.float32 and _is_plain(g, formula) else np.float64
    operands = [evaluated(g, part, floats) for part in parts]
    if _ARITHMETIC.get(name) == "Div" and parts[0].is_Number and float(parts[0]) == 1:
        return cast(g.Reciprocal(operands[1]), floats)  # ONNX Runtime would make `y / x` of `1 / x * y`
    if name in _ARITHMETIC:
        return cast(reduce(getattr(g, _ARITHMETIC[name]), operands), floats)
    if name in _ROUNDINGS | _FUNCTIONS:
        value = g.op((_ROUNDINGS | _FUNCTIONS)[name], operands[0])
        return cast(g.Cast(value, to=ir.DataType.INT64), np.int64) if name in _ROUNDINGS else cast(value, floats)
    raise Untranslatable(f"{name} of a Python number")


def _is_plain(g: Scope, formula: Any) -> bool:
    """Whether float32 will do, as it does for `1 / length`. That spares a microcontroller its software doubles."""
    is_short = all(float(np.float32(n)) == float(n) for n in formula.atoms() if n.is_Number)
    return is_short and kind(formula) not in _ROUNDINGS and not formula.free_symbols & g.formulas.data


def _condition(g: Scope, formula: Any) -> ir.Value:
    name, parts = kind(formula), formula.args
    if name in ("And", "Or"):
        return reduce(getattr(g, name), [evaluated(g, part, np.bool_) for part in parts])
    if name in ("Not", "Unequality"):
        return g.Not(evaluated(g, parts[0] if name == "Not" else formula.negated, np.bool_))
    common = np.int64 if all(part.is_integer for part in parts) else np.float64
    return g.op(_COMPARISONS[name], *(evaluated(g, part, common) for part in parts))
