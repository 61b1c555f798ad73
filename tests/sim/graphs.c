// Captured graphs. A node is 1 + the index of its operation. A replay runs one at a time, in the
// order of their capture, or with SIM_LATEST_FIRST=1 always the latest whose dependencies allow it.
#include <stdlib.h>
#include <string.h>

#include "streams.h"

struct object {
    void *argument, (*destroy)(void *);
    struct object *next;
};

struct node {
    struct op op;
    struct ends after;
    bool visited;
};

void sim_ends_add(struct ends *to, void *const *nodes, size_t count) {
    for (; count > 0; count--, nodes++) {
        size_t i = 0;
        while (i < to->count && to->nodes[i] != *nodes) i++;
        if (i == MAX_ENDS) abort();
        if (i == to->count) to->nodes[to->count++] = *nodes;
    }
}

int sim_graph_extend(struct graph *g, struct op op, struct ends *ends) {
    g->nodes = realloc(g->nodes, (g->count + 1) * sizeof *g->nodes);
    g->nodes[g->count++] = (struct node){op, *ends, false};
    return SET(ends, ((struct ends){1, {(void *)g->count}}));
}

// As in the drivers, a node may be named only once.
static bool are_nodes(struct graph *g, void *const *nodes, size_t count, struct ends *out) {
    sim_ends_add(out, nodes, count);
    for (size_t i = 0; i < count; i++)
        if ((size_t)nodes[i] - 1 >= g->count) return false;
    return out->count == count;
}

void *sim_capture_of(void *stream, unsigned long long *id) {
    struct graph *g = sim_stream_gpu(stream) < 0 ? NULL : ((struct stream *)stream)->capture;
    if (g && id) *id = g->id;
    return g;
}

size_t sim_capture_ends(void *stream, void *nodes) {
    struct ends *ends = &((struct stream *)stream)->ends;
    return *(void **)nodes = ends->nodes, ends->count;
}

int sim_capture_depend(void *stream, void *nodes, size_t count) {
    struct graph *g = sim_capture_of(stream, NULL);
    struct ends ends = {0};
    return g && are_nodes(g, nodes, count, &ends) ? SET(&((struct stream *)stream)->ends, ends) : SIM_INVALID;
}

int sim_capture_begin(int gpu, void *stream) {
    static unsigned long long captures;
    struct stream *s = stream;
    if (!s || sim_stream_check(gpu, s) || s->capture) return SIM_INVALID;
    s->capture = calloc(1, sizeof *s->capture), s->ends.count = 0, s->parent = NULL;
    s->capture->id = ++captures, s->capture->holders = 1, s->capture->origin = s;
    return SIM_OK;
}

int sim_capture_join(struct stream *s, const struct mark *event) {
    struct graph *g = event->graph;
    if (!s || !g || !g->id || (s->capture && s->capture != g)) return SIM_INVALID;
    if (!s->capture) s->capture = g, s->ends.count = 0, s->parent = event->stream;
    for (struct stream *above = event->stream; above && s != g->origin; above = above->parent) g->cyclic |= above == s;
    return sim_ends_add(&s->ends, event->ends.nodes, event->ends.count), SIM_OK;
}

bool sim_capture_is_cyclic(void *stream) { return sim_capture_of(stream, NULL) && ((struct stream *)stream)->capture->cyclic; }

bool sim_capture_spoil(void *stream) {
    struct graph *g = sim_capture_of(stream, NULL);
    return g && (g->spoilt = true);
}

static size_t count_ancestors(struct graph *g, struct ends ends) {
    size_t count = 0;
    for (size_t i = 0; i < ends.count; i++) {
        struct node *n = &g->nodes[(size_t)ends.nodes[i] - 1];
        if (!n->visited) n->visited = true, count += 1 + count_ancestors(g, n->after);
    }
    return count;
}

int sim_capture_end(void *stream, void **graph) {
    struct graph *g = *graph = sim_capture_of(stream, NULL);
    if (!g || g->origin != stream) return SIM_INVALID;
    sim_streams_leave(g);
    g->id = 0;
    return g->spoilt ? SIM_CAPTURE_SPOILT : count_ancestors(g, g->origin->ends) < g->count ? SIM_CAPTURE_UNJOINED : SIM_OK;
}

int sim_graph_add(void *graph, void *event, bool records, const void *after, size_t count, void *node) {
    struct ends ends = {0};
    if (!are_nodes(graph, after, count, &ends)) return SIM_INVALID;
    sim_graph_extend(graph, (struct op){.kind = records ? RECORD_NODE : WAIT_NODE, .to = event}, &ends);
    return SET((void **)node, ends.nodes[0]);
}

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

static struct node *next_node(struct graph *g, bool latest) {
    struct node *next = NULL;
    for (struct node *n = g->nodes; n < g->nodes + g->count && (latest || !next); n++) {
        bool ready = !n->visited;
        for (size_t i = 0; i < n->after.count; i++) ready &= g->nodes[(size_t)n->after.nodes[i] - 1].visited;
        if (ready) next = n;
    }
    return next;
}

int sim_graph_launch(int gpu, void *graph, void *stream) {
    struct graph *g = graph;
    int result = SIM_OK;
    for (size_t i = 0; i < g->count; i++) g->nodes[i].visited = false;
    for (struct node *n; !result && (n = next_node(g, getenv("SIM_LATEST_FIRST"))); n->visited = true) {
        struct op *op = &n->op;
        result = op->kind == RECORD_NODE ? sim_event_record(gpu, op->to, stream)
                 : op->kind == WAIT_NODE ? sim_event_wait(gpu, op->to, stream)
                 : op->kind == CALL      ? sim_call(gpu, stream, op->run, op->from, op->size)
                                         : sim_stream_extend(gpu, stream, op, NULL);
    }
    return result;
}
