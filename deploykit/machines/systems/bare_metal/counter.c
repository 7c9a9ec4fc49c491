/* The runner's clock, which counts instructions. Under `-icount shift=7`, each takes 128 ns of the board's time. */
#include "runner.h"

#define CALIBRATION_INSTRUCTIONS 78125 /* 10 ms */

extern const volatile uint32_t *const dk_counter; /* the board's */
static uint32_t megahertz, last_ticks;
static int64_t instructions;

void dk_start_counter(void) {
    uint32_t rounds = CALIBRATION_INSTRUCTIONS / 2;
    const uint32_t start = *dk_counter;
    __asm__ volatile("1: subs %0, #1\n\tbne 1b" : "+r"(rounds) : : "cc");
    last_ticks = *dk_counter;
    megahertz = (last_ticks - start + 5000) / 10000;
}

/* An instruction is several ticks, so rounding is exact. Every call executes the same instructions itself.
 * The counter wraps after about a thousand million instructions. */
int64_t dk_now(void) {
    const uint32_t ticks = *dk_counter, elapsed = ticks - last_ticks, ticks_per_125 = 16 * megahertz;
    last_ticks = ticks;
    const uint32_t rest = elapsed % ticks_per_125;
    return instructions += elapsed / ticks_per_125 * 125 + (rest * 125 + ticks_per_125 / 2) / ticks_per_125;
}
