"""The numbers that a length depends on."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from enum import Flag, auto
from functools import cache, reduce
from typing import Any

from deploykit.frontends.pytorch.capture.tracing.definitions import (
    AtMost,
    Computed,
    Definition,
    Either,
    Induction,
    Peak,
    Repetition,
    Stamp,
    is_item,
    unchanged,
)
from deploykit.frontends.pytorch.capture.tracing.logic import kind
from deploykit.frontends.pytorch.capture.tracing.sizes import Sizes, as_bound
from deploykit.symbolic.dims import Formula, Quotient, Symbol, terms_of
from deploykit.symbolic.sizes import symbols

FEW = 8  # values of an integer, which are tried one by one
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "Abs": abs,
    "Max": max,
    "Min": min,
    "ToFloat": unchanged,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], operator.truediv),
}


class Detail(Flag):
    """What is followed, beyond the numbers that a length is made of."""

    NONE = 0
    CONDITIONS = auto()  # those that decide between such numbers
    COUNTS = auto()  # how many iterations each loop has, even if that varies and nothing else reads its index
    STAMPS = auto()  # the numbers in lists


class Slice:
    """The part of a repetition that is followed. Any other number may have any value in its range."""

    def __init__(self, sizes: Sizes, whole: Repetition, length: Symbol, detail: Detail) -> None:
        self.sizes, self.whole, self.length, self._detail = sizes, whole, length, detail
        self._definitions: dict[Symbol, Definition] = dict(whole.steps)
        self.parts = self.reached([length, whole.going], lambda part: self.inputs(part, Detail.CONDITIONS in detail))
        self._matters = dict.fromkeys(self.parts, True)
        self.inside, self.quotients = cache(self._inside), cache(self._quotients)

    def steps(self, loop: Repetition) -> list[Symbol]:
        return [step for step in loop.steps if step in self.parts]

    def definition(self, symbol: Symbol) -> Definition:
        if symbol not in self._definitions:
            made, expression = self.sizes.definitions.get(symbol), self.sizes.expressions.get(symbol)
            made = self._computed(expression) if made is None and expression is not None else made
            self._definitions[symbol] = None if is_item(made) and Detail.STAMPS not in self._detail else made
        return self._definitions[symbol]

    def is_whole(self, symbol: Symbol) -> bool:
        return symbol.high <= 1 or bool(getattr(self.sizes.expressions.get(symbol), "is_integer", False))

    def is_mode(self, step: Symbol) -> bool:
        """Whether an integer is only ever set to one of a few values, and never counts."""

        def has_few_values(part: Any) -> bool:
            return isinstance(part, Formula) and all(x.high - x.low <= FEW for x in symbols(part))

        def sources(part: Any) -> list[Any]:
            if isinstance(part, Symbol) and isinstance(loop := self.definition(part), Repetition):
                return [loop.results[part]]
            return [] if has_few_values(part) else self.inputs(part, conditions=False)

        parts = self.reached([step], sources)
        return all(isinstance(part, Symbol | Either | Induction) or has_few_values(part) for part in parts)

    def matters(self, part: Any) -> bool:
        """Whether it is followed, or is made from what is."""
        if part not in self._matters:
            self._matters[part] = not isinstance(part, Induction) and any(map(self.matters, self.inputs(part)))
        return self._matters[part]

    def inputs(self, part: Definition, conditions: bool = True) -> list[Any]:
        match part:
            case Symbol() if isinstance(loop := self.definition(part), Repetition):
                is_counted = as_bound(loop.count) is not None and (
                    Detail.COUNTS in self._detail or type(loop.count) is int
                )
                return [loop.results[part], loop.going, *[loop.index] * is_counted, *[loop.count] * conditions]
            case Symbol():
                return [part.upper if (made := self.definition(part)) is None else made]
            case Formula():
                return sorted(symbols(part), key=str)
            case Computed():
                return list(part.operands)
            case Either():
                return [*part.sides, *[part.condition] * conditions]
            case AtMost():
                return [part.limit]
            case Peak():
                return [each for stretch in part.parts for each in stretch]
            case Stamp():
                return [part.peak, part.following]
            case Induction():
                return [part.first, part.next, part.initial]
        return []

    @staticmethod
    def reached(roots: Iterable[Any], inputs: Callable[[Any], list[Any]]) -> dict[Any, None]:
        """In a fixed order, and without plain numbers."""

        def parts(found: Iterable[Any]) -> Iterator[Any]:
            return (each for each in found if not isinstance(each, int | float | None))

        pending = list(seen := dict.fromkeys(parts(roots)))
        for part in pending:
            pending += (new := [each for each in dict.fromkeys(parts(inputs(part))) if each not in seen])
            seen |= dict.fromkeys(new)
        return seen

    def _inside(self, loop: Repetition) -> dict[Any, None]:
        """What it computes, and the outer symbols that it reads."""
        return self.reached(self.steps(loop), lambda x: [] if loop.is_outer(x) else self.inputs(x))

    def _quotients(self, loop: Repetition) -> list[Quotient]:
        """Those to carry beside its steps, since only a quotient shows that the remainder goes round."""
        steps, found = self.steps(loop), list[Quotient]()
        for atom in sorted({x for part in self.inside(loop) if isinstance(part, Formula) for x in part.atoms}, key=str):
            if not isinstance(atom, Quotient) or not isinstance(atom.divisor, int):
                continue
            if (own := {x for x in symbols(atom.dividend) if not loop.is_outer(x)}) and own <= {*steps}:
                dividends = [atom.dividend - terms_of(atom.dividend).get((), 0)]
            else:
                sources = self.reached(own, lambda x: [] if x in steps or loop.is_outer(x) else self.inputs(x, False))
                dividends = [x for x in steps if x in sources and x != loop.index and self.is_whole(x) and x.high > 1]
            found += [Quotient(dividend, atom.divisor) for dividend in dividends]
        return list(dict.fromkeys(found))

    def _computed(self, expression: Any) -> Definition:
        """From PyTorch's expression of something other than integer arithmetic."""
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if (function := _FUNCTIONS.get(kind(expression))) is None:
            return None
        first, *rest = map(self._operand, expression.args)
        return reduce(lambda a, b: Computed(function, (a, b)), rest, first) if rest else Computed(function, (first,))

    def _operand(self, expression: Any) -> Definition:
        is_dim = not expression.is_Number and (expression.is_Symbol or expression.is_integer)
        return self.sizes.of_expression(expression) if is_dim else self._computed(expression)
