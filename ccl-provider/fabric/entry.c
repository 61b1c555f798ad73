#include <errno.h>
#include <stdio.h>

#include "../../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

HL_ADAPT(go, hlgo_fabric)

int64_t hetlink_private_fabric(struct hl_fi_call *call) {
    struct hl_entry entry = {go, call, -EPERM, call->verb >= HL_FI_OPEN_DOMAIN};
    if (!hl_enter(&entry)) fprintf(stderr, "hetlink: %s\n", HL_FORKED_MESSAGE);
    return entry.result;
}
