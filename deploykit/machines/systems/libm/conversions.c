/* Between floats and 64-bit integers on a 32-bit core. gcc's own helpers for that compute in software doubles.
 *
 * They are weak, so that several models' libraries can share one program.
 */
#include <stdint.h>

#ifdef __arm__
#define HELPER __attribute__((weak, pcs("aapcs"))) /* a helper takes no float in the FPU's registers */
#else
#define HELPER __attribute__((weak))
#endif

/* The lowest bit remembers those that were shifted out, so the one rounding is right. */
HELPER float deploykit_float_of_uint64(uint64_t x) {
    float scale = 1;
    for (; x >> 32; scale *= 16) x = x >> 4 | (x % 16 != 0);
    return (uint32_t)x * scale;
}

HELPER float deploykit_float_of_int64(int64_t x) {
    return x < 0 ? -deploykit_float_of_uint64(-(uint64_t)x) : deploykit_float_of_uint64(x);
}

/* A kernel discards the result for a float that is out of range. */
HELPER uint64_t deploykit_uint64_of_float(float x) {
    const uint32_t high = x * 0x1p-32f;
    return (uint64_t)high << 32 | (uint32_t)(x - high * 0x1p32f);
}

HELPER int64_t deploykit_int64_of_float(float x) {
    return x < 0 ? -deploykit_uint64_of_float(-x) : deploykit_uint64_of_float(x);
}
