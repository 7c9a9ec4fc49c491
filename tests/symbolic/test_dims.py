"""Symbolic integers against Python's own, on random formulas."""

import itertools
import operator
import random

import pytest

from deploykit.compiler.ir.tensor import flatten, unflatten
from deploykit.symbolic import dims
from deploykit.symbolic.dims import Symbol

SIZE = Symbol(1, 5)
INDEX = Symbol(0, SIZE - 1)
SHIFT = Symbol(-3, 3)
POINTS = [{SIZE: n, INDEX: i, SHIFT: s} for n in range(1, 6) for i in range(n) for s in range(-3, 4)]
OPERATIONS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (dims.least, min), (dims.most, max)]


def formula(chance, depth):
    """A formula, and its true value at each point."""
    if depth == 0:
        leaf = chance.choice([SIZE, INDEX, SHIFT, chance.randint(-9, 12)])
        return leaf, [point.get(leaf, leaf) for point in POINTS]
    a, a_values = formula(chance, depth - 1)
    if chance.random() < 0.4:
        symbolic = plain = chance.choice([operator.floordiv, operator.mod])
        n = chance.choice([2, 3, 4, 6])
        b, b_values = chance.choice([(n, [n] * len(POINTS)), (n * SIZE, [n * point[SIZE] for point in POINTS])])
    else:
        (symbolic, plain), (b, b_values) = chance.choice(OPERATIONS), formula(chance, chance.randrange(depth))
    return symbolic(a, b), list(map(plain, a_values, b_values))


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_bounds_hold(seed):
    chance = random.Random(seed)
    for _ in range(60):
        x, values = formula(chance, 4)
        assert dims.low(x) <= min(values) and max(values) <= dims.high(x)
        bound = dims.ceiling(x, {INDEX, SHIFT})
        code = dims.spell(x, lambda symbol: f"point[{list(POINTS[0]).index(symbol)}]").replace(" / ", " // ")
        for point, value in chance.sample(list(zip(POINTS, values, strict=True)), 12):
            assert dims.substitute(x, point) == value
            assert dims.substitute(bound, {SIZE: point[SIZE]}) >= value
            assert eval(code, {"point": list(point.values()), "floor_div": operator.floordiv}) == value


def test_the_index_of_a_reshaped_dense_tensor_is_a_plain_sum():
    batch, steps = Symbol(1, 100), Symbol(1, 100)
    shapes = [(batch, steps, 12), (batch * steps, 3, 4), (steps, batch * 12), (2, steps, batch, 6)]
    for old, new in itertools.permutations(shapes, 2):
        flat = flatten([Symbol(0, n - 1) for n in new], new)
        assert flatten(unflatten(flat, old), old) == flat


def test_rounding_up_has_one_form():
    length = Symbol(1, 1000)
    assert length + -length % 50 == 50 * dims.ceil_div(length, 50) == -50 * (-length // 50)


def test_a_products_bound_follows_the_run_time_sizes_whatever_the_signs_of_its_parts():
    length, tile = Symbol(1, 1 << 20), Symbol(1, 48)
    count = Symbol(0, length)
    for rows in (dims.most(length, 3), dims.most(count, 1), -(-count // 2), (length - 5) // 2, dims.most(count - 2, 0)):
        assert dims.substitute(dims.ceiling(4 * rows * tile * length, {count, tile}), {length: 10}) <= 4 * 10 * 48 * 10


def test_a_maximum_is_spelled_as_one():
    assert dims.spell(4 * dims.most(SIZE + 3, 5), lambda symbol: "T") == "4 * max(T + 3, 5)"
