// The functions of hetlink.h. They are C so that a forked child gets an error where Go would hang.
#include "api.h"

#include <stdio.h>

#include "_cgo_export.h"
#include "guard.h"

static __thread char last_error[HL_ERROR_SIZE];

const char *hetlink_last_error(void) { return last_error; }

struct text {
    char *buffer;
    size_t size;
};

static int64_t write_metrics(void *to) { return hlgo_metrics(((struct text *)to)->buffer, ((struct text *)to)->size); }

size_t hetlink_metrics(char *buffer, size_t size) {
    struct hl_entry entry = {write_metrics, &(struct text){buffer, size}, 0, false};
    if (size > 0) buffer[0] = '\0';
    hl_enter(&entry);
    return entry.result;
}

HL_ADAPT(go, hlgo_api)

static hetlink_status to_go(const char *name, struct hl_api_call call) {
    struct hl_entry entry = {go, &call, HETLINK_ERROR_USAGE, call.verb == HL_JOIN || call.verb == HL_GROUP_JOIN || call.verb == HL_GROUP_USE_GPU};
    call.name = name, call.error = last_error;
    if (!hl_enter(&entry)) snprintf(last_error, sizeof last_error, "%s: %s", name, HL_FORKED_MESSAGE);
    return entry.result;
}

#define TO_GO(...) to_go(__func__, (struct hl_api_call){__VA_ARGS__})
#define AT(pointer) ((uintptr_t)(pointer))

hetlink_status hetlink_use_level_zero(void *context, void *device) {
    return TO_GO(HL_USE_LEVEL_ZERO, .context = AT(context), .device = AT(device));
}

hetlink_status hetlink_listen(hetlink_listener *listener, hetlink_address *address) {
    return TO_GO(HL_LISTEN, .out = listener, .token = address);
}

hetlink_status hetlink_accept(hetlink_listener listener, int timeout_ms, hetlink_channel *channel) {
    return TO_GO(HL_ACCEPT, .handle = listener, .timeout = timeout_ms, .out = channel);
}

hetlink_status hetlink_dial(const hetlink_address *address, hetlink_channel *channel) {
    return TO_GO(HL_DIAL, .token = address, .out = channel);
}

hetlink_status hetlink_send(hetlink_channel channel, const void *buffer, size_t size, hetlink_request *request) {
    return TO_GO(HL_SEND, .handle = channel, .buffer = AT(buffer), .size = size, .out = request);
}

hetlink_status hetlink_receive(hetlink_channel channel, void *buffer, size_t size, hetlink_request *request) {
    return TO_GO(HL_RECEIVE, .handle = channel, .buffer = AT(buffer), .size = size, .out = request);
}

hetlink_status hetlink_wait(hetlink_request request, int timeout_ms, size_t *size) {
    return TO_GO(HL_WAIT, .handle = request, .timeout = timeout_ms, .out = size);
}

hetlink_status hetlink_deregister(const void *buffer, size_t size) { return TO_GO(HL_DEREGISTER, .buffer = AT(buffer), .size = size); }

hetlink_status hetlink_new_id(hetlink_id *id) { return TO_GO(HL_NEW_ID, .token = id); }

hetlink_status hetlink_join(const hetlink_id *id, int rank, int ranks, hetlink_communicator *communicator) {
    return TO_GO(HL_JOIN, .token = id, .rank = rank, .ranks = ranks, .out = communicator);
}

#define CALL(...) TO_GO(HL_CALL, .handle = communicator, .token = &(hetlink_call){__VA_ARGS__}, .stream = AT(stream))
#define DATA .send = send, .receive = receive, .count = count, .type = type

hetlink_status hetlink_all_reduce(hetlink_communicator communicator, const void *send, void *receive, size_t count,
                                  hetlink_type type, hetlink_op op, void *stream) {
    return CALL(HETLINK_ALL_REDUCE, DATA, .op = op);
}

hetlink_status hetlink_all_gather(hetlink_communicator communicator, const void *send, void *receive, size_t count,
                                  hetlink_type type, void *stream) {
    return CALL(HETLINK_ALL_GATHER, DATA);
}

hetlink_status hetlink_broadcast(hetlink_communicator communicator, const void *send, void *receive, size_t count,
                                 hetlink_type type, int root, void *stream) {
    return CALL(HETLINK_BROADCAST, DATA, .root = root);
}

hetlink_status hetlink_reduce(hetlink_communicator communicator, const void *send, void *receive, size_t count, hetlink_type type,
                              hetlink_op op, int root, void *stream) {
    return CALL(HETLINK_REDUCE, DATA, .op = op, .root = root);
}

hetlink_status hetlink_reduce_scatter(hetlink_communicator communicator, const void *send, void *receive, size_t count,
                                      hetlink_type type, hetlink_op op, void *stream) {
    return CALL(HETLINK_REDUCE_SCATTER, DATA, .op = op);
}

hetlink_status hetlink_exchange(hetlink_communicator communicator, const hetlink_transfer *transfers, size_t count, void *stream) {
    return CALL(HETLINK_EXCHANGE, .send = transfers, .count = count);
}

hetlink_status hetlink_group_join(const hetlink_id *id, int rank, int ranks, int timeout_ms, hetlink_group *group) {
    return TO_GO(HL_GROUP_JOIN, .token = id, .rank = rank, .ranks = ranks, .timeout = timeout_ms, .out = group);
}

hetlink_status hetlink_group_start(hetlink_group group, const hetlink_call *calls, size_t count, void *stream, int timeout_ms,
                                   hetlink_request *request) {
    return TO_GO(HL_GROUP_START, .handle = group, .token = calls, .size = count, .stream = AT(stream), .timeout = timeout_ms, .out = request);
}

hetlink_status hetlink_group_send(hetlink_group group, const void *buffer, size_t size, int peer, uint64_t tag, hetlink_request *request) {
    return TO_GO(HL_GROUP_SEND, .handle = group, .buffer = AT(buffer), .size = size, .rank = peer, .tag = tag, .out = request);
}

hetlink_status hetlink_group_receive(hetlink_group group, void *buffer, size_t size, int *peer, uint64_t tag, hetlink_request *request) {
    return TO_GO(HL_GROUP_RECEIVE, .handle = group, .buffer = AT(buffer), .size = size, .peer = peer, .tag = tag, .out = request);
}

hetlink_status hetlink_group_abort(hetlink_group group, const char *cause) { return TO_GO(HL_GROUP_ABORT, .handle = group, .token = cause); }

hetlink_status hetlink_group_close(hetlink_group group, int timeout_ms) { return TO_GO(HL_GROUP_CLOSE, .handle = group, .timeout = timeout_ms); }

hetlink_status hetlink_experts_measure(hetlink_group group, const hetlink_experts_call *call, int timeout_ms, hetlink_experts_needs *needs) {
    return TO_GO(HL_EXPERTS_MEASURE, .handle = group, .token = call, .timeout = timeout_ms, .out = (uint64_t *)needs);
}

hetlink_status hetlink_experts_start(hetlink_group group, const hetlink_experts_call *call, void *stream, int timeout_ms, uint64_t *ticket) {
    return TO_GO(HL_EXPERTS_START, .handle = group, .token = call, .stream = AT(stream), .timeout = timeout_ms, .out = ticket);
}

hetlink_status hetlink_experts_finish(hetlink_group group, uint64_t ticket, void *stream, int timeout_ms) {
    return TO_GO(HL_EXPERTS_FINISH, .handle = group, .tag = ticket, .stream = AT(stream), .timeout = timeout_ms);
}

#define OF_HANDLE(name, verb) \
    hetlink_status name(uint64_t handle) { return TO_GO(verb, .handle = handle); }

OF_HANDLE(hetlink_listener_close, HL_LISTENER_CLOSE)
OF_HANDLE(hetlink_channel_close, HL_CHANNEL_CLOSE)
OF_HANDLE(hetlink_channel_abort, HL_CHANNEL_ABORT)
OF_HANDLE(hetlink_communicator_status, HL_COMMUNICATOR_STATUS)
OF_HANDLE(hetlink_communicator_close, HL_COMMUNICATOR_CLOSE)
OF_HANDLE(hetlink_communicator_abort, HL_COMMUNICATOR_ABORT)
OF_HANDLE(hetlink_group_use_gpu, HL_GROUP_USE_GPU)
OF_HANDLE(hetlink_group_status, HL_GROUP_STATUS)
