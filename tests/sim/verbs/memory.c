#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "sim.h"

static struct region {
    struct ibv_mr mr;
    uint8_t *bytes;
    size_t mapped; // of a dma-buf, which starts at mapping
    void *mapping;
    int access;
    bool on_gpu;
    struct region *next;
} *regions;

struct held {
    struct region *region;
    struct ibv_qp *qp; // NULL once it has left the NIC for a GPU
    uint8_t *to;
    size_t size;
    struct held *next;
    uint8_t bytes[];
};

static size_t locked;

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    pd->context = context;
    __atomic_add_fetch(&NIC(pd)->objects, 1, __ATOMIC_RELAXED);
    return pd;
}

// A domain's handle counts its regions and queue pairs.
int ibv_dealloc_pd(struct ibv_pd *pd) {
    MUST(pd->handle == 0);
    __atomic_sub_fetch(&NIC(pd)->objects, 1, __ATOMIC_RELAXED);
    free(pd);
    return 0;
}

// What a peer-memory module would find at an address.
static uint8_t *on_gpu(uint64_t address, size_t size) {
    for (const char **name = (const char *[]){"libcuda.so.1", "libamdhip64.so.5", "libamdhip64.so.6", "libze_loader.so.1", NULL}; *name; name++) {
        void *driver = dlopen(*name, RTLD_LAZY | RTLD_NOLOAD);
        const struct sim_services *gpu = driver ? dlsym(driver, "simServices") : NULL;
        uint8_t *bytes = gpu ? gpu->reach(address, size) : NULL;
        if (bytes && (uint64_t)bytes != address) return bytes;
    }
    return NULL;
}

static struct ibv_mr *add(struct region made) {
    static uint32_t last_key;
    struct rlimit limit;
    struct region *r = NULL;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    MUST(!(made.access & IBV_ACCESS_REMOTE_WRITE) || made.access & IBV_ACCESS_LOCAL_WRITE);
    pthread_mutex_lock(&sim_lock);
    // Tests need no high limit, so Linux's defaults, 8 MiB and once 64 KiB, count as none.
    if (made.on_gpu || limit.rlim_cur >= 8 << 20 || limit.rlim_cur == 64 << 10 || locked + made.mr.length <= limit.rlim_cur) {
        made.mr.context = made.mr.pd->context, made.mr.lkey = ++last_key, made.mr.rkey = ~last_key, made.next = regions;
        *(regions = r = malloc(sizeof made)) = made;
        locked += made.on_gpu ? 0 : made.mr.length, made.mr.pd->handle++;
        COUNT(NIC(made.mr.pd), relaxed, !!(made.access & IBV_ACCESS_RELAXED_ORDERING));
    }
    pthread_mutex_unlock(&sim_lock);
    return r ? &r->mr : REFUSE(ENOMEM);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t size, uint64_t iova, unsigned access) {
    MUST(iova == (uint64_t)address);
    uint8_t *bytes = on_gpu((uint64_t)address, size);
    if (bytes && sim_has_fault("no-peermem")) return REFUSE(EFAULT);
    return add((struct region){{.pd = pd, .addr = address, .length = size}, bytes ?: address, .access = access, .on_gpu = bytes});
}

// A simulated dma-buf is the rest of a memfd, from its position on.
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t address, int fd, int access) {
    struct stat file;
    if (sim_has_fault("no-dmabuf")) return REFUSE(EOPNOTSUPP);
    offset += lseek(fd, 0, SEEK_CUR);
    if (fstat(fd, &file) || offset + size > (size_t)file.st_size || (offset - address) % 4096) return REFUSE(EINVAL);
    uint8_t *mapping = mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    MUST(mapping != MAP_FAILED);
    return add((struct region){{.pd = pd, .addr = (void *)address, .length = size}, mapping + offset, file.st_size, mapping, access, true, NULL});
}

// Lets the writes land that have left the NIC, or drops all to one region.
static void settle(struct held **list, struct region *dropped) {
    for (struct held *h; (h = *list);) {
        if (dropped ? h->region != dropped : h->qp != NULL) {
            list = &h->next;
            continue;
        }
        if (!dropped) memcpy(h->to, h->bytes, h->size);
        *list = h->next, free(h);
    }
}

void memory_catch_up(struct ibv_qp *qp, bool flushes) {
    for (struct held **list = &NIC(qp)->held, *h; (h = *list);) {
        if (h->qp == qp && !h->region->on_gpu) {
            memcpy(h->to, h->bytes, h->size), *list = h->next, free(h);
            continue;
        }
        if (h->qp == qp) h->qp = NULL;
        list = &h->next;
    }
    if (flushes || sim_has_fault("ordered")) settle(&NIC(qp)->held, NULL);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    struct region **link = &regions, *r = (struct region *)mr;
    pthread_mutex_lock(&sim_lock);
    for (; *link != r; link = &(*link)->next) MUST(*link);
    *link = r->next, locked -= r->on_gpu ? 0 : mr->length, mr->pd->handle--;
    settle(&NIC(mr)->held, r);
    pthread_mutex_unlock(&sim_lock);
    if (r->mapping) munmap(r->mapping, r->mapped);
    free(r);
    return 0;
}

static struct region *find(struct ibv_pd *pd, uint32_t key, int access, uint64_t *address, size_t size) {
    struct region *r = regions;
    while (r && key != (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) ? r->mr.rkey : r->mr.lkey)) r = r->next;
    if (!r || r->mr.pd != pd || (r->access & access) != access || (r->on_gpu && nic_has(NIC(pd), "no-gpu"))) return NULL;
    COUNT(NIC(pd), on_host, r->on_gpu ? 0 : size);
    *address -= (uint64_t)r->mr.addr;
    return *address <= r->mr.length && size <= r->mr.length - *address ? r : NULL;
}

bool memory_read(struct ibv_pd *pd, uint32_t key, int access, uint64_t address, void *to, size_t size) {
    struct region *r = find(pd, key, access, &address, size);
    if (!r) return false;
    if (r->on_gpu && !(r->access & IBV_ACCESS_RELAXED_ORDERING)) settle(&NIC(pd)->held, NULL);
    r->on_gpu && sim_has_fault("stale-reads") ? memset(to, 0, size) : memcpy(to, r->bytes + address, size);
    return true;
}

bool memory_write(struct ibv_qp *qp, uint32_t key, int access, uint64_t address, const void *from, size_t size) {
    struct region *r = find(qp->pd, key, access, &address, size);
    if (!r) return false;
    if (!(access & IBV_ACCESS_REMOTE_WRITE)) return memcpy(r->bytes + address, from, size), true; // which a completion follows
    if (r->on_gpu && (sim_has_fault("lost-writes") || (r->mapping && sim_has_fault("lost-dmabuf-writes")))) return true;
    struct held **place = &NIC(qp)->held, *h = malloc(sizeof *h + size);
    while (*place && !(r->access & IBV_ACCESS_RELAXED_ORDERING)) place = &(*place)->next;
    *h = (struct held){r, qp, r->bytes + address, size, *place}, *place = h;
    memcpy(h->bytes, from, size);
    if (!r->on_gpu && sim_has_fault("mangle")) h->bytes[size - 1] ^= 1;
    return true;
}
