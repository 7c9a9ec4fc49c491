/* From reset to main. A vendor's SDK has a file like this, with the chip's clocks and interrupts too. */
#include "semihosting.h"

/* From memory.ld. */
extern uint32_t data_image[], data_start[], data_end[], bss_start[], bss_end[];
int main(void);

__attribute__((used)) static void start(void) {
    const uint32_t *image = data_image;
    for (volatile uint32_t *word = data_start; word < data_end; word++) *word = *image++;
    for (volatile uint32_t *word = bss_start; word < bss_end; word++) *word = 0;
    host_exit(main());
}

__attribute__((used, aligned(4))) static void fault(void) {
    host_print("the core took a fault\n");
    host_exit(3);
}

__attribute__((naked, section(".vectors"))) void reset(void) {
    __asm__(WITH_CSRS("la sp, stack_top\n\t"
                      "la t0, fault\n\tcsrw mtvec, t0\n\t"
                      "li t0, 1 << 13\n\tcsrs mstatus, t0\n\t" /* turns on the floating-point unit, if there is one */
                      "tail start"));
}
