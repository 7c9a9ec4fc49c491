/* The functions of doubles that kernels call. They are weak, so that several models' libraries can share one program.
 *
 * A model's Python code may compare their results, as in `sin(pi / 6) >= 0.5`, so the last bit counts. Each is computed
 * to about 70 bits and rounded once. That is done in integers, which are also far quicker than software doubles.
 */
#include <stdint.h>

#ifdef _WIN32
#define OURS /* as in libm.c */
#else
#define OURS __attribute__((weak))
#endif
#define SHARED static __attribute__((noinline)) /* a few operators on 128 bits are much code on a small core */
#define fabs __builtin_fabs
#define copysign __builtin_copysign
#define INFINITY __builtin_inf()
#define NAN __builtin_nan("")

typedef unsigned _BitInt(128) wide;
typedef _BitInt(128) fixed; /* a number below 2048, with `POINT` bits of fraction */
#define POINT 116
#define ONE ((fixed)1 << POINT)
#define LN_2 ((fixed)0xB17217F7D1CF7 << 64 | 0x9ABC9E3B39803F2F)
#define HALF_PI ((fixed)0x1921FB54442D18 << 64 | 0x469898CC51701B84)

/* A finite magnitude other than 0, as 53 bits times a power of two. */
typedef struct {
    uint64_t mantissa;
    int power;
} parts;

SHARED parts parts_of(double x) {
    const uint64_t bits = __builtin_bit_cast(uint64_t, fabs(x)), first = 1ull << 52;
    parts made = bits < first ? (parts){bits, -1074} : (parts){bits % first + first, (int)(bits >> 52) - 1075};
    for (; made.mantissa < first; made.power--) made.mantissa *= 2;
    return made;
}

SHARED fixed fixed_of(double x) {
    if (fabs(x) < 0x1p-116) return 0;
    const parts own = parts_of(x);
    const fixed size = (wide)own.mantissa << 75 >> (75 - POINT - own.power);
    return x < 0 ? -size : size;
}

static double power_of_two(int power) { return __builtin_bit_cast(double, (uint64_t)(1023 + power) << 52); }

/* x times 2 to that power. The lowest bit remembers those that were shifted out, so the one rounding is right. */
SHARED double rounded(fixed x, int power) {
    wide size = x < 0 ? -x : x;
    for (power -= POINT; size >> 64; power += 8) size = size >> 8 | (size % 256 != 0);
    const double result = (uint64_t)size * power_of_two(power / 2) * power_of_two(power - power / 2);
    return x < 0 ? -result : result;
}

SHARED wide product(uint64_t a, uint64_t b) { return (wide)a * b; }

SHARED fixed times(fixed a, fixed b) {
    const wide x = a < 0 ? -a : a, y = b < 0 ? -b : b;
    const wide middle = product(x >> 64, y) + product(x, y >> 64) + (product(x, y) >> 64);
    const fixed size = (product(x >> 64, y >> 64) << (128 - POINT)) + (middle >> (POINT - 64));
    return (a < 0) != (b < 0) ? -size : size;
}

/* The sum of x^k / (first + step k)!, for each k from 0. */
SHARED fixed series(fixed x, int first, int step) {
#define OVER_20(more) (ONE / 2432902008176640000 / (more))
    static const fixed inverse_factorials[] = {
        ONE, ONE, ONE / 2, ONE / 6, ONE / 24, ONE / 120, ONE / 720, ONE / 5040, ONE / 40320, ONE / 362880,
        ONE / 3628800, ONE / 39916800, ONE / 479001600, ONE / 6227020800, ONE / 87178291200, ONE / 1307674368000,
        ONE / 20922789888000, ONE / 355687428096000, ONE / 6402373705728000, ONE / 121645100408832000};
    fixed sum = 0;
    for (int n = 20 - step + first; n >= 0; n -= step) sum = times(sum, x) + inverse_factorials[n];
    return sum;
}

/* e to the power of x is the result times 2 to that of `power`. */
SHARED fixed exponential(fixed x, int *power) {
    *power = (int)((times(x, ONE + ONE / 2 - ONE / 16 + ONE / 192) + ONE / 2) >> POINT); /* about x / ln 2 */
    return series(x - *power * LN_2, 0, 1);
}

OURS double deploykit_exp(double x) {
    if (!(fabs(x) < 800)) return x < 0 ? 0 : x * INFINITY;
    int power;
    const fixed mantissa = exponential(fixed_of(x), &power);
    return rounded(mantissa, power);
}

OURS double deploykit_tanh(double x) {
    if (!(fabs(x) > 0x1p-28)) return x;
    if (fabs(x) > 20) return copysign(1, x);
    int power;
    const fixed mantissa = exponential(fixed_of(-2 * fabs(x)), &power), decay = mantissa >> -power;
    const double inverse = 1 / rounded(ONE + decay, 0), rough = rounded(ONE - decay, 0) * inverse;
    return copysign(rough + rounded(ONE - decay - times(fixed_of(rough), ONE + decay), 0) * inverse, x);
}

/* Of a finite magnitude other than 0. The exponential of a guess shows how far off that is. */
SHARED fixed logarithm(double x) {
    const parts own = parts_of(x);
    const int is_high = own.mantissa > 0x16A09E667F3BCC; /* so that it lies from the root of 1/2 to that of 2 */
    const fixed mantissa = (fixed)own.mantissa << (POINT - 52) >> is_high;
    const float excess = (int32_t)((mantissa - ONE) >> (POINT - 31)) * 0x1p-31f, ratio = excess / (excess + 2);
    const float rough = ratio * (2 + ratio * ratio * (2.0f / 3 + ratio * ratio * 0.4f));
    const fixed guess = (fixed)(int32_t)(rough * 0x1p31f) * (ONE >> 31);
    const fixed off = times(mantissa, series(-guess, 0, 1)) - ONE;
    return (own.power + 52 + is_high) * LN_2 + guess + times(off, ONE - times(off, ONE / 2 - times(off, ONE / 3)));
}

OURS double deploykit_log(double x) {
    if (!(x > 0 && x < INFINITY)) return x == 0 ? -INFINITY : x < 0 ? NAN : x;
    return rounded(logarithm(x), 0);
}

/* Of a base that is not negative, or 1. */
static double power_of_size(double x, double y) {
    if (x != x || y != y) return NAN;
    if (x == 0 || x == INFINITY) return (x < 1) == (y < 0) ? INFINITY : 0;
    fixed log = logarithm(x);
    const double rough = rounded(log, 0) * y;
    if (fabs(rough) >= 800) return rough < 0 ? 0 : INFINITY;
    for (; fabs(y) >= 2048; y /= 2) log *= 2;
    int power;
    const fixed mantissa = exponential(times(log, fixed_of(y)), &power);
    return rounded(mantissa, power);
}

OURS double deploykit_pow(double x, double y) {
    if (y == 0 || x == 1) return 1;
    const double size = fabs(x) == 1 && y == y ? 1 : power_of_size(fabs(x), y);
    if (!(fabs(y) < 0x1p53)) return size; /* every such number is even */
    const int64_t whole = y;
    if (whole != y) return x < 0 && x > -INFINITY ? NAN : size;
    return whole % 2 ? copysign(size, x) : size;
}

/* Splits a magnitude from 0.5 up into a count of quarter turns and a rest of at most an eighth of a turn. */
static fixed reduced(double x, int *quarters) {
    static const uint64_t two_over_pi[] = {
        0x0000000000000000, 0xA2F9836E4E441529, 0xFC2757D1F534DDC0, 0xDB6295993C439041, 0xFE5163ABDEBBC561,
        0xB7246E3A424DD2E0, 0x06492EEA09D1921C, 0xFE1DEB1CB129A73E, 0xE88235F52EBB4484, 0xE99C7026B45F7E41,
        0x3991D639835339F4, 0x9C845F8BBDF9283B, 0x1FF897FFDE05980F, 0xEF2F118B5A0A6D1F, 0x6D367ECF27CB09B7,
        0x4F463F669E5FEA2D, 0x7527BAC7EBE5F17B, 0x3D0739F78A5292EA, 0x6BFB5FB11F8D5D08, 0x56033046FC7B6BAB,
    };
    /* Earlier bits of 2/pi only add whole turns. The product has 2 bits of quarters, and 126 of the rest. */
    const parts own = parts_of(x);
    const uint64_t *words = two_over_pi + (own.power + 62) / 64;
    wide terms[3];
    for (int i = 0; i < 3; i++)
        terms[i] = product(((wide)words[i] << 64 | words[i + 1]) << (own.power + 62) % 64 >> 64, own.mantissa);
    const wide turns = (terms[0] << 64) + terms[1] + (terms[2] >> 64);
    *quarters = (turns + ((wide)1 << 125)) >> 126;
    return times((fixed)(turns << 2) >> (128 - POINT), HALF_PI);
}

/* Of a magnitude plus some quarter turns. */
SHARED double sine(double x, int more_quarters) {
    if (!(fabs(x) < INFINITY)) return NAN;
    int quarters = 0;
    const fixed rest = fabs(x) < 0.75 ? fixed_of(fabs(x)) : reduced(x, &quarters), square = times(rest, rest);
    quarters += more_quarters;
    const fixed result = quarters & 1 ? series(-square, 0, 2) : times(series(-square, 1, 2), rest);
    return rounded(quarters & 2 ? -result : result, 0);
}

OURS double deploykit_sin(double x) { return fabs(x) < 0x1p-27 ? x : x < 0 ? -sine(x, 0) : sine(x, 0); }
OURS double deploykit_cos(double x) { return sine(x, 1); }

/* A bit at a time, and one more to round by. */
OURS double deploykit_sqrt(double x) {
    if (!(x > 0 && x < INFINITY)) return x < 0 ? NAN : x;
    const parts own = parts_of(x);
    uint64_t rest = own.mantissa << (1 + (own.power & 1)), root = 0;
    for (uint64_t bit = 1ull << 53; bit; bit >>= 1, rest <<= 1)
        if (rest >= 2 * root + bit) rest -= 2 * root + bit, root += bit;
    return rounded((root + 1) / 2, POINT + (own.power >> 1) - 26);
}

OURS double deploykit_fmod(double x, double y) {
    if (!(fabs(x) < INFINITY && fabs(y) > 0)) return NAN;
    if (fabs(x) < fabs(y)) return x;
    const parts divisor = parts_of(y);
    parts rest = parts_of(x);
    for (;; rest.mantissa *= 2, rest.power--) {
        if (rest.mantissa >= divisor.mantissa) rest.mantissa -= divisor.mantissa;
        if (rest.power == divisor.power) return copysign(rounded(rest.mantissa, POINT + rest.power), x);
    }
}
