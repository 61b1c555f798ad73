// Each of these mirrors its namesake in Go, where it is explained.
enum { SORTS = 1, MEASURES, SCATTERS, SUMS };
enum { EACH_TOKEN, EACH_EXPERT, EACH_CHOICE };
enum { BAD_EXPERT, BAD_LAYOUT, TOO_MANY };
enum { QUANTIZES = 1, ROUNDS = 2, CONVERTS = 4, FNUZ = 8, HAS_EXPONENTS = 16, GIVES_EXPONENTS = 32, UNPACKS = 64 };
enum { SCALED = 128, SPOILT = 0xff };

struct view {
    u64 at, stride;
};

struct sort {
    struct view experts, mask;
    u64 column_of, arrived, earlier, counts, tally, places, flags, ranges, verdict, stamp;
    u32 rows, choices, ranks, columns, first, width, all, unit, region, each, record, unused;
};

struct side {
    u64 counts, start;
    u32 step, region, rows, unused;
};

struct measure {
    struct side out, in;
    u64 spans, verdict, filled;
    u32 ranks, record;
};

struct tokens {
    struct view values, scales, experts, weights, mask, origin;
    u64 scale_step, scale_block;
    u32 rows, block_rows;
};

struct scatter {
    struct tokens from, to;
    u64 sources, places, filled;
    u32 rows, fanout, vectors, scales, choices, ranks, first, width, flags, unused;
};

struct sum {
    struct view values, weights, to_values, to_weights;
    u64 places, factors, bias, other_bias;
    u32 rows, sources, fanout, vectors, choices, unused;
};

struct routing {
    u32 does, unused;
    struct sort sort;
    struct measure measure;
    struct scatter scatter;
    struct sum sum;
};

// It is loaded and stored whole.
typedef u32 quad __attribute__((vector_size(16)));

#define NOWHERE (~0u)

// Each loop starts in a warp of its own, so that a row's short fields are read at the same time.
#define SHARE_OUT(i, count, warp) for (u32 i = (THREAD + THREADS - 32 * (warp) % THREADS) % THREADS; i < (count); i += THREADS)

INLINE u8 *row_of(struct view v, u32 row, u64 size) { return AT(v.at + row * v.stride, size); }

INLINE u32 *words_at(u64 address, u64 first, u32 count) { return (u32 *)AT(address + 4 * first, 4 * (u64)count); }

INLINE u64 complaint(u32 kind, u32 token, i64 value) {
    u32 most = 0x7fffffff;
    return (u64)1 << 63 | (u64)kind << 60 | (u64)token << 32 | (value > (i64)most ? most : value < -(i64)most ? most + 1 : (u32)value);
}
