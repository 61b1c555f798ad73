// How a call of hetlink.h reaches Go.
#ifndef HETLINK_API_H
#define HETLINK_API_H

#include "hetlink_experts.h"
#include "nccl/result.h"

enum hl_api_verb {
    HL_USE_LEVEL_ZERO,
    HL_LISTEN,
    HL_ACCEPT,
    HL_LISTENER_CLOSE,
    HL_DIAL,
    HL_SEND,
    HL_RECEIVE,
    HL_WAIT,
    HL_CHANNEL_CLOSE,
    HL_CHANNEL_ABORT,
    HL_DEREGISTER,
    HL_NEW_ID,
    HL_JOIN,
    HL_CALL,
    HL_COMMUNICATOR_STATUS,
    HL_COMMUNICATOR_CLOSE,
    HL_COMMUNICATOR_ABORT,
    HL_GROUP_JOIN,
    HL_GROUP_USE_GPU,
    HL_GROUP_START,
    HL_GROUP_SEND,
    HL_GROUP_RECEIVE,
    HL_GROUP_STATUS,
    HL_GROUP_ABORT,
    HL_GROUP_CLOSE,
    HL_EXPERTS_MEASURE,
    HL_EXPERTS_START,
    HL_EXPERTS_FINISH,
    HL_API_VERBS,
};

struct hl_api_call {
    enum hl_api_verb verb;
    uintptr_t handle, buffer, stream, context, device;
    size_t size;
    int rank, ranks, timeout;
    int *peer;
    uint64_t tag;
    const void *token; // an address, an id, calls or a cause
    uint64_t *out;
    const char *name;
    char *error;
};

#endif
