"""The elementary functions of float32, on vectors of any width.

Each reduces its argument and evaluates a minimax fit. Zeros, infinities and NaN give what they give in C.
docs/operators.md states the errors, and tests/compiler/test_elementary.py holds every instruction set to them.
"""

import math
from collections.abc import Sequence
from functools import reduce

from deploykit.compiler.kernels import tir
from deploykit.compiler.kernels.tir import Value, convert, element_of, fma, fused, intrinsic, like, once, reinterpret
from deploykit.formats.fixed_point import FixedArithmetic
from deploykit.formats.integers import ROUNDER
from deploykit.machines import Isa

# The first part has 15 bits, so its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, math.log(2) - 0.693145751953125
_HALF_PI_PARTS = (1.57079637, -4.37113883e-08, -1.71512451e-15)
_LARGEST_REDUCED_ANGLE = 2.0**20  # beyond it, those 72 bits are too few
_EXP_RANGE = (-104.0, 89.0)  # outside it, the result rounds to zero or infinity
_SQRT_HALF_BITS, _SIGN_BIT = 0x3F3504F3, -(2**31)
# Coefficients, from the constant one up, of what follows a series' first terms.
_EXP_TAIL = (0.5, 0.166665769, 0.0416664648, 0.00836318609, 0.00139336578)
_ATANH_TAIL = (0.666666851, 0.399887475, 0.295811312)
_FINE_ATANH_TAIL = (0.333333313, 0.200004861, 0.142493859, 0.121398687)
_SIN_TAIL = (-0.166666493, 0.00833183806, -0.000194733337)
_COS = (1.0, -0.5, 0.0416666381, -0.00138869509, 2.43922277e-05)
_ATAN_TAIL = (
    *(-0.333331525, 0.199937686, -0.142110229, 0.106658794),
    *(-0.0755194798, 0.0432086922, -0.0163659509, 0.00292018848),
)


def is_float(x: Value) -> bool:
    return element_of(x).startswith("float")


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return reduce(lambda total, c: fma(total, x, c), coefficients[-2::-1], like(x, coefficients[-1]))


def less(isa: Isa, a: Value, b: Value, or_equal: bool = False) -> Value:
    """False if either is NaN."""
    if isa.fixed_point and element_of(a) == "float32":
        return FixedArithmetic(tir, isa).float_less(a, b, or_equal)
    if isa.swaps_comparisons and is_float(a) and tir.lanes_of(a) > 1:
        b = intrinsic("arithmetic.fence", b)
    return tir.at_most(a, b) if or_equal else tir.less(a, b)


def extreme(which: str, isa: Isa, a: Value, b: Value, a_is_number: bool = False) -> Value:
    """The "min" or "max" of two values, and NaN if either is."""
    if element_of(a) == "bool":
        return tir.logical_and(a, b) if which == "min" else tir.logical_or(a, b)
    if is_float(a) and isa.nan_minimum:
        return intrinsic(f"{which}imum", a, b)
    a, b = once(a), once(b)
    chosen = tir.select(less(isa, a, b) if which == "min" else less(isa, b, a), a, b)  # `b` if they are unordered
    return tir.select(tir.is_nan(a), a, chosen) if is_float(a) and not a_is_number else chosen


def clamp(isa: Isa, x: Value, bottom: float, top: float) -> Value:
    raised = extreme("max", isa, like(x, bottom), x, a_is_number=True)
    return once(extreme("min", isa, like(x, top), raised, a_is_number=True))


def _signed(x: Value, bits: Value) -> Value:
    """`x`, negated where the top one of the int32 `bits` is set."""
    return reinterpret(reinterpret(x, "int32") ^ (bits & _SIGN_BIT), "float32")


def _nearest_multiple(x: Value, unit: float) -> tuple[Value, Value]:
    """How many of `unit` come nearest to `x`: as a float, and in the low bits of an int32."""
    shifted = once(fma(x, 1 / unit, ROUNDER))
    return once(shifted - ROUNDER), reinterpret(shifted, "int32")


def _times_power_of_two(x: Value, low_bits: Value) -> Value:
    """In two factors, since 2^128 and 2^-150 are no floats but the result may round to infinity or zero."""
    exponent = once((low_bits & 0x3FF ^ 0x200) - 0x200 + 254)
    half = once(exponent >> 1)
    return x * reinterpret(half << 23, "float32") * reinterpret((exponent - half) << 23, "float32")


def exp(isa: Isa, x: Value) -> Value:
    x = clamp(isa, x, *_EXP_RANGE)
    whole, low_bits = _nearest_multiple(x, math.log(2))
    rest = once(fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x)))
    return _times_power_of_two(fma(polynomial(rest, _EXP_TAIL), rest * rest, rest) + 1.0, low_bits)


def _mantissa_and_exponent(x: Value) -> tuple[Value, Value]:
    """Of the magnitude. The mantissa lies from the root of 1/2 to that of 2."""
    bits = once((reinterpret(x, "int32") & ~_SIGN_BIT) - _SQRT_HALF_BITS)
    return once(reinterpret((bits & 0x7FFFFF) + _SQRT_HALF_BITS, "float32")), once(convert(bits >> 23, "float32"))


def log(isa: Isa, x: Value) -> Value:
    mantissa, exponent = _mantissa_and_exponent(x)
    ratio = once((mantissa - 1.0) / (mantissa + 1.0))
    square = once(ratio * ratio)
    result = fma(exponent, math.log(2), fma(polynomial(square, _ATANH_TAIL), square, 2.0) * ratio)
    zero = like(x, 0.0)
    special = tir.select(tir.equal(x, zero), like(x, -math.inf), tir.select(x < zero, like(x, math.nan), x))
    return tir.select(tir.logical_and(x > zero, x < like(x, math.inf)), result, special)


def _fine_half_log(x: Value) -> tuple[Value, Value]:
    """Half the logarithm of a normal number's magnitude to 29 bits, as a float and what that lacks."""
    mantissa, exponent = _mantissa_and_exponent(x)
    excess, reciprocal = once(mantissa - 1.0), once(1.0 / (mantissa + 1.0))
    ratio = once(excess * reciprocal)
    ratio_error = once(fused(-ratio, excess, fma(ratio, -2.0, excess)) * reciprocal)
    square = once(ratio * ratio)
    tail = fma(square, fma(ratio, polynomial(square, _FINE_ATANH_TAIL), ratio_error), ratio_error)
    tail, whole = once(fma(exponent, _LN2_LOW / 2, tail)), once(exponent * (_LN2_HIGH / 2))
    high = once(whole + (ratio + tail))
    return high, whole - high + ratio + tail


def _fine_exp(isa: Isa, high: Value, low: Value) -> Value:
    """Of `high + low`. It is within half a unit before its last rounding, so a result that a float holds is exact."""
    x = clamp(isa, high, *_EXP_RANGE)
    whole, low_bits = _nearest_multiple(x, math.log(2))
    head = once(fma(whole, -_LN2_HIGH, x))
    tail = once(fma(whole, -_LN2_LOW, tir.select(tir.equal(x, high), low, like(x, 0.0))))
    rest, first = once(head + tail), once(head + 1.0)
    others = fma(polynomial(rest, _EXP_TAIL), rest * rest, 1.0 - first + head + tail)
    return _times_power_of_two(first + others, low_bits)


def pow(isa: Isa, x: Value, y: Value) -> Value:
    """The error of the logarithm is multiplied by up to 88, so it is carried in two floats."""
    size, infinity, one = once(intrinsic("fabs", x)), like(x, math.inf), like(x, 1.0)
    is_zero = once(less(isa, size, like(x, 2.0**-126)))
    is_normal = once(tir.logical_and(tir.logical_not(is_zero), less(isa, size, infinity)))
    log_high, log_low = _fine_half_log(x)
    log_high = once(tir.select(is_normal, log_high, tir.select(is_zero, like(x, -math.inf), size)))
    # Any larger exponent saturates too. Unlike infinity, it gives 1 for a base of -1.
    twice = once(clamp(isa, y, -(2.0**40), 2.0**40) * 2.0)
    high = once(twice * log_high)
    magnitude = _fine_exp(isa, high, fma(twice, log_low, fused(twice, log_high, -high)))

    power, all_even = once(intrinsic("fabs", y)), like(y, 2.0**24)
    power = once(tir.select(less(isa, power, all_even), power, all_even))
    whole = once(convert(power, "int32"))
    of_fraction = tir.select(tir.logical_and(is_normal, x < like(x, 0.0)), like(x, math.nan), magnitude)
    of_whole = _signed(magnitude, reinterpret(x, "int32") & whole << 31)
    result = tir.select(tir.equal(convert(whole, "float32"), power), of_whole, of_fraction)
    # Of a NaN, x to the power of 0 and 1 to the power of y are still 1.
    return tir.select(tir.logical_or(tir.equal(y, like(y, 0.0)), tir.equal(x, one)), one, result)


def _sine(size: Value, more_quarters: int) -> Value:
    """Of an angle that is not negative, plus some quarter turns. A sine and a cosine share all but the last steps."""
    count, quarters = _nearest_multiple(size, math.pi / 2)
    rest = once(reduce(lambda left, part: fused(count, -part, left), _HALF_PI_PARTS, size))
    square, quarters = once(rest * rest), once(quarters + more_quarters)
    sine, cosine = fma(polynomial(square, _SIN_TAIL), square * rest, rest), polynomial(square, _COS)
    return _signed(tir.select(tir.equal(quarters & 1, like(quarters, 0)), sine, cosine), quarters << 30)


def _unless_huge(name: str, x: Value, result: Value) -> Value:
    """libm takes the rare angles that need all the bits of pi. No lane's result depends on another lane."""
    held, is_huge = tir.Variable(result), once(intrinsic("fabs", x) > like(x, _LARGEST_REDUCED_ANGLE))
    with tir.when(tir.in_any_lane(is_huge)):
        held.value = tir.select(is_huge, tir.lane_by_lane(lambda angle: intrinsic(name, angle), x), held.value)
    return held.value


def sin(isa: Isa, x: Value) -> Value:
    return _unless_huge("sin", x, _signed(_sine(once(intrinsic("fabs", x)), 0), reinterpret(x, "int32")))


def cos(isa: Isa, x: Value) -> Value:
    return _unless_huge("cos", x, _sine(once(intrinsic("fabs", x)), 1))


def atan(isa: Isa, x: Value) -> Value:
    size = once(intrinsic("fabs", x))
    is_steep = once(size > like(x, 1.0))
    small = once(tir.select(is_steep, 1.0 / size, size))
    square = once(small * small)
    angle = once(fma(polynomial(square, _ATAN_TAIL), square * small, small))
    return _signed(tir.select(is_steep, math.pi / 2 - angle, angle), reinterpret(x, "int32"))
