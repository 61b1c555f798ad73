#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpu.h"

// Each allocation takes the first free window of inaccessible addresses. Its
// bytes lie at the same place in a second such space.
enum { WINDOWS = 2048, MAPPINGS = 2048, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };
static const uint64_t WINDOW = 6ull << 30, SPACE = WINDOWS * (6ull << 30);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t space, last_id;
static bool taken[WINDOWS];
static struct mapping {
    struct sim_pointer p; // its first byte; the size is 0 if it is unused
    uint8_t *bytes;       // NULL until access is granted
} mappings[MAPPINGS];
static int mappings_used;

static uint8_t *shadow(uint64_t address) { return (uint8_t *)(address + SPACE); }

bool sim_is_on_gpu(const void *bytes) { return space && (uint64_t)bytes - (space + SPACE) < SPACE; }

int sim_reserve(size_t size, uint64_t *address) {
    int result = SIM_NO_MEMORY;
    pthread_mutex_lock(&lock);
    if (!space) space = (uint64_t)mmap(NULL, 2 * SPACE, PROT_NONE, ANONYMOUS, -1, 0);
    for (int i = 0; i < WINDOWS && result != SIM_OK && size < WINDOW; i++)
        if (!taken[i]) taken[i] = true, result = SET(address, space + i * WINDOW);
    pthread_mutex_unlock(&lock);
    return result;
}

int sim_unreserve(uint64_t address) {
    struct sim_pointer p;
    if (address - space >= SPACE || (address - space) % WINDOW || sim_describe(address, &p)) return SIM_INVALID;
    return __atomic_exchange_n(&taken[(address - space) / WINDOW], false, __ATOMIC_SEQ_CST) ? SIM_OK : SIM_INVALID;
}

static int add(struct sim_pointer p, uint8_t *bytes) {
    pthread_mutex_lock(&lock);
    int i = 0;
    while (mappings[i].p.size)
        if (++i == MAPPINGS) abort();
    p.base = p.device, p.id = ++last_id;
    mappings[i] = (struct mapping){p, bytes};
    if (i == mappings_used) mappings_used++;
    pthread_mutex_unlock(&lock);
    return SIM_OK;
}

// Finds the mapping with this device address, or with this host address, and describes the byte.
static struct mapping *find(uint64_t address, struct mapping *out) {
    struct mapping *found = NULL;
    pthread_mutex_lock(&lock);
    for (struct mapping *m = mappings; m < mappings + mappings_used && !found; m++) {
        uint64_t offset = address - m->p.device;
        if (offset >= m->p.size && m->p.host) offset = address - m->p.host;
        if (offset >= m->p.size) continue;
        *out = *(found = m);
        out->p.device += offset, out->p.host += m->p.host ? offset : 0, out->bytes += m->bytes ? offset : 0;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

bool sim_describe(uint64_t address, struct sim_pointer *out) {
    struct mapping m;
    return find(address, &m) && (*out = m.p, true);
}

int sim_physical(size_t size) {
    int fd = sim_has_fault("oom") ? -1 : memfd_create("sim-gpu", MFD_CLOEXEC);
    return fd < 0 || ftruncate(fd, size) == 0 ? fd : -1;
}

int sim_dmabuf(uint64_t address, size_t size, int *fd, uint64_t *offset) {
    struct sim_pointer p;
    char path[32];
    if (sim_has_fault("export") || !sim_describe(address, &p) || p.fd < 0 || size > p.base + (p.size + 4095) / 4096 * 4096 - address) return SIM_INVALID;
    snprintf(path, sizeof path, "/proc/self/fd/%d", p.fd);
    return (*fd = open(path, O_RDWR)) < 0 ? SIM_INVALID : SET(offset, address - p.base);
}

static size_t size_of(int fd) {
    struct stat file;
    return fcntl(fd, F_GET_SEALS) >= 0 && fstat(fd, &file) == 0 ? file.st_size : 0; // only a memfd has seals
}

// An import holds no descriptor, as in a real driver.
static uint8_t *attach(struct sim_pointer *p, int fd) {
    bool mirror = p->imported && sim_has_fault("mirror"), drop = p->imported && sim_has_fault("drop");
    int flags = mirror ? ANONYMOUS : drop ? MAP_PRIVATE : MAP_SHARED;
    uint8_t *bytes = mmap(shadow(p->device), p->size, PROT_READ | PROT_WRITE, MAP_FIXED | flags, mirror ? -1 : fd, 0);
    if (bytes == MAP_FAILED || (mirror && pread(fd, bytes, p->size, 0) < 0)) abort();
    madvise(bytes, p->size, MADV_DONTFORK);
    p->fd = p->imported ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return bytes;
}

static int place(int gpu, int fd, enum sim_kind kind, uint64_t *address) {
    struct sim_pointer p = {.size = size_of(fd), .kind = kind, .gpu = gpu, .imported = kind == SIM_IMPORTED};
    int result = p.size ? sim_reserve(p.size, &p.device) : SIM_INVALID;
    if (result) return result;
    uint8_t *bytes = attach(&p, fd);
    if (getenv("SIM_STAND_IN") && mmap((void *)p.device, p.size, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_SHARED, fd, 0) == MAP_FAILED) abort();
    if (kind == SIM_DEVICE) memset(bytes, 0xa5, p.size); // nothing promises zeros
    return *address = p.device, add(p, bytes);
}

int sim_alloc(int gpu, size_t size, uint64_t *address) {
    int fd = sim_physical(size), result = fd < 0 ? SIM_NO_MEMORY : place(gpu, fd, SIM_DEVICE, address);
    if (fd >= 0) close(fd);
    return result;
}

bool sim_may_import(void) {
    while (sim_has_fault("block")) usleep(10000);
    return !sim_has_fault("import");
}

int sim_import(int gpu, int fd, uint64_t *address) { return sim_may_import() ? place(gpu, fd, SIM_IMPORTED, address) : SIM_INVALID; }

int sim_map(uint64_t address, size_t size, int fd, bool imported) {
    struct sim_pointer p = {.device = address, .size = size, .kind = SIM_VIRTUAL, .imported = imported}, other;
    if (address - space >= SPACE || !taken[(address - space) / WINDOW] || size % SIM_GRANULE || size != size_of(fd) || sim_describe(address, &other))
        return SIM_INVALID;
    attach(&p, fd);
    return add(p, NULL);
}

int sim_grant(int gpu, uint64_t address, size_t size) {
    struct mapping m, *found = find(address, &m);
    if (!found || m.p.kind != SIM_VIRTUAL || m.p.base != address || m.p.size != size) return SIM_INVALID;
    found->p.gpu = gpu, found->bytes = shadow(address);
    return SIM_OK;
}

static int add_host(int gpu, void *host, size_t size, enum sim_kind kind) {
    struct sim_pointer p = {.device = (uint64_t)host, .host = (uint64_t)host, .size = size, .kind = kind, .gpu = gpu, .fd = -1};
    if (!sim_unified && sim_reserve(size, &p.device)) return SIM_NO_MEMORY;
    // Only staging memory: a kernel that could not see the small status page would never end.
    return add(p, sim_has_fault("pin-mirror") && size > 65536 ? calloc(1, size) : host);
}

int sim_pin(int gpu, void *host, size_t size) {
    struct sim_pointer known;
    if (sim_has_fault("pin")) return SIM_NO_MEMORY;
    if (sim_describe((uint64_t)host, &known) || msync(host, size, MS_ASYNC) != 0) return SIM_INVALID;
    return add_host(gpu, host, size, SIM_PINNED);
}

int sim_alloc_host(int gpu, size_t size, void **host) {
    if (sim_has_fault("host-memory") || posix_memalign(host, 4096, size)) return SIM_NO_MEMORY;
    return add_host(gpu, memset(*host, 0xa5, size), size, SIM_HOST);
}

int sim_free(uint64_t address, enum sim_kind kind) {
    struct mapping m, *found = find(address, &m);
    if (!found || m.p.kind != kind || m.p.device != m.p.base) return SIM_INVALID;
    sim_device_sync();
    pthread_mutex_lock(&lock);
    *found = (struct mapping){0};
    pthread_mutex_unlock(&lock);
    if (m.p.fd >= 0) close(m.p.fd);
    if (!m.p.host) mmap(shadow(m.p.base), m.p.size, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0);
    if (!m.p.host && getenv("SIM_STAND_IN")) mmap((void *)m.p.base, m.p.size, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0);
    if (m.p.host && m.bytes != (uint8_t *)m.p.host) free(m.bytes);
    if (kind == SIM_HOST) free((void *)m.p.host);
    return kind == SIM_VIRTUAL || m.p.base == m.p.host ? SIM_OK : sim_unreserve(m.p.base);
}

uint8_t *sim_reach(uint64_t address, size_t size) {
    struct mapping first, m;
    if (!find(address, &first) || first.p.device != address) return NULL;
    // Only virtual memory runs on into the next mapping.
    for (m = first; m.bytes && m.p.base + m.p.size - address < size;)
        if (m.p.kind != SIM_VIRTUAL || !find(m.p.base + m.p.size, &m)) return NULL;
    return m.bytes ? first.bytes : NULL;
}

uint8_t *sim_bytes(uint64_t address, size_t size) {
    uint8_t *bytes = sim_reach(address, size);
    if (bytes) return bytes;
    fprintf(stderr, "simulated GPU: illegal access to %zu bytes at %#llx\n", size, (unsigned long long)address);
    abort();
}
