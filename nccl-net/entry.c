#include <stdio.h>

#include "../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

HL_ADAPT(go, hlgo_net)

int hetlink_private_net(struct hl_net_call *call) {
    struct hl_entry entry = {go, call, NCCL_INVALID_USAGE, call->verb == HL_NET_INIT};
    if (!hl_enter(&entry)) snprintf(call->message, HL_ERROR_SIZE, HL_FORKED_MESSAGE);
    return entry.result;
}
