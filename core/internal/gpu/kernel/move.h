// Moving a piece. Slots are always aligned and have room for a whole last
// vector, so the bus sees only wide accesses however the user's buffers lie.

#ifndef store_slot
#define store_slot(p, v) (*(p) = (v))
#endif

OUTLINE vec load_bytes(const u8 *p, u32 size) {
    u32 word[4] = {0, 0, 0, 0};
    if (((u64)p | size) % 4 == 0) {
        UNROLL for (u32 i = 0; i < 4; i++) if (4 * i < size) word[i] = ((const u32 *)p)[i];
    } else {
        UNROLL for (u32 i = 0; i < 16; i++) if (i < size) word[i / 4] |= (u32)p[i] << 8 * (i % 4);
    }
    vec v = {word[0] | (u64)word[1] << 32, word[2] | (u64)word[3] << 32};
    return v;
}

OUTLINE void store_bytes(u8 *p, u32 size, vec v) {
    UNROLL for (u32 i = 0; i < 16; i++) if (i < size) p[i] = (u8)((i < 8 ? v.lo : v.hi) >> 8 * (i % 8));
}

// Where a piece comes from and goes to; what the step does not use is NULL.
struct places {
    u8 *in, *src, *out, *dst;
    u32 size;
};

struct operands {
    vec taken, own;
};

INLINE struct operands fetch(struct places to, u32 at) {
    struct operands o = {{0, 0}, {0, 0}};
    if (at >= to.size) return o;
    if (to.in) o.taken = load_slot((vec *)(to.in + at));
    if (to.src) o.own = to.size - at >= 16 && (u64)to.src % 16 == 0 ? *(vec *)(to.src + at) : load_bytes(to.src + at, to.size - at);
    return o;
}

INLINE vec deliver(const struct element *e, struct arithmetic m, struct places to, u32 at, struct operands o) {
    vec v = o.taken;
    if (at >= to.size) return v;
    if (to.src) {
        v = o.own;
        if (m.does & TAKE || m.op >= AVG) v.lo = combine(e, m, o.taken.lo, v.lo), v.hi = combine(e, m, o.taken.hi, v.hi);
    }
    if (to.out) store_slot((vec *)(to.out + at), v);
    if (to.dst) {
        if (to.size - at >= 16 && (u64)to.dst % 16 == 0)
            *(vec *)(to.dst + at) = v;
        else
            store_bytes(to.dst + at, to.size - at, v);
    }
    return v;
}

// Reads that a thread has in flight. If a short piece crossed the host's bus with many, its reads and its writes would hardly overlap.
// A lean ring's long pieces would all be ready late.
enum { DEEP = 8, SHALLOW = 2, LONG_PIECE = 256 << 10 };

// Copies, or sums float32, with no call or branch between its reads, so that all are in flight together. Returns where it has stopped.
INLINE u32 carry_plainly(struct places to, u32 at, u32 stride, u32 depth) {
    for (; at + (depth - 1) * stride + 16 <= to.size; at += depth * stride) {
        vec v[DEEP];
        if (to.in)
            for (u32 i = 0; i < depth; i++) v[i] = load_slot((vec *)(to.in + at + i * stride));
        else
            for (u32 i = 0; i < depth; i++) v[i] = *(vec *)(to.src + at + i * stride);
        if (to.in && to.src)
            UNROLL for (u32 i = 0; i < depth; i++) {
                vec own = *(vec *)(to.src + at + i * stride);
                v[i].lo = add_singles(v[i].lo, own.lo), v[i].hi = add_singles(v[i].hi, own.hi);
            }
        if (to.out)
            for (u32 i = 0; i < depth; i++) store_slot((vec *)(to.out + at + i * stride), v[i]);
        if (to.dst)
            for (u32 i = 0; i < depth; i++) *(vec *)(to.dst + at + i * stride) = v[i];
    }
    return at;
}

INLINE struct arithmetic arithmetic_of(const struct reduction *r, u32 op, u32 does) {
    const struct element *e = &r->element;
    u32 way = op != SUM ? ANY_WAY : e->kind == SINGLE ? ADD_SINGLES : e->bits != 16 ? ANY_WAY : e->bias == 15 ? ADD_HALVES : ADD_BFLOATS;
    struct arithmetic m = {op, r->ranks, does, r->scale, way};
    if (r->scale_at) m.scale = load_bytes(AT(r->scale_at, e->bits / 8), e->bits / 8).lo;
    return m;
}

// A thread starts at its own place.
INLINE void carry(const struct element *e, struct arithmetic m, struct places to, u32 at, u32 crosses_bus, u32 lean) {
    u32 stride = 16 * THREADS;
    if (to.size <= stride) { // its time is that of its instructions
        deliver(e, m, to, at, fetch(to, at));
        return;
    }
    int is_plain = to.in ? !to.src || m.way == ADD_SINGLES : to.src && m.op < AVG;
    if (is_plain && ((u64)to.src | (u64)to.dst) % 16 == 0)
        at = crosses_bus && (lean || to.size < LONG_PIECE) ? carry_plainly(to, at, stride, SHALLOW) : carry_plainly(to, at, stride, DEEP);
    for (; at < to.size; at += 4 * stride) {
        // Four reads of each kind in flight for each thread hide the bus's latency.
        struct operands a = fetch(to, at), b = fetch(to, at + stride), c = fetch(to, at + 2 * stride), d = fetch(to, at + 3 * stride);
        deliver(e, m, to, at, a);
        deliver(e, m, to, at + stride, b);
        deliver(e, m, to, at + 2 * stride, c);
        deliver(e, m, to, at + 3 * stride, d);
    }
}

INLINE struct places places_of(u64 in, u64 src, u64 out, u64 dst, u32 size) {
    struct places to = {in ? AT(in, (size + 15) & ~15u) : 0, src ? AT(src, size) : 0, out ? AT(out, (size + 15) & ~15u) : 0, dst ? AT(dst, size) : 0, size};
    return to;
}
