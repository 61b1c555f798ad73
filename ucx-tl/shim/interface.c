// An interface, and the progress call that runs UCX's callbacks.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "shim.h"

static const struct hl_uct_device copier = {.name = "copy", .latency = 10e-6, .overhead = 1e-6, .bandwidth = 10e9};

ucs_status_t hl_list_devices(struct domain *domain, struct device_resource **list, unsigned *count) {
    struct hl_uct_device all[HL_UCT_DEVICES] = {copier};
    int64_t found = domain->copies ? 1 : TO_GO(HL_UCT_LIST_DEVICES, .out = all);
    if (found < 0) return found;
    if (!(*list = calloc(*count = found, sizeof **list))) return UCS_ERR_NO_MEMORY;
    for (int i = 0; i < found; i++) {
        uct_device_type_t type = domain->copies ? UCT_DEVICE_TYPE_ACC : all[i].kind == HL_DEVICE_MEMORY ? UCT_DEVICE_TYPE_SHM : UCT_DEVICE_TYPE_NET;
        (*list)[i] = (struct device_resource){.type = type, .place = UCS_SYS_DEVICE_ID_UNKNOWN};
        memcpy((*list)[i].name, all[i].name, sizeof all[i].name);
    }
    return UCS_OK;
}

static void describe_sends(const struct interface *i, uct_iface_attr_t *a) {
    a->cap.flags = UCT_IFACE_FLAG_CONNECT_TO_IFACE | UCT_IFACE_FLAG_CB_SYNC | UCT_IFACE_FLAG_PENDING | UCT_IFACE_FLAG_EP_CHECK |
                   UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE | UCT_IFACE_FLAG_AM_SHORT | UCT_IFACE_FLAG_AM_BCOPY | UCT_IFACE_FLAG_AM_ZCOPY |
                   UCT_IFACE_FLAG_PUT_SHORT | UCT_IFACE_FLAG_PUT_BCOPY | UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_BCOPY | UCT_IFACE_FLAG_GET_ZCOPY;
#if SINCE(18)
    if (i->device.kind == HL_DEVICE_NETWORK) a->cap.flags |= UCT_IFACE_FLAG_INTER_NODE;
#endif
    a->cap.flags |= UCT_IFACE_FLAG_ATOMIC_CPU;
    a->cap.atomic32.op_flags = a->cap.atomic64.op_flags = UCS_MASK(UCT_ATOMIC_OP_SWAP);
    a->cap.atomic32.fop_flags = a->cap.atomic64.fop_flags = UCS_MASK(UCT_ATOMIC_OP_LAST);
    a->cap.event_flags = UCT_IFACE_FLAG_EVENT_SEND_COMP | UCT_IFACE_FLAG_EVENT_RECV | UCT_IFACE_FLAG_EVENT_FD;
    a->cap.am.max_short = a->cap.am.max_bcopy = a->cap.am.max_zcopy = HL_UCT_MESSAGE;
    a->cap.am.max_hdr = 256, a->cap.am.max_iov = 8;
    a->cap.put.max_short = a->cap.put.max_bcopy = a->cap.get.max_bcopy = HL_UCT_INLINE;
}

static ucs_status_t query(uct_iface_h iface, uct_iface_attr_t *a) {
    struct interface *i = (struct interface *)iface;
    ucx.uct_base_iface_query(i, a);
    i->go ? describe_sends(i, a) : hl_describe_copies(a);
    a->cap.put.max_zcopy = a->cap.get.max_zcopy = (size_t)1 << 39, a->cap.put.max_iov = a->cap.get.max_iov = 1;
    a->cap.put.opt_zcopy_align = a->cap.get.opt_zcopy_align = a->cap.am.opt_zcopy_align = 1;
    a->cap.put.align_mtu = a->cap.get.align_mtu = a->cap.am.align_mtu = 1;
    // The device's address stays empty: a connection to a socket address replaces it with that socket's.
    a->iface_addr_len = HL_UCT_NAME_SIZE;
    a->latency = ucs_linear_func_make(i->device.latency, 0), a->overhead = i->device.overhead, a->bandwidth.dedicated = i->device.bandwidth;
    return UCS_OK;
}

// UCX takes every zero-copy call for free, but an active message is copied all the same, and a put or a get waits for its answer.
static ucs_status_t estimate(struct interface *i, struct estimate *e) {
    ucs_status_t status = ucx.uct_base_iface_estimate_perf(i, e);
    int operation = i->go && e->field_mask & HAS_OPERATION ? e->operation : -1;
    if (operation == AM_ZCOPY && e->field_mask & ASKS_BANDWIDTH) e->bandwidth.dedicated /= 4;
    if ((operation == PUT_ZCOPY || operation == GET_ZCOPY || operation == GET_BCOPY) && e->field_mask & ASKS_BEFORE_SEND) e->before_send += i->device.access;
    if (operation == PUT_BCOPY && e->field_mask & ASKS_BEFORE_SEND) e->before_send += i->device.access / 2; // or UCP cuts long puts into short ones
    if (!i->go && e->field_mask & ASKS_ON_RECEIVE) e->on_receive = 0; // a copy has no receiver, and UCP asserts so
    return status;
}

static ucs_status_t get_address(uct_iface_h iface, uct_iface_addr_t *out) {
    return memcpy(out, ((struct interface *)iface)->port.name, HL_UCT_NAME_SIZE), UCS_OK;
}

static int reach(struct interface *i, const void *name, bool only_local) {
    if (!name) return 0;
    if (!i->go) return memcmp(name, i->port.name, HL_UCT_NAME_SIZE) == 0;
    int64_t found = TO_GO(HL_UCT_REACH, .name = name);
    return found > 0 && found & (only_local || i->device.kind == HL_DEVICE_MEMORY ? HL_LOCAL : HL_REACHABLE);
}

static int is_reachable(uct_iface_h iface, const uct_device_addr_t *device, const uct_iface_addr_t *name) {
    return reach((struct interface *)iface, name, false);
}

static int reaches(struct interface *i, const struct reaching *p) {
    int found = reach(i, p->field_mask & HAS_INTERFACE_ADDRESS ? p->interface_address : NULL, p->field_mask & HAS_SCOPE && p->scope == SAME_DEVICE);
    if (!found && (p->field_mask & HAS_WHY_NOT) == HAS_WHY_NOT) snprintf(p->why_not, p->room, "no lane of this device leads there");
    return found;
}

static int is_connected(struct endpoint *e, const struct reaching *p) {
    return p->field_mask & HAS_INTERFACE_ADDRESS && p->interface_address && memcmp(p->interface_address, e->peer, sizeof e->peer) == 0;
}

void hl_deliver(struct interface *i, unsigned id, void *bytes, size_t size) {
    struct message_handler *handler = &i->super.handlers[id];
    handler->function(handler->argument, bytes, size, 0);
}

static void deliver(struct interface *i, struct hl_uct_event *v) {
    void *bytes = (void *)v->buffer;
    if (v->kind == HL_EVENT_MESSAGE) return hl_deliver(i, v->id, bytes, v->size);
    if (v->kind == HL_EVENT_CELLS) return (void)hl_read_shortcut(i, bytes, v->size);
    if (v->callback.unpacker) {
        if (v->gate && v->status == UCS_OK) ((uct_unpack_callback_t)v->callback.unpacker)((void *)v->callback.argument, bytes, v->size);
        free(bytes);
    }
    if (!v->gate) return; // an earlier callback has destroyed its endpoint
    struct endpoint *e = ucs_container_of((int *)v->gate, struct endpoint, state.gate);
    if (v->kind == HL_EVENT_FAILURE)
        ucx.uct_iface_handle_ep_err(&i->super.super, &e->super, e->state.gate = v->status);
    else if (v->callback.completion)
        hl_complete((uct_completion_t *)v->callback.completion, v->status);
}

// It takes all that has arrived, which is at most five rounds for each peer: UCP may handle a disconnection next.
static unsigned take_events(struct interface *i) {
    unsigned total = 0;
    for (int round = 0; round == 0 || (i->delivered == HL_UCT_EVENTS && round < 5 * i->port.peers); round++) {
        int64_t count = TO_GO(HL_UCT_PROGRESS, .object = i->go);
        for (i->handed = count, i->delivered = 0; i->delivered < count; total++) deliver(i, &i->port.events[i->delivered++]);
        i->handed = 0;
    }
    return total;
}

static unsigned progress(uct_iface_h iface) {
    struct interface *i = (struct interface *)iface;
    if (i->progressing) return 0; // from a callback, while its message is being read
    i->progressing = true;
    unsigned total = hl_poll_shortcuts(i);
    if (hl_needs_go(i)) total += take_events(i);
    i->progressing = false;
    return ucs_list_is_empty(&i->waiting) ? total : total + hl_resume(i);
}

static ucs_status_t get_bell(uct_iface_h iface, int *out) { return *out = ((struct interface *)iface)->port.bell, UCS_OK; }

static ucs_status_t arm(uct_iface_h iface, unsigned events) {
    struct interface *i = (struct interface *)iface;
    return hl_can_resume(i) ? UCS_ERR_BUSY : TO_GO(HL_UCT_ARM, .object = i->go);
}

static ucs_status_t flush(uct_iface_h iface, unsigned flags, uct_completion_t *completion) {
    return completion ? UCS_ERR_UNSUPPORTED : TO_GO(HL_UCT_IS_FLUSHED, .object = ((struct interface *)iface)->go);
}

static ucs_status_t fence(uct_iface_h iface, unsigned flags) { return TO_GO(HL_UCT_FENCE_ALL, .object = ((struct interface *)iface)->go); }

static void discard(struct interface *i) {
    hl_leave_worker(i);
    if (i->go) TO_GO(HL_UCT_CLOSE, .object = i->go);
    if (i->port.bell >= 0) close(i->port.bell);
    free(i->port.scratch), free(i);
}

static void close_interface(uct_iface_h iface) {
    ucx.ucs_class_call_cleanup_chain(ucx.uct_base_iface_t_class, iface, -1);
    discard((struct interface *)iface);
}

// The mode lies after a lock whose size depends on how UCX was built, so this finds it in two contexts of its own.
static bool uses_signals(const struct worker *worker) {
    ucs_async_context_t *polling = NULL, *locking = NULL;
    bool found = false;
    if (worker->async && ucx.ucs_async_context_create(UCS_ASYNC_MODE_POLL, &polling) == UCS_OK &&
        ucx.ucs_async_context_create(UCS_ASYNC_MODE_THREAD_MUTEX, &locking) == UCS_OK)
        for (int at = 10; at <= 16 && !found; at += 2)
            found = ((int *)polling)[at] == UCS_ASYNC_MODE_POLL && ((int *)locking)[at] == UCS_ASYNC_MODE_THREAD_MUTEX &&
                    ((int *)worker->async)[at] == UCS_ASYNC_MODE_SIGNAL;
    if (polling) ucx.ucs_async_context_destroy(polling);
    if (locking) ucx.ucs_async_context_destroy(locking);
    return found;
}

static ucs_status_t start(struct interface *i, const char *device) {
    struct hl_uct_device all[HL_UCT_DEVICES];
    int64_t result = TO_GO(HL_UCT_LIST_DEVICES, .out = all);
    while (result > 0 && strcmp(all[result - 1].name, device) != 0) result--;
    if (result <= 0) return result ?: UCS_ERR_NO_DEVICE;
    i->device = all[result - 1];
    hl_watch_forks();
    if (!(i->port.scratch = malloc(HL_UCT_MESSAGE))) return UCS_ERR_NO_MEMORY;
    if ((i->port.bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) return perror("hetlink: eventfd"), UCS_ERR_IO_ERROR;
    result = TO_GO(HL_UCT_OPEN, .name = device, .out = &i->port);
    return result < 0 ? result : (i->go = result, UCS_OK);
}

// Its name is random, and stops short of the checksum that would make it a listener's.
static ucs_status_t start_copier(struct interface *i) {
    i->device = copier;
    return getrandom(i->port.name, 16, 0) == 16 ? UCS_OK : UCS_ERR_IO_ERROR;
}

static uct_iface_ops_t functions_for(bool copies) {
    uct_iface_ops_t f;
    for (size_t n = 0; n < sizeof f / sizeof(void *); n++) memcpy((void **)&f + n, &(void *){hl_unsupported}, sizeof(void *));
    f.iface_query = query, f.iface_get_address = get_address, f.iface_get_device_address = (void *)hl_nothing_to_do;
    f.iface_is_reachable = is_reachable, f.iface_close = close_interface;
    hl_add_endpoint_functions(&f);
    if (copies) return hl_add_copy_functions(&f), f;
    f.iface_progress = progress, f.iface_event_fd_get = get_bell, f.iface_event_arm = arm, f.iface_flush = flush, f.iface_fence = fence;
    f.iface_progress_enable = hl_enable_progress, f.iface_progress_disable = hl_disable_progress;
    return hl_add_send_functions(&f), f;
}

static struct interface_functions more_functions = {
#if UCT_VERNO_MINOR == 20
    .pack_for_device = hl_unsupported,
#endif
    .estimate = estimate, .show = hl_nothing_to_do, .query_endpoint = hl_unsupported, .invalidate = hl_unsupported, .connect_to_endpoint = hl_unsupported,
    .reaches = reaches, .is_connected = is_connected, .device_endpoint = hl_unsupported, .put_list = hl_unsupported,
};

ucs_status_t hl_open_interface(struct domain *domain, struct worker *worker, const uct_iface_params_t *params, const void *settings, uct_iface_h *out) {
    if (!(params->field_mask & UCT_IFACE_PARAM_FIELD_OPEN_MODE && params->open_mode & UCT_IFACE_OPEN_MODE_DEVICE)) return UCS_ERR_INVALID_PARAM;
    if (uses_signals(worker)) {
        fprintf(stderr, "hetlink: UCS_ASYNC_MODE_SIGNAL is not offered, because Go cannot be entered from a signal handler. Use a thread mode\n");
        return UCS_ERR_UNSUPPORTED;
    }
    struct interface *i = calloc(1, sizeof *i);
    if (!i) return UCS_ERR_NO_MEMORY;
    i->port.bell = -1;
    ucs_list_head_init(&i->waiting);
#if UCT_VERNO_MINOR == 20 || SINCE(22)
    more_functions.query = ucx.uct_iface_base_query_v2 ?: hl_unsupported;
#endif
    uct_iface_ops_t functions = functions_for(domain->copies);
    // A build with statistics takes the last two arguments.
    void *statistics = params->field_mask & UCT_IFACE_PARAM_FIELD_STATS_ROOT ? params->stats_root : NULL;
    ucs_status_t status = (domain->copies ? start_copier(i) : start(i, params->mode.device.dev_name) ?: hl_join_worker(i, worker)) ?:
        ucx.uct_base_iface_t_init(i, ucx.uct_base_iface_t_class, &(int){1}, &functions, &more_functions, &domain->super, &worker->super, params,
                                  settings, statistics, TRANSPORT);
    if (status != UCS_OK) return discard(i), status;
    return *out = &i->super.super, UCS_OK;
}
