"""PyTorch's symbolic numbers as deploykit's `Dim`s, and back. A condition is a Dim of 0 or 1."""

import math
from fractions import Fraction
from functools import reduce
from typing import Any

import torch

from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim, Least, Quotient, Symbol
from deploykit.symbolic.sizes import exact_quotient, symbols

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TO_WHOLE = ("FloorToInt", "CeilToInt", "TruncToInt")
# The factor of each comparison's `left - right`, and the least value that the product then has.
_INEQUALITIES = {"GreaterThan": (1, 0), "StrictGreaterThan": (1, 1), "LessThan": (-1, 0), "StrictLessThan": (-1, 1)}


def kind(expression: Any) -> str:
    """PyTorch's numbers hold sympy expressions, whose classes it keeps private."""
    return type(expression).__name__


class Sizes:
    def __init__(self) -> None:
        # A symbol stands for one of PyTorch's, or for an expression that is no integer arithmetic.
        self.expressions: dict[Symbol, Any] = {}
        self.assumed: list[Dim] = []  # each is at least 0 where the code now runs
        self.free: frozenset[Any] = frozenset()  # all of PyTorch's symbols so far
        self._symbols: dict[Any, Symbol] = {}
        self._numbers: dict[Dim, torch.SymInt] = {}

    def declare(self, number: torch.SymInt, least: int, most: Dim = UNBOUNDED) -> Dim:
        """Give bounds to a number that has just been made."""
        self._symbol(number.node.expr, least, most)
        return self.dim(number)

    def is_any_pinned(self) -> bool:
        return any(not x.node.expr.free_symbols for dim, x in self._numbers.items() if isinstance(dim, Symbol))

    def declare_new(self, shape: Any) -> None:
        """An operator such as `nonzero` makes sizes of its own."""
        for size in shape:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in self._symbols:
                self.declare(size, 0)

    def dim(self, number: Any) -> Dim:
        if not isinstance(number, SYMBOLIC):
            return int(number)
        self.free |= number.node.expr.free_symbols
        if isinstance(number, torch.SymFloat):
            return self._symbol(number.node.expr, -UNBOUNDED, UNBOUNDED)
        dim = self.of_expression(number.node.expr)
        if isinstance(number, torch.SymInt):
            self._numbers.setdefault(dim, number)
        return dim

    def shape(self, tensor: torch.Tensor) -> tuple[Dim, ...]:
        return tuple(map(self.dim, tensor.shape))

    def number(self, dim: Dim) -> Any:
        """An int or a SymInt."""
        if isinstance(dim, int):
            return dim
        if dim in self._numbers or isinstance(dim, Symbol):
            return self._numbers[dim]
        if isinstance(dim, Quotient):
            return self.number(dim.dividend) // self.number(dim.divisor)
        if isinstance(dim, Least):
            return torch.sym_min(*map(self.number, dim.parts))
        return sum(factor * math.prod(map(self.number, atoms)) for atoms, factor in dim.terms.items())

    def newer(self, than: frozenset[Any], *sizes: Dim) -> set[Symbol]:
        """Their symbols that have been made since `free` was `than`."""
        known = self.expressions
        return {symbol for symbol in symbols(*sizes) if symbol not in known or not known[symbol].free_symbols <= than}

    def assume(self, *margins: Dim) -> None:
        self.assumed = [*self.assumed, *(margin for margin in margins if not self.is_nonnegative(margin))]

    def is_nonnegative(self, dim: Dim) -> bool:
        return dims.low(dim) >= 0 or any(dims.low(dim - margin) >= 0 for margin in self.assumed)

    def least(self, a: Dim, b: Dim) -> Dim:
        return a if self.is_nonnegative(b - a) else b if self.is_nonnegative(a - b) else dims.least(a, b)

    def most(self, a: Dim, b: Dim) -> Dim:
        return -self.least(-a, -b)

    def either(self, condition: torch.SymBool, a: Dim, b: Dim) -> Dim:
        """`a if condition else b`. Where that is a maximum or a minimum, it is written as one."""
        margins = self.margins(condition.node.expr) or []
        for margin in margins if len(margins) == 1 else ():
            for gap in (margin, margin + 1):
                if isinstance(factor := exact_quotient(a - b, gap), int):
                    return b + factor * self.most(gap, 0)
        return b + (a - b) * self.dim(condition)

    def holds(self, margin: Dim) -> Dim:
        """The condition `margin >= 0`."""
        if self.is_nonnegative(margin):
            return 1
        return 0 if self.is_nonnegative(-margin - 1) else dims.clamp(margin + 1, 0, 1)

    def margins(self, expression: Any) -> list[Dim] | None:
        """The values that are all at least 0 just when a condition holds, if it is of that form."""
        name, parts = kind(expression), expression.args
        if name == "And":
            found = [self.margins(part) for part in parts]
            return None if None in found else [margin for margins in found for margin in margins or ()]
        if not expression.is_Relational or not all(part.is_integer for part in parts):
            return None
        gap = self.of_expression(parts[0]) - self.of_expression(parts[1])
        if name in _INEQUALITIES:
            factor, least = _INEQUALITIES[name]
            return [factor * gap - least]
        if name == "Equality":
            return [gap, -gap]
        return next(([side - 1] for side in (gap, -gap) if self.is_nonnegative(side)), None)

    def of_expression(self, expression: Any) -> Dim:
        name, parts = kind(expression), expression.args
        if expression.is_Integer or name in ("BooleanTrue", "BooleanFalse"):
            return int(expression) if expression.is_Integer else int(bool(expression))
        if expression.is_Relational:
            return self._comparison(expression)
        if name in _TO_WHOLE and (ratio := self._ratio(parts[0])):
            return self._rounded(name, *ratio)
        if name == "Piecewise":
            (then, condition), (otherwise, _) = (map(self.of_expression, piece) for piece in parts)
            return otherwise + (then - otherwise) * condition
        if name in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] >= 0:
            return dims.product([self.of_expression(parts[0])] * int(parts[1]))
        if name in _ARITHMETIC and not any(part.is_Rational and not part.is_Integer for part in parts):
            return _ARITHMETIC[name](*map(self.of_expression, parts))
        return self._symbol(expression, -UNBOUNDED, UNBOUNDED)

    def _symbol(self, expression: Any, least: int, most: Dim) -> Symbol:
        if expression not in self._symbols:
            self._symbols[expression] = symbol = Symbol(least, most)
            self.expressions[symbol] = expression
        return self._symbols[expression]

    def _comparison(self, expression: Any) -> Dim:
        if not all(part.is_integer for part in expression.args):
            return self._symbol(expression, 0, 1)
        if kind(expression) == "Unequality":
            return 1 - self._comparison(expression.negated)
        return reduce(dims.least, map(self.holds, self.margins(expression) or ()))

    def _ratio(self, expression: Any) -> tuple[Dim, int] | None:
        """A float as a dividend and a divisor, where rounding it to an integer is sure to give the same."""
        name, parts = kind(expression), expression.args
        if name == "ToFloat" or expression.is_integer:
            return self.of_expression(parts[0] if name == "ToFloat" else expression), 1
        if expression.is_Number:
            fraction = Fraction(float(expression))
            return (fraction.numerator, fraction.denominator) if fraction.denominator <= 1024 else None
        ratios = [self._ratio(part) for part in parts]
        if name not in ("Add", "Mul", "IntTrueDiv", "FloatTrueDiv") or None in ratios:
            return None
        (a, b), *rest = (ratio for ratio in ratios if ratio)
        for c, d in rest:
            if name == "Add":
                a, b = a * d + c * b, b * d
            elif b.bit_count() > 1 or d.bit_count() > 1:  # a product would magnify the rounding of such a quotient
                return None
            elif name == "Mul":
                a, b = a * c, b * d
            elif isinstance(c, int) and c > 0:
                a, b = a * d, b * c
            else:
                return None
        return a, b

    def _rounded(self, name: str, dividend: Dim, divisor: int) -> Dim:
        if name == "TruncToInt":
            return self.most(dividend, 0) // divisor - self.most(-dividend, 0) // divisor
        return dividend // divisor if name == "FloorToInt" else dims.ceil_div(dividend, divisor)


_ARITHMETIC: dict[str, Any] = {
    "Add": lambda *parts: sum(parts),
    "Mul": lambda *parts: dims.product(parts),
    "Abs": lambda part: dims.most(part, -part),
    "Not": lambda part: 1 - part,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], lambda a, b: a // b if dims.high(b) > 0 else -a // -b),
    **dict.fromkeys(["Mod", "PythonMod"], lambda a, b: a % b),
    **dict.fromkeys(["Min", "And"], lambda *parts: reduce(dims.least, parts)),
    **dict.fromkeys(["Max", "Or"], lambda *parts: reduce(dims.most, parts)),
}


def is_whole(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)


def both(a: Any, b: Any) -> Any:
    """Of bools and SymBools."""
    return (b if a else a) if isinstance(a, bool) else (a if b else b) if isinstance(b, bool) else a & b


def either(a: Any, b: Any) -> Any:
    return (a if a else b) if isinstance(a, bool) else (b if b else a) if isinstance(b, bool) else a | b
