/* One core's limits: multiply-adds with nothing to load, and loads with nothing to compute.
 *
 * The loops are assembly, so that no compiler changes what they measure. Each instruction set gives the text that
 * updates accumulator \i, and how many products that takes. Registers 14 and 15 are the operands. They run only after
 * a call has succeeded, so the CPU is known to have the instructions.
 */
#include <stdlib.h>
#include <string.h>

#include "calls.h"

#define ACCUMULATORS 12
#define EACH(text) ".irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" text "\n.endr\n"
#define EVERY_REGISTER(text) ".irp i,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n" text "\n.endr\n"
#define CLOBBERS(r) r "0", r "1", r "2", r "3", r "4", r "5", r "6", r "7", r "8", r "9", r "10", r "11", r "12", \
    r "13", r "14", r "15", "cc", "memory"

#if defined(__x86_64__)
#define REGISTER "xmm"
#define BEGIN "vzeroall\n1:\n"
#define END "dec %0\njnz 1b\nvzeroupper"
#if defined(DK_AVX512_VNNI)
#define VECTOR_BYTES 64
#define V "%%zmm"
#else
#define VECTOR_BYTES 32
#define V "%%ymm"
#endif
#define LOAD EACH("vmovaps \\i*%c2(%1), " V "\\i") "add $12*%c2, %1\n"
#define FP32 "vfmadd231ps " V "14, " V "15, " V "\\i"
#if defined(DK_AVX512_VNNI)
#define INT8 "vpdpbusd " V "14, " V "15, " V "\\i"
#elif defined(DK_AVX_VNNI)
#define INT8 "%{vex%} vpdpbusd " V "14, " V "15, " V "\\i"
#else
#define INT8 "vpmaddubsw " V "14, " V "15, " V "12\nvpmaddwd " V "12, " V "15, " V "12\nvpaddd " V "12, " V "\\i, " V "\\i"
#endif

#elif defined(__aarch64__)
#define REGISTER "v"
#define BEGIN ".arch_extension dotprod\n" EVERY_REGISTER("movi v\\i\\().4s, 0") "1:\n"
#define END "subs %0, %0, 1\nb.ne 1b"
#define VECTOR_BYTES 16
#define LOAD EACH("ldr q\\i, [%1, \\i*%c2]") "add %1, %1, 12*%c2\n"
#define FP32 "fmla v\\i\\().4s, v14.4s, v15.4s"
#if defined(DK_NEON_DOT)
#define INT8 "sdot v\\i\\().4s, v14.16b, v15.16b"
#else
#define INT8 "smull v12.8h, v14.8b, v15.8b\nsmlal2 v12.8h, v14.16b, v15.16b\nsadalp v\\i\\().4s, v12.8h"
#endif

#else
#define REGISTER "q"
#define BEGIN ".fpu neon-vfpv4\n" EVERY_REGISTER("vmov.i32 q\\i, #0") "1:\n"
#define END "subs %0, %0, #1\nbne 1b"
#define VECTOR_BYTES 16
#define LOAD ".rept 6\nvld1.8 {d0-d3}, [%1:128]!\n.endr\n"
#define FP32 "vfma.f32 q\\i, q14, q15"
#define INT8 "vmull.s8 q12, d28, d30\nvmlal.s8 q12, d29, d31\nvpadal.s16 q\\i, q12"
#endif

#define ROUND_BYTES (ACCUMULATORS * VECTOR_BYTES)
#define PROBE(name, text)                                                                                     \
    __attribute__((noinline)) static void name(size_t rounds, const void *data) {                             \
        __asm__ volatile(BEGIN text END : "+r"(rounds), "+r"(data) : "i"(VECTOR_BYTES) : CLOBBERS(REGISTER)); \
    }

PROBE(multiply_fp32, EACH(FP32))
PROBE(multiply_int8, EACH(INT8))
PROBE(load, LOAD)

/* Vector bytes a nanosecond, in the best of the tries that fit in 20 ms. */
static double rate(void (*probe)(size_t, const void *), size_t rounds, const void *data) {
    const size_t repeats = 1 + 20000 / rounds;
    double best = 0;
    for (const int64_t stop = dk_now() + 20000000; !best || dk_now() < stop;) {
        const int64_t start = dk_now();
        for (size_t i = 0; i < repeats; i++) probe(rounds, data);
        const double found = (double)repeats * rounds * ROUND_BYTES / (dk_now() - start + 1);
        if (found > best) best = found;
    }
    return best;
}

void dk_print_limits(void) {
    printf("{\"fp32\": %.4g, \"int8\": %.4g, \"bandwidth\": [", rate(multiply_fp32, 20000, NULL) / sizeof(float),
           rate(multiply_int8, 20000, NULL));
    /* Working sets double until one holds all the weights. */
    for (size_t size = 16384;; size *= 2) {
        void *data = memset(dk_allocate(size), 1, size);
        printf("{\"bytes\": %zu, \"bytes_per_ns\": %.4g}", size, rate(load, size / ROUND_BYTES, data));
        free(data);
        if (size >= dk_model.weight_bytes) break;
        printf(", ");
    }
    printf("]}");
}
