// The interface through which UCX packs and unpacks a GPU's memory. Each call is done when it returns.
#include <limits.h>

#include "shim.h"

ucs_status_t hl_copy(uint64_t to, const void *from, size_t size) { return TO_GO(HL_UCT_COPY, .address = to, .buffer = (uintptr_t)from, .size = size); }

static ucs_status_t put_short(uct_ep_h ep, const void *bytes, unsigned size, uint64_t address, uct_rkey_t key) { return hl_copy(address, bytes, size); }

static ucs_status_t get_short(uct_ep_h ep, void *bytes, unsigned size, uint64_t address, uct_rkey_t key) {
    return hl_copy((uintptr_t)bytes, (void *)address, size);
}

static ucs_status_t put_zcopy(uct_ep_h ep, const uct_iov_t *part, size_t count, uint64_t address, uct_rkey_t key, uct_completion_t *completion) {
    return count == 0 ? UCS_OK : hl_copy(address, part->buffer, part->length * part->count);
}

static ucs_status_t get_zcopy(uct_ep_h ep, const uct_iov_t *part, size_t count, uint64_t address, uct_rkey_t key, uct_completion_t *completion) {
    return count == 0 ? UCS_OK : hl_copy((uintptr_t)part->buffer, (void *)address, part->length * part->count);
}

void hl_describe_copies(uct_iface_attr_t *a) {
    a->cap.flags = UCT_IFACE_FLAG_CONNECT_TO_IFACE | UCT_IFACE_FLAG_PENDING | UCT_IFACE_FLAG_PUT_SHORT | UCT_IFACE_FLAG_GET_SHORT |
                   UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_ZCOPY;
    a->cap.put.max_short = a->cap.get.max_short = UINT_MAX;
}

void hl_add_copy_functions(uct_iface_ops_t *f) {
    void *done = hl_nothing_to_do;
    f->ep_put_short = put_short, f->ep_get_short = get_short, f->ep_put_zcopy = put_zcopy, f->ep_get_zcopy = get_zcopy;
    f->ep_flush = done, f->ep_fence = done, f->ep_check = done, f->iface_flush = done, f->iface_fence = done;
    f->iface_progress = done, f->iface_progress_enable = done, f->iface_progress_disable = done;
}
