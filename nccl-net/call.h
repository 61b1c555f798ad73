// What the shim and Go share. Both are of one release, so this may change freely.
#ifndef HETLINK_NET_CALL_H
#define HETLINK_NET_CALL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../cabi/nccl/result.h"

enum {
    HL_NET_HANDLE_SIZE = 128,
    HL_NET_REQUESTS = 32, // in flight on a receiving connection; a sending one has this for each of a group
    HL_NET_GROUP = 8,     // buffers in one receive
    HL_NET_MERGED = 8,    // devices in a virtual one
};

enum { HL_SLOT_FREE, HL_SLOT_BUSY, HL_SLOT_DONE, HL_SLOT_FAILED };

// A request, as NCCL holds it. Go fills it in and C polls it, so that an
// unfinished request costs no call into Go.
struct hl_slot {
    int32_t state, count;
    int32_t sizes[HL_NET_GROUP];
    struct hl_connection *connection;
};

// A send or receive comm, as NCCL holds it.
struct hl_connection {
    uintptr_t handle;   // Go's
    uint64_t polled_at; // the shim's
    struct hl_slot slots[HL_NET_REQUESTS * HL_NET_GROUP];
};

struct hl_device {
    char *name, *pci_path; // never freed
    int pointers;          // NCCL's bits
    int speed, count, members[HL_NET_MERGED];
};

enum hl_net_verb {
    // As far as connect, these take turns.
    HL_NET_INIT,
    HL_NET_FINALIZE,
    HL_NET_DEVICES,
    HL_NET_DESCRIBE,
    HL_NET_MERGE,
    HL_NET_LISTEN,
    HL_NET_CONNECT,
    HL_NET_ACCEPT,
    HL_NET_SEND,
    HL_NET_RECEIVE,
    HL_NET_POLL,
    HL_NET_FAILURE,
    HL_NET_ENROLL,
    HL_NET_RELEASE,
    HL_NET_CLOSE,
    HL_NET_CLOSE_LISTENER,
    HL_NET_TUNE,
};

struct hl_net_call {
    enum hl_net_verb verb;
    uintptr_t context, listener, region;
    struct hl_connection *connection;
    int device, traffic_class;
    void *handle;
    int count; // of buffers, members or algorithms
    void **buffers;
    const size_t *sizes;
    const int *numbers; // tags, or members
    int watched;        // the GPU may be polling flags inside the buffers
    int pointer_type;
    int dmabuf;         // or -1
    uint64_t offset;    // in it
    int version;        // of the plugin interface
    bool has_tuner;     // the library that the host loaded exports one
    int hosts, ranks, protocols;
    float *costs;       // for each algorithm and protocol
    bool *may_merge, *has_dmabuf;
    void *out;
    char *message; // HL_ERROR_SIZE bytes, empty unless there is something for NCCL's log
};

#define HL_NET_ENTRY "hetlink_private_net"
int hetlink_private_net(struct hl_net_call *call);

#endif
