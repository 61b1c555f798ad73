// FP8: making it from bfloat16, and taking it from one family to the other.

INLINE struct element e4m3(void) {
    struct element e = {NARROW, 8, 3, 7, 0x7e, 0, 0x7e, 0x7f};
    return e;
}

INLINE struct element e4m3_fnuz(void) {
    struct element e = {NARROW, 8, 3, 8, 0x7f, 0, 0x7f, 0x80};
    return e;
}

INLINE float low_of(u32 pair) { return float_of(pair << 16); }
INLINE float high_of(u32 pair) { return float_of(pair & 0xffff0000); }

struct scaling {
    float factor;
    u32 scale;
};

// An infinity or a NaN makes the scale one too, so that it is not lost.
INLINE struct scaling scaling_of(const quad *values, u32 rounds) {
    u32 most = bits_of(1e-4f);
    for (u32 i = 0; i < SCALED / 8; i++) {
        quad v = values[i];
        UNROLL for (u32 k = 0; k < 4; k++) {
            u32 low = v[k] << 16 & 0x7fffffff, high = v[k] & 0x7fff0000;
            most = low > most ? low : most, most = high > most ? high : most;
        }
    }
    struct scaling s = {448 / float_of(most), code_of(float_of(most) * (1.0f / 448))};
    if (rounds) {
        u32 exponent = most >= 0x7f800000 ? 255 : (s.scale + 0x7fffff) >> 23;
        s.factor = exponent == 255 ? 0 : float_of((254 - exponent) << 23), s.scale = exponent << 23;
    }
    return s;
}

INLINE u32 quantize_pair(u32 pair, float factor) { return narrow(e4m3(), low_of(pair) * factor) | narrow(e4m3(), high_of(pair) * factor) << 8; }

// Returns the ith 16 codes of a row. Eight threads each find their scale, which spares them a barrier.
INLINE quad quantize(const quad *values, u32 i, u32 rounds) {
    float factor = scaling_of(values + i / 8 * 16, rounds).factor;
    quad codes = {0, 0, 0, 0}, a = values[2 * i], b = values[2 * i + 1];
    UNROLL for (u32 k = 0; k < 2; k++) {
        codes[k] = quantize_pair(a[2 * k], factor) | quantize_pair(a[2 * k + 1], factor) << 16;
        codes[2 + k] = quantize_pair(b[2 * k], factor) | quantize_pair(b[2 * k + 1], factor) << 16;
    }
    return codes;
}

// The same bits mean half as much in FNUZ, so doubling the scale is exact. The other way round 240 would be a NaN,
// so there the values stay and the scale does too.
INLINE quad convert(quad codes, u32 to_fnuz) {
    UNROLL for (u32 k = 0; k < 4; k++) {
        u32 four = 0;
        for (u32 at = 0; at < 32; at += 8) {
            u32 code = codes[k] >> at & 0xff;
            four |= (!to_fnuz ? narrow(e4m3(), widen(e4m3_fnuz(), code)) : (code & 0x7f) == 0x7f ? 0x80 : code == 0x80 ? 0 : code) << at;
        }
        codes[k] = four;
    }
    return codes;
}

INLINE u32 doubled(u32 scale, u32 is_exponents) {
    if (!is_exponents) return code_of(2 * float_of(scale));
    for (u32 at = 0; at < 32; at += 8) scale += (u32)((scale >> at & 0xff) != 0xff) << at;
    return scale;
}
