// A stand-in for libnccl.so.2 and librccl.so.1 that moves no data. It shows what
// reached it, calls its own exports as NCCL does, and ends the process when it
// is given a communicator or an id that is not its own.
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/socket.h>

typedef struct {
    uint64_t magic;
    uint16_t family;
    char rest[118];
} id;

struct comm {
    struct comm *self;
    uint64_t magic;
    int ranks, reductions;
};

static __thread int depth;

static struct comm *own(struct comm *comm) {
    if ((uintptr_t)comm % 8 || comm->self != comm) abort();
    return comm;
}

int ncclGetVersion(int *version) {
    const char *chosen = getenv("SIM_NCCL_VERSION");
    return *version = chosen ? atoi(chosen) : 22809, 0;
}

int ncclGroupStart(void) { return depth++, 0; }
int ncclGroupEnd(void) { return depth-- > 0 ? 0 : 5; }

int ncclGetUniqueId(id *out) {
    *out = (id){.family = AF_INET};
    return getrandom(&out->magic, sizeof out->magic, 0) < 0;
}

int ncclCommInitRank(struct comm **out, int ranks, id unique, int rank) {
    if (unique.family != AF_INET) abort();
    ncclGroupStart();
    *out = malloc(sizeof **out);
    **out = (struct comm){*out, unique.magic, ranks, 0};
    return ncclGroupEnd() || rank >= ranks;
}

int ncclCommInitRankConfig(struct comm **out, int ranks, id unique, int rank, const int *config) {
    enum { BLOCKING = 4, IN_PROGRESS = 7 };
    return ncclCommInitRank(out, ranks, unique, rank) ?: config[BLOCKING] == 0 ? IN_PROGRESS : 0;
}

int ncclCommGetAsyncError(struct comm *comm, int *result) { return *result = !own(comm), 0; }

int ncclCommInitAll(struct comm **out, int count, const int *devices) {
    id unique;
    int result = devices ? 4 : ncclGetUniqueId(&unique);
    for (int i = 0; i < count && !result; i++) result = ncclCommInitRank(&out[i], count, unique, i);
    return result;
}

int ncclCommCount(struct comm *comm, int *ranks) { return *ranks = own(comm)->ranks, 0; }
int ncclCommDestroy(struct comm *comm) { return free(own(comm)), 0; }
const char *ncclGetLastError(struct comm *comm) { return comm && !own(comm) ? "" : "the simulated library refused"; }

int ncclAllReduce(const void *from, void *to, size_t count, int type, int op, struct comm *comm, void *stream) {
    int ranks;
    ncclCommCount(comm, &ranks);
    comm->reductions++;
    return from && to && count && type == 7 && op == 0 && !stream ? 0 : 4;
}

// For tests.
int simIdOf(struct comm *comm, uint64_t *magic) { return *magic = own(comm)->magic, 0; }
int simReductions(struct comm *comm, int *count) { return *count = own(comm)->reductions, 0; }
int simGroupDepth(int *out) { return *out = depth, 0; }
