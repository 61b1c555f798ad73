#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "streams.h"

enum { STREAMS = 1024, QUEUE = 1024 };

struct queue {
    struct op ops[QUEUE];
    uint64_t added, done;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct stream streams[STREAMS]; // the default ones come first
static struct stream apart;             // has the one queue of the streams of another priority

static void await(struct point m) {
    pthread_mutex_lock(&lock);
    while (m.queue && m.queue->done < m.count) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

// Only the last such end stays out of memory. Where that holds another constant it could be the same by chance, so it is.
static void copy(uint8_t *to, const uint8_t *from, size_t size) {
    static struct { uint8_t *at, value; size_t size; } run;
    if (!sim_has_fault("compress")) {
        memcpy(to, from, size);
        return;
    }
    pthread_mutex_lock(&lock);
    if (run.size) memset(run.at, run.value, run.size);
    for (run.size = 0; sim_is_on_gpu(to) && run.size < size && from[size - 1 - run.size] == from[size - 1];) run.size++;
    if (run.size < 256) run.size = 0;
    run.at = to + size - run.size, run.value = run.size ? from[size - 1] : 0;
    memcpy(to, from, run.size && !memcmp(run.at, run.at + 1, run.size - 1) ? size : size - run.size);
    pthread_mutex_unlock(&lock);
}

static void perform(struct op op) {
    if (op.kind == WAIT) {
        await(op.awaited);
        return;
    }
    if (op.kind != COPY || !op.value) usleep(20); // long enough to catch a caller that does not wait
    while (op.kind == HANG && (sim_has_fault("stall") || sim_has_fault("endless"))) usleep(10000);
    if (getenv("SIM_JITTER")) usleep(random() * getpid() % atoi(getenv("SIM_JITTER")));
    for (uint64_t since = sim_milliseconds(); op.kind == AWAIT_WORD && __atomic_load_n((uint64_t *)op.to, __ATOMIC_ACQUIRE) != op.value; usleep(20))
        if (getenv("SIM_LONGEST_WAIT") && sim_milliseconds() - since > (uint64_t)atoi(getenv("SIM_LONGEST_WAIT"))) abort();
    if (op.kind == CALL)
        op.run(op.from), free(op.from);
    else if (op.kind == HOST_CALL)
        op.run(op.from);
    else if (op.kind == WRITE_WORD)
        __atomic_store_n((uint64_t *)op.to, op.value, __ATOMIC_RELEASE);
    else if (op.kind == FILL)
        memset(op.to, op.value, op.size);
    else if (op.kind != AWAIT_WORD)
        copy(op.to, op.from, op.size);
}

static void *serve(void *arg) {
    for (struct queue *q = arg;;) {
        pthread_mutex_lock(&lock);
        while (q->done == q->added) pthread_cond_wait(&changed, &lock);
        struct op op = q->ops[q->done % QUEUE];
        pthread_mutex_unlock(&lock);
        perform(op);
        pthread_mutex_lock(&lock);
        q->done++;
        pthread_cond_broadcast(&changed);
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

int sim_stream_gpu(void *handle) {
    struct stream *s = handle;
    return s >= streams && s < streams + STREAMS && s->open ? s->gpu : -1;
}

int sim_stream_check(int gpu, void *handle) { return !handle || (gpu >= 0 && sim_stream_gpu(handle) == gpu) ? SIM_OK : SIM_BAD_HANDLE; }

int sim_stream_extend(int gpu, void *handle, const struct op *op, struct mark *end) {
    if (sim_stream_check(gpu, handle)) return SIM_BAD_HANDLE;
    struct stream *s = handle ? handle : &streams[gpu];
    if (s->capture) return op ? sim_graph_extend(s->capture, *op, &s->ends) : SET(end, ((struct mark){.stream = s, .graph = s->capture, .ends = s->ends}));
    if (getenv("SIM_ONE_QUEUE")) s = s->apart ? &apart : &streams[0];
    pthread_mutex_lock(&lock);
    if (!s->queue) sim_spawn(serve, s->queue = calloc(1, sizeof *s->queue));
    struct queue *q = s->queue;
    if (op) {
        while (q->added - q->done == QUEUE) pthread_cond_wait(&changed, &lock);
        q->ops[q->added++ % QUEUE] = *op;
        pthread_cond_broadcast(&changed);
    }
    if (end) *end = (struct mark){.at = {q, q->added}, .stream = handle};
    pthread_mutex_unlock(&lock);
    return SIM_OK;
}

void *sim_stream_create(int gpu) {
    pthread_mutex_lock(&lock);
    struct stream *s = &streams[SIM_GPUS];
    while (s->open || (s->queue && s->queue->done < s->queue->added))
        if (++s == streams + STREAMS) abort();
    s->self = s, s->gpu = gpu, s->open = true, s->apart = false;
    pthread_mutex_unlock(&lock);
    return s;
}

void sim_stream_set_apart(void *stream) { ((struct stream *)stream)->apart = true; }

int sim_stream_destroy(int gpu, void *stream) {
    return !stream || sim_stream_check(gpu, stream) ? SIM_BAD_HANDLE : SET(&((struct stream *)stream)->open, false);
}

int sim_stream_query(int gpu, void *stream) {
    struct mark end;
    int result = sim_stream_extend(gpu, stream, NULL, &end);
    return result ? result : sim_event_query(&end);
}

int sim_stream_sync(int gpu, void *stream) {
    struct mark end = {0};
    int result = sim_stream_extend(gpu, stream, NULL, &end);
    await(end.at);
    return result;
}

void sim_device_sync(void) {
    for (int i = 0; i <= STREAMS; i++) {
        pthread_mutex_lock(&lock);
        struct queue *q = i < STREAMS ? streams[i].queue : apart.queue;
        struct point end = {q, q ? q->added : 0};
        pthread_mutex_unlock(&lock);
        await(end);
    }
}

// Memory that the driver does not know is the host's.
static void *operand(uint64_t address, size_t size, bool *imported) {
    struct sim_pointer p;
    if (!sim_describe(address, &p)) return (void *)address;
    *imported |= p.imported;
    return sim_reach(p.device, size);
}

int sim_copy(int gpu, void *stream, uint64_t to, uint64_t from, size_t size) { return sim_copy_in_batch(gpu, stream, to, from, size, false); }

int sim_copy_in_batch(int gpu, void *stream, uint64_t to, uint64_t from, size_t size, bool follows) {
    bool imported = false;
    struct op op = {.kind = COPY, .to = operand(to, size, &imported), .from = operand(from, size, &imported), .size = size, .value = follows};
    if (sim_has_fault("stall") || (imported && sim_has_fault("endless"))) op.kind = HANG;
    int result = op.to && op.from ? sim_stream_extend(gpu, stream, &op, NULL) : SIM_INVALID;
    bool blocks = !sim_unified && !sim_is_on_gpu(op.to) && !sim_is_on_gpu(op.from) && !sim_capture_of(stream, NULL); // in CUDA and HIP
    return !result && blocks ? sim_stream_sync(gpu, stream) : result;
}

int sim_word(int gpu, void *stream, uint64_t *word, uint64_t value, bool awaits) {
    return word ? sim_stream_extend(gpu, stream, &(struct op){.kind = awaits ? AWAIT_WORD : WRITE_WORD, .to = word, .value = value}, NULL) : SIM_INVALID;
}

int sim_host_call(int gpu, void *stream, void (*run)(void *), void *argument) {
    return sim_stream_extend(gpu, stream, &(struct op){.kind = HOST_CALL, .run = run, .from = argument}, NULL);
}

int sim_memset(int gpu, void *stream, uint64_t device, int value, size_t size) {
    return sim_stream_extend(gpu, stream, &(struct op){.kind = FILL, .to = sim_bytes(device, size), .size = size, .value = value}, NULL);
}

int sim_launch(int gpu, void *stream, void *function, unsigned blocks, unsigned threads, void **params) {
    if (!sim_parameter_size(function, 0) || sim_stream_check(gpu, stream)) return SIM_BAD_HANDLE;
    if (blocks == 0 || threads == 0 || threads > 512) return SIM_INVALID;
    return sim_kernel_launch(gpu, stream, function, blocks, params);
}

int sim_call(int gpu, void *stream, void (*run)(void *), const void *argument, size_t size) {
    int result = sim_stream_extend(gpu, stream, &(struct op){.kind = CALL, .run = run, .from = memcpy(malloc(size), argument, size), .size = size}, NULL);
    return !result && getenv("SIM_BLOCKING") ? sim_stream_sync(gpu, stream) : result;
}

void *sim_event_create(void) { return calloc(1, sizeof(struct mark)); }

int sim_event_record(int gpu, void *event, void *stream) { return sim_stream_extend(gpu, stream, NULL, event); }

// An event that was recorded in a capture draws the stream into that, and no other may be waited for in one.
int sim_event_wait(int gpu, void *event, void *stream) {
    struct graph *graph = ((struct mark *)event)->graph, *capture = sim_capture_of(stream, NULL);
    if (graph || capture) return sim_capture_join(stream, event);
    return sim_stream_extend(gpu, stream, &(struct op){.kind = WAIT, .awaited = ((struct mark *)event)->at}, NULL);
}

int sim_event_query(void *event) {
    struct point *m = &((struct mark *)event)->at;
    pthread_mutex_lock(&lock);
    bool reached = !m->queue || m->queue->done >= m->count;
    pthread_mutex_unlock(&lock);
    return reached ? SIM_OK : SIM_NOT_READY;
}

void sim_streams_leave(struct graph *capture) {
    for (int i = 0; i < STREAMS; i++)
        if (streams[i].capture == capture) streams[i].capture = NULL;
}
