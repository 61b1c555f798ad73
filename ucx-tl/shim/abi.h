// What a transport needs of UCX beyond its installed headers, for UCX 1.13 to 1.22.
// The layouts were checked against each minor version's last release.
#ifndef HETLINK_UCT_ABI_H
#define HETLINK_UCT_ABI_H

#include <ucs/config/parser.h>
#include <ucs/datastruct/list.h>
#include <uct/api/uct.h>

#define SINCE(minor) (UCT_VERNO_MINOR >= minor)

#if UCT_VERNO_MAJOR != 1 || !SINCE(13) || SINCE(23)
#error "hetlink knows UCX 1.13 to 1.22"
#endif

// Expands to its arguments only from that version on.
#if SINCE(14)
#define SINCE_14(...) __VA_ARGS__
#else
#define SINCE_14(...)
#endif
#if SINCE(16)
#define SINCE_16(...) __VA_ARGS__
#else
#define SINCE_16(...)
#endif
#if SINCE(19)
#define SINCE_19(...) __VA_ARGS__
#else
#define SINCE_19(...)
#endif

struct uct_component {
    char name[UCT_COMPONENT_NAME_MAX];
    void *list_domains, *open_domain, *open_manager, *unpack_key, *key_pointer, *release_key;
    SINCE_16(void *compare_keys;)
    ucs_config_global_list_entry_t domain_settings, manager_settings;
    ucs_list_link_t transports, link;
    uint64_t flags;
    void *show_domain;
};

struct transport {
    char name[UCT_TL_NAME_MAX];
    void *list_devices, *open_interface;
    ucs_config_global_list_entry_t settings;
    ucs_list_link_t link;
};

struct device_resource {
    char name[UCT_DEVICE_NAME_MAX];
    uct_device_type_t type;
    ucs_sys_device_t place;
};

struct domain_functions {
    void *close, *query, *allocate, *free, *advise, *enrol, *withdraw, *describe, *pack_key;
    SINCE_14(void *attach;)
#if !SINCE(16)
    void *reaches_socket;
#endif
    void *detect, *pack_for_device;
};

struct uct_md {
    const struct domain_functions *functions;
    struct uct_component *component;
};

// The first of uct_md_attr_v2_t, with the names that uct_md_attr_t has under cap.
struct domain_attributes {
    uint64_t field_mask, max_alloc, max_reg, flags, reg_mem_types;
#if SINCE(15)
    uint64_t reg_nonblock_mem_types;
#endif
    uint64_t cache_mem_types;
#if SINCE(18)
    uint64_t gva_mem_types;
#endif
    uint64_t detect_mem_types, alloc_mem_types, access_mem_types, dmabuf_mem_types;
    ucs_linear_func_t reg_cost;
    char component_name[UCT_COMPONENT_NAME_MAX];
    size_t rkey_packed_size;
    ucs_cpu_set_t local_cpus;
    size_t exported_mkey_packed_size;
    char global_id[256];
    SINCE_16(size_t reg_alignment;)
};

enum { INVALIDATES_RMA = SINCE(15) ? 1 << 11 : 0 };

// uct_md_mem_attr_t, and from 1.22 its successor, which adds the last.
struct memory_attributes {
    uct_md_mem_attr_t first;
    uint8_t flags;
};
enum { ASKS_MEMORY_FLAGS = 1 << 6 };

struct registering {
    uint64_t field_mask, flags;
};

struct deregistering {
    uint64_t field_mask;
    unsigned flags;
    uct_mem_h handle;
    uct_completion_t *completion;
};
enum { HAS_FLAGS = 2, HAS_COMPLETION = 4, INVALIDATING = 1 };

// uct_iface_is_reachable_params_t. Those of uct_ep_is_connected have the same first three.
struct reaching {
    uint64_t field_mask;
    const void *device_address, *interface_address;
    char *why_not;
    size_t room;
    int scope;
};
enum { HAS_INTERFACE_ADDRESS = 2, HAS_WHY_NOT = 4 | 8, HAS_SCOPE = 16, SAME_DEVICE = 0 };

// The start of uct_perf_attr_t.
struct estimate {
    uint64_t field_mask;
    int operation;
    ucs_memory_type_t types[2];
    ucs_sys_device_t places[2];
    double before_send, after_send, on_receive;
    uct_ppn_bandwidth_t bandwidth;
};
enum { HAS_OPERATION = 1, ASKS_BEFORE_SEND = 1 << 5, ASKS_ON_RECEIVE = 1 << 7, ASKS_BANDWIDTH = 1 << 8 };
enum { FAST_CALLBACK = 1 }; // a last argument of ucs_callbackq_add, which later versions ignore
enum { AM_ZCOPY = 2, PUT_BCOPY = 4, PUT_ZCOPY = 5, GET_BCOPY = 7, GET_ZCOPY = 8 };

// uct_iface_internal_ops_t, which has room at its end for what older ones lack.
struct interface_functions {
#if UCT_VERNO_MINOR == 20 || SINCE(22)
    void *query;
#endif
    void *estimate, *show;
#if UCT_VERNO_MINOR == 20
    void *pack_for_device;
#endif
    void *query_endpoint, *invalidate, *connect_to_endpoint, *reaches, *is_connected, *device_endpoint, *put_list;
};

struct message_handler {
    uct_am_callback_t function;
    void *argument;
    uint32_t flags;
};

// uct_base_iface_t, as far as hetlink reads it, and room for the rest in any build.
struct base_interface {
    uct_iface_t super;
    void *functions, *domain, *worker;
    struct message_handler handlers[UCT_AM_ID_MAX];
    uint64_t rest[32];
};

// uct_priv_worker_t.
struct worker {
    uct_worker_t super;
    ucs_async_context_t *async;
};

#endif
