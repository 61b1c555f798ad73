// A rank's part in a ring algorithm. Blocks take items in order, so it ends however few of them the GPU runs at once.

// Where a ring has got to on its two FIFOs.
struct place {
    u64 taken, given, owed;
};

INLINE u32 notices_in(const struct ring *p) { return (p->notices & (TAKE_NOTICE | OWE_NOTICE)) != 0; }
INLINE u32 notices_out(const struct ring *p) { return p->notices & GIVE_NOTICE; }

INLINE struct task task_at(const struct launch *l, u32 does, u64 taken, u64 given, u64 signature) {
    struct task t = {0, 0, 0, 0, 0, 0, 0, 0, signature, 0, does, l->reduction.op, 0, 0, 0, 0};
    if (does & TAKE) take_from(&t, l->transfers[FROM_PREV].fifo, l->transfers[FROM_PREV].data, l->slots, l->slot_size, taken);
    if (does & GIVE) give_to(&t, l->transfers[TO_NEXT].fifo, l->transfers[TO_NEXT].data, l->slots, l->slot_size, given);
    return t;
}

INLINE struct task item_of(const struct launch *l, u32 i, struct place at) {
    const struct ring *p = &l->ring;
    u32 round = i / p->width, step = 0, piece = i % p->width, does = 0;
    if (p->steps > 1 && i >= p->width) {
        u32 lap = p->steps * p->width, middle = (p->steps - 2) * p->width, q = (i - p->width) % lap;
        round = (i - p->width) / lap;
        if (q < middle || round == p->rounds - 1)
            step = 1 + q / p->width, piece = q % p->width;
        else if ((q - middle) % 2 == 1)
            step = p->steps - 1, piece = (q - middle) / 2;
        else
            round++, piece = (q - middle) / 2;
    }
    for (u32 phase = 0, from = 0; phase < PHASES; from = p->until[phase++]) does |= p->does[phase] * (step >= from && step < p->until[phase]);
    struct task t = task_at(l, does, at.taken + notices_in(p) + ((round * p->takes + step - (p->steps - p->takes)) * p->width + piece),
                            at.given + notices_out(p) + ((round * p->gives + step) * p->width + piece), l->signature);
    u64 segment = (p->first + p->segments - step % p->segments) % p->segments;
    u64 offset = segment * p->segment + (u64)(round * p->width + piece) * p->piece, end = offset + p->piece;
    if (end > (segment + 1) * p->segment) end = (segment + 1) * p->segment;
    if (end > p->total) end = p->total;
    t.size = end > offset ? (u32)(end - offset) : 0;
    if (does & LOAD) t.src = l->transfers[TO_NEXT].src + offset - p->src_start;
    if (does & STORE) t.dst = l->transfers[FROM_PREV].dst + offset - p->dst_start;
    return t;
}

// Waits until *flag exceeds n, and leaves it and the next word in *seen, which may already have them.
// If the side that would raise it is cut off, it says so and waits for the abort.
INLINE int wait_above(struct status *status, struct state *state, u64 *flag, vec *seen, u64 n, u64 fifo, u32 way) {
    for (u32 spins = 1; seen->lo <= n; spins++, *seen = peek_pair(flag)) {
        PAUSE();
        if (spins % 64 == 0 && is_aborted(status, state)) return 0;
        if (spins % 64 == 32 && is_cut(fifo, way) && peek(flag) <= n) poke(&status->starved, way + 1);
    }
    return 1;
}

// Waits for a FIFO's nth chunk, and compares its call.
INLINE int await_chunk(struct status *status, struct state *state, struct slot_header *in, vec filled, u64 n, u64 fifo, u32 way, u64 signature) {
    if (!wait_above(status, state, &in->filled, &filled, n, fifo, way)) return 0;
    ACQUIRE_FENCE();
    return is_same_call(status, state, way, signature, in, filled.hi);
}

// Each read of a header crosses the bus, so both start before either is looked at.
INLINE int acquire(const struct launch *l, struct status *status, struct state *state, struct task t) {
    int reuses = t.does & GIVE && t.given >= l->slots;
    u64 *room = reuses ? &header_of(t.out_header)->freed : 0;
    struct slot_header *in = t.does & TAKE ? header_of(t.in_header) : 0;
    vec freed = {0, 0}, filled = {0, 0};
    if (reuses) freed = peek_pair(room);
    if (in) filled = peek_pair(&in->filled);
    if (reuses && !wait_above(status, state, room, &freed, t.given - l->slots, l->transfers[TO_NEXT].fifo, l->transfers[TO_NEXT].way)) return 0;
    return !in || await_chunk(status, state, in, filled, t.taken, l->transfers[FROM_PREV].fifo, l->transfers[FROM_PREV].way, t.signature);
}

INLINE int pass_notice(const struct launch *l, struct status *status, struct state *state, u32 does, u64 chunk) {
    struct task t = task_at(l, does, chunk, chunk, l->signature);
    if (!acquire(l, status, state, t)) return 0;
    release(t, 0);
    return 1;
}

// Compares the nth chunk from the previous rank, which is a notice that an earlier launch owes.
INLINE int take_owed(const struct launch *l, struct status *status, struct state *state, u32 slots, u64 n) {
    u64 fifo = l->transfers[FROM_PREV].fifo;
    struct slot_header *in = header_of(header_at(fifo, slots, n));
    if (!await_chunk(status, state, in, peek_pair(&in->filled), n, fifo, l->transfers[FROM_PREV].way, peek(&status->owed[n % MAX_OWED].signature))) return 0;
    poke(&in->freed, n + 1);
    return 1;
}

// Deals with the launch's notices, and with those that earlier launches owe. See Ring.Notices.
INLINE int open_ring(const struct launch *l, struct status *status, struct state *state, struct place at) {
    u32 notices = l->ring.notices;
    if (notices & GIVE_NOTICE && !pass_notice(l, status, state, GIVE, at.given)) return 0;
    u64 most = !(notices & OWE_NOTICE) ? 0 : l->slots / 2 < MAX_OWED ? l->slots / 2 : MAX_OWED;
    for (u64 n; n = at.taken - at.owed, at.owed && (at.owed >= most || peek(&header_of(header_at(l->transfers[FROM_PREV].fifo, l->slots, n))->filled) > n); at.owed--)
        if (!take_owed(l, status, state, l->slots, n)) return 0;
    if (notices & OWE_NOTICE) {
        SYSTEM_FENCE();
        poke(&status->owed[at.taken % MAX_OWED].signature, l->signature);
        SYSTEM_FENCE();
        poke(&status->owed[at.taken % MAX_OWED].chunk, at.taken + 1);
        at.owed++;
    }
    poke(&state->owed, at.owed);
    return !(notices & TAKE_NOTICE) || pass_notice(l, status, state, TAKE, at.taken);
}

// Returns a task that does nothing once every item is taken, or after an abort.
INLINE struct task next_item(const struct launch *l, struct status *status, struct state *state, struct place at, u32 turn) {
    u64 i = BLOCKS == 1 ? turn : FETCH_ADD(&state->next_item, (u64)1);
    struct task t = task_at(l, 0, 0, 0, 0);
    int goes_on = i > 0 || !l->signature || !(l->ring.notices || at.owed) || open_ring(l, status, state, at);
    if (goes_on && i < l->ring.items) t = item_of(l, (u32)i, at), goes_on = acquire(l, status, state, t);
    if (!goes_on) t.does = 0, poke(&state->aborted, 1);
    return plan(&t, l, FROM_PREV, TO_NEXT), t;
}
