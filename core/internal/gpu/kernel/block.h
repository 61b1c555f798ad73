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

INLINE u32 word_of(vec v, u32 i) { return (u32)((i < 2 ? v.lo : v.hi) >> 32 * (i % 2)); }

struct exponents {
    u32 top, least, below_nonzero, all; // the last has the bits of all words together
};

INLINE struct exponents exponents_of(const vec *row, u32 at) {
    u32 top = 0, least = ~0u, below = ~0u, all = 0;
    UNROLL for (u32 i = 0; i < BLOCK_VECTORS; i++) {
        vec v = row[i];
        UNROLL for (u32 k = 0; k < 4; k++) {
            u32 x = word_of(v, k) & 255u << at;
            top = max32(top, x), least = min32(least, x), below = min32(below, x - 1), all |= word_of(v, k);
        }
    }
    struct exponents e = {top >> at, least >> at, below >> at & 255, all};
    return e;
}

INLINE u32 grade_of(struct exponents e, u32 top) {
    u32 span = top - e.least;
    if (span >= 8) span = max32(top - min32(e.below_nonzero, top), 8);
    return span ? max32(31 - (u32)__builtin_clz(span), 1) : 0;
}

INLINE u32 head_of(const vec *row) {
    struct exponents hi = exponents_of(row, UPPER);
    u32 mantissa = hi.all == 1u << 31 ? 1 : UPPER - (u32)__builtin_ctz(hi.all | 1 << UPPER);
    u32 head = hi.top | (grade_of(hi, hi.top) | mantissa << GRADE_BITS) << 8;
    if (mantissa <= 15) return head;
    struct exponents lo = exponents_of(row, LOWER);
    u32 top = max32(hi.top, lo.top), paired = top | (grade_of(hi, top) | (PAIRS + grade_of(lo, top)) << GRADE_BITS) << 8;
    return planes_in(paired) < planes_in(head) ? paired : head;
}

// The words' upper halves are dealt with apart from the lower ones, which takes half the registers and often half the work.
// Before they are 16 planes, p[i] has the halves of words i and 16 + i.

INLINE void swap_bits(u32 *p, u32 step, u32 mask) {
    UNROLL for (u32 i = 0; i < 8; i++) {
        u32 k = i / step * 2 * step + i % step, a = p[k], b = p[k + step];
        p[k] = (a & mask) | (b << step & ~mask), p[k + step] = (a >> step & mask) | (b & ~mask);
    }
}

INLINE void transpose(u32 *p) { swap_bits(p, 8, 0x00ff00ff), swap_bits(p, 4, 0x0f0f0f0f), swap_bits(p, 2, 0x33333333), swap_bits(p, 1, 0x55555555); }

INLINE void read_half(u32 *p, const vec *row, u32 at) {
    UNROLL for (u32 i = 0; i < 4; i++) {
        vec a = row[i], b = row[4 + i];
        UNROLL for (u32 k = 0; k < 4; k++) p[4 * i + k] = (word_of(a, k) >> at & 0xffff) | word_of(b, k) >> at << 16;
    }
    transpose(p);
}

// The upper halves come first, and clear the lower ones.
INLINE void write_half(vec *row, u32 *p, u32 at) {
    transpose(p);
    UNROLL for (u32 i = 0; i < BLOCK_VECTORS; i++) {
        u64 w[4];
        UNROLL for (u32 k = 0; k < 4; k++) w[k] = (p[i % 4 * 4 + k] >> i / 4 * 16 & 0xffff) << at;
        vec v = {w[0] | w[1] << 32, w[2] | w[3] << 32};
        if (!at) v.lo |= row[i].lo, v.hi |= row[i].hi;
        row[i] = v;
    }
}

// Replaces each of the 32 numbers in eight planes by top less that number.
INLINE void subtract_from(u32 top, u32 *p) {
    u32 borrow = 0;
    UNROLL for (u32 k = 0; k < 8; k++) {
        u32 t = 0 - (top >> k & 1), differ = t ^ p[k], next = (~t & p[k]) | (~differ & borrow);
        p[k] = differ ^ borrow, borrow = next;
    }
}

// What a head keeps of the halves at a bit of the words. Only the lower halves of float32 are not coded.
struct kept {
    u32 top, is_coded, width, mantissa;
};

INLINE struct kept kept_of(u32 head, u32 at) {
    u32 rest = head >> (8 + GRADE_BITS), is_coded = at || rest >= PAIRS;
    struct kept k = {head & 255, is_coded, is_coded ? width_of(at ? head >> 8 & 7 : rest - PAIRS) : 0, is_coded ? min32(rest, 7) : rest - 7};
    return k;
}

INLINE u32 halves_in(u32 head) { return head >> (8 + GRADE_BITS) > 7 ? 2 : 1; }

INLINE void pack_block(u32 *to, const vec *row, u32 head) {
    for (u32 at = 16, left = head ? halves_in(head) : 0; left; at = 0, left--) {
        struct kept h = kept_of(head, at);
        u32 p[16], beyond = 0;
        read_half(p, row, at);
        if (!h.is_coded) {
            UNROLL for (u32 k = 0; k < 16; k++) if (k < h.mantissa) to[k] = p[15 - k];
            return;
        }
        subtract_from(h.top, p + 7);
        UNROLL for (u32 k = 0; k < 8; k++) beyond |= k < h.width ? 0 : p[7 + k];
        UNROLL for (u32 k = 0; k < 8; k++) if (k < h.width) to[h.width - 1 - k] = p[7 + k] | beyond;
        to += h.width;
        to[0] = p[15];
        UNROLL for (u32 k = 0; k < 7; k++) if (k < h.mantissa) to[1 + k] = p[6 - k];
        to += 8;
    }
}

INLINE void unpack_block(vec *row, const u32 *from, u32 head) {
    for (u32 at = 16, left = halves_in(head); left; at = 0, left--) {
        struct kept h = kept_of(head, at);
        u32 p[16], escapes = h.width >= 4 ? ~0u : 0;
        if (h.is_coded) {
            UNROLL for (u32 k = 0; k < 8; k++) {
                p[7 + k] = 0;
                if (k < h.width) escapes &= p[7 + k] = from[h.width - 1 - k];
            }
            subtract_from(h.top, p + 7);
            UNROLL for (u32 k = 0; k < 8; k++) p[7 + k] &= ~escapes;
            from += h.width;
            p[15] = head ? from[0] : 0;
            UNROLL for (u32 k = 0; k < 7; k++) p[6 - k] = k < h.mantissa ? from[1 + k] : 0;
            from += 8;
        } else {
            UNROLL for (u32 k = 0; k < 16; k++) p[15 - k] = k < h.mantissa ? from[k] : 0;
        }
        write_half(row, p, at);
    }
}
