// The functions of oneapi/ccl.h.
#define _GNU_SOURCE
#include <stdio.h>
#include <unistd.h>

#include "../pytorch.h"
#include "shim.h"

// The API that this follows.
enum { VERSION = 20220000 };

static __thread struct {
    int depth;
    uintptr_t deferred; // Go's handle
} group;

static int in_go(const char *name, struct hl_ccl_call *call) {
    const char *cause;
    __typeof__(hetlink_private_ccl) *entry = hl_load(HL_CCL_ENTRY, &cause);
    if (!entry) return hl_refuse(CCL_SYSTEM_ERROR, "%s: %s", name, cause);
    char error[HL_ERROR_SIZE];
    call->name = name, call->error = error;
    if (group.depth > 0 || call->verb == HL_CCL_GROUP_END) call->group = &group.deferred;
    int result = entry(call);
    if (result != CCL_SUCCESS) hl_set_error(error);
    return result;
}

// This is C because one of the errors is that Go cannot be loaded. Handlers at
// exit are skipped, since they would wait for the other threads' work.
int hl_noticed(int code) {
    if (code == CCL_SUCCESS || !hl_has_pytorch()) return code;
    fprintf(stderr, HL_IGNORED "%s\n", hl_get_error());
    in_go(__func__, &(struct hl_ccl_call){.verb = HL_CCL_LEAVE});
    _exit(1);
}

// oneCCL turns a plugin's exception into a code, which PyTorch ignores like any other.
void on_throw(const char **unfinished) {
    if (*unfinished) hl_noticed(hl_refuse(CCL_PLUGIN_EXCEPTION, "%s: SYCL threw an exception", *unfinished));
}

static int in_order(const char *name, void *queue, struct hl_ccl_call *call) {
    struct hl_list list = {0};
    const char *cause = queue ? hl_sycl_enter(queue, &list) : NULL;
    call->stream = list.handle;
    int result = cause ? hl_refuse(CCL_INVALID_USAGE, "%s: %s", name, cause) : in_go(name, call);
    if (group.depth == 0 && (cause = hl_sycl_leave()) && !result) return hl_refuse(CCL_GPU_FAILURE, "%s: %s", name, cause);
    return result;
}

static int to_go(const char *name, void *queue, struct hl_ccl_call call) {
    int result;
    MAY_THROW(name, result = in_order(name, queue, &call));
    bool harmless = call.aborted || (call.verb >= HL_DESTROY_OP && call.verb <= HL_CCL_LEAVE);
    return harmless ? result : hl_noticed(result);
}

#define TO_GO(...) to_go(__func__, NULL, (struct hl_ccl_call){__VA_ARGS__})
#define AT(pointer) ((uintptr_t)(pointer))

static int no_result(const char *name) { return hl_refuse(CCL_INVALID_ARGUMENT, "%s: a pointer for a result is NULL", name); }

EXPORT int onecclGetVersion(int *version) { return version ? (*version = VERSION, CCL_SUCCESS) : no_result(__func__); }

EXPORT int onecclExtractVersionComponents(int version, int *major, int *minor, int *patch) {
    if (!major || !minor || !patch) return no_result(__func__);
    *major = version / 10000, *minor = version / 100 % 100, *patch = version % 100;
    return CCL_SUCCESS;
}

int onecclGetUniqueId(ccl_id *id) { return TO_GO(HL_CCL_GET_ID, .out = id); }
int onecclSetDevice(uint32_t index) { return hl_noticed(hl_sycl_choose(index)); }

int onecclCommInitRank(void **comm, size_t ranks, ccl_id id, int rank) {
    if (comm) *comm = NULL;
    return TO_GO(HL_CCL_INIT, .out = comm, .count = ranks, .id = &id, .root = rank, .device = hl_sycl_chosen());
}

// It leaves the last GPU chosen.
EXPORT int onecclCommInitAll(void **comms, int count, const int *devices) {
    if (!comms || count < 1) return hl_refuse(CCL_INVALID_ARGUMENT, "%s: the array is NULL, or its length is not positive", __func__);
    ccl_id id;
    int result = onecclGetUniqueId(&id);
    // All of them first, since a rank that has begun to join waits for the rest.
    for (int i = 0; i < count && !result; i++) result = onecclSetDevice(devices ? devices[i] : i);
    if (result) return result;
    onecclGroupStart();
    for (int i = 0; i < count && !result; i++) result = onecclSetDevice(devices ? devices[i] : i) ?: onecclCommInitRank(&comms[i], count, id, i);
    return onecclGroupEnd() ?: result;
}

// Nothing in a configuration applies.
EXPORT int onecclCommInitRankConfig(void **comm, size_t ranks, ccl_id id, int rank, const void *config) {
    return onecclCommInitRank(comm, ranks, id, rank);
}

int onecclCommSplit(void *comm, int color, int key, void **out, void *config) {
    if (out) *out = NULL;
    return TO_GO(HL_CCL_SPLIT, .comm = hl_handle_of(comm), .root = color, .key = key, .out = out);
}

int onecclGroupStart(void) { return group.depth++, CCL_SUCCESS; }

int onecclGroupEnd(void) {
    if (group.depth == 0) return hl_refuse(CCL_INVALID_USAGE, "%s: there was no onecclGroupStart", __func__);
    return --group.depth == 0 && (group.deferred || hl_sycl_is_entered()) ? TO_GO(HL_CCL_GROUP_END, .out = NULL) : CCL_SUCCESS;
}

// Defines a call that moves data. Its parameters before the communicator come first, and what Go gets of them last.
#define PARAMETERS(...) __VA_ARGS__
#define MOVING(name, parameters, ...)                                                                              \
    EXPORT int name(PARAMETERS parameters, void *comm, void *queue) {                                              \
        return to_go(__func__, queue, (struct hl_ccl_call){__VA_ARGS__, .type = type, .comm = hl_handle_of(comm)}); \
    }

#define BUFFERS void *from, void *to, size_t count, int type
#define DATA(from, to) .send = AT(from), .receive = AT(to), .count = count

MOVING(onecclAllReduce, (BUFFERS, int op), HL_ALL_REDUCE, DATA(from, to), .op = op)
MOVING(onecclReduceScatter, (BUFFERS, int op), HL_REDUCE_SCATTER, DATA(from, to), .op = op)
MOVING(onecclReduce, (BUFFERS, int op, int root), HL_REDUCE, DATA(from, to), .op = op, .root = root)
MOVING(onecclBroadcast, (BUFFERS, int root), HL_BROADCAST, DATA(from, to), .root = root)
MOVING(onecclScatter, (BUFFERS, int root), HL_SCATTER, DATA(from, to), .root = root)
MOVING(onecclAllGather, (BUFFERS), HL_ALL_GATHER, DATA(from, to))
MOVING(onecclAllToAll, (BUFFERS), HL_ALL_TO_ALL, DATA(from, to))
MOVING(onecclAllToAllV, (void *from, size_t *sent, void *to, size_t *taken, int type), HL_ALL_TO_ALL_V, .send = AT(from), .receive = AT(to),
       .counts = {sent, taken})
MOVING(onecclSend, (void *from, size_t count, int type, int peer), HL_SEND, DATA(from, NULL), .root = peer)
MOVING(onecclRecv, (void *to, size_t count, int type, int peer), HL_RECV, DATA(NULL, to), .root = peer)

#define MANAGING(name, parameters, ...) \
    EXPORT int name parameters { return TO_GO(__VA_ARGS__, .comm = hl_handle_of(comm)); }

MANAGING(onecclCommCount, (void *comm, int *out), HL_COUNT, .out = out)
MANAGING(onecclCommUserRank, (void *comm, int *out), HL_USER_RANK, .out = out)
MANAGING(onecclCommDevice, (void *comm, int *out), HL_CCL_DEVICE, .out = out)
MANAGING(onecclCommRegister, (void *comm, void *buffer, size_t size, void **out), HL_REGISTER, .send = AT(buffer), .out = out)
MANAGING(onecclCommDeregister, (void *comm, void *handle), HL_DEREGISTER)
MANAGING(onecclRedOpCreatePreMulSum, (int *out, void *scalar, int type, int residence, void *comm), HL_CREATE_OP, .out = out,
         .send = AT(scalar), .type = type, .op = residence)
MANAGING(onecclRedOpDestroy, (int op, void *comm), HL_DESTROY_OP, .op = op)
MANAGING(onecclCommGetAsyncError, (void *comm), HL_CCL_ASYNC_ERROR)
MANAGING(onecclCommFinalize, (void *comm), HL_CCL_FINALIZE)
MANAGING(onecclCommDestroy, (void *comm), HL_CCL_DESTROY)
MANAGING(onecclCommAbort, (void *comm), HL_CCL_ABORT)

// These must not reach oneCCL's own library, which would take our handle for a pointer.
#define REFUSED(name) \
    EXPORT int name(void) { return hl_refuse(CCL_NOT_IMPLEMENTED, "%s: hetlink does not offer this call", __func__); }

REFUSED(onecclCommWindowRegister)
REFUSED(onecclCommWindowDeregister)
REFUSED(onecclDevCommCreate)
REFUSED(onecclDevCommDestroy)

EXPORT const char *onecclGetLastError(void *comm) { return hl_get_error(); }

EXPORT const char *onecclGetErrorString(int code) {
    static const char *const meanings[] = {
        [CCL_SUCCESS] = "no error",
        [CCL_ERROR] = "an error",
        [CCL_SYSTEM_ERROR] = "a system call or another rank failed",
        [CCL_INTERNAL_ERROR] = "internal error",
        [CCL_INVALID_ARGUMENT] = "invalid argument",
        [CCL_INVALID_USAGE] = "invalid usage",
        [CCL_IN_PROGRESS] = "still in progress",
        [CCL_GPU_FAILURE] = "a GPU driver call failed",
        [CCL_CPU_FAILURE] = "a CPU failed",
        [CCL_NO_HOST_MEMORY] = "out of host memory",
        [CCL_NO_GPU_MEMORY] = "out of GPU memory",
        [CCL_PLUGIN_EXCEPTION] = "a plugin threw an exception",
        [CCL_NOT_IMPLEMENTED] = "not offered",
    };
    return code >= CCL_SUCCESS && code <= CCL_NOT_IMPLEMENTED ? meanings[code] : "unknown result code";
}

// They would read oneCCL's settings for its log. hetlink has HETLINK_LOG.
EXPORT void onecclDebugInit(void) {}
EXPORT void onecclResetDebugInit(void) {}
