/* What C cannot say by itself on RISC-V. */
#ifndef CORE_H_INCLUDED
#define CORE_H_INCLUDED

#include <stdint.h>

/* Assembly that names control registers, which the library's own instruction set leaves out. */
#define WITH_CSRS(text) ".option push\n\t.option arch, +zicsr\n\t" text "\n\t.option pop"

/* The host knows the trap by its neighbours, which must be uncompressed and on the same page. */
static inline int host_request(int operation, const void *argument) {
    register int a0 __asm__("a0") = operation;
    register const void *a1 __asm__("a1") = argument;
    __asm__ volatile(".balign 16\n\t.option push\n\t.option norvc\n\t"
                     "slli zero, zero, 0x1f\n\tebreak\n\tsrai zero, zero, 7\n\t.option pop"
                     : "+r"(a0) : "r"(a1) : "memory");
    return a0;
}

__attribute__((always_inline)) static inline void *stack_pointer(void) {
    void *top;
    __asm__ volatile("mv %0, sp" : "=r"(top));
    return top;
}

static inline uint64_t read_mcycle(void) {
    uint32_t high, low, again;
    __asm__ volatile(WITH_CSRS("1: csrr %0, mcycleh\n\tcsrr %1, mcycle\n\tcsrr %2, mcycleh\n\tbne %0, %2, 1b")
                     : "=r"(high), "=r"(low), "=r"(again));
    return (uint64_t)high << 32 | low;
}

#endif
