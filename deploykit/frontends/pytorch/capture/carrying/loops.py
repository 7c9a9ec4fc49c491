"""A Python loop that stays a loop.

Its body runs once as the first iteration, from the variables as they are. That shows which of them change. It then runs
as any later iteration, with a parameter in place of each of those. If that changes something else, or changes it in
another way, the guess is widened and the later iteration runs again. `carries` has the ways in which a variable can
change.
"""

import gc
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from deploykit.frontends.pytorch.capture.branching.branches import branch, is_in_try, is_models_own
from deploykit.frontends.pytorch.capture.branching.lifting import for_each_case, has_unsure_keys, with_keys
from deploykit.frontends.pytorch.capture.carrying.carries import Plan
from deploykit.frontends.pytorch.capture.carrying.closing import Closing
from deploykit.frontends.pytorch.capture.carrying.counting import Counting
from deploykit.frontends.pytorch.capture.python.arrays import Array
from deploykit.frontends.pytorch.capture.python.iterators import (
    Lazy,
    Once,
    Steps,
    early,
    not_none,
    opened,
    refuse_outdated,
)
from deploykit.frontends.pytorch.capture.python.lists import CHANGES_WHAT_IT_WALKS, as_symbolic
from deploykit.frontends.pytorch.capture.tracing.conditions import require, require_that, truth
from deploykit.frontends.pytorch.capture.tracing.definitions import Either, Induction, Repetition
from deploykit.frontends.pytorch.capture.tracing.findings import RestartCapture
from deploykit.frontends.pytorch.capture.tracing.recording import Construct, recording, refusal, users_line
from deploykit.frontends.pytorch.capture.tracing.sizes import Assumptions, both
from deploykit.frontends.pytorch.capture.values.choices import (
    MOST_CASES,
    UNUSED,
    Choice,
    Undefined,
    give_up_altered,
    narrowed,
    refuse_unordered,
)
from deploykit.frontends.pytorch.capture.values.symbolic_lists import (
    LONGEST_UNROLLED,
    SymbolicList,
    is_long,
    is_symbolic,
    length_of,
)
from deploykit.frontends.pytorch.events import Handle, Loop, Region
from deploykit.frontends.pytorch.internals import is_traced, tree_leaves
from deploykit.frontends.pytorch.spectra import Spectrum
from deploykit.frontends.pytorch.tables import SEQUENCES
from deploykit.frontends.pytorch.variables import MISSING, Snapshot, variables_of
from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim, Symbol

MOST_GUESSES = MOST_CASES + 8
_FEW = 3  # iterations of a `while` loop that are unrolled though its test is only known at run time
MOST_GUARDED = 256  # iterations that are unrolled after a `break` that may have been taken
_LIST_ITERATORS: tuple[type, ...] = type(iter([])), type(reversed([]))


def iterations(sequence: Any, going: str = "", temporaries: tuple[str, ...] = ()) -> Iterator[Any]:
    """The items for a `for` loop. The variable `going` turns False at a `break`."""
    items = _iterations(sequence := opened(sequence), going, temporaries)
    return _while_up_to_date(sequence, items) if id(sequence) in recording().made_early else items


def _while_up_to_date(sequence: Any, items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        refuse_outdated(sequence)
        yield item


def _iterations(sequence: Any, going: str, temporaries: tuple[str, ...]) -> Iterator[Any]:
    line, sequence = users_line(), _iterable(sequence)
    if isinstance(sequence, Lazy):
        return _stepped(sequence.steps(), going, temporaries)
    if isinstance(sequence, Choice):
        return _of_each_case(sequence, going, temporaries)
    is_indexed = isinstance(sequence, torch.Tensor | Spectrum | range) or is_symbolic(sequence)
    if (run := as_symbolic(sequence) if is_indexed else None) is not None:
        if not isinstance(run.length, int) or (line not in recording().findings.unrolled and is_long(run.length)):
            return Rolled(run, None, going, temporaries).iterations()
        sequence = (run.at(index) for index in range(run.length))
    return _unrolled(sequence, _cells().get(going))


def repeats(test: Callable[[], Any], going: str, temporaries: tuple[str, ...] = ()) -> Iterator[None]:
    """The iterations of a `while` loop."""
    line, findings, cell = users_line(), recording().findings, _cells().get(going)
    cause = "changes a variable in its test. Write `while True:`, and leave it with `break`."
    test = partial(recording().without_effects, test, cause, line)

    def unrolled() -> Iterator[None]:
        for done in itertools.count():
            holds = True if cell is None else truth(cell.cell_contents)
            if holds is False or (holds is True and (holds := truth(test())) is False):
                return
            is_many = line not in findings.unrolled and done >= LONGEST_UNROLLED and is_long(done + 1)
            if is_many or (holds is not True and (done >= _FEW or not _is_nearly_over(holds, line))):
                if line in findings.rolled or line in findings.unrolled:
                    cause = "is a `while` loop whose body cannot stay a loop. Use `for`, with `break`."
                    raise findings.unrolled.get(line) or refusal(cause, line)
                findings.rolled.add(line)
                raise RestartCapture
            is_last = False
            for _ in guarded(holds):
                yield None
                is_unbroken = cell is None or cell.cell_contents is True
                is_last = line in findings.brief and is_unbroken and truth(test()) is False
            if is_last:
                return

    holds, test = truth(test()), partial(_false_if_it_fails, test)
    if line in findings.rolled - findings.unrolled.keys() or not (
        isinstance(holds, bool) or _is_nearly_over(holds, line)
    ):
        return Rolled(None, test, going, temporaries).iterations()
    return unrolled()


def _false_if_it_fails(test: Callable[[], Any]) -> Any:
    """As `while window[0] < start` does on the path, which no call may take, that has popped the only item."""
    try:
        return test()
    except Exception as error:
        if is_in_try() or not is_models_own(error):
            raise
        require(False)
        return False


def _is_nearly_over(holds: Any, line: str) -> bool:
    """Such as `while len(window) > n`, where the window is at most an item or two too long."""
    sizes = recording().sizes
    if line in recording().findings.brief:
        return True
    return any(sizes.data_in(x) and sizes.bounds(x)[1] < _FEW for x in sizes.margins(holds.node.expr) or ())


def guarded(test: Any) -> Iterator[None]:
    """An `if`, in the form of a loop."""
    sides = branch(test)
    if sides.then():
        yield
    sides.otherwise()
    sides.merge()


def _iterable(sequence: Any) -> Any:
    if isinstance(sequence, Once):
        sequence = sequence.read()
    if isinstance(sequence, Choice):
        for_each_case(sequence, lambda case: isinstance(case, Iterable) or iter(case) is None)  # None fails the call
    refuse_unordered(sequence := not_none(narrowed(sequence)))
    if isinstance(sequence, Array):
        return (sequence.rows(),)
    is_unsure = isinstance(sequence, dict) and has_unsure_keys(sequence)
    return with_keys(sequence, None, lambda: list(sequence)) if is_unsure else sequence


def _of_each_case(choice: Choice, going: str, temporaries: tuple[str, ...]) -> Iterator[Any]:
    (holds, sequence), *rest = choice._cases()
    sides = branch(holds)
    if sides.then():
        yield from iterations(sequence, going, temporaries)
    if sides.otherwise():
        yield from iterations(Choice(rest), going, temporaries)
    sides.merge()


def _stepped(steps: Steps, going: str, temporaries: tuple[str, ...]) -> Iterator[Any]:
    """The loop's body runs inside the loops and branches that the generator has open."""
    current, scope, cells = recording(), recording().scopes[-1], _cells()
    goes_on: Any = None
    while True:
        try:
            item = steps.send(goes_on)
        except StopIteration:
            return
        with current.scope(scope):
            yield item
        goes_on = True
        if going in cells:
            goes_on, cells[going].cell_contents = cells[going].cell_contents, True
        for name in cells.keys() & temporaries:
            cells[name].cell_contents = UNUSED


def _unrolled(sequence: Any, going: Any) -> Iterator[Any]:
    doubtful, walked, rest = 0, _lists_under(sequence), iter(sequence)
    following = partial(next, rest, MISSING)
    while (item := early(following) if doubtful and rest is sequence else following()) is not MISSING:
        if isinstance(item, SymbolicList):
            raise refusal("takes the items of a list of dynamic length from an iterator. Loop over the list itself.")
        for _ in guarded(going is None or going.cell_contents):
            yield item
        if (goes_on := going is None or truth(going.cell_contents)) is False:
            break
        if any(map(is_symbolic, walked)):
            raise refusal(CHANGES_WHAT_IT_WALKS)
        if (doubtful := doubtful + (goes_on is not True)) > MOST_GUARDED:
            raise refusal("is a long loop over Python objects that a run-time value ends. Loop over a `range`.")
    if doubtful and rest is sequence:
        variables = recording().snapshot(recording().scopes)
        for slot in filter(None, variables.holders.get(id(rest), ())):
            variables.put(slot, Undefined("an iterator that a loop has left at a run-time place. Use an index."))


def _lists_under(sequence: Any) -> list[Any]:
    """Those that Python reads as it goes through it."""
    if isinstance(sequence, enumerate | zip | map | filter):
        held = tree_leaves(gc.get_referents(sequence), is_leaf=lambda x: not isinstance(x, tuple))
        return [found for each in held if isinstance(each, Iterator) for found in _lists_under(each)]
    sources = gc.get_referents(sequence) if type(sequence) in _LIST_ITERATORS else [sequence]
    return [each for each in sources if isinstance(each, SEQUENCES)]


def _cells() -> dict[str, Any]:
    """The variables of the function that is running."""
    return dict(variables_of(recording().scopes[-1]))


@dataclass
class Iteration:
    region: Region
    start: Snapshot
    end: Snapshot
    assumed: Assumptions  # at its end
    goes_on: Any  # a bool or a SymBool
    checks: list[Any]  # the conditions that it needs, and that no iteration changes


class Rolled(Construct):
    first: Iteration
    later: Iteration
    before: Region  # in which the values that it starts from are prepared

    def __init__(
        self, run: SymbolicList | None, test: Callable[[], Any] | None, going: str, temporaries: tuple[str, ...]
    ):
        self._starts = truth(test()) if test else True
        super().__init__()
        self.first_differs, self.is_later, self._is_closed = False, False, False
        # How many iterations it would have if it were unrolled, or None if it cannot be.
        self.fixed_length = run.length if run and isinstance(run.length, int) else None
        if test and isinstance(self._starts, bool):
            self.fixed_length = LONGEST_UNROLLED
        self._run, self._test, cells = run, test, _cells()
        self._going, self._temporaries = cells.get(going), [cells[name] for name in temporaries if name in cells]
        self._checks: list[Any] = []
        self.walked = [x for at, x in self.recording.walked if at == self.line] if run else []
        self._may_break = False
        self._most = run.length if run else self.recording.findings.most_iterations.get(self.line, UNBOUNDED)
        index: Any = self.recording.sizes.dim(self.recording.receive_size(Handle(), 0, self._most - 1))
        self.index: Symbol = index
        self._counting = Counting(self, index, self._most, is_for=run is not None)

    def iterations(self) -> Iterator[Any]:
        if self._starts is False:
            return
        self.recording.open.append(self)
        self.first = yield from self._iteration(lambda: None)
        if self._test and self.first.goes_on is False and self.line not in self.recording.findings.brief:
            self.recording.findings.brief.add(self.line)  # a later iteration may have nothing to work on
            self.recording.findings.rolled.discard(self.line)
            raise RestartCapture
        self.is_later, plan, guesses = True, Plan(self), self.recording.findings.most_iterations
        for _ in range(MOST_GUESSES):
            self.first.end.restore()
            is_stale = self._watch_constants()
            self.later = yield from self._iteration(plan.enter)
            if self.line not in guesses and (most := self._counting.guessed_most(self.later.goes_on)):
                guesses[self.line] = most
                raise RestartCapture
            if not plan.widen(is_stale()):
                break
        else:
            raise refusal("changes its variables in ever new ways. Give them their shapes before it.", self.line)
        if self._test and self._most != UNBOUNDED and not self._counting.ends_at(self.later.goes_on, self._most - 1):
            guesses[self.line] = UNBOUNDED
            raise RestartCapture
        if self._test and self.first.goes_on is True and self.later.goes_on is True:
            raise refusal("is a loop that never ends by itself. Give it a `break`, or loop over a `range`.", self.line)
        closing = self._close(plan)
        plan.leave(closing)
        for cell in self._temporaries:
            cell.cell_contents = UNUSED
        self.recording.open.remove(self)
        self._check(closing)
        plan.undo_if_empty(closing)
        if self._test and not self._may_break and isinstance(holds := self._test(), torch.SymBool):
            self.recording.sizes.assume_that(~holds.node.expr)

    @contextmanager
    def inside(self, iteration: Iteration) -> Iterator[None]:
        """To add to its end."""
        with self.recording.inside(iteration.region), self.recording.sizes.assuming(iteration.assumed):
            yield

    def repetition(self, count: Dim | None = None) -> Repetition:
        """As yet with no variables. `count` is the most iterations, once that has been worked out."""
        first, later = (Either(self.recording.sizes.dim(each.goes_on), (1, 0)) for each in (self.first, self.later))
        steps = {self.index: Induction(1, self.index + 1, 0), (going := Symbol(0, 1)): Induction(first, later)}
        return Repetition(steps, self.index, self._most if count is None else count, going, self._test is None)

    def narrowed(self, condition: Dim) -> Dim:
        """A condition such as `t == 0` is decided in either kind of iteration."""
        if self.index not in dims.atoms_of(condition) or self._is_closed:
            return condition
        if not self.is_later:
            return dims.substitute(condition, {self.index: 0})
        later = dims.substitute(condition, {self.index: Symbol(0, self._most - 2) + 1})
        self.first_differs |= isinstance(later, int) and later != dims.substitute(condition, {self.index: 0})
        return later if isinstance(later, int) else condition

    def defers(self, condition: Any) -> bool:
        """Whether it takes over a check."""
        if is_steady := not self._is_closed and condition.free_symbols <= self.outer_symbols:
            self._checks.append(condition)
        return is_steady

    def _check(self, closing: Closing) -> None:
        for done, iteration in enumerate([self.first, self.later]):
            for condition in iteration.checks:
                if closing.event.going:
                    with self.inside(iteration), self.recording.sizes.assuming(self.recording.sizes.assumed):
                        self.recording.open.append(self)
                        require_that(condition, self.line)
                        self.recording.open.remove(self)
                elif (is_skipped := truth(self.recording.sizes.number(closing.count) <= done)) is not True:
                    require_that(condition if is_skipped is False else condition | is_skipped.node.expr, self.line)

    def _watch_constants(self) -> Callable[[], bool]:
        """Gives a test of whether an older tensor has since been taken for a constant, and been written to as well."""
        constants = self.recording.constants
        written, older = set(constants.written), {*constants.noted, *self.recording.origins.received}

        def is_stale() -> bool:
            roots = [constants.written[key] for key in constants.written.keys() - written if key in constants.relied_on]
            return any(id(root) in older or not is_traced(root) for root in roots)

        return is_stale

    def _snapshot(self) -> Snapshot:
        return self.recording.snapshot(self.scopes, [id(cell) for cell in (*self._temporaries, self._going)])

    def _iteration(self, enter: Callable[[], None]) -> Generator[Any, None, Iteration]:
        sizes, self._checks = self.recording.sizes, []
        with self.recording.inside(region := Region()):
            with sizes.assuming(sizes.assumed):
                sizes.assume(self._most - 1, self._most - 1 - self.index)
                enter()
                self.start = start = self._snapshot()
                if isinstance(holds := self._test() if self._test else True, torch.SymBool):
                    sizes.assume_that(holds.node.expr)
                if self._going:
                    self._going.cell_contents = True
                if holds is not False:  # as it is when the first iteration has left nothing to work on
                    yield self._run.at(self.index) if self._run else None
                if give_up_altered(start, end := self._snapshot(), self.line):
                    end = self._snapshot()
                if any(self._changes_length(each, start, end) for each in self.walked):
                    raise refusal(CHANGES_WHAT_IT_WALKS, self.line)
                assumed, goes_on = sizes.assumed, self._going.cell_contents if self._going else True
            self._may_break |= goes_on is not True
            if self._test and goes_on is not False:
                goes_on = both(goes_on, _condition(self._test())) if goes_on is True else self._test_if(goes_on)
        return Iteration(region, start, end, assumed, goes_on, self._checks)

    def _changes_length(self, sequence: Any, start: Snapshot, end: Snapshot) -> bool:
        old, new = (length_of(list((x.contents_of(sequence) or {}).values())) for x in (start, end))
        return old != new and self._going is not None and self._going.cell_contents is not False

    def _test_if(self, unbroken: Any) -> Any:
        """After a `break`, the test may fail."""
        holds: Any = False
        with self.recording.scope(lambda: holds):
            for _ in guarded(unbroken):
                holds = _condition(self._test and self._test())
        return holds

    def _close(self, plan: Plan) -> Closing:
        sizes, first, later, self._is_closed = self.recording.sizes, self.first, self.later, True
        count, is_exact = self._counting.count(self._starts, first.goes_on, later.goes_on)
        if not is_exact and self._most == UNBOUNDED and (most := plan.most_iterations()) != UNBOUNDED:
            count = most * sizes.dim(self._starts)
        event = Loop(self.index, sizes.most(count, 0), first.region, later.region, self.first_differs, self.before)
        event.may_be_empty = not sizes.is_nonnegative(count - 1)
        closing = Closing(self, event)
        if not is_exact:
            closing.end_when_not(first.goes_on, later.goes_on)
        return closing


def _condition(value: Any) -> Any:
    """As `truth`, but what holds in this kind of iteration alone is not used."""
    return value if isinstance(value, torch.SymBool) else truth(value)
