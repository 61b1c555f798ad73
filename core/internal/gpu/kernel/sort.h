// Sorting rows into columns. A block takes a column at a time, and each thread a run of rows, so the rows keep their order.

enum { MOST_THREADS = 512, RUN = 32 };

struct tallies {
    u32 of_thread[MOST_THREADS], of_run[MOST_THREADS / RUN];
    u64 complaint; // any thread's will do
};

// Returns the sum of the earlier threads' counts.
INLINE u32 count_before(struct tallies *t, u32 count, u32 *total) {
    u32 before = 0;
    t->of_thread[THREAD] = count;
    BARRIER();
    for (u32 i = THREAD / RUN * RUN; i < THREAD; i++) before += t->of_thread[i];
    if (THREAD % RUN == RUN - 1 || THREAD == THREADS - 1) t->of_run[THREAD / RUN] = before + count;
    BARRIER();
    *total = 0;
    for (u32 run = 0; run * RUN < THREADS; run++) *total += t->of_run[run], before += run < THREAD / RUN ? t->of_run[run] : 0;
    return before;
}

INLINE int has_arrived(struct sort s, u32 row) {
    if (!s.arrived) return 1;
    struct span *from = (struct span *)AT(s.arrived + sizeof(struct span) * (2 * (row / s.each) + 1), sizeof(struct span));
    return (u64)(row % s.each) * s.record < from->got;
}

INLINE i64 *experts_of(struct sort s, u32 row) { return (i64 *)row_of(s.experts, row, 8 * s.choices); }

INLINE int is_among(i64 expert, u32 first, u32 count) { return (u64)expert - first < count; }

// Returns a bit for each of a row's choices that takes a place in the column.
INLINE u64 hits_in(struct sort s, u32 row, u32 column) {
    u64 hits = 0;
    if (s.mask.at) {
        u8 *mask = row_of(s.mask, row, s.ranks);
        if (!s.column_of) return mask[column] == 1;
        u32 *column_of = words_at(s.column_of, 0, s.ranks);
        for (u32 rank = 0; rank < s.ranks; rank++) hits |= column_of[rank] == column && mask[rank] == 1;
        return hits;
    }
    if (!has_arrived(s, row)) return 0;
    i64 *experts = experts_of(s, row);
    for (u32 k = 0; k < s.choices; k++) {
        u64 hit = is_among(experts[k], s.first + column * s.width, s.width);
        for (u32 j = 0; hit && s.unit == EACH_EXPERT && j < k; j++) hit = experts[j] != experts[k];
        hits |= hit << k;
    }
    return s.unit == EACH_TOKEN ? hits != 0 : hits;
}

INLINE u32 bits_in(u64 hits) {
    u32 count = 0;
    for (; hits; hits &= hits - 1) count++;
    return count;
}

INLINE u64 complaint_of(struct sort s, u32 row) {
    for (u32 k = 0; s.experts.at && k < s.choices; k++) {
        i64 expert = experts_of(s, row)[k];
        if (expert != -1 && !is_among(expert, 0, s.all)) return complaint(BAD_EXPERT, row, expert);
    }
    for (u32 rank = 0; s.mask.at && rank < s.ranks; rank++)
        if (row_of(s.mask, row, s.ranks)[rank] > 1) return complaint(BAD_LAYOUT, row, 0);
    return 0;
}

// A row's experts take their places in rising order, so two ranks agree on those however each has the choices ordered.
INLINE void place_choices(struct sort s, u32 row, u32 column, u64 hits, u32 next) {
    u32 *places = words_at(s.places, (u64)row * s.choices, s.choices);
    i64 *experts = experts_of(s, row);
    int is_there = has_arrived(s, row);
    for (u32 k = 0; k < s.choices; k++) {
        if (is_there && is_among(experts[k], s.first + column * s.width, s.width)) {
            u32 place = next;
            for (u32 j = 0; j < s.choices; j++) place += hits >> j & 1 && experts[j] < experts[k];
            places[k] = place;
        } else if (column == 0 && !(is_there && is_among(experts[k], s.first, s.columns * s.width))) {
            places[k] = NOWHERE;
        }
    }
}

INLINE u32 *range_of(struct sort s, u32 column, u32 source) { return words_at(s.ranges, 2 * ((u64)column * (s.rows / s.each) + source), 2); }

INLINE void sort_column(struct sort s, struct tallies *t, u32 column) {
    u32 share = (s.rows + THREADS - 1) / THREADS, from = THREAD * share, to = from + share < s.rows ? from + share : s.rows;
    u32 count = 0, total, start = column * s.region;
    for (u32 row = from; row < to; row++) count += bits_in(hits_in(s, row, column));
    if (THREAD == 0) t->complaint = 0;
    u32 next = count_before(t, count, &total);
    for (u32 i = 0; s.earlier && i < column; i++) start += *words_at(s.earlier, i, 1);
    for (u32 row = from; row < to; row++) {
        u64 hits = count ? hits_in(s, row, column) : 0, wrong = column == 0 && s.all ? complaint_of(s, row) : 0, cell = (u64)row * s.columns + column;
        if (wrong) t->complaint = wrong;
        if (s.flags) *AT(s.flags + cell, 1) = wrong ? SPOILT : (u8)hits;
        if (s.ranges && row % s.each == 0) range_of(s, column, row / s.each)[1] = next;
        if (s.places && s.unit == EACH_TOKEN) *words_at(s.places, cell, 1) = hits ? start + next : NOWHERE;
        if (s.places && s.unit != EACH_TOKEN && (hits || column == 0)) place_choices(s, row, column, hits, start + next);
        next += bits_in(hits);
    }
    BARRIER();
    SHARE_OUT(source, s.ranges ? s.rows / s.each : 0, 1) {
        u32 *range = range_of(s, column, source);
        range[0] = (source + 1 < s.rows / s.each ? range_of(s, column, source + 1)[1] : total) - range[1];
    }
    if (THREAD != 0) return;
    if (s.counts) *words_at(s.counts, column, 1) = total;
    if (s.tally) *words_at(s.tally, column, 1) += total;
    if (s.verdict && column == 0) *(u64 *)AT(s.verdict, 8) = t->complaint, *(u64 *)AT(s.verdict + 8, 8) = s.stamp;
}
