// Moving a piece that comes or goes packed. Each tile passes through the GPU's shared memory,
// so the bus sees only whole vectors in a row, and what a peer has written is read once.

enum { TILE_BLOCKS = 128, TILE_SIZE = TILE_BLOCKS * BLOCK_SIZE, HEAD_VECTORS = 2 * TILE_BLOCKS / 16 };

union heads {
    vec vectors[HEAD_VECTORS];
    u16 of[TILE_BLOCKS];
};

struct tile {
    vec rows[TILE_BLOCKS][BLOCK_VECTORS + 1]; // the spare vector gives neighbouring threads different banks
    union {
        vec vectors[TILE_SIZE / 16];
        u32 words[TILE_SIZE / 4];
    } planes;
    union heads coming, heads; // of the next tile that is taken, and of the one at hand
    union {
        u8 of[TILE_BLOCKS];
        u32 fours[TILE_BLOCKS / 4];
    } counts;
    u32 starts[TILE_BLOCKS + 1]; // of each block's planes, and their end
};

#define EACH(i, count) for (u32 i = THREAD; i < (count); i += THREADS)

INLINE u32 padded(u32 size) { return (size + 15) & ~15u; }

INLINE vec *raw_vector(struct tile *s, u32 at) { return &s->rows[at / BLOCK_SIZE][at / 16 % BLOCK_VECTORS]; }

// Returns where a thread starts, which may be before the start. Tiles lie anywhere, and the bus wants whole lines.
INLINE u32 first_vector(u8 *start) { return 16 * THREAD - (u32)(u64)start % 128; }

INLINE void put_vector(u8 *to, vec v) { store_slot((vec *)to, v); }

INLINE void set_head(struct tile *s, u32 b, u32 head) { s->heads.of[b] = (u16)head, s->counts.of[b] = (u8)planes_in(head); }

// Follows set_head for every block of a whole tile. Returns the bytes of all planes.
INLINE u32 place_planes(struct tile *s) {
    TILE_BARRIER();
    EACH(b, TILE_BLOCKS + 1) {
        u32 start = 0;
        for (u32 i = 0; i < b / 4; i++) start += s->counts.fours[i] * 0x01010101 >> 24;
        if (b % 4) start += (s->counts.fours[b / 4] << (32 - 8 * (b % 4))) * 0x01010101 >> 24;
        s->starts[b] = start;
    }
    TILE_BARRIER();
    return 4 * s->starts[TILE_BLOCKS];
}

// Reads the planes of one tile and the heads of the next, all in one crossing of the bus. The chunk has so many bytes left.
INLINE void fetch_packed(struct tile *s, u8 *in, u32 planes, u32 left) {
    u32 end = min32(planes + sizeof(union heads), left);
    for (u32 at = first_vector(in); (int)at < (int)end; at += 2 * 16 * THREADS) {
        vec v[2];
        UNROLL for (u32 i = 0; i < 2; i++) if (at + i * 16 * THREADS < end) v[i] = load_slot((vec *)(in + (at + i * 16 * THREADS)));
        UNROLL for (u32 i = 0; i < 2; i++) {
            u32 to = at + i * 16 * THREADS;
            if (to < planes)
                s->planes.vectors[to / 16] = v[i];
            else if (to < end)
                s->coming.vectors[(to - planes) / 16] = v[i];
        }
    }
    TILE_BARRIER();
}

// Fills the rows. Returns the bytes that the tile had, or 0 if it is damaged.
INLINE u32 take_tile(struct tile *s, u8 *in, u32 left, u32 raw) {
    u32 blocks = raw / BLOCK_SIZE, heads = padded(2 * blocks);
    if (!blocks || heads > left) return 0;
    EACH(b, TILE_BLOCKS) set_head(s, b, b < blocks ? s->coming.of[b] : 0);
    u32 size = heads + padded(place_planes(s));
    if (size >= raw || size > left) return 0;
    fetch_packed(s, in + heads, size - heads, left - heads);
    EACH(b, blocks) unpack_block(s->rows[b], s->planes.words + s->starts[b], s->heads.of[b]);
    TILE_BARRIER();
    return size;
}

// Writes the rows to a slot, packed if they then have at most so many bytes. Returns how many they have.
INLINE u32 give_tile(struct tile *s, u8 *out, u32 most, u32 raw) {
    u32 blocks = raw / BLOCK_SIZE, heads = padded(2 * blocks);
    TILE_BARRIER();
    EACH(b, TILE_BLOCKS) set_head(s, b, b < blocks ? head_of(s->rows[b]) : 0);
    u32 planes = place_planes(s), size = heads + padded(planes);
    if (size >= raw || size > most) {
        for (u32 at = first_vector(out); (int)at < (int)raw; at += 16 * THREADS)
            if (at < raw) put_vector(out + at, *raw_vector(s, at));
        return raw;
    }
    EACH(b, blocks) pack_block(s->planes.words + s->starts[b], s->rows[b], s->heads.of[b]);
    EACH(i, (padded(planes) - planes) / 4) s->planes.words[planes / 4 + i] = 0;
    TILE_BARRIER();
    for (u32 at = first_vector(out); (int)at < (int)size; at += 16 * THREADS)
        if (at < size) put_vector(out + at, *(at < heads ? &s->heads.vectors[at / 16] : &s->planes.vectors[(at - heads) / 16]));
    return size;
}

// Does to a tile what carry does, with the rows in place of each slot that is packed.
INLINE void carry_tile(struct tile *s, const struct element *e, struct arithmetic m, struct places to, int unpacked, int packs) {
    if (unpacked) to.in = 0;
    if (packs) to.out = 0;
    for (u32 at = 16 * THREAD; at < to.size; at += 2 * 16 * THREADS) {
        struct operands o[2];
        UNROLL for (u32 i = 0; i < 2; i++) o[i] = fetch(to, at + i * 16 * THREADS);
        UNROLL for (u32 i = 0; i < 2; i++) {
            u32 here = at + i * 16 * THREADS;
            if (here >= to.size) continue;
            if (unpacked) o[i].taken = *raw_vector(s, here);
            vec v = deliver(e, m, to, here, o[i]);
            if (packs) *raw_vector(s, here) = v;
        }
    }
}

enum { DAMAGED = 1 << 30 };

// Carries tiles while the chunk that comes, which has so many bytes, is packed or the one that goes stays within its share.
// It leaves the places of the rest, and returns the bytes that it has saved in giving, or DAMAGED.
INLINE u32 carry_packed(struct tile *s, const struct element *e, struct arithmetic m, struct places *to, u32 left, u32 share) {
    u32 done = 0, written = 0;
    if (left < to->size) fetch_packed(s, to->in, 0, left);
    while (left < to->size || (share && to->size >= BLOCK_SIZE)) {
        struct places part = *to;
        u32 raw = part.size = min32(to->size, TILE_SIZE) / BLOCK_SIZE * BLOCK_SIZE, taken = raw, given = raw;
        if (left < to->size && !(taken = take_tile(s, to->in, left, raw))) return DAMAGED;
        if (left - taken > to->size - raw) return DAMAGED;
        carry_tile(s, e, m, part, taken < raw, share != 0);
        if (share) given = give_tile(s, to->out, (done + raw) / 128 * share / 2 - written, raw);
        if (given == raw) share = 0;
        TILE_BARRIER();
        left -= taken, done += raw, written += given, to->size -= raw;
        if (to->in) to->in += taken;
        if (to->out) to->out += given;
        if (to->src) to->src += raw;
        if (to->dst) to->dst += raw;
    }
    return done - written;
}
