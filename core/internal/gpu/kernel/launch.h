// A launch from its start to its end.

INLINE u64 starts_aborted(const struct wiring *w, struct status *status, struct state *state) {
    u64 control = w->wary ? peek(&status->control) : 0;
    for (; (control & (HOLD | ABORT)) == HOLD; control = peek(&status->control)) PAUSE();
    if (control & ABORT) poke(&state->aborted, 1);
    return peek(&state->aborted);
}

// What a block's first thread keeps. In registers it would take room from every thread's copying.
struct ledger {
    struct task task;
    struct place at;
    struct front front;
    struct reduction reduction;
    u64 aborted;
};

// Ends a task whose bytes all threads have moved. A damaged chunk is never passed on.
INLINE void settle(const struct launch *l, struct status *status, struct state *state, struct ledger *ledger, u32 saved) {
    struct task t = ledger->task;
    if (saved == DAMAGED) {
        poke(&status->damaged, l->transfers[t.from].way + 1);
        await_abort(status);
        poke(&state->aborted, ledger->aborted = 1);
        return;
    }
    release(t, saved);
    if (t.does & AWAITED) {
        DEVICE_FENCE();
        FETCH_ADD(&state->ended, (u64)1);
    }
    meter(l, state, t, saved);
    if (saved) FETCH_ADD(&state->saved[t.to], (u64)saved);
    if (t.length < t.size) FETCH_ADD(&state->saved[t.from], (u64)(t.size - t.length));
}

// The block moves one chunk after another.
INLINE void run_tasks(const struct launch *l, const struct wiring *w, struct status *status, struct state *state, struct ledger *ledger, struct tile *tile) {
    for (u32 turn = 0, is_spare = 0;;) {
        if (THREAD == 0) ledger->task = ledger->aborted || is_spare ? task_at(l, 0, 0, 0, 0) : l->ring.rounds ? next_item(l, status, state, ledger->at, turn++) : claim(l, w, status, state, &ledger->front);
        BARRIER();
        struct task t = ledger->task;
        if (!t.does) return;
        EVERY_THREAD_FENCE();
        u32 saved = 0;
        if (t.size) {
            const struct element *e = &ledger->reduction.element;
            struct arithmetic m = arithmetic_of(&ledger->reduction, t.op, t.does);
            struct places to = places_of(t.in, t.src, t.out, t.dst, t.size);
            if (t.share || t.length < t.size) saved = carry_packed(tile, e, m, &to, t.length, t.share);
            if (saved != DAMAGED) carry(e, m, to, 16 * THREAD, t.does & CROSSES_BUS, l->ring.lean);
        }
        EVERY_THREAD_FENCE();
        BARRIER();
        if (THREAD == 0) settle(l, status, state, ledger, saved);
        is_spare = l->ring.lean && BLOCK >= l->ring.lean && t.does & GIVE && !saved;
    }
}

#if defined(__OPENCL_C_VERSION__)
// Intel's compiler gives every thread a copy of an argument that is indexed at run time, even by a loop
// that it is told to unroll. So the block shares one copy, made without a loop: 16 words at a time, and then the rest.
enum { LAUNCH_WORDS = sizeof(struct launch) / sizeof(u64), WHOLE_PARTS = LAUNCH_WORDS / 16, REST = 16 * WHOLE_PARTS };
_Static_assert(WHOLE_PARTS <= 16, "the copy is too short");
#define COPY(i)                                                                   \
    if (i < WHOLE_PARTS) vstore16(vload16(i, argument.word), i, (SHARED u64 *)&l); \
    if (REST + i < LAUNCH_WORDS) ((SHARED u64 *)&l)[REST + i] = argument.word[REST + i];
#define COPY_FOUR(i) COPY(i) COPY(i + 1) COPY(i + 2) COPY(i + 3)

struct launch_words {
    u64 word[LAUNCH_WORDS];
};

KERNEL void hetlink_kernel(struct launch_words argument, struct wiring w) {
    SHARED struct launch l;
    if (THREAD == 0) { COPY_FOUR(0) COPY_FOUR(4) COPY_FOUR(8) COPY_FOUR(12) }
    barrier(CLK_LOCAL_MEM_FENCE);
#else
KERNEL void hetlink_kernel(struct launch l, struct wiring w) {
#endif
    SHARED struct ledger ledger;
    SHARED struct tile tile;
    SHARED struct errands errands;
    struct state *state = (struct state *)AT(w.state, sizeof(struct state));
    struct status *status = (struct status *)AT(w.status, sizeof(struct status));
    if (THREAD == 0) {
        // Field by field, because a block copy out of l puts all of that on every thread's stack.
        const struct element *e = &l.reduction.element;
        struct reduction reduction = {l.reduction.scale, l.reduction.scale_at, 0, l.reduction.ranks,
                                      {e->kind, e->bits, e->mantissa, e->bias, e->largest, e->infinity, e->overflow, e->nan}};
        ledger.reduction = reduction;
        if (BLOCK == 0) poke(&status->mark, RUNNING);
        struct place at = {0, 0, 0};
        ledger.front.open = ledger.front.next = ledger.front.chunks = ledger.front.turn = 0;
        if (l.ring.rounds) at.taken = peek(chunks_on(&w, l.transfers[FROM_PREV].way)), at.given = peek(chunks_on(&w, l.transfers[TO_NEXT].way)), at.owed = peek(&state->owed);
        ledger.at = at, ledger.aborted = starts_aborted(&w, status, state);
    }
    if (l.brief)
        run_errands(&l, &w, status, state, &errands, &ledger.reduction, &ledger.aborted);
    else
        run_tasks(&l, &w, status, state, &ledger, &tile);
    int is_last = THREAD == 0 && is_last_block(state);
    if (is_last) conclude(&l, &w, status, state);
    if (l.brief && !ledger.aborted) await_deliveries(&l, &w, status, &errands);
    BARRIER();
    if (is_last) poke(&status->mark, l.leaves);
    if (is_last && l.serial) poke(&status->done, l.serial);
}
