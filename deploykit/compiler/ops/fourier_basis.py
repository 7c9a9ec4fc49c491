"""Weights that are a windowed Fourier basis: many audio models write their STFT, or its inverse, as a dense layer."""

from dataclasses import dataclass

import numpy as np

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.tensor import LazyTensor
from deploykit.compiler.ops.fft import FORWARD, inverse_real_fft, real_fft, roots

SHORTEST_TRANSFORM = 128  # below it, the dense product is as fast
# Of each row's largest weight: a few roundings. A basis that was trained, or stored in fewer bits, stays dense.
TOLERANCE = 2.0**-21


@dataclass(frozen=True)
class Basis:
    """A matrix `[waves, taps]`. A wave is one part of one bin, times `window`, and times a scale of its own."""

    length: int
    parts: range  # of each bin: 0 is the real one, and 1 the imaginary
    interleaved: bool  # whether a bin's two parts are neighbours
    window: np.ndarray
    scales: np.ndarray

    @property
    def bins(self) -> int:
        return self.length // 2 + 1

    def analyse(self, emit: Emitter, x: LazyTensor) -> LazyTensor:
        """`[rows, taps]` times the matrix's transpose."""
        spectrum = real_fft(emit, _times(x, self.window).pad_axis(1, self.length))
        spectrum = spectrum.slice(1, self.parts.start, len(self.parts))
        waves = spectrum.move_axis(1, 2) if self.interleaved else spectrum
        return _times(waves.reshape([x.shape[0], len(self.scales)]), self.scales)

    def synthesise(self, emit: Emitter, x: LazyTensor) -> LazyTensor:
        """`[rows, waves]` times the matrix."""
        rows, (_, bins) = x.shape[0], _waves(self.length, self.parts, self.interleaved)
        # The inverse transform adds a bin's mirror image, which all but the first and the last have.
        x = _times(x, self.scales * np.where(bins % (self.bins - 1), 0.5, 1))
        x = x.reshape([rows, self.bins, 2]).move_axis(2, 1) if self.interleaved else x
        spectrum = x.reshape([rows, len(self.parts), self.bins]).pad([0, self.parts.start, 0], [rows, 2, self.bins])
        return _times(inverse_real_fft(emit, spectrum, self.length).slice(1, 0, len(self.window)), self.window)


def _times(x: LazyTensor, factors: np.ndarray) -> LazyTensor:
    vector = LazyTensor.constant(factors.astype(np.float32))
    return x.map(lambda value: value * vector.at(x.axes[1:]))


def _waves(length: int, parts: range, interleaved: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each row's part and bin."""
    part, number = np.meshgrid(parts, range(length // 2 + 1), indexing="xy" if interleaved else "ij")
    return part.ravel(), number.ravel()


def _fitted(matrix: np.ndarray, parts: range, interleaved: bool) -> Basis | None:
    (count, taps), length = matrix.shape, 2 * (len(matrix) // len(parts) - 1)
    if count % len(parts) or length < SHORTEST_TRANSFORM or not length // 2 < taps <= length:
        return None
    part, number = _waves(length, parts, interleaved)

    def plain(rows: np.ndarray) -> np.ndarray:
        turns = roots(np.outer(number[rows], range(taps)), length, FORWARD)
        return np.where(part[rows, None], turns.imag, turns.real)

    # The first wave that is not 0 shows the window.
    (slowest,) = plain(np.array([parts.start]))
    window = np.divide(matrix[parts.start], slowest, out=np.zeros(taps), where=slowest != 0)
    for rows in (np.arange(2, 6), np.arange(count)):  # a few rows are enough to turn down an ordinary layer
        waves, given = plain(rows) * window, matrix[rows]
        energies = (waves * waves).sum(1)
        scales = np.divide((given * waves).sum(1), energies, out=np.zeros(len(rows)), where=energies != 0)
        # A wave that should be 0 may hold its neighbours' rounding errors.
        peaks = np.where(energies != 0, abs(given).max(1), abs(given).max())
        if not (abs(given - scales[:, None] * waves).max(1) - TOLERANCE * peaks <= 0).all():
            return None
    return Basis(length, parts, interleaved, window, np.where(energies != 0, scales, 1)) if window.any() else None


def fourier_product(emit: Emitter, x: LazyTensor, weights: np.ndarray) -> LazyTensor | None:
    """`x` of `[rows, depth]` times `weights` of `[units, depth]` through an FFT, if they are such a basis."""
    with np.errstate(all="ignore"):
        for parts, interleaved in ((range(2), False), (range(2), True), (range(1), False), (range(1, 2), False)):
            if basis := _fitted(weights, parts, interleaved):
                return basis.analyse(emit, x)
            if basis := _fitted(weights.T, parts, interleaved):
                return basis.synthesise(emit, x)
    return None
