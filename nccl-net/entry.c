#include <stdio.h>

#include "../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

int hetlink_private_net(struct hl_net_call *call) {
    if (!hl_enter(call->verb == HL_NET_INIT || call->verb == HL_NET_CLOSE)) {
        snprintf(call->message, HL_ERROR_SIZE, HL_FORKED_MESSAGE);
        return NCCL_INVALID_USAGE;
    }
    int result = hlgo_net(call);
    hl_leave();
    return result;
}
