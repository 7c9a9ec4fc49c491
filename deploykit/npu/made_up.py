"""Made-up calls of a region. The toolkit and the artifact get these, and never a call that a sample caused."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.graph.reference import Reference
from deploykit.npu.partition import NpuRegion
from deploykit.npu.runner import RegionRunner
from deploykit.npu.toolkit import Call, shapes

Range = tuple[float, float]  # an input's least and greatest value
UNIT_RANGE = (-1.0, 1.0)
CALIBRATION_CALLS = 32
# A known answer keeps so many of an output's values, a large prime apart so that they miss no channel or frame.
KEPT_VALUES, STRIDE = 512, 1_000_003
# regions.c.j2 makes the same inputs with this linear congruential generator.
MULTIPLIER, INCREMENT = 1_664_525, 1_013_904_223


@dataclass(frozen=True)
class KnownOutput:
    values: np.ndarray  # NaN where nothing is known
    most_error: float  # the sum of squares


@dataclass(frozen=True)
class KnownAnswer:
    """What `open` holds the board's NPU to."""

    ranges: Sequence[Range]
    outputs: Sequence[KnownOutput]


def fp32_runner(region: NpuRegion) -> RegionRunner:
    reference, graph = Reference(region.model), region.model.graph

    def run(call: Call) -> list[np.ndarray]:
        return list(reference.run({f"in{index}": x for index, x in enumerate(call)}).values())

    return RegionRunner(shapes(graph.inputs), shapes(graph.outputs), run)


def calibration_calls(region: NpuRegion, ranges: Sequence[Range]) -> list[Call]:
    """Noise over each input's range, from which the toolkit finds the ranges inside the region."""
    random = np.random.default_rng(0)
    return [_call(region, ranges, random.random) for _ in range(CALIBRATION_CALLS)]


def known_answer(region: NpuRegion, simulator: RegionRunner, ranges: Sequence[Range]) -> KnownAnswer:
    state = 0

    def fractions(count: int) -> np.ndarray:
        nonlocal state
        return np.array([(state := (state * MULTIPLIER + INCREMENT) % 2**32) >> 8 for _ in range(count)]) / 2**24

    call = _call(region, ranges, fractions)
    return KnownAnswer(ranges, list(map(_known_output, simulator.run(call), fp32_runner(region).run(call))))


def _call(region: NpuRegion, ranges: Sequence[Range], fractions: Callable[[int], np.ndarray]) -> Call:
    return [
        (low + (high - low) * fractions(math.prod(shape))).astype(np.float32).reshape(shape)
        for shape, (low, high) in zip(shapes(region.model.graph.inputs), ranges, strict=True)
    ]


def _known_output(simulated: np.ndarray, exact: np.ndarray) -> KnownOutput:
    """The check is for an NPU that computes something else, and must pass one that only rounds in its own way."""
    places = np.arange(min(simulated.size, KEPT_VALUES)) * STRIDE % simulated.size
    simulated, exact = (x.ravel()[places].astype(np.float64) for x in (simulated, exact))
    known = np.isfinite(simulated) & np.isfinite(exact)
    if not known.any():
        return KnownOutput(np.full(len(places), np.nan), 0.0)
    values, rounding = simulated[known], simulated[known] - exact[known]
    # 15 dB under the variation, 40 dB under the level, and twice the simulator's own error.
    allowed = 0.03 * values.var() + 1e-4 * np.mean(values**2) + 4 * np.mean(rounding**2) + 1e-8
    return KnownOutput(np.where(known, simulated, np.nan), float(allowed * len(values)))
