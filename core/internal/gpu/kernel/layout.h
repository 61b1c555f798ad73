// Each of these mirrors its namesake in Go, where it is explained.
enum { TAKE = 1, LOAD = 2, STORE = 4, GIVE = 8, FINISH = 16, PHASES = 5 };
enum { ABORT = 1, PREV_CUT = 2, NEXT_CUT = 4, HOLD = 8 };
enum { GIVE_NOTICE = 1, TAKE_NOTICE = 2, OWE_NOTICE = 4, MAX_OWED = 16 };
enum { PROXIED, VIAS = 3, MAX_TRANSFERS = 32 };
enum { SUM, PROD, MAX, MIN, AVG, PRE_MUL_SUM };
enum { SIGNED, UNSIGNED, SINGLE, DOUBLE, NARROW };

struct element {
    u32 kind, bits, mantissa, bias, largest, infinity, overflow, nan;
};

struct reduction {
    u64 scale, scale_at;
    u32 op, ranks;
    struct element element;
};

struct ring {
    u64 src, dst, src_start, src_len, dst_start, dst_len, total, segment, piece, signature, serial;
    u32 items, rounds, width, steps, segments, first, takes, gives;
    u32 until[PHASES], does[PHASES];
    u32 hasty, notices;
    struct reduction reduction;
};

struct transfer {
    u64 src, dst, size, fifo, data;
    u32 piece, first, way;
    u8 via, op, finish, follows;
};

struct exchange {
    u64 serial, signature;
    u32 count, slots, slot_size, sized, from_prev, unused;
    struct reduction reduction;
    struct transfer transfers[MAX_TRANSFERS];
};

struct wiring {
    u64 in, out, in_data, out_data, status, state;
    u32 slots, slot_size, flush, wary;
};

struct status {
    u64 control, unused[7];
    u64 done, sent, received, starved_by_prev, starved_by_next, mismatch, ours, theirs;
    u64 starved_way, mismatched_way, awaited, instead, exchanged[2 * VIAS];
    struct owed {
        u64 chunk, signature;
    } owed[MAX_OWED];
};

struct slot_header {
    u64 filled, tag, length, producer_cut, unused[4], freed, consumer_cut, unused_too[6];
};

// In device memory. It outlives the launch, so a replayed graph carries on
// from wherever the FIFOs have got to. A count of chunks for each way follows it.
struct state {
    u64 next_item, blocks_done, taken, given, sent, received, aborted, blamed, owed, unused;
    u64 exchanged[2 * VIAS], claimed[MAX_TRANSFERS];
};

struct item {
    u32 does, size;
    u64 offset, taken, given;
};
