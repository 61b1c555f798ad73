// Each of these mirrors its namesake in Go, where it is explained.
enum { TAKE = 1, LOAD = 2, STORE = 4, GIVE = 8, FINISH = 16, PHASES = 5 };
enum { ABORT = 1, HOLD = 2, RECALL_AT = 2, RUNNING = 1 };
enum { FINISHES = 1, FOLLOWS = 2, VARIABLE = 4, WAITS = 8, ON_RING = 16, SHORT = 32, DIRECT = 64, TO_NEXT = 0, FROM_PREV = 1 };
enum { GIVE_NOTICE = 1, TAKE_NOTICE = 2, OWE_NOTICE = 4, MAX_OWED = 16 };
enum { PROXIED, ON_GPU = 2, VIAS = 3, MAX_TRANSFERS = 32, SHORT_SLOT = 16 << 10 };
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
    u64 src_start, dst_start, total, segment;
    u32 piece, items, rounds, width, steps, segments, first, takes, gives;
    u32 until[PHASES], does[PHASES];
    u32 hasty, notices, lean;
};

struct transfer {
    u64 src, dst, size, fifo, data;
    u32 piece, first, way;
    u8 via, op, flags, packing;
};

struct span {
    u64 start, size, least, got;
};

struct launch {
    u64 serial, signature, spans_at;
    u32 count, slots, slot_size;
    u16 sized;
    u8 brief, leaves;
    struct reduction reduction;
    struct ring ring;
    struct transfer transfers[MAX_TRANSFERS];
};

struct wiring {
    u64 status, state, in;
    u32 in_slots, in_way, from_prev, wary;
};

struct status {
    u64 control, unused[7];
    u64 done, starved, mismatched, ours, theirs, awaited, instead, moved[2 * VIAS];
    struct owed {
        u64 chunk, signature;
    } owed[MAX_OWED];
    u64 damaged, recall_from, recall_to, recall_size, recalled, misfit, mark;
};

struct slot_header {
    u64 filled, tag, length, producer_cut, producer_saved, away, unused[2], freed, consumer_cut, consumer_saved, offered, unused_too[4];
};

// In device memory. It outlives the launch, so a replayed graph carries on
// from wherever the FIFOs have got to. A count of chunks for each way follows it.
struct state {
    u64 next_item, blocks_done, ended, aborted, blamed, owed, moved[2 * VIAS], claimed[MAX_TRANSFERS], saved[MAX_TRANSFERS], recalls;
};
