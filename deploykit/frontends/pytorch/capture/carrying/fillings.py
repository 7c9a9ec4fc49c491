"""Tensors and lists whose size varies from one iteration or call to the next."""

from collections import deque
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.carrying.variants import Carrier, Leaf, Variant
from deploykit.frontends.pytorch.capture.python.lists import indexed
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.definitions import Peaks, Stamp
from deploykit.frontends.pytorch.capture.tracing.recording import recording
from deploykit.frontends.pytorch.capture.tracing.windows import Tail, padded, tail_of, view, with_tail
from deploykit.frontends.pytorch.capture.values.choices import Composite, built
from deploykit.frontends.pytorch.capture.values.items import Column, Item
from deploykit.frontends.pytorch.capture.values.stamps import carried_peaks, peaks_of, stamped
from deploykit.frontends.pytorch.capture.values.symbolic_lists import (
    forgotten,
    length_of,
    spread,
    unreadable,
)
from deploykit.frontends.pytorch.events import Region, Window
from deploykit.frontends.pytorch.variables import SYMBOLIC, is_same
from deploykit.symbolic.dims import UNBOUNDED, Dim, Symbol, substitute
from deploykit.symbolic.sizes import symbols


class Cached(Variant):
    """A tensor that is made from dynamic dimensions alone, such as a table of positions. Only those are kept."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._constants, self._sizes = tensor, recording().constants, recording().sizes
        self._axes = {size: axis for axis, size in enumerate(Column.of(tensor).shape) if isinstance(size, Symbol)}

    @classmethod
    def of(cls, tensor: Tensor) -> "Cached | None":
        current, cached = recording(), cls(tensor)
        own = {current.sizes.expressions[symbol] for symbol in cached._axes}
        numbers = [x for x in current.constants.sources(tensor) if isinstance(x, SYMBOLIC)]
        is_whole = all(
            isinstance(x, torch.SymInt) and symbols(current.sizes.dim(x)) <= cached._axes.keys() for x in numbers
        )
        return cached if own and own == current.constants.symbols(tensor) and is_whole else None

    def fits(self, tree: Any) -> bool:
        if not isinstance(tree, Tensor) or tree.dim() != self._tensor.dim():
            return False
        with recording().inside(Region()):  # only a trial
            return recording().constants.are_equal(self._made(self.flattened(tree)), tree, is_same)

    def widened(self, tree: Any, carrier: Carrier) -> Variant | None:
        shape: list[Any] = [size if isinstance(size, int) else None for size in self._tensor.shape]
        return FillingTensor(shape, self._tensor).widened(tree, carrier)

    def leaves(self) -> list[Leaf]:
        return [Leaf(f".size_{axis}", (), torch.int64, True, 0) for axis in self._axes.values()]

    def flattened(self, tree: Any) -> list[Any]:
        return [tree.shape[axis] for axis in self._axes.values()]

    def value(self, leaves: Iterator[Any], carrier: Carrier) -> Any:
        return self._made([next(leaves) for _ in self._axes])

    def _made(self, numbers: list[Any]) -> Tensor:
        """By the calls that an earlier attempt at the capture noted."""
        now = recording().sizes
        values: Any = dict(zip(self._axes, map(now.dim, numbers), strict=True))
        return self._constants.repeated(self._tensor, lambda x: now.number(substitute(self._sizes.dim(x), values)), {})


class Filling(Variant):
    """Its length varies. Without a capacity only that length is kept, and the last items, if those are read."""

    capacity: Dim | None = None
    invariant: Any = None  # which has shown that capacity, if it took a search
    has_no_bound = False  # whether the search for one has failed
    least = 0  # of its length
    kept = wanted = 0  # of its last items, while it has no capacity

    @property
    def can_be_bounded(self) -> bool:
        raise NotImplementedError

    @property
    def _room(self) -> Dim:
        return self.kept if self.capacity is None else self.capacity

    def settle(self) -> bool:
        """It will have no capacity. Whether it is to keep more of its last items."""
        keeps_more, self.kept, self.has_no_bound = self.wanted > self.kept, self.wanted, True
        return keeps_more

    def _keeps_last(self, count: int) -> bool:
        self.wanted = max(self.wanted, count)
        return max(count, 1) <= self.kept

    def _count(self, suffix: str = ".count") -> Leaf:
        most = UNBOUNDED if self.capacity is None else self.capacity
        return Leaf(suffix, (), torch.int64, True, self.least, most, self)

    def _in_room(self, x: Tensor, axis: int) -> Tensor:
        """The check is for a state that a caller has set, and that no stream reaches."""
        current = recording()
        assert self.capacity is not None
        room, length = current.sizes.number(self.capacity), x.shape[axis]
        if not current.sizes.is_nonnegative(self.capacity - current.sizes.dim(length)):
            x = view(x, Window(axis, 0, current.sizes.least(self.capacity, current.sizes.dim(length))))
            with current.sizes.assuming(current.sizes.assumed):  # it says nothing new
                require(length <= room)
        return current.may_alias(padded(x, axis, room), x)

    def _unbounded(self, carrier: Carrier) -> str:
        return (
            f"`{carrier.name}`, which changes its size {carrier.between} with no bound that can be proved. "
            "Keep only its last items, as `deque(maxlen=n)` and `[-n:]` do, or start it at its full size."
        )


class FillingTensor(Filling):
    def __init__(self, shape: list[Dim | None], like: Tensor, may_be_empty: bool = True) -> None:
        """If it is never empty, `x[-1:]` has one row, and so broadcasts."""
        self.shape, self.dtype = shape, like.dtype  # None where it varies
        self.least = int(not may_be_empty and _has_values(like))
        self._sources: list[Tail] | None = None
        self.axes = [axis for axis, size in enumerate(shape) if size is None]
        own = {symbol for size in like.shape if isinstance(size, SYMBOLIC) for symbol in size.node.expr.free_symbols}
        self.dimension = next((name for symbol, name in recording().dimensions.items() if symbol in own), "")

    @property
    def can_be_bounded(self) -> bool:
        """Not if two axes vary, or in a loop that adds to an endless state."""
        return len(self.axes) == 1 and not any(each.keeps_last(1) for each in self._sources or ())

    def fits(self, tree: Any) -> bool:
        return self._joined(tree) == self.shape and (not self.least or _has_values(tree))

    def widened(self, tree: Any, carrier: Carrier) -> Variant | None:
        return None if (shape := self._joined(tree)) is None else FillingTensor(shape, tree, not self.least)

    def _unbounded(self, carrier: Carrier) -> str:
        if not self.dimension or not carrier.keeps_constants:
            return super()._unbounded(carrier)
        return (
            f"`{carrier.name}`, which is kept {carrier.between} and has the dynamic dimension {self.dimension}. "
            f"Make {self.dimension} a number in [shape], or compute it anew each time. "
            f"If only long inputs make it grow, give {self.dimension} a [limit] that it already covers."
        )

    def _joined(self, tree: Any) -> list[Dim | None] | None:
        if not isinstance(tree, Tensor) or (tree.dim(), tree.dtype) != (len(self.shape), self.dtype):
            return None
        pairs = list(zip(self.shape, Column.of(tree).shape, strict=True))
        is_apart = any(n == 0 and m not in (0, None) for m, n in pairs)  # it stands for none at all
        return None if is_apart else [m if m == n else None for m, n in pairs]

    def leaves(self) -> list[Leaf]:
        if self.capacity is None and not self.kept:
            return [self._count(f".size_{axis}") for axis in self.axes]
        return [self._count(), Leaf("", tuple(self._room if n is None else n for n in self.shape), self.dtype)]

    def flattened(self, tree: Any) -> list[Any]:
        counts = [tree.shape[axis] for axis in self.axes]
        if self.capacity is not None:
            return [*counts, self._in_room(tree, self.axes[0])]
        if self._sources is None:  # a loop keeps as much as the state that it starts from, and tells that what it needs
            self._sources = [tail] if (tail := tail_of(tree)) else []
            self.wanted = max([self.wanted, *(each.kept for each in self._sources)])
        if not self.kept:
            return counts
        last = tree[(*[slice(None)] * self.axes[0], slice(-self.kept, None))]
        return [*counts, recording().may_alias(padded(last, self.axes[0], self.kept), last)]

    def value(self, leaves: Iterator[Any], carrier: Carrier) -> Any:
        current, sizes = recording(), recording().sizes
        shape = [next(leaves) if size is None else sizes.number(size) for size in self.shape]
        if self.capacity is not None:
            return view(next(leaves), Window(self.axes[0], 0, sizes.dim(shape[self.axes[0]])))
        whole = current.unavailable(self._unbounded(carrier), (shape, self.dtype))
        if len(self.axes) != 1:
            return whole
        kept = Window(self.axes[0], 0, sizes.least(sizes.dim(shape[self.axes[0]]), self.kept))
        last = view(next(leaves) if self.kept else whole, kept)
        return with_tail(whole, Tail(kept.axis, last, self.kept, self._keeps_last))

    def _keeps_last(self, count: int) -> bool:
        sources, self._sources = self._sources, []  # one may lead back to this
        answers = [super()._keeps_last(count), *(each.keeps_last(count) for each in sources or ())]
        self._sources = sources
        return all(answers)


class FillingList(Filling):
    def __init__(
        self, like: Any, item: Item | None, is_mixed: bool, is_shared: bool = False, lengths: Set[Dim] = frozenset()
    ) -> None:
        """`item` is None while it has been empty, or if its items `is_mixed`. It has had those `lengths`."""
        self.like, self.item, self._is_mixed = Composite(like, {}), item, is_mixed
        self._is_shared, self._is_endless, self._lengths = is_shared, False, lengths
        self.capacity = like.maxlen if isinstance(like, deque) and item else None
        # One that is always full needs no count.
        self._is_full = bool(item) and len(lengths) == 1 and all(isinstance(n, int) for n in lengths)
        if self._is_full:
            (self.capacity,) = lengths

    @property
    def can_be_bounded(self) -> bool:
        return self.item is not None and not self._is_endless and getattr(self.like.like, "maxlen", None) is None

    def fits(self, tree: Any) -> bool:
        if not isinstance(tree, Composite) or not self.like.is_like(tree.like) or tree.is_shared > self._is_shared:
            return False
        if self._is_full and length_of(list(tree.items.values())) != self.capacity:
            return False
        item = Item.of(_items(tree))
        return self._is_mixed or not tree.items or bool(item and self.item and self.item.joined(item) == self.item)

    def widened(self, tree: Any, carrier: Carrier) -> Variant | None:
        if not isinstance(tree, Composite) or not self.like.is_like(tree.like):
            return None
        lengths = {*self._lengths, length_of(list(tree.items.values()))}
        if self.fits(tree):
            self._lengths = lengths
            return self
        item = Item.of(_items(tree)) if tree.items else self.item
        item = item and item.joined(self.item or item)
        is_steady = item is not None and all(carrier.is_steady(n) for column in item.columns for n in column.shape)
        is_mixed = self._is_mixed or (bool(tree.items) and not is_steady)
        return FillingList(tree.like, None if is_mixed else item, is_mixed, self._is_shared or tree.is_shared, lengths)

    def leaves(self) -> list[Leaf]:
        columns = self.item.columns if self.item and (self.kept or self.capacity is not None) else ()
        suffixes = [f"_{place}" if columns[1:] else "" for place in range(len(columns))]
        stacks = [Leaf(name, (self._room, *x.shape), x.dtype) for name, x in zip(suffixes, columns, strict=True)]
        return stacks if self._is_full else [self._count(), *stacks]

    def flattened(self, tree: Any) -> list[Any]:
        items, stacks = _items(tree), []
        if (front := forgotten(items)) and front.keeps_last and self.capacity is None:
            self._is_endless |= front.keeps_last(0)  # a loop adds to a state that has been found to be
        if self.item and self.capacity is not None:
            stacks = [self._in_room(stack, 0) for stack in self.item.stacks(items)]
        elif self.item and self.kept:
            last = self.item.stacks(indexed(items, slice(-self.kept, None)))
            stacks = [recording().may_alias(padded(stack, 0, self.kept), stack) for stack in last]
        return stacks if self._is_full else [recording().sizes.number(length_of(items)), *stacks]

    def peaks(self, tree: Any) -> Peaks:
        return peaks_of(_items(tree))

    def value(self, leaves: Iterator[Any], carrier: Carrier) -> Any:
        container = built(Composite(self.like.like, dict(enumerate(self._runs(leaves, carrier)))))
        if self._is_shared:
            carrier.note_shared(container)
        return container

    def _runs(self, leaves: Iterator[Any], carrier: Carrier) -> list[Any]:
        sizes = recording().sizes
        if self._is_full and self.item:
            return list(spread(self.item.run([next(leaves) for _ in self.item.columns], self._room)))
        count = sizes.dim(next(leaves))
        if self.item is None:
            reason = (
                f"`{carrier.name}`, a list whose length changes {carrier.between}, and whose items are not all alike. "
                "Keep tensors of one fixed shape in it, or numbers."
            )
            return [unreadable(count, reason)]
        peaks = carried_peaks(count, [place for place, column in enumerate(self.item.parts) if column.is_number])
        if self.capacity is not None:
            return [stamped(self.item.run([next(leaves) for _ in self.item.columns], count), peaks)]
        kept = sizes.least(count, self.kept)
        front = replace(self.item.unavailable(count - kept, self._unbounded(carrier)), keeps_last=self._keeps_last)
        front = stamped(front, {place: Stamp(peak, kept) for place, peak in peaks.items()})
        if not self.kept:
            return [front]
        return [front, stamped(self.item.run([next(leaves) for _ in self.item.columns], kept), peaks)]


def _has_values(x: Tensor) -> bool:
    return all(recording().sizes.is_nonnegative(size - 1) for size in Column.of(x).shape)


def _items(tree: Composite) -> list[Any]:
    return [built(item) for item in tree.items.values()]
