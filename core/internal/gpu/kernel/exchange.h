// Sends and receives, phase by phase. Any block takes any chunk of the phase that is
// ready, so no transfer waits for another, however few blocks the GPU runs at once.

// The upper half of a transfer's count of claimed chunks is 0 until the last is claimed, and then 1 + its length.
enum { LAST_AT = 32 };

// A bit of the count's lower half says that a block is looking at the next slot. The bus answers reads of one
// header in turn, so if every idle block looked, each chunk would wait for them all.
enum { LOOKING = 1 << 30 };

// How far a block has got with the transfers.
struct front {
    u32 open;   // a bit for each that may have chunks left to claim
    u32 next;   // the first of the next phase
    u32 chunks; // of those that it has closed, without the ring's
    u32 turn;
};

INLINE struct span *span_of(const struct launch *l, u32 way) {
    return (struct span *)AT(l->spans_at + sizeof(struct span) * (way % (2 * l->reduction.ranks)), sizeof(struct span));
}

// Moves one of a variable transfer's buffers to its span. Returns 0, or the status's misfit.
INLINE u64 enter_span(const struct launch *l, u32 way, u64 *buffer, u64 room, u64 size, u64 is_last) {
    struct span *s = span_of(l, way);
    u64 start = peek(&s->start), most = peek(&s->size);
    *buffer += start;
    if (most >> 63) return most;
    return start > room || most > room - start || size > most || (is_last && size < peek(&s->least)) ? way + 1 : 0;
}

INLINE u32 ring_bits(const struct launch *l) { return l->transfers[0].flags & ON_RING ? 1 << TO_NEXT | 1 << FROM_PREV : 0; }

INLINE u32 slots_of(const struct launch *l, const struct wiring *w, u32 flags) { return flags & ON_RING ? w->in_slots : l->slots; }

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

INLINE u64 signature_of(const struct launch *l, struct transfer x) { return l->signature | (l->sized ? transfer_signature(x.size) : 0); }

INLINE u64 size_in(struct transfer x) { return (x.src || x.dst) && !(x.flags & ON_RING) ? x.size : 0; }

// Looks once whether a chunk has its slot, and leaves a tag for is_same_call. Now and then it tells the host why not.
INLINE int has_slot(const struct launch *l, const struct wiring *w, struct status *status, struct transfer x, struct slot_header *header, u64 chunk, u32 spins, u64 *tag) {
    u32 lap = sends(x.way) ? slots_of(l, w, x.flags) : 0;
    if (chunk < lap) return 1;
    int cut = spins % 32 == 0 && is_cut(x.fifo, x.way); // first: what came before the cut still counts
    vec seen = peek_pair(sends(x.way) ? &header->freed : &header->filled);
    if (seen.lo > chunk - lap) return *tag = seen.hi, 1;
    if (cut) poke(&status->starved, x.way + 1);
    if (spins % 1024 == 0 && x.way == w->from_prev && l->sized) {
        u64 taken = peek(chunks_on(w, w->in_way));
        report_instead(status, header_of(header_at(w->in, w->in_slots, taken)), taken, header, chunk, signature_of(l, x));
    }
    return 0;
}

// Returns the task for one chunk of a transfer.
INLINE struct task task_of(const struct launch *l, const struct wiring *w, struct transfer x, u64 chunk, u64 offset, u32 size) {
    struct task t = task_at(l, 0, 0, 0, signature_of(l, x));
    u32 slots = slots_of(l, w, x.flags), slot_size = x.flags & SHORT ? SHORT_SLOT : l->slot_size;
    if (x.flags & ON_RING) x.src = x.dst = 0;
    t.does = (sends(x.way) ? 0 : TAKE) | (x.src ? LOAD : 0) | (x.dst ? STORE : sends(x.way) ? GIVE : 0) | (x.flags & FINISHES ? FINISH : 0);
    if (t.does & TAKE) take_from(&t, x.fifo, x.data, slots, slot_size, chunk);
    if (t.does & GIVE) give_to(&t, x.fifo, x.data, slots, slot_size, chunk);
    t.size = t.length = size, t.op = x.op, t.src = x.src ? x.src + offset : 0, t.dst = x.dst ? x.dst + offset : 0;
    return t;
}

// One block compares the notices that earlier launches owe, and the others wait for that.
INLINE int pay_notices(const struct launch *l, const struct wiring *w, struct status *status, struct state *state) {
    u64 owed = ring_bits(l) ? peek(&state->owed) : 0;
    if (!owed) return 1;
    if (FETCH_ADD(&state->next_item, (u64)1) == 0) {
        for (u64 taken = peek(chunks_on(w, w->in_way)); owed; owed--)
            if (!take_owed(l, status, state, w->in_slots, taken - owed)) return 0;
        poke(&state->owed, 0);
    }
    while (peek(&state->owed)) {
        if (peek(&status->control) & ABORT) return 0;
        PAUSE();
    }
    return 1;
}

// Opens the next phase once all blocks have moved the chunks of the earlier ones.
INLINE void advance(const struct launch *l, struct state *state, struct front *f) {
    if (f->open & ~ring_bits(l) || f->next == l->count) return;
    if (BLOCKS > 1 && f->chunks) {
        if (peek(&state->ended) < f->chunks) return;
        DEVICE_FENCE();
    }
    do f->open |= 1u << f->next++;
    while (f->next < l->count && !(l->transfers[f->next].flags & WAITS));
}

// Returns a task that does nothing once every chunk is taken, or after an abort.
INLINE struct task claim(const struct launch *l, const struct wiring *w, struct status *status, struct state *state, struct front *f) {
    struct task t = task_at(l, 0, 0, 0, 0);
    if (peek(&state->aborted)) return t;
    if (!f->next && !pay_notices(l, w, status, state)) return poke(&state->aborted, 1), t;
    for (u32 spins = 1;; spins++) {
        advance(l, state, f);
        for (u32 k = 0; k < l->count; k++) {
            u32 i = f->turn = f->turn + 1 < l->count ? f->turn + 1 : 0;
            if (!(f->open >> i & 1)) continue;
            struct transfer x = l->transfers[i];
            u64 n = peek(&state->claimed[i]), offset = n * x.piece, size = size_in(x), chunk = 0, tag = 0;
            if (n >> LAST_AT) {
                f->open &= ~(1u << i), f->chunks += x.flags & ON_RING ? 0 : (u32)n;
                continue;
            }
            if (n & LOOKING || SWAP_IF(&state->claimed[i], n, n | LOOKING) != n) continue;
            struct slot_header *header = 0;
            if (x.fifo) {
                chunk = peek(chunks_on(w, x.way)) + x.first + n;
                header = header_of(header_at(x.fifo, slots_of(l, w, x.flags), chunk));
                if (!has_slot(l, w, status, x, header, chunk, spins, &tag) || (x.flags & FOLLOWS && !has_read(l, w, l->transfers[i - 1], n))) {
                    (void)SWAP_IF(&state->claimed[i], n | LOOKING, n);
                    continue;
                }
                ACQUIRE_FENCE();
            }
            if (x.flags & VARIABLE) size = sends(x.way) ? peek(&span_of(l, x.way)->size) : offset + least(peek(&header->length), x.piece);
            u64 length = least(size - least(offset, size), x.piece), is_last = x.flags & VARIABLE ? length < x.piece : offset + length == size;
            (void)SWAP_IF(&state->claimed[i], n | LOOKING, (n + 1) | is_last * (length + 1) << LAST_AT);
            if (!sends(x.way) && !is_same_call(status, state, x.way, signature_of(l, x), header, tag)) return poke(&state->aborted, 1), t;
            if (x.flags & VARIABLE) {
                u64 misfit = x.src ? enter_span(l, x.way, &x.src, x.size, size, 0) : 0;
                if (!misfit && x.dst) misfit = enter_span(l, x.way | 1, &x.dst, x.size, size, is_last);
                if (misfit) return poke(&status->misfit, misfit), await_abort(status), poke(&state->aborted, 1), t;
            }
            t = task_of(l, w, x, chunk, offset, (u32)length);
            if (BLOCKS > 1 && f->next < l->count && !(x.flags & ON_RING)) t.does |= AWAITED;
            return plan(&t, l, i, i), t;
        }
        if (!f->open && f->next == l->count) return t;
        if (spins % 32 == 0 && is_aborted(status, state)) return poke(&state->aborted, 1), t;
        PAUSE();
    }
}
