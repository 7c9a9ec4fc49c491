#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

static const char usage[] =
    "usage: %s-run [--cores 4,5,6,7] COMMAND\n"
    "  --self-test             check the stored results, and time the model\n"
    "  run CALLS RESULTS       run each sample; - is standard input or output\n"
    "  bench CALLS SECONDS     print the calls' latency as JSON\n"
    "  profile CALLS SECONDS   print each kernel's time, and this machine's limits, as JSON\n"
    "  list CALLS              write the kernels that each call runs\n"
    "  trace CALLS             write the kernels' addresses, and make the calls for an emulator to log\n"
    "  text                    encode the texts on standard input, and write the labels\n";

static void write_result(FILE *file, int64_t status) {
    fwrite(&status, sizeof status, 1, file);
    if (status) return;
    const int64_t *dims = dk_session.dims;
    fwrite(dims, sizeof *dims, dk_model.dim_count, file);
    for (int i = dk_model.input_count; i < dk_model.input_count + dk_model.output_count; i++) {
        const dk_tensor *output = &dk_model.tensors[i];
        const size_t count = dk_elements(dims, output->rank);
        if (count) fwrite(dk_session.tensors[i], output->item_size, count, file);
        dims += output->rank;
    }
}

static void run(const char *calls_path, const char *results_path) {
    FILE *calls = dk_read_file(calls_path, "DKCALLS1");
    FILE *results = strcmp(results_path, "-") ? fopen(results_path, "wb") : dk_output;
    if (!results) dk_fail("%s: %s", results_path, strerror(errno));
    fputs("DKRESLT1", results);
    for (int64_t count; dk_next_sample(calls, &count); fflush(results)) {
        fwrite(&count, sizeof count, 1, results);
        for (int64_t i = 0; i < count; i++) {
            dk_call call = dk_read_call(calls, i == 0);
            const int status = dk_prepare(&call);
            write_result(results, status ? status : dk_invoke(&dk_session, DK_AS_SHIPPED));
            /* Without sizes that fit, the rest of the file cannot be read. */
            dk_require(call.status);
            dk_free_call(&call);
        }
    }
    if (ferror(results) || fflush(results)) dk_fail("%s: %s", results_path, strerror(errno));
}

static void take(void *data, size_t size) { dk_read(stdin, data, size); }

static void give(const void *data, size_t size) {
    if (fwrite(data, 1, size, dk_output) != size || fflush(dk_output)) dk_fail("%s", strerror(errno));
}

/* A machine that has none of these cores, such as a smaller board or an emulator's host, runs unpinned. */
static void pin(const char *list) {
    unsigned char cores[DK_MAX_CORES] = {0};
    for (char *end; *list; list = end + (*end == ',')) {
        const unsigned long core = strtoul(list, &end, 10);
        if (end == list || core >= DK_MAX_CORES) dk_fail("--cores takes numbers with commas between, such as 4,5");
        cores[core] = 1;
    }
    dk_pin(cores);
}

static double seconds(const char *text) {
    char *end;
    const double value = strtod(text, &end);
    if (end == text || *end || !(value >= 0 && value <= 86400)) dk_fail("%s is not a number of seconds", text);
    return value;
}

FILE *dk_output;

int main(int count, char **words) {
    dk_output = dk_take_output();
    if (count > 2 && !strcmp(words[1], "--cores")) {
        pin(words[2]);
        count -= 2, words += 2;
    }
    if (count == 2 && !strcmp(words[1], "--self-test")) {
        dk_start();
        return dk_self_test();
    }
    if (count == 4 && !strcmp(words[1], "run")) {
        dk_start();
        run(words[2], words[3]);
    } else if (count == 4 && !strcmp(words[1], "bench")) {
        dk_start();
        const dk_timing timing = dk_bench(dk_read_calls(words[2]), seconds(words[3]));
        dk_printf("{\"calls\": %zu, \"median_ns\": %.0f, \"p99_ns\": %.0f, \"min_ns\": %.0f, \"mean_ns\": %.1f, "
                  "\"slowest_ns\": %.0f, \"workspace\": %zu}\n",
                  timing.calls, timing.median, timing.p99, timing.least, timing.mean, timing.slowest,
                  dk_session.workspace_size);
    } else if (count == 4 && !strcmp(words[1], "profile")) {
        dk_start();
        dk_profile(dk_read_calls(words[2]), seconds(words[3]));
    } else if (count == 3 && !strcmp(words[1], "list")) {
        dk_start();
        dk_list(dk_read_calls(words[2]), give);
    } else if (count == 3 && !strcmp(words[1], "trace")) {
        dk_start();
        dk_trace(dk_read_calls(words[2]), give);
    } else if (count == 2 && !strcmp(words[1], "text")) {
        dk_answer_texts(take, give, dk_allocate);
    } else {
        const int asked = count == 2 && !strcmp(words[1], "--help");
        fprintf(asked ? dk_output : stderr, usage, dk_model.name);
        return asked ? 0 : 2;
    }
    return 0;
}
