"""Banks of linear-phase filters, as in SincNet, with half the weights and half the multiplications.

Such a filter's second half mirrors its first, or does so with the signs changed. So the two samples that meet equal
weights are first added or subtracted, once for the whole bank.
"""

from dataclasses import replace

import numpy as np

from deploykit.compiler.ir.tensor import LazyTensor, stack
from deploykit.formats import Matrix, format_of

FEWEST_TAPS, FEWEST_FILTERS = 32, 16  # of each symmetry, that pay for the additions


def halved_filters(matrix: Matrix) -> list[Matrix]:
    """For a convolution of one channel: a matrix for the whole bank, or for each half of it. Or else none."""
    weight, (_, units, taps) = matrix.weight, matrix.positions.shape
    is_plain = weight.values.shape[0] == units and np.array_equal(matrix.positions.ravel(), range(weight.values.size))
    if taps < FEWEST_TAPS or not is_plain:
        return []
    filters = matrix.take(weight.elements * weight.grid.step if weight.grid else weight.values)[0]
    for count in (1, 2):
        if units % count or units // count < FEWEST_FILTERS:
            break
        parts = (np.split(each, count, axis=1) for each in (matrix.positions[..., : (taps + 1) // 2], matrix.bias))
        halves = [
            replace(matrix, positions=positions, bias=bias, symmetry=_symmetry(bank))
            for positions, bias, bank in zip(*parts, np.split(filters, count), strict=True)
        ]
        if all(half.symmetry and format_of(weight).accepts(half) for half in halves):
            return halves
    return []


def _symmetry(filters: np.ndarray) -> int:
    return next((sign for sign in (1, -1) if np.array_equal(filters, sign * filters[:, ::-1])), 0)


def folded(rows: LazyTensor, halves: list[Matrix]) -> LazyTensor:
    """`[rows, taps]` as `[rows, matrices, half of the taps]`. A tap in the middle has no partner."""
    taps = rows.shape[1]
    first = rows.slice(1, 0, (taps + 1) // 2)
    second = rows.slice(1, taps - 1, taps // 2, -1).pad_axis(1, first.shape[1]).at(first.axes)
    by_symmetry = {1: first.map(lambda x: x + second), -1: first.map(lambda x: x - second)}
    return stack([by_symmetry[half.symmetry] for half in halves], 1)
