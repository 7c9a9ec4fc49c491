"""Python's functions of sequences, for those whose length is only known at run time."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import choose, raise_unless
from deploykit.frontends.pytorch.capture.branching.lifting import lifted
from deploykit.frontends.pytorch.capture.python import lists
from deploykit.frontends.pytorch.capture.python.arrays import Array, unwrapped
from deploykit.frontends.pytorch.capture.python.iterators import (
    Lazy,
    Once,
    early,
    from_early_items,
    generating,
    opened,
    taken,
)
from deploykit.frontends.pytorch.capture.python.lists import as_symbolic, held
from deploykit.frontends.pytorch.capture.python.objects import is_run_time, own_method
from deploykit.frontends.pytorch.capture.rewriting.following import always_followed, call, followed
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.recording import NUMBERS, boxed, recording, refusal
from deploykit.frontends.pytorch.capture.values import symbolic_lists
from deploykit.frontends.pytorch.capture.values.items import Item
from deploykit.frontends.pytorch.capture.values.symbolic_lists import (
    Range,
    SymbolicList,
    is_symbolic,
    length_of,
    spread,
)
from deploykit.frontends.pytorch.capture.values.widening import as_promoted, may_be_int
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.tables import is_record_class
from deploykit.frontends.pytorch.variables import SYMBOLIC
from deploykit.symbolic import dims

_MOST_TAKEN = 1024
_COMPENSATES = sys.version_info >= (3, 12)  # whether `sum` does


def _run_of(sequence: Any) -> SymbolicList | None:
    """None for a sequence that Python can go through as usual."""
    if isinstance(sequence, Array):
        return sequence.rows()
    if isinstance(sequence, Tensor | Spectrum) or is_symbolic(sequence):
        return as_symbolic(sequence)
    return as_symbolic(sequence) if isinstance(sequence, range) and symbolic_lists.is_long(len(sequence)) else None


def _is_run_time(sequence: Any) -> bool:
    return _run_of(sequence) is not None


def listed(sequence: Any) -> Any:
    sequence = taken(opened(sequence))
    is_stack = isinstance(sequence, Tensor | Spectrum | Array)
    return spread(run) if is_stack and (run := _run_of(sequence)) is not None else sequence


def length(sequence: Any) -> Any:
    if isinstance(sequence, Tensor | Spectrum):
        recording().origins.note_read(sequence)
        return sequence.shape[0]
    if is_record_class(type(sequence)) and isinstance(own := getattr(sequence, "__len__", None), MethodType):
        return own()  # from which Python would insist on an int
    if is_symbolic(sequence) and own_method(sequence, "__len__"):
        raise refusal(
            "asks a list of dynamic length for a `len` of its own. Keep the list in an attribute of its class."
        )
    sizes = recording().sizes
    return sizes.number(sizes.pinned(length_of(sequence))) if is_symbolic(sequence) else len(sequence)


def counting(*bounds: Any) -> Any:
    numbers = [x.item() if isinstance(x, Tensor) else x for x in unwrapped(bounds)]
    if not any(isinstance(x, SYMBOLIC) for x in numbers):
        return range(*numbers)
    sizes = recording().sizes
    start, stop, step = map(sizes.dim, [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3])
    if dims.low(step) < 0 <= dims.high(step):
        require(sizes.number(step) > 0)
    span, stride = (start - stop, -step) if dims.high(step) < 0 else (stop - start, step)
    return Range(spread(symbolic_lists.counted(start, sizes.most(dims.ceil_div(span, stride), 0), step)))


def _as_iterator(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The functions here give lists, where Python's give iterators."""

    def make(*sequences: Any) -> Any:
        made = lifted(function, *sequences, **kwargs)
        return made if isinstance(made, Iterator | Tensor) else Once(made)

    return from_early_items(make, *map(opened, args))


def _numbered(iterable: Any, start: Any = 0) -> Any:
    if isinstance(iterable := opened(iterable), Once) and isinstance(iterable.source, Lazy):
        return generating(_counting_up, iterable, start)
    return _as_iterator(_enumerate, iterable, start)


def _counting_up(items: Any, number: Any) -> Iterator[tuple[Any, Any]]:
    for item in items:
        yield number, item
        number = number + 1


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (run := _run_of(iterable)) is None:
        return enumerate(iterable, start)
    return spread(SymbolicList(run.length, lambda index: (recording().sizes.number(index) + start, run.at(index))))


def _zip(*sequences: Any, strict: bool = False) -> Any:
    if is_symbolic(sequences):  # `zip(*pairs)`
        columns, sample = held(sequences), sample_of(sequences[0])
        return [
            spread(symbolic_lists.rows(x, not isinstance(like, Tensor)))
            for x, like in zip(columns, sample, strict=True)
        ]
    if not any(map(_is_run_time, sequences)):
        return zip(*sequences, strict=strict)
    most = min(dims.high(run.length) for x in sequences if (run := _run_of(x)) is not None)
    sequences = tuple(_taken(x, most + strict) if isinstance(x, Iterator) else x for x in sequences)
    found = [as_symbolic(x if isinstance(x, Tensor | Spectrum | range) else list(listed(x))) for x in sequences]
    sizes, lengths = recording().sizes, [run.length for run in found if run is not None]
    for other in lengths[1:] if strict else ():
        raise_unless(sizes.number(other - lengths[0]) == 0, ValueError("zip() of different lengths"))
    shortest = reduce(sizes.least, lengths)
    return spread(SymbolicList(shortest, lambda index: tuple(run.at(index) for run in found if run is not None)))


def _taken(items: Iterator[Any], most: int) -> list[Any]:
    """The first of an iterator's items, which may have no end."""
    if isinstance(items, itertools.count):
        start, step = (first := next(items)), next(items) - first
        if isinstance(step, int):
            return [symbolic_lists.counted(start, most, step)]
        raise refusal("counts in floats beside a dynamic length. Use `enumerate`, and scale its index.")
    if len(taken := early(partial(list, itertools.islice(items, min(most, _MOST_TAKEN + 1))))) > _MOST_TAKEN:
        raise refusal("pairs a dynamic length with an iterator that may have no end. Use `enumerate`, and an index.")
    return taken


def _reversed(sequence: Any) -> Any:
    if isinstance(sequence, Tensor):
        return sequence.flip(0)
    if isinstance(sequence, range | Array):
        return Once(sequence[::-1])
    return Once(symbolic_lists.backwards(sequence)) if is_symbolic(sequence) else reversed(sequence)


def _map(function: Callable[..., Any], *sequences: Any) -> Any:
    sequences = tuple(map(opened, sequences))
    if not any(isinstance(x, Once) or _is_run_time(x) for x in sequences):
        return map(partial(call, function), *sequences)
    if sequences[1:]:
        return _applying(lambda row: call(function, *row), _as_iterator(_zip, *sequences))
    return _applying(function, *sequences)


@always_followed
def _applying(function: Callable[[Any], Any], items: Any) -> Any:
    return (function(item) for item in items)


def _filter(test: Any, items: Any) -> Any:
    return _passing(test or bool, items)


@always_followed
def _passing(test: Any, items: Any) -> Any:
    return (item for item in items if test(item))


def reduced(sequence: Any, reduction: Callable[[Tensor], Tensor]) -> Any:
    """Of a tensor's rows, or of a list with a run in it."""
    if isinstance(sequence, Tensor):
        return reduction(sequence)
    result = reduction(stack := held(sequence))
    return result if isinstance(stack, Array) or holds_tensors(sequence) else result.item()


def holds_tensors(sequence: Any) -> bool:
    return any(isinstance(sample_of(item), Tensor | Spectrum) for item in sequence)


def sample_of(item: Any) -> Any:
    return item.at(0) if isinstance(item, SymbolicList) else item


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(iterable, Tensor) or is_symbolic(iterable := listed(iterable)):
        if not isinstance(iterable, Tensor) and (item := Item.of(iterable)) and any(item.labels):  # an `IntEnum`
            return _reduce(operator.add, iterable, start)
        if isinstance(iterable, Tensor) or holds_tensors(iterable) or not isinstance(start, NUMBERS):
            total = reduced(iterable, _sum_of_rows)
            return total if isinstance(start, int) and start == 0 else start + total
    else:
        iterable = list(iterable)
        is_numeric = all(isinstance(x, NUMBERS) for x in (start, *iterable))
        if not (_COMPENSATES and is_numeric and any(isinstance(x, torch.SymFloat) for x in iterable)):
            return sum(iterable, start)
    total = reduced(terms := [start, *iterable], lambda stack: sum_in_order(stack, _COMPENSATES))
    has_float = any(not (may_be_int(x) or isinstance(x, SymbolicList)) for x in terms)
    return as_promoted(total, isinstance(total, torch.SymFloat) and not has_float)


def _sum_of_rows(stack: Any) -> Any:
    """`+` keeps a narrow integer type, which `Tensor.sum` widens."""
    return stack.sum(0).to(stack.dtype) if isinstance(stack, Tensor) and stack.dtype != torch.bool else stack.sum(0)


def sum_in_order(numbers: Tensor, compensates: bool) -> Tensor:
    """As Python adds floats, so that a tie falls the same way. It may add what each step rounded away at the end."""
    if not isinstance(numbers, Tensor) or not numbers.is_floating_point():
        return numbers.sum(0)
    totals = numbers.cumsum(0)
    if not compensates:
        return totals[-1]
    before, added, after = totals[:-1], numbers[1:], totals[1:]
    lost = torch.where(before.abs() >= added.abs(), before - after + added, added - after + before).sum()
    return torch.where(lost.isfinite(), totals[-1] + lost, totals[-1])


def _reduce(function: Callable[[Any, Any], Any], items: Any, *initial: Any) -> Any:
    return followed(_folded)(function, [*initial, *listed(items)])


def _folded(function: Callable[[Any, Any], Any], items: list[Any]) -> Any:
    total = items[0]
    for item in items[1:]:
        total = function(total, item)
    return total


def _islice(items: Any, *bounds: Any) -> Any:
    if not is_run_time(bounds) and not _is_run_time(items):
        return itertools.islice(items, *bounds)
    return lists.indexed(list(listed(items)), slice(*bounds))


def _pairwise(items: Any) -> Any:
    return _zip(items, _islice(items, 1, None)) if _is_run_time(items) else itertools.pairwise(items)


def _chain(*sequences: Any) -> Any:
    return chained(sequences) if any(map(_is_run_time, sequences)) else itertools.chain(*sequences)


@always_followed
def chained(sequences: Any) -> Any:
    return (item for each in sequences for item in each)


def _groupby(items: Any, key: Any = None) -> Any:
    if not is_run_time(items := items if isinstance(items, Iterator) else list(listed(items))):
        return itertools.groupby(items, key and partial(call, key))
    return _groups(items, key)


@always_followed
def _groups(items: list[Any], key: Any) -> Any:
    keys = [key(item) for item in items] if key else items
    starts = [place for place in range(len(keys)) if place == 0 or keys[place] != keys[place - 1]]
    spans, count = itertools.pairwise([*starts, len(keys)]), len(keys)
    return ((keys[start], iter(items[_up_to(count, start) : _up_to(count, end)])) for start, end in spans)


def _up_to(most: Any, place: Any) -> Any:
    """Numbers lose their bounds in a list, and what a loop makes of each group needs one."""
    return recording().item(boxed(place), 0, recording().sizes.dim(most)) if isinstance(place, SYMBOLIC) else place


def _while_passing(test: Any, items: Any) -> Iterator[Any]:
    for item in items:
        if not test(item):
            return
        yield item


def _accumulated(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total = initial
    if initial is not None:
        yield total
    for item in iterable:
        total = item if total is None else func(total, item) if func else total + item
        yield total


def _iter(sequence: Any, *sentinel: Any) -> Any:
    if isinstance(sequence := opened(sequence), Once):
        return sequence
    return Once(items) if is_symbolic(items := listed(sequence)) else iter(items, *sentinel)


def _next(iterator: Any, *default: Any) -> Any:
    if not isinstance(iterator, Once):
        if id(iterator) in recording().snapshot([]).objects:
            raise refusal("steps an iterator that outlives the call. Keep a counter, and index a list with it.")
        return next(iterator, *default)

    def refilled(items: Any) -> Once:
        iterator.source = lifted(lambda items: list(listed(items)), items)
        return iterator

    from_early_items(refilled, iterator)
    if not default:
        raise_unless(iterator.source, StopIteration())
    return choose(iterator.source, lambda: lifted(lists.METHODS["pop"], iterator.source, 0), lambda: default[0])


SEQUENCES: dict[Any, Callable[..., Any]] = {
    enumerate: _numbered,
    filter: _filter,
    iter: _iter,
    itertools.accumulate: partial(generating, _accumulated),
    itertools.chain: partial(_as_iterator, _chain),
    itertools.groupby: partial(_as_iterator, _groupby),
    itertools.islice: partial(_as_iterator, _islice),
    itertools.pairwise: partial(_as_iterator, _pairwise),
    itertools.takewhile: partial(generating, _while_passing),
    len: length,
    list: lambda items=(): list(listed(items)),
    map: _map,
    next: _next,
    range: counting,
    reduce: _reduce,
    reversed: _reversed,
    sum: _sum,
    tuple: lambda items=(): tuple(listed(items)),
    zip: partial(_as_iterator, _zip),
}
