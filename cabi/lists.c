#include "_cgo_export.h"
#include "guard.h"

HL_ADAPT(go, hlgo_list)

bool hetlink_private_list(struct hl_list_call *call) {
    struct hl_entry entry = {go, call, false, call->verb == HL_LIST_NEW};
    hl_enter_alone(&entry, "ordering a SYCL queue", call->error);
    return entry.result;
}
