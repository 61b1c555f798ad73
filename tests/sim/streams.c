#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpu.h"

enum { STREAMS = 1024, QUEUE = 1024 };

// The point at which a queue has done so many operations. An event is one.
struct mark {
    struct queue *queue;
    uint64_t count;
};

struct op {
    enum { COPY, FILL, KERNEL, WAIT, HANG } kind;
    void *to, *from; // from is also the captured launch
    size_t size;
    int value;
    struct mark mark;
};

struct queue {
    struct op ops[QUEUE];
    uint64_t added, done;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct stream {
    struct queue *queue;
    int gpu;
    bool open;
} streams[STREAMS]; // the default ones come first

static void await(struct mark m) {
    pthread_mutex_lock(&lock);
    while (m.queue && m.queue->done < m.count) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

static void perform(struct op op) {
    if (op.kind == WAIT) {
        await(op.mark);
        return;
    }
    usleep(20); // long enough to catch a caller that does not wait
    while (op.kind == HANG && (sim_has_fault("stall") || sim_has_fault("endless"))) usleep(10000);
    if (op.kind == KERNEL)
        sim_kernel_run(op.from);
    else if (op.kind == FILL)
        memset(op.to, op.value, op.size);
    else
        memcpy(op.to, op.from, op.size);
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

// Returns the end of a stream, with an operation added if one is given.
static int extend(int gpu, void *handle, const struct op *op, struct mark *end) {
    if (sim_stream_check(gpu, handle)) return SIM_BAD_HANDLE;
    struct stream *s = getenv("SIM_ONE_QUEUE") ? &streams[0] : handle ? handle : &streams[gpu];
    pthread_mutex_lock(&lock);
    if (!s->queue) sim_spawn(serve, s->queue = calloc(1, sizeof *s->queue));
    struct queue *q = s->queue;
    if (op) {
        while (q->added - q->done == QUEUE) pthread_cond_wait(&changed, &lock);
        q->ops[q->added++ % QUEUE] = *op;
        pthread_cond_broadcast(&changed);
    }
    if (end) *end = (struct mark){q, q->added};
    pthread_mutex_unlock(&lock);
    return SIM_OK;
}

void *sim_stream_create(int gpu) {
    pthread_mutex_lock(&lock);
    struct stream *s = &streams[SIM_GPUS];
    while (s->open || (s->queue && s->queue->done < s->queue->added))
        if (++s == streams + STREAMS) abort();
    s->gpu = gpu, s->open = true;
    pthread_mutex_unlock(&lock);
    return s;
}

int sim_stream_destroy(int gpu, void *stream) {
    return !stream || sim_stream_check(gpu, stream) ? SIM_BAD_HANDLE : SET(&((struct stream *)stream)->open, false);
}

int sim_stream_query(int gpu, void *stream) {
    struct mark end;
    int result = extend(gpu, stream, NULL, &end);
    return result ? result : sim_event_query(&end);
}

int sim_stream_sync(int gpu, void *stream) {
    struct mark end = {0};
    int result = extend(gpu, stream, NULL, &end);
    await(end);
    return result;
}

void sim_device_sync(void) {
    for (int i = 0; i < STREAMS; i++) {
        pthread_mutex_lock(&lock);
        struct mark end = {streams[i].queue, streams[i].queue ? streams[i].queue->added : 0};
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

int sim_copy(int gpu, void *stream, uint64_t to, uint64_t from, size_t size) {
    bool imported = false;
    struct op op = {.kind = COPY, .to = operand(to, size, &imported), .from = operand(from, size, &imported), .size = size};
    if (sim_has_fault("stall") || (imported && sim_has_fault("endless"))) op.kind = HANG;
    return op.to && op.from ? extend(gpu, stream, &op, NULL) : SIM_INVALID;
}

int sim_memset(int gpu, void *stream, uint64_t device, int value, size_t size) {
    return extend(gpu, stream, &(struct op){.kind = FILL, .to = sim_bytes(device, size), .size = size, .value = value}, NULL);
}

int sim_launch(int gpu, void *stream, void *function, unsigned blocks, unsigned threads, void **params) {
    if (!sim_parameter_size(function, 0) || sim_stream_check(gpu, stream)) return SIM_BAD_HANDLE;
    if (blocks == 0 || threads == 0 || threads > 512) return SIM_INVALID;
    extend(gpu, stream, &(struct op){.kind = KERNEL, .from = sim_kernel_capture(function, blocks, params)}, NULL);
    return getenv("SIM_BLOCKING") ? sim_stream_sync(gpu, stream) : SIM_OK;
}

void *sim_event_create(void) { return calloc(1, sizeof(struct mark)); }

int sim_event_record(int gpu, void *event, void *stream) { return extend(gpu, stream, NULL, event); }

int sim_event_wait(int gpu, void *event, void *stream) {
    return extend(gpu, stream, &(struct op){.kind = WAIT, .mark = *(struct mark *)event}, NULL);
}

int sim_event_query(void *event) {
    struct mark *m = event;
    pthread_mutex_lock(&lock);
    bool reached = !m->queue || m->queue->done >= m->count;
    pthread_mutex_unlock(&lock);
    return reached ? SIM_OK : SIM_NOT_READY;
}
