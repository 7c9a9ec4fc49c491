/* Reads 16 kHz, 16-bit mono audio from standard input, and says when a voice starts and stops.
 *
 *     arecord -q -t raw -f S16_LE -r 16000 | ./listen
 */
#include <stdio.h>

#include "vad.h"

#define SAMPLE_RATE 16000.0
#define FRAME VAD_IN_FRAME_COUNT

int main(void) {
    static unsigned char workspace[VAD_WORKSPACE_SIZE];
    vad_state state;
    vad_reset(&state);

    int16_t samples[FRAME];
    int speaking = 0;
    for (long position = 0; fread(samples, sizeof samples, 1, stdin) == 1; position += FRAME) {
        float frame[FRAME], probability;
        for (int i = 0; i < FRAME; i++) frame[i] = samples[i] / 32768.0f;

        const vad_status status = vad_step(&state, workspace, sizeof workspace, frame, &probability);
        if (status != VAD_OK) {
            fprintf(stderr, "listen: %s\n", vad_status_text(status));
            return 1;
        }
        if (speaking != (probability > 0.5f)) {
            speaking = !speaking;
            printf("%.2f s: %s\n", position / SAMPLE_RATE, speaking ? "voice" : "quiet");
            fflush(stdout);
        }
    }
    return 0;
}
