#include <stdio.h>

#include "../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

int64_t hetlink_private_uct(struct hl_uct_call *call) {
    if (!hl_enter(call->verb >= HL_UCT_LIST_DEVICES || call->verb == HL_UCT_CLOSE)) {
        static bool told;
        if (!told) told = true, fprintf(stderr, "hetlink: %s\n", HL_FORKED_MESSAGE);
        return HL_UCS_ERR_IO_ERROR;
    }
    int64_t result = hlgo_uct(call);
    hl_leave();
    return result;
}
