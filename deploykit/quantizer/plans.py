"""Pick one option for each weight. Noise, time and bytes all add up over the weights, so this is arithmetic alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# Under a limit on size, a plan may have this share more noise for each time that it saves the fastest plan's time.
NOISE_PER_TIME = 0.03
_SIZE_STEPS = 4096


class Margin(NamedTuple):
    """A share of the allowed noise to get down to, if that adds no more than these shares to the time and the bytes."""

    noise_share: float
    time: float
    bytes: float


@dataclass(frozen=True)
class Menu:
    """`[weights, options]`. A weight with fewer options repeats one. A plan is the number of each weight's option."""

    noise: np.ndarray  # with one more axis, for the parts of the noise
    cycles: np.ndarray
    bytes: np.ndarray
    cost: np.ndarray


def total(figures: np.ndarray, plan: np.ndarray) -> np.ndarray:
    return figures[np.arange(len(plan)), plan].sum(axis=0)


def _changes(figures: np.ndarray, plan: np.ndarray) -> np.ndarray:
    """For each move, which gives one weight another option: what it adds to the total."""
    return figures - figures[np.arange(len(plan)), plan, None]


def _excess(noise: np.ndarray, limit: float) -> np.ndarray:
    return np.maximum(noise - limit, 0).sum(axis=-1)


def _gains(menu: Menu, plan: np.ndarray, limit: float) -> np.ndarray:
    """How much of the noise over the limit each move removes."""
    noise = total(menu.noise, plan)
    return _excess(noise, limit) - _excess(noise + _changes(menu.noise, plan), limit)


def _take_best(plan: np.ndarray, worth: np.ndarray, allowed: np.ndarray) -> bool:
    """Make the allowed move that is worth most, if there is one."""
    if not allowed.any():
        return False
    weight, option = np.unravel_index(np.where(allowed, worth, -np.inf).argmax(), worth.shape)
    plan[weight] = option
    return True


def _per_cost(gains: np.ndarray, menu: Menu, plan: np.ndarray) -> np.ndarray:
    return gains / np.maximum(_changes(menu.cost, plan), 1e-9)


def cheapest(menu: Menu, limit: float, margins: Sequence[Margin] = ()) -> np.ndarray:
    """A cheap plan whose noise is within `limit`, and then as far within each of `margins` as that allows."""
    plan = menu.cost.argmin(axis=1)
    _meet(menu, plan, limit)
    _drop_needless(menu, plan, limit)
    cycles, size = total(menu.cycles, plan), total(menu.bytes, plan)
    for margin in margins:
        _widen(menu, plan, margin.noise_share, cycles * (1 + margin.time), size * (1 + margin.bytes))
    return plan


def cheapest_avoiding(
    options: np.ndarray, useful_time: float, menu: Menu, limit: float, margins: Sequence[Margin] = ()
) -> np.ndarray:
    """`cheapest`, but the `options` that are marked are taken only if they save the share `useful_time` of the time."""
    plan = cheapest(menu, limit, margins)
    if not total(options, plan):
        return plan
    without = cheapest(replace(menu, cost=menu.cost + options * menu.cost.sum()), limit, margins)
    return plan if total(menu.cycles, plan) <= (1 - useful_time) * total(menu.cycles, without) else without


def _meet(menu: Menu, plan: np.ndarray, limit: float) -> None:
    """Take the move that removes most noise for its cost, until the noise is within the limit."""
    while True:
        gains = _gains(menu, plan, limit)
        if not _take_best(plan, _per_cost(gains, menu, plan), gains > 0):
            return


def _drop_needless(menu: Menu, plan: np.ndarray, limit: float) -> None:
    """A late move may have made an early one needless."""
    while True:
        savings = -_changes(menu.cost, plan)
        if not _take_best(plan, savings, (savings > 0) & (_gains(menu, plan, limit) >= 0)):
            return


def _widen(menu: Menu, plan: np.ndarray, wanted: float, most_cycles: float, most_bytes: float) -> None:
    while excess := _excess(noise := total(menu.noise, plan), wanted):
        gains, cycles = _gains(menu, plan, wanted), _changes(menu.cycles, plan)
        spent, size = total(menu.cycles, plan), _changes(menu.bytes, plan)
        affordable = (cycles <= max(most_cycles - spent, 0)) & (size <= max(most_bytes - total(menu.bytes, plan), 0))
        # A move that does not reach the margin has to remove as large a share of the noise as it adds to the cost.
        pays = (gains > 0) & (gains >= np.minimum(excess, noise.max() * _changes(menu.cost, plan)))
        if not _take_best(plan, _per_cost(gains, menu, plan), affordable & pays):
            return


def most_accurate(menu: Menu, most_bytes: float) -> np.ndarray:
    """The plan with the least noise that fits, or the smallest if none does. Of nearly equal ones, the faster."""
    noise = menu.noise.sum(axis=-1)
    least = total(noise, _knapsack(noise, menu.bytes, most_bytes))
    time = menu.cycles / (menu.cycles.min(axis=1).sum() or 1)
    return _knapsack(noise + NOISE_PER_TIME * least * time, menu.bytes, most_bytes)


def _knapsack(losses: np.ndarray, sizes: np.ndarray, room: float) -> np.ndarray:
    """One option for each row, with the least total loss among those that fit. Sizes are rounded up to steps."""
    extra = sizes - sizes.min(axis=1, keepdims=True)
    spare = max(room - sizes.min(axis=1).sum(), 1e-9)
    count = max(_SIZE_STEPS, 32 * len(sizes))
    steps = np.ceil(np.minimum(extra / spare, 2) * count).astype(int)
    best, picks = np.zeros(count + 1), []  # the least loss of the rows so far, with up to so many steps of room
    for row_losses, row_steps in zip(losses, steps, strict=True):
        tried = np.full((len(row_steps), count + 1), np.inf)
        for option, (loss, size) in enumerate(zip(row_losses, row_steps, strict=True)):
            if size <= count:
                tried[option, size:] = best[: count + 1 - size] + loss
        best = tried.min(axis=0)
        picks.append(tried.argmin(axis=0).astype(np.int8))
    plan, left = np.zeros(len(sizes), int), count
    for row in reversed(range(len(sizes))):
        plan[row] = picks[row][left]
        left -= steps[row, plan[row]]
    return plan
