"""The ways to store each weight: which formats are worth taking on a target, and what each does to its own layer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias, TypeVar

import numpy as np

from deploykit.compiler.ir.expr import Buffer
from deploykit.formats import FORMATS, Matrix, StoredWeight, WeightFormat, cost_of, format_of, stored_bytes
from deploykit.machines import Target
from deploykit.quantizer.calibration import KEPT_ROWS, Calibration
from deploykit.quantizer.rounding import roundings
from deploykit.quantizer.weights import FASTER, Weight

Format: TypeAlias = type[WeightFormat]
Figure = TypeVar("Figure", float, np.ndarray)

# A format that is not faster than the original weights has to save this many bytes in all, and this share.
USEFUL_BYTES, USEFUL_SHARE = 32_000, 0.02
# One that is slower, by as much, also has to save this many bytes in the weight itself.
SLOWER_BYTES = 4000
# Of two formats of one size, the noisier has to save this share of the time for each decibel that it loses.
TIME_PER_DECIBEL = 0.01
# Unless there is a limit on size, bits below these are worth nothing: a model is small enough at a byte a weight.
ENOUGH_BITS = 8
# So such formats, which lose many decibels, have to save this share of the whole model's time.
USEFUL_TIME = 0.25
# A cleverer rounding has to leave at most this share of a plainer one's noise.
MEASURABLY_LESS = 0.9
LEAST_ERROR = 1e-15  # only the original weights have none


@dataclass(frozen=True, eq=False)
class Option:
    stored: StoredWeight
    rounding: str | None
    cycles: float  # on the target, for the fitted samples
    bytes: int  # as the search counts them
    local_error: float  # the noise in its own products, over their signal

    @property
    def is_coarse(self) -> bool:
        return format_of(self.stored).bits < ENOUGH_BITS


class Options:
    def __init__(self, weights: Sequence[Weight], calibration: Calibration, target: Target, smallest: bool) -> None:
        """With `smallest`, every byte counts, and formats are taken however slow they are."""
        self._calibration, self._target, self._least_bits = calibration, target, 0 if smallest else ENOUGH_BITS
        self._cycles = {weight: {f: self._time(weight, f) for f in formats_for(weight)} for weight in weights}
        self._total_cycles = sum(min(cycles.values()) for cycles in self._cycles.values()) or 1
        self._total_bytes = sum(weight.values.size for weight in weights)
        self._shrinking, coarse = set(self._usefully_smaller()), self._needlessly_coarse()
        self.formats = {w: self._pareto_front(w, [] if smallest else self._pointless(w) + coarse) for w in weights}
        self._best: dict[tuple[Weight, Format], Option | None] = {}

    def cost(self, cycles: Figure, bytes: Figure) -> Figure:
        """Time and size, each as a share of the least that the whole model takes."""
        return cycles / self._total_cycles + bytes / self._total_bytes

    def cheapest(self, weight: Weight) -> Option:
        def price(format: Format) -> tuple[float, float]:
            bytes = self._bytes(weight, format) + weight.code_bytes(format)
            return 0 if self._least_bits else bytes, self.cost(self._cycles[weight][format], bytes)

        return next(option for f in sorted(self.formats[weight], key=price) if (option := self.best(weight, f)))

    def menu(self, weight: Weight) -> list[Option]:
        return [option for format in self.formats[weight] if (option := self.best(weight, format))]

    def best(self, weight: Weight, format: Format) -> Option | None:
        """The rounding with the least local error. None if the format cannot hold the weight."""
        if (weight, format) not in self._best:
            best = None
            for option in self.every_rounding(weight, format):
                if best is None or option.local_error < MEASURABLY_LESS * best.local_error:
                    best = option
            self._best[weight, format] = best
        return self._best[weight, format]

    def every_rounding(self, weight: Weight, format: Format) -> Iterator[Option]:
        statistics = self._calibration.statistics
        for rounding, stored in roundings(weight, format, [statistics[b] for b in weight.matrices if b in statistics]):
            unused = weight.values.size * max(self._least_bits - format.bits, 0) // 8
            error = local_error(weight, stored, self._calibration.unseen_rows)
            yield Option(
                stored,
                rounding,
                self._cycles[weight][format],
                stored_bytes(stored) + unused + weight.code_bytes(format),
                error,
            )

    def is_reached(self, weight: Weight) -> bool:
        return not weight.matrices or any(self._calibration.usage[buffer].rows for buffer in weight.matrices)

    def _bytes(self, weight: Weight, format: Format) -> float:
        return format.element_bytes(weight.values) * max(self._least_bits / format.bits, 1)

    def _time(self, weight: Weight, format: Format) -> float:
        used = [(matrix, self._calibration.usage[buffer]) for buffer, matrix in weight.matrices.items()]
        return sum(cost_of(format.name, matrix, self._target, u.passes, u.rows, u.between) for matrix, u in used)

    def _pointless(self, weight: Weight) -> list[Format]:
        """The formats that are not faster than the original, and hardly shrink this weight or the whole model."""
        cycles = self._cycles[weight]
        original = next(time for format, time in cycles.items() if format.exact)

        def pays(format: Format) -> bool:
            is_slower = FASTER * cycles[format] > original
            shrinks = format in self._shrinking and weight.saved_bytes(format) > (SLOWER_BYTES if is_slower else 0)
            return format.exact or cycles[format] <= FASTER * original or shrinks

        return [format for format in cycles if not pays(format)]

    def _usefully_smaller(self) -> Iterator[Format]:
        useful = max(USEFUL_BYTES, USEFUL_SHARE * self._total_bytes)
        for format in FORMATS.values():
            if sum(max(weight.saved_bytes(format), 0) for weight in self._cycles) >= useful:
                yield format

    def _needlessly_coarse(self) -> list[Format]:
        """The formats of under a byte a weight that could not speed up the model as a whole enough."""
        saved = dict.fromkeys((format for format in FORMATS.values() if format.bits < ENOUGH_BITS), 0.0)
        for cycles in self._cycles.values():
            finer = min(time for format, time in cycles.items() if format not in saved)
            for format in saved.keys() & cycles.keys():
                saved[format] += max(finer - cycles[format], 0)
        return [format for format, time in saved.items() if time < USEFUL_TIME * self._total_cycles]

    def _pareto_front(self, weight: Weight, pointless: Sequence[Format]) -> list[Format]:
        """Without those that a more accurate format matches in size and nearly in speed."""
        cycles = {format: time for format, time in self._cycles[weight].items() if format not in pointless}

        def beats(better: Format, format: Format) -> bool:
            if self._bytes(weight, better) > self._bytes(weight, format) or format.exact:
                return False
            gain = 10 * math.log10(typical_error(format) / typical_error(better))
            return gain > 0 and cycles[better] <= cycles[format] * (1 + TIME_PER_DECIBEL * gain)

        return [format for format in cycles if not any(beats(other, format) for other in cycles)]


def formats_for(weight: Weight) -> list[Format]:
    return [
        format
        for format in FORMATS.values()
        if all(map(format.accepts, weight.matrices.values()))
        and (format.for_tables or weight.matrices)
        and (format.bits > ENOUGH_BITS or not weight.is_gain)
    ]


def unmeasured(weight: Weight) -> Option:
    """With no samples to go by: the most accurate format of a byte a weight, or else of the next larger size."""
    formats = [format for format in formats_for(weight) if format.bits >= ENOUGH_BITS]
    formats.sort(key=lambda format: (format.bits, typical_error(format), format.element_bytes(weight.values)))
    rounding, stored = next(found for format in formats for found in roundings(weight, format, []))
    return Option(stored, rounding, 0, stored_bytes(stored), 0)


def local_error(weight: Weight, stored: StoredWeight, rows: Mapping[Buffer, np.ndarray]) -> float:
    """It takes one small product, where the error in the model's outputs takes a run of the whole model."""
    if format_of(stored).exact:
        return 0.0
    errors = []
    for buffer, matrix in weight.matrices.items():
        if len(x := rows[buffer]):
            original, rounded = (matrix.take(w).reshape(-1, x.shape[1]) for w in (weight.values, stored.values))
            errors.append(_product_error(x, original, rounded, format_of(stored), _input_scales(matrix, stored)))
    if weight.table or not errors:
        original = weight.values.astype(np.float64)
        errors.append(float(np.square(original - stored.values).sum() / (np.square(original).sum() or 1)))
    return max(float(np.mean(errors)), LEAST_ERROR)


@cache
def typical_error(format: Format) -> float:
    """Of a product of normal random numbers. It ranks the formats by accuracy."""
    random = np.random.default_rng(0)
    x, values = random.standard_normal((KEPT_ROWS, 128), np.float32), random.standard_normal((64, 128), np.float32)
    stored = format.nearest(values, [np.arange(values.size).reshape(values.shape)])
    assert stored is not None
    return max(_product_error(x, values, stored.values, format, np.ones(1, np.float32)), LEAST_ERROR)


def _input_scales(matrix: Matrix, stored: StoredWeight) -> np.ndarray:
    if stored.grid is None:
        return np.ones(1, np.float32)
    _, columns = replace(matrix, weight=stored).scales()
    return np.where(columns > 0, columns, 1)


def _product_error(
    x: np.ndarray, original: np.ndarray, rounded: np.ndarray, format: Format, scales: np.ndarray
) -> float:
    """The mean over the outputs, each beside its own signal, so that a loud output hides no other."""
    x = x / (np.abs(x).max() or 1)
    size = np.abs(original).max() or 1
    expected = x @ (original / size).T
    error = (format.round_activations(x * scales) / scales) @ (rounded / size).T - expected
    signal = expected.var(axis=0, dtype=np.float64) + 0.01 * np.square(expected, dtype=np.float64).mean(axis=0)
    noise = np.square(error, dtype=np.float64).mean(axis=0)
    return float(np.mean(noise / (signal + 1e-12 * (signal.mean() or 1))))
