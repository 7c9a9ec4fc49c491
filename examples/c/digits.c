/* Reads 8 kHz, 16-bit mono audio from standard input, and prints each digit as soon as it has been spoken.
 * The spectrogram, the network and the transducer's search are all inside the library.
 *
 *     arecord -q -t raw -f S16_LE -r 8000 | ./digits
 */
#include <stdio.h>
#include <stdlib.h>

#include "transducer.h"

#define CHUNK (TRANSDUCER_SAMPLE_RATE / 25) /* 40 ms */
#define MOST_TOKENS 16

static void check(transducer_status status) {
    if (status != TRANSDUCER_OK) {
        fprintf(stderr, "digits: %s\n", transducer_status_text(status));
        exit(1);
    }
}

static void print(const int64_t *tokens, int64_t length) {
    for (int64_t i = 0; i < length; i++) printf("%d ", (int)tokens[i]);
    fflush(stdout);
}

int main(void) {
    static unsigned char workspace[TRANSDUCER_WORKSPACE_SIZE];
    transducer_state state;
    transducer_shapes shapes;
    int64_t tokens[MOST_TOKENS], length;
    check(transducer_output_shapes(CHUNK, &shapes));
    if (shapes.out_tokens[1] > MOST_TOKENS) check(TRANSDUCER_BAD_SIZE);
    check(transducer_reset(&state));

    int16_t samples[CHUNK];
    for (size_t count; (count = fread(samples, sizeof *samples, CHUNK, stdin)) > 0;) {
        float wave[CHUNK];
        for (size_t i = 0; i < count; i++) wave[i] = samples[i] / 32768.0f;
        check(transducer_step(&state, workspace, sizeof workspace, (int64_t)count, wave, tokens, &length, &shapes));
        print(tokens, length);
    }
    /* The encoder looks ahead, so it still owes its last frames. */
    check(transducer_flush(&state, workspace, sizeof workspace, tokens, &length, &shapes));
    print(tokens, length);
    putchar('\n');
    return 0;
}
