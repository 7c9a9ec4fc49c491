/* The kernels, from TVM's C generator, after the few functions that they are written in. */
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if CHAR_BIT != 8 || INT_MAX < 0x7FFFFFFF || FLT_RADIX != 2 || FLT_MANT_DIG != 24 || DBL_MANT_DIG != 53
#error "This code needs bytes of 8 bits, an int of 32, and the float and double of IEEE 754."
#endif
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(__ASSOCIATIVE_MATH__)
#error "This code needs float arithmetic as it is written. Compile it with -fno-fast-math."
#endif
#if FLT_EVAL_METHOD == 2
#error "This code needs each result rounded to its own type, which the x87 does not do. Compile it with -mfpmath=sse."
#endif
/* C leaves these two to the compiler. */
typedef char dk_integers_wrap_and_shift_with_their_sign[(int32_t)0xFFFFFFFEu >> 1 == -1 ? 1 : -1];

#ifdef __GNUC__
#define DK_INLINE static inline __attribute__((always_inline, unused))
/* A model may compare a value with itself, or with a limit of its type. */
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#else
#define DK_INLINE static inline
#endif

/* Memory is read and written as bytes, whatever type and alignment it was declared with. Some SDKs make every memcpy
 * a call, so GNU C is told the same with an attribute. Every value lies on a multiple of its size, or of 4. */
#if defined(__GNUC__) && !defined(__STRICT_ANSI__)
#define DK_COPY(type, to, from)                                                              \
    typedef type __attribute__((may_alias, aligned(sizeof(type) < 4 ? sizeof(type) : 4))) any; \
    *(any *)(to) = *(const any *)(from)
#else
#define DK_COPY(type, to, from) memcpy(to, from, sizeof(type))
#endif

#define DK_NUMBER(type)                                                      \
    DK_INLINE type dk_load_##type(const void *memory, ptrdiff_t offset) {    \
        type x;                                                              \
        DK_COPY(type, &x, (const unsigned char *)memory + offset);           \
        return x;                                                            \
    }                                                                        \
    DK_INLINE void dk_store_##type(void *memory, ptrdiff_t offset, type x) { \
        DK_COPY(type, (unsigned char *)memory + offset, &x);                 \
    }                                                                        \
    DK_INLINE type dk_min_##type(type a, type b) { return a < b ? a : b; }   \
    DK_INLINE type dk_max_##type(type a, type b) { return a > b ? a : b; }

#define DK_FLOAT(type, bits)                                                                       \
    DK_NUMBER(type)                                                                                \
    typedef union { type number; bits word; } dk_both_##type;                                      \
    DK_INLINE bits dk_bits_of_##type(type x) { dk_both_##type y; y.number = x; return y.word; }    \
    DK_INLINE type dk_bits_to_##type(bits x) { dk_both_##type y; y.word = x; return y.number; }

/* The value is rounded here, even by a compiler that fuses products with sums. */
DK_INLINE double dk_fenced_double(double x) {
    volatile double held = x;
    return held;
}

/* A plain conversion is undefined for NaN and for what the integer cannot hold. */
#define DK_SATURATE(from, type, least, most)                                          \
    DK_INLINE type dk_saturate_##from##_to_##type(from x) {                           \
        if (x != x) return 0;                                                         \
        return x <= (from)least ? (type)least : x >= (from)most ? (type)most : (type)x; \
    }

#define DK_INTEGER(type, least, most) \
    DK_NUMBER(type) DK_SATURATE(float, type, least, most) DK_SATURATE(double, type, least, most)

DK_FLOAT(float, uint32_t)
DK_FLOAT(double, uint64_t)
DK_INTEGER(int8_t, INT8_MIN, INT8_MAX)
DK_INTEGER(int16_t, INT16_MIN, INT16_MAX)
DK_INTEGER(int32_t, INT32_MIN, INT32_MAX)
DK_INTEGER(int64_t, INT64_MIN, INT64_MAX)
DK_INTEGER(uint8_t, 0, UINT8_MAX)
DK_INTEGER(uint16_t, 0, UINT16_MAX)
DK_INTEGER(uint32_t, 0, UINT32_MAX)
DK_INTEGER(uint64_t, 0, UINT64_MAX)

