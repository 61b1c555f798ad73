// What a reduction does to elements. Every vendor gets the same bits, whichever operand comes first: IEEE 754 leaves only the NaNs open.

// The maximum and the minimum prefer a number to a NaN, and put -0 below +0.
#define APPLY(op, x, y, x_is_negative)                                                      \
    ((op) == PROD                 ? (x) * (y)                                               \
     : (op) != MAX && (op) != MIN ? (x) + (y)                                               \
     : (x) == (y)                 ? (((x_is_negative) != 0) == ((op) == MIN) ? (x) : (y))   \
     : (y) != (y) || ((op) == MAX ? (x) > (y) : (x) < (y)) ? (x) : (y))

enum { ANY_WAY, ADD_SINGLES, ADD_HALVES, ADD_BFLOATS };

// What a step does to each element.
struct arithmetic {
    u32 op, ranks, does;
    u64 scale;
    u32 way;
};

INLINE u64 reduce_integer(struct element e, struct arithmetic m, u64 taken, u64 own) {
    u32 spare = 64 - e.bits, op = m.op;
    if (op == PRE_MUL_SUM) own *= m.scale;
    // Flipping the sign bit orders signed numbers as unsigned ones.
    u64 flip = e.kind == SIGNED && (op == MAX || op == MIN) ? (u64)1 << (e.bits - 1) : 0, r = own;
    taken ^= flip, own ^= flip;
    if (m.does & TAKE)
        r = flip ^ (op == PROD ? taken * own : op != MAX && op != MIN ? taken + own : (taken > own) == (op == MAX) ? taken : own);
    if (op != AVG || !(m.does & FINISH)) return r;
    return e.kind == SIGNED ? (u64)(((i64)(r << spare) >> spare) / (i64)m.ranks) : (r << spare >> spare) / m.ranks;
}

INLINE u32 reduce_float(struct element e, struct arithmetic m, u32 taken, u32 own) {
    int single = e.kind == SINGLE;
    float x = single ? float_of(taken) : widen(e, taken), y = single ? float_of(own) : widen(e, own);
    if (m.op == PRE_MUL_SUM && !single)
        y = widen(e, narrow(e, y * widen(e, (u32)m.scale)));
    else if (m.op >= AVG)
        y *= float_of((u32)m.scale);
    if (m.does & TAKE) y = APPLY(m.op, x, y, bits_of(x) >> 31);
    return single ? code_of(y) : narrow(e, y);
}

// Reduces the elements in one word of a chunk and one of this rank's source.
INLINE u64 reduce(struct element e, struct arithmetic m, u64 taken, u64 own) {
#ifndef WITHOUT_DOUBLES
    if (e.kind == DOUBLE) {
        double x, y, scale;
        __builtin_memcpy(&x, &taken, sizeof x);
        __builtin_memcpy(&y, &own, sizeof y);
        __builtin_memcpy(&scale, &m.scale, sizeof scale);
        if (m.op >= AVG) y *= scale;
        if (m.does & TAKE) y = APPLY(m.op, x, y, taken >> 63);
        __builtin_memcpy(&own, &y, sizeof own);
        return y != y ? ~(u64)0 >> 1 : own;
    }
#endif
    u64 mask = ~(u64)0 >> (64 - e.bits), result = 0;
    for (u32 at = 0; at < 64; at += e.bits) {
        u64 a = taken >> at & mask, b = own >> at & mask;
        b = e.kind == SIGNED || e.kind == UNSIGNED ? reduce_integer(e, m, a, b) : reduce_float(e, m, (u32)a, (u32)b);
        result |= (b & mask) << at;
    }
    return result;
}

// A struct would be passed on the stack, which every fence drops from the cache.
OUTLINE u64 reduce_any(const struct element *e, u32 op, u32 ranks, u32 does, u64 scale, u64 taken, u64 own) {
    struct arithmetic m = {op, ranks, does, scale, ANY_WAY};
    return reduce(*e, m, taken, own);
}

// Gradients are mostly summed in three types, so each has a short way.

INLINE u64 add_singles(u64 a, u64 b) {
    return code_of(float_of((u32)a) + float_of((u32)b)) |
           (u64)code_of(float_of((u32)(a >> 32)) + float_of((u32)(b >> 32))) << 32;
}

INLINE u64 add_shorts(u32 mantissa, u32 bias, u64 a, u64 b) {
    u32 infinity = (2 * bias + 1) << mantissa;
    struct element e = {NARROW, 16, mantissa, bias, infinity - 1, infinity, infinity, 0x7fff};
    u64 sum = 0;
    for (u32 at = 0; at < 64; at += 16) sum |= (u64)narrow(e, widen(e, a >> at & 0xffff) + widen(e, b >> at & 0xffff)) << at;
    return sum;
}

OUTLINE u64 add_halves(u64 a, u64 b) { return add_shorts(10, 15, a, b); }
OUTLINE u64 add_bfloats(u64 a, u64 b) { return add_shorts(7, 127, a, b); }

INLINE u64 combine(const struct element *e, struct arithmetic m, u64 taken, u64 own) {
    if (m.way == ADD_SINGLES) return add_singles(taken, own);
    if (m.way == ANY_WAY) return reduce_any(e, m.op, m.ranks, m.does, m.scale, taken, own);
    return m.way == ADD_HALVES ? add_halves(taken, own) : add_bfloats(taken, own);
}
