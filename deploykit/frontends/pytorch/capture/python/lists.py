"""Index and change lists, tuples and deques whose length, or whose index, is only known at run time."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.branching.branches import choose, raise_unless
from deploykit.frontends.pytorch.capture.tracing.findings import RestartCapture
from deploykit.frontends.pytorch.capture.tracing.recording import boxed, recording, refusal, users_line
from deploykit.frontends.pytorch.capture.tracing.sizes import both, is_whole
from deploykit.frontends.pytorch.capture.tracing.windows import MOST_KEPT, position, view, window
from deploykit.frontends.pytorch.capture.values.choices import MOST_CASES, one_of
from deploykit.frontends.pytorch.capture.values.items import Column, Item, as_item
from deploykit.frontends.pytorch.capture.values.stamps import peaks_of, stamped
from deploykit.frontends.pytorch.capture.values.symbolic_lists import (
    Range,
    SymbolicList,
    backwards,
    counted,
    forgotten,
    is_long,
    is_symbolic,
    length_of,
    rows,
    spread,
    stacked,
)
from deploykit.frontends.pytorch.capture.values.trees import tree_leaves
from deploykit.frontends.pytorch.events import Window
from deploykit.frontends.pytorch.internals import tree_unflatten
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.tables import SEQUENCES, fill
from deploykit.symbolic.dims import Dim, atoms_of

_MOST_CHOSEN = 4 * MOST_CASES  # items of a list, of which a run-time index replaces one

CHANGES_WHAT_IT_WALKS = "changes a list that a loop has yet to go through. Build a new list, or loop over a `range`."


class Preallocated:
    """`[None] * n`, which a loop then fills. Tensors hold the items, once the first has shown their shape."""

    def __init__(self, length: Dim, filler: Any) -> None:
        self._recording, self._region, self._line = recording(), recording().region, users_line()
        self._length, self._filler, self._was_read = length, filler, False
        self._item: Item | None = None
        self._shared: list[tuple[Tensor, int]] = []  # the items that Python holds too, and the writes that each had

    def run(self) -> SymbolicList:
        return SymbolicList(self._length, self._at, self._stacked, put=self._put)

    def _at(self, index: Dim) -> Any:
        if self._item is None:
            self._was_read = True
            return self._share(self._filler)
        self._refuse_written()
        item = self._item.run([view(stack, Window(0, index, 1)).clone() for stack in self._stacks], 1).at(0)
        self._share(item)
        if self._filler is not None:
            return item
        is_set = view(self._are_set, Window(0, index)).item()
        return one_of([(is_set, item), (torch.sym_not(is_set), None)])

    def _stacked(self) -> Any:
        self._refuse_written()
        if self._item is not None:
            return tree_unflatten([stack.clone() for stack in self._stacks], self._item.structure)
        self._was_read = True
        return self._filled(self._item_of(self._filler))

    def _share(self, item: Any) -> Any:
        constants = self._recording.constants
        self._shared += [(x, constants.writes[constants.key(x)]) for x in tree_leaves(item) if isinstance(x, Tensor)]
        return item

    def _refuse_written(self) -> None:
        """The stacks hold copies. What a loop carries may be the item of the iteration before."""
        constants, received = self._recording.constants, self._recording.origins.received
        carried = {Column.of(x) for x in constants.written.values() if id(x) in received}
        if any(constants.writes[constants.key(x)] != n or Column.of(x) in carried for x, n in self._shared):
            raise refusal("makes a list whose items are later written in place. Write `h = h + y`.", self._line)

    def _filled(self, item: Item) -> Any:
        length = self._recording.sizes.number(self._length)
        stacks = [stack.expand(length, *stack.shape[1:]).clone() for stack in item.stacks([self._filler])]
        return tree_unflatten(stacks, item.structure)

    def _put(self, index: Dim, value: Any) -> None:
        item = self._item_of(value)
        if self._filler is None:  # as `items[t] += y` puts back what it has written
            self._shared = [each for each in self._shared if each[0] is not value]
        self._share(as_item(value))
        if self._item is None:
            is_repeating = any(getattr(construct, "is_later", False) for construct in self._recording.open)
            self._item = item = item if self._filler is None else self._item_of(value, self._filler)
            if self._was_read and is_repeating:  # an earlier iteration may have set what was just read
                self._item_of(None)
            with self._recording.inside(self._region):
                self._stacks = item.zeros(self._length) if self._filler is None else tree_leaves(self._filled(item))
                self._are_set = torch.zeros(self._recording.sizes.number(self._length), dtype=torch.bool)
        elif self._item.joined(item) != self._item:
            self._item_of(None)
        for stack, part in zip([*self._stacks, self._are_set], [*tree_leaves(value), True], strict=True):
            view(stack, Window(0, index)).copy_(boxed(part, stack.dtype))

    def _item_of(self, *values: Any) -> Item:
        if (item := Item.of(values)) is not None and item.is_plain:
            return item
        if isinstance(self._length, int):
            self._recording.findings.plain_lists.add(self._line)
            raise RestartCapture
        raise refusal("fills a list of dynamic length with items that are not all alike. Append to an empty list.")


def repeated(items: list[Any], count: Any) -> Any:
    """`[item] * count`"""
    current = recording()
    if len(items) == 1 and is_whole(count) and users_line() not in current.findings.plain_lists:
        length = current.sizes.most(current.sizes.dim(count), 0)
        if (items[0] is None or not isinstance(length, int)) and not is_symbolic(items) and is_long(length):
            return [Preallocated(length, items[0]).run()]
    return items * (count.__index__() if isinstance(count, torch.SymInt) else count)


def as_symbolic(sequence: Any) -> SymbolicList | None:
    """None if its items cannot be reached by a run-time index."""
    sizes = recording().sizes
    if isinstance(sequence, Tensor):
        return rows(sequence)
    if isinstance(sequence, Spectrum):
        return SymbolicList(
            sizes.dim(sequence.shape[0]), lambda index: sequence.method("__getitem__", sizes.number(index))
        )
    if isinstance(sequence, range):
        return counted(sequence.start, len(sequence), sequence.step)
    if not isinstance(sequence, (tuple, *SEQUENCES)):
        return None
    kept, length = list(sequence), sizes.pinned(length_of(sequence))
    recording().walked.append((users_line(), sequence))
    if len(kept) == 1 and is_symbolic(kept):
        return kept[0] if length == kept[0].length else kept[0].part(Window(0, 0, length))
    return SymbolicList(length, lambda index: item_at(kept, index), lambda: held(kept), peaks=peaks_of(kept))


def held(sequence: Sequence[Any]) -> Any:
    """As `stacked`, where the stack is to stand for the items themselves."""
    item = Item.of(sequence)
    return stacked(sequence) if item is None else item.whole(item.stacks(sequence))


def item_at(sequence: list[Any], index: Dim) -> Any:
    sizes, total = recording().sizes, length_of(sequence)
    start: Dim = 0
    # The last items are looked for from the end, since a run before them may be empty.
    if isinstance(back := total - index, int) and 0 < back <= len(sequence) and not is_symbolic(sequence[-back:]):
        return sequence[-back]
    if _is_in_the_kept_end(sequence, index):
        return item_at(sequence[1:], index - sequence[0].length)
    for item in sequence:
        end = start + length_of([item])
        if sizes.is_nonnegative(index - start) and (end == total or sizes.is_nonnegative(end - index - 1)):
            return item.at(index - start) if isinstance(item, SymbolicList) else item
        start = end
    if (alike := Item.of(sequence)) is not None and (is_symbolic(sequence) or alike.is_plain):
        return stamped(alike.run(alike.stacks(sequence), total), peaks_of(sequence)).at(index)
    if is_symbolic(sequence):
        next(item for item in sequence if isinstance(item, SymbolicList)).at(0)  # it may say more
        raise refusal("picks among items that are not all alike by a run-time index. Keep tensors of one shape.")
    unroll_loops_of(index)
    return one_of((sizes.number(index) == place, item) for place, item in enumerate(sequence))


def _is_in_the_kept_end(items: list[Any], index: Dim) -> bool:
    if (front := forgotten(items)) is None or front.keeps_last is None:
        return False
    most = recording().sizes.bounds(length_of(items) - index)[1]
    return most <= MOST_KEPT and front.keeps_last(most)


def unroll_loops_of(index: Dim) -> None:
    """A loop of fixed length whose index picks among Python objects, such as layers, is better unrolled."""
    current = recording()
    for loop in current.open:
        if getattr(loop, "fixed_length", None) and getattr(loop, "index", None) in atoms_of(index):
            current.findings.unrolled[loop.line] = None
            raise RestartCapture


def indexed(sequence: Any, index: Any) -> Any:
    items = list(sequence)
    if not isinstance(index, slice):
        return item_at(items, place_in(items, index))
    return next((kind for kind in (Range, tuple) if isinstance(sequence, kind)), list)(_sliced(items, index))


def _sliced(items: list[Any], index: slice) -> Sequence[Any]:
    length = length_of(items)
    chosen, run = window(0, index, length), as_symbolic(items)
    assert run is not None and chosen.length is not None
    if index.step in (None, 1):  # such as `states[1:]`, which leaves a first state out
        starts = [length_of(items[:count]) for count in range(len(items) + 1)]
        if chosen.start in starts and (end := chosen.start + chosen.length) in starts[2 if forgotten(items) else 0 :]:
            return items[starts.index(chosen.start) : len(starts) - 1 - starts[::-1].index(end)]
    sizes, start = recording().sizes, chosen.start
    if chosen.step > 0 and _is_in_the_kept_end(items, start):
        run, start = as_symbolic(items[1:]) or run, start - items[0].length
    return spread(run.part(Window(0, start, sizes.pinned(sizes.most(chosen.length, 0)), chosen.step)))


def assign(sequence: Any, index: Any, value: Any) -> None:
    items = list(sequence)
    if isinstance(index, slice):
        return _splice(sequence, index, list(value))
    at, number = place_in(items, index), recording().sizes.number
    for loop in recording().open:
        is_walked = any(each is sequence for each in getattr(loop, "walked", ()))
        if is_walked and not recording().sizes.is_nonnegative(loop.index - at):  # type: ignore[attr-defined]
            raise refusal(CHANGES_WHAT_IT_WALKS)
    if len(items) == 1 and is_symbolic(items) and items[0].put:
        _refuse_copies(sequence)
        return items[0].put(at, value)
    starts = [length_of(items[:count]) for count in range(len(items))]
    for place, item in enumerate(items):
        if starts[place] == at and not isinstance(item, SymbolicList):
            return sequence.__setitem__(place, value)
    if is_symbolic(items):
        return _splice(sequence, slice(number(at), number(at + 1)), [value])
    unroll_loops_of(at)
    if len(items) > MOST_CASES // 2 and Item.of([*items, value]) and is_long(len(items)):  # a ring buffer
        return _splice(sequence, slice(number(at), number(at + 1)), [value])
    if len(items) > _MOST_CHOSEN:
        raise refusal(
            "replaces an item of a long list at a run-time index. Append to the list, or write into a tensor."
        )
    for place in range(len(items)):
        choose(number(at) == place, partial(sequence.__setitem__, place, value), lambda: None)
    return None


def _refuse_copies(sequence: Any) -> None:
    """Another list that holds its one run, or a part of that, would change with it."""
    current, run = recording(), sequence[0]
    snapshot = current.snapshot(current.scopes)
    lists = [x for x in snapshot.objects.values() if isinstance(x, SEQUENCES) and x is not sequence]
    if any(isinstance(x, SymbolicList) and (x.source or x) is run for items in lists for x in items):
        raise refusal("writes into a list of dynamic length that has been copied. Append to an empty list.")


def delete(sequence: Any, index: Any) -> None:
    if not isinstance(index, slice):
        at, number = place_in(list(sequence), index), recording().sizes.number
        index = slice(number(at), number(at + 1))
    _splice(sequence, index, [])


def _splice(sequence: Any, index: slice, new: list[Any]) -> None:
    if index.step not in (None, 1):
        raise refusal("replaces every few items of a list whose length is only known at run time. Build a new list.")
    items, sizes = list(sequence), recording().sizes
    chosen = window(0, index, length_of(items))
    start, end = chosen.start, chosen.start + sizes.most(chosen.length or 0, 0)
    before, after = (_sliced(items, part) for part in (slice(sizes.number(start)), slice(sizes.number(end), None)))
    _refill(sequence, [*before, *new, *after])


def _refill(sequence: Any, items: list[Any], keeps_last: bool = True) -> None:
    """A deque drops what it has no room for."""
    most = getattr(sequence, "maxlen", None)
    if most is not None and not recording().sizes.is_nonnegative(most - length_of(items)):
        items = list(_sliced(items, slice(-most, None) if keeps_last and most else slice(most)))
    fill(sequence, dict(enumerate(items if most is None or len(items) <= most else [as_symbolic(items)])))


def place_in(items: list[Any], index: Any) -> Dim:
    sizes, length = recording().sizes, length_of(items)
    at = position(index, length)
    if not sizes.is_nonnegative(at) or not sizes.is_nonnegative(length - at - 1):
        raise_unless(both(sizes.number(at) >= 0, sizes.number(length - at) > 0), IndexError("list index out of range"))
    return at


def _pop(sequence: Any, index: Any = -1) -> Any:
    item = indexed(sequence, index)
    delete(sequence, index)
    return item


def _rotate(ring: deque[Any], count: Any = 1) -> None:
    items, sizes = list(ring), recording().sizes
    cut = sizes.number(-sizes.dim(count) % sizes.most(length_of(items), 1))
    _refill(ring, [*_sliced(items, slice(cut, None)), *_sliced(items, slice(cut))])


def made_deque(iterable: Any = (), maxlen: Any = None) -> deque[Any]:
    _refill(made := deque[Any](maxlen=maxlen), list(iterable))
    return made


# For a list or a deque that holds a run, or is given one or a run-time index.
METHODS: dict[str, Callable[..., Any]] = {
    "append": lambda sequence, item: _refill(sequence, [*sequence, item]),
    "appendleft": lambda ring, item: _refill(ring, [item, *ring], keeps_last=False),
    "clear": lambda sequence: sequence.clear(),
    "copy": lambda sequence: sequence.copy(),
    "extend": lambda sequence, items: _refill(sequence, [*sequence, *items]),
    "extendleft": lambda ring, items: _refill(ring, [*backwards(list(items)), *ring], keeps_last=False),
    "insert": lambda sequence, index, item: _splice(sequence, slice(index, index), [item]),
    "pop": _pop,
    "popleft": lambda ring: _pop(ring, 0),
    "reverse": lambda sequence: _refill(sequence, backwards(sequence)),
    "rotate": _rotate,
}
