"""Pick one option for each weight: the cheapest set whose noise, added up, stays within the allowance."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.formats import StoredWeight
from deploykit.quantizer.weights import Weight

# A move that is only wanted for a wider margin has to remove this share of the noise, or it is not worth its time.
LEAST_GAIN = 0.03
# All such moves together may make the weights this much larger.
MOST_GROWTH = 1.05


@dataclass(frozen=True, eq=False)
class Option:
    stored: StoredWeight
    rounding: str | None
    cost: float
    strain: np.ndarray  # the noise that it causes on its own, as a share of what each output is allowed


Menu = Mapping[Weight, Sequence[Option]]  # from the cheapest to fp32
Plan = dict[Weight, Option]


def cheapest(menu: Menu, needed: float, wanted: float) -> Plan:
    """Any option may bring the strain down to `needed`. From there to `wanted`, only those that take few more bytes."""
    plan = {weight: options[0] for weight, options in menu.items()}
    while _excess(plan, needed) > 0:
        plan = max(_moves(menu, plan), key=lambda move: _worth(plan, move, needed))
    # A late move may have made an early one needless.
    while fits := [m for m in _moves(menu, plan) if _cost(m) < _cost(plan) and _excess(m, needed) == 0]:
        plan = min(fits, key=_cost)
    room = MOST_GROWTH * _bytes(plan)
    while (excess := _excess(plan, wanted)) > 0:
        least = min(excess, LEAST_GAIN * strain_of(plan).max())
        moves = [m for m in _moves(menu, plan) if _bytes(m) <= room and excess - _excess(m, wanted) >= least]
        if not moves:
            break
        plan = max(moves, key=lambda move: _worth(plan, move, wanted))
    return plan


def strain_of(plan: Plan) -> np.ndarray:
    return np.sum([option.strain for option in plan.values()], axis=0)


def _moves(menu: Menu, plan: Plan) -> Iterator[Plan]:
    return (plan | {weight: option} for weight in menu for option in menu[weight] if option is not plan[weight])


def _bytes(plan: Plan) -> int:
    return sum(option.stored.bytes for option in plan.values())


def _cost(plan: Plan) -> float:
    return sum(option.cost for option in plan.values())


def _excess(plan: Plan, limit: float) -> float:
    return float(np.maximum(strain_of(plan) - limit, 0).sum())


def _worth(plan: Plan, move: Plan, limit: float) -> float:
    return (_excess(plan, limit) - _excess(move, limit)) / max(_cost(move) - _cost(plan), 1e-9)
