"""`and`, `or`, `not`, `==`, `is` and `in`, for which Python would insist on a plain bool."""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import choose
from deploykit.frontends.pytorch.capture.branching.lifting import has_unsure_keys, lifted, with_keys
from deploykit.frontends.pytorch.capture.python import lists, searching
from deploykit.frontends.pytorch.capture.python.arrays import Array, is_numpys
from deploykit.frontends.pytorch.capture.python.iterators import taken
from deploykit.frontends.pytorch.capture.python.objects import is_made_anew, is_run_time, own_method
from deploykit.frontends.pytorch.capture.python.plain_values import plain
from deploykit.frontends.pytorch.capture.python.sequences import length
from deploykit.frontends.pytorch.capture.python.subscripts import INDEXED
from deploykit.frontends.pytorch.capture.rewriting.following import call, followed
from deploykit.frontends.pytorch.capture.tracing import sizes
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, form, recording, refusal
from deploykit.frontends.pytorch.capture.values.choices import Choice, narrowed, refuse_undefined
from deploykit.frontends.pytorch.capture.values.readings import Message, Reading
from deploykit.frontends.pytorch.capture.values.symbolic_lists import Range, is_symbolic
from deploykit.frontends.pytorch.tables import CONSTANTS, SEQUENCES, is_record_class
from deploykit.frontends.pytorch.variables import MISSING, SYMBOLIC, is_same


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
    if type(a) is type(b) and is_record_class(type(a)) and type(a).__eq__ is object.__eq__:
        return _identical(a, b)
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


def _compared_names(value: Any, method: str = "__eq__") -> list[Any] | None:
    """Of a dict, or of a dataclass that is compared by its fields."""
    if type(value) in (dict, defaultdict):
        return list(value)
    code = getattr(getattr(type(value), method), "__code__", None)
    is_by_fields = dataclasses.is_dataclass(type(value)) and code is not None and code.co_filename == "<string>"
    return [field.name for field in dataclasses.fields(value) if field.compare] if is_by_fields else None


def unequal(a: Any, b: Any) -> Any:
    def differ(a: Any, b: Any) -> Any:
        is_own = all(isinstance(x, (tuple, dict, *SEQUENCES)) or _compared_names(x) is not None for x in (a, b))
        is_own |= any(isinstance(x, SYMBOLIC) for x in (a, b))
        is_own |= is_record_class(type(a)) and type(a).__ne__ is object.__ne__
        return negated(_equal(a, b)) if is_own and not any(isinstance(x, Tensor) for x in (a, b)) else a != b

    return _asked(differ, a, b)


def ordered(relation: str, a: Any, b: Any) -> Any:
    """`<` and its like, by their names in `operator`."""

    def compared(a: Any, b: Any) -> Any:
        if type(a) is type(b) and (names := _compared_names(a, f"__{relation}__")) and not isinstance(a, dict):
            a, b = (tuple(getattr(x, name) for name in names) for x in (a, b))
        if any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list)) and is_run_time((a, b)):
            return searching.in_order(relation, a, b)
        method = getattr(type(a), f"__{relation}__")
        if type(a) is type(b) and getattr(method, "__module__", "") == "functools":  # `total_ordering` has made it
            return followed(method)(a, b)
        return getattr(operator, relation)(a, b)

    return lifted(compared, a, b)


def identical(a: Any, b: Any) -> Any:
    """`is`"""
    return _asked(_identical, a, b)


def _identical(a: Any, b: Any) -> Any:
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Reading | Message) and other is None:
            return False
        if not isinstance(one, tuple | list | dict):
            refuse_undefined(one)
        if isinstance(one, torch.SymBool) and isinstance(other, bool):
            return not is_numpys(one) and (one if other else negated(one))
        if id(one) in recording().origins.promoted and isinstance(other, NUMBERS):
            raise refusal("uses `is` on a number whose type a branch or a loop decides. Use `==`.")
        if isinstance(one, SYMBOLIC) and isinstance(other, NUMBERS) and form(one) == form(other) and a is not b:
            if isinstance(one, torch.SymFloat):
                raise refusal("uses `is` on a float. Use `==`.")
            return one == other  # as for the small integers that name modes
        if a is not b and isinstance(other, Tensor) and _may_be_one_tensor(one, other):
            raise refusal("asks whether two tensors are one object, which a branch or a loop decides. Keep a flag.")
        if a is not b and type(a) is type(b) and (is_made_anew(one) or _may_be_one_tuple(a, b)):
            raise refusal("asks whether two variables are one object, which a branch or a call decides. Keep a flag.")
    return a is b


def _may_be_one_tuple(a: Any, b: Any) -> bool:
    """A branch, a loop or a call passes on a tuple's items, and makes a new one of them."""
    return isinstance(a, tuple) and (is_run_time((a, b)) or is_same(a, b))


def _may_be_one_tensor(one: Any, other: Tensor) -> bool:
    """Each time that a list of dynamic length is asked for an item, it gives a new view."""
    origins, is_view = recording().origins, recording().constants.is_marked_view
    return id(one) in origins.received or (is_view(one) and (is_view(other) or id(other) in origins.items))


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
    items = container if isinstance(container, INDEXED) else ()
    if isinstance(container, str) or not (is_run_time((item, items)) or any(map(is_made_anew, (item, *items)))):
        return item in container
    if isinstance(item, torch.SymInt) and isinstance(container, range):
        least, most = sorted((container[0], container[-1])) if container else (1, 0)
        return sizes.both(sizes.both(item >= least, item <= most), (item - least) % abs(container.step) == 0)
    result: Any = False
    for each in plain(container):
        result = either(result, lambda each=each: item is each or truth(equal(item, each)))  # type: ignore[misc]
    return result
