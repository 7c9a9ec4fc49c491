"""Evaluate definitions for all the values in a polyhedron at once. Where those differ in kind, the path forks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from deploykit.frontends.pytorch.capture.bounding import floats
from deploykit.frontends.pytorch.capture.bounding.polyhedra import Linear, Polyhedron, Rational
from deploykit.frontends.pytorch.capture.bounding.slicing import FEW, Slice
from deploykit.frontends.pytorch.capture.tracing.definitions import (
    AtMost,
    Computed,
    Definition,
    Either,
    Peak,
    Repetition,
    Stamp,
)
from deploykit.frontends.pytorch.capture.tracing.sizes import ENDLESS
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Atom, Dim, Formula, Least, Quotient, Symbol

_NO_VARIABLES = Polyhedron.within([], 1)
Result = TypeVar("Result")


class Rules(Protocol):
    """What a path needs of its search."""

    followed: Slice
    gap: Rational  # as `Peak` explains
    is_exact: bool  # whether floats that have one value are computed as Python does

    def spend(self, polyhedron: Polyhedron) -> None: ...

    def exits(self, loop: Repetition, path: "Path") -> list["Path"]: ...


class _Fork(Exception):
    """It holds the paths that go on in place of the present one."""


@dataclass
class Path:
    """One way through the branches, and the values that may take it. Each number is a form in their variables."""

    rules: Rules
    polyhedron: Polyhedron = _NO_VARIABLES
    values: dict[Any, Any] = field(default_factory=dict)  # of what has been evaluated. A float may be None, for any
    quotients: tuple[tuple[int, Linear], ...] = ()  # those so far, each with its divisor

    def forks(self, evaluate: Callable[["Path"], Result]) -> Iterator[tuple["Path", Result]]:
        """The function starts again on each fork."""
        pending = [replace(self, values=dict(self.values))]
        while pending:
            self.rules.spend((path := pending.pop()).polyhedron)
            try:
                yield path, evaluate(path)
            except _Fork as fork:
                pending += fork.args

    def integer(self, size: Dim) -> Linear:
        if isinstance(size, int):
            return Linear((size,))
        if isinstance(size, Atom):
            return self._once(size, self._atom)
        terms = (self._once(atoms, self._product) * factor for atoms, factor in size.terms.items())
        return sum(terms, Linear((0,)))

    def value(self, made: Definition) -> Linear | None:
        if isinstance(made, int | Formula):
            return self.integer(made)
        return floats.constant(made) if isinstance(made, float | None) else self._once(made, self._defined)

    def carried(self, step: Symbol, made: Definition) -> Linear | None:
        """As `value`, but an integer that the data decides gets a variable."""
        if (found := self.value(made)) is None and self.rules.followed.is_whole(step):
            return self._unknown(min(step.low, 0), step.high)
        return found

    def holds(self, margin: Linear) -> bool:
        """Whether an integer is at least 0."""
        return margin.terms[0] >= 0 if margin.constant is not None else self.choose(None, margin, -margin - 1)

    def choose(self, question: Any, yes: Linear, no: Linear) -> bool:
        """By which margin is at least 0. If both can be at once, the answer is noted under the question."""
        if (key := (question, "answer")) in self.values:
            return bool(self.values[key])
        sides = [(answer, part) for answer, x in ((True, yes), (False, no)) if (part := self.polyhedron.where(x))]
        if len(sides) == 1:
            answer, self.polyhedron = sides[0]
            return answer
        notes = [{} if question is None else {key: answer} for answer, _ in sides]
        pairs = zip(sides, notes, strict=True)
        raise _Fork(*(replace(self, polyhedron=part, values=self.values | note) for (_, part), note in pairs))

    def assume(self, *margins: Linear) -> None:
        if (part := self.polyhedron.where(*margins)) is None:
            raise _Fork
        self.polyhedron = part

    def variable(self) -> Linear:
        self.polyhedron = self.polyhedron.with_variable()
        return Linear.variable(self.polyhedron.size - 1)

    def pinned(self, form: Linear) -> int | None:
        """An integer's value, if it has only a few."""
        least, most = self.polyhedron.bounds(form)
        if most - least > FEW:
            return None
        found = math.ceil(least)
        while self.holds(form - found - 1):
            found += 1
        self.assume(form - found)
        return found

    def _once(self, made: Any, evaluate: Callable[[Any], Any]) -> Any:
        if made not in self.values:
            found = evaluate(made)
            self.values[made] = found
        return self.values[made]

    def _unknown(self, least: int, most: Dim) -> Linear:
        limit = None if isinstance(most, int) and most >= ENDLESS else self.integer(dims.most(most, least))
        form = self.variable()
        self.assume(*[form - least] * (least > -ENDLESS), *([] if limit is None else [limit - form]))
        return form

    def _product(self, atoms: tuple[Atom, ...]) -> Linear:
        if len(atoms) < 2:
            return self.integer(dims.product(atoms))
        narrowest, *rest = sorted(atoms, key=lambda atom: atom.high - atom.low)
        if (factor := self.pinned(self.integer(narrowest))) is None:
            return self._unknown(dims.low(whole := dims.product(atoms)), dims.high(whole))
        return self._once(tuple(rest), self._product) * factor if factor else Linear((0,))

    def _atom(self, atom: Atom) -> Linear | None:
        if isinstance(atom, Least):
            a, b = sorted(map(self.integer, atom.parts), key=lambda form: form.constant is None)
            return a if self.holds(b - a) else b
        if isinstance(atom, Quotient):
            divisor = self.pinned(self.integer(atom.divisor))
            if divisor is None or divisor < 1:
                return self._unknown(atom.low, atom.high)
            return self._quotient(self.integer(atom.dividend), divisor)
        assert isinstance(atom, Symbol)
        return self._symbol(atom)

    def _quotient(self, dividend: Linear, divisor: int) -> Linear:
        """Polyhedra do not know that it is whole. So it is counted on from the latest that is nearly the same."""
        for near in [*(form for other, form in reversed(self.quotients) if other == divisor), Linear((0,))]:
            least, most = self.polyhedron.bounds(rest := dividend - near * divisor)
            if most - least <= 2 * divisor:
                steps = math.floor(least) // divisor
                while self.holds(rest - (steps + 1) * divisor):
                    steps += 1
                return near + steps
        rest = dividend - (form := self.variable()) * divisor
        self.assume(rest, -rest + divisor - 1)
        self.quotients += ((divisor, form),)
        return form

    def _symbol(self, symbol: Symbol) -> Linear | None:
        followed = self.rules.followed
        made = followed.definition(symbol) if followed.matters(symbol) else None
        if isinstance(made, Repetition) and made.results[symbol] in followed.parts:
            raise _Fork(*self.rules.exits(made, self))
        if (found := self.value(made)) is not None or not followed.is_whole(symbol):
            if found is not None and isinstance(made, AtMost) and symbol.low >= 0:
                self.assume(found)
            return found
        least, most = followed.sizes.bounds(symbol)
        if (least, most) == (0, 1):
            return Linear((int(self.choose(symbol, Linear((0,)), Linear((0,)))),))
        form = self._unknown(least, symbol.upper if followed.matters(symbol) else most)
        self.assume(*[-form + most] * (most < ENDLESS))
        return form

    def _defined(self, made: Definition) -> Linear | None:
        match made:
            case Either():
                side = 0 if self.holds(self.integer(made.condition) - 1) else 1
                if (found := self.value(made.sides[side])) is not None and made.limits and made.limits[side] < ENDLESS:
                    self.assume(-found + made.limits[side])
                return found
            case Computed():
                return floats.computed(self, made, list(map(self.value, made.operands)), self.rules.is_exact)
            case AtMost() if (limit := self.value(made.limit)) is not None:
                self.assume(limit - (form := self.variable()))
                return form
            case Peak():
                return self._peak(made)
            case Stamp() if (peak := self.value(made.peak)) is not None:
                return peak - self.integer(made.following) * self.rules.gap
        return None

    def _peak(self, made: Peak) -> Linear | None:
        highest = None
        for place, (size, part) in enumerate(made.parts):
            if not self.holds((length := self.integer(size)) - 1):
                continue
            if (own := self.value(part)) is None:
                return None
            older = own if highest is None else highest + length * self.rules.gap
            highest = own if highest is None or self.choose((made, place), own - older, older - own) else older
        return highest
