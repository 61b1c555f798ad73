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
    struct graph *graph; // if it was recorded in a capture
};

struct op {
    enum { COPY, FILL, CALL, WAIT, HANG, RECORD_NODE, WAIT_NODE } kind;
    void *to, *from; // from is also a call's argument, and to a node's event
    void (*run)(void *);
    size_t size;
    int value;
    struct mark mark;
};

struct object {
    void *argument, (*destroy)(void *);
    struct object *next;
};

struct graph {
    struct op *ops;
    int count, holders;
    unsigned long long id;
    struct object *objects;
};

struct queue {
    struct op ops[QUEUE];
    uint64_t added, done;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct stream {
    void *self, *no_owners; // as in a std::shared_ptr, so that the simulated SYCL can take it for a queue
    struct queue *queue;
    struct graph *capture;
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
    if (getenv("SIM_JITTER")) usleep(random() * getpid() % atoi(getenv("SIM_JITTER")));
    if (op.kind == CALL)
        op.run(op.from), free(op.from);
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

static int add_to(struct graph *g, struct op op) {
    g->ops = realloc(g->ops, (g->count + 1) * sizeof op);
    return SET(&g->ops[g->count++], op);
}

// Returns the end of a stream, with an operation added if one is given.
static int extend(int gpu, void *handle, const struct op *op, struct mark *end) {
    if (sim_stream_check(gpu, handle)) return SIM_BAD_HANDLE;
    struct graph *capture = sim_capture_of(handle, NULL);
    if (capture) return op ? add_to(capture, *op) : SET(end, ((struct mark){.graph = capture}));
    struct stream *s = getenv("SIM_ONE_QUEUE") ? &streams[0] : handle ? handle : &streams[gpu];
    pthread_mutex_lock(&lock);
    if (!s->queue) sim_spawn(serve, s->queue = calloc(1, sizeof *s->queue));
    struct queue *q = s->queue;
    if (op) {
        while (q->added - q->done == QUEUE) pthread_cond_wait(&changed, &lock);
        q->ops[q->added++ % QUEUE] = *op;
        pthread_cond_broadcast(&changed);
    }
    if (end) *end = (struct mark){q, q->added, NULL};
    pthread_mutex_unlock(&lock);
    return SIM_OK;
}

void *sim_stream_create(int gpu) {
    pthread_mutex_lock(&lock);
    struct stream *s = &streams[SIM_GPUS];
    while (s->open || (s->queue && s->queue->done < s->queue->added))
        if (++s == streams + STREAMS) abort();
    s->self = s, s->gpu = gpu, s->open = true;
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
        struct mark end = {streams[i].queue, streams[i].queue ? streams[i].queue->added : 0, NULL};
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
    return sim_kernel_launch(gpu, stream, function, blocks, params);
}

int sim_call(int gpu, void *stream, void (*run)(void *), const void *argument, size_t size) {
    int result = extend(gpu, stream, &(struct op){.kind = CALL, .run = run, .from = memcpy(malloc(size), argument, size), .size = size}, NULL);
    return !result && getenv("SIM_BLOCKING") ? sim_stream_sync(gpu, stream) : result;
}

void *sim_event_create(void) { return calloc(1, sizeof(struct mark)); }

int sim_event_record(int gpu, void *event, void *stream) { return extend(gpu, stream, NULL, event); }

// An event that was recorded in a capture draws the stream into that, and no other may be waited for in one.
int sim_event_wait(int gpu, void *event, void *stream) {
    struct graph *graph = ((struct mark *)event)->graph, *capture = sim_capture_of(stream, NULL);
    if (graph || capture) return !stream || !graph || !graph->id || (capture && capture != graph) ? SIM_INVALID : SET(&((struct stream *)stream)->capture, graph);
    return extend(gpu, stream, &(struct op){.kind = WAIT, .mark = *(struct mark *)event}, NULL);
}

int sim_event_query(void *event) {
    struct mark *m = event;
    pthread_mutex_lock(&lock);
    bool reached = !m->queue || m->queue->done >= m->count;
    pthread_mutex_unlock(&lock);
    return reached ? SIM_OK : SIM_NOT_READY;
}

void *sim_capture_of(void *stream, unsigned long long *id) {
    struct graph *g = sim_stream_gpu(stream) < 0 ? NULL : ((struct stream *)stream)->capture;
    if (g && id) *id = g->id;
    return g;
}

int sim_capture_begin(int gpu, void *stream) {
    static unsigned long long captures;
    if (!stream || sim_stream_check(gpu, stream) || sim_capture_of(stream, NULL)) return SIM_INVALID;
    struct graph *g = calloc(1, sizeof *g);
    g->id = ++captures, g->holders = 1;
    return SET(&((struct stream *)stream)->capture, g);
}

int sim_capture_end(void *stream, void **graph) {
    struct graph *g = *graph = sim_capture_of(stream, NULL);
    for (int i = 0; g && i < STREAMS; i++)
        if (streams[i].capture == g) streams[i].capture = NULL;
    return g ? SET(&g->id, 0) : SIM_INVALID;
}

int sim_graph_add(void *graph, void *event, bool records) { return add_to(graph, (struct op){.kind = records ? RECORD_NODE : WAIT_NODE, .to = event}); }

void *sim_object_create(void *argument, void (*destroy)(void *)) {
    return memcpy(malloc(sizeof(struct object)), &(struct object){argument, destroy, NULL}, sizeof(struct object));
}

int sim_graph_retain(void *graph, void *object) {
    struct graph *g = graph;
    ((struct object *)object)->next = g->objects;
    return SET(&g->objects, object);
}

int sim_graph_hold(void *graph, int change) {
    struct graph *g = graph;
    if ((g->holders += change) > 0) return SIM_OK;
    sim_device_sync();
    for (struct object *o = g->objects; o; o = o->next) o->destroy(o->argument);
    return SET(&g->count, 0); // events may still point to it
}

int sim_graph_launch(int gpu, void *graph, void *stream) {
    struct graph *g = graph;
    int result = SIM_OK;
    for (struct op *op = g->ops; op < g->ops + g->count && !result; op++)
        result = op->kind == RECORD_NODE ? sim_event_record(gpu, op->to, stream)
                 : op->kind == WAIT_NODE ? sim_event_wait(gpu, op->to, stream)
                 : op->kind == CALL      ? sim_call(gpu, stream, op->run, op->from, op->size)
                                         : extend(gpu, stream, op, NULL);
    return result;
}
