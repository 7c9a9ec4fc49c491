"""PyTorch's symbolic numbers as deploykit's `Dim`s, and back. A condition is a Dim of 0 or 1."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from fractions import Fraction
from functools import reduce
from typing import Any

import torch

from deploykit.frontends.pytorch.capture.tracing.definitions import Computed, Definition, Peaks
from deploykit.frontends.pytorch.capture.tracing.logic import can_hold, kind
from deploykit.frontends.pytorch.variables import SYMBOLIC
from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim, Least, Quotient, Symbol
from deploykit.symbolic.sizes import exact_quotient, symbols

WIDEST = 1 << 63  # bounds an integer that is no size, and so may be `sys.maxsize` or a time in nanoseconds
ENDLESS = UNBOUNDED >> 8  # a limit beyond this comes from that of a type, and not from the model
_TO_WHOLE = ("FloorToInt", "CeilToInt", "TruncToInt")
# The factor of each comparison's `left - right`, and the least value that the product then has.
_INEQUALITIES = {"GreaterThan": (1, 0), "StrictGreaterThan": (1, 1), "LessThan": (-1, 0), "StrictLessThan": (-1, 1)}


@dataclass(frozen=True)
class Assumptions:
    """What holds where the code now runs."""

    margins: tuple[Dim, ...] = ()  # each is at least 0
    conditions: tuple[Any, ...] = ()  # as PyTorch's expressions
    # What has been worked out under them, by PyTorch's expression.
    formulas: dict[Any, Dim] = field(default_factory=dict, init=False, compare=False)
    answers: dict[Any, bool | None] = field(default_factory=dict, init=False, compare=False)


class Sizes:
    def __init__(self) -> None:
        # A symbol stands for one of PyTorch's, or for an expression that is no integer arithmetic.
        self.expressions: dict[Symbol, Any] = {}
        self.assumed = Assumptions()
        self.data: set[Any] = set()  # PyTorch's symbols for what was read from a tensor, and is no size
        self.definitions: dict[Any, Definition] = {}
        self.peaks: dict[Dim, Peaks] = {}  # by its count, of each list that a loop or a call passes on
        self.invariants: list[Any] = []  # what is known of the numbers in the state
        self.free: frozenset[Any] = frozenset()  # all of PyTorch's symbols so far
        self._symbols: dict[Any, Symbol] = {}
        self._numbers: dict[Dim, torch.SymInt] = {}

    def declare(self, number: Any, least: int, most: Dim = UNBOUNDED) -> Dim:
        """Give bounds to a number that has just been made."""
        for symbol in number.node.expr.free_symbols:
            self._symbol(symbol, least, most)
        return self.dim(number)

    def note_computed(self, result: Any, function: Callable[..., Any], *numbers: Any) -> Any:
        """Of a number that has just been read from a tensor."""
        for symbol in result.node.expr.free_symbols if isinstance(result, SYMBOLIC) else ():
            self.definitions[self.of_expression(symbol)] = Computed(function, tuple(map(self.operand, numbers)))
        return result

    def operand(self, number: Any) -> Definition:
        return number if isinstance(number, float | None) else self.dim(number)

    def symbol_of(self, number: Any) -> Any:
        """Of a number that was read from a tensor."""
        (symbol,) = number.node.expr.free_symbols
        return self.of_expression(symbol)

    def knows(self, expression: Any) -> bool:
        """Whether it has seen each of its symbols."""
        return bool(expression.free_symbols <= self.free)

    def data_in(self, size: Dim) -> set[Symbol]:
        return {x for x in symbols(size) if x in self.expressions and self.expressions[x].free_symbols & self.data}

    def declare_new(self, shape: Any, most: Dim) -> None:
        """An operator such as `nonzero` makes sizes of its own."""
        for size in shape:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in self._symbols:
                self.declare(size, 0, most)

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
        if new := [margin for margin in margins if not self.is_nonnegative(margin)]:
            self.assumed = replace(self.assumed, margins=(*self.assumed.margins, *new))

    def assume_that(self, condition: Any) -> None:
        """PyTorch's expression of a condition."""
        parts = _conjuncts(condition)
        self.assumed = replace(self.assumed, conditions=(*self.assumed.conditions, *parts))
        self.assume(*(margin for part in parts for margin in self.margins(part) or ()))

    @contextmanager
    def assuming(self, assumed: Assumptions) -> Iterator[None]:
        outer, self.assumed = self.assumed, assumed
        yield
        self.assumed = outer

    def decided(self, condition: Any, narrowed: Callable[[Dim], Dim] = lambda dim: dim) -> bool | None:
        """Whether PyTorch's expression of a condition holds here. None if that is only known at run time."""
        condition, answers = self._simplified(condition, narrowed), self.assumed.answers
        if isinstance(condition, bool):
            return condition
        if condition not in answers:
            answers[condition] = self._follows(condition)
        return answers[condition]

    def _follows(self, condition: Any) -> bool | None:
        def bounds(variable: Any) -> tuple[int, int]:
            return self.bounds(self.of_expression(variable))

        if not (known := self.assumed.conditions) and kind(condition) not in ("And", "Or", "Not"):
            return None
        if not can_hold(condition, known, bounds):
            return False
        return None if can_hold(~condition, known, bounds) else True

    def _simplified(self, condition: Any, narrowed: Callable[[Dim], Dim]) -> Any:
        """Without the comparisons that their ranges decide."""
        if kind(condition) not in ("And", "Or", "Not"):
            return bool(dim) if isinstance(dim := narrowed(self.of_expression(condition)), int) else condition
        parts = [self._simplified(part, narrowed) for part in condition.args]
        if any(isinstance(part, bool) or part is not old for part, old in zip(parts, condition.args, strict=True)):
            condition = condition.func(*parts)
        return condition if condition.free_symbols else bool(condition)

    def low(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        related = [margin for margin in self.assumed.margins if dims.atoms_of(margin) & dims.atoms_of(dim)]
        return max([dim.low, *(dims.low(dim - _multiple(dim, margin) * margin) for margin in related)])

    def bounds(self, dim: Dim) -> tuple[int, int]:
        return self.low(dim), -self.low(-dim)

    def pinned(self, dim: Dim) -> Dim:
        """A number, where it can be no other."""
        least, most = self.bounds(dim)
        return least if least == most else dim

    def is_nonnegative(self, dim: Dim) -> bool:
        return dims.low(dim) >= 0 or self.low(dim) >= 0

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
        if len(conjuncts := _conjuncts(expression)) > 1:
            found = [self.margins(part) for part in conjuncts]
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
        if expression not in (formulas := self.assumed.formulas):
            formulas[expression] = self._formula(expression)
        return formulas[expression]

    def _formula(self, expression: Any) -> Dim:
        name, parts = kind(expression), expression.args
        if expression.is_Integer or name in ("BooleanTrue", "BooleanFalse"):
            return int(expression) if expression.is_Integer else int(bool(expression))
        if expression.is_Relational:
            return self._comparison(expression)
        if name in ("And", "Or") and (expression.free_symbols & self.data or len(parts) > 2):
            return self._connective(expression)
        if name in _TO_WHOLE and (ratio := self._ratio(parts[0])):
            return self._rounded(name, *ratio)
        if name == "Piecewise":
            (then, condition), (otherwise, _) = (map(self.of_expression, piece) for piece in parts)
            return otherwise + (then - otherwise) * condition
        if name in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] >= 0:
            return dims.product([self.of_expression(parts[0])] * int(parts[1]))
        if name in _ARITHMETIC and not any(part.is_Rational and not part.is_Integer for part in parts):
            return _ARITHMETIC[name](*map(self.of_expression, parts))
        return self._symbol(expression, -WIDEST, WIDEST)

    def _symbol(self, expression: Any, least: int, most: Dim) -> Symbol:
        if expression not in self._symbols:
            self._symbols[expression] = symbol = Symbol(least, most)
            self.expressions[symbol] = expression
        return self._symbols[expression]

    def _connective(self, expression: Any) -> Symbol:
        """As minima of minima it would take long to bound, and tell little."""
        if expression not in self._symbols:
            symbol, parts = self._symbol(expression, 0, 1), [Symbol(0, 1) for _ in expression.args]
            with self.assuming(Assumptions()):
                self.definitions |= dict(zip(parts, map(self.of_expression, expression.args), strict=True))
            self.definitions[symbol] = _ARITHMETIC[kind(expression)](*parts)
        return self._symbols[expression]

    def _comparison(self, expression: Any) -> Dim:
        if not all(part.is_integer for part in expression.args):
            return self._symbol(expression, 0, 1)
        if kind(expression) == "Unequality":
            return 1 - self._comparison(expression.negated)
        return reduce(dims.least, map(self.holds, self.margins(expression) or ()))

    def is_exact(self, number: torch.SymFloat) -> bool:
        """Whether no rounding has gone into it, which more arithmetic on its formula could undo."""
        expression = number.node.expr
        return bool(expression.is_Atom) or (
            (ratio := self._ratio(expression)) is not None and ratio[1].bit_count() == 1
        )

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


def _conjuncts(condition: Any) -> list[Any]:
    if kind(condition) == "And":
        return [each for part in condition.args for each in _conjuncts(part)]
    if kind(condition) == "Not" and kind(condition.args[0]) == "Or":
        return [each for part in condition.args[0].args for each in _conjuncts(~part)]
    return [condition]


def _multiple(dim: Dim, margin: Dim) -> int:
    """The positive factor, if any, by which the margin cancels its first term in `dim`."""
    atoms, factor = next(iter(dims.terms_of(margin).items()))
    times, rest = divmod(dims.terms_of(dim).get(atoms, 0), factor)
    return times if times > 0 and not rest else 1


def ceiling(size: Dim, unsteady: Callable[[Dim], set[Any]]) -> Dim:
    """An upper bound with none of the symbols that `unsteady` finds, of which each may be bounded by others."""
    while unknown := unsteady(size):
        size = dims.ceiling(size, unknown)
    return size


def as_bound(size: Dim) -> Dim | None:
    """None if nothing but the range of an integer limits it."""
    parts = [part for atom in dims.atoms_of(size) if isinstance(atom, Least) for part in atom.parts]
    constants = [abs(factor) for part in (size, *parts) for factor in dims.terms_of(part).values()]
    return size if max(constants, default=0) < ENDLESS else None


def is_whole(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool | Enum)


def both(a: Any, b: Any) -> Any:
    """Of bools and SymBools."""
    return (b if a else a) if isinstance(a, bool) else (a if b else b) if isinstance(b, bool) else a & b


def either(a: Any, b: Any) -> Any:
    return (a if a else b) if isinstance(a, bool) else (b if b else a) if isinstance(b, bool) else a | b
