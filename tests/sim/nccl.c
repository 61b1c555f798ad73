// The simulated library's API.
#define _GNU_SOURCE
#include "nccl.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6, IN_PROGRESS = 7 };

typedef struct {
    uint64_t magic;
    uint16_t family;
    char rest[118];
} id;

static __thread int depth;
static __thread struct group group;
static atomic_int live;
static struct comm *_Atomic latest;

static struct comm *own(struct comm *comm) {
    if ((uintptr_t)comm % 8 || comm->self != comm) abort();
    return comm;
}

static bool has_fault(const char *name) { return getenv("SIM_FAULT") && strstr(getenv("SIM_FAULT"), name); }

static int success(void) { return getenv("NCCL_COMM_BLOCKING") ? IN_PROGRESS : 0; }

int ncclGetVersion(int *version) {
    const char *chosen = getenv("SIM_NCCL_VERSION");
    return *version = chosen ? atoi(chosen) : 22809, 0;
}

int ncclGroupStart(void) { return depth++, 0; }

int ncclGroupEnd(void) {
    if (depth == 0) return INVALID_USAGE;
    if (--depth > 0 || group.count == 0) return 0;
    while (has_fault("library-connect") && !group.comm->aborted) usleep(1000);
    struct comm *c = group.comm;
    for (int waits = 0; waits < 2; waits++) // first transfers wait for each other
        for (struct task *t = group.tasks; t < group.tasks + group.count; t++) {
            if (t->verb >= SEND) c->shared->met[c->rank][t->peer] = true;
            while (waits && t->verb >= SEND && !c->shared->met[t->peer][c->rank] && !c->aborted) usleep(1000);
        }
    size_t size = offsetof(struct group, tasks) + group.count * sizeof(struct task);
    bool failed = group.comm->aborted || has_fault("library-call") || group.comm->gpu->call(group.stream, sim_run_group, &group, size);
    return group.count = 0, failed ? SYSTEM_ERROR : success();
}

// Under NCCL_COMM_ID every id leads to the one address, where rank 0 then listens.
int ncclGetUniqueId(id *out) {
    if (getenv("NCCL_COMM_ID")) return SYSTEM_ERROR;
    *out = (id){.family = AF_INET};
    return getrandom(&out->magic, sizeof out->magic, 0) < 0;
}

static const struct sim_services *find_gpu(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) ?: dlopen(getenv("RANK_HIP"), RTLD_LAZY | RTLD_NOLOAD);
    return dlsym(driver, "simServices");
}

// The last rank to come removes the file. Outside a group, each waits for that one.
int ncclCommInitRank(struct comm **out, int ranks, id unique, int rank) {
    if (unique.family != AF_INET || ranks > RANKS) abort();
    if (has_fault("library-init") || rank >= ranks || (rank == 0 && getenv("NCCL_COMM_ID"))) return SYSTEM_ERROR;
    char path[256];
    snprintf(path, sizeof path, "%s/library-%llx", getenv("HETLINK_DIR"), (unsigned long long)unique.magic);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, sizeof(struct shared))) abort();
    struct comm *c = latest = *out = malloc(sizeof *c);
    *c = (struct comm){.self = c, .magic = unique.magic, .ranks = ranks, .rank = rank, .gpu = find_gpu()};
    c->shared = mmap(NULL, sizeof(struct shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    live++;
    if (++c->shared->joined == ranks) unlink(path);
    while (depth == 0 && c->shared->joined < ranks) usleep(1000);
    return success();
}

int ncclCommInitRankConfig(struct comm **out, int ranks, id unique, int rank, const int *config) {
    enum { BLOCKING = 4, CLUSTER_SIZE };
    int result = ncclCommInitRank(out, ranks, unique, rank);
    if (!result) (*out)->cluster_size = config[CLUSTER_SIZE];
    return result ?: config[BLOCKING] == 0 ? IN_PROGRESS : 0;
}

int ncclCommInitAll(struct comm **out, int count, const int *devices) {
    id unique;
    int result = ncclGroupStart() ?: devices ? INVALID_ARGUMENT : ncclGetUniqueId(&unique);
    for (int i = 0; i < count && !result; i++) result = ncclCommInitRank(&out[i], count, unique, i);
    return ncclGroupEnd() ?: result;
}

int ncclCommGetAsyncError(struct comm *comm, int *result) { return *result = own(comm) && has_fault("library-async") ? REMOTE_ERROR : 0, 0; }
int ncclCommCount(struct comm *comm, int *ranks) { return *ranks = own(comm)->ranks, 0; }
const char *ncclGetLastError(struct comm *comm) { return comm && !own(comm) ? "" : "the simulated library refused"; }

// Its memory stays, for the work that is still queued, but any further call ends the process.
int ncclCommDestroy(struct comm *comm) {
    while (has_fault("library-destroy")) usleep(1000);
    own(comm)->self = NULL;
    live--;
    return 0;
}

int ncclCommAbort(struct comm *comm) {
    own(comm)->aborted = true;
    return ncclCommDestroy(comm);
}

int ncclRedOpCreatePreMulSum(int *op, void *scalar, int type, int on_host, struct comm *comm) {
    if (own(comm)->scalar.live) return INVALID_USAGE;
    comm->scalar = (struct scalar){.at = on_host ? 0 : (uint64_t)scalar, .live = true};
    if (on_host) memcpy(&comm->scalar.bits, scalar, SIZES[type]);
    return *op = BUILT_IN_OPS, 0;
}

int ncclRedOpDestroy(int op, struct comm *comm) { return op == BUILT_IN_OPS && own(comm)->scalar.live ? comm->scalar.live = false : INVALID_ARGUMENT; }

static size_t size_of(size_t count, int type) { return count * SIZES[type]; }

// An average is refused, because one over an island would be wrong.
static int add(struct comm *comm, void *stream, struct task t, size_t count) {
    int ranks;
    ncclCommCount(comm, &ranks);
    bool reads = t.verb == REDUCE || t.verb == SEND || (t.verb == BROADCAST && t.peer == comm->rank);
    bool writes = t.verb == BROADCAST || t.verb == RECEIVE || (t.verb == REDUCE && t.peer == comm->rank);
    if ((reads && !t.from) || (writes && !t.to) || (unsigned)t.type >= 10 || t.op == 4 || (unsigned)t.peer >= (unsigned)ranks) return INVALID_ARGUMENT;
    if ((t.from | t.to) % SIZES[t.type] || group.count == GROUP || (group.count && (group.comm != comm || group.stream != stream))) abort();
    if (t.op == BUILT_IN_OPS && !(t.scalar = comm->scalar).live) return INVALID_ARGUMENT;
    t.size = size_of(count, t.type);
    ncclGroupStart();
    group.comm = comm, group.stream = stream, group.tasks[group.count++] = t;
    return ncclGroupEnd();
}

int ncclReduce(uint64_t from, uint64_t to, size_t count, int type, int op, int root, struct comm *comm, void *stream) {
    return add(comm, stream, (struct task){.verb = REDUCE, .from = from, .to = to, .type = type, .op = op, .peer = root}, count);
}

int ncclBroadcast(uint64_t from, uint64_t to, size_t count, int type, int root, struct comm *comm, void *stream) {
    return add(comm, stream, (struct task){.verb = BROADCAST, .from = from, .to = to, .type = type, .peer = root}, count);
}

int ncclSend(uint64_t from, size_t count, int type, int peer, struct comm *comm, void *stream) {
    return add(comm, stream, (struct task){.verb = SEND, .from = from, .type = type, .peer = peer}, count);
}

int ncclRecv(uint64_t to, size_t count, int type, int peer, struct comm *comm, void *stream) {
    return add(comm, stream, (struct task){.verb = RECEIVE, .to = to, .type = type, .peer = peer}, count);
}

int ncclReduceScatter(uint64_t from, uint64_t to, size_t count, int type, int op, struct comm *comm, void *stream) {
    int result = ncclGroupStart();
    for (int rank = 0; rank < own(comm)->ranks && !result; rank++) result = ncclReduce(from + rank * size_of(count, type), to, count, type, op, rank, comm, stream);
    return ncclGroupEnd() ?: result;
}

int ncclAllGather(uint64_t from, uint64_t to, size_t count, int type, struct comm *comm, void *stream) {
    int result = ncclGroupStart();
    for (int rank = 0; rank < own(comm)->ranks && !result; rank++) result = ncclBroadcast(from, to + rank * size_of(count, type), count, type, rank, comm, stream);
    return ncclGroupEnd() ?: result;
}

int ncclAllReduce(uint64_t from, uint64_t to, size_t count, int type, int op, struct comm *comm, void *stream) {
    return ncclReduce(from, to, count, type, op, 0, comm, stream) ?: ncclBroadcast(to, to, count, type, 0, comm, stream);
}

// Functions that hetlink has never heard of.
int ncclFutureCount(struct comm *comm, int *ranks) { return *ranks = own(comm)->ranks, 0; }
int pncclCommCount(struct comm *comm, int *ranks) __attribute__((alias("ncclFutureCount")));
int _Z12ncclCommDumpP8ncclCommPi(struct comm *comm, int *ranks) __attribute__((alias("ncclCommCount")));

int ncclFutureCollective(int a, int b, int c, int d, int e, int f, int g, struct comm *comm, int *ranks) {
    return a + b + c + d + e + f + g == 28 ? ncclCommCount(comm, ranks) : INVALID_ARGUMENT;
}

// For tests.
int simIdOf(struct comm *comm, uint64_t *magic) { return *magic = own(comm)->magic, 0; }
int simGroupDepth(int *out) { return *out = depth, 0; }
int simLive(int *count) { return *count = live, 0; }
int simLatestRanks(int *ranks) { return *ranks = latest ? latest->ranks : 1, 0; }
int simLatestClusterSize(int *size) { return *size = latest->cluster_size, 0; }
int simLatestBytes(uint64_t *bytes) { return *bytes = latest ? latest->bytes : 0, 0; }
