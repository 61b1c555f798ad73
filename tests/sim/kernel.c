// Runs the product's kernel on the CPU. Two blocks run at a time, each with
// three threads that take turns between barriers.
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#include "gpu.h"

enum { FIBERS = 3, STACK = 64 << 10 };

static __thread struct block {
    struct running *launch;
    struct sim_cache *cache;
    uint64_t deadline;
    unsigned number, blocks, fiber, finished;
    ucontext_t scheduler, fibers[FIBERS];
} *block;

static void pause_block(void) {
    static __thread unsigned pauses;
    if (block->deadline && sim_milliseconds() > block->deadline) fputs("simulated GPU: reset by the watchdog\n", stderr), abort();
    if (++pauses % 64 && block->cache) return; // a poll that hits is quick
    if (pauses % 8)
        sched_yield();
    else
        usleep(30);
}

#define KERNEL static
#define INLINE static inline
#define OUTLINE static
#define SHARED static __thread
#define AT(address, size) sim_bytes(address, size)
#define THREAD (block->fiber)
#define THREADS FIBERS
#define BLOCK (block->number)
#define BLOCKS (block->blocks)
#define BARRIER() swapcontext(&block->fibers[block->fiber], &block->scheduler)
#define TILE_BARRIER() BARRIER()
#define FETCH_ADD(p, n) __atomic_fetch_add(p, n, __ATOMIC_SEQ_CST)
#define SWAP_IF(p, from, to) __sync_val_compare_and_swap(p, from, to)
#define PAUSE() pause_block()
#define DEVICE_FENCE() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define SYSTEM_FENCE() DEVICE_FENCE()
#define EVERY_THREAD_FENCE()
#define peek(p) (block->cache ? sim_cache_load(block->cache, (uint64_t *)(p), true) : __atomic_load_n(p, __ATOMIC_ACQUIRE))
#define poke(p, v) (block->cache ? sim_cache_store(block->cache, (uint64_t *)(p), v) : __atomic_store_n(p, v, __ATOMIC_RELEASE))
#define cached(p) sim_cache_load(block->cache, (uint64_t *)(p), false)
#define load_slot(p) (block->cache ? (vec){cached(&(p)->lo), cached(&(p)->hi)} : *(p))

#include "../../core/internal/gpu/kernel/kernel.cu"
#define WITH_KERNEL
#include "../../core/internal/gpu/kernel/experts.cu"

struct running {
    struct launch launch;
    struct wiring wiring;
    u64 probe[2]; // its arguments, if it is that kernel
    struct routing routing; // likewise
    struct sim_cache *cache;
    uint64_t deadline;
    unsigned blocks, started;
};

static void run_fiber(void) {
    struct running *l = block->launch;
    if (l->probe[0])
        hetlink_probe(l->probe[0], l->probe[1]);
    else if (l->routing.does)
        hetlink_experts(l->routing);
    else
        hetlink_kernel(l->launch, l->wiring);
    block->finished++;
}

static void start_fiber(ucontext_t *fiber, char *stack) {
    getcontext(fiber);
    fiber->uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK};
    fiber->uc_link = &block->scheduler;
    makecontext(fiber, run_fiber, 0);
}

static void *run_blocks(void *arg) {
    struct running *launch = arg;
    char *stacks = malloc(FIBERS * STACK);
    block = malloc(sizeof *block);
    for (unsigned started; (started = FETCH_ADD(&launch->started, 1)) < launch->blocks;) {
        *block = (struct block){.number = launch->blocks - 1 - started, .launch = launch, .cache = launch->cache, .deadline = launch->deadline, .blocks = launch->blocks};
        for (int i = 0; i < FIBERS; i++) start_fiber(&block->fibers[i], stacks + i * STACK);
        while (block->finished == 0)
            for (block->fiber = 0; block->fiber < FIBERS; block->fiber++) swapcontext(&block->scheduler, &block->fibers[block->fiber]);
        if (block->finished != FIBERS) abort(); // threads disagree about a barrier
    }
    free(block);
    free(stacks);
    return NULL;
}

void *sim_function(const char *name) {
    if (strcmp(name, "hetlink_experts") == 0) return hetlink_experts;
    return strcmp(name, "hetlink_kernel") == 0 ? (void *)hetlink_kernel : strcmp(name, "hetlink_probe") == 0 ? (void *)hetlink_probe : NULL;
}

size_t sim_parameter_size(void *function, unsigned index) {
    if (function == hetlink_probe) return sizeof(u64);
    if (function == hetlink_experts) return index ? 0 : sizeof(struct routing);
    return function != hetlink_kernel ? 0 : index ? sizeof(struct wiring) : sizeof(struct launch);
}

static void run_launch(void *argument) {
    struct running *launch = argument;
    pthread_t second;
    unsigned limit = getenv("SIM_WATCHDOG") ? (unsigned)atoi(getenv("SIM_WATCHDOG")) : sim_watchdog;
    launch->cache = launch->routing.does ? NULL : sim_cache_open(), launch->deadline = limit ? sim_milliseconds() + limit : 0;
    bool two = launch->blocks > 1 && pthread_create(&second, NULL, run_blocks, launch) == 0;
    run_blocks(launch);
    if (two) pthread_join(second, NULL);
    sim_cache_close(launch->cache);
}

int sim_kernel_launch(int gpu, void *stream, void *function, unsigned blocks, void **params) {
    struct running launch = {.blocks = blocks};
    void *into[] = {&launch.launch, &launch.wiring, &launch.probe[0], &launch.probe[1], &launch.routing};
    int first = function == hetlink_probe ? 2 : function == hetlink_experts ? 4 : 0;
    for (int i = 0; i < 2 && sim_parameter_size(function, i); i++) memcpy(into[first + i], params[i], sim_parameter_size(function, i));
    return sim_call(gpu, stream, run_launch, &launch, sizeof launch);
}

static int call_on(void *stream, void (*run)(void *), const void *argument, size_t size) {
    return sim_call(stream ? sim_stream_gpu(stream) : SIM_GPUS - 1, stream, run, argument, size);
}

static void reduce_bytes(int type, int op, uint64_t scalar, bool starts, uint8_t *total, const uint8_t *part, size_t size) {
    const struct element elements[] = {
        {.kind = SIGNED, .bits = 8},  {.kind = UNSIGNED, .bits = 8},  {.kind = SIGNED, .bits = 32}, {.kind = UNSIGNED, .bits = 32},
        {.kind = SIGNED, .bits = 64}, {.kind = UNSIGNED, .bits = 64}, {NARROW, 16, 10, 15, 0x7bff, 0x7c00, 0x7c00, 0x7fff},
        {.kind = SINGLE, .bits = 32}, {.kind = DOUBLE, .bits = 64},   {NARROW, 16, 7, 127, 0x7f7f, 0x7f80, 0x7f80, 0x7fff},
    };
    for (size_t at = 0; at < size; at += 8) {
        u64 sum = 0, own = 0, length = size - at < 8 ? size - at : 8;
        memcpy(&sum, total + at, length), memcpy(&own, part + at, length);
        sum = reduce(elements[type], (struct arithmetic){op, 0, starts ? 0 : TAKE, scalar, ANY_WAY}, sum, own);
        memcpy(total + at, &sum, length);
    }
}

const struct sim_services simServices = {call_on, sim_bytes, sim_reach, reduce_bytes, sim_is_on_gpu};
