"""Ways to round a weight to a format, from what its matrices were seen to multiply."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from deploykit.formats import Grid, StoredWeight, WeightFormat, format_of, largest_along
from deploykit.quantizer.calibration import InputStatistics
from deploykit.quantizer.weights import Weight

# A channel counts as at least this loud beside the loudest, so that one which wakes up later drowns no other.
QUIETEST_CHANNEL = 1 / 256
# The share of each channel's power that is taken to be unpredictable, however many rows were seen.
LEAST_DAMPING = 0.01
ONE_SCALE_NOISE = 1.2  # beside that with a scale for each row
_BLOCK = 64


def roundings(
    weight: Weight, format: type[WeightFormat], inputs: Sequence[InputStatistics]
) -> Iterator[tuple[str | None, StoredWeight]]:
    """Each way that the format and the inputs allow, by name, from the plainest up."""
    if (plain := format.nearest(weight.values, weight.positions)) is None:
        return
    yield "nearest" if plain.grid else None, plain if weight.matrices else _with_one_scale(weight.values, plain)
    if plain.grid is None or not any(each.peaks.any() for each in inputs):
        return
    has_grams = all(each.gram is not None for each in inputs)
    if has_grams:
        yield "compensated", format.from_levels(_gptq_levels(weight, inputs, plain.grid, None), plain.grid)
    columns = _equaliser(weight, inputs)
    if (equalised := format.nearest(weight.values, weight.positions, columns)) and (grid := equalised.grid):
        yield "equalised", equalised
        if has_grams:
            yield "equalised, compensated", format.from_levels(_gptq_levels(weight, inputs, grid, columns), grid)


def _with_one_scale(table: np.ndarray, stored: StoredWeight) -> StoredWeight:
    """A narrow embedding's scales take a third of its bytes. Where its group scales can stand in for them, they go."""
    if stored.grid is None or (groups := stored.grid.groups) is None:
        return stored
    (rows,) = stored.grid.factors
    scale = rows.max(keepdims=True)
    factors = np.ceil(groups.factors * (rows / scale)).clip(1).astype(groups.factors.dtype)
    grid = replace(stored.grid, factors=(scale,), groups=groups._replace(factors=factors))
    shared = format_of(stored).from_levels(np.rint(table / grid.step), grid)
    power = np.square(table, dtype=np.float64).sum(axis=1, keepdims=True).clip(np.finfo(float).tiny)
    before, after = ((np.square(each.values - table, dtype=np.float64) / power).sum() for each in (stored, shared))
    return shared if after <= ONE_SCALE_NOISE * before else stored


def _equaliser(weight: Weight, inputs: Sequence[InputStatistics]) -> np.ndarray:
    """What to multiply each input channel by and divide its weights by, so that both sides' ranges are equally even."""
    loudness = np.zeros(weight.values.size + 1, np.float32)  # holes land on the last
    for positions, each in zip(weight.positions, inputs, strict=False):
        loudness[positions] = np.maximum(loudness[positions], each.peaks)
    w = largest_along(np.abs(weight.values), weight.channels, 0)
    shared = tuple(axis for axis, extent in enumerate(w.shape) if extent == 1)
    x = _mirrored(weight, loudness[:-1], signed=False).reshape(weight.values.shape).max(shared, keepdims=True)
    if not x.any() or not w.any():
        return np.ones_like(w)
    x, w = x / x.max(), w / w.max()
    x = np.where(x > 0, x, np.median(x[x > 0]))  # nothing is known of a channel that was silent
    return np.sqrt(np.maximum(w, QUIETEST_CHANNEL**2) / np.maximum(x, QUIETEST_CHANNEL), dtype=np.float32)


def _gptq_levels(
    weight: Weight, inputs: Sequence[InputStatistics], grid: Grid, columns: np.ndarray | None
) -> np.ndarray:
    """Matrix by matrix. A matrix that several nodes share is fitted to all of their inputs."""
    alike: dict[bytes, tuple[np.ndarray, list[InputStatistics]]] = {}
    for positions, each in zip(weight.positions, inputs, strict=False):
        alike.setdefault(positions.tobytes(), (positions, []))[1].append(each)

    def flat(x: np.ndarray, hole: float) -> np.ndarray:
        return np.append(np.broadcast_to(x, weight.values.shape), np.float32(hole))

    columns = np.ones((), np.float32) if columns is None else columns
    values, steps, gains = flat(weight.values / columns, 0), flat(grid.step / columns, 1), flat(columns, 0)
    levels = np.rint(values / steps)
    for positions, group in alike.values():
        gain = gains[positions].max(axis=0).astype(np.float64)
        gram = sum(each.gram for each in group if each.gram is not None) * np.outer(gain, gain)
        if gram.any():
            damping = LEAST_DAMPING + len(gram) / sum(each.rows for each in group) / 10
            held = (values[positions] != 0).astype(np.float32)  # a hole stays 0, and so does a pruned weight
            bounds = grid.lowest * held, grid.highest * held
            levels[positions] = gptq(values[positions], steps[positions], bounds, gram, damping)
    return _mirrored(weight, levels[:-1], signed=True).reshape(weight.values.shape)


def _mirrored(weight: Weight, elements: np.ndarray, signed: bool) -> np.ndarray:
    """Fill in the second half of each symmetric filter, which no matrix holds."""
    for matrix in weight.matrices.values():
        if matrix.symmetry:
            elements[matrix.mirrored] = elements[matrix.positions] * (matrix.symmetry if signed else 1)
    return elements


def gptq(
    values: np.ndarray, steps: np.ndarray, bounds: tuple[np.ndarray, np.ndarray], gram: np.ndarray, damping: float
) -> np.ndarray:
    """Round one column at a time, the loudest first, and let the later ones make up for its error.

    Each element becomes its step times a level between its bounds. Gives the levels.
    """
    power = np.diag(gram)
    order = np.argsort(-power, kind="stable")
    gram = (gram + np.diag(damping * (power + LEAST_DAMPING * power.mean())))[np.ix_(order, order)]
    # With gram = U U^T for an upper triangular U, column j is best aimed at value_j + sum(error_i U_ij / U_jj).
    upper = np.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1]
    shares = (upper / np.diag(upper)).T.astype(np.float32, order="C")
    values, steps, lowest, highest = (x.T[order] for x in (values, steps, *bounds))
    levels, errors = np.empty_like(values), np.empty_like(values)
    for start in range(0, len(values), _BLOCK):
        aims = values[start : start + _BLOCK] + shares[start : start + _BLOCK, :start] @ errors[:start]
        for column, aim in enumerate(aims, start):
            level = np.rint((aim + shares[column, start:column] @ errors[start:column]) / steps[column])
            levels[column] = np.minimum(np.maximum(level, lowest[column]), highest[column])
            errors[column] = values[column] - levels[column] * steps[column]
    return levels[np.argsort(order)].T
