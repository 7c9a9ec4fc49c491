"""The rounding, the survey and the choice of a plan, against slow and plain forms of them."""

from itertools import product

import numpy as np
import pytest

from deploykit.quantizer.plans import Margin, Menu, cheapest, cheapest_avoiding, most_accurate, total
from deploykit.quantizer.rounding import gptq
from deploykit.quantizer.survey import survey


def test_each_column_is_rounded_from_the_least_squares_answer_to_the_errors_before_it():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 150)) @ random.normal(size=(150, 150))
    exact, held, gram = random.uniform(-100, 100, (20, 150)), random.random((20, 150)) > 0.1, x.T @ x
    exact *= held
    steps, top = random.uniform(0.5, 2, exact.shape), 127.0 * held
    order, wanted, levels = np.argsort(-np.diag(gram)), exact.copy(), np.zeros_like(exact)
    for place, column in enumerate(order):
        levels[:, column] = np.rint(wanted[:, column] / steps[:, column]).clip(-top[:, column], top[:, column])
        rest = order[place + 1 :]
        shares = np.linalg.solve(gram[np.ix_(rest, rest)], gram[rest, column])
        wanted[:, rest] += np.outer(wanted[:, column] - levels[:, column] * steps[:, column], shares)
    np.testing.assert_array_equal(gptq(exact, steps, (-top, top), gram, damping=0), levels)


def random_menu(random):
    """Five weights, with options like int8, int8x15, fp16 and fp32."""
    sizes, noise = random.uniform(1, 10, (5, 1)), random.lognormal(-1.5, 1.5, (5, 1, 2))
    ladder = np.array([[1, random.uniform(0.1, 0.9), 1e-3, 0] for _ in sizes])
    cycles, size = sizes * [1, 1.3, 2.4, 4], sizes * [1, 1, 2, 4]
    return Menu(noise * ladder[..., None], cycles, size, cycles + size)


PLANS = [np.array(plan) for plan in product(range(4), repeat=5)]


def test_plans_keep_the_limit_and_cost_little_more_than_the_best():
    random, overheads = np.random.default_rng(0), []
    for _ in range(25):
        chosen = cheapest(menu := random_menu(random), 1)
        assert total(menu.noise, chosen).max() <= 1
        least = min(total(menu.cost, plan) for plan in PLANS if total(menu.noise, plan).max() <= 1)
        overheads.append(total(menu.cost, chosen) / least)
    assert np.mean(overheads) < 1.02 and max(overheads) < 1.2


def test_accuracy_that_costs_no_bytes_and_little_time_is_taken():
    """Both weights are within the limit. Only the small one's upgrade is nearly free."""
    cycles, size = np.array([[1, 2], [100, 200.0]]), np.array([[1, 1], [100, 100.0]])
    menu = Menu(np.array([[[0.5], [0.05]], [[0.1], [0.01]]]), cycles, size, cycles / 101 + size / 101)
    assert list(cheapest(menu, 1)) == [0, 0]
    assert list(cheapest(menu, 1, [Margin(0.01, time=0.03, bytes=0)])) == [1, 0]


def test_a_margin_that_is_out_of_reach_buys_only_accuracy_that_is_worth_its_time():
    """Each upgrade adds a tenth to the time. One removes a fifth of the noise, and the other a twentieth."""
    cycles, noise = np.array([[1, 2], [1, 2], [8, 8.0]]), np.array([[0.2, 0], [0.05, 0], [0.75, 0.75]])
    menu = Menu(noise[..., None], cycles, np.ones((3, 2)), cycles / 10)
    assert list(cheapest(menu, 1, [Margin(0.2, time=0.25, bytes=0)])) == [1, 0, 0]


@pytest.mark.parametrize(("time", "plan"), [(0.4, [0, 1]), (0.6, [1, 1])])
def test_a_coarse_format_has_to_speed_up_the_whole_plan(time, plan):
    """Only the first of two equal weights can bear it."""
    cycles = np.array([[time, 1], [time, 1]])
    menu = Menu(np.array([[[0.5], [0]], [[2], [0]]]), cycles, np.ones((2, 2)), cycles)
    assert list(cheapest_avoiding(np.array([[1, 0], [1, 0]]), 0.25, menu, 1)) == plan


def test_under_a_size_the_plan_fits_and_is_nearly_the_most_accurate():
    random = np.random.default_rng(0)
    for _ in range(25):
        menu = random_menu(random)
        room = menu.bytes[:, 0].sum() * random.uniform(1, 3)
        chosen = most_accurate(menu, room)
        least = min(total(menu.noise, plan).sum() for plan in PLANS if total(menu.bytes, plan) <= 0.999 * room)
        assert total(menu.bytes, chosen) <= room and total(menu.noise, chosen).sum() <= 1.1 * least
        assert total(menu.bytes, most_accurate(menu, 0)) == pytest.approx(menu.bytes[:, 0].sum())


@pytest.mark.parametrize("count", [5, 335, 5000])
def test_the_survey_finds_the_fragile_weights_in_a_fixed_number_of_trials(count):
    random, trials = np.random.default_rng(0), []
    local = random.uniform(0.5, 2, count)
    noise = local * random.uniform(0.5, 2, count) / count
    noise[fragile := random.choice(count, 1 if count > 1000 else 2, replace=False)] = 30

    def measure(group):
        trials.append(group)
        return noise[list(group)].sum(keepdims=True)

    found = survey(dict(enumerate(local)), measure, 48)
    assert len(trials) <= 48 and sum(found.values()) == pytest.approx(noise.sum())
    assert [found[each][0] for each in fragile] == pytest.approx(noise[fragile])
