/* bin/NAME-run.elf: the runner as a firmware, for qemu or a probe. It reads calls from standard input, one at a time.
 *
 *     run              writes their results, as artifact/protocol.py describes
 *     bench, profile   print JSON, with instructions, or a board's cycles, where the hosted runner has nanoseconds
 *     list, trace      serve the estimate, as harness/traces.py describes
 *     text             encodes texts, and writes the labels
 *     --self-test      calls the library's self-test
 */
#include <string.h>

#include "runner.h"
#include "semihosting.h"

#ifndef STACK_WORDS
#define STACK_WORDS 16384
#endif
#define PAINT 0x5AC3A53Cu

typedef struct {
    int64_t count, instructions, multiply_adds;
} site;

extern char bss_end[];
extern uint32_t stack_top[];
void dk_start_counter(void);
int dk_run_self_test(void *memory, size_t memory_size, int *passed);

static char *unused = bss_end;
static int input, output, listing;
static site *sites;
static int64_t clock_cost;
static struct {
    int64_t calls, instructions, most_instructions, workspace, stack;
} figures;

_Noreturn static void fail(const char *cause) {
    host_print(cause);
    host_print("\n");
    host_exit(2);
}

static size_t room(void) { return (char *)(stack_top - STACK_WORDS) - unused; }

/* Memory is given back by setting `unused` to what it was. */
static void *allocate(uint64_t size) {
    unused += -(uintptr_t)unused % 64;
    if (size > room()) fail("a call's tensors and workspace do not fit the board's RAM. Use shorter samples.");
    return (unused += size) - size;
}

static uint64_t bytes_of(const dk_tensor *tensor, const int64_t *dims) {
    uint64_t size = tensor->item_size;
    for (int axis = 0; axis < tensor->rank; axis++) size *= dims[axis];
    return size;
}

/* Whether all of it went. The host answers with the bytes that are left. */
static int transfer(int operation, int file, const void *data, size_t size) {
    while (size) {
        const size_t left = host_request(operation, (uintptr_t[]){file, (uintptr_t)data, size});
        if (left >= size) return 0;
        data = (const char *)data + (size - left), size = left;
    }
    return 1;
}

static void read(void *data, size_t size) {
    if (!transfer(HOST_READ, input, data, size)) fail("the file ends in the middle of a sample");
}

static void write(const void *data, size_t size) {
    if (!transfer(HOST_WRITE, output, data, size)) fail("cannot write the results");
}

static void print(const char *text) {
    for (; *text; text++) write(text, 1);
}

static void print_number(const char *before, uint64_t number) {
    char digits[21] = {0}, *first = digits + 20;
    do *--first = '0' + number % 10;
    while (number /= 10);
    print(before), print(first);
}

/* Reads one call's inputs and makes room for the rest, unless the result is not 0. */
static int prepare(dk_arguments *call) {
    call->sizes = allocate(dk_model.size_count * sizeof(int64_t));
    call->dims = allocate(dk_model.dim_count * sizeof(int64_t));
    call->tensors = allocate((dk_model.input_count + dk_model.output_count) * sizeof(void *));
    read(call->sizes, dk_model.size_count * sizeof(int64_t));
    const int status = dk_plan(call->sizes, &call->workspace_size, call->dims);
    if (status) return status;
    call->workspace = allocate(call->workspace_size);

    const dk_tensor *tensor = dk_model.tensors;
    void **place = call->tensors;
    for (int i = 0; i < dk_model.input_count; i++, tensor++, place++) {
        int64_t shape[tensor->rank + 1];
        for (int axis = 0; axis < tensor->rank; axis++)
            shape[axis] = tensor->shape[axis] < 0 ? call->sizes[~tensor->shape[axis]] : tensor->shape[axis];
        *place = allocate(bytes_of(tensor, shape));
        read(*place, bytes_of(tensor, shape));
    }
    const int64_t *dims = call->dims;
    for (int i = 0; i < dk_model.output_count; i++, dims += tensor++->rank) *place++ = allocate(bytes_of(tensor, dims));
    return 0;
}

static void run_call(const dk_arguments *call, int refusal) {
    const int64_t status = refusal ? refusal : dk_invoke(call, DK_AS_SHIPPED);
    write(&status, sizeof status);
    if (status) return;
    const int64_t *dims = call->dims;
    write(dims, dk_model.dim_count * sizeof *dims);
    for (int i = dk_model.input_count; i < dk_model.input_count + dk_model.output_count; i++) {
        write(call->tensors[i], bytes_of(&dk_model.tensors[i], dims));
        dims += dk_model.tensors[i].rank;
    }
}

void dk_record(int index, int64_t elapsed, double multiply_adds, double bytes) {
    if (listing) return write((int64_t[]){index, multiply_adds, bytes}, 3 * sizeof(int64_t));
    sites[index].instructions += elapsed - clock_cost;
    sites[index].count += 1;
    sites[index].multiply_adds += multiply_adds;
}

/* The stack below this function's frame is painted, and what a call overwrites is what it used. */
__attribute__((noinline)) static void measure_call(const dk_arguments *call, dk_way way) {
    volatile uint32_t *const top = stack_pointer(), *word;
    for (word = stack_top - STACK_WORDS; word < top; word++) *word = PAINT;
    const int64_t start = dk_now();
    const int status = dk_invoke(call, way);
    const int64_t instructions = dk_now() - start - clock_cost;
    for (word = stack_top - STACK_WORDS; *word == PAINT;) word++;
    if (status) fail(dk_status_text(status));

    print_number(figures.calls ? ", " : "", instructions);
    figures.calls += 1, figures.instructions += instructions;
    if (instructions > figures.most_instructions) figures.most_instructions = instructions;
    if (call->workspace_size > figures.workspace) figures.workspace = call->workspace_size;
    if (4 * (top - word) > figures.stack) figures.stack = 4 * (top - word);
}

static void show_call(const dk_arguments *call) {
    const int status = dk_invoke(call, listing ? DK_PROFILED : DK_AS_SHIPPED);
    if (status) fail(dk_status_text(status));
    if (listing) dk_record(-1, 0, 0, 0);
}

static void print_figures(void) {
    print_number("], \"calls\": ", figures.calls);
    print_number(", \"instructions\": ", figures.instructions);
    print_number(", \"most_instructions\": ", figures.most_instructions);
    print_number(", \"workspace\": ", figures.workspace);
    print_number(", \"stack\": ", figures.stack);
    print(", \"sites\": [");
    for (int i = 0; i < dk_model.site_count; i++) {
        print_number(i ? ", {\"count\": " : "{\"count\": ", sites[i].count);
        print_number(", \"instructions\": ", sites[i].instructions);
        print_number(", \"multiply_adds\": ", sites[i].multiply_adds);
        print("}");
    }
    print("]}\n");
}

static int self_test(void) {
    int passed;
    const int status = dk_run_self_test(unused, room(), &passed);
    if (status) fail(dk_status_text(status));
    print(dk_model.name), print(passed ? ": self-test passed\n" : ": self-test FAILED\n");
    return !passed;
}

static void *allocate_for_texts(size_t size) { return allocate(size); }

static int starts_with(const char *text, const char *word) {
    while (*word && *text == *word) text++, word++;
    return !*word;
}

int main(void) {
    char command[64] = "", mark[9] = "";
    host_request(HOST_ARGUMENTS, (uintptr_t[]){(uintptr_t)command, sizeof command});
    input = host_request(HOST_OPEN, (uintptr_t[]){(uintptr_t)":tt", 0, 3});
    output = host_request(HOST_OPEN, (uintptr_t[]){(uintptr_t)":tt", 4, 3});
    if (starts_with(command, "--self-test")) return self_test();
    if (starts_with(command, "text")) return dk_answer_texts(read, write, allocate_for_texts), 0;
    const int running = starts_with(command, "run - -"), profiled = starts_with(command, "profile -");
    const int measuring = profiled || starts_with(command, "bench -"), tracing = starts_with(command, "trace -");
    listing = starts_with(command, "list -");
    if (!running && !measuring && !listing && !tracing)
        fail("usage: --self-test | run - - | bench - | profile - | list - | trace - | text");
    if (tracing) dk_give_addresses(write);

    if (!running) { /* a board may have no counter */
        dk_start_counter();
        const int64_t start = dk_now();
        clock_cost = dk_now() - start;
    }
    sites = memset(allocate(dk_model.site_count * sizeof *sites), 0, dk_model.site_count * sizeof *sites);
    read(mark, 8);
    if (!starts_with(mark, "DKCALLS1")) fail("the input does not start with DKCALLS1");
    if (running) print("DKRESLT1");
    if (measuring) print("{\"each\": [");
    char *const kept = unused;
    for (int64_t count; transfer(HOST_READ, input, &count, sizeof count);) {
        if (running) write(&count, sizeof count);
        for (dk_reset(); count > 0; count--, unused = kept) {
            dk_arguments call;
            const int refusal = prepare(&call);
            if (running) run_call(&call, refusal);
            /* Without sizes that fit, the rest of the file cannot be read. */
            if (refusal) fail(dk_status_text(refusal));
            if (measuring) measure_call(&call, profiled ? DK_PROFILED : DK_AS_SHIPPED);
            if (listing || tracing) show_call(&call);
        }
    }
    if (measuring) print_figures();
    return 0;
}
