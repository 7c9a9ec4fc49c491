"""Guess the most that a list or a tensor holds as it fills, by playing through the integers that decide its length.

The guess need not be right for the model to be: a call whose length passes it fails.
"""

import random
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

from deploykit.frontends.pytorch.capture.recording import recording
from deploykit.frontends.pytorch.capture.sizes import ceiling
from deploykit.frontends.pytorch.capture.variants import Leaf
from deploykit.symbolic import dims
from deploykit.symbolic.dims import UNBOUNDED, Dim, Least, Quotient, Symbol

MOST_STEPS = 3000  # a window must be full after half as many
_HUGE = 1 << 24  # stands for a size that has no bound
_MOST_REVISIONS = 3
_TRIALS = 8


class Transition(NamedTuple):
    """One leaf: what it starts from the first time and each time, and what it then becomes."""

    leaf: Leaf
    first: Any
    parameter: Any
    next: Any
    initial: Any = None  # what a loop starts from, if its first iteration can be any other


def revise_capacities(
    transitions: Sequence[Transition], unsteady: Callable[[Dim], set[Any]], index: Symbol | None = None
) -> bool:
    """Whether any has changed. `index` counts a loop's iterations, and `unsteady` gives the symbols that vary."""
    sizes, changed = recording().sizes, False
    steps = {_symbol(x.parameter): (sizes.dim(x.first), sizes.dim(x.next)) for x in transitions if _is_integer(x.leaf)}
    for each in transitions:
        filling = each.leaf.filling
        if filling is None or not filling.can_be_bounded or filling.revisions > _MOST_REVISIONS:
            continue
        lengths = [sizes.dim(n) for n in (each.first, each.next, each.initial) if n is not None]
        if filling.capacity is not None and all(sizes.is_nonnegative(filling.capacity - n) for n in lengths):
            continue
        count, (first, length, *initial) = _symbol(each.parameter), (ceiling(n, unsteady) for n in lengths)
        most = _bound(reduce(dims.most, [first, length, *initial])) if filling.capacity is None else None
        if most is None:
            most = _longest(count, steps if index is None else steps | {index: (1, index + 1)})
        # A formula that took the capacity for granted may seem to grow for ever.
        if most is None and filling.revisions < _MOST_REVISIONS:
            most = _bound(max(sizes.bounds(n)[1] for n in lengths))
        # What an inner loop leaves has no formula, and may have a bound once it starts from one.
        if most is None and not filling.revisions and count not in dims.atoms_of(_expanded(lengths[1])):
            most = first if isinstance(first, int) and sizes.has_data(lengths[1]) else None
        if most is None and index is not None:  # each iteration adds only so much
            growth = ceiling(_expanded(lengths[1]) - count, unsteady)
            most = _bound(first + dims.most(growth, 0) * index.upper)
        most = None if most is None else _bound(reduce(dims.most, initial, most))
        if most is None or filling.capacity is None or not sizes.is_nonnegative(filling.capacity - most):
            changed |= most != filling.capacity
            filling.capacity, filling.revisions = most, filling.revisions + (most != filling.capacity)
    return changed


def _bound(size: Dim) -> Dim | None:
    """None if nothing but the range of an integer limits it."""
    constants = [abs(factor) for part in (size, *_parts(size)) for factor in dims.terms_of(part).values()]
    return size if max(constants, default=0) < UNBOUNDED >> 8 else None


def _parts(size: Dim) -> list[Dim]:
    return [part for atom in dims.atoms_of(size) if isinstance(atom, Least) for part in atom.parts]


def _expanded(size: Dim) -> Dim:
    definitions: Any = recording().sizes.definitions
    known = [atom for atom in dims.atoms_of(size) if atom in definitions]
    return dims.substitute(size, {atom: _expanded(definitions[atom]) for atom in known})


def _longest(count: Symbol, steps: dict[Any, tuple[Dim, Dim]]) -> int | None:
    """None if it keeps growing. What the data decides goes one way throughout a trial, but in the last at random."""
    definitions: Any = recording().sizes.definitions
    related, free, pending = {}, [], [count]
    for symbol in pending:
        if symbol in steps:
            related[symbol] = steps[symbol]
        elif symbol not in definitions:
            free.append(symbol)
        formulas = steps.get(symbol, [definitions.get(symbol, 0)])
        found = {atom for formula in formulas for atom in dims.atoms_of(formula) if isinstance(atom, Symbol)}
        pending += sorted(found.difference(pending), key=str)

    chance, longest = random.Random(0), 0
    trials = min(2 ** len(free), _TRIALS)
    for trial in range(trials + bool(free)):
        highs = {x: trial >> n & 1 if trials == 2 ** len(free) else chance.getrandbits(1) for n, x in enumerate(free)}
        ends = {x: (max(x.low, -_HUGE), min(x.high, _HUGE)) for x in free}
        given = {x: ends[x][high] for x, high in highs.items()}
        state, seen = {x: _value(first, dict(given), definitions) for x, (first, _) in related.items()}, set()
        for step in range(MOST_STEPS):
            if state[count] > longest and (step > MOST_STEPS // 2 or state[count] >= _HUGE >> 8):
                return None
            longest = max(longest, state[count])
            if trial == trials:
                given = {x: chance.choice(ends[x]) for x in free}
            elif (key := tuple(state.values())) in seen:
                break
            else:
                seen.add(key)
            values = given | state
            state = {x: _value(next_value, values, definitions) for x, (_, next_value) in related.items()}
    return longest


def _value(size: Dim, values: dict[Any, int], definitions: dict[Any, Dim]) -> int:
    match size:
        case int():
            return size
        case Symbol():
            if size not in values:
                values[size] = _value(definitions.get(size, 0), values, definitions)
            return values[size]
        case Least():
            return min(_value(part, values, definitions) for part in size.parts)
        case Quotient():
            return _value(size.dividend, values, definitions) // (_value(size.divisor, values, definitions) or 1)
    total = 0
    for atoms, factor in size.terms.items():
        for atom in atoms:
            factor = factor and factor * _value(atom, values, definitions)
        total += factor
    return total


def _is_integer(leaf: Leaf) -> bool:
    return leaf.is_number and leaf.dtype != torch.float64


def _symbol(parameter: Any) -> Any:
    return recording().sizes.of_expression(next(iter(parameter.node.expr.free_symbols)))
