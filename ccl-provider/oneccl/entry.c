#include "../../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

int hetlink_private_ccl(struct hl_ccl_call *call) {
    if (!hl_enter_alone(call->verb <= HL_CCL_SPLIT || call->verb >= HL_CCL_FINALIZE, call->name, call->error)) return CCL_INVALID_USAGE;
    int result = hlgo_ccl(call);
    hl_leave_alone();
    return result;
}
