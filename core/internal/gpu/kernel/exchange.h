// The kernel for an exchange. Any block takes any chunk that is ready, so no transfer
// waits for another, however few blocks the GPU runs at once.

// A chunk of a transfer. The wiring has the transfer's FIFO as both of its own.
struct task {
    struct wiring fifo;
    struct item it;
    u64 src, dst, signature, op;
};

INLINE u64 *chunks_on(const struct wiring *w, u32 way) { return (u64 *)AT(w->state + sizeof(struct state) + 8 * (u64)way, 8); }

INLINE struct wiring fifo_of(const struct exchange *x, struct transfer l) {
    struct wiring fifo = {l.fifo, l.fifo, l.data, l.data, 0, 0, x->slots, x->slot_size, 0, 0};
    return fifo;
}

INLINE int sends(struct transfer l) { return l.way % 2 == 0; }

INLINE int is_notice(struct transfer l) { return !l.src && !l.dst; }

// Reports whether a send has read the bytes of its nth chunk.
INLINE int has_read(const struct exchange *x, const struct wiring *w, struct transfer l, u64 n) {
    struct wiring fifo = fifo_of(x, l);
    u64 chunk = peek(chunks_on(w, l.way)) + l.first + n;
    return peek(&header_of(&fifo, l.fifo, chunk)->filled) > chunk;
}

INLINE int is_cut(const struct wiring *fifo, struct transfer l) {
    struct slot_header *first = header_of(fifo, l.fifo, 0);
    return peek(sends(l) ? &first->producer_cut : &first->consumer_cut) != 0;
}

// Says what the previous rank has put in its other FIFO, while a chunk from it is still missing.
OUTLINE void report_instead(struct status *status, struct slot_header *other, u64 taken, struct slot_header *header, u64 chunk, u64 awaited) {
    if (peek(&other->filled) <= taken) return;
    SYSTEM_FENCE();
    if (peek(&header->filled) > chunk) return;
    poke(&status->awaited, awaited);
    SYSTEM_FENCE();
    poke(&status->instead, peek(&other->tag));
}

// Returns an task that does nothing once every chunk is taken, or after an abort.
INLINE struct task claim(const struct exchange *x, const struct wiring *w, struct status *status, struct state *state, u32 *turn) {
    struct task e = {*w, {0, 0, 0, 0, 0}, 0, 0, 0, 0};
    for (u32 spins = 1, left = !peek(&state->aborted); left; spins++) {
        left = 0;
        for (u32 k = 0; k < x->count; k++) {
            u32 i = *turn = (*turn + 1) % x->count;
            struct transfer l = x->transfers[i];
            u64 n = peek(&state->claimed[i]), offset = n * l.piece, chunk = 0;
            if (offset >= l.size || (n && is_notice(l))) continue;
            left = 1;
            e.signature = x->signature | (x->sized ? transfer_signature(l.size) : 0);
            e.fifo = fifo_of(x, l);
            if (l.fifo) {
                chunk = peek(chunks_on(w, l.way)) + l.first + n;
                int cut = spins % 32 == 0 && is_cut(&e.fifo, l); // first: what came before the cut still counts
                struct slot_header *header = header_of(&e.fifo, l.fifo, chunk);
                if (sends(l) ? chunk >= x->slots && peek(&header->freed) <= chunk - x->slots : peek(&header->filled) <= chunk) {
                    if (cut) poke(&status->starved_way, l.way + 1);
                    if (spins % 1024 == 0 && l.way == x->from_prev && x->sized)
                        report_instead(status, header_of(w, w->in, peek(&state->taken)), peek(&state->taken), header, chunk, e.signature);
                    continue;
                }
                if (l.follows && !has_read(x, w, x->transfers[i - 1], n)) continue;
            }
            if (SWAP_IF(&state->claimed[i], n, n + 1) != n) continue;
            u64 theirs = sends(l) ? e.signature : peek(&header_of(&e.fifo, l.fifo, chunk)->tag);
            if (agrees(e.signature, theirs)) {
                u32 does = (sends(l) ? 0 : TAKE) | (l.src ? LOAD : 0) | (l.dst ? STORE : sends(l) ? GIVE : 0) | (l.finish ? FINISH : 0);
                u64 size = is_notice(l) ? 0 : l.size - offset;
                struct item it = {does, (u32)(size < l.piece ? size : l.piece), offset, chunk, chunk};
                e.it = it, e.src = l.src, e.dst = l.dst, e.op = l.op;
                return e;
            }
            if (FETCH_ADD(&state->blamed, (u64)1) == 0) {
                poke(&status->ours, e.signature);
                poke(&status->theirs, theirs);
                SYSTEM_FENCE();
                poke(&status->mismatched_way, l.way + 1);
            }
            while (!(peek(&status->control) & ABORT)) PAUSE();
            poke(&state->aborted, 1);
            return e;
        }
        if (left && spins % 32 == 0 && peek(&status->control) & ABORT) left = 0, poke(&state->aborted, 1);
        if (left) PAUSE();
    }
    return e;
}

INLINE void conclude_exchange(const struct exchange *x, const struct wiring *w, struct status *status, struct state *state) {
    SYSTEM_FENCE(); // the proxy must see every freed slot before it rests
    for (u32 i = 0; i < x->count; i++) {
        struct transfer l = x->transfers[i];
        poke(&state->claimed[i], 0);
        if (!l.fifo || peek(&state->aborted)) continue;
        u64 end = peek(chunks_on(w, l.way)) + (is_notice(l) ? 1 : (l.size + l.piece - 1) / l.piece);
        u32 meter = 2 * l.via + l.way % 2;
        poke(chunks_on(w, l.way), end);
        poke(&state->exchanged[meter], peek(&state->exchanged[meter]) + (is_notice(l) ? 0 : l.size));
        poke(&status->exchanged[meter], peek(&state->exchanged[meter]));
        struct wiring fifo = fifo_of(x, l);
        while (sends(l) && l.via == PROXIED && peek(&header_of(&fifo, l.fifo, end - 1)->freed) < end && !is_cut(&fifo, l) &&
               !(peek(&status->control) & ABORT))
            PAUSE();
    }
    poke(&state->blocks_done, 0);
    SYSTEM_FENCE();
    if (x->serial) poke(&status->done, x->serial);
}

KERNEL void hetlink_exchange(struct exchange x, struct wiring w) {
    SHARED struct task shared_task;
    struct state *state = (struct state *)AT(w.state, sizeof(struct state));
    struct status *status = (struct status *)AT(w.status, sizeof(struct status));
    // Field by field, because a block copy out of x puts all of that on every thread's stack.
    const struct element *t = &x.reduction.element;
    struct reduction reduction = {x.reduction.scale, x.reduction.scale_at, 0, x.reduction.ranks,
                                  {t->kind, t->bits, t->mantissa, t->bias, t->largest, t->infinity, t->overflow, t->nan}};
    if (THREAD == 0) starts_aborted(&w, status, state);
    for (u32 turn = 0;;) {
        if (THREAD == 0) shared_task = claim(&x, &w, status, state, &turn);
        BARRIER();
        struct task e = shared_task;
        if (!e.it.does) break;
        struct places to = {0, 0, 0, 0, e.it.size};
        if (e.it.size && e.it.does & TAKE) to.in = slot_data(&e.fifo, e.fifo.in_data, e.it.taken);
        if (e.it.size && e.it.does & GIVE) to.out = slot_data(&e.fifo, e.fifo.out_data, e.it.given);
        if (e.it.does & LOAD) to.src = AT(e.src + e.it.offset, e.it.size);
        if (e.it.does & STORE) to.dst = AT(e.dst + e.it.offset, e.it.size);
        EVERY_THREAD_FENCE();
        carry(&reduction, (u32)e.op, e.it.does, to);
        EVERY_THREAD_FENCE();
        BARRIER();
        if (THREAD == 0) release(e.signature, &e.fifo, e.it);
    }
    if (THREAD == 0 && is_last_block(state)) conclude_exchange(&x, &w, status, state);
}
