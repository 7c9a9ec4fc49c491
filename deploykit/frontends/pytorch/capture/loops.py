"""A Python loop that stays a loop.

Its body runs once as the first trip, from the variables as they are. That shows which of them change. It then runs as
any later trip, with a parameter in place of each of those. If that changes something else, or changes it in another
way, the guess is widened and the later trip runs again. `carries` has the ways in which a variable can change.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from deploykit.frontends.pytorch.capture import carries
from deploykit.frontends.pytorch.capture.branches import truth
from deploykit.frontends.pytorch.capture.closing import Closing
from deploykit.frontends.pytorch.capture.recording import Again, recording, refusal, users_line
from deploykit.frontends.pytorch.capture.runs import LONGEST_UNROLLED, Run, as_run, has_run, is_long, items
from deploykit.frontends.pytorch.capture.sizes import both
from deploykit.frontends.pytorch.events import Handle, Loop, Region
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.variables import Cells, Snapshot, Variables
from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim, Symbol

MOST_GUESSES = 6


def trips(sequence: Any, scope: Any, going: str = "", temporaries: tuple[str, ...] = ()) -> Iterator[Any]:
    """The items for a `for` loop. The variable `going` turns False at a `break`."""
    line, choices = users_line(), recording().choices
    is_indexed = isinstance(sequence, torch.Tensor | Spectrum | range) or has_run(sequence)
    if (run := as_run(sequence) if is_indexed or line in choices.rolled else None) is not None:
        is_fixed = isinstance(run.length, int)
        if not is_fixed or (line not in choices.unrolled and (line in choices.rolled or is_long(run.length))):
            return Rolled(run, None, scope, going, temporaries).trips()
        sequence = items(run)
    return _unrolled(sequence, scope, going, line)


def repeats(test: Callable[[], Any], scope: Any, going: str, temporaries: tuple[str, ...] = ()) -> Iterator[None]:
    """The trips of a `while` loop."""
    line, choices = users_line(), recording().choices

    def passing() -> Iterator[None]:
        done = 0
        while (holds := truth(test())) is not False:
            if holds is not True or (line not in choices.unrolled and done >= LONGEST_UNROLLED and is_long(done + 1)):
                _roll(line)
            done += 1
            yield

    if line in choices.rolled - choices.unrolled or not isinstance(truth(test()), bool):
        return Rolled(None, test, scope, going, temporaries).trips()
    return _unrolled(passing(), scope, going, line)


def mapped(run: Run, function: Callable[[Any], Any]) -> list[Any]:
    results: list[Any] = []
    for item in Rolled(run, None, lambda: results, "", ()).trips():
        results.append(function(item))
    return results


def _unrolled(sequence: Any, scope: Any, going: str, line: str) -> Iterator[Any]:
    for item in sequence:
        yield item
        goes_on = truth(Cells(scope)[going]) if going else True
        if goes_on is False:
            return
        if goes_on is not True:
            _roll(line)


def _roll(line: str) -> None:
    choices = recording().choices
    if line in choices.rolled | choices.unrolled:
        raise refusal(
            "is a loop over Python objects that a run-time value ends. Run every trip, and skip with `if`.",
            line,
        )
    choices.rolled.add(line)
    raise Again


@dataclass
class Trip:
    region: Region
    start: Snapshot
    end: Snapshot
    goes_on: Any  # a bool or a SymBool


class Rolled:
    def __init__(
        self, run: Run | None, test: Callable[[], Any] | None, scope: Any, going: str, temporaries: tuple[str, ...]
    ) -> None:
        self.scope, self.line, self.recording = scope, users_line(), recording()
        self.variables = Variables(self.recording.modules, scope, (*temporaries, going))
        self.first_differs = False
        # How many trips it would have if it were unrolled, or None if it cannot be.
        self.fixed_length = run.length if run and isinstance(run.length, int) else None
        if test and isinstance(truth(test()), bool):
            self.fixed_length = LONGEST_UNROLLED
        self._run, self._test, self._going = run, test, going
        self._is_first, self._is_closed = True, False
        self._unbroken: list[Any] = []  # whether the first trip, and a later one, ended without a `break`
        self._outer_symbols = self.recording.sizes.free
        self._most = run.length if run else UNBOUNDED
        index: Any = self.recording.sizes.dim(self.recording.receive_size(Handle(), 0, self._most - 1))
        self.index: Symbol = index

    def trips(self) -> Iterator[Any]:
        starts = truth(self._test()) if self._test else True
        if starts is False:
            return
        self.recording.open.append(self)
        first = yield from self._trip(lambda: None)
        self._is_first = False
        plan = carries.guessed(self, first.start, first.end)
        for _ in range(MOST_GUESSES):
            first.end.restore()
            later = yield from self._trip(lambda: carries.enter(plan))
            if not carries.widen(plan, self, first, later):
                break
        else:
            raise refusal(
                "changes its variables in another way on each trip. Give them their shapes before it.", self.line
            )
        closing = self._close(starts, first, later)
        carries.leave(plan, closing, first, later)
        if self._going:
            Cells(self.scope)[self._going] = closing.last(*self._unbroken)
        self.recording.open.remove(self)

    def narrowed(self, condition: Dim) -> Dim:
        """A condition such as `t == 0` is decided on either kind of trip."""
        if self.index not in dims.atoms_of(condition) or self._is_closed:
            return condition
        if self._is_first:
            return dims.substitute(condition, {self.index: 0})
        later = dims.substitute(condition, {self.index: Symbol(0, self._most - 2) + 1})
        self.first_differs |= isinstance(later, int)
        return later if isinstance(later, int) else condition

    def inner_symbols(self, *sizes: Dim) -> set[Any]:
        """Those that may change from trip to trip."""
        return self.recording.sizes.newer(self._outer_symbols, *sizes)

    def _trip(self, enter: Callable[[], None]) -> Generator[Any, None, Trip]:
        sizes, cells = self.recording.sizes, Cells(self.scope)
        assumed = sizes.assumed
        with self.recording.inside(region := Region()):
            sizes.assumed = [*assumed, self._most - 1, self._most - 1 - self.index]
            enter()
            start = self.variables.snapshot()
            if self._test and isinstance(holds := self._test(), torch.SymBool):
                sizes.assumed += sizes.margins(holds.node.expr) or []
            if self._going:
                cells[self._going] = True
            yield self._run.at(self.index) if self._run else None
            unbroken = cells[self._going] if self._going else True
            self._unbroken = [unbroken] if self._is_first else [self._unbroken[0], unbroken]
            sizes.assumed = assumed
            goes_on = both(unbroken, _condition(self._test())) if self._test else unbroken
        return Trip(region, start, self.variables.snapshot(), goes_on)

    def _close(self, starts: Any, first: Trip, later: Trip) -> Closing:
        sizes, self._is_closed = self.recording.sizes, True
        allowed = None if self.first_differs and self._ends_otherwise(first, later) else self._allowed(later.goes_on)
        count = self._most if allowed is None else allowed if self._run is None else sizes.least(self._most, allowed)
        if starts is not True and not (allowed is not None and self._starts_alike(starts, later.goes_on)):
            count = count * sizes.dim(starts)
        elif starts is True and self._run is None:
            count = sizes.most(count, 1)
        elif self._run and allowed is not None:
            count = sizes.least(self._most, sizes.most(allowed, 1))
        event = Loop(self.index, sizes.most(count, 0), first.region, later.region, self.first_differs)
        event.may_be_empty = not sizes.is_nonnegative(count - 1)
        closing = Closing(self, event)
        if allowed is None:
            closing.end_when_not(first.goes_on, later.goes_on)
        return closing

    def _margins(self, condition: Any) -> list[Dim] | None:
        if isinstance(condition, bool):
            return [] if condition else None
        expression = condition.node.expr
        if type(expression).__name__ == "Unequality" and all(part.is_integer for part in expression.args):
            gap = self.recording.sizes.of_expression(expression.lhs - expression.rhs)
            pace = dims.stride(gap, self.index)
            return [-pace * gap - 1] if pace in (1, -1) and pace is not None else None
        return self.recording.sizes.margins(expression)

    def _allowed(self, goes_on: Any) -> Dim | None:
        """The trips that run until a condition on the index fails, or None if it is on something else too."""
        margins = self._margins(goes_on)
        if margins is None or self.inner_symbols(*margins) - {self.index} or not (margins or self._run):
            return None
        counts: list[Dim] = []
        for margin in margins:
            pace = dims.stride(margin, self.index)
            if not isinstance(pace, int) or pace >= 0:
                return None
            counts.append(dims.substitute(margin, {self.index: 0}) // -pace + 2)
        return reduce(self.recording.sizes.least, counts) if counts else self._most

    def _at(self, condition: Any, index: int) -> set[Dim] | None:
        margins = self._margins(condition)
        return None if margins is None else {dims.substitute(margin, {self.index: index}) for margin in margins}

    def _ends_otherwise(self, first: Trip, later: Trip) -> bool:
        at_first = self._at(later.goes_on, 0)
        is_true = first.goes_on is True and at_first is not None and all(dims.low(margin) >= 0 for margin in at_first)
        return not is_true and self._at(first.goes_on, 0) != at_first

    def _starts_alike(self, starts: Any, goes_on: Any) -> bool:
        """Whether the test before the first trip is the one after each trip, as if there had been one before."""
        before = self._at(goes_on, -1)
        return before is not None and (self._at(starts, 0) or set()) == before


def _condition(value: Any) -> Any:
    """As `truth`, but what holds on this kind of trip alone is not used."""
    return value if isinstance(value, torch.SymBool) else truth(value)
