// Adding up each row from its places: in float32, in the order of the places, and rounded once.

INLINE u32 bfloat_of(float f) { return f != f ? 0x7fff : (bits_of(f) + 0x7fff + (bits_of(f) >> 16 & 1)) >> 16; }

INLINE void add_quad(float *total, quad v, float factor) {
    UNROLL for (u32 k = 0; k < 4; k++) total[2 * k] += low_of(v[k]) * factor, total[2 * k + 1] += high_of(v[k]) * factor;
}

INLINE void sum_row(struct sum s, u32 row) {
    u64 size = 16 * (u64)s.vectors;
    u32 *places = words_at(s.places, (u64)row * s.fanout, s.fanout), *factors = s.factors ? words_at(s.factors, (u64)row * s.fanout, s.fanout) : 0;
    SHARE_OUT(i, s.vectors, 0) {
        float total[8];
        quad v = {0, 0, 0, 0};
        UNROLL for (u32 k = 0; k < 8; k++) total[k] = 0;
        if (s.bias) add_quad(total, ((quad *)AT(s.bias + row * size, size))[i], 1);
        if (s.other_bias) add_quad(total, ((quad *)AT(s.other_bias + row * size, size))[i], 1);
        for (u32 j = 0; j < s.fanout; j++)
            if (places[j] < s.sources) add_quad(total, ((quad *)row_of(s.values, places[j], size))[i], factors ? float_of(factors[j]) : 1);
        UNROLL for (u32 k = 0; k < 4; k++) v[k] = bfloat_of(total[2 * k]) | bfloat_of(total[2 * k + 1]) << 16;
        ((quad *)row_of(s.to_values, row, size))[i] = v;
    }
    SHARE_OUT(k, s.choices, 14) {
        float total = 0;
        for (u32 j = 0; j < s.fanout; j++)
            if (places[j] < s.sources) total += float_of(((u32 *)row_of(s.weights, places[j], 4 * s.choices))[k]);
        ((u32 *)row_of(s.to_weights, row, 4 * s.choices))[k] = code_of(total);
    }
}
