#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "shim.h"

// One for the process, as in NCCL: PyTorch asks on another thread than the one
// that failed.
static char last_error[HL_ERROR_SIZE];
static bool busy;

// The wait is bounded, because a fork may have caught another thread in here.
static void copy_error(char *to, const char *from) {
    for (int tries = 0; __atomic_test_and_set(&busy, __ATOMIC_ACQUIRE) && tries < 1000; tries++) sched_yield();
    size_t length = strnlen(from, HL_ERROR_SIZE - 1);
    memcpy(to, from, length);
    to[length] = '\0';
    __atomic_clear(&busy, __ATOMIC_RELEASE);
}

void hl_set_error(const char *message) { copy_error(last_error, message); }

int hl_refuse(int code, const char *format, ...) {
    char message[HL_ERROR_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    hl_set_error(message);
    fprintf(stderr, "hetlink: %s\n", message);
    return code;
}

int hl_not_built(const char *name) {
    return hl_refuse(NCCL_INVALID_USAGE, "%s: hetlink does not offer this call without NCCL or RCCL behind it, so not across islands", name);
}

EXPORT const char *ncclGetLastError(void *comm) {
    static __thread char copy[HL_ERROR_SIZE];
    static void *cache;
    copy_error(copy, last_error);
    if (is_cell(comm)) comm = in_cell(comm);
    __typeof__(ncclGetLastError) *own = copy[0] || is_ours(comm) ? NULL : hl_vendor_symbol(__func__, &cache);
    return own ? own(comm) : copy;
}

EXPORT const char *ncclGetErrorString(int result) {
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
