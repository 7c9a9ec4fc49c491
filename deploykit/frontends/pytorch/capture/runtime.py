"""What rewritten code calls in place of Python's own syntax."""

import dataclasses
import inspect
import itertools
import operator
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from types import CodeType, GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.frontends.pytorch.capture.branching.branches import (
    Attempt,
    branch,
    choose,
    cleaned_up,
    models_own,
    raise_unless,
)
from deploykit.frontends.pytorch.capture.branching.lifting import (
    for_each_case,
    has_unsure_keys,
    lifted,
    with_attribute,
    with_keys,
)
from deploykit.frontends.pytorch.capture.calls import callee
from deploykit.frontends.pytorch.capture.carrying.loops import guarded, iterations, repeats
from deploykit.frontends.pytorch.capture.python import keys, lists, searching
from deploykit.frontends.pytorch.capture.python.arrays import Array, from_numpy, refuse_write
from deploykit.frontends.pytorch.capture.python.changing import item_to_change
from deploykit.frontends.pytorch.capture.python.iterators import Once, made_from, not_none, opened, taken
from deploykit.frontends.pytorch.capture.python.lists import repeated
from deploykit.frontends.pytorch.capture.python.objects import (
    OF_A_MODULE,
    as_template,
    as_unchanging,
    assignable,
    formatted,
    is_run_time,
    is_unwatched,
    own_method,
)
from deploykit.frontends.pytorch.capture.python.searching import in_order
from deploykit.frontends.pytorch.capture.python.sequences import length, listed
from deploykit.frontends.pytorch.capture.rewriting.following import call
from deploykit.frontends.pytorch.capture.tracing import sizes
from deploykit.frontends.pytorch.capture.tracing.conditions import require, truth
from deploykit.frontends.pytorch.capture.tracing.constants import leaves
from deploykit.frontends.pytorch.capture.tracing.findings import RestartCapture
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, form, recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import (
    UNUSED,
    Choice,
    cases_of,
    is_unordered,
    narrowed,
    refuse_undefined,
    refuse_unordered,
)
from deploykit.frontends.pytorch.capture.values.symbolic_lists import (
    Range,
    SymbolicList,
    is_long,
    is_symbolic,
)
from deploykit.frontends.pytorch.internals import is_traced
from deploykit.frontends.pytorch.tables import CONSTANTS, SEQUENCES, contents_of, is_record_class
from deploykit.frontends.pytorch.user_code import is_users
from deploykit.frontends.pytorch.variables import (
    MISSING,
    SYMBOLIC,
    Snapshot,
    StandIn,
    is_same,
    may_be_missing,
    variables_of,
)

__all__ = [
    "UNUSED",
    "Attempt",
    "as_template",
    "assignable",
    "branch",
    "callee",
    "choose",
    "cleaned_up",
    "formatted",
    "guarded",
    "in_order",
    "iterations",
    "repeated",
    "repeats",
    "require",
    "truth",
]
_INDEXED = (tuple, *SEQUENCES, nn.ModuleList, nn.ParameterList)
_ENDLESS = (GeneratorType, itertools.count, itertools.cycle, itertools.repeat)  # for all that is known
_KEYED = (dict, nn.ModuleDict, nn.ParameterDict)


def scope(closure: Any) -> AbstractContextManager[None]:
    for _, cell in variables_of(closure):
        if isinstance((contents_of(cell) or {}).get(""), SymbolicList) and is_users(closure.__code__.co_filename):
            raise refusal("is given a list of dynamic length with `*`. Give it the list itself.")
    return recording().scope(closure)


def assigned(variable: Any, value: Any) -> Any:
    """`:=`, of the variable that a lambda names."""
    ((_, cell),) = variables_of(variable)
    cell.cell_contents = value
    return value


def decided(test: Any) -> bool:
    if not isinstance(holds := truth(test), bool):
        _step_through(sys._getframe(1).f_code)
        raise refusal("branches on a run-time value inside a generator. Return a list from a plain function.")
    return holds


def plain(value: Any) -> Any:
    """For Python's own `for`."""
    value = narrowed(listed(value) if isinstance(value, Tensor) else taken(opened(value), is_early=True))
    refuse_unordered(not_none(value))
    if isinstance(value, Choice) or is_symbolic(value) or (isinstance(value, dict) and has_unsure_keys(value)):
        _step_through(sys._getframe(1).f_code)
        raise refusal(
            "takes apart what is only known at run time, in a way that cannot be followed. Use `for` and `if`."
        )
    return value


def _step_through(code: CodeType) -> None:
    """Next time, if it is a generator."""
    stepped, key = recording().findings.stepped, (code.co_filename, code.co_name)
    if code.co_flags & inspect.CO_GENERATOR and key not in stepped:
        stepped.add(key)
        raise RestartCapture


def merged_in(value: Any) -> Any:
    """What `**` or `|` takes the items of."""
    changes_kind = is_unordered(value) and type(value) is not dict
    return plain(value) if changes_kind or (isinstance(value, dict) and has_unsure_keys(value)) else value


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
        raise refusal("matches what is only known at run time against classes, mappings or `*`. Use `if`.")
    return subject


def is_sequence(subject: Any, count: int) -> Any:
    """`case [a, b]`"""

    def fits(case: Any) -> Any:
        return isinstance(case, Sequence) and not isinstance(case, str | bytes | bytearray) and length(case) == count

    return lifted(fits, subject)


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


class _Subscripted:
    def __init__(self, subject: Any, item_at: Callable[[Any, Any], Any] = lists.indexed) -> None:
        self._subject, self._item_at = subject, item_at

    def __getitem__(self, index: Any) -> Any:
        return lifted(_subscript, self._subject, index, operator.getitem, self._item_at)

    def __setitem__(self, index: Any, item: Any) -> None:
        lifted(_subscript, self._subject, index, operator.setitem, lists.assign, [extended(item)])
        recording().check_copies()

    def __delitem__(self, index: Any) -> None:
        lifted(_subscript, self._subject, index, operator.delitem, lists.delete)


def _subscript(subject: Any, index: Any, native: Any, symbolic: Any, items: Any = ()) -> Any:
    if own := own_method(subject, f"__{native.__name__}__"):
        return call(own, index, *items)
    if isinstance(subject, _KEYED):
        if items and "__builtins__" in subject:
            raise refusal("assigns a variable through `globals()`. Declare it with `global`.")
        key = keys.plain(index, subject, may_add=bool(items) or keys.makes_values(subject))
        return lifted(_at_key, subject, key, native, items)
    if isinstance(subject, np.ndarray) and is_run_time((leaves(index), items)):
        if items:
            refuse_write()
        return Array(from_numpy(subject))[index]
    if isinstance(subject, str) and is_run_time(index):
        subject = tuple(subject)
    if isinstance(subject, _INDEXED):
        index = index.item() if isinstance(index, Tensor) else index
        if is_symbolic(subject) or any(isinstance(part, SYMBOLIC) or is_traced(part) for part in leaves(index)):
            return symbolic(subject, index * 1 if isinstance(index, torch.SymBool) else index, *items)
        if isinstance(index, int) and isinstance(subject, (tuple, *SEQUENCES)):
            raise_unless(-len(subject) <= index < len(subject), IndexError("index out of range"))
    return native(subject, index, *items)


def _at_key(table: Any, key: Any, native: Any, items: Any) -> Any:
    """Where a key is set again, its place depends on whether it was there."""
    is_last = bool(items) and isinstance(table, dict) and is_same(key, next(reversed(table), key))
    return with_keys(table, [] if is_last else [key], lambda: native(table, key, *items))


def attribute(owner: Any, name: str) -> Any:
    """Where it may be unset, Python raises an error or asks the class."""
    if owner is None and not hasattr(None, name):
        raise models_own(AttributeError(f"'NoneType' object has no attribute '{name}'"))
    value = getattr(owner, name)
    if is_unwatched(owner, name):
        return as_unchanging(value, OF_A_MODULE)
    return with_attribute(owner, name, lambda: getattr(owner, name)) if may_be_missing(value) else value


def indexable(subject: Any) -> Any:
    return _Subscripted(subject) if isinstance(subject, (Choice, str, np.ndarray, *_INDEXED, *_KEYED)) else subject


def with_changing_items(subject: Any) -> Any:
    return _Subscripted(subject, item_to_change) if isinstance(subject, (Choice, *SEQUENCES)) else indexable(subject)


def extended(value: Any) -> Any:
    """What `+`, `+=` or `*` gave. They take a deque's run for one item, and so overfill it."""
    if any(isinstance(each, deque) and is_symbolic(each) for _, each in cases_of(value)):
        lifted(lists.METHODS["extend"], value, [])
    return value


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


def both(value: Any, *rest: Callable[[], Any]) -> Any:
    """`and`"""
    if not rest:
        return value
    is_bool = isinstance(value, torch.SymBool)
    return choose(value, lambda: both(rest[0](), *rest[1:]), lambda: False if is_bool else narrowed(value))


def either(value: Any, *rest: Callable[[], Any]) -> Any:
    """`or`"""
    if not rest:
        return value
    is_bool = isinstance(value, torch.SymBool)
    return choose(value, lambda: True if is_bool else narrowed(value), lambda: either(rest[0](), *rest[1:]))


def negated(value: Any) -> Any:
    return torch.sym_not(truth(value))


def chained(left: Any, *links: tuple[Callable[[Any, Any], Any], Callable[[], Any]]) -> Any:
    """`a < b < c`"""
    (test, operand), *rest = links
    holds = test(left, right := operand())
    return both(truth(holds), lambda: truth(chained(right, *rest))) if rest else holds


def equal(a: Any, b: Any) -> Any:
    return _asked(_equal, a, b)


def _asked(test: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Of a choice among constants, or of whether a choice is None, the tags tell without a branch."""
    choice, other = (a, b) if isinstance(a, Choice) else (b, a)
    if not isinstance(choice, Choice) or not isinstance(other, CONSTANTS):
        return lifted(test, a, b)
    is_for_none = other is None and test is _identical
    if not all(isinstance(x, CONSTANTS) or (is_for_none and x is not MISSING) for x in choice._values()):
        return lifted(test, a, b)
    cases = choice._cases()
    hits = [holds for holds, value in cases if test(value, other)]
    return len(hits) == len(cases) or truth(reduce(sizes.either, hits, False))


def _equal(a: Any, b: Any) -> Any:
    """Python would ask each pair of items in two sequences for a bool."""
    if isinstance(a, Range) != isinstance(b, Range):
        a, b = (Range(x) if isinstance(x, range) else x for x in (a, b))
    if unsure := [x for x in (a, b) if isinstance(x, dict) and has_unsure_keys(x)]:
        return with_keys(unsure[0], list(unsure[0]), lambda: _equal(a, b))
    if type(a) is type(b) and (names := _compared_names(a)) is not None:
        part = operator.getitem if isinstance(a, dict) else getattr
        is_alike = not isinstance(a, dict) or a.keys() == b.keys()
        return is_alike and _equal(*([part(x, name) for name in names] for x in (a, b)))
    kinds = [next((kind for kind in (Range, tuple, *SEQUENCES) if isinstance(x, kind)), None) for x in (a, b)]
    if Range in kinds and kinds[0] is not kinds[1]:
        return False
    if kinds[0] is None or kinds[0] is not kinds[1]:
        is_mixed = isinstance(a, SYMBOLIC) != isinstance(b, SYMBOLIC)
        return False if is_mixed and any(x is None or isinstance(x, str) for x in (a, b)) else a == b
    if is_symbolic(a) or is_symbolic(b):
        run, fixed = (a, plain(b)) if is_symbolic(a) else (b, a)
        return both(
            length(run) == len(fixed), lambda: _equal([lists.indexed(run, n) for n in range(len(fixed))], list(fixed))
        )
    result: Any = len(a) == len(b)
    for one, other in zip(a, b, strict=False):
        result = both(result, lambda one=one, other=other: one is other or truth(equal(one, other)))  # type: ignore[misc]
    return result


def _compared_names(value: Any) -> list[Any] | None:
    """Of a dict, or of a dataclass that is compared by its fields."""
    if type(value) in (dict, defaultdict):
        return list(value)
    code = getattr(type(value).__eq__, "__code__", None)
    is_by_fields = dataclasses.is_dataclass(type(value)) and code is not None and code.co_filename == "<string>"
    return [field.name for field in dataclasses.fields(value) if field.compare] if is_by_fields else None


def unequal(a: Any, b: Any) -> Any:
    def differ(a: Any, b: Any) -> Any:
        is_own = all(isinstance(x, (tuple, dict, *SEQUENCES)) or _compared_names(x) is not None for x in (a, b))
        is_own |= any(isinstance(x, SYMBOLIC) for x in (a, b))
        return negated(_equal(a, b)) if is_own and not any(isinstance(x, Tensor) for x in (a, b)) else a != b

    return _asked(differ, a, b)


def identical(a: Any, b: Any) -> Any:
    """`is`"""
    return _asked(_identical, a, b)


def _identical(a: Any, b: Any) -> Any:
    for one, other in ((a, b), (b, a)):
        if not isinstance(one, tuple | list | dict):
            refuse_undefined(one)
        if isinstance(one, torch.SymBool) and isinstance(other, bool):
            return one if other else negated(one)
        if id(one) in recording().promoted and isinstance(other, NUMBERS):
            raise refusal("uses `is` on a number whose type a branch or a loop decides. Use `==`.")
        if isinstance(one, SYMBOLIC) and isinstance(other, NUMBERS) and form(one) == form(other) and a is not b:
            if isinstance(one, torch.SymFloat):
                raise refusal("uses `is` on a float. Use `==`.")
            return one == other  # as for the small integers that name modes
        if a is not b and isinstance(other, Tensor) and _may_be_one_tensor(one, other):
            raise refusal("asks whether two tensors are one object, which a branch or a loop decides. Keep a flag.")
        if a is not b and type(a) is type(b) and (recording().is_copy(one) or id(one) in recording().read_items):
            raise refusal("asks whether two variables are one object, which a branch or a call decides. Keep a flag.")
    return a is b


def _may_be_one_tensor(one: Any, other: Tensor) -> bool:
    """Each time that a list of dynamic length is asked for an item, it gives a new view."""
    current = recording()
    is_view = current.constants.is_marked_view
    return id(one) in current.received or (is_view(one) and (is_view(other) or id(other) in current.items))


def contained(item: Any, container: Any) -> Any:
    """`in`"""
    return lifted(_contained, item, container)


def _contained(item: Any, container: Any) -> Any:
    if is_symbolic(container := taken(container, is_early=True)):
        return searching.METHODS["count"](container, item) > 0
    if isinstance(container, Tensor | Array):
        return truth((container == item).any())
    is_record = is_record_class(type(container)) and hasattr(container, "__contains__")
    if is_record or own_method(container, "__contains__"):  # Python would insist on a plain bool
        return truth(call(container.__contains__, item))
    if isinstance(container, dict) and not is_run_time(item):
        return with_keys(container, [item], lambda: item in container)
    if isinstance(container, str) or not is_run_time((item, container if isinstance(container, _INDEXED) else ())):
        return item in container
    if isinstance(item, torch.SymInt) and isinstance(container, range):
        least, most = sorted((container[0], container[-1])) if container else (1, 0)
        return sizes.both(sizes.both(item >= least, item <= most), (item - least) % abs(container.step) == 0)
    result: Any = False
    for each in plain(container):
        result = either(result, lambda each=each: item is each or truth(equal(item, each)))  # type: ignore[misc]
    return result
