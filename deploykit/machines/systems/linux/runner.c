/* What the runner needs of Linux. */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "calls.h"

int64_t dk_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

void *dk_allocate(size_t size) {
    void *memory;
    if (posix_memalign(&memory, 64, size ? size : 1)) dk_fail("no memory for %zu bytes", size);
    return memory;
}

void dk_free(void *memory) { free(memory); }

void dk_pin(const unsigned char wanted[DK_MAX_CORES]) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int core = 0; core < DK_MAX_CORES; core++)
        if (wanted[core]) CPU_SET(core, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
}

const char *dk_program_folder(void) {
    static char path[PATH_MAX + 1];
    const ssize_t length = readlink("/proc/self/exe", path, PATH_MAX);
    if (length < 0) dk_fail("cannot find this program's folder without /proc");
    path[length] = 0;
    *strrchr(path, '/') = 0;
    return path;
}

FILE *dk_take_output(void) {
    FILE *output = fdopen(dup(STDOUT_FILENO), "wb");
    if (!output) dk_fail("standard output is closed");
    dup2(STDERR_FILENO, STDOUT_FILENO);
    return output;
}
