/* bench and profile, and list and trace for the estimate. All take whole passes over the calls, so that each call counts the same. */
#include <stdlib.h>
#include <string.h>

#include "calls.h"

#define MAX_TIMINGS (1 << 20)

typedef struct {
    double count, ns, multiply_adds, bytes;
} site;

static site *sites;
static dk_giver *listener;
static int64_t clock_cost;

/* What reading the clock twice adds to the time between. */
static void measure_clock(void) {
    clock_cost = INT64_MAX;
    for (int i = 0; i < 100; i++) {
        const int64_t start = dk_now(), cost = dk_now() - start;
        if (cost < clock_cost) clock_cost = cost;
    }
}

static double corrected(int64_t elapsed) { return elapsed > clock_cost ? elapsed - clock_cost : 1; }
static double since(int64_t start) { return corrected(dk_now() - start); }

static double time_call(const dk_call *call, dk_way way) {
    dk_require(dk_prepare(call));
    const int64_t start = dk_now();
    const int status = dk_invoke(&dk_session, way);
    const double ns = since(start);
    dk_require(status);
    return ns;
}

/* Fills the caches and raises the clock rate, for a tenth of the time. */
static void warm_up(dk_calls calls, double seconds) {
    measure_clock();
    const int64_t start = dk_now();
    size_t done = 0;
    do time_call(&calls.items[done++ % calls.count], DK_AS_SHIPPED);
    while (since(start) < seconds * 1e8);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double slowest_call(const double *times, size_t calls, size_t passes) {
    double *own = dk_allocate(passes * sizeof *own), slowest = 0;
    for (size_t call = 0; call < calls; call++) {
        for (size_t pass = 0; pass < passes; pass++) own[pass] = times[pass * calls + call];
        qsort(own, passes, sizeof *own, ascending);
        if (own[(passes - 1) / 2] > slowest) slowest = own[(passes - 1) / 2];
    }
    dk_free(own);
    return slowest;
}

dk_timing dk_bench(dk_calls calls, double seconds) {
    double *times = dk_allocate((MAX_TIMINGS + calls.count) * sizeof *times), total = 0;
    size_t count = 0;
    warm_up(calls, seconds);
    const int64_t start = dk_now();
    do
        for (size_t i = 0; i < calls.count; i++) total += times[count++] = time_call(&calls.items[i], DK_AS_SHIPPED);
    while (since(start) < seconds * 1e9 && count < MAX_TIMINGS);
    const double slowest = slowest_call(times, calls.count, count / calls.count);
    qsort(times, count, sizeof *times, ascending);
    const dk_timing timing = {count, times[count / 2], times[count * 99 / 100], times[0], total / count, slowest};
    dk_free(times);
    return timing;
}

void dk_record(int index, int64_t elapsed, double multiply_adds, double bytes) {
    if (listener) return listener((int64_t[]){index, multiply_adds, bytes}, 3 * sizeof(int64_t));
    sites[index].ns += corrected(elapsed);
    sites[index].count += 1;
    sites[index].multiply_adds += multiply_adds;
    sites[index].bytes += bytes;
}

void dk_profile(dk_calls calls, double seconds) {
    sites = memset(dk_allocate(dk_model.site_count * sizeof *sites), 0, dk_model.site_count * sizeof *sites);
    double total = 0;
    size_t count = 0;
    warm_up(calls, seconds);
    const int64_t start = dk_now();
    do
        for (size_t i = 0; i < calls.count; i++, count++) total += time_call(&calls.items[i], DK_PROFILED);
    while (since(start) < seconds * 1e9);

    dk_printf("{\"calls\": %zu, \"total_ns\": %.0f, \"sites\": [", count, total);
    for (int i = 0; i < dk_model.site_count; i++)
        dk_printf("%s\n {\"count\": %.0f, \"ns\": %.0f, \"multiply_adds\": %.0f, \"bytes\": %.0f}", i ? "," : "",
                  sites[i].count, sites[i].ns, sites[i].multiply_adds, sites[i].bytes);
    dk_printf("],\n \"limits\": ");
    dk_print_limits();
    dk_printf("}\n");
}

void dk_list(dk_calls calls, dk_giver *give) {
    listener = give;
    for (size_t i = 0; i < calls.count; i++) {
        time_call(&calls.items[i], DK_PROFILED);
        dk_record(-1, 0, 0, 0);
    }
}

void dk_trace(dk_calls calls, dk_giver *give) {
    dk_give_addresses(give);
    for (size_t i = 0; i < calls.count; i++) time_call(&calls.items[i], DK_ON_ONE_THREAD);
}
