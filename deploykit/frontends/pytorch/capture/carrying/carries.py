"""The ways in which a loop changes a variable.

`LoopCarried` takes any value. The others take the common patterns, for which they give a quicker graph. Each gives the
variable its value at the start of a later iteration, says whether that iteration bore the guess out, and gives it its
value after the loop.
"""

import copy
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.bounding.invariants import invariant_of
from deploykit.frontends.pytorch.capture.branching.branches import choose
from deploykit.frontends.pytorch.capture.branching.merging import tree_at
from deploykit.frontends.pytorch.capture.carrying.appending import Appended, grew_at_front
from deploykit.frontends.pytorch.capture.carrying.capacity import Transition, check_growth, revise_capacities
from deploykit.frontends.pytorch.capture.carrying.closing import Carry, Closing
from deploykit.frontends.pytorch.capture.carrying.layouts import FEW_SLOTS, Layout
from deploykit.frontends.pytorch.capture.carrying.variants import Carrier, Leaf
from deploykit.frontends.pytorch.capture.tracing.sizes import is_whole
from deploykit.frontends.pytorch.capture.tracing.windows import padded, tail_of, view
from deploykit.frontends.pytorch.capture.values.choices import UNUSED, built
from deploykit.frontends.pytorch.capture.values.items import Column, Item
from deploykit.frontends.pytorch.capture.values.symbolic_lists import is_long
from deploykit.frontends.pytorch.events import Handle, Region, Window
from deploykit.frontends.pytorch.tables import SEQUENCES
from deploykit.frontends.pytorch.variables import MISSING, Path, Snapshot, are_aligned, is_same, is_under
from deploykit.frontends.pytorch.watching import watching
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.capture.carrying.loops import Iteration, Rolled


class LoopCarried(Carry):
    """Each iteration takes it from the one before, as the leaves of a layout."""

    def __init__(self, loop: "Rolled", path: Path) -> None:
        super().__init__(loop, path)
        older = loop.first.start.objects
        self.carrier = Carrier(
            self.name,
            f"from one iteration to the next of {loop.line}",
            is_steady=lambda size: not loop.inner_symbols(size),
            is_lasting=lambda value: id(value) in older,
        )
        self.layout = Layout(in_place=not path[1:])
        self._widen(loop.first)

    def entered(self) -> Any:
        self.leaves = self.layout.leaves()
        self.handles = [Handle() for _ in self.leaves]
        self.parameters = [leaf.received(handle) for leaf, handle in zip(self.leaves, self.handles, strict=True)]
        self.value = self.layout.value(iter(self.parameters), self.carrier)
        self.recording.origins.reads[id(self.value)] = 0
        return self.value

    def revised(self) -> Carry:
        loop, value = self.loop, self.loop.later.end[self.path]
        _, parts, axis = self.recording.origins.concatenations.get(id(value), (None, [UNUSED], 0))
        if len(parts) > 1 and any(parts[end] is self.value for end in (0, -1)) and isinstance(self.first, Tensor):
            if (self.recording.origins.reads[id(self.value)], self.recording.origins.reads[id(value)]) == (1, 0):
                return Concatenated(loop, self.path, parts, axis, backwards=parts[0] is not self.value)
            growth = self.sizes.shape(value)[axis] - self.sizes.shape(self.value)[axis]
            is_steady = not loop.inner_symbols(growth, *self.sizes.shape(self.first))
            if self.may_guess(Lengthened) and is_steady and not tail_of(self.first):
                return Lengthened(loop, self.path, axis, growth)
        if (at_front := grew_at_front(loop.later, self.path)) is not None and self.may_guess(Appended):
            return Appended(loop, self.path, at_front)
        with loop.inside(loop.later):
            if self.layout.fits(self._tree(loop.later)):
                return self
        self._widen(loop.later)
        return copy.copy(self)

    def transitions(self) -> list[Transition]:
        ends, peaks = [], []
        for iteration in (self.loop.first, self.loop.later):
            with self.loop.inside(iteration):
                ends.append(list(map(self._bounded, self.leaves, self.layout.flattened(tree := self._tree(iteration)))))
                peaks.append(self.layout.peaks(tree))
        start, initials = self.loop.first.start, [None] * len(self.leaves)
        self.keeps_initial = self.path[0] in start.objects and self.layout.fits(tree := tree_at(self.path, start))
        with self.recording.inside(self.loop.before):
            initials = self.layout.flattened(tree) if self.keeps_initial else initials
            peaks.append(self.layout.peaks(tree) if self.keeps_initial else {})
        own = [[each.get(leaf.filling, {}) for each in peaks] for leaf in self.leaves]
        self._transitions = list(map(Transition, self.leaves, ends[0], self.parameters, ends[1], initials, own))
        return self._transitions

    def left(self, closing: Closing) -> Any:
        self.mind_first(closing)
        results = list(map(closing.follow, self._transitions, self.handles))
        return self.layout.value(iter(results), self.carrier)

    def _bounded(self, leaf: Leaf, value: Any) -> Any:
        """A count's formula takes in what the loop's test says of it, as `while len(tokens) < n` does."""
        if not leaf.filling or (most := self.sizes.bounds(count := self.sizes.dim(value))[1]) >= dims.UNBOUNDED >> 8:
            return value
        return value if most >= dims.high(count) else self.sizes.number(dims.least(count, most))

    def _widen(self, iteration: "Iteration") -> None:
        with self.loop.inside(iteration):
            self.layout.widen(self._tree(iteration), self.carrier)

    def _tree(self, iteration: "Iteration") -> Any:
        """An object that the iteration has dropped is taken as it was."""
        snapshot = iteration.end if self.path[0] in iteration.end.objects else iteration.start
        return tree_at(self.path, snapshot, is_new=lambda value: not self.carrier.is_lasting(value))


class InductionVariable(Carry):
    """An integer that is a formula of the index."""

    def __init__(self, loop: "Rolled", path: Path, formula: Dim) -> None:
        super().__init__(loop, path)
        self.formula = formula  # at the end of an iteration

    def after(self, iteration: Dim) -> Dim:
        return dims.substitute(self.formula, {self.loop.index: iteration})

    def entered(self) -> Any:
        return self.sizes.number(self.after(self.loop.index - 1))

    def revised(self) -> Carry:
        value = self.loop.later.end[self.path]
        if is_whole(value) and self.sizes.dim(value) == self.formula:
            return self
        if is_whole(value) and self.sizes.dim(value) == self.after(0):
            return InductionVariable(self.loop, self.path, self.after(0))
        return LoopCarried(self.loop, self.path)

    def left(self, closing: Closing) -> Any:
        self.keeps_initial = is_whole(self.initial) and self.sizes.dim(self.initial) == self.after(-1)
        self.mind_first(closing)
        return self.sizes.number(self.after(closing.count - 1))


class Concatenated(Carry):
    """`out = torch.cat([out, y])`, where nothing reads `out` or its size. The iteration that showed this stands."""

    def __init__(self, loop: "Rolled", path: Path, parts: list[Tensor], axis: int, backwards: bool) -> None:
        super().__init__(loop, path)
        self.parts, self.axis, self.backwards = parts, axis, backwards

    def left(self, closing: Closing) -> Any:
        end, others = (-1, slice(-1)) if self.backwards else (0, slice(1, None))
        _, parts, axis = self.recording.origins.concatenations.get(id(self.first), (None, [None], None))
        extends = axis == self.axis and parts[end] is self.initial
        is_alike = extends and self.initial.dim() == self.first.dim()
        closing.event.first_differs |= not is_alike
        pieces = closing.in_iterations(
            lambda some: torch.cat(some, self.axis), parts[others] if extends else [self.first], self.parts[others]
        )
        whole, self.keeps_initial = closing.concatenate(*pieces, self.axis, self.backwards), is_alike
        if not extends or 0 in self.sizes.shape(self.initial):
            return whole
        whole = torch.cat([whole, self.initial] if self.backwards else [self.initial, whole], self.axis)
        return self.recording.may_alias(whole, self.initial) if closing.event.may_be_empty else whole


class Lengthened(Carry):
    """A tensor that grows at a steady pace and is read as it grows. It is the front of one that has the final size."""

    def __init__(self, loop: "Rolled", path: Path, axis: int, growth: Dim) -> None:
        super().__init__(loop, path)
        self.axis, self.growth = axis, growth

    def shape(self, iterations: Dim) -> tuple[Dim, ...]:
        shape = list(self.sizes.shape(self.first))
        shape[self.axis] += self.growth * (iterations - 1)
        return tuple(shape)

    def entered(self) -> Any:
        self.leaf, self.handle = Leaf("", self.shape(self.loop.index.upper + 1), self.first.dtype), Handle()
        return self._front(self.leaf.received(self.handle), self.loop.index)

    def revised(self) -> Carry:
        is_endless = dims.high(self.loop.index) >= dims.UNBOUNDED - 1 and isinstance(self.loop.index.upper, int)
        if not is_endless and self._has_grown(self.loop.later.end[self.path], self.loop.index + 1):
            return self
        self.rule_out()
        return LoopCarried(self.loop, self.path)

    def left(self, closing: Closing) -> Any:
        def filled(x: Tensor) -> Tensor:
            return self.recording.may_alias(padded(x, self.axis, self.sizes.number(self.leaf.shape[self.axis])), x)

        self.keeps_initial = self._has_grown(self.initial, 0)
        self.mind_first(closing)
        with self.recording.inside(closing.event.before):
            initial = filled(self.initial) if self.keeps_initial else None
        ends = closing.in_iterations(filled, self.first, self.loop.later.end[self.path])
        return self._front(closing.carry(self.leaf, self.handle, initial, *ends), closing.count)

    def _front(self, whole: Tensor, iterations: Dim) -> Tensor:
        return view(whole, Window(self.axis, 0, self.shape(iterations)[self.axis]))

    def _has_grown(self, value: Any, iterations: Dim) -> bool:
        return isinstance(value, Tensor) and Column.of(value) == (self.shape(iterations), self.first.dtype, False)


class Plan:
    """How the loop changes each variable that it changes."""

    def __init__(self, loop: "Rolled") -> None:
        """A guess, from the first iteration alone."""
        self._loop = loop
        self._carries = {path: self._guess(path) for path in self._changes(loop.first)}

    def enter(self) -> None:
        for path, carry in self._carries.items():
            self._loop.first.end.put(path, carry.entered())

    def widen(self, is_stale: bool) -> bool:
        """Whether the later iteration has to run again, as it has if it `is_stale`."""
        loop = self._loop
        # What lay in a container that is now carried as a copy is carried with it.
        old = {path: carry for path, carry in self._carries.items() if path[0] in loop.later.start.objects}
        new = {path: carry.revised() for path, carry in old.items()}
        for path in self._changes(loop.later):
            if path not in new and not is_under(path, new):
                path = self._list_if_it_shifts(path, old)
                new = {other: carry for other, carry in new.items() if not is_under(other, {path})}
                self._include_in_first(path[0])
                at_front = grew_at_front(loop.later, path)
                new[path] = carry = LoopCarried(loop, path)
                if at_front is not None and carry.may_guess(Appended):
                    new[path] = Appended(loop, path, at_front)
        again = any(carry is not old.get(path) and not isinstance(carry, Concatenated) for path, carry in new.items())
        if not (again := again or is_stale):
            loop.before = Region()
            transitions = [each for carry in new.values() for each in carry.transitions()]
            self._repetition = loop.repetition()
            again = revise_capacities(transitions, self._repetition, loop.inner_symbols)
        if not again:
            with loop.inside(loop.later):
                for each in transitions:
                    check_growth(each)
        # A concatenation is found anew from each iteration that runs.
        self._carries = {path: old[path] if again and isinstance(x, Concatenated) else x for path, x in new.items()}
        return again

    def most_iterations(self) -> Dim:
        """Of a `while` loop that fills a list, as a counter may bound them. Ask it once nothing widens."""
        if not any(isinstance(carry, Appended) for carry in self._carries.values()):
            return dims.UNBOUNDED
        with watching(None):
            found = invariant_of(self._loop.recording.sizes, self._repetition, self._loop.index, False, False)
        return found.most + 1 if found else dims.UNBOUNDED

    def leave(self, closing: Closing) -> None:
        self._loop.first.end.restore()
        for path, carry in self._carries.items():
            self._loop.first.end.put(path, carry.left(closing))

    def undo_if_empty(self, closing: Closing) -> None:
        """A loop with no iterations leaves a variable as it was, even where that has another form."""
        start, sizes = self._loop.first.start, self._loop.recording.sizes
        paths = [path for path, carry in self._carries.items() if not carry.keeps_initial and path[0] in start.objects]

        def undo() -> None:
            for path in paths:
                self._loop.first.end.put(path, built(tree_at(path, start)))

        if paths and closing.event.may_be_empty:
            choose(sizes.number(closing.count) > 0, lambda: None, undo)

    def _list_if_it_shifts(self, path: Path, carried: Collection[Path]) -> Path:
        """Each guess would find just one more item of a shift register to change."""
        end, whole = self._loop.later.end, path[:-1]
        if not whole or not isinstance(end[whole], SEQUENCES) or sum(x[:-1] == whole for x in carried) < FEW_SLOTS:
            return path
        items = list((end.contents_of(end[whole]) or {}).values())
        return whole if Item.of(items) and is_long(len(items)) else path

    def _include_in_first(self, key: int) -> None:
        """A case of a choice that the first iteration could rule out, and so left as it was."""
        first = self._loop.first
        if key not in first.end.objects and key in first.start.objects:
            first.start.restore()
            first.end.include([(first.start.name((key,)), first.start.objects[key])])

    def _guess(self, path: Path) -> Carry:
        loop, sizes = self._loop, self._loop.recording.sizes
        initial, value, carry = loop.first.start[path], loop.first.end[path], LoopCarried(loop, path)
        if (at_front := grew_at_front(loop.first, path)) is not None and carry.may_guess(Appended):
            return Appended(loop, path, at_front)
        if is_whole(value) and not loop.inner_symbols(formula := sizes.dim(value)) - {loop.index}:
            is_step = is_whole(initial) and not loop.inner_symbols(formula)
            step = formula - sizes.dim(initial) if is_step else 0
            return InductionVariable(loop, path, formula + step * loop.index)
        return carry

    def _changes(self, iteration: "Iteration") -> list[Path]:
        """By paths that start from an object that is older than the loop, where there is one."""
        start, end, paths = iteration.start, iteration.end, list[Path]()
        for path in start.differences(end):
            while path[0] not in self._loop.first.start.objects and start.is_owned(start.objects[path[0]]):
                path = (*(start.holders[path[0]][0] or ()), *path[1:])
            paths += _parts_that_differ(path, start, end)
        return [path for path in dict.fromkeys(paths) if not is_under(path, paths)]


def _parts_that_differ(path: Path, start: Snapshot, end: Snapshot) -> Iterator[Path]:
    """Where a container has given way to a new one like it, its items go one by one."""
    a, b = start[path], end[path]
    one, other = start.contents_of(a) or {}, end.contents_of(b) or {}
    is_new = isinstance(b, tuple) or (start.is_owned(a) and end.is_owned(b) and id(b) not in start.objects)
    if not (is_new and type(a) is type(b) and one.keys() == other.keys() and are_aligned(one.values(), other.values())):
        yield path
        return
    for key in one:
        if not is_same(one[key], other.get(key, MISSING)):
            yield from _parts_that_differ((*path, key), start, end)
