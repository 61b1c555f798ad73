// What the provider's shim and Go share. Both are of one release, so this may change freely.
#ifndef HETLINK_FABRIC_CALL_H
#define HETLINK_FABRIC_CALL_H

#include <stddef.h>
#include <stdint.h>

enum { HL_FI_NAME_SIZE = 64, HL_FI_INLINE = 8192, HL_FI_QUEUE = 16384, HL_FI_ERROR_SIZE = 512 };

// libfabric's own values, so that Go needs none of its headers. The shim checks them.
#define HL_FI_MSG (1ULL << 1)
#define HL_FI_TAGGED (1ULL << 3)
#define HL_FI_RECV (1ULL << 10)
#define HL_FI_SEND (1ULL << 11)
#define HL_FI_REMOTE_CQ_DATA (1ULL << 17)
#define HL_FI_PEEK (1ULL << 19)
#define HL_FI_COMPLETION (1ULL << 24)
#define HL_FI_INJECT (1ULL << 25)
#define HL_FI_TRANSMIT_COMPLETE (1ULL << 27)
#define HL_FI_DELIVERY_COMPLETE (1ULL << 28)
#define HL_FI_MATCH_COMPLETE (1ULL << 31)
#define HL_FI_HMEM (1ULL << 47)
#define HL_FI_DISCARD (1ULL << 58)
#define HL_FI_CLAIM (1ULL << 59)
#define HL_FI_DIRECTED_RECV (1ULL << 59)
#define HL_FI_SELECTIVE_COMPLETION (1ULL << 59)
enum { HL_FI_EOPBADSTATE = 258, HL_FI_EAVAIL = 259, HL_FI_ETRUNC = 265 };

enum hl_fi_verb {
    HL_FI_POST, // a send or a receive, by its flags
    HL_FI_INJECTION,
    HL_FI_CANCEL,
    HL_FI_READ,
    HL_FI_READ_ERROR,
    HL_FI_SIGNAL,
    HL_FI_INSERT,
    HL_FI_REMOVE,
    HL_FI_LOOK_UP,
    HL_FI_NAME,
    HL_FI_BIND,
    // The rest may take long.
    HL_FI_OPEN_DOMAIN,
    HL_FI_OPEN_TABLE,
    HL_FI_OPEN_QUEUE,
    HL_FI_OPEN_ENDPOINT,
    HL_FI_CLOSE,
};

// Each format of completion is a start of this, and an error's is as far as overflow.
struct hl_fi_entry {
    uint64_t context, flags, size, buffer, data, tag, overflow;
};

struct hl_fi_call {
    enum hl_fi_verb verb;
    uintptr_t object, other; // Go's handles
    uintptr_t buffer, context;
    size_t size, count;
    uint64_t flags, peer, tag, ignore, data;
    int timeout; // in milliseconds
    void *out;
    uint64_t *peers;
    char *message; // HL_FI_ERROR_SIZE bytes
};

// Returns a count or a handle, or a negated errno.
#define HL_FI_ENTRY "hetlink_private_fabric"
int64_t hetlink_private_fabric(struct hl_fi_call *call);

#endif
