// From counts of rows to the spans of an exchange.

INLINE u32 count_for(struct side s, u32 peer) { return s.counts ? *words_at(s.counts, (u64)peer * s.step, 1) : s.region; }

// Returns the side's rows in all.
INLINE u64 measure_side(struct measure m, struct side s, u32 peer, struct span *span) {
    u64 before = 0, total = 0, size = (u64)count_for(s, peer) * m.record;
    for (u32 i = 0; !s.region && i < m.ranks; i++) total += count_for(s, i), before += i < peer ? count_for(s, i) : 0;
    span->start = s.start + (s.region ? (u64)peer * s.region : before) * m.record;
    span->size = size, span->least = s.counts ? size : 0, span->got = 0;
    return total;
}

INLINE void measure_peer(struct measure m, u32 peer) {
    struct span *spans = (struct span *)AT(m.spans + 2 * sizeof(struct span) * peer, 2 * sizeof(struct span));
    measure_side(m, m.out, peer, &spans[0]);
    u64 received = measure_side(m, m.in, peer, &spans[1]), wrong = m.verdict ? *(u64 *)AT(m.verdict, 8) : 0;
    if (!wrong && received > m.in.rows) wrong = complaint(TOO_MANY, 0, (i64)received);
    if (wrong) spans[0].size = spans[1].size = wrong;
    if (m.filled && peer == 0) *words_at(m.filled, 0, 1) = wrong ? 0 : (u32)received;
}
