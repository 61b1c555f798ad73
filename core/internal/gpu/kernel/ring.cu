// The one kernel: it runs a whole plan (see ../plan.go), reading and writing
// the rings itself, so a collective of any size is one launch and needs
// no later help from the driver.
//
// It is written in what C, CUDA, HIP and OpenCL have in common, and includes
// nothing. After a change, `make kernels` regenerates the PTX and the SPIR-V.

typedef unsigned char u8;
typedef unsigned int u32;
#if defined(__OPENCL_C_VERSION__)
typedef unsigned long u64;
typedef long i64;
#else
typedef unsigned long long u64;
typedef long long i64;
#endif
typedef struct __attribute__((aligned(16))) { u64 lo, hi; } vec;

#if defined(__HIPCC_RTC__) || defined(__CUDA__)
#define INLINE static __attribute__((device)) inline __attribute__((always_inline))
#define OUTLINE static __attribute__((device)) __attribute__((noinline))
#define SHARED __attribute__((shared))
#define AT(address, size) ((u8 *)(address))
#define BARRIER() __syncthreads()
#endif

#if defined(__HIPCC_RTC__)
#define KERNEL extern "C" __global__ __launch_bounds__(512)
#define THREAD threadIdx.x
#define THREADS blockDim.x
#define BLOCKS gridDim.x
#define FETCH_ADD(p, n) atomicAdd(p, n)
#define PAUSE() __builtin_amdgcn_s_sleep(8)
#define DEVICE_FENCE() __threadfence()
#define SYSTEM_FENCE() __threadfence_system()
// A barrier does not carry one wave's fence to the others.
#define EVERY_THREAD_FENCE() __threadfence_system()
INLINE u64 peek(u64 *p) { return __atomic_load_n(p, __ATOMIC_ACQUIRE); }
INLINE void poke(u64 *p, u64 v) { __atomic_store_n(p, v, __ATOMIC_RELAXED); }
INLINE vec load_slot(vec *p) {
    vec v = {__builtin_nontemporal_load(&p->lo), __builtin_nontemporal_load(&p->hi)};
    return v;
}
#elif defined(__CUDA__)
#define KERNEL extern "C" __attribute__((global)) __attribute__((launch_bounds(512, 1)))
#define THREAD ((u32)__nvvm_read_ptx_sreg_tid_x())
#define THREADS ((u32)__nvvm_read_ptx_sreg_ntid_x())
#define BLOCKS ((u32)__nvvm_read_ptx_sreg_nctaid_x())
#define FETCH_ADD(p, n) ((u64)__nvvm_atom_add_gen_ll((i64 *)(p), (i64)(n)))
#define PAUSE()
#define DEVICE_FENCE() __nvvm_membar_gl()
#define SYSTEM_FENCE() __nvvm_membar_sys()
#define EVERY_THREAD_FENCE()
// Volatile loads bypass the caches, which know nothing of the host's writes.
INLINE u64 peek(u64 *p) { return *(volatile u64 *)p; }
INLINE void poke(u64 *p, u64 v) { *(volatile u64 *)p = v; }
INLINE vec load_slot(vec *p) {
    vec v;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(v.lo), "=l"(v.hi) : "l"(p) : "memory");
    return v;
}
#elif defined(__OPENCL_C_VERSION__)
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL kernel
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static
#define SHARED local
#define AT(address, size) ((u8 *)(global u8 *)(address))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define THREAD ((u32)get_local_id(0))
#define THREADS ((u32)get_local_size(0))
#define BLOCKS ((u32)get_num_groups(0))
#define FETCH_ADD(p, n) atom_add((volatile global u64 *)(p), n)
#define FENCE(scope) atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acq_rel, scope)
#define DEVICE_FENCE() FENCE(memory_scope_device)
#define SYSTEM_FENCE() FENCE(memory_scope_all_svm_devices)
#define EVERY_THREAD_FENCE() SYSTEM_FENCE()
// No atomics on the host's memory, which the bus may not carry: a fence before
// each poll drops what is cached.
#define PAUSE() SYSTEM_FENCE()
INLINE u64 peek(u64 *p) { return *(volatile global u64 *)p; }
INLINE void poke(u64 *p, u64 v) { *(volatile global u64 *)p = v; }
INLINE vec load_slot(vec *p) {
    ulong2 both = *(volatile global ulong2 *)p;
    vec v = {both.x, both.y};
    return v;
}
#endif

// Each of these mirrors its namesake in Go, where it is explained.
enum { TAKE = 1, LOAD = 2, STORE = 4, GIVE = 8, FINISH = 16, PHASES = 5 };
enum { ABORT = 1, PREV_CUT = 2, NEXT_CUT = 4 };
enum { SUM, PROD, MAX, MIN, AVG, PRE_MUL_SUM };
enum { SIGNED, UNSIGNED, SINGLE, DOUBLE, NARROW };

struct element {
    u32 kind, bits, mantissa, bias, largest, infinity, overflow, nan;
};

struct plan {
    u64 src, dst, src_start, src_len, total, segment, piece, signature, serial, scale, scale_at;
    u32 items, rounds, width, steps, segments, first, takes, gives;
    u32 until[PHASES], does[PHASES];
    u32 op, ranks;
    struct element element;
};

struct wiring {
    u64 in, out, in_data, out_data, status, state;
    u32 slots, slot_size, flush, unused;
};

struct status {
    u64 control, unused[7];
    u64 done, sent, received, starved_by_prev, starved_by_next, mismatch, ours, theirs;
};

struct slot_header {
    u64 filled, length, tag, unused[5], freed, unused_too[7];
};

// In device memory. It outlives the launch, so a replayed graph carries on
// from wherever the rings have got to.
struct state {
    u64 next_item, blocks_done, taken, given, sent, received, aborted;
};

struct item {
    u32 does, size;
    u64 offset, taken, given;
};

// Arithmetic.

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

// The maximum and the minimum prefer a number to a NaN, and put -0 below +0.
#define APPLY(op, x, y, x_is_negative)                                                      \
    ((op) == PROD                 ? (x) * (y)                                               \
     : (op) != MAX && (op) != MIN ? (x) + (y)                                               \
     : (x) == (y)                 ? (((x_is_negative) != 0) == ((op) == MIN) ? (x) : (y))   \
     : (y) != (y) || ((op) == MAX ? (x) > (y) : (x) < (y)) ? (x) : (y))

// What a step does to each element.
struct arithmetic {
    u32 op, ranks, does;
    u64 scale;
};

INLINE u64 reduce_integer(struct element e, struct arithmetic m, u64 taken, u64 own) {
    u32 spare = 64 - e.bits, op = m.op;
    if (op == PRE_MUL_SUM) own *= m.scale;
    // Flipping the sign bit orders signed numbers as unsigned ones.
    u64 flip = e.kind == SIGNED && (op == MAX || op == MIN) ? (u64)1 << (e.bits - 1) : 0, r = own;
    taken ^= flip, own ^= flip;
    if (m.does & TAKE)
        r = flip ^ (op == PROD ? taken * own : op != MAX && op != MIN ? taken + own : (taken > own) == (op == MAX) ? taken : own);
    if (op != AVG || !(m.does & FINISH)) return r;
    return e.kind == SIGNED ? (u64)(((i64)(r << spare) >> spare) / (i64)m.ranks) : (r << spare >> spare) / m.ranks;
}

INLINE u32 reduce_float(struct element e, struct arithmetic m, u32 taken, u32 own) {
    int single = e.kind == SINGLE;
    float x = single ? float_of(taken) : widen(e, taken), y = single ? float_of(own) : widen(e, own);
    if (m.op == PRE_MUL_SUM && !single)
        y = widen(e, narrow(e, y * widen(e, (u32)m.scale)));
    else if (m.op >= AVG)
        y *= float_of((u32)m.scale);
    if (m.does & TAKE) y = APPLY(m.op, x, y, bits_of(x) >> 31);
    return single ? bits_of(y) : narrow(e, y);
}

// Reduces the elements in one word of a chunk and one of this rank's source.
OUTLINE u64 reduce(struct element e, struct arithmetic m, u64 taken, u64 own) {
#ifndef WITHOUT_DOUBLES
    if (e.kind == DOUBLE) {
        double x, y, scale;
        __builtin_memcpy(&x, &taken, sizeof x);
        __builtin_memcpy(&y, &own, sizeof y);
        __builtin_memcpy(&scale, &m.scale, sizeof scale);
        if (m.op >= AVG) y *= scale;
        if (m.does & TAKE) y = APPLY(m.op, x, y, taken >> 63);
        __builtin_memcpy(&own, &y, sizeof own);
        return own;
    }
#endif
    u64 mask = ~(u64)0 >> (64 - e.bits), result = 0;
    for (u32 at = 0; at < 64; at += e.bits) {
        u64 a = taken >> at & mask, b = own >> at & mask;
        b = e.kind == SIGNED || e.kind == UNSIGNED ? reduce_integer(e, m, a, b) : reduce_float(e, m, (u32)a, (u32)b);
        result |= (b & mask) << at;
    }
    return result;
}

// Gradients are mostly summed in these three types, so each has a short way.

INLINE u64 add_singles(u64 a, u64 b) {
    return bits_of(float_of((u32)a) + float_of((u32)b)) |
           (u64)bits_of(float_of((u32)(a >> 32)) + float_of((u32)(b >> 32))) << 32;
}

INLINE u64 add_shorts(u32 mantissa, u32 bias, u64 a, u64 b) {
    u32 infinity = (2 * bias + 1) << mantissa;
    struct element e = {NARROW, 16, mantissa, bias, infinity - 1, infinity, infinity, 0x7fff};
    u64 sum = 0;
    for (u32 at = 0; at < 64; at += 16) sum |= (u64)narrow(e, widen(e, a >> at & 0xffff) + widen(e, b >> at & 0xffff)) << at;
    return sum;
}

OUTLINE u64 add_halves(u64 a, u64 b) { return add_shorts(10, 15, a, b); }
OUTLINE u64 add_bfloats(u64 a, u64 b) { return add_shorts(7, 127, a, b); }

INLINE u64 combine(const struct plan *p, struct arithmetic m, u64 taken, u64 own) {
    if (m.op == SUM && p->element.kind == SINGLE) return add_singles(taken, own);
    if (m.op == SUM && p->element.bits == 16) return p->element.bias == 15 ? add_halves(taken, own) : add_bfloats(taken, own);
    return reduce(p->element, m, taken, own);
}

// Moving a piece. Slots are always aligned and have room for a whole last
// vector, so the bus sees only wide accesses however the user's buffers lie.

OUTLINE vec load_bytes(const u8 *p, u32 size) {
    vec v = {0, 0};
    for (u32 i = 0; i < size && i < 8; i++) v.lo |= (u64)p[i] << 8 * i;
    for (u32 i = 8; i < size && i < 16; i++) v.hi |= (u64)p[i] << 8 * (i - 8);
    return v;
}

OUTLINE void store_bytes(u8 *p, u32 size, vec v) {
    for (u32 i = 0; i < size && i < 16; i++) p[i] = (u8)((i < 8 ? v.lo : v.hi) >> 8 * (i % 8));
}

INLINE u8 *slot_data(const struct wiring *w, u64 data, u64 chunk) {
    return AT(data + (u64)(chunk % w->slots) * w->slot_size, w->slot_size);
}

// Where a piece comes from and goes to; what the step does not use is NULL.
struct places {
    u8 *in, *src, *out, *dst;
    u32 size;
};

struct operands {
    vec taken, own;
};

INLINE struct operands fetch(struct places to, u32 at) {
    struct operands o = {{0, 0}, {0, 0}};
    if (at >= to.size) return o;
    if (to.in) o.taken = load_slot((vec *)(to.in + at));
    if (to.src) o.own = to.size - at >= 16 && (u64)to.src % 16 == 0 ? *(vec *)(to.src + at) : load_bytes(to.src + at, to.size - at);
    return o;
}

INLINE void deliver(const struct plan *p, struct arithmetic m, struct places to, u32 at, struct operands o) {
    if (at >= to.size) return;
    vec v = o.taken;
    if (to.src) {
        v = o.own;
        if (to.in || m.op >= AVG) v.lo = combine(p, m, o.taken.lo, v.lo), v.hi = combine(p, m, o.taken.hi, v.hi);
    }
    if (to.out) *(vec *)(to.out + at) = v;
    if (to.dst) {
        if (to.size - at >= 16 && (u64)to.dst % 16 == 0)
            *(vec *)(to.dst + at) = v;
        else
            store_bytes(to.dst + at, to.size - at, v);
    }
}

INLINE void move(const struct plan *p, const struct wiring *w, struct item it) {
    if (it.size == 0) return;
    struct places to = {0, 0, 0, 0, it.size};
    if (it.does & TAKE) to.in = slot_data(w, w->in_data, it.taken);
    if (it.does & GIVE) to.out = slot_data(w, w->out_data, it.given);
    if (it.does & LOAD) to.src = AT(p->src + it.offset - p->src_start, it.size);
    if (it.does & STORE) to.dst = AT(p->dst + it.offset, it.size);
    struct arithmetic m = {p->op, p->ranks, it.does, p->scale};
    if (p->scale_at) m.scale = load_bytes(AT(p->scale_at, p->element.bits / 8), p->element.bits / 8).lo;
    u32 stride = 16 * THREADS;
    for (u32 at = 16 * THREAD; at < it.size; at += 4 * stride) {
        // Four reads of each kind in flight for each thread hide the bus's latency.
        struct operands a = fetch(to, at), b = fetch(to, at + stride), c = fetch(to, at + 2 * stride), d = fetch(to, at + 3 * stride);
        deliver(p, m, to, at, a);
        deliver(p, m, to, at + stride, b);
        deliver(p, m, to, at + 2 * stride, c);
        deliver(p, m, to, at + 3 * stride, d);
    }
}

// Ordering. One thread of each block does all of it.

INLINE struct item item_of(const struct plan *p, u32 i, u64 taken, u64 given) {
    u32 round = i / p->width, step = 0, piece = i % p->width;
    if (p->steps > 1 && i >= p->width) {
        u32 lap = p->steps * p->width, middle = (p->steps - 2) * p->width, q = (i - p->width) % lap;
        round = (i - p->width) / lap;
        if (q < middle || round == p->rounds - 1)
            step = 1 + q / p->width, piece = q % p->width;
        else if ((q - middle) % 2 == 0)
            step = p->steps - 1, piece = (q - middle) / 2;
        else
            round++, piece = (q - middle) / 2;
    }
    struct item it = {0, 0, 0, 0, 0};
    // No indexing by phase, which would move the whole plan to local memory.
    for (u32 phase = 0, from = 0; phase < PHASES; from = p->until[phase++])
        it.does |= p->does[phase] * (step >= from && step < p->until[phase]);
    u64 segment = (p->first + p->segments - step % p->segments) % p->segments;
    it.offset = segment * p->segment + (round * p->width + piece) * p->piece;
    u64 end = it.offset + p->piece;
    if (end > (segment + 1) * p->segment) end = (segment + 1) * p->segment;
    if (end > p->total) end = p->total;
    it.size = end > it.offset ? (u32)(end - it.offset) : 0;
    it.taken = taken + ((round * p->takes + step - (p->steps - p->takes)) * p->width + piece);
    it.given = given + ((round * p->gives + step) * p->width + piece);
    return it;
}

INLINE struct slot_header *header_of(const struct wiring *w, u64 ring, u64 chunk) {
    return (struct slot_header *)AT(ring + chunk % w->slots * sizeof(struct slot_header), sizeof(struct slot_header));
}

// Waits until *flag exceeds n. If the side that would raise it is cut off, it
// sets *starved and waits for the abort; with no such word it gives up.
INLINE int wait_above(struct status *status, u64 *flag, u64 n, u64 cut, u64 *starved) {
    for (u32 spins = 1; peek(flag) <= n; spins++) {
        PAUSE();
        if (spins % 32) continue;
        u64 control = peek(&status->control);
        if (control & ABORT) return 0;
        if (control & cut && peek(flag) <= n) {
            if (!starved) return 0;
            poke(starved, 1);
        }
    }
    return 1;
}

INLINE int acquire(const struct plan *p, const struct wiring *w, struct status *status, struct item it) {
    if (it.does & GIVE && it.given >= w->slots &&
        !wait_above(status, &header_of(w, w->out, it.given)->freed, it.given - w->slots, NEXT_CUT, &status->starved_by_next))
        return 0;
    if (!(it.does & TAKE)) return 1;
    struct slot_header *header = header_of(w, w->in, it.taken);
    if (!wait_above(status, &header->filled, it.taken, PREV_CUT, &status->starved_by_prev)) return 0;
    u64 theirs = peek(&header->tag);
    if (theirs == p->signature) return 1;
    poke(&status->ours, p->signature);
    poke(&status->theirs, theirs);
    SYSTEM_FENCE();
    poke(&status->mismatch, 1);
    while (!(peek(&status->control) & ABORT)) PAUSE();
    return 0;
}

INLINE void release(const struct plan *p, const struct wiring *w, struct item it) {
    if (it.does & GIVE) {
        struct slot_header *header = header_of(w, w->out, it.given);
        poke(&header->length, it.size);
        poke(&header->tag, p->signature);
        SYSTEM_FENCE();
        poke(&header->filled, it.given + 1);
    }
    if (it.does & TAKE) poke(&header_of(w, w->in, it.taken)->freed, it.taken + 1);
}

// The last block to end readies the state for the next launch.
INLINE void conclude(const struct plan *p, const struct wiring *w, struct status *status, struct state *state) {
    u64 pieces = (u64)p->rounds * p->width, given = peek(&state->given) + pieces * p->gives;
    poke(&state->taken, peek(&state->taken) + pieces * p->takes);
    poke(&state->given, given);
    poke(&state->next_item, 0);
    poke(&state->blocks_done, 0);
    poke(&status->sent, peek(&state->sent));
    poke(&status->received, peek(&state->received));
    SYSTEM_FENCE(); // the relay must see every freed slot before it rests
    if (w->flush && p->gives && !peek(&state->aborted))
        wait_above(status, &header_of(w, w->out, given - 1)->freed, given - 1, NEXT_CUT, 0);
    if (p->serial) poke(&status->done, p->serial);
}

// Blocks take items in order, so the plan ends however few of them the GPU runs at once.
KERNEL void hetlink_ring(struct plan p, struct wiring w) {
    SHARED struct item shared_item;
    struct state *state = (struct state *)AT(w.state, sizeof(struct state));
    struct status *status = (struct status *)AT(w.status, sizeof(struct status));
    u64 taken = 0, given = 0, aborted = 0, sent = 0, received = 0;
    if (THREAD == 0) taken = peek(&state->taken), given = peek(&state->given), aborted = peek(&state->aborted);
    for (u64 turn = 0;; turn++) {
        if (THREAD == 0) {
            u64 i = BLOCKS == 1 ? turn : FETCH_ADD(&state->next_item, (u64)1);
            struct item next = {0, 0, 0, 0, 0};
            if (i < p.items && !aborted) {
                next = item_of(&p, (u32)i, taken, given);
                if (!acquire(&p, &w, status, next)) next.does = 0, poke(&state->aborted, 1);
            }
            shared_item = next;
        }
        BARRIER();
        struct item it = shared_item;
        if (!it.does) break;
        EVERY_THREAD_FENCE();
        move(&p, &w, it);
        EVERY_THREAD_FENCE();
        BARRIER();
        if (THREAD == 0) {
            release(&p, &w, it);
            sent += it.does & GIVE ? it.size : 0;
            received += it.does & TAKE ? it.size : 0;
        }
    }
    if (THREAD != 0) return;
    FETCH_ADD(&state->sent, sent);
    FETCH_ADD(&state->received, received);
    if (BLOCKS > 1) {
        DEVICE_FENCE();
        if (FETCH_ADD(&state->blocks_done, (u64)1) != BLOCKS - 1) return;
        DEVICE_FENCE();
    }
    conclude(&p, &w, status, state);
}
