"""The rounding and the choice of a plan, against slow and plain forms of both."""

from itertools import product

import numpy as np

from deploykit.formats import StoredWeight
from deploykit.quantizer.plans import Option, cheapest, strain_of
from deploykit.quantizer.rounding import round_in_turn


def test_each_column_is_rounded_from_the_least_squares_answer_to_the_errors_before_it():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 150)) @ random.normal(size=(150, 150))
    exact, held, gram = random.uniform(-100, 100, (20, 150)), random.random((20, 150)) > 0.1, x.T @ x
    exact *= held
    order, wanted, levels = np.argsort(-np.diag(gram)), exact.copy(), np.zeros_like(exact)
    for turn, column in enumerate(order):
        levels[:, column], rest = np.rint(wanted[:, column]) * held[:, column], order[turn + 1 :]
        shares = np.linalg.solve(gram[np.ix_(rest, rest)], gram[rest, column])
        wanted[:, rest] += np.outer(wanted[:, column] - levels[:, column], shares)
    np.testing.assert_array_equal(round_in_turn(exact, held, gram, damping=0), levels)


def test_plans_keep_the_limit_and_cost_little_more_than_the_best():
    random, overheads = np.random.default_rng(0), []
    for _ in range(40):
        menu = {}
        for weight in range(5):
            size, noise = random.uniform(1, 10), random.lognormal(-1.5, 1.5, 2)
            ladder = zip(
                ("int8", "int8x15", "fp16", "fp32"),
                (1, 1.15, 2.2, 4),
                (1, random.uniform(0.1, 0.9), 1e-3, 0),
                strict=True,
            )
            menu[weight] = [Option(StoredWeight(np.zeros(0), p), None, size * c, noise * n) for p, c, n in ladder]
        plans = [plan for plan in product(*menu.values()) if sum(option.strain for option in plan).max() <= 1]
        chosen = cheapest(menu, 1, 1)
        assert strain_of(chosen).max() <= 1
        overheads.append(sum(o.cost for o in chosen.values()) / min(sum(o.cost for o in plan) for plan in plans))
    assert np.mean(overheads) < 1.02 and max(overheads) < 1.2
