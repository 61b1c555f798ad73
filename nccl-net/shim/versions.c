// ncclNetPlugin_v6 to _v12. Each adapter is named for the first version that has its signature.
#include "plugin.h"

static int enroll_dmabuf_v6(void *comm, void *data, size_t size, int pointer_type, uint64_t offset, int fd, void **region) {
    return TO_GO(HL_NET_ENROLL, .connection = comm, .buffers = &data, .sizes = &size, .pointer_type = pointer_type, .offset = offset, .dmabuf = fd, .out = region);
}

static int init_v11(void **context, uint64_t comm_id, struct net_config *config, net_logger log, void *profiler);
static int init_v10(net_logger log, void *profiler) { return init_v11(NULL, 0, NULL, log, profiler); }
static int init_v6(net_logger log) { return init_v10(log, NULL); }

static int finalize_v11(void *context) { return TO_GO(HL_NET_FINALIZE, .context = (uintptr_t)context); }
static int devices_v6(int *count) { return TO_GO(HL_NET_DEVICES, .out = count); }

#define PROPERTIES(v, more)                                                                                          \
    static int properties_v##v(int device, struct net_properties_v##v *out) {                                        \
        struct hl_device d;                                                                                          \
        int code = TO_GO(HL_NET_DESCRIBE, .device = device, .version = v, .has_tuner = TUNES, .out = &d);            \
        if (code != NCCL_SUCCESS) return code;                                                                       \
        *out = (struct net_properties_v##v){.name = d.name, .pci_path = d.pci_path, .guid = device, .speed = d.speed, \
                                            .pointers = d.pointers, .max_comms = 65536, .max_receives = HL_NET_GROUP}; \
        more;                                                                                                        \
        return NCCL_SUCCESS;                                                                                         \
    }

#define SINCE_9                                                                                                   \
    out->max_message = out->max_collective = 1ull << 40;                                                          \
    for (int *i = &out->merged.count; *i < d.count && *i < (int)(sizeof out->merged.devices / sizeof(int)); ++*i) \
    out->merged.devices[*i] = d.members[*i]

PROPERTIES(6, )
PROPERTIES(7, )
PROPERTIES(8, )
PROPERTIES(9, SINCE_9)
PROPERTIES(10, SINCE_9)
PROPERTIES(11, SINCE_9; out->max_batch = 1)
PROPERTIES(12, SINCE_9; out->max_batch = 1; out->rail = out->plane = NET_NO_ID)

static int merge_v12(int *device, struct net_members8 *of) {
    return TO_GO(HL_NET_MERGE, .count = of->count, .numbers = of->devices, .out = device);
}

static int merge_v9(int *device, struct net_members4 *of) {
    if (of->count > 4) return hl_net_say(NCCL_INVALID_ARGUMENT, "this version merges at most 4 devices");
    return TO_GO(HL_NET_MERGE, .count = of->count, .numbers = of->devices, .out = device);
}

static int listen_v6(int device, void *handle, void **listener) {
    return TO_GO(HL_NET_LISTEN, .device = device, .handle = handle, .out = listener);
}

static int listen_v11(void *context, int device, void *handle, void **listener) { return listen_v6(device, handle, listener); }

static int connect_v10(int device, struct net_config *config, void *handle, void **comm, void **offload) {
    return TO_GO(HL_NET_CONNECT, .device = device, .traffic_class = config ? config->traffic_class : NET_NO_CLASS, .handle = handle, .out = comm);
}

static int connect_v6(int device, void *handle, void **comm) { return connect_v10(device, NULL, handle, comm, NULL); }
static int connect_v7(int device, void *handle, void **comm, void **offload) { return connect_v6(device, handle, comm); }

static int connect_v11(void *context, int device, void *handle, void **comm, void **offload) {
    return TO_GO(HL_NET_CONNECT, .context = (uintptr_t)context, .device = device, .traffic_class = NET_NO_CLASS, .handle = handle, .out = comm);
}

static int accept_v6(void *listener, void **comm) { return TO_GO(HL_NET_ACCEPT, .listener = (uintptr_t)listener, .out = comm); }
static int accept_v7(void *listener, void **comm, void **offload) { return accept_v6(listener, comm); }

static int enroll_v8(void *comm, void *data, size_t size, int pointer_type, void **region) {
    return enroll_dmabuf_v6(comm, data, size, pointer_type, 0, -1, region);
}

static int enroll_v6(void *comm, void *data, int size, int pointer_type, void **region) { return enroll_v8(comm, data, size, pointer_type, region); }

static int release_v6(void *comm, void *region) { return region ? TO_GO(HL_NET_RELEASE, .connection = comm, .region = (uintptr_t)region) : NCCL_SUCCESS; }

// A receive into a GPU is flushed before it is done, where a failure can still be mended.
static int flush_v6(void *comm, int count, void **data, int *sizes, void **regions, void **request) {
    *request = NULL;
    return NCCL_SUCCESS;
}

static int send_v9(void *comm, void *data, size_t size, int tag, void *region, void **request) {
    return TO_GO(HL_NET_SEND, .connection = comm, .count = 1, .buffers = &data, .sizes = &size, .numbers = &tag, .out = request);
}

static int send_v6(void *comm, void *data, int size, int tag, void *region, void **request) { return send_v9(comm, data, size, tag, region, request); }

static int send_v10(void *comm, void *data, size_t size, int tag, void *region, void *profiler, void **request) {
    return send_v9(comm, data, size, tag, region, request);
}

// NCCL gives the hint only for a single buffer, and before version 9 never.
static int receive_v9(void *comm, int count, void **data, size_t *sizes, int *tags, void **regions, void **request) {
    return TO_GO(HL_NET_RECEIVE, .connection = comm, .count = count, .buffers = data, .sizes = sizes, .numbers = tags,
                 .watched = count > 1 || *request == NET_GPU_POLLS, .out = request);
}

static int receive_v6(void *comm, int count, void **data, int *sizes, int *tags, void **regions, void **request) {
    size_t wide[HL_NET_GROUP];
    for (int i = 0; i < count && i < HL_NET_GROUP; i++) wide[i] = sizes[i];
    *request = NET_GPU_POLLS;
    return receive_v9(comm, count, data, wide, tags, regions, request);
}

static int receive_v10(void *comm, int count, void **data, size_t *sizes, int *tags, void **regions, void **profilers, void **request) {
    return receive_v9(comm, count, data, sizes, tags, regions, request);
}

static int close_v6(void *comm) { return TO_GO(HL_NET_CLOSE, .connection = comm); }
static int close_listener_v6(void *listener) { return TO_GO(HL_NET_CLOSE_LISTENER, .listener = (uintptr_t)listener); }

#define PLUGIN(v, init_, listen_, connect_, accept_, enroll_, transfer, ...)                                              \
    EXPORT struct net_v##v ncclNetPlugin_v##v = {                                                                         \
        .name = "hetlink", .init = init_v##init_, .devices = devices_v6, .properties = properties_v##v,                   \
        .listen = listen_v##listen_, .connect = connect_v##connect_, .accept = accept_v##accept_,                         \
        .enroll = enroll_v##enroll_, .release = release_v6, .send = send_v##transfer, .receive = receive_v##transfer,     \
        .flush = flush_v6, .test = hl_net_test, .close_send = close_v6, .close_receive = close_v6,                        \
        .close_listener = close_listener_v6, __VA_ARGS__}

// Version; then that of init, listen, connect, accept, enroll, and send and receive.
PLUGIN(6, 6, 6, 6, 6, 6, 6, );
PLUGIN(7, 6, 6, 7, 7, 6, 6, );
PLUGIN(8, 6, 6, 7, 7, 8, 6, );
PLUGIN(9, 6, 6, 7, 7, 8, 9, .merge = merge_v9);
PLUGIN(10, 10, 6, 10, 7, 8, 10, .merge = merge_v9);
PLUGIN(11, 11, 11, 11, 7, 8, 10, .merge = merge_v9, .finalize = finalize_v11);
PLUGIN(12, 11, 11, 11, 7, 8, 10, .merge = merge_v12, .finalize = finalize_v11);

// NCCL looks for the optional entries only after init.
static int init_v11(void **context, uint64_t comm_id, struct net_config *config, net_logger log, void *profiler) {
    bool may_merge = true, has_dmabuf = false;
    int code = hl_net_init(log, config ? config->traffic_class : NET_NO_CLASS, context, &may_merge, &has_dmabuf);
    if (!may_merge) ncclNetPlugin_v9.merge = ncclNetPlugin_v10.merge = ncclNetPlugin_v11.merge = NULL, ncclNetPlugin_v12.merge = NULL;
    if (has_dmabuf)
        ncclNetPlugin_v6.enroll_dmabuf = ncclNetPlugin_v7.enroll_dmabuf = ncclNetPlugin_v8.enroll_dmabuf = ncclNetPlugin_v9.enroll_dmabuf =
            ncclNetPlugin_v10.enroll_dmabuf = ncclNetPlugin_v11.enroll_dmabuf = ncclNetPlugin_v12.enroll_dmabuf = enroll_dmabuf_v6;
    return code;
}
