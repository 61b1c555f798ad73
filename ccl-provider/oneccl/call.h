// How the shim hands a oneCCL call to Go. Both are of one release, so this may change freely.
#ifndef HETLINK_CCL_CALL_H
#define HETLINK_CCL_CALL_H

#include <stdbool.h>

#include "../../cabi/calls/request.h"

// onecclResult_t.
enum {
    CCL_SUCCESS,
    CCL_ERROR,
    CCL_SYSTEM_ERROR,
    CCL_INTERNAL_ERROR,
    CCL_INVALID_ARGUMENT,
    CCL_INVALID_USAGE,
    CCL_IN_PROGRESS,
    CCL_GPU_FAILURE,
    CCL_CPU_FAILURE,
    CCL_NO_HOST_MEMORY,
    CCL_NO_GPU_MEMORY,
    CCL_PLUGIN_EXCEPTION,
    CCL_NOT_IMPLEMENTED,
};

// These follow those of request.h.
enum {
    HL_CCL_DEVICE = HL_SHARED_VERBS,
    HL_CCL_ASYNC_ERROR,
    HL_CCL_FINALIZE,
    HL_CCL_DESTROY,
    HL_CCL_ABORT,
    HL_CCL_LEAVE, // the process is about to end
    // From HL_DESTROY_OP to here, a job's results are still right if nobody looks at the code.
    HL_CCL_GROUP_END,
    HL_CCL_GET_ID,
    HL_CCL_INIT,
    HL_CCL_SPLIT,
};

// What onecclSetDevice has chosen. All zeros are the host.
struct hl_ccl_device {
    uintptr_t context, handle; // Level Zero's
    int index;                 // SYCL's
};

struct hl_ccl_call {
    HL_REQUEST // count may be the ranks, and root the rank or the colour
    int key;
    const void *id;
    struct hl_ccl_device device;
    bool aborted; // set if the program itself cut the call short
};

#define HL_CCL_ENTRY "hetlink_private_ccl"
int hetlink_private_ccl(struct hl_ccl_call *call);

#endif
