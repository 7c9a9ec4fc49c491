"""A `set` or a `Counter` that is made from a list of run-time values."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.python import searching
from deploykit.frontends.pytorch.capture.python.iterators import Once, OwnCollection
from deploykit.frontends.pytorch.capture.python.lists import held
from deploykit.frontends.pytorch.capture.python.objects import is_run_time
from deploykit.frontends.pytorch.capture.python.sequences import length, listed
from deploykit.frontends.pytorch.capture.rewriting.following import always_followed
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, recording, refusal
from deploykit.frontends.pytorch.capture.values.items import Column, Item
from deploykit.frontends.pytorch.capture.values.symbolic_lists import length_of
from deploykit.symbolic import dims

_count = searching.METHODS["count"]
# CPython's table for a set that is made from a list: each size, and the count of values at which it takes the next.
_TABLES = ((8, 5), (32, 19), (128, 77), (512, 307))
_NEIGHBOURS = 9  # the slots after a value's own that are tried before it jumps


@always_followed
def _firsts(items: Any) -> list[Any]:
    """Each value once, in the order in which they first come."""
    return [item for place, item in enumerate(items) if items.index(item) == place]


@always_followed
def _in_table(values: Tensor, size: int) -> Tensor:
    """In the order of the slots that they take, which decides a tie in `max(set(votes), key=votes.count)`."""
    every, taken = torch.arange(size), torch.zeros(size, dtype=torch.bool)
    slots = []
    for value in values:
        bits = torch.where(value == -1, -2, value)
        start = bits % size
        while not (free := _tried(start, every) & ~taken).any():
            bits = bits // 32 % 2**59
            start = (start * 5 + 1 + bits) % size
        slots.append(free.long().argmax())
        taken = taken | (every == slots[-1])
    return values[torch.stack(slots).argsort()] if slots else values


def _tried(start: Tensor, every: Tensor) -> Tensor:
    last = torch.where(start + _NEIGHBOURS < len(every), start + _NEIGHBOURS, start)
    return (start <= every) & (every <= last)


def _as_python_orders(values: Tensor, most: int) -> Tensor:
    placed = 0
    for size, full in _TABLES:
        if placed <= most:
            ordered = torch.cat([_in_table(values[:full], size), values[full:]])
            values = torch.where(boxed(values.shape[0] >= placed), ordered, values)
        placed = full
    return values


@always_followed
def _present(items: Any, candidates: Any) -> list[Any]:
    return [value for value in candidates if value in items]


class _Distinct(OwnCollection):
    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __len__(self) -> Any:
        return length(_firsts(self._items))

    def __contains__(self, value: Any) -> Any:
        return _count(self._items, value) > 0

    def __iter__(self) -> Any:
        item, most = Item.of(self._items), dims.high(recording().sizes.pinned(length_of(self._items)))
        columns = item.columns if item and item.is_plain and item.structure.is_leaf() else ()
        if not self._items or columns == (Column((), torch.bool, True),):
            return Once(_present(self._items, (False, True)))
        if columns != (Column((), torch.int64, True),) or most >= _TABLES[-1][1]:
            self._refuse()  # the hash of a string differs from one run of Python to the next
        return Once(Tensor.tolist(_as_python_orders(held(_firsts(self._items)), most)))

    def _refuse(self, *_: Any) -> NoReturn:
        raise refusal(
            "uses a set or a Counter of run-time values for more than counting. Use the list itself, as in "
            "`max(votes, key=votes.count)`."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # what a library asks of any object
            raise AttributeError(name)
        self._refuse()

    __eq__ = __le__ = __ge__ = __and__ = __or__ = __sub__ = __setitem__ = _refuse


class _Tally(_Distinct):
    def __getitem__(self, value: Any) -> Any:
        return _count(self._items, value)

    def __iter__(self) -> Any:
        return Once(self.keys())

    def keys(self) -> list[Any]:
        return _firsts(self._items)

    @always_followed
    def values(self) -> list[Any]:
        return [self[value] for value in self]

    @always_followed
    def items(self) -> list[Any]:
        return [(value, self[value]) for value in self]

    @always_followed
    def get(self, value: Any, default: Any = None) -> Any:
        return self[value] or default

    @always_followed
    def most_common(self, n: int | None = None) -> list[Any]:
        if n != 1:
            return _most_common(self, n)
        pairs = [(value, self[value]) for value in self._items]
        return [max(pairs, key=itemgetter(1))] if pairs else []


@always_followed
def _most_common(counter: Any, n: int | None = None) -> list[Any]:
    return sorted(counter.items(), key=itemgetter(1), reverse=True)[:n]


def _gathered(kind: type, stand_in: type, items: Any = (), /, **kwargs: Any) -> Any:
    if isinstance(items, dict):
        return kind(items, **kwargs)
    items = list(listed(items))
    is_plain = not is_run_time([x for x in items if not isinstance(x, Tensor)])  # a tensor goes by its identity
    return kind(items, **kwargs) if is_plain else stand_in(items)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    set: partial(_gathered, set, _Distinct),
    Counter: partial(_gathered, Counter, _Tally),
    Counter.most_common: _most_common,
}
