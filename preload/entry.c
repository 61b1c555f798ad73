#include "../cabi/guard.h"
#include "_cgo_export.h"
#include "call.h"

static bool has_host_rank;

void hl_note_host_rank(void) { __atomic_store_n(&has_host_rank, true, __ATOMIC_RELAXED); }

static bool is_lengthy(int verb) {
    if (verb <= HL_GROUP_END) return __atomic_load_n(&has_host_rank, __ATOMIC_RELAXED);
    return verb >= HL_INIT;
}

int hetlink_private_nccl(struct hl_call *call) {
    if (!hl_enter_alone(is_lengthy(call->verb), call->name, call->error)) return NCCL_INVALID_USAGE;
    int result = hlgo_nccl(call);
    hl_leave_alone();
    return result;
}
