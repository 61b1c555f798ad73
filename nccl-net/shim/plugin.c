#include "plugin.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <x86intrin.h>

// About a microsecond. In between, test only reads its slot.
enum { POLL_EVERY_CYCLES = 2500 };

static net_logger logger;

// NCCL's logger must run on NCCL's threads. It shows warnings only under
// NCCL_DEBUG, and some releases then hang on the error, so say it ourselves.
int hl_net_say(int code, const char *message) {
    const char *debug = getenv("NCCL_DEBUG");
    net_logger log = __atomic_load_n(&logger, __ATOMIC_RELAXED);
    if (log && code == NCCL_SUCCESS) log(NET_LOG_INFO, NET_LOG_INIT | NET_LOG_NET, __FILE__, __LINE__, "NET/hetlink: %s", message);
    if (code == NCCL_SUCCESS) return code;
    if (log) log(NET_LOG_WARN, ~0ul, __FILE__, __LINE__, "NET/hetlink: %s", message);
    if (!log || !debug || (strcasecmp(debug, "warn") != 0 && strcasecmp(debug, "info") != 0 && strcasecmp(debug, "trace") != 0))
        fprintf(stderr, "hetlink: %s\n", message);
    return code;
}

int hl_net_go(struct hl_net_call call) {
    const char *cause;
    __typeof__(hetlink_private_net) *entry = hl_load(HL_NET_ENTRY, &cause);
    if (!entry) return hl_net_say(NCCL_SYSTEM_ERROR, cause);
    char message[HL_ERROR_SIZE];
    message[0] = '\0', call.message = message;
    int code = entry(&call);
    return message[0] ? hl_net_say(code, message) : code;
}

int hl_net_init(net_logger log, int traffic_class, void **context, bool *may_merge, bool *has_dmabuf) {
    __atomic_store_n(&logger, log, __ATOMIC_RELAXED);
    int code = TO_GO(HL_NET_INIT, .traffic_class = traffic_class, .out = context, .may_merge = may_merge, .has_dmabuf = has_dmabuf);
    // When its last communicator ends, NCCL 2.28 forgets which plugin it was
    // told to use and asks for the default name. This loads an empty library
    // that has that name and depends on us, so the request leads back here.
    static void *alias;
    if (code == NCCL_SUCCESS && !__atomic_load_n(&alias, __ATOMIC_RELAXED))
        __atomic_store_n(&alias, hl_open_beside("hetlink/" DEFAULT_PLUGIN), __ATOMIC_RELAXED);
    return code;
}

int hl_net_test(void *request, int *done, int *sizes) {
    struct hl_slot *slot = request;
    struct hl_connection *connection = slot->connection;
    *done = 0;
    int state = __atomic_load_n(&slot->state, __ATOMIC_ACQUIRE);
    if (state == HL_SLOT_BUSY) {
        if (__rdtsc() - __atomic_load_n(&connection->polled_at, __ATOMIC_RELAXED) < POLL_EVERY_CYCLES) return NCCL_SUCCESS;
        int code = TO_GO(HL_NET_POLL, .connection = connection);
        __atomic_store_n(&connection->polled_at, __rdtsc(), __ATOMIC_RELAXED);
        state = __atomic_load_n(&slot->state, __ATOMIC_ACQUIRE);
        if (code != NCCL_SUCCESS || state == HL_SLOT_BUSY) return code;
    }
    if (state == HL_SLOT_FAILED) return TO_GO(HL_NET_FAILURE, .connection = connection);
    if (state != HL_SLOT_DONE) return hl_net_say(NCCL_INVALID_USAGE, "test was called on a request that is already done");
    if (sizes) memcpy(sizes, slot->sizes, slot->count * sizeof *sizes);
    __atomic_store_n(&slot->state, HL_SLOT_FREE, __ATOMIC_RELEASE);
    *done = 1;
    return NCCL_SUCCESS;
}
