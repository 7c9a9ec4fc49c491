/* The two things that C cannot say by itself on a Cortex-M. */
#ifndef CORE_H_INCLUDED
#define CORE_H_INCLUDED

static inline int host_request(int operation, const void *argument) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

__attribute__((always_inline)) static inline void *stack_pointer(void) {
    void *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    return top;
}

#endif
