/* An app that knows only the headers. It checks each status, and prints two steps' results. */
#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "head.h"
#include "tagger.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

static unsigned char workspace[TAGGER_WORKSPACE_SIZE + HEAD_WORKSPACE_SIZE];

static void stream(void) {
    const int64_t tokens[2] = {3, 7};
    const float x[10] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
    const int32_t lens[1] = {2};
    const size_t size = tagger_workspace_size(2);
    float y[2 * 19];
    tagger_state state, saved;
    tagger_shapes shapes;

    REQUIRE(tagger_check_cpu() == TAGGER_OK);
    REQUIRE(tagger_workspace_size(TAGGER_MAX_N_T) == TAGGER_WORKSPACE_SIZE && size <= TAGGER_WORKSPACE_SIZE);
    REQUIRE(tagger_workspace_size(0) == 0 && tagger_workspace_size(TAGGER_MAX_N_T + 1) == 0);
    REQUIRE(tagger_output_shapes(2, &shapes) == TAGGER_OK && shapes.out_y[0] == 2 && shapes.out_y[3] == 19);
    REQUIRE(tagger_output_shapes(2, NULL) == TAGGER_NULL_POINTER);
    REQUIRE(tagger_reset(NULL) == TAGGER_NULL_POINTER && tagger_invoke(NULL) == TAGGER_NULL_POINTER);
    REQUIRE(tagger_reset(&state) == TAGGER_OK);

    REQUIRE(tagger_step(&state, workspace, size, 0, tokens, x, lens, y) == TAGGER_BAD_SIZE);
    REQUIRE(tagger_step(&state, workspace, size, -1, tokens, x, lens, y) == TAGGER_BAD_SIZE);
    REQUIRE(tagger_step(&state, workspace, size, TAGGER_MAX_N_T + 1, tokens, x, lens, y) == TAGGER_BAD_SIZE);
    REQUIRE(tagger_step(&state, workspace, size, INT64_MAX, tokens, x, lens, y) == TAGGER_BAD_SIZE);
    REQUIRE(tagger_step(&state, workspace, size - 1, 2, tokens, x, lens, y) == TAGGER_SHORT_WORKSPACE);
    REQUIRE(tagger_step(NULL, workspace, size, 2, tokens, x, lens, y) == TAGGER_NULL_POINTER);
    REQUIRE(tagger_step(&state, NULL, size, 2, tokens, x, lens, y) == TAGGER_NULL_POINTER);
    REQUIRE(tagger_step(&state, workspace, size, 2, tokens, NULL, lens, y) == TAGGER_NULL_POINTER);
    REQUIRE(tagger_step(&state, workspace, size, 2, tokens, x, lens, NULL) == TAGGER_NULL_POINTER);

    for (int step = 0; step < 2; step++) {
        /* The second step runs on a copy of the state. */
        REQUIRE(tagger_step(step ? &saved : &state, workspace, size, 2, tokens, x, lens, y) == TAGGER_OK);
        if (!step) saved = state;
        for (int i = 0; i < 2 * 19; i++) printf("%.9g\n", (double)y[i]);
    }
}

static void varying(void) {
    const float x[6] = {1, 2, 3, 4, 5, 6};
    const int64_t count = 1;
    float y[6], total;
    head_shapes shapes;
    REQUIRE(head_run(workspace, sizeof workspace, 2, x, &count, y, &total, &shapes) == HEAD_OK);
    REQUIRE(shapes.out_y[0] == 1 && shapes.out_y[1] == 3 && y[2] == -3 && total == 21);
    REQUIRE(head_run(workspace, sizeof workspace, 2, x, &count, y, &total, NULL) == HEAD_NULL_POINTER);
    REQUIRE(head_run(workspace, sizeof workspace, 0, NULL, &count, NULL, &total, &shapes) == HEAD_OK);
    REQUIRE(shapes.out_y[0] == 0 && total == 0);
}

int main(void) {
    volatile float smallest = FLT_MIN;
    stream();
    varying();
    REQUIRE(smallest / 4 > 0); /* denormals are still on */
    REQUIRE(!strcmp(head_status_text(HEAD_SHORT_WORKSPACE), "the workspace is too small"));
    return 0;
}
