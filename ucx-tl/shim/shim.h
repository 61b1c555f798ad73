// libuct_hetlink.so: the tables of a UCT component, for the one minor version of UCX that it is built against.
#ifndef HETLINK_UCT_SHIM_H
#define HETLINK_UCT_SHIM_H

#include "../../cabi/loader/loader.h"
#include "../call.h"
#include "abi.h"

#define TRANSPORT "hetlink"

// What it uses of UCX. It links none of that, so that preloading it harms no program that lacks UCX.
#define UCX_FUNCTIONS(f)                                                                                               \
    f(void, uct_component_register, struct uct_component *) f(void, uct_tl_register, struct uct_component *, struct transport *) \
    f(ucs_status_t, uct_base_iface_t_init, void *, void *, int *, const uct_iface_ops_t *, const struct interface_functions *, \
      uct_md_h, uct_worker_h, const uct_iface_params_t *, const void *, void *, const char *)                          \
    f(void, ucs_class_call_cleanup_chain, void *, void *, int) f(void, uct_base_iface_query, void *, uct_iface_attr_t *) \
    f(int, ucs_callbackq_add, ucs_callbackq_t *, ucs_callback_t, void *, unsigned) f(void, ucs_callbackq_remove, ucs_callbackq_t *, int) \
    f(ucs_status_t, uct_base_iface_estimate_perf, void *, struct estimate *) f(ucs_status_t, uct_iface_handle_ep_err, uct_iface_h, uct_ep_h, ucs_status_t) \
    f(ucs_status_t, ucs_async_context_create, ucs_async_mode_t, ucs_async_context_t **)                                \
    f(void, ucs_async_context_destroy, ucs_async_context_t *) f(ucs_status_t, ucs_global_opts_set_value, const char *, const char *) \
    f(void, ucs_memtype_cache_update, const void *, size_t, ucs_memory_type_t, ucs_sys_device_t, uint8_t)
#define UCX_OBJECTS(f) f(uct_base_iface_t_class) f(uct_iface_config_table) f(uct_md_config_table)

#define DECLARE_FUNCTION(result, name, ...) result (*name)(__VA_ARGS__);
#define DECLARE_OBJECT(name) void *name;
extern struct ucx {
    UCX_FUNCTIONS(DECLARE_FUNCTION)
    UCX_OBJECTS(DECLARE_OBJECT)
    void *uct_iface_base_query_v2, *uct_base_rkey_compare; // where there are such
} ucx;

// load.c
int64_t hl_to_go(struct hl_uct_call *call);
#define TO_GO(...) hl_to_go(&(struct hl_uct_call){.verb = __VA_ARGS__})
ucs_status_t hl_unsupported(void);
ucs_status_t hl_nothing_to_do(void);

// domain.c
struct domain {
    struct uct_md super;
    bool copies; // it is the one for copies within this process
    bool cached; // UCP may cache its registrations, which makes a key outlive ucp_mem_unmap
};
void hl_register(void);
void hl_complete(uct_completion_t *completion, ucs_status_t status);

// interface.c
enum { SHORT_MESSAGE = 9 * HL_UCT_CELL_BYTES }; // 2 KiB and UCP's headers

struct interface {
    struct base_interface super;
    struct hl_uct_device device;
    uintptr_t go; // 0 for the one that copies
    struct hl_uct_port port;
    int handed, delivered;   // events of the running progress call
    bool progressing;
    unsigned quiet_calls;
    _Alignas(16) char gathered[SHORT_MESSAGE]; // from a shortcut's cells
    ucs_list_link_t waiting; // endpoints with pending requests
    struct endpoint *resuming;
    struct worker_share *share;
    ucs_list_link_t in_worker;
    unsigned enabled; // the kinds of progress that UCX wants
};
void hl_deliver(struct interface *i, unsigned id, void *bytes, size_t size);
ucs_status_t hl_list_devices(struct domain *domain, struct device_resource **list, unsigned *count);
ucs_status_t hl_open_interface(struct domain *domain, struct worker *worker, const uct_iface_params_t *params, const void *settings, uct_iface_h *out);

// worker.c
ucs_status_t hl_join_worker(struct interface *i, struct worker *worker);
void hl_leave_worker(struct interface *i);
void hl_enable_progress(uct_iface_h iface, unsigned flags);
void hl_disable_progress(uct_iface_h iface, unsigned flags);

// endpoint.c
struct endpoint {
    uct_ep_t super;
    struct hl_uct_state state;
    uintptr_t go;
    unsigned char peer[HL_UCT_NAME_SIZE];
    uct_pending_req_t *first, *last;
    ucs_list_link_t link; // while it has any
};
static inline struct interface *interface_of(const struct endpoint *e) { return (struct interface *)e->super.iface; }
ucs_status_t hl_admit(struct endpoint *e);
void hl_add_endpoint_functions(uct_iface_ops_t *functions);
unsigned hl_resume(struct interface *i);
bool hl_can_resume(struct interface *i);

// send.c
void hl_add_send_functions(uct_iface_ops_t *functions);

// shortcut.c
void hl_watch_forks(void);
ucs_status_t hl_send_short(struct endpoint *e, uint8_t id, const char *bytes, size_t size); // UCS_ERR_NO_RESOURCE leaves it to Go
unsigned hl_read_shortcut(struct interface *i, struct hl_uct_shortcut *s, uint64_t handled);
unsigned hl_poll_shortcuts(struct interface *i);
bool hl_needs_go(struct interface *i);

// copy.c
void hl_add_copy_functions(uct_iface_ops_t *functions);
void hl_describe_copies(uct_iface_attr_t *attributes);
ucs_status_t hl_copy(uint64_t to, const void *from, size_t size);

#endif
