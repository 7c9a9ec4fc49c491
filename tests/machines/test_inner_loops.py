"""The loops that are ordered by hand: their results at each shape of tile, and their speed on the core's model."""

import numpy as np
import pytest

from deploykit.machines import find_target
from deploykit.machines.isa.inner_loops import LoopRegisters
from tests.formats.test_products import check, ordinary
from tests.machines.test_cores import cycles_for_a_round


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m7"])
def test_a_scalar_loop_takes_any_number_of_steps(target):
    random = np.random.default_rng(0)
    shapes = [(4, 8), (22, 9), (44, 12), (75, 9), (530, 8)]
    check(target, [ordinary(random, "int8", depth, units, rows=4) for depth, units in shapes])


@pytest.mark.slow
def test_the_cortex_a55_takes_any_tile():
    random = np.random.default_rng(0)
    shapes = {"int8": [(32, 8), (53, 12), (70, 20)], "int8x15": [(1070, 16)], "fp32": [(11, 4), (13, 32)]}
    check("rk3568", [ordinary(random, precision, *shape) for precision, own in shapes.items() for shape in own])


@pytest.mark.parametrize(
    ("target", "rows", "most"), [("cortex-m4", 1, 5), ("cortex-m7", 1, 2.25), ("rk3568", 1, 2.2), ("rk3568", 4, 1.05)]
)
def test_cycles_for_a_vector_of_weights_and_a_row(target, rows, most):
    found = find_target(target)
    if found.instructions.lanes == 1:
        registers = LoopRegisters([["r8", "r9", "r10", "r11"]], ["r6"], "r7")
    else:
        sums = [[f"v{16 + 4 * row + vector}" for vector in range(4)] for row in range(rows)]
        registers = LoopRegisters(sums, [f"x{row}" for row in range(rows)], "x4")
    body = found.instructions.dot_loop.code(registers, 64).body
    products = sum("sdot" in line for line in body) + sum("sxtb16" in line for line in body)
    assert cycles_for_a_round(found.core_model.name, ";".join(body)) / products <= most
