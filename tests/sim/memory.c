#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpu.h"

// Each allocation takes the first free window of inaccessible addresses.
enum { WINDOWS = 256 };
static const uint64_t WINDOW = 8ull << 30;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t base;
static struct window {
    uint8_t *bytes, *pinned;
    size_t size;
    int gpu;
} windows[WINDOWS];

static bool has_fault(const char *name) {
    const char *fault = getenv("SIM_FAULT");
    return fault && strcmp(fault, name) == 0;
}

static int add(struct window w, uint64_t *address) {
    int result = SIM_NO_MEMORY;
    pthread_mutex_lock(&lock);
    if (!base) base = (uint64_t)mmap(NULL, WINDOWS * WINDOW, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (int i = 0; i < WINDOWS && result != SIM_OK && w.bytes && w.size < WINDOW; i++)
        if (!windows[i].bytes) windows[i] = w, *address = base + i * WINDOW, result = SIM_OK;
    pthread_mutex_unlock(&lock);
    return result;
}

// Finds the window with this device address, or with this pinned host address.
static int find(uint64_t address, struct window *w, uint64_t *offset) {
    int found = -1;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < WINDOWS && found < 0; i++) {
        *offset = address - (base + i * WINDOW);
        if (*offset >= WINDOW && windows[i].pinned) *offset = address - (uint64_t)windows[i].pinned;
        if (windows[i].bytes && *offset < windows[i].size) *w = windows[i], found = i;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static int drop(uint64_t address, bool pinned) {
    struct window w;
    uint64_t offset;
    int i = find(address, &w, &offset);
    if (i < 0 || offset != 0 || pinned != (w.pinned != NULL)) return SIM_INVALID;
    sim_device_sync();
    pthread_mutex_lock(&lock);
    windows[i] = (struct window){0};
    pthread_mutex_unlock(&lock);
    if (w.bytes != w.pinned) free(w.bytes);
    return SIM_OK;
}

int sim_alloc(int gpu, size_t size, uint64_t *address) {
    if (size == 0) return SIM_INVALID;
    uint8_t *bytes = malloc(size);
    if (bytes) memset(bytes, 0xa5, size); // nothing promises zeros
    return add((struct window){bytes, NULL, size, gpu}, address);
}

int sim_free(uint64_t address) { return drop(address, false); }

int sim_pin(int gpu, void *host, size_t size) {
    struct sim_pointer known;
    uint64_t address;
    if (has_fault("pin")) return SIM_NO_MEMORY;
    if (sim_describe((uint64_t)host, &known) || msync(host, size, MS_ASYNC) != 0) return SIM_INVALID;
    // Only the rings: a kernel that could not see the small status page would never end.
    bool mirror = has_fault("mirror") && size > 65536;
    return add((struct window){mirror ? calloc(1, size) : host, host, size, gpu}, &address);
}

int sim_unpin(void *host) { return drop((uint64_t)host, true); }

bool sim_describe(uint64_t address, struct sim_pointer *out) {
    struct window w;
    uint64_t offset;
    int i = find(address, &w, &offset);
    if (i >= 0) *out = (struct sim_pointer){base + i * WINDOW + offset, w.pinned ? (uint64_t)w.pinned + offset : 0, w.gpu};
    return i >= 0;
}

uint8_t *sim_bytes(uint64_t address, size_t size) {
    struct window w;
    uint64_t offset;
    if (find(address, &w, &offset) >= 0 && address - base < WINDOWS * WINDOW && size <= w.size - offset) return w.bytes + offset;
    fprintf(stderr, "simulated GPU: illegal access to %zu bytes at %#llx\n", size, (unsigned long long)address);
    abort();
}

void sim_uuid(int gpu, char out[16]) {
    const char *id = getenv("SIM_GPU_ID");
    memset(out, 0, 16);
    snprintf(out, 16, "%d", gpu + (id ? atoi(id) : SIM_GPUS * getpid()));
}
