// A launch from its start to its end.

INLINE u64 starts_aborted(const struct wiring *w, struct status *status, struct state *state) {
    u64 control = w->wary ? peek(&status->control) : 0;
    for (; (control & (HOLD | ABORT)) == HOLD; control = peek(&status->control)) PAUSE();
    if (control & ABORT) poke(&state->aborted, 1);
    return peek(&state->aborted);
}

INLINE int is_last_block(struct state *state) {
    if (BLOCKS == 1) return 1;
    DEVICE_FENCE();
    if (FETCH_ADD(&state->blocks_done, (u64)1) != BLOCKS - 1) return 0;
    DEVICE_FENCE();
    return 1;
}

INLINE u32 meter_of(u32 via, u32 way) { return 2 * via + way % 2; }

// Moves the bytes that packing has saved a transfer to its FIFO's count, and returns them.
INLINE u64 count_saved(struct transfer x, u64 *word) {
    u64 saved = peek(word), *total = sends(x.way) ? &header_of(x.fifo)->producer_saved : &header_of(x.fifo)->consumer_saved;
    if (saved) poke(word, 0), poke(total, peek(total) + saved);
    return saved;
}

// The last block to end readies the state for the next launch.
INLINE void conclude(const struct launch *l, const struct wiring *w, struct status *status, struct state *state) {
    const struct ring *p = &l->ring;
    u64 aborted = peek(&state->aborted), pieces = (u64)p->rounds * p->width;
    poke(&state->next_item, 0);
    poke(&state->blocks_done, 0);
    poke(&state->ended, 0);
    for (u32 i = 0; i < l->count && !aborted; i++) {
        struct transfer x = l->transfers[i];
        u64 chunks = i == TO_NEXT ? notices_out(p) + pieces * p->gives : notices_in(p) + pieces * p->takes, bytes = 0;
        if (!p->rounds) {
            u64 claimed = peek(&state->claimed[i]);
            chunks = (u32)claimed, bytes = (chunks - 1) * x.piece + (claimed >> LAST_AT) - 1;
            poke(&state->claimed[i], 0);
        }
        if (!x.fifo) continue;
        if (x.flags & VARIABLE && !sends(x.way)) poke(size_of(l, i), bytes);
        u64 *moved = &state->moved[meter_of(x.via, x.way)], before = peek(chunks_on(w, x.way));
        poke(moved, bytes += peek(moved) - (x.packing ? count_saved(x, &state->saved[i]) : 0));
        poke(chunks_on(w, x.way), before + chunks);
        poke(&status->moved[meter_of(x.via, x.way)], bytes);
    }
    SYSTEM_FENCE(); // the proxy must see every freed slot before it rests
    for (u32 i = 0; i < l->count && !aborted && !p->hasty; i++) {
        struct transfer x = l->transfers[i];
        u64 end = x.fifo && sends(x.way) && x.via == PROXIED ? peek(chunks_on(w, x.way)) : 0;
        for (u32 spins = 1; end && peek(&header_of(header_at(x.fifo, slots_of(l, w, x.flags), end - 1))->freed) < end; spins++) {
            PAUSE();
            if (spins % 32 == 0 && (is_cut(x.fifo, x.way) || peek(&status->control) & ABORT)) break;
        }
    }
    if (l->serial) poke(&status->done, l->serial);
}

// What a block's first thread keeps. In registers it would take room from every thread's copying.
struct ledger {
    struct task task;
    struct place at;
    struct front front;
    u64 aborted, sent, received;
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
    ledger->sent += t.does & GIVE ? t.size : 0, ledger->received += t.does & TAKE ? t.size : 0;
    if (saved) FETCH_ADD(&state->saved[t.to], (u64)saved);
    if (t.length < t.size) FETCH_ADD(&state->saved[t.from], (u64)(t.size - t.length));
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
    struct state *state = (struct state *)AT(w.state, sizeof(struct state));
    struct status *status = (struct status *)AT(w.status, sizeof(struct status));
    // Field by field, because a block copy out of l puts all of that on every thread's stack.
    const struct element *e = &l.reduction.element;
    struct reduction reduction = {l.reduction.scale, l.reduction.scale_at, 0, l.reduction.ranks,
                                  {e->kind, e->bits, e->mantissa, e->bias, e->largest, e->infinity, e->overflow, e->nan}};
    if (THREAD == 0) {
        struct place at = {0, 0, 0};
        ledger.front.open = ledger.front.next = ledger.front.chunks = ledger.front.turn = 0;
        if (l.ring.rounds) at.taken = peek(chunks_on(&w, l.transfers[FROM_PREV].way)), at.given = peek(chunks_on(&w, l.transfers[TO_NEXT].way)), at.owed = peek(&state->owed);
        ledger.at = at, ledger.sent = ledger.received = 0, ledger.aborted = starts_aborted(&w, status, state);
    }
    for (u32 turn = 0;;) {
        if (THREAD == 0) ledger.task = ledger.aborted ? task_at(&l, 0, 0, 0, 0) : l.ring.rounds ? next_item(&l, status, state, ledger.at, turn++) : claim(&l, &w, status, state, &ledger.front);
        BARRIER();
        struct task t = ledger.task;
        if (!t.does) break;
        EVERY_THREAD_FENCE();
        u32 saved = 0;
        if (t.size) {
            struct arithmetic m = arithmetic_of(&reduction, t.op, t.does);
            struct places to = places_of(t.in, t.src, t.out, t.dst, t.size);
            if (t.share || t.length < t.size) saved = carry_packed(&tile, &reduction.element, m, &to, t.length, t.share);
            if (saved != DAMAGED) carry(&reduction.element, m, to);
        }
        EVERY_THREAD_FENCE();
        BARRIER();
        if (THREAD == 0) settle(&l, status, state, &ledger, saved);
    }
    if (THREAD != 0) return;
    if (l.ring.rounds) { // an exchange's bytes follow from its claims
        FETCH_ADD(&state->moved[meter_of(l.transfers[TO_NEXT].via, 0)], ledger.sent);
        FETCH_ADD(&state->moved[meter_of(l.transfers[FROM_PREV].via, 1)], ledger.received);
    }
    if (is_last_block(state)) conclude(&l, &w, status, state);
}
