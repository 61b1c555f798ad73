// The component and its two memory domains. One moves registered memory of any type between
// processes. The other tells UCX what type an address is, and copies between types within one.
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

#define COPY_DOMAIN TRANSPORT "_copy"

// By vendor. Without a type for Level Zero, UCX takes its memory for the host's.
static const ucs_memory_type_t types[] = {
    [HL_HOST] = UCS_MEMORY_TYPE_HOST, [HL_CUDA] = UCS_MEMORY_TYPE_CUDA, [HL_ROCM] = UCS_MEMORY_TYPE_ROCM,
#if SINCE(17)
    [HL_XPU] = UCS_MEMORY_TYPE_ZE_DEVICE,
#endif
};
enum { VENDORS = sizeof types / sizeof *types };

void hl_complete(uct_completion_t *completion, ucs_status_t status) {
    uct_completion_update_status(completion, status);
    if (--completion->count == 0) completion->func(completion);
}

#if !SINCE(14)
#define CAPABILITIES(a) (&(a)->cap)
typedef uct_md_attr_t attributes;
#else
#define CAPABILITIES(a) (a)
typedef struct domain_attributes attributes;

// A UCP that was built with assertions, as Debian's and Ubuntu's are, ends the process
// unless it may cache every registration. Only the text of that assertion gives it away.
static int insists_on_caching(struct dl_phdr_info *library, size_t size, void *unused) {
    static const char text[] = "context->cache_md_map[";
    for (int i = 0; i < library->dlpi_phnum && strstr(library->dlpi_name, "libucp"); i++) {
        const ElfW(Phdr) *part = &library->dlpi_phdr[i];
        if (part->p_type == PT_LOAD && part->p_flags & PF_R && memmem((void *)(library->dlpi_addr + part->p_vaddr), part->p_filesz, text, sizeof text - 1)) return 1;
    }
    return 0;
}
#endif

static ucs_status_t query(struct domain *domain, attributes *a) {
    uint64_t host = UCS_BIT(UCS_MEMORY_TYPE_HOST), gpus = 0;
    for (int vendor = HL_CUDA; vendor < VENDORS; vendor++) gpus |= UCS_BIT(types[vendor]);
    __typeof__(CAPABILITIES(a)) can = CAPABILITIES(a);
    memset(can, 0, sizeof *can);
    can->flags = UCT_MD_FLAG_REG | UCT_MD_FLAG_NEED_MEMH | (domain->copies ? 0 : UCT_MD_FLAG_NEED_RKEY | UCT_MD_FLAG_INVALIDATE | INVALIDATES_RMA);
    can->max_reg = SIZE_MAX, can->reg_mem_types = host | gpus;
    can->access_mem_types = domain->copies ? gpus : host, can->detect_mem_types = domain->copies ? gpus : 0;
    a->reg_cost = ucs_linear_func_make(domain->copies ? 0 : 1e-6, 0), a->rkey_packed_size = sizeof(uint64_t);
    memset(&a->local_cpus, 0xff, sizeof a->local_cpus);
    SINCE_14(a->field_mask = UINT64_MAX, a->cache_mem_types = domain->cached ? host | gpus : 0;)
    SINCE_16(a->reg_alignment = 1;)
    return UCS_OK;
}

// A handle is its remote key. The domain that copies needs none, and has one that opens nothing.
#define NO_KEY ((uct_mem_h)2)

#if SINCE(14)
static ucs_status_t enrol(struct domain *domain, void *address, size_t size, const struct registering *params, uct_mem_h *out) {
    uint64_t flags = params->field_mask & 1 ? params->flags : UCT_MD_MEM_ACCESS_RMA;
#else
static ucs_status_t enrol(struct domain *domain, void *address, size_t size, unsigned flags, uct_mem_h *out) {
#endif
    if (domain->copies) return *out = NO_KEY, UCS_OK;
#if !SINCE(17)
    flags |= UCT_MD_MEM_ACCESS_ALL; // UCP's cache hands a registration on, whatever access it was made for
#endif
    struct hl_uct_call call = {.verb = HL_UCT_REGISTER, .buffer = (uintptr_t)address, .size = size};
    call.id = (flags & UCT_MD_MEM_ACCESS_REMOTE_PUT ? HL_MAY_PUT : 0) | (flags & UCT_MD_MEM_ACCESS_REMOTE_GET ? HL_MAY_GET : 0) |
              (flags & UCT_MD_MEM_ACCESS_REMOTE_ATOMIC ? HL_MAY_CHANGE : 0);
    ucs_status_t status = hl_to_go(&call);
    return *out = (uct_mem_h)call.key, status;
}

static ucs_status_t withdraw(struct domain *domain, const struct deregistering *params) {
    bool invalidating = params->field_mask & HAS_FLAGS && params->flags & INVALIDATING;
    ucs_status_t status = domain->copies ? UCS_OK : TO_GO(HL_UCT_DEREGISTER, .key = (uint64_t)params->handle, .id = invalidating);
    if (status == UCS_OK && invalidating && params->field_mask & HAS_COMPLETION) hl_complete(params->completion, UCS_OK);
    return status;
}

static ucs_status_t pack_key(struct domain *domain, uct_mem_h handle, SINCE_16(void *address, size_t size, ) const void *params, void *packed) {
    return memcpy(packed, &handle, sizeof handle), UCS_OK;
}

static ucs_status_t unpack_key(struct uct_component *component, const void *packed, SINCE_19(const void *params, ) uct_rkey_t *key, void **handle) {
    return memcpy(key, packed, sizeof *key), *handle = NULL, UCS_OK;
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads) { return *(uint64_t *)loads = info->dlpi_adds, 1; }

// UCX asks for every send and receive, which should cost a job without a GPU next to nothing.
static int64_t vendor_of(const void *address) {
    static uint64_t loads_without_driver;
    uint64_t loads;
    dl_iterate_phdr(count_loads, &loads);
    if (loads == __atomic_load_n(&loads_without_driver, __ATOMIC_RELAXED)) return HL_HOST;
    int64_t vendor = TO_GO(HL_UCT_VENDOR, .buffer = (uintptr_t)address);
    if (vendor != HL_NO_DRIVER) return vendor;
    __atomic_store_n(&loads_without_driver, loads, __ATOMIC_RELAXED);
    return HL_HOST;
}

static ucs_status_t detect(struct domain *domain, const void *address, size_t size, ucs_memory_type_t *type) {
    int64_t vendor = vendor_of(address);
    if (vendor >= VENDORS) {
        fprintf(stderr, "hetlink: %p is in an Intel GPU, and UCX has no type for that before 1.17. It would touch it with the CPU\n", address);
        abort();
    }
    return vendor > HL_HOST ? (*type = types[vendor], UCS_OK) : UCS_ERR_INVALID_ADDR;
}

static ucs_status_t describe(struct domain *domain, const void *address, size_t size, struct memory_attributes *out) {
    ucs_memory_type_t type;
    ucs_status_t status = detect(domain, address, size, &type);
    uct_md_mem_attr_t *a = &out->first;
    if (status != UCS_OK) return status;
    a->mem_type = type, a->sys_dev = UCS_SYS_DEVICE_ID_UNKNOWN, a->base_address = (void *)address, a->alloc_length = size;
    SINCE_14(a->dmabuf_fd = UCT_DMABUF_FD_INVALID, a->dmabuf_offset = 0;)
#if SINCE(22)
    if (a->field_mask & ASKS_MEMORY_FLAGS) out->flags = UCS_MEM_FLAG_REGISTRABLE;
#endif
    return UCS_OK;
}

// The cache learns of a GPU's memory only from UCX's own hooks for that vendor, and calls all else the
// host's. So it is turned off. If it exists already it must not be empty either, or UCX would not ask.
static void distrust_cache(void) {
    ucx.ucs_global_opts_set_value("MEMTYPE_CACHE", "n");
    ucx.ucs_memtype_cache_update(NULL, 1, UCS_MEMORY_TYPE_UNKNOWN, UCS_SYS_DEVICE_ID_UNKNOWN, 0);
}

static const struct domain_functions functions = {
    .close = free, .query = query, .allocate = hl_unsupported, .free = hl_unsupported, .advise = hl_nothing_to_do,
    .enrol = enrol, .withdraw = withdraw, .describe = describe, .pack_key = pack_key, SINCE_14(.attach = hl_unsupported, )
#if !SINCE(16)
    .reaches_socket = hl_nothing_to_do, // which is 0, for no
#endif
    .detect = detect, .pack_for_device = hl_unsupported,
};

static ucs_status_t list_domains(struct uct_component *component, uct_md_resource_desc_t **list, unsigned *count) {
    if (!(*list = calloc(*count = 2, sizeof **list))) return UCS_ERR_NO_MEMORY;
    strcpy((*list)[0].md_name, TRANSPORT), strcpy((*list)[1].md_name, COPY_DOMAIN);
    return UCS_OK;
}

static ucs_status_t open_domain(struct uct_component *component, const char *name, const void *settings, struct domain **out) {
    if (!(*out = malloc(sizeof **out))) return UCS_ERR_NO_MEMORY;
    **out = (struct domain){{&functions, component}, .copies = strcmp(name, COPY_DOMAIN) == 0};
    SINCE_14((*out)->cached = dl_iterate_phdr(insists_on_caching, NULL);)
    if ((*out)->copies) distrust_cache();
    return UCS_OK;
}

void hl_register(void) {
    enum { SETTINGS_ROOM = 256 }; // for UCX's common ones; hetlink's own are in the environment
    static struct uct_component component = {
        .name = TRANSPORT, .list_domains = list_domains, .open_domain = open_domain, .open_manager = hl_unsupported,
        .unpack_key = unpack_key, .key_pointer = hl_unsupported, .release_key = hl_nothing_to_do, .show_domain = hl_nothing_to_do,
        .domain_settings = {.name = TRANSPORT " memory domain", .prefix = "HETLINK_", .size = SETTINGS_ROOM},
        .manager_settings = {.name = "", .prefix = ""},
    };
    static struct transport transport = {
        .name = TRANSPORT, .list_devices = hl_list_devices, .open_interface = hl_open_interface,
        .settings = {.name = TRANSPORT " transport", .prefix = "HETLINK_", .size = SETTINGS_ROOM},
    };
    SINCE_16(component.compare_keys = ucx.uct_base_rkey_compare ?: hl_unsupported;)
    component.domain_settings.table = ucx.uct_md_config_table, transport.settings.table = ucx.uct_iface_config_table;
    ucs_list_head_init(&component.transports);
    ucx.uct_component_register(&component);
    ucx.uct_tl_register(&component, &transport);
}
