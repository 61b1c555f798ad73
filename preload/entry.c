#include <stdio.h>

#include "../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

static bool has_host_rank;

void hl_note_host_rank(void) { __atomic_store_n(&has_host_rank, true, __ATOMIC_RELAXED); }

static bool is_lengthy(enum hl_verb verb) {
    if (verb >= HL_ALL_REDUCE && verb <= HL_GROUP_END) return __atomic_load_n(&has_host_rank, __ATOMIC_RELAXED);
    return verb >= HL_INIT;
}

int hetlink_private_nccl(struct hl_call *call) {
    static __thread bool inside;
    if (inside || !hl_enter(is_lengthy(call->verb))) {
        snprintf(call->error, HL_ERROR_SIZE, "%s: %s", call->name, inside ? "a signal handler cannot call this inside another call" : HL_FORKED_MESSAGE);
        fprintf(stderr, "hetlink: %s\n", call->error);
        return NCCL_INVALID_USAGE;
    }
    inside = true;
    int result = hlgo_nccl(call);
    inside = false;
    hl_leave();
    return result;
}
