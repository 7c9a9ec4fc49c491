"""Symbolic integers, for sizes and for indices alike.

A `Dim` is an int, or a polynomial over atoms that is kept in one canonical form, so equal formulas print alike. There
is no remainder atom: `x % d` is `x - d * (x // d)`, so the index of a reshaped dense tensor cancels back to a sum.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Set
from functools import cached_property
from typing import TypeAlias

# No size or index comes near this, and sums of a few such values still fit in 64 bits.
UNBOUNDED = 1 << 40
# Each minimum that is opened doubles the work of a bound. Past this many, plain intervals have to do.
MOST_OPENED_MINIMA = 6
_serials = itertools.count()


def fresh_name(prefix: str) -> str:
    """Names sort in the order of their making, which keeps the compiler's output reproducible."""
    return f"{prefix}{next(_serials):09}"


class Printed:
    """Equal when printed alike."""

    text: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Printed) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


class Formula(Printed):
    """Most formulas are steps on the way to a bound, so nothing is worked out before it is asked for."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms  # from the highest rank down, so that the constant comes last

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        return "(" + "+".join("*".join([str(c), *map(repr, atoms)]) for atoms, c in self.terms.items()) + ")"

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        return frozenset().union(*[atom.atoms for atoms in self.terms for atom in atoms])

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, Formula):
            return _collect([*self.terms.items(), *other.terms.items()])
        terms = self.terms.copy()
        if constant := terms.pop((), 0) + other:
            terms[()] = constant
        return _of_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Formula):
            return _of_terms({atoms: c * other for atoms, c in self.terms.items()}) if other else 0
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return _collect((tuple(sorted(a + b, key=repr, reverse=True)), c * d) for (a, c), (b, d) in pairs)

    def __radd__(self, other: int) -> Dim:
        return self + other

    def __rmul__(self, other: int) -> Dim:
        return self * other

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, divisor: Dim) -> Dim:
        return _quotient(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Dim:
        return _quotient(dividend, self)

    def __mod__(self, divisor: Dim) -> Dim:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: int) -> Dim:
        return dividend - dividend // self * self

    @cached_property
    def low(self) -> int:
        """Interval arithmetic, tightened by opening up one atom so that its parts can cancel with the rest."""
        bound = sum(min(_corners(atoms, c)) for atoms, c in self.terms.items())
        if minima_in(self) > MOST_OPENED_MINIMA:
            return bound
        linear = [(atoms[0], c) for atoms, c in self.terms.items() if len(atoms) == 1]
        for atom, c in sorted(linear, key=lambda term: isinstance(term[0], Symbol)):
            if (opened := atom.lowest_in(self, c)) is not None:
                return max(bound, opened)
        return bound

    @cached_property
    def high(self) -> int:
        return -low(-self)


class Atom(Formula):
    def __init__(self, text: str, least: int, most: int, *parts: frozenset[Atom]) -> None:
        self.text, self.low, self.high = text, least, most
        self.terms = {(self,): 1}
        self.atoms = frozenset([self]).union(*parts)

    def rebuilt(self, values: Substitution) -> Dim:
        return self

    def lowest_in(self, total: Formula, c: int) -> int | None:
        """A lower bound of `total`, which holds the term `c * self`, from what this atom knows of itself."""
        return None


Dim: TypeAlias = int | Formula
Monomial: TypeAlias = tuple[Atom, ...]
Substitution: TypeAlias = Mapping[Atom, Dim]


class Symbol(Atom):
    """A run-time integer from `least` to `upper`."""

    def __init__(self, least: int, upper: Dim, name: str | None = None) -> None:
        super().__init__(name or fresh_name("s"), least, max(high(upper), least))
        self.upper = upper

    def lowest_in(self, total: Formula, c: int) -> int | None:
        return low(total + c * (self.upper - self)) if c < 0 and isinstance(self.upper, Formula) else None


class Quotient(Atom):
    """Rounds down. The divisor is positive wherever the value is used."""

    def __init__(self, dividend: Dim, divisor: Dim) -> None:
        ends = [x // max(d, 1) for x in (low(dividend), high(dividend)) for d in (low(divisor), high(divisor))]
        super().__init__(f"div({dividend},{divisor})", min(ends), max(ends), atoms_of(dividend), atoms_of(divisor))
        self.dividend, self.divisor = dividend, divisor

    def rebuilt(self, values: Substitution) -> Dim:
        return _quotient(substitute(self.dividend, values), substitute(self.divisor, values))

    def lowest_in(self, total: Formula, c: int) -> int | None:
        if not isinstance(d := self.divisor, int):
            return None
        scaled = d * (total - c * self) + c * (self.dividend - (d - 1 if c > 0 else 0))
        return ceil_div(low(scaled), d)  # type: ignore[return-value]


class Least(Atom):
    def __init__(self, a: Dim, b: Dim) -> None:
        self.parts = a, b = tuple(sorted((a, b), key=repr))
        super().__init__(f"min({a},{b})", min(low(a), low(b)), min(high(a), high(b)), atoms_of(a), atoms_of(b))

    def rebuilt(self, values: Substitution) -> Dim:
        return least(*(substitute(part, values) for part in self.parts))

    def lowest_in(self, total: Formula, c: int) -> int | None:
        return (min if c > 0 else max)(low(total + c * (part - self)) for part in self.parts)


def low(x: Dim) -> int:
    return x if isinstance(x, int) else x.low


def high(x: Dim) -> int:
    return x if isinstance(x, int) else x.high


def terms_of(x: Dim) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Formula) else {(): x} if x else {}


def atoms_of(x: Dim) -> frozenset[Atom]:
    """Nested ones too."""
    return frozenset() if isinstance(x, int) else x.atoms


def minima_in(x: Dim) -> int:
    return sum(isinstance(atom, Least) for atom in atoms_of(x))


def product(factors: Iterable[Dim]) -> Dim:
    return math.prod(factors)


def least(a: Dim, b: Dim) -> Dim:
    return a if low(b - a) >= 0 else b if low(a - b) >= 0 else Least(a, b)


def most(a: Dim, b: Dim) -> Dim:
    return -least(-a, -b)


def clamp(x: Dim, bottom: Dim, top: Dim) -> Dim:
    return least(most(x, bottom), top)


def ceil_div(x: Dim, divisor: Dim) -> Dim:
    return (x + divisor - 1) // divisor


def truncated_div(x: Dim, divisor: Dim) -> Dim:
    """Rounds towards zero, as C and ONNX do. The divisor is positive."""
    return most(x, 0) // divisor - most(-x, 0) // divisor


def round_up(x: int, multiple: int) -> int:
    return -(-x // multiple) * multiple


def reach(x: Dim) -> int:
    """The largest magnitude that any partial sum takes while `x` is computed."""
    return sum(max(map(abs, _corners(atoms, c))) for atoms, c in terms_of(x).items())


def substitute(x: Dim, values: Substitution) -> Dim:
    if isinstance(x, int) or x.atoms.isdisjoint(values):
        return x
    if isinstance(x, Atom):
        return values[x] if x in values else x.rebuilt(values)
    parts = (product([c, *(substitute(atom, values) for atom in atoms)]) for atoms, c in x.terms.items())
    return _collect(term for part in parts for term in terms_of(part).items())


def ceiling(x: Dim, unknown: Set[Atom]) -> Dim:
    """An upper bound of `x` in which none of the `unknown` symbols appears."""
    if isinstance(x, int) or x.atoms.isdisjoint(unknown):
        return x
    match x:
        case Symbol():
            return most(ceiling(x.upper, unknown), x.low)
        case Least():
            return least(*(ceiling(part, unknown) for part in x.parts))
        case Quotient():
            divisor = x.divisor if atoms_of(x.divisor).isdisjoint(unknown) else max(low(x.divisor), 1)
            return most(ceiling(x.dividend, unknown), 0) // divisor
        case Atom():
            return x.high
    return least(sum(_ceiling_of_term(atoms, c, unknown) for atoms, c in x.terms.items()), x.high)


def _ceiling_of_term(atoms: Monomial, c: int, unknown: Set[Atom]) -> Dim:
    term = product([c, *atoms])
    match atoms:
        case _ if atoms_of(term).isdisjoint(unknown):
            return term
        case [atom] if c > 0:
            return c * ceiling(atom, unknown)
        case [Least(parts=parts)]:  # a maximum, since the factor is negative
            return most(*(ceiling(c * part, unknown) for part in parts))
        case [Quotient(dividend=dividend, divisor=int(divisor))]:
            return -c * ceil_div(ceiling(-dividend, unknown), divisor)
        case [_]:
            return high(term)
    # Bound each factor's magnitude. The term's sign goes to the one factor, if any, that can have either sign.
    sign = math.prod(-1 if each < 0 else 1 for each in (c, *(atom.low for atom in atoms if atom.high <= 0)))
    magnitudes = [atom if atom.low >= 0 else -atom for atom in atoms if atom.low >= 0 or atom.high <= 0]
    signed = [sign * atom for atom in atoms if atom.low < 0 < atom.high]
    if len(signed) > 1 or (sign < 0 and not signed):
        return high(term)
    return abs(c) * product(most(ceiling(factor, unknown), 0) for factor in (*magnitudes, *signed))


def stride(x: Dim, symbol: Atom) -> Dim | None:
    """How far `x` moves when `symbol` grows by one, or None when that varies with `symbol`."""
    rest = [(tuple(a for a in atoms if a != symbol), atoms, c) for atoms, c in terms_of(x).items()]
    if any(len(atoms) - len(others) > 1 or any(symbol in a.atoms for a in others) for others, atoms, _ in rest):
        return None
    return _collect((others, c) for others, atoms, c in rest if others != atoms)


def divide(x: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Long division: `whole` and `rest` such that `x == whole * divisor + rest`."""
    lead, size = next(iter(terms_of(divisor).items()))
    whole: Dim = 0
    while True:
        for atoms, c in terms_of(x).items():
            left = _without(atoms, lead)
            if left is not None and (part := _collect([(left, c // size if not atoms or c % size == 0 else 0)])) != 0:
                whole, x = whole + part, x - part * divisor
                break
        else:
            return whole, x


def spell(x: Dim, name: Callable[[Symbol], str]) -> str:
    """As C, given functions `min`, `max` and `floor_div`, which is also how people read it."""
    match x:
        case Symbol():
            return name(x)
        case Least():
            return "min({}, {})".format(*(spell(part, name) for part in x.parts))
        case Quotient() if low(x.dividend) >= 0 and isinstance(x.divisor, int):
            dividend = spell(x.dividend, name)
            return f"({dividend if isinstance(x.dividend, Atom) else f'({dividend})'} / {x.divisor})"
        case Quotient():
            return f"floor_div({spell(x.dividend, name)}, {spell(x.divisor, name)})"
        case Atom():
            raise TypeError(f"only a kernel can compute {x}")
    text = ""
    for atoms, c in terms_of(x).items():
        factors = [str(abs(c))] * (abs(c) != 1 or not atoms)
        for atom in reversed(atoms):
            if isinstance(atom, Least) and atom.high <= 0:
                c, factors = -c, [*factors, "max({}, {})".format(*(spell(-part, name) for part in atom.parts))]
            else:
                factors.append(spell(atom, name))
        text += (" - " if c < 0 else " + ") + " * ".join(factors)
    return text.removeprefix(" + ").replace(" - ", "-", text.startswith(" - ")) or "0"


def _quotient(x: Dim, divisor: Dim) -> Dim:
    if divisor == 0:  # only the index of an empty tensor, which is never used
        return 0
    whole, rest = divide(x, divisor)
    if isinstance(divisor, int) and low(rest) // divisor == high(rest) // divisor:
        return whole + low(rest) // divisor
    if low(rest) >= 0 and low(divisor - rest) >= 1:
        return whole
    # Rounding up has one form, however it was written, and that has no negative part.
    if isinstance(divisor, int) and high(rest) < divisor and all(c < 0 for atoms, c in terms_of(rest).items() if atoms):
        return whole - _quotient(divisor - 1 - rest, divisor)
    common = math.gcd(*terms_of(divisor).values())
    for factor in sorted({math.gcd(c, common) for atoms, c in terms_of(rest).items() if atoms} - {1}, reverse=True):
        upper, lower = divide(rest, factor)
        if low(lower) >= 0 and high(lower) < factor:
            return whole + _quotient(upper, divide(divisor, factor)[0])
    if isinstance(rest, Quotient):
        return whole + _quotient(rest.dividend, rest.divisor * divisor)
    return whole + Quotient(rest, divisor)


def _without(atoms: Monomial, factors: Monomial) -> Monomial | None:
    left = list(atoms)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _rank(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [atom.text for atom in term[0]]


def _corners(atoms: Monomial, c: int) -> list[int]:
    corners = [c]
    for atom in atoms:
        corners = [corner * end for corner in corners for end in (atom.low, atom.high)]
    return corners


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for atoms, c in terms:
        sums[atoms] = sums.get(atoms, 0) + c
    return _of_terms(dict(sorted([term for term in sums.items() if term[1]], key=_rank, reverse=True)))


def _of_terms(terms: dict[Monomial, int]) -> Dim:
    """They are in order, and none is 0."""
    if len(terms) > 1:
        return Formula(terms)
    match next(iter(terms.items()), ((), 0)):
        case (), c:
            return c
        case (atom,), 1:
            return atom
    return Formula(terms)
