/* Makes one call in three threads at once, each with its buffers placed differently between guard pages, its
 * workspace dirtied differently, and a painted stack. Compile with -DNAME=model and -include model.h.
 *
 * In, as int64: the counts of sizes, inputs and outputs; the state's bytes; the sizes; each tensor's bytes and item
 * size. Then the inputs. Out, for each thread: the status and the stack used, then the outputs and the state.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define PASTE(a, b) a##_##b
#define JOIN(a, b) PASTE(a, b)
#define API(suffix) JOIN(NAME, suffix)
#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { PAGE = 65536, STACK = 1 << 20, PAINT = 0xa5, MOST = 16 };
enum { AT_END, AT_START, ODD_OFFSET, PLACEMENTS };
static const int dirt[PLACEMENTS] = {0xff, 0x7f, 0x00};

typedef struct {
    unsigned char *start, *data;
    size_t room, size;
} buffer;

typedef struct {
    buffer tensors[MOST], state, workspace, stack;
    int64_t status, stack_used;
} trial;

static struct { int64_t sizes, inputs, outputs, state; } counts;
static int64_t sizes[MOST];
static struct { int64_t size, item; } tensors[MOST];

static buffer place(size_t size, size_t item, int placement) {
    const size_t room = (size + item + PAGE) / PAGE * PAGE;
    unsigned char *start = (unsigned char *)mmap(NULL, room + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    REQUIRE(mprotect(start, room, PROT_READ | PROT_WRITE) == 0);
    memset(start, PAINT, room);
    return (buffer){start, start + (placement == AT_END ? room - size : placement == AT_START ? 0 : item), room, size};
}

static void require_untouched_around(buffer b) {
    for (unsigned char *at = b.start; at < b.start + b.room; at++) REQUIRE((at >= b.data && at < b.data + b.size) || *at == PAINT);
}

static void *call(void *argument) {
    trial *t = argument;
    void *pointers[MOST];
    int64_t dims[4 * MOST];
    for (int i = 0; i < MOST; i++) pointers[i] = t->tensors[i].data;
    const API(call) arguments = {t->state.data, t->workspace.data, t->workspace.size, sizes, pointers, dims, NULL, NULL};
    t->status = API(invoke)(&arguments);
    unsigned char *deepest = t->stack.start;
    while (*deepest == PAINT) deepest++;
    t->stack_used = (unsigned char *)__builtin_frame_address(0) - deepest;
    return NULL;
}

static void take(void *data, size_t size) { REQUIRE(fread(data, 1, size, stdin) == size); }

int main(void) {
    static trial trials[PLACEMENTS];
    pthread_t threads[PLACEMENTS];
    take(&counts, sizeof counts);
    take(sizes, counts.sizes * sizeof *sizes);
    const int tensor_count = counts.inputs + counts.outputs;
    take(tensors, tensor_count * sizeof *tensors);
    size_t workspace_size;
    int64_t dims[4 * MOST];
    REQUIRE(API(plan)(sizes, &workspace_size, dims) == 0);

    for (int p = 0; p < PLACEMENTS; p++) {
        trial *t = &trials[p];
        for (int i = 0; i < tensor_count; i++) {
            const buffer b = t->tensors[i] = place(tensors[i].size, tensors[i].item, p);
            if (i >= counts.inputs) continue;
            p ? (void)memcpy(b.data, trials[0].tensors[i].data, b.size) : take(b.data, b.size);
            mprotect(b.start, b.room, PROT_READ);
        }
        t->state = place(counts.state, sizeof(float), p);
#ifdef HAS_STATE
        API(reset)((API(state) *)t->state.data);
#endif
        t->workspace = place(workspace_size, 1, p);
        memset(t->workspace.data, dirt[p], workspace_size);
        t->stack = place(STACK, 1, AT_START);
    }
    for (int p = 0; p < PLACEMENTS; p++) {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstack(&attributes, trials[p].stack.start, STACK);
        REQUIRE(pthread_create(&threads[p], &attributes, call, &trials[p]) == 0);
    }
    for (int p = 0; p < PLACEMENTS; p++) {
        const trial *t = &trials[p];
        pthread_join(threads[p], NULL);
        fwrite(&t->status, sizeof(int64_t), 2, stdout);
        for (int i = counts.inputs; i < tensor_count; i++) {
            require_untouched_around(t->tensors[i]);
            fwrite(t->tensors[i].data, 1, t->tensors[i].size, stdout);
        }
        require_untouched_around(t->workspace);
        require_untouched_around(t->state);
        fwrite(t->state.data, 1, t->state.size, stdout);
    }
    return 0;
}
