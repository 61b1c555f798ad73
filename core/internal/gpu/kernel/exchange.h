// Sends and receives. Any block takes any chunk that is ready, so no transfer
// waits for another, however few blocks the GPU runs at once.

// The upper half of a transfer's count of claimed chunks is 0 until the last is claimed, and then 1 + its length.
enum { LAST_AT = 32 };

// A bit of the count's lower half says that a block is looking at the next slot. The bus answers reads of one
// header in turn, so if every idle block looked, each chunk would wait for them all.
enum { LOOKING = 1 << 30 };

INLINE u64 *size_of(const struct launch *l, u32 i) { return (u64 *)AT(l->sizes_at + 8 * i, 8); }

// Reports whether a send has read the bytes of its nth chunk.
INLINE int has_read(const struct launch *l, const struct wiring *w, struct transfer x, u64 n) {
    u64 chunk = peek(chunks_on(w, x.way)) + x.first + n;
    return peek(&header_of(header_at(x.fifo, l->slots, chunk))->filled) > chunk;
}

// Says what the previous rank has put in the ring's FIFO, while a chunk from it is still missing.
OUTLINE void report_instead(struct status *status, struct slot_header *other, u64 taken, struct slot_header *header, u64 chunk, u64 awaited) {
    if (peek(&other->filled) <= taken) return;
    SYSTEM_FENCE();
    if (peek(&header->filled) > chunk) return;
    poke(&status->awaited, awaited);
    SYSTEM_FENCE();
    poke(&status->instead, peek(&other->tag));
}

// Returns a task that does nothing once every chunk is taken, or after an abort.
INLINE struct task claim(const struct launch *l, const struct wiring *w, struct status *status, struct state *state, u32 *turn) {
    struct task t = task_at(l, 0, 0, 0, 0);
    for (u32 spins = 1, left = !peek(&state->aborted); left; spins++) {
        left = 0;
        for (u32 k = 0; k < l->count; k++) {
            u32 i = *turn = (*turn + 1) % l->count;
            struct transfer x = l->transfers[i];
            u64 n = peek(&state->claimed[i]), offset = n * x.piece, size = x.src || x.dst ? x.size : 0, chunk = 0;
            if (n >> LAST_AT) continue;
            left = 1;
            if (n & LOOKING || SWAP_IF(&state->claimed[i], n, n | LOOKING) != n) continue;
            t.signature = l->signature | (l->sized ? transfer_signature(x.size) : 0);
            struct slot_header *header = 0;
            if (x.fifo) {
                chunk = peek(chunks_on(w, x.way)) + x.first + n;
                int cut = spins % 32 == 0 && is_cut(x.fifo, x.way); // first: what came before the cut still counts
                header = header_of(header_at(x.fifo, l->slots, chunk));
                int waits = sends(x.way) ? chunk >= l->slots && peek(&header->freed) <= chunk - l->slots : peek(&header->filled) <= chunk;
                if (waits) {
                    if (cut) poke(&status->starved, x.way + 1);
                    if (spins % 1024 == 0 && x.way == w->from_prev && l->sized) {
                        u64 taken = peek(chunks_on(w, w->in_way));
                        report_instead(status, header_of(header_at(w->in, w->in_slots, taken)), taken, header, chunk, t.signature);
                    }
                }
                if (waits || (x.flags & FOLLOWS && !has_read(l, w, l->transfers[i - 1], n))) {
                    (void)SWAP_IF(&state->claimed[i], n | LOOKING, n);
                    continue;
                }
                ACQUIRE_FENCE();
            }
            if (x.flags & VARIABLE) size = least(size, sends(x.way) ? peek(size_of(l, i)) : offset + peek(&header->length));
            u64 length = least(size - least(offset, size), x.piece), is_last = x.flags & VARIABLE ? length < x.piece : offset + length == size;
            (void)SWAP_IF(&state->claimed[i], n | LOOKING, (n + 1) | is_last * (length + 1) << LAST_AT);
            if (!sends(x.way) && !is_same_call(status, state, x.way, t.signature, peek(&header->tag))) return poke(&state->aborted, 1), t;
            t.does = (sends(x.way) ? 0 : TAKE) | (x.src ? LOAD : 0) | (x.dst ? STORE : sends(x.way) ? GIVE : 0) | (x.flags & FINISHES ? FINISH : 0);
            if (t.does & TAKE) take_from(&t, l, x.fifo, x.data, chunk);
            if (t.does & GIVE) give_to(&t, l, x.fifo, x.data, chunk);
            t.size = (u32)length, t.op = x.op, t.src = x.src ? x.src + offset : 0, t.dst = x.dst ? x.dst + offset : 0;
            return plan_packing(&t, l, i, i), t;
        }
        if (left && spins % 32 == 0 && peek(&status->control) & ABORT) left = 0, poke(&state->aborted, 1);
        if (left) PAUSE();
    }
    return t;
}
