"""Guess the most that a list or a tensor holds as it fills, by playing through the integers that decide its length.

The guess need not be right for the model to be: a call whose length passes it fails.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import torch

from deploykit.frontends.pytorch.capture.carrying.variants import Leaf
from deploykit.frontends.pytorch.capture.tracing.conditions import require
from deploykit.frontends.pytorch.capture.tracing.recording import recording
from deploykit.frontends.pytorch.capture.tracing.sizes import WIDEST, Either, ceiling
from deploykit.frontends.pytorch.capture.tracing.timers import Computed, computed, unchanged
from deploykit.frontends.pytorch.variables import SYMBOLIC
from deploykit.frontends.pytorch.watching import watching
from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim, Least, Quotient, Symbol
from deploykit.symbolic.sizes import symbols

_MOST_STATES = 2400  # a window must be full after half as many calls
_HUGE = 1 << 24  # stands for a size that has no bound
_MOST_REVISIONS = 3
_MOST_OUTCOMES = 200
Steps = dict[Any, tuple[Any, Any]]  # of each number: its first value and its next, as a `Dim` or as `Computed`


class Transition(NamedTuple):
    """One leaf: what it starts from the first time and each time, and what it then becomes."""

    leaf: Leaf
    first: Any
    parameter: Any
    next: Any
    initial: Any = None  # what a loop starts from, if its first iteration can be any other


def note_first_value(leaf: Leaf, parameter: Any, first: Any) -> None:
    """Of a leaf of the state."""
    if leaf.is_number and isinstance(parameter, SYMBOLIC) and (leaf.filling is None or leaf.filling.spans_calls):
        recording().first_values[_symbol(parameter)] = first


def revise_capacities(
    transitions: Sequence[Transition],
    unsteady: Callable[[Dim], set[Any]],
    index: Symbol | None = None,
    initials: Sequence[Any] = (),
) -> bool:
    """Whether any has changed. `unsteady` gives the symbols that vary.

    `index` counts a loop's iterations, and `initials` are the values before it of all that it changes.
    """
    sizes, changed = recording().sizes, False
    steps, timers = Steps(), Steps()
    for x in (x for x in transitions if x.leaf.is_number):
        if x.leaf.dtype == torch.float64:
            timers[_symbol(x.parameter)] = computed(unchanged, x.first), computed(unchanged, x.next)
        else:
            steps[_symbol(x.parameter)] = sizes.dim(x.first), sizes.dim(x.next)
    steps |= {} if index is None else {index: (1, index + 1)}
    for each in transitions:
        filling = each.leaf.filling
        if filling is None or not filling.can_be_bounded or filling.revisions > _MOST_REVISIONS + 1:
            continue
        lengths = [sizes.dim(n) for n in (each.first, each.next, each.initial) if n is not None]
        if filling.capacity is not None and all(sizes.is_nonnegative(filling.capacity - n) for n in lengths):
            continue
        count, (first, length, *initial) = _symbol(each.parameter), (ceiling(n, unsteady) for n in lengths)
        most = as_bound(reduce(dims.most, [first, length, *initial])) if filling.capacity is None else None
        if most is None and _at_first_call([each.initial]):
            most = _most_held(count, steps, timers, False, _at_first_call(initials))
            initial = initial if most is None else []
        if most is None:
            most = _most_held(count, steps, timers, not filling.revisions, {})
        # A formula that took the capacity for granted may seem to grow for ever.
        if most is None and filling.revisions < _MOST_REVISIONS:
            most = as_bound(max(sizes.bounds(n)[1] for n in lengths))
        # What an inner loop leaves has no formula, and may have a bound once it starts from one.
        if most is None and not filling.revisions and count not in symbols(*_alternatives(lengths[1])):
            most = first if isinstance(first, int) and sizes.data_in(lengths[1]) else None
        if most is None and index is not None:  # each iteration adds only so much
            growth = reduce(dims.most, [ceiling(n - count, unsteady) for n in _alternatives(lengths[1])])
            most = as_bound(first + dims.most(growth, 0) * index.upper)
        most = None if most is None else as_bound(reduce(dims.most, initial, most))
        if most is None or filling.capacity is None or not sizes.is_nonnegative(filling.capacity - most):
            most = None if filling.revisions > _MOST_REVISIONS else most  # one that is still too small is no bound
            changed |= most != filling.capacity
            filling.capacity, filling.revisions = most, filling.revisions + (most != filling.capacity)
        # A counter that empties it inside a loop is in step with its length, which no single call shows.
        if index is None and filling.capacity is None and filling.revisions and not filling.spans_calls:
            filling.spans_calls, filling.revisions, changed = True, 0, True
    for filling in (x.leaf.filling for x in transitions if x.leaf.filling and not changed):
        changed |= filling.capacity is None and filling.wanted > filling.kept
        filling.kept = filling.wanted
    return changed


def _at_first_call(values: Sequence[Any]) -> dict[Any, Any]:
    """The first value of each of them that is a number in the state."""
    firsts, own = recording().first_values, [x for x in values if isinstance(x, SYMBOLIC) and x.node.expr.free_symbols]
    return {symbol: firsts[symbol] for symbol in map(_symbol, own) if symbol in firsts}


def check_growth(transition: Transition) -> None:
    """An integer that is doubled again and again outgrows 64 bits, where Python's has no end."""
    if transition.leaf.is_number and transition.leaf.dtype == torch.int64 and not transition.leaf.filling:
        sizes, own = recording().sizes, _symbol(transition.parameter)
        factors = [dims.terms_of(x).get((own,), 0) for x in _alternatives(sizes.dim(transition.next))]
        if (most := max(map(abs, factors))) > 1:
            require(abs(transition.next) < WIDEST // most)


def as_bound(size: Dim) -> Dim | None:
    """None if nothing but the range of an integer limits it."""
    constants = [abs(factor) for part in (size, *_parts(size)) for factor in dims.terms_of(part).values()]
    return size if max(constants, default=0) < UNBOUNDED >> 8 else None


def _parts(size: Dim) -> list[Dim]:
    return [part for atom in dims.atoms_of(size) if isinstance(atom, Least) for part in atom.parts]


def _alternatives(size: Dim) -> list[Dim]:
    """One formula for each way through the branches that made it."""
    definitions = recording().sizes.definitions
    symbol = next((x for x in sorted(symbols(size), key=str) if x in definitions and x.high > 1), None)
    if symbol is None:
        return [size]
    made = definitions[symbol]
    values = [value for value, _ in made.sides] if isinstance(made, Either) else [made]
    found = (each for value in values for each in _alternatives(dims.substitute(size, {symbol: value})))
    return list(dict.fromkeys(itertools.islice(found, _MOST_OUTCOMES)))


def _formulas_in(definition: Any) -> list[Dim]:
    return [definition.condition, *(x for x, _ in definition.sides)] if isinstance(definition, Either) else [definition]


def _most_held(count: Symbol, steps: Steps, timers: Steps, is_first_guess: bool, given: dict[Any, Any]) -> int | None:
    """Best is a bound that holds whatever the other numbers are. A list that a counter or a timer empties has none."""
    with watching(None):
        alone = _longest(count, {count: steps[count]}, given) if is_first_guess else None
        if alone is not None:
            return alone
        # Once there is a capacity, what the timers do not bound seems to need one item more than that.
        found = [_longest(count, each, given) for each in (steps, steps | timers)[: 1 + bool(timers)]]
        return min((most for most in found if most is not None), default=None)


def _computation(symbol: Symbol) -> Computed | None:
    """How Python's floats decide it."""
    sizes = recording().sizes
    if (expression := sizes.expressions.get(symbol)) is None or symbol in sizes.definitions:
        return None
    return sizes.computed.get(expression) if expression.is_Symbol else Computed(unchanged, (expression,))


def _longest(count: Symbol, steps: Steps, given: dict[Any, Any]) -> int | None:
    """None if it keeps growing. It searches the states that the numbers can reach, the longest first."""
    sizes, related, pending, formulas = recording().sizes, [], [count], list[Dim]()
    for symbol in pending:
        related += [symbol] * (symbol in steps)
        own = steps.get(symbol) or _formulas_in(sizes.definitions.get(symbol, _upper(symbol)))
        computations = [x for x in (*own, _computation(symbol)) if isinstance(x, Computed)]
        own = [x for x in own if not isinstance(x, Computed)]
        inputs = symbols(*own, *(sizes.of_expression(x) for each in computations for x in each.free_symbols()))
        pending += sorted(inputs.difference(pending), key=str)
        formulas += own
    firsts, nexts = zip(*(steps[symbol] for symbol in related), strict=True)
    trials = cache(lambda symbol: _trials(symbol, formulas))
    seen = set(_outcomes(firsts, dict(given), trials))
    queue, longest, has_shrunk = sorted(map(_longest_first, seen)), 0, False
    for visit in range(_MOST_STATES):
        if not queue:
            return longest
        *_, state = heapq.heappop(queue)
        if state[0] > longest and (visit > _MOST_STATES // 2 or state[0] >= _HUGE >> 4):
            return None
        longest = max(longest, state[0])
        outcomes = set(_outcomes(nexts, given | dict(zip(related, state, strict=True)), trials))
        has_shrunk |= any(following[0] < state[0] for following in outcomes)
        for following in outcomes - seen:
            seen.add(following)
            heapq.heappush(queue, _longest_first(following))
    return longest if has_shrunk else None


def _longest_first(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return -state[0], [-math.inf if x is None else x for x in state], state


def _upper(symbol: Symbol) -> Dim:
    return recording().sizes.ceilings.get(symbol, symbol.upper)


def _trials(symbol: Symbol, formulas: Sequence[Dim]) -> set[int]:
    """The ends of its range, and each value at which a comparison of it turns."""
    least, most = (min(max(end, -_HUGE), _HUGE) for end in recording().sizes.bounds(symbol))
    pending, turns = [part for formula in formulas for part in _parts(formula)], set[int]()
    for part in pending:
        pending += _parts(part)
        if factor := (terms := dims.terms_of(part)).get((symbol,)):
            turns |= {-terms.get((), 0) // factor + step for step in (0, 1)}
    return {least, most, *(value for value in turns if least < value < most)}


class _Undecided(Exception):
    """It holds a symbol that the data decides, and the most that this can be."""


def _outcomes(formulas: Sequence[Dim], given: dict[Any, int], trials: Callable[[Any], set[int]]) -> Iterator[Any]:
    """The values that they can have together, with each symbol that the data decides at each of its trials."""
    pending, chance = [given], random.Random(0)
    for _ in range(_MOST_OUTCOMES):
        if not pending:
            return
        values = pending.pop(chance.randrange(len(pending)) if chance.random() < 0.2 else -1)
        try:
            yield tuple(_value(formula, values) for formula in formulas)
        except _Undecided as undecided:
            symbol, most = undecided.args
            pending += [values | {symbol: value} for value in {min(x, most) for x in trials(symbol)}]


def _value(size: Dim | Computed, values: dict[Any, Any]) -> Any:
    """A float that the data decides is None."""
    match size:
        case Computed():
            return size.value(lambda symbol: _of_symbol(symbol, values))
        case int():
            return size
        case Symbol():
            if size not in values:
                if (made := _computation(size)) and (number := _value(made, values)) is not None:
                    return values.setdefault(size, int(number))
                if (definition := recording().sizes.definitions.get(size)) is None:
                    raise _Undecided(size, _value(_upper(size), values))
                most = recording().sizes.ceilings.get(size, UNBOUNDED)
                values[size] = min(_defined(definition, values), _value(most, values))
            return values[size]
        case Least():
            return min(_value(part, values) for part in size.parts)
        case Quotient():
            return _value(size.dividend, values) // (_value(size.divisor, values) or 1)
    return sum(factor * math.prod(_value(atom, values) for atom in atoms) for atoms, factor in size.terms.items())


def _of_symbol(symbol: Any, values: dict[Any, Any]) -> Any:
    size: Any = recording().sizes.of_expression(symbol)
    if symbol.is_integer:
        return _value(size, values)
    if size not in values:
        made = _computation(size)
        values[size] = made and _value(made, values)
    return values[size]


def _defined(definition: Any, values: dict[Any, int]) -> int:
    if not isinstance(definition, Either):
        return _value(definition, values)
    value, most = definition.sides[not _value(definition.condition, values)]
    return min(_value(value, values), most)


def _symbol(parameter: Any) -> Any:
    return recording().sizes.of_expression(next(iter(parameter.node.expr.free_symbols)))
