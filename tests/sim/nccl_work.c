#include <string.h>
#include <unistd.h>

#include "nccl.h"

// As in NCCL, an abort only ends the waiting. The work goes on with whatever is there.
static void meet(struct comm *c) {
    unsigned long long arrivals = ++c->shared->posts[c->rank].arrivals;
    for (int rank = 0; rank < c->ranks; rank++)
        while (c->shared->posts[rank].arrivals < arrivals && !c->aborted) usleep(30);
}

static void run_piece(struct comm *c, const struct task *t, uint64_t at, size_t size) {
    struct post *posts = c->shared->posts, *own = &posts[c->rank];
    uint64_t scalar = t->scalar.bits;
    if (t->scalar.at) memcpy(&scalar, c->gpu->bytes(t->scalar.at, 1), SIZES[t->type]);
    own->signature = t->size << 24 | t->verb << 20 | t->type << 16 | t->op << 8 | t->peer;
    if (t->verb == REDUCE)
        c->gpu->reduce(t->type, t->op, scalar, true, own->bytes, c->gpu->bytes(t->from + at, size), size);
    else if (t->peer == c->rank)
        memcpy(own->bytes, c->gpu->bytes(t->from + at, size), size);
    meet(c);
    for (int rank = 0; rank < c->ranks; rank++)
        while (posts[rank].signature != own->signature && !c->aborted) usleep(1000);
    if (t->verb == BROADCAST) memcpy(c->gpu->bytes(t->to + at, size), posts[t->peer].bytes, size);
    for (int rank = 0; t->verb == REDUCE && t->peer == c->rank && rank < c->ranks; rank++)
        c->gpu->reduce(t->type, t->op % BUILT_IN_OPS, 0, rank == 0, c->gpu->bytes(t->to + at, size), posts[rank].bytes, size);
    c->bytes += size;
    meet(c);
}

// Moves a transfer's next piece, unless an earlier one has its mailbox.
static bool advance(struct comm *c, struct task *first, struct task *t) {
    for (struct task *earlier = first; earlier < t; earlier++)
        if (earlier->size && earlier->verb == t->verb && earlier->peer == t->peer) return false;
    struct mailbox *box = t->verb == SEND ? &c->shared->mailboxes[c->rank][t->peer] : &c->shared->mailboxes[t->peer][c->rank];
    size_t size = t->size < PIECE ? t->size : PIECE;
    if (box->size != (t->verb == SEND ? 0 : size)) return false;
    if (c->aborted && t->verb == SEND) // NCCL then moves nothing, and still says that it has
        box->size = size;
    else if (t->verb == SEND)
        memcpy(box->bytes, c->gpu->bytes(t->from, size), size), box->size = size;
    else
        memcpy(c->gpu->bytes(t->to, size), box->bytes, size), box->size = 0;
    t->from += size, t->to += size, t->size -= size, c->bytes += size;
    return true;
}

void sim_run_group(void *group) {
    struct group *g = group;
    struct comm *c = g->comm;
    for (struct task *t = g->tasks; t < g->tasks + g->count; t++)
        for (uint64_t at = 0; t->verb <= BROADCAST && at < t->size; at += PIECE)
            run_piece(c, t, at, t->size - at < PIECE ? t->size - at : PIECE);
    // NCCL's send ends at once after an abort, and leaves its chunks for the receiver. One mailbox needs a while for that.
    for (int left = true, patience = 800; left && patience;) {
        bool moved = false;
        left = false;
        for (struct task *t = g->tasks; t < g->tasks + g->count; t++)
            if (t->size && (t->verb == SEND || (t->verb == RECEIVE && !c->aborted))) moved |= advance(c, g->tasks, t), left = true;
        if (left && !moved) usleep(c->aborted ? (patience--, 1000) : 30);
    }
}
