#include "../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

HL_ADAPT(go, hlgo_nccl)

int hetlink_private_nccl(struct hl_call *call) {
    struct hl_entry entry = {go, call, NCCL_INVALID_USAGE, call->verb >= HL_INIT};
    hl_enter_alone(&entry, call->name, call->error);
    return entry.result;
}
