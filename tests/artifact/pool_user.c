/* Every task runs once a round, always on the same thread, and the threads sleep when left alone. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "layer_pool.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { TASKS = 5 };
static long runs[TASKS], thread_of[TASKS];

static void task(void *context, int index) {
    const long thread = syscall(SYS_gettid);
    REQUIRE(context == runs && (!thread_of[index] || thread_of[index] == thread));
    thread_of[index] = thread;
    runs[index]++;
}

static int is_asleep(long thread) {
    char path[64], state = 0;
    sprintf(path, "/proc/self/task/%ld/stat", thread);
    FILE *file = fopen(path, "r");
    REQUIRE(fscanf(file, "%*d %*s %c", &state) == 1);
    fclose(file);
    return state == 'S';
}

int main(void) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    void *pool = layer_pool_create(2);
    long wanted[TASKS] = {0};
    for (int round = 0; round < 600; round++) {
        const int count = (round + TASKS) % (TASKS + 1);
        layer_pool_parallel_for(pool, count, task, runs);
        for (int i = 0; i < count; i++) wanted[i]++;
        REQUIRE(!memcmp(runs, wanted, sizeof runs));
        if (round % 100 == 0 && CPU_COUNT(&cores) > 1) {
            REQUIRE(thread_of[0] == getpid() && thread_of[1] != getpid());
            for (int waited = 0; !is_asleep(thread_of[1]); usleep(1000)) REQUIRE(waited++ < 30000);
        }
    }
    layer_pool_destroy(pool);

    memset(thread_of, 0, sizeof thread_of);
    layer_pool_parallel_for(NULL, TASKS, task, runs);
    REQUIRE(runs[TASKS - 1] == wanted[TASKS - 1] + 1 && thread_of[1] == getpid());
    puts("ok");
    return 0;
}
