/* Semihosting: requests that qemu, or a debug probe, answers. With neither attached, a request is a fault. */
#ifndef SEMIHOSTING_H_INCLUDED
#define SEMIHOSTING_H_INCLUDED

#include <stdint.h>

#include "core.h"

enum { HOST_OPEN = 1, HOST_PRINT = 4, HOST_WRITE = 5, HOST_READ = 6, HOST_ARGUMENTS = 0x15, HOST_EXIT = 0x20 };

static inline void host_print(const char *text) { host_request(HOST_PRINT, text); }

__attribute__((noreturn)) static inline void host_exit(int status) {
    const uint32_t application_exit[] = {0x20026, (uint32_t)status};
    for (;;) host_request(HOST_EXIT, application_exit);
}

#endif
