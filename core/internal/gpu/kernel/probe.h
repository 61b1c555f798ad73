// A second kernel, which uses the first one's primitives to echo what the host writes. Unlike
// that one it gives up by itself, since a GPU that fails it cannot be told to. See probe.go.

enum { PROBE_ROUNDS = 4, PROBE_VECTORS = 512 };

struct probe {
    u64 answered, polls[PROBE_ROUNDS], unused[11];
    u64 asked, unused_too[15];
    vec question[PROBE_VECTORS], answer[PROBE_VECTORS];
};

INLINE u32 hears(struct probe *p, u32 round, u64 patience) {
    SYSTEM_FENCE();
    poke(&p->answered, round + 1);
    for (u64 polls = 1; peek(&p->asked) <= round; polls++) {
        if (polls > patience) return 0;
        if (polls % 16 == 0) poke(&p->polls[round], polls);
        PAUSE();
    }
    return 1;
}

KERNEL void hetlink_probe(u64 address, u64 patience) {
    SHARED u32 heard;
    struct probe *p = (struct probe *)AT(address, sizeof(struct probe));
    for (u32 round = 0; round < PROBE_ROUNDS; round++) {
        EVERY_THREAD_FENCE();
        for (u32 i = THREAD; i < PROBE_VECTORS; i += THREADS) {
            vec v = load_slot(&p->question[i]);
            store_slot(&p->answer[i], v);
        }
        EVERY_THREAD_FENCE();
        BARRIER();
        if (THREAD == 0) heard = hears(p, round, patience);
        BARRIER();
        if (!heard) return;
    }
}
