"""Find polyhedra that hold every state which a loop or a stream can reach, and so a bound on a length.

States that differ in their key have polyhedra of their own. Each of those grows until no step leads out of them all.
"""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

from deploykit.frontends.pytorch.capture.bounding import floats
from deploykit.frontends.pytorch.capture.bounding.paths import Path
from deploykit.frontends.pytorch.capture.bounding.polyhedra import (
    Hull,
    Linear,
    Polyhedron,
    Rational,
    TooIntricate,
    Vector,
)
from deploykit.frontends.pytorch.capture.bounding.slicing import Detail, Slice
from deploykit.frontends.pytorch.capture.tracing.definitions import Computed, Definition, Repetition, is_item
from deploykit.frontends.pytorch.capture.tracing.sizes import ENDLESS, Sizes, as_bound
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Atom, Dim, Formula, Quotient, Symbol

_MOST_WORK, _LITTLE_WORK = 200_000, 8_000  # of one search, in vertices that it has handled
_ROUNDS = 3  # in which a polyhedron grows, before it is widened
_MOST_GAPS = 6
Unknowns = tuple[bool, ...]  # whether each variable is a float that may be anything
Key = tuple[Unknowns, tuple[int | None, ...]]  # with the values of the integers that it tells apart


@dataclass(frozen=True)
class Invariant:
    """What holds at the start of each call or later iteration."""

    most: int  # of the length that it was sought for
    variables: Sequence[Any]
    states: Sequence[tuple[Unknowns, Polyhedron]]
    gap: Rational

    def renamed(self, names: Mapping[Any, Any]) -> "Invariant":
        return replace(self, variables=[names.get(x, x) for x in self.variables])

    def paths(self, search: "InvariantSearch") -> Iterator[Path]:
        """To start a search from. The polyhedra are joined, so that they are few."""
        generators = defaultdict[Unknowns, list[Vector]](list)
        for are_unknown, polyhedron in self.states:
            generators[are_unknown] += polyhedron.cone.generators
        for are_unknown, each in generators.items():
            yield _entered(Path(search), self.variables, are_unknown, Hull.of(each).polyhedron)


def invariant_of(sizes: Sizes, whole: Repetition, length: Symbol, is_needed: bool, shrinks: bool) -> Invariant | None:
    """One that bounds the length, from the quickest search that finds one. They give up early unless it `is_needed`.

    The last counts up through the lengths. It spends little on a list that never `shrinks`, which is likely a log.
    """
    related = Slice(sizes, whole, length, Detail.CONDITIONS)
    detailed = Slice(sizes, whole, length, Detail.CONDITIONS | Detail.COUNTS | Detail.STAMPS)
    given = _given(related) if whole.index else None
    gaps = [given.gap] if given and given.gap else _gaps(detailed)
    budget = _MOST_WORK if is_needed or given else _LITTLE_WORK
    coarse = [InvariantSearch(detailed, given, budget, gap) for gap in gaps]
    for each in [InvariantSearch(Slice(sizes, whole, length, Detail.NONE), given, budget), *coarse]:
        if found := each.invariant():
            return found
    return InvariantSearch(related, given, budget if shrinks else _LITTLE_WORK, clocks=coarse[-1].endless).invariant()


def _given(followed: Slice) -> Invariant | None:
    """Of those that hold of the state, the one that says most about a loop inside the call."""

    def shared(invariant: Invariant) -> int:
        return len(followed.parts.keys() & invariant.variables)

    return max(filter(shared, followed.sizes.invariants), key=shared, default=None)


def _entered(start: Path, variables: Sequence[Any], are_unknown: Unknowns, polyhedron: Polyhedron) -> Path:
    """A path on which they are the polyhedron's last variables."""
    forms = (Linear.variable(place) for place in range(polyhedron.size - len(variables), polyhedron.size))
    values = {
        x: None if is_unknown else form for x, is_unknown, form in zip(variables, are_unknown, forms, strict=True)
    }
    quotients: Any = [(x.divisor, values[x]) for x in variables if isinstance(x, Quotient)]
    return Path(start.rules, polyhedron, start.values | values, (*start.quotients, *quotients))


def _gaps(followed: Slice) -> list[Rational]:
    """What the clock of the stamps may tick by, with the best first."""
    stamps = [x for x in followed.parts if isinstance(x, Symbol) and is_item(followed.definition(x))]
    gaps: set[Rational] = set()
    for part in followed.parts if not all(map(followed.is_whole, stamps)) else ():
        if isinstance(part, Computed) and part.function in (operator.add, operator.mul, operator.truediv):
            steps = [Fraction(x) for x in part.operands if isinstance(x, int | float) and 0 < x < math.inf]
            steps = [1 / x for x in steps] if part.function is operator.truediv else steps
            gaps |= {gap for x in steps if (gap := x - 4 * floats.rounding(x)) > 0}
    if not gaps or any(map(followed.is_whole, stamps)):
        factors = (x for part in followed.parts if isinstance(part, Formula) for x in part.terms.values())
        gaps |= {1, *(x for x in factors if 0 < x < ENDLESS)}
    smallest = sorted(gaps)[:_MOST_GAPS]
    return [*reversed(smallest), Fraction(smallest[0], 2)] if stamps else [0]  # two items may have one stamp


def _horizon(followed: Slice) -> float:
    """A length past which counting on is not worth the time, since it has outrun every period in the code."""
    if any(isinstance(part, Computed) for part in followed.parts):
        return math.inf
    formulas = [x for part in followed.parts for x in followed.inputs(part) if isinstance(x, int | Formula)]
    atoms = {atom for formula in formulas for atom in dims.atoms_of(formula)}
    formulas += [part for atom in atoms if isinstance(atom, dims.Least) for part in atom.parts]
    formulas += [x for atom in atoms if isinstance(atom, dims.Quotient) for x in (atom.dividend, atom.divisor)]
    factors = {abs(factor) for formula in formulas for factor in dims.terms_of(formula).values()}
    return 8 * math.prod(factor for factor in factors if factor < ENDLESS)


class InvariantSearch:
    """It starts from what is `given` of the state, and gives up when its `budget` is spent.

    Each value of the flags, tags and modes gets a polyhedron of its own. An exact search, which is told the `clocks`
    that count on for ever, does that for all other integers too.
    """

    def __init__(
        self,
        followed: Slice,
        given: Invariant | None,
        budget: int,
        gap: Rational = 0,
        clocks: set[Symbol] | None = None,
    ) -> None:
        self.followed, self.gap, self.clocks, self.is_exact = followed, gap, clocks, clocks is not None
        self._given, self._budget = given, budget
        self.endless: set[Symbol] = set()  # the steps that it has found no bound for
        self.limits: set[int] = set()  # the most that some step leaves on some path, from any state
        self.horizon = _horizon(followed) if self.is_exact else math.inf
        self.is_probing = False  # for thresholds, among states that no stream may reach

    def invariant(self) -> Invariant | None:
        whole, ends, states = self.followed.whole, [], []
        try:
            for start in self._given.paths(self) if self._given else [Path(self)]:
                for path, _ in start.forks(partial(self._read_outer, whole)):
                    found = (fixpoint := _Fixpoint(self, whole, path)).states()
                    ends += [x.polyhedron.highest(x.integer(self.followed.length)) for x in found]
                    states += [(tuple(x.values[y] is None for y in fixpoint.variables), x.polyhedron) for x in found]
        except TooIntricate:
            return None
        most = max(ends, default=ENDLESS)
        return Invariant(math.floor(most), fixpoint.variables, states, self.gap) if most < ENDLESS else None

    def spend(self, polyhedron: Polyhedron) -> None:
        self._budget -= (vertices := len(polyhedron.cone.rays)) + vertices**2 // 16 + polyhedron.size
        if self._budget < 0:
            raise TooIntricate

    def exits(self, loop: Repetition, path: Path) -> list[Path]:
        """The ways in which a path goes on after an inner loop."""
        results = {result: step for result, step in loop.results.items() if step in self.followed.parts}
        self._read_outer(loop, path)
        if not path.holds(path.integer(loop.count) - 1):
            initials = {result: path.carried(result, loop.steps[step].initial) for result, step in results.items()}
            return [replace(path, values=path.values | initials)]
        return [
            replace(end, values=path.values | {result: end.values[step] for result, step in results.items()})
            for end in _Fixpoint(self, loop, path).ends()
        ]

    def _read_outer(self, loop: Repetition, path: Path) -> None:
        """So that each iteration sees the same values."""
        if loop.index in self.followed.parts:
            path.integer(loop.count)
        for part in self.followed.inside(loop):
            if loop.is_outer(part) and part in self.followed.parts:
                path.value(part)


class _Fixpoint:
    """The states of one loop. Its polyhedra have the variables of the path that it starts on, and then its own."""

    def __init__(self, search: InvariantSearch, loop: Repetition, start: Path) -> None:
        self._search, self._loop, self._start, self._followed = search, loop, start, search.followed
        self._steps = search.followed.steps(loop)
        self._integers = list(filter(search.followed.is_whole, self._steps))
        self._quotients = search.followed.quotients(loop)
        self.variables: list[Atom] = [*self._steps, *self._quotients]
        is_counted = loop.index in self._steps and as_bound(loop.count) is not None
        self._left = loop.count - loop.index if loop.index and is_counted else None  # iterations
        self._outer = [Linear.variable(place) for place in range(1, start.polyhedron.size)]
        self._forms = [Linear.variable(start.polyhedron.size + place) for place in range(len(self.variables))]
        self._remainders = [x.dividend - x.divisor * x for x in self._quotients]
        self._keys: list[Dim] = [x for x in self._integers if x != loop.index and search.followed.is_mode(x)]
        if search.clocks is None:  # a remainder of 0 is where the count starts over
            self._keys += [dims.Least(remainder, 1) for remainder in self._remainders]
        else:
            clocks = {*search.clocks, loop.index}
            self._keys += [*(x for x in self._integers if x not in clocks), *self._remainders]

    def states(self) -> list[Path]:
        """Those after one or more iterations."""
        hulls, rounds, pending = dict[Key, Hull](), Counter[Key](), set[Key]()
        firsts = [self._loop.steps[step].first for step in self._steps]
        index = {} if self._loop.index is None else {self._loop.index: Linear((0,))}
        outcomes = self._outcomes(replace(self._start, values=self._start.values | index), firsts)
        while True:
            gathered = defaultdict[Key, list[Vector]](list)
            for key, generators in outcomes:
                if key not in hulls or not hulls[key].holds(generators):
                    gathered[key] += generators
            for key, generators in gathered.items():
                larger = hulls[key].joined(generators) if key in hulls else Hull.of(generators)
                is_widened = rounds[key] > _ROUNDS and key not in pending
                hulls[key] = hulls[key].widened(larger, self._thresholds) if is_widened else larger
                self._search.spend(hulls[key].polyhedron)
                self._note_endless(hulls[key].polyhedron)
                pending.add(key)
            if not pending:
                return [self._state(key[0], hull.polyhedron) for key, hull in hulls.items()]
            # The oldest first, so that one mode has settled before the next takes over what it leaves.
            pending.remove(key := next(x for x in hulls if x in pending))
            rounds[key] += 1
            if any(abs(value or 0) > self._search.horizon for value in key[1]):
                raise TooIntricate
            outcomes = self._following(self._state(key[0], hulls[key].polyhedron))

    def ends(self) -> Iterator[Path]:
        may_end_anywhere = self._left is None and self._loop.is_for
        for state in self.states():
            yield from [state] if may_end_anywhere else (x for x, goes_on in state.forks(self._goes_on) if not goes_on)

    def _goes_on(self, path: Path) -> bool:
        return all(path.holds(path.integer(x) - 1) for x in (self._loop.going, self._left) if x is not None)

    def _state(self, are_unknown: Unknowns, polyhedron: Polyhedron) -> Path:
        return _entered(self._start, self.variables, are_unknown, polyhedron)

    @cached_property
    def _margins(self) -> list[Dim]:
        """What is at least 0 in any state, though a widened polyhedron may not say so."""
        margins: list[Dim] = []
        for step in (x for x in self._integers if x != self._loop.index):
            least, most = self._followed.sizes.bounds(step)
            margins += [step] * (least >= 0) + [most - step] * (most < ENDLESS)
        for remainder, quotient in zip(self._remainders, self._quotients, strict=True):
            margins += [remainder, quotient.divisor - 1 - remainder]
        for fine, coarse in itertools.permutations(self._quotients, 2):  # such as n // 4 and n // 20
            if fine.dividend == coarse.dividend and coarse.divisor % fine.divisor == 0:
                ratio = coarse.divisor // fine.divisor
                margins += [fine - ratio * coarse, ratio * (coarse + 1) - 1 - fine]
        return margins

    def _following(self, state: Path) -> Iterator[tuple[Key, list[Vector]]]:
        def goes_on(path: Path) -> bool:
            path.assume(*map(path.integer, self._margins))
            return self._goes_on(path)

        for path, does in state.forks(goes_on):
            yield from self._outcomes(path, [self._loop.steps[step].next for step in self._steps]) if does else ()

    def _outcomes(self, start: Path, made: list[Definition]) -> Iterator[tuple[Key, list[Vector]]]:
        """The key and the generators of each state in which the steps have those values."""

        def settled(path: Path) -> tuple[list[Linear | None], tuple[int | None, ...]]:
            return list(map(path.value, self.variables)), tuple(path.pinned(path.integer(x)) for x in self._keys)

        for path, values in start.forks(lambda each: list(map(each.carried, self._steps, made))):
            after = replace(path, values=self._start.values | dict(zip(self._steps, values, strict=True)))
            for end, (forms, pinned) in after.forks(settled):
                generators = end.polyhedron.image([*self._outer, *(form or Linear((0,)) for form in forms)])
                yield (tuple(form is None for form in forms), pinned), generators

    @cached_property
    def _thresholds(self) -> list[Vector]:
        """What holds after one step from any state at all, on some path, is likely to hold for good."""
        search, anything = self._search, self._start.polyhedron
        for _ in self.variables:
            anything = anything.with_variable()
        was_probing, search.is_probing = search.is_probing, True
        hulls = [Hull.of(x) for _, x in self._following(self._state((False,) * len(self._forms), anything))]
        search.is_probing = was_probing
        forms = [form for x, form in zip(self.variables, self._forms, strict=True) if x in self._integers]
        ends = {hull.polyhedron.highest(form) for hull in hulls for form in forms}
        search.limits |= {math.floor(end) for end in ends if end < ENDLESS}
        limits: list[Any] = [(-form + limit).terms for form in forms for limit in sorted(search.limits)]
        signs: list[Any] = [form.terms for form in self._forms]
        return list(dict.fromkeys([*(face for hull in hulls for face in hull.faces), *limits, *signs]))

    def _note_endless(self, polyhedron: Polyhedron) -> None:
        for step, form in () if self._search.is_probing else zip(self._steps, self._forms, strict=False):
            if max(map(polyhedron.highest, (form, -form))) >= ENDLESS and not self._loop.steps[step].is_length:
                self._search.endless.add(step)
