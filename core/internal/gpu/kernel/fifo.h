// What ring algorithms and exchanges do alike. One thread of each block does all the ordering.

// Comes between a peek that has seen a flag and the reads of what the flag vouches for, where peeks do not keep their order.
#ifndef ACQUIRE_FENCE
#define ACQUIRE_FENCE()
#endif

// Beside what a task does: a later phase waits for its end, and it has a slot in the host's memory.
enum { AWAITED = 2 * FINISH, CROSSES_BUS = 4 * FINISH };

// One chunk for a block to move. It has the addresses of what it uses, and 0 for the rest.
struct task {
    u64 in, out, src, dst;
    u64 in_header, out_header, taken, given, signature;
    u32 size, does, op;
    u32 from, to;      // its transfers
    u32 length, share; // as carry_packed takes them
};

// Where two words cannot be read as one, the second is given as 0.
#ifndef peek_pair
INLINE vec peek_pair(u64 *p) {
    vec v = {peek(p), 0};
    return v;
}
#endif

INLINE u64 least(u64 a, u64 b) { return a < b ? a : b; }

INLINE u64 *chunks_on(const struct wiring *w, u32 way) { return (u64 *)AT(w->state + sizeof(struct state) + 8 * (u64)way, 8); }

OUTLINE u32 remainder_of(u64 chunk, u32 slots) { return (u32)(chunk % slots); }

// A division takes a lone thread as long as a read of device memory.
INLINE u64 slot_of(u64 chunk, u32 slots) { return slots & (slots - 1) ? remainder_of(chunk, slots) : (u32)chunk & (slots - 1); }

INLINE u64 header_at(u64 fifo, u32 slots, u64 chunk) { return fifo + slot_of(chunk, slots) * sizeof(struct slot_header); }

INLINE struct slot_header *header_of(u64 address) { return (struct slot_header *)AT(address, sizeof(struct slot_header)); }

INLINE int sends(u32 way) { return way % 2 == 0; }

INLINE int is_cut(u64 fifo, u32 way) {
    if (!peek(sends(way) ? &header_of(fifo)->producer_cut : &header_of(fifo)->consumer_cut)) return 0;
    ACQUIRE_FENCE(); // what came before the cut still counts
    return 1;
}

INLINE void take_from(struct task *t, u64 fifo, u64 data, u32 slots, u32 slot_size, u64 chunk) {
    t->in_header = header_at(fifo, slots, chunk), t->in = data + slot_of(chunk, slots) * slot_size, t->taken = chunk;
}

INLINE void give_to(struct task *t, u64 fifo, u64 data, u32 slots, u32 slot_size, u64 chunk) {
    t->out_header = header_at(fifo, slots, chunk), t->out = data + slot_of(chunk, slots) * slot_size, t->given = chunk;
}

INLINE u32 crossing(const struct transfer *x) { return x->fifo && x->via != ON_GPU && !(x->flags & DIRECT) ? CROSSES_BUS : 0; }

// Follows the wait for a task's slots. A length and a place each cost a read across the bus, so they are read only where they may vary.
INLINE void plan(struct task *t, const struct launch *l, u32 from, u32 to) {
    t->from = from, t->to = to, t->length = t->size, t->share = t->does & GIVE ? l->transfers[to].packing : 0;
    if (t->does & TAKE) t->does |= crossing(&l->transfers[from]);
    if (t->does & GIVE) t->does |= crossing(&l->transfers[to]);
    if (t->does & TAKE && l->transfers[from].packing) t->length = (u32)least(peek(&header_of(t->in_header)->length), t->size);
    if (t->does & TAKE && l->transfers[from].flags & DIRECT) t->in += peek(&header_of(t->in_header)->away);
    if (t->does & GIVE && l->transfers[to].flags & DIRECT) {
        u64 away = peek(&header_of(l->transfers[to].fifo)->offered);
        poke(&header_of(t->out_header)->away, away), t->out += away;
    }
}

// Copies a chunk to pinned memory for the proxy, once for each number. A driver's copy might wait behind this very launch.
OUTLINE void recall(struct status *status, struct state *state, u64 number) {
    if (SWAP_IF(&state->recalls, number - 1, number) != number - 1) return;
    SYSTEM_FENCE();
    u32 count = (u32)(peek(&status->recall_size) + 15) / 16; // a slot has room for that
    vec *from = (vec *)AT(peek(&status->recall_from), 16 * count), *to = (vec *)AT(peek(&status->recall_to), 16 * count);
    for (u32 at = 0; at < count; at++) store_slot(&to[at], load_slot(&from[at])); // more at once would cost every caller registers
    SYSTEM_FENCE();
    poke(&status->recalled, number);
}

// What a thread that waits does now and then.
INLINE int is_aborted(struct status *status, struct state *state) {
    u64 control = peek(&status->control);
    if (control >> RECALL_AT) recall(status, state, control >> RECALL_AT);
    return control & ABORT;
}

// The call has failed, so no chunk is worth recalling.
INLINE void await_abort(struct status *status) {
    while (!(peek(&status->control) & ABORT)) PAUSE();
}

// Seen is what peek_pair gave for the slot's tag. If the calls differ, this says so and waits for the abort.
INLINE int is_same_call(struct status *status, struct state *state, u32 way, u64 ours, struct slot_header *header, u64 seen) {
    if (seen && seen == ours) return 1;
    u64 theirs = peek(&header->tag);
    if (agrees(ours, theirs)) return 1;
    if (FETCH_ADD(&state->blamed, (u64)1) == 0) {
        poke(&status->ours, ours);
        poke(&status->theirs, theirs);
        SYSTEM_FENCE();
        poke(&status->mismatched, way + 1);
    }
    await_abort(status);
    return 0;
}

INLINE u32 meter_of(u32 via, u32 way) { return 2 * via + way % 2; }

// Counts the bytes that a task has had in its slots.
INLINE void meter(const struct launch *l, struct state *state, struct task t, u32 saved) {
    if (t.does & GIVE) (void)FETCH_ADD(&state->moved[meter_of(l->transfers[t.to].via, 0)], (u64)(t.size - saved));
    if (t.does & TAKE) (void)FETCH_ADD(&state->moved[meter_of(l->transfers[t.from].via, 1)], (u64)t.length);
}

INLINE void release(struct task t, u32 saved) {
    if (t.does & GIVE) {
        struct slot_header *header = header_of(t.out_header);
        poke(&header->length, t.size - saved);
        poke(&header->tag, t.signature);
        SYSTEM_FENCE();
        poke(&header->filled, t.given + 1);
    }
    if (t.does & TAKE) poke(&header_of(t.in_header)->freed, t.taken + 1);
}
