"""The most that a list or a tensor holds as it fills. It gets room for that only once the bound has been proved.

Until then it has no capacity and only its length is followed, so that no proof takes for granted what it is to show.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch

from deploykit.frontends.pytorch.capture.bounding.invariants import invariant_of
from deploykit.frontends.pytorch.capture.carrying.variants import Leaf
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.definitions import Either, Induction, Peaks, Repetition
from deploykit.frontends.pytorch.capture.tracing.recording import recording
from deploykit.frontends.pytorch.capture.tracing.sizes import WIDEST, as_bound, ceiling
from deploykit.frontends.pytorch.watching import watching
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Dim, Formula, Symbol
from deploykit.symbolic.sizes import symbols

_MOST_ALTERNATIVES = 200


class Transition(NamedTuple):
    """One leaf: what it starts from the first time and each time, and what it then becomes."""

    leaf: Leaf
    first: Any
    parameter: Any
    next: Any
    initial: Any = None  # what a loop starts from, if its first iteration can be any other
    peaks: Sequence[Peaks] = ({}, {}, {})  # if it counts a list: of the first, the next and the initial one

    def steps(self) -> dict[Symbol, Induction]:
        if not self.leaf.is_number:
            return {}
        sizes = recording().sizes
        own = sizes.symbol_of(self.parameter)
        first, following, initial = map(sizes.operand, (self.first, self.next, self.initial))
        steps = {own: Induction(first, following, initial, is_length=self.leaf.filling is not None)}
        for place, peak in sizes.peaks.get(own, {}).items():
            first, following, initial = (each.get(place) for each in self.peaks)
            steps[peak] = Induction(first, following, initial)
        return steps


def revise_capacities(transitions: Sequence[Transition], repetition: Repetition, varying: Callable[..., Any]) -> bool:
    """Whether any has changed. `varying` finds the symbols of a size that differ from one time to the next."""
    unbounded = [x for x in transitions if x.leaf.filling and x.leaf.filling.capacity is None]
    repetition.steps.update(step for each in transitions for step in each.steps().items())
    for each in (x for x in unbounded if x.leaf.filling.can_be_bounded and not x.leaf.filling.has_no_bound):
        each.leaf.filling.capacity = _proved(each, repetition, varying)
    fillings = [x.leaf.filling for x in unbounded]
    if any(filling.capacity is not None for filling in fillings):  # which may bound the others too
        return True
    keep_more = [filling.settle() for filling in fillings]
    return any(keep_more)


def _proved(transition: Transition, repetition: Repetition, varying: Callable[..., Any]) -> Dim | None:
    sizes = recording().sizes
    count, following = sizes.symbol_of(transition.parameter), sizes.dim(transition.next)

    def steady(size: Dim) -> Dim:
        return sizes.bounds(size)[1] if (most := as_bound(ceiling(size, varying))) is None else most

    def most(*lengths: Dim) -> Dim | None:
        """Of those and the ones that it starts with."""
        starts = [sizes.dim(n) for n in (transition.first, transition.initial) if n is not None]
        return as_bound(reduce(dims.most, map(steady, [*starts, *lengths])))

    if most() is None:
        return None
    # It is cut to a length each time, whatever it was.
    if (cut := most(following)) is not None:
        return cut
    total = None if repetition.index is None else most(_grown(transition, repetition.index.upper, varying))
    # Something else, such as a counter, keeps it short.
    shrinks = not all(map(sizes.is_nonnegative, _changes(transition)))
    with watching(None):
        found = transition.leaf.filling.invariant = invariant_of(sizes, repetition, count, total is None, shrinks)
    bound = most(found.most) if found else None
    return total if bound is None or (total is not None and sizes.is_nonnegative(bound - total)) else bound


def left_by_a_loop(transition: Transition, count: Dim, varying: Callable[..., Any]) -> Leaf:
    """A length with no bound still grows only so much here, which may bound it in the loop around this one."""
    leaf, sizes = transition.leaf, recording().sizes
    if leaf.most != dims.UNBOUNDED or transition.initial is None:
        return leaf
    most = as_bound(dims.most(sizes.dim(transition.initial), _grown(transition, dims.most(count - 1, 0), varying)))
    return leaf if most is None else replace(leaf, most=most)


def _grown(transition: Transition, later: Dim, varying: Callable[..., Any]) -> Dim:
    """The most that a length can be, if each of the `later` iterations adds as much as any can."""
    growth = reduce(dims.most, [ceiling(change, varying) for change in _changes(transition)])
    return ceiling(recording().sizes.dim(transition.first), varying) + dims.most(growth, 0) * later


def _changes(transition: Transition) -> list[Dim]:
    sizes = recording().sizes
    return [n - sizes.symbol_of(transition.parameter) for n in _alternatives(sizes.dim(transition.next))]


def check_growth(transition: Transition) -> None:
    """An integer that is doubled again and again outgrows 64 bits, where Python's has no end."""
    if transition.leaf.is_number and transition.leaf.dtype == torch.int64 and not transition.leaf.filling:
        sizes = recording().sizes
        own = sizes.symbol_of(transition.parameter)
        factors = [dims.terms_of(x).get((own,), 0) for x in _alternatives(sizes.dim(transition.next))]
        if (most := max(map(abs, factors))) > 1:
            require(abs(transition.next) < WIDEST // most)


def _alternatives(size: Dim) -> list[Dim]:
    """Formulas of which it equals one: that of each way through the branches, as long as those are not too many."""
    definitions, found, pending = recording().sizes.definitions, list[Dim](), [size]
    for place, each in enumerate(pending):
        named = [x for x in symbols(each) if x.high > 1 and isinstance(definitions.get(x), Either | Formula)]
        if not named or place > _MOST_ALTERNATIVES:
            found.append(each)
            continue
        made: Any = definitions[symbol := max(named, key=str)]
        choices: Any = [{symbol: made}]
        if isinstance(made, Either):  # all that one branch has left take the same side
            left: Any = {
                x: definitions[x] for x in named if getattr(definitions[x], "condition", None) == made.condition
            }
            choices = [{x: either.sides[side] for x, either in left.items()} for side in (0, 1)]
        pending += [x for x in dict.fromkeys(dims.substitute(each, values) for values in choices) if x not in pending]
    return found
