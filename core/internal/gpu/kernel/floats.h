// Between float32 and the narrower floats, with integer arithmetic.

INLINE float float_of(u32 bits) {
    float f;
    __builtin_memcpy(&f, &bits, sizeof f);
    return f;
}

INLINE u32 bits_of(float f) {
    u32 bits;
    __builtin_memcpy(&bits, &f, sizeof bits);
    return bits;
}

INLINE u32 code_of(float f) { return f != f ? 0x7fffffff : bits_of(f); }

INLINE float widen(struct element e, u32 code) {
    u32 sign = 1u << (e.bits - 1), magnitude = code & (sign - 1);
    u32 bits = bits_of(float_of(magnitude << (23 - e.mantissa)) * float_of((254 - e.bias) << 23));
    if (magnitude > e.largest || code == e.nan) bits = e.infinity && magnitude == e.infinity ? 0x7f800000 : 0x7fc00000;
    return float_of(bits | (code & sign ? 0x80000000 : 0));
}

INLINE u32 narrow(struct element e, float f) {
    u32 sign = 1u << (e.bits - 1), magnitude = bits_of(f) & 0x7fffffff, shift = 23 - e.mantissa, code;
    if (magnitude > 0x7f800000) return e.nan;
    if (magnitude < (128 - e.bias) << 23) {
        // Adding a number whose last place is the smallest subnormal rounds for us.
        u32 anchor = (128 - e.bias + shift) << 23;
        code = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
    } else {
        magnitude -= (127 - e.bias) << 23;
        code = (magnitude + (1u << (shift - 1)) - 1 + (magnitude >> shift & 1)) >> shift;
    }
    if (code > e.largest) code = e.overflow;
    return bits_of(f) >> 31 && (code || e.nan != sign) ? code | sign : code;
}
