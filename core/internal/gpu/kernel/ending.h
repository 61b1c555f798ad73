// The end of a launch.

INLINE int is_last_block(struct state *state) {
    if (BLOCKS == 1) return 1;
    DEVICE_FENCE();
    if (FETCH_ADD(&state->blocks_done, (u64)1) != BLOCKS - 1) return 0;
    DEVICE_FENCE();
    return 1;
}

// Moves the bytes that packing has saved a transfer to its FIFO's count.
INLINE void count_saved(struct transfer x, u64 *word) {
    u64 saved = peek(word), *total = sends(x.way) ? &header_of(x.fifo)->producer_saved : &header_of(x.fifo)->consumer_saved;
    if (saved) poke(word, 0), poke(total, peek(total) + saved);
}

// Waits until the proxy has seen so many chunks of a transfer's FIFO arrive, so that the rank may exit.
INLINE void await_delivery(const struct launch *l, const struct wiring *w, struct status *status, struct transfer x, u64 chunks) {
    for (u32 spins = 1; chunks && peek(&header_of(header_at(x.fifo, slots_of(l, w, x.flags), chunks - 1))->freed) < chunks; spins++) {
        PAUSE();
        if (spins % 32 == 0 && (is_cut(x.fifo, x.way) || is_aborted(status, (struct state *)AT(w->state, sizeof(struct state))))) break;
    }
}

INLINE int goes_by_proxy(struct transfer x) { return x.fifo && sends(x.way) && x.via == PROXIED; }

// Moves each FIFO's count on by the launch's chunks.
INLINE void count_chunks(const struct launch *l, const struct wiring *w, struct state *state) {
    const struct ring *p = &l->ring;
    u64 pieces = (u64)p->rounds * p->width;
    for (u32 i = 0; i < l->count; i++) {
        struct transfer x = l->transfers[i];
        u64 chunks = i == TO_NEXT ? notices_out(p) + pieces * p->gives : notices_in(p) + pieces * p->takes;
        if (!p->rounds) {
            u64 claimed = peek(&state->claimed[i]);
            chunks = (u32)claimed;
            poke(&state->claimed[i], 0);
            if (x.flags & VARIABLE && x.dst) poke(&span_of(l, x.way | 1)->got, (chunks - 1) * x.piece + (claimed >> LAST_AT) - 1);
        }
        if (x.fifo) (void)FETCH_ADD(chunks_on(w, x.way), chunks); // which, unlike a peek, nothing waits for
        if (x.packing) count_saved(x, &state->saved[i]);
    }
}

// The last block to end readies the state for the next launch. The threads of a brief one have done their own part.
INLINE void conclude(const struct launch *l, const struct wiring *w, struct status *status, struct state *state) {
    u64 aborted = peek(&state->aborted), moved[2 * VIAS];
    UNROLL for (u32 m = 0; m < 2 * VIAS; m++) moved[m] = peek(&state->moved[m]);
    poke(&state->next_item, 0);
    poke(&state->blocks_done, 0);
    poke(&state->ended, 0);
    if (!aborted && !l->brief) count_chunks(l, w, state);
    UNROLL for (u32 m = 0; m < 2 * VIAS; m++) if (!aborted && moved[m]) poke(&status->moved[m], moved[m]);
    SYSTEM_FENCE(); // the proxy must see every freed slot before it rests
    for (u32 i = 0; !l->brief && !aborted && !l->ring.hasty && i < l->count; i++)
        if (goes_by_proxy(l->transfers[i])) await_delivery(l, w, status, l->transfers[i], peek(chunks_on(w, l->transfers[i].way)));
}
