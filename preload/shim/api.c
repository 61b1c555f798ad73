// The calls that hetlink carries out itself when the communicator is its own.
#include "../../cabi/loader/loader.h"
#include "shim.h"

// What ncclGetVersion says with no vendor library: the API that this follows.
enum { OWN_VERSION = 22800 };

static __thread struct {
    int depth, vendor_depth; // they differ if the vendor was loaded inside a group
    uintptr_t deferred;      // Go's handle
} group;

static int to_go(const char *name, struct hl_call call) {
    const char *cause;
    __typeof__(hetlink_private_nccl) *entry = hl_load(HL_ENTRY, &cause);
    if (!entry) return hl_refuse(NCCL_SYSTEM_ERROR, "%s: %s", name, cause);
    char error[HL_ERROR_SIZE];
    error[0] = '\0';
    call.name = name, call.error = error;
    if (group.depth > 0 || call.verb == HL_GROUP_END) call.group = &group.deferred;
    int result = entry(&call);
    if (error[0]) hl_set_error(error);
    return result;
}

#define TO_GO(...) to_go(__func__, (struct hl_call){__VA_ARGS__})

int ncclGetVersion(int *version) {
    TRY_VENDOR(ncclGetVersion, (version));
    if (!version) return hl_refuse(NCCL_INVALID_ARGUMENT, "%s: the pointer for the result is NULL", __func__);
    *version = OWN_VERSION;
    return NCCL_SUCCESS;
}

// An id is made before the ranks' vendors are known, so it is always ours.
int ncclGetUniqueId(nccl_id *id) {
    if (!hl_in_vendor) return TO_GO(HL_GET_ID, .out = id);
    RETURN_VENDOR(ncclGetUniqueId, (id), NULL);
}

#define INIT(ids, settings) \
    TO_GO(HL_INIT, .out = comm, .nranks = nranks, .id = ids, .rank = rank, .config = settings, .vendor = hl_vendor())

int ncclCommInitRank(void **comm, int nranks, nccl_id id, int rank) {
    if (!hl_in_vendor) return INIT(&id, NULL);
    RETURN_VENDOR(ncclCommInitRank, (comm, nranks, id, rank), NULL);
}

int ncclCommInitRankConfig(void **comm, int nranks, nccl_id id, int rank, void *config) {
    if (!hl_in_vendor) return INIT(&id, config);
    RETURN_VENDOR(ncclCommInitRankConfig, (comm, nranks, id, rank, config), NULL);
}

// Every rank has all the ids, so they can meet at the first.
EXPORT int ncclCommInitRankScalable(void **comm, int nranks, int rank, int count, nccl_id *ids, void *config) {
    if (!hl_in_vendor) return INIT(count > 0 ? ids : NULL, config);
    RETURN_VENDOR(ncclCommInitRankScalable, (comm, nranks, rank, count, ids, config), NULL);
}

static int vendor_group_start(void) { RETURN_VENDOR(ncclGroupStart, (), NULL); }
static int vendor_group_end(void) { RETURN_VENDOR(ncclGroupEnd, (), NULL); }

int ncclGroupStart(void) {
    if (hl_in_vendor) return vendor_group_start();
    group.depth++;
    if (!hl_vendor()) return NCCL_SUCCESS;
    group.vendor_depth++;
    return vendor_group_start();
}

int ncclGroupEnd(void) {
    if (hl_in_vendor) return vendor_group_end();
    if (group.depth == 0) return hl_refuse(NCCL_INVALID_USAGE, "%s: there was no ncclGroupStart", __func__);
    int theirs = NCCL_SUCCESS, ours = NCCL_SUCCESS;
    if (group.vendor_depth > 0) group.vendor_depth--, theirs = vendor_group_end();
    if (--group.depth == 0 && group.deferred) ours = TO_GO(HL_GROUP_END, .out = NULL);
    return ours != NCCL_SUCCESS && (theirs == NCCL_SUCCESS || theirs == NCCL_IN_PROGRESS) ? ours : theirs;
}

// It ends the group too, so the depths must follow.
EXPORT int ncclGroupSimulateEnd(void *estimate) {
    if (!hl_in_vendor) {
        if (group.deferred || group.vendor_depth == 0) return hl_not_built(__func__);
        group.depth--, group.vendor_depth--;
    }
    RETURN_VENDOR(ncclGroupSimulateEnd, (estimate), NULL);
}

// Defines a function of a communicator, whose arguments for Go come last.
#define ROUTED(name, params, args, ...)                                         \
    EXPORT int name params {                                                    \
        if (is_ours(comm)) return TO_GO(__VA_ARGS__, .comm = (uintptr_t)comm); \
        RETURN_VENDOR(name, args, comm);                                        \
    }

#define DATA(from, to) .send = (uintptr_t)from, .receive = (uintptr_t)to, .count = count, .type = type, .stream = (uintptr_t)stream

ROUTED(ncclAllReduce, (const void *from, void *to, size_t count, int type, int op, void *comm, void *stream),
       (from, to, count, type, op, comm, stream), HL_ALL_REDUCE, DATA(from, to), .op = op)
ROUTED(ncclAllGather, (const void *from, void *to, size_t count, int type, void *comm, void *stream),
       (from, to, count, type, comm, stream), HL_ALL_GATHER, DATA(from, to))
ROUTED(ncclBroadcast, (const void *from, void *to, size_t count, int type, int root, void *comm, void *stream),
       (from, to, count, type, root, comm, stream), HL_BROADCAST, DATA(from, to), .root = root)
ROUTED(ncclBcast, (void *buffer, size_t count, int type, int root, void *comm, void *stream),
       (buffer, count, type, root, comm, stream), HL_BROADCAST, DATA(buffer, buffer), .root = root)
ROUTED(ncclRedOpCreatePreMulSum, (int *out, void *scalar, int type, int residence, void *comm), (out, scalar, type, residence, comm),
       HL_CREATE_OP, .out = out, .send = (uintptr_t)scalar, .type = type, .op = residence)
ROUTED(ncclRedOpDestroy, (int op, void *comm), (op, comm), HL_DESTROY_OP, .op = op)
ROUTED(ncclCommCount, (void *comm, int *out), (comm, out), HL_COUNT, .out = out)
ROUTED(ncclCommUserRank, (void *comm, int *out), (comm, out), HL_USER_RANK, .out = out)
ROUTED(ncclCommCuDevice, (void *comm, int *out), (comm, out), HL_DEVICE, .out = out)
ROUTED(ncclCommGetAsyncError, (void *comm, int *out), (comm, out), HL_ASYNC_ERROR, .out = out)

// NCCL lets these be called with NULL.
#define ENDING(name, verb)                                              \
    EXPORT int name(void *comm) {                                       \
        if (is_ours(comm)) return TO_GO(verb, .comm = (uintptr_t)comm); \
        if (!comm) return NCCL_SUCCESS;                                 \
        RETURN_VENDOR(name, (comm), comm);                              \
    }

ENDING(ncclCommFinalize, HL_FINALIZE)
ENDING(ncclCommDestroy, HL_DESTROY)
ENDING(ncclCommAbort, HL_ABORT)
