"""One value for each variable, from the two that the sides of a branch have left in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.tracing.conditions import truth
from deploykit.frontends.pytorch.capture.tracing.definitions import Either
from deploykit.frontends.pytorch.capture.tracing.findings import Precaution
from deploykit.frontends.pytorch.capture.tracing.recording import Construct, boxed, fits_a_tensor
from deploykit.frontends.pytorch.capture.tracing.sizes import (
    ENDLESS,
    WIDEST,
    Assumptions,
    both,
    ceiling,
    either,
    is_whole,
)
from deploykit.frontends.pytorch.capture.tracing.windows import tail_of, with_tail
from deploykit.frontends.pytorch.capture.values.choices import (
    UNUSED,
    Choice,
    Composite,
    are_same,
    built,
    cases_of,
    note_order,
    one_of,
    originals_in,
    tree_of,
)
from deploykit.frontends.pytorch.capture.values.items import Column, Item
from deploykit.frontends.pytorch.capture.values.stamps import merged_peaks, stamped
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList, forgotten, length_of, unreadable
from deploykit.frontends.pytorch.capture.values.widening import are_mixed, as_promoted
from deploykit.frontends.pytorch.events import Branch, Handle, Merged, Region
from deploykit.frontends.pytorch.internals import is_traced
from deploykit.frontends.pytorch.tables import SEQUENCES, fill
from deploykit.frontends.pytorch.variables import MISSING, SYMBOLIC, Path, Snapshot, are_aligned, is_same
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

_MOST_SYMBOLS = 8  # in the formula of a bool. A longer one gives way to a new symbol


@dataclass(frozen=True)
class Side:
    """As it ended."""

    region: Region
    assumed: Assumptions
    variables: Snapshot


class Merge:
    """Its methods take a tree from each side. UNUSED for one of them only brings the other out of its side."""

    def __init__(self, branch: Construct, event: Branch, condition: Any, sides: tuple[Side, Side], forced: bool):
        """If it is `forced`, tensors of one rank are merged whatever their sizes."""
        self._branch, self._event, self._condition, self._sides, self._forced = branch, event, condition, sides, forced
        self._recording, self._sizes = branch.recording, branch.recording.sizes
        self._made: dict[tuple[int, int], tuple[Any, ...]] = {}
        self._copied: dict[int, Any] = {}  # the containers that give way to merged ones

    def apply(self, before: Snapshot) -> None:
        """The variables are as the second side left them."""
        then, otherwise = (side.variables for side in self._sides)
        dicts = [(table, a, b) for table, a, b in then.dicts_in(otherwise) if list(a) != list(b)]
        for pair in dicts:
            note_order(*pair)
        updates = [(then, path, self._at(path)) for path in then.differences(otherwise)]
        # An object that only one side can still reach is that side's.
        for place, (own, other) in enumerate([(then, otherwise), (otherwise, then)]):
            keys = [key for key in own.contents if key not in other.objects]
            own.restore(keys)
            paths = (path for key in keys for path in self._one_sided(own, before, key))
            updates += [(own, path, self._at(path, only=place)) for path in paths]
        for snapshot, path, value in updates:
            snapshot.put(path, value)
        for table, ours, theirs in dicts:
            fill(table, {key: table[key] for key in _interleaved(ours, theirs) if key in table})
        for key, original in self._copied.items():
            if key in before.objects:
                self._recording.note_replaced(original, self._branch.line)

    def _one_sided(self, own: Snapshot, before: Snapshot, key: int) -> list[Path]:
        """Nothing, if a copy of the object has been merged in its place."""
        value, paths = own.objects[key], [(key, name) for name in own.contents[key]]
        if key in self._copied:
            return []
        if isinstance(value, SEQUENCES):
            return (
                []
                if key in before.contents and is_same(*(tuple(x.contents[key].values()) for x in (own, before)))
                else [(key,)]
            )
        return [path for path in paths if not is_same(own[path], before[path])]

    def _at(self, path: Path, only: int | None = None) -> Any:
        trees = []
        for place, side in enumerate(self._sides):
            with self._sizes.assuming(side.assumed):
                trees.append(tree_at(path, side.variables) if only in (None, place) else UNUSED)
        self._copied |= {id(x): x for tree in trees for x in originals_in(tree) if id(x) != path[0]}
        if path[1:] or only is not None:
            return built(self.merged(*trees))
        return built(self._sequences(*trees))

    def merged(self, a: Any, b: Any) -> Any:
        if a is b:
            return a
        if not isinstance(a, Choice) and not isinstance(b, Choice) and self._are_alike(a, b):
            return self._alike(a, b)
        with self._inside(0):
            ours = cases_of(a)
        with self._inside(1):
            theirs = cases_of(b)
        if a is UNUSED or b is UNUSED:
            if a is UNUSED:
                return one_of((self._alike(UNUSED, holds), self._alike(UNUSED, value)) for holds, value in theirs)
            return one_of((self._alike(holds, UNUSED), self._alike(value, UNUSED)) for holds, value in ours)
        cases = []
        for holds, value in ours:
            place = next((n for n, (_, other) in enumerate(theirs) if self._are_alike(value, other)), None)
            also, other = (False, UNUSED) if place is None else theirs.pop(place)
            cases.append((self._bool(holds, also), self._alike(value, other)))
        return one_of([*cases, *((self._bool(False, holds), self._alike(UNUSED, value)) for holds, value in theirs)])

    def _are_alike(self, a: Any, b: Any) -> bool:
        """Whether one value can stand for both."""
        if a is UNUSED or b is UNUSED or are_same(a, b):
            return True
        if not self._forced and self._recording.takes(Precaution.SIZES_APART) and _are_sizes(a, b):
            return False
        if isinstance(a, Composite) and isinstance(b, Composite):
            has_run = any(isinstance(x, SymbolicList) for x in (*a.items.values(), *b.items.values()))
            if not a.is_like(b.like) or (isinstance(a.like, tuple) and not has_run):
                return a.is_like(b.like) and len(a.items) == len(b.items)
            if isinstance(a.like, dict):
                note_order(a.like, a.items, b.items)
            if not a.is_sequence or are_aligned(a.items.values(), b.items.values()):
                return True
            if a.items and b.items and all(isinstance(x, int) for x in (*a.items.values(), *b.items.values())):
                return False  # such as shapes
            return has_run or bool(self._tails(a, b)[2])
        if not fits_a_tensor(a) or not fits_a_tensor(b):
            return False
        one, other = Column.of(a), Column.of(b)
        if one.is_number or other.is_number:
            return one.in_one_variable(other, self._forced) is not None
        if len(one.shape) != len(other.shape) or self._are_kept_apart(a, b):
            return False
        # A size of 1 broadcasts, and a dynamic dimension does not.
        stretches = any(m != n and 1 in (m, n) for m, n in zip(one.shape, other.shape, strict=True))
        return self._forced or (one.dtype == other.dtype and not stretches)

    def _are_kept_apart(self, *tensors: Tensor) -> bool:
        if self._forced or not self._recording.takes(Precaution.TENSORS_APART) or not self._branch.start:
            return False
        return set(map(id, tensors)) <= {id(x) for _, x in self._branch.start.tensors()}

    def _alike(self, a: Any, b: Any) -> Any:
        like = b if a is UNUSED else a
        if are_same(a, b):
            return a
        if isinstance(like, Composite):
            return self._composites(a, b)
        if isinstance(like, SymbolicList):
            lists = [UNUSED if x is UNUSED else Composite([], {0: x}) for x in (a, b)]
            return self._sequences(*lists).items[0]
        if not fits_a_tensor(like):
            return like
        if (id(a), id(b)) not in self._made:  # so that two names of one tensor stay so
            is_tensor = isinstance(a, Tensor) or isinstance(b, Tensor)
            self._made[id(a), id(b)] = self._tensor(a, b) if is_tensor else self._number(a, b), a, b
        return self._made[id(a), id(b)][0]

    def _composites(self, a: Any, b: Any) -> Composite:
        like = b if a is UNUSED else a
        if a is UNUSED or b is UNUSED:
            pairs = {key: (UNUSED, x) if a is UNUSED else (x, UNUSED) for key, x in like.items.items()}
        elif like.is_sequence and not are_aligned(a.items.values(), b.items.values()):
            return self._sequences(a, b)
        else:
            pairs = {
                key: (a.items.get(key, MISSING), b.items.get(key, MISSING)) for key in _interleaved(a.items, b.items)
            }
        is_shared = any(x is not UNUSED and x.is_shared for x in (a, b))
        return Composite(like.like, {key: self.merged(*pair) for key, pair in pairs.items()}, is_shared)

    def _tails(self, a: Any, b: Any) -> tuple[list[Any], list[list[Any]], Item | None]:
        """The items that two lists start with, the rest of each, and what those are like."""
        one, other = ([] if x is UNUSED else list(x.items.values()) for x in (a, b))
        common = next((n for n, pair in enumerate(zip(one, other, strict=False)) if not are_same(*pair)), None)
        common = min(len(one), len(other)) if common is None else common
        tails = [[built(item) for item in items[common:]] for items in (one, other)]
        item = Item.of([*tails[0], *tails[1]])
        is_steady = item and not self._branch.inner_symbols(*(n for column in item.columns for n in column.shape))
        return one[:common], tails, item if is_steady else None

    def _sequences(self, a: Any, b: Any) -> Composite:
        """Lists whose lengths may differ."""
        fronts = [None if x is UNUSED else forgotten(list(x.items.values())) for x in (a, b)]
        if fronts[0] is not fronts[1]:
            return self._with_forgotten(fronts, a, b)
        (common, tails, item), like = self._tails(a, b), (b if a is UNUSED else a).like
        if not any(tails):
            return Composite(like, dict(enumerate(common)))
        lengths = [length_of(tail) for tail in tails]
        length = self._sizes.dim(self._size(*map(self._sizes.number, lengths)))
        if item is None:
            reason = (
                f"a list that {self._branch.line} leaves with no fixed length, and with unlike items. "
                "Keep tensors of one shape in it, or numbers."
            )
            return Composite(like, dict(enumerate([*common, unreadable(length, reason)])))
        room, are_fixed, stacks = max(map(dims.high, lengths)), all(isinstance(n, int) for n in lengths), []
        for place, (tail, count) in enumerate(zip(tails, lengths, strict=True)):
            with self._inside(place):
                is_short = are_fixed and count != room
                own = item.stacks(tail) if tail or not is_short else item.zeros(room)
                spare = item.zeros(room - count) if tail and is_short else ()
                stacks.append(
                    [self._recording.may_alias(torch.cat(x), x[0]) for x in zip(own, spare, strict=False)] or own
                )
        rows = room if are_fixed else length
        merged = [
            self._received(x, y, [rows, *column.shape], column.dtype)
            for x, y, column in zip(*stacks, item.columns, strict=True)
        ]
        run = stamped(item.run(merged, length), merged_peaks(self._condition, *tails))
        return Composite(like, dict(enumerate([*common, run])))

    def _with_forgotten(self, fronts: list[SymbolicList | None], *lists: Any) -> Composite:
        """Of a list that grows without end, which one side may have emptied."""
        item = Item.of(list(filter(None, fronts)))
        length = self._sizes.dim(self._size(*(self._sizes.number(x.length) if x else 0 for x in fronts)))
        reason = "a list that grows with no bound. Keep only its last items, as `deque(maxlen=n)` and `[-n:]` do."
        front = replace(
            item.unavailable(length, reason) if item else unreadable(length, reason),
            keeps_last=lambda count: min(x.keeps_last(count) for x in fronts if x and x.keeps_last),
        )
        front = stamped(front, merged_peaks(self._condition, *([x] if x else [] for x in fronts)))
        rests = [
            Composite(x.like, dict(enumerate(list(x.items.values())[1:]))) if has_front else x
            for has_front, x in zip(fronts, lists, strict=True)
        ]
        rest = self._sequences(*rests)
        return Composite(rest.like, dict(enumerate([front, *rest.items.values()])))

    def _tensor(self, a: Any, b: Any) -> Tensor:
        if (known := self._without_branch(a, b)) is not None:
            return known
        if a is UNUSED or b is UNUSED:
            like, place = (b, 0) if a is UNUSED else (a, 1)
            with self._inside(place):
                zeros = torch.zeros([n if self._is_a_size_here(n) else 0 for n in like.shape], dtype=like.dtype)
            a, b = (zeros, b) if a is UNUSED else (a, zeros)
        one, other = Column.of(a), Column.of(b)
        dtype = (
            one.joined(other, forced=True) or one._replace(dtype=torch.promote_types(one.dtype, other.dtype))
        ).dtype
        number = self._sizes.number
        shape = [
            m if m == n else self._sizes.dim(self._size(number(m), number(n)))
            for m, n in zip(one.shape, other.shape, strict=True)
        ]
        result = self._received(a, b, shape, dtype)
        if one.is_number != other.is_number or {id(a), id(b)} & self._recording.origins.promoted.keys():
            self._recording.origins.promoted[id(result)] = result
        return self._with_tail(result, a, b)

    def _is_a_size_here(self, size: Any) -> bool:
        """One that the other side has made, such as `T - 5`, may be negative on this one."""
        return self._branch.is_outer(size) and self._sizes.is_nonnegative(self._sizes.dim(size))

    def _can_be_made_here(self, constant: Tensor) -> bool:
        numbers = [x for x in self._recording.constants.sources(constant) if isinstance(x, torch.SymInt)]
        return all(map(self._is_a_size_here, [*numbers, *constant.shape]))

    def _with_tail(self, result: Tensor, *sides: Any) -> Tensor:
        """Of a tensor that grows without end, which one side may have emptied."""
        tails = [tail for x in sides if (tail := tail_of(x))]
        if len({tail.axis for tail in tails}) != 1:
            return result
        last = self._tensor(*(tail.last if (tail := tail_of(x)) else x for x in sides))
        return with_tail(result, tails[0]._replace(last=last, keeps_last=lambda n: min(x.keeps_last(n) for x in tails)))

    def _without_branch(self, a: Any, b: Any) -> Tensor | None:
        """The merged tensor, where it does not depend on which side ran."""
        constants = self._recording.constants
        for place, (x, y) in enumerate([(a, b), (b, a)]):
            if not isinstance(x, Tensor) or not (y is UNUSED or isinstance(y, Tensor)):
                continue
            if y is UNUSED and (not is_traced(x) or self._are_kept_apart(x)):
                return x
            symbols = constants.symbols(x)
            with self._inside(1 - place):
                if y is not UNUSED and self._is_padding(x, y):
                    return self._recording.may_alias(x, y)
                is_outer = symbols is not None and symbols <= self._branch.outer_symbols
                is_equal = is_outer and (
                    self._can_be_made_here(x) if y is UNUSED else constants.are_equal(x, y, self._are_equal_numbers)
                )
            if is_equal:
                again = constants.repeated(x, lambda number: number, {})
                return self._recording.may_alias(
                    again.clone() if y is not UNUSED and constants.is_models(again) else again, x, y
                )
        return None

    def _is_padding(self, x: Tensor, zeros: Tensor) -> bool:
        """`zeros if h is None else h` is the tensor that holds `h`, which is zeros whenever `h` is None."""
        constants, (_, present) = self._recording.constants, self._recording.origins.zeros_unless.get(id(x), (x, True))
        if truth(present) is not False or constants.key(x) in constants.written or Column.of(x) != Column.of(zeros):
            return False
        constants.relied_on.add(constants.key(x))
        return is_traced(zeros) and constants.is_zeros(zeros)

    def _are_equal_numbers(self, a: Any, b: Any) -> bool:
        return is_same(a, b) or (is_whole(a) and is_whole(b) and truth(a == b) is True)

    def _number(self, a: Any, b: Any) -> Any:
        if a is UNUSED or b is UNUSED:
            like = b if a is UNUSED else a
            if self._branch.is_outer(like):
                return like
            spare = {torch.bool: False, torch.int64: 0, torch.float64: 0.0}[Column.of(like).dtype]
            a, b = (spare, b) if a is UNUSED else (a, spare)
            result = self._opaque(a, b)
        elif all(isinstance(x, bool | torch.SymBool) for x in (a, b)):
            return self._bool(a, b)
        else:
            result = self._size(a, b) if is_whole(a) and is_whole(b) else self._opaque(a, b)
        return as_promoted(result, are_mixed(a, b))

    def _bool(self, a: Any, b: Any) -> Any:
        a, b = self._on_sides(truth, a, b)
        if sum(len(x.node.expr.free_symbols) for x in (a, b) if isinstance(x, SYMBOLIC)) > _MOST_SYMBOLS:
            return self._opaque(a, b)
        a, b, condition = self._alike(a, UNUSED), self._alike(UNUSED, b), self._condition
        if isinstance(a, bool):
            return either(condition, b) if a else both(torch.sym_not(condition), b)
        if isinstance(b, bool):
            return either(torch.sym_not(condition), a) if b else both(condition, a)
        return a if is_same(a, b) else either(both(condition, a), both(torch.sym_not(condition), b))

    def _size(self, m: Any, n: Any) -> Any:
        """A formula if it follows from sizes, which the compiler can then reason about. Otherwise a new symbol."""
        sizes, numbers = self._sizes, [x for x in (self._condition, m, n) if isinstance(x, SYMBOLIC)]
        # Two constants too, so that `len(x) == 0` tells which case of a Choice `x` is.
        is_plain = not numbers[1:] and len(self._condition.node.expr.free_symbols) == 1
        if is_plain or all(self._branch.is_outer(x) and not x.node.expr.free_symbols & sizes.data for x in numbers):
            with suppress(KeyError):  # a comparison of floats is no integer of PyTorch's
                return sizes.number(sizes.either(self._condition, sizes.dim(m), sizes.dim(n)))
        return m if is_same(m, n) and self._branch.is_outer(m) else self._opaque(m, n)

    def _opaque(self, a: Any, b: Any) -> Any:
        sizes, dtype = self._sizes, torch.promote_types(Column.of(a).dtype, Column.of(b).dtype)
        tensor = self._received(a, b, [], dtype)
        if dtype == torch.float64:
            made = Either(sizes.dim(self._condition), (sizes.operand(a), sizes.operand(b)))
            sizes.definitions[sizes.symbol_of(number := tensor.item())] = made
            return number
        ends, values = [], [sizes.dim(a), sizes.dim(b)]
        for place, value in enumerate(values):
            with self._inside(place):
                ends.append(sizes.bounds(value))
        least, most = max(min(low for low, _ in ends), -WIDEST), max(high for _, high in ends)
        upper = most if most < ENDLESS else dims.most(*(ceiling(x, self._branch.inner_symbols) for x in values))
        number = self._recording.item(tensor, least, upper)
        limits = tuple(high for _, high in ends)
        sizes.definitions[sizes.symbol_of(number)] = Either(sizes.dim(self._condition), tuple(values), limits)
        return number

    def _received(self, a: Any, b: Any, shape: list[Dim], dtype: torch.dtype) -> Tensor:
        handles = self._on_sides(lambda x: self._recording.send(boxed(x, dtype)), a, b)
        self._event.merged.append(Merged(handles[0], handles[1], result := Handle()))
        return self._recording.receive(result, ([self._sizes.number(size) for size in shape], dtype))

    def _on_sides(self, make: Callable[[Any], Any], *values: Any) -> list[Any]:
        made = []
        for place, value in enumerate(values):
            with self._inside(place):
                made.append(make(value))
        return made

    @contextmanager
    def _inside(self, place: int) -> Iterator[None]:
        with self._recording.inside(self._sides[place].region), self._sizes.assuming(self._sides[place].assumed):
            yield


def _are_sizes(*trees: Any) -> bool:
    """Whether they are shapes, or integers of which one is fixed."""
    are_shapes = all(isinstance(x, Composite) and isinstance(x.like, torch.Size) for x in trees)
    return are_shapes or (all(map(is_whole, trees)) and int in map(type, trees))


def _interleaved(one: dict[Any, Any], other: dict[Any, Any]) -> list[Any]:
    """The keys of both, in an order that suits each."""
    keys, place = list(one), 0
    for key in other:
        if key not in one:
            keys.insert(place, key)
        place = keys.index(key) + 1
    return keys


def tree_at(path: Path, snapshot: Snapshot, is_new: Callable[[Any], bool] = lambda _: False) -> Any:
    """A whole list is given by its items, whoever else holds it."""
    if path[1:]:
        return tree_of(snapshot[path], snapshot, is_new)
    return Composite(snapshot[path], {n: tree_of(x, snapshot, is_new) for n, x in snapshot.contents[path[0]].items()})
