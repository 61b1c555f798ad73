#include "shim.h"

int hl_not_built(const char *name) {
    return hl_refuse(NCCL_INVALID_USAGE, "%s: hetlink does not offer this call without NCCL or RCCL behind it, so not across islands", name);
}

API(const char *, ncclGetLastError, (void *comm)) {
    static void *cache;
    const char *copy = hl_get_error();
    if (is_cell(comm)) comm = in_cell(comm);
    __typeof__(ncclGetLastError) *own = copy[0] || is_ours(comm) ? NULL : hl_vendor_symbol(__func__, &cache);
    return own ? own(comm) : copy;
}

API(const char *, ncclGetErrorString, (int result)) {
    static const char *const meanings[] = {
        [NCCL_SUCCESS] = "no error",
        [NCCL_DEVICE_ERROR] = "a GPU driver call failed",
        [NCCL_SYSTEM_ERROR] = "a system call failed",
        [NCCL_INTERNAL_ERROR] = "internal error",
        [NCCL_INVALID_ARGUMENT] = "invalid argument",
        [NCCL_INVALID_USAGE] = "invalid usage",
        [NCCL_REMOTE_ERROR] = "another rank failed or cannot be reached",
        [NCCL_IN_PROGRESS] = "still in progress",
        [NCCL_TIMEOUT] = "timed out",
    };
    static void *cache;
    __typeof__(ncclGetErrorString) *own = hl_vendor_symbol(__func__, &cache);
    if (own) return own(result);
    return result >= NCCL_SUCCESS && result <= NCCL_TIMEOUT ? meanings[result] : "unknown result code";
}
