/* What the runner needs of macOS. */
#include <limits.h>
#include <mach-o/dyld.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "calls.h"

int64_t dk_now(void) { return clock_gettime_nsec_np(CLOCK_UPTIME_RAW); }

void *dk_allocate(size_t size) {
    void *memory;
    if (posix_memalign(&memory, 64, size ? size : 1)) dk_fail("no memory for %zu bytes", size);
    return memory;
}

void dk_free(void *memory) { free(memory); }

/* macOS lets no program choose its cores. */
void dk_pin(const unsigned char wanted[DK_MAX_CORES]) {}

const char *dk_program_folder(void) {
    static char path[PATH_MAX + 2] = "./";
    uint32_t size = PATH_MAX;
    if (_NSGetExecutablePath(path + 2, &size)) dk_fail("the path to this program is too long");
    *strrchr(path, '/') = 0;
    return path[2] == '/' ? path + 2 : path;
}

FILE *dk_take_output(void) { return stdout; }
