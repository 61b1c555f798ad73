// What streams.c and graphs.c share.
#ifndef SIM_STREAMS_H
#define SIM_STREAMS_H

#include "gpu.h"

enum { MAX_ENDS = 8 };

// The nodes that a stream's next one will depend on.
struct ends {
    size_t count;
    void *nodes[MAX_ENDS];
};

// The point at which a queue has done so many operations.
struct point {
    struct queue *queue;
    uint64_t count;
};

// An event.
struct mark {
    struct point at;
    struct stream *stream; // that it was last recorded on
    struct graph *graph;   // if that was in a capture
    struct ends ends;
};

struct op {
    enum { COPY, FILL, CALL, WAIT, HANG, WRITE_WORD, AWAIT_WORD, HOST_CALL, RECORD_NODE, WAIT_NODE } kind;
    void *to, *from; // from is also a call's argument, and to a node's event
    void (*run)(void *);
    size_t size;
    uint64_t value;
    struct point awaited;
};

struct stream {
    void *self, *no_owners; // as in a std::shared_ptr, so that the simulated SYCL can take it for a queue
    struct queue *queue;
    struct graph *capture;
    struct stream *parent; // which drew it into that
    struct ends ends;
    int gpu;
    bool open, apart;
};

struct graph {
    struct node *nodes;
    size_t count;
    int holders;
    unsigned long long id;
    struct stream *origin;
    struct object *objects;
    bool cyclic, spoilt;
};

#pragma GCC visibility push(hidden)
int sim_stream_extend(int gpu, void *stream, const struct op *op, struct mark *end); // adds the operation, or gives the end
void sim_streams_leave(struct graph *capture);
void sim_ends_add(struct ends *to, void *const *nodes, size_t count);
int sim_graph_extend(struct graph *g, struct op op, struct ends *ends);
int sim_capture_join(struct stream *s, const struct mark *event);
#pragma GCC visibility pop

#endif
