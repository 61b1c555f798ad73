// Packing one block of 32 words, in one thread's registers. It mirrors ../../codec/portable.go, but
// works on the exponents while they are bit planes, which takes one instruction for all 32.

enum { BLOCK_VECTORS = 8, BLOCK_SIZE = 16 * BLOCK_VECTORS, GRADE_BITS = 3, PAIRS = 24, UPPER = 23, LOWER = 7 };

INLINE u32 min32(u32 a, u32 b) { return a < b ? a : b; }
INLINE u32 max32(u32 a, u32 b) { return a > b ? a : b; }

INLINE u32 width_of(u32 grade) { return grade + (grade != 0); }

INLINE u32 planes_in(u32 head) {
    u32 rest = head >> (8 + GRADE_BITS);
    return head ? width_of(head >> 8 & 7) + (rest < PAIRS ? 1 + rest : 16 + width_of(rest - PAIRS)) : 0;
}

INLINE void read_block(u32 *w, const vec *row) {
    UNROLL for (u32 i = 0; i < BLOCK_VECTORS; i++) {
        vec v = row[i];
        w[4 * i] = (u32)v.lo, w[4 * i + 1] = (u32)(v.lo >> 32), w[4 * i + 2] = (u32)v.hi, w[4 * i + 3] = (u32)(v.hi >> 32);
    }
}

struct exponents {
    u32 top, least, below_nonzero;
};

INLINE struct exponents exponents_of(const u32 *w, u32 at) {
    u32 top = 0, least = ~0u, below = ~0u;
    UNROLL for (u32 i = 0; i < 32; i++) {
        u32 x = w[i] & 255u << at;
        top = max32(top, x), least = min32(least, x), below = min32(below, x - 1);
    }
    struct exponents e = {top >> at, least >> at, below >> at & 255};
    return e;
}

INLINE u32 grade_of(struct exponents e, u32 top) {
    u32 span = top - e.least;
    if (span >= 8) span = max32(top - min32(e.below_nonzero, top), 8);
    return span ? max32(31 - (u32)__builtin_clz(span), 1) : 0;
}

INLINE u32 head_of(const vec *row) {
    u32 w[32], all = 0;
    read_block(w, row);
    UNROLL for (u32 i = 0; i < 32; i++) all |= w[i];
    struct exponents hi = exponents_of(w, UPPER);
    u32 mantissa = all == 1u << 31 ? 1 : UPPER - (u32)__builtin_ctz(all | 1 << UPPER);
    u32 head = hi.top | (grade_of(hi, hi.top) | mantissa << GRADE_BITS) << 8;
    if (mantissa <= 15) return head;
    struct exponents lo = exponents_of(w, LOWER);
    u32 top = max32(hi.top, lo.top), paired = top | (grade_of(hi, top) | (PAIRS + grade_of(lo, top)) << GRADE_BITS) << 8;
    return planes_in(paired) < planes_in(head) ? paired : head;
}

INLINE void swap_bits(u32 *w, u32 step, u32 mask) {
    UNROLL for (u32 i = 0; i < 16; i++) {
        u32 k = i / step * 2 * step + i % step, a = w[k], b = w[k + step];
        w[k] = (a & mask) | (b << step & ~mask), w[k + step] = (a >> step & mask) | (b & ~mask);
    }
}

INLINE void transpose(u32 *w) {
    swap_bits(w, 16, 0x0000ffff), swap_bits(w, 8, 0x00ff00ff), swap_bits(w, 4, 0x0f0f0f0f), swap_bits(w, 2, 0x33333333), swap_bits(w, 1, 0x55555555);
}

// Replaces each of the 32 numbers in eight planes by top less that number.
INLINE void subtract_from(u32 top, u32 *p) {
    u32 borrow = 0;
    UNROLL for (u32 k = 0; k < 8; k++) {
        u32 t = 0 - (top >> k & 1), differ = t ^ p[k], next = (~t & p[k]) | (~differ & borrow);
        p[k] = differ ^ borrow, borrow = next;
    }
}

// These two take the 16 planes of the words' upper or lower halves, and return how many they have put or got.

INLINE u32 put_half(u32 *to, u32 *p, u32 top, u32 grade, u32 mantissa) {
    u32 width = width_of(grade), beyond = 0;
    subtract_from(top, p + 7);
    UNROLL for (u32 k = 8; k-- > 0;) {
        if (k >= width)
            beyond |= p[7 + k];
        else
            to[width - 1 - k] = p[7 + k] | beyond;
    }
    to[width] = p[15];
    UNROLL for (u32 k = 0; k < 7; k++) if (k < mantissa) to[width + 1 + k] = p[6 - k];
    return width + 8;
}

INLINE u32 get_half(const u32 *from, u32 *p, u32 top, u32 grade, u32 mantissa) {
    u32 width = width_of(grade), escapes = width >= 4 ? ~0u : 0;
    UNROLL for (u32 k = 0; k < 8; k++) {
        p[7 + k] = 0;
        if (k < width) escapes &= p[7 + k] = from[width - 1 - k];
    }
    subtract_from(top, p + 7);
    UNROLL for (u32 k = 0; k < 8; k++) p[7 + k] &= ~escapes;
    p[15] = from[width];
    UNROLL for (u32 k = 0; k < 7; k++) p[6 - k] = k < mantissa ? from[width + 1 + k] : 0;
    return width + 8;
}

INLINE void pack_block(u32 *planes, const vec *row, u32 head) {
    if (!head) return;
    u32 w[32], top = head & 255, rest = head >> (8 + GRADE_BITS);
    read_block(w, row);
    transpose(w);
    planes += put_half(planes, w + 16, top, head >> 8 & 7, rest);
    if (rest >= PAIRS) {
        put_half(planes, w, top, rest - PAIRS, 7);
    } else if (rest > 7) {
        UNROLL for (u32 k = 0; k < 16; k++) if (7 + k < rest) planes[k] = w[15 - k];
    }
}

INLINE void unpack_block(vec *row, const u32 *planes, u32 head) {
    u32 w[32], top = head & 255, rest = head >> (8 + GRADE_BITS);
    UNROLL for (u32 i = 0; i < 32; i++) w[i] = 0;
    if (head) planes += get_half(planes, w + 16, top, head >> 8 & 7, rest);
    if (rest >= PAIRS) {
        get_half(planes, w, top, rest - PAIRS, 7);
    } else if (rest > 7) {
        UNROLL for (u32 k = 0; k < 16; k++) if (7 + k < rest) w[15 - k] = planes[k];
    }
    transpose(w);
    UNROLL for (u32 i = 0; i < BLOCK_VECTORS; i++) {
        vec v = {w[4 * i] | (u64)w[4 * i + 1] << 32, w[4 * i + 2] | (u64)w[4 * i + 3] << 32};
        row[i] = v;
    }
}
