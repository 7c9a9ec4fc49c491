"""Ways to round a weight to int8, from what its matrices were seen to multiply."""

from collections.abc import Iterator, Mapping

import numpy as np

from deploykit.compiler.ir.expr import Buffer
from deploykit.formats import FORMATS, Grid, StoredWeight
from deploykit.quantizer.weights import Weight

TOP = 127
# A channel counts as at least this loud beside the loudest, so that one which wakes up later drowns no other.
QUIETEST_CHANNEL = 1 / 256
# The share of each channel's power that is taken to be unpredictable, however many rows were seen.
LEAST_DAMPING = 0.01
DEEPEST_COMPENSATED = 4096  # a Gram matrix takes the square of this in memory, and its factor the cube in time
_BLOCK = 64


class Inputs:
    """What is kept of the rows that one matrix multiplied. Its size does not depend on their number."""

    def __init__(self, depth: int) -> None:
        self.rows = self.passes = 0  # a pass reads the weights once, for any number of rows
        self.peaks = np.zeros(depth, np.float32)
        self.gram = np.zeros((depth, depth)) if depth <= DEEPEST_COMPENSATED else None

    def add(self, rows: np.ndarray) -> None:
        self.rows += len(rows)
        rows = rows[np.isfinite(rows).all(axis=1)].astype(np.float64)
        self.peaks = np.maximum(self.peaks, np.abs(rows).max(axis=0, initial=0))
        if self.gram is not None:
            self.gram += rows.T @ rows


def roundings(weight: Weight, seen: Mapping[Buffer, Inputs]) -> Iterator[tuple[str, StoredWeight]]:
    """Each way that the inputs allow, by name, from the plainest up."""
    inputs = [seen[buffer] for buffer in weight.matrices if buffer in seen]
    heard = any(each.peaks.any() for each in inputs)
    for columns in (None, _equaliser(weight, inputs)) if heard else (None,):
        scaled = weight.values if columns is None else weight.values / columns
        peaks = _largest_along(weight, 1, np.abs(scaled))
        rows = np.maximum(peaks / TOP, np.finfo(np.float32).tiny)
        factors = (rows,) if columns is None else (rows, columns)
        yield "nearest" if columns is None else "equalised", _stored(np.rint(scaled / rows), factors)
        if heard and all(each.gram is not None for each in inputs):
            levels = _compensated(weight, inputs, scaled / rows, columns)
            yield "compensated" if columns is None else "equalised, compensated", _stored(levels, factors)


def _stored(levels: np.ndarray, factors: tuple[np.ndarray, ...]) -> StoredWeight:
    return FORMATS["int8"].from_levels(levels, Grid(-TOP, TOP, factors))


def _largest_along(weight: Weight, direction: int, magnitudes: np.ndarray) -> np.ndarray:
    """The largest in each row (1) or column (0) of the matrices, in a shape that broadcasts to the weight's.

    That shape has a 1 for each axis that a row or column runs along, so those that differ only there share a value.
    """
    spanned = set()
    for positions in weight.positions if direction else weight.channels:
        member = positions.max(direction, keepdims=True)
        indices = (np.unravel_index(np.maximum(each, 0), magnitudes.shape) for each in (positions, member))
        spanned |= {
            axis for axis, (a, b) in enumerate(zip(*indices, strict=True)) if ((a != b) & (positions >= 0)).any()
        }
    return magnitudes.max(tuple(spanned), keepdims=True)


def _equaliser(weight: Weight, inputs: list[Inputs]) -> np.ndarray:
    """What to multiply each input channel by and divide its weights by, so that both sides' ranges are equally even."""
    loudness = np.zeros(weight.values.size + 1, np.float32)  # holes land on the last
    for positions, each in zip(weight.positions, inputs, strict=False):
        loudness[positions] = np.maximum(loudness[positions], each.peaks)
    x = _largest_along(weight, 0, loudness[:-1].reshape(weight.values.shape))
    w = _largest_along(weight, 0, np.abs(weight.values))
    if not x.any() or not w.any():
        return np.ones_like(w)
    x, w = x / x.max(), w / w.max()
    x = np.where(x > 0, x, np.median(x[x > 0]))  # nothing is known of a channel that was silent
    return np.sqrt(np.maximum(w, QUIETEST_CHANNEL**2) / np.maximum(x, QUIETEST_CHANNEL), dtype=np.float32)


def _compensated(weight: Weight, inputs: list[Inputs], exact: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
    """Levels for `exact`, matrix by matrix. A matrix that several nodes share is fitted to all of their inputs."""
    alike: dict[bytes, tuple[np.ndarray, list[Inputs]]] = {}
    for positions, each in zip(weight.positions, inputs, strict=False):
        alike.setdefault(positions.tobytes(), (positions, []))[1].append(each)
    wanted = np.append(exact, np.float32(0))
    gains = np.append(np.broadcast_to(1.0 if columns is None else columns, exact.shape), 0)
    levels = np.rint(wanted)
    for positions, group in alike.values():
        gain = gains[positions].max(axis=0)
        gram = sum(each.gram for each in group if each.gram is not None) * np.outer(gain, gain)
        if gram.any():
            damping = LEAST_DAMPING + len(gram) / sum(each.rows for each in group) / 10
            levels[positions] = round_in_turn(wanted[positions], positions >= 0, gram, damping)
    return levels[:-1].reshape(exact.shape)


def round_in_turn(exact: np.ndarray, held: np.ndarray, gram: np.ndarray, damping: float) -> np.ndarray:
    """Round one column at a time, the loudest first, and let the later ones make up for its error (GPTQ).

    Elements that are not `held` stay 0.
    """
    power = np.diag(gram)
    order = np.argsort(-power, kind="stable")
    gram = (gram + np.diag(damping * (power + LEAST_DAMPING * power.mean())))[np.ix_(order, order)]
    # With gram = U U^T for an upper triangular U, column j is best aimed at exact_j + sum(error_i U_ij / U_jj).
    upper = np.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1]
    shares = (upper / np.diag(upper)).T.astype(np.float32, order="C")
    exact, held = exact.T[order], held.T[order]
    levels, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, len(exact), _BLOCK):
        aims = exact[start : start + _BLOCK] + shares[start : start + _BLOCK, :start] @ errors[:start]
        for column, aim in enumerate(aims, start):
            levels[column] = np.rint(aim + shares[column, start:column] @ errors[start:column]).clip(-TOP, TOP)
            levels[column] *= held[column]
            errors[column] = exact[column] - levels[column]
    return levels[np.argsort(order)].T
