/* The runner's clock on a real board: mcycle. */
#include "core.h"

void dk_catch_faults(void) {} /* startup.c does */

/* Some cores start with the count turned off, and older ones trap on the register that turns it on. */
void dk_start_counter(void) {
    uintptr_t handler;
    __asm__ volatile(WITH_CSRS("la %0, 1f\n\tcsrrw %0, mtvec, %0\n\tcsrci mcountinhibit, 1\n\t"
                               ".balign 4\n1:\tcsrw mtvec, %0") : "=&r"(handler));
}

int64_t dk_now(void) { return read_mcycle(); }
