// Endpoints. Every form of send and receive becomes one call.
#include "shim.h"

#define SENDING(kind) (((struct object *)ep)->send_flags | FI_SEND | (kind))
#define RECEIVING(kind) (((struct object *)ep)->receive_flags | FI_RECV | (kind))
#define INJECTING(kind) (FI_INJECT | FI_SEND | (kind))

#define CALL(verb, how, ...) TO_GO(ep, verb, .flags = how, .buffer = (uintptr_t)buffer, .size = size, .peer = peer, __VA_ARGS__)
#define POST(how, ...) CALL(HL_FI_POST, how, .context = (uintptr_t)context, __VA_ARGS__)

static ssize_t post_vector(struct fid_ep *ep, const struct fi_msg_tagged *m, uint64_t flags) {
    if (m->iov_count > 1 || flags & (FI_MULTI_RECV | FI_TRIGGER)) return -FI_EINVAL;
    void *buffer = m->iov_count && m->msg_iov ? m->msg_iov->iov_base : NULL, *context = m->context;
    size_t size = m->iov_count && m->msg_iov && !(flags & (FI_PEEK | FI_DISCARD)) ? m->msg_iov->iov_len : 0;
    fi_addr_t peer = m->addr;
    return POST(flags, .tag = m->tag, .ignore = m->ignore, .data = m->data);
}

#define VECTOR(how, ...) post_vector(ep, &(struct fi_msg_tagged){.msg_iov = iov, .iov_count = count, .addr = peer, .context = context, __VA_ARGS__}, how)

// The parameters that each form starts with.
#define INTO struct fid_ep *ep, void *buffer, size_t size, void *descriptor
#define FROM struct fid_ep *ep, const void *buffer, size_t size
#define PIECES struct fid_ep *ep, const struct iovec *iov, void **descriptors, size_t count, fi_addr_t peer

static ssize_t untagged(struct fid_ep *ep, const struct fi_msg *m, uint64_t flags) {
    return post_vector(ep, &(struct fi_msg_tagged){m->msg_iov, m->desc, m->iov_count, m->addr, 0, 0, m->context, m->data}, flags | FI_MSG);
}

static ssize_t receive(INTO, fi_addr_t peer, void *context) { return POST(RECEIVING(FI_MSG), .tag = 0); }
static ssize_t receive_v(PIECES, void *context) { return VECTOR(RECEIVING(FI_MSG), .tag = 0); }
static ssize_t receive_m(struct fid_ep *ep, const struct fi_msg *m, uint64_t flags) { return untagged(ep, m, flags | FI_RECV); }
static ssize_t send_one(FROM, void *descriptor, fi_addr_t peer, void *context) { return POST(SENDING(FI_MSG), .tag = 0); }
static ssize_t send_v(PIECES, void *context) { return VECTOR(SENDING(FI_MSG), .tag = 0); }
static ssize_t send_m(struct fid_ep *ep, const struct fi_msg *m, uint64_t flags) { return untagged(ep, m, flags | FI_SEND); }
static ssize_t inject(FROM, fi_addr_t peer) { return CALL(HL_FI_INJECTION, INJECTING(FI_MSG), .tag = 0); }
static ssize_t send_data(FROM, void *descriptor, uint64_t data, fi_addr_t peer, void *context) { return POST(SENDING(FI_MSG | FI_REMOTE_CQ_DATA), .data = data); }
static ssize_t inject_data(FROM, uint64_t data, fi_addr_t peer) { return CALL(HL_FI_INJECTION, INJECTING(FI_MSG | FI_REMOTE_CQ_DATA), .data = data); }

static ssize_t t_receive(INTO, fi_addr_t peer, uint64_t tag, uint64_t ignore, void *context) { return POST(RECEIVING(FI_TAGGED), .tag = tag, .ignore = ignore); }
static ssize_t t_receive_v(PIECES, uint64_t tag, uint64_t ignore, void *context) { return VECTOR(RECEIVING(FI_TAGGED), .tag = tag, .ignore = ignore); }
static ssize_t t_receive_m(struct fid_ep *ep, const struct fi_msg_tagged *m, uint64_t flags) { return post_vector(ep, m, flags | FI_RECV | FI_TAGGED); }
static ssize_t t_send(FROM, void *descriptor, fi_addr_t peer, uint64_t tag, void *context) { return POST(SENDING(FI_TAGGED), .tag = tag); }
static ssize_t t_send_v(PIECES, uint64_t tag, void *context) { return VECTOR(SENDING(FI_TAGGED), .tag = tag); }
static ssize_t t_send_m(struct fid_ep *ep, const struct fi_msg_tagged *m, uint64_t flags) { return post_vector(ep, m, flags | FI_SEND | FI_TAGGED); }
static ssize_t t_inject(FROM, fi_addr_t peer, uint64_t tag) { return CALL(HL_FI_INJECTION, INJECTING(FI_TAGGED), .tag = tag); }

static ssize_t t_send_data(FROM, void *descriptor, uint64_t data, fi_addr_t peer, uint64_t tag, void *context) {
    return POST(SENDING(FI_TAGGED | FI_REMOTE_CQ_DATA), .tag = tag, .data = data);
}

static ssize_t t_inject_data(FROM, uint64_t data, fi_addr_t peer, uint64_t tag) {
    return CALL(HL_FI_INJECTION, INJECTING(FI_TAGGED | FI_REMOTE_CQ_DATA), .tag = tag, .data = data);
}

static ssize_t cancel(fid_t ep, void *context) { return TO_GO(ep, HL_FI_CANCEL, .context = (uintptr_t)context); }
static long no_option(void) { return -FI_ENOPROTOOPT; }

static int get_name(fid_t ep, void *out, size_t *size) {
    size_t room = *size;
    *size = HL_FI_NAME_SIZE;
    return room < HL_FI_NAME_SIZE ? -FI_ETOOSMALL : TO_GO(ep, HL_FI_NAME, .out = out);
}

int hl_open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
    static struct fi_ops_ep ops = {sizeof ops, cancel, (void *)no_option, (void *)no_option, NOT_OFFERED, NOT_OFFERED, NOT_OFFERED, NOT_OFFERED};
    static struct fi_ops_cm cm = {sizeof cm, NOT_OFFERED, get_name, NOT_OFFERED, NOT_OFFERED, NOT_OFFERED, NOT_OFFERED, NOT_OFFERED, NOT_OFFERED, NOT_OFFERED};
    static struct fi_ops_msg msg = {sizeof msg, receive, receive_v, receive_m, send_one, send_v, send_m, inject, send_data, inject_data};
    static struct fi_ops_tagged tagged = {sizeof tagged, t_receive, t_receive_v, t_receive_m, t_send, t_send_v, t_send_m, t_inject, t_send_data, t_inject_data};
    static void *none[16] = {(void *)sizeof none, [1 ... 15] = NOT_OFFERED};
    if (!info || (info->ep_attr && info->ep_attr->type != FI_EP_RDM)) return -FI_EINVAL;
    struct object fields = {
        .ep = {.ops = &ops, .cm = &cm, .msg = &msg, .tagged = &tagged, .rma = (void *)none, .atomic = (void *)none, .collective = (void *)none},
        .send_flags = info->tx_attr ? info->tx_attr->op_flags : 0, .receive_flags = info->rx_attr ? info->rx_attr->op_flags & FI_COMPLETION : 0,
    };
    return hl_open(out, TO_GO(domain, HL_FI_OPEN_ENDPOINT, .flags = info->caps), FI_CLASS_EP, context, fields);
}
