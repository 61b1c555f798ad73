#include <stdio.h>

#include "../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

int hetlink_private_nccl(struct hl_call *call) {
    if (hl_may_enter()) return hlgo_nccl(call);
    snprintf(call->error, HL_ERROR_SIZE, "%s: " HL_FORKED_MESSAGE, call->name);
    fprintf(stderr, "hetlink: %s\n", call->error);
    return NCCL_INVALID_USAGE;
}
