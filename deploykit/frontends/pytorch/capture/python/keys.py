"""A dict's key that is only known at run time, as a choice among plain ones."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import raise_unless
from deploykit.frontends.pytorch.capture.branching.lifting import lifted
from deploykit.frontends.pytorch.capture.python.arrays import as_number
from deploykit.frontends.pytorch.capture.python.lists import unroll_loops_of
from deploykit.frontends.pytorch.capture.rewriting.following import always_followed
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.tracing.sizes import both, either
from deploykit.frontends.pytorch.capture.values.choices import MOST_CASES, Case, Choice, cases_of, one_of
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList
from deploykit.frontends.pytorch.variables import SYMBOLIC

_ABSENT = "<a run-time key>"


def plain(key: Any, table: Any, may_add: bool) -> Any:
    """Any key that the table lacks is as good as another, unless it `may_add` that one."""
    key = as_number(key)
    parts = leaves(key) if isinstance(key, tuple) else [key]
    if not any(isinstance(part, (Choice, SymbolicList, *SYMBOLIC)) for part in parts):
        return key
    if isinstance(key, Choice):
        return one_of((holds, plain(each, table, may_add)) for holds, each in key._cases())
    for number in (part for part in parts if isinstance(part, SYMBOLIC)):
        unroll_loops_of(recording().sizes.dim(number))
    if may_add and (few := _enumerated(key)) is not None:
        return one_of(few)
    cases, is_found = _matches(key, table)
    if may_add and is_found is not True:
        raise refusal(
            "may add a key to a dict that is only known at run time, such as a time step. "
            "Keep the items in a list, or the latest in a variable."
        )
    return one_of([*cases, (torch.sym_not(is_found), _ABSENT)])


def makes_values(table: Any) -> bool:
    """Whether it minds which key it lacks."""
    return hasattr(type(table), "__missing__") and not isinstance(table, Counter)


def member(kind: Any, value: Any) -> Any:
    """Of an enum, by a run-time value. Some kinds make members that they do not list."""
    if kind._missing_.__func__ is vars(Enum)["_missing_"].__func__:
        cases, is_found = _matches(value, [each.value for each in kind])
        raise_unless(is_found, ValueError("no such member"))
        return lifted(kind, one_of(cases))
    if (few := _enumerated(value)) is None:
        raise refusal(f"makes a {kind.__name__} from a number that may have many values. Keep the number itself.")
    return lifted(kind, one_of(few))


def _matches(value: Any, candidates: Iterable[Any]) -> tuple[list[Case], Any]:
    cases = [(truth(_are_equal(value, each)), each) for each in list(candidates) if not isinstance(each, Tensor)]
    return cases, truth(reduce(either, [holds for holds, _ in cases], False))


@always_followed
def _are_equal(a: Any, b: Any) -> Any:
    return a == b


def _enumerated(key: Any) -> list[Case] | None:
    """None if it may have too many values."""
    if isinstance(key, tuple):
        cases: list[Case] = [(True, ())]
        for own in map(_enumerated, key):
            if own is None or len(own) * len(cases) > MOST_CASES:
                return None
            cases = [(both(holds, also), (*front, part)) for holds, front in cases for also, part in own]
        return cases
    if isinstance(key, torch.SymBool):
        return [(key, True), (torch.sym_not(key), False)]
    if not isinstance(key, SYMBOLIC):
        return None if any(isinstance(each, (SymbolicList, *SYMBOLIC)) for _, each in cases_of(key)) else cases_of(key)
    least, most = recording().sizes.bounds(recording().sizes.dim(key))
    return [(key == n, n) for n in range(least, most + 1)] if most - least < MOST_CASES else None
