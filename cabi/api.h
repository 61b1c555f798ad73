// How a call of hetlink.h reaches Go.
#ifndef HETLINK_API_H
#define HETLINK_API_H

#include "hetlink.h"
#include "nccl_result.h"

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
    HL_API_ALL_REDUCE,
    HL_API_ALL_GATHER,
    HL_API_BROADCAST,
    HL_API_REDUCE,
    HL_API_REDUCE_SCATTER,
    HL_API_EXCHANGE,
    HL_COMMUNICATOR_STATUS,
    HL_COMMUNICATOR_CLOSE,
    HL_COMMUNICATOR_ABORT,
    HL_API_VERBS,
};

struct hl_api_call {
    enum hl_api_verb verb;
    uintptr_t handle, buffer, receive, stream, context, device;
    size_t size;
    int type, op, rank, ranks, timeout;
    const void *token; // an address, an id or transfers
    uint64_t *out;
    const char *name;
    char *error;
};

#endif
