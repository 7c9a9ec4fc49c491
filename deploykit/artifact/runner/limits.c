/* One core's limits: multiply-adds with nothing to load, and loads with nothing to compute.
 *
 * The loops run only after a call has succeeded, so the CPU is known to have their instructions.
 */
#include <string.h>

#include "calls.h"

/* Vector bytes a nanosecond, in the best of the tries that fit in 20 ms. */
static double rate(dk_peak_loop *probe, size_t rounds, const void *data) {
    const size_t repeats = 1 + 20000 / rounds;
    double best = 0;
    for (const int64_t stop = dk_now() + 20000000; !best || dk_now() < stop;) {
        const int64_t start = dk_now();
        for (size_t i = 0; i < repeats; i++) probe(rounds, data);
        const double found = (double)repeats * rounds * dk_peaks.round_bytes / (dk_now() - start + 1);
        if (found > best) best = found;
    }
    return best;
}

void dk_print_limits(void) {
    if (!dk_peaks.round_bytes) dk_fail("this instruction set has no loops to measure its limits with");
    dk_printf("{\"fp32\": %.4g, \"int8\": %.4g, \"bandwidth\": [", rate(dk_peaks.fp32, 20000, NULL) / sizeof(float),
              rate(dk_peaks.int8, 20000, NULL));
    /* Working sets double until one holds all the weights. */
    for (size_t size = 16384;; size *= 2) {
        void *data = memset(dk_allocate(size), 1, size);
        dk_printf("{\"bytes\": %zu, \"bytes_per_ns\": %.4g}", size, rate(dk_peaks.load, size / dk_peaks.round_bytes, data));
        dk_free(data);
        if (size >= dk_model.weight_bytes) break;
        dk_printf(", ");
    }
    dk_printf("]}");
}
