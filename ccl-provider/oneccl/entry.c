#include "../../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

HL_ADAPT(go, hlgo_ccl)

int hetlink_private_ccl(struct hl_ccl_call *call) {
    struct hl_entry entry = {go, call, CCL_INVALID_USAGE, false};
    hl_enter_alone(&entry, call->name, call->error);
    return entry.result;
}
