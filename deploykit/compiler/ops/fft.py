"""The fast Fourier transform, of each row. Complex rows are planar: `[rows, 2, length]`, the real parts first.

Stockham's order needs no bit reversal. A stage joins `radix` transforms of `size` points into one, and its vectors run
along those points. So the first stage, where `size` is 1, is a small dense product that makes transforms a vector long.

A real signal takes a transform of half its length, with its odd samples as the imaginary parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.compiler.emitter import Emitter
from deploykit.compiler.ir.expr import Const, Expr, Load
from deploykit.compiler.ir.kernel import LoopRange, Nest, Store
from deploykit.compiler.ir.tensor import LazyTensor, Shape, concatenate, stack
from deploykit.errors import DeploykitError
from deploykit.symbolic.dims import Dim, high

FORWARD, INVERSE = -1, 1  # the sign of the exponent. Neither direction divides by the length
BUTTERFLIES = (4, 2, 3, 5)  # the radices that are unrolled. Any other is a dense product
LONGEST_FIRST_STAGE, LONGEST_PRIME = 8, 2048


@dataclass(frozen=True)
class Complex:
    real: Expr
    imag: Expr

    @staticmethod
    def at(x: LazyTensor, row: Dim, *index: Dim) -> Complex:
        return Complex(x.at([row, 0, *index]), x.at([row, 1, *index]))

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        real = _sum_of_products((self.real, other.real), (-self.imag, other.imag))
        return Complex(real, _sum_of_products((self.real, other.imag), (self.imag, other.real)))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times(self, number: complex) -> Complex:
        return self * Complex(Const(number.real, "float32"), Const(number.imag, "float32"))


def _sum_of_products(*pairs: tuple[Expr, Expr]) -> Expr:
    terms = [x * factor for x, factor in pairs if not (isinstance(factor, Const) and factor.value == 0)]
    return sum(terms[1:], terms[0])


def roots(powers: np.ndarray, period: int, sign: int) -> np.ndarray:
    """Powers of a root of unity. Quarter turns are exact."""
    return np.exp(sign * 2j * np.pi * (powers % period) / period).round(15)


def _table(values: np.ndarray) -> LazyTensor:
    """Complex constants as one planar row."""
    return LazyTensor.constant(np.array([[values.real, values.imag]], np.float32))


def _radices(length: int, lanes: int) -> list[int]:
    """With vectors, the first is that of the dense stage."""
    first = [n for n in range(1, min(lanes, LONGEST_FIRST_STAGE) + 1) if length % n == 0]
    radices = [max(first, key=lambda n: (n >= 4 and n.bit_count() == 1, n))]
    left = length // radices[0]
    for radix in (*BUTTERFLIES, *range(7, LONGEST_PRIME + 1, 2)):
        while left % radix == 0:
            radices.append(radix)
            left //= radix
    if left > 1:
        raise DeploykitError(f"its length, {length}, has a prime factor over the limit of {LONGEST_PRIME}")
    # A large prime costs least where it needs no twiddle factors.
    return sorted((radix for radix in radices if radix > 1), key=lambda radix: radix <= LONGEST_FIRST_STAGE)


def _butterfly(points: Sequence[Complex], sign: int) -> list[Complex]:
    radix = len(points)
    if radix == 1:
        return list(points)
    if radix % 2 == 0:
        turns = roots(np.arange(radix // 2), radix, sign)
        odds = [x.times(turn) for x, turn in zip(_butterfly(points[1::2], sign), turns, strict=True)]
        pairs = list(zip(_butterfly(points[::2], sign), odds, strict=True))
        return [a + b for a, b in pairs] + [a - b for a, b in pairs]
    # Points q and -q meet equal cosines and opposite sines.
    results = []
    for j in range(radix):
        total = points[0]
        for q, turn in enumerate(roots(j * np.arange(1, radix // 2 + 1), radix, sign), 1):
            total += (points[q] + points[-q]).times(turn.real)
            total = total + (points[q] - points[-q]).times(1j * turn.imag) if j else total
        results.append(total)
    return results


def _map(emit: Emitter, extents: Shape, results: Callable[..., Iterable[tuple[Complex, Complex]]]) -> None:
    """One kernel, with vectors along the last of `extents`. For each index, `results` gives places and their values."""
    loops = tuple(map(LoopRange.over, extents))
    pairs = results(*(loop.position for loop in loops))
    parts = [part for place, x in pairs for part in ((place.real, x.real), (place.imag, x.imag))]
    stores = tuple(Store(target, value) for target, value in parts if isinstance(target, Load))
    emit.call(Nest(loops, stores, width=min(emit.lanes, 1 << (high(extents[-1]).bit_length() - 1))))


def _stage(emit: Emitter, x: LazyTensor, radix: int, sign: int) -> LazyTensor:
    """From `[rows, 2, radix * count, size]` to `[rows, 2, count, radix * size]`."""
    rows, count, size = x.shape[0], x.shape[2] // radix, high(x.shape[3])
    x = x.reshape([rows, 2, radix, count, size])
    twiddles = _table(roots(np.outer(range(1, radix), range(size)), radix * size, sign))

    def twiddled(row: Dim, number: Dim, point: Dim) -> list[Complex]:
        first, *others = (Complex.at(x, row, q, number, point) for q in range(radix))
        return [first, *(each * Complex.at(twiddles, 0, q, point) for q, each in enumerate(others))]

    result = emit.allocate([rows, count, 2, radix, size], "float32").move_axis(2, 1)
    if radix in BUTTERFLIES and (size > 1 or emit.lanes == 1):

        def joined(row: Dim, number: Dim, point: Dim) -> Iterable[tuple[Complex, Complex]]:
            places = [Complex.at(result, row, number, j, point) for j in range(radix)]
            return zip(places, _butterfly(twiddled(row, number, point), sign), strict=True)

        _map(emit, (rows, count, size), joined)
    else:
        _dense_stage(emit, result, _with_twiddles(emit, x, sign) if size > 1 else x, sign)
    return result.reshape([rows, 2, count, radix * size])


def _with_twiddles(emit: Emitter, x: LazyTensor, sign: int) -> LazyTensor:
    (rows, _, radix, count, size), result = x.shape, emit.allocate(x.shape, "float32")
    twiddles = _table(roots(np.outer(range(high(radix)), range(high(size))), high(radix * size), sign))

    def twiddled(row: Dim, q: Dim, number: Dim, point: Dim) -> Iterable[tuple[Complex, Complex]]:
        index = row, q, number, point
        return [(Complex.at(result, *index), Complex.at(x, *index) * Complex.at(twiddles, 0, q, point))]

    _map(emit, (rows, radix, count, size), twiddled)
    return result


def _dense_stage(emit: Emitter, result: LazyTensor, x: LazyTensor, sign: int) -> None:
    radix = high(x.shape[2])
    turns = roots(np.outer(range(radix), range(radix)), radix, sign)
    blocks = np.array([[turns.real, turns.imag], [-turns.imag, turns.real]], np.float32)
    basis = LazyTensor.constant(blocks.transpose(2, 0, 1, 3))

    def term(index: Shape) -> Expr:
        row, part, number, j, point, q, given = index
        return x.at([row, given, q, number, point]) * basis.at([q, given, part, j])

    emit.fold(result, "add", LazyTensor.of([*result.shape, radix, 2], term))


def _stages(emit: Emitter, x: LazyTensor, sign: int) -> LazyTensor:
    shape, x = x.shape, emit.plain(x).reshape([*x.shape, 1])
    for radix in _radices(high(shape[2]), emit.lanes):
        x = _stage(emit, x, radix, sign)
    return x.reshape(shape)


def _untangle(emit: Emitter, result: LazyTensor, x: LazyTensor, bins: range, sign: int) -> None:
    """Between a real signal's spectrum and that of its even and odd samples as one complex signal, either way."""
    half, scale = bins.stop, 0.5 if sign == FORWARD else 1
    turns = _table(scale * sign * 1j * roots(np.array(bins), 2 * half, sign))

    def untangled(row: Dim, number: Dim) -> Iterable[tuple[Complex, Complex]]:
        k = bins.start + number
        a, b = Complex.at(x, row, k), Complex.at(x, row, half - k).conjugate()
        return [(Complex.at(result, row, k), (a + b).times(scale) + (a - b) * Complex.at(turns, 0, number))]

    if bins:
        _map(emit, (x.shape[0], len(bins)), untangled)


def _in_tiles(emit: Emitter, x: LazyTensor, shape: Shape, fill: Callable[[LazyTensor, LazyTensor], None]) -> LazyTensor:
    """A row of `shape` for each of `x`. `fill` takes a few rows of both at a time, so that the stages stay in cache."""
    result = emit.allocate([x.shape[0], *shape], "float32")
    if x.shape[0] != 0:
        size = max(emit.tiling.staged // (4 * high(math.prod(shape))), 1)
        with emit.tiles(x.shape[0], size) as (first, count):
            fill(result.slice(0, first, count), x.slice(0, first, count))
    return result


def fft(emit: Emitter, x: LazyTensor, sign: int) -> LazyTensor:
    return _in_tiles(emit, x, x.shape[1:], lambda result, tile: emit.store(result, _stages(emit, tile, sign)))


def real_fft(emit: Emitter, x: LazyTensor) -> LazyTensor:
    """From `[rows, length]` to the bins that are no mirror images, `[rows, 2, length // 2 + 1]`."""
    rows, length = x.shape
    half = high(length) // 2
    if length % 2:
        return fft(emit, x.reshape([rows, 1, length]).pad_axis(1, 2), FORWARD).slice(2, 0, half + 1)

    def fill(result: LazyTensor, tile: LazyTensor) -> None:
        z = _stages(emit, emit.vectors(tile).reshape([tile.shape[0], half, 2]).move_axis(2, 1), FORWARD)

        def ends(row: Dim, _: Dim) -> Iterable[tuple[Complex, Complex]]:
            first, zero = Complex.at(z, row, 0), Const(0, "float32")
            yield Complex.at(result, row, 0), Complex(first.real + first.imag, zero)
            yield Complex.at(result, row, half), Complex(first.real - first.imag, zero)

        _untangle(emit, result, z, range(1, half), FORWARD)
        _map(emit, (tile.shape[0], 1), ends)

    return _in_tiles(emit, x, (2, half + 1), fill)


def inverse_real_fft(emit: Emitter, x: LazyTensor, length: int) -> LazyTensor:
    """From `[rows, 2, length // 2 + 1]` to `[rows, length]`. Imaginary parts that a real signal lacks are ignored."""
    half, inner = length // 2, (length - 1) // 2
    real, imag = x.pick(1, 0), x.pick(1, 1).slice(1, 1, inner).pad([0, 1], [x.shape[0], half + 1])
    if length % 2:
        mirrored = stack([real, imag.map(lambda value: -value)], 1).slice(2, inner, inner, -1)
        return fft(emit, concatenate([stack([real, imag], 1), mirrored], 2), INVERSE).pick(1, 0)

    def fill(result: LazyTensor, tile: LazyTensor) -> None:
        z = emit.allocate([tile.shape[0], 2, half], "float32")
        _untangle(emit, z, emit.copy(tile), range(half), INVERSE)
        emit.store(result.reshape([tile.shape[0], half, 2]), _stages(emit, z, INVERSE).move_axis(1, 2))

    return _in_tiles(emit, stack([real, imag], 1), (length,), fill)
