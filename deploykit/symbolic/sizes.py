"""Questions about sizes: what they depend on, how they compare, and what they come to."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from deploykit.symbolic.dims import Dim, Least, Quotient, Symbol, atoms_of, clamp, divide, most, terms_of

Shape = tuple[Dim, ...]


def symbols(*sizes: Dim) -> set[Symbol]:
    return {atom for size in sizes for atom in atoms_of(size) if isinstance(atom, Symbol)}


def exact_quotient(whole: Dim, part: Dim) -> Dim | None:
    """None unless `part` always divides `whole`."""
    if part == 0:
        return None
    quotient, rest = divide(whole, part)
    return quotient if rest == 0 else None


def is_less(a: Dim, b: Dim) -> Dim:
    """A truth value is a size too: 1 or 0. It is a plain number whenever the bounds decide it."""
    return clamp(b - a, 0, 1)


def is_equal(a: Dim, b: Dim) -> Dim:
    return 1 - most(is_less(a, b), is_less(b, a))


def evaluate(size: Dim, values: Mapping[Symbol, Any]) -> Any:
    """With a number, or an array of numbers, for each symbol. They may lie outside the symbols' bounds."""
    match size:
        case Symbol():
            return values[size]
        case Quotient():
            return evaluate(size.dividend, values) // np.maximum(evaluate(size.divisor, values), 1)
        case Least():
            return np.minimum(*(evaluate(part, values) for part in size.parts))
    return sum(c * math.prod(evaluate(atom, values) for atom in atoms) for atoms, c in terms_of(size).items())
