#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "shim.h"

static int is_pytorch(struct dl_phdr_info *info, size_t size, void *unused) {
    return strncmp(basename(info->dlpi_name), "libtorch", 8) == 0;
}

// This is C because one of the errors is that Go cannot be loaded. Handlers at
// exit are skipped, since they would wait for the other threads' work.
int hl_noticed(int code) {
    if (code == CCL_SUCCESS || !dl_iterate_phdr(is_pytorch, NULL)) return code;
    fprintf(stderr, "hetlink: ending the process, because PyTorch ignores oneCCL's errors and would go on with wrong data: %s\n", hl_get_error());
    hl_say_goodbye();
    _exit(1);
}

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
