// The calls that hetlink carries out itself when the communicator is its own.
#include <string.h>

#include "shim.h"

// What ncclGetVersion says with no vendor library: the API that this follows.
enum { OWN_VERSION = 22800 };

static __thread struct {
    int depth, vendor_depth; // they differ if the vendor was loaded inside a group
    uintptr_t deferred;      // Go's handle
} group;

static int encrypted;
static bool has_joined;

static int to_go(const char *name, struct hl_call call) {
    const char *cause;
    __typeof__(hetlink_private_nccl) *entry = hl_load(HL_ENTRY, &cause);
    if (!entry) return hl_refuse(NCCL_SYSTEM_ERROR, "%s: %s", name, cause);
    if (call.verb == HL_INIT || call.verb == HL_INIT_ALL) __atomic_store_n(&has_joined, true, __ATOMIC_RELAXED);
    char error[HL_ERROR_SIZE];
    error[0] = '\0';
    call.name = name, call.error = error, call.encrypted = __atomic_load_n(&encrypted, __ATOMIC_RELAXED);
    if (group.depth > 0 || call.verb == HL_GROUP_END) call.group = &group.deferred;
    int result = entry(&call);
    if (error[0]) hl_set_error(error);
    return result;
}

#define TO_GO(...) to_go(__func__, (struct hl_call){__VA_ARGS__})

int hl_settle(const char *name, void *cell, int verb, void *out) {
    return to_go(name, (struct hl_call){HL_SETTLE, .comm = (uintptr_t)cell, .op = verb, .out = out});
}

bool hl_is_communicator(void *word) {
    int known = 0;
    if (__atomic_load_n(&has_joined, __ATOMIC_RELAXED)) TO_GO(HL_RECOGNISE, .comm = (uintptr_t)word, .out = &known);
    return known;
}

API(int, ncclGetVersion, (int *version)) {
    TRY_VENDOR(ncclGetVersion, (version));
    if (!version) return hl_refuse(NCCL_INVALID_ARGUMENT, "%s: the pointer for the result is NULL", __func__);
    *version = OWN_VERSION;
    return NCCL_SUCCESS;
}

// An id is made before the ranks' vendors are known, so it is always ours.
API(int, ncclGetUniqueId, (nccl_id *id)) {
    if (!hl_in_vendor) return TO_GO(HL_GET_ID, .out = id);
    RETURN_VENDOR(ncclGetUniqueId, (id), NULL);
}

#define INIT(ids, settings) \
    TO_GO(HL_INIT, .out = comm, .nranks = nranks, .id = ids, .rank = rank, .config = settings, .vendor = hetlink_private_vendor())

API(int, ncclCommInitRank, (void **comm, int nranks, nccl_id id, int rank)) {
    if (!hl_in_vendor) return INIT(&id, NULL);
    RETURN_VENDOR(ncclCommInitRank, (comm, nranks, id, rank), NULL);
}

API(int, ncclCommInitRankConfig, (void **comm, int nranks, nccl_id id, int rank, void *config)) {
    if (!hl_in_vendor) return INIT(&id, config);
    RETURN_VENDOR(ncclCommInitRankConfig, (comm, nranks, id, rank, config), NULL);
}

// Every rank has all the ids, so they can meet at the first.
API(int, ncclCommInitRankScalable, (void **comm, int nranks, int rank, int count, nccl_id *ids, void *config)) {
    if (!hl_in_vendor) return INIT(count > 0 ? ids : NULL, config);
    RETURN_VENDOR(ncclCommInitRankScalable, (comm, nranks, rank, count, ids, config), NULL);
}

API(int, ncclCommInitAll, (void **comms, int count, const int *devices)) {
    TRY_VENDOR(ncclCommInitAll, (comms, count, devices));
    return TO_GO(HL_INIT_ALL, .out = comms, .nranks = count, .devices = devices);
}

static int vendor_group_start(void) { RETURN_VENDOR(ncclGroupStart, (), NULL); }
static int vendor_group_end(void) { RETURN_VENDOR(ncclGroupEnd, (), NULL); }

API(int, ncclGroupStart, (void)) {
    if (hl_in_vendor) return vendor_group_start();
    group.depth++;
    if (!hetlink_private_vendor()) return NCCL_SUCCESS;
    group.vendor_depth++;
    return vendor_group_start();
}

API(int, ncclGroupEnd, (void)) {
    if (hl_in_vendor) return vendor_group_end();
    if (group.depth == 0) return hl_refuse(NCCL_INVALID_USAGE, "%s: there was no ncclGroupStart", __func__);
    int theirs = NCCL_SUCCESS, ours = NCCL_SUCCESS;
    if (group.vendor_depth > 0) group.vendor_depth--, theirs = vendor_group_end();
    if (--group.depth == 0 && group.deferred) ours = TO_GO(HL_GROUP_END, .out = NULL);
    return ours != NCCL_SUCCESS && (theirs == NCCL_SUCCESS || theirs == NCCL_IN_PROGRESS) ? ours : theirs;
}

// It ends the group too, so the depths must follow.
API(int, ncclGroupSimulateEnd, (void *estimate)) {
    if (!hl_in_vendor) {
        if (group.deferred || group.vendor_depth == 0) return hl_not_built(__func__);
        group.depth--, group.vendor_depth--;
    }
    RETURN_VENDOR(ncclGroupSimulateEnd, (estimate), NULL);
}

// Defines a function of a communicator, whose arguments for Go come last. NCCL lets those that end one be called with NULL.
#define ROUTED(name, params, args, what, ...)                                        \
    API(int, name, params) {                                                         \
        SETTLE(#name, what, ((struct hl_call){.verb = what, __VA_ARGS__}).out)       \
        if (is_ours(comm)) return TO_GO(what, .comm = (uintptr_t)comm, __VA_ARGS__); \
        if (!comm && (int)what >= HL_REVOKE) return NCCL_SUCCESS;                    \
        RETURN_VENDOR(name, args, comm);                                             \
    }

// Defines a collective, and its form with a configuration as the last argument.
#define LIST(...) __VA_ARGS__
#define COLLECTIVE(name, params, args, ...) \
    ROUTED(name, params, args, __VA_ARGS__) \
    ROUTED(name##Config, (LIST params, const void *config), (LIST args, config), __VA_ARGS__, .config = config)

#define DATA(from, to) .send = (uintptr_t)from, .receive = (uintptr_t)to, .count = count, .type = type, .stream = (uintptr_t)stream

#define REDUCING(name, verb)                                                                               \
    COLLECTIVE(name, (const void *from, void *to, size_t count, int type, int op, void *comm, void *stream), \
           (from, to, count, type, op, comm, stream), verb, DATA(from, to), .op = op)
#define ROOTED(name, verb)                                                                                   \
    COLLECTIVE(name, (const void *from, void *to, size_t count, int type, int root, void *comm, void *stream), \
           (from, to, count, type, root, comm, stream), verb, DATA(from, to), .root = root)
#define AMONG_ALL(define, name, verb)                                                              \
    define(name, (const void *from, void *to, size_t count, int type, void *comm, void *stream), \
           (from, to, count, type, comm, stream), verb, DATA(from, to))
#define WITH_PEER(name, verb)                                                              \
    ROUTED(name, (void *buffer, size_t count, int type, int peer, void *comm, void *stream), \
           (buffer, count, type, peer, comm, stream), verb, DATA(buffer, buffer), .root = peer)
#define UNEVEN(name)                                                                                                           \
    ROUTED(name,                                                                                                               \
           (const void *from, const size_t *sent, const size_t *sent_at, void *to, const size_t *taken, const size_t *taken_at, \
            int type, void *comm, void *stream),                                                                               \
           (from, sent, sent_at, to, taken, taken_at, type, comm, stream), HL_ALL_TO_ALL_V, .send = (uintptr_t)from,           \
           .receive = (uintptr_t)to, .type = type, .stream = (uintptr_t)stream, .counts = {sent, taken}, .offsets = {sent_at, taken_at})

REDUCING(ncclAllReduce, HL_ALL_REDUCE)
REDUCING(ncclReduceScatter, HL_REDUCE_SCATTER)
ROOTED(ncclBroadcast, HL_BROADCAST)
ROOTED(ncclGather, HL_GATHER)
ROOTED(ncclScatter, HL_SCATTER)
AMONG_ALL(COLLECTIVE, ncclAllGather, HL_ALL_GATHER)
AMONG_ALL(COLLECTIVE, ncclAlltoAll, HL_ALL_TO_ALL)
WITH_PEER(ncclSend, HL_SEND)
WITH_PEER(ncclRecv, HL_RECV)
WITH_PEER(ncclBcast, HL_BROADCAST)

// RCCL's own.
AMONG_ALL(ROUTED, ncclAllToAll, HL_ALL_TO_ALL)
UNEVEN(ncclAllToAllv)
UNEVEN(ncclAlltoAllv)

COLLECTIVE(ncclReduce, (const void *from, void *to, size_t count, int type, int op, int root, void *comm, void *stream),
       (from, to, count, type, op, root, comm, stream), HL_REDUCE, DATA(from, to), .op = op, .root = root)
ROUTED(ncclCommSplit, (void *comm, int color, int key, void **out, void *config), (comm, color, key, out, config),
       HL_SPLIT, .color = color, .key = key, .out = out, .config = config)
ROUTED(ncclCommShrink, (void *comm, int *excluded, int count, void **out, void *config, int flags), (comm, excluded, count, out, config, flags),
       HL_SHRINK, .excluded = excluded, .nranks = count, .out = out, .config = config, .op = flags)
ROUTED(ncclCommRegister, (void *comm, void *buffer, size_t size, void **out), (comm, buffer, size, out),
       HL_REGISTER, .send = (uintptr_t)buffer, .out = out)
ROUTED(ncclCommDeregister, (void *comm, void *handle), (comm, handle), HL_DEREGISTER, .out = handle)
ROUTED(ncclRedOpCreatePreMulSum, (int *out, void *scalar, int type, int residence, void *comm), (out, scalar, type, residence, comm),
       HL_CREATE_OP, .out = out, .send = (uintptr_t)scalar, .type = type, .op = residence)
ROUTED(ncclRedOpDestroy, (int op, void *comm), (op, comm), HL_DESTROY_OP, .op = op)
ROUTED(ncclCommGetUniqueId, (void *comm, nccl_id *out), (comm, out), HL_GET_GROWING_ID, .out = out)
ROUTED(ncclCommCount, (void *comm, int *out), (comm, out), HL_COUNT, .out = out)
ROUTED(ncclCommUserRank, (void *comm, int *out), (comm, out), HL_USER_RANK, .out = out)
ROUTED(ncclCommCuDevice, (void *comm, int *out), (comm, out), HL_DEVICE, .out = out)
ROUTED(ncclCommGetAsyncError, (void *comm, int *out), (comm, out), HL_ASYNC_ERROR, .out = out)
ROUTED(ncclCommFinalize, (void *comm), (comm), HL_FINALIZE)
ROUTED(ncclCommDestroy, (void *comm), (comm), HL_DESTROY)
ROUTED(ncclCommAbort, (void *comm), (comm), HL_ABORT)
ROUTED(ncclCommRevoke, (void *comm, int flags), (comm, flags), HL_REVOKE, .op = flags)

// A new rank has no communicator, and joins whoever made the id.
API(int, ncclCommGrow, (void *comm, int nranks, const nccl_id *id, int rank, void **out, void *config)) {
    SETTLE(__func__, HL_GROW, out)
    bool joins_ours = !comm && !hl_in_vendor && (!id || memcmp(id, "hetlink", 8) == 0 || !hetlink_private_vendor());
    if (joins_ours || is_ours(comm))
        return TO_GO(comm ? HL_GROW : HL_INIT, .comm = (uintptr_t)comm, .out = out, .nranks = nranks, .id = id, .rank = rank, .config = config,
                     .vendor = hetlink_private_vendor());
    RETURN_VENDOR(ncclCommGrow, (comm, nranks, id, rank, out, config), comm);
}

struct encryption {
    size_t size;
    unsigned magic, version;
    int mode;
};

EXPORT int ncclSetEncryption(const struct encryption *config);

static int vendor_set_encryption(const struct encryption *config) {
    if (!hetlink_private_vendor()) return NCCL_SUCCESS;
    RETURN_VENDOR(ncclSetEncryption, (config), NULL);
}

// hetlink has its own, and must not carry in the clear what a program wants encrypted.
API(int, ncclSetEncryption, (const struct encryption *config)) {
    int result = vendor_set_encryption(config);
    if (result == NCCL_SUCCESS) __atomic_store_n(&encrypted, config && config->mode != 0, __ATOMIC_RELAXED);
    return result;
}
