"""Whether conditions can hold together, by their form alone: `mode != 0` and `mode == 0 or loud` need `loud`."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_MOST_CASES = 512
_OTHER = object()  # a value that no condition names


def kind(expression: Any) -> str:
    """PyTorch's numbers hold sympy expressions, whose classes it keeps private."""
    return type(expression).__name__


def can_hold(query: Any, known: Iterable[Any], bounds: Callable[[Any], tuple[int, int]]) -> bool:
    """False only if it is sure. `bounds` gives the least and the most of an integer that is compared for equality."""
    conditions, rest = [query], list(known)
    while linked := [each for each in rest if any(each.free_symbols & other.free_symbols for other in conditions)]:
        conditions, rest = conditions + linked, [each for each in rest if each not in linked]
    named: dict[Any, set[Any]] = {}
    for variable, value in (test for condition in conditions for test in _tests(condition)):
        named.setdefault(variable, set()).add(value)
    domains = []
    for variable, values in named.items():
        least, most = bounds(variable) if variable.is_integer else (0, 1)
        values = {value for value in values if least <= value <= most}
        domains.append([*values, _OTHER] if len(values) <= most - least else list(values))
    if math.prod(map(len, domains)) > _MOST_CASES:
        return True
    cases = (dict(zip(named, values, strict=True)) for values in itertools.product(*domains))
    return any(all(_holds(condition, case) for condition in conditions) for case in cases)


def _test(atom: Any) -> tuple[Any, int, bool]:
    """A variable, a value, and whether the atom says that they are equal. Any other comparison is 0 or 1."""
    name = kind(atom)
    if name in ("Equality", "Unequality") and atom.lhs.is_integer and atom.rhs.is_Integer:
        return atom.lhs, int(atom.rhs), name == "Equality"
    return (atom.negated, 1, False) if name in ("Unequality", "GreaterThan", "LessThan") else (atom, 1, True)


def _tests(condition: Any) -> Iterator[tuple[Any, int]]:
    if kind(condition) in ("And", "Or", "Not"):
        yield from (test for part in condition.args for test in _tests(part))
    elif condition.free_symbols:
        yield _test(condition)[:2]


def _holds(condition: Any, case: dict[Any, Any]) -> bool:
    name = kind(condition)
    if name in ("And", "Or"):
        return (all if name == "And" else any)(_holds(part, case) for part in condition.args)
    if name == "Not":
        return not _holds(condition.args[0], case)
    if not condition.free_symbols:
        return bool(condition)
    variable, value, is_equal = _test(condition)
    return bool(case[variable] == value) == is_equal
