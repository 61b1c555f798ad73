// A simulated libccl.so.2 with Intel's own plugin, made of the simulated NCCL. Like the real one it keeps the chosen
// GPU for each thread, calls its own exports, waits in a kernel, cannot abort, and cannot multiply before a sum.
// It ends the process if it is given anything but the GPU's memory and a queue that keeps its order.
//
//   SIM_CCL_BLOCKS=1   a call waits for its queue and returns when it has ended, which works with any SYCL runtime
//   SIM_WATCHDOG=n     as in gpu.h
#define _GNU_SOURCE
#include <time.h>

#include "nccl.c"

enum { CCL_NOT_IMPLEMENTED = 12 };

typedef struct {
    char before[4096 - sizeof(id)];
    id id;
} ccl_id;

static __thread bool has_gpu;

int onecclGetVersion(int *version) { return *version = 20220200, 0; }
int onecclSetDevice(uint32_t index) { return has_gpu = index < SIM_GPUS, 0; }
int onecclGetUniqueId(ccl_id *out) { return ncclGetUniqueId(&out->id); }
const char *onecclGetLastError(struct comm *comm) { return ncclGetLastError(comm); }
int onecclCommDestroy(struct comm *comm) { return ncclCommDestroy(comm); }
int onecclCommAbort(struct comm *comm) { return own(comm) ? CCL_NOT_IMPLEMENTED : 0; }

int onecclCommInitRankConfig(struct comm **out, size_t ranks, ccl_id unique, int rank, const void *config) {
    if (!has_gpu || !config) abort();
    int result = ncclCommInitRank(out, ranks, unique.id, rank);
    if (!result) (*out)->gpu = dlsym(dlopen(getenv("ZE_ENABLE_ALT_DRIVERS") ?: "libze_loader.so.1", RTLD_LAZY | RTLD_NOLOAD), "simServices");
    return result;
}

int onecclCommInitRank(struct comm **out, size_t ranks, ccl_id unique, int rank) { return onecclCommInitRankConfig(out, ranks, unique, rank, ""); }

static void *in_sycl(const char *name) { return dlsym(dlopen("libsycl.so.8", RTLD_LAZY | RTLD_NOLOAD), name); }

static struct timespec started;
static atomic_bool ended;

static void start(void *unused) { (void)unused, clock_gettime(CLOCK_MONOTONIC, &started); }

static void end(void *unused) {
    struct timespec now;
    (void)unused, clock_gettime(CLOCK_MONOTONIC, &now);
    long limit = atoi(getenv("SIM_WATCHDOG") ?: "0");
    if (limit && (now.tv_sec - started.tv_sec) * 1000 + (now.tv_nsec - started.tv_nsec) / 1000000 > limit)
        fputs("simulated GPU: reset by the watchdog\n", stderr), abort();
    ended = true;
}

// Returns the stream for the call.
static void *enter(struct comm *comm, uint64_t from, uint64_t to, int op, void **queue) {
    bool (*is_in_order)(void *) = in_sycl("_ZNK4sycl3_V15queue11is_in_orderEv");
    void (*wait)(void *, const void *) = in_sycl("_ZN4sycl3_V15queue10wait_proxyERKNS0_6detail13code_locationE");
    if (!own(comm)->gpu->is_on_gpu(comm->gpu->bytes(from, 1)) || !comm->gpu->is_on_gpu(comm->gpu->bytes(to, 1)) || op >= 4 || !is_in_order(queue)) abort();
    void *stream = *queue;
    if (getenv("SIM_CCL_BLOCKS")) wait(queue, (uint64_t[4]){0}), stream = NULL, ended = false;
    return comm->gpu->call(stream, start, "", 1), stream;
}

static int leave(struct comm *comm, void *stream, int result) {
    comm->gpu->call(stream, end, "", 1);
    while (!stream && !ended) usleep(30);
    return result;
}

#define LIST(...) __VA_ARGS__
#define COLLECTIVE(name, reduction, parameters, arguments)                                                        \
    int oneccl##name(uint64_t from, uint64_t to, size_t count, LIST parameters, struct comm *comm, void **queue) { \
        void *stream = enter(comm, from, to, reduction, queue);                                                   \
        return leave(comm, stream, nccl##name(from, to, count, LIST arguments, comm, stream));                    \
    }

COLLECTIVE(AllReduce, op, (int type, int op), (type, op))
COLLECTIVE(ReduceScatter, op, (int type, int op), (type, op))
COLLECTIVE(Reduce, op, (int type, int op, int root), (type, op, root))
COLLECTIVE(Broadcast, 0, (int type, int root), (type, root))
COLLECTIVE(AllGather, 0, (int type), (type))
