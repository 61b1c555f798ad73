// How the shim hands an NCCL call to Go. Both are of one release, so this may change freely.
#ifndef HETLINK_CALL_H
#define HETLINK_CALL_H

#include <stddef.h>
#include <stdint.h>

#include "../cabi/calls/verbs.h"
#include "../cabi/nccl_result.h"

typedef struct {
    unsigned char bytes[128];
} nccl_id;

// These follow those of verbs.h.
enum {
    HL_GROUP_END = HL_DATA_VERBS,
    HL_GET_ID,
    HL_CREATE_OP,
    HL_DESTROY_OP,
    HL_REGISTER,
    HL_DEREGISTER,
    HL_SETTLE, // op is the verb of a call on an empty cell
    HL_RECOGNISE,
    HL_COUNT,
    HL_USER_RANK,
    HL_DEVICE,
    HL_ASYNC_ERROR,
    HL_GET_GROWING_ID,
    // The rest may go deep into drivers and libraries.
    HL_INIT,
    HL_INIT_ALL,
    HL_SPLIT,
    HL_SHRINK,
    HL_GROW,
    HL_REVOKE,
    HL_FINALIZE,
    HL_DESTROY,
    HL_ABORT,
};

// A handle whose low bits are these points to a cell, which holds the real one once there is one.
enum { HL_CELL = 2 };

// The top bits of every handle and cell, which no pointer or size has, though other data may. It is cabi.Mark.
enum { HL_MARK = 0x4854, HL_MARK_AT = 48 };
#define HL_CELL_ADDRESS ((UINT64_C(1) << HL_MARK_AT) - 4)

struct hl_words {
    uintptr_t at[8];
};

// The vendor's library.
struct hl_vendor {
    int is_rccl, version;
    int (*init)(void **comm, int nranks, const nccl_id *id, int rank, void *config);
    void *(*symbol)(const char *name);
    int (*invoke)(void *function, struct hl_words arguments);
};

struct hl_call {
    int verb;
    uintptr_t comm, send, receive, stream;
    size_t count;
    int type, op, root; // or peer
    int nranks, rank, color, key;
    const int *excluded, *devices; // nranks of them
    struct {
        const size_t *counts, *offsets;
    } uneven[2]; // to send, and to receive
    const nccl_id *id;
    const void *config; // of a communicator, or of a collective
    int encrypted;      // ncclSetEncryption has asked for that
    const struct hl_vendor *vendor; // NULL if none is loaded
    void *out;
    uintptr_t *group; // inside a group, this thread's deferred calls
    const char *name;
    char *error; // HL_ERROR_SIZE bytes, empty unless Go has something to say
};

#define HL_ENTRY "hetlink_private_nccl"
int hetlink_private_nccl(struct hl_call *call);

#endif
