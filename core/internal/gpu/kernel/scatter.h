// Copying each row to its places. A block takes a row at a time, and reads it once.

// The top bit of a record's origin says that its FP8 is FNUZ.
enum { FAMILY_AT = 31 };

#define EACH_PLACE(place) \
    for (u32 j = 0, place; j < s.fanout; j++) \
        if ((place = places ? places[j] : row) < s.to.rows)

INLINE void store_scale(struct scatter s, u32 place, u32 i, u32 scale) {
    u64 at = s.to.scales.at + place / s.to.block_rows * s.to.scale_block + place % s.to.block_rows * s.to.scales.stride;
    if (s.flags & GIVES_EXPONENTS)
        *AT(at + i / 4 * s.to.scale_step + i % 4, 1) = (u8)(scale >> 23);
    else
        *words_at(at + i * s.to.scale_step, 0, 1) = scale;
}

// A row beyond those that have come chooses no expert.
INLINE void pad_row(struct scatter s, u32 row) {
    SHARE_OUT(k, s.choices, 0) {
        if (s.to.experts.at) ((i64 *)row_of(s.to.experts, row, 8 * s.choices))[k] = -1;
        if (s.to.weights.at) ((u32 *)row_of(s.to.weights, row, 4 * s.choices))[k] = 0;
    }
}

INLINE void scatter_row(struct scatter s, u32 row) {
    u32 source = s.sources ? *words_at(s.sources, row, 1) : row, *places = s.places ? words_at(s.places, (u64)row * s.fanout, s.fanout) : 0, copies = 0;
    EACH_PLACE(place) copies++;
    if (!copies || source >= s.from.rows) return;
    if (s.filled && row >= *words_at(s.filled, 0, 1)) {
        if (s.flags & UNPACKS) pad_row(s, row);
        return;
    }
    u32 is_fnuz = (s.flags & FNUZ) != 0, origin = s.from.origin.at ? *(u32 *)row_of(s.from.origin, source, 4) : row | is_fnuz << FAMILY_AT;
    u32 converts = s.flags & CONVERTS && origin >> FAMILY_AT != is_fnuz;
    quad *values = (quad *)row_of(s.from.values, source, (s.flags & QUANTIZES ? 32 : 16) * (u64)s.vectors);
    u32 vectors = s.from.values.at == s.to.values.at && !converts ? 0 : s.vectors;
    SHARE_OUT(i, vectors, 0) {
        quad v = s.flags & QUANTIZES ? quantize(values, i, s.flags & ROUNDS) : values[i];
        if (converts) v = convert(v, is_fnuz);
        EACH_PLACE(place) ((quad *)row_of(s.to.values, place, 16 * (u64)s.vectors))[i] = v;
    }
    SHARE_OUT(i, s.scales, 14) {
        u32 scale = s.flags & QUANTIZES ? scaling_of(values + 16 * i, s.flags & ROUNDS).scale : *words_at(s.from.scales.at + source * s.from.scales.stride + i * s.from.scale_step, 0, 1);
        if (converts && is_fnuz) scale = doubled(scale, s.flags & HAS_EXPONENTS);
        EACH_PLACE(place) store_scale(s, place, i, scale);
    }
    SHARE_OUT(k, s.choices, 13) {
        i64 expert = s.from.experts.at ? ((i64 *)row_of(s.from.experts, source, 8 * s.choices))[k] : s.first;
        u32 weight = s.from.weights.at ? ((u32 *)row_of(s.from.weights, source, 4 * s.choices))[k] : 0;
        if (s.flags & UNPACKS && is_among(expert, s.first, s.width))
            expert -= s.first;
        else if (s.flags & UNPACKS)
            expert = -1, weight = 0;
        EACH_PLACE(place) {
            if (s.to.experts.at) ((i64 *)row_of(s.to.experts, place, 8 * s.choices))[k] = expert;
            if (s.to.weights.at) ((u32 *)row_of(s.to.weights, place, 4 * s.choices))[k] = weight;
        }
    }
    SHARE_OUT(rank, s.to.mask.at ? s.ranks : 0, 12) {
        EACH_PLACE(place) row_of(s.to.mask, place, s.ranks)[rank] = row_of(s.from.mask, source, s.ranks)[rank];
    }
    SHARE_OUT(one, s.to.origin.at ? 1u : 0, 11) {
        EACH_PLACE(place) *(u32 *)row_of(s.to.origin, place, 4) = s.flags & UNPACKS ? origin << 1 >> 1 : origin;
    }
}
