// What a running kernel sees of the host's memory, and the host of its writes, on a GPU whose caches are in the way.
#include <pthread.h>
#include <stdlib.h>

#include "gpu.h"

enum { LINES = 1 << 16 };

struct sim_cache {
    pthread_mutex_t lock;
    bool blind, stale, mute;
    struct line {
        uint64_t *address, value;
        bool dirty;
    } lines[LINES];
};

bool sim_caches_pinned;

struct sim_cache *sim_cache_open(void) {
    bool blind = sim_caches_pinned || sim_has_fault("blind"), stale = sim_has_fault("stale"), mute = sim_has_fault("mute");
    struct sim_cache *c = blind || stale || mute ? calloc(1, sizeof *c) : NULL;
    if (c) c->blind = blind, c->stale = stale, c->mute = mute;
    return c;
}

// It comes with the lock.
static struct line *line_of(struct sim_cache *c, uint64_t *address) {
    pthread_mutex_lock(&c->lock);
    size_t i = (size_t)address / 8 % LINES;
    for (size_t tries = 0; c->lines[i].address && c->lines[i].address != address; i = (i + 1) % LINES)
        if (++tries == LINES) abort();
    if (!c->lines[i].address) c->lines[i] = (struct line){address, __atomic_load_n(address, __ATOMIC_ACQUIRE), false};
    return &c->lines[i];
}

uint64_t sim_cache_load(struct sim_cache *c, uint64_t *address, bool is_flag) {
    if (!(is_flag ? c->blind : c->stale) || sim_is_on_gpu(address)) return __atomic_load_n(address, __ATOMIC_ACQUIRE);
    uint64_t value = line_of(c, address)->value;
    return pthread_mutex_unlock(&c->lock), value;
}

void sim_cache_store(struct sim_cache *c, uint64_t *address, uint64_t value) {
    struct line *line = line_of(c, address);
    line->value = value, line->dirty = c->mute && !sim_is_on_gpu(address);
    if (!line->dirty) __atomic_store_n(address, value, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&c->lock);
}

void sim_cache_close(struct sim_cache *c) {
    for (size_t i = 0; c && i < LINES; i++)
        if (c->lines[i].dirty) __atomic_store_n(c->lines[i].address, c->lines[i].value, __ATOMIC_RELEASE);
    free(c);
}
