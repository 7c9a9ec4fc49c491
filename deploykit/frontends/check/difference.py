"""How far one stream's results lie from another's."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from deploykit.accuracy.sentinels import unmasked
from deploykit.samples import Arrays

NEGLIGIBLE = 1e-6


class Difference(NamedTuple):
    excess: float  # as a multiple of what the tolerance allows
    text: str


class Expected(NamedTuple):
    values: np.ndarray
    real: np.ndarray  # which of them are no masked scores, which would drown every other error
    size: float

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """What stands apart may as well be a peak, such as a tone's. Beside one, the size is at least 1."""
        if values.dtype.kind != "f":
            return cls(values, np.ones(values.shape, bool), 0)
        real = unmasked(values)
        has_peak = (np.isfinite(values) & ~real).any()
        return cls(values, real, float(np.abs(values[real]).max(initial=has_peak)))


def differences(
    expected: Sequence[Arrays], got: Sequence[Arrays], tolerance: float, least_sizes: Mapping[str, float]
) -> dict[str, list[Difference]]:
    """For each output, of each call that both have. `tolerance` is a share of the result's size.

    A result that passes through zero is measured by the size that it has in most calls, and by `least_sizes`.
    """
    found = {}
    for name in expected[0] if expected else ():
        results = [Expected.of(call[name]) for call in expected]
        least = max(float(np.median([result.size for result in results])), least_sizes.get(name, 0))
        found[name] = [
            _difference(ours, theirs[name], tolerance, max(ours.size, least))
            for ours, theirs in zip(results, got, strict=False)
        ]
    return found


def _difference(result: Expected, got: np.ndarray, tolerance: float, size: float) -> Difference:
    expected, usual = result.values, result.real
    if expected.shape != got.shape:
        return Difference(math.inf, f"has shape {list(got.shape)}, not {list(expected.shape)}")
    if expected.dtype.kind != "f":
        wrong = np.count_nonzero(expected != got)  # a near tie may turn an argmax
        return Difference(wrong / (tolerance * max(got.size, 1)), f"has {wrong} of {got.size} values wrong")
    error = float(np.abs(expected[usual].astype(np.float64) - got[usual]).max(initial=0))
    if math.isnan(error) or not (usual.all() or np.allclose(expected[~usual], got[~usual], tolerance, equal_nan=True)):
        return Difference(math.inf, "has its largest values, infinities or NaNs in other places")
    return Difference(error / (tolerance * size + NEGLIGIBLE), f"is off by {error:.3g}, in values up to {size:.3g}")
