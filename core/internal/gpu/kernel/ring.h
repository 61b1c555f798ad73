// The kernel for a ring algorithm. One thread of each block does all the ordering.

INLINE struct item item_of(const struct ring *p, u32 i, u64 taken, u64 given) {
    u32 round = i / p->width, step = 0, piece = i % p->width;
    if (p->steps > 1 && i >= p->width) {
        u32 lap = p->steps * p->width, middle = (p->steps - 2) * p->width, q = (i - p->width) % lap;
        round = (i - p->width) / lap;
        if (q < middle || round == p->rounds - 1)
            step = 1 + q / p->width, piece = q % p->width;
        else if ((q - middle) % 2 == 0)
            step = p->steps - 1, piece = (q - middle) / 2;
        else
            round++, piece = (q - middle) / 2;
    }
    struct item it = {0, 0, 0, 0, 0};
    // No indexing by phase, which would move the whole launch to local memory.
    for (u32 phase = 0, from = 0; phase < PHASES; from = p->until[phase++])
        it.does |= p->does[phase] * (step >= from && step < p->until[phase]);
    u64 segment = (p->first + p->segments - step % p->segments) % p->segments;
    it.offset = segment * p->segment + (round * p->width + piece) * p->piece;
    u64 end = it.offset + p->piece;
    if (end > (segment + 1) * p->segment) end = (segment + 1) * p->segment;
    if (end > p->total) end = p->total;
    it.size = end > it.offset ? (u32)(end - it.offset) : 0;
    it.taken = taken + ((round * p->takes + step - (p->steps - p->takes)) * p->width + piece);
    it.given = given + ((round * p->gives + step) * p->width + piece);
    return it;
}

INLINE struct slot_header *header_of(const struct wiring *w, u64 fifo, u64 chunk) {
    return (struct slot_header *)AT(fifo + chunk % w->slots * sizeof(struct slot_header), sizeof(struct slot_header));
}

// Where two words cannot be read as one, the second is given as 0.
#ifndef peek_pair
INLINE vec peek_pair(u64 *p) {
    vec v = {peek(p), 0};
    return v;
}
#endif

// Waits until *flag exceeds n, and leaves it and the next word in *seen, which may already have them. If the
// side that would raise it is cut off, it sets *starved and waits for the abort; with no such word it gives up.
INLINE int wait_above(struct status *status, u64 *flag, vec *seen, u64 n, u64 cut, u64 *starved) {
    for (u32 spins = 1; seen->lo <= n; spins++, *seen = peek_pair(flag)) {
        PAUSE();
        if (spins % 32) continue;
        u64 control = peek(&status->control);
        if (control & ABORT) return 0;
        if (control & cut && peek(flag) <= n) {
            if (!starved) return 0;
            poke(starved, 1);
        }
    }
    return 1;
}

// Each read of a header crosses the bus, so both start before either is looked at.
INLINE int acquire(u64 signature, const struct wiring *w, struct status *status, struct item it) {
    int reuses = it.does & GIVE && it.given >= w->slots;
    struct slot_header *out = reuses ? header_of(w, w->out, it.given) : 0, *in = it.does & TAKE ? header_of(w, w->in, it.taken) : 0;
    vec freed = {0, 0}, filled = {0, 0};
    if (reuses) freed = peek_pair(&out->freed);
    if (it.does & TAKE) filled = peek_pair(&in->filled);
    if (reuses && !wait_above(status, &out->freed, &freed, it.given - w->slots, NEXT_CUT, &status->starved_by_next)) return 0;
    if (!(it.does & TAKE)) return 1;
    if (!wait_above(status, &in->filled, &filled, it.taken, PREV_CUT, &status->starved_by_prev)) return 0;
    u64 theirs = filled.hi == signature ? filled.hi : peek(&in->tag);
    if (agrees(signature, theirs)) return 1;
    poke(&status->ours, signature);
    poke(&status->theirs, theirs);
    SYSTEM_FENCE();
    poke(&status->mismatch, 1);
    while (!(peek(&status->control) & ABORT)) PAUSE();
    return 0;
}

INLINE void release(u64 signature, const struct wiring *w, struct item it) {
    if (it.does & GIVE) {
        struct slot_header *header = header_of(w, w->out, it.given);
        poke(&header->length, it.size);
        poke(&header->tag, signature);
        SYSTEM_FENCE();
        poke(&header->filled, it.given + 1);
    }
    if (it.does & TAKE) poke(&header_of(w, w->in, it.taken)->freed, it.taken + 1);
}

OUTLINE int pass_notice(u64 signature, struct wiring w, struct status *status, u32 does, u64 chunk) {
    struct item it = {does, 0, 0, chunk, chunk};
    if (!acquire(signature, &w, status, it)) return 0;
    release(signature, &w, it);
    return 1;
}

// Deals with the launch's notices, and with those that earlier launches owe. See Ring.Notices.
INLINE int open_ring(const struct ring *p, const struct wiring *w, struct status *status, struct state *state, u64 taken, u64 given, u64 owed) {
    if (p->notices & GIVE_NOTICE && !pass_notice(p->signature, *w, status, GIVE, given)) return 0;
    u64 most = !(p->notices & OWE_NOTICE) ? 0 : w->slots / 2 < MAX_OWED ? w->slots / 2 : MAX_OWED;
    for (; owed && (owed >= most || peek(&header_of(w, w->in, taken - owed)->filled) > taken - owed); owed--)
        if (!pass_notice(peek(&status->owed[(taken - owed) % MAX_OWED].signature), *w, status, TAKE, taken - owed)) return 0;
    if (p->notices & OWE_NOTICE) {
        SYSTEM_FENCE();
        poke(&status->owed[taken % MAX_OWED].signature, p->signature);
        SYSTEM_FENCE();
        poke(&status->owed[taken % MAX_OWED].chunk, taken + 1);
        owed++;
    }
    poke(&state->owed, owed);
    return !(p->notices & TAKE_NOTICE) || pass_notice(p->signature, *w, status, TAKE, taken);
}

INLINE u32 notices_in(const struct ring *p) { return (p->notices & (TAKE_NOTICE | OWE_NOTICE)) != 0; }
INLINE u32 notices_out(const struct ring *p) { return p->notices & GIVE_NOTICE; }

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

// The last block to end readies the state for the next launch.
INLINE void conclude(const struct ring *p, const struct wiring *w, struct status *status, struct state *state) {
    u64 pieces = (u64)p->rounds * p->width, taken = peek(&state->taken), given = peek(&state->given);
    u64 sent = peek(&state->sent), received = peek(&state->received), aborted = peek(&state->aborted);
    poke(&state->taken, taken + notices_in(p) + pieces * p->takes);
    poke(&state->given, given += notices_out(p) + pieces * p->gives);
    poke(&state->next_item, 0);
    poke(&state->blocks_done, 0);
    poke(&status->sent, sent);
    poke(&status->received, received);
    SYSTEM_FENCE(); // the proxy must see every freed slot before it rests
    vec freed = {0, 0};
    if (w->flush && !p->hasty && given && !aborted) wait_above(status, &header_of(w, w->out, given - 1)->freed, &freed, given - 1, NEXT_CUT, 0);
    if (p->serial) poke(&status->done, p->serial);
}

// Blocks take items in order, so the launch ends however few of them the GPU runs at once.
KERNEL void hetlink_ring(struct ring p, struct wiring w) {
    SHARED struct item shared_item;
    struct state *state = (struct state *)AT(w.state, sizeof(struct state));
    struct status *status = (struct status *)AT(w.status, sizeof(struct status));
    u64 taken = 0, given = 0, owed = 0, aborted = 0, sent = 0, received = 0;
    if (THREAD == 0) taken = peek(&state->taken), given = peek(&state->given), owed = peek(&state->owed), aborted = starts_aborted(&w, status, state);
    for (u64 turn = 0;; turn++) {
        if (THREAD == 0) {
            u64 i = BLOCKS == 1 ? turn : FETCH_ADD(&state->next_item, (u64)1);
            struct item next = {0, 0, 0, 0, 0};
            if (i == 0 && p.signature && (p.notices || owed) && !aborted && !open_ring(&p, &w, status, state, taken, given, owed))
                poke(&state->aborted, aborted = 1);
            if (i < p.items && !aborted) {
                next = item_of(&p, (u32)i, taken + notices_in(&p), given + notices_out(&p));
                if (!acquire(p.signature, &w, status, next)) next.does = 0, poke(&state->aborted, 1);
            }
            shared_item = next;
        }
        BARRIER();
        struct item it = shared_item;
        if (!it.does) break;
        EVERY_THREAD_FENCE();
        move(&p, &w, it);
        EVERY_THREAD_FENCE();
        BARRIER();
        if (THREAD == 0) {
            release(p.signature, &w, it);
            sent += it.does & GIVE ? it.size : 0;
            received += it.does & TAKE ? it.size : 0;
        }
    }
    if (THREAD != 0) return;
    FETCH_ADD(&state->sent, sent);
    FETCH_ADD(&state->received, received);
    if (is_last_block(state)) conclude(&p, &w, status, state);
}
