// An endpoint, and the requests that wait for its gate. Those are UCX's callbacks, so they stay in C.
#include <stdlib.h>
#include <string.h>

#include "shim.h"

static uct_pending_req_t **next_of(uct_pending_req_t *request) { return (uct_pending_req_t **)request->priv; }

static bool is_shut(struct endpoint *e) {
    if (e->state.gate == HL_GATE_SHUT) {
        ucs_status_t status = TO_GO(HL_UCT_KNOCK, .object = e->go);
        if (status != UCS_OK) e->state.gate = status;
    }
    return e->state.gate > HL_GATE_OPEN;
}

// While requests are pending, only their callbacks may send.
ucs_status_t hl_admit(struct endpoint *e) {
    return is_shut(e) || (e->first && interface_of(e)->resuming != e) ? UCS_ERR_NO_RESOURCE : e->state.gate;
}

static void put_back(struct endpoint *e, uct_pending_req_t *request) {
    if (!(*next_of(request) = e->first)) e->last = request, ucs_list_add_tail(&interface_of(e)->waiting, &e->link);
    e->first = request;
}

static uct_pending_req_t *take_first(struct endpoint *e) {
    uct_pending_req_t *request = e->first;
    if (!(e->first = *next_of(request))) ucs_list_del(&e->link);
    return request;
}

static ucs_status_t add_pending(uct_ep_h ep, uct_pending_req_t *request, unsigned flags) {
    struct endpoint *e = (struct endpoint *)ep;
    if (!e->first) return is_shut(e) ? (put_back(e, request), UCS_OK) : UCS_ERR_BUSY;
    *next_of(request) = NULL, *next_of(e->last) = request, e->last = request;
    return UCS_OK;
}

static void purge_pending(uct_ep_h ep, uct_pending_purge_callback_t purged, void *argument) {
    for (struct endpoint *e = (struct endpoint *)ep; e->first;) {
        uct_pending_req_t *request = take_first(e);
        if (purged) purged(request, argument);
    }
}

// A request's callback may add others, or destroy the endpoint.
static unsigned resume(struct interface *i, struct endpoint *e) {
    unsigned count = 0;
    for (i->resuming = e; i->resuming && e->first && !is_shut(e); count++) {
        uct_pending_req_t *request = take_first(e);
        ucs_status_t status = request->func(request);
        if (status != UCS_OK && i->resuming) put_back(e, request);
        if (status != UCS_OK && status != UCS_INPROGRESS) break;
    }
    return i->resuming = NULL, count;
}

unsigned hl_resume(struct interface *i) {
    unsigned count = 0;
    for (unsigned long turns = i->resuming ? 0 : ucs_list_length(&i->waiting); turns > 0 && !ucs_list_is_empty(&i->waiting); turns--) {
        struct endpoint *e = ucs_list_extract_head(&i->waiting, struct endpoint, link);
        ucs_list_add_tail(&i->waiting, &e->link);
        count += resume(i, e);
    }
    return count;
}

bool hl_can_resume(struct interface *i) {
    struct endpoint *e;
    ucs_list_for_each(e, &i->waiting, link)
        if (!is_shut(e)) return true;
    return false;
}

static bool is_owed_a_completion(struct endpoint *e) {
    struct interface *i = interface_of(e);
    for (int n = i->delivered; n < i->handed; n++)
        if (i->port.events[n].kind == HL_EVENT_DONE && i->port.events[n].gate == (uintptr_t)&e->state.gate) return true;
    return false;
}

static ucs_status_t flush(uct_ep_h ep, unsigned flags, uct_completion_t *completion) {
    struct endpoint *e = (struct endpoint *)ep;
    bool cancels = flags & UCT_FLUSH_FLAG_CANCEL;
    if (!cancels && e->first && interface_of(e)->resuming != e) return UCS_ERR_NO_RESOURCE;
    ucs_status_t status = TO_GO(cancels ? HL_UCT_CANCEL : HL_UCT_FLUSH, .object = e->go, .id = is_owed_a_completion(e),
                                .callback.completion = (uintptr_t)completion);
    if (cancels && e->state.gate >= 0) e->state.gate = UCS_ERR_CANCELED;
    return status;
}

static ucs_status_t fence(uct_ep_h ep, unsigned flags) { return TO_GO(HL_UCT_FENCE, .object = ((struct endpoint *)ep)->go); }

// Once an endpoint has connected, its link's heartbeats do the checking.
static ucs_status_t check(uct_ep_h ep, unsigned flags, uct_completion_t *completion) {
    struct endpoint *e = (struct endpoint *)ep;
    return is_shut(e) ? UCS_OK : e->state.gate;
}

static ucs_status_t create(const uct_ep_params_t *params, uct_ep_h *out) {
    if (!(params->field_mask & UCT_EP_PARAM_FIELD_IFACE_ADDR) || !params->iface_addr) return UCS_ERR_INVALID_PARAM;
    struct endpoint *e = calloc(1, sizeof *e);
    if (!e) return UCS_ERR_NO_MEMORY;
    e->super.iface = params->iface;
    memcpy(e->peer, params->iface_addr, sizeof e->peer);
    int64_t made = interface_of(e)->go ? TO_GO(HL_UCT_CONNECT, .object = interface_of(e)->go, .name = e->peer, .out = &e->state) : 0;
    if (made < 0) return free(e), made;
    return e->go = made, *out = &e->super, UCS_OK;
}

static void destroy(uct_ep_h ep) {
    struct endpoint *e = (struct endpoint *)ep;
    struct interface *i = interface_of(e);
    purge_pending(ep, NULL, NULL);
    if (e->go) TO_GO(HL_UCT_DESTROY, .object = e->go);
    for (int n = 0; n < i->handed; n++)
        if (i->port.events[n].gate == (uintptr_t)&e->state.gate) i->port.events[n].gate = 0;
    if (i->resuming == e) i->resuming = NULL;
    free(e);
}

void hl_add_endpoint_functions(uct_iface_ops_t *f) {
    f->ep_create = create, f->ep_destroy = destroy, f->ep_pending_add = add_pending, f->ep_pending_purge = purge_pending;
    f->ep_flush = flush, f->ep_fence = fence, f->ep_check = check;
}
