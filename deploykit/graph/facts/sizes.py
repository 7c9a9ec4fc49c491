"""Sizes: an int, or a sympy expression in the sizes that are chosen at run time."""

import math
from collections.abc import Iterable
from typing import Any

import sympy

Size = Any
Shape = tuple[Size, ...]
# Exporters write "to the end" as the largest int32 or int64.
ENDLESS = 2**31 - 1


def tidy(size: Size) -> Size:
    """An int where the size is a number, so that equal sizes compare equal."""
    return size if symbols(size) else int(size)


def symbols(*sizes: Size) -> set[sympy.Symbol]:
    return {symbol for size in sizes if isinstance(size, sympy.Basic) for symbol in size.free_symbols}


def product(sizes: Iterable[Size]) -> Size:
    return tidy(sympy.expand(math.prod(sizes)))


def quotient(whole: Size, part: Size) -> Size | None:
    """None unless `part` always divides `whole`."""
    ratio = sympy.cancel(sympy.sympify(whole) / part)
    return tidy(ratio) if ratio.is_integer else None
