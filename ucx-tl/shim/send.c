// Active messages, puts, gets and atomics. What UCX packs goes to the interface's scratch buffer.
#include <stdlib.h>
#include <string.h>

#include "shim.h"

#define ADMIT(condition)                           \
    struct endpoint *e = (struct endpoint *)ep;    \
    if (!(condition)) return UCS_ERR_INVALID_PARAM; \
    ucs_status_t refusal = hl_admit(e);            \
    if (refusal != UCS_OK) return refusal

// A flag of our own: the parts are the host's, and their handles are not set.
enum { SHORT_PARTS = 1 << 30 };

static char *scratch_of(struct endpoint *e) { return interface_of(e)->port.scratch; }

static ucs_status_t send_packed(struct endpoint *e, uint8_t id, size_t size) {
    ucs_status_t status = hl_send_short(e, id, scratch_of(e), size);
    return status != UCS_ERR_NO_RESOURCE ? status : TO_GO(HL_UCT_SEND, .object = e->go, .id = id, .size = size);
}

static ucs_status_t am_zcopy(uct_ep_h ep, uint8_t id, const void *header, unsigned header_size, const uct_iov_t *parts, size_t count, unsigned flags,
                             uct_completion_t *completion) {
    size_t size = header_size;
    for (size_t n = 0; n < count; n++) size += parts[n].length * parts[n].count;
    ADMIT(id < UCT_AM_ID_MAX && size <= HL_UCT_MESSAGE);
    char *at = scratch_of(e);
    if (header_size > 0) memcpy(at, header, header_size), at += header_size;
    for (const uct_iov_t *part = parts; part < parts + count; part++)
        for (unsigned n = 0; n < part->count && part->length > 0; n++, at += part->length) {
            const char *from = (char *)part->buffer + n * part->stride;
            if (flags & SHORT_PARTS || !((uintptr_t)part->memh & HL_KEY_GPU))
                memcpy(at, from, part->length);
            else if ((refusal = hl_copy((uintptr_t)at, from, part->length)) != UCS_OK)
                return refusal;
        }
    return send_packed(e, id, size);
}

static ucs_status_t am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *parts, size_t count) {
    return am_zcopy(ep, id, NULL, 0, parts, count, SHORT_PARTS, NULL);
}

static ucs_status_t am_short(uct_ep_h ep, uint8_t id, uint64_t header, const void *bytes, unsigned size) {
    return am_zcopy(ep, id, &header, sizeof header, &(uct_iov_t){.buffer = (void *)bytes, .length = size, .count = 1}, 1, 0, NULL);
}

static ssize_t am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *argument, unsigned flags) {
    ADMIT(id < UCT_AM_ID_MAX);
    size_t size = pack(scratch_of(e), argument);
    return send_packed(e, id, size) ?: (ssize_t)size;
}

// Nothing is asked of a peer for no bytes: UCX has no key for those.
static ucs_status_t reach_into(struct endpoint *e, int verb, const void *buffer, size_t size, uct_mem_h own, uint64_t address, uct_rkey_t key,
                               struct hl_uct_callback then) {
    return size == 0 ? UCS_OK : TO_GO(verb, .object = e->go, .buffer = (uintptr_t)buffer, .size = size, .own_key = (uintptr_t)own,
                                      .address = address, .key = key, .callback = then);
}

static ucs_status_t put_short(uct_ep_h ep, const void *bytes, unsigned size, uint64_t address, uct_rkey_t key) {
    ADMIT(size <= HL_UCT_INLINE);
    return reach_into(e, HL_UCT_PUT_COPIED, bytes, size, NULL, address, key, (struct hl_uct_callback){0});
}

static ssize_t put_bcopy(uct_ep_h ep, uct_pack_callback_t pack, void *argument, uint64_t address, uct_rkey_t key) {
    ADMIT(true);
    size_t size = pack(scratch_of(e), argument);
    return put_short(ep, scratch_of(e), size, address, key) ?: (ssize_t)size;
}

static ucs_status_t get_bcopy(uct_ep_h ep, uct_unpack_callback_t unpack, void *argument, size_t size, uint64_t address, uct_rkey_t key,
                              uct_completion_t *completion) {
    ADMIT(size <= HL_UCT_INLINE);
    void *buffer = malloc(size);
    if (!buffer) return UCS_ERR_NO_MEMORY;
    ucs_status_t status = reach_into(e, HL_UCT_GET, buffer, size, NULL, address, key, (struct hl_uct_callback){(uintptr_t)completion, (uintptr_t)unpack, (uintptr_t)argument});
    if (status != UCS_INPROGRESS) free(buffer);
    return status;
}

#define ZCOPY(name, verb)                                                                                                                  \
    static ucs_status_t name(uct_ep_h ep, const uct_iov_t *part, size_t count, uint64_t address, uct_rkey_t key, uct_completion_t *completion) { \
        ADMIT(count == 0 || (count == 1 && part->count <= 1));                                                                             \
        if (count == 0) return UCS_OK;                                                                                                     \
        return reach_into(e, verb, part->buffer, part->length * part->count, part->memh, address, key,                                     \
                          (struct hl_uct_callback){.completion = (uintptr_t)completion});                                                  \
    }

ZCOPY(put_zcopy, HL_UCT_PUT)
ZCOPY(get_zcopy, HL_UCT_GET)

static ucs_status_t atomic(uct_ep_h ep, unsigned kind, uint64_t operand, uint64_t expected, size_t size, uint64_t address, uct_rkey_t key, void *result,
                           uct_completion_t *completion) {
    ADMIT(kind < UCT_ATOMIC_OP_LAST);
    return TO_GO(HL_UCT_ATOMIC, .object = e->go, .id = kind, .operand = operand, .expected = expected, .size = size, .address = address, .key = key,
                 .buffer = (uintptr_t)result, .callback.completion = (uintptr_t)completion);
}

#define ATOMICS(bits, word)                                                                                                              \
    static ucs_status_t post##bits(uct_ep_h ep, unsigned kind, word operand, uint64_t address, uct_rkey_t key) {                         \
        return atomic(ep, kind, operand, 0, sizeof(word), address, key, NULL, NULL);                                                     \
    }                                                                                                                                    \
    static ucs_status_t fetch##bits(uct_ep_h ep, unsigned kind, word operand, word *old, uint64_t address, uct_rkey_t key, uct_completion_t *then) { \
        return atomic(ep, kind, operand, 0, sizeof(word), address, key, old, then);                                                      \
    }                                                                                                                                    \
    static ucs_status_t swap##bits(uct_ep_h ep, word expected, word operand, uint64_t address, uct_rkey_t key, word *old, uct_completion_t *then) { \
        return atomic(ep, UCT_ATOMIC_OP_CSWAP, operand, expected, sizeof(word), address, key, old, then);                                \
    }

ATOMICS(32, uint32_t)
ATOMICS(64, uint64_t)

void hl_add_send_functions(uct_iface_ops_t *f) {
    f->ep_atomic32_post = post32, f->ep_atomic32_fetch = fetch32, f->ep_atomic_cswap32 = swap32;
    f->ep_atomic64_post = post64, f->ep_atomic64_fetch = fetch64, f->ep_atomic_cswap64 = swap64;
    f->ep_am_short = am_short, f->ep_am_short_iov = am_short_iov, f->ep_am_bcopy = am_bcopy, f->ep_am_zcopy = am_zcopy;
    f->ep_put_short = put_short, f->ep_put_bcopy = put_bcopy, f->ep_put_zcopy = put_zcopy, f->ep_get_bcopy = get_bcopy, f->ep_get_zcopy = get_zcopy;
}
