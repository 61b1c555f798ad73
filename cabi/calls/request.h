// What the shims of both APIs hand to Go alike.
#ifndef HETLINK_REQUEST_H
#define HETLINK_REQUEST_H

#include <stddef.h>
#include <stdint.h>

#include "../nccl/result.h"

enum {
    HL_ALL_REDUCE,
    HL_REDUCE_SCATTER,
    HL_REDUCE,
    HL_ALL_GATHER,
    HL_BROADCAST,
    // From here they are made of sends and receives.
    HL_SEND,
    HL_RECV,
    HL_GATHER,
    HL_SCATTER,
    HL_ALL_TO_ALL,
    HL_ALL_TO_ALL_V,
    // From here they move no data.
    HL_CREATE_OP,
    HL_COUNT,
    HL_USER_RANK,
    HL_DESTROY_OP,
    HL_REGISTER,
    HL_DEREGISTER,
    HL_SHARED_VERBS, // their number
};

// The fields that each API's call starts with.
#define HL_REQUEST                                                                    \
    int verb;                                                                         \
    uintptr_t comm, send, receive, stream;                                            \
    size_t count;                                                                     \
    int type, op, root;                   /* or peer */                               \
    const size_t *counts[2], *offsets[2]; /* of each rank, to send and to receive */  \
    void *out;                                                                        \
    uintptr_t *group; /* inside a group, this thread's deferred calls */              \
    const char *name;                                                                 \
    char *error; /* HL_ERROR_SIZE bytes, untouched unless Go has something to say */

struct hl_request { HL_REQUEST };

#endif
