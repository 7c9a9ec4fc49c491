"""Python's ways to search and to order a list, for items that are only known at run time.

Most are plain Python, whose loops and branches are captured as the user's are.
"""

import bisect
import heapq
import statistics
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import choose, raise_unless
from deploykit.frontends.pytorch.capture.branching.lifting import lifted
from deploykit.frontends.pytorch.capture.python import lists
from deploykit.frontends.pytorch.capture.python.arrays import Array, as_numpys, is_numpys, unwrapped
from deploykit.frontends.pytorch.capture.python.iterators import opened, taken
from deploykit.frontends.pytorch.capture.python.numbers import is_measured, simplified
from deploykit.frontends.pytorch.capture.python.objects import is_run_time
from deploykit.frontends.pytorch.capture.python.powers import as_wide
from deploykit.frontends.pytorch.capture.python.sequences import holds_tensors, length, listed, reduced, sample_of
from deploykit.frontends.pytorch.capture.rewriting.following import always_followed
from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, as_tensor, boxed, recording, refusal
from deploykit.frontends.pytorch.capture.tracing.sizes import both, either, is_whole
from deploykit.frontends.pytorch.capture.values.choices import cases_of
from deploykit.frontends.pytorch.capture.values.items import Item
from deploykit.frontends.pytorch.capture.values.mixing import note_either
from deploykit.frontends.pytorch.capture.values.symbolic_lists import is_symbolic, rows, spread, stacked
from deploykit.frontends.pytorch.capture.values.widening import as_promoted, may_be_int
from deploykit.frontends.pytorch.tables import fill


def _are_scalars(items: Any) -> bool:
    """Whether one tensor can hold them, so that no loop is needed."""
    item = Item.of(items)
    if item is None or not item.structure.is_leaf() or not item.is_plain:
        return False
    return all(n == 1 for n in item.columns[0].shape)


def _are_mixed(items: Any) -> bool:
    """Whether they may be numbers of several types."""
    return not isinstance(items, Tensor) and (item := Item.of(items)) is not None and any(item.are_promoted)


@always_followed
def _each(function: Callable[[Any], Any], items: Any) -> list[Any]:
    return [function(item) for item in items]


@always_followed
def _picked(items: Any, places: Any) -> list[Any]:
    return [items[place] for place in places]


@always_followed
def _paired(keys: Any, items: Any) -> list[Any]:
    return list(zip(keys, items, strict=True))


@always_followed
def _part_of_key(place: int) -> Callable[[Any], Any]:
    return lambda pair: pair[0][place]


@always_followed
def _precedes(a: Any, b: Any) -> Any:
    """`a < b`, where Python would ask each pair of items in two tuples for a bool."""
    if isinstance(a, tuple | list):
        return _precedes(a[0], b[0]) or (a[0] == b[0] and _precedes(a[1:], b[1:])) if a and b else bool(b)
    return bool(a < b)


@always_followed
def in_order(relation: str, a: Any, b: Any) -> Any:
    """Of tuples or lists. The relation has its name in `operator`."""
    if relation.startswith("g"):
        a, b = b, a
    return _precedes(a, b) or (relation.endswith("e") and a == b)


@always_followed
def _best(items: Any, keys: Any, is_greatest: bool) -> Any:
    best, record = items[0], keys[0]
    for item, key in zip(items[1:], keys[1:], strict=True):
        if _precedes(record, key) if is_greatest else _precedes(key, record):
            best, record = item, key
    return best


def _extreme(builtin: Any, *args: Any, key: Any = None, **kwargs: Any) -> Any:
    """The first item wins unless a later one is beyond it, which NaN never is."""
    items, is_greatest = args if len(args) > 1 else args[0], builtin is max
    if key is not None or not isinstance(items, Tensor):
        items = list(listed(items))
    if "default" in kwargs:
        return choose(length(items) > 0, lambda: _extreme(builtin, items, key=key), lambda: kwargs["default"])
    raise_unless(length(items) > 0, ValueError("the sequence is empty"))
    if key is not None:
        return _best(items, _each(key, items), is_greatest)
    if isinstance(items, Tensor) or (is_symbolic(items) and _are_scalars(items)):
        return as_promoted(reduced(items, partial(_extreme_row, is_greatest)), _are_mixed(items))
    if all(isinstance(value, (Tensor, *NUMBERS)) for item in items for _, value in cases_of(item)):
        result = reduce(partial(lifted, _extreme_of_two, is_greatest), items)
        recording().findings.passes_on_numpys |= any(map(is_numpys, items))
        return as_numpys(result) if all(map(is_numpys, items)) else result
    return _best(items, items, is_greatest)


def _extreme_row(is_greatest: bool, stack: Tensor) -> Tensor:
    values = torch.where(stack.isnan(), stack[:1], stack) if stack.is_floating_point() else stack
    return recording().may_alias(values.amax(0) if is_greatest else values.amin(0), stack)


def _extreme_tensor(is_greatest: bool, a: Any, b: Any) -> Tensor:
    current, old, new = recording(), as_tensor(a), as_tensor(b)
    if old.is_floating_point() or new.is_floating_point():
        result = torch.where(new > old if is_greatest else new < old, new, old)
    else:  # such as lengths, whose formulas this keeps
        result = (torch.maximum if is_greatest else torch.minimum)(old, new)
    if numbers := [x for x in (a, b) if not isinstance(x, Tensor) or id(x) in current.origins.promoted]:
        is_computed = any(isinstance(x, torch.SymFloat) or id(x) in current.origins.computed for x in numbers)
        note_either(result, is_computed)
    return current.may_alias(result, a, b)


def _extreme_of_two(is_greatest: bool, a: Any, b: Any) -> Any:
    if _are_kept_apart(a, b):
        return choose(b > a if is_greatest else b < a, lambda: b, lambda: a)
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return _extreme_tensor(is_greatest, a, b)
    if as_wide(a) is not a or as_wide(b) is not b:
        result = _extreme_of_two(is_greatest, torch.sym_float(as_wide(a)), torch.sym_float(as_wide(b)))
        return torch.sym_int(result) if not is_greatest and is_whole(a) and is_whole(b) else result
    if is_measured(a) or is_measured(b):
        result = _extreme_tensor(is_greatest, boxed(a, torch.float64), boxed(b, torch.float64)).item()
        recording().sizes.note_computed(result, max if is_greatest else min, a, b)
        return _of_either_type(result, a, b)
    if not is_run_time((a, b)):
        return max(a, b) if is_greatest else min(a, b)
    if all(isinstance(x, bool | torch.SymBool) for x in (a, b)):
        return either(a, b) if is_greatest else both(a, b)
    result = (torch.sym_max if is_greatest else torch.sym_min)(*(x * 1 for x in (a, b)))
    return simplified(result) if isinstance(result, torch.SymInt) else _of_either_type(result, a, b)


def _are_kept_apart(a: Any, b: Any) -> bool:
    takes = recording().takes
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return takes(Precaution.NUMBERS_APART_FROM_TENSORS) and isinstance(a, Tensor) != isinstance(b, Tensor)
    return takes(Precaution.KINDS_OF_NUMBER_APART) and may_be_int(a) != may_be_int(b)


def _of_either_type(result: Any, a: Any, b: Any) -> Any:
    """`max(0, x)` is an int where it is 0."""
    is_new = isinstance(result, torch.SymFloat) and result is not a and result is not b
    return as_promoted(result, is_new and (may_be_int(a) or may_be_int(b)))


def _quantifier(of_rows: Any, of_two: Any, empty: bool, items: Any) -> Any:
    if isinstance(items, Tensor) or is_symbolic(items := listed(taken(opened(items), is_early=True))):
        return of_rows(items if isinstance(items, Tensor) else stacked(items)).item()
    result, rest, is_over = empty, iter(items), False

    def following() -> Any:
        nonlocal is_over
        is_over = (item := next(rest, rest)) is rest
        return empty if is_over else truth(item)

    while result is not (not empty) and not is_over:
        if isinstance(items, Iterator):  # making an item may have effects, and Python stops once it has the answer
            result = choose(torch.sym_not(result) if empty else result, lambda: not empty, following)
        else:
            result = of_two(result, following())
    return result


def _have_no_ties(keys: list[Any]) -> bool:
    """That run-time values would have to break."""
    firsts = [x[:1] for x in keys if isinstance(x, tuple) and is_run_time(x)]
    return all(firsts.count(x) == 1 for x in firsts)


def _sorted(items: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    if isinstance(items, Tensor) and key is None:
        return list(spread(rows(items.sort(0, reverse)[0])))
    items = list(listed(items))
    keys = items if key is None else _each(key, items)
    if not is_run_time([x[:1] if isinstance(x, tuple) else x for x in keys]) and _have_no_ties(keys):
        return [items[place] for place in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)]
    if isinstance(sample_of(keys[0]), Array):  # numpy's scalars
        keys, key = _each(unwrapped, keys), unwrapped
    if isinstance(first := sample_of(keys[0]), tuple) and Item.of(keys):  # each sort keeps the order of the one before
        pairs = _paired(keys, items)
        for place in reversed(range(len(first))):
            pairs = _sorted(pairs, key=_part_of_key(place), reverse=reverse)
        return _each(itemgetter(1), pairs)
    if not _are_scalars(keys):
        raise refusal("sorts by run-time values that are not single numbers. Give it a `key` that returns one number.")
    values, order = lists.held(keys).sort(dim=0, descending=reverse, stable=True)
    if key is None and not _are_mixed(items):
        return list(spread(rows(values, as_numbers=not holds_tensors(items))))
    return _picked(items, Tensor.tolist(order.flatten()))


@always_followed
def _matches(items: Any, value: Any) -> list[Any]:
    return [bool(item == value) for item in items]


def _equal_to(items: Any, value: Any) -> Tensor:
    """Whether each item is."""
    if not items or not _are_scalars([*items, value]):
        return stacked(_matches(items, value)) if items else torch.zeros(0, dtype=torch.bool)
    stack = lists.held([*items, value]).flatten()
    return stack[:-1] == stack[-1]


def _count(items: Any, value: Any) -> Any:
    return recording().item(_equal_to(list(items), value).sum(), 0, recording().sizes.dim(length(items)))


def _index(items: Any, value: Any, *bounds: Any) -> Any:
    if bounds:
        raise refusal("gives `index` a start, among run-time values. Slice the list first.")
    found, sizes = _equal_to(list(items), value), recording().sizes
    raise_unless(found.any(), ValueError("the value is not in the list"))
    return recording().item(found.long().argmax(), 0, sizes.most(sizes.dim(length(items)) - 1, 0))


def _mode(data: Any) -> Any:
    raise_unless(items := list(listed(data)), statistics.StatisticsError("no mode for empty data"))
    return _extreme(max, items, key=items.count)


@always_followed
def _bisect(is_right: bool, items: Any, value: Any) -> Any:
    return sum([not value < item if is_right else bool(item < value) for item in items])


def _bisection(original: Any, items: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not is_run_time((items, value)):
        return original(items, value, *args, **kwargs)
    return _bisect(original is bisect.bisect_right, items, value)


@always_followed
def _insort(place_of: Any, items: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    key = kwargs.get("key")
    items.insert(place_of(items, key(value) if key else value, *args, **kwargs), value)


def _of_heap(original: Any, *args: Any) -> Any:
    if is_run_time(args):
        raise refusal("keeps run-time values in a heap. Keep them in a sorted list, with `bisect.insort`.")
    return original(*args)


@always_followed
def _first_of_sorted(is_largest: bool, n: Any, iterable: Any, key: Any = None) -> list[Any]:
    return sorted(iterable, key=key, reverse=is_largest)[: max(n, 0)]


_HEAPS = heapq.heapify, heapq.heappop, heapq.heappush, heapq.heappushpop, heapq.heapreplace
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    all: partial(_quantifier, torch.all, both, True),
    any: partial(_quantifier, torch.any, either, False),
    max: partial(_extreme, max),
    min: partial(_extreme, min),
    sorted: _sorted,
    heapq.nlargest: partial(_first_of_sorted, True),
    heapq.nsmallest: partial(_first_of_sorted, False),
    statistics.mode: _mode,
    bisect.insort_left: partial(_insort, bisect.bisect_left),
    bisect.insort_right: partial(_insort, bisect.bisect_right),
    **{function: partial(_bisection, function) for function in (bisect.bisect_left, bisect.bisect_right)},
    **{function: partial(_of_heap, function) for function in _HEAPS},
}
# For a list, a tuple or a deque, where it or what is looked for holds a run-time value.
METHODS: dict[str, Callable[..., Any]] = {
    "count": _count,
    "index": _index,
    "remove": lambda items, value: lists.delete(items, _index(items, value)),
    "sort": lambda items, **options: fill(items, dict(enumerate(_sorted(items, **options)))),
}
