// fi_getinfo. It is C because libfabric asks every provider that it finds, in programs that may never use this one.
#include "shim.h"

#define PRIMARY (FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_HMEM)
#define BOTH_WAYS (FI_SEND | FI_RECV)
#define REACH (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define CAPS (PRIMARY | BOTH_WAYS | REACH | FI_SOURCE)
#define MAX_MESSAGE ((1ULL << 40) - 1)

static bool is_other(const char *name) { return name && strcmp(name, NAME) != 0; }

static bool suits(const struct fi_info *h) {
    const struct fi_ep_attr *ep = h->ep_attr;
    const struct fi_tx_attr *tx = h->tx_attr;
    const struct fi_rx_attr *rx = h->rx_attr;
    const struct fi_domain_attr *d = h->domain_attr;
    return !(h->caps & ~CAPS || h->addr_format != FI_FORMAT_UNSPEC || (h->fabric_attr && is_other(h->fabric_attr->name)) ||
             (ep && ((ep->type != FI_EP_UNSPEC && ep->type != FI_EP_RDM) || ep->protocol || ep->max_msg_size > MAX_MESSAGE || ep->tx_ctx_cnt > 1 ||
                     ep->rx_ctx_cnt > 1 || ep->auth_key_size)) ||
             (tx && (tx->caps & ~CAPS || tx->msg_order & ~FI_ORDER_SAS || tx->comp_order || tx->inject_size > HL_FI_INLINE || tx->iov_limit > 1)) ||
             (rx && (rx->caps & ~CAPS || rx->msg_order & ~FI_ORDER_SAS || rx->comp_order || rx->size > HL_FI_QUEUE || rx->iov_limit > 1)) ||
             (d && (is_other(d->name) || d->data_progress == FI_PROGRESS_AUTO || d->cq_data_size > 8 || d->cntr_cnt || d->caps & ~REACH)));
}

// Later releases have longer structs, and copy and free them whole.
static void *roomy(const void *value, size_t size, bool *failed) {
    void *copy = calloc(1, size + 256);
    *failed |= !copy;
    return copy ? memcpy(copy, value, size) : NULL;
}

#define COPY(type, ...) roomy(&(struct type){__VA_ARGS__}, sizeof(struct type), &failed)
#define HINT(part, field) (hints && hints->part ? hints->part->field : 0)

int hl_get_info(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **out) {
    if (version < FI_VERSION(1, 5) || node || service || (hints && !suits(hints))) return -FI_ENODATA;
    uint64_t caps = hints && hints->caps ? hints->caps : CAPS;
    caps |= REACH | (caps & BOTH_WAYS ? 0 : BOTH_WAYS) | (caps & (FI_MSG | FI_TAGGED) ? 0 : FI_MSG | FI_TAGGED);
    bool failed = false;
    *out = COPY(fi_info, .caps = caps,
        .tx_attr = COPY(fi_tx_attr, .caps = caps & ~(FI_RECV | FI_DIRECTED_RECV | FI_SOURCE), .op_flags = HINT(tx_attr, op_flags),
                        .msg_order = FI_ORDER_SAS, .inject_size = HL_FI_INLINE, .size = HL_FI_QUEUE, .iov_limit = 1),
        .rx_attr = COPY(fi_rx_attr, .caps = caps & ~FI_SEND, .op_flags = HINT(rx_attr, op_flags), .msg_order = FI_ORDER_SAS,
                        .size = HL_FI_QUEUE, .iov_limit = 1),
        .ep_attr = COPY(fi_ep_attr, .type = FI_EP_RDM, .protocol_version = 1, .max_msg_size = MAX_MESSAGE,
                        .mem_tag_format = HINT(ep_attr, mem_tag_format) ?: 0xaaaaaaaaaaaaaaaa, .tx_ctx_cnt = 1, .rx_ctx_cnt = 1),
        .domain_attr = COPY(fi_domain_attr, .name = roomy(NAME, sizeof NAME, &failed), .threading = FI_THREAD_SAFE,
                            .control_progress = HINT(domain_attr, control_progress) ?: FI_PROGRESS_AUTO, .data_progress = FI_PROGRESS_MANUAL,
                            .resource_mgmt = FI_RM_ENABLED, .av_type = HINT(domain_attr, av_type) ?: FI_AV_TABLE, .mr_key_size = 8,
                            .cq_data_size = 8, .cq_cnt = 1024, .ep_cnt = 1024, .tx_ctx_cnt = 1024, .rx_ctx_cnt = 1024, .max_ep_tx_ctx = 1,
                            .max_ep_rx_ctx = 1, .mr_iov_limit = 1, .caps = REACH, .max_err_data = HL_FI_ERROR_SIZE),
        .fabric_attr = COPY(fi_fabric_attr, .name = roomy(NAME, sizeof NAME, &failed)));
    return failed ? -FI_ENOMEM : 0;
}
