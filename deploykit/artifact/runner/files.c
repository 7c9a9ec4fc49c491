/* Reading calls. */
#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

void dk_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s-run: ", dk_model.name);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    exit(2);
}

size_t dk_elements(const int64_t *dims, int rank) {
    size_t count = 1;
    for (int i = 0; i < rank; i++)
        if (__builtin_mul_overflow(count, dims[i], &count) || count > SIZE_MAX / 8) dk_fail("a tensor is too large");
    return count;
}

FILE *dk_read_file(const char *path, const char *mark) {
    FILE *file = strcmp(path, "-") ? fopen(path, "rb") : stdin;
    if (!file) dk_fail("%s: %s", path, strerror(errno));
    char found[8];
    if (fread(found, sizeof found, 1, file) != 1 || memcmp(found, mark, sizeof found))
        dk_fail("%s does not start with %s. Use `deploykit run` for .npz samples.", path, mark);
    return file;
}

void dk_read(FILE *file, void *data, size_t size) {
    if (fread(data, 1, size, file) != size) dk_fail("the file ends in the middle of a sample");
}

int dk_next_sample(FILE *file, int64_t *call_count) {
    if (ungetc(getc(file), file) == EOF) return 0;
    dk_read(file, call_count, sizeof *call_count);
    return 1;
}

dk_call dk_read_call(FILE *file, int starts_sample) {
    dk_call call = {starts_sample, 0, dk_allocate(dk_model.size_count * sizeof(int64_t)), NULL};
    dk_read(file, call.sizes, dk_model.size_count * sizeof(int64_t));
    size_t workspace_size;
    int64_t dims[dk_model.dim_count + 1];
    if ((call.status = dk_plan(call.sizes, &workspace_size, dims))) return call;

    call.inputs = dk_allocate(dk_model.input_count * sizeof(void *));
    for (int i = 0; i < dk_model.input_count; i++) {
        const dk_tensor *input = &dk_model.tensors[i];
        int64_t shape[input->rank + 1];
        for (int axis = 0; axis < input->rank; axis++)
            shape[axis] = input->shape[axis] < 0 ? call.sizes[~input->shape[axis]] : input->shape[axis];
        const size_t size = dk_elements(shape, input->rank) * input->item_size;
        dk_read(file, call.inputs[i] = dk_allocate(size), size);
    }
    return call;
}

void dk_free_call(dk_call *call) {
    for (int i = 0; call->inputs && i < dk_model.input_count; i++) dk_free(call->inputs[i]);
    dk_free(call->inputs);
    dk_free(call->sizes);
}

dk_calls dk_read_calls(const char *path) {
    FILE *file = dk_read_file(path, "DKCALLS1");
    dk_calls calls = {NULL, 0};
    size_t room = 0;
    for (int64_t count; dk_next_sample(file, &count);)
        for (int64_t i = 0; i < count; i++) {
            if (calls.count == room && !(calls.items = realloc(calls.items, (room = 2 * room + 64) * sizeof(dk_call))))
                dk_fail("no memory for the calls in %s", path);
            calls.items[calls.count] = dk_read_call(file, i == 0);
            dk_require(calls.items[calls.count++].status);
        }
    if (!calls.count) dk_fail("%s holds no calls", path);
    fclose(file);
    return calls;
}
