#include <stdio.h>

#include "../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

HL_ADAPT(go, hlgo_uct)

int64_t hetlink_private_uct(struct hl_uct_call *call) {
    static bool told;
    struct hl_entry entry = {go, call, HL_UCS_ERR_IO_ERROR, call->verb >= HL_UCT_LIST_DEVICES};
    if (!hl_enter(&entry) && !told) told = true, fprintf(stderr, "hetlink: %s\n", HL_FORKED_MESSAGE);
    return entry.result;
}
