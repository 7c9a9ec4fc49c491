"""Play through Python's float arithmetic, so that a list which a timer empties has a bound."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from deploykit.frontends.pytorch.capture.tracing.logic import kind

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *parts: sum(parts),
    "Mul": lambda *parts: math.prod(parts),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Not": operator.not_,
    "Abs": abs,
    "Max": max,
    "Min": min,
    "ToFloat": float,
    "TruncToInt": int,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], operator.truediv),
}


class Computed(NamedTuple):
    """How a symbol was made. Each operand is a number, or one of PyTorch's expressions."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def free_symbols(self) -> set[Any]:
        return {symbol for each in self.operands for symbol in getattr(each, "free_symbols", ())}

    def value(self, of_symbol: Callable[[Any], Any]) -> Any:
        """None if the data decides it."""
        if self.function is chosen:
            condition, then, otherwise = self.operands
            holds = _evaluated(condition, of_symbol)
            return None if holds is None else _evaluated(then if holds else otherwise, of_symbol)
        values = [_evaluated(each, of_symbol) for each in self.operands]
        try:
            return None if None in values else self.function(*values)
        except (ArithmeticError, ValueError):
            return None


def chosen(condition: Any, then: Any, otherwise: Any) -> Any:
    return then if condition else otherwise


def computed(function: Callable[..., Any], *numbers: Any) -> Computed:
    return Computed(function, tuple(x.node.expr if hasattr(x, "node") else x for x in numbers))


def unchanged(number: Any) -> Any:
    return number


def _evaluated(formula: Any, of_symbol: Callable[[Any], Any]) -> Any:
    if isinstance(formula, int | float):
        return formula
    if not formula.free_symbols:
        return float(formula) if formula.is_Number else bool(formula)
    if formula.is_Symbol:
        return of_symbol(formula)
    function = _OPERATIONS.get(kind(formula))
    return function and Computed(function, formula.args).value(of_symbol)
