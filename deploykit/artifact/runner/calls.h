/* What the runner's own files share. */
#include <stdio.h>

#include "runner.h"

/* One call from a file. */
typedef struct {
    int starts_sample;
    int status; /* not 0 if its sizes were refused; it then has no inputs */
    int64_t *sizes;
    void **inputs;
} dk_call;

typedef struct {
    dk_call *items;
    size_t count;
} dk_calls;

/* The system's runner.c, which also defines dk_now */
#define DK_MAX_CORES 1024
void *dk_allocate(size_t size); /* aligned to 64 bytes, and never null */
void dk_free(void *memory);
void dk_pin(const unsigned char wanted[DK_MAX_CORES]);
const char *dk_program_folder(void);
/* Standard output, for this program alone. What a library prints there, as the NPU's does, goes to standard error. */
FILE *dk_take_output(void);

/* main.c */
extern FILE *dk_output;
#define dk_printf(...) fprintf(dk_output, __VA_ARGS__)

/* files.c */
_Noreturn void dk_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
size_t dk_elements(const int64_t *dims, int rank);
FILE *dk_read_file(const char *path, const char *mark);
void dk_read(FILE *file, void *data, size_t size);
int dk_next_sample(FILE *file, int64_t *call_count);
dk_call dk_read_call(FILE *file, int starts_sample);
void dk_free_call(dk_call *call);
dk_calls dk_read_calls(const char *path);

/* session.c: the one workspace and set of outputs */
extern dk_arguments dk_session;
void dk_start(void);
int dk_prepare(const dk_call *call);
void dk_require(int status);

/* The commands */
typedef struct {
    size_t calls;
    double median, p99, least, mean; /* nanoseconds for a call */
    double slowest;                  /* the longest of each call's own medians */
} dk_timing;

dk_timing dk_bench(dk_calls calls, double seconds);
void dk_profile(dk_calls calls, double seconds);
void dk_list(dk_calls calls, dk_giver *give);
void dk_trace(dk_calls calls, dk_giver *give);
void dk_print_limits(void);
int dk_self_test(void);
