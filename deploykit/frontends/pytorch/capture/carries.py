"""The ways in which a loop changes a variable.

Each class gives the variable its value at the start of a later trip, says whether that trip bore the guess out, and
gives it its value after the loop.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from deploykit.frontends.pytorch.capture.closing import Closing, padded
from deploykit.frontends.pytorch.capture.lost import Lost
from deploykit.frontends.pytorch.capture.recording import NUMBERS, Again, form, refusal
from deploykit.frontends.pytorch.capture.runs import Run, has_run, length_of, stacked
from deploykit.frontends.pytorch.capture.sizes import is_whole
from deploykit.frontends.pytorch.capture.windows import view
from deploykit.frontends.pytorch.events import Handle, Window
from deploykit.frontends.pytorch.variables import Path, Snapshot, is_same, is_under
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.capture.loops import Rolled, Trip

VALUES = (Tensor, *NUMBERS)
Plan = dict[Path, "Carry"]


class Carry:
    def __init__(self, loop: "Rolled", path: Path) -> None:
        self.loop, self.path, self.recording, self.sizes = loop, path, loop.recording, loop.recording.sizes

    def entered(self) -> Any:
        raise NotImplementedError

    def revised(self, first: "Trip", later: "Trip") -> "Carry":
        """Itself if the guess held."""
        return self

    def left(self, closing: Closing, first: "Trip", later: "Trip") -> Any:
        raise NotImplementedError

    def lost(self) -> Lost:
        return Lost(
            f"`{self.loop.variables.name(self.path)}`, whose shape or kind changes from one trip to the next of "
            f"{self.loop.line}. Give it its final shape before the loop."
        )


class Parameter:
    """Stands for a tensor or a number at the start of a later trip."""

    def __init__(self, loop: "Rolled", like: Any) -> None:
        sizes, (shape, dtype) = loop.recording.sizes, form(like)
        self.handle, self.is_number = Handle(), not isinstance(like, Tensor)
        self.shape = tuple(dims.substitute(sizes.dim(size), {loop.index: 0}) for size in shape)
        self.tensor = loop.recording.receive(self.handle, ([sizes.number(size) for size in self.shape], dtype))
        self.value = self.tensor.item() if self.is_number else self.tensor
        self._sizes = sizes

    def fits(self, value: Any) -> bool:
        if not isinstance(value, VALUES) or isinstance(value, Tensor) == self.is_number:
            return False
        shape, dtype = form(value)
        return dtype == self.tensor.dtype and tuple(map(self._sizes.dim, shape)) == self.shape


class Passed(Carry):
    """A tensor or a number that each trip takes from the one before."""

    def __init__(self, loop: "Rolled", path: Path, like: Any) -> None:
        super().__init__(loop, path)
        self.like = like

    def entered(self) -> Any:
        self.parameter = Parameter(self.loop, self.like)
        self.recording.reads[id(self.parameter.tensor)] = 0
        return self.parameter.value

    def revised(self, first: "Trip", later: "Trip") -> Carry:
        value, old = later.end.leaves.get(self.path), self.parameter.tensor
        if self.parameter.fits(value):
            return self
        if self.parameter.is_number and isinstance(value, VALUES) and not form(value)[0]:  # `total = 0` at first
            return Passed(self.loop, self.path, value)
        _, parts, axis = self.recording.concatenations.get(id(value), (None, [None], 0))
        if parts[0] is old or parts[-1] is old:
            if self.recording.reads[id(old)] == 1:
                return Concatenated(self.loop, self.path, parts, axis, backwards=parts[0] is not old)
            growth = self.sizes.shape(value)[axis] - self.parameter.shape[axis]
            if not self.loop.inner_symbols(growth):
                return Lengthened(self.loop, self.path, self.like, axis, growth)
        return Unread(self.loop, self.path)

    def left(self, closing: Closing, first: "Trip", later: "Trip") -> Any:
        initial = first.start.leaves.get(self.path)
        result = closing.carry(initial, self.parameter.handle, first.end[self.path], later.end[self.path])
        return result.item() if self.parameter.is_number else result


class Counted(Carry):
    """An integer that is a formula of the index."""

    def __init__(self, loop: "Rolled", path: Path, formula: Dim) -> None:
        super().__init__(loop, path)
        self.formula = formula  # at the end of a trip

    def after(self, trip: Dim) -> Dim:
        return dims.substitute(self.formula, {self.loop.index: trip})

    def entered(self) -> Any:
        return self.sizes.number(self.after(self.loop.index - 1))

    def revised(self, first: "Trip", later: "Trip") -> Carry:
        value = later.end.leaves.get(self.path)
        if is_whole(value) and self.sizes.dim(value) == self.formula:
            return self
        if is_whole(value) and self.sizes.dim(value) == self.after(0):
            return Counted(self.loop, self.path, self.after(0))
        return Passed(self.loop, self.path, first.end[self.path])

    def left(self, closing: Closing, first: "Trip", later: "Trip") -> Any:
        initial, last = first.start.leaves.get(self.path), self.after(closing.count - 1)
        if self.path in first.start and not (is_whole(initial) and self.sizes.dim(initial) == self.after(-1)):
            closing.event.first_differs = True
            if closing.event.may_be_empty and is_whole(initial):
                last += (self.sizes.dim(initial) - last) * self.sizes.holds(-closing.count)
        return self.sizes.number(last)


class Unread(Carry):
    """What no trip may take from the one before. After the loop it is the last trip's."""

    def entered(self) -> Any:
        return self.lost()

    def left(self, closing: Closing, first: "Trip", later: "Trip") -> Any:
        def last(value: Any) -> Any:
            if not isinstance(value, VALUES):
                return self.lost() if isinstance(value, Run) else value
            if self.loop.inner_symbols(*map(self.sizes.dim, form(value)[0])):
                return self.lost()
            at_first = first.end.leaves.get(self.path)
            result = closing.carry(None, Handle(), at_first if closing.has_form(at_first, form(value)) else None, value)
            return result if isinstance(value, Tensor) else result.item()

        return tree_map(last, later.end[self.path]) if self.path in later.end else self.lost()


class Concatenated(Carry):
    """`out = torch.cat([out, y])`, where nothing else reads `out`. The trip that showed this needs no repeat."""

    def __init__(self, loop: "Rolled", path: Path, parts: list[Tensor], axis: int, backwards: bool) -> None:
        super().__init__(loop, path)
        self.parts, self.axis, self.backwards = parts, axis, backwards

    def left(self, closing: Closing, first: "Trip", later: "Trip") -> Any:
        end, others = (-1, slice(-1)) if self.backwards else (0, slice(1, None))
        initial, at_first = first.start.leaves.get(self.path), first.end[self.path]
        _, parts, axis = self.recording.concatenations.get(id(at_first), (None, [None], None))
        extends = axis == self.axis and parts[end] is initial
        closing.event.first_differs |= not extends
        pieces = closing.in_trips(
            lambda some: torch.cat(some, self.axis), parts[others] if extends else [at_first], self.parts[others]
        )
        whole = closing.concatenate(*pieces, self.axis, self.backwards)
        if not extends or 0 in self.sizes.shape(initial):
            return whole
        return torch.cat([whole, initial] if self.backwards else [initial, whole], self.axis)


class Lengthened(Carry):
    """A tensor that grows at a steady pace and is read as it grows. It is the front of one that has the final size."""

    def __init__(self, loop: "Rolled", path: Path, like: Tensor, axis: int, growth: Dim) -> None:
        super().__init__(loop, path)
        self.like, self.axis, self.growth = like, axis, growth

    def length(self, trips: Dim) -> Dim:
        return self.sizes.shape(self.like)[self.axis] + self.growth * (trips - 1)

    def entered(self) -> Any:
        if dims.high(self.loop.index) >= dims.UNBOUNDED - 1 and isinstance(self.loop.index.upper, int):
            return self.lost()
        shape = list(self.like.shape)
        shape[self.axis] = self.room = self.sizes.number(self.length(self.loop.index.upper + 1))
        self.handle = Handle()
        whole = self.recording.receive(self.handle, (shape, self.like.dtype))
        return view(whole, Window(self.axis, 0, self.length(self.loop.index)))

    def revised(self, first: "Trip", later: "Trip") -> Carry:
        value = later.end.leaves.get(self.path)
        holds = isinstance(value, Tensor) and self.sizes.shape(value)[self.axis] == self.length(self.loop.index + 1)
        return self if holds else Unread(self.loop, self.path)

    def left(self, closing: Closing, first: "Trip", later: "Trip") -> Any:
        def filled(x: Tensor) -> Tensor:
            return padded(x, self.axis, self.room)

        initial: Any = first.start.leaves.get(self.path)
        fits = isinstance(initial, Tensor) and self.sizes.shape(initial)[self.axis :][:1] == (self.length(0),)
        with self.recording.inside(closing.event.before):
            initial = filled(initial) if fits and initial.dim() == self.like.dim() else None
        result = closing.carry(
            initial, self.handle, *closing.in_trips(filled, first.end[self.path], later.end[self.path])
        )
        return view(result, Window(self.axis, 0, self.length(closing.count)))


class Appended(Carry):
    """A list that gains items at one end. A trip can read those of the trip before."""

    def __init__(self, loop: "Rolled", path: Path, first: tuple[Snapshot, Snapshot], at_front: bool) -> None:
        super().__init__(loop, path)
        self.order = slice(None, None, -1 if at_front else 1)  # which makes it a list that grows at its end
        self.container = first[1][path]
        self.old, whole = (self.items(snapshot) for snapshot in first)
        self.firsts = whole[len(self.old) :]

    def items(self, snapshot: Snapshot) -> list[Any]:
        return (snapshot.items(self.path) or [])[self.order]

    def entered(self) -> Any:
        def earlier(*_: Any) -> Any:
            raise refusal(
                f"reads back through `{self.loop.variables.name(self.path)}`, which its loop is still filling. "
                "Keep those items in a tensor, and lengthen it with torch.cat on each trip."
            )

        def parameter(value: Any) -> Any:
            if not isinstance(value, VALUES):
                return value
            self.parameters.append(Parameter(self.loop, value))
            return self.parameters[-1].value

        self.parameters: list[Parameter] = []
        latest = [] if has_run(self.firsts) else tree_map(parameter, self.firsts)
        history = Run(length_of(self.firsts) * self.loop.index - len(latest), earlier, earlier)
        self.start = [*self.old, history, *latest]
        self.container[:] = self.start[self.order]
        return self.container

    def revised(self, first: "Trip", later: "Trip") -> Carry:
        now = self.items(later.end)
        if len(now) > len(self.start) and all(map(is_same, self.start, now)):
            return self
        if self.loop.line not in self.recording.choices.filled_once:
            self.recording.choices.filled_once.add(self.loop.line)
            raise Again
        raise refusal(
            f"changes the list `{self.loop.variables.name(self.path)}` in other ways than adding to one end. "
            "Keep its length the same on every trip.",
            self.loop.line,
        )

    def left(self, closing: Closing, first: "Trip", later: "Trip") -> Any:
        laters = self.items(later.end)[len(self.start) :]
        self._pass_latest(closing, laters)
        run = _collected(closing, self.firsts[self.order], laters[self.order], self.order.step < 0)
        container = later.end[self.path]
        container[:] = [*self.old, run][self.order]
        return container

    def _pass_latest(self, closing: Closing, laters: list[Any]) -> None:
        initials, firsts, nexts = (_values(x) for x in (self.old[-len(self.firsts) :], self.firsts, laters))
        initials = initials if len(initials) == len(firsts) else [None] * len(firsts)
        for parameter, initial, at_first, value in zip(self.parameters, initials, firsts, nexts, strict=False):
            if len(nexts) == len(firsts) and parameter.fits(value):
                closing.carry(initial, parameter.handle, at_first, value)


def _collected(closing: Closing, firsts: list[Any], laters: list[Any], backwards: bool) -> Run:
    """The items that all trips have added."""
    sizes = closing.sizes
    if len(firsts) == len(laters) == 1 and not has_run(firsts + laters):
        return _one_a_trip(closing, firsts[0], laters[0], backwards)
    at_first, at_later = closing.in_trips(lambda some: stacked(some) if some else None, firsts, laters)
    if at_first is None:
        with closing.recording.inside(closing.event.first):
            at_first = tree_map(lambda x: torch.zeros([0, *x.shape[1:]], dtype=x.dtype), at_later)
    whole = tree_map(lambda a, b: closing.concatenate(a, b, 0, backwards), at_first, at_later)

    def at(index: Dim) -> Any:
        return tree_map(lambda x: view(x, Window(0, index)), whole)

    return Run(sizes.shape(_values(whole)[0])[0], at, lambda: whole)


def _one_a_trip(closing: Closing, first: Any, later: Any, backwards: bool) -> Run:
    sizes, index = closing.sizes, closing.loop.index
    ragged: list[int] = []

    def stack(a: Any, b: Any) -> Any:
        if not isinstance(b, VALUES):
            return b
        axes = closing.varying_axes(a, b) if isinstance(b, Tensor) else []
        ragged.extend(axes)
        return closing.padded_stack(a, b, axes[0]) if axes else closing.stack(a, b)

    stacks = tree_map(stack, first, later)

    def at(trip: Dim) -> Any:
        def row(whole: Any, like: Any) -> Any:
            if not isinstance(like, VALUES):
                return like
            item = view(whole, Window(0, trip))
            for axis, size in enumerate(sizes.shape(like) if ragged and isinstance(like, Tensor) else ()):
                item = view(item, Window(axis, 0, dims.substitute(size, {index: trip})))
            return item if isinstance(like, Tensor) else item.item()

        return tree_map(row, stacks, later)

    if not ragged:
        run = Run(closing.count, at, lambda: stacks)
        return run.part(Window(0, run.length - 1, run.length, -1)) if backwards else run
    order = (lambda trip: closing.count - 1 - trip) if backwards else (lambda trip: trip)
    joined = closing.concatenate(first, later, ragged[0], backwards) if isinstance(later, Tensor) else None
    return Run(
        closing.count,
        lambda trip: at(order(trip)),
        joined=lambda axis: joined if joined is not None and axis % joined.dim() == ragged[0] else None,
    )


def guessed(loop: "Rolled", start: Snapshot, end: Snapshot) -> Plan:
    """From the first trip alone."""
    plan: Plan = {}
    for path, (container, _) in end.containers.items():
        is_own = path in start and (start[path] is container or start.items(path))
        if is_own and not is_under(path, plan) and (at_front := _grew_at_front(start, end, path)) is not None:
            is_filled_once = loop.line in loop.recording.choices.filled_once
            plan |= {} if is_filled_once else {path: Appended(loop, path, (start, end), at_front)}
    for path, value in end.leaves.items():
        is_kept = path in start.leaves and is_same(start[path], value)
        if not is_kept and not is_under(path, plan) and (carry := _guess(loop, path, start, value)):
            plan[path] = carry
    for path, value in start.leaves.items():
        is_settled = path not in plan and not is_under(path, plan) and not (path in end and is_same(value, end[path]))
        loop.first_differs |= is_settled or (value is None and path in plan)
    return plan


def enter(plan: Plan) -> None:
    for path, carry in plan.items():
        carry.loop.variables.put(path, carry.entered())


def widen(plan: Plan, loop: "Rolled", first: "Trip", later: "Trip") -> bool:
    """Whether the later trip has to run again."""
    revised = {path: carry.revised(first, later) for path, carry in plan.items()}
    again = any(new is not plan[path] and not isinstance(new, Concatenated) for path, new in revised.items())
    start, end = later.start, later.end
    for path in [*start.containers, *start.leaves]:
        if (path in revised and not isinstance(revised[path], Unread)) or is_under(path, revised):
            continue
        if (at_front := _grew_at_front(start, end, path)) is not None:
            revised = {other: carry for other, carry in revised.items() if not is_under(other, {path})}
            revised[path], again = Appended(loop, path, (first.start, first.end), at_front), True
        elif path in start.leaves and path not in revised and not (path in end and is_same(start[path], end[path])):
            is_value = isinstance(start[path], VALUES)
            revised[path], again = Passed(loop, path, start[path]) if is_value else Unread(loop, path), True
        elif path in start.containers and len(path) > 1 and not _has_same_keys(start, end, path):
            revised = {other: carry for other, carry in revised.items() if not is_under(other, {path})}
            revised[path], again = Unread(loop, path), True
    if again:  # a concatenation is found anew from each trip that runs
        revised |= {path: plan[path] for path, carry in revised.items() if isinstance(carry, Concatenated)}
    else:
        appeared = [path for path in end.leaves if path not in start and not is_under(path, revised)]
        revised |= {path: Unread(loop, path) for path in appeared}
    plan.clear()
    plan.update(revised)
    return again


def leave(plan: Plan, closing: Closing, first: "Trip", later: "Trip") -> None:
    for path, carry in plan.items():
        carry.loop.variables.put(path, carry.left(closing, first, later))


def _guess(loop: "Rolled", path: Path, start: Snapshot, value: Any) -> Carry | None:
    """None for a value that the first trip has settled, such as a flag."""
    sizes, initial = loop.recording.sizes, start.leaves.get(path)
    if is_whole(value) and not loop.inner_symbols(formula := sizes.dim(value)) - {loop.index}:
        is_step = is_whole(initial) and not loop.inner_symbols(formula)
        return Counted(loop, path, formula + (formula - sizes.dim(initial)) * loop.index if is_step else formula)
    if isinstance(value, Tensor):
        is_steady = not loop.inner_symbols(*sizes.shape(value)) - {loop.index}
        return Passed(loop, path, value) if is_steady else Unread(loop, path)
    if isinstance(value, NUMBERS) and not isinstance(value, bool) and (path in start or not isinstance(value, float)):
        return Passed(loop, path, value)
    return Unread(loop, path) if isinstance(value, Run | Lost) else None


def _grew_at_front(start: Snapshot, end: Snapshot, path: Path) -> bool | None:
    """None unless it is a list that has gained items at one end."""
    old, new = start.items(path), end.items(path)
    if old is None or new is None or len(new) <= len(old):
        return None
    if all(map(is_same, old, new)):
        return False
    return True if all(map(is_same, old[::-1], new[::-1])) else None


def _has_same_keys(start: Snapshot, end: Snapshot, path: Path) -> bool:
    return path in end.containers and start.containers[path][1].keys() == end.containers[path][1].keys()


def _values(tree: Any) -> list[Any]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, VALUES)]
