/* For the runner, in place of zig's: these take about as many instructions as those of a firmware's C library. */
#include <stddef.h>
#include <stdint.h>

typedef struct __attribute__((may_alias)) { uint32_t words[4]; } block;

__attribute__((no_builtin)) void *memcpy(void *to, const void *from, size_t size) {
    char *next = to;
    const char *source = from;
    if (((uintptr_t)to | (uintptr_t)from) % 4 == 0)
        for (; size >= sizeof(block); size -= sizeof(block), next += sizeof(block), source += sizeof(block))
            *(block *)next = *(const block *)source;
    while (size--) *next++ = *source++;
    return to;
}

__attribute__((no_builtin)) void *memset(void *to, int value, size_t size) {
    char *next = to;
    if ((uintptr_t)to % 4 == 0)
        for (; size >= 4; size -= 4, next += 4) *(uint32_t *)next = (uint8_t)value * 0x01010101u;
    while (size--) *next++ = value;
    return to;
}
