/* The little that deploykit needs of the binary interface of librknnrt.so 2.x, declared afresh. */
#include <stdint.h>

typedef uintptr_t rk_context;

enum { RK_ASK_COUNTS = 0, RK_ASK_INPUT = 1, RK_ASK_OUTPUT = 2, RK_ASK_VERSIONS = 5 };
enum { RK_KEEP_PRIORITY = 0x2000 }; /* without this flag, rknn_init sets the process's nice value to -19 */
enum { RK_FLOAT32 = 0 };
enum { RK_NO_LAYOUT = 3 };

typedef struct {
    uint32_t inputs, outputs;
} rk_counts;

typedef struct {
    char runtime[256], driver[256];
} rk_versions;

typedef struct {
    uint32_t index, rank, dims[16];
    char name[256];
    uint32_t elements, bytes;
    int32_t layout;
    uint32_t unused[9]; /* its type, quantization and strides, which the runtime converts for us */
} rk_tensor;

typedef struct {
    uint32_t index;
    void *data;
    uint32_t bytes;
    uint8_t unconverted;
    int32_t type, layout;
} rk_input;

typedef struct {
    uint8_t as_float, preallocated;
    uint32_t index;
    void *data;
    uint32_t bytes;
} rk_output;

/* Each returns 0, or a negative error. `extension` may be null. */
typedef int rk_init(rk_context *context, void *model, uint32_t bytes, uint32_t flags, void *extension);
typedef int rk_query(rk_context context, int question, void *answer, uint32_t bytes);
typedef int rk_inputs_set(rk_context context, uint32_t count, rk_input *inputs);
typedef int rk_run(rk_context context, void *extension);
typedef int rk_outputs_get(rk_context context, uint32_t count, rk_output *outputs, void *extension);
typedef int rk_outputs_release(rk_context context, uint32_t count, rk_output *outputs);
typedef int rk_destroy(rk_context context);
