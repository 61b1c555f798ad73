// What the transport's shim and Go share. Both are of one release, and this is the same for every UCX.
#ifndef HETLINK_UCT_CALL_H
#define HETLINK_UCT_CALL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    HL_UCT_NAME_SIZE = 63,
    HL_UCT_MESSAGE = 32768, // the longest active message
    HL_UCT_INLINE = 8192,   // the longest put that is copied
    HL_UCT_MESSAGE_IDS = 32,
    HL_UCT_EVENTS = 32, // from one progress call
    HL_UCT_DEVICES = 32,
    HL_UCT_POLLED = 8, // lines at most
    HL_UCT_CELLS = 64,
    HL_UCT_CELL_BYTES = 240,
};

// UCX's own values, so that Go needs none of its headers. The shim checks them.
enum {
    HL_UCS_OK,
    HL_UCS_INPROGRESS,
    HL_UCS_ERR_IO_ERROR = -3,
    HL_UCS_ERR_INVALID_PARAM = -5,
    HL_UCS_ERR_BUSY = -15,
    HL_UCS_ERR_CANCELED = -16,
    HL_UCS_ERR_CONNECTION_RESET = -25,
};

// An endpoint's gate says whether it takes a send, so that the shim can tell before it
// packs one. Go writes it only during a call. Once the shim has heard of a failure, it is that status.
enum {
    HL_GATE_OPEN,
    HL_GATE_SHUT,    // knock
    HL_GATE_WAITING, // a progress call will open it, or report a failure
};

// One way of a shortcut, in memory that two processes share. Its words have a cache line each.
struct hl_uct_queue {
    _Alignas(128) uint64_t open;     // the receiver polls it
    _Alignas(128) uint64_t consumed; // cells
    _Alignas(128) uint64_t messages; // that the sender has put on the connection
    _Alignas(128) uint64_t accesses; // puts and gets that it has started
    _Alignas(128) struct hl_uct_cell {
        uint32_t number; // from 1; written last
        uint32_t messages;
        uint16_t id, size, unused[2];
        char bytes[HL_UCT_CELL_BYTES];
    } cells[HL_UCT_CELLS];
};

// One end of a shortcut. It keeps its own counts, since the peer may change those in the queues.
struct hl_uct_shortcut {
    struct hl_uct_queue *out, *in;
    uint64_t produced, freed, messages, sent;
    uint64_t consumed, received;
    uint64_t handled, accesses; // UCX has been handed so many of the connection's messages, and Go has heard of so many of those
};

// An endpoint's part in C's memory.
struct hl_uct_state {
    int gate;
    bool unnumbered;                  // it has sent on the shortcut since Go last looked
    struct hl_uct_shortcut *shortcut; // if there is one beside the connection that it sends on
};

// With HL_NO_DRIVER, every address is the host's until another library is loaded.
enum { HL_HOST, HL_CUDA, HL_ROCM, HL_XPU, HL_NO_DRIVER };

enum { HL_REACHABLE = 1, HL_LOCAL = 2 };

// What a remote key grants. The key itself has a bit of HL_KEY_GPU if its memory is a GPU's.
enum { HL_MAY_PUT = 1, HL_MAY_GET = 2, HL_MAY_CHANGE = 4, HL_KEY_GPU = 3 };

enum {
    // Of an endpoint.
    HL_UCT_SEND,
    HL_UCT_NUDGE,
    HL_UCT_PUT_COPIED,
    HL_UCT_PUT,
    HL_UCT_GET,
    HL_UCT_ATOMIC,
    HL_UCT_KNOCK,
    HL_UCT_FENCE,
    HL_UCT_FLUSH,
    HL_UCT_CANCEL,
    HL_UCT_DESTROY,
    // Of an interface.
    HL_UCT_PROGRESS,
    HL_UCT_ARM,
    HL_UCT_IS_FLUSHED,
    HL_UCT_FENCE_ALL,
    HL_UCT_CONNECT,
    HL_UCT_CLOSE,
    // Of the process.
    HL_UCT_REGISTER,
    HL_UCT_DEREGISTER,
    HL_UCT_VENDOR,
    HL_UCT_COPY,
    HL_UCT_REACH,
    HL_UCT_LIST_DEVICES,
    HL_UCT_OPEN,
};

// What a finished operation calls. A get with an unpacker has a buffer from malloc.
struct hl_uct_callback {
    uintptr_t completion, unpacker, argument;
};

// HL_EVENT_CELLS has a shortcut as its buffer, and as its size the messages that have been handed over.
enum { HL_EVENT_MESSAGE, HL_EVENT_CELLS, HL_EVENT_DONE, HL_EVENT_FAILURE };

// What the shim tells UCX once it has left Go. A message's bytes are good until the next progress call.
struct hl_uct_event {
    int kind, status, id;
    uintptr_t gate, buffer;
    size_t size;
    struct hl_uct_callback callback;
};

enum { HL_DEVICE_MEMORY, HL_DEVICE_NETWORK };

struct hl_uct_device {
    char name[32];
    int kind;
    double latency, overhead, bandwidth; // in seconds and bytes
    double access;                       // what a put or a get costs besides
};

// An interface's part in C's memory.
struct hl_uct_port {
    unsigned char name[HL_UCT_NAME_SIZE];
    int peers;     // as of the last progress call
    int bell;      // an eventfd
    char *scratch; // HL_UCT_MESSAGE bytes for the next send. Go may swap it
    struct hl_uct_event events[HL_UCT_EVENTS];
    uint64_t due; // Go has something to do in the next progress call
    int polled;   // shortcuts
    struct hl_uct_shortcut *shortcuts[HL_UCT_POLLED];
};

struct hl_uct_call {
    int verb, id;     // or flags
    uintptr_t object; // Go's handle
    uintptr_t buffer;
    size_t size;
    uint64_t address, key, operand, expected;
    uint64_t own_key; // of the buffer, or 0
    struct hl_uct_callback callback;
    const void *name;
    void *out; // a port, an endpoint's state or an array of devices
};

// Returns a count or a handle, or else a ucs_status_t.
#define HL_UCT_ENTRY "hetlink_private_uct"
int64_t hetlink_private_uct(struct hl_uct_call *call);

#endif
