"""Fixed-point numbers, for a core with no FPU: a 32-bit mantissa, and an exponent that says where its point is.

A gate's exponent is a constant. A sum's comes from its row's peak, and a state's from its own size, so nothing wraps
round and nothing quiet is lost. Unlike a float, a number is neither normalised nor rounded between operations.
All of it works lane by lane, and gives the same bits on every instruction set.
"""

from dataclasses import dataclass, replace

import numpy as np

from deploykit.machines import Isa
from deploykit.machines.isa.dots import Tir, Value

FACTOR_BITS, MOST_BITS = 28, 30  # of a mantissa that is multiplied, and of any
SHORT_BITS = 15  # of a factor that needs no splitting
FLOAT_BIAS, FRACTION_BITS = 127, 23
INFINITY_BITS, _NAN_BITS, MAGNITUDE = 0x7F800000, 0x7FC00000, 0x7FFFFFFF
# Where a number is one int64, its exponent is counted from the lowest, and a far higher one stands for NaN.
_LOWEST_EXPONENT, NAN_EXPONENT = -(1 << 12), 1 << 20
# Any number above the first exponent is infinite. One that starts at the second stays so, whatever floats multiply it.
_HIGHEST_EXPONENT, INFINITE_EXPONENT = 256, 1 << 14
_MOST_SLACK = 11  # so a product keeps 17 bits
CONSTANT_BITS, _FIELD_BITS, _FIELD_BIAS = 22, 9, 160  # of a packed constant's mantissa, and of its exponent


def constant_words(values: np.ndarray, bits: int = CONSTANT_BITS) -> np.ndarray:
    """float32 as int32 that are quicker to take apart: the mantissa, rounded to `bits`, above the exponent."""
    fractions, exponents = np.frexp(
        np.where(np.isinf(values), np.sign(values) * np.float64(2**300), values.astype(np.float64))
    )
    mantissas = np.rint(fractions * 2**bits).clip(1 - 2**bits, 2**bits - 1).astype(np.int32)
    return mantissas << CONSTANT_BITS - bits + _FIELD_BITS | np.where(mantissas, exponents + _FIELD_BIAS, 0)


@dataclass(frozen=True)
class FixedPoint:
    """`mantissa * 2^exponent`. LLVM folds the exponents that are constant."""

    mantissa: Value
    exponent: Value
    bits: int  # the mantissa's magnitude is at most 2^bits
    slack: int  # how many of those a typical value leaves unused
    nan: Value  # negative if it is NaN
    bounded: bool = False  # whether its exponent is a constant, as a gate's is
    finite: bool = False  # whether it is known to be, which saves the checks for infinity

    @property
    def infinite(self) -> Value:
        """Negative if it is."""
        return 0 if self.finite else _HIGHEST_EXPONENT - self.exponent


class FixedArithmetic:
    def __init__(self, tir: Tir, isa: Isa) -> None:
        self.tir, self.isa = tir, isa

    # Conversions

    def from_float(self, x: Value) -> FixedPoint:
        """A denormal becomes 0."""
        tir = self.tir
        bits = tir.once(tir.reinterpret(x, "int32"))
        magnitude = tir.once(bits & MAGNITUDE)
        field = tir.once(magnitude >> FRACTION_BITS)
        mantissa = self.choose(self.is_zero(field), 0, self.leading_bits(bits, FACTOR_BITS))
        exponent = tir.once(field + (field + 1 >> 8) * INFINITE_EXPONENT - (FLOAT_BIAS + FACTOR_BITS - 1))
        return FixedPoint(self.signed(mantissa, bits), exponent, FACTOR_BITS, 1, INFINITY_BITS - magnitude)

    def from_constant(self, word: Value, bits: int) -> FixedPoint:
        """From what `constant_words` made."""
        word, spare = self.tir.once(word), bits - CONSTANT_BITS
        mantissa = word >> _FIELD_BITS << spare if spare > 0 else word >> _FIELD_BITS - spare
        exponent = (word & (1 << _FIELD_BITS) - 1) - (_FIELD_BIAS + bits)
        return FixedPoint(self.tir.once(mantissa), exponent, bits, 1, self.tir.like(word, 0))

    def to_float(self, x: FixedPoint) -> Value:
        """Rounded to nearest, with denormals flushed."""
        tir = self.tir
        top, exponent = self._normal_magnitude(x)
        rounded = self.unsigned_shift(top, 7) + 1 >> 1  # its leading bit adds 1 to the exponent's field
        field = tir.once(exponent + (31 + FLOAT_BIAS - 1))
        bits, is_zero = tir.Variable((field << FRACTION_BITS) + rounded), self.is_zero(x.mantissa)
        wrapped = tir.reinterpret(field | x.nan >> 31, "uint32")
        with tir.when(tir.in_any_lane(tir.logical_or(wrapped >= tir.like(wrapped, 254), is_zero))):
            bits.value = self.choose(field >= 254, INFINITY_BITS, bits.value)
            bits.value = self.choose(tir.logical_or(field < 0, is_zero), 0, bits.value)
            bits.value = self.choose(x.nan < 0, _NAN_BITS, bits.value)
        return tir.reinterpret(tir.once(bits.value | x.mantissa & ~MAGNITUDE), "float32")

    def to_word(self, x: FixedPoint) -> Value:
        """As one int64, which is 0 for 0. Only its exponent can say that it is NaN."""
        convert = self.tir.convert
        low = convert(convert(x.exponent - _LOWEST_EXPONENT, "uint32"), "int64")
        return convert(x.mantissa, "int64") << self.tir.like(low, 32) | low

    def from_word(self, word: Value, bits: int, slack: int) -> FixedPoint:
        tir, word = self.tir, self.tir.once(word)
        mantissa, exponent = (tir.once(tir.convert(half, "int32")) for half in (word >> tir.like(word, 32), word))
        return FixedPoint(mantissa, exponent + _LOWEST_EXPONENT, bits, slack, NAN_EXPONENT // 2 - exponent)

    def magnitude_in(self, x: FixedPoint, fraction_bits: int) -> Value:
        """With that many bits after the point. It saturates at 2^MOST_BITS."""
        tir, shift = self.tir, self.tir.once(x.exponent + fraction_bits)
        magnitude = self.signed(x.mantissa, x.mantissa)

        def raised() -> Value:
            up = tir.once(tir.minimum(shift, tir.like(shift, MOST_BITS)))
            return tir.minimum(magnitude, tir.like(shift, 1 << MOST_BITS) >> up) << up

        return tir.either(shift > 0, lambda: [raised()], lambda: [self.shifted_down(magnitude, 0 - shift)])[0]

    def normalised(self, x: FixedPoint) -> FixedPoint:
        top, exponent = self._normal_magnitude(x)
        mantissa = self.signed(self.unsigned_shift(top, 32 - FACTOR_BITS), x.mantissa)
        return FixedPoint(mantissa, exponent + (32 - FACTOR_BITS), FACTOR_BITS, 1, x.nan)

    def _normal_magnitude(self, x: FixedPoint) -> tuple[Value, Value]:
        """Shifted until its top bit is set, unless it is 0, and its exponent then."""
        tir, magnitude = self.tir, self.signed(x.mantissa, x.mantissa)
        zeros = self._leading_zeros(magnitude | 1)
        return tir.once(magnitude << zeros), tir.once(x.exponent - zeros)

    def _leading_zeros(self, x: Value) -> Value:
        """Without an instruction for it: four bits at a time, and the last four from a table in one constant."""
        tir = self.tir
        if self.isa.counts_zeros:
            return tir.once(tir.intrinsic("ctlz", x, tir.constant(True, "bool")))
        if tir.lanes_of(x) > 1:
            return tir.once(tir.joined([self._leading_zeros(lane) for lane in tir.split(x, 1)]))
        shifted, zeros = tir.Variable(x), tir.Variable(tir.like(x, 0))
        with tir.loop_while(self.is_zero(shifted.value >> 28)):
            shifted.value, zeros.value = shifted.value << 4, zeros.value + 4
        return tir.once(
            zeros.value + (tir.like(x, 0b01_01_01_01_10_10_11_00) >> 2 * self.unsigned_shift(shifted.value, 28) & 3)
        )

    def narrowed(self, x: FixedPoint, bits: int) -> FixedPoint:
        excess = max(x.bits - bits, 0)
        return replace(x, mantissa=x.mantissa >> excess, exponent=x.exponent + excess, bits=x.bits - excess)

    # Operations

    def negate(self, x: FixedPoint) -> FixedPoint:
        return replace(x, mantissa=0 - x.mantissa)

    def add(self, a: FixedPoint, b: FixedPoint) -> FixedPoint:
        tir, (a, b) = self.tir, (self.narrowed(x, MOST_BITS - 1) for x in (a, b))
        gap, bits = tir.once(a.exponent - b.exponent), max(a.bits, b.bits) + 1

        def aligned(x: FixedPoint, other: FixedPoint, distance: Value) -> Value:
            if x.bounded or not other.bounded:
                return self.shifted_down(x.mantissa, distance)
            # Towards zero, so that a state which decays beside a gate ends at 0, and not in a limit cycle.
            return self.signed(self.shifted_down(self.signed(x.mantissa, x.mantissa), distance), x.mantissa)

        mantissa, exponent = tir.either(
            gap < 0,
            lambda: [aligned(a, b, 0 - gap) + b.mantissa, b.exponent],
            lambda: [a.mantissa + aligned(b, a, gap), a.exponent],
        )
        slack = max(bits - x.bits + x.slack for x in (a, b))
        nan = a.nan | b.nan | (a.mantissa ^ b.mantissa) & a.infinite & b.infinite  # infinity less infinity
        return FixedPoint(mantissa, exponent, bits, slack, nan, a.bounded and b.bounded, a.finite and b.finite)

    def multiply(self, a: FixedPoint, b: FixedPoint) -> FixedPoint:
        if a.slack + b.slack > _MOST_SLACK:
            a, b = (self.normalised(x) if x.slack > _MOST_SLACK // 2 else x for x in (a, b))
        a, b = (self.narrowed(x, FACTOR_BITS) for x in (a, b))
        mantissa, exponent = self.high_product(a.mantissa, b.mantissa), a.exponent + b.exponent + FACTOR_BITS
        is_zero, nan = self.is_zero(mantissa), a.nan | b.nan
        nan = self.choose(is_zero, nan | a.infinite | b.infinite, nan)  # infinity times 0
        if not (bounded := a.bounded and b.bounded):  # a large number times 0 must not swallow what is added to it
            exponent = self.choose(is_zero, _LOWEST_EXPONENT, exponent)
        return FixedPoint(mantissa, exponent, FACTOR_BITS, a.slack + b.slack, nan, bounded)

    def scale(self, a: FixedPoint, short: FixedPoint) -> FixedPoint:
        """By a factor of SHORT_BITS. `a` keeps all its bits."""
        tir, split, mantissa = self.tir, a.bits - FACTOR_BITS // 2, self.tir.once(a.mantissa)
        if self.isa.long_multiply:
            product = self._high_word(mantissa << MOST_BITS - a.bits, short.mantissa << 31 - SHORT_BITS)
        else:
            product = (mantissa >> split) * short.mantissa + ((mantissa & (1 << split) - 1) * short.mantissa >> split)
        return FixedPoint(tir.once(product), a.exponent + short.exponent + split, MOST_BITS - 1, a.slack + 1, a.nan)

    def select(self, condition: Value, a: FixedPoint, b: FixedPoint) -> FixedPoint:
        parts = zip((a.mantissa, a.exponent, a.nan), (b.mantissa, b.exponent, b.nan), strict=True)
        mantissa, exponent, nan = (self.choose(condition, *pair) for pair in parts)
        bits = max(a.bits, b.bits)
        return FixedPoint(mantissa, exponent, bits, max(bits - x.bits + x.slack for x in (a, b)), nan)

    def float_less(self, a: Value, b: Value, or_equal: bool) -> Value:
        """Exactly as floats compare, with no call."""
        tir, bits = self.tir, [self.tir.once(self.tir.reinterpret(x, "int32")) for x in (a, b)]
        sizes = [tir.once(each & MAGNITUDE) for each in bits]
        ordered = (tir.at_most if or_equal else tir.less)(*map(self.signed, sizes, bits))
        return tir.logical_and(ordered, tir.maximum(*sizes) <= INFINITY_BITS)

    # Integers

    def is_zero(self, x: Value) -> Value:
        return self.tir.equal(x, self.tir.like(x, 0))

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        """`a` may be a Python number."""
        return self.tir.once(self.tir.select(condition, self.tir.like(b, a), b))

    def signed(self, x: Value, sign: Value) -> Value:
        """Negated where `sign` is negative."""
        ones = self.tir.once(sign >> 31)
        return self.tir.once((x ^ ones) - ones)

    def shifted_down(self, x: Value, count: Value) -> Value:
        """By any count that is not negative."""
        return x >> self.tir.minimum(count, self.tir.like(count, 31))

    def unsigned_shift(self, x: Value, count: int) -> Value:
        unsigned = self.tir.reinterpret(x, "uint32")
        return self.tir.reinterpret(unsigned >> self.tir.like(unsigned, count), "int32")

    def leading_bits(self, float_bits: Value, count: int) -> Value:
        """Of a float's significand, with its implicit 1."""
        return self.tir.once(self.unsigned_shift(float_bits << 31 - FRACTION_BITS | ~MAGNITUDE, 32 - count))

    def high_product(self, a: Value, b: Value) -> Value:
        """`a * b >> FACTOR_BITS`."""
        tir, half = self.tir, FACTOR_BITS // 2
        if self.isa.long_multiply:
            return tir.once(self._high_word(a << 16 - half, b << 16 - half))
        (a_high, a_low), (b_high, b_low) = ((x >> half, x & (1 << half) - 1) for x in map(tir.once, (a, b)))
        return tir.once(a_high * b_high + (a_high * b_low + a_low * b_high + (a_low * b_low >> half) >> half))

    def _high_word(self, a: Value, b: Value) -> Value:
        product = self.tir.convert(a, "int64") * self.tir.convert(b, "int64")
        return self.tir.convert(product >> self.tir.like(product, 32), "int32")
