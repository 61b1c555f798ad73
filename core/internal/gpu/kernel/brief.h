// An exchange whose transfers are one short chunk each. It spends its time waiting for the bus, so its one
// block gives each transfer a thread, and those wait together. In each turn the block moves all that are due.

struct errand {
    struct task task;
    u32 opens, goes; // bits for the transfers that must have moved before its phase, and before itself
    u32 looks, has_slot;
};

struct errands {
    struct errand of[MAX_TRANSFERS];
    union {
        u8 of[MAX_TRANSFERS];
        u32 fours[MAX_TRANSFERS / 4];
    } is_due;
    volatile u32 hurried; // one more than the last turn in which a thread wanted the others to stop looking
};

// Returns a thread's first transfer. Neighbours go to different warps, and the first thread, which has other work, comes last.
INLINE u32 first_errand(void) {
    u32 thread = THREAD;
    return THREADS - 1 - (THREADS % 32 ? thread : thread % 32 * (THREADS / 32) + thread / 32);
}

#define EACH_ERRAND(i, l) for (u32 i = first_errand(); i < (l)->count; i += THREADS)

INLINE void begin_errand(const struct launch *l, const struct wiring *w, u32 i, struct errand *e) {
    struct transfer x = l->transfers[i];
    u64 before = x.fifo ? peek(chunks_on(w, x.way)) : 0;
    u32 first = i;
    while (first && !(l->transfers[first].flags & WAITS)) first--;
    e->opens = ((1u << first) - 1) & ~ring_bits(l), e->goes = e->opens | (x.flags & FOLLOWS ? 1u << (i - 1) : 0);
    e->looks = sends(x.way), e->has_slot = !x.fifo;
    e->task = task_of(l, w, x, before + x.first, 0, (u32)size_in(x));
    e->task.from = e->task.to = i, e->task.does |= crossing(&x);
}

// A thread looks so often in a turn, unless it is hurried.
enum { LOOKS = 8 };

// This reports false after an abort.
INLINE int look_for_slot(const struct launch *l, const struct wiring *w, struct status *status, struct state *state, struct errands *all, u32 i, u32 turn) {
    struct transfer x = l->transfers[i];
    struct task *t = &all->of[i].task;
    struct slot_header *header = header_of(t->in_header | t->out_header);
    u64 chunk = t->taken | t->given, tag = 0;
    for (u32 spins = LOOKS * turn + 1; !has_slot(l, w, status, x, header, chunk, spins, &tag); spins++) {
        PAUSE();
        if (spins % LOOKS == 0 || all->hurried == turn + 1) return 1;
    }
    ACQUIRE_FENCE();
    all->of[i].has_slot = 1;
    return sends(x.way) || is_same_call(status, state, x.way, t->signature, header, tag);
}

// Sends look for their slots from the start. A receive leaves the first turn of its phase to them, since a look holds up
// the whole block. Left has a bit for each transfer that has yet to move. This reports false after an abort.
INLINE int try_errand(const struct launch *l, const struct wiring *w, struct status *status, struct state *state, struct errands *all, u32 i, u32 left, u32 turn) {
    struct errand *e = &all->of[i];
    all->is_due.of[i] = 0;
    if (!(left >> i & 1)) return 1;
    if (!e->has_slot && e->looks && !look_for_slot(l, w, status, state, all, i, turn)) return 0;
    if (e->has_slot && !(left & e->goes)) all->is_due.of[i] = 1, all->hurried = turn + 1;
    if (!e->looks && !(left & e->opens)) e->looks = 1, all->hurried = turn + 1;
    return 1;
}

INLINE u32 errands_due(struct errands *all, u32 count, u32 left) {
    u32 due = 0;
    for (u32 i = 0; i < count; i += 4) due |= ((all->is_due.fours[i / 4] & 0x01010101) * 0x10204080 >> 28) << i;
    return due & left;
}

// Each starts at a thread of its own, so that short ones cross the bus in different warps.
INLINE void carry_errands(struct errands *all, const struct reduction *r, u32 due) {
    for (; due; due &= due - 1) {
        u32 i = (u32)__builtin_ctz(due), at = 16 * ((THREAD + 96 * i) % THREADS);
        struct task *t = &all->of[i].task;
        if (at < t->size) carry(&r->element, arithmetic_of(r, t->op, t->does), places_of(t->in, t->src, t->out, t->dst, t->size), at, t->does & CROSSES_BUS, 0);
    }
}

INLINE void end_errand(const struct launch *l, const struct wiring *w, struct state *state, struct task t) {
    release(t, 0);
    meter(l, state, t, 0);
    if (t.does & (GIVE | TAKE)) (void)FETCH_ADD(chunks_on(w, l->transfers[t.to].way), (u64)1);
}

INLINE void run_errands(const struct launch *l, const struct wiring *w, struct status *status, struct state *state, struct errands *all, const struct reduction *r, u64 *aborted) {
    EACH_ERRAND(i, l) begin_errand(l, w, i, &all->of[i]);
    if (THREAD == 0 && !*aborted && !pay_notices(l, w, status, state)) *aborted = 1;
    for (u32 turn = 0, left = ~0u >> (MAX_TRANSFERS - l->count); left; turn++) {
        EACH_ERRAND(i, l) if (!try_errand(l, w, status, state, all, i, left, turn)) *aborted = 1;
        if (THREAD == 0 && turn % 16 == 15 && peek(&status->control) & ABORT) *aborted = 1;
        BARRIER();
        if (*aborted) break;
        u32 due = errands_due(all, l->count, left);
        if (due) {
            EVERY_THREAD_FENCE();
            carry_errands(all, r, due);
            EVERY_THREAD_FENCE();
        }
        BARRIER();
        EACH_ERRAND(i, l) if (due >> i & 1) end_errand(l, w, state, all->of[i].task);
        left &= ~due;
    }
    if (THREAD == 0 && *aborted) poke(&state->aborted, 1);
    EVERY_THREAD_FENCE(); // the first thread concludes for all
    BARRIER();
    ACQUIRE_FENCE();
}

INLINE void await_deliveries(const struct launch *l, const struct wiring *w, struct status *status, struct errands *all) {
    EACH_ERRAND(i, l) if (goes_by_proxy(l->transfers[i])) await_delivery(l, w, status, l->transfers[i], all->of[i].task.given + 1);
}
