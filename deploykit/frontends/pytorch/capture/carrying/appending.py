"""A list to which a loop only adds. Its new items are the loop's results, and no iteration copies the older ones."""

import copy
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from deploykit.frontends.pytorch.capture.carrying.capacity import Transition
from deploykit.frontends.pytorch.capture.carrying.closing import Carry, Closing
from deploykit.frontends.pytorch.capture.carrying.variants import Leaf
from deploykit.frontends.pytorch.capture.tracing.definitions import AtMost
from deploykit.frontends.pytorch.capture.tracing.findings import RestartCapture
from deploykit.frontends.pytorch.capture.tracing.recording import fits_a_tensor
from deploykit.frontends.pytorch.capture.tracing.windows import view
from deploykit.frontends.pytorch.capture.values.choices import Choice, Undefined
from deploykit.frontends.pytorch.capture.values.items import Column, Item, read_item
from deploykit.frontends.pytorch.capture.values.stamps import carried_peaks, peaks_of, stamped
from deploykit.frontends.pytorch.capture.values.symbolic_lists import SymbolicList, is_symbolic, length_of, unreadable
from deploykit.frontends.pytorch.capture.values.trees import tree_flatten, tree_leaves, tree_map
from deploykit.frontends.pytorch.capture.values.widening import are_mixed, as_promoted, is_promoted_number
from deploykit.frontends.pytorch.events import Handle, Window
from deploykit.frontends.pytorch.internals import tree_unflatten
from deploykit.frontends.pytorch.tables import CONSTANTS
from deploykit.frontends.pytorch.variables import Path, Snapshot, is_same
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.capture.carrying.loops import Iteration, Rolled

_COUNT = Leaf("", (), torch.int64, True, 0, dims.UNBOUNDED)


class Appended(Carry):
    """It gains items at one end. If each iteration adds as many, the next can read those."""

    def __init__(self, loop: "Rolled", path: Path, at_front: bool) -> None:
        super().__init__(loop, path)
        self.order = slice(None, None, -1 if at_front else 1)  # which makes it a list that grows at its end
        self.old, whole = self._items(loop.first.start), self._items(loop.first.end)
        if not isinstance(self.first, list) or len(whole) < len(self.old) or not all(map(is_same, self.old, whole)):
            self._give_up()
        self.firsts = whole[len(self.old) :]
        self.is_steady = bool(self.firsts) and not is_symbolic(self.firsts)

    def entered(self) -> Any:
        self.handle, self.parameters = Handle(), list[tuple[Leaf, Handle]]()
        latest = tree_map(self._parameter, self.firsts) if self.is_steady and all(map(_is_plain, self.firsts)) else []
        count = len(self.firsts) * self.loop.index if self.is_steady else self.sizes.dim(_COUNT.received(self.handle))
        self.start = [*self.old, SymbolicList(count - len(latest), self._give_up, self._give_up), *latest]
        return self.start[self.order]

    def revised(self) -> Carry:
        now = self._items(self.loop.later.end)
        if len(now) < len(self.start) or not all(map(is_same, self.start, now)):
            if not self.old and self.order.step > 0 and grew_at_front(self.loop.later, self.path):
                return Appended(self.loop, self.path, at_front=True)  # which the first iteration could not show
            self._give_up()
        self.laters = now[len(self.start) :]
        if self.is_steady and (len(self.laters) != len(self.firsts) or is_symbolic(self.laters)):
            unsteady = copy.copy(self)
            unsteady.is_steady = False
            return unsteady
        return self

    def left(self, closing: Closing) -> Any:
        self.keeps_initial = isinstance(self.initial, list)
        self.mind_first(closing)
        count = len(self.firsts) * closing.count if self.is_steady else self._carry_count(closing)
        self._pass_latest(closing)
        firsts, laters = self.firsts[self.order], self.laters[self.order]
        has_choice = any(isinstance(x, Choice) for x in tree_leaves([firsts, laters]))
        if self.is_steady and len(firsts) == 1 and not has_choice:
            return [*self.old, self._one_each(closing, firsts[0], laters[0])][self.order]
        return [*self.old, self._several_each(closing, firsts, laters, count)][self.order]

    def _items(self, snapshot: Snapshot) -> list[Any]:
        return (snapshot.items(self.path) or [])[self.order]

    def _give_up(self, *_: Any) -> NoReturn:
        """The loop does more than add to the list, which must then be carried whole."""
        self.rule_out()
        raise RestartCapture

    def _parameter(self, value: Any) -> Any:
        column = Column.of(value)
        shape = tuple(dims.substitute(size, {self.loop.index: 0}) for size in column.shape)
        if self.loop.inner_symbols(*shape):
            return self._unlike()
        self.parameters.append((leaf := Leaf("", shape, column.dtype, column.is_number), handle := Handle()))
        return as_promoted(leaf.received(handle), is_promoted_number(value))

    def _unlike(self) -> Undefined:
        return Undefined(f"an item of `{self.name}`, which {self.loop.line} fills with items that are not all alike. "
                         "Keep tensors of one shape in it, or numbers.")  # fmt: skip

    def _carry_count(self, closing: Closing) -> Dim:
        number, earlier = self.sizes.number, self.start[len(self.old)]
        places = [*peaks_of([*self.firsts, *self.laters])] if self.order.step > 0 else []
        added = [stamped(earlier, carried_peaks(earlier.length, places)), *self.laters]
        first, count, following = (number(length_of(items)) for items in (self.firsts, [earlier], added))
        transition = Transition(_COUNT, first, count, following, 0, (peaks_of(self.firsts), peaks_of(added), {}))
        return self.sizes.dim(closing.follow(transition, self.handle))

    def _pass_latest(self, closing: Closing) -> None:
        """A parameter that is left out here is refused if the next iteration reads it."""
        structure = tree_flatten(self.firsts)[1]
        if len(self.parameters) != structure.num_leaves or tree_flatten(self.laters)[1] != structure:
            return
        initials, before = tree_flatten(self.old[-len(self.firsts) :])
        initials = initials if before == structure else [None] * len(self.parameters)
        ends = zip(initials, tree_leaves(self.firsts), tree_leaves(self.laters), strict=True)
        for (leaf, handle), (initial, first, later) in zip(self.parameters, ends, strict=True):
            fits = [
                fits_a_tensor(x) and Column.of(x) == (leaf.shape, leaf.dtype, leaf.is_number) for x in (initial, later)
            ]
            closing.event.first_differs |= bool(self.old) and not fits[0]
            if fits[1]:
                closing.carry(leaf, handle, initial if fits[0] else None, first, later)

    def _several_each(self, closing: Closing, firsts: list[Any], laters: list[Any], count: Dim) -> SymbolicList:
        item = Item.of([*firsts, *laters])
        if item is None or self.loop.inner_symbols(*(size for column in item.columns for size in column.shape)):
            return unreadable(count, self._unlike()._reason)
        pairs = zip(*closing.in_iterations(item.stacks, firsts, laters), strict=True)
        stacks = [self.recording.may_alias(closing.concatenate(*pair, 0, self.order.step < 0), *pair) for pair in pairs]
        if isinstance(self.sizes.definitions.get(length := self.sizes.shape(stacks[0])[0]), AtMost):
            self.sizes.definitions[length] = count
        return stamped(item.run(stacks, length), {} if self.is_steady else self.sizes.peaks[count])

    def _one_each(self, closing: Closing, first: Any, later: Any) -> SymbolicList:
        (firsts, structure), (laters, other), backwards = tree_flatten(first), tree_flatten(later), self.order.step < 0
        if structure != other:
            return unreadable(closing.count, self._unlike()._reason)
        ragged: list[int] = []
        lengths: dict[tuple[int, int], Tensor] = {}  # along an axis of a stack, where the data decides them

        def stack(a: Any, b: Any) -> Any:
            if not fits_a_tensor(a) or not fits_a_tensor(b):
                is_lasting = isinstance(b, CONSTANTS) or id(b) in self.loop.first.start.objects
                return b if is_same(a, b) and is_lasting else self._unlike()
            axes = closing.varying_axes(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else []
            ragged.extend(axes)
            if axes and closing.are_repeats(a, b, axes[0]):
                return Undefined(f"an item of `{self.name}`, whose length has no bound. Join them with torch.cat.")
            whole = closing.padded_stack(a, b, axes[0]) if axes else closing.stack(a, b)
            if axes and self.loop.inner_symbols(self.sizes.shape(b)[axes[0]]) - {self.loop.index}:
                lengths[id(whole), axes[0]] = closing.stack(a.shape[axes[0]], b.shape[axes[0]])
            return whole

        stacks = list(map(stack, firsts, laters))

        def row(whole: Any, earliest: Any, like: Any, step: Dim) -> Any:
            if not isinstance(whole, Tensor):
                return whole
            item = view(whole, Window(0, step))
            for axis, size in enumerate(self.sizes.shape(like) if ragged and isinstance(like, Tensor) else ()):
                if (each := lengths.get((id(whole), axis))) is not None:
                    room = self.sizes.shape(item)[axis]
                    size = self.sizes.dim(self.recording.item(view(each, Window(0, step)), 0, room))
                item = view(item, Window(axis, 0, dims.substitute(size, {self.loop.index: step})))
            return item if isinstance(like, Tensor) else as_promoted(item.item(), are_mixed(earliest, like))

        def at(step: Dim) -> Any:
            return read_item([row(*each, step) for each in zip(stacks, firsts, laters, strict=True)], structure)

        if not ragged:
            run = SymbolicList(closing.count, at, lambda: tree_unflatten(stacks, structure))
            return run.part(Window(0, run.length - 1, run.length, -1)) if backwards else run
        joined = closing.concatenate(first, later, ragged[0], backwards) if isinstance(later, Tensor) else None
        if joined is not None:  # it is made now, and an item may be written to before the user's code joins them
            self.recording.may_alias(joined, first, later, *stacks)
        return SymbolicList(
            closing.count,
            lambda step: at(closing.count - 1 - step if backwards else step),
            joined=lambda axis: joined if joined is not None and axis % joined.dim() == ragged[0] else None,
        )


def grew_at_front(iteration: "Iteration", path: Path) -> bool | None:
    """None unless it is a list that has gained items at one end, and that has stayed or has one name."""
    (start, end), is_kept = (iteration.start, iteration.end), iteration.start[path] is iteration.end[path]
    old, new = start.items(path), end.items(path)
    if old is None or new is None or len(new) <= len(old):
        return None
    if path[1:] and not (end.is_owned(end[path]) and (is_kept or start.is_owned(start[path]))):
        return None
    if all(map(is_same, old, new)):
        return False
    return True if all(map(is_same, old[::-1], new[::-1])) else None


def _is_plain(item: Any) -> bool:
    """Whether it is a tensor, a number or a tuple of those."""
    return all(map(_is_plain, item)) if isinstance(item, tuple) else fits_a_tensor(item)
