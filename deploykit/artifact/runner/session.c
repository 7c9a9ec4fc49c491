/* The workspace and the outputs, which grow to suit the largest call. */
#include <stdlib.h>
#include <string.h>

#include "calls.h"

dk_arguments dk_session;
static size_t *output_room;

void dk_require(int status) {
    if (status) dk_fail("%s", dk_status_text(status));
}

static void finish(void) { dk_close(dk_session.workspace); }

void dk_start(void) {
    dk_session.workspace = dk_allocate(dk_session.workspace_size = DK_WORKSPACE_HEAD);
    dk_session.dims = dk_allocate(dk_model.dim_count * sizeof(int64_t));
    dk_session.tensors = calloc(dk_model.input_count + dk_model.output_count, sizeof(void *));
    output_room = calloc(dk_model.output_count, sizeof(size_t));
    dk_require(dk_open(dk_session.workspace));
    atexit(finish);
}

/* Leaves the session ready for dk_invoke, unless the result is not 0. */
int dk_prepare(const dk_call *call) {
    size_t needed;
    const int status = dk_plan(call->sizes, &needed, dk_session.dims);
    if (status) return status;
    if (needed > dk_session.workspace_size) {
        void *larger = memcpy(dk_allocate(needed), dk_session.workspace, DK_WORKSPACE_HEAD);
        dk_free(dk_session.workspace);
        dk_session.workspace = larger, dk_session.workspace_size = needed;
    }
    const int64_t *dims = dk_session.dims;
    for (int i = 0; i < dk_model.output_count; i++) {
        const dk_tensor *output = &dk_model.tensors[dk_model.input_count + i];
        void **buffer = &dk_session.tensors[dk_model.input_count + i];
        const size_t size = dk_elements(dims, output->rank) * output->item_size;
        dims += output->rank;
        if (size > output_room[i]) {
            dk_free(*buffer);
            *buffer = dk_allocate(output_room[i] = size);
        }
    }
    dk_session.sizes = call->sizes;
    memcpy(dk_session.tensors, call->inputs, dk_model.input_count * sizeof(void *));
    if (call->starts_sample) dk_reset();
    return 0;
}
