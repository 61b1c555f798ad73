#include <errno.h>
#include <stdio.h>

#include "../../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

int64_t hetlink_private_fabric(struct hl_fi_call *call) {
    if (!hl_enter(call->verb >= HL_FI_OPEN_DOMAIN)) {
        fprintf(stderr, "hetlink: %s\n", HL_FORKED_MESSAGE);
        return -EPERM;
    }
    int64_t result = hlgo_fabric(call);
    hl_leave();
    return result;
}
