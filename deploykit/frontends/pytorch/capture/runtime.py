"""What rewritten code calls in place of Python's own syntax."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import GeneratorType
from typing import Any

from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import (
    Attempt,
    branch,
    choose,
    cleaned_up,
    models_own,
    raise_unless,
)
from deploykit.frontends.pytorch.capture.branching.lifting import for_each_case, has_unsure_keys, lifted, with_attribute
from deploykit.frontends.pytorch.capture.calls import callee
from deploykit.frontends.pytorch.capture.carrying.loops import guarded, iterations, repeats
from deploykit.frontends.pytorch.capture.python.arrays import Array
from deploykit.frontends.pytorch.capture.python.comparisons import (
    both,
    chained,
    contained,
    either,
    equal,
    identical,
    negated,
    ordered,
    unequal,
)
from deploykit.frontends.pytorch.capture.python.iterators import Once, made_from, opened
from deploykit.frontends.pytorch.capture.python.lists import repeated
from deploykit.frontends.pytorch.capture.python.objects import (
    OF_A_MODULE,
    as_template,
    as_unchanging,
    assignable,
    fail_if_unset,
    formatted,
    is_unwatched,
)
from deploykit.frontends.pytorch.capture.python.plain_values import decided, merged_in, plain, step_through
from deploykit.frontends.pytorch.capture.python.sequences import length, listed
from deploykit.frontends.pytorch.capture.python.subscripts import extended, indexable, with_changing_items
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.recording import recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import UNUSED, Choice
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList, is_long, is_symbolic
from deploykit.frontends.pytorch.tables import contents_of
from deploykit.frontends.pytorch.user_code import is_users
from deploykit.frontends.pytorch.variables import SYMBOLIC, Snapshot, StandIn, may_be_missing, variables_of

__all__ = [
    "UNUSED",
    "Attempt",
    "as_template",
    "assignable",
    "both",
    "branch",
    "callee",
    "chained",
    "choose",
    "cleaned_up",
    "contained",
    "decided",
    "either",
    "equal",
    "extended",
    "formatted",
    "guarded",
    "identical",
    "indexable",
    "iterations",
    "merged_in",
    "negated",
    "ordered",
    "plain",
    "repeated",
    "repeats",
    "step_through",
    "truth",
    "unequal",
    "with_changing_items",
]
_ENDLESS = (GeneratorType, itertools.count, itertools.cycle, itertools.repeat)  # for all that is known


def scope(closure: Any) -> AbstractContextManager[None]:
    for _, cell in variables_of(closure):
        if isinstance((contents_of(cell) or {}).get(""), SymbolicList) and is_users(closure.__code__.co_filename):
            raise refusal("is given a list of dynamic length with `*`. Give it the list itself.")
    return recording().scope(closure)


def looks_up_a_special_name() -> bool:
    """Whether the `__getattribute__` that asks, or one that has called it, was given a name such as `__class__`."""
    frame: Any = sys._getframe(1)
    while frame.f_back.f_code.co_name == "__getattribute__":
        frame = frame.f_back
    return str(frame.f_locals.get(frame.f_code.co_varnames[1])).startswith("__")


def assigned(variable: Any, value: Any) -> Any:
    """`:=`, of the variable that a lambda names."""
    ((_, cell),) = variables_of(variable)
    cell.cell_contents = value
    return value


def spreading(function: Any) -> Callable[..., Any]:
    """For a call that ends in `**table`. It is made for each table that a branch may have left there."""

    def call(*args: Any, _spread_: Any, **kwargs: Any) -> Any:
        return lifted(lambda table: function(*args, **kwargs, **merged_in(table)), _spread_)

    return call


def displayed(empty: Any, stars: tuple[bool, ...], *parts: Any) -> Any:
    """`[*items, item]`, or such a tuple."""

    def joined(*sequences: Any) -> Any:
        return type(empty)(item for each in sequences for item in (each if is_symbolic(each) else plain(each)))

    return lifted(
        joined, *(listed(part) if is_starred else [part] for is_starred, part in zip(stars, parts, strict=True))
    )


def matched(subject: Any) -> Any:
    """For Python's own `match`, which looks inside it with `is` and `isinstance`."""
    slots = Snapshot([("", [subject])]).contents.values()
    if any(isinstance(x, (StandIn, *SYMBOLIC)) for each in slots for x in leaves(list(each.values()))):
        raise refusal("matches what is only known at run time against `*` or `**`. Use `if`.")
    return subject


def is_sequence(subject: Any, count: int) -> Any:
    """`case [a, b]`"""

    def fits(case: Any) -> Any:
        return isinstance(case, Sequence) and not isinstance(case, str | bytes | bytearray) and length(case) == count

    return lifted(fits, subject)


def is_mapping(subject: Any) -> Any:
    """`case {"key": a}`"""
    return lifted(isinstance, subject, Mapping)


def field_at(subject: Any, kind: type, place: int) -> Any:
    """`case Kind(a, b)`. A built-in type, as in `case float(a)`, has no fields and matches whole."""
    return attribute(subject, kind.__match_args__[place]) if hasattr(kind, "__match_args__") else subject


def asserted(test: Any) -> None:
    raise_unless(test, AssertionError())


def unpacked(value: Any, count: int, star: int | None) -> tuple[Any, ...]:
    """`a, b = value`. The target at the place `star` gets a list of the items that the others leave."""
    if isinstance(value := listed(value), Choice):
        return for_each_case(value, lambda case: unpacked(case, count, star))
    items = list(value if is_symbolic(value) else plain(value))
    fits = length(items) == count if star is None else length(items) >= count - 1
    raise_unless(fits, ValueError("too many or too few values to unpack"))
    if star is None:
        return tuple(indexable(items)[place] for place in range(count))
    places = [*range(star), slice(star, star + 1 - count or None), *range(star + 1 - count, 0)]
    return tuple(indexable(items)[place] for place in places)


def attribute(owner: Any, name: str) -> Any:
    """Where it may be unset, Python raises an error or asks the class."""
    if owner is None and not hasattr(None, name):
        raise models_own(AttributeError(f"'NoneType' object has no attribute '{name}'"))
    if name == "__class__":
        return callee(type)(owner)
    if isinstance(owner, Choice):
        return lifted(attribute, owner, name)
    fail_if_unset(owner, name)
    value = getattr(owner, name)
    if is_unwatched(owner, name):
        return as_unchanging(value, OF_A_MODULE)
    return with_attribute(owner, name, lambda: getattr(owner, name)) if may_be_missing(value) else value


class AttributeTarget:
    """An attribute, as the target of `+=` or `del`."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name

    @property
    def value(self) -> Any:
        return merged_in(attribute(self._owner, self._name))

    @value.setter
    def value(self, value: Any) -> None:
        setattr(assignable(self._owner, self._name), self._name, extended(value))

    @value.deleter
    def value(self) -> None:
        callee(delattr)(self._owner, self._name)


def start_gathering(results: Any) -> None:
    """A comprehension gathers its results in a list or a dict that its loops and branches can see."""
    recording().gathering.append(results)
    recording().scopes.append(lambda: results)


def gather(item: Any) -> None:
    recording().gathering[-1].append(item)


def gather_at(key: Any, value: Any) -> None:
    indexable(recording().gathering[-1])[key] = value


def gathered(*_: Any) -> Any:
    recording().scopes.pop()
    return recording().gathering.pop()


def as_set(items: list[Any]) -> Any:
    return callee(set)(items)


def generated(
    sequence: Any, lazy: Callable[[Any], Any], eager: Callable[[Any], Any], is_nested: bool, has_filter: bool
) -> Any:
    """A generator expression."""
    sequence = listed(sequence) if isinstance(sequence, Array) else opened(sequence)
    is_tensor = isinstance(sequence, Tensor) or (isinstance(sequence, range) and is_long(len(sequence)))
    is_unsure = isinstance(sequence, Choice | Once) or (isinstance(sequence, dict) and has_unsure_keys(sequence))
    if (
        is_tensor
        or is_unsure
        or is_symbolic(sequence)
        or ((is_nested or has_filter) and not isinstance(sequence, _ENDLESS))
    ):
        return made_from(sequence, eager, is_nested)
    return lazy(sequence)
