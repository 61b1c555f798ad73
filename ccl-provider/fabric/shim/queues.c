// Completion queues, and event queues, which never have an event here.
#include <poll.h>
#include <stdio.h>

#include "shim.h"

_Static_assert(offsetof(struct hl_fi_entry, overflow) == offsetof(struct fi_cq_err_entry, olen), "an entry's layout");

static ssize_t wait_from(struct fid_cq *cq, void *out, size_t count, fi_addr_t *sources, const void *condition, int timeout) {
    return TO_GO(cq, HL_FI_READ, .buffer = (uintptr_t)out, .size = ((struct object *)cq)->entry_size, .count = count, .peers = sources, .timeout = timeout);
}

static ssize_t read_any(struct fid_cq *cq, void *out, size_t count) { return wait_from(cq, out, count, NULL, NULL, 0); }
static ssize_t read_from(struct fid_cq *cq, void *out, size_t count, fi_addr_t *sources) { return wait_from(cq, out, count, sources, NULL, 0); }
static ssize_t wait_any(struct fid_cq *cq, void *out, size_t count, const void *condition, int timeout) { return wait_from(cq, out, count, NULL, NULL, timeout); }
static int wake(struct fid_cq *cq) { return TO_GO(cq, HL_FI_SIGNAL); }

// The message stays the queue's, because callers often leave err_data_size uninitialised.
static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *out, uint64_t flags) {
    char *message = ((struct object *)cq)->message;
    int64_t code = TO_GO(cq, HL_FI_READ_ERROR, .out = out, .message = message);
    if (code < 0) return code;
    out->err = out->prov_errno = code, out->err_data = message, out->err_data_size = strlen(message) + 1;
    return 1;
}

static const char *explain(struct fid_cq *cq, int code, const void *data, char *out, size_t size) {
    const char *message = data ?: strerror(code);
    if (out && size) snprintf(out, size, "%s", message);
    return out && size ? out : message;
}

int hl_open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context) {
    static struct fi_ops_cq ops = {sizeof ops, read_any, read_from, read_error, wait_any, wait_from, wake, explain};
    static const size_t sizes[] = {
        [FI_CQ_FORMAT_UNSPEC] = sizeof(struct fi_cq_entry),    [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
        [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),   [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
        [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
    };
    if (attr->format > FI_CQ_FORMAT_TAGGED || (attr->wait_obj > FI_WAIT_UNSPEC && attr->wait_obj != FI_WAIT_YIELD)) return -FI_ENOSYS;
    return hl_open(out, TO_GO(domain, HL_FI_OPEN_QUEUE), FI_CLASS_CQ, context, (struct object){.cq.ops = &ops, .entry_size = sizes[attr->format]});
}

static long no_event(void) { return -FI_EAGAIN; }

static ssize_t wait_for_event(struct fid_eq *eq, uint32_t *event, void *out, size_t size, int timeout, uint64_t flags) {
    return poll(NULL, 0, timeout), -FI_EAGAIN;
}

int hl_open_events(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **out, void *context) {
    static struct fi_ops_eq ops = {sizeof ops, (void *)no_event, (void *)no_event, NOT_OFFERED, wait_for_event, (void *)explain};
    return hl_open(out, 0, FI_CLASS_EQ, context, (struct object){.eq.ops = &ops});
}
