// How the shim hands an NCCL call to Go. Both are of one release, so this may change freely.
#ifndef HETLINK_CALL_H
#define HETLINK_CALL_H

#include "../cabi/calls/request.h"
#include "../cabi/nccl/vendor.h"

// These follow those of request.h.
enum {
    HL_GROUP_END = HL_SHARED_VERBS,
    HL_GET_ID,
    HL_SETTLE, // op is the verb of a call on an empty cell
    HL_RECOGNISE,
    HL_DEVICE,
    HL_ASYNC_ERROR,
    HL_GET_GROWING_ID,
    // The rest may go deep into drivers and libraries.
    HL_INIT,
    HL_INIT_ALL,
    HL_SPLIT,
    HL_SHRINK,
    HL_GROW,
    HL_REVOKE, // from here they end a communicator
    HL_FINALIZE,
    HL_DESTROY,
    HL_ABORT,
};

// A handle whose low bits are these points to a cell, which holds the real one once there is one.
enum { HL_CELL = 2 };

// The top bits of every handle and cell, which no pointer or size has, though other data may. It is cabi.Mark.
enum { HL_MARK = 0x4854, HL_MARK_AT = 48 };
#define HL_CELL_ADDRESS ((UINT64_C(1) << HL_MARK_AT) - 4)

struct hl_call {
    HL_REQUEST
    int nranks, rank, color, key;
    const int *excluded, *devices; // nranks of them
    const nccl_id *id;
    const void *config; // of a communicator, or of a collective
    int encrypted;      // ncclSetEncryption has asked for that
    const struct hl_vendor *vendor; // NULL if none is loaded
};

#define HL_ENTRY "hetlink_private_nccl"
int hetlink_private_nccl(struct hl_call *call);

#endif
