// Short active messages between two workers on one host, through shared memory and without entering Go.
//
// They must stay in order with the messages on the connection beside it. So a message's first cell says how many of those were
// sent before it, and is read only once they have been handed to UCX. Go in turn has the cells before a message read first.
#include <pthread.h>
#include <string.h>

#include "shim.h"

// A progress call enters Go at least this often while it polls shortcuts, for whatever else their links carry.
enum { QUIET_CALLS = 1024 };

// A child that is forked once an interface is open has none of the shared memory, and gets its error from Go's guard.
static bool forked;

static void note_fork(void) { forked = true; }

static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

void hl_watch_forks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
}

#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)

// Both sides have room for whole vectors. A memcpy of a size with a known bound becomes a string instruction, which is slow to start.
static inline void copy_cell(char *to, const char *from, size_t left) {
    for (size_t at = 0; at < left && at < HL_UCT_CELL_BYTES; at += 16) {
        memcpy(to + at, from + at, 16);
        __asm__ volatile("");
    }
}

static inline uint64_t cells_for(size_t size) { return size ? (size - 1) / HL_UCT_CELL_BYTES + 1 : 1; }

static inline struct hl_uct_cell *cell_at(struct hl_uct_queue *q, uint64_t n) { return &q->cells[n % HL_UCT_CELLS]; }

ucs_status_t hl_send_short(struct endpoint *e, uint8_t id, const char *bytes, size_t size) {
    struct hl_uct_shortcut *s = e->state.shortcut;
    if (!s || size > SHORT_MESSAGE || forked || !LOAD(s->out->open)) return UCS_ERR_NO_RESOURCE;
    uint64_t first = s->produced, end = first + cells_for(size);
    if (end - s->freed > HL_UCT_CELLS && end - (s->freed = LOAD(s->out->consumed)) > HL_UCT_CELLS) return UCS_ERR_NO_RESOURCE;
    for (uint64_t n = end; n-- > first;) { // the first last, since the receiver polls that
        size_t at = (n - first) * HL_UCT_CELL_BYTES;
        copy_cell(cell_at(s->out, n)->bytes, bytes + at, size - at);
        if (n > first) cell_at(s->out, n)->number = n + 1; // or one that is 2^32 cells old might pass for a first
    }
    struct hl_uct_cell *cell = cell_at(s->out, first);
    cell->messages = LOAD(s->messages), cell->id = id, cell->size = size, s->produced = end;
    STORE(cell->number, first + 1), STORE(s->sent, s->sent + size);
    e->state.unnumbered = true;
    __atomic_thread_fence(__ATOMIC_SEQ_CST); // the receiver may have stopped looking just now
    return LOAD(s->out->open) ? UCS_OK : TO_GO(HL_UCT_NUDGE, .object = e->go);
}

// Reports whether the next cell has come, and was sent after no more than so many of the connection's messages.
static inline bool is_due(struct hl_uct_shortcut *s, uint64_t messages) {
    struct hl_uct_cell *cell = cell_at(s->in, s->consumed);
    return LOAD(cell->number) == (uint32_t)(s->consumed + 1) && (int32_t)(cell->messages - (uint32_t)messages) <= 0;
}

unsigned hl_read_shortcut(struct interface *i, struct hl_uct_shortcut *s, uint64_t handled) {
    unsigned count = 0;
    for (; count < HL_UCT_CELLS && is_due(s, handled); count++) {
        struct hl_uct_cell *cell = cell_at(s->in, s->consumed);
        size_t id = LOAD(cell->id) % UCT_AM_ID_MAX, size = LOAD(cell->size) % (SHORT_MESSAGE + 1), cells = cells_for(size); // the peer may write anything
        for (size_t n = 0, at = 0; n < cells; n++, at += HL_UCT_CELL_BYTES) copy_cell(i->gathered + at, cell_at(s->in, s->consumed + n)->bytes, size - at);
        STORE(s->consumed, s->consumed + cells), STORE(s->in->consumed, s->consumed), STORE(s->received, s->received + size);
        hl_deliver(i, id, i->gathered, size);
    }
    return count;
}

unsigned hl_poll_shortcuts(struct interface *i) {
    unsigned count = 0;
    for (int n = 0; n < i->port.polled && !forked; n++) count += hl_read_shortcut(i, i->port.shortcuts[n], i->port.shortcuts[n]->handled);
    return count;
}

bool hl_needs_go(struct interface *i) {
    if (forked || __atomic_load_n(&i->port.due, __ATOMIC_SEQ_CST)) return true;
    for (int n = 0; n < i->port.polled; n++) {
        struct hl_uct_shortcut *s = i->port.shortcuts[n];
        if (LOAD(s->in->messages) != s->handled || LOAD(s->in->accesses) != s->accesses) return true;
    }
    return i->port.polled > 0 && ++i->quiet_calls % QUIET_CALLS == 0;
}
