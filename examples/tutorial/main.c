#include <math.h>
#include <stdio.h>

#include "waves.h"

static unsigned char workspace[WAVES_WORKSPACE_SIZE];

int main(void) {
    enum { FRAMES = 24 };
    float x[FRAMES], scores[WAVES_OUT_SCORES_COUNT];
    for (int t = 0; t < FRAMES; t++) x[t] = sinf(0.8f * t);

    waves_status status = waves_run(workspace, sizeof workspace, FRAMES, x, scores);
    if (status != WAVES_OK) {
        fprintf(stderr, "%s\n", waves_status_text(status));
        return 1;
    }
    puts(scores[1] > scores[0] ? "fast" : "slow");
    return 0;
}
